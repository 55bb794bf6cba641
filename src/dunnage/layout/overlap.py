"""Exact tests of whether layouts name a byte twice."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .index import Integers, Step
from .layouts import Layout

# Past these, two layouts are taken to overlap, which costs a temporary but is never wrong.
_SOLVER_WORK: Any = 100_000
_LISTED_RUNS = 1 << 24
_PAIRS = 4096


class _Region(NamedTuple):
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

    def without(self, loop: tuple[int, Step]) -> "_Region":
        at = self.loops.index(loop)
        return self._replace(loops=self.loops[:at] + self.loops[at + 1 :])

    def starts(self) -> Integers:
        starts = np.array([self.offset])
        for turns, step in self.loops:
            starts = np.add.outer(starts, step.offsets(turns)).ravel()
        return starts


def _regions(layout: Layout, offset: int = 0) -> list[_Region]:
    return [
        _Region(
            offset + move.src_offset + run.src_offset,
            run.src_size,
            tuple((level.turns, level.src) for level in move.levels),
        )
        for move in layout.moves
        for run in move.item
    ]


def _span(regions: list[_Region]) -> int:
    bounds = [region.bounds() for region in regions]
    return max(high for _, high in bounds) - min(low for low, _ in bounds)


def _clusters(regions: list[_Region]) -> list[list[_Region]]:
    """The regions, in groups whose address bounds do not meet."""
    clusters: list[list[_Region]] = []
    end = 0
    for (low, high), region in sorted(((r.bounds(), r) for r in regions), key=lambda p: p[0]):
        if not clusters or low >= end:
            clusters.append([])
            end = high
        clusters[-1].append(region)
        end = max(end, high)
    return clusters


def _edges(regions: list[_Region]) -> tuple[Integers, Integers]:
    """Where the runs start, and where they end, each in rising order."""
    starts = [region.starts() for region in regions]
    ends = [start + region.size for start, region in zip(starts, regions, strict=True)]
    return np.sort(np.concatenate(starts)), np.sort(np.concatenate(ends))


def repeats_a_byte(layout: Layout) -> bool:
    """Whether the layout names some byte twice."""
    pending = _clusters(_regions(layout))
    while pending:
        regions = pending.pop()
        if len(regions) == 1 and not regions[0].loops:
            continue
        # A loop that all regions share, and that steps past all of them, adds no overlap.
        for loop in sorted(regions[0].loops, key=lambda loop: -loop[1].gap()):
            if all(loop in region.loops for region in regions):
                inner = [region.without(loop) for region in regions]
                if loop[1].gap() >= _span(inner):
                    pending += _clusters(inner)
                    break
        else:
            if sum(region.runs * region.size for region in regions) > _span(regions):
                return True
            starts, ends = _edges(regions)
            if np.any(starts[1:] < ends[:-1]):
                return True
    return False


def share_a_byte(first: Layout, second: Layout, distance: int) -> bool:
    """Whether two layouts meet, when the second one's array starts `distance` bytes later."""
    ours, theirs = _regions(first), _regions(second, distance)
    if not ours or not theirs:
        return False
    strided = all(step.indices is None for r in ours + theirs for _, step in r.loops)
    if strided and len(ours) * len(theirs) <= _PAIRS:
        return any(_strided_regions_meet(one, other) for one in ours for other in theirs)
    if sum(region.runs for region in ours + theirs) > _LISTED_RUNS:
        return True
    other_starts, other_ends = _edges(theirs)
    # Of the runs that start before one of ours ends, some must not have ended when it starts.
    for region in ours:
        starts = region.starts()
        begun = np.searchsorted(other_starts, starts + region.size, side="left")
        if np.any(begun > np.searchsorted(other_ends, starts, side="right")):
            return True
    return False


def _strided_regions_meet(first: _Region, second: _Region) -> bool:
    origin = 1 - min(first.bounds()[0], second.bounds()[0])
    arrays = []
    for region in (first, second):
        # NumPy's solver reads only these numbers, never the memory.
        interface = {
            "version": 3,
            "typestr": "|u1",
            "data": (origin + region.offset, True),
            "shape": (*(turns for turns, _ in region.loops), region.size),
            "strides": (*(step.stride for _, step in region.loops), 1),
        }
        arrays.append(np.asarray(SimpleNamespace(__array_interface__=interface)))
    try:
        return bool(np.shares_memory(arrays[0], arrays[1], max_work=_SOLVER_WORK))
    except np.exceptions.TooHardError:
        return True
