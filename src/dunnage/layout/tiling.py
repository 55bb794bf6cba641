"""Cutting a permutation into tiles that are long runs on both sides, over any number of axes."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .index import Integers
from .moves import Level

SRC, DST = 0, 1

# The last tile along an axis is shifted back to fit. It may repeat at most this share of the axis.
_MOST_OVERLAP = 0.04
_WORD = 16


class TileAxis(NamedTuple):
    """A strided level, of which a tile takes `extent` turns."""

    turns: int
    extent: int
    strides: tuple[int, int]

    @property
    def tiles(self) -> int:
        return -(-self.turns // self.extent)


class Tile(NamedTuple):
    """A box of turns, over all axes of a move. `sizes` has the bytes of an item on each side."""

    axes: tuple[TileAxis, ...]
    sizes: tuple[int, int]

    @property
    def items(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def tiles(self) -> int:
        """How many such tiles cover the move."""
        return math.prod(axis.tiles for axis in self.axes)

    @property
    def overlap(self) -> float:
        """The items that all tiles move, divided by the move's own. It is 1 with no overlap."""
        return self.tiles * self.items / math.prod(axis.turns for axis in self.axes)

    def order(self, side: int) -> list[int]:
        """The axes' numbers, from the smallest stride on one side to the largest. Zero is last."""
        return sorted(
            range(len(self.axes)), key=lambda n: abs(self.axes[n].strides[side]) or math.inf
        )

    def chain(self, side: int) -> list[int]:
        """The axes that make up one contiguous run of the tile, smallest stride first."""
        chain, size = [], self.sizes[side]
        for number in self.order(side):
            turns, extent, strides = self.axes[number]
            if abs(strides[side]) != size:
                break
            chain.append(number)
            size *= extent
            if extent < turns:
                break
        return chain

    def length(self, numbers: Iterable[int]) -> int:
        return math.prod(self.axes[number].extent for number in numbers)

    def run_bytes(self, side: int) -> int:
        return self.length(self.chain(side)) * self.sizes[side]

    def others(self, side: int, *taken: Sequence[int]) -> list[int]:
        """The remaining axes of which the tile has several turns, in one side's order."""
        return [
            n
            for n in self.order(side)
            if self.axes[n].extent > 1 and not any(n in t for t in taken)
        ]

    def strides(self, side: int) -> list[int]:
        return [axis.strides[side] for axis in self.axes]

    def offsets(self, numbers: Iterable[int], strides: Sequence[int]) -> Integers:
        """Where the turns of some axes lie, with the first of them running fastest."""
        offsets = np.zeros(1, np.int64)
        for number in numbers:
            steps = np.arange(self.axes[number].extent) * strides[number]
            offsets = np.add.outer(steps, offsets).ravel()
        return offsets

    def run_starts(self, side: int) -> Integers:
        """Where each run's lowest byte lies."""
        chain, strides = self.chain(side), self.strides(side)
        lowest = sum(min(0, (self.axes[n].extent - 1) * strides[n]) for n in chain)
        return self.offsets(self.others(side, chain), strides) + lowest

    def lengthened(self, side: int, nbytes: int, grain: int, fixed: Container[int]) -> "Tile":
        """Grow the tile until one side's runs have about `nbytes`, or reach a `fixed` axis."""
        tile, size = self, self.sizes[side]
        for number in self.order(side):
            axis = self.axes[number]
            if number in fixed or abs(axis.strides[side]) != size or 2 * size > nbytes:
                break
            step, wanted = grain // math.gcd(grain, size), nbytes // size
            extents = [
                e
                for e in (*range(step, 2 * wanted, step), axis.turns)
                if e <= min(axis.turns, 2 * wanted)
            ]
            extent = min(
                extents or [wanted],
                key=lambda e: -axis.turns % e / axis.turns + abs(math.log(e / wanted)) / 10,
            )
            tile, size = tile.with_extent(number, extent), size * extent
            if extent < axis.turns:
                break
        return tile

    def with_extent(self, number: int, extent: int) -> "Tile":
        axes = list(self.axes)
        axes[number] = axes[number]._replace(extent=extent)
        return Tile(tuple(axes), self.sizes)


def one_item_tile(levels: Sequence[Level], sizes: tuple[int, int]) -> Tile:
    """The smallest tile of some strided levels, for `grow_tile` or `lengthened` to start from."""
    axes = (TileAxis(level.turns, 1, (level.src.stride, level.dst.stride)) for level in levels)
    return Tile(tuple(axes), sizes)


def grow_tile(
    tile: Tile, most_items: int, wanted: tuple[int, int], grain: int, strict: bool = False
) -> Tile:
    """Grow the tile to at most `most_items`, with run lengths in the proportion `wanted`.

    Axes are cut at multiples of `grain` bytes where possible. With `strict`, a cut does not fall
    back to a finer step when no such multiple fits.
    """
    while True:
        options = []
        for side in (SRC, DST):
            number = next((n for n in tile.order(side) if tile.axes[n].tiles > 1), None)
            if number is None:
                return tile
            axis = tile.axes[number]
            step = grain // math.gcd(grain, axis.strides[side])
            room = most_items // (tile.items // axis.extent)
            # A cut must keep the runs as well aligned as the whole axis is.
            least = max(_aligning_step(tile, each, number) for each in (SRC, DST))
            steps = [max(step, least)] + [least] * (not strict)
            # While the extent is under half a step, it grows in finer steps.
            steps = [next(n for n in (s, least, 1) if n <= 2 * axis.extent) for s in steps]
            extent = next(filter(None, (_next_extent(axis, n, room) for n in steps)), None)
            if extent:
                # Items with gaps between them still share lines, so they count as a run.
                near = number in tile.chain(side) or abs(axis.strides[side]) < grain
                span = abs(axis.strides[side]) * axis.extent
                options.append((not (near and span), span / wanted[side], number, extent))
        if not options:
            return tile
        tile = tile.with_extent(*min(options)[2:])


def _aligning_step(tile: Tile, side: int, number: int) -> int:
    turns, _, strides = tile.axes[number]
    return math.gcd(_WORD, turns * strides[side]) // math.gcd(_WORD, strides[side])


def _next_extent(axis: TileAxis, step: int, room: int) -> int | None:
    """About twice the axis's extent, or less if `room` is short. Its tiles must overlap little."""
    turns, extent, _ = axis
    double = min(-(-2 * extent // step) * step, turns)
    larger = range(double, min(room, turns, 4 * double) + 1, step)
    smaller = range(min(double, room) // step * step, extent + extent // 8, -step)
    whole = [turns] if turns <= room and turns <= 8 * double else []
    for candidates in (larger, whole, smaller):
        for candidate in candidates:
            if -turns % candidate <= _MOST_OVERLAP * turns:
                return candidate
    return None
