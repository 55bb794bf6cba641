"""Kernels compiled for a GPU, real or simulated, and their launches."""

import ctypes
from collections.abc import Hashable

from ..memory import CudaGpu, DeviceError, Gpu, Launch, SimGpu
from .compiler import once
from .cuda import ptx
from .definition import Definition, KernelFunction
from .sim import grid_function
from .submit import FUNCTIONS, shortcut

# Every GPU takes 4 KiB of arguments.
MOST_WORDS = 512


class GpuLaunchable:
    """A kernel compiled for one GPU."""

    def __init__(self, definition: Definition, gpu: Gpu) -> None:
        self.definition = definition
        self._gpu = gpu
        self._format = definition.format()
        if isinstance(gpu, CudaGpu):
            name, code = ptx(definition, gpu.capability)
            self._function = gpu.load(code, name)
            self._driver = tuple(map(gpu.entry_point, FUNCTIONS))
        else:
            address = once(("sim", definition), lambda: grid_function(definition))
            self._grid = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_uint32)(address)

    def prepare(self, blocks: int, *arguments: float) -> Launch:
        """A launch with these arguments, to be queued on any stream, any number of times."""
        gpu, definition = self._gpu, self.definition
        unused = len(definition.fixed) + definition.words - len(arguments)
        packed = self._format.pack(*arguments, *[0] * unused)
        if isinstance(gpu, CudaGpu):
            launch = gpu.prepare(self._function, blocks, definition.threads, packed)
            launch.shortcut = shortcut((*self._driver, *launch.words))
            return launch
        assert isinstance(gpu, SimGpu)

        def run() -> None:
            gpu.launches += 1
            if self._grid(packed, blocks):
                raise DeviceError(
                    f"kernel {definition.name} used a misaligned address on {gpu.name}"
                )

        return lambda stream: gpu.enqueue(stream, run)


def gpu_kernel(
    function: KernelFunction, gpu: Gpu, /, threads: int, words: int = 0, **structure: Hashable
) -> GpuLaunchable:
    """A kernel for blocks of `threads` threads, with room for `words` integers in its Words."""
    definition = Definition(function, tuple(structure.items()), threads, words)
    return once((gpu, definition), lambda: GpuLaunchable(definition, gpu))
