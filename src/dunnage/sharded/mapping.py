"""Running one task on each device at once, and timing it."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

from ..memory import Gpu, parse_device, uninterrupted

# A thread keeps to its device, since libraries make handles and streams for each thread.
_idle: defaultdict[str, list[ThreadPoolExecutor]] = defaultdict(list)
os.register_at_fork(after_in_child=_idle.clear)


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
        return ThreadPoolExecutor(1, f"shard-{device}")


def run_at_once(
    tasks: Sequence[Callable[[], Any]], devices: Sequence[str], *, impatient: bool = False
) -> list[tuple[Any, float]]:
    """Return each task's result and seconds. Errors are raised once all tasks and GPUs are done.

    With `impatient`, for tasks that may never end, a second Ctrl-C stops the wait.
    """
    gpus = [parse_device(device).gpu for device in devices]
    for gpu in filter(None, set(gpus)):
        # The tasks' threads know nothing of this one's streams.
        gpu.synchronize(None)
    if len(tasks) == 1:
        return [_timed(tasks[0], gpus[0])]
    # The tasks are using the shards, which the caller may free or restore as soon as we raise.
    with uninterrupted(impatient=impatient) as interrupts:
        workers, context = list(map(_worker, devices)), interrupts.context_for_tasks()
        futures = [
            worker.submit(context.copy().run, _timed, task, gpu)
            for worker, task, gpu in zip(workers, tasks, gpus, strict=True)
        ]
        wait(futures)
        for device, worker in zip(devices, workers, strict=True):
            _idle[device].append(worker)
        return [future.result() for future in futures]
