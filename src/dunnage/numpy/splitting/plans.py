"""The plan of a split tape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...layout import Distribution
from ..forms import Form, Ints
from ..fusion import Base, Buffers, Fusion, GpuTarget, HostTarget, Statement
from .aligning import Aligning
from .outlines import Outline, with_exchanges
from .placements import BlockPlacement, Parts
from .reaches import reach_of

_MOST_MARGINS = 1024


class Margins(dict[Distribution, Ints]):
    """The widest margins that each distribution has needed so far.

    New arrays get these, since a later plan would otherwise have to copy them. Cached plans are
    valid until the `generation` changes.
    """

    generation = 0

    def note(self, placement: BlockPlacement) -> None:
        if any(placement.margins):
            old = self.get(placement.distribution, (0,) * len(placement.margins))
            if (new := tuple(map(max, old, placement.margins))) != old:
                if len(self) >= _MOST_MARGINS:
                    del self[next(iter(self))]
                self[placement.distribution], self.generation = new, self.generation + 1

    def widened(self, placement: BlockPlacement) -> BlockPlacement:
        return placement._replace(margins=self.get(placement.distribution, placement.margins))


margins = Margins()


class Setting(NamedTuple):
    """`roots` has each base's form, and its placement if that is already decided.

    A plan for a single `copy` never redistributes its source, since the caller may rely on that.
    """

    parts: Parts
    split_bytes: int
    roots: tuple[tuple[Form, BlockPlacement | None], ...]
    generation: object
    copy: bool


class SplitPlan(Fusion):
    """The bases in `given` already have blocks. Those in `moved` get the placements in `results`,
    and those in `written_bases` get new values or new blocks.

    Once the ranks have loaded the outline, `handle` names their loaded plan.
    """

    def __init__(
        self, statements: Sequence[Statement], bases: Sequence[Base], count: int, setting: Setting
    ) -> None:
        super().__init__(statements, bases, count)
        parts, bases = setting.parts, self._bases
        least_moved = (GpuTarget if parts.has_gpu else HostTarget).least_moved
        aligning = Aligning(setting.roots, parts, setting.split_bytes)
        groups, loops = self._fused(least_moved, aligning.wall_of)
        buffers = Buffers(bases, loops, 0)
        for loop in loops:
            aligning.expect(loop)
        for number, (group, loop) in enumerate(zip(groups, loops, strict=True)):
            list(buffers.placed(number, group.moved, loop))
            aligning.add(loop, list(group.moved), self.last_stored[number], setting.copy)
        self._note_memory(buffers.sizes, parts.script)
        self.given = [n for n, base in enumerate(bases) if base.capacity]
        alive = [n for n in sorted(buffers.words) if bases[n].alive]
        placements = list(map(aligning.placement, range(len(aligning.placements))))
        for placement in placements:
            margins.note(placement)
        placements = [
            p if n in aligning.fixed else margins.widened(p) for n, p in enumerate(placements)
        ]
        tasks = list(with_exchanges(aligning.tasks, placements))
        kept = tuple(aligning.latest[n] for n in alive)
        self.outline = Outline(parts, tasks, placements, tuple(self.given), kept, self.constants)
        self.moved = [(n, at) for at, n in enumerate(alive)]
        self.results = [placements[n] for n in kept]
        stored = {a.base for task in tasks for a in task.loop.accesses[task.loop.loads :]}
        self.written_bases = [
            n for n in alive if aligning.latest[n] in stored or n not in self.given
        ]
        # An access that runs across rows makes the parts keep index lists, which take memory.
        listed = any(
            reach_of(a, task.loop.shape, placements[a.base]) is None
            for task in tasks
            for a in task.loop.accesses
        )
        self.nbytes = 8000 * len(tasks) + listed * (4 << 20)
        self.handle: Any = None
