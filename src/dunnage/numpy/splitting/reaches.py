"""Which points of an array a loop's access reaches, axis by axis."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...layout import Distribution
from ..forms import Ints
from ..fusion import Access, Line, item_size
from .placements import (
    EVERY_PART,
    BlockPlacement,
    Box,
    bounds_of,
    box_of,
    cut_at,
    dense_strides,
    edges_of,
    picked,
)


class Footprint(NamedTuple):
    """The points that an access reaches.

    The index along each of the array's axes is its start, plus its lines evaluated at the loop's
    indices. An extra last axis counts the bytes within an element.
    """

    starts: Ints
    lines: tuple[tuple[Line, ...], ...]
    code: str

    def ends(self, axis: int, starts: Any, stops: Any) -> tuple[Any, Any]:
        """The smallest and the largest index for boxes of the loop, ignoring jumps."""
        low = high = self.starts[axis]
        for n, _, step, _ in self.lines[axis]:
            ends = step * starts[n], step * (stops[n] - 1)
            low, high = low + ends[step < 0], high + ends[step > 0]
        return low, high

    def span(self, axis: int, box: Box) -> range:
        """A range that contains the indices for one box of the loop, and perhaps more."""
        low = high = self.starts[axis]
        for line in self.lines[axis]:
            own = box[line.axis]
            cuts = [own.start, *(at for at, _ in line.jumps if at in own[1:]), own.stop]
            values = [line.at(i) for first, stop in pairwise(cuts) for i in (first, stop - 1)]
            low, high = low + min(values), high + max(values)
        return range(low, high + 1, 1 if self.jumps(axis) else self.step(axis))

    def jumps(self, axis: int) -> list[int]:
        return [by for line in self.lines[axis] for _, by in line.jumps]

    def step(self, axis: int) -> int:
        return abs(self.lines[axis][0].step) if len(self.lines[axis]) == 1 else 1


def reach_of(access: Access, shape: Ints, placement: BlockPlacement) -> Footprint | None:
    """The access's footprint.

    None if a loop's axis runs across the ends of rows, as after `ravel`.
    """
    return _reach_of(access[1:], shape, (*placement.distribution.shape, placement.itemsize))


@lru_cache(maxsize=8192)
def _reach_of(access: tuple[Any, ...], shape: Ints, sizes: Ints) -> Footprint | None:
    (offset, strides, code, jumps), steps = access, dense_strides(sizes, 1)

    def digits(value: int) -> Ints:
        return tuple(value // step % size for step, size in zip(steps, sizes, strict=True))

    lines: list[list[Line]] = [[] for _ in sizes]
    for n, stride in enumerate(strides):
        moved = {axis: count for axis, count in enumerate(digits(abs(stride))) if count}
        own = [(at, by) for axis, at, by in jumps if axis == n]
        if abs(stride) >= steps[0] * sizes[0] or (own and len(moved) != 1):
            return None
        for axis, count in moved.items():
            if any(by % steps[axis] for _, by in own):
                return None
            scaled = tuple((at, by // steps[axis]) for at, by in own)
            lines[axis].append(Line(n, 0, count if stride > 0 else -count, scaled))
    reach, box = Footprint(digits(offset), tuple(map(tuple, lines)), code), tuple(map(range, shape))
    limits = (*sizes[:-1], sizes[-1] - item_size(code) + 1)
    spans = (reach.span(axis, box) for axis in range(len(sizes)))
    inside = all(s.start >= 0 and s.stop <= n for s, n in zip(spans, limits, strict=True))
    return reach if inside else None


@lru_cache(maxsize=8192)
def share_for(reach: Footprint, shape: Ints, distribution: Distribution) -> Distribution | None:
    """Distribute the loop's indices, each to the part that owns the point that it reaches."""
    edges: dict[int, Sequence[int]] = {}
    places = {}
    for axis, own in edges_of(distribution).items():
        start = reach.starts[axis]
        if not reach.lines[axis]:
            places[axis] = np.searchsorted(own, start, "right") - 1
            continue
        n, _, step, jumps = max(reach.lines[axis], key=lambda line: abs(line.step))
        if step < 0 or n in edges or (jumps and (step, shape[n]) != (1, own[-1])):
            return None
        inner = np.clip(-((start * (not jumps) - np.array(own[1:-1])) // step), 0, shape[n])
        edges[n] = (0, *inner.tolist(), shape[n])
    return cut_at(shape, edges, picked(distribution, places))


def covered_axes(reach: Footprint | None, shape: Ints, sizes: Ints) -> dict[int, int] | None:
    """The array's axis for each of the loop's, if the access visits each point once, in order."""
    if reach is None or any(reach.starts) or reach.lines[-1]:
        return None
    axes = {}
    for axis, size in enumerate(sizes):
        if size > 1:
            lines = reach.lines[axis]
            if len(lines) != 1 or lines[0][2:] != (1, ()) or shape[lines[0].axis] != size:
                return None
            axes[lines[0].axis] = axis
    return axes


def _wrap_offset(reach: Footprint, axis: int, length: int, needed: Any, block: Any) -> Any:
    """The multiple of `length` that brings a roll's unwrapped indices nearest to the block."""
    distance = block[0] + block[1] - 1 - needed[0] - needed[1]
    return (distance + length) // (2 * length) * length if reach.jumps(axis) else 0


@lru_cache(maxsize=8192)
def margins_for(reach: Footprint, share: Distribution, distribution: Distribution) -> Ints | None:
    """How far any part reaches beyond its block. None if ghosts cannot supply the access."""
    margins = [0] * len(distribution.shape)
    if distribution.owners[0] == EVERY_PART:
        return tuple(margins)
    parts, starts, stops = bounds_of(share)
    busy = (starts < stops).all(axis=0)
    owners, firsts, ends = bounds_of(distribution)
    blocks = np.searchsorted(owners, parts[busy]).clip(0, len(owners) - 1)
    if (owners[blocks] != parts[busy]).any():
        return None
    for axis in distribution.axes:
        length, block = distribution.shape[axis], (firsts[axis, blocks], ends[axis, blocks])
        if any(by % length for by in reach.jumps(axis)):
            return None
        low, high = reach.ends(axis, starts[:, busy], stops[:, busy])
        turns = _wrap_offset(reach, axis, length, (low, high), block)
        margins[axis] = int(
            np.max([block[0] - low - turns, high + turns + 1 - block[1]], initial=0)
        )
    return tuple(margins)


@lru_cache(maxsize=8192)
def localised(
    reach: Footprint, box: Box, placement: BlockPlacement, part: int
) -> tuple[Access, Box]:
    """For a box of the loop: the access within a part's block and margins, and its points."""
    distribution, frame = placement.distribution, placement.frame(part)
    block = box_of(distribution, part)
    assert frame is not None
    assert block is not None
    frame += (range(placement.itemsize),)
    ends = [b.start for b in box], [b.stop for b in box]
    offset, strides, jumps, points = 0, [0] * len(box), list[tuple[int, int, int]](), []
    for axis, stride in enumerate(dense_strides(list(map(len, frame)), 1)):
        index, lines = reach.starts[axis], reach.lines[axis]
        if axis in distribution.axes:
            low, high = reach.ends(axis, *ends)
            own = block[axis].start, block[axis].stop
            turns = _wrap_offset(reach, axis, distribution.shape[axis], (low, high), own)
            index, lines = index + turns, tuple(line._replace(jumps=()) for line in lines)
            points.append(range(low + turns, high + turns + 1, reach.step(axis)))
        else:
            points.append(reach.span(axis, box))
        for line in lines:
            span = box[line.axis]
            index += line.at(span.start)
            strides[line.axis] += line.step * stride
            jumps += (
                (line.axis, at - span.start, by * stride) for at, by in line.jumps if at in span[1:]
            )
        offset += (index - frame[axis].start) * stride
    return Access(0, offset, tuple(strides), reach.code, tuple(sorted(jumps))), tuple(points[:-1])
