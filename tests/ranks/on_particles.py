import os

import numpy as np
import pytest
from arrays import twin_of
from launching import world
from particles import Cloud

import dunnage as dn
from dunnage.packing import resident_lists

SEEDS = int(os.environ.get("DUNNAGE_TEST_SEEDS", "0"))


def host(array):
    return dn.asarray(array, "cpu")


def test_random_particles_against_numpy(comm, device):
    for seed in range(SEEDS or (16 if device == "cpu" else 6)):
        cloud = Cloud(np.random.default_rng([seed, world.size]), world.size)
        before, domain = cloud.positions[world.rank], cloud.domain(comm)
        place = np.unravel_index(world.rank, cloud.ranks)
        assert domain.bounds == tuple(
            tuple(e[n : n + 2]) for e, n in zip(cloud.edges, place, strict=True)
        )
        position = (
            twin_of(before.T.copy(), device).T if seed % 2 else twin_of(before.copy(), device)
        )
        wrapped, route = host(domain.wrap(position)), domain.migrate(position)
        cloud.check_wrapped(before, wrapped)
        assert np.array_equal(host(position), wrapped)

        whole = np.concatenate(world.gather(wrapped))
        ids = np.arange(len(before)) + sum(map(len, cloud.positions[: world.rank]))
        position, moved = route.forward(position, twin_of(ids, device))
        assert np.array_equal(host(moved), np.flatnonzero(cloud.owners(whole) == world.rank))
        assert np.array_equal(host(position), whole[host(moved)])
        assert np.array_equal(host(route.reverse(moved, op="copy")), ids)

        everyones = world.gather(host(position))
        ids = np.arange(len(position)) + sum(map(len, everyones[: world.rank]))
        route, shift = domain.ghosts(position, cloud.reach)
        images, numbers = map(host, route.forward(position, twin_of(ids, device)))
        found = np.column_stack([numbers, images + host(shift)]).tolist()
        assert sorted(found) == cloud.ghosts(everyones, world.rank)
        # A GPU adds a round's values all at once, but the simulated one would hide a race.
        parts = [
            (c.round, c.into[0].values()) for c in route._pattern.contributions(()) if c.round >= 0
        ]
        added = [(turn, point) for turn, points in parts for point in points.tolist()]
        assert len(set(added)) == len(added)
        times = np.bincount(np.concatenate(world.gather(numbers)), minlength=len(whole))
        force = twin_of(np.full(len(ids), 0.5), device)
        route.reverse(twin_of(numbers + 1.0, device), out=force)
        assert np.array_equal(host(force), 0.5 + times[ids] * (ids + 1))


def test_many_particles_keep_their_order_and_their_lists_stay_on_a_gpu(comm, device, monkeypatch):
    if device != "cpu":
        monkeypatch.setattr(resident_lists, "copy_bytes", None)
    whole = np.random.default_rng(0).random((world.size, 70_000, 2)) * 1.1
    with dn.Domain([1, 1], comm, (world.size, 1), True) as domain:
        position = twin_of(whole[world.rank].copy(), device)
        position = domain.migrate(position).forward(position)
        (low, high), whole = domain.bounds[0], whole.reshape(-1, 2) % 1
        wanted = whole[(whole[:, 0] >= low) & (whole[:, 0] < high)]
        assert np.array_equal(host(position), wanted)
        route, shift = domain.ghosts(position, 0.05)
    assert type(shift) is type(position)
    near = (wanted < (low + 0.05, 0.05)) | (wanted >= (high - 0.05, 0.95))
    times = route.reverse(twin_of(np.ones(len(shift), "i8"), device))
    assert np.array_equal(host(times), 2 ** near.sum(1) - 1)


def test_a_domain_can_follow_a_halos_uneven_blocks(comm):
    with dn.Halo.split(
        (2 * world.size - 3 if world.size > 2 else 5, 3), 1, comm, (world.size, 1)
    ) as halo:
        domain, cells = dn.Domain.from_halo(halo), np.indices(halo.global_shape)
        position = cells.reshape(2, -1).T[world.rank :: world.size] * 1.0
        position = domain.migrate(position).forward(position)
        assert domain.bounds == tuple((part.start, part.stop) for part in halo.slices)
        assert sorted(position.tolist()) == cells[:, *halo.slices].reshape(2, -1).T.tolist()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_position_that_is_no_number_raises_on_all_and_changes_nothing(comm, device, value):
    before = np.array([[7.5, 0.5], [0.25, value if world.rank == world.size - 1 else 0.5]])
    with dn.Domain([1, 1], comm, periodic=True) as domain:
        with pytest.raises(ValueError, match=r"particle 1 is at \[0.25, (NaN|inf)\]"):
            domain.migrate(position := twin_of(before.copy(), device))
        assert host(position).tobytes() == before.tobytes()
        with pytest.raises(ValueError, match=r"particle . is at"):
            domain.ghosts(position, 0.1)
        route = domain.migrate(position[:1])
        assert sum(world.gather(route.target_shape[0])) == world.size


def test_other_mistakes_on_one_rank_raise_on_all(comm):
    last, domain = world.rank == world.size - 1, dn.Domain([1, 1], comm, periodic=True)
    good = np.transpose(domain.bounds)[:1].copy()
    locked = np.broadcast_to(2.0, (3, 2))
    for call, bad, words in [
        (domain.migrate, np.zeros((1, 3)), r"the shape \(n, 2\)"),
        (domain.migrate, np.zeros((1, 2), int), "float32 or float64"),
        (domain.migrate, locked, "domain.wrap"),
        (lambda position: domain.ghosts(position, 0.1), good - 0.1, "migrate the particles first"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call(bad if last else good)
    for reach, words in [(-1, "at least 0"), (1e9, "at most"), ([1], "1 entries")]:
        with pytest.raises(ValueError, match=words):
            domain.ghosts(good, reach if last else 0.1)
    for box in [[1, 0], [(0, 1, 2)], [1, np.nan], []] + [[1, 2]] * (world.size > 1):
        with pytest.raises(ValueError, match="box"):
            dn.Domain(box if last else [1, 1], comm)
    domain.close()
    with pytest.raises(ValueError, match="closed"):
        domain.migrate(good)
