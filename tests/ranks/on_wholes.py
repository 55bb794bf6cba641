"""What concerns a whole problem: sums over all ranks, and global arrays and indices."""

import functools
import math

import numpy as np
import pytest
from arrays import twin_of
from launching import world

import dunnage as dn

FUNCTIONS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def host(array):
    return dn.asarray(array, "cpu")


def values(rank, shape, dtype):
    return np.random.default_rng(rank).integers(-9, 9, shape).astype(dtype)


def test_allreduce_of_arrays_is_numpys(comm, device):
    cases = [("sum", (), "c16"), ("min", (3, 2), "i2"), ("max", (5,), "f4"), ("sum", (0, 2), "f8")]
    with dn.Communicator(comm) as ranks:
        assert (ranks.rank, ranks.size, ranks.native) == (world.rank, world.size, comm)
        for op, shape, dtype in cases * 2:
            everyones = [values(rank, shape, dtype) for rank in range(world.size)]
            x = dn.asarray(everyones[world.rank].copy(), device)
            found = ranks.allreduce(x, op)
            assert (type(found), found.dtype, found.shape) == (type(x), x.dtype, shape)
            assert np.array_equal(host(found), functools.reduce(FUNCTIONS[op], everyones))
            assert np.array_equal(host(x), everyones[world.rank])
    with pytest.raises(ValueError, match="closed"):
        ranks.allreduce(1)


def test_allreduce_of_numbers_gives_every_rank_the_same(comm):
    with dn.Communicator(comm) as ranks:
        assert ranks.allreduce(2**70 + world.rank) == sum(2**70 + r for r in range(world.size))
        assert (ranks.allreduce(world.rank, "max"), ranks.allreduce(True)) == (
            world.size - 1,
            world.size,
        )
        assert type(ranks.allreduce(np.float32(world.rank), "min")) is np.float32
        assert math.isnan(ranks.allreduce(math.nan if world.rank == world.size // 2 else 1, "min"))
        terms = [(-1) ** r * 10.0 ** (8 * (r % 3)) + 0.1 for r in range(world.size)]
        (total,) = set(world.gather(ranks.allreduce(terms[world.rank])))
        assert total == pytest.approx(math.fsum(terms), rel=1e-12)


@pytest.mark.parametrize(
    ("good", "bad", "text"),
    [
        ((1.0,), (1.0, "mean"), "op must be"),
        ((1.0, "max"), (1j, "max"), "real numbers"),
        ((np.ones(2),), (np.ones(2), "mean"), "op must be"),
        ((np.ones(2),), (np.ones(2, bool),), "cannot be accumulated"),
        ((np.ones(2),), ("text",), "number or an array"),
    ],
)
def test_a_bad_allreduce_raises_on_every_rank_and_leaves_them_in_step(comm, good, bad, text):
    with dn.Communicator(comm) as ranks:
        with pytest.raises((TypeError, ValueError), match=text):
            ranks.allreduce(*(bad if world.rank == world.size - 1 else good))
        if world.size > 1:
            with pytest.raises(ValueError, match="shape is"):
                ranks.allreduce(np.ones(1 + world.rank))
            with pytest.raises(ValueError, match="a number on some ranks"):
                ranks.allreduce(np.array(1.0) if world.rank else 0)
            with pytest.raises(ValueError, match="cannot be combined"):
                ranks.allreduce(10**400 if world.rank else 1.5)
            with np.errstate(all="raise"):
                assert ranks.allreduce(np.float32(3e38)) == math.inf
        assert ranks.allreduce(np.ones(2)).tolist() == [world.size] * 2


def test_the_world_serves_as_any_comm(comm):
    everyone = dn.world()
    assert (everyone is dn.world(), everyone.size) == (True, world.size)
    with dn.Halo.split(7, 1, everyone) as halo, dn.Domain([1.0], everyone) as domain:
        assert halo.coords == domain.coords == (world.rank,)
    assert dn.ShardedArray.from_array(np.arange(5), comm=everyone)[::2].tolist() == [0, 2, 4]
    assert dn.nbody.Simulation(dn.nbody.plummer(9), comm=everyone).energy()[0] > 0


@pytest.mark.parametrize("root", [None, 0])
@pytest.mark.parametrize("shape", [(7, 5), (2, 1)])
def test_gather_undoes_part_on_a_grid(comm, device, shape, root):
    whole = values(0, (3, *shape, 2), "f4")
    with dn.Halo.split(shape, 1, comm) as halo:
        assert np.array_equal(halo.part(whole, 1), whole[:, *halo.slices])
        for axis in (1, -3):
            found = halo.gather(twin_of(halo.part(whole, axis).copy(), device), axis, root=root)
            assert (found is None) == (root is not None and world.rank > 0)
            assert found is None or np.array_equal(host(found), whole)
        with pytest.raises(ValueError, match="whole grid has the shape"):
            halo.part(whole)
        with pytest.raises(ValueError, match="this rank owns"):
            halo.gather(np.ones([n + (world.rank == 0) for n in halo.shape]), root=root)


def test_a_global_index_selects_what_it_would_in_one_process(comm):
    keys = [(0,), (-1, np.int8(2)), np.s_[1::3, :-1], np.s_[2:2, 0], np.s_[-99:99:4, 1::2], ()]
    with dn.Halo.split((11, 6), 1, comm) as halo:
        for key in keys:
            whole, own = np.zeros((2, 11, 6)), np.zeros((2, *halo.shape))
            whole[:, *key], own[halo.at(*key, axis=1)] = 1, 1
            assert np.array_equal(own, halo.part(whole, 1)), key
        with pytest.raises(IndexError, match="out of range"):
            halo.at(0, 6)


def test_blocks_at_multiples_stay_aligned_as_they_are_coarsened(comm):
    whole = values(1, (20, 8), "i4")
    pooled = whole.reshape(5, 4, 4, 2).max((1, 3))
    with dn.Halo.split((20, 8), 1, comm, periodic=(True, False), multiple=(4, 2)) as fine:
        (rows, columns), coarse = fine.shape, fine.coarsen((4, 2), 2)
        own = fine.part(whole).reshape(rows // 4, 4, columns // 2, 2).max((1, 3))
        wanted = np.pad(np.pad(pooled, [(2, 2), (0, 0)], "wrap"), [(0, 0), (2, 2)])
        assert np.array_equal(
            coarse.pad(own), wanted[tuple(slice(s.start, s.stop + 4) for s in coarse.slices)]
        )
        with pytest.raises(ValueError, match="no multiple of 3"):
            fine.coarsen(3)
    with dn.Halo.split(9, 0, comm, multiple=4) as uneven:
        assert uneven.gather(uneven.part(np.arange(9))).tolist() == list(range(9))
        assert uneven.offset[0] in (0, 4, 8, 9)


@pytest.mark.parametrize("partition", ["given", "counted", "default"])
def test_a_sum_over_a_graphs_elements_is_one_processs(comm, device, partition):
    rng = np.random.default_rng(0)
    triangles, u = rng.integers(0, 40, (50, 3)).astype("u2"), values(2, 43, "f8")
    owner = {"given": rng.integers(0, min(world.size, 3), 43), "counted": 43}.get(partition)
    u = u[: triangles.max() + 1] if owner is None else u
    weights = values(3, (50, 1), "f8")

    def assembled(u, triangles, weights):
        np.add.at(sums := np.zeros_like(u), triangles, weights * u[triangles].sum(1)[:, None])
        return sums

    with dn.Halo.from_graph(twin_of(triangles, device), owner, comm) as halo:
        assert np.array_equal(halo.ids[halo.elements], triangles[halo.element_ids])
        own = assembled(halo.pad(halo.part(u)), halo.elements, weights[halo.element_ids])
        found = halo.gather(twin_of(own[halo.owned], device))
    assert np.array_equal(host(found), assembled(u, triangles, weights))


def test_a_rank_may_give_only_its_own_elements(comm, device):
    count = 3 * min(world.size, 3) + (world.size > 3) * (world.size - 3)
    chain, u = np.arange(count - 1)[:, None] + [0, 1], np.arange(float(count))
    own = np.isin(chain, np.array_split(range(count), world.size)[world.rank]).any(1)
    with dn.Halo.from_graph(chain[own], comm=comm) as halo:
        found = halo.gather(halo.part(dn.asarray(u, device)), root=np.array(world.size - 1))
        assert found is None or np.array_equal(host(found), u)
        with pytest.raises(ValueError, match=f"the mesh has {count} points"):
            halo.part(np.ones(count + 1))
    with dn.Halo.from_graph([], 2, comm) as halo:
        assert halo.gather(halo.part(u[:2])).tolist() == [0, 1]


def test_bad_graphs_and_ids_are_refused_on_every_rank(comm):
    last = world.rank == world.size - 1
    for elements, owner, text in [
        ([[0, 3]], 3, "names point 3"),
        ([[-2, 1]], 3, "names point -2"),
        ([0, 1], 3, "a row of ids"),
        ([[0, 1]], [0, 0, world.size], "names rank"),
    ]:
        with pytest.raises(ValueError, match=text):
            dn.Halo.from_graph(*((elements, owner) if last else ([[0, 1]], 3)), comm)
    with dn.Halo.from_ids([world.rank + last], [], comm) as halo:
        with pytest.raises(ValueError, match="gather needs ids from 0"):
            halo.gather(np.ones(1))
        with pytest.raises(TypeError, match="can be coarsened"):
            halo.coarsen(2)
