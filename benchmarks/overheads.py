"""What a call costs beyond moving bytes: call time, compile time, threads and memory."""

import os
import resource
import time
import tracemalloc
from functools import partial

import numpy as np
from mpi4py import MPI
from timing import header, medians, mpi_library, processor, row

import dunnage as dn
from dunnage.kernel import counts

rng = np.random.default_rng(0)


def calls():
    base = rng.random((16, 8))
    view, out = base[:, :2], np.empty(256, np.uint8)
    plan, shaped = dn.Plan(view), out.view("f8").reshape(16, 2)
    vector = MPI.DOUBLE.Create_vector(16, 2, 8).Commit()
    memory, comm = base.ravel()[: vector.extent // 8], MPI.COMM_SELF
    assert plan.pack().tobytes() == view.tobytes()
    times = medians(
        {
            "Plan.pack": lambda: plan.pack(out),
            "Plan.unpack": lambda: plan.unpack(out),
            "mpi4py's Datatype.Pack": lambda: vector.Pack(memory, out, 0, comm),
            "np.copyto": lambda: np.copyto(shaped, view),
            "dn.pack, unplanned": lambda: dn.pack(view, out=out),
            "dn.unpack, unplanned": lambda: dn.unpack(out, view),
            "dn.copy": lambda: dn.copy(shaped, view),
            "Plan.rebind": lambda: plan.rebind(view),
        }
    )
    header("256 bytes", "microseconds")
    for name, value in times.items():
        row(name, value)


def random_slice(bases):
    base = bases[rng.integers(len(bases))]
    cuts = [
        slice(*np.sort(rng.integers(0, n + 1, 2)) + np.array([0, 1]), rng.choice([1, 1, 1, 2, 3]))
        for n in base.shape
    ]
    view = np.flip(base[tuple(cuts)], np.flatnonzero(rng.random(base.ndim) < 0.2))
    return view.transpose(rng.permutation(base.ndim)) if rng.random() < 0.3 else view


def compiles():
    shapes = [(5000,), (200, 300), (40, 50, 60), (9, 12, 14, 16), (3000, 3)]
    types = ["u1", "i2", "f4", "f8", "c16"]
    bases = [rng.integers(0, 99, shape).astype(dtype) for shape in shapes for dtype in types]
    before, slow = counts["compiled"], []
    for _ in range(10_000):
        view, known = random_slice(bases), counts["compiled"]
        start = time.perf_counter()
        message = dn.pack(view)
        if counts["compiled"] > known:
            slow.append(1e3 * (time.perf_counter() - start))
        assert message.tobytes() == view.tobytes()
    header("10,000 random slices", "kernels compiled", "median ms", "slowest ms")
    row(
        "five types, one to four axes",
        counts["compiled"] - before,
        float(np.median(slow)),
        max(slow),
    )


def threads():
    header("bytes", "1 thread", f"{dn.get_num_threads()} threads")
    most = dn.get_num_threads()
    for edge in (16, 48, 64, 96, 256):
        plan = dn.Plan(rng.random((edge + 4,) * 3)[:edge, :edge, :edge])
        out = plan.pack()
        times = medians(
            {n: lambda n=n, p=plan, o=out: (dn.set_num_threads(n), p.pack(o)) for n in (1, most)}
        )
        row(f"{plan.nbytes:,}", times[1], times[most])
    dn.set_num_threads(most)


def milliseconds(function):
    start = time.perf_counter()
    result = function()
    return result, 1e3 * (time.perf_counter() - start)


def datatypes():
    t = dn.types
    header("datatype", "ms to describe", "ms to plan", "ms to pack", "MPI's ms to pack", "peak MiB")
    huge = medians({0: lambda: t.vector(10**6, 1, 2, t.vector(10**6, 1, 3, t.DOUBLE))})[0]
    row("10^12 elements", huge / 1e3, None, None, None, None)
    members = [(t.INT, t.DOUBLE, t.SHORT, t.LONG_INT)[n] for n in rng.integers(0, 4, 5000)]
    for name, count, describe in [
        ("indexed, 1 million blocks of 1 to 8", 10**6, lambda *a: t.indexed(*a, t.FLOAT)),
        ("indexed, 10 million blocks of 1 to 8", 10**7, lambda *a: t.indexed(*a, t.FLOAT)),
        ("struct, 5,000 members", 5000, lambda n, at: t.struct(n, 16 * at, members)),
    ]:
        lengths = rng.integers(1, 9, count)
        places = np.cumsum(lengths + rng.integers(0, 4, count)) - lengths
        buffer = rng.integers(0, 256, describe(lengths, places).extent + 64, np.uint8)
        datatype, describing = milliseconds(partial(describe, lengths, places))
        plan, planning = milliseconds(partial(dn.Plan, dn.typed(buffer, datatype)))
        ours, theirs = plan.pack(), t.to_mpi(datatype)
        mpi_pack = partial(
            theirs.Pack, buffer[: theirs.extent], other := ours * 0, 0, MPI.COMM_SELF
        )
        times = medians({0: partial(plan.pack, ours), 1: mpi_pack}, rounds=5)
        assert np.array_equal(ours, other)
        tracemalloc.start()
        dn.Plan(dn.typed(buffer, describe(lengths, places)))
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        row(name, describing, planning, times[0] / 1e3, times[1] / 1e3, peak)


def resident_mib():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 2**20


def memory():
    header("calls on changing arrays", "resident MiB")
    for done in range(1, 100_001):
        field = np.ones((rng.integers(2, 300), rng.integers(2, 40)))
        selection = field[1:, ::2] if done % 2 else dn.take(field, rng.integers(0, 2, 9))
        dn.Plan(selection).pack() if done % 10 == 0 else dn.pack(selection)
        if done % 25_000 == 0:
            row(f"{done:,}", resident_mib())

    view = rng.random((4096, 4096)).T
    out = dn.pack(view)
    tracemalloc.start()
    dn.unpack(dn.pack(view[::-1], out=out, datarep="external32"), view)
    header("message bytes", "peak bytes allocated to pack and unpack it")
    row(f"{out.nbytes:,}", f"{tracemalloc.get_traced_memory()[1]:,}")


if __name__ == "__main__":
    os.environ["DUNNAGE_CACHE_DIR"] = ""
    print(f"{processor()}; NumPy {np.__version__}; {mpi_library()}")
    start = time.perf_counter()
    dn.Plan(np.ones((4, 4))[:, :1]).pack()
    first = 1e3 * (time.perf_counter() - start)
    print(f"The first plan of a process, with no disk cache: {first:.0f} ms")
    for part in (calls, compiles, threads, memory):
        part()
    dn.set_num_threads(1)
    datatypes()
