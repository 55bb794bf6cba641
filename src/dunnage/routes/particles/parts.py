"""A box that is cut into a part for each rank, and the tables that tell kernels of it."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...layout import real
from ...memory import Dtype
from ..patterns.topology import MOST_AXES, as_list
from .kernels import AXIS_WORDS, COUNT, DEEP_HIGH, DEEP_LOW, GROUP, OWN, START

MOST_IMAGES = 1 << 16


def checked_box(box: Any) -> tuple[tuple[float, float], ...]:
    entries = [as_list(entry) for entry in as_list(box)]
    if not 1 <= len(entries) <= MOST_AXES or any(len(entry) not in (1, 2) for entry in entries):
        raise ValueError(
            f"box needs a length or a (low, high) pair for each of 1 to {MOST_AXES} axes, "
            f"unlike {box!r:.80}"
        )
    ends = [[real(end, "each number in box") for end in [0, *entry][-2:]] for entry in entries]
    for axis, (low, high) in enumerate(ends):
        if not 0 < high - low < math.inf:
            raise ValueError(f"the box needs a length along axis {axis}, but goes {low} to {high}")
    return tuple((low, high) for low, high in ends)


class Cuts(NamedTuple):
    """One axis. Part n is [edges[n], edges[n + 1]), and this rank has the one at `place`."""

    edges: tuple[float, ...]
    periodic: bool
    place: int

    @classmethod
    def of(
        cls, ends: tuple[float, float], marks: Sequence[int], periodic: bool, place: int
    ) -> "Cuts":
        """The parts are in proportion to the distances between `marks`."""
        (low, high), whole = ends, marks[-1]
        edges = [high if n == whole else min(low + (high - low) * n / whole, high) for n in marks]
        return cls(tuple(edges), periodic, place)

    @property
    def length(self) -> float:
        return self.edges[-1] - self.edges[0]

    def span(self, part: int) -> tuple[float, float]:
        """What a part owns. On an open axis the outer ones have no end."""
        low, high = self.edges[part : part + 2]
        if self.periodic:
            return low, high
        return low if part else -math.inf, high if part < len(self.edges) - 2 else math.inf

    def near(self, reach: float) -> list[tuple[int, int]]:
        """In order, each part that an image of ours may be near, and its shift in box lengths."""
        parts, found = len(self.edges) - 1, [self.place]
        for way in (-1, 1):
            at, between = self.place + way, 0.0
            while between <= reach and (self.periodic or 0 <= at < parts):
                if len(found) > MOST_IMAGES:
                    break
                found.append(at)
                part = at % parts
                at, between = at + way, between + self.edges[part + 1] - self.edges[part]
        return [(at % parts, -(at // parts)) for at in sorted(found)]


def _header(
    cuts: Sequence[Cuts], dtype: Dtype, lists: list[Any], counts: list[int]
) -> NDArray[np.float64]:
    """The numbers for each axis, and then its list."""
    header, start = np.zeros((len(cuts), AXIS_WORDS)), len(cuts) * AXIS_WORDS
    for row, axis, own, count in zip(header, cuts, lists, counts, strict=True):
        low, high = axis.edges[0], axis.edges[-1]
        with np.errstate(over="ignore"):
            first = dtype.type(low)
            first = first if float(first) >= low else np.nextafter(first, dtype.type(np.inf))
        if axis.periodic and not float(first) < high:
            raise ValueError(f"no {dtype} lies in the box from {low} to {high}")
        row[:DEEP_LOW] = (low, high, first, *axis.span(axis.place))
        row[[START, COUNT]] = start, count
        start += len(own)
    return np.concatenate([header.ravel(), *lists])


def owners_table(cuts: Sequence[Cuts], dtype: Dtype) -> NDArray[np.float64]:
    return _header(cuts, dtype, [axis.edges for axis in cuts], [len(axis.edges) for axis in cuts])


class Images(NamedTuple):
    """The table for finding ghosts, and its bins in the order of their ranks.

    In that order, each has a row with room for a count and then its shift, and each peer a stretch.
    """

    table: NDArray[np.float64]
    order: NDArray[np.int64]
    rows: NDArray[np.float64]
    peers: list[tuple[int, int, int]]


def _grouped(rows: list[tuple[float, ...]]) -> NDArray[np.float64]:
    """Candidates as a kernel reads them. Not even infinity passes an end that is NaN."""
    table = np.array(rows + [(0, np.nan, np.nan)] * (-len(rows) % GROUP))
    table[table == np.inf] = np.nan
    return table.reshape(-1, GROUP, 3).transpose(0, 2, 1).ravel()


def images_within(cuts: Sequence[Cuts], reaches: Sequence[float], dtype: Dtype) -> Images:
    # Adding a shift rounds, so an image may seem a little nearer than it is.
    slacks = [
        8 * float(np.finfo(dtype).eps) * (abs(axis.edges[0]) + abs(axis.edges[-1]) + reach)
        for axis, reach in zip(cuts, reaches, strict=True)
    ]
    wide = [reach + slack for reach, slack in zip(reaches, slacks, strict=True)]
    nears = list(map(Cuts.near, cuts, wide))
    if math.prod(map(len, nears)) > MOST_IMAGES:
        raise ValueError(f"a reach may span {MOST_IMAGES:,} parts or their images at most")
    rows = [
        [(wraps * axis.length, *np.add(axis.span(part), (-reach, reach))) for part, wraps in near]
        for axis, reach, near in zip(cuts, reaches, nears, strict=True)
    ]
    table = _header(cuts, dtype, list(map(_grouped, rows)), list(map(len, rows)))
    for n, (axis, margin) in enumerate(zip(cuts, wide, strict=True)):
        deep = np.add(axis.span(axis.place), (margin, -margin))
        table[[n * AXIS_WORDS + DEEP_LOW, n * AXIS_WORDS + DEEP_HIGH]] = deep
        table[n * AXIS_WORDS + OWN] = nears[n].index((axis.place, 0))
    places = np.meshgrid(*([part for part, _ in near] for near in nears), indexing="ij")
    ranks = np.ravel_multi_index(places, [len(axis.edges) - 1 for axis in cuts]).ravel()
    order = np.argsort(ranks, kind="stable")
    shifts = np.array(list(product([0.0], *([row[0] for row in own] for own in rows))))[order]
    peers, starts, counts = np.unique(ranks[order], return_index=True, return_counts=True)
    return Images(table, order, shifts, np.column_stack([peers, starts, starts + counts]).tolist())
