"""Sharded arrays: `python benchmarks/sharded.py` on a GPU, or under `mpiexec -n 2` on the host."""

import numpy as np
from mpi4py import MPI
from timing import header, medians, mpi_library, processor, row, slowest_rank

import dunnage as dn
from dunnage import ShardedArray


def on_a_gpu(shape):
    import cupy as cp

    def finished(function):
        return lambda: (function(), cp.cuda.Device().synchronize())

    x, back = dn.empty(shape, "f8", "pinned"), dn.empty(shape, "f8", "pinned")
    plain, other = cp.random.random(shape), cp.empty(shape)
    plain.get(out=x)
    header(f"{x.nbytes >> 20:,} MiB, 4 shards on one GPU", "GB/s", "ceiling", "GB/s", "share of it")
    for axis in (0, 1):
        a = ShardedArray.from_array(x, ["cuda:0"] * 4, axis)
        b = a.reshard(axis=1 - axis)
        assert np.array_equal(b.gather(out=back), x)
        cases = {
            "scatter": (lambda a=a: a.__setitem__(..., x), "link", lambda: plain.set(x)),
            "gather": (lambda a=a: a.gather(out=back), "link", lambda: plain.get(out=back)),
            "reshard, new array": (
                lambda a=a, b=b: a.reshard(axis=b.axis).close(),
                "copy",
                lambda: cp.copyto(other, plain),
            ),
            "reshard, b[...] = a": (
                lambda a=a, b=b: b.__setitem__(..., a),
                "copy",
                lambda: cp.copyto(other, plain),
            ),
        }
        for name, (ours, ceiling, theirs) in cases.items():
            times = medians({"ours": ours, "theirs": finished(theirs)}, 0.1, 5)
            rates = [x.nbytes / times[who] / 1e3 for who in ("ours", "theirs")]
            row(f"{name}, axis {axis}", rates[0], ceiling, rates[1], f"{rates[0] / rates[1]:.0%}")


def between_ranks(comm, shape, old, new):
    x = np.random.default_rng(0).random(shape)
    a = ShardedArray.from_array(x, axis=old, comm=comm)
    b = a.reshard(axis=new)
    source, target = a.shards[0].array, np.empty_like(b.shards[0].array)

    def blocks(array, axis, sizes):
        for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
            block, corner = list(array.shape), [0] * array.ndim
            block[axis], corner[axis] = size, start
            yield MPI.DOUBLE.Create_subarray(array.shape, block, corner).Commit()

    sent, received = list(blocks(source, new, b.sizes)), list(blocks(target, old, a.sizes))
    once = ([1] * comm.size, [0] * comm.size)

    def alltoallw(into):
        comm.Alltoallw([source, once, sent], [into, once, received])

    alltoallw(target)
    assert np.array_equal(target, b.shards[0].array)
    contenders = {
        "assign": lambda: b.__setitem__(..., a),
        "MPI": lambda: alltoallw(target),
        "reshard": lambda: a.reshard(axis=new).close(),
        "MPI, new": lambda: alltoallw(np.empty_like(target)),
    }
    times = slowest_rank(comm, contenders)
    for datatype in sent + received:
        datatype.Free()
    if comm.rank == 0:
        row(f"{shape}, axis {old} to {new}", *times, times[1] / times[0], times[3] / times[2])


def main():
    comm = MPI.COMM_WORLD
    if comm.size == 1:
        for shape in ((8192, 4096), (16384, 8192), (32768, 16384)):
            on_a_gpu(shape)
        return
    dn.set_num_threads(1)
    if comm.rank == 0:
        print(f"{processor()}; {mpi_library()}; {comm.size} ranks, one thread each; milliseconds")
        names = ["b[...] = a", "Alltoallw", "reshard", "Alltoallw, new array"]
        header("float64", *names, "speed-up", "speed-up, new array")
    cases = [((1024, 1024), 0, 1), ((4096, 4096), 0, 1), ((4096, 4096), 1, 0), ((256,) * 3, 1, 2)]
    for case in cases:
        between_ranks(comm, *case)


if __name__ == "__main__":
    main()
