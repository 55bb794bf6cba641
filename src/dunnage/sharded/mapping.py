"""Running one task on each device at once, and timing it."""

import contextvars
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

from ..memory import Gpu, parse_device

# A thread keeps to its device, since libraries make handles and streams for each thread.
_idle: defaultdict[str, list[ThreadPoolExecutor]] = defaultdict(list)
os.register_at_fork(after_in_child=_idle.clear)


_interrupted: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("interrupted")


def heed_interrupt() -> None:
    """Within a long task: pass on a Ctrl-C, which Python gives to the main thread alone."""
    event = _interrupted.get(None)
    if event is not None and event.is_set():
        raise KeyboardInterrupt


def _timed(task: Callable[[], Any], gpu: Gpu | None) -> tuple[Any, float]:
    start = perf_counter()
    if gpu is None:
        return task(), perf_counter() - start
    with gpu.current():
        try:
            result = task()
        finally:
            gpu.synchronize(None)
    return result, perf_counter() - start


def _worker(device: str) -> ThreadPoolExecutor:
    try:
        return _idle[device].pop()
    except IndexError:
        return ThreadPoolExecutor(1, f"dunnage-{device}")


def run_at_once(
    tasks: Sequence[Callable[[], Any]], devices: Sequence[str]
) -> list[tuple[Any, float]]:
    """Each task's result and seconds. All have ended, on their GPUs too, before any is raised."""
    gpus = [parse_device(device).gpu for device in devices]
    for gpu in filter(None, set(gpus)):
        # The tasks' threads know nothing of this one's streams.
        gpu.synchronize(None)
    if len(tasks) == 1:
        return [_timed(tasks[0], gpus[0])]
    workers = list(map(_worker, devices))
    context, interrupted = contextvars.copy_context(), threading.Event()
    context.run(_interrupted.set, interrupted)
    futures = [
        worker.submit(context.copy().run, _timed, task, gpu)
        for worker, task, gpu in zip(workers, tasks, gpus, strict=True)
    ]
    try:
        wait(futures)
    except KeyboardInterrupt:
        # The tasks are still using the shards, which the caller may be about to free.
        interrupted.set()
        wait(futures)
        raise
    for device, worker in zip(devices, workers, strict=True):
        _idle[device].append(worker)
    return [future.result() for future in futures]
