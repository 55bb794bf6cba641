"""Halo exchange between two ranks on one node, with one thread each, beside its baselines.

Usage: mpiexec -n 2 python benchmarks/halos.py [grid] [mesh] [setup] [gpu] [--mesh FILE.npz]
"""

import argparse
import contextlib
import importlib.util
import io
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


def medians(contenders):
    """Microseconds on the slower rank. Both ranks run the same functions equally often."""

    def seconds(function, number):
        function()
        comm.Barrier()
        return comm.allreduce(timeit.timeit(function, number=number) / number, MPI.MAX)

    repeats = {name: max(2, int(0.01 / seconds(f, 3))) for name, f in contenders.items()}
    samples = {name: [] for name in contenders}
    for turn in range(21):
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
    for cells in (64, 128):
        blanks, wanted = grid_values(cells)
        fields = [blank.copy() for blank in blanks]
        contenders = ours(partial(dn.Halo.grid, (cells,) * 3, WIDTH, comm, periodic=True), fields)
        contenders["NumPy, 26 messages"] = baselines.grid_slices(fields)
        contenders["derived datatypes"] = baselines.grid_datatypes(fields)
        if importlib.util.find_spec("numba"):
            contenders["Numba loops"] = baselines.grid_numba(fields)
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


def setup(options):
    header("from_ids: ids a rank, and 5% as many ghosts", "seconds", "peak MiB a rank")
    for share in (10**6, 10**7):
        ids = np.random.default_rng(0).permutation(2 * share).reshape(2, -1)
        make = partial(dn.Halo.from_ids, ids[comm.rank], ids[other, : share // 20], comm)
        comm.Barrier()
        start = time.perf_counter()
        make().close()
        seconds = time.perf_counter() - start
        tracemalloc.start()
        make().close()
        row(f"{share:,}", seconds, tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["grid", "mesh", "setup"])
    parser.add_argument("--mesh", help="an .npz file with `edges`, and owners in `part2`")
    options = parser.parse_args()
    assert comm.size == 2, "run this with mpiexec -n 2"
    dn.set_num_threads(1)
    with contextlib.redirect_stdout(io.StringIO()) if comm.rank else contextlib.nullcontext():
        print(f"{processor()}; {mpi_library()}")
        header("five float64 fields", "exchanged by", "microseconds", "time / Dunnage's")
        for part in (grid, mesh, gpu, setup):
            if part.__name__ in options.parts:
                part(options)
