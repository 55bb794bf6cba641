"""A box that is cut into a part for each rank: as a grid, or by recursive bisection."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...layout import lazy, real
from ..patterns.topology import MOST_AXES, as_list

MOST_IMAGES = 1 << 16

Spans = NDArray[np.float64]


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


class DomainParts:
    """The ranks' parts are the cells of a grid."""

    # For a bisection: the depth of its tree, and each node's axis and cut, level by level.
    levels: int | None = None
    tree: Sequence[tuple[int, float]] = ()

    def __init__(self, cuts: Sequence[Cuts]) -> None:
        self.cuts = tuple(cuts)
        self.ranks = tuple(len(axis.edges) - 1 for axis in cuts)
        self.coords = tuple(axis.place for axis in cuts)
        self.rank, self.size = (
            int(np.ravel_multi_index(self.coords, self.ranks)),
            math.prod(self.ranks),
        )
        self.bounds = tuple((axis.edges[axis.place], axis.edges[axis.place + 1]) for axis in cuts)
        # What this rank owns along each axis.
        self.own: Spans = np.array([axis.span(axis.place) for axis in cuts])

    @lazy
    def spans(self) -> Spans:
        """Each rank's `own`."""
        along = ([axis.span(part) for part in range(len(axis.edges) - 1)] for axis in self.cuts)
        return np.array(list(product(*along)))


class Bisection(DomainParts):
    """Each node of the tree gives the first half of its ranks what lies below its cut.

    A node of one rank has its cut at minus infinity, so the tree is complete and needs no special
    cases.
    """

    def __init__(
        self, box: Sequence[Cuts], tree: Sequence[tuple[int, float]], rank: int, size: int
    ) -> None:
        super().__init__([Cuts((axis.edges[0], axis.edges[-1]), axis.periodic, 0) for axis in box])
        self.tree, self.levels = tuple(tree), len(tree).bit_length()
        nodes = [(range(size), self.own)]
        for number, (axis, cut) in enumerate(tree):
            ranks, spans = nodes[number]
            lower, upper, half = spans.copy(), spans.copy(), len(ranks) // 2
            if half:
                lower[axis, 1] = upper[axis, 0] = cut
            nodes += [(ranks[:half], lower), (ranks[half:], upper)]
        # The nodes of the last level: their ranks, and what they own.
        self.leaves = nodes[len(tree) :]
        self.spans = np.array([spans for ranks, spans in self.leaves for _ in ranks])
        self.rank, self.size, self.ranks, self.coords = rank, size, (size,), (rank,)
        self.own = self.spans[rank]
        self.bounds = tuple(
            (
                min(first, high) if low == -math.inf else low,
                max(last, low) if high == math.inf else high,
            )
            for (low, high), (first, last) in zip(self.own.tolist(), self.bounds, strict=True)
        )
