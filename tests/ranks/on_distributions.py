"""A redistribution between any two distributions, against `np.pad`, and its transpose."""

import math

import numpy as np
import pytest
from arrays import twin_of
from launching import world

import dunnage as dn
from dunnage.comm import open_group
from dunnage.layout import Distribution
from dunnage.routes import LATE, Operation, Redistribution, Runner, load

MARGIN = 3


def random_distribution(rng, shape, wanted):
    axes = tuple(rng.permutation(len(shape))[: rng.integers(1, 3)].tolist())
    spans = []
    for axis in axes:
        count, length = rng.integers(1, 4), shape[axis]
        if wanted:
            ends = np.sort(rng.integers(-MARGIN, length + MARGIN + 1, (count, 2)))
        else:
            edges = [0, *np.sort(rng.integers(length + 1, size=count - 1)), length]
            ends = np.column_stack([edges[:-1], edges[1:]])
        spans.append(tuple(range(*pair) for pair in ends.tolist()))
    owners = np.sort(rng.integers(world.size, size=math.prod(map(len, spans))))
    return Distribution(shape, axes, tuple(spans), tuple(owners.tolist()))


def keys(distribution, shift):
    boxes = map(distribution.box, range(len(distribution.owners)))
    return [tuple(slice(p.start + shift, p.stop + shift) for p in box) for box in boxes]


@pytest.mark.parametrize("rule", ["wrap", "edge", "symmetric", "reflect", "constant"])
def test_wanted_blocks_may_overlap_and_reach_beyond_the_array(comm, device, rule):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.integers(MARGIN + 1, 8, 3).tolist())
        source, target = (random_distribution(rng, shape, wanted) for wanted in (False, True))
        # Each point has its own number, and 0 stands for none.
        whole = 1.0 + np.arange(math.prod(shape)).reshape(shape)
        wanted = [np.pad(whole, MARGIN, rule)[key] for key in keys(target, MARGIN)]
        weights = [rng.integers(-9, 9, block.shape).astype(float) for block in wanted]
        totals = sum(
            np.bincount(b.astype(int).ravel(), w.ravel(), whole.size + 1)
            for b, w in zip(wanted, weights, strict=True)
        )
        had = [keys(source, 0)[n] for n in source.numbers(world.rank)]
        own = target.numbers(world.rank)

        pattern = Redistribution(world.rank, source, target, [rule == "wrap"] * 3)
        runner = Runner("test", open_group(comm, "a test"), pattern.neighbours)
        boundary = {"wrap": None, "constant": 0}.get(rule, rule)
        xs = [twin_of(whole[key].copy(), device) for key in had]
        ys = [twin_of(np.full(wanted[n].shape, -1.0), device) for n in own]
        runner.run(load, pattern, (*xs, *ys), 0, Operation(None, False, LATE), boundary)
        for n, y in zip(own, ys, strict=True):
            assert np.array_equal(dn.asarray(y, "cpu"), wanted[n])

        ys = [twin_of(weights[n], device) for n in own]
        runner.run(load, pattern, (*ys, *xs), 0, Operation("sum", False, zeroing=True), boundary)
        for key, x in zip(had, xs, strict=True):
            assert np.array_equal(dn.asarray(x, "cpu"), totals[1:].reshape(shape)[key])


@pytest.mark.parametrize("make", [dn.ShardedArray.empty, dn.ShardedArray.zeros])
def test_making_a_sharded_array_takes_one_round(comm, device, make):
    make((9, 5), comm=comm)
    with dn.profile() as p:
        a = make((12, 7), "f4", [device] * 2, halo=1, comm=comm)
        dn.ShardedArray.from_shards([shard.array for shard in a.shards], comm=comm)
    assert p.exchanges == 2 * (world.size > 1)


def test_objects_of_one_structure_share_a_prepared_exchange(comm, monkeypatch):
    def run():
        halo = dn.Halo.split((12, 5), 1, comm, periodic=True)
        a = dn.ShardedArray.from_array(np.eye(7), halo=1, comm=comm)
        return halo.gather(halo.pad(np.ones(halo.shape))[halo.owned]), a.reshard(axis=1)[2]

    dn.release_memory()
    run()
    halo = dn.Halo.split((12, 5), 1, comm, periodic=True)
    a = dn.ShardedArray.from_array(np.eye(7), halo=1, comm=comm)
    monkeypatch.setattr("dunnage.routes.running.prepared.schedule_of", None)
    assert halo.pad(np.ones(halo.shape)).all()
    assert a.reshard(axis=1)[2].tolist() == np.eye(7)[2].tolist()


def test_a_rank_that_has_lost_its_cache_sends_the_same_messages(comm, device):
    x = np.arange(600.0).reshape(20, 30)
    a = dn.ShardedArray.from_array(x, [device], halo=1, periodic=True, comm=comm)
    b = a.reshard(axis=1)
    for step in range(3 * world.size):
        if step % world.size == world.rank:
            dn.release_memory()
        b[...] = a
        a = b.reshard(axis=0)
        assert np.array_equal(a.gather(), x)
