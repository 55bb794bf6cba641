import errno
import os
import subprocess
import sys

import numpy as np
import pytest
from arrays import PADDED, expected_message, random_array

from dunnage.cli import main, messages
from dunnage.cli.options import parse_dtype, parse_select, parse_shape


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("u.npy", np.arange(60.0).reshape(3, 4, 5))
    return tmp_path


def status_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


@pytest.mark.parametrize("datarep", ["native", "external32"])
def test_pack_writes_the_selected_values(folder, monkeypatch, device, datarep):
    monkeypatch.setattr(messages, "_SLAB_BYTES", 100)
    arrays = [
        random_array((5, 6, 7), ">f4"),
        np.asfortranarray(random_array((9, 5, 8))),
        random_array((4, 9), PADDED),
        np.empty((0, 4)),
    ]
    for number, array in enumerate(arrays):
        np.save(f"{number}.npy", array)
    options = ["--select", "::-1, 2:4", "--datarep", datarep, "--device", device, "-o", "m"]
    assert status_of("pack", *(f"{n}.npy" for n in range(4)), *options) == 0
    wanted = expected_message(*(array[::-1, 2:4] for array in arrays), datarep=datarep)
    assert (folder / "m").read_bytes() == wanted


@pytest.mark.parametrize(
    ("dtype", "shape", "wanted"),
    [
        ("f8", "10,2", np.arange(20.0).reshape(10, 2)),
        ("float32", "-1,4", np.arange(20, dtype="f4").reshape(5, 4)),
        ("2i2", "-1", np.arange(20, dtype="i2").reshape(10, 2)),
        ("c16", "", np.array(1 + 2j)),
        ("u1", "0,3", np.empty((0, 3), "u1")),
        ("λ:i4, x:3f8", "2", np.array([(1, (2, 3, 4))] * 2, [("λ", "i4"), ("x", "f8", 3)])),
    ],
)
def test_unpack_writes_a_file_that_numpy_loads(folder, monkeypatch, dtype, shape, wanted):
    monkeypatch.setattr(messages, "_SLAB_BYTES", 24)
    (folder / "m").write_bytes(expected_message(wanted, datarep="external32"))
    options = ["--dtype", dtype, "--shape", shape, "--datarep", "external32", "-o", "v.npy"]
    assert status_of("unpack", "m", *options) == 0
    np.testing.assert_array_equal(np.load("v.npy"), wanted, strict=True)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (":, 2:4", np.s_[:, 2:4, ...]),
        ("[..., ::-1]", np.s_[..., ::-1]),
        (" -1 , 1 : : 2 , ", np.s_[-1, 1::2, ...]),
        ("None, +3", np.s_[None, 3, ...]),
    ],
)
def test_select_reads_as_numpy_does(text, key):
    assert parse_select(text) == key


def test_spellings_of_shapes_and_types():
    assert {parse_shape(text) for text in ("10,2", "(10, 2)", "10x2", "10 2", "[10,2,]")} == {
        (10, 2)
    }
    assert parse_dtype("i4,(2,3)>f8,S5,M8[ns],?")[0] == np.dtype("i4,(2,3)>f8,S5,M8[ns],?")


PACK, UNPACK = ["pack", "u.npy"], ["unpack", "u.npy"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*PACK, "--select", "__import__('os').mkdir('x')"], "--select cannot read"),
        ([*PACK, "--select", "1+1"], "--select cannot read '1+1'"),
        ([*PACK, "--select", "[0,2]"], "--select cannot read"),
        ([*PACK, "--select", "0,,1"], "--select cannot read"),
        ([*PACK, "--select", "::0"], "step cannot be zero"),
        ([*PACK, "--select", "3"], "does not fit u.npy, of shape (3, 4, 5)"),
        ([*PACK, "--select", "0,0,0,0"], "too many indices"),
        ([*PACK, "--datarep", "big"], "'native' or 'external32', not 'big'"),
        ([*PACK, "--device", "gpu"], "unknown device 'gpu'"),
        ([*PACK, "--device", "cuda:99"], "GPU"),
        ([*PACK, "--colour"], "No such option"),
        ([*PACK, "missing.npy"], "missing.npy: No such file"),
        ([*PACK, "."], "not a regular file"),
        ([*PACK, "cut.npy"], "cut.npy is cut off"),
        ([*PACK, "stump.npy"], "stump.npy is cut off"),
        ([*PACK, "scrambled.npy"], "damaged header"),
        ([*PACK, "objects.npy"], "Python objects"),
        ([*PACK, "archive.npz"], ".npz archive"),
        ([*PACK, "out"], "not a .npy file"),
        (
            [*UNPACK, "--dtype", "f8", "--shape", "7"],
            "holds 608 bytes, but shape (7,) of f8 takes 56",
        ),
        ([*UNPACK, "--dtype", "f8", "--shape", "-1,7"], "no multiple of the 56"),
        ([*UNPACK, "--dtype", "f8", "--shape", "1,000"], "--shape cannot read"),
        ([*UNPACK, "--dtype", "f8", "--shape", "-1,-1"], "--shape cannot read"),
        ([*UNPACK, "--dtype", "O"], "fixed size"),
        ([*UNPACK, "--dtype", "real"], "unknown type, 'real'"),
        ([*UNPACK, "--dtype", "exit()"], "--dtype cannot read"),
        ([*UNPACK, "--dtype", "DOUBLE_INT"], "NumPy has no one type"),
        ([*UNPACK, "--dtype", "u1", "--offset", "609"], "past the end"),
        ([*UNPACK, "--dtype", "u1", "--offset", "-1"], "--offset"),
        ([*UNPACK, "--dtype", "f8", "--shape", "2", "--offset", "600"], "8 bytes from byte 600"),
        ([*UNPACK, "--dtype", "float8_e5m2"], "read as its bits"),
        (UNPACK, "Missing option '--dtype'"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(folder, capsys, arguments, cause):
    whole = (folder / "u.npy").read_bytes()
    (folder / "cut.npy").write_bytes(whole[:-1])
    (folder / "stump.npy").write_bytes(whole[:40])
    (folder / "scrambled.npy").write_bytes(whole.replace(b"(3, 4, 5)", b"(3, 4, 5["))
    (folder / "out").write_bytes(b"before")
    np.save("objects.npy", np.array([{}]))
    np.savez("archive.npz", u=[1])
    before = sorted(os.listdir())
    assert status_of(*arguments, "-o", "out") != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert (folder / "out").read_bytes() == b"before"
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(folder, monkeypatch, fault):
    def fail(descriptor):
        raise fault

    (folder / "out").write_bytes(b"before")
    monkeypatch.setattr(os, "fsync", fail)
    assert status_of("pack", "u.npy", "-o", "out") != 0
    assert (folder / "out").read_bytes() == b"before"
    assert sorted(os.listdir()) == ["out", "u.npy"]


def test_a_file_larger_than_memory_is_mapped(folder):
    huge = np.lib.format.open_memmap("huge.npy", "w+", "f8", (1 << 17, 1 << 16))
    huge[-1, -2:] = 1, 2
    del huge
    assert status_of("pack", "huge.npy", "--select", "-1, -3:", "-o", "m") == 0
    assert np.fromfile("m").tolist() == [0, 1, 2]


def test_the_module_runs_and_writes_to_a_pipe():
    command = [
        sys.executable,
        "-m",
        "dunnage",
        "pack",
        "u.npy",
        "--select",
        "1,2,3",
        "-o",
        "/dev/stdout",
    ]
    assert (
        subprocess.run(command, capture_output=True, check=True).stdout == np.float64(33).tobytes()
    )


def test_info_names_the_processors(capsys):
    assert status_of("info") == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert "cpu" in names
    assert "gpu" in names or "cuda:0" in names


def test_bench_checks_and_reports_each_case(capsys):
    assert status_of("bench") == 0
    assert sum(line.endswith("x") for line in capsys.readouterr().out.splitlines()) == 8
    assert status_of("bench", "--device", "sim:0") == 1


@pytest.mark.parametrize("name", ["-", "/dev/stdout", "/dev/fd/1"])
def test_standard_output_is_added_to_and_not_replaced(capfd, name):
    print("before", flush=True)
    np.save("text.npy", np.array(b"packed"))
    assert status_of("pack", "text.npy", "-o", name) == 0
    assert capfd.readouterr().out == "before\npacked"


@pytest.mark.parametrize("name", ["loop", "missing/", "missing/m", ".", ""])
def test_an_output_that_cannot_be_a_file(capsys, name):
    os.symlink("loop", "loop")
    assert status_of("pack", "u.npy", "-o", name) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert sorted(os.listdir()) == ["loop", "u.npy"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_kill_that_comes_twice_leaves_no_part_behind(folder, name):
    code = f"""if True:
        import os, pathlib, signal, dunnage.cli
        unlink = pathlib.Path.unlink
        os.fsync = lambda descriptor: signal.raise_signal(signal.{name})
        pathlib.Path.unlink = lambda path: (os.fsync(0), unlink(path))
        signal.signal(signal.{name}, signal.SIG_DFL)
        dunnage.cli.main(["pack", "u.npy", "-o", "out"])
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode > 128
    assert os.listdir() == ["u.npy"]
