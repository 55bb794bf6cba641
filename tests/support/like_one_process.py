"""Comparing a function of split tensors with the same function in one process."""

from contextlib import contextmanager
from unittest import mock

import torch
from launching import world
from torch.utils._pytree import tree_leaves

import dunnage.torch as dt
from dunnage.torch.splitting import tensors


def random(*shape, seed=0, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).to(device)


def whole(x):
    return x.full_tensor() if isinstance(x, dt.SplitTensor) else x


def uneven(x, dim):
    """The first block has one row, and on three ranks or more the second has none."""
    n, ranks = x.shape[dim], world.size
    edges = [
        0,
        *(
            [1, 1, *(1 + (n - 1) * k // (ranks - 2) for k in range(1, ranks - 2))]
            if ranks > 2
            else [1][: ranks - 1]
        ),
        n,
    ]
    block = x.narrow(dim, edges[world.rank], edges[world.rank + 1] - edges[world.rank])
    return dt.SplitTensor.from_local(block.clone(), dim, world.comm)


def split(x, dims):
    """A negative dimension is cut unevenly."""
    return uneven(x, dims) if isinstance(dims, int) and dims < 0 else dt.split(x, dims, world.comm)


def assert_close(ours, theirs, tolerance=None, note=""):
    tolerance = tolerance or {"rtol": 1e-9, "atol": 1e-10}
    for own, wanted in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        torch.testing.assert_close(
            whole(own), wanted, equal_nan=True, msg=lambda m: f"{note}: {m}", **tolerance
        )


@contextmanager
def gathering_at_most(nbytes, note=""):
    with mock.patch.object(tensors, "note_gather") as noted:
        yield
    gathers = [call.args[:3] for call in noted.call_args_list if call.args[0] > nbytes]
    assert not gathers, (note, gathers)


def _results(function, inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = tree_leaves(function(*inputs))
    smooth = [y for y in results if y.requires_grad]
    if smooth:
        sum(
            (y * random(*y.shape, dtype=y.dtype, device=y.device)).sum().real for y in smooth
        ).backward()
    return results, [x.grad for x in inputs]


def compare(function, inputs, dims, tolerance=None, gathers=0):
    """The results and the gradients. `dims` has an entry for each of the first inputs, or None."""
    theirs = _results(function, inputs)
    given = [x if d is None else split(x, d) for x, d in zip(inputs, dims, strict=False)]
    with gathering_at_most(gathers, dims):
        ours = _results(function, [*given, *inputs[len(given) :]])
    assert_close(ours, theirs, tolerance, f"{dims}")
    for x, gradient in zip(inputs[len(given) :], ours[1][len(given) :], strict=True):
        assert gradient is None or type(gradient) is type(x)
