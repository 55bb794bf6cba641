"""The pattern between boxes of one global array.

The array is cut into cells of about a box's size, and each cell has a home rank. The home learns
which boxes touch its cells. For each overlap that starts in one of them, it tells the two ranks
concerned.
"""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from ...comm import Group, deliver
from ...layout import Integers, integer
from ...packing import Cache
from ..boundaries import Rules
from .regions import Pattern, Points, Regions

_MOST_AXES = 32
_CELLS_A_RANK = 8
_HAVE, _WANT = 0, 1

# A start and a stop for each axis.
Box = list[tuple[int, int]]


class Boxes(Pattern):
    def __init__(self, group: Group, have: Any, want: Any) -> None:
        self.rank, self.cache = group.rank, Cache()
        with group.together():
            given = (_checked(have, "have"), _checked(want, "want"))
        counts = group.reduce({len(box) for box in given if box is not None}, operator.or_)
        if len(counts) > 1:
            raise ValueError(f"all boxes must have equally many axes, but have {sorted(counts)}")
        self.axes = axes = max(counts, default=1)
        boxes = [box or [(0, 0)] * axes for box in given]
        self.source_shape, self.target_shape = (tuple(b - a for a, b in box) for box in boxes)
        pieces = _overlaps(group, boxes)
        self._regions: list[Regions] = [
            {
                peer: [
                    (
                        0,
                        tuple(
                            Points(a - low, b - a)
                            for (a, b), (low, _) in zip(piece, box, strict=True)
                        ),
                    )
                ]
                for peer, piece in sorted(own.items())
            }
            for own, box in zip(pieces, boxes, strict=True)
        ]
        self.neighbours = sorted({*pieces[_HAVE], *pieces[_WANT]} - {group.rank})
        with group.together():
            if (point := _missing(boxes[_WANT], list(pieces[_WANT].values()))) is not None:
                raise ValueError(f"the point {point} is wanted, but lies in no rank's box")
        repeats = any(contribution.round for contribution in self.contributions(()))
        self.repeats: bool = group.reduce(repeats, operator.or_)

    def sources(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        return dict(self._regions[_HAVE])

    def targets(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        return dict(self._regions[_WANT])


def _checked(box: Any, name: str) -> Box | None:
    if box is None:
        return None
    slices = [box] if isinstance(box, slice) else box
    if not isinstance(slices, (tuple, list)) or not all(isinstance(s, slice) for s in slices):
        raise TypeError(f"{name} must be a tuple of slices, or None, not {box!r:.80}")
    if not 1 <= len(slices) <= _MOST_AXES:
        raise ValueError(f"{name} must have from 1 to {_MOST_AXES} axes, not {len(slices)}")
    ends = []
    for each in slices:
        if each.start is None or each.stop is None or each.step not in (None, 1):
            raise ValueError(f"a slice in {name} needs a start, a stop and no step, unlike {each}")
        start = integer(each.start, f"a start in {name}", 0)
        ends.append((start, integer(each.stop, f"the stop of a slice from {start}", start)))
    return ends


def _volume(box: Box) -> int:
    return math.prod(max(stop - start, 0) for start, stop in box)


class _Cells(NamedTuple):
    """The grid of cells. For each axis it has their origin, their size and their number."""

    origins: list[int]
    sizes: list[int]
    counts: list[int]
    ranks: int

    def homes(self, box: Box) -> list[int]:
        numbers = np.zeros(1, np.int64)
        for (start, stop), origin, size, count in zip(box, *self[:3], strict=True):
            cells = np.arange((start - origin) // size, (stop - 1 - origin) // size + 1)
            numbers = np.add.outer(numbers * count, cells).ravel()
        homes: list[int] = np.unique(numbers % self.ranks).tolist()
        return homes

    def homes_of(self, points: Integers) -> Integers:
        numbers = np.zeros(len(points), np.int64)
        for along, origin, size, count in zip(points.T, *self[:3], strict=True):
            numbers = numbers * count + (along - origin) // size
        return numbers % self.ranks


def _cells(group: Group, boxes: list[Box]) -> _Cells:
    def combine(a: Any, b: Any) -> Any:
        return np.minimum(a[0], b[0]), np.maximum(a[1], b[1]), a[2] + b[2], a[3] + b[3]

    ends = np.array([box for box in boxes if _volume(box)], np.int64).reshape(-1, len(boxes[0]), 2)
    had = bool(_volume(boxes[_HAVE]))
    extents = np.array([(stop - start) * had for start, stop in boxes[_HAVE]], object)
    bounds = (ends[..., 0].min(0, initial=(1 << 63) - 1), ends[..., 1].max(0, initial=0))
    lows, highs, extents, number = group.reduce((*bounds, extents, int(had)), combine)
    spans = np.maximum(highs - lows, 1).tolist()
    sizes = [max(extent // max(number, 1), 1) for extent in extents]
    while True:
        counts = [-(-span // size) for span, size in zip(spans, sizes, strict=True)]
        if math.prod(counts) <= _CELLS_A_RANK * group.size:
            return _Cells(lows.tolist(), list(map(min, sizes, spans)), counts, group.size)
        sizes[counts.index(max(counts))] *= 2


def _overlaps(group: Group, boxes: list[Box]) -> list[dict[int, Box]]:
    """By rank: the parts of this rank's box that others want, and those that it gets from them."""
    cells, axes = _cells(group, boxes), len(boxes[0])
    posted: dict[int, list[Any]] = {}
    for side, box in enumerate(boxes):
        for home in cells.homes(box) if _volume(box) else ():
            posted.setdefault(home, []).append([(side, group.rank), *box])
    known = _swap_rows(group, posted, axes)
    had, wanted = (known[known[:, 0, 0] == side] for side in (_HAVE, _WANT))
    answers: dict[int, list[Any]] = {}
    with group.together():
        for row in wanted:
            lows, highs = (
                np.maximum(had[:, 1:, 0], row[1:, 0]),
                np.minimum(had[:, 1:, 1], row[1:, 1]),
            )
            meets, asker = (lows < highs).all(axis=1), int(row[0, 1])
            owners, lows, highs = had[meets, 0, 1].tolist(), lows[meets], highs[meets]
            _check_apart(owners, lows, highs)
            for at in np.flatnonzero(cells.homes_of(lows) == group.rank):
                piece = list(zip(lows[at], highs[at], strict=True))
                answers.setdefault(owners[at], []).append([(_HAVE, asker), *piece])
                answers.setdefault(asker, []).append([(_WANT, owners[at]), *piece])
    pieces: list[dict[int, Box]] = [{}, {}]
    for (side, peer), *piece in _swap_rows(group, answers, axes).tolist():
        pieces[side][peer] = piece
    return pieces


def _swap_rows(group: Group, rows: dict[int, list[Any]], axes: int) -> Integers:
    """A row has a side and a rank, and then a box."""
    outgoing = {peer: np.array(own, np.int64) for peer, own in rows.items()}
    return deliver(group, outgoing)[0].reshape(-1, 1 + axes, 2)


def _check_apart(owners: list[int], lows: Integers, highs: Integers) -> None:
    for at in range(1, len(owners)):
        for other in np.flatnonzero(
            ((lows[:at] < highs[at]) & (lows[at] < highs[:at])).all(axis=1)
        ):
            point = tuple(np.maximum(lows[at], lows[other]).tolist())
            raise ValueError(
                f"the point {point} is had twice, by rank {owners[other]} and by rank {owners[at]}"
            )


def _missing(box: Box, pieces: list[Box]) -> tuple[int, ...] | None:
    """A point of the box that none of its disjoint pieces has. Halving the box finds it."""

    def lacks(part: Box) -> bool:
        shared = (
            [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(part, p, strict=True)] for p in pieces
        )
        return sum(map(_volume, shared)) < _volume(part)

    if not lacks(box := list(box)):
        return None
    for axis in range(len(box)):
        while box[axis][1] - box[axis][0] > 1:
            start, stop = box[axis]
            box[axis] = (start, middle := (start + stop) // 2)
            if not lacks(box):
                box[axis] = (middle, stop)
    return tuple(start for start, _ in box)
