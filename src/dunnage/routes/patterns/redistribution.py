"""The pattern from one distribution of an array to another. In reverse it is the transpose.

Along each axis, a wanted block falls into stretches by where their values come from. The products
of those are the regions.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import product

from ...layout import Distribution
from ...packing import Cache, recent
from ..boundaries import Constant, Rules
from .axes import NOBODY, Axis, Stretch
from .regions import Pattern, Points, Region, Regions, is_negated

Stretches = tuple[Stretch, ...]


def shared_key(*value: object) -> object:
    """One token for all equal values, which is quicker to hash than they are."""
    return recent.recall(value) or recent.remember(value, object())


class Redistribution(Pattern):
    """With no `target`, each block of the source wants its own ghosts, in the same array.

    What lies beyond the array comes round the `periodic` axes, or from a field's boundary rule.
    Tuples have an entry for each of the array's axes. A field has an array for each of this rank's
    blocks.
    """

    has_edges = True

    def __init__(
        self,
        rank: int,
        source: Distribution,
        target: Distribution | None = None,
        periodic: Sequence[bool] = (),
        widths: Sequence[tuple[int, int]] = (),
        corners: bool = True,
    ) -> None:
        self.rank, self.axes, self.corners = rank, len(source.shape), corners
        self._ends = (source, target or source)
        edges = dict(zip(source.axes, source.edges, strict=True))
        spans = dict(zip(target.axes, target.spans, strict=True)) if target else {}
        self.cuts = [
            Axis(
                edges.get(a, (0, length)),
                widths[a] if widths else (0, 0),
                bool(periodic and periodic[a]),
                spans.get(a, (range(length),)) if target else (),
            )
            for a, length in enumerate(source.shape)
        ]
        for axis in self.cuts:
            axis.check()
        # The coordinates of this rank's source blocks, and of its target blocks.
        self._had, self._wanted = (
            [self._place(end, number) for number in end.numbers(rank)] for end in self._ends
        )
        self.blocks = (len(self._had), len(self._wanted))
        self.cache, self.key = recent, shared_key(rank, *self._ends, corners, *self.cuts)
        # Whatever the fields' settings, neighbours must agree on who they are.
        self._wanting = [
            axis.wanting({p[a] for p in self._had}) for a, axis in enumerate(self.cuts)
        ]
        sides = (
            (self._ends[0], self._wanted, [axis.owners for axis in self.cuts]),
            (self._ends[1], self._had, [wanting.__getitem__ for wanting in self._wanting]),
        )
        ranks = {
            end.owners[self._number(end, other)]
            for end, places, near in sides
            for place in places
            for other in product(*map(operator.call, near, place))
            if corners or sum(map(int.__ne__, other, place)) == 1
        }
        self.neighbours = sorted(ranks - {rank})

    def _place(self, end: Distribution, number: int) -> tuple[int, ...]:
        place = dict(zip(end.axes, end.place(number), strict=True))
        return tuple(place.get(a, 0) for a in range(self.axes))

    @staticmethod
    def _number(end: Distribution, place: Sequence[int]) -> int:
        return end.number([place[a] for a in end.axes])

    def check_shape(
        self,
        shape: tuple[int, ...],
        stagger: tuple[int, ...],
        name: str,
        is_source: bool,
        block: int,
    ) -> None:
        end = self._ends[not is_source]
        box = end.box(end.numbers(self.rank)[block])
        wanted = tuple(
            len(points) + sum(axis.width) for points, axis in zip(box, self.cuts, strict=True)
        )
        if shape != wanted or stagger:
            raise ValueError(f"{name} has the shape {shape}, but its block has {wanted}")

    def check_boundary(self, stagger: tuple[int, ...], boundary: Rules, name: str) -> None:
        for a, rules in enumerate(boundary):
            self.cuts[a].check_rules(a, a in stagger, rules)

    def _stretches(
        self, a: int, block: int, stagger: tuple[int, ...], boundary: Rules
    ) -> Iterator[Stretch]:
        return self.cuts[a].stretches(block, a in stagger, *boundary[a : a + 1])

    def _boxes(self, stagger: tuple[int, ...], boundary: Rules) -> Iterator[tuple[int, Stretches]]:
        """All parts of this rank's wanted blocks."""
        for block, place in enumerate(self._wanted):
            per_axis = [self._stretches(a, at, stagger, boundary) for a, at in enumerate(place)]
            yield from ((block, box) for box in product(*per_axis))

    def _is_left_out(self, box: Stretches) -> bool:
        return not self.corners and sum(stretch.is_ghost for stretch in box) > 1

    def _moves(self, box: Stretches) -> bool:
        return any(stretch.is_ghost for stretch in box) and not self._is_left_out(box)

    def targets(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        regions: Regions = {}
        for block, box in self._boxes(stagger, boundary):
            place = [stretch.owner for stretch in box]
            if NOBODY not in place and self._moves(box):
                owner = self._ends[0].owners[self._number(self._ends[0], place)]
                regions.setdefault(owner, []).append((block, tuple(s.here for s in box)))
        return regions

    def sources(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        # For each axis, by the block that owns them: the wanted stretches, each with the block that
        # wants it.
        wanted: list[dict[int, list[tuple[int, Stretch]]]] = [{} for _ in self.cuts]
        for a, wanting in enumerate(self._wanting):
            for at in set().union(*wanting.values()):
                for stretch in self._stretches(a, at, stagger, boundary):
                    wanted[a].setdefault(stretch.owner, []).append((at, stretch))
        found = []
        for block, place in enumerate(self._had):
            for pairs in product(*(own.get(at, ()) for own, at in zip(wanted, place, strict=True))):
                other, box = zip(*pairs, strict=True)
                if self._moves(box):
                    order = (self._number(self._ends[1], other), *(s.here.start for s in box))
                    found.append((order, block, tuple(stretch.there for stretch in box)))
        regions: Regions = {}
        # The receivers list their regions in this order.
        for order, block, region in sorted(found, key=lambda each: each[0]):
            regions.setdefault(self._ends[1].owners[order[0]], []).append((block, region))
        return regions

    def fills(
        self, stagger: tuple[int, ...], boundary: Rules, padding: bool
    ) -> Iterator[tuple[int, Region, bytes]]:
        for block, box in self._boxes(stagger, boundary) if boundary or padding else ():
            region = tuple(stretch.here for stretch in box)
            # The axes are padded in turn, so a corner gets the constant of its last unmirrored
            # axis.
            last = max((a for a, s in enumerate(box) if s.owner == NOBODY), default=None)
            constant: Constant | None = None if last is None else box[last].constant
            if constant is not None and not self._is_left_out(box):
                yield block, region, constant[is_negated(region[last:])]
            elif padding and (last is not None or self._is_left_out(box)):
                yield block, region, b""


class Pieces(Pattern):
    """Regions that are simply listed. The caller has checked them against the arrays."""

    def __init__(
        self,
        rank: int,
        axes: int,
        blocks: tuple[int, int],
        ends: Sequence[Regions],
        peers: Sequence[int],
    ) -> None:
        self.rank, self.axes, self.blocks, self.neighbours = rank, axes, blocks, peers
        self.ends, self.cache = ends, Cache(8)

    def sources(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        return dict(self.ends[0])

    def targets(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        return dict(self.ends[1])


def in_slabs(pattern: Pattern, count: int, peers: Sequence[int]) -> list[Pieces]:
    """Cut a pattern into `count` slabs, which each move a share of every region.

    `peers` must include all of the pattern's neighbours.
    """
    assert pattern.blocks is not None
    rank, ends = pattern.rank, (pattern.sources(()), pattern.targets(()))

    def share(regions: Regions, number: int) -> Regions:
        return {
            peer: [
                (block, part)
                for block, region in own
                if (part := _share(region, number, 1 if peer == rank else count))
            ]
            for peer, own in regions.items()
        }

    slabs = [
        Pieces(rank, pattern.axes, pattern.blocks, [share(end, n) for end in ends], peers)
        for n in range(count)
    ]
    for slab in slabs:
        slab.is_slab = count > 1
    return slabs


def _share(region: Region, number: int, count: int) -> Region | None:
    """Share `number` of a region, if it has one. Cutting the first axes leaves the longest runs."""
    lengths = [points.turns for points in region]
    parts: list[Points] = list(region)
    for a in range(len(region) * bool(math.prod(lengths))):
        ways = min(lengths[a], count)
        count, (number, at) = count // ways, divmod(number, ways)
        parts[a] = region[a].cut(lengths[a] * at // ways, lengths[a] * (at + 1) // ways)
    return None if number or not math.prod(lengths) else tuple(parts)
