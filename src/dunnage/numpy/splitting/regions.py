"""The bytes that a part needs from other parts' blocks: as boxes if possible, otherwise as runs."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ...layout import BYTE, Layout, Level, Move, Run, Step, normalise, place_blocks
from ..forms import Ints, memory_order
from ..fusion import Access, Line, item_size
from .placements import BlockPlacement, Box, bounds_of, box_of, dense_strides, edges_of
from .reaches import Footprint

_ONE_BYTE = Layout([Move(0, 0, (), (Run(0, 0, 1, BYTE, BYTE),))], 1)


class Strided(NamedTuple):
    """A box of items of `size` bytes."""

    offset: int
    shape: Ints
    strides: Ints
    size: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.size

    def share(self, number: int, count: int) -> "Strided":
        shape = self.shape
        axis = max(range(len(shape)), key=lambda n: min(shape[n], 4 * count))
        start, stop = (shape[axis] * n // count for n in (number, number + 1))
        shape = (*shape[:axis], stop - start, *shape[axis + 1 :])
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape)

    def move_to(self, other: "Strided") -> Move:
        steps = (map(Step, each.strides) for each in (self, other))
        levels = tuple(map(Level, self.shape, *steps))
        return normalise(Move(self.offset, other.offset, levels, (Run(0, 0, self.size),)))

    def layout(self) -> Layout:
        message = self._replace(offset=0, strides=dense_strides(self.shape, self.size))
        return Layout([self.move_to(message)], self.nbytes)


class Runs:
    """Runs of bytes, with their offsets and lengths."""

    def __init__(self, offsets: Any, lengths: Any) -> None:
        self.offsets, self.lengths, self.nbytes = offsets, lengths, int(lengths.sum())

    def share(self, number: int, count: int) -> "Runs":
        ends = self.lengths.cumsum()
        first, stop = (
            self.nbytes * n // count & -16 if n < count else self.nbytes
            for n in (number, number + 1)
        )
        starts, stops = np.clip([ends - self.lengths, ends], first, stop)
        kept = starts < stops
        return Runs((self.offsets + starts - ends + self.lengths)[kept], (stops - starts)[kept])

    def layout(self) -> Layout:
        positions = self.lengths.cumsum() - self.lengths
        moves = place_blocks(_ONE_BYTE, 1, self.lengths, self.offsets, positions)
        return Layout(moves, self.nbytes)


Region = Strided | Runs
# An owner, a region of its block, and the place of the same bytes on the part that needs them.
Piece = tuple[int, Region, Region]


def is_separable(reach: Footprint | None, placement: BlockPlacement) -> bool:
    """Whether the loop's indices that reach each block form boxes."""
    return reach is not None and all(len(reach.lines[n]) < 2 for n in placement.distribution.axes)


def _stretches(
    reach: Footprint, axis: int, span: range, placement: BlockPlacement
) -> Iterator[range]:
    """The ranges of a loop's axis that contain no jump and no change of owner."""
    edges, at = edges_of(placement.distribution), span.start
    lines = [(n, line) for n, own in enumerate(reach.lines) for line in own if line.axis == axis]
    while at < span.stop:
        stop = min([span.stop, *(i for _, line in lines for i, _ in line.jumps if i > at)])
        for n, line in lines:
            if n in edges:
                index = (reach.starts[n] + line.at(at)) % edges[n][-1]
                place = bisect_right(edges[n], index)
                room = edges[n][place] - 1 - index if line.step > 0 else index - edges[n][place - 1]
                stop = min(stop, at + 1 + room // abs(line.step))
        yield range(at, at := stop)


def boxes(reach: Footprint, box: Box, placement: BlockPlacement, here: Strided) -> Iterator[Piece]:
    """The pieces of a separable access. `here` has the local offset and strides of the box."""
    distribution, sizes = (
        placement.distribution,
        (*placement.distribution.shape, placement.itemsize),
    )
    moving = {line.axis for lines in reach.lines for line in lines}
    # Along an axis on which neither side has a stride, one index is enough.
    box = tuple(b if n in moving or here.strides[n] else b[:1] for n, b in enumerate(box))
    for part in product(*(_stretches(reach, n, span, placement) for n, span in enumerate(box))):
        indices = [
            (start + sum(line.at(part[line.axis].start) for line in lines)) % size
            for start, lines, size in zip(reach.starts, reach.lines, sizes, strict=True)
        ]
        place = [bisect_right(e, indices[n]) - 1 for n, e in edges_of(distribution).items()]
        owner = distribution.owners[distribution.number(place)]
        frame = (*(placement.frame(owner) or ()), range(placement.itemsize))
        offset, strides = 0, [0] * len(box)
        for n, stride in enumerate(dense_strides(list(map(len, frame)), 1)):
            offset += (indices[n] - frame[n].start) * stride
            for line in reach.lines[n]:
                strides[line.axis] += line.step * stride
        own = sum((p.start - b.start) * s for p, b, s in zip(part, box, here.strides, strict=True))
        order = [n for n in memory_order(here.strides) if len(part[n]) > 1]
        shape = tuple(len(part[n]) for n in order) or (1,)
        theirs, ours = (
            Strided(start, shape, tuple(steps[n] for n in order) or (0,), here.size)
            for start, steps in ((offset, strides), (here.offset + own, here.strides))
        )
        yield owner, theirs, ours


def packed(access: Access, box: Box) -> Strided:
    """A dense buffer for an access's elements, in their memory order, without broadcast repeats."""
    jumping = {jump[0] for jump in access.jumps}
    axes = [n for n in memory_order(access.strides) if access.strides[n] or n in jumping]
    size = item_size(access.code)
    strides = dict(zip(axes, dense_strides([len(box[n]) for n in axes], size), strict=True))
    shape = tuple(len(span) if n in strides else 1 for n, span in enumerate(box))
    return Strided(0, shape, tuple(strides.get(n, 0) for n in range(len(box))), size)


def runs(access: Access, box: Box, placement: BlockPlacement) -> Iterator[Piece]:
    """The pieces of any access, as runs of bytes to or from its `packed` buffer."""
    here, length = packed(access, box), item_size(access.code)
    starts = np.array([access.offset])
    for n in reversed(memory_order(here.strides)):
        span, stride = box[n][: here.shape[n]], access.strides[n]
        jumps = [(at, by) for axis, at, by in access.jumps if axis == n]
        if len(starts) == 1 and stride == length and not jumps:
            starts, length = starts + span.start * stride, length * len(span)
        else:
            indices = np.arange(span.start, span.stop)
            steps = indices * stride + sum((indices >= at) * by for at, by in jumps)
            starts = np.add.outer(steps, starts).ravel()
    starts, lengths = _cut_at_edges(starts, length, placement)
    (owners, offsets), positions = located(starts, placement), lengths.cumsum() - lengths
    for owner, chosen in by_owner(owners):
        own = lengths[chosen]
        yield owner, Runs(offsets[chosen], own), Runs(positions[chosen], own)


def _cut_at_edges(starts: Any, length: int, placement: BlockPlacement) -> tuple[Any, Any]:
    distribution = placement.distribution
    if not distribution.axes:
        return starts, np.full(len(starts), length)
    axis = max(distribution.axes)
    stride = dense_strides(distribution.shape, placement.itemsize)[axis]
    edges = np.unique(edges_of(distribution)[axis]) * stride
    # Number the intervals between edges consecutively through the whole array.
    period, count = edges[-1], len(edges) - 1
    first, last = (
        at // period * count + np.searchsorted(edges, at % period, "right") - 1
        for at in (starts, starts + length - 1)
    )
    repeats = last - first + 1
    numbers = np.arange(repeats.sum()) + np.repeat(last + 1 - repeats.cumsum(), repeats)
    starts, (rows, places) = np.repeat(starts, repeats), np.divmod(numbers, count)
    lows = np.maximum(starts, rows * period + edges[places])
    return lows, np.minimum(starts + length, rows * period + edges[places + 1]) - lows


def located(offsets: Any, placement: BlockPlacement) -> tuple[Any, Any]:
    """For each byte offset in an array: its owner, and its offset in that owner's buffer."""
    distribution, margins = placement.distribution, placement.margins
    owners, starts, stops = bounds_of(distribution)
    if not distribution.axes:
        return np.full(len(offsets), owners[0]), offsets
    steps, last = dense_strides(distribution.shape, placement.itemsize), max(distribution.axes)
    indices, rest = [], offsets
    for step in steps[: last + 1]:
        indices.append(index := rest // step)
        rest = rest - index * step
    blocks: Any = 0
    for axis, edges in edges_of(distribution).items():
        blocks = blocks * (len(edges) - 1) + np.searchsorted(edges[1:], indices[axis], "right")
    local: Any = 0
    for axis, index in enumerate(indices):
        lengths, firsts = (
            stops[axis] - starts[axis] + 2 * margins[axis],
            starts[axis] - margins[axis],
        )
        local = local * lengths[blocks] + index - firsts[blocks]
    return owners[blocks], local * steps[last] + rest


def by_owner(owners: Any) -> Iterator[tuple[int, Any]]:
    """Each distinct owner, with the positions at which it occurs in `owners`."""
    # NumPy uses a radix sort for narrow integer types.
    order = np.argsort(owners.astype(np.min_scalar_type(owners.max(initial=0))), kind="stable")
    counts = np.bincount(owners)
    ends = counts.cumsum()
    for owner in np.flatnonzero(counts).tolist():
        yield owner, order[ends[owner] - counts[owner] : ends[owner]]


def ghosts(points: Box, known: list[Box], placement: BlockPlacement, part: int) -> Iterator[Piece]:
    """The pieces for the points that lie in the margins and in no `known` box.

    Adds them to `known`.
    """
    block, frame = box_of(placement.distribution, part), placement.frame(part)
    assert block is not None
    assert frame is not None
    wanted = [points]
    for other in (block, *known):
        wanted = [rest for box in wanted for rest in _without(box, other)]
    known += wanted
    strides = dense_strides(list(map(len, frame)), placement.itemsize)
    for box in wanted:
        lines = tuple((Line(n, 0, span.step),) for n, span in enumerate(box))
        reach = Footprint((*(span.start for span in box), 0), (*lines, ()), "")
        offset = sum((b.start - f.start) * s for b, f, s in zip(box, frame, strides, strict=True))
        steps = tuple(span.step * stride for span, stride in zip(box, strides, strict=True))
        here = Strided(offset, (), steps, placement.itemsize)
        yield from boxes(reach, tuple(range(len(span)) for span in box), placement, here)


def _without(box: Box, other: Sequence[range]) -> Iterator[Box]:
    cuts = []
    for own, theirs in zip(box, other, strict=True):
        first, stop = (
            max(0, -((own.start - at) // own.step)) for at in (theirs.start, theirs.stop)
        )
        common = own[first:stop]
        if not common or any(point not in theirs for point in common[:2]):
            yield box
            return
        cuts.append((own[:first], common, own[stop:]))
    for axis, (before, _, after) in enumerate(cuts):
        for side in filter(None, (before, after)):
            yield (*(common for _, common, _ in cuts[:axis]), side, *box[axis + 1 :])
