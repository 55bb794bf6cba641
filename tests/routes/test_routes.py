"""Routes in one process: the arrays that they make, their types, and their refusals."""

import numpy as np
import pytest
from arrays import download, twin_of
from graphs import capture
from processes import output_of

import dunnage as dn

WANT = [2, 0, 2, 1]
X = np.arange(6, dtype="f4").reshape(3, 2)


@pytest.fixture
def route():
    return dn.Route.from_ids(range(3), WANT)


def check_like(route, x, to_numpy):
    y = route.forward(x)
    back = route.reverse(y)
    assert type(x) is type(y) is type(back)
    assert (x.dtype, x.device) == (y.dtype, y.device) == (back.dtype, back.device)
    assert np.array_equal(to_numpy(y), X[WANT])
    assert np.array_equal(to_numpy(back), X * [[1], [1], [2]])


def test_numpy_and_device_arrays_come_back_alike(route, device):
    check_like(route, dn.asarray(X, device), lambda a: dn.asarray(a, "cpu"))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_come_back_alike(route, place):
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16) * 2:
        check_like(route, torch.tensor(X).to(place, dtype), lambda t: t.float().cpu().numpy())
    tracked = torch.ones(3, device=place, requires_grad=True)
    for call in (route.forward, lambda x: route.plan(x, out=torch.ones(4, device=place))):
        with pytest.raises(ValueError, match=r"dunnage\.torch"):
            call(tracked)
    with torch.no_grad():
        assert route.forward(tracked).tolist() == [1] * 4


@pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax_arrays_come_back_alike(route, place):
    jax = pytest.importorskip("jax")
    for dtype in ("f4", "bfloat16"):
        x = jax.device_put(X.astype(dtype), jax.devices(place)[0])
        check_like(route, x, np.asarray)
    with pytest.raises(ValueError, match="the out of field 0 is read-only"):
        route.forward(x, out=route.forward(x))


@pytest.mark.gpu
def test_cupy_arrays_come_back_alike(route):
    cp = pytest.importorskip("cupy")
    check_like(route, cp.asarray(X), cp.asnumpy)


@pytest.mark.parametrize("op", ["sum", "min", "max"])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_floats_combine_as_numpys_do(device, name, op):
    pytest.importorskip("ml_dtypes")
    ufunc = {"sum": np.add, "min": np.minimum, "max": np.maximum}[op]
    for columns in (1, 5, 64):
        bits = np.random.default_rng(0).integers(0, 1 << 16, (2, 900, columns), "u2")
        x, y = bits.view(name)
        out, both = twin_of(x.copy(), device), twin_of(bits.view(name).reshape(1800, -1), device)
        dn.Route.to_ranks([0] * 900).reverse(twin_of(y, device), op=op, out=out)
        dn.Halo.from_ids(range(900), range(900)).accumulate(both, op=op)
        with np.errstate(all="ignore"):
            for result in (out, both[:900]):
                actual = np.frombuffer(download(dn.asarray(result, device)), name).astype("f4")
                np.testing.assert_array_equal(actual, ufunc(x, y).astype("f4").ravel())


def test_misaligned_floats_sum_rightly(route, device):
    out = twin_of(np.zeros(25, "u1"), device)[1:].view("f4").reshape(3, 2)
    route.reverse(twin_of(X[WANT] + 1, device), out=out)
    assert np.array_equal(dn.asarray(out, "cpu"), (X + 1) * [[1], [1], [2]])


def test_a_ranks_own_ghosts_are_queued_and_captured(gpu):
    u, stream = dn.asarray(np.arange(5.0), gpu), dn.Stream(gpu)
    plan = dn.Halo.grid((3,), 1, periodic=True).plan(u, op="sum")
    with capture(stream) as replay:
        plan.start(stream).wait()
    assert not plan.blocks
    assert np.frombuffer(download(u)).tolist() == [0, 1, 2, 3, 4]
    replay()
    replay()
    stream.synchronize()
    assert np.frombuffer(download(u)).tolist() == [0, 9, 2, 3, 4]


def test_a_plan_follows_a_tensor_that_has_moved(route):
    torch = pytest.importorskip("torch")
    x, y = torch.zeros(3), torch.zeros(4)
    plan = route.plan(x, out=y)
    x.set_(torch.arange(3.0))
    plan.run()
    assert y.tolist() == WANT


def test_calls_that_cannot_be_made(route):
    y = np.zeros((4, 2), "f4")
    for call, error, cause in [
        (
            lambda: route.forward(y),
            ValueError,
            r"\(4,\) along the route's axes.* source has \(3,\)",
        ),
        (lambda: route.reverse(X), ValueError, r"target has \(4,\)"),
        (lambda: route.forward(X, out=y.astype("f8")), TypeError, "holds float64"),
        (lambda: route.forward(X, out=y[:, :1]), ValueError, "components differ"),
        (lambda: route.forward(X, X, out=y), ValueError, r"2 field\(s\), but out has 1"),
        (lambda: route.forward(X, X, out=(y, y)), ValueError, "share memory"),
        (lambda: route.forward(X, axis=2), ValueError, "no 1 mesh axes"),
        (lambda: route.forward(dn.Field(X, stagger=0)), ValueError, "only a grid's"),
        (lambda: route.reverse(y, op="min"), ValueError, "needs out"),
        (lambda: route.reverse(y, op="mean"), ValueError, "op must be"),
        (lambda: route.reverse(y > 0), TypeError, "cannot be accumulated"),
        (lambda: route.plan(X, out=None), TypeError, "needs out"),
        (lambda: dn.Route.to_ranks([0], [4], size=4), ValueError, "names point 4"),
        (lambda: dn.Route.to_ranks([0], comm="world"), TypeError, "process group or None"),
        (lambda: (route.close(), route.forward(X)), ValueError, "route has been closed"),
    ]:
        with pytest.raises(error, match=cause):
            call()
    assert not y.any()


def test_threads_and_the_gpu_follow_torchruns_variables():
    code = """
        import os, dunnage as dn
        print(dn.get_num_threads(), dn.empty(1, "u1", "sim:local").device)
    """
    assert output_of(code, LOCAL_RANK=3, LOCAL_WORLD_SIZE=4096) == "1 sim:3"
