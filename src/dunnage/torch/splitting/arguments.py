"""The layouts that `split` and `from_local` are asked for. A mistake raises on every rank."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...comm import Comm
from ...layout import integer
from ...routes import squarest
from .checks import check_equal, check_models, digest, random_state
from .cuts import Cut, Ints, best_grid, dense_strides, even_cuts
from .gradients import is_replicated
from .layouts import TensorLayout, layout_of, plain_layout
from .meshes import RankMesh, mesh_of


def _listed(values: Any, name: str, least: int | None = None) -> Ints:
    listed = values if np.iterable(values) else [values]
    return tuple(integer(n, name) if least is None else integer(n, name, least) for n in listed)


def _checked(
    mesh: RankMesh, x: Any, dims: Any, ranks: Any
) -> tuple[TensorLayout, Ints, Ints | None]:
    with mesh.group.together() as agreed:
        if not isinstance(x, Tensor) or hasattr(x, "_block") or x.layout is not torch.strided:
            raise TypeError(f"only a plain, dense tensor can be split, not a {type(x).__name__}")
        if x.device.type not in ("cpu", "cuda"):
            raise TypeError(
                f"only a tensor on the CPU or a CUDA GPU can be split, not on {x.device}"
            )
        listed = _listed(dims, "each of dims")
        if not listed or not all(-x.dim() <= dim < x.dim() for dim in listed):
            raise ValueError(
                f"dims must name some of the tensor's {x.dim()} dimensions, not {dims!r}"
            )
        listed = tuple(dim % x.dim() for dim in listed)
        grid = None if ranks is None else _listed(ranks, "each of ranks", 1)
        if len(set(listed)) < len(listed):
            raise ValueError(f"dims names a dimension twice: {dims!r}")
        if grid is not None and (len(grid), math.prod(grid)) != (len(listed), mesh.size):
            raise ValueError(
                f"ranks={grid} does not fit {len(listed)} dimension(s) and {mesh.size} rank(s)"
            )
        agreed.update(dims=listed, ranks=grid, dtype=x.dtype, device=x.device.type, ndim=x.dim())
        agreed["requires_grad"] = x.requires_grad and torch.is_grad_enabled()
    return plain_layout(x), listed, grid


def layout_for_whole(x: Tensor, dims: Any, comm: Comm, ranks: Sequence[int] | None) -> TensorLayout:
    own, dims, grid = _checked(mesh := mesh_of(comm), x, dims, ranks)
    if mesh.size > 1:
        values = {
            "the tensor to split": (digest(x), own.order),
            "the random state": random_state(x.device),
        }
        check_equal(mesh, values)
        check_models(mesh)
    if not own.size:
        raise ValueError(f"a tensor of shape {own.shape} has no points to split")
    return own.dense(
        even_cuts(own.shape, dims, grid or best_grid(own.shape, dims, mesh.size)), mesh
    )


def _needs_a_sum(block: Tensor) -> bool:
    """Whether the block's gradient reaches a shared tensor other than through `to_local`."""
    if block.requires_grad and is_replicated(block):
        return True
    nodes, seen = [block.grad_fn], {None}
    while nodes:
        if (node := nodes.pop()) in seen or node.name() == "_ToLocalBackward":
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if node.name() in ("RecutBackward", "_FromLocalBackward"):
            return True
        if leaf is not None and (hasattr(leaf, "_block") or is_replicated(leaf)):
            return True
        nodes += [each for each, _ in node.next_functions]
    return False


def layout_from_blocks(
    x: Tensor, dims: Any, comm: Comm, ranks: Sequence[int] | None
) -> TensorLayout:
    own, dims, grid = _checked(mesh := mesh_of(comm), x, dims, ranks)
    check_equal(mesh, {"the random state": random_state(x.device)})
    check_models(mesh)
    with mesh.group.together():
        if torch.is_grad_enabled() and _needs_a_sum(x):
            raise ValueError(
                "this block was computed from a replicated weight, or from another value that all "
                "ranks share, whose gradient would not be summed; apply that to the split tensor "
                "instead, or see dunnage.torch.register_rule"
            )
    grid = grid or tuple(squarest(mesh.size, len(dims)))
    with mesh.group:
        shapes, orders = zip(*mesh.group.gather((own.shape, own.order)), strict=True)
    sizes, shape, cuts = np.reshape(shapes, (*grid, -1)), list(own.shape), []
    for dim in range(own.ndim):
        along = (
            np.moveaxis(sizes[..., dim], dims.index(dim), 0)
            if dim in dims
            else sizes[None, ..., dim]
        )
        along = along.reshape(len(along), -1)
        if (along != along[:, :1]).any():
            raise ValueError(
                f"blocks of the shapes {list(shapes)} do not fit together along dimension {dim} "
                f"in a grid of {grid}"
            )
        shape[dim] = int(along[:, 0].sum())
        cuts.append(Cut.at(dim, list(accumulate(along[:, 0].tolist(), initial=0))))
    if 0 in shape:
        raise ValueError(f"a tensor of shape {tuple(shape)} has no points to split")
    # The strides of a thin block say little of its memory format.
    strides = dense_strides(shape, orders[int(np.argmax(np.prod(shapes, 1)))])
    return layout_of(
        mesh, tuple(shape), strides, own.dtype, own.device, tuple(cuts[dim] for dim in dims)
    )
