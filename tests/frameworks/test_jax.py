"""What one process can show. ranks/frameworks has the rest."""

import _thread
import gc
import sys
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest
from launching import run, script
from pair_functions import KERNELS, applied, inputs
from processes import output_of

import dunnage as dn

jax = pytest.importorskip("jax")
dj = pytest.importorskip("dunnage.jax")
jnp, check_grads = jax.numpy, pytest.importorskip("jax.test_util").check_grads

HALO, ROUTE = (
    dn.Halo.split((3, 4), 1, periodic=(True, False)),
    dn.Route.from_ids(range(3), [2, 0, 2, 2]),
)
CALLS = {
    "pad": (lambda x: dj.pad(HALO, x, [None, (2.5, "antisymmetric")], axis=-2), (2, 3, 4)),
    "fold": (lambda x: dj.fold(HALO, x, "reflect"), (5, 6, 2)),
    "forward": (lambda x: dj.forward(ROUTE, x), (3, 2)),
    "reverse": (lambda x: dj.reverse(ROUTE, x, axis=1), (2, 4)),
}


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    with jax.enable_x64(), jax.default_device(jax.devices(request.param)[0]):
        yield


@pytest.mark.parametrize("name", CALLS)
def test_check_grads(name):
    function, shape = CALLS[name]
    check_grads(function, (np.random.default_rng(0).normal(size=shape),), order=2)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "complex64"])
def test_fields_of_other_types(dtype):
    def field(x):
        return dn.Field(x, 1, stagger=1, boundary=[None, (3, "antisymmetric")])

    x = jnp.arange(30).reshape(2, 3, 5).astype(dtype)
    found = jax.jit(lambda x: dj.fold(HALO, field(dj.pad(HALO, field(x)))))(x)
    assert found.dtype == dtype
    assert (found == HALO.fold(field(HALO.pad(field(x))))).all()


def test_loops_branches_and_custom_rules():
    def shifted(x):
        return dj.pad(HALO, x)[:3, 1:5]

    custom = jax.custom_vjp(shifted)
    custom.defvjp(lambda x: (shifted(x), None), lambda _, g: (shifted(shifted(g)),))

    @jax.jit
    def function(x, turns):
        x = jax.lax.fori_loop(0, turns, lambda _, x: shifted(x), x)
        return jax.lax.cond(turns > 1, shifted, lambda x: x, x)

    x = np.arange(12.0).reshape(3, 4)
    np.testing.assert_array_equal(function(x, 4), np.roll(x, 5, 0))
    np.testing.assert_array_equal(jax.vjp(custom, x)[1](x)[0], np.roll(x, -1, 0))
    with jax.disable_jit():
        np.testing.assert_array_equal(function(x, 1), np.roll(x, 1, 0))


def test_slices_go_in_and_come_out():
    x = np.arange(5 * 48.0).reshape(5, 12, 4)
    found = jax.jit(lambda x: jax.lax.map(lambda x: dj.pad(HALO, x), x[:, :3]))(x)
    np.testing.assert_array_equal(found, HALO.pad(x[:, :3], axis=1))
    np.testing.assert_array_equal(jax.jit(lambda x: dj.pad(HALO, x[:3]))(x[0]), found[0])


def test_bad_input_is_refused_at_tracing():
    def trace(function, shape=(3, 4), dtype="f4"):
        jax.eval_shape(function, jax.ShapeDtypeStruct(shape, dtype))

    with pytest.raises(ValueError, match=r"has the shape \(3, 3\).* have \(3, 4\)"):
        trace(lambda x: dj.pad(HALO, x), (3, 3))
    with pytest.raises(ValueError, match="no 2 mesh axes from axis -3"):
        trace(lambda x: dj.pad(HALO, x, axis=-3))
    with pytest.raises(ValueError, match="a boundary rule is"):
        trace(lambda x: dj.pad(HALO, x, "egde"))
    with pytest.raises(TypeError, match="a boundary rule is"):
        trace(lambda x: dj.pad(HALO, x, x[0, 0]))
    with pytest.raises(ValueError, match="cannot hold"):
        trace(lambda x: dj.pad(HALO, x, 300), dtype="u1")
    for dtype in ("int4", "float4_e2m1fn", jax.random.key(0).dtype):
        with pytest.raises(TypeError, match="whole bytes"):
            trace(lambda x: dj.pad(HALO, x), dtype=dtype)
    with pytest.raises(TypeError, match="bool"):
        trace(lambda x: dj.reverse(ROUTE, x), (4,), bool)


def test_eager_calls_keep_no_route_alive():
    route = dn.Route.from_ids([0, 1], [1, 1])
    alive = weakref.ref(route._runner)
    assert dj.forward(route, jnp.arange(2.0)).tolist() == [1, 1]
    del route
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_is_raised_and_skips_no_call():
    function = jax.jit(
        lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: dj.forward(ROUTE, x)[:3] + 1, x)
    )
    for _ in range(9):
        assert function(jnp.zeros(3), 2).tolist() == [2] * 3
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            # On a busy machine, the interrupt may come before `start` has returned.
            threading.Timer(0.01, _thread.interrupt_main).start()
            assert function(jnp.zeros(3), 30_000).tolist() == [30_000] * 3
            time.sleep(9)


def test_a_closed_halo_raises_and_harms_no_other():
    closed, x = dn.Halo.split(3, 1), jnp.ones(3)
    # Enough work that JAX does not run it at once, on this thread.
    function = jax.jit(lambda x: dj.pad(closed, x + jnp.linalg.inv(jnp.eye(300) + x[0]).sum()))
    other = jax.jit(lambda x: dj.forward(ROUTE, x))
    function(other(x)[:3])
    closed.close()
    with pytest.raises(ValueError, match="this halo has been closed"):
        dj.pad(closed, x)
    for _ in range(3):
        with pytest.raises(Exception, match="this halo has been closed"):
            function(x).block_until_ready()
        assert other(x).tolist() == [1] * 4


@pytest.mark.parametrize("name", KERNELS)
def test_pair_sums_and_their_derivatives(name):
    kernel, two_sets = KERNELS[name]
    function = jax.jit(partial(applied, dj.pairwise(kernel), two_sets))
    for ours, plain in zip(function(*inputs()), applied(kernel, two_sets, *inputs()), strict=True):
        np.testing.assert_allclose(ours, plain, 1e-12, 1e-12)
    check_grads(function, inputs(), order=1, eps=1e-6)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(
    "term",
    [
        lambda m, x, y, e: m.sqrt(e) * (x - y) ** 2,
        lambda m, x, y, e: m.maximum(1 - abs(x - y), 0) ** 2.5,
        lambda m, x, y, e: m.maximum(0.5 - abs(x - y), 0) ** 1.5,
        lambda m, x, y, e: y**2.2,
        lambda m, x, y, e: y ** (1 + e),
        lambda m, x, y, e: (1 + x) ** y,
    ],
)
def test_pair_gradients_where_a_part_has_an_infinite_slope(derivative, term):
    x, e = jnp.array([0, 0.5, 3]), jnp.array([0.0, 1, 1])
    sums = dj.pairwise(
        dn.nbody.pairwise(
            lambda a, b: {
                "used": term(dn.nbody.math, a.x, b.x, b.e),
                "not": dn.nbody.math.sqrt(a.x),
            }
        )
    )
    found = derivative(lambda x: sums({"x": x, "e": e})["used"].sum())(x)
    wanted = derivative(lambda x: (term(jnp, x[:, None], x, e) * (1 - jnp.eye(3))).sum())(x)
    np.testing.assert_allclose(found, wanted, 1e-12, equal_nan=False)


def test_pair_sums_in_batches_and_scans():
    near = dj.pairwise(
        dn.nbody.pairwise(lambda a, b: (b.position - a.position) ** 3).within(1, skin=0.2)
    )

    def plain(fields):
        d = fields["position"] - fields["position"][:, None]
        return (d**3 * (abs(d) < 1)).sum(1)

    def loss(sums, x):
        return jax.lax.scan(lambda x, _: (x + sums({"position": x}) / 9, None), x, length=4)[
            0
        ].std()

    batch = np.random.default_rng(0).normal(size=(3, 9))
    found, wanted = (jax.vmap(jax.grad(partial(loss, sums)))(batch) for sums in (near, plain))
    np.testing.assert_allclose(found, wanted, 1e-10)
    with pytest.raises(TypeError, match="only once"):
        jax.hessian(partial(loss, near))(batch[0])


def test_a_program_may_end_while_a_pair_sum_is_running(tmp_path):
    code = """
        import faulthandler, jax, dunnage as dn, dunnage.jax as dj

        sums = dj.pairwise(dn.nbody.pairwise(lambda a, b: (a.x - b.x) ** 2))
        steps = jax.jit(lambda x: jax.lax.fori_loop(0, 999, lambda _, x: sums({"x": x}) / 500, x))
        print("dispatched", steps(jax.numpy.linspace(0, 1, 500)).shape)
        faulthandler.dump_traceback_later(60, exit=True)
    """
    assert "dispatched" in run([sys.executable, script(tmp_path, code)])


def test_a_compiled_function_cannot_leave_its_process():
    from jax.experimental.serialize_executable import serialize

    sums, x = dj.pairwise(dn.nbody.pairwise(lambda a, b: b.x)), jnp.arange(3.0)
    for function in (partial(dj.forward, ROUTE), lambda x: sums({"x": x})):
        with pytest.raises(TypeError, match="cannot leave its process"):
            serialize(jax.jit(function).lower(x).compile())
        with pytest.raises((NotImplementedError, ValueError), match=r"callbacks|custom calls"):
            jax.export.export(jax.jit(function))(x)


def test_an_executable_from_the_persistent_cache_calls_this_processes_route(tmp_path):
    program = """
        import os, jax, dunnage as dn, dunnage.jax as dj
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        route = dn.Route.from_ids(range(3), [int(os.environ["WANTED"])])
        x = jax.numpy.arange(3.0)
        events.clear()
        print(jax.jit(lambda x: dj.forward(route, x))(x), any("cache_hits" in e for e in events))
    """
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert output_of(program, WANTED=2, **settings) == "[2.] False"
    assert output_of(program, WANTED=1, **settings) == "[1.] True"


def test_allreduce_keeps_a_pytree():
    tree = {"pair": (jnp.ones(2), jnp.arange(2)), "scale": 2.0}
    found = jax.jit(partial(dj.allreduce, dn.world()))(tree)
    assert jax.tree.map(lambda x: x.tolist(), found) == {"pair": ([1, 1], [0, 1]), "scale": 2}


def test_ids_are_exact_or_refused_and_an_exponent_may_be_traced():
    sums = dj.pairwise(dn.nbody.pairwise(lambda a, b: a.id != b.id))
    powers = dj.pairwise(dn.nbody.pairwise(lambda a, b, p: (b.x - a.x) ** p))
    with jax.enable_x64(False):
        assert sums({"id": jnp.array([2**24 - 2, 2**24 - 1])}).tolist() == [1, 1]
        for ids in (jnp.array([2**24, 2**24 + 1]), np.array([1, 2**32 + 1])):
            with pytest.raises(OverflowError, match="jax_enable_x64"):
                sums({"id": ids})
        with pytest.raises(Exception, match="cannot tell apart"):
            jax.jit(sums)({"id": jnp.array([2**24, 2**24 + 1])}).block_until_ready()
        assert jax.jit(lambda p: powers({"x": jnp.array([0.0, 3])}, p=p))(2).tolist() == [9, 9]
