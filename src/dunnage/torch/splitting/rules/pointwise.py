"""Operations on each point, copies, and new tensors like an old one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..calls import Call, Run, aten, composed, named, rule
from ..cuts import NoRuleError, cut_alike, recut
from ..gathering import written_names
from ..layouts import TensorLayout
from ..tensors import gathered, wrap
from .labels import broadcast, labelled

# PyTorch has not tagged these as pointwise.
_UNTAGGED = named(
    """_to_copy clone copy fill zero empty_like zeros_like ones_like full_like masked_fill
    where.self floor_divide complex polar hardswish hardswish_backward hardtanh_backward
    hardsigmoid_backward elu_backward leaky_relu_backward softplus_backward softshrink_backward
    hardshrink_backward mish_backward log_sigmoid_backward _prelu_kernel _prelu_kernel_backward rsub
    _conj_physical threshold celu selu elu leaky_relu hardtanh hardsigmoid mish softplus softshrink
    hardshrink lift_fresh_copy alias_copy detach_copy"""
)


@rule(*_UNTAGGED)
def pointwise(call: Call) -> Run:
    shape, writes = call.results[0].shape, bool(written_names(call.operation))
    if not all(type(x) is TensorLayout for x in call.tensors().values()):
        raise NoRuleError
    first = call.args[0]
    if writes and not first.cuts:
        raise NoRuleError
    inputs = {name: broadcast(x, shape) for name, x in call.tensors().items()}
    return labelled(call, inputs, [] if writes else [range(len(shape))] * len(call.results))


def _functional(operation: Any) -> Any:
    """For an operation that writes its first argument or an `out`: the one that does not."""
    name, parameters = operation._schema.name.partition("::"), operation._schema.arguments
    packet = getattr(getattr(torch.ops, name[0]), name[2].removesuffix("_"), None)
    wanted = [(each.name, str(each.type)) for each in parameters if not each.is_out]
    for overload in (getattr(packet, each) for each in (packet.overloads() if packet else ())):
        own = [(each.name, str(each.type)) for each in overload._schema.arguments]
        if own == wanted and not written_names(overload):
            return overload
    return None


def rule_by_tags(operation: Any) -> Any:
    own = _functional(operation) if written_names(operation) else operation
    tagged = own and (
        torch.Tag.pointwise in own.tags or own in _UNTAGGED or own.overloadpacket in _UNTAGGED
    )
    return pointwise if tagged and torch.Tag.nondeterministic_seeded not in own.tags else None


def rule_by_functional(operation: Any, rule_for: Callable[[Any], Any]) -> Any:
    """An operation that writes one tensor takes the rule of the one that makes a new tensor."""
    names = written_names(operation)
    own = (
        _functional(operation)
        if len(names) == 1 and torch.Tag.inplace_view not in operation.tags
        else None
    )
    if own is None or rule_for(own) is None or len(own._schema.returns) != 1:
        return None

    def planned(call: Call) -> Run:
        target = call[names[0]]
        if type(target) is not TensorLayout or (target.shape, target.dtype) != (
            call.results[0].shape,
            call.results[0].dtype,
        ):
            raise NoRuleError
        return run

    def run(*args: Any, **kwargs: Any) -> Tensor:
        target = kwargs.pop(names[0]) if names[0] in kwargs else args[0]
        return target.copy_(own(*args, **kwargs))

    return planned


@rule(aten.log_sigmoid_forward.default)
def log_sigmoid(call: Call) -> Run:
    """Its second result is a buffer, which only the host's backward pass uses."""
    return lambda x: (-torch.nn.functional.softplus(-x, threshold=40), x.new_empty(0))


@composed(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(gradient: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return gradient * (-x).sigmoid()


@rule(*named("new_empty new_zeros new_ones new_full new_empty_strided"))
def new(call: Call) -> Run:
    """A new tensor with as many dimensions is split along the same ones, if they are long enough.

    Any other is plain, unless it is large.
    """
    old, (whole,), operation = call["self"], call.results, call.operation
    if whole.ndim == old.ndim and all(whole.shape[c.dim] == old.shape[c.dim] for c in old.cuts):
        cuts = old.cuts
    elif whole.ndim == old.ndim and all(whole.shape[c.dim] > 1 for c in old.cuts):
        cuts = cut_alike(whole.shape, old.cuts)
    else:
        large = whole.size >= 512
        cuts = recut(whole.shape, range(whole.ndim), call.mesh.size) if large else ()
    if not (cuts and whole.size) or whole.strides != whole.dense(()).strides:
        return lambda x, *args, **kwargs: operation(x._block, *args, **kwargs)
    layout = whole.cut(cuts, call.mesh)
    value = {aten.new_zeros: 0, aten.new_ones: 1}.get(
        operation.overloadpacket, call.get("fill_value")
    )
    return lambda *args, **kwargs: wrap(
        layout.new_block() if value is None else layout.new_block().fill_(value), layout
    )


@rule(aten.is_same_size.default)
def is_same_size(call: Call) -> Run:
    return lambda x, y: x.shape == y.shape


@rule(aten.equal.default)
def equal(call: Call) -> Run:
    return lambda x, y: x.shape == y.shape and bool((x == y).all())


@rule(aten.allclose.default)
def allclose(call: Call) -> Run:
    return lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all())


@rule(aten._local_scalar_dense.default)
def item(call: Call) -> Run:
    return lambda x: gathered(x).item()


@rule(aten.is_pinned.default, aten.record_stream.default)
def of_the_block(call: Call) -> Run:
    return lambda x, *args: call.operation(x._block, *args)
