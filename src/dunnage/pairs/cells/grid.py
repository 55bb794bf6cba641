"""A grid of cells that are at least as wide as the cutoff plus the skin, stored as a hash table.

The table has about as many buckets as there are bodies, however large the box is. The cells of a
row along the first axis have consecutive buckets. If the whole grid fits, the rows follow one
another; otherwise each row's start is hashed. Two neighbouring rows may then share buckets, so each
body carries a tag that says which row it is in.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...kernel import Kernel, Pointer, Type, Value, f64, i32, i64, u64, words_of

# Cells are made a little wider, so that rounding cannot put two neighbours two cells apart. That
# holds up to _FARTHEST cells from the origin.
MARGIN, _FARTHEST = 1 + 2.0**-10, 2.0**41
# An open axis wraps around too, after _OPEN_CELLS cells.
_OPEN_CELLS, _MOST_CELLS = 1 << 31, 1 << 30
_TAG_BITS = 6
_HASHES = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F)
_AXIS_WORDS = 4
GRID_WORDS = 3 * _AXIS_WORDS + 2


class CellLayout(NamedTuple):
    """What the kernels specialise on. `narrow` is for a periodic axis of under three cells."""

    periodic: tuple[bool, ...]
    narrow: bool


class CellGrid:
    """A grid for `count` bodies. `extents` is how far they spread along each open axis."""

    def __init__(
        self, reach: float, box: Sequence[float | None], extents: Sequence[float], count: int
    ) -> None:
        size = reach * MARGIN
        cells = [_OPEN_CELLS if length is None else _cells_in(length, size) for length in box]
        spans = [
            n if length else int(min(extent / size, _MOST_CELLS)) + 2
            for n, length, extent in zip(cells, box, extents, strict=True)
        ]
        dense = math.prod(spans) <= 2 * count + 64
        bits = max(_TAG_BITS, ((math.prod(spans) if dense else count) - 1).bit_length())
        strides = [math.prod(spans[:axis]) << (64 - bits) for axis in (1, 2)] if dense else _HASHES
        self.buckets, words = 1 << bits, list[int]()
        for n, length, stride in zip(cells, box, (0, *strides), strict=False):
            signed = (stride + (1 << 63)) % (1 << 64) - (1 << 63)
            words += (n, signed, *words_of(n / length if length else 1 / size, length or 0))
        self.words = (*words, *[0] * (3 * _AXIS_WORDS - len(words)), bits, *words_of(size))
        self.layout = CellLayout(tuple(length is not None for length in box), min(cells) < 3)


def _cells_in(length: float, size: float) -> int:
    cells = max(1, int(min(length / size, _MOST_CELLS)))
    # Otherwise the cells on either side of the periodic boundary could share a tag or a bucket.
    while cells > 3 and cells % (1 << _TAG_BITS) in (1, 2):
        cells -= 1
    return cells


class CellRun(NamedTuple):
    """Sorted bodies that may be near a target. Adding `shifts` brings the target beside them."""

    start: Value
    stop: Value
    tag: Value
    shifts: list[Value]


class Cells:
    """A CellGrid as a kernel sees it."""

    def __init__(self, k: Kernel, words: Pointer, layout: CellLayout) -> None:
        self._k, self.layout = k, layout
        axes = [words + _AXIS_WORDS * axis for axis in range(len(layout.periodic))]
        self._counts, self._strides = ([axis[n] for axis in axes] for n in (0, 1))
        self._scales, self.lengths = ([axis[n].bits_as(f64) for axis in axes] for n in (2, 3))
        self._bits, self.reach = words[GRID_WORDS - 2], words[GRID_WORDS - 1].bits_as(f64)

    def wrapped(self, position: Sequence[Value]) -> list[Value]:
        return [
            (-(x.to(f64) / length).floor()).multiply_add(length, x.to(f64)).to(x.type)
            if ring
            else x
            for x, length, ring in zip(position, self.lengths, self.layout.periodic, strict=True)
        ]

    def nearest(self, difference: Value, axis: int) -> Value:
        if not self.layout.periodic[axis]:
            return difference
        length = self.lengths[axis].to(difference.type.scalar)
        return (-(difference * (1.0 / length)).rint()).multiply_add(length, difference)

    def cell(self, wrapped: Sequence[Value]) -> list[Value]:
        cell = []
        for x, scale, n, ring in zip(
            wrapped, self._scales, self._counts, self.layout.periodic, strict=True
        ):
            number = (x.to(f64) * scale).maximum(-_FARTHEST).minimum(_FARTHEST).floor().to(i64)
            cell.append(number.maximum(0).minimum(n - 1) if ring else number & (_OPEN_CELLS - 1))
        return cell

    def row(self, cell: Sequence[Value]) -> tuple[Value, Value]:
        """The first bucket and the tag of a row, from its place along the later axes."""
        mixed, tag = self._k.constant(0), self._k.constant(0)
        for number, stride in zip(cell, self._strides[1:], strict=True):
            mixed, tag = mixed + number * stride, tag << _TAG_BITS | number & ((1 << _TAG_BITS) - 1)
        return (mixed.to(u64) >> (64 - self._bits).to(u64)).to(i64), tag.to(i32)

    def bucket(self, row: Value, number: Value) -> Value:
        return (row + number) & ((1 << self._bits) - 1)

    def _cells_around(self, cell: Sequence[Value], axis: int) -> tuple[Value, Value]:
        """The cells to visit along an axis, before they are wrapped."""
        n = self._counts[axis]
        first = (n < 3).select(0, cell[axis] - 1)
        return first, first + n.minimum(3)

    def _wrap_cell(self, number: Value, axis: int, real: Type) -> tuple[Value, Value]:
        turns = (number < 0).to(i64) - (number >= self._counts[axis]).to(i64)
        return number + turns * self._counts[axis], (turns.to(f64) * self.lengths[axis]).to(real)

    def _rows(
        self, cell: Sequence[Value], axis: int, real: Type
    ) -> Iterator[list[tuple[Value, Value]]]:
        if not axis:
            yield []
            return
        for number in self._k.range(*self._cells_around(cell, axis)):
            for lower in self._rows(cell, axis - 1, real):
                yield [*lower, self._wrap_cell(number, axis, real)]

    def runs(self, starts: Pointer, wrapped: Sequence[Value]) -> Iterator[CellRun]:
        """A loop over the bodies in a position's cell and in those around it."""
        k, cell, real = self._k, self.cell(wrapped), wrapped[0].type
        for places in self._rows(cell, len(cell) - 1, real):
            (row, tag), (first, stop) = (
                self.row([n for n, _ in places]),
                self._cells_around(cell, 0),
            )
            at = k.variable(first)
            with k.loop() as loop:
                number, shift = self._wrap_cell(at.value, 0, real)
                bucket = self.bucket(row, number)
                room = (self._counts[0] - number).minimum((1 << self._bits) - bucket)
                cells, shifts = room.minimum(stop - at.value), [shift, *(s for _, s in places)]
                yield CellRun(starts[bucket], starts[bucket + cells], tag, shifts)
                at.value += cells
                loop.leave_if(at.value >= stop)
