"""The CPU or one GPU, as a place to keep rows of numbers and to run kernels on them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..kernel import KernelFunction, Type, f32, f64, gpu_kernel, host_kernel
from ..memory import Dtype, Gpu, Lane, StreamLike, View, device_view, host_view, wait_for, wrap
from ..sharded import heed_interrupt

Step = Callable[..., Any]

# The CPU's vectors may start at a row's last number.
_SLACK = 32
_GPU_THREADS, _MOST_BLOCKS = 256, 1 << 16
# A second thread pays from this many simple operations on.
_THREAD_WORK = 1 << 19


def real_type(dtype: Dtype) -> Type:
    return f32 if dtype.itemsize == 4 else f64


class Rows(NamedTuple):
    """Rows of `count` numbers, `pitch` apart, in memory that `whole` keeps."""

    whole: View
    address: int
    dtype: Dtype
    rows: int
    count: int  # type: ignore[assignment]
    pitch: int

    def cut(self, start: int, stop: int) -> "Rows":
        return self._replace(address=self.address + start * self.dtype.itemsize, count=stop - start)

    def band(self, first: int, rows: int) -> "Rows":
        return self._replace(
            address=self.address + first * self.pitch * self.dtype.itemsize, rows=rows
        )

    def array(self) -> Any:
        whole, size = self.whole, self.dtype.itemsize
        place = (self.address, (self.rows, self.count), (self.pitch * size, size), self.dtype)
        view = View(whole.array, *place, False, whole.gpu, whole.library, whole.keep)
        return view.as_numpy() if whole.gpu is None else wrap(view, whole.gpu.name)


class Processor:
    """One caller's use of a processor. `run` does not wait for a GPU; `wait` does."""

    def __init__(
        self, gpu: Gpu | None, after: Sequence[View] = (), stream: StreamLike = None
    ) -> None:
        self.gpu, self.device = gpu, "cpu" if gpu is None else gpu.name
        self._lane = None if gpu is None else Lane(gpu, after, stream)
        self.stream = None if self._lane is None else self._lane.handle
        if self._lane is None:
            wait_for(after, stream)
        elif self._lane.gpu.capturing(self._lane.handle):
            raise ValueError("a graph cannot capture a sum over pairs, which waits for its result")

    def rows(self, rows: int, count: int, dtype: Any) -> Rows:
        # An odd number of lines, so that rows do not share the sets of a cache.
        dtype, pitch = np.dtype(dtype), (-(-count // _SLACK) + 1 | 1) * _SLACK
        nbytes = max(rows, 1) * pitch * dtype.itemsize
        whole = (
            host_view(nbytes, [])
            if self.gpu is None
            else device_view(nbytes, self.gpu, may_wait=True)
        )
        return Rows(whole, whole.address, dtype, rows, count, pitch)

    def mailbox(self, count: int) -> tuple[Any, int]:
        """Zeroed integers that kernels can write and the host can read, and their address."""
        view = host_view(8 * count, [], self.gpu)
        words = view.as_numpy().view(np.int64)
        words[:] = 0
        return words, view.address

    def tasks(
        self,
        function: KernelFunction,
        tasks: int,
        threads: int,
        work: int,
        arguments: Sequence[float],
        words: Sequence[int] = (),
        **structure: Hashable,
    ) -> Step:
        """A step that runs blocks of a kernel, each of `threads` threads on a GPU."""
        if self.gpu is not None:
            launchable = gpu_kernel(function, self.gpu, threads, len(words), **structure)
            return launchable.prepare(tasks, *arguments, *words)
        run = host_kernel(function, len(words), **structure).run
        return partial(run, tasks, *arguments, *words, threads=1 if work < _THREAD_WORK else None)

    def loop(
        self,
        function: KernelFunction,
        turns: int,
        *arguments: float,
        work: int = 8,
        **structure: Hashable,
    ) -> Step:
        """A step that runs a kernel's parallel loop, with about `work` operations a turn."""
        if self.gpu is None:
            blocks = min(1 + turns * work // _THREAD_WORK, 256)
        else:
            blocks = min(1 + turns // _GPU_THREADS, _MOST_BLOCKS)
        return self.tasks(function, blocks, _GPU_THREADS, turns * work, arguments, **structure)  # type: ignore[arg-type]

    def run(self, steps: Sequence[Step], keep: object) -> None:
        """`keep` holds the memory that the steps use."""
        if self._lane is not None:
            self._lane.queue(steps, keep)
        else:
            for step in steps:
                heed_interrupt()
                step()

    def wait(self) -> None:
        if self._lane is not None:
            self._lane.wait()
