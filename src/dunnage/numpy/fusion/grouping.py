"""Which statements share a kernel, and which are recomputed where they are needed.

The statements are visited from the last to the first, so the uses of each result are already known.
A kernel does all its loads for one index before its stores. So its statements may read and write
the same array only at the same index, unless it writes into a new buffer.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..forms import Ints, memory_order
from .dataflow import MOST_SIZE, FlowStep, Read
from .maps import Access, Map, StorageView, access_of, composed, identity, item_size, overlap
from .statements import Base

# Storing an element and loading it again takes about as long as this many instructions.
_STORE_COST = 32
_MOST_TOUCHES, _MOST_CANDIDATES = 24, 12

# For a view of a small part of an array, such as a boundary: a key for the ranks that hold it.
# Statements with different keys do not share a kernel.
WallOf = Callable[[StorageView], object]


@dataclass(eq=False, slots=True)
class StatementGroup:
    """One kernel. `position` counts backwards in time, and `order` has its axes, slowest first."""

    position: int
    shape: Ints
    order: Ints
    reduced: Ints = ()
    wall: object = None
    size: int = 0
    stored: list[FlowStep] = field(default_factory=list)
    # The steps that it computes, each with the index maps at which it is evaluated.
    members: defaultdict[FlowStep, dict[Map, None]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    bases: set[int] = field(default_factory=set)
    # The bases that move to a new buffer here, each with the write that fills most of it.
    moved: dict[int, StorageView] = field(default_factory=dict)


class _Touch(NamedTuple):
    group: StatementGroup
    view: StorageView
    access: Access | None = None


class _Touches(list[_Touch]):
    """A base's later reads, or its later writes.

    Only a few are kept. Those that were dropped belong to groups at positions up to `floor`.
    """

    floor = -1

    def note(self, touch: _Touch) -> None:
        if touch not in self:
            self.append(touch)
        if len(self) > _MOST_TOUCHES:
            self.floor = max(self.floor, self.pop(0).group.position)

    def meeting(self, view: StorageView) -> Iterator[_Touch]:
        return (touch for touch in self if overlap(view, touch.view))


class _Grouping:
    def __init__(self, bases: Sequence[Base], least_moved: int, wall_of: WallOf) -> None:
        self.groups: list[StatementGroup] = []
        self._bases, self._least_moved, self._wall_of = bases, least_moved, wall_of
        self._reads: defaultdict[int, _Touches] = defaultdict(_Touches)
        self._writes: defaultdict[int, _Touches] = defaultdict(_Touches)

    def add(self, step: FlowStep) -> None:
        if step.stored or (step.uses and not self._inline(step)):
            self._store(step)

    def _inline(self, step: FlowStep) -> bool:
        if not step.inner:
            evaluations = sum(math.prod(group.shape) for group, _ in step.uses)
            if (evaluations - step.volume) * (step.cost - 1) > _STORE_COST * step.volume:
                return False
            if any(group.size + len(step.uses) * step.size > MOST_SIZE for group, _ in step.uses):
                return False
        moves = []
        for group, map in step.uses:
            for read in step.reads:
                if self._writes[read.view.base].floor >= group.position:
                    return False
                for write in self._clashes(read, group, map):
                    if write.group is not group or not self._may_move(write.view):
                        return False
                    moves.append(write)
        for write in moves:
            write.group.moved[write.view.base] = write.view
        for group, map in step.uses:
            group.size += 0 if step.inner else step.size
            self._compute(step, group, map)
        return True

    def _clashes(self, read: Read, group: StatementGroup, map: Map) -> Iterator[_Touch]:
        """The later writes that this read would wrongly see if it were made in that group."""
        for write in self._writes[read.view.base]:
            if write.group.position < group.position or not overlap(read.view, write.view):
                continue
            if write.group is not group:
                yield write
            elif read.view.base not in group.moved:
                turn = composed(map, read.turn, group.shape)
                if access_of(read.view, turn, len(group.shape)) != write.access:
                    yield write

    def _may_move(self, write: StorageView) -> bool:
        """Whether the write can go to a new buffer, with the rest of the base copied across, for
        less than a temporary would cost."""
        base, written = self._bases[write.base], math.prod(write.shape) * item_size(write.code)
        free = not base.pinned and base.anchor is not None and min(write.strides, default=0) >= 0
        return free and (written == base.nbytes or 2 * written > base.nbytes >= self._least_moved)

    def _compute(self, step: FlowStep, group: StatementGroup, map: Map) -> None:
        group.members[step][map] = None
        for read in step.reads:
            group.bases.add(read.view.base)
            if read.writer is None:
                self._reads[read.view.base].note(_Touch(group, read.view))
            else:
                read.writer.uses[group, composed(map, read.route, group.shape)] = None

    def _store(self, step: FlowStep) -> None:
        call, target, own = step.call, step.target, identity(step.call.shape)
        # A reduction goes through its operand in memory order, as NumPy's does.
        strides = call.operands[0].strides if call.reduced else target.strides
        order = tuple(axis for axis in memory_order(strides) if call.shape[axis] > 1)
        access = None if call.reduced else access_of(target, own, len(own))
        lowest, touched = (
            self._lowest(step, access),
            {target.base, *(r.view.base for r in step.reads)},
        )
        wall = (
            self._wall_of(target)
            if 2 * call.target.nbytes <= self._bases[target.base].nbytes
            else None
        )
        for group in self.groups[lowest : lowest + _MOST_CANDIDATES]:
            alike = (group.shape, group.order, group.wall) == (call.shape, order, wall)
            sums_agree = not (call.reduced and group.reduced) or call.reduced == group.reduced
            if (
                alike
                and sums_agree
                and group.size + step.size <= MOST_SIZE
                and touched & group.bases
            ):
                break
        else:
            self.groups.append(
                group := StatementGroup(len(self.groups), call.shape, order, wall=wall)
            )
        step.stored, group.reduced = True, group.reduced or call.reduced
        group.size += step.size
        group.stored.append(step)
        group.bases.add(target.base)
        self._compute(step, group, own)
        self._writes[target.base].note(_Touch(group, target, access))
        for user, _ in step.uses:
            if user is not group:
                self._reads[target.base].note(_Touch(user, target))

    def _lowest(self, step: FlowStep, access: Access | None) -> int:
        """The lowest position, and so the latest in time, of a group that may store this step."""
        shape, target, own = step.call.shape, step.target, identity(step.call.shape)
        reads, writes = self._reads[target.base], self._writes[target.base]
        bounds = [reads.floor + 1, writes.floor + 1]
        bounds += (
            group.position + ((group.shape, map) != (shape, own)) for group, map in step.uses
        )
        bounds += (read.group.position + 1 for read in reads.meeting(target))
        later = [(write, access) for write in writes.meeting(target)]
        for read in step.reads:
            writes, loaded = self._writes[read.view.base], access_of(read.view, read.turn, len(own))
            bounds.append(writes.floor + 1)
            later += ((write, loaded) for write in writes.meeting(read.view))
        for write, mine in later:
            in_step = mine is not None and (write.group.shape, write.access) == (shape, mine)
            bounds.append(write.group.position + (not in_step))
        return max(bounds)


def groups_of(
    steps: Sequence[FlowStep], bases: Sequence[Base], least_moved: int, wall_of: WallOf
) -> list[StatementGroup]:
    """The groups, in the order in which they run.

    A base of under `least_moved` bytes moves to a new buffer only if all of it is written.
    """
    grouping = _Grouping(bases, least_moved, wall_of)
    for step in reversed(steps):
        grouping.add(step)
    return grouping.groups[::-1]
