"""What the frameworks stand on, which on the simulated GPU only these tests can reach."""

import array

import numpy as np
import pytest
from launching import world
from padding import Case

import dunnage as dn
from dunnage.memory import parse_device, view_of
from dunnage.routes import OperatorRequest, handle_of, settings_text


def apply(owner, name, x, stream, boundary=None, stagger=()):
    """`x` has one axis of components."""
    operator, transposed = handle_of(owner, name).operator, name in ("fold", "reverse")
    settings = settings_text(boundary, stagger, None, x.ndim - 1)
    shape = (len(x), *operator.shape(not transposed, stagger))
    result = dn.asarray(np.full(shape, np.nan, x.dtype), stream.device)
    views = [view_of(each).bare() for each in (dn.asarray(x, stream.device), result)]
    addresses = array.array("q", [view.address for view in views]).tobytes()
    key = (name, settings, x.shape, x.dtype)
    operator.run(
        key, addresses, stream.handle, lambda: OperatorRequest(transposed, *views, 1, settings)
    )

    def fetch(keep=views):
        stream.synchronize()
        return dn.asarray(result, "cpu")

    return fetch


@pytest.mark.parametrize("seed", range(4))
def test_queued_pads_and_folds_equal_numpys(comm, gpu, seed):
    rng, streams = np.random.default_rng(seed), [dn.Stream(gpu), dn.Stream(gpu)]
    case, runs = Case(rng, world.size), []
    rules, owned = (case.boundary, case.stagger), (slice(None), *case.blocks(world.rank)[0])
    with case.halo(comm) as halo:
        for step in range(5):
            whole = rng.integers(-99, 99, (2, *case.points)).astype("f4")
            everyones = [case.padded(whole, rank, np.float32(0)) for rank in range(world.size)]
            stream, own = streams[step % 3 % 2], everyones[world.rank]
            runs.append((apply(halo, "pad", whole[owned], stream, *rules), own))
            runs.append((apply(halo, "fold", own, stream, *rules), case.folded(everyones)[owned]))
    for fetch, wanted in runs:
        np.testing.assert_array_equal(fetch(), wanted)


def ring(comm, **options):
    first = 3 * ((world.rank + 1) % world.size)
    have = np.arange(3) + 3 * world.rank
    return dn.Route.from_ids(have, [first, first + 2, first], comm, **options), have, first


def check_ring(route, have, first, stream):
    for step in range(4):
        y = apply(route, "forward", (have[None] + step).astype("f8"), stream)()
        assert y.tolist() == [[first + step, first + 2 + step, first + step]]
        x = apply(route, "reverse", y, stream)()
        assert x.tolist() == [[2 * (have[0] + step), 0, have[2] + step]]


def test_a_route_runs_on_a_transport_that_the_gpu_drives(comm, gpu, driven):
    route, have, first = ring(comm, transport=driven)
    with route:
        check_ring(route, have, first, dn.Stream(gpu))


def test_it_blocks_on_any_other(comm, gpu):
    route, have, first = ring(comm, transport=world.library)
    with route:
        check_ring(route, have, first, dn.Stream(gpu))


def test_a_run_is_only_queued(comm):
    if world.size > 1:
        pytest.skip("a simulated GPU that waits for a peer runs at any time")
    (route, have, first), stream = ring(comm), dn.Stream("sim:0")
    with route:
        check_ring(route, have, first, stream)
        operator, views = (
            handle_of(route, "forward").operator,
            [dn.empty((1, 3), "f8", "sim:0") for _ in range(2)],
        )
        views, gpu = [view_of(each).bare() for each in views], parse_device("sim:0").gpu
        before, addresses = gpu.launches, array.array("q", [v.address for v in views]).tobytes()
        request = OperatorRequest(False, *views, 1, settings_text(None, (), None, 1))
        operator.run("new", addresses, stream.handle, lambda: request)
        assert gpu.launches == before
        stream.synchronize()
        assert gpu.launches > before


def test_old_buffers_make_room_for_new_ones(comm, gpu, monkeypatch):
    monkeypatch.setattr("dunnage.routes.operators.operator._MOST_QUEUED", 2)
    (route, have, first), stream = ring(comm), dn.Stream(gpu)
    with route:
        for components in (1, 2, 3, 1, 2, 2, 3):
            y = apply(route, "forward", np.tile(have, (components, 1)).astype("f8"), stream)()
            assert y.tolist() == [[first, first + 2, first]] * components


@pytest.mark.parametrize("mistake", ["shape", "type"])
def test_one_ranks_mistake_is_an_error_on_its_peers_too(comm, gpu, mistake):
    if world.size not in (2, 3):
        pytest.skip("is about ranks that are all neighbours")
    (route, have, first), stream = ring(comm), dn.Stream(gpu)
    check_ring(route, have, first, stream)
    wrong = np.zeros((1, 4)) if mistake == "shape" else np.zeros((1, 3), "f4")
    world.barrier()
    with (
        pytest.raises(ValueError, match=r"has the shape|failed on rank|differs|out of step"),
        route,
    ):
        apply(route, "forward", np.zeros((1, 3)) if world.rank else wrong, stream)
