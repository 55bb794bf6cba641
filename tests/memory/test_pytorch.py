import numpy as np
import pytest
from arrays import download

import dunnage as dn

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on(request):
    return request.param


def test_views_pack_as_their_logical_values(on):
    t = torch.arange(24.0, device=on).reshape(4, 6)
    views = [
        t[:, 1:3],
        t.T,
        t[2, 3],
        t[:0],
        t[0].expand(2, 6),
        torch.tensor([1 + 2j], device=on).real,
    ]
    assert download(dn.pack(*views)) == b"".join(view.cpu().numpy().tobytes() for view in views)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float16", "bool", "uint16"])
def test_types(on, name):
    t = torch.tensor([[0.0, 1, 2], [3, 4, 5]], device=on).to(getattr(torch, name))
    copy = torch.empty((3, 2), dtype=t.dtype, device=on)
    dn.unpack(dn.pack(t.T, datarep="external32"), copy, datarep="external32")
    assert torch.equal(copy.float(), t.float().T)


def test_tensors_whose_memory_is_not_their_values_are_refused(on):
    z = torch.tensor([1 + 2j], device=on)
    for lazy in (z.conj(), z.conj().imag):
        with pytest.raises(ValueError, match="conjugate or negative bit"):
            dn.pack(lazy)
    for other in (z.to_sparse(), z.to("meta")):
        with pytest.raises(TypeError, match=r"sparse|meta"):
            dn.pack(other)


def test_a_plan_follows_a_tensor_whose_storage_moves(on):
    t = torch.arange(4.0, device=on)
    plan, copies = dn.Plan(t), dn.CopyPlan((other := torch.zeros(4, device=on), t))
    t.resize_(1 << 20).resize_(4).add_(10)
    assert download(plan.pack()) == np.arange(10, 14, dtype="f4").tobytes()
    t.data = torch.ones(4, device=on)
    plan.unpack(np.full(4, 7, "f4"))
    copies.run()
    assert t.tolist() == other.tolist() == [7] * 4
    t.resize_(1 << 20)
    with pytest.raises(ValueError, match=r"plan was made for shape \(4,\)"):
        plan.pack()


def test_a_freed_storage_is_not_read(on):
    t = torch.ones(100, device=on)
    plan = dn.Plan(t[5:])
    t.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="outside its storage"):
        plan.pack()


@pytest.mark.gpu
def test_a_message_tensor_is_looked_at_in_each_call():
    t, out = torch.arange(4.0, device="cuda"), torch.zeros(4, device="cuda")
    plan, stream = dn.Plan(t), torch.cuda.current_stream()
    plan.pack(out, stream)
    out.resize_(1 << 20).resize_(4).zero_()
    assert torch.equal(plan.pack(out, stream), t)
    with pytest.raises(ValueError, match="out holds 12 bytes"):
        plan.pack(out.resize_(3), stream)


@pytest.mark.parametrize(
    "write",
    [
        lambda t: dn.unpack(bytes(12), t),
        lambda t: dn.Plan(t[:1]).unpack(bytes(4)),
        lambda t: dn.Plan(bytes(12)).pack(t),
        lambda t: dn.copy(t, np.zeros(3, "f4")),
        lambda t: dn.CopyPlan((t, torch.zeros_like(t))).run(),
    ],
)
def test_autograd_hears_of_every_write(on, write):
    weights, inputs = torch.ones(3, device=on, requires_grad=True), torch.ones(3, device=on)
    loss = (weights * inputs).sum()
    write(inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ValueError, match="leaf tensor that requires grad"):
        write(weights)
    assert download(dn.pack(weights)) == np.ones(3, "f4").tobytes()


def test_inference_tensors_can_be_written(on):
    with torch.inference_mode():
        t = torch.zeros(2, device=on)
        dn.unpack(np.ones(2, "f4"), t)
    assert t.tolist() == [1, 1]


def test_asarray_shares_a_contiguous_tensors_memory():
    t = torch.zeros(3)
    dn.asarray(t, "cpu")[1] = 5
    assert t.tolist() == [0, 5, 0]
    with pytest.raises(RuntimeError, match="not resizable"):
        t.resize_(1 << 20)
    assert not dn.asarray(torch.zeros(3, requires_grad=True), "cpu").flags.writeable


def test_a_plan_notices_a_tensor_reshaped_in_place(on):
    t = torch.arange(4, dtype=torch.uint8, device=on).reshape(2, 2).clone()
    plan = dn.Plan(t)
    t.t_()
    assert list(download(plan.pack())) == [0, 2, 1, 3]
    t.resize_(2)
    with pytest.raises(ValueError, match="plan was made for shape"):
        plan.unpack(bytes(4))
