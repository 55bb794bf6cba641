"""One part's share of an outline: its pieces of the loops, and what it needs from other parts."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...memory import Gpu, buffer_size
from ..fusion import Access, Base, Buffers, FusedLoop, Program, StorageView, target_for
from .outlines import BUFFERED, DIRECT, GHOSTS, Outline, Task
from .placements import Box, box_of
from .reaches import localised, reach_of
from .regions import Piece, Region, Strided, boxes, ghosts, is_separable, packed, runs


class End(NamedTuple):
    part: int
    base: int
    region: Region


# A source and a target.
Transfer = tuple[End, End]


class PartProgram:
    """Task n has three stages: the exchange before it (3n), its loop (3n + 1), and the exchange
    after it (3n + 2).

    The constructor lists the `transfers` that this part asks for, by stage. Once the other parts'
    requests are known too, `finish` assigns buffers and chooses kernels.
    """

    def __init__(self, outline: Outline, part: int, gpu: Gpu | None) -> None:
        self.part, self._outline, self._target = part, outline, target_for(gpu)
        self._sizes = [placement.nbytes(part) for placement in outline.placements]
        self.transfers: defaultdict[int, list[Transfer]] = defaultdict(list)
        self._loops: dict[int, tuple[FusedLoop, dict[int, StorageView]]] = {}
        self._ghosts: defaultdict[tuple[int, int], list[Box]] = defaultdict(list)
        for number, task in enumerate(outline.tasks):
            box = box_of(task.share, part)
            if box is not None and all(box):
                self._add(number, task, box)

    def _add(self, number: int, task: Task, box: Box) -> None:
        loop, accesses = task.loop, list[Access]()
        for n, (access, way) in enumerate(zip(loop.accesses, task.ways, strict=True)):
            stage = 3 * task.fetched if n < loop.loads else 3 * number + 2
            if way < BUFFERED:
                accesses.append(
                    self._within_block(access, task, box, stage if way == GHOSTS else None)
                )
                continue
            here, base = packed(access, box), len(self._sizes)
            if way == DIRECT:
                base, offset, strides, *_ = self._within_block(loop.accesses[1], task, box, None)
                here = here._replace(offset=offset, strides=strides)
            else:
                self._sizes.append(here.nbytes)
            for owner, theirs, ours in self._pieces(access, task, box, here):
                ends = End(owner, access.base, theirs), End(self.part, base, ours)
                self.transfers[stage].append(ends if n < loop.loads else ends[::-1])
            accesses.append(Access(base, 0, here.strides, access.code))
        if DIRECT not in task.ways:
            # A part's sums start at the beginning of its own block of the partial results.
            for n in range(-len(loop.sums), 0):
                accesses[n] = accesses[n]._replace(offset=0)
            own = loop._replace(shape=tuple(map(len, box)), accesses=tuple(accesses))
            stores = (a for a in reversed(accesses[loop.loads :]) if a.base in task.moved)
            self._loops[3 * number + 1] = (
                _squeezed(own),
                {a.base: _forward_view(a, own) for a in stores},
            )

    def _within_block(self, access: Access, task: Task, box: Box, stage: int | None) -> Access:
        placement = self._outline.placements[access.base]
        reach = reach_of(access, task.loop.shape, placement)
        local, points = localised(reach, box, placement, self.part)
        if stage is not None:
            known = self._ghosts[stage, access.base]
            self.transfers[stage] += (
                (End(owner, access.base, theirs), End(self.part, access.base, ours))
                for owner, theirs, ours in ghosts(points, known, placement, self.part)
            )
        return local._replace(base=access.base)

    def _pieces(self, access: Access, task: Task, box: Box, here: Strided) -> Iterator[Piece]:
        placement = self._outline.placements[access.base]
        reach = reach_of(access, task.loop.shape, placement)
        if reach is not None and is_separable(reach, placement):
            pieces = boxes(reach, box, placement, here)
        else:
            pieces = runs(access, box, placement)
        # A replicated operand is read from this part's own copy.
        return ((owner if owner >= 0 else self.part, *regions) for owner, *regions in pieces)  # type: ignore[misc]

    def finish(self, exchanged: dict[int, set[int]]) -> None:
        """`exchanged` has the bases that each exchange touches on this part.

        The words are the constants, the addresses of the `given` bases, and those of new buffers of
        `sizes` bytes. `words` has each base's word, for each exchange and after the last stage.
        """
        outline, sizes = self._outline, self._sizes
        given, kept = ({n for n in each if sizes[n]} for each in (outline.given, outline.kept))
        pinned = self.part == outline.parts.script
        bases = [
            Base(size, buffer_size(size) * (n in given), 0, n in kept, pinned and n in given)
            for n, size in enumerate(sizes)
        ]
        stages = dict(self._loops)
        for stage, touched in {**exchanged, 3 * len(outline.tasks): kept}.items():
            accesses = tuple(Access(base, 0, (), "") for base in sorted(touched))
            stages[stage] = FusedLoop((), (), (), accesses, ()), {}
        order = sorted(stages)
        buffers = Buffers(bases, [stages[stage][0] for stage in order], outline.constants)
        self.words: dict[int, dict[int, int]] = {}
        self.launches: dict[int, list[Any]] = {}
        for number, stage in enumerate(order):
            loop, moved = stages[stage]
            own = self.launches.setdefault(stage, []) if stage in self._loops else []
            for each in buffers.placed(number, moved, loop):
                if stage in self._loops:
                    own += self._target.lowered(each, buffers.scratch)
                else:
                    pairs = zip(loop.accesses, each.accesses, strict=True)
                    self.words[stage] = {base.base: word.base for base, word in pairs}
        self.given, self.sizes, self.nbytes = given, buffers.sizes, sizes
        del self._loops, self._ghosts, self.transfers

    def program(self, stages: tuple[int, ...]) -> Program:
        return self._target.program([each for stage in stages for each in self.launches[stage]])


def _squeezed(loop: FusedLoop) -> FusedLoop:
    """The loop without its axes of length 1, except that a sum keeps one reduced axis."""
    axes = [axis for axis, length in enumerate(loop.shape) if length > 1]
    if loop.sums and not any(loop.reduced[axis] for axis in axes):
        axes.insert(0, loop.reduced.index(True))
    return loop.with_axes(axes).merged()


def _forward_view(store: Access, loop: FusedLoop) -> StorageView:
    pairs = list(zip(loop.shape, store.strides, strict=True))
    offset = store.offset + sum(min(stride, 0) * (length - 1) for length, stride in pairs)
    return StorageView(store.base, offset, loop.shape, tuple(abs(s) for _, s in pairs), store.code)
