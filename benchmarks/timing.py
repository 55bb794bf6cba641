"""Timing and reporting, the same for every benchmark."""

import random
import statistics
import time
import timeit

from dunnage.kernel import host_machine, vector_bytes


def medians(contenders, seconds=0.4, rounds=31):
    """The median microseconds of each function. They take turns, so all meet the same noise."""
    repeats = {}
    for name, function in contenders.items():
        function()
        start = time.perf_counter()
        function()
        once = time.perf_counter() - start
        repeats[name] = max(1, min(20_000, int(seconds / rounds / once)))
    samples = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, function in random.Random(turn).sample(list(contenders.items()), len(contenders)):
            function()  # The others have just used the cache.
            samples[name].append(timeit.timeit(function, number=repeats[name]) / repeats[name])
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}


def slowest_rank(comm, contenders, rounds=21, before=lambda: None):
    """The median milliseconds that the slowest rank takes for each function, in turns."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            before()
            comm.Barrier()
            start = time.perf_counter()
            function()
            samples[name].append(max(comm.allgather(time.perf_counter() - start)))
    return [1e3 * statistics.median(times) for times in samples.values()]


def cell(value):
    if isinstance(value, float):
        return (
            f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
        )
    return "" if value is None else str(value)


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*values):
    print("| " + " | ".join(map(cell, values)) + " |", flush=True)


def processor():
    return f"{host_machine().cpu}, {8 * vector_bytes()}-bit vectors"


def mpi_library():
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"
