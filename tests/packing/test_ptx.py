"""Each kind of GPU kernel must pass NVIDIA's assembler, even where no GPU can run it."""

import re
import shutil
import subprocess

import pytest
from arrays import NESTED, PADDED

import dunnage as dn
from dunnage.kernel import ptx
from dunnage.memory import parse_device
from dunnage.packing.gpu import kernels as gpu_kernels, tiles


def on_gpu(shape, dtype):
    return dn.empty(shape, dtype, "sim:0")


KINDS = {
    "long runs": (gpu_kernels.copy_words, lambda: on_gpu((9, 9, 64), "f8")[1:, 1:, 2:]),
    "short runs": (gpu_kernels.copy_words, lambda: on_gpu((99, 7), "u1")[:, 1:4]),
    "unaligned": (gpu_kernels.copy_words, lambda: on_gpu(81, "u1")[1:].view("f8")),
    "many axes": (gpu_kernels.copy_words, lambda: on_gpu((3,) * 6, "u2")[(slice(1, 3),) * 6]),
    "gather": (gpu_kernels.copy_words, lambda: dn.take(on_gpu((9, 3), "f4"), [5, 0, 1])),
    "records": (gpu_kernels.copy_records, lambda: on_gpu(99, PADDED)),
    "nested records": (gpu_kernels.copy_records, lambda: on_gpu(99, NESTED)[::2]),
    "conversions": (gpu_kernels.copy_records, lambda: on_gpu(99, "g,?,U3")),
    "transpose": (tiles.permute_tiles, lambda: on_gpu((99, 99), "f8").T),
    "bytes transposed": (tiles.permute_tiles, lambda: on_gpu((256, 256), "u1").T),
    "odd bytes transposed": (tiles.permute_tiles, lambda: on_gpu((255, 257), "u1").T),
    "a cast": (gpu_kernels.copy_words, lambda: dn.cast(on_gpu(4096, "f8"), "f2")),
    "a transposed cast": (
        tiles.permute_tiles,
        lambda: dn.cast(on_gpu((96, 96), "f4").T, "bfloat16"),
    ),
    "AoS to SoA": (tiles.permute_tiles, lambda: on_gpu((9999, 3), "f4").T),
}


def definitions_of(message):
    return {
        grid.kernel.definition
        for batch in message.batches()
        for call in batch._calls._values.values()
        for program in call.programs.values()
        for grid in program.grids
        if program.gpu is parse_device("sim:0").gpu
    }


@pytest.mark.parametrize("stored", ["f2", "f4", "f8"])
def test_no_store_takes_the_low_bytes_of_a_float(stored):
    """Some versions of the assembler would convert the float."""
    misaligned = on_gpu(161, "u1")[1:].view(stored)[::2]
    message = dn.Plan(dn.cast(misaligned, "u1"))._transfer.message
    text = "".join(ptx(definition, 90)[1].decode() for definition in definitions_of(message))
    found = 0
    for kernel in text.split(".entry"):
        floats = re.findall(r"cvt\.rn\.f\d+\.u\d+\s+(%\w+)", kernel)
        assert not set(floats) & set(re.findall(r"st\.\w+\.b8\s+\[.*\], (%\w+)", kernel))
        found += len(floats)
    assert found


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas, from the CUDA toolkit")
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_assembles_and_stays_in_registers(tmp_path, kind):
    function, selection = KINDS[kind]
    definitions = definitions_of(dn.Plan(selection(), datarep="external32")._transfer.message)
    assert function in {definition.function for definition in definitions}
    for definition in definitions:
        for capability in (80, 90):
            (tmp_path / "k.ptx").write_bytes(ptx(definition, capability)[1])
            command = ["ptxas", "-v", f"-arch=sm_{capability}", "k.ptx", "-o", "k.cubin"]
            result = subprocess.run(
                command, cwd=tmp_path, capture_output=True, text=True, check=False
            )
            assert result.returncode == 0, result.stderr
            assert " 0 bytes stack frame" in result.stderr
