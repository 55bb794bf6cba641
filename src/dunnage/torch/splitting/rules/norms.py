"""Batch, group and layer norms. PyTorch computes an instance norm as a batch norm.

Each takes one exchange in each direction, and computes its statistics in float32 or wider.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import Call, Run, aten, named, rule
from ..cuts import NoRuleError
from ..sums import summed
from ..tensors import gathered, layout_in, recut_as
from .labels import labelled
from .reductions import merged_moments, moments, wide


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, x, scale).to(x.dtype)


def _sums(gradient: Tensor, centred: Tensor, dims: Sequence[int]) -> Tensor:
    """The sums of the gradient and of its product with the centred input, stacked."""
    layout = layout_in(centred)
    if not layout.cuts or any(cut.dim not in dims for cut in layout.cuts):
        return gathered(
            torch.stack(
                [
                    gradient.sum(dims, True, dtype=centred.dtype),
                    (gradient * centred).sum(dims, True),
                ]
            )
        )
    block, own = recut_as(gradient, layout)._block, centred._block
    terms = [block.sum(dims, True, dtype=own.dtype), (block * own).sum(dims, True)]
    return summed(layout.mesh, torch.stack(terms))


def _input_gradient(
    gradient: Tensor, centred: Tensor, scale: Tensor, slope: Tensor, shift: Tensor
) -> Tensor:
    return centred.mul_(slope).add_(shift).addcmul_(gradient, scale).to(gradient.dtype)


def _per_channel(values: Tensor | None, ndim: int, absent: float) -> Any:
    return (
        absent
        if values is None
        else gathered(values).to(wide(values.dtype)).view(-1, *[1] * (ndim - 2))
    )


def _with_named_arguments(call: Call, function: Any) -> Run:
    """The variants have the same arguments under the same names, in different places."""
    defaults = dict.fromkeys(call.names)
    return lambda *args, **kwargs: function(
        defaults | dict(zip(call.names, args, strict=False)) | kwargs
    )


@rule(
    *named("""native_batch_norm.default _native_batch_norm_legit.default cudnn_batch_norm.default
    _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training.default
    _batch_norm_with_update.default _batch_norm_no_update.default""")
)
def batch_norm(call: Call) -> Run:
    ndim, count, kept = call["input"].ndim, len(call.results), call.results[1].size
    dims, points = [0, *range(2, ndim)], call["input"].size // call["input"].shape[1]
    training = call.get("training", "with_update" in call.operation.__name__)
    momentum, eps = (
        call.get("momentum", call.get("exponential_average_factor")),
        call.get("eps", call.get("epsilon")),
    )

    def run(given: dict[str, Any]) -> Any:
        x, running = given["input"], (given.get("running_mean"), given.get("running_var"))
        if training:
            _, mean, squares = gathered(moments(x, dims))[:, 0]
            variance = squares / points
            for old, new in zip(running, (mean, squares / max(points - 1, 1)), strict=True):
                if old is not None:
                    old.copy_(old * (1 - momentum) + new.view(-1) * momentum)
        else:
            mean, variance = (_per_channel(each, ndim, 0) for each in running)
        inverse = (variance + eps).rsqrt()
        scale = inverse * _per_channel(given["weight"], ndim, 1)
        y = _affine(x, scale, _per_channel(given["bias"], ndim, 0) - mean * scale)
        saved = (each.flatten()[:kept].clone() for each in (mean, inverse))
        return (y, *saved, mean.new_empty(0, dtype=torch.uint8))[:count]

    return _with_named_arguments(call, run)


@rule(*named(*(f"{kind}batch_norm_backward.default" for kind in ("native_", "cudnn_", ""))))
def batch_norm_backward(call: Call) -> Run:
    ndim, wanted = call["input"].ndim, call.get("output_mask", [True] * 3)
    dims, points = [0, *range(2, ndim)], call["input"].size // call["input"].shape[1]
    training, eps = (
        call.get("train", call.get("update", True)),
        call.get("eps", call.get("epsilon")),
    )
    dtype = (call["weight"] or call["input"]).dtype

    def run(given: dict[str, Any]) -> Any:
        x, gradient = given["input"], given.get("grad_out", given.get("grad_output"))
        if training:
            mean = _per_channel(given["save_mean"], ndim, 0)
            inverse = _per_channel(given.get("save_invstd", given.get("save_var")), ndim, 0)
        else:
            mean = _per_channel(given["running_mean"], ndim, 0)
            inverse = (_per_channel(given["running_var"], ndim, 0) + eps).rsqrt()
        scale, centred, result = inverse * _per_channel(given["weight"], ndim, 1), x - mean, None
        total, product = _sums(gradient, centred, dims)[:, 0]
        if wanted[0] and training:
            slope = scale * inverse * inverse * product / -points
            result = _input_gradient(gradient, centred, scale, slope, scale * total / -points)
        elif wanted[0]:
            result = (gradient * scale).to(x.dtype)
        others = ((each.flatten().to(dtype, copy=True)) for each in (product * inverse, total))
        return result, *(
            each if asked else None for each, asked in zip(others, wanted[1:], strict=True)
        )

    return _with_named_arguments(call, run)


def _by_group(call: Call) -> tuple[list[int], tuple[int, int, int], tuple[int, ...]]:
    """The spatial dimensions, and two shapes for per-channel values: grouped, and broadcastable."""
    ndim, groups = call["input"].ndim, call["group"]
    return (
        list(range(2, ndim)),
        (call["N"], groups, call["C"] // groups),
        (call["N"], call["C"], *[1] * (ndim - 2)),
    )


@rule(aten.native_group_norm.default)
def group_norm(call: Call) -> Run:
    (dims, grouped, spread), eps = _by_group(call), call["eps"]
    if not (dims and call.results):
        raise NoRuleError

    def run(x: Tensor, weight: Any, bias: Any, *args: Any) -> Any:
        count, mean, squares = merged_moments(gathered(moments(x, dims)).reshape(3, *grouped), [2])
        inverse = (squares / count + eps).rsqrt()
        scale = inverse.expand(grouped).reshape(spread) * _per_channel(weight, len(spread), 1)
        shift = _per_channel(bias, len(spread), 0) - mean.expand(grouped).reshape(spread) * scale
        return _affine(x, scale, shift), mean.squeeze(2).clone(), inverse.squeeze(2)

    return run


@rule(aten.native_group_norm_backward.default)
def group_norm_backward(call: Call) -> Run:
    (dims, grouped, spread), wanted = _by_group(call), call["output_mask"]
    points, dtype = grouped[2] * call["HxW"], (call["weight"] or call["input"]).dtype
    if not dims:
        raise NoRuleError

    def for_channels(values: Tensor) -> Tensor:
        return values.reshape(*grouped[:2], 1).expand(grouped).reshape(spread)

    def run(
        gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Any, *args: Any
    ) -> Any:
        mean, inverse = (for_channels(gathered(each).to(wide(x.dtype))) for each in (mean, inverse))
        centred, scale, result = x - mean, inverse * _per_channel(weight, len(spread), 1), None
        total, product = _sums(gradient, centred, dims)
        if wanted[0]:
            slope, shift = (
                for_channels((each * scale).reshape(grouped).sum(2)) / -points
                for each in (product, total)
            )
            result = _input_gradient(gradient, centred, scale, slope * inverse * inverse, shift)
        others = (each.sum(0).flatten().to(dtype) for each in (product * inverse, total))
        return result, *(
            each if asked else None for each, asked in zip(others, wanted[1:], strict=True)
        )

    return run


def _layer_dims(call: Call) -> tuple[list[int], list[Any], bool]:
    """The normalised dimensions, the input's labels, and whether any of those dimensions is cut."""
    x = call["input"]
    first = x.ndim - len(call["normalized_shape"])
    labels = [*range(first), *[None] * (x.ndim - first)]
    return list(range(first, x.ndim)), labels, any(cut.dim >= first for cut in x.cuts) or not x.cuts


@rule(aten.native_layer_norm.default)
def layer_norm(call: Call) -> Run:
    dims, labels, is_cut = _layer_dims(call)
    if call.results and not is_cut:
        inputs = {"input": labels, "weight": labels[dims[0] :], "bias": labels[dims[0] :]}
        return labelled(call, inputs, [labels] * 3)

    def run(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
        count, mean, squares = moments(x, dims)
        y = (x - mean) * (inverse := (squares / count + eps).rsqrt())
        y = y if weight is None else y * weight
        return (y if bias is None else y + bias).to(x.dtype), mean.clone(), inverse

    return run


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(call: Call) -> Run:
    (dims, labels, is_cut), wanted = _layer_dims(call), call["output_mask"]
    inner, outer = labels[dims[0] :], list(range(dims[0]))
    if not is_cut:
        inputs = dict.fromkeys(("grad_out", "input", "mean", "rstd"), labels) | {
            "weight": inner,
            "bias": inner,
        }
        return labelled(
            call,
            inputs,
            [
                own if asked else None
                for own, asked in zip((labels, inner, inner), wanted, strict=True)
            ],
        )
    points = math.prod(call["normalized_shape"])

    def run(
        gradient: Tensor,
        x: Tensor,
        shape: Any,
        mean: Tensor,
        inverse: Tensor,
        weight: Any,
        bias: Any,
        _: Any,
    ) -> Any:
        normal = (x - mean) * inverse
        scaled = gradient.to(normal.dtype) * (1 if weight is None else weight)
        total, product = _sums(scaled, normal, dims) / points
        results = [((scaled - total - normal * product) * inverse).to(x.dtype), None, None]
        for n, (terms, like) in enumerate(((gradient * normal, weight), (gradient, bias)), 1):
            if wanted[n]:
                results[n] = (terms.sum(outer) if outer else terms.clone()).to(like.dtype)
        return tuple(results)

    return run
