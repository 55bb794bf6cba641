"""Balanced domains, and sums within a cutoff over all ranks, against plain NumPy."""

import os
import pickle

import numpy as np
import pytest
from arrays import twin_of
from launching import world
from particles import Cloud

import dunnage as dn
from dunnage.nbody import math

SEEDS = int(os.environ.get("DUNNAGE_TEST_SEEDS", "0"))
BOX = np.array([[-3.0, 9], [0, 8], [1, 7]])


def host(array):
    return dn.asarray(array, "cpu")


def share(whole, device):
    return twin_of(whole[world.rank :: world.size].copy(), device)


def test_a_balanced_domain_tiles_the_box_and_has_owners_and_ghosts(comm, device):
    for seed in range(SEEDS or (8 if device == "cpu" else 2)):
        cloud = Cloud(np.random.default_rng([seed, world.size, 1]), world.size)
        position = twin_of((before := cloud.positions[world.rank]).copy(), device)
        domain = cloud.domain(comm).balanced(position)
        assert np.array_equal(host(position), before)
        spans = np.array(world.gather(domain._parts.own))
        inner = np.clip(world.gather(domain.bounds), cloud.low[:, None], cloud.high[:, None])
        assert np.diff(inner).prod(1).sum() == pytest.approx(cloud.length.prod())

        route = domain.migrate(position)
        whole = np.concatenate(world.gather(host(position)))
        inside = ((whole[:, None] >= spans[..., 0]) & (whole[:, None] < spans[..., 1])).all(2)
        assert (inside.sum(1) == 1).all()
        position = route.forward(position)
        assert np.array_equal(host(position), whole[inside[:, world.rank]])

        everyones = world.gather(host(position))
        ids = np.arange(len(position)) + sum(map(len, everyones[: world.rank]))
        route, shift = domain.ghosts(position, cloud.reach)
        images, numbers = map(host, route.forward(position, twin_of(ids, device)))
        found = np.column_stack([numbers, images + host(shift)]).tolist()
        assert sorted(found) == cloud.ghosts(everyones, world.rank, spans[world.rank])
        times = np.bincount(np.concatenate(world.gather(numbers)), minlength=len(whole))
        assert np.array_equal(
            host(route.reverse(twin_of(numbers + 1, device))), times[ids] * (ids + 1)
        )


CLOUDS = {
    "a cluster off the centre": lambda r: r.normal([7, 1, 2], 0.2, (4000, 3)),
    "a cluster across the seam": lambda r: r.normal([9, 8, 4], 0.01, (4000, 3)),
    "a cluster beyond an open end": lambda r: r.normal([0, 0, 900], 1, (4000, 3)),
    "a speck and far strays": lambda r: np.r_[
        r.normal(2, 1e-9, (3998, 3)), [[0, 0, np.inf], [0, 0, -1e200]]
    ],
    "all scales": lambda r: 10.0 ** r.uniform(-40, 0, (4000, 1)) * np.ones(3),
    "a plane": lambda r: r.random((4000, 3)) * [0, 1, 1],
    "a crystal": lambda r: np.indices((12, 12, 12)).reshape(3, -1).T / 3,
}


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize("weighted", [None, "f4", "u1"])
def test_the_shares_are_equal(comm, device, cloud, weighted):
    whole = CLOUDS[cloud](np.random.default_rng(0))
    weights = np.ones(len(whole), weighted)
    if weighted and cloud != "a crystal":
        weights[whole[:, 1] > np.quantile(whole[:, 1], 0.8)] = 9
    position, own = share(whole, device), share(weights, device)
    domain = dn.Domain(BOX, comm, periodic=(True, True, False))
    domain = domain.balanced(position, own if weighted else None)
    own = host(domain.migrate(position).forward(own))
    assert own.sum(dtype=float) == pytest.approx(weights.sum(dtype=float) / world.size, rel=0.01)
    assert (domain.ranks, domain.coords) == ((world.size,), (world.rank,))


def test_a_long_cloud_is_cut_across(comm):
    position = share(np.random.default_rng(0).random((4000, 3)) * [0.1, 0.1, 5] + 1, "cpu")
    assert dn.Domain(BOX * 99, comm).balanced(position).bounds[:2] == ((-297, 891), (0, 792))


@pytest.mark.parametrize(("count", "weight"), [(0, 1), (50, 1), (50, 0)])
def test_particles_at_one_point_stay_together(comm, device, count, weight):
    position = share(np.zeros((count, 3)), device)
    weights = share(np.full(count, weight), device)
    domain = dn.Domain(BOX, comm, periodic=True).balanced(position, weights)
    assert max(world.gather(len(domain.migrate(position).forward(position)))) == count


@pytest.mark.parametrize(
    ("position", "weights", "words"),
    [
        ([[np.nan]], [1.0], "NaN"),
        ([[1.0]], [-1], "not negative"),
        ([[1.0]], [np.nan], "finite"),
        ([[1.0]], [np.inf], "finite"),
        ([[1.0]], [1, 2], "the shape"),
        ([[1.0]], [1j], "must hold"),
    ],
)
def test_bad_input_to_balanced_raises_on_all(comm, position, weights, words):
    given = (position, weights) if world.rank == world.size - 1 else ([[1.0]], [1])
    with pytest.raises((TypeError, ValueError), match=words):
        dn.Domain([2], comm).balanced(*map(np.array, given))


@dn.nbody.pairwise
def counted(target, source):
    d = source.position - target.position
    return {"pairs": source.mark * target.factor, "pull": d * math.dot(d, d)}


def by_numpy(position, mark, lengths, cutoff):
    d = position[None] - position[:, None]
    d -= lengths * np.rint(d / np.where(lengths, lengths, 1))
    squared = np.square(d).sum(2)
    near = (squared < cutoff**2) & ~np.eye(len(d), dtype=bool)
    return near @ mark, (d * (near * squared)[..., None]).sum(1)


@pytest.mark.parametrize("migrating", [True, False])
def test_no_pair_is_missed_however_the_particles_move(comm, device, migrating):
    for seed in range(SEEDS or (6 if device == "cpu" else 2)):
        random = np.random.default_rng([seed, world.size])
        axes = 3 - seed % 3
        periodic, (low, high) = random.random(axes) < 0.6, BOX[:axes].T
        count, spread = random.choice([1, 3, 200, 200]), random.choice([0, 0.1, 1, 1, 3])
        whole = low + (high - low) * (0.9 + spread * (random.random((count, axes)) - 0.5))
        cutoff, skin = random.choice([0.7, 2.9]), random.choice([0, 0.4, 0.4, 9])
        marks = random.integers(1000, size=count).astype(float)
        ids = np.flatnonzero(
            random.integers(max(world.size - seed % 2, 1), size=count) == world.rank
        )
        position = whole[ids]
        domain = dn.Domain(BOX[:axes], comm, periodic=periodic)
        near = counted.within(cutoff, domain, skin)
        for step in range(12):
            change = random.normal(0, 0.03, whole.shape)
            if step == 5:
                change[0] += 4
            whole, position = whole + change, twin_of(position + change[ids], device)
            if step == 8:
                near = counted.within(cutoff, domain.balanced(position), skin)
            if migrating:
                position, ids = near.migrate(position, ids)
            fields = {"mark": twin_of(marks[ids], device), "factor": twin_of(ids + 1.0, device)}
            sums = near({"position": position, **fields})
            pairs, pull = by_numpy(whole, marks, (high - low) * periodic, cutoff)
            assert np.array_equal(host(sums["pairs"]), pairs[ids] * (ids + 1))
            assert np.allclose(host(sums["pull"]), pull[ids], 1e-9, 1e-9)
            position = host(position)
        assert sorted(np.concatenate(world.gather(ids))) == list(range(count))


def test_routes_and_lists_are_kept_until_a_particle_has_moved_half_the_skin(comm, device):
    near = dn.nbody.pairwise(lambda a, b: 1).within(1, dn.Domain(BOX, comm, periodic=True), 0.4)
    position = near.migrate(share(np.random.default_rng(0).random((900, 3)) * 12, device))
    near({"position": position})
    kept, lists = near._ghosts._kept, list(near._neighbours._kept.values())
    for step, stays in (0.19, True), (0.02, False):
        moved = host(position).copy()
        moved[0, 0] += step * (world.rank == world.size - 1)
        position = near.migrate(given := twin_of(moved, device))
        near({"position": position}, out=twin_of(np.zeros(len(position)), device))
        assert (position is given, near._ghosts._kept is kept) == (stays, stays)
        assert not stays or list(near._neighbours._kept.values()) == lists


def test_a_mistake_in_a_sum_raises_on_all(comm):
    near = counted.within(1, dn.Domain(BOX, comm), 0.1)
    good = {"position": np.full((1, 3), 1.0 + world.rank), "mark": [1.0], "factor": [1.0]}
    last = world.rank == world.size - 1
    for bad, words in [
        (good | {"position": np.full((1, 3), np.nan)}, "NaN"),
        (good | {"position": np.full((1, 3), np.inf)}, "finite"),
        (good | {"mark": [2**60]}, "integers"),
        (good | {"mark": [1.0, 2]}, "one length"),
        ({"position": good["position"]}, "no field"),
        *[(good | {"mark": np.ones(1, "f4")}, "the fields in use")] * (world.size > 1),
    ]:
        with pytest.raises((TypeError, ValueError, OverflowError), match=words):
            near(bad if last else good)
    with pytest.raises(ValueError, match="array 1 has the shape"):
        near.migrate(good["position"], np.ones(1 + last))
    for dtype in object, np.dtypes.StringDType():
        with pytest.raises(TypeError, match=r"(?i)object|string"):
            near.migrate(good["position"] + 9, np.array(["H"], dtype))
    with pytest.raises(TypeError, match="its own ghosts"):
        near(good, good)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(near)
    assert near(good)["pairs"].tolist() == [0]
