"""Reductions, and operations that need a whole dimension: softmax, scans, sorting and FFTs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import Call, Run, aten, named, rule
from ..cuts import Cut, NoRuleError, dense_strides, recut
from ..layouts import layout_of
from ..sums import joined
from ..tensors import SplitTensor, gathered, recut_as, wrap
from .labels import along, labelled


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums are taken."""
    return torch.promote_types(dtype, torch.float32)


def _dims(ndim: int, dim: Any) -> list[int]:
    return sorted({d % ndim for d in ([dim] if isinstance(dim, int) else dim or range(ndim))})


def _is_cut(call: Call, dims: Sequence[int]) -> bool:
    return any(cut.dim in dims for x in call.tensors().values() for cut in x.cuts)


def _reducing(call: Call, local: Any = None) -> Run:
    x = call["self"]
    dims, keep = _dims(x.ndim, call.get("dim")), call.get("keepdim")
    kept = [None if d in dims else d for d in range(x.ndim) if keep or d not in dims]
    return labelled(call, {"self": range(x.ndim)}, [kept] * len(call.results), local)


def _unless_cut(function: Callable[..., Any]) -> Callable[[Call], Run]:
    """A rule that reduces locally if no reduced dimension is cut.

    Otherwise it calls function(x, dims, keepdim, call).
    """

    def planned(call: Call) -> Run:
        dims, keep = _dims(call["self"].ndim, call.get("dim")), bool(call.get("keepdim"))
        if not call.results or not _is_cut(call, dims):
            return _reducing(call)
        return lambda x, *args, **kwargs: function(x, dims, keep, call)

    return planned


@rule(aten.sum.default, aten.sum.dim_IntList)
def sum_(call: Call) -> Run:
    dtype, dims = call.results[0].dtype, _dims(call["self"].ndim, call.get("dim"))
    if dtype in (torch.bool, torch.float16, torch.bfloat16) and _is_cut(call, dims):
        # Each rank's term would be rounded.
        inner, keep = (
            torch.int64 if dtype == torch.bool else torch.float32,
            bool(call.get("keepdim")),
        )
        return lambda x, *args, **kwargs: x.to(dtype).sum(dims, keep, dtype=inner).to(dtype)
    return _reducing(call)


@rule(aten.mean.default, aten.mean.dim)
@_unless_cut
def mean(x: Tensor, dims: list[int], keep: bool, call: Call) -> Tensor:
    dtype = call.results[0].dtype
    return (x.sum(dims, keep, dtype=wide(dtype)) / math.prod(x.shape[d] for d in dims)).to(dtype)


def _in_two_steps(
    reduce: Callable[..., Tensor], x: Any, dims: list[int], keep: bool, neutral: Any
) -> Tensor:
    """Each rank reduces its own block, and then the ranks' partial results are reduced."""
    layout, block = x._layout, x._block
    shape = [1 if dim in dims else n for dim, n in enumerate(layout.shape)]
    if not block.numel():
        block = block.new_full(
            [1 if dim in dims else n for dim, n in enumerate(block.shape)], neutral
        )
    terms, cuts = reduce(block, dims, True), list(layout.cuts)
    crossing = [n for n, cut in enumerate(cuts) if cut.dim in dims]
    if len(crossing) == len(cuts):
        result = reduce(joined(layout.mesh, terms), [0], False)
    else:
        cuts = [cut._replace(dim=cut.dim + len(crossing)) for cut in cuts]
        for dim, n in enumerate(crossing):
            cuts[n] = Cut.at(dim, range(len(cuts[n].spans) + 1))
        sizes, extra = (*(len(cuts[n].spans) for n in crossing), *shape), list(range(len(crossing)))
        whole = layout_of(
            None, sizes, dense_strides(sizes, range(len(sizes))), terms.dtype, terms.device, ()
        )
        stacked = wrap(
            terms.contiguous()[(None,) * len(crossing)], whole.cut(tuple(cuts), layout.mesh)
        )
        allowed = range(len(crossing), len(sizes))
        own = (
            recut_as(stacked, whole.cut(recut(sizes, allowed, layout.mesh.size), layout.mesh))
            if math.prod(shape) > 1
            else gathered(stacked)
        )
        result = reduce(own, extra, False)
    return result if keep else result.squeeze(dims)


def _extreme(dtype: torch.dtype, highest: bool) -> Any:
    if dtype == torch.bool or dtype.is_floating_point:
        return highest if dtype == torch.bool else math.inf if highest else -math.inf
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


@rule(*named("amax.default amin.default max.default min.default"))
@_unless_cut
def extreme(x: Tensor, dims: list[int], keep: bool, call: Call) -> Tensor:
    least = "min" in call.operation.__name__
    return _in_two_steps(
        torch.amin if least else torch.amax, x, dims, keep, _extreme(x.dtype, least)
    )


@rule(*named("any.default any.dim any.dims all.default all.dim all.dims"))
def any_or_all(call: Call) -> Run:
    if call.get("dim") == []:
        raise NoRuleError
    every, dtype = "all" in call.operation.__name__, call.results[0].dtype
    reduce = torch.amin if every else torch.amax
    return _unless_cut(lambda x, dims, keep, _: reduce(x != 0, dims, keep).to(dtype))(call)


@rule(*named("argmax.default argmin.default max.dim min.dim"))
@_unless_cut
def extreme_and_place(x: Tensor, dims: list[int], keep: bool, call: Call) -> Any:
    values = (torch.amin if "min" in call.operation.__name__ else torch.amax)(x, dims, True)
    found, places, step = (x == values) | (x != x), torch.zeros_like(x, dtype=torch.int64), 1
    for dim in reversed(dims):
        places += (
            torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - dim - 1)) * step
        )
        step *= x.shape[dim]
    first = torch.where(found, places, step).amin(dims, keep)
    return first if len(call.results) == 1 else (values if keep else values.squeeze(dims), first)


@rule(aten.prod.default, aten.prod.dim_int)
@_unless_cut
def prod(x: Tensor, dims: list[int], keep: bool, call: Call) -> Tensor:
    def product(x: Tensor, dims: list[int], keep: bool) -> Tensor:
        for dim in reversed(dims):
            x = x.prod(dim, keep, dtype=x.dtype)
        return x

    return _in_two_steps(product, x.to(call.results[0].dtype), dims, keep, 1)


def block_moments(block: Tensor, dims: Sequence[int]) -> Tensor:
    """The count, the mean and the sum of squares about that, along a new first dimension."""
    count, dtype = math.prod(block.shape[dim] for dim in dims), wide(block.dtype)
    mean = block.sum(dims, True, dtype=dtype) / max(count, 1)
    squares = (block - mean).square_().sum(dims, True)
    return torch.stack([torch.full_like(mean, count), mean, squares])


def merged_moments(moments: Tensor, dims: Sequence[int]) -> Tensor:
    """Merge the moments of several parts, which lie along these dimensions, by Chan's formula."""
    counts, means, squares = moments
    count = counts.sum(dims, True)
    mean = (counts / count * means).sum(dims, True)
    return torch.stack([count, mean, (squares + counts * (means - mean).square()).sum(dims, True)])


def moments(x: Any, dims: Sequence[int]) -> Tensor:
    """`block_moments` of a whole real tensor. It takes one exchange if only `dims` are cut."""
    if (
        type(x) is not SplitTensor
        or not x._layout.cuts
        or any(c.dim not in dims for c in x._layout.cuts)
    ):
        return block_moments(x, dims)
    return merged_moments(
        joined(x._layout.mesh, block_moments(x._block, dims)).transpose(0, 1), [0]
    )[:, 0]


@rule(*named("var.correction std.correction var_mean.correction std_mean.correction"))
def spread(call: Call) -> Run:
    if call["self"].dtype.is_complex:
        raise NoRuleError

    def of(x: Tensor, dims: list[int], keep: bool, call: Call) -> Any:
        _, mean, squares = moments(x, dims)
        correction = 1 if call["correction"] is None else call["correction"]
        variance = squares / max(math.prod(x.shape[dim] for dim in dims) - correction, 0)
        both = variance.sqrt() if "std" in call.operation.__name__ else variance, mean
        results = tuple((each if keep else each.squeeze(dims)).to(x.dtype) for each in both)
        return results if len(call.results) > 1 else results[0]

    return _unless_cut(of)(call)


@rule(aten.linalg_vector_norm.default)
@_unless_cut
def vector_norm(x: Tensor, dims: list[int], keep: bool, call: Call) -> Tensor:
    order, dtype = call["ord"], call.results[0].dtype
    sizes = x.abs().to(wide(dtype))
    if abs(order) == math.inf:
        return (sizes.amax if order > 0 else sizes.amin)(dims, keep).to(dtype)
    total = (sizes != 0 if order == 0 else sizes**order).sum(dims, keep)
    return (total ** (1 / order) if order else total).to(dtype)


def _log_total(x: Tensor, dims: Any) -> tuple[Tensor, Tensor]:
    """The shift that keeps `exp` finite, and the logarithm of the sum after it."""
    shift = x.amax(dims, True)
    return shift, (x - shift).exp().sum(dims, True).log()


@rule(aten.logsumexp.default)
@_unless_cut
def logsumexp(x: Tensor, dims: list[int], keep: bool, call: Call) -> Tensor:
    shift, rest = _log_total(x.to(wide(call.results[0].dtype)), dims)
    result = torch.where(shift.isinf(), shift, shift + rest).to(call.results[0].dtype)
    return result if keep else result.squeeze(dims)


@rule(*named("_softmax.default _log_softmax.default _safe_softmax.default"))
def softmax(call: Call) -> Run:
    dim, dtype, name = (
        call["dim"] % call.results[0].ndim,
        call.results[0].dtype,
        call.operation.__name__,
    )
    if not _is_cut(call, [dim]):
        return along(call, dim)

    def run(x: Tensor, *args: Any) -> Tensor:
        shift, rest = _log_total(x := x.to(wide(dtype)), dim)
        logarithms = x - shift - rest
        if "safe" in name:
            logarithms = logarithms.masked_fill(shift == -math.inf, -math.inf)
        return (logarithms if "log" in name else logarithms.exp()).to(dtype)

    return run


@rule(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def softmax_backward(call: Call) -> Run:
    dim, dtype = call["dim"] % call.results[0].ndim, call.results[0].dtype
    if not _is_cut(call, [dim]):
        return along(call, dim)

    def run(gradient: Tensor, y: Tensor, *args: Any) -> Tensor:
        gradient, y = gradient.to(wide(dtype)), y.to(wide(dtype))
        if "log" in call.operation.__name__:
            return (gradient - y.exp() * gradient.sum(dim, True)).to(dtype)
        return (y * (gradient - (gradient * y).sum(dim, True))).to(dtype)

    return run


@rule(
    *named("""cumsum.default cumprod.default logcumsumexp.default cummax.default cummin.default
sort.default sort.stable topk.default glu.default glu_backward.default""")
)
def along_one(call: Call) -> Run:
    return along(call, call["dim"])


@rule(aten.tril.default, aten.triu.default)
def along_the_last_two(call: Call) -> Run:
    return along(call, -1, -2)


@rule(aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default)
def fft(call: Call) -> Run:
    x, dims, operation = call["self"], list(call["dim"]), call.operation
    lines = x.size // math.prod(x.shape[dim] for dim in dims)
    if not _is_cut(call, dims) or len(dims) < 2 or lines >= 2 * call.mesh.size:
        return along(call, *dims)
    # There are too few transforms to share out, so do the last dimension and the others separately.
    *first, last = dims

    def run(x: Tensor, _: Any, scaling: int, more: Any) -> Tensor:
        if operation is aten._fft_c2r.default:
            return operation(aten._fft_c2c(x, first, scaling, False), [last], scaling, more)
        forward = more if operation is aten._fft_c2c.default else True
        return aten._fft_c2c(operation(x, [last], scaling, more), first, scaling, forward)

    return run
