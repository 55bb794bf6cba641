"""An edge-based solver for five fields on an unstructured mesh.

mpiexec -n 4 python examples/edge_solver.py [--mesh FILE.npz] [--steps 100] [--device cuda:0]

Each rank works on the edges that touch its points. It needs the fields at their far ends, which
`exchange` brings.
A mesh file holds `points` and `edges`, and may hold the owners for N ranks as `partN`.
"""

import argparse

import numpy as np

import dunnage as dn


def generated_mesh(size):
    """A jittered square of triangles, with its points numbered at random."""
    rng = np.random.default_rng(0)
    ids = rng.permutation(size * size).reshape(size, size)
    points = np.empty((size * size, 2))
    points[ids] = np.stack(np.indices(ids.shape), -1) + 0.6 * rng.random((size, size, 2))
    pairs = [(ids[1:], ids[:-1]), (ids[:, 1:], ids[:, :-1]), (ids[1:, 1:], ids[:-1, :-1])]
    return {
        "points": points,
        "edges": np.concatenate([np.stack(p, -1).reshape(-1, 2) for p in pairs]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", help="an .npz file; by default a mesh is generated")
    parser.add_argument(
        "--size", type=int, default=300, help="points along a generated mesh's side"
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="cpu, sim:0, or a GPU, which needs CuPy")
    options = parser.parse_args()
    xp, comm = dn.array_module(options.device), dn.world()

    mesh = np.load(options.mesh) if options.mesh else generated_mesh(options.size)
    points, edges = mesh["points"], mesh["edges"]
    points = (points - points.min(0)) / np.ptp(points, axis=0)
    strips = points[:, 0].argsort().argsort() * comm.size // len(points)
    owner = mesh.get(f"part{comm.size}", strips)
    step = 0.5 / np.bincount(edges.ravel()).max()

    halo = dn.Halo.from_graph(edges, owner, comm)
    x, y = xp.asarray(points[halo.ids, :2].T)
    left, right = xp.asarray(halo.elements.T)

    # Density, three momenta and energy, each an array of its own.
    fields = [2 + xp.sin(3 * (n + 1) * x) * xp.cos(5 * y + n) for n in range(5)]
    for _ in range(options.steps):
        halo.exchange(*fields)
        velocity = fields[1] / fields[0]
        drift = 0.2 * (velocity[left] + velocity[right]) * (x[right] - x[left])
        for field in fields:
            flux = field[left] - field[right] + drift * (field[left] + field[right]) / 2
            xp.add.at(field, left, -step * flux)
            xp.add.at(field, right, step * flux)

    squares = comm.allreduce(xp.square(xp.stack(fields)[:, *halo.owned]).sum(1))
    if comm.rank == 0:
        print("Each field's sum of squares; the answer:", *squares.tolist())


if __name__ == "__main__":
    main()
