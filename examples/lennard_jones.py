"""The standard Lennard-Jones melt: a crystal of 4 * size^3 atoms turns into a liquid.

    mpiexec -n 4 python examples/lennard_jones.py [--size 20] [--steps 100] [--device cuda:local]
    torchrun --nproc-per-node 4 examples/lennard_jones.py

Each rank has the atoms in its part of the box, and those near it as ghosts. In one process, you
can leave the Domain out, and take the forces from lennard_jones.within(2.5, box, skin=0.3).
"""

import argparse

import numpy as np

import dunnage as dn
from dunnage.nbody import math

DENSITY, TEMPERATURE, CUTOFF, DT = 0.8442, 1.44, 2.5, 0.005


@dn.nbody.pairwise
def lennard_jones(target, source):
    d = target.position - source.position
    inverse = 1 / math.dot(d, d)
    sixth = inverse**3
    # Each atom gets half of each pair's energy.
    return {"force": 48 * sixth * (sixth - 0.5) * inverse * d, "energy": 2 * sixth * (sixth - 1)}


def crystal(size):
    """The box's length, and the positions and velocities of a hot face-centred lattice."""
    spacing = (4 / DENSITY) ** (1 / 3)
    basis = np.array([[0, 0, 0], [1, 1, 0], [1, 0, 1], [0, 1, 1]]) / 2
    position = (np.indices([size] * 3).reshape(3, -1).T[:, None] + basis).reshape(-1, 3) * spacing
    velocity = np.random.RandomState(0).uniform(-1, 1, position.shape)
    velocity -= velocity.mean(0)
    velocity *= (TEMPERATURE * (velocity.size - 3) / np.square(velocity).sum()) ** 0.5
    return size * spacing, position, velocity


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=20, help="lattice cells along each axis")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="cpu, sim:0, or a GPU, which needs CuPy")
    options = parser.parse_args()
    xp, comm = dn.array_module(options.device), dn.world()

    box, position, velocity = crystal(options.size)
    domain, near = dn.Domain([box] * 3, comm, periodic=True), lennard_jones.within(CUTOFF)
    low, high = np.transpose(domain.bounds)
    own = ((low <= position) & (position < high)).all(1)
    position, velocity = xp.asarray(position[own]), xp.asarray(velocity[own])

    def sums():
        route, shift = domain.ghosts(position, CUTOFF)
        found = near({"position": position}, {"position": route.forward(position) + shift})
        return xp.asarray(found["force"]), xp.asarray(found["energy"])

    force, energy = sums()
    for _ in range(options.steps):
        velocity += DT / 2 * force
        position += DT * velocity
        position, velocity = domain.migrate(position).forward(position, velocity)
        force, energy = sums()
        velocity += DT / 2 * force

    by_atom = xp.stack([xp.square(velocity).sum(1) / 2, energy, (position * velocity).sum(1)], 1)
    means = comm.allreduce(by_atom.sum(0)) / comm.allreduce(len(by_atom))
    if comm.rank == 0:
        print("An atom's kinetic and potential energy, and its x . v; the answer:", *means.tolist())


if __name__ == "__main__":
    main()
