import numpy as np
import pytest
from gravitation import close, mixed_bodies, reference_run
from launching import world

from dunnage.nbody import Simulation


def test_ranks_agree_with_long_double(comm, gpu):
    bodies = mixed_bodies(61)
    with Simulation(bodies, devices=[gpu, "cpu"][world.rank % 2 :], comm=comm) as simulation:
        simulation.step(3)
        position, _, energies = reference_run(bodies, 3)
        close(simulation.bodies.position, position, 1e-13)
        close(simulation.energy(), energies, 1e-13)


def test_faults_are_raised_on_all_ranks(comm):
    bodies = mixed_bodies(9)
    bodies.mass[:], bodies.position[8] = 1, bodies.position[7]
    with pytest.raises(ValueError, match="body 7 and body 8"):
        Simulation(bodies, eps=0, comm=comm)
    if world.size > 1:
        bodies.velocity = np.full((9, 3), world.rank)
        with pytest.raises(ValueError, match="checksum"):
            Simulation(bodies, comm=comm)


def test_hermite_on_ranks_agrees_with_one_process(comm, gpu):
    bodies, settings = mixed_bodies(19), {"dt": 0.05, "integrator": "hermite", "ni": 17}
    alone = Simulation(bodies, **settings)
    with Simulation(
        bodies, devices=[gpu, "cpu"][world.rank % 2 :], comm=comm, **settings
    ) as simulation:
        for each in (alone, simulation):
            each.step(2)
        close(simulation.bodies.velocity, alone.bodies.velocity, 1e-13)
        close(simulation.energy(), alone.energy(), 1e-13)
