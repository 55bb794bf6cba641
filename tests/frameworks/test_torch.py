"""What one process can show. ranks/frameworks has the rest."""

import copy
import gc
import weakref
from functools import partial

import numpy as np
import pytest
from pair_functions import KERNELS, applied, inputs
from processes import output_of

import dunnage as dn

torch = pytest.importorskip("torch")
dt = pytest.importorskip("dunnage.torch")
TorchDispatchMode = pytest.importorskip("torch.utils._python_dispatch").TorchDispatchMode

HALO, ROUTE = (
    dn.Halo.split((3, 4), 1, periodic=(True, False)),
    dn.Route.from_ids(range(3), [2, 0, 2, 2]),
)
CALLS = {
    "pad": (lambda x: dt.pad(HALO, x, [None, (2.5, "antisymmetric")], axis=-2), (2, 3, 4)),
    "fold": (lambda x: dt.fold(HALO, x, "reflect"), (5, 6, 2)),
    "forward": (lambda x: dt.forward(ROUTE, x), (3, 2)),
    "reverse": (lambda x: dt.reverse(ROUTE, x, axis=1), (2, 4)),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    return request.param


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, platform):
    seen = []

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.extend([(operation, args)] * (operation.namespace == "dunnage"))
            return operation(*args, **kwargs or {})

    function, shape = CALLS[name]
    x = torch.randn(shape, device=platform, requires_grad=True)
    with Listening():
        function(x)
    ((operation, args),) = seen
    assert operation.name() == f"dunnage::{name}"
    torch.library.opcheck(operation, (x, *args[1:]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", CALLS)
def test_gradcheck(name, dtype, platform):
    function, shape = CALLS[name]
    x = torch.randn(shape, dtype=dtype, device=platform, requires_grad=True)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: function(x).square(), x, check_fwd_over_rev=True)


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_channels_last_stays(prepare, platform):
    x = torch.randn(2, 5, 3, 4, device=platform).to(memory_format=torch.channels_last)
    y = prepare(lambda x: dt.pad(HALO, x, "edge", axis=2))(x.requires_grad_())
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(y, HALO.pad(x.detach(), "edge", axis=2))
    assert torch.autograd.grad(y.sum(), x)[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_fields_and_changing_numbers(prepare):
    def field(x, wall):
        return dn.Field(x, 1, stagger=1, boundary=[None, (wall, "antisymmetric")], dtype="f2")

    function, x = prepare(lambda x, wall: dt.pad(HALO, field(x, wall))), torch.randn(2, 3, 5)
    for wall in (1.0, -0.5, 3, float("inf")):
        assert torch.equal(function(x, wall), HALO.pad(field(x, wall)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64, torch.complex64])
def test_other_types_and_lazy_views(dtype, platform):
    x = torch.arange(4, device=platform).to(dtype).expand(3, 4)
    x = (x * 1j).conj() if dtype.is_complex else x
    plain = HALO.fold(HALO.pad(x.resolve_conj(), 2))
    assert torch.equal(dt.fold(HALO, dt.pad(HALO, x, 2)), plain)


def test_transforms_under_the_compiler():
    function = torch.func.vmap(torch.func.grad(lambda x: dt.forward(ROUTE, x).square().sum()))
    x = torch.randn(5, 3)
    torch.testing.assert_close(compiled(function)(x), x * torch.tensor([2, 0, 6]))


def test_inference_mode_export_and_make_fx():
    class Model(torch.nn.Module):
        def forward(self, x):
            return dt.forward(route, x)

    with torch.inference_mode():
        route, x = dn.Route.from_ids(range(3), [2, 2]), torch.arange(3.0)
        assert compiled(Model())(x).tolist() == [2, 2]
    x = torch.arange(3.0, requires_grad=True)
    traced = torch.fx.experimental.proxy_tensor.make_fx(Model(), tracing_mode="symbolic")(x)
    for model in (Model(), torch.export.export(Model(), (x,)).module(), traced):
        assert torch.autograd.grad(model(x).sum(), x)[0].tolist() == [0, 0, 2]


def test_a_stored_graph_does_not_take_another_processes_route_or_kernel(tmp_path):
    program = """
        import os, torch, dunnage as dn, dunnage.torch as dt
        storing = not os.listdir(folder := os.environ["FOLDER"])
        route = dn.Route.from_ids(range(3), [2, 2] if storing else [0, 1])
        kernel = dn.nbody.pairwise(lambda a, b: b.position[0]).within(1.5 if storing else 0.5)
        sums, x = dt.pairwise(kernel), torch.arange(3.0)

        class Moving(torch.nn.Module):
            def forward(self, x):
                return dt.forward(route, x)

        class Summing(torch.nn.Module):
            def forward(self, x):
                return sums({"position": x[:, None]})

        for model in (Summing, Moving):
            path = f"{folder}/{model.__name__}.pt2"
            if storing:
                torch.export.save(torch.export.export(model(), (x,)), path)
            try:
                print(torch.export.load(path).module()(x).tolist())
            except ValueError as error:
                print(error)
    """
    assert output_of(program, FOLDER=tmp_path) == "[1.0, 2.0, 1.0]\n[2.0, 2.0]"
    sums, moved = output_of(program, FOLDER=tmp_path).splitlines()
    assert sums == "[1.0, 2.0, 1.0]"
    assert moved.endswith("is another process's")


def test_new_routes_need_no_new_graphs_and_live_until_the_backward_pass():
    function = compiled(lambda route, x: dt.forward(route, x).sum())
    for count in range(2, 14):
        route = dn.Route.to_ranks([0] * (count + 3), [0] * 4 + list(range(1, count)))
        x, alive = torch.ones(count, requires_grad=True), weakref.ref(route._runner)
        loss = function(route, x)
        del route
        loss.backward()
        assert x.grad.tolist() == [4] + [1] * (count - 1)
    del loss
    gc.collect()
    assert alive() is None


def test_hooks_on_saved_tensors_and_copies_of_models():
    with torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda saved: saved):
        y = dt.forward(dn.Route.from_ids([0, 1], [1, 1]), x := torch.ones(2, requires_grad=True))
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 2]
    assert copy.deepcopy([HALO, ROUTE]) == [HALO, ROUTE]


def test_bad_input():
    x = torch.zeros(3, 4)
    with pytest.raises(ValueError, match=r"has the shape \(3, 3\).* have \(3, 4\)"):
        dt.pad(HALO, x[:, 1:])
    with pytest.raises(ValueError, match="no 2 mesh axes from axis 1"):
        dt.pad(HALO, x, axis=1)
    with pytest.raises(ValueError, match="no 2 mesh axes from axis -3"):
        dt.pad(HALO, x, axis=-3)
    with pytest.raises(TypeError, match="takes a tensor, not a ndarray"):
        dt.pad(HALO, np.zeros((3, 4)))
    with pytest.raises(TypeError, match="first takes a Route, not a Halo"):
        dt.forward(HALO, x)
    with pytest.raises(ValueError, match="a boundary rule is"):
        dt.pad(HALO, x, "__import__('os')")
    with pytest.raises(ValueError, match="use from_ids"):
        dt.pad(dn.Halo.from_lists({}, {}), x)
    with pytest.raises(Exception, match=r"pad needs the shape \(3, 4\) from axis 0 on"):
        compiled(lambda x: dt.pad(HALO, x))(x[1:])
    dt.pad(HALO, x)
    x.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="outside its storage"):
        dt.pad(HALO, x)


def test_a_closed_halo():
    halo, x = dn.Halo.split(3, 1), torch.ones(3, requires_grad=True)
    function = compiled(lambda x: dt.pad(halo, x).sum())
    losses = [function(x), dt.pad(halo, x).sum()]
    halo.close()
    for call in (lambda: function(x), lambda: dt.pad(halo, x), *(y.backward for y in losses)):
        with pytest.raises(ValueError, match="this halo has been closed"):
            call()


@pytest.mark.parametrize("name", KERNELS)
def test_pair_sums_and_their_derivatives(name, platform):
    kernel, two_sets = KERNELS[name]
    function = partial(applied, dt.pairwise(kernel), two_sets)
    tensors = [torch.tensor(each, device=platform, requires_grad=True) for each in inputs()]
    for ours, plain in zip(function(*tensors), applied(kernel, two_sets, *inputs()), strict=True):
        np.testing.assert_allclose(ours.detach().cpu(), plain, 1e-12, 1e-12)
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, nondet_tol=1e-12)


@pytest.mark.parametrize("within", [False, True])
def test_pair_sums_under_the_compiler_and_vmap(within, platform):
    kernel = dn.nbody.pairwise(lambda a, b, k, p: k * abs(a.position - b.position) ** p)
    kernel = kernel.within(1.5) if within else kernel

    def ours(x, k):
        return dt.pairwise(kernel)({"position": x}, k=k, p=3).sin().sum()

    def plain(x, k):
        d = (x - x[:, None]).abs()
        return (k * d**3 * ((d < 1.5) | (not within))).sum(1).sin().sum()

    fast, k = compiled(ours), torch.tensor(0.1, device=platform, requires_grad=True)
    for count in (5, 9, 12):
        x = torch.randn(count, device=platform, requires_grad=True)
        found, wanted = (torch.autograd.grad(f(x, k), (x, k)) for f in (fast, plain))
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    batch = torch.randn(3, 6, device=platform)
    found, wanted = (
        torch.func.vmap(torch.func.grad(f), (0, None))(batch, k) for f in (ours, plain)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    (first,) = torch.autograd.grad(ours(x, k), x, create_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        first.sum().backward()


def test_sources_that_are_given_twice_are_refused():
    sums, bodies = dt.pairwise(dn.nbody.pairwise(lambda a, b: a.x * b.x)), {"x": torch.ones(2)}
    with pytest.raises(TypeError, match="sources were given twice"):
        sums(bodies, bodies, sources=bodies)


@pytest.mark.parametrize("name", ["pairwise", "forward"])
def test_an_empty_batch_and_another_default_device(name):
    sums = dt.pairwise(dn.nbody.pairwise(lambda a, b: b.x))
    function, wanted = {
        "pairwise": (lambda x: sums({"x": x}), [3, 2, 1]),
        "forward": (partial(dt.forward, ROUTE), [2, 0, 2, 2]),
    }[name]
    none, x = torch.empty(0, 3, requires_grad=True), torch.arange(3.0)
    result = torch.vmap(function)(none)
    assert result.shape == (0, len(wanted))
    assert torch.autograd.grad(result.sum(), none)[0].shape == (0, 3)
    assert torch.vmap(torch.func.grad(lambda x: function(x).sum()))(none).shape == (0, 3)
    pull = torch.func.vjp(function, x)[1]
    assert torch.vmap(pull)(result.detach())[0].shape == (0, 3)
    with torch.device("meta"):
        assert function(x).tolist() == wanted


SCALE = 1


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_compiled_pair_sum_reads_globals_and_attributes_anew(backend, monkeypatch):
    owner = type("Owner", (), {"k": 1})()
    sums = dt.pairwise(dn.nbody.pairwise(lambda a, b: SCALE * owner.k * b.x + 1))
    compiled = torch.compile(lambda x: sums({"x": x}).sum(), backend=backend, fullgraph=True)
    x, losses = torch.tensor([1.0, 2.0], requires_grad=True), []
    for k, scale in [(1, 1), (2, 1), (3, 1), (3, 2.5)]:
        owner.k = k
        monkeypatch.setitem(globals(), "SCALE", scale)
        losses.append(compiled(x))
    assert [loss.item() for loss in losses] == [5, 8, 11, 24.5]
    assert [torch.autograd.grad(loss, x)[0][0].item() for loss in losses] == [1, 2, 3, 7.5]


def test_a_compiled_function_may_itself_change_what_a_pair_function_reads(monkeypatch):
    owner, cell = type("Owner", (), {"k": 0})(), 0
    table, row = {"k": 0}, [0]
    monkeypatch.setitem(globals(), "SCALE", 0)
    sums = dt.pairwise(
        dn.nbody.pairwise(lambda a, b: (owner.k + SCALE + cell + table["k"] + row[0]) * b.x)
    )

    def by_attribute(x):
        owner.k += 1
        return sums({"x": x})

    def by_global(x):
        global SCALE
        SCALE += 1
        return sums({"x": x})

    def by_cell(x):
        nonlocal cell
        cell += 1
        return sums({"x": x})

    def by_key(x):
        table["k"] += 1
        return sums({"x": x})

    def by_index(x):
        row[0] += 1
        return sums({"x": x})

    steps = (by_attribute, by_global, by_cell, by_key, by_index)
    steps = [torch.compile(step, backend="eager") for step in steps]
    assert [step(torch.ones(2))[0].item() for step in steps * 2] == [*range(1, 11)]


def test_an_exponent_may_be_a_tensor():
    sums = dt.pairwise(dn.nbody.pairwise(lambda a, b, p: (b.x - a.x) ** p))
    x = torch.tensor([0.0, 3.0], requires_grad=True)
    (found := sums({"x": x}, p=torch.tensor(2.0))).sum().backward()
    assert (found.tolist(), x.grad.tolist()) == ([9, 9], [-12, 12])


def test_ids_are_exact_or_refused():
    sums = dt.pairwise(dn.nbody.pairwise(lambda a, b: a.id != b.id))
    assert sums({"id": torch.tensor([2**53 - 2, 2**53 - 1])}).tolist() == [1, 1]
    with pytest.raises(OverflowError, match=r"2\*\*53 or more"):
        sums({"id": torch.tensor([2**53, 2**53 + 1])})
