"""Rules that label dimensions, as `einsum` does, and run on blocks cut at the same places."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..calls import Call, Run
from ..cuts import Cuts, NoRuleError, local_shape, recut
from ..layouts import TensorLayout

# A label for each dimension. None marks one that is needed whole, or that is only broadcast.
Labels = Sequence[Hashable]
_SIGNATURE = re.compile(r"(\.\.\.)?[A-Za-z]*")


def broadcast(
    layout: TensorLayout, shape: Sequence[int], labels: Labels | None = None
) -> list[Hashable]:
    """The labels of an operand broadcast to `shape`, whose `labels` default to 0, 1, 2..."""
    own, extra = range(len(shape)) if labels is None else labels, len(shape) - layout.ndim
    return [
        own[dim + extra] if n == shape[dim + extra] else None for dim, n in enumerate(layout.shape)
    ]


def but(ndim: int, *dims: int) -> list[Hashable]:
    """Labels for all dimensions but these."""
    whole = {dim % max(ndim, 1) for dim in dims}
    return [None if dim in whole else dim for dim in range(ndim)]


def is_cut(x: TensorLayout, dim: int) -> bool:
    return any(cut.dim == dim % x.ndim for cut in x.cuts)


def _relabelled(cuts: Cuts, source: Labels, target: Labels) -> Cuts:
    return tuple(
        cut._replace(dim=target.index(source[cut.dim]))
        if source[cut.dim] in target
        else cut.dropped()
        for cut in cuts
    )


def _lead(
    call: Call, operands: list[tuple[TensorLayout, Labels]], fixed: bool
) -> tuple[Cuts, Labels]:
    """The cuts of the largest split operand, or the `fixed` first one, and its labels."""
    split = [each for each in operands if each[0].cuts]
    layout, labels = operands[0] if fixed else max(split, key=lambda each: each[0].size)
    free = [dim for dim, label in enumerate(labels) if label is not None]
    if layout.cuts and all(cut.dim in free for cut in layout.cuts):
        return layout.cuts, labels
    if fixed:
        raise NoRuleError
    if not any(layout.shape[dim] > 1 for dim in free):
        layout, labels = max(operands, key=lambda each: each[0].size)
        free = [dim for dim, label in enumerate(labels) if label is not None]
    return recut(layout.shape, free, call.mesh.size, layout.cuts), labels


def labelled(
    call: Call,
    inputs: Mapping[str, Any],
    outputs: Sequence[Labels | None],
    local: Callable[..., Any] | None = None,
) -> Run:
    """`inputs` has each tensor's labels by its name, or for a list of tensors a list of those.

    A result that lacks a split label is summed over it. An operation that writes its first argument
    has no `outputs`. `local` runs on the blocks, in place of the operation.
    """
    if call.tensors().keys() - inputs.keys() or not all(
        x.size for x in call.results if x is not None
    ):
        raise NoRuleError
    listed = {n: x if type(x) is not TensorLayout else [x] for n, x in call.tensors().items()}
    labels = {
        n: inputs[n] if type(x) is not TensorLayout else [inputs[n]]
        for n, x in call.tensors().items()
    }
    operands = [pair for n in listed for pair in zip(listed[n], labels[n], strict=True)]
    cuts, lead = _lead(call, operands, not outputs)
    takers: dict[str, Any] = {}
    for name, given in call.tensors().items():
        own = [
            _taker(call, x, _relabelled(cuts, lead, its))
            for x, its in zip(listed[name], labels[name], strict=True)
        ]
        takers[name] = own[0] if type(given) is TensorLayout else _for_each(own)
    by_place = [takers.get(name) for name in call.names[: len(call.args)]]
    by_name = {name: takers[name] for name in call.kwargs if takers.get(name)}
    results = [
        None if x is None or its is None else _relabelled(cuts, lead, its)
        for x, its in zip(call.results, outputs, strict=False)
    ]
    makers = [None if each is None else call.maker(n, each) for n, each in enumerate(results)]
    operation, rank = local or call.operation, call.mesh.rank
    # Many kernels refuse an empty block.
    shape = next(x.shape for x, its in operands if its is lead)
    idle, wholes = 0 in local_shape(shape, cuts, rank), call.results
    several = len(call.operation._schema.returns) > 1

    def run(*args: Any, **kwargs: Any) -> Any:
        blocks = [x if take is None else take(x) for take, x in zip(by_place, args, strict=True)]
        for name, take in by_name.items():
            kwargs[name] = take(kwargs[name])
        if not idle:
            made = operation(*blocks, **kwargs)
        elif makers:
            made = [
                None if c is None else x.cut(c, call.mesh).new_block().zero_()
                for x, c in zip(wholes, results, strict=True)
            ]
            made = made if several else made[0]
        if not makers:
            return args[0]
        if not several:
            return makers[0] and makers[0](made)
        return tuple(
            None if make is None or x is None else make(x)
            for make, x in zip(makers, made, strict=True)
        )

    return run


def _taker(call: Call, layout: TensorLayout, cuts: Cuts) -> Any:
    """None for a plain tensor that is needed whole."""
    return (
        None
        if layout.mesh is None and all(c.dim is None for c in cuts)
        else call.taker(layout, cuts)
    )


def _for_each(takers: list[Any]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    return lambda xs: [x if take is None else take(x) for take, x in zip(takers, xs, strict=True)]


def along(call: Call, *dims: int) -> Run:
    """A rule for an operation that needs `dims` whole, and whose tensors match in the others."""
    ndim = call.results[0].ndim
    labels = but(ndim, *dims)
    inputs = {}
    for name, x in call.tensors().items():
        if type(x) is not TensorLayout or x.ndim != ndim:
            raise NoRuleError
        if any(
            label is not None and n != call.results[0].shape[label]
            for n, label in zip(x.shape, labels, strict=True)
        ):
            raise NoRuleError
        inputs[name] = labels
    return labelled(call, inputs, [labels] * len(call.results))


def by_signature(text: str) -> Callable[[Call], Run]:
    sides = [side.split(",") for side in text.replace(" ", "").split("->")]
    if len(sides) != 2 or not all(_SIGNATURE.fullmatch(each) for side in sides for each in side):
        raise ValueError(f"a signature looks like '...ij,jK->...iK', not like {text!r}")

    def labels(term: str, layout: TensorLayout) -> list[Hashable]:
        letters = term.removeprefix("...")
        leading = layout.ndim - len(letters)
        if leading < 0 or (leading and letters == term):
            raise ValueError(f"{term!r} in the rule {text!r} does not fit the shape {layout.shape}")
        return [*range(-leading, 0), *(None if each.isupper() else each for each in letters)]

    def rule(call: Call) -> Run:
        tensors, (ins, outs) = call.tensors(), sides
        if (
            len(tensors) != len(ins)
            or len(call.results) != len(outs)
            or list in map(type, tensors.values())
        ):
            raise ValueError(f"the rule {text!r} does not fit the tensors of {call.operation}")
        inputs = {
            name: labels(term, x) for term, (name, x) in zip(ins, tensors.items(), strict=True)
        }
        lengths: dict[Hashable, int] = {}
        for name, x in tensors.items():
            for label, n in zip(inputs[name], x.shape, strict=True):
                lengths[label] = max(n, lengths.get(label, 1))
        for name, x in tensors.items():
            inputs[name] = [
                each if n == lengths[each] else None
                for each, n in zip(inputs[name], x.shape, strict=True)
            ]
        return labelled(call, inputs, list(map(labels, outs, call.results)))

    return rule
