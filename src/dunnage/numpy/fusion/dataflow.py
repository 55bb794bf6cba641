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

# A kernel's size is its instructions, and this much for each array and constant.
LEAF_SIZE, MOST_SIZE = 3, 1200
# Older writes to a base are simply stored, so that the analysis takes linear time.
_MOST_OPEN_WRITES = 8


@dataclass(eq=False, slots=True)
class Read:
    """`turn` leads from the statement's indices to the view's, and `route` to those of the step
    that computes these very elements, if there is such a `writer`."""

    view: StorageView
    turn: Map
    writer: "FlowStep | None" = None
    route: Map = ()


@dataclass(eq=False, slots=True)
class FlowStep:
    """A statement. Each operand is a read, or the number of a constant's first word.

    An `inner` step has one reader, and belongs to that one's expression. `cost` and `size` include
    its own inner steps. It is computed in each of its `uses`: a group, at a map of that one's
    indices.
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
    """Their constants lie one after another from word 0 on.

    A fill or a copy of `least_cut` bytes or more skips the part that is overwritten next.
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
        if large and (walls := _walls(writes[0], step)):
            steps[(at := steps.index(writes[0])) : at + 1] = writes[:] = walls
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


def _walls(old: FlowStep, new: FlowStep) -> list[FlowStep]:
    """What is left of a fill or a copy around the box that a later step writes."""
    plain = old.call.name == "cast" and old.call.turn is None and not (old.stored or old.readers)
    box = located(new.target, old.target) if plain else None
    if box is None or any(line.step != 1 for line in box) or any(r.writer for r in old.reads):
        return []
    inside = [range(line.start, line.start + new.call.shape[line.axis]) for line in box]
    whole, walls = list(map(range, old.call.shape)), []
    for axis, span in enumerate(inside):
        for side in filter(None, (range(span.start), whole[axis][span.stop :])):
            part = [*inside[:axis], side, *whole[axis + 1 :]]
            call = replace(old.call, shape=tuple(map(len, part)))
            operands = [
                Read(cut(x.view, part), identity(call.shape)) if isinstance(x, Read) else x
                for x in old.operands
            ]
            walls.append(FlowStep(old.number, call, cut(old.target, part), operands))
    return walls


def _note_write(step: FlowStep, writes: list[FlowStep], base: Base) -> None:
    """A write that is covered before anything has read it from memory need never be stored."""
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
