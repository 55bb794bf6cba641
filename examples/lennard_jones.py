"""The standard Lennard-Jones melt: a crystal of 4 * size^3 atoms turns into a liquid.

    mpiexec -n 4 python examples/lennard_jones.py [--size 20] [--steps 100] [--device cuda:local]
    torchrun --nproc-per-node 4 examples/lennard_jones.py

Three lines make it parallel: each rank takes a share of the atoms, a Domain stands in for the box,
and `migrate` hands the atoms to the ranks that own their places.
"""

import argparse

import numpy as np

import dunnage as dn
from dunnage.nbody import math

DENSITY, TEMPERATURE, CUTOFF, SKIN, DT = 0.8442, 1.44, 2.5, 0.3, 0.005


@dn.nbody.pairwise
def force(target, source):
    d = target.position - source.position
    inverse = 1 / math.dot(d, d)
    sixth = inverse**3
    return 48 * sixth * (sixth - 0.5) * inverse * d


@dn.nbody.pairwise
def energy(target, source):
    """Each atom gets half of each pair's."""
    d = target.position - source.position
    sixth = math.dot(d, d) ** -3
    return 2 * sixth * (sixth - 1)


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
    parser.add_argument("--balance", type=int, default=0, help="steps between new, equal parts")
    parser.add_argument("--device", default="cpu", help="cpu, sim:0, or a GPU, which needs CuPy")
    options = parser.parse_args()
    xp, comm = dn.array_module(options.device), dn.world()

    box, position, velocity = crystal(options.size)
    own = np.s_[comm.rank :: comm.size]
    position, velocity = xp.asarray(position[own].copy()), xp.asarray(velocity[own].copy())
    domain = dn.Domain([box] * 3, comm, periodic=True)
    near = force.within(CUTOFF, domain, SKIN)

    for step in range(options.steps + 1):
        if options.balance and step % options.balance == options.balance - 1:
            near = force.within(CUTOFF, domain.balanced(position), SKIN)
        position, velocity = near.migrate(position, velocity)
        kick = DT / 2 * xp.asarray(near({"position": position}))
        if step > 0:
            velocity += kick
        if step < options.steps:
            velocity += kick
            position += DT * velocity

    position = domain.wrap(position)
    potential = xp.asarray(energy.within(CUTOFF, domain)({"position": position}))
    by_atom = xp.stack([xp.square(velocity).sum(1) / 2, potential, (position * velocity).sum(1)], 1)
    means = comm.allreduce(by_atom.sum(0)) / comm.allreduce(len(by_atom))
    if comm.rank == 0:
        print("An atom's kinetic and potential energy, and its x . v; the answer:", *means.tolist())


if __name__ == "__main__":
    main()
