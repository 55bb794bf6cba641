"""A tensor's metadata, and the functions that move blocks from one layout to another."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .cuts import Cuts, Ints, dense_strides, everywhere, local_shape, memory_order, own_spans
from .exchanges import Local, mover, slicer
from .meshes import RankMesh


class TensorLayout:
    """The shape and the strides are those that one process would have. A plain tensor has no cuts.

    A block's dimensions lie in the same order in memory, so it has a view wherever the whole would.
    """

    def __init__(
        self,
        mesh: Any,
        shape: Ints,
        strides: Ints,
        dtype: torch.dtype,
        device: torch.device,
        cuts: Cuts,
    ) -> None:
        self.mesh: RankMesh = mesh
        self.shape, self.strides, self.dtype, self.device, self.cuts = (
            shape,
            strides,
            dtype,
            device,
            cuts,
        )
        self.ndim, self.size = len(shape), math.prod(shape)
        # A tensor with a broadcast dimension counts as being in C order.
        self.order = memory_order(strides) if all(strides) else tuple(range(len(shape)))
        self.local_shape = local_shape(shape, cuts, mesh.rank) if cuts else shape
        self.local_strides = dense_strides(self.local_shape, self.order)

    def cut(self, cuts: Cuts, mesh: RankMesh | None = None) -> "TensorLayout":
        return layout_of(mesh or self.mesh, self.shape, self.strides, self.dtype, self.device, cuts)

    def dense(self, cuts: Cuts, mesh: RankMesh | None = None) -> "TensorLayout":
        """The layout of a dense copy with these cuts."""
        strides = dense_strides(self.shape, self.order)
        return layout_of(mesh or self.mesh, self.shape, strides, self.dtype, self.device, cuts)

    def conformed(self, block: Tensor) -> Tensor:
        """A new block with this layout's strides and type. It is copied only if need be."""
        if block.stride() == self.local_strides and block.dtype == self.dtype:
            return block
        steps = zip(self.local_shape, block.stride(), self.local_strides, strict=True)
        if block.dtype == self.dtype and all(n < 2 or own == wanted for n, own, wanted in steps):
            return block.as_strided(self.local_shape, self.local_strides)
        return self.new_block().copy_(block)

    def new_block(self) -> Tensor:
        shape, strides = self.local_shape, self.local_strides
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)


layout_of = lru_cache(maxsize=16384)(TensorLayout)


def plain_layout(x: Tensor) -> TensorLayout:
    return layout_of(
        None, tuple(map(int, x.shape)), tuple(map(int, x.stride())), x.dtype, x.device, ()
    )


def _same(x: Tensor) -> Tensor:
    return x


def taker(layout: TensorLayout, mesh: RankMesh, cuts: Cuts, fill: Any = None) -> Local:
    """A function from a tensor's block, or a plain tensor, to this rank's block in `cuts`."""
    if layout.cuts == cuts and fill is None:
        return _same
    if layout.cuts:
        return mover(mesh, layout.shape, layout.order, layout.cuts, cuts, fill)
    assert fill is None
    return slicer(layout.shape, cuts, own_spans(cuts, mesh.rank))


def gatherer(layout: TensorLayout) -> Local:
    return taker(layout, layout.mesh, (everywhere(layout.mesh.size),)) if layout.cuts else _same
