"""Exchanges between any number of ranks, each with one thread, beside C and mpi4py.

mpiexec -n 16 python benchmarks/ranks.py [halos] [collectives] [transposes] [particles]
"""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from mpi4py import MPI
from timing import header, mpi_library, processor, row, slowest_rank

import dunnage as dn

comm = MPI.COMM_WORLD
GRID = MPI.Compute_dims(comm.size, 3)
PLACE = np.array(np.unravel_index(comm.rank, GRID))


def repeated(function):
    def run(times):
        for _ in range(times):
            function()

    return run


def race(name, ours, peer, theirs, looped=False):
    """A peer that is `looped` repeats itself, so that it pays nothing for Python."""
    loops = [repeated(ours), theirs if looped else repeated(theirs)]
    once = max(slowest_rank(comm, {n: partial(loop, 2) for n, loop in enumerate(loops)}, 3)) / 2
    times = max(1, min(500, int(4 / once)))
    taken = slowest_rank(comm, {n: partial(loop, times) for n, loop in enumerate(loops)})
    if comm.rank == 0:
        own, other = (1e3 * each / times for each in taken)
        row(name, own, peer, other, own / other)


def rank_at(place):
    return int(np.ravel_multi_index(place, GRID, mode="wrap"))


def compiled_halo():
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    compiler, source = shutil.which("mpicc", path=search), Path(__file__).with_name("halo.c")
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O3", "-march=native", "-shared", "-fPIC", "-o", f"{folder}/halo.so"]
        subprocess.run([compiler, *options, source], check=True)
        return ctypes.CDLL(f"{folder}/halo.so").exchange


def halos():
    in_c = compiled_halo()
    for count, cells, width in [(1, 8, 1), (1, 16, 1), (1, 64, 1), (5, 16, 2)]:
        halo_case(in_c, count, cells, width)


def halo_case(in_c, count, cells, width):
    whole = np.random.default_rng(0).random((count, *(cells * n for n in GRID)))
    own = tuple(slice(cells * n, cells * (n + 1) + 2 * width) for n in PLACE)
    wanted = [np.pad(field, width, "wrap")[own] for field in whole]
    fields = [np.empty(field.shape) for field in wanted]
    steps = [step * sign for step in np.eye(3, dtype=int) for sign in (-1, 1)]
    peers = (ctypes.c_int * 6)(*(rank_at(PLACE + step) for step in steps))
    addresses = (ctypes.c_void_p * count)(*(field.ctypes.data for field in fields))
    buffers = (ctypes.c_double * (4 * count * width * (cells + 2 * width) ** 2))()
    theirs = partial(in_c, addresses, count, cells, width, peers, buffers)
    with dn.Halo.grid((cells,) * 3, width, comm, GRID, True) as halo:
        ours, plan = partial(halo.exchange, *fields), halo.plan(*fields)
        for exchange in (ours, plan.run, partial(theirs, 1)):
            for field, values in zip(fields, wanted, strict=True):
                field[...] = np.pad(values[halo.owned], width)
            exchange()
            assert all(map(np.array_equal, fields, wanted))
        name = f"halo, {count} of {cells}^3, {width} wide"
        race(name, ours, "C and MPI", theirs, looped=True)
        if cells == 8:
            race("`plan.run` of that", plan.run, "`exchange`", ours)


def collectives():
    def allreduce(x):
        comm.Allreduce(x, total := np.empty_like(x))
        return total

    def allreduce_float(x, own=np.empty(1), total=np.empty(1)):  # noqa: B008
        own[0] = x
        comm.Allreduce(own, total)
        return total.item()

    def broadcast(x):
        comm.Bcast(values := x.copy() if comm.rank == 0 else np.empty_like(x))
        return values

    def gather(x):
        counts = comm.allgather(len(x))
        comm.Allgatherv(x, (whole := np.empty(sum(counts)), counts))
        return whole

    with dn.Communicator(comm) as ranks:
        cases = [("`allreduce` of a float", ranks.allreduce, allreduce_float, 1.5)]
        sizes = {"4 values": 4, "128 kB": 16_000, "16 MB": 2_000_000}
        for theirs, (size, count) in product((allreduce, broadcast, gather), sizes.items()):
            x = (
                np.arange(max(count // comm.size, 1) if theirs is gather else count)
                + 1.0 * comm.rank
            )
            cases.append(
                (f"`{theirs.__name__}` of {size}", getattr(ranks, theirs.__name__), theirs, x)
            )
        for name, ours, theirs, x in cases:
            assert np.array_equal(ours(x), theirs(x))
            race(name, partial(ours, x), "mpi4py", partial(theirs, x))
        race("`barrier`", ranks.barrier, "mpi4py", comm.Barrier)


def transposes():
    for side in (32, 64, 256):
        transpose_case(side)


def transpose_case(side):
    a = dn.ShardedArray.empty((side,) * 3, complex, comm=comm)
    source = a.shards[0].array
    source.view(float)[...] = np.random.default_rng(comm.rank).random(source.view(float).shape)
    b = a.reshard(axis=1)
    target = np.empty_like(b.shards[0].array)

    def blocks(array, axis, sizes):
        for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
            block, corner = list(array.shape), [0] * array.ndim
            block[axis], corner[axis] = size, start
            yield MPI.C_DOUBLE_COMPLEX.Create_subarray(array.shape, block, corner).Commit()

    sent, received = list(blocks(source, 1, b.sizes)), list(blocks(target, 0, a.sizes))
    once = ([1] * comm.size, [0] * comm.size)
    theirs = partial(comm.Alltoallw, [source, once, sent], [target, once, received])
    ours = partial(b.__setitem__, ..., a)
    b.shards[0].array[...] = 0
    ours(), theirs()
    assert np.array_equal(target, b.shards[0].array)
    race(f"`b[...] = a`, complex {side}^3", ours, "`Alltoallw`", theirs)
    if side == 64:
        race("`reshard` of that", partial(a.reshard, axis=1), "`b[...] = a`", ours)
    for datatype in sent + received:
        datatype.Free()


def trade(ranks, fields):
    order = np.argsort(ranks.astype(np.uint16), kind="stable")
    sent = np.bincount(ranks, minlength=comm.size)
    comm.Alltoall(sent, received := np.empty_like(sent))
    results = [np.empty((received.sum(), *field.shape[1:]), field.dtype) for field in fields]
    for field, result in zip(fields, results, strict=True):
        width = int(np.prod(field.shape[1:]))
        comm.Alltoallv([field.take(order, 0), sent * width], [result, received * width])
    return results


def particles(count=2000):
    """Each rank has a unit cube of a Lennard-Jones liquid."""
    rng, box, reach = (
        np.random.default_rng(comm.rank),
        np.array(GRID, float),
        2.8 * (0.8442 * count) ** (-1 / 3),
    )
    position = (rng.random((count, 3)) + rng.uniform(-0.04, 0.04, (count, 3)) + PLACE) % box
    fields, domain = (
        [position, rng.random((count, 3)), np.arange(count)],
        dn.Domain(box, comm, GRID, True),
    )
    steps = np.array([step for step in product((-1, 0, 1), repeat=3) if any(step)])
    peers, shifts = (
        np.array([rank_at(PLACE + step) for step in steps]),
        -((PLACE + steps) // GRID) * box,
    )

    def migrate():
        return domain.migrate(position).forward(*fields)

    def migrate_by_hand():
        np.subtract(position, np.floor(position / box) * box, out=position)
        return trade(np.ravel_multi_index(position.T.astype(int), GRID), fields)

    def ghosts():
        route, shift = domain.ghosts(settled, reach)
        return route.forward(settled) + shift

    def ghosts_by_hand():
        local = (settled - PLACE).T
        sides = np.array([local < reach, np.ones(local.shape, bool), local >= 1 - reach])
        near = sides[steps[:, 0] + 1, 0] & sides[steps[:, 1] + 1, 1] & sides[steps[:, 2] + 1, 2]
        step, particle = near.nonzero()
        return trade(peers[step], [settled.take(particle, 0) + shifts.take(step, 0)])[0]

    settled = migrate()[0]
    assert all(map(np.array_equal, migrate(), migrate_by_hand()))
    assert np.array_equal(np.sort(ghosts(), 0), np.sort(ghosts_by_hand(), 0))
    race(
        f"`migrate` and `forward`, {count:,} a rank", migrate, "NumPy, `Alltoallv`", migrate_by_hand
    )
    race("`ghosts` and `forward`", ghosts, "NumPy, `Alltoallv`", ghosts_by_hand)


def main():
    parts = {part.__name__: part for part in (halos, collectives, transposes, particles)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    dn.set_num_threads(1)
    if comm.rank == 0:
        print(f"{processor()}; {mpi_library()}; {comm.size} ranks; microseconds")
        header("work", "Dunnage", "peer", "its time", "Dunnage's share of that")
    for name in options.parts:
        parts[name]()


if __name__ == "__main__":
    main()
