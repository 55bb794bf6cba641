"""Particles and meshes: mpiexec -n 2 python benchmarks/particles.py [melt] [balance] [mesh]

Rates are in M atom-steps a second. Memory is the most that NumPy held on any rank during the call.
"""

import argparse
import importlib.util
import time
import tracemalloc

import numpy as np
from mpi4py import MPI
from pairs import CUTOFF, DT, SKIN, STEPS, crystal, force, lammps_melt
from timing import header, mpi_library, processor, row, slowest_rank

import dunnage as dn

comm = MPI.COMM_WORLD
say, head = (f if comm.rank == 0 else lambda *cells: None for f in (row, header))


class Melt:
    """The steps of examples/lennard_jones.py."""

    def __init__(self, size, xp, ranks):
        box, *state = crystal(size)
        own = np.s_[comm.rank :: comm.size] if ranks else np.s_[:]
        self.position, self.velocity = (xp.asarray(each[own].copy()) for each in state)
        box = dn.Domain([box] * 3, comm, periodic=True) if ranks else box
        self.xp, self.near = xp, force.within(CUTOFF, box, SKIN)

    def run(self):
        position, velocity = self.position, self.velocity
        for _ in range(STEPS):
            position, velocity = self.near.migrate(position, velocity)
            kick = DT / 2 * self.xp.asarray(self.near({"position": position}))
            velocity += kick
            velocity += kick
            position += DT * velocity
        self.position, self.velocity = position, velocity


def alone(melt):
    """Rank 0 takes all cores, while the others sleep."""
    if comm.rank == 0:
        dn.set_num_threads(comm.size)
        melt.run()
        dn.set_num_threads(1)
    waiting = comm.Ibarrier()
    while not waiting.Test():
        time.sleep(0.002)


def melt(options, xp):
    names = [f"{comm.size} ranks", f"one process, {comm.size} threads", "LAMMPS -sf opt"]
    head("atoms", *names, "over one process", "over LAMMPS")
    dn.set_num_threads(1)
    for size in options.sizes:
        one = Melt(size, xp, False) if comm.rank == 0 else None
        contenders = {"ranks": Melt(size, xp, True).run, "one": lambda one=one: alone(one)}
        if xp is np and importlib.util.find_spec("lammps"):
            (peer := lammps_melt(size)).command("run 0")
            contenders["LAMMPS"] = lambda peer=peer: peer.command(f"run {STEPS} pre no post no")
        for run in contenders.values():
            run()
        rates = [4 * size**3 * STEPS / ms / 1e3 for ms in slowest_rank(comm, contenders, 5)]
        ours, threads, lammps = [*rates, None][:3]
        say(f"{4 * size**3:,}", ours, threads, lammps, ours / threads, lammps and ours / lammps)


def measured(work):
    """Its result, its milliseconds and its megabytes."""
    work()
    (milliseconds,) = slowest_rank(comm, {"work": work}, 3)
    tracemalloc.start()
    result, peak = work(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, milliseconds, comm.allreduce(peak, MPI.MAX) / 1e6


def balance(options, xp):
    head("particles of a cluster", "fullest part, equal boxes", "balanced", "ms", "MB")
    domain = dn.Domain([10.0] * 3, comm, periodic=True)
    for count in (4000, 1_000_000, 10_000_000):
        random = np.random.default_rng(comm.rank)
        position = xp.asarray(random.normal(7.5, 0.7, (count // comm.size, 3)))
        balanced, *costs = measured(lambda position=position: domain.balanced(position))
        held = [each.migrate(position).target_shape[0] for each in (domain, balanced)]
        shares = (f"{comm.allreduce(n, MPI.MAX) / len(position):.3f}" for n in held)
        say(f"{count:,}", *shares, *costs)


def mesh(options, xp):
    """A grid of quadrilaterals, of which every other one is two triangles."""
    head("points a rank", "in all", "ms", "MB a rank", "bytes a point of its own")
    for rows in (100, 1000):
        # Each rank gives the elements of the next one, so that all of them travel.
        first = (comm.rank + 1) % comm.size * rows * 1000
        count, corners = comm.size * rows * 1000, first + np.arange(rows * 1000)[:, None]
        blocks = [corners[::2] + each for each in ([0, 1, 1001], [0, 1001, 1000])]
        blocks = [each % count for each in (*blocks, np.add(corners[1::2], [0, 1, 1001, 1000]))]
        _, milliseconds, megabytes = measured(
            lambda b=blocks, n=count: dn.Halo.from_graph(b, n, comm, partitioned=True).close()
        )
        say(f"{rows * 1000:,}", f"{count:,}", milliseconds, megabytes, megabytes * 1000 / rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (melt, balance, mesh)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--sizes", type=int, nargs="+", default=[20], help="lattice cells a side")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if comm.rank == 0:
        print(f"{processor()}; {mpi_library()}, {comm.size} ranks on {options.device}")
    for name in options.parts:
        parts[name](options, dn.array_module(options.device))
