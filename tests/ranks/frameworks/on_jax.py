import gzip
from functools import partial

import numpy as np
import pytest
from launching import world
from spmd import COLUMNS, POINTS, ROWS, assert_close, graph_route, image_halo, random, total

import dunnage as dn

jax = pytest.importorskip("jax")
dj = pytest.importorskip("dunnage.jax")
jnp, check_grads = jax.numpy, pytest.importorskip("jax.test_util").check_grads

MODES = {"constant": 1.5, "edge": "edge", "wrap": 0}


@pytest.fixture(autouse=True)
def on_the_platform(platform):
    with jax.enable_x64(), jax.default_device(jax.devices(platform)[0]):
        yield


def padded(mode):
    return lambda x: jnp.pad(x, 1, mode, **{"constant_values": 1.5} if mode == "constant" else {})


def smooth(padded, weight):
    return jnp.tanh(padded[2:, 1:-1] * weight[0] + padded[:-2, :-2] * weight[1])


def steps(pad, x, weight, wrap=lambda step: step):
    def step(x, _):
        return smooth(pad(x), weight) + smooth(pad(x), weight[::-1]), None

    return jnp.square(smooth(pad(jax.lax.scan(wrap(step), x, length=3)[0]), weight)).sum()


@pytest.mark.parametrize(
    ("mode", "way"), [("constant", "jit"), ("edge", "eager"), ("wrap", "checkpoint")]
)
def test_a_scans_loss_and_gradients_are_one_processs(comm, mode, way):
    whole, weight = random(ROWS, COLUMNS), random(2, seed=1)
    alone = jax.value_and_grad(lambda *both: steps(padded(mode), *both), (0, 1))
    wanted, gradients = jax.jit(alone)(whole, weight)
    wraps = [jax.checkpoint] * (way == "checkpoint")
    with image_halo(comm, mode == "wrap") as halo:
        split = jax.value_and_grad(
            lambda *both: steps(lambda x: dj.pad(halo, x, MODES[mode]), *both, *wraps), (0, 1)
        )
        loss, ours = (split if way == "eager" else jax.jit(split))(whole[halo.slices], weight)
    assert_close(total(loss), wanted)
    assert_close(ours[0], np.asarray(gradients[0])[halo.slices])
    assert_close(total(ours[1]), gradients[1])


def test_a_graphs_loss_and_gradients_are_one_processs(comm):
    route, points, edges, ends = graph_route(comm)
    whole, scales = random(POINTS, 3), random(POINTS, 1, seed=2)

    def alone(x, scales):
        return (jnp.zeros_like(x).at[ends].add(jnp.sin(x[ends] * scales)) * x).sum()

    def split(x, scales):
        return (dj.reverse(route, jnp.sin(dj.forward(route, x) * scales)) * x).sum()

    wanted, gradients = jax.jit(jax.value_and_grad(alone, (0, 1)))(whole, scales)
    with route:
        loss, ours = jax.jit(jax.value_and_grad(split, (0, 1)))(whole[points], scales[edges])
    assert_close(total(loss), wanted)
    assert_close(ours[0], np.asarray(gradients[0])[points])
    assert_close(ours[1], np.asarray(gradients[1])[edges])


def test_second_derivatives_tangents_and_batches(comm):
    whole, tangent, weight = random(ROWS, COLUMNS, 3), random(ROWS, COLUMNS, 3, seed=1), random(2)

    def results(pad, x, tangent):
        gradient = jax.vmap(
            jax.grad(lambda x: smooth(pad(smooth(pad(x), weight)), weight).sum()), 2, 2
        )
        second = jax.grad(lambda x: jnp.square(gradient(x)).sum())
        return jax.jit(lambda x, t: (*jax.jvp(gradient, (x,), (t,)), second(x)))(x, tangent)

    wanted = results(padded("constant"), whole, tangent)
    with image_halo(comm) as halo:
        found = results(lambda x: dj.pad(halo, x, 1.5), whole[halo.slices], tangent[halo.slices])
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, np.asarray(theirs)[halo.slices])


def test_a_rank_that_ignores_results_still_makes_the_calls_in_order(comm):
    whole, last = random(ROWS, COLUMNS), world.rank == world.size - 1
    with image_halo(comm) as halo:

        def loss(x):
            first, second, third = (dj.pad(halo, n * x) for n in (1, 2, 3))
            return third.sum(), third if last else third - second + 10 * first

        gradient, found = jax.jit(jax.grad(loss, has_aux=True))(x := whole[halo.slices])
        assert_close(found, halo.pad(x) * (3 if last else 11))
        assert_close(gradient, 3 * halo.fold(np.ones(found.shape)))


def test_a_differentiated_scan_keeps_calls_that_are_ignored_or_constant(comm):
    whole, first = random(ROWS, COLUMNS), world.rank == 0

    def loss(pad, x):
        def step(u, _):
            # On the first rank alone, one call is on a constant and the other's result is used.
            extra = pad(jax.lax.stop_gradient(x if first else u)), pad(2 * u)
            return smooth(pad(u), (0.5, 0.7)), extra if first else None

        last, extras = jax.lax.scan(step, x, length=3)
        return last.sum(), extras

    wanted = jax.grad(partial(loss, padded("edge")), has_aux=True)(whole)[0]
    with image_halo(comm) as halo:
        split = partial(loss, lambda x: dj.pad(halo, x, "edge"))
        found = jax.jit(jax.grad(split, has_aux=True))(whole[halo.slices])[0]
    assert_close(found, np.asarray(wanted)[halo.slices])


def test_after_a_failure_in_a_compiled_function_no_call_gets_anothers_values(comm):
    if world.size not in (2, 3):
        pytest.skip("is about ranks that are all neighbours")
    halo = dn.Halo.split(12, 1, comm, periodic=True)
    function = jax.jit(lambda x: dj.pad(halo, x))
    with pytest.raises(Exception, match=r"differs|out of step"):
        function(jnp.ones((*halo.shape, 1 + world.rank))).block_until_ready()
    with pytest.raises(Exception, match="out of step"):
        function(jnp.ones(halo.shape)).block_until_ready()
    halo.close()
    world.barrier()


def test_check_grads_between_ranks(comm):
    """Each rank has the whole image and gets the whole result, through routes."""
    boxes = (slice(0, ROWS), slice(0, COLUMNS))
    with image_halo(comm) as halo, dn.Route.from_boxes(halo.slices, boxes, comm) as gather:

        @jax.jit
        def function(x):
            padded = dj.pad(halo, dj.reverse(gather, x) / world.size, "antisymmetric")
            return dj.forward(gather, dj.fold(halo, jnp.sin(padded), "edge"))

        check_grads(function, (random(ROWS, COLUMNS),), order=1 + (world.size <= 2))


def test_plain_calls_and_close_wait_for_what_is_dispatched(comm):
    halo = dn.Halo.split(12, 1, comm, periodic=True)

    @jax.jit
    def slow(x, load):
        late = jax.lax.fori_loop(0, 20, lambda _, a: jnp.tanh(a @ a), load)
        return dj.pad(halo, x + jnp.isnan(late.sum()))

    whole, wanted = np.arange(12.0), np.pad(np.arange(12.0), 1, "wrap")
    x, load = jnp.array(whole[halo.slices]), jnp.ones((200, 200))
    own = wanted[halo.offset[0] :][: halo.shape[0] + 2]
    results = []
    for _ in range(5):
        results.append(slow(x, load))
        assert_close(halo.pad(-whole[halo.slices]), -own)
    results.append(slow(x, load))
    halo.close()
    assert_close(results, [own] * 6)


def test_gpu_values_stay_on_the_gpu(comm, platform, tmp_path):
    if platform == "cpu":
        pytest.skip("is about a GPU")
    with dn.Halo.split((64, 64), 1, comm, periodic=True) as halo:
        step = jax.jit(jax.grad(lambda x: jnp.square(dj.pad(halo, x)).sum()))
        x = step(step(jnp.ones(halo.shape))).block_until_ready()
        with jax.profiler.trace(tmp_path):
            step(x).block_until_ready()
    trace = gzip.decompress(next(tmp_path.rglob("*.trace.json.gz")).read_bytes()).decode()
    assert "copy_words" in trace
    assert "MemcpyD2H" not in trace


def test_a_normalised_images_gradient_is_one_processs(comm, monkeypatch):
    def loss(x, total):
        return jnp.sin(x / jnp.sqrt(total(jnp.square(x - total(x.sum()) / 9).sum()))).sum()

    monkeypatch.setattr("dunnage.routes.communicator.FAN_IN", 2)
    whole = random(ROWS, COLUMNS)
    wanted = jax.jit(jax.grad(partial(loss, total=lambda x: x)))(whole)
    with image_halo(comm) as halo, dn.Communicator(comm) as ranks:
        found = jax.jit(jax.grad(partial(loss, total=partial(dj.allreduce, ranks))))(
            halo.part(whole)
        )
        assert_close(halo.gather(found), wanted)
        assert_close(ranks.allreduce(found.sum()), wanted.sum())


def test_a_sum_of_integers_never_wraps_around(comm):
    total, x = partial(dj.allreduce, dn.Communicator(comm)), jnp.array([1, 1_500_000_000], "int32")
    for call in (total, jax.jit(total)):
        assert call(x // 10).tolist() == [0, 150_000_000 * world.size]
        if world.size > 1:
            with pytest.raises(Exception, match="does not fit int32"):
                call(x).block_until_ready()
