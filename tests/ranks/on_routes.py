"""Routes against a NumPy model, in which every rank works out the whole of the job."""

import gc
import os
import weakref

import numpy as np
import pytest
from arrays import PADDED, expected_message, random_array, twin_of
from launching import world
from routing import KINDS, UFUNCS, random_model

import dunnage as dn
from dunnage.memory import parse_device


def host(array):
    return dn.asarray(array, "cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_forward_equals_the_model(comm, device, kind):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        model = random_model(kind, rng, world.size)
        dtype, before, after = [
            ("f8", (), ()),
            ("u1", (), (3,)),
            (">i2", (2,), ()),
            (PADDED, (), ()),
        ][seed % 4]
        sources = [
            random_array((*before, *shape, *after), dtype, seed + rank)
            for rank, shape in enumerate(model.source_shapes)
        ]
        wanted = model.forward(sources, len(before))[world.rank]
        transport = [None, "auto", "mpi"][seed % 3]
        with model.route(world.rank, comm, transport=transport) as route:
            assert route.source_shape == model.source_shapes[world.rank]
            assert route.target_shape == model.target_shapes[world.rank]
            own = sources[world.rank]
            # The first turns agree on a transport, and the later ones use it.
            for _ in range(4):
                made, other = route.forward(twin_of(own, device), own, axis=len(before))
                assert (made.shape, made.dtype, type(other)) == (
                    wanted.shape,
                    own.dtype,
                    np.ndarray,
                )
                assert len({expected_message(each) for each in (host(made), other, wanted)}) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_reverse_equals_the_model_and_is_the_transpose(comm, device, kind):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        model, op = random_model(kind, rng, world.size), list(UFUNCS)[seed % 3]
        xs, ys = (
            [rng.integers(-9, 9, (2, *shape)).astype("f8") for shape in shapes]
            for shapes in (model.source_shapes, model.target_shapes)
        )
        x, y = xs[world.rank], ys[world.rank]
        route = model.route(world.rank, comm)
        out = twin_of(x.copy(), device)
        assert route.reverse(dn.Field(twin_of(y, device), 1), op=op, out=out) is out
        assert np.array_equal(host(out), model.reverse(ys, xs, op, 1)[world.rank])
        forth, back = route.forward(x, axis=1), host(route.reverse(twin_of(y, device), axis=1))
        assert sum(world.gather(np.vdot(forth, y) - np.vdot(x, back))) == 0
        if model.repeats:
            with pytest.raises(ValueError, match="wanted twice"):
                route.reverse(y, op="copy", axis=1)
        else:
            assert np.array_equal(host(route.reverse(twin_of(y, device), op="copy", axis=1)), back)


def test_a_point_that_all_want_many_times_sums_in_few_launches(comm, device):
    route = dn.Route.from_ids([world.rank, -1 - world.rank], [0] * 5000 + [-1, 0], comm)
    gpu, values = parse_device("sim:0").gpu, np.arange(5002.0)
    before, total = gpu.launches, host(route.reverse(twin_of(values, device)))
    assert gpu.launches - before < 20 + world.size
    expected = [values.sum() - 5000, 5000] if world.rank == 0 else [0, 0]
    assert total.tolist() == [world.size * n for n in expected]


def test_one_launch_packs_and_one_unpacks(comm):
    rng, gpu = np.random.default_rng(0), parse_device("sim:0").gpu
    have, want = (rng.permutation(99 * world.size).reshape(world.size, -1) for _ in range(2))
    route = dn.Route.from_ids(have[world.rank], want[world.rank], comm)
    fields = [twin_of(np.ones(shape), "sim:0") for shape in (99, (99, 3), 99)]
    before = gpu.launches
    route.forward(*fields)
    assert gpu.launches - before == min(world.size, 2)


def test_a_route_may_write_the_array_that_it_reads(comm, device):
    have, want = (
        np.random.default_rng(n).permutation(50 * world.size).reshape(world.size, -1)[world.rank]
        for n in range(2)
    )
    x = twin_of(have.copy(), device)
    dn.Route.from_ids(have, want, comm).forward(x, out=x)
    assert np.array_equal(host(x), want)


def test_routes_for_one_step_leave_nothing_behind(comm):
    def step(n):
        ranks = (world.rank + n + np.arange(9)) % world.size
        arrived = dn.Route.to_ranks(ranks, comm=comm).forward(ranks)
        assert arrived.tolist() == [world.rank] * 9

    def used():
        gc.collect()
        step(0)
        return len(os.listdir("/proc/self/fd")), len(gc.get_objects())

    step(0)
    before = used()
    # MPICH has room for 2,048 communicators.
    for n in range(2100 if (world.library, world.size) == ("mpi", 2) else 100):
        step(n)
    after = used()
    assert after[0] <= before[0]
    assert after[1] < before[1] + 900


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_a_route_keeps_no_field_alive(comm, device, transport):
    route = dn.Route.to_ranks(range(world.size), comm=comm, transport=transport)
    for _ in range(5):
        arrays = [x := twin_of(np.ones(world.size), device), route.forward(x)]
        alive = list(map(weakref.ref, arrays))
        del x, arrays
        assert [each() for each in alive] == [None, None]


def test_tags_that_have_gone_round_skip_those_in_use(comm, monkeypatch):
    if world.size > 1:
        ring = dn.Halo.grid((1,), 1, comm, periodic=True)
        group = ring._runner.group
        pending = ring.start(u := np.array([0, world.rank, 0]))
        group.wire.next_number += group.wire.slots - 1
        route = dn.Route.to_ranks([(world.rank + 1) % world.size], comm=comm)
        assert route._runner.group.tag != group.tag
        assert route.forward(np.array([7])).tolist() == [7]
        pending.wait()
        assert u[2] == (world.rank + 1) % world.size


@pytest.mark.parametrize(
    ("make", "good", "bad", "error", "cause"),
    [
        ("from_ids", ([], []), ([], [5]), ValueError, r"id 5, which rank \d wants, is had by no"),
        ("from_ids", ([], []), ([5, 6, 5], [5]), ValueError, "id 5 is had twice"),
        ("from_ids", ([], []), ([0.5], []), TypeError, "have must hold integers"),
        ("to_ranks", ([],), ([9],), ValueError, "names rank 9"),
        ("to_ranks", ([],), ([-2],), ValueError, "at least -1"),
        ("to_ranks", ([],), ([0], [1, 2]), ValueError, "index has 2 entries"),
        ("from_boxes", (None, None), (np.s_[0:3], np.s_[1:5]), ValueError, r"\(3,\) is wanted"),
        ("from_boxes", (None, None), (np.s_[:3], None), ValueError, "needs a start, a stop"),
        ("from_boxes", (None, None), (np.s_[0:3, 0:1], np.s_[0:1]), ValueError, "equally many"),
        ("from_boxes", (None, None), ((1, 2), None), TypeError, "tuple of slices"),
    ],
)
def test_one_ranks_bad_input_raises_on_all(comm, make, good, bad, error, cause):
    with pytest.raises(error, match=cause):
        getattr(dn.Route, make)(*(bad if world.rank == world.size - 1 else good), comm=comm)


def test_what_is_had_twice_matters_only_if_it_is_wanted(comm):
    assert dn.Route.from_ids([7, world.rank + 8], [8], comm).forward(np.arange(2)).tolist() == [1]
    have = np.s_[0 : 4 - 2 * bool(world.rank), 3:5]
    route = dn.Route.from_boxes(have, np.s_[2:4, 3:4], comm)
    assert route.forward(np.ones(route.source_shape)).shape == (2, 1)
    if world.size > 1:
        with pytest.raises(ValueError, match=r"\(1, 3\) is had twice, by rank 0 and by rank 1"):
            dn.Route.from_boxes(have, np.s_[1:4, 3:4], comm)
        with pytest.raises(ValueError, match="different calls"):
            dn.Route.to_ranks([], comm=comm) if world.rank else dn.Route.from_ids([], [], comm)


def test_a_bad_field_on_one_rank_writes_nothing_on_any(comm):
    route = dn.Route.to_ranks(range(world.size), comm=comm)
    x, last = np.arange(world.size), world.rank == world.size - 1
    for wrong in [x[1:], [1]] + [x.astype("f8")] * (world.size > 1):
        out = np.full(world.size, -1)
        with pytest.raises((ValueError, TypeError)):
            route.forward(wrong if last else x, out=out)
        assert set(out) == {-1}
        assert set(route.forward(x)) == {world.rank}


def test_long_values_pass_through_collective_steps(comm):
    values = dn.comm.open_group(comm, "a test").gather(bytes([world.rank]) * 100_000)
    assert values == [bytes([rank]) * 100_000 for rank in range(world.size)]
