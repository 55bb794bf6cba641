"""Running several kernels on the CPU or one GPU, after the work already queued on their arrays."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ...memory import (
    Gpu,
    StreamLike,
    View,
    follow_demands,
    follow_libraries,
    heed_interrupt,
    host_view,
    libraries_of,
    stream_handle,
    wait_for,
)
from ..language.definition import KernelFunction
from .grids import gpu_kernel
from .threads import HostTask, host_kernel, repeat_tasks

# A kernel with its arguments, for `Processor.run`.
Task = Callable[..., Any]

_GPU_THREADS, _MOST_BLOCKS = 256, 1 << 16
# A second thread pays off above this many simple operations.
_THREAD_WORK = 1 << 19


class Processor:
    """One caller's use of a processor. `run` does not wait for a GPU; `wait` does."""

    def __init__(
        self, gpu: Gpu | None, after: Sequence[View] = (), stream: StreamLike = None
    ) -> None:
        self.gpu, self.device = gpu, "cpu" if gpu is None else gpu.name
        self._views, self._libraries = after, libraries_of(after)
        self._handle = 0
        if gpu is None:
            wait_for(after, stream)
        elif stream is None:
            self._handle = follow_libraries(self._libraries, gpu)
        else:
            self._handle = stream_handle(stream, gpu)
            follow_demands(self._libraries, gpu, self._handle)
        self.stream = self._handle or None

    def refuse_capture(self, what: str) -> None:
        if self.gpu is not None and self.gpu.capturing(self._handle):
            raise ValueError(f"a graph cannot capture {what}")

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
    ) -> Task:
        """A task that runs blocks of a kernel, each of `threads` threads on a GPU."""
        if self.gpu is not None:
            launchable = gpu_kernel(function, self.gpu, threads, len(words), **structure)
            return launchable.prepare(tasks, *arguments, *words)
        kernel = host_kernel(function, len(words), **structure)
        threads = 1 if work < _THREAD_WORK else 0
        return HostTask(kernel, tasks, (*arguments, *words), threads)

    def loop(
        self,
        function: KernelFunction,
        turns: int,
        *arguments: float,
        work: int = 8,
        words: Sequence[int] = (),
        **structure: Hashable,
    ) -> Task:
        """A task that runs a kernel's parallel loop, with about `work` operations a turn."""
        if self.gpu is None:
            blocks = min(1 + turns * work // _THREAD_WORK, 256)
        else:
            blocks = min(1 + turns // _GPU_THREADS, _MOST_BLOCKS)
        return self.tasks(
            function, blocks, _GPU_THREADS, turns * work, arguments, words, **structure
        )

    def run(self, tasks: Sequence[Task], keep: object) -> None:
        """Run the tasks in order. `keep` owns any memory that they use other than the arrays."""
        if self.gpu is not None:
            self.gpu.tickets.submit(
                tasks, self._handle, object(), self._views, keep, self._libraries
            )
        else:
            for task in tasks:
                heed_interrupt()
                task()

    def repeat(self, tasks: Sequence[Task], times: int, keep: object, until: int = 0) -> None:
        """Run the tasks `times` times.

        The CPU stops early once the word at `until` is set. Ctrl-C does not interrupt its loop.
        """
        if self.gpu is not None or times == 1:
            self.run([*tasks] * times, keep)
        else:
            heed_interrupt()
            repeat_tasks(tasks, times, until)  # type: ignore[arg-type]

    def wait(self) -> None:
        if self.gpu is not None:
            self.gpu.synchronize(self._handle)
            self.gpu.tickets.collect()
