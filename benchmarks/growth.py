"""Set-up times at one and at ten times the size. Each is a first call, with nothing remembered."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial

import numpy as np
from mpi4py import MPI
from timing import header, mpi_library, processor, row

import dunnage as dn


def columns(n):
    a = np.zeros((100, 2 * n))
    return partial(dn.CopyPlan, *((a[:, 2 * j], a[:, 2 * j + 1]) for j in range(n)))


def fields(n):
    return partial(dn.Halo.grid((98,), 1, periodic=True).exchange, *np.zeros((100, n)).T)


def shards(n):
    return partial(dn.ShardedArray.from_array, np.zeros((4 * n, 8)), ["cpu"] * n, halo=1)


def reshard(n):
    return partial(shards(n)().reshard, weights=[1, 2] * (n // 2))


def interleaved(n):
    t = dn.types
    both = t.struct([1, 1], [0, 8], [t.vector(m, 1, 2, t.DOUBLE) for m in (n, n - 1)])
    # A range of one value leaves the check, and next to nothing else.
    return partial(dn.Plan(dn.typed(np.zeros(2 * n - 1), both)).unpack_range, bytes(8), 0)


def reused_part(levels):
    theirs = MPI.INT
    for _ in range(levels):
        other = theirs.Create_resized(0, theirs.extent)
        theirs = MPI.Datatype.Create_struct([1, 1], [0, theirs.extent], [theirs, other])
    return partial(dn.types.from_mpi, theirs)


def cost(prepare, size):
    """The median milliseconds, and the peak KiB."""
    times = []
    for _ in range(6):
        dn.release_memory()
        call, start = prepare(size), time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    dn.release_memory()
    call = prepare(size)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1] / 1024
    tracemalloc.stop()
    return statistics.median(times[1:]), peak


def import_milliseconds(statement):
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, which the first run writes here.
        settings = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        command = [sys.executable, "-c", code]
        runs = [float(subprocess.check_output(command, env=settings)) for _ in range(10)]
    return 1e3 * statistics.median(runs[1:])


if __name__ == "__main__":
    print(f"{processor()}; {mpi_library()}")
    header("set-up", "n", "ms", "ms at 10 n", "ratio", "peak KiB", "at 10 n")
    for name, prepare, size in [
        ("CopyPlan over n pairs of columns of one array", columns, 200),
        ("a halo's first exchange of n columns of one array", fields, 100),
        ("ShardedArray of n shards, with a halo", shards, 100),
        ("its reshard", reshard, 100),
        ("checking interleaved vectors of n and n - 1 blocks", interleaved, 1_000_000),
        ("from_mpi, with a part reused at each of n levels", reused_part, 2),
    ]:
        (small, memory), (large, more) = cost(prepare, size), cost(prepare, 10 * size)
        row(name, f"{size:,}", small, large, large / small, memory, more)
    header("import", "ms")
    for modules in (
        "numpy, llvmlite.binding",
        "dunnage",
        "dunnage.fec, dunnage.nbody, dunnage.udp",
    ):
        row(modules, import_milliseconds(f"import {modules}"))
