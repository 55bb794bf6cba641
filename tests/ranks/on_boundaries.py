import os

import numpy as np
import pytest
from arrays import twin_of
from graphs import capture
from launching import world
from padding import Case

import dunnage as dn
from dunnage.memory import parse_device

SEEDS = int(os.environ.get("DUNNAGE_TEST_SEEDS", "0"))
# A type, and the one that it travels in.
TYPES = [("f8", None), ("f8", None), ("i4", None), ("f8", "f2"), ("c8", None), ("i4", "i1")]


def host(array):
    return dn.asarray(array, "cpu")


def cases(device):
    for seed in range(SEEDS or (24 if device == "cpu" else 8)):
        rng = np.random.default_rng([seed, world.size])
        yield rng, Case(rng, world.size), *TYPES[seed % len(TYPES)]


def integers(rng, shape, dtype):
    """Sums of these are exact, but float16 and int8 cannot hold them all."""
    values = rng.integers(-9999, 9999, (2, *shape))
    return (values[0] + 1j * values[1] if dtype == "c8" else values[0]).astype(dtype)


def test_exchange_and_pad_give_each_rank_its_part_of_np_pad(comm, device):
    for rng, case, dtype, wire in cases(device):
        whole = integers(rng, (rng.integers(1, 3), *case.points), dtype)
        x, owned = whole[:, *case.blocks(world.rank)[0]], case.local(world.rank)[1]
        before = np.full((len(x), *owned.shape), 99, dtype)
        before[:, owned] = x.reshape(len(x), -1)
        settings = {"stagger": case.stagger, "boundary": case.boundary, "dtype": wire}
        with case.halo(comm) as halo:
            for _ in range(2):
                halo.exchange(dn.Field(u := twin_of(before.copy(), device), 1, **settings))
                np.testing.assert_array_equal(host(u), case.padded(whole, world.rank, before, wire))
                padded = halo.pad(dn.Field(twin_of(x.copy(), device), 1, **settings))
                np.testing.assert_array_equal(host(padded), case.padded(whole, world.rank, 0, wire))


def test_accumulate_and_fold_are_the_transpose(comm, device):
    for rng, case, dtype, wire in cases(device):
        masks = [case.local(rank)[1] for rank in range(world.size)]
        everyones = [integers(rng, (2, *mask.shape), dtype) for mask in masks]
        own, owned = everyones[world.rank], masks[world.rank]
        wanted = case.folded(everyones, wire)[:, *case.blocks(world.rank)[0]]
        settings = {"stagger": case.stagger, "boundary": case.boundary, "dtype": wire}
        with case.halo(comm) as halo:
            field = dn.Field(twin_of(own.copy(), device), 1, **settings)
            np.testing.assert_array_equal(host(halo.fold(field)), wanted)
            halo.accumulate(field)
            own[:, owned] = wanted.reshape(2, -1)
            np.testing.assert_array_equal(host(field.array), own)


def test_the_inner_products_of_pad_and_fold_agree(comm):
    rng, boundary = np.random.default_rng(world.rank), [("edge", "reflect"), 0, "antisymmetric"]
    with dn.Halo.split((5, 7, 4), [4, 3, (1, 2)], comm, periodic=(False, True, False)) as halo:
        padded = halo.pad(x := rng.integers(-99, 99, halo.shape), boundary)
        y = rng.integers(-99, 99, padded.shape)
        left, right = np.sum(
            world.gather([np.vdot(padded, y), np.vdot(x, halo.fold(y, boundary))]), 0
        )
    assert left == right != 0


def test_a_block_knows_where_it_lies(comm):
    for rng, case, *_ in cases("cpu"):
        case.stagger, case.points = (), case.cells
        with case.halo(comm) as halo:
            slices, shape = case.blocks(world.rank)[0], halo.shape
            with dn.Halo.grid(shape, case.widths, comm, case.ranks) as other:
                assert halo.slices == other.slices == slices
                assert halo.global_shape == other.global_shape == tuple(case.cells)
            assert (halo.offset, halo.ranks) == (tuple(s.start for s in slices), tuple(case.ranks))
            assert np.ravel_multi_index(halo.coords, halo.ranks) == world.rank
            owned, visits = case.local(world.rank)[1], 0 * halo.pad(rng.random(shape))
            assert (owned[halo.owned].shape, owned[halo.owned].all()) == (shape, True)
            for box in [halo.inner, *halo.shell]:
                visits[box] += 1
            assert np.array_equal(visits, owned)
            windows = np.lib.stride_tricks.sliding_window_view
            if owned.any():
                stencils = windows(owned, np.sum(case.widths, 1) + 1).reshape(*shape, -1)
                visits[halo.inner] = 2
                assert np.array_equal(visits[halo.owned] == 2, stencils.all(-1))


def test_rules_take_no_launch_of_their_own_and_a_graph_replays_them(comm, gpu):
    whole, stream = np.arange(24.0 * world.size).reshape(-1, 6), dn.Stream(gpu)
    with dn.Halo.split(whole.shape, 2, comm, (world.size, 1)) as halo:
        u, block = dn.empty((8, 10), "f8", gpu), np.s_[4 * world.rank : 4 * world.rank + 8]
        plan = halo.plan(dn.Field(u, boundary=["reflect", 1.5]))
        assert not plan.blocks
        with capture(stream) as replay:
            plan.run(stream)
        for step in range(3):
            dn.copy(u[halo.owned], whole[halo.slices] + step)
            launches = getattr(parse_device(gpu).gpu, "launches", None)
            replay()
            stream.synchronize()
            assert launches is None or parse_device(gpu).gpu.launches - launches == min(
                world.size, 2
            )
            wanted = np.pad(whole + step, [(2, 2), (0, 0)], "reflect")
            assert np.array_equal(
                host(u), np.pad(wanted, [(0, 0), (2, 2)], constant_values=1.5)[block]
            )


def test_pad_and_fold_on_a_mesh(comm, device):
    ids = np.arange(4) * world.size + world.rank
    ghosts = np.array([1, 0, 1, 3 * world.size])[: 4 * (world.rank != 1)]
    with dn.Halo.from_ids(ids, ghosts, comm) as halo:
        assert (halo.shape, halo.owned, hasattr(halo, "slices")) == ((4,), (slice(0, 4),), False)
        padded = halo.pad(twin_of(np.stack([ids, -ids]), device), axis=1)
        assert host(padded)[1].tolist() == [*-ids, *-ghosts]
        times = 1 + np.bincount(np.concatenate(world.gather(ghosts)), minlength=4 * world.size)
        assert np.array_equal(host(halo.fold(padded, axis=1))[0], ids * times[ids])
        with pytest.raises(ValueError, match="only a grid's"):
            halo.pad(ids, "edge")


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"boundary": "mirror"}, ValueError, "a boundary rule is"),
        ({"boundary": [0, 0, 0]}, ValueError, "3 entries for 2 axes"),
        ({"boundary": [0, (1, 2, 3)]}, ValueError, "pair"),
        ({"boundary": [0, {}]}, TypeError, "a boundary rule is"),
        ({"boundary": [0, "reflect"]}, ValueError, "can fill 1 at most"),
        ({"boundary": 1j}, ValueError, "cannot hold"),
        ({"dtype": "c8"}, TypeError, "cannot travel"),
    ],
)
def test_a_bad_setting_raises_on_all_and_changes_nothing(comm, settings, error, words):
    with dn.Halo.split((world.size, 2), 2, comm, (world.size, 1), (True, False)) as halo:
        before = np.random.default_rng(world.rank).random((5, 6))
        with pytest.raises(error, match=words):
            halo.exchange(dn.Field(u := before.copy(), **settings))
        good = world.rank > 0
        with pytest.raises(ValueError if good else error, match="on rank 0" if good else words):
            halo.exchange(dn.Field(u, **{"boundary": "edge"} if good else settings))
        if world.size > 1:
            with pytest.raises(ValueError, match="boundaries"):
                halo.exchange(dn.Field(u, boundary="edge" if good else "symmetric"))
        assert np.array_equal(u, before)
        assert halo.pad(np.ones((1, 2)), 1).tolist() == np.ones((5, 6)).tolist()


def test_ranks_must_split_the_same_grid(comm):
    if world.size > 1:
        with pytest.raises(ValueError, match="global_shape is"):
            dn.Halo.split((8, 8 + world.rank), 1, comm)
