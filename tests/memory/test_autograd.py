"""A backward pass through what we wrote is right, or raises. Tracers never miss a call."""

import numpy as np
import pytest
from processes import output_of

import dunnage as dn

torch = pytest.importorskip("torch")

CODE = dn.fec.LDGM(4, 4, 2)
# Each writes some of a tensor of 16 float32.
WRITES = {
    "copy": lambda t: dn.copy(t[:2], np.zeros(2, "f4")),
    "unpack": lambda t: dn.unpack(bytes(8), dn.take(t, [3, 1])),
    "pack": lambda t: dn.pack(bytes(8), out=t[4:6]),
    "Plan.pack": lambda t: dn.Plan(bytes(64)).pack(t),
    "Plan.unpack": lambda t: dn.Plan(t[::2]).unpack(bytes(32)),
    "Plan.unpack_range": lambda t: dn.Plan(t).unpack_range(bytes(4), 8),
    "CopyPlan.run": lambda t: dn.CopyPlan((t[0], t[1])).run(),
    "Halo.exchange": lambda t: dn.Halo.grid((14,), 1, periodic=True).exchange(t),
    "Halo.start": lambda t: dn.Halo.grid((14,), 1, periodic=True).start(t).wait(),
    "Halo.accumulate": lambda t: dn.Halo.grid((14,), 1, periodic=True).accumulate(t),
    "ShardedArray.gather": lambda t: dn.ShardedArray.zeros(16, "f4").gather(out=t),
    "LDGM.encode": lambda t: CODE.encode(bytes(28), t),
    "LDGM.decode": lambda t: CODE.decode(t, lost=np.arange(8) == 1),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on(request):
    return request.param


@pytest.mark.parametrize("call", WRITES)
def test_backward_through_a_write_names_the_call(on, call):
    x = torch.zeros(16, device=on, requires_grad=True)
    y, plain = x * 2, torch.zeros(16, device=on)
    for tensor in (y, plain):
        WRITES[call](tensor)
    assert torch.equal(y.detach().view(torch.int32), plain.view(torch.int32))
    with pytest.raises(RuntimeError, match=rf"through Dunnage's {call} \(at .*test_autograd.py"):
        y.sum().backward()
    assert x.grad is None


def test_a_received_frame_is_such_a_write():
    y = torch.ones(3, requires_grad=True) * 2
    with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address) as tx:
        tx.send(np.zeros(3, "f4"))
        rx.receive_frame(10, out=y)
    with pytest.raises(RuntimeError, match=r"Receiver\.receive_frame"):
        y.sum().backward()


def test_gradients_that_avoid_the_write_are_right(on):
    x = torch.ones(4, device=on, requires_grad=True)
    y = x * 2
    earlier, rest = y.sum(), y[2:]
    dn.copy(y[:2], np.zeros(2, "f4"))
    (earlier + 3 * rest.sum()).backward()
    assert x.grad.tolist() == [2, 2, 8, 8]


def test_a_write_through_views_that_a_compiled_graph_hands_out():
    halo = dn.Halo.grid((4,), 1, periodic=True)

    @torch.compile(backend="aot_eager")
    def padded(x):
        p = torch.nn.functional.pad(x, (1, 1))
        halo.exchange(*p.unbind(0))
        return p * 1

    loss = padded(torch.ones(2, 4, requires_grad=True)).sum()
    with pytest.raises(RuntimeError, match=r"through Dunnage's Halo\.exchange"):
        loss.backward()


def test_sparse_gradients_and_functional_transforms_get_past_a_write():
    x = torch.ones(3, 2, requires_grad=True)
    y = x * 2
    plan = dn.Plan(y[0])
    assert torch.func.grad(lambda t: (plan.unpack(bytes(8)), t * 3)[1])(torch.tensor(1.0)) == 3
    torch.nn.functional.embedding(torch.tensor([2]), y, sparse=True).sum().backward()
    assert x.grad.to_dense().tolist() == [[0, 0], [0, 0], [2, 2]]


def test_a_loop_of_writes_does_not_grow_the_graph():
    y, halo = torch.ones(6, requires_grad=True) * 2, dn.Halo.grid((4,), 1, periodic=True)
    for _ in range(3):
        halo.exchange(y)
    assert y.grad_fn.next_functions[0][0].name() == "MulBackward0"


def test_a_function_with_its_own_backward_may_write(on):
    halo = dn.Halo.grid((4,), 1, periodic=True)

    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(context, padded):
            context.mark_dirty(padded)
            halo.exchange(padded)
            return padded

        @staticmethod
        def backward(context, gradient):
            halo.accumulate(gradient := gradient.clone())
            return gradient

    x = torch.ones(4, device=on, requires_grad=True)
    Exchange.apply(torch.nn.functional.pad(x, (1, 1))).sum().backward()
    assert x.grad.tolist() == [2, 1, 1, 2]


@pytest.mark.filterwarnings("ignore")
def test_a_dual_tensor_is_not_written():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with pytest.raises(ValueError, match="dual tensor"):
            dn.copy(dual[:1], np.zeros(1, "f4"))
        assert dual.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
@pytest.mark.parametrize("call", ["exchange", "plan", "pack"])
def test_a_tracer_is_refused(tracer, call):
    from torch.fx.experimental.proxy_tensor import make_fx

    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no such tracer")
    x, halo = torch.ones(6), dn.Halo.grid((4,), 1, periodic=True)
    plan = dn.Plan(x)
    calls = {"exchange": halo.exchange, "plan": lambda _: plan.unpack(bytes(24)), "pack": dn.pack}

    def function(x):
        calls[call](x)
        return x + 1

    with pytest.raises(RuntimeError, match="cannot be recorded"):
        torch.jit.trace(function, x) if tracer == "jit" else make_fx(function)(x)


@pytest.mark.parametrize("first", ["dunnage", "torch._dynamo"])
def test_under_torch_compile_a_call_is_one_break(first):
    code = f"""
        import {first}
        import dunnage as dn, numpy as np, torch
        from torch._dynamo import convert_frame, utils

        halo, held = dn.Halo.grid((4,), 1, periodic=True), torch.zeros(6)
        plan, shards = dn.Plan(held), dn.ShardedArray.zeros(6, "f4")
        encode = dn.fec.LDGM(4, 4, 2).encode
        calls = [halo.exchange, plan.pack, dn.pack, dn.Plan, encode, shards.__setitem__]

        def exchange(x):
            p = torch.nn.functional.pad(x * 2, (1, 1))
            halo.exchange(dn.Field(p))
            return p + 1

        def other(x):
            p = x * 2
            call(*arguments, p)
            return p + 1

        for call, arguments in [(None, ()), *zip(calls, [(), (), (), (), (), (...,)])]:
            torch._dynamo.reset()
            utils.counters.clear()
            graphs = []
            backend = lambda graph, inputs: graphs.append(graph) or graph
            if call is None:
                result = torch.compile(exchange, backend=backend)(torch.arange(4.0))
                assert result.tolist() == [7, 1, 3, 5, 7, 1]
            else:
                torch.compile(other, backend=backend)(torch.arange(6.0))
            files = {{ref().co_filename for ref in convert_frame.input_codes.seen if ref()}}
            print(len(graphs), sum(utils.counters["graph_break"].values()), "<string>" in files)
            assert not any(file.startswith(dn.__path__[0]) for file in files), files
    """
    assert output_of(code).splitlines() == ["2 1 True"] * 7


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_default_device_does_not_matter(default):
    t = torch.arange(6.0)
    with torch.device(default):
        assert dn.asarray(t, "cpu").tolist() == [0, 1, 2, 3, 4, 5]
        assert dn.asarray(t[::2], "cpu").tolist() == [0, 2, 4]
        assert dn.Plan(t[::3]).pack().view("f4").tolist() == [0, 3]


def test_a_plan_notices_a_view_reshaped_in_place(on):
    view = torch.arange(8, dtype=torch.uint8, device=on)[:4].view(2, 2)
    plan, copies = dn.Plan(view), dn.CopyPlan((out := np.zeros((2, 2), "u1"), view))
    view.t_()
    copies.run()
    assert dn.asarray(plan.pack(), "cpu").tolist() == out.ravel().tolist() == [0, 2, 1, 3]


def test_this_pytorchs_struct_is_known():
    assert dn.memory.arrays.structs.torch_struct() is not None
