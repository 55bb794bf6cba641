"""The thread pool that runs a kernel's blocks on the CPU.

Workers live in compiled code, and never take the GIL. The caller starts on the blocks at once
and workers join in as they wake, so a slow or busy one delays nothing.
"""

import array
import ctypes
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from ...memory import uninterrupted
from ..counting import KERNELS, counters
from ..language.definition import Definition, Int, KernelFunction
from ..language.kernels import Kernel, Pointer
from ..language.types import i32, i64
from ..targets.host import host_blocks, host_callable, host_function
from .cores import get_num_threads

# The pool's words. It runs one job at a time, and the job's words change only between jobs.
_BUSY, _FUNCTION, _ARGUMENTS, _BLOCKS, _HELPERS, _WORKERS = range(6)
# The blocks left and done, the workers that may still join, and those awake. These change all the
# time, so each has a cache line of its own.
_LEFT, _DONE, _MAY_JOIN, _AWAKE, _SEMAPHORE, _WORDS = range(16, 112, 16)

# A worker stays awake for this many yields, a fraction of a millisecond, in case more work comes.
_IDLE_YIELDS = 1000
# Python sees Ctrl-C only between calls.
_WORK_BETWEEN_PAUSES = 1 << 28


def _wake_two(k: Kernel, pool: Pointer) -> None:
    # Each worker that joins wakes two more, so that no one thread makes all the system calls.
    for _ in range(2):
        with k.when((pool + _AWAKE).atomic_load() < pool[_HELPERS]):
            (pool + _AWAKE).atomic_add(1)
            k.call("sem_post", pool + _SEMAPHORE, result=i32)


def _work(k: Kernel, pool: Pointer) -> None:
    with k.loop() as loop:
        left = (pool + _LEFT).atomic_add(-1)
        loop.leave_if(left <= 0)
        k.call(pool[_FUNCTION], pool[_ARGUMENTS], pool[_BLOCKS] - left, pool[_BLOCKS])
        (pool + _DONE).atomic_add(1)


def serve(k: Kernel, pool: Pointer) -> None:
    """A worker's main loop, which never returns."""
    pool = pool.of(i64)
    with k.loop():
        with k.loop() as asleep:  # A signal ends the wait too.
            asleep.leave_if(k.call("sem_wait", pool + _SEMAPHORE, result=i32) == 0)
        yields_left = k.variable(_IDLE_YIELDS)
        with k.loop() as awake:
            with (
                k.when((pool + _MAY_JOIN).atomic_load() > 0),
                k.when((pool + _MAY_JOIN).atomic_add(-1) > 0),
            ):
                _wake_two(k, pool)
                _work(k, pool)
                yields_left.value = _IDLE_YIELDS
            yields_left.value -= 1
            awake.leave_if(yields_left.value == 0)
            k.call("sched_yield", result=i32)
        (pool + _AWAKE).atomic_add(-1)


def share(
    k: Kernel, pool: Pointer, function: Int, arguments: Int, blocks: Int, threads: Int
) -> None:
    """Run all blocks of a kernel. The workers help, unless another caller is using the pool."""
    pool = pool.of(i64)
    for alone in k.cases((pool + _BUSY).atomic_swap(1) != 0):
        if alone:
            for block in k.range(0, blocks):
                k.call(function, arguments, block, blocks)
            continue
        pool[_FUNCTION], pool[_ARGUMENTS], pool[_BLOCKS], pool[_DONE] = (
            function,
            arguments,
            blocks,
            0,
        )
        pool[_HELPERS] = (threads - 1).minimum(pool[_WORKERS])
        (pool + _LEFT).atomic_swap(blocks)
        (pool + _MAY_JOIN).atomic_swap(pool[_HELPERS])
        _wake_two(k, pool)
        _work(k, pool)
        (pool + _MAY_JOIN).atomic_swap(0)
        with k.loop() as loop:
            loop.leave_if((pool + _DONE).atomic_load() == blocks)
            k.call("sched_yield", result=i32)
        (pool + _BUSY).atomic_swap(0)


class _Pool:
    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        # Never freed, since workers use it until the process ends.
        self.address: int = libc.malloc(8 * _WORDS)
        self.words = (ctypes.c_int64 * _WORDS).from_address(self.address)
        self._init_semaphore = libc.sem_init
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self.words[:] = [0] * _WORDS
        self._usable = not self._init_semaphore(
            ctypes.c_void_p(self.address + 8 * _SEMAPHORE), 0, 0
        )

    def start_workers(self, workers: int) -> None:
        if self.words[_WORKERS] >= workers or not self._usable:
            return
        worker = host_callable(serve)
        with uninterrupted(), self._lock:
            while self.words[_WORKERS] < workers:
                try:
                    name = "dunnage-worker"
                    threading.Thread(None, worker, name, [self.address], daemon=True).start()
                except RuntimeError:
                    return  # Out of threads, or at exit: the caller does the work.
                self.words[_WORKERS] += 1


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


@cache
def _share() -> Callable[..., int]:
    """`host_callable`, but for arguments that come as bytes."""
    word = ctypes.c_int64
    return ctypes.CFUNCTYPE(word, word, word, ctypes.c_char_p, word, word)(host_function(share))


class HostLaunchable:
    """A kernel compiled for the CPU."""

    def __init__(self, definition: Definition) -> None:
        self.address = host_blocks(definition)
        self._pack = definition.format().pack
        word = ctypes.c_int64
        self._run = ctypes.CFUNCTYPE(word, ctypes.c_char_p, word, word)(self.address)

    def run(self, blocks: int, *arguments: float, threads: int | None = None) -> None:
        """Run all blocks, on at most `threads` threads, with the GIL released."""
        counters[KERNELS] += blocks > 0
        if blocks == 1:
            self._run(self._pack(*arguments), 0, 1)
        elif blocks:
            threads = min(blocks, threads or get_num_threads())
            _pool.start_workers(threads - 1)
            _share()(_pool.address, self.address, self._pack(*arguments), blocks, threads)


@dataclass(slots=True)
class HostTask:
    """A launch with its arguments. If `threads` is 0, it may use all threads."""

    kernel: HostLaunchable
    blocks: int
    arguments: tuple[float, ...]
    threads: int

    def __call__(self) -> None:
        self.kernel.run(self.blocks, *self.arguments, threads=self.threads)


def repeat(
    k: Kernel, pool: Pointer, sharing: Int, tasks: Pointer, count: Int, times: Int, until: Pointer
) -> None:
    """Each task is a function, its arguments, its blocks and its threads."""
    for _ in k.range(0, times):
        for n in k.range(0, count):
            function, arguments, blocks, threads = ((tasks.of(i64) + 4 * n)[at] for at in range(4))
            for alone in k.cases(threads == 1):
                if alone:
                    for block in k.range(0, blocks):
                        k.call(function, arguments, block, blocks)
                else:
                    k.call(sharing, pool, function, arguments, blocks, threads)
        with k.when(until.address != 0):
            k.leave_if(until.of(i64)[0] != 0)


def repeat_tasks(tasks: Sequence[HostTask], times: int, until: int) -> None:
    """Repeat the tasks in one compiled loop. It ends early if `until` points to a non-zero word."""
    packed = [array.array("q", task.kernel._pack(*task.arguments)) for task in tasks]
    table = array.array("q")
    for task, words in zip(tasks, packed, strict=True):
        threads = max(1, min(task.blocks, task.threads or get_num_threads()))
        _pool.start_workers(threads - 1)
        table.extend((task.kernel.address, words.buffer_info()[0], task.blocks, threads))
    counters[KERNELS] += len(tasks) * times
    sharing, place = host_function(share), table.buffer_info()[0]
    host_callable(repeat)(_pool.address, sharing, place, len(tasks), times, until)


def run_steps(
    k: Kernel, pool: Pointer, sharing: Int, steps: Pointer, words: Pointer, threads: Int
) -> None:
    """Run steps until it is time to check for Ctrl-C. words[0] is the number of the next step."""
    steps, words, arguments, work = steps.of(i64), words.of(i64), k.stack(i64, 2), k.variable(0)
    with k.loop() as loop:
        loop.leave_if((words[0] == steps[0]) | (work.value > _WORK_BETWEEN_PAUSES))
        function, table, blocks, cost = ((steps + (1 + 4 * words[0]))[at] for at in range(4))
        arguments[0], arguments[1] = table, (words + 1).address
        for alone in k.cases(threads.minimum(blocks) == 1):
            if alone:
                for block in k.range(0, blocks):
                    k.call(function, arguments, block, blocks)
            else:
                k.call(sharing, pool, function, arguments, blocks, threads.minimum(blocks))
        words[0] += 1
        work.value += cost


class HostSteps:
    """Kernels that run one after another. Each takes a table of its own, and words that all share.

    A step is a kernel, its table, its blocks, and about the number of operations that it does.
    """

    def __init__(self, steps: Sequence[tuple[HostLaunchable, Sequence[int], int, int]]) -> None:
        self._tables = [array.array("q", step[1]) for step in steps]
        self._steps = array.array("q", [len(steps)])
        for (kernel, _, blocks, work), table in zip(steps, self._tables, strict=True):
            self._steps.extend((kernel.address, table.buffer_info()[0], blocks, work))
        self._most_blocks = max((step[2] for step in steps), default=1)
        fixed = (_pool.address, host_function(share), self._steps.buffer_info()[0])
        self._run = partial(host_callable(run_steps), *fixed)

    def start(self, words: bytes) -> Callable[[], None]:
        """A function that runs the steps. After Ctrl-C, calling it again resumes them."""
        state = array.array("q", bytes(8) + words)

        def run() -> None:
            threads = min(get_num_threads(), self._most_blocks)
            _pool.start_workers(threads - 1)
            while (before := state[0]) < self._steps[0]:
                self._run(state.buffer_info()[0], threads)
                counters[KERNELS] += state[0] - before

        return run


@cache
def host_kernel(
    function: KernelFunction, /, words: int = 0, **structure: Hashable
) -> HostLaunchable:
    """A kernel compiled for this processor's vector units, with `words` integers in its Words."""
    return HostLaunchable(Definition(function, tuple(structure.items()), 1, words))
