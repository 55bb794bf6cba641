"""DDTBench and TEMPI on one CPU thread or on a GPU, beside the installed MPI on the CPU.

Usage: python benchmarks/datatypes.py [--device cuda:0] [--sizes] [part of a pattern's name ...]
"""

import argparse
import functools
import statistics

import numpy as np
from mpi4py import MPI
from timing import header, medians, mpi_library, processor, row
from workloads import DDTBENCH, ONLY_SENT, TEMPI, rng

import dunnage as dn
from dunnage.memory import parse_device


@functools.cache
def arenas(device, megabytes):
    """Random bytes on the host, and the same on the device."""
    host = np.empty(megabytes * 1_000_003, np.uint8)
    host.reshape(megabytes, -1)[:] = rng.integers(0, 256, 1_000_003, np.uint8)
    return host, dn.asarray(host, device)


def mpi_calls(arrays, parts, message):
    """MPI's pack and unpack: of the type itself, or of a struct over several arrays."""
    places = [
        dn.address(array) + origin for array, (_, _, origin) in zip(arrays, parts, strict=True)
    ]
    types = [dn.types.to_mpi(datatype) for _, datatype, _ in parts]
    whole = types[0]
    if len(parts) > 1:
        offsets = [place - places[0] for place in places]
        whole = MPI.Datatype.Create_struct([1] * len(parts), offsets, types).Commit()
    # mpi4py takes the count to be the buffer's size over the extent.
    memory, comm = MPI.buffer.fromaddress(places[0], whole.extent), MPI.COMM_SELF
    return lambda: whole.Pack(memory, message, 0, comm), lambda: whole.Unpack(
        message, 0, memory, comm
    )


def measure(name, parts, device):
    """The message's size, then Dunnage's and MPI's microseconds for packing and for unpacking."""
    starts = np.cumsum([0, *(-(-size // 4096) * 4096 + 320 for size, _, _ in parts)])
    arrays, theres = (
        [arena[start : start + size] for start, (size, _, _) in zip(starts, parts, strict=False)]
        for arena in arenas(device, 300 if starts[-1] < 300e6 else 10_000)
    )
    places = zip(theres, parts, strict=True)
    plan = dn.Plan(
        *(dn.typed(there, datatype, 1, origin) for there, (_, datatype, origin) in places)
    )
    theirs = np.empty(plan.nbytes, np.uint8)
    mpi_pack, mpi_unpack = mpi_calls(arrays, parts, theirs)
    mpi_pack()
    ours = plan.pack()
    assert np.array_equal(dn.asarray(ours, "cpu"), theirs)
    ours = theirs if device == "cpu" else ours
    rounds = 21 if device == "cpu" and plan.nbytes < 1 << 24 else 5
    times = [medians({"ours": lambda: plan.pack(ours), "MPI": mpi_pack}, 0.05, rounds)]
    if name not in ONLY_SENT:
        wanted = rng.integers(0, 256, plan.nbytes, np.uint8)
        theirs[:] = wanted
        mpi_unpack()
        for message in (~wanted, wanted):
            plan.unpack(dn.asarray(message, device))
            assert np.array_equal(dn.asarray(plan.pack(), "cpu"), message)
        dn.copy(ours, wanted)
        times.append(medians({"ours": lambda: plan.unpack(ours), "MPI": mpi_unpack}, 0.05, rounds))
    return plan.nbytes, times


def table(title, patterns, options):
    ratios = ("MPI / Dunnage: pack", "MPI / Dunnage: unpack", "MPI / Dunnage: worst size")
    header(title, "largest, bytes", "Dunnage", "MPI", *ratios)
    means = [[], []]
    for name, cases in patterns.items():
        if options.names and not any(part in name for part in options.names):
            continue
        results = [measure(name, parts, options.device) for parts in cases]
        ratios = [[t["MPI"] / t["ours"] for t in times] for _, times in results]
        for (nbytes, times), both in zip(results, ratios, strict=True) if options.sizes else ():
            row("", f"{nbytes:,}", *times[0].values(), *both)
        pattern = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
        for column, ratio in zip(means, pattern, strict=False):
            column.append(ratio)
        nbytes, times = max(results, key=lambda result: result[0])
        row(name, f"{nbytes:,}", *times[0].values(), *[*pattern, None][:2], min(map(min, ratios)))
    if means[1]:
        row("geometric mean", None, None, None, *map(statistics.geometric_mean, means), None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", action="store_true", help="show each size of a pattern")
    options = parser.parse_args()
    dn.set_num_threads(1)
    gpu = parse_device(options.device).gpu
    print(f"{processor()}; {mpi_library()}; Dunnage on {gpu.describe() if gpu else 'one thread'}")
    print("Microseconds to pack the largest size. Ratios are geometric means over the sizes.")
    table("DDTBench", DDTBENCH, options)
    table("TEMPI", TEMPI, options)
