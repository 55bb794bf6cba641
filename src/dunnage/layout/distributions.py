"""Distributions: which rank and device holds which block of an array."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from .lazy import lazy

Box = tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Distribution:
    """A grid of blocks. It is a plain value, so making one needs no communication.

    For each of the split `axes`, `spans` has the range of each block. Blocks are numbered
    row-major. Block n lies on devices[n] of the rank owners[n], and `owners` is sorted. Blocks
    that ranks ask for, and do not own, may overlap and may reach beyond the array.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    spans: tuple[tuple[range, ...], ...]
    owners: Sequence[int]
    devices: tuple[str, ...] = ()

    @classmethod
    def cut_at(
        cls,
        shape: tuple[int, ...],
        axes: tuple[int, ...],
        edges: Sequence[Sequence[int]],
        owners: Sequence[int],
        devices: tuple[str, ...] = (),
    ) -> Self:
        """Blocks that hold each point once."""
        spans = tuple(tuple(range(*ends) for ends in pairwise(each)) for each in edges)
        return cls(shape, axes, spans, owners, devices)

    @lazy
    def blocks(self) -> tuple[object, ...]:
        """A key that is equal for distributions that differ only in devices and unsplit axes."""
        # Empty ranges are all equal, wherever they lie.
        ends = tuple(tuple((span.start, span.stop) for span in each) for each in self.spans)
        return ends, tuple(self.owners)

    @lazy
    def _value(self) -> tuple[object, ...]:
        return self.shape, self.axes, self.blocks, self.devices

    @lazy
    def _hash(self) -> int:
        return hash(self._value)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.shape, self.axes, self.spans, self.owners, self.devices)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Distribution) and self._value == other._value

    @lazy
    def edges(self) -> tuple[tuple[int, ...], ...]:
        """Where the blocks start along each split axis, and where the last ends."""
        return tuple((*(span.start for span in each), each[-1].stop) for each in self.spans)

    @lazy
    def grid(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    @lazy
    def sizes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(map(len, each)) for each in self.spans)

    @lazy
    def largest(self) -> int:
        """No rank holds more values than this."""
        longest = dict(zip(self.axes, map(max, self.sizes), strict=True))
        count = max(len(self.numbers(rank)) for rank in set(self.owners))
        for axis, length in enumerate(self.shape):
            count *= longest.get(axis, length)
        return count

    def numbers(self, rank: int) -> range:
        """The blocks of one rank."""
        return range(bisect_left(self.owners, rank), bisect_right(self.owners, rank))

    def place(self, number: int) -> list[int]:
        """A block's place in the grid."""
        place: list[int] = []
        for count in reversed(self.grid):
            number, at = divmod(number, count)
            place.insert(0, at)
        return place

    def number(self, place: Sequence[int]) -> int:
        number = 0
        for at, count in zip(place, self.grid, strict=True):
            number = number * count + at
        return number

    def ranges(self, number: int) -> list[range]:
        """A block's points along each split axis."""
        return [each[at] for each, at in zip(self.spans, self.place(number), strict=True)]

    def box(self, number: int) -> Box:
        """A block's points along every axis."""
        ranges = dict(zip(self.axes, self.ranges(number), strict=True))
        return tuple(ranges.get(axis, range(length)) for axis, length in enumerate(self.shape))
