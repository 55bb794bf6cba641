"""A spectral solver for Poisson's equation in a periodic cube, on pencils.

    mpiexec -n 4 python examples/poisson.py [--size 128] [--steps 3] [--device cuda:local]
    torchrun --nproc-per-node 4 examples/poisson.py

Each of three arrays is whole along one axis, where SciPy or CuPy transforms it. An assignment takes
the values from one to the next.
"""

import argparse
import importlib

import numpy as np

import dunnage as dn


def exact(x, y, z):
    """A solution whose mean is 0, and its Laplacian."""
    waves = [np.sin(x + 2 * y) * np.cos(3 * z), 0.5 * np.cos(4 * x - y + z)]
    return sum(waves), -14 * waves[0] - 18 * waves[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128, help="points along each axis, 9 or more")
    parser.add_argument("--steps", type=int, default=3, help="how many times to solve")
    parser.add_argument("--device", default="cpu", help="cpu, sim:0, or a GPU, which needs CuPy")
    options = parser.parse_args()
    xp, comm, n = dn.array_module(options.device), dn.world(), options.size
    fft = xp.fft if options.device.startswith("cuda") else importlib.import_module("scipy.fft")

    a = dn.ShardedArray.empty((n, n, n), complex, options.device, axis=(1, 2), comm=comm)
    pencils = [a, a.reshard(axis=(0, 2)), a.reshard(axis=(0, 1))]
    own = [xp.asarray(each.shards[0].array) for each in pencils]

    solution, source = exact(*2 * np.pi / n * np.mgrid[a.shards[0].slices])
    k = np.fft.fftfreq(n, 1 / n)
    squares = sum(each**2 for each in np.ix_(*(k[part] for part in pencils[2].shards[0].slices)))
    factor, source = xp.asarray(-1 / np.where(squares, squares, np.inf)), xp.asarray(source)

    def sweep(transform, axes):
        for before, axis in zip([None, *axes], axes, strict=False):
            if before is not None:
                pencils[axis][...] = pencils[before]
            own[axis][...] = transform(own[axis], axis=axis)

    for _ in range(options.steps):
        own[0][...] = source
        sweep(fft.fft, [0, 1, 2])
        own[2] *= factor
        sweep(fft.ifft, [2, 1, 0])

    if own[0].size and (error := float(abs(own[0] - xp.asarray(solution)).max())) > 1e-12:
        raise SystemExit(f"The solution is wrong by {error:.1e}")
    line = a[:, 1, 2].real
    if comm.rank == 0:
        print("Exact to 1e-12. Two of the values; the answer:", line[1], line[-2])


if __name__ == "__main__":
    main()
