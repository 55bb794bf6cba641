"""Shallow water in a basin with reflecting walls, on a staggered grid. Files need h5py.

    mpiexec -n 4 python examples/shallow_water.py --save basin.h5 [--device cuda:local]
    torchrun --nproc-per-node 3 examples/shallow_water.py --restart basin.h5

The depth h lies in the cells, and the velocities u and v on their low faces.
"""

import argparse
import contextlib
import importlib

import numpy as np

import dunnage as dn

# In units of a cell and a step.
GRAVITY, VISCOSITY = 0.1, 0.02
# No water goes through a wall, and it slips along one.
SETTINGS = {
    "h": {"boundary": "symmetric"},
    "u": {"stagger": 0, "boundary": ["antisymmetric", "symmetric"]},
    "v": {"stagger": 1, "boundary": ["symmetric", "antisymmetric"]},
}


def laplacian(f):
    return (f[2:, 1:-1] + f[:-2, 1:-1]) + (f[1:-1, 2:] + f[1:-1, :-2]) - 4 * f[1:-1, 1:-1]


def accelerate(h, u, v):
    u[1:-1, 1:-1] += VISCOSITY * laplacian(u) - GRAVITY * (h[1:, 1:-1] - h[:-1, 1:-1])
    v[1:-1, 1:-1] += VISCOSITY * laplacian(v) - GRAVITY * (h[1:-1, 1:] - h[1:-1, :-1])


def flow(h, u, v):
    east = u[1:-1, 1:-1] * (h[1:, 1:-1] + h[:-1, 1:-1]) / 2
    north = v[1:-1, 1:-1] * (h[1:-1, 1:] + h[1:-1, :-1]) / 2
    h[1:-1, 1:-1] -= (east[1:] - east[:-1]) + (north[:, 1:] - north[:, :-1])


def opened(path, mode):
    return importlib.import_module("h5py").File(path, mode) if path else contextlib.nullcontext()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help="cells along each axis")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cpu", help="cpu, sim:0, or a GPU, which needs CuPy")
    parser.add_argument("--save", help="an HDF5 file for the last state")
    parser.add_argument("--restart", help="such a file, to go on from")
    options = parser.parse_args()
    xp, comm = dn.array_module(options.device), dn.world()

    with opened(options.restart, "r") as file:
        shape = file["h"].shape if file else (options.size, options.size)
        halo = dn.Halo.split(shape, 1, comm)
        (x, y), (nx, ny) = np.mgrid[halo.slices] / shape[0], halo.shape
        h, u, v = xp.zeros((nx + 2, ny + 2)), xp.zeros((nx + 3, ny + 2)), xp.zeros((nx + 2, ny + 3))
        h[halo.owned] = xp.asarray(1 + 0.2 * np.exp(-60 * ((x - 0.3) ** 2 + (y - 0.6) ** 2)))
        state = {"h": h, "u": u, "v": v}
        for name in state if file else ():
            state[name][halo.owned] = xp.asarray(file[name][halo.slices])

    fields = [dn.Field(state[name], **SETTINGS[name]) for name in state]
    for _ in range(options.steps):
        halo.exchange(*fields)
        accelerate(h, u, v)
        flow(h, u, v)

    # The faces on the far walls hold zeros, and need no saving.
    wholes = [
        dn.ShardedArray.from_shards(own[halo.owned], (0, 1), halo.ranks, comm) for own in (h, u, v)
    ]
    first = comm.rank == 0
    with opened(first and options.save, "w") as file:
        for name, whole in zip(state, wholes, strict=True) if options.save else ():
            whole.store(file.create_dataset(name, shape, "f8") if first else None)
    h, u, v = (whole.gather(root=0) for whole in wholes)
    if first:
        print("Volume, and kinetic energy; the answer:", h.sum(), (h * (u**2 + v**2)).sum() / 2)


if __name__ == "__main__":
    main()
