"""Under plain mpiexec, each rank has arrays of its own, which halos and collectives take."""

import numpy as np
import pytest
from launching import world

import dunnage as dn
import dunnage.numpy as dnp
from dunnage.numpy.recording.settings import settings


@pytest.fixture
def xp(device):
    before = settings.tape.device, settings.split_bytes
    dnp.configure(device, 0)
    yield dnp
    dnp.configure(*before)


def test_a_solver_with_its_own_halo_gives_the_one_process_answer(xp):
    whole = np.random.default_rng(0).random((13, 10))
    with dn.Halo.split(whole.shape, 1, world.comm, periodic=True) as halo:
        u = xp.pad(xp.array(whole[halo.slices]), 1)
        for step in range(4):
            if step % 2:
                halo.exchange(u)
            else:
                u = halo.pad(u[1:-1, 1:-1])
            u[1:-1, 1:-1] = u[2:, 1:-1] - u[1:-1, :-2]
            whole = np.roll(whole, -1, 0) - np.roll(whole, 1, 1)
        assert np.array_equal(np.asarray(u[1:-1, 1:-1]), whole[halo.slices])
    total = dn.Communicator(world.comm).allreduce(xp.ones(3) * 2)
    assert (type(total), total.tolist()) == (xp.ndarray, [2 * world.size] * 3)
