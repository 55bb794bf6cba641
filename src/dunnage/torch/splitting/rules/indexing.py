"""Index tensors. Along a dimension that is cut, each form comes down to taking or putting rows."""

from typing import Any

import torch
from torch import Tensor

from ..calls import Call, Run, aten, named, rule
from ..cuts import Cuts, NoRuleError, even_cuts
from ..id_routes import put_rows, take_rows
from ..layouts import TensorLayout
from ..tensors import gathered
from .labels import along, but, is_cut, labelled


def _by_rows(call: Call, x: TensorLayout, dim: int) -> Cuts:
    """Cuts along `dim` alone, with one box for each rank. They are those of `x`, if it has such."""
    own = [cut for cut in x.cuts if len(cut.spans) > 1] or list(x.cuts[:1])
    if len(own) == 1 and (own[0].dim, own[0].period) == (dim, x.shape[dim]):
        return (own[0],)
    return even_cuts(x.shape, [dim], [call.mesh.size], x.cuts)


def _index_share(
    call: Call, index: TensorLayout, values: TensorLayout | None, dim: int
) -> tuple[Any, Cuts]:
    """A function that takes this rank's share of an index, and the values' matching cuts."""
    lead = (values, dim) if values is not None and is_cut(values, dim) else (index, 0)
    (cut,) = _by_rows(call, *lead)
    return call.taker(index, (cut._replace(dim=0),)), (cut._replace(dim=dim),)


@rule(aten.index_select.default)
def index_select(call: Call) -> Run:
    x, index, (whole,) = call["self"], call["index"], call.results
    if not (index.ndim and x.ndim and whole.size):
        raise NoRuleError
    dim, mesh = call["dim"] % x.ndim, call.mesh
    if not is_cut(x, dim):
        labels = but(x.ndim, dim)
        return labelled(call, {"self": labels, "index": [dim]}, [range(x.ndim)])
    rows, (take_index, cuts) = _by_rows(call, x, dim), _index_share(call, index, None, dim)
    take, make = call.taker(x, rows), call.maker(0, cuts)
    return lambda x, _, index: make(
        take_rows(take(x).movedim(dim, 0), mesh, take_index(index), rows[0].edges).movedim(0, dim)
    )


def _putting(
    call: Call,
    x: TensorLayout,
    index: TensorLayout,
    values: TensorLayout,
    dim: int,
    how: str,
    with_target: bool,
) -> Run:
    mesh, rows = call.mesh, _by_rows(call, x, dim)
    take_index, cuts = _index_share(call, index, values, dim)
    take, take_values, make = call.taker(x, rows), call.taker(values, cuts), call.maker(0, rows)

    def run(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
        own, more = take(x).movedim(dim, 0), take_values(values).movedim(dim, 0)
        return make(
            put_rows(own, mesh, take_index(index), more, rows[0].edges, how, with_target).movedim(
                0, dim
            )
        )

    return run


@rule(aten.index_add.default, aten.index_copy.default, aten.index_reduce.default)
def index_write(call: Call) -> Run:
    x, index, values = call["self"], call["index"], call["source"]
    how = call.get("reduce", "sum" if "alpha" in call.names else "copy")
    if (
        not (call.results and x.ndim and index.ndim and values.ndim and values.size)
        or how == "mean"
    ):
        raise NoRuleError
    dim = call["dim"] % x.ndim
    if not (is_cut(x, dim) or is_cut(values, dim) or index.cuts):
        labels = but(x.ndim, dim)
        return labelled(call, {"self": labels, "index": [None], "source": labels}, [labels])
    put, alpha = (
        _putting(call, x, index, values, dim, how, call.get("include_self", True)),
        call.get("alpha", 1),
    )
    return lambda x, _, index, values, *args, **kwargs: put(
        x, index, values if alpha == 1 else values * alpha
    )


def _names_whole_rows(x: Any, index: Any, dim: int) -> bool:
    """Whether an index like `gather`'s names whole rows, as an expanded vector does."""
    others = (d for d in range(x.ndim) if d != dim)
    return all(
        index.shape[d] == x.shape[d] and (index.strides[d] == 0 or x.shape[d] == 1) for d in others
    )


def _column(index: Tensor, dim: int) -> Tensor:
    return index.movedim(dim, 0)[(slice(None), *[0] * (index.dim() - 1))]


def _flat_places(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """For an index like `gather`'s: its places in `x`, counted with that dimension first."""
    shape, index = x.movedim(dim, 0).shape, index.movedim(dim, 0)
    # An index that is out of bounds must stay so.
    places = index.long() * shape[1:].numel()
    for d in range(1, len(shape)):
        steps = torch.arange(index.shape[d], device=index.device) * shape[d + 1 :].numel()
        places = places + steps.view(-1, *[1] * (len(shape) - d - 1))
    return places.reshape(-1)


def _rows_first(x: Tensor, dim: int) -> Tensor:
    return x.movedim(dim, 0).reshape(-1)


def _is_local(call: Call, dim: int) -> bool:
    tensors = call.tensors().values()
    alike = all(
        x.shape[:dim] + x.shape[dim + 1 :]
        == call["self"].shape[:dim] + call["self"].shape[dim + 1 :]
        for x in tensors
    )
    return alike and not any(is_cut(x, dim) for x in tensors)


@rule(aten.gather.default)
def gather(call: Call) -> Run:
    x, index = call["self"], call["index"]
    if not (call.results[0].size and x.ndim and index.ndim):
        raise NoRuleError
    dim = call["dim"] % x.ndim
    if _is_local(call, dim):
        return along(call, dim)
    if _names_whole_rows(x, index, dim):
        return lambda x, _, index, **kwargs: x.index_select(dim, _column(index, dim))

    def run(x: Tensor, _: int, index: Tensor, **kwargs: Any) -> Tensor:
        values = _rows_first(x, dim).index_select(0, _flat_places(x, index, dim))
        return values.reshape(index.movedim(dim, 0).shape).movedim(0, dim).contiguous()

    return run


@rule(*named("scatter.src scatter.value scatter_add.default scatter_reduce.two"))
def scatter(call: Call) -> Run:
    x, index = call["self"], call["index"]
    how = call.get("reduce", "sum" if "add" in call.operation.__name__ else "copy")
    if not (
        call.results
        and index.size
        and x.ndim
        and index.ndim
        and getattr(call.get("src"), "ndim", 1)
    ):
        raise NoRuleError
    dim, with_target = call["dim"] % x.ndim, call.get("include_self", True)
    if _is_local(call, dim):
        return along(call, dim)
    if how == "mean":
        raise NoRuleError

    def put(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
        if how == "copy":
            return x.index_copy(dim, index.long(), values)
        if how == "sum":
            cleared = (
                x if with_target else x.index_copy(dim, index.long(), torch.zeros_like(values))
            )
            return cleared.index_add(dim, index, values)
        return aten.index_reduce(x, dim, index, values, how, include_self=with_target)

    as_rows = _names_whole_rows(x, index, dim)

    def run(x: Tensor, _: int, index: Tensor, values: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(values, Tensor):
            values = values[tuple(map(slice, index.shape))]
        else:
            values = torch.full_like(index, values, dtype=x.dtype)
        if as_rows:
            return put(x, dim, _column(index, dim), values)
        flat = put(_rows_first(x, dim), 0, _flat_places(x, index, dim), _rows_first(values, dim))
        return flat.reshape(x.movedim(dim, 0).shape).movedim(0, dim).contiguous()

    return run


def _by_one_index(x: Tensor, indices: Any) -> tuple[list[int], Tensor, int]:
    """Merge several indices into one.

    Returns the indexed dimensions, a flat index into them, and the position of that index's
    dimensions in the result.
    """
    dims, listed, dim = list[int](), list[Tensor](), 0
    for index in indices:
        masks = index is not None and index.dtype in (torch.bool, torch.uint8)
        if masks and index.shape != x.shape[dim : dim + index.dim()]:
            raise IndexError(
                f"a mask of shape {tuple(index.shape)} does not match the shape {tuple(x.shape)}"
            )
        own = gathered(index).nonzero().unbind(1) if masks else [index]
        if index is not None:
            dims, listed = [*dims, *range(dim, dim + len(own))], [*listed, *own]
        dim += len(own)
    flat: Any = 0
    for dim, index in zip(dims, listed, strict=True):
        length, index = x.shape[dim], index.to(x.device, torch.int64)
        # If any index is out of bounds, the flat index must be too.
        wrapped = torch.where((index >= length) | (index < -length), -x.numel(), index % length)
        flat = flat * length + wrapped
    return dims, flat, dims[0] if dims[-1] - dims[0] < len(dims) else 0


def _merged(x: Tensor, dims: list[int]) -> Tensor:
    moved = x.movedim(dims, list(range(len(dims))))
    return moved.reshape(-1, *moved.shape[len(dims) :])


def _require_index_tensors(call: Call) -> None:
    indices = [x for x in call["indices"] if x is not None]
    if not indices or not all(x.ndim and x.size for x in indices) or not call["self"].size:
        raise NoRuleError


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call) -> Run:
    _require_index_tensors(call)

    def run(x: Tensor, indices: Any) -> Tensor:
        dims, flat, before = _by_one_index(x, indices)
        rows = _merged(x, dims)
        shape, own = (*flat.shape, *rows.shape[1:]), list(range(flat.dim()))
        if not flat.numel():
            values = torch.empty(shape, dtype=x.dtype, device=x.device)
        else:
            values = rows.index_select(0, flat.reshape(-1)).reshape(shape)
        return values.movedim(own, [before + dim for dim in own]).contiguous()

    return run


@rule(*named("index_put.default _index_put_impl.default _unsafe_index_put.default"))
def index_put(call: Call) -> Run:
    _require_index_tensors(call)
    (mask, *others), values = call["indices"], call["values"]
    if (
        mask
        and mask.dtype == torch.bool
        and not others
        and values.size == 1
        and mask.shape == call["self"].shape[: mask.ndim]
        and not call["accumulate"]
    ):
        extra = (..., *[None] * (call["self"].ndim - mask.ndim))
        return lambda x, masks, value, *_: torch.where(
            masks[0][extra], value.reshape(()).to(x.device, x.dtype), x
        )

    def run(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
        dims, flat, before = _by_one_index(x, indices)
        if not flat.numel():
            return x.clone()
        rows, own = _merged(x, dims), list(range(flat.dim()))
        shape = (*rows.shape[1 : 1 + before], *flat.shape, *rows.shape[1 + before :])
        while values.dim() > len(shape) and values.shape[0] == 1:
            values = values[0]
        values = (
            values.to(x.device)
            .expand(shape)
            .movedim([before + dim for dim in own], own)
            .reshape(-1, *rows.shape[1:])
        )
        rows = (rows.index_add if accumulate else rows.index_copy)(0, flat.reshape(-1), values)
        front = list(range(len(dims)))
        return torch.empty_like(x).copy_(
            rows.reshape(x.movedim(dims, front).shape).movedim(front, dims)
        )

    return run
