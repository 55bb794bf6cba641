"""Pairs within a cutoff: `python benchmarks/pairs.py [cpu] [growth] [gpu]`.

The work is the Lennard-Jones melt of examples/lennard_jones.py, with a skin of 0.3 and the lists
checked at each step. Rates are in M atom-steps a second.
"""

import sys
import time
from pathlib import Path

import numpy as np
from timing import header, medians, processor, row

import dunnage as dn

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from lennard_jones import CUTOFF, DT, crystal, force

SKIN, STEPS = 0.3, 100

# A thread for each atom, on a given list in which a warp's entries lie side by side.
TEXTBOOK = """
extern "C" __global__ void forces(
    const REAL4* __restrict__ atoms, const int* __restrict__ lists, const int* __restrict__ counts,
    REAL4* out, int n, REAL box, REAL reach2) {
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i >= n) return;
    REAL4 me = atoms[i], sum = {0, 0, 0, 0};
    REAL per = 1 / box;
    for (int k = 0, count = counts[i]; k < count; k++) {
        REAL4 other = atoms[lists[(long long)k * n + i]];
        REAL x = me.x - other.x, y = me.y - other.y, z = me.z - other.z;
        x -= box * rint(x * per), y -= box * rint(y * per), z -= box * rint(z * per);
        REAL r2 = x * x + y * y + z * z;
        if (r2 < reach2) {
            REAL inverse = 1 / r2, sixth = inverse * inverse * inverse;
            REAL f = 48 * sixth * (sixth - (REAL)0.5) * inverse;
            sum.x += f * x, sum.y += f * y, sum.z += f * z;
        }
    }
    out[i] = sum;
}
"""


class Melt:
    def __init__(self, size, xp=np, dtype="f8", room=1):
        """With more `room`, most of the box is empty."""
        self.box, *state = crystal(size)
        self.near = force.within(CUTOFF, self.box * room, SKIN)
        self.stream = None if xp is np else xp.cuda.get_current_stream()
        self.position, self.velocity = (xp.asarray(each, dtype) for each in state)
        self.out = xp.empty_like(self.position)
        self.velocity += DT / 2 * self.force()

    def force(self):
        return self.near({"position": self.position}, out=self.out, stream=self.stream)

    def run(self, steps):
        """The velocities are half a step ahead."""
        for _ in range(steps):
            self.position += DT * self.velocity
            self.velocity += DT * self.force()


def lammps_melt(size):
    from lammps import lammps

    (box, position, velocity), peer = (
        crystal(size),
        lammps(cmdargs=["-sf", "opt", "-screen", "none", "-log", "none"]),
    )
    peer.commands_list(
        [
            "atom_modify map yes",
            f"region box block 0 {box!r} 0 {box!r} 0 {box!r}",
            "create_box 1 box",
        ]
    )
    count = len(position)
    peer.create_atoms(
        count,
        list(range(1, count + 1)),
        [1] * count,
        position.ravel().tolist(),
        velocity.ravel().tolist(),
    )
    peer.commands_list(
        ["mass 1 1", f"pair_style lj/cut {CUTOFF}", "pair_coeff 1 1 1 1", f"neighbor {SKIN} bin"]
    )
    peer.commands_list(
        ["neigh_modify delay 0 every 1 check yes", "fix 1 all nve", f"timestep {DT}"]
    )
    return peer


def cpu(size=20):
    ours, peer = Melt(size), lammps_melt(size)
    ours.run(40)
    peer.command("run 40")
    gaps = np.reshape(peer.gather_atoms("x", 1, 3), (-1, 3)) - ours.position
    gap = np.abs(gaps - ours.box * np.rint(gaps / ours.box)).max()
    assert gap < 1e-10
    contenders = {
        "LAMMPS": lambda: peer.command(f"run {STEPS} pre no post no"),
        "one": lambda: (dn.set_num_threads(1), ours.run(STEPS)),
        "two": lambda: (dn.set_num_threads(2), ours.run(STEPS)),
    }
    rates = [len(gaps) * STEPS / time for time in medians(contenders, 0, 5).values()]
    print(f"{processor()}; after 40 steps, positions differ from LAMMPS's by {gap:.0e}")
    header(
        "atoms, float64", "LAMMPS -sf opt", "1 thread", "2 threads", "1 thread / LAMMPS", "2 / 1"
    )
    row(f"{len(gaps):,}", *rates, rates[1] / rates[0], rates[2] / rates[1])


def growth():
    dn.set_num_threads(1)
    header("ms a step, one thread", "32,000 atoms", "318,028", "ratio")
    for name, room in (("a full box", 1), ("a box 1,000 times as long", 1000)):
        melts = [Melt(size, room=room) for size in (20, 43)]
        times = medians({melt: lambda melt=melt: melt.run(20) for melt in melts}, 0, 3).values()
        small, large = (time / 20e3 for time in times)
        row(name, small, large, large / small)


def kernel_time(cp, melt):
    """The microseconds of the kernel that sums over the lists, as a call launches it."""
    launches, run = [], dn.kernel.Processor.run
    dn.kernel.Processor.run = lambda *a: (launches.append(a), run(*a))
    melt.force()
    dn.kernel.Processor.run = run
    place, steps, keep = launches[-1]
    return lambda: (place.run(steps[-1:] * 10, keep), cp.cuda.Device().synchronize())


def textbook(cp, melt, dtype):
    """On Dunnage's own lists and order of atoms."""
    lists = melt.near._neighbours._kept[True][1]
    order, counts, entries = (
        cp.asarray(r.array())[0] for r in (lists.bodies.order, lists.counts, lists.entries)
    )
    n, width = len(order), lists.width + dn.pairs.cells.lists.SPARE
    entries = cp.ascontiguousarray(
        entries.reshape(-1, width // 4, 32, 4).transpose(1, 3, 0, 2).reshape(width, -1)[:, :n]
    )
    atoms, out = cp.pad(melt.position[order], [(0, 0), (0, 1)]), cp.empty((n, 4), dtype)
    source = TEXTBOOK.replace("REAL", {"float64": "double", "float32": "float"}[dtype])
    kernel, real = (
        cp.RawKernel(source, "forces", options=("--use_fast_math",)),
        np.dtype(dtype).type,
    )
    arguments = (atoms, entries, counts.copy(), out, np.int32(n), real(melt.box), real(CUTOFF**2))

    def launch():
        for _ in range(10):
            kernel((-(-n // 256),), (256,), arguments)
        cp.cuda.Device().synchronize()

    launch()
    wanted = melt.force()[order]
    assert cp.linalg.norm(out[:, :3] - wanted) < (
        1e-12 if dtype == "float64" else 1e-3
    ) * cp.linalg.norm(wanted)
    return launch


def gpu(size=63):
    import cupy as cp

    header(
        "1,000,188 atoms",
        "textbook, forces alone",
        "Dunnage, the same",
        "a blocking call",
        "whole steps, on a stream",
        "at 10 times the atoms",
    )
    for dtype in ("float64", "float32"):
        melt, rates = Melt(size, cp, dtype), []
        for each in (melt, Melt(round(size * 10 ** (1 / 3)), cp, dtype)):
            each.run(STEPS)
            start = time.perf_counter()
            each.run(STEPS)
            cp.cuda.Device().synchronize()
            rates.append(len(each.position) * STEPS / (time.perf_counter() - start) / 1e6)
        contenders = {"textbook": textbook(cp, melt, dtype), "ours": kernel_time(cp, melt)}
        contenders["call"] = lambda melt=melt: [
            melt.near({"position": melt.position}) is None for _ in range(10)
        ]
        row(
            dtype,
            *(10 * len(melt.position) / t for t in medians(contenders, 0.1, 7).values()),
            *rates,
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cpu", "growth"]:
        {"cpu": cpu, "growth": growth, "gpu": gpu}[part]()
