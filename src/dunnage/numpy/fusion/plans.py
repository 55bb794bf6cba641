"""The kernels for the first statements of a tape. A loop's later passes find them in the cache."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol, TypeVar

from ...memory import Gpu
from ...packing import recall, remember
from .buffers import Buffers
from .dataflow import steps_of
from .gpu import GpuTarget
from .grouping import StatementGroup, WallOf, groups_of
from .host import HostTarget
from .loops import FusedLoop, TooLargeError, loop_of
from .statements import Base, Statement

# Fusing may take this much more memory than running the statements one by one.
_ALLOWANCE = 64 << 20
# A larger plan is charged only this size, since the cache would not keep it otherwise.
_MOST_BYTES = 8 << 20

# Takes a plan's words, and returns a function that runs the plan. After Ctrl-C, calling that
# function again finishes the run.
Program = Callable[[bytes], Callable[[], None]]

F = TypeVar("F", bound="Fusion")


class Target(Protocol):
    least_moved: int

    def lowered(self, loop: FusedLoop, scratch: Callable[[int], int]) -> list[Any]: ...

    def program(self, launches: Sequence[Any]) -> Program: ...


def target_for(gpu: Gpu | None) -> Target:
    return HostTarget() if gpu is None else GpuTarget(gpu)


class Fusion:
    """The loops for the first `count` statements, whose constants take `constants` words.

    Afterwards, the bases in `ended` leave the tape. The `rest` of the statements use those in
    `kept`. For each of these, `shifts` says how far its anchor moves, `written` whether the rest
    write to it, and `fixed` whether one of them writes more than half of it.
    """

    nbytes: int
    # The bases that are alive afterwards, each with the index of the memory that it then has.
    moved: list[tuple[int, int]]

    def __init__(self, statements: Sequence[Statement], bases: Sequence[Base], count: int) -> None:
        self.count, self.repeated = count, False
        self._renumber(statements[count:], bases)
        self._statements, later = statements[:count], set(self.kept)
        self.ended = [n for n, base in enumerate(bases) if base.alive and n not in later]
        self._bases = [b._replace(alive=True) if n in later else b for n, b in enumerate(bases)]
        self.constants = sum(x.words for call, *_ in self._statements for x in call.operands)

    def _fused(
        self, least_moved: int, wall_of: WallOf = lambda view: None
    ) -> tuple[list[StatementGroup], list[FusedLoop]]:
        steps = steps_of(self._statements, self._bases, least_moved)
        groups = groups_of(steps, self._bases, least_moved, wall_of)
        self.last_stored = [group.stored[0].number for group in groups]
        return groups, list(map(loop_of, groups))

    def _note_memory(self, sizes: Sequence[int], blocks: int = 1) -> None:
        """Decide whether the plan is `wasteful`.

        The new buffers have `sizes` bytes, and each is split into this many `blocks`.
        """
        given = sum(base.nbytes for base in self._bases if base.capacity)
        least = max(_live_bytes(self._statements, self._bases))
        self.wasteful = given + sum(sizes) > least + least // 16 + _ALLOWANCE * blocks

    def _renumber(self, statements: Sequence[Statement], bases: Sequence[Base]) -> None:
        """Renumber the remaining statements, as if they had been recorded on a new tape."""
        self.rest: list[Statement] = []
        shifts, numbers, written, fixed = dict[int, int](), dict[int, int](), set(), set()
        for call, *places in statements:
            written.add(places[0])
            if 2 * call.target.nbytes > bases[places[0]].nbytes:
                fixed.add(places[0])
            for at in range(0, len(places), 2):
                shift = shifts.setdefault(base := places[at], places[at + 1])
                places[at : at + 2] = numbers.setdefault(base, len(numbers)), places[at + 1] - shift
            self.rest.append((call, *places))
        self.kept, self.shifts = list(shifts), list(shifts.values())
        self.written, self.fixed = ([n in each for n in shifts] for each in (written, fixed))


class FusionPlan(Fusion):
    """The kernels for one device.

    Its words are the constants, the addresses of the `given` bases, and those of new buffers of
    `sizes` bytes. If a base is floating (its anchor is None), the anchor is added to its address.
    `moved` has indices into the given buffers followed by the new ones.
    """

    def __init__(
        self, statements: Sequence[Statement], bases: Sequence[Base], count: int, gpu: Gpu | None
    ) -> None:
        super().__init__(statements, bases, count)
        self._target = target = target_for(gpu)
        self.given = [(n, base.anchor is None) for n, base in enumerate(bases) if base.capacity]
        groups, loops = self._fused(target.least_moved)
        loops = [loop.merged() for loop in loops]
        # Whether these graphs were planned before, so that only shapes and offsets are new.
        graphs = (FusionPlan, *(loop.nodes for loop in loops))
        self.seen_before = bool(recall(graphs) or not remember(graphs, True))
        buffers = Buffers(self._bases, loops, self.constants)
        self._launches: list[list[Any]] = []
        self._programs: dict[int, Program] = {}
        for number, (group, loop) in enumerate(zip(groups, loops, strict=True)):
            placed = buffers.placed(number, group.moved, loop)
            launches = [each for part in placed for each in target.lowered(part, buffers.scratch)]
            self._launches.append(launches)
        self.sizes = buffers.sizes
        self.nbytes = sum(2000 + 16 * len(each.table) for own in self._launches for each in own)
        words = buffers.words.items()
        self.moved = [(n, word - self.constants) for n, word in words if self._bases[n].alive]
        self._note_memory(self.sizes)

    @cached_property
    def program(self) -> Program:
        return self._target.program([each for launches in self._launches for each in launches])

    def part(self, number: int) -> Program:
        """For a profile: one group's kernels alone."""
        if number not in self._programs:
            self._programs[number] = self._target.program(self._launches[number])
        return self._programs[number]


def _live_bytes(statements: Sequence[Statement], bases: Sequence[Base]) -> list[int]:
    """The memory that must be live before each statement, during it, and after the last."""
    first = {n: 0 for n, base in enumerate(bases) if base.capacity}
    last = dict.fromkeys(first, 0)
    for number, statement in enumerate(statements):
        for base in statement[1::2]:
            first.setdefault(base, 2 * number + 1)
            last[base] = 2 * number + 1
    changes = [0] * (2 * len(statements) + 2)
    for n, start in first.items():
        changes[start] += bases[n].nbytes
        changes[-1 if bases[n].alive else last[n] + 1] -= bases[n].nbytes
    return list(accumulate(changes))[:-1]


def _best_cut(statements: Sequence[Statement], bases: Sequence[Base], most: int) -> int:
    """Cut where the least memory is live. In a loop, that is the same line on every pass.

    Cutting well before the end also lets the later statements show which results are never read.
    """
    live = _live_bytes(statements, bases)
    return min(range(max(1, 3 * most // 4), most // 4, -1), key=lambda count: live[2 * count])


def plan_for(
    statements: tuple[Statement, ...],
    states: tuple[Any, ...],
    most: int,
    kind: Callable[..., F],
    setting: Hashable,
    cut: int | None = None,
) -> F:
    """A plan for all statements if there are at most `most`, or else for about half that many.

    It covers fewer if they would need too much memory or too large a kernel, and never more than
    `cut`. Each state is a Base's fields, or just its size. `kind` makes the plan, and is also
    passed `setting`.
    """
    key = (statements, states, most, setting, cut)
    plan: F | None = recall(key)
    if plan is not None:
        plan.repeated = True
        return plan
    bases = [Base(state) if type(state) is int else Base(*state) for state in states]
    count = len(statements) if len(statements) <= most else _best_cut(statements, bases, most)
    count = min(count, cut or count)
    while True:
        try:
            plan = kind(statements, bases, count, setting)
            if count <= 1 or not plan.wasteful:
                return remember(
                    key, plan, nbytes=min(plan.nbytes + 300 * len(statements), _MOST_BYTES)
                )
        except TooLargeError:
            if count == 1:
                raise
        count = _best_cut(statements, bases, count)
