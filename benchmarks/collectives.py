"""A communicator's collectives beside mpi4py's, each into a new array.

mpiexec -n 16 python benchmarks/collectives.py [--device cuda:local]
"""

import argparse

import numpy as np
from mpi4py import MPI
from timing import header, mpi_library, processor, row, slowest_rank

import dunnage as dn

SIZES = {"4 values": 4, "128 kB": 16_000, "16 MB": 2_000_000}


def cases(ours, theirs, device):
    """Each name, with the number of values, our call and mpi4py's."""
    rank, size = theirs.rank, theirs.size
    # MPI gets host memory, as it must if it is not GPU-aware.
    on_host = (lambda x: x) if device == "cpu" else lambda x: dn.asarray(x, "cpu")
    on_device = (lambda x: x) if device == "cpu" else lambda x: dn.asarray(x, device)

    def allreduce(x):
        own = on_host(x)
        total = np.empty_like(own)
        theirs.Allreduce(own, total)
        return on_device(total)

    def allreduce_float(x, own=np.empty(1), total=np.empty(1)):  # noqa: B008
        own[0] = x
        theirs.Allreduce(own, total)
        return total.item()

    def broadcast(x):
        values = on_host(x).copy() if rank == 0 else np.empty(x.shape)
        theirs.Bcast(values)
        return on_device(values)

    def gather(x):
        counts = theirs.allgather(x.shape[0])
        whole = np.empty(sum(counts))
        theirs.Allgatherv(on_host(x), (whole, counts))
        return on_device(whole)

    yield "allreduce, a float", 1, lambda: ours.allreduce(1.5), lambda: allreduce_float(1.5)
    for own, other in (
        (ours.allreduce, allreduce),
        (ours.broadcast, broadcast),
        (ours.gather, gather),
    ):
        for name, count in SIZES.items():
            length = max(count // size, 1) if other is gather else count
            x = on_device(np.arange(float(length)) + rank)
            yield (
                f"{other.__name__}, {name}",
                count,
                lambda f=own, x=x: f(x),
                lambda f=other, x=x: f(x),
            )
    yield "barrier", 1, ours.barrier, theirs.Barrier


def repeated(function, times):
    def run():
        for _ in range(times):
            function()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, comm = parser.parse_args().device, MPI.COMM_WORLD
    dn.set_num_threads(1)
    if comm.rank == 0:
        print(f"{processor()}; {mpi_library()}; {comm.size} ranks on {device}; microseconds")
        header("float64", "Dunnage", "mpi4py", "speed-up")
    with dn.Communicator(comm) as ours:
        for name, count, *calls in cases(ours, comm, device):
            results = [call() for call in calls]
            if results[0] is not None:
                assert np.array_equal(
                    *(dn.asarray(np.array(r) if np.isscalar(r) else r, "cpu") for r in results)
                )
            times = max(1, min(200, 400_000 // count))
            taken = slowest_rank(comm, dict(enumerate(repeated(call, times) for call in calls)))
            if comm.rank == 0:
                row(name, *(1e3 * each / times for each in taken), taken[1] / taken[0])


if __name__ == "__main__":
    main()
