"""Parts of shards, and copying them within a rank."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from ...layout import Integers
from ...packing import Copies, take
from .keys import as_slice

Box = tuple[range, ...]


class Part(NamedTuple):
    """Points along each axis of an array."""

    array: Any
    points: tuple[range | Integers, ...]

    def selection(self) -> object:
        points = self.points
        view = self.array[
            tuple(as_slice(p) if isinstance(p, range) else slice(None) for p in points)
        ]
        for axis, listed in enumerate(points):
            if not isinstance(listed, range):
                return take(view, listed, axis)
        return view


def slabs(box: Box, itemsize: int, limit: int) -> Iterator[Box]:
    """Boxes of about `limit` bytes or less, which follow one another through `box` in C order."""
    sizes = list(map(len, box))
    if 0 in sizes:
        return
    rows = [math.prod(sizes[axis + 1 :]) * itemsize for axis in range(len(box))]
    axis = next((a for a, row in enumerate(rows) if row <= limit), len(box) - 1)
    count = max(1, limit // max(rows[axis], 1))
    for outer in product(*box[:axis]):
        for start in range(0, sizes[axis], count):
            ones = (range(point, point + 1) for point in outer)
            yield (*ones, box[axis][start : start + count], *box[axis + 1 :])


def copy_within(pairs: Sequence[tuple[Part, Part]]) -> None:
    """Each pair has a destination and a source."""
    if pairs:
        dsts, srcs = ([part.selection() for part in side] for side in zip(*pairs, strict=True))
        Copies(dsts, srcs).run(None)
