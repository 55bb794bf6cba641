"""Unchanged NumPy programs under `dunnage run`, beside the same work ported by hand.

python benchmarks/split.py [-n 16] [--devices cuda:local] [jacobi] [programs] [fft]

It starts our job and the peers' in turns. The FFT's peer is mpi4py-fft, if that is installed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy
from numpy_programs import PROGRAMS
from timing import header, processor, row

import dunnage as dn

JACOBI = {4096: 200, 512: 2000}
CUBE = (256,) * 3


def seconds(step, count, wait):
    """The median time of a step."""
    times = []
    for _ in range(6):
        wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times[2:])


def random(*shape):
    return numpy.random.default_rng(0).random(shape)


def relaxed(u):
    return (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4


def our_jacobi(np):
    for n, count in JACOBI.items():
        u = np.array(plain := random(n, n))

        def step(u=u):
            u[1:-1, 1:-1] = relaxed(u)

        step()
        step(plain)
        assert np.array_equal(u, plain)
        yield f"Jacobi, {n}^2", seconds(step, count, np.synchronize)


def their_jacobi(comm):
    for n, count in JACOBI.items():
        halo = dn.Halo.split((n, n), 1, comm)
        u, other = (random(*(s.stop - s.start for s in halo.slices)) for _ in range(2))

        def step(u=u, halo=halo):
            u[...] = relaxed(halo.pad(u))

        yield f"Jacobi, {n}^2", seconds(step, count // 10, comm.Barrier)
        copy = seconds(lambda u=u, other=other: numpy.copyto(other, u), count // 10, comm.Barrier)
        yield f"copy for Jacobi, {n}^2", copy


def our_programs(np):
    for program in PROGRAMS:
        fields, advance = program(np, 2048)

        def step(fields=fields, advance=advance):
            fields[:] = advance(*fields)

        yield program.__name__, seconds(step, 10, np.synchronize)
        with dn.profile() as profile:
            step()
        yield f"counts for {program.__name__}", [profile.kernels, profile.exchanges]


def our_fft(np):
    # As in a solver's loop, each transform's input comes from the other.
    state = [np.fft.ifftn(np.fft.fftn(np.array(plain := random(*CUBE) + 0j)))]
    assert abs(np.fft.fftn(state[0])[3] - numpy.fft.fftn(plain)[3]).max() < 1e-8

    def step():
        state[0] = np.fft.ifftn(np.fft.fftn(state[0]))

    yield "FFT", seconds(step, 2, np.synchronize) / 2


def their_fft(comm):
    if find_spec("mpi4py_fft"):
        from mpi4py_fft import PFFT

        times = []
        for grid in ((-1,), None):
            plan = PFFT(comm, CUBE, dtype=complex, grid=grid, backend="numpy")
            plan.forward.input_array[...] = 1
            times.append(seconds(lambda p=plan: (p.forward(), p.backward()), 2, comm.Barrier) / 2)
        yield "FFT", min(times)


def measured(role, *launcher):
    command = [*launcher, __file__, "--role", role, *options.tables]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def report():
    ours = [sys.executable, "-m", "dunnage", "run", "--devices", options.devices]
    folder = os.path.dirname(sys.executable)
    os.environ["PATH"] = os.pathsep.join([folder, os.environ["PATH"]])
    print(f"{processor()}, {options.n} ranks with {options.devices}")
    times = measured("ours", *ours, "-n", str(options.n))
    threads = measured("ours", *ours)
    peers = measured("peers", "mpiexec", "-n", str(options.n), sys.executable)
    header(
        "us a step", "on the ranks", "in one process", "by hand", "a copy", "kernels", "exchanges"
    )
    for name in (name for name in times if " for " not in name):
        figures = times[name], threads[name], peers.get(name), peers.get(f"copy for {name}")
        counts = times.get(f"counts for {name}", [None] * 2)
        row(name, *(figure and 1e6 * figure for figure in figures), *counts)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tables", nargs="*", default=["jacobi", "programs", "fft"])
parser.add_argument("-n", type=int, default=2)
parser.add_argument("--devices", default="cpu")
parser.add_argument("--role", help=argparse.SUPPRESS)
options = parser.parse_args()
if options.role == "ours":
    import dunnage.numpy

    tables = (globals()[f"our_{name}"](dunnage.numpy) for name in options.tables)
    print(json.dumps(dict(each for table in tables for each in table)))
elif options.role == "peers":
    from mpi4py.MPI import COMM_WORLD

    tables = (globals().get(f"their_{name}", lambda _: ())(COMM_WORLD) for name in options.tables)
    times = dict(each for table in tables for each in table)
    if not COMM_WORLD.rank:
        print(json.dumps(times))
else:
    report()
