"""The one registered operation that moves blocks between ranks, and its transpose, which sums."""

import array
import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...memory import never_compile, torch_stream, view_of
from ...routes import Operator, OperatorRequest, linear_part, settings_text
from ..internals import (
    CannotTrace,
    is_being_traced,
    is_in_checkpoint,
    keep_in_order,
    may_break_graph,
)
from ..operations import library
from .cuts import Cut, Cuts, Ints, NoRuleError, local_shape
from .histories import SCHEMA, as_arguments, evaluated
from .meshes import WRAP, BlockTransfer, RankMesh, meshes

Local = Callable[[Tensor], Tensor]
# These are called with a mesh whenever it exchanges anything.
on_exchange: list[Callable[[RankMesh], object]] = []
# An operator's settings with no boundary rule, stagger or wire type.
NO_SETTINGS = "none,none||"


def registered(
    name: str, schema: str, function: Callable[..., Any], fake: Any
) -> Callable[..., Any]:
    """Register a collective operation. The compiler must keep each call, in order, on all ranks."""
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    operation = getattr(torch.ops.dunnage, name).default
    library.impl(name, function, "CompositeExplicitAutograd")
    never_compile(function.__code__)
    torch.library.register_fake(operation, fake, lib=library)
    keep_in_order(operation)
    return lambda x, *rest: (operation if is_being_traced(x) else function)(x, *rest)


def run_operator(
    operator: Operator, x: Tensor, result: Tensor, axis: int, settings: str, transposed: bool
) -> None:
    source, target, ordinal = x.data_ptr(), result.data_ptr(), x.get_device()
    places = (ordinal, source & 15, target & 15) if ordinal >= 0 else None
    operator.run(
        (transposed, x.shape, x.stride(), result.stride(), x.dtype, places, axis, settings),
        array.array("q", (source, target)).tobytes(),
        torch_stream(ordinal) if places else None,
        lambda: OperatorRequest(
            transposed, view_of(x).bare(), view_of(result).bare(), axis, settings
        ),
    )


def registered_exchange(
    name: str, arguments: str, function: Callable[..., Tensor], fake: Any
) -> Callable[..., Tensor]:
    """Register an operation on a block, a mesh and those arguments, which gives a tensor.

    `function` also gets the running operation's history, which stays in a compiled graph.
    """

    def run(x: Tensor, mesh: int, history: int, stamps: Any, multiples: Any, *rest: Any) -> Tensor:
        return function(x, meshes[mesh], evaluated(history, stamps, multiples), *rest)

    def traced(x: Tensor, *rest: Any) -> Any:
        # A compiled backward pass cannot repeat an exchange, so the checkpoint must stay outside.
        if is_in_checkpoint() and may_break_graph():
            raise CannotTrace("an exchange between ranks inside a checkpoint")
        return fake(x, *rest[4:])

    call = registered(name, f"(Tensor x, int mesh, {SCHEMA}, {arguments}) -> Tensor", run, traced)
    return lambda x, mesh, *rest: call(
        x, mesh.number, *as_arguments(mesh.history or 0, mesh.stamps), *rest
    )


@lru_cache(maxsize=2048)
def _parsed(plan: str) -> list[Any]:
    transfer, *rest = json.loads(plan)
    return [json.dumps(transfer), *rest]


def _new(x: Tensor, shape: Sequence[int], order: Sequence[int], *_: object) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _moved(
    x: Tensor, mesh: RankMesh, history: int, shape: Sequence[int], order: Sequence[int], plan: str
) -> Tensor:
    transfer, axis, settings, transposed, have, want = _parsed(plan)
    result = _new(x, shape, order)
    for listener in on_exchange:
        listener(mesh)
    x = x.resolve_conj().resolve_neg() if x.is_complex() or x.is_neg() else x
    source, target = (
        x if have is None else x.reshape(have),
        result if want is None else result.view(want),
    )
    (operator := mesh.operator(transfer)).runner.links.set_salt(history)
    run_operator(operator, source, target, axis, settings, transposed)
    return result


_call = registered_exchange("moved", "SymInt[] shape, int[] order, str plan", _moved, _new)


def _is_virtual(cut: Cut, cuts: Cuts, shape: Ints) -> bool:
    """Whether a cut only says which places hold anything. It then gets an axis of length 1."""
    if cut.dim is None:
        return True
    return cut.period == 1 and (shape[cut.dim] > 1 or [c.dim for c in cuts].count(cut.dim) > 1)


def _factored(shape: Ints, sides: tuple[Cuts, Cuts]) -> tuple[list[int], list[list[Any]]]:
    """A finer shape, in which each cut has an axis to itself, and each side's axes and spans."""
    real = [
        [(n, c) for n, c in enumerate(cuts) if not _is_virtual(c, cuts, shape)] for cuts in sides
    ]
    first = min((cut.dim for side in real for _, cut in side), default=0)
    sizes: list[int] = []
    placed: list[list[Any]] = [[None] * len(cuts) for cuts in sides]
    for dim in range(max(len(shape), 1)):
        for side, cuts in enumerate(sides if dim == first else ()):
            for n, cut in enumerate(cuts):
                if _is_virtual(cut, cuts, shape):
                    placed[side][n] = len(sizes), cut.spans
                    sizes.append(1)
        here = [(side, n, cut) for side, own in enumerate(real) for n, cut in own if cut.dim == dim]
        periods = sorted({*shape[dim : dim + 1], *(cut.period for *_, cut in here)}, reverse=True)
        for period, grain in zip(periods, [*periods[1:], 1], strict=False):
            for side, n, cut in (each for each in here if each[2].period == period):
                if any(end % grain for span in cut.spans for end in span):
                    raise NoRuleError
                placed[side][n] = len(sizes), [(a // grain, b // grain) for a, b in cut.spans]
            if period % grain:
                raise NoRuleError
            sizes.append(period // grain)
    return sizes, placed


def mover(
    mesh: RankMesh,
    shape: Ints,
    order: Ints,
    have: Cuts,
    want: Cuts,
    fill: Any = None,
    *,
    back: bool = False,
) -> Local:
    """A function from this rank's block in `have` to its block in `want`, in that memory `order`.

    With `back` it is the transpose: each point gets the sum over the ranks that wanted it.
    """
    sizes, sides = _factored(shape, (have, want))
    axes = [axis for side in sides for axis, _ in side]
    first, stop = min(axes), max(axes) + 1
    have_, want_ = ([(axis - first, spans) for axis, spans in side] for side in sides)
    transfer = BlockTransfer(sizes[first:stop], have_, want_, WRAP if fill == WRAP else "")
    settings = settings_text(None if fill == WRAP else fill, (), None, stop - first)
    shapes: list[Any] = [local_shape(shape, cuts, mesh.rank) for cuts in (have, want)]
    finer: list[Any] = [
        (*sizes[:first], *map(len, each.box(mesh.rank)), *sizes[stop:])
        for each in transfer.distributions(mesh.size)
    ]
    finer = [None if own == coarse else own for own, coarse in zip(finer, shapes, strict=True)]
    ends = finer[:: -1 if back else 1]
    plan = json.dumps([transfer, first, linear_part(settings) if back else settings, back, *ends])
    result = shapes[not back]
    return lambda x: _call(x, mesh, result, order, plan)


def slicer(shape: Ints, cuts: Cuts, spans: Sequence[tuple[int, int]]) -> Local:
    """A function from a whole tensor to one rank's block, which for simple cuts is a view."""
    steps = [
        (c.dim, c.period, *span) for c, span in zip(cuts, spans, strict=True) if c.dim is not None
    ]
    steps.sort(key=lambda step: -step[1])

    def block(x: Tensor) -> Tensor:
        for dim, period, start, stop in steps:
            if x.shape[dim] == period:
                x = x.narrow(dim, start, stop - start)
            else:
                turns = x.unflatten(dim, (x.shape[dim] // period, period))
                x = turns.narrow(dim + 1, start, stop - start).flatten(dim, dim + 1)
        return x

    return block
