"""Halo exchange between two ranks on one node, with one thread each, beside its baselines.

Usage: mpiexec -n 2 python benchmarks/halos.py [PART ...] [--mesh FILE.npz]
The parts are grid, mesh, setup and step, and for a GPU gpu and stream.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import random
import statistics
import time
import timeit
import tracemalloc
from functools import partial

import halo_baselines as baselines
import numpy as np
from halo_baselines import WIDTH, comm, other
from mpi4py import MPI
from timing import header, mpi_library, processor, row

import dunnage as dn


def medians(contenders, rounds=21, least=2):
    """Microseconds on the slower rank. Both ranks run the same functions equally often."""

    def seconds(function, number):
        function()
        comm.Barrier()
        return comm.allreduce(timeit.timeit(function, number=number) / number, MPI.MAX)

    repeats = {name: max(least, int(0.01 / seconds(f, least))) for name, f in contenders.items()}
    samples = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(contenders), len(contenders)):
            samples[name].append(seconds(contenders[name], repeats[name]))
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}


def checked(contenders, fields, blanks, wanted):
    for name, exchange in contenders.items():
        for field, blank in zip(fields, blanks, strict=True):
            dn.copy(field, blank)
        exchange()
        for field, values in zip(fields, wanted, strict=True):
            assert np.array_equal(dn.asarray(field, "cpu"), values), name
    return contenders


def grid_values(cells):
    """Five fields with blank ghosts, and the same after an exchange."""
    whole = np.random.default_rng(0).random((5, 2 * cells, cells, cells))
    mine = slice(comm.rank * cells, (comm.rank + 1) * cells + 2 * WIDTH)
    wanted = [np.pad(field, WIDTH, "wrap")[mine] for field in whole]
    return [np.pad(field[(slice(WIDTH, -WIDTH),) * 3], WIDTH) for field in wanted], wanted


def report(name, times):
    for contender, value in times.items():
        row(name, contender, value, value / times["Dunnage"])


def ours(make_halo, fields):
    return {
        "Dunnage": partial(make_halo().exchange, *fields),
        "Dunnage, transport mpi": partial(make_halo(transport="mpi").exchange, *fields),
    }


def grid(options):
    for cells in (16, 64, 128):
        blanks, wanted = grid_values(cells)
        fields = [blank.copy() for blank in blanks]
        contenders = ours(partial(dn.Halo.grid, (cells,) * 3, WIDTH, comm, periodic=True), fields)
        contenders["NumPy, 26 messages"] = baselines.grid_slices(fields)
        contenders["derived datatypes"] = baselines.grid_datatypes(fields)
        if importlib.util.find_spec("numba"):
            contenders["Numba loops"] = baselines.grid_numba(fields)
        if importlib.util.find_spec("ghex"):
            contenders["GHEX"] = baselines.grid_ghex(fields)
        checked(contenders, fields, blanks, wanted)
        if importlib.util.find_spec("petsc4py"):
            contenders["PETSc DMDA"] = baselines.grid_petsc(cells)
        report(f"grid, {cells}^3", medians(contenders))


def gpu(options):
    import cupy as cp

    for cells in (64, 128, 256):
        blanks, wanted = grid_values(cells)
        fields = [cp.asarray(blank) for blank in blanks]
        contenders = ours(partial(dn.Halo.grid, (cells,) * 3, WIDTH, comm, periodic=True), fields)
        contenders["CuPy, staged"] = baselines.grid_slices(fields)
        report(f"GPU grid, {cells}^3", medians(checked(contenders, fields, blanks, wanted)))


def mesh(options):
    if options.mesh is None:
        return
    with np.load(options.mesh) as file:
        edges, owner = file["edges"], file["part2"]
    border = np.unique(edges[owner[edges[:, 0]] != owner[edges[:, 1]]])
    owned, ghosts = np.flatnonzero(owner == comm.rank), border[owner[border] == other]
    sent = np.searchsorted(owned, border[owner[border] == comm.rank])
    wanted = np.random.default_rng(0).random((5, len(owner)))[:, np.r_[owned, ghosts]]
    blanks = [np.r_[field[: len(owned)], np.zeros(len(ghosts))] for field in wanted]
    fields = [blank.copy() for blank in blanks]
    contenders = ours(partial(dn.Halo.from_ids, owned, ghosts, comm), fields)
    contenders["NumPy"] = baselines.mesh_numpy(fields, sent, len(owned))
    contenders["derived datatypes"] = baselines.mesh_datatypes(fields, sent, len(owned))
    if importlib.util.find_spec("petsc4py"):
        there = np.searchsorted(np.flatnonzero(owner == other), ghosts)
        contenders["PetscSF"] = baselines.mesh_petsc(fields, there, len(owned))
    checked(contenders, fields, blanks, wanted)
    contenders["bare Sendrecv"] = baselines.bare_sendrecv(5 * len(sent), 5 * len(ghosts))
    contenders["the same, of bytes just written"] = baselines.bare_sendrecv(
        5 * len(sent), 5 * len(ghosts), rewritten=True
    )
    report(f"mesh, {len(ghosts)} ghosts", medians(contenders))


def stream(options):
    """A plan's step, queued and replayed. A short burst shows the host's own time."""
    import cupy as cp

    header("a plan on a stream, 64^3", "microseconds a step", "of them on the host")
    blanks, wanted = grid_values(64)
    fields, own = [cp.asarray(blank) for blank in blanks], cp.cuda.Stream(non_blocking=True)

    def times(step, count):
        own.synchronize()
        comm.Barrier()
        start = time.perf_counter()
        for _ in range(count):
            step()
        queued = time.perf_counter()
        own.synchronize()
        ends = (time.perf_counter(), queued)
        return [comm.allreduce(1e6 * (end - start) / count, MPI.MAX) for end in ends]

    for transport in ("ipc", "nccl"):
        with dn.Halo.grid((64,) * 3, WIDTH, comm, periodic=True, transport=transport) as halo:
            plan = halo.plan(*fields)
            own.begin_capture()
            plan.run(own)
            graph = own.end_capture()
            steps = {"queued": partial(plan.run, own), "replayed": partial(graph.launch, own)}
            for name, step in steps.items():
                checked({name: lambda step=step: times(step, 1)}, fields, blanks, wanted)
                whole = statistics.median(times(step, 100)[0] for _ in range(3))
                row(
                    f"{transport}, {name}",
                    whole,
                    statistics.median(times(step, 20)[1] for _ in range(5)),
                )


def setup(options):
    names = ("Halo, seconds", "Route", "PetscSF", "peak MiB a rank")
    header("from_ids: ids a rank, and 5% as many ghosts", *names)
    for share in (10**6, 10**7):
        ids = np.random.default_rng(0).permutation(2 * share).reshape(2, -1)
        lists = (ids[comm.rank], ids[other, : share // 20])
        makers = {kind: partial(kind.from_ids, *lists, comm) for kind in (dn.Halo, dn.Route)}
        assert np.array_equal(makers[dn.Route]().forward(lists[0]), lists[1])
        if importlib.util.find_spec("petsc4py"):
            makers["PetscSF"] = baselines.ids_petsc(*lists, 2 * share)
        times = [time / 1e6 for time in medians(makers, rounds=3, least=1).values()]
        tracemalloc.start()
        makers[dn.Halo]().close()
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        row(f"{share:,}", *[*(f"{time:.3f}" for time in times), None][:3], peak)


def step(options):
    """A route that is made, used once and dropped, as for particles that change ranks."""
    header("to_ranks and forward, 2% leave", "microseconds", "NumPy and Alltoallv", "ratio")
    for count in (1000, 10**6):
        rng = np.random.default_rng(comm.rank)
        ranks = np.where(rng.random(count) < 0.02, other, comm.rank)
        fields = [rng.random((count, 3)), rng.random((count, 3)), np.arange(count)]
        contenders = {
            "Dunnage": lambda r=ranks, f=fields: dn.Route.to_ranks(r, comm=comm).forward(*f),
            "NumPy": partial(baselines.migrate_numpy, ranks, fields),
        }
        assert all(map(np.array_equal, *(function() for function in contenders.values())))
        times = medians(contenders, rounds=11)
        row(f"{count:,} particles", *times.values(), times["NumPy"] / times["Dunnage"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["grid", "mesh", "setup", "step"])
    parser.add_argument("--mesh", help="an .npz file with `edges`, and owners in `part2`")
    options = parser.parse_args()
    assert comm.size == 2, "run this with mpiexec -n 2"
    dn.set_num_threads(1)
    # NCCL takes two ranks on one GPU only if it believes them to be on two nodes.
    os.environ.update(NCCL_HOSTID=str(comm.rank), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    with contextlib.redirect_stdout(io.StringIO()) if comm.rank else contextlib.nullcontext():
        print(f"{processor()}; {mpi_library()}")
        header("five float64 fields", "exchanged by", "microseconds", "time / Dunnage's")
        for part in (grid, mesh, gpu, stream, setup, step):
            if part.__name__ in options.parts:
                part(options)
