"""The normal form: a move is a loop nest over an item, and an item is a few runs of scalars."""

import math
from typing import NamedTuple

from .index import IndexTable, Step
from .scalars import BYTE, NUMBERS, Scalar


class Run(NamedTuple):
    """`length` scalars that lie side by side at both ends."""

    src_offset: int
    dst_offset: int
    length: int
    src: Scalar = BYTE
    dst: Scalar = BYTE

    @property
    def src_size(self) -> int:
        return self.length * self.src.size

    @property
    def dst_size(self) -> int:
        return self.length * self.dst.size

    @property
    def converts(self) -> bool:
        """Whether values need more than a byte swap."""
        return self.src[:2] != self.dst[:2] or self.src.kind in NUMBERS

    @property
    def casts(self) -> bool:
        return self.src.kind in NUMBERS

    @property
    def combines(self) -> bool:
        """Whether values are combined with those at the destination."""
        return " " in self.dst.kind

    def reversed(self) -> "Run":
        return Run(self.dst_offset, self.src_offset, self.length, self.dst, self.src)

    def shifted(self, src: int, dst: int) -> "Run":
        return Run(self.src_offset + src, self.dst_offset + dst, self.length, self.src, self.dst)

    def cut(self, start: int, stop: int) -> "Run":
        """The scalars [start, stop)."""
        moved = self.shifted(start * self.src.size, start * self.dst.size)
        return moved._replace(length=stop - start)


Item = tuple[Run, ...]


def item_sizes(item: Item) -> tuple[int, int]:
    """The bytes that an item reads, and those that it writes."""
    return sum(run.src_size for run in item), sum(run.dst_size for run in item)


class Level(NamedTuple):
    """One loop of a nest."""

    turns: int
    src: Step
    dst: Step

    @property
    def strided(self) -> bool:
        return self.src.indices is None and self.dst.indices is None

    def reversed(self) -> "Level":
        return Level(self.turns, self.dst, self.src)


class Move(NamedTuple):
    """An item moved once for each turn of the levels, which go from outermost to innermost.

    A move holds no address. Its slots number the arrays that it is run on.
    """

    src_offset: int
    dst_offset: int
    levels: tuple[Level, ...]
    item: Item
    src_slot: int = 0
    dst_slot: int = 0

    @property
    def items(self) -> int:
        return math.prod(level.turns for level in self.levels)

    @property
    def nbytes(self) -> int:
        """The bytes written."""
        return self.items * sum(run.dst_size for run in self.item)

    def reversed(self) -> "Move":
        levels = tuple(level.reversed() for level in self.levels)
        item = tuple(run.reversed() for run in self.item)
        return Move(self.dst_offset, self.src_offset, levels, item, self.dst_slot, self.src_slot)

    def shifted(self, src: int, dst: int) -> "Move":
        return Move(self.src_offset + src, self.dst_offset + dst, *self[2:])

    def between(self, src_slot: int, dst_slot: int) -> "Move":
        return Move(*self[:4], src_slot, dst_slot)

    def src_bounds(self) -> tuple[int, int]:
        """The first byte read, and one past the last."""
        low = min(run.src_offset for run in self.item)
        high = max(run.src_offset + run.src_size for run in self.item)
        for level in self.levels:
            least, greatest = level.src.bounds(level.turns)
            low, high = low + least, high + greatest
        return self.src_offset + low, self.src_offset + high

    def dst_bounds(self) -> tuple[int, int]:
        """The first byte written, and one past the last."""
        return self.reversed().src_bounds()

    def cut(self, start: int, stop: int, axis: int = 0) -> "Move":
        """The turns [start, stop) of one level. The level is dropped if one turn is left."""
        level = self.levels[axis]
        before, after = self.levels[:axis], self.levels[axis + 1 :]
        if stop - start == 1:
            moved = self.shifted(level.src.offset(start), level.dst.offset(start))
            return moved._replace(levels=before + after)
        src_offset, src = level.src.cut(start, stop)
        dst_offset, dst = level.dst.cut(start, stop)
        levels = (*before, Level(stop - start, src, dst), *after)
        return self.shifted(src_offset, dst_offset)._replace(levels=levels)

    def runs(self) -> list["Move"]:
        """The same work, as one move for each run of the item."""
        return [
            self.shifted(run.src_offset, run.dst_offset)._replace(item=(Run(0, 0, *run[2:]),))
            for run in self.item
        ]

    def tables(self) -> set[IndexTable]:
        steps = (step for level in self.levels for step in (level.src, level.dst))
        return {step.indices.table for step in steps if step.indices is not None}
