"""Heat diffusion in a periodic cube, with the halo exchange hidden behind the interior's update.

mpiexec -n 4 python examples/heat.py [--size 96] [--steps 100] [--device cuda:0]
"""

import argparse

import numpy as np
from mpi4py import MPI

import dunnage as dn

RATE = 0.1


def update(new, old, box):
    """One step of the seven-point stencil on a box, which is a (start, stop) for each axis."""

    def shifted(axis=None, by=0):
        return tuple(
            slice(a + by * (n == axis), b + by * (n == axis)) for n, (a, b) in enumerate(box)
        )

    around = sum(old[shifted(axis, by)] for axis in range(3) for by in (-1, 1))
    new[shifted()] = old[shifted()] + RATE * (around - 6 * old[shifted()])


def shell(shape):
    """The boxes of cells that touch a ghost."""
    for axis, cells in enumerate(shape):
        for layer in {1, cells} if cells else ():
            yield [(layer, layer + 1) if n == axis else (1, m + 1) for n, m in enumerate(shape)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=96, help="cells along each axis")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU such as cuda:0, with CuPy")
    options = parser.parse_args()
    xp = np
    if options.device != "cpu":
        import cupy as xp

        xp.cuda.Device(int(options.device.partition(":")[2] or 0)).use()

    comm = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, 3), periods=[True] * 3)
    centres = (np.arange(options.size) + 0.5) / options.size
    mine = [np.array_split(centres, n)[at] for n, at in zip(comm.dims, comm.coords, strict=True)]
    x, y, z = np.meshgrid(*mine, indexing="ij")
    u = xp.asarray(np.pad(np.exp(-30 * ((x - 0.1) ** 2 + (y - 0.4) ** 2 + (z - 0.8) ** 2)), 1))
    v = xp.zeros_like(u)

    with dn.Halo.grid(x.shape, 1, comm, corners=False) as halo:
        for _ in range(options.steps):
            pending = halo.start(u)
            update(v, u, [(2, max(cells, 2)) for cells in x.shape])
            pending.wait()
            for box in shell(x.shape):
                update(v, u, box)
            u, v = v, u

    heat = dn.asarray(u[1:-1, 1:-1, 1:-1], "cpu")
    sums = comm.reduce(np.array([heat.sum(), (heat**2).sum(), (heat * x * y * z).sum()]))
    if comm.rank == 0:
        print("Total heat, sum of squares and moment; the answer:", *sums.tolist())


if __name__ == "__main__":
    main()
