"""Views. Each is a view of the rank's own block, unless the new shape has no room for the cuts."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ...internals import without_dispatch
from ..calls import Call, Run, aten, composed, named, rule
from ..cuts import Cut, Cuts, Ints, NoRuleError, are_simple, own_spans
from ..gathering import as_copied_view
from ..layouts import TensorLayout, gatherer, taker
from ..tensors import SplitTensor, wrap


def _viewing(call: Call, cuts: Cuts, local: Callable[[Tensor, TensorLayout], Tensor]) -> Run:
    layout = call.results[0].cut(cuts, call.mesh)

    def run(x: SplitTensor, *args: Any, **kwargs: Any) -> Tensor:
        view = wrap(local(x._block, layout), layout)
        if x._copied is not None:
            view._copied = x._copied
        return view

    return run


def _copying(call: Call, cuts: Cuts, local: Callable[[Tensor], Tensor]) -> Run:
    layout = call.results[0].cut(cuts, call.mesh)
    if not call.operation.is_view:
        return lambda x, *args, **kwargs: wrap(layout.conformed(local(x._block)), layout)
    return lambda x, *args, **kwargs: as_copied_view(wrap(local(x._block), layout), x)


def _with_dims_moved(cuts: Cuts, place: Callable[[Any], int]) -> Cuts:
    return tuple(cut._replace(dim=place(cut.dim)) for cut in cuts)


@rule(*named("alias detach lift_fresh"))
def alias(call: Call) -> Run:
    return _viewing(call, call["self"].cuts, lambda x, _: aten.alias(x))


@rule(*named("permute t transpose.int"))
def permute(call: Call) -> Run:
    ndim = call["self"].ndim
    order = [dim % ndim for dim in call.get("dims") or range(ndim)] if call.results else []
    if "dims" not in call.names:
        first, second = call.get("dim0", 0), call.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return _viewing(
        call, _with_dims_moved(call["self"].cuts, order.index), lambda x, _: x.permute(order)
    )


@rule(aten.expand.default)
def expand(call: Call) -> Run:
    extra = call.results[0].ndim - call["self"].ndim
    if not call.results[0].size:
        raise NoRuleError
    cuts = _with_dims_moved(call["self"].cuts, extra.__add__)
    return _viewing(call, cuts, lambda x, layout: x.expand(layout.local_shape))


def _reshaped(cut: Cut, old: Ints, new: Ints) -> tuple[Cut, Cut]:
    """The cut in the new shape, and as it must be in the old one for that."""
    step, steps = math.prod(old[cut.dim + 1 :]), [math.prod(new[d + 1 :]) for d in range(len(new))]
    period = cut.period * step
    dim = max(
        [
            0,
            *(
                d
                for d, n in enumerate(new)
                if n * steps[d] >= period and (n > 1 or cut.period == 1)
            ),
        ]
    )
    fits = not (period % steps[dim] or new[dim] * steps[dim] % period)
    if cut.has_one_owner() and not (fits and cut.period > 1):
        return cut.of_one_owner(dim), cut
    if not fits:
        raise NoRuleError
    grain = math.lcm(step, steps[dim])
    edges = [(edge * step + grain // 2) // grain * grain for edge in cut.edges]
    return Cut.at(dim, [e // steps[dim] for e in edges]), Cut.at(
        cut.dim, [e // step for e in edges]
    )


@rule(*named("view.default _unsafe_view _reshape_alias squeeze unsqueeze"))
def reshape(call: Call) -> Run:
    old, new = call["self"], call.results[0]
    if not new.ndim:
        whole = gatherer(old)
        return _copying(call, (), lambda x: whole(x).view(()))
    cuts, needed = zip(*(_reshaped(cut, old.shape, new.shape) for cut in old.cuts), strict=True)
    layout = new.cut(cuts, call.mesh)
    if needed != old.cuts:
        if not are_simple(old.shape, old.cuts):
            raise NoRuleError
        take = taker(old, call.mesh, needed)
        return _copying(call, cuts, lambda x: take(x).reshape(layout.local_shape))
    if not _all_blocks_have_views(old, new):
        return _copying(call, cuts, lambda x: x.reshape(layout.local_shape))
    return _viewing(call, cuts, lambda x, layout: x.view(layout.local_shape))


def _all_blocks_have_views(old: TensorLayout, new: TensorLayout) -> bool:
    """After a slice with a step, the whole's rows may be evenly spaced while a block's are not."""
    starts = {math.prod(new.shape[:dim]) for dim in range(new.ndim + 1)}
    for cut in old.cuts:
        dim = cut.dim
        merged = math.prod(old.shape[:dim]) not in starts
        inner = [
            n * s
            for n, s in zip(old.shape, old.strides, strict=True)
            if n > 1 and s < old.strides[dim]
        ]
        if merged and old.strides[dim] > max(inner, default=1):
            return False
    return True


def _sliced(call: Call, dim: int, points: range) -> tuple[Cuts, Callable[[Tensor], Tensor]]:
    """The cuts of those points along a dimension, and this rank's view of them."""
    old = call["self"]
    along_dim = [cut for cut in old.cuts if cut.dim == dim and cut.period > 1]
    if len(along_dim) > 1 or any(cut.period != old.shape[dim] for cut in along_dim):
        raise NoRuleError
    cuts, own = [], points
    for cut, (start, stop) in zip(old.cuts, own_spans(old.cuts, call.mesh.rank), strict=True):
        if cut in along_dim:
            counts = [
                len(range(points.start, min(edge, points.stop), points.step)) for edge in cut.edges
            ]
            first, last = (
                len(range(points.start, min(e, points.stop), points.step)) for e in (start, stop)
            )
            own = points[first:last]
            own, cut = (
                range(own.start - start, own.stop - start, own.step) if own else range(0),
                Cut.at(dim, counts),
            )
        cuts.append(cut)
    return tuple(cuts), lambda x: aten.slice(x, dim, own.start, own.stop, own.step)


@rule(aten.slice.Tensor)
def slice_(call: Call) -> Run:
    old, dim = call["self"], call["dim"] % call.results[0].ndim
    points = range(old.shape[dim])[call["start"] : call["end"] : call["step"]]
    if not points:
        layout = call.results[0].cut((), call.mesh)
        return lambda *args: wrap(layout.new_block(), layout)
    if len(points) == old.shape[dim]:
        return alias(call)
    cuts, local = _sliced(call, dim, points)
    return _viewing(call, cuts, lambda x, _: local(x))


@composed(aten.select.int)
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x.narrow(dim, index, 1).squeeze(dim)


@composed(aten.unbind.int)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@composed(*named("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes"))
def split(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    edges = (
        [*range(0, length, sizes), length]
        if not isinstance(sizes, (list, tuple))
        else list(accumulate(sizes, initial=0))
    )
    return [aten.slice(x, dim, start, stop) for start, stop in pairwise(edges)]


@rule(*named("view_as_real view_as_complex view.dtype"))
def retyped(call: Call) -> Run:
    old, new, operation = call["self"], call.results[0], call.operation
    last_changes = old.shape[: new.ndim] != new.shape[: old.ndim] or new.ndim < old.ndim
    if last_changes and any(cut.dim == old.ndim - 1 for cut in old.cuts):
        raise NoRuleError
    rest = call.args[1:]
    return _viewing(
        call, old.cuts, lambda x, layout: operation(x, *rest) if x.numel() else layout.new_block()
    )


@rule(aten._conj.default, aten._neg_view.default)
def lazily_changed(call: Call) -> Run:
    change = torch.conj_physical if call.operation is aten._conj.default else torch.neg
    return _copying(call, call["self"].cuts, change)


@rule(*named("squeeze_ unsqueeze_ t_ transpose_"))
def in_place(call: Call) -> Run:
    view = getattr(aten, call.operation.overloadpacket.__name__[:-1])

    def run(x: SplitTensor, *args: Any) -> Tensor:
        new = view(x, *args)
        with without_dispatch():
            x.as_strided_(new.shape, new.stride())
        x._block, x._layout = new._block, new._layout
        return x

    return run
