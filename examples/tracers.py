"""Tracer particles in a periodic flow of vortices, and their density on a grid.

    mpiexec -n 4 python examples/tracers.py [--size 256] [--steps 100] [--device cuda:local]
    torchrun --nproc-per-node 4 examples/tracers.py

Particles migrate to the rank whose cells they are in. Each leaves its dye in the four nearest
cells, some of which are ghosts, and `fold` takes that to their owners. A cell is 1 long.
"""

import argparse
from itertools import product

import numpy as np

import dunnage as dn


def velocity(xp, position, n):
    x, y = 2 * np.pi / n * position.T
    return xp.stack([0.3 + xp.sin(x) * xp.cos(y), 0.1 - xp.cos(x) * xp.sin(y)], axis=1)


def deposit(xp, position, dye, shape):
    """Cloud in cell, on a grid with one more cell on each side."""
    grid, low = xp.zeros((shape[0] + 2, shape[1] + 2)), xp.floor(position + 0.5)
    (i, j), (s, t) = low.astype(int).T, (position + 0.5 - low).T
    for a, b in product((0, 1), repeat=2):
        xp.add.at(grid, (i + a, j + b), dye * (s if a else 1 - s) * (t if b else 1 - t))
    return grid


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="cells along each axis")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="cpu, sim:0, or a GPU, which needs CuPy")
    options = parser.parse_args()
    xp, comm, n = dn.array_module(options.device), dn.world(), options.size

    halo = dn.Halo.split((n, n), 1, comm, periodic=True)
    domain = dn.Domain.from_halo(halo)
    position = xp.asarray(np.mgrid[halo.slices].reshape(2, -1).T + 0.5)
    dye = (position[:, 0] < n / 2) * 1.0

    for _ in range(options.steps):
        position += velocity(xp, position + velocity(xp, position, n) / 2, n)
        position, dye = domain.migrate(position).forward(position, dye)

    own = halo.fold(deposit(xp, position - xp.asarray(halo.offset), dye, halo.shape))
    density = halo.gather(own, root=0)
    if density is not None:
        print("All dye, and that in one row; the answer:", density.sum(), density[n // 2].sum())


if __name__ == "__main__":
    main()
