"""One axis of a grid that is cut into blocks, and where each block's padded points come from."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...layout import Step, integer
from ..boundaries import Constant, Rule
from .regions import Points

_MOST_WRAPS = 100

NOBODY = -1
_NO_RULES = (None, None)


class Stretch(NamedTuple):
    """Part of a block's padded axis that one block owns, and where it lies in each of the two.

    Beyond an edge with no mirroring rule, the owner is NOBODY and `constant` is the boundary's
    value, if it has one.
    """

    owner: int
    here: Points
    there: Points
    is_ghost: bool
    constant: Constant | None = None


class Axis(NamedTuple):
    # Block b has the cells [edges[b], edges[b + 1]), and `width` ghosts below and above them.
    edges: tuple[int, ...]
    width: tuple[int, int]
    periodic: bool
    # In a redistribution, the points that each target block wants. If empty, each block wants its
    # own ghosts.
    spans: tuple[range, ...] = ()

    def overhang(self) -> tuple[int, int]:
        """How far beyond each edge any points are wanted."""
        if not self.spans:
            return self.width
        ends = [end for span in self.spans if span for end in (span.start, span.stop)]
        return max(-min(ends, default=0), 0), max(max(ends, default=0) - self.edges[-1], 0)

    def span(self, block: int, staggered: bool = False) -> range:
        if self.spans:
            return self.spans[block]
        low, high = self.width
        return range(self.edges[block] - low, self.edges[block + 1] + staggered + high)

    def check(self) -> None:
        if self.periodic and max(self.overhang()) > _MOST_WRAPS * self.edges[-1] > 0:
            raise ValueError(f"a halo may go {_MOST_WRAPS} times round a periodic axis at most")

    def points(self, staggered: bool) -> int:
        """The number of points. If staggered, a non-periodic axis has one more, at its high end."""
        return self.edges[-1] + (staggered and not self.periodic and self.edges[-1] > 0)

    def owned(self, block: int, staggered: bool) -> Points:
        start, stop = self.edges[block : block + 2]
        last = start < stop == self.edges[-1]
        length = (self.points(staggered) if last else stop) - start
        return Points(self.width[0], length, travels=False)

    def check_rules(self, number: int, staggered: bool, rules: tuple[Rule, Rule]) -> None:
        points = self.points(staggered)
        for rule, width in zip(rules, self.overhang(), strict=True):
            if self.periodic or not isinstance(rule, str) or not width:
                continue
            most = width * (points > 0) if rule == "edge" else points - _skips(rule, staggered)
            if width > most:
                raise ValueError(
                    f"the boundary {rule!r} is {width} wide along axis {number}, but the whole "
                    f"grid's {points} point(s) there can fill {max(most, 0)} at most"
                )

    def stretches(
        self, block: int, staggered: bool, rules: tuple[Rule, Rule] = _NO_RULES
    ) -> Iterator[Stretch]:
        """All of a block's wanted points, in order."""
        points, span = self.points(staggered), self.span(block, staggered)
        point, first, stop = span.start, span.start, span.stop
        while point < stop:
            place, way, end, rule = point, 1, stop, None
            if self.periodic and points:
                place %= points
            elif not 0 <= point < points:
                high = point >= 0
                rule, end = None if self.periodic else rules[high], stop if high else min(stop, 0)
                if not isinstance(rule, str) or not points:
                    here = Points(point - first, end - point)
                    yield Stretch(NOBODY, here, here, True, None if isinstance(rule, str) else rule)
                    point = end
                    continue
                wall, way = (points - 1) * high, -(rule != "edge")
                place = wall + way * (point - wall - (1 - _skips(rule, staggered)) * (2 * high - 1))
            owner = bisect_right(self.edges, min(place, self.edges[-1] - 1)) - 1
            inside = place - self.edges[owner]
            left = {1: self.owned(owner, staggered).turns - inside, -1: inside + 1, 0: end - point}
            length = min(end - point, left[way])
            travels = bool(self.spans) or owner != block or (rule is None and place != point)
            here = Points(point - first, length, Step(1), rule == "antisymmetric", travels)
            there = here._replace(start=inside + self.width[0], step=Step(way))
            yield Stretch(owner, here, there, travels or rule is not None)
            point += length

    def owners(self, block: int) -> set[int]:
        """The blocks that this one's points may come from, whatever a field's settings."""
        span, cells = self.span(block), self.edges[-1]
        found = {stretch.owner for stretch in self.stretches(block, not self.spans)} - {NOBODY}
        if not self.periodic and (not self.spans or span.start < 0 or span.stop > cells):
            # A reflection can reach further than the other side's ghosts.
            start, stop = (span.start, span.stop) if self.spans else self.edges[block : block + 2]
            reach = min(start, 2 * cells - span.stop - 1), max(stop, 1 - span.start)
            for other in range(len(self.edges) - 1) if self.spans else self.near(block):
                if max(self.edges[other], reach[0]) < min(self.edges[other + 1], reach[1]):
                    found.add(other)
        return found

    def wanting(self, blocks: Iterable[int]) -> dict[int, list[int]]:
        """For each of some blocks, those that have it among their `owners`."""
        wanting: dict[int, list[int]] = {block: [] for block in blocks}
        others = range(len(self.spans)) or sorted({b for own in wanting for b in self.near(own)})
        for other in others:
            for owner in self.owners(other) & wanting.keys():
                wanting[owner].append(other)
        return wanting

    def near(self, block: int) -> list[int]:
        """In order, all blocks whose ghosts or extra faces could lie in this one."""
        blocks, found = len(self.edges) - 1, {block}
        for way in (-1, 1):
            between = 0
            for other in range(block + way, block + way * blocks, way):
                if between > max(self.width) + 1 or not (self.periodic or 0 <= other < blocks):
                    break
                found.add(other % blocks)
                between += self.edges[other % blocks + 1] - self.edges[other % blocks]
        return sorted(found)


def _skips(rule: str, staggered: bool) -> bool:
    """Whether the mirror lies on the outermost point, which then has no image."""
    return rule == "reflect" or (rule == "antisymmetric" and staggered)


def low_and_high(width: Any) -> tuple[int, int]:
    sides = list(width) if np.iterable(width) else [width, width]
    if len(sides) != 2:
        raise ValueError(f"an axis has one width or a (low, high) pair, not {width!r}")
    return integer(sides[0], "a width", 0), integer(sides[1], "a width", 0)
