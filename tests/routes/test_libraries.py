"""Grids, particles and shards take each library's arrays, and give the same kind back."""

import numpy as np
import pytest

import dunnage as dn

ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch-gpu", "jax-gpu")]


@pytest.fixture(params=["numpy", "simulated", "torch-cpu", "jax-cpu", *ON_A_GPU])
def make(request):
    name, _, place = request.param.partition("-")
    if name == "simulated":
        return lambda x: dn.array_module("sim:0").array(x)
    module = pytest.importorskip(name)
    if name == "torch":
        return lambda x: module.tensor(x, device=place.replace("gpu", "cuda"))
    if name == "jax":
        return lambda x: module.device_put(x, module.devices(place)[0])
    return module.array


def check(result, like, wanted):
    assert (type(result), result.dtype, result.device) == (type(like), like.dtype, like.device)
    assert dn.asarray(result, "cpu").tolist() == wanted


def test_pad_and_fold(make):
    halo, x = dn.Halo.split(2, 1), make(np.array([1, 2], "f4"))
    for _ in range(3):
        check(padded := halo.pad(x, [("antisymmetric", 5)]), x, [-1, 1, 2, 5])
        check(halo.fold(padded, "edge"), x, [0, 7])


def test_particles(make):
    domain, position = dn.Domain([4], periodic=True), make(np.array([[2], [4.5]], "f4"))
    check(wrapped := domain.wrap(position), position, [[2], [0.5]])
    immutable = "jax" in type(position).__module__
    position = wrapped if immutable else position
    check(position := domain.migrate(position).forward(position), wrapped, [[2], [0.5]])
    route, shift = domain.ghosts(position, 1)
    check(route.forward(position) + shift, position, [[4.5]])


def test_shards(make):
    own = [make(np.full((1, 2), n, "f4")) for n in (1, 2)]
    with dn.ShardedArray.from_shards(own) as a:
        assert a.shards[1].array is own[1]
        b = a.reshard(axis=1)
        b[:, 0] = 7
        if "jax" in type(own[0]).__module__:
            with pytest.raises(ValueError, match="read-only"):
                a[...] = b
            return
        a[...] = b
        a.store(whole := make(np.zeros((2, 2), "f4")))
    check(own[1], own[0], [[7, 2]])
    check(whole, own[0], [[7, 1], [7, 2]])


def test_autograd_hears_of_writes_and_loses_no_gradient():
    torch = pytest.importorskip("torch")
    weight, domain = torch.ones(1, 1, requires_grad=True), dn.Domain([4], periodic=True)
    for write in (domain.migrate, lambda x: dn.ShardedArray.from_shards(x).__setitem__(0, 1)):
        loss = (weight * (x := torch.tensor([[4.5]]))).sum()
        write(x)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
    halo = dn.Halo.split(1, 1)
    for _ in range(3):
        halo.pad(weight.detach())
    for call in (halo.pad, domain.migrate):
        with pytest.raises(ValueError, match=r"dunnage\.torch"):
            call(weight)
