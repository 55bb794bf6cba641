"""Which statement's results each operand reads, and which results must reach memory."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...expressions import cost_of
from ..forms import CODES
from .maps import Map, StorageView, composed, cut, identity, located, overlap
from .statements import Base, ElementCall, Statement

# A kernel's size is its number of instructions, plus LEAF_SIZE for each array and constant.
LEAF_SIZE, MOST_SIZE = 3, 1200
# Only a base's latest writes are tracked, to keep the analysis linear. Older ones are stored.
_MOST_OPEN_WRITES = 8


@dataclass(eq=False, slots=True)
class Read:
    """An array operand. `turn` maps the statement's indices to the view's.

    If one earlier step computes exactly these elements, it is the `writer`, and `route` maps the
    statement's indices to the writer's.
    """

    view: StorageView
    turn: Map
    writer: "FlowStep | None" = None
    route: Map = ()


@dataclass(eq=False, slots=True)
class FlowStep:
    """A statement. Each operand is a read, or the number of a constant's first word.

    An `inner` step has one reader, and becomes part of that reader's expression. `cost` and `size`
    include a step's own inner steps. `uses` lists where its results are needed: each is a group,
    and a map from that group's indices.
    """

    number: int
    call: ElementCall
    target: StorageView
    operands: list[Read | int]
    stored: bool = False
    inner: bool = False
    cost: int = 0
    size: int = 0
    readers: set[tuple["FlowStep", Map]] = field(default_factory=set)
    uses: dict[tuple[Any, Map], None] = field(default_factory=dict)

    @property
    def reads(self) -> list[Read]:
        return [operand for operand in self.operands if isinstance(operand, Read)]

    @property
    def volume(self) -> int:
        return math.prod(self.call.shape)


def steps_of(
    statements: Sequence[Statement], bases: Sequence[Base], least_cut: int
) -> list[FlowStep]:
    """The statements' constants are consecutive, starting at word 0.

    In a base of `least_cut` bytes or more, a fill or a copy skips the part that is overwritten
    next.
    """
    steps: list[FlowStep] = []
    first_word = 0
    open_writes: defaultdict[int, list[FlowStep]] = defaultdict(list)
    for number, (call, *places) in enumerate(statements):
        numbers = iter(places[::2])
        offsets = (at + (bases[n].anchor or 0) for n, at in zip(*[iter(places)] * 2, strict=True))
        target = StorageView(
            next(numbers), next(offsets), call.shape, call.strides, CODES[call.target.dtype]
        )
        step = FlowStep(number, call, target, [])
        for operand in call.operands:
            if operand.stored_as is None:
                step.operands.append(first_word)
                first_word += operand.words
                continue
            view = StorageView(
                next(numbers), next(offsets), call.shape, operand.strides, operand.stored_as
            )
            step.operands.append(read := Read(view, call.turn or identity(call.shape)))
            _find_writer(step, read, open_writes[view.base])
        writes = open_writes[target.base]
        large = len(writes) == 1 and 2 * call.target.nbytes > bases[target.base].nbytes >= least_cut
        if large and (uncovered := _uncovered_parts(writes[0], step)):
            steps[(at := steps.index(writes[0])) : at + 1] = writes[:] = uncovered
        _note_write(step, writes, bases[target.base])
        steps.append(step)
    for base, writes in open_writes.items():
        for step in writes if bases[base].alive else ():
            step.stored = True
    for step in steps:
        _measure(step)
    return steps


def _find_writer(step: FlowStep, read: Read, writes: list[FlowStep]) -> None:
    latest = True
    for write in reversed(writes):
        route = None if write.call.reduced else located(read.view, write.target)
        if route is not None and latest:
            read.writer, read.route = write, composed(read.turn, route, step.call.shape)
            write.readers.add((step, read.route))
        elif route is not None or overlap(read.view, write.target):
            write.stored, latest = True, False
        if route is not None:
            return


def _uncovered_parts(old: FlowStep, new: FlowStep) -> list[FlowStep]:
    """Steps for the parts of a fill or a copy that lie outside the box that `new` overwrites."""
    plain = old.call.name == "cast" and old.call.turn is None and not (old.stored or old.readers)
    box = located(new.target, old.target) if plain else None
    if box is None or any(line.step != 1 for line in box) or any(r.writer for r in old.reads):
        return []
    inside = [range(line.start, line.start + new.call.shape[line.axis]) for line in box]
    whole, uncovered = list(map(range, old.call.shape)), []
    for axis, span in enumerate(inside):
        for side in filter(None, (range(span.start), whole[axis][span.stop :])):
            part = [*inside[:axis], side, *whole[axis + 1 :]]
            call = replace(old.call, shape=tuple(map(len, part)))
            operands = [
                Read(cut(x.view, part), identity(call.shape)) if isinstance(x, Read) else x
                for x in old.operands
            ]
            uncovered.append(FlowStep(old.number, call, cut(old.target, part), operands))
    return uncovered


def _note_write(step: FlowStep, writes: list[FlowStep], base: Base) -> None:
    """A write need not be stored if it is overwritten before anything reads it from memory."""
    if step.call.target.nbytes == base.nbytes:
        writes.clear()
    writes[:] = [old for old in writes if located(old.target, step.target) is None]
    writes.append(step)
    if len(writes) > _MOST_OPEN_WRITES:
        writes.pop(0).stored = True


def _measure(step: FlowStep) -> None:
    step.cost = step.size = cost_of(step.call.name, step.call.operands[-1].code[0])
    for operand in step.operands:
        writer = operand.writer if isinstance(operand, Read) else None
        if writer is not None and writer.inner:
            step.cost, step.size = step.cost + writer.cost, step.size + writer.size
        else:
            step.cost, step.size = step.cost + isinstance(operand, Read), step.size + LEAF_SIZE
    if len(step.readers) == 1 and not step.stored:
        ((reader, _),) = step.readers
        step.stored = step.size > MOST_SIZE // 2
        step.inner = not step.stored and reader.volume <= step.volume
