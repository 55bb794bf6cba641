"""A call is looked up by the structure of its arrays, and takes their addresses as it runs."""

import numpy as np
import pytest
from arrays import download, random_array, twin_of
from hypothesis import given, strategies as st

import dunnage as dn
from dunnage.packing.calls import binding


@pytest.fixture
def bindings(monkeypatch):
    made, bind = [], binding.Binding.__init__
    monkeypatch.setattr(binding.Binding, "__init__", lambda *a: made.append(1) or bind(*a))
    return made


def test_new_arrays_of_a_familiar_shape_are_not_bound_again(device, bindings):
    halo, plan = dn.Halo.grid((4, 4), 1, periodic=True), dn.Plan(twin_of(np.ones(36), device))
    arrays = [twin_of(random_array((6, 6), "i8", seed), device) for seed in range(6)]
    for seed, array in enumerate(arrays):
        if seed == 2:
            bindings.clear()
        values, out = random_array((6, 6), "i8", seed), twin_of(np.zeros((6, 6), "i8"), device)
        assert download(dn.pack(array.T)) == values.T.tobytes()
        dn.copy(out, array[::-1])
        assert download(out) == values[::-1].tobytes()
        halo.exchange(array)
        assert download(array) == np.pad(values[1:-1, 1:-1], 1, "wrap").tobytes()
        assert download(plan.pack(out)) == np.ones(36).tobytes()
    assert not bindings


@given(starts=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=3, max_size=6))
def test_arrays_of_one_shape_may_overlap_in_one_call_and_not_in_the_next(device, starts):
    expected = random_array(64, "i2")
    array = twin_of(expected.copy(), device)
    for to, start in starts:
        dn.copy(array[to:][:16:2], array[start:][:8][::-1])
        expected[to:][:16:2] = expected[start:][:8][::-1].copy()
        dn.pack(array[start:][:16:2], out=array[to:][:8])
        expected[to:][:8] = expected[start:][:16:2].copy()
    assert download(array) == expected.tobytes()


def test_a_familiar_shape_gets_no_array_past_a_check():
    for _ in range(3):
        dn.copy(np.zeros(4), np.ones(4))
        dn.Halo.grid((2,), 1, periodic=True).exchange(np.zeros(4), np.zeros(4))
    frozen, shared = np.zeros(4), np.zeros(6)
    frozen.flags.writeable = False
    for error, dst in [
        (ValueError, frozen),
        (TypeError, np.ma.zeros(4)),
        (TypeError, np.zeros(4, "i8")),
        (TypeError, np.zeros(4, object)),
    ]:
        with pytest.raises(error):
            dn.copy(dst, np.ones(4))
    halo = dn.Halo.grid((2,), 1, periodic=True)
    for _ in range(3):
        halo.exchange(np.zeros(4), np.zeros(4))
    with pytest.raises(ValueError, match="share memory"):
        halo.exchange(shared[:4], shared[2:])


def test_a_familiar_shape_gets_no_tensor_past_a_check(bindings):
    torch = pytest.importorskip("torch")
    for turn in range(4):
        if turn == 2:
            bindings.clear()
        dn.copy(out := torch.zeros(4, dtype=torch.cfloat), torch.full((4,), 1j))
        assert (out._version, out.tolist()) == (1, [1j] * 4)
    assert not bindings
    freed = torch.zeros(4, dtype=torch.cfloat)
    freed.untyped_storage().resize_(8)
    for cause, src in [("conjugate", out.conj()), ("outside its storage", freed)]:
        with pytest.raises(ValueError, match=cause):
            dn.copy(torch.zeros_like(out), src)
    with pytest.raises(ValueError, match="leaf tensor"):
        dn.copy(torch.zeros_like(out, requires_grad=True), out)
    with pytest.raises(TypeError, match="meta"):
        dn.copy(torch.zeros_like(out, device="meta"), out)
    dn.copy(lazy := torch._lazy_clone(out), torch.zeros_like(out))
    assert (lazy.tolist(), out.tolist()) == ([0] * 4, [1j] * 4)


def test_a_queued_message_that_has_been_closed_is_not_written_again(gpu):
    plan, stream = dn.Plan(dn.asarray(np.ones(4), gpu)), dn.Stream(gpu)
    out = plan.pack(stream=stream)
    plan.pack(out, stream)
    out.close()
    with pytest.raises(ValueError, match="closed"):
        plan.pack(out, stream)


def test_a_full_cache_drops_what_was_least_recently_used():
    cache = dn.packing.Cache(8)
    for n in range(100):
        cache.remember(n, str(n))
        assert cache.recall(0) == "0"
    assert [cache.recall(n) for n in (0, 99, 98, 90, 1)] == ["0", "99", "98", None, None]


def test_a_copy_between_two_gpus_does_not_pass_through_the_host(monkeypatch):
    x = np.arange(1 << 16).reshape(256, 256)
    source, target = dn.asarray(x, "sim:2"), dn.empty(x.shape, x.dtype, "sim:3")
    with monkeypatch.context() as patch:
        for name in ("sim:2", "sim:3"):
            patch.setattr(dn.memory.parse_device(name).gpu, "pinned_pool", None)
        dn.copy(target, source.T)
    assert np.array_equal(dn.asarray(target, "cpu"), x.T)
