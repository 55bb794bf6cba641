"""Exact tests of whether layouts name a byte twice."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from .index import Integers
from .layouts import Layout
from .regions import Region, candidate_groups, clusters, interleaved, regions_of

# Past these limits, two layouts are assumed to overlap. That costs a temporary, but is safe.
_SOLVER_WORK: Any = 100_000
_LISTED_RUNS = 1 << 24
_MOST_PAIRS = 4096
# Listing this many runs takes as long as solving for one pair of regions.
_RUNS_PER_PAIR = 256

# A layout, and the address of its array.
Placed = tuple[Layout, int]


def _span(regions: list[Region]) -> int:
    bounds = [region.bounds() for region in regions]
    return max(high for _, high in bounds) - min(low for low, _ in bounds)


def _edges(regions: list[Region]) -> tuple[Integers, Integers]:
    """Where the runs start, and where they end, each in rising order."""
    starts = [region.starts() for region in regions]
    ends = [start + region.size for start, region in zip(starts, regions, strict=True)]
    return np.sort(np.concatenate(starts)), np.sort(np.concatenate(ends))


def _are_strided(regions: list[Region]) -> bool:
    return all(step.indices is None for region in regions for _, step in region.loops)


def repeats_a_byte(layout: Layout) -> bool:
    """Whether the layout names some byte twice."""
    pending = clusters(regions_of(layout), Region.bounds)
    while pending:
        regions = pending.pop()
        if len(regions) == 1 and not regions[0].loops:
            continue
        # A loop that all regions share, and that steps past all of them, adds no overlap.
        for loop in sorted(regions[0].loops, key=lambda loop: -loop[1].gap()):
            if all(loop in region.loops for region in regions):
                inner = [region.without(loop) for region in regions]
                if loop[1].gap() >= _span(inner):
                    pending += clusters(inner, Region.bounds)
                    break
        else:
            if sum(region.runs * region.size for region in regions) > _span(regions):
                return True
            long = sum(region.runs for region in regions) > _RUNS_PER_PAIR * len(regions)
            if long and len(regions) > 1 and _are_strided(regions):
                halves = regions[: len(regions) // 2], regions[len(regions) // 2 :]
                meet = _regions_meet(*halves)
                if meet:
                    return True
                if meet is not None:
                    pending += (group for half in halves for group in clusters(half, Region.bounds))
                    continue
            starts, ends = _edges(regions)
            if np.any(starts[1:] < ends[:-1]):
                return True
    return False


def share_a_byte(first: Layout, second: Layout, distance: int) -> bool:
    """Whether two layouts overlap, when the second one's array starts `distance` bytes later."""
    return sets_meet([(first, 0)], [(second, distance)])


def sets_meet(first: Sequence[Placed], second: Sequence[Placed]) -> bool:
    """Whether any layout of the first set overlaps any of the second."""
    ours, theirs = ([r for placed in side for r in regions_of(*placed)] for side in (first, second))
    return _regions_meet(ours, theirs) is not False


def first_meeting(layouts: Sequence[Placed]) -> tuple[int, int] | None:
    """The indices of two layouts that share a byte, or None if no two do."""

    def bounds(number: int) -> tuple[int, int]:
        (low, high), address = layouts[number][0].bounds, layouts[number][1]
        return address + low, address + high

    pending = [
        group
        for near in clusters(range(len(layouts)), bounds)
        if len(near) > 1
        for group in interleaved({n: regions_of(*layouts[n]) for n in near})
    ]
    while pending:
        numbers = pending.pop()
        if len(numbers) > 1:
            ours, theirs = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
            if sets_meet([layouts[n] for n in ours], others := [layouts[n] for n in theirs]):
                for m in (m for m in ours if sets_meet([layouts[m]], others)):
                    for n in (n for n in theirs if sets_meet([layouts[m]], [layouts[n]])):
                        return min(m, n), max(m, n)
            pending += (ours, theirs)
    return None


def _regions_meet(ours: list[Region], theirs: list[Region]) -> bool | None:
    """Whether the two sides overlap, or None if finding out would take too long."""
    answer: bool | None = False
    for first, second in candidate_groups(ours, theirs):
        pairs, runs = len(first) * len(second), sum(region.runs for region in first + second)
        meets: list[bool | None] = [None]
        if _are_strided(first + second) and pairs <= max(_MOST_PAIRS, len(first), len(second)):
            meets = [_strided_regions_meet(one, other) for one in first for other in second]
        elif runs <= _LISTED_RUNS:
            meets = [_listed_regions_meet(first, second)]
        if any(meets):
            return True
        answer = None if None in meets else answer
    return answer


def _listed_regions_meet(ours: list[Region], theirs: list[Region]) -> bool:
    other_starts, other_ends = _edges(theirs)
    # One of our runs overlaps theirs if more of them start before its end than end by its start.
    for region in ours:
        starts = region.starts()
        begun = np.searchsorted(other_starts, starts + region.size, side="left")
        if np.any(begun > np.searchsorted(other_ends, starts, side="right")):
            return True
    return False


def _strided_regions_meet(first: Region, second: Region) -> bool | None:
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
        return None
