"""Regions: the bytes that a layout names, in no order, and groups of them that might overlap."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from .index import Integers, Step
from .layouts import Layout

T = TypeVar("T")

# Up to this many pairs, testing them all is quicker than splitting the group further.
_FEW_PAIRS = 4


class Region(NamedTuple):
    """A run of bytes under some loops."""

    offset: int
    size: int
    loops: tuple[tuple[int, Step], ...]

    @property
    def runs(self) -> int:
        return math.prod(turns for turns, _ in self.loops)

    def bounds(self) -> tuple[int, int]:
        spans = [step.bounds(turns) for turns, step in self.loops]
        return (
            self.offset + sum(low for low, _ in spans),
            self.offset + self.size + sum(high for _, high in spans),
        )

    def without(self, loop: tuple[int, Step]) -> "Region":
        at = self.loops.index(loop)
        return self._replace(loops=self.loops[:at] + self.loops[at + 1 :])

    def starts(self) -> Integers:
        starts = np.array([self.offset])
        for turns, step in self.loops:
            starts = np.add.outer(starts, step.offsets(turns)).ravel()
        return starts


def regions_of(layout: Layout, offset: int = 0) -> list[Region]:
    return [
        Region(
            offset + move.src_offset + run.src_offset,
            run.src_size,
            tuple((level.turns, level.src) for level in move.levels),
        )
        for move in layout.moves
        for run in move.item
    ]


def clusters(things: Iterable[T], bounds: Callable[[T], tuple[int, int]]) -> list[list[T]]:
    """Group the things so that the address ranges of different groups do not overlap."""
    groups: list[list[T]] = []
    end = 0
    for (low, high), thing in sorted(((bounds(t), t) for t in things), key=lambda pair: pair[0]):
        if not groups or low >= end:
            groups.append([])
            end = high
        groups[-1].append(thing)
        end = max(end, high)
    return groups


class _Residue(NamedTuple):
    """A region modulo some strides. Two regions can overlap only if their residues do."""

    shape: Region
    region: Region
    side: int

    def bounds(self) -> tuple[int, int]:
        return self.shape.bounds()

    def modulo(self, period: int) -> list["_Residue"]:
        """One residue, two if it wraps around, or none if it is wider than the period."""
        loops = tuple(loop for loop in self.shape.loops if loop[1].stride % period)
        shape = self.shape._replace(loops=loops)
        low, high = shape.bounds()
        starts = range(low // period * period, high, period) if high - low <= period else ()
        return [self._replace(shape=shape._replace(offset=shape.offset - at)) for at in starts]


def candidate_groups(
    ours: Iterable[Region], theirs: Iterable[Region]
) -> Iterator[tuple[list[Region], list[Region]]]:
    """Pairs of groups, one from each side. Any two regions that overlap are in some pair.

    The columns of an array all span the same addresses, but modulo the row they lie apart.
    """
    both = [_Residue(r, r, side) for side, own in enumerate((ours, theirs)) for r in set(own)]
    pending = clusters(both, _Residue.bounds)
    while pending:
        group = pending.pop()
        first, second = _sides(group)
        if not (first and second):
            continue
        period = _usual_period(group)
        if not period or len(first) * len(second) <= _FEW_PAIRS:
            yield first, second
            continue
        folded = [(residue, residue.modulo(period)) for residue in group]
        wide = _sides(residue for residue, parts in folded if not parts)
        yield from (pair for pair in ((wide[0], second), (first, wide[1])) if all(pair))
        pending += clusters((part for _, parts in folded for part in parts), _Residue.bounds)


def interleaved(owners: Mapping[int, Iterable[Region]]) -> list[list[int]]:
    """Groups of owners, such that any two whose regions overlap are together in some group."""
    residues = [_Residue(region, region, n) for n, own in owners.items() for region in own]
    period = _usual_period(residues)
    folded = [residue.modulo(period) if period else [] for residue in residues]
    if not all(folded):
        return [list(owners)]
    groups = clusters((part for parts in folded for part in parts), _Residue.bounds)
    return list(map(list, {tuple(sorted({part.side for part in group})) for group in groups}))


def _usual_period(group: Iterable[_Residue]) -> int:
    strides = Counter(
        max(abs(step.stride) for _, step in r.shape.loops) for r in group if r.shape.loops
    )
    return strides.most_common(1)[0][0] if strides else 0


def _sides(residues: Iterable[_Residue]) -> tuple[list[Region], list[Region]]:
    sides: tuple[set[Region], set[Region]] = (set(), set())
    for residue in residues:
        sides[residue.side].add(residue.region)
    return list(sides[0]), list(sides[1])
