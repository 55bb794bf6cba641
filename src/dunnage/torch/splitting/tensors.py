"""The split tensor: a block, and a layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...comm import Comm
from ...memory import public
from ...profiling import note_gather
from ..internals import (
    PLAIN_TYPES,
    make_wrapper,
    no_torch_function,
    restrict_data_assignment,
    sharing_version,
)
from .arguments import layout_from_blocks
from .graph_keys import key_on_disk
from .graphs import ViewOffset, ViewStep, derivation_of, restore, stamp_of, trace_history
from .histories import PRIME, History, Stamps, history_of
from .layouts import TensorLayout, gatherer, layout_of, plain_layout, taker
from .meshes import RankMesh, meshes
from .versions import can_share_version, check_current, lent_block


class SplitTensor(Tensor):
    """A tensor of which each rank holds one block. It has the whole tensor's shape.

    It comes from `split` or `from_local`, and from operations on split tensors. All ranks must make
    the same operations. A plain tensor beside it stands for the same value on every rank.

    >>> import torch
    >>> x = split(torch.arange(6.0).reshape(2, 3), dims=1)
    >>> type(x * 2).__name__, (x * 2).sum()
    ('SplitTensor', tensor(30.))
    """

    _block: Tensor
    _layout: TensorLayout
    # For a view that had to be a copy: its base's block, and that block's write count at the time.
    # If a compiled graph has given the view, its base is known only by the history that they share.
    _copied: tuple[Tensor | History, object] | None = None
    # The block, once it has this tensor's version counter.
    _lent: Tensor | None = None
    # See histories.py and graphs.py. `_stamped` has the latest stamp, and what it was made from.
    _history: History
    _shift = 0
    _of_graph = False
    _steps: tuple[ViewStep, ...] = ()
    _stamped: tuple[Any, ...] | None = None
    _stamp = property(stamp_of)

    __torch_function__ = no_torch_function

    def __new__(cls) -> SplitTensor:
        raise TypeError("a SplitTensor comes from dunnage.torch.split or SplitTensor.from_local")

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return dispatcher[0](operation, args, kwargs or {})

    @staticmethod
    @public
    def from_local(
        block: Tensor,
        dims: int | Sequence[int],
        comm: Comm = None,
        ranks: Sequence[int] | None = None,
    ) -> SplitTensor:
        """Join the ranks' blocks, for data that no rank can hold. Collective and differentiable.

        Args:
            block: this rank's part. Along `dims`, the blocks may be uneven or empty.
            dims: the dimensions along which the blocks lie side by side, in the ranks' order.
            comm: the ranks. By default `dunnage.world()`.
            ranks: the number of blocks along each of `dims`, which the ranks fill row by row. By
                default the squarest grid.

        Raises:
            TypeError, ValueError: on every rank, if the blocks do not fit together, if the ranks'
                random states differ, or if a block needs a gradient for what all ranks share, such
                as a replicated weight.

        >>> import torch
        >>> SplitTensor.from_local(torch.ones(2, 3), dims=0).shape
        torch.Size([2, 3])
        """
        return as_source(_FromLocal.apply(block, layout_from_blocks(block, dims, comm, ranks)))

    def to_local(self) -> Tensor:
        """This rank's block, as a plain tensor that shares its memory. It is differentiable.

        >>> import torch
        >>> split(torch.ones(2), dims=0).to_local()
        tensor([1., 1.])
        """
        return _ToLocal.apply(self)

    def full_tensor(self) -> Tensor:
        """The whole tensor, on every rank. Collective and differentiable.

        >>> import torch
        >>> split(torch.ones(2), dims=0).full_tensor()
        tensor([1., 1.])
        """
        return Gather.apply(self)

    def mean(self, *args: Any, **kwargs: Any) -> Tensor:
        """As `Tensor.mean`.

        >>> import torch
        >>> split(torch.ones(2), dims=0).mean()
        tensor(1.)
        """
        # PyTorch's own gradient of a plain mean would be a whole tensor on every rank.
        if (
            not (self.requires_grad and self.is_floating_point())
            or "dtype" in kwargs
            or not self.numel()
        ):
            return super().mean(*args, **kwargs)
        total = self.sum(*args, **kwargs, dtype=torch.promote_types(self.dtype, torch.float32))
        return (total / (self.numel() // total.numel())).to(self.dtype)

    @public
    def tolist(self) -> Any:
        """As `Tensor.tolist`, of the gathered tensor. Collective.

        >>> import torch
        >>> split(torch.ones(2), dims=0).tolist()
        [1.0, 1.0]
        """
        return gathered(self.detach(), "tolist").tolist()

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a SplitTensor has no one array; call full_tensor() or to_local() first")

    __dlpack__ = __array__

    def __format__(self, spec: str) -> str:
        return repr(self) if self.dim() else format(self.item(), spec)

    def __setitem__(self, key: Any, value: Any) -> None:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) == self.dim() and all(type(each) is int for each in keys):
            # Indexing a single point gives a copy on every rank, so write through slices.
            points = (range(n)[each] for n, each in zip(self.shape, keys, strict=True))
            key = tuple(slice(point, point + 1) for point in points)
        super().__setitem__(key, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a SplitTensor cannot be saved; save its full_tensor() or its to_local()")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:
        """It is no collective call, so it shows no other rank's values."""
        layout = self._layout
        dims = tuple(dict.fromkeys(cut.dim for cut in layout.cuts))
        return f"SplitTensor(shape={layout.shape}, dims={dims}, local={self._block!r})"

    def storage_offset(self) -> int:
        """Always 0, since a split tensor has no memory but its blocks.

        >>> import torch
        >>> split(torch.ones(2), dims=0)[1:].storage_offset()
        0
        """
        if not self._steps or type(self._block) not in PLAIN_TYPES:
            return 0
        (offset := ViewOffset()).steps = self._steps
        return offset

    def as_strided(self, size: Any, stride: Any, storage_offset: Any = None) -> Tensor:
        """Raises NotImplementedError. Call it on the whole tensor.

        >>> import torch
        >>> split(torch.arange(3), dims=0).full_tensor().as_strided((2,), (2,))
        tensor([0, 2])
        """
        if type(storage_offset) is ViewOffset:
            view = storage_offset.view_of(self)
            if view is not None and (view.shape, view.stride()) == (tuple(size), tuple(stride)):
                return view
        return super().as_strided(size, stride, storage_offset)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        check_current(self)
        lent_block(self)
        layout, copied = self._layout, self._copied is not None
        return ["_block", "_stamp"], (layout.mesh.number, layout.cuts, copied, derivation_of(self))

    @staticmethod
    def __tensor_unflatten__(inner: Any, meta: Any, shape: Any, strides: Any) -> SplitTensor:
        block, sizes = inner["_block"], (tuple(map(int, each)) for each in (shape, strides))
        layout = layout_of(meshes[meta[0]], *sizes, block.dtype, block.device, meta[1])
        x = _wrap_given(block, layout)
        x._of_graph = layout.mesh.compiled = True
        restore(x, inner["_stamp"], meta[3])
        x._copied = (x._history, x._history.value) if meta[2] else None
        return x

    def __coerce_same_metadata_as_tangent__(self, meta: Any, kind: Any = None) -> Tensor:
        if kind is Tensor:
            return gathered(self, "a gradient")
        own = recut_as(self, self._layout.cut(meta[1]))
        result = set_history(wrap(own._block, own._layout), *history_of(self))
        result._copied = (History(), 0) if meta[2] else None
        return result

    _stable_hash_for_caching = key_on_disk


def _set_data(x: SplitTensor, values: Tensor) -> None:
    if type(values) is not SplitTensor:
        if values.shape != x.shape:
            raise ValueError(f"a plain tensor of shape {tuple(values.shape)} cannot replace {x!r}")
        values = recut_as(values.detach(), x._layout)
    Tensor.data.__set__(x, values)
    x._block, x._layout, x._copied = values._block, values._layout, values._copied
    x._history, x._shift, x._steps = values._history, values._shift, values._steps


def _can_take_data(x: Tensor, values: Tensor) -> bool:
    """`plain.data = split` would leave a tensor with no memory, and crash."""
    plain = type(x) in (Tensor, torch.nn.Parameter)
    return not (plain and type(values) is SplitTensor)


restrict_data_assignment(_can_take_data)
# PyTorch's own setter would change the shape, but keep the old block.
SplitTensor.data = property(Tensor.data.__get__, _set_data)
SplitTensor.numpy = SplitTensor.__array__
dispatcher: list[Any] = []


def wrap(block: Tensor, layout: TensorLayout) -> SplitTensor:
    x = make_wrapper(
        SplitTensor,
        layout.shape,
        layout.strides,
        None,
        None,
        layout.dtype,
        torch.strided,
        layout.device,
    )
    x._block, x._layout, x._history = block, layout, History()
    return x  # type: ignore[no-any-return]


def outside_inference(view: SplitTensor) -> SplitTensor:
    """In inference mode, a view of an ordinary tensor must be ordinary too."""
    with torch.inference_mode(False):
        ordinary = wrap(view._block, view._layout)
    ordinary.__dict__.update(vars(view))
    return ordinary


def _wrap_given(block: Tensor, layout: TensorLayout) -> SplitTensor:
    """Wrap a block that other code may have saved, or may write. The two have one version."""
    x = wrap(block, layout)
    if not can_share_version(x, block):
        return x
    vars(tied := sharing_version(x, block, SplitTensor)).update(vars(x), _lent=block)
    return tied  # type: ignore[no-any-return]


def as_source(x: SplitTensor) -> SplitTensor:
    """Mark a tensor as made from plain values: it gets a history that no other tensor has."""
    x._layout.mesh.inputs_checked.clear()
    return set_history(x, next(x._layout.mesh.sources), ())


def set_history(x: SplitTensor, history: int, stamps: Stamps) -> SplitTensor:
    """Its views and its base change with it."""
    own = x._history
    own.value, own.stamps = (history - x._shift) % PRIME, stamps
    if type(x._block) not in PLAIN_TYPES:
        trace_history(x)
    return x


@contextmanager
def _exchanging(x: Tensor, mesh: RankMesh) -> Iterator[None]:
    """Outside any operation, the exchanges of a split tensor carry its own history."""
    outer = mesh.history, mesh.stamps
    if mesh.history is None and type(x) is SplitTensor:
        mesh.history, mesh.stamps = history_of(x)
    try:
        yield
    finally:
        mesh.history, mesh.stamps = outer


def block_of(x: Tensor) -> Tensor:
    return x._block if type(x) is SplitTensor else x


def layout_in(x: Tensor) -> TensorLayout:
    return x._layout if type(x) is SplitTensor else plain_layout(x)


def gathered(x: Tensor, purpose: str | None = None) -> Tensor:
    """The whole tensor. A `purpose` marks a gather that the program did not ask for, to report."""
    if type(x) is not SplitTensor:
        return x
    check_current(x)
    layout = x._layout
    if purpose and layout.cuts and layout.mesh.size > 1:
        note_gather(
            layout.size * layout.dtype.itemsize,
            f"{layout.mesh.size} ranks",
            purpose,
            "whole tensors",
        )
    with _exchanging(x, layout.mesh):
        return gatherer(layout)(x._block)


def recut_as(x: Tensor, layout: TensorLayout) -> SplitTensor:
    """A split or plain tensor, with that layout's cuts. It may share the tensor's memory."""
    own = layout_in(x)
    if own.cuts == layout.cuts and type(x) is SplitTensor:
        return x
    mesh = layout.mesh
    with _exchanging(x, mesh):
        block = taker(own, mesh, layout.cuts)(block_of(x))
        if not own.cuts and not all(own.strides):
            layout = own.cut(layout.cuts, mesh)
        else:
            layout = own.dense(layout.cuts, mesh)
            block = layout.conformed(block)
        return set_history(wrap(block, layout), mesh.history or 0, mesh.stamps)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, block: Tensor, layout: TensorLayout) -> Tensor:
        context.layout = layout
        return set_history(_wrap_given(layout.conformed(block.detach()), layout), 0, ())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _ToLocal.apply(Recut.apply(gradient, context.layout)), None


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: SplitTensor) -> Tensor:
        check_current(x)
        context.layout = x._layout
        return lent_block(x).view_as(x._block)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        layout = context.layout
        return _FromLocal.apply(gradient, layout.dense(layout.cuts))


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: SplitTensor, purpose: str | None = None) -> Tensor:
        context.layout = x._layout
        return gathered(x, purpose) if x._layout.cuts else gathered(x).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return Recut.apply(gradient, context.layout), None


class Recut(torch.autograd.Function):
    """A plain tensor becomes split, or a split one gets other cuts."""

    @staticmethod
    def forward(context: Any, x: Tensor, layout: TensorLayout, copy: bool = False) -> Tensor:
        context.layout = x._layout if type(x) is SplitTensor else None
        result = recut_as(x.detach(), layout)
        return result.clone() if copy else result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        if context.layout is not None:
            gradient = Recut.apply(gradient, context.layout)
        elif type(gradient) is SplitTensor:
            gradient = Gather.apply(gradient)
        return gradient, None, None
