"""Joining and summing one tensor of each rank. All ranks get the same bits."""

import torch
from torch import Tensor

from .cuts import Cut, everywhere
from .exchanges import Local, mover
from .meshes import RankMesh

# Up to this total size, each rank gathers all terms and sums them, which takes one exchange.
_JOINED_BYTES = 1 << 20


def _rows(mesh: RankMesh, width: int, *, back: bool = False) -> Local:
    """A function that gathers one row from each rank. All widths share one route."""
    key = (_rows, width, back)
    if key not in mesh.kept:
        ends = (Cut.at(0, range(mesh.size + 1)),), (everywhere(mesh.size),)
        mesh.kept[key] = mover(mesh, (mesh.size, width), (0, 1), *ends, back=back)
    return mesh.kept[key]  # type: ignore[no-any-return]


def joined(mesh: RankMesh, x: Tensor) -> Tensor:
    """All ranks' tensors, along a new first dimension."""
    return _rows(mesh, x.numel())(x.reshape(1, -1)).view(mesh.size, *x.shape)


def from_rank_0(mesh: RankMesh, x: Tensor) -> Tensor:
    first, flat = Cut.at(0, [0, *[1] * mesh.size]), x.reshape(1, -1)
    spread = mover(mesh, tuple(flat.shape), (0, 1), (first,), (everywhere(mesh.size),))
    return spread(flat[: not mesh.rank]).view(x.shape)


def summed(mesh: RankMesh, x: Tensor) -> Tensor:
    """The sum of all ranks' tensors, in the same layout. `x` is dense, and may be returned."""
    if mesh.size == 1:
        return x
    order = sorted(range(x.dim()), key=lambda dim: -x.stride(dim))
    flat, count = x.permute(order).reshape(-1), x.numel()
    if count * x.element_size() * mesh.size <= _JOINED_BYTES or x.dtype == torch.bool:
        total = joined(mesh, flat).sum(0, dtype=x.dtype)
    else:
        width = -(-count // mesh.size)
        padded = torch.nn.functional.pad(flat, (0, width * mesh.size - count))
        own = _rows(mesh, width, back=True)(padded.view(mesh.size, width))
        total = _rows(mesh, width)(own).view(-1)[:count]
    return total.view([x.shape[dim] for dim in order]).permute(
        [order.index(d) for d in range(x.dim())]
    )
