"""Kernels compiled for a GPU, real or simulated, and their launches."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import NamedTuple

from ...memory import CudaGpu, DeviceError, Gpu, Launch, SimGpu
from ..compiler import once
from ..counting import KERNELS, counters
from ..language.definition import Definition, KernelFunction
from ..targets.cuda import ptx
from ..targets.sim import grid_function
from .submit import FUNCTIONS, launch_words, submitter


class GpuLaunchable:
    """A kernel compiled for one GPU."""

    def __init__(self, definition: Definition, gpu: Gpu) -> None:
        self.definition = definition
        self._gpu = gpu
        self._format = definition.format()
        if isinstance(gpu, CudaGpu):
            name, code = ptx(definition, gpu.capability)
            self._function = gpu.load(code, name)
        else:
            address = once(("sim", definition), lambda: grid_function(definition))
            self._grid = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_uint32)(address)

    def prepare(self, blocks: int, *arguments: float) -> Launch:
        """A launch with these arguments, to be queued on any stream, any number of times."""
        return bind_grids(self._gpu, [Grid(self, blocks, arguments)])(b"")

    def _packed(self, arguments: Sequence[float]) -> bytes:
        return self._format.pack(*arguments, *[0] * (self._format.size // 8 - len(arguments)))


class Grid(NamedTuple):
    """A launch. The addresses in `slots` are given later, and passed after the `arguments`."""

    kernel: GpuLaunchable
    blocks: int
    arguments: tuple[float, ...]
    slots: tuple[int, ...] = ()


def bind_grids(gpu: Gpu, grids: Sequence[Grid]) -> Callable[[bytes], Launch]:
    """A function from all slots' addresses, as 64-bit words, to a Launch that queues `grids`."""
    if isinstance(gpu, SimGpu):
        return partial(partial, _queue_simulated, gpu, grids)
    launches = [
        launch_words(
            kernel._function,
            blocks,
            kernel.definition.threads,
            kernel._packed(arguments)[: 8 * len(arguments)],
            slots,
        )
        for kernel, blocks, arguments, slots in grids
    ]
    return submitter(_driver_words(gpu), launches)


@cache
def _driver_words(gpu: CudaGpu) -> tuple[int, ...]:
    return *map(gpu.entry_point, FUNCTIONS), gpu.context


def _queue_simulated(
    gpu: SimGpu, grids: Sequence[Grid], addresses: bytes, stream: int, event: int
) -> None:
    def run(kernel: GpuLaunchable, blocks: int, packed: bytes) -> None:
        gpu.launches += 1
        if kernel._grid(packed, blocks):
            name = kernel.definition.name
            raise DeviceError(f"kernel {name} used a misaligned address on {gpu.name}")

    words = memoryview(addresses).cast("q")
    counters[KERNELS] += len(grids)
    for kernel, blocks, arguments, slots in grids:
        packed = kernel._packed([*arguments, *(words[slot] for slot in slots)])
        gpu.enqueue(stream, partial(run, kernel, blocks, packed))


def gpu_kernel(
    function: KernelFunction, gpu: Gpu, /, threads: int, words: int = 0, **structure: Hashable
) -> GpuLaunchable:
    """A kernel for blocks of `threads` threads, with room for `words` integers in its Words."""
    definition = Definition(function, tuple(structure.items()), threads, words)
    return once((gpu, definition), lambda: GpuLaunchable(definition, gpu))
