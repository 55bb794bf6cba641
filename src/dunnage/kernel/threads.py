"""The thread pool that runs a kernel's blocks on the CPU.

The caller starts on the blocks at once, and workers join in as they wake. So a slow or busy
worker delays nothing, and a call returns only when every block is done.
"""

import ctypes
import os
import queue
import threading
from collections.abc import Callable, Hashable
from functools import cache

from .cores import get_num_threads
from .definition import Definition, Int, KernelFunction
from .host import host_blocks, host_function
from .language import Kernel, Pointer
from .types import i32, i64

_FUNCTION, _ARGUMENTS, _BLOCKS, _TAKEN, _DONE = range(5)
_Job = ctypes.c_int64 * 5


def work_on(k: Kernel, job: Pointer, wait: Int) -> None:
    """Run blocks of a job until none is left. With `wait`, stay until all are done."""
    job = job.of(i64)
    blocks = job[_BLOCKS]
    with k.loop() as loop:
        block = (job + _TAKEN).atomic_add(1)
        loop.leave_if(block >= blocks)
        k.call(job[_FUNCTION], job[_ARGUMENTS], block, blocks)
        (job + _DONE).atomic_add(1)
    k.leave_if(wait == 0)
    with k.loop() as loop:
        loop.leave_if((job + _DONE).atomic_add(0) == blocks)
        k.call("sched_yield", result=i32)


@cache
def _work_on() -> Callable[[object, int], int]:
    # ctypes releases the GIL for the call.
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(host_function(work_on))


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.jobs: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.lock = threading.Lock()
        self.workers = 0

    def invite(self, job: object, helpers: int) -> None:
        if self.workers < helpers:
            self._grow(helpers)
        for _ in range(min(helpers, self.workers)):
            self.jobs.put(job)

    def _grow(self, helpers: int) -> None:
        with self.lock:
            while self.workers < helpers:
                try:
                    threading.Thread(target=self._serve, name="dunnage", daemon=True).start()
                except RuntimeError:
                    return  # Out of threads, or at exit: the caller does the work.
                self.workers += 1

    def _serve(self) -> None:
        while True:
            _work_on()(self.jobs.get(), 0)


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


class HostLaunchable:
    """A kernel compiled for the CPU."""

    def __init__(self, definition: Definition) -> None:
        self.address = host_blocks(definition)
        self._pack = definition.format().pack
        word = ctypes.c_int64
        self._run = ctypes.CFUNCTYPE(word, ctypes.c_char_p, word, word)(self.address)

    def run(self, blocks: int, *arguments: float, threads: int | None = None) -> None:
        """Run all blocks, on at most `threads` threads, with the GIL released."""
        packed = self._pack(*arguments)
        if blocks == 1:
            self._run(packed, 0, 1)
            return
        work = _work_on()
        job = _Job(self.address, ctypes.cast(packed, ctypes.c_void_p).value, blocks)  # type: ignore[arg-type]
        try:
            _pool.invite(job, min(blocks, threads or get_num_threads()) - 1)
        finally:
            # Even after Ctrl-C, the arrays must outlive the workers' use of them.
            work(job, 1)


@cache
def host_kernel(function: KernelFunction, /, **structure: Hashable) -> HostLaunchable:
    """A kernel compiled for this processor's vector units."""
    return HostLaunchable(Definition(function, tuple(structure.items())))
