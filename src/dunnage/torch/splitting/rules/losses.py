"""Losses. Each rank sums over its own points, and a mean is divided afterwards."""

from typing import Any

from torch import Tensor

from ..calls import Call, Run, aten, named, rule
from ..cuts import NoRuleError
from .labels import broadcast, labelled
from .reductions import wide

_NONE, _MEAN, _SUM = range(3)
_POINTWISE = [
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "soft_margin_loss",
]


def _with_reduction(call: Call, reduction: int, operation: Any = None) -> Run:
    """The operation, with its `reduction` argument replaced."""
    at, own = call.names.index("reduction"), operation or call.operation
    defaults = [call[name] for name in call.names[: at + 1]]

    def run(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *defaults[len(args) :]]
        return own(*given[:at], reduction, *given[at + 1 :], **kwargs)

    return run


def _on_each_point(call: Call, local: Any = None) -> Run:
    shape = call.results[0].shape
    return labelled(
        call,
        {n: broadcast(x, shape) for n, x in call.tensors().items()},
        [range(len(shape))],
        local,
    )


@rule(*named(*(f"{name}.default" for name in (*_POINTWISE, "binary_cross_entropy_with_logits"))))
def pointwise_loss(call: Call) -> Run:
    reduction, dtype = call["reduction"], call.results[0].dtype
    if reduction == _NONE:
        return _on_each_point(call)
    each = _with_reduction(call, _NONE)

    def run(*args: Any, **kwargs: Any) -> Tensor:
        terms = each(*args, **kwargs)
        return (terms.sum(dtype=wide(dtype)) / (terms.numel() if reduction == _MEAN else 1)).to(
            dtype
        )

    return run


@rule(*named(*(f"{name}_backward.default" for name in _POINTWISE)))
def pointwise_loss_backward(call: Call) -> Run:
    if call["reduction"] != _MEAN:
        return _on_each_point(call)
    summing, count = _with_reduction(call, _SUM), call["self"].size
    # In float16, the scaled gradient could underflow before it is multiplied.
    return _on_each_point(call, lambda *args, **kwargs: summing(*args, **kwargs).div_(count))


def _labels(call: Call) -> tuple[dict[str, Any], list[int]]:
    ndim = call["self"].ndim
    if ndim < 2:
        raise NoRuleError
    points = [0, *range(2, ndim)]
    return {"self": [0, None, *points[1:]], "target": points, "weight": [None]}, points


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(call: Call) -> Run:
    (inputs, points), reduction, dtype = _labels(call), call["reduction"], call.results[0].dtype
    if reduction == _NONE:
        return labelled(call, inputs, [points, []])
    each = _with_reduction(call, _NONE)

    def run(x: Tensor, target: Tensor, weight: Any, _: int, ignored: int) -> Any:
        total, counted = (
            each(x, target, weight, _, ignored)[0].sum(dtype=wide(dtype)),
            target != ignored,
        )
        weights = counted if weight is None else weight[(target * counted).long()] * counted
        count = weights.sum(dtype=wide(dtype))
        return (total / count if reduction == _MEAN else total).to(dtype), count.to(dtype)

    return run


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(call: Call) -> Run:
    inputs, points = _labels(call)
    inputs |= {"grad_output": points if call["reduction"] == _NONE else [], "total_weight": []}
    return labelled(call, inputs, [inputs["self"]])
