"""The pattern of a structured grid that is cut into blocks."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, product
from typing import Any

import numpy as np

from ...comm import Comm, Group, is_mpi, mpi, native
from ...layout import integer
from ..boundaries import Constant, Rules
from .axes import NOBODY, Axis, Stretch, low_and_high
from .regions import Pattern, Region, Regions, is_negated
from .topology import (
    MOST_AXES,
    as_flag,
    as_list,
    even_edges,
    least_halo,
    per_axis,
    squarest,
    topology,
)


class Grid(Pattern):
    """`shape` is that of this rank's block, or with `split` that of the whole grid."""

    has_edges = True

    def __init__(
        self,
        ranks: Group,
        comm: Comm,
        shape: Any,
        width: Any,
        grid: Any,
        periodic: Any,
        corners: Any,
        split: bool = False,
        multiple: Any = 1,
    ) -> None:
        def default() -> Any:
            if split:
                depths = [sum(pair) / unit for pair, unit in zip(widths, units, strict=True)]
                return least_halo(ranks.size, lengths, depths, self.corners)
            return (mpi().Compute_dims if is_mpi(native(comm)) else squarest)(ranks.size, self.axes)

        with ranks.together() as agreed:
            shape = tuple(integer(n, "each size in shape", 0) for n in as_list(shape))
            self.axes = len(shape)
            if not 1 <= self.axes <= MOST_AXES:
                raise ValueError(f"shape must have from 1 to {MOST_AXES} axes, not {self.axes}")
            widths = tuple(map(low_and_high, per_axis(width, "width", self.axes)))
            units = [integer(n, "multiple", 1) for n in per_axis(multiple, "multiple", self.axes)]
            lengths = [-(-n // unit) for n, unit in zip(shape, units, strict=True)]
            self.corners = as_flag(corners, "corners")
            self.grid, periods = topology(comm, ranks.size, self.axes, grid, periodic, default)
            agreed.update(global_shape=shape if split else None, ranks=self.grid, width=widths)
            agreed.update(periodic=periods, corners=self.corners, multiple=units)
        self.place = tuple(int(n) for n in np.unravel_index(ranks.rank, self.grid))
        if split:
            edges = [
                tuple(min(edge * unit, n) for edge in even_edges(length, parts))
                for n, unit, length, parts in zip(shape, units, lengths, self.grid, strict=True)
            ]
        else:
            edges = _edges(ranks, self.grid, self.place, shape)
        self.cuts = list(map(Axis, edges, widths, periods))
        for axis in self.cuts:
            axis.check()
        # Whatever the fields' settings, neighbours must agree on who they are.
        reach = [
            {mine, *axis.owners(mine), *(b for b in axis.near(mine) if mine in axis.owners(b))}
            for axis, mine in zip(self.cuts, self.place, strict=True)
        ]
        places = (
            p for p in product(*reach) if self.corners or sum(map(int.__ne__, p, self.place)) == 1
        )
        self.neighbours = sorted({self._rank_at(place) for place in places} - {ranks.rank})

    def _rank_at(self, place: tuple[int, ...]) -> int:
        return int(np.ravel_multi_index(place, self.grid))

    def owned(self, stagger: tuple[int, ...]) -> Region:
        return tuple(axis.owned(self.place[a], a in stagger) for a, axis in enumerate(self.cuts))

    def padded_shape(self, stagger: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            points.turns + sum(axis.width) + (a in stagger)
            for a, (points, axis) in enumerate(zip(self.owned(()), self.cuts, strict=True))
        )

    def check_shape(
        self, shape: tuple[int, ...], stagger: tuple[int, ...], name: str, is_source: bool
    ) -> None:
        if shape != (padded := self.padded_shape(stagger)):
            cells = tuple(points.turns for points in self.owned(()))
            raise ValueError(
                f"{name} has the shape {shape} along its mesh axes, but {cells} cells with "
                f"their ghosts{' and staggering' if stagger else ''} make {padded}"
            )

    def check_boundary(self, stagger: tuple[int, ...], boundary: Rules, name: str) -> None:
        for a, rules in enumerate(boundary):
            self.cuts[a].check_rules(a, a in stagger, rules)

    def _stretches(
        self, a: int, block: int, stagger: tuple[int, ...], boundary: Rules
    ) -> Iterator[Stretch]:
        return self.cuts[a].stretches(block, a in stagger, *boundary[a : a + 1])

    def _is_left_out(self, box: tuple[Stretch, ...]) -> bool:
        return not self.corners and sum(stretch.is_ghost for stretch in box) > 1

    def _regions(self, per_axis: list[list[tuple[int, Stretch]]], side: str) -> Regions:
        """The ghost boxes that (block, stretch) pairs along the axes make, by the blocks' rank."""
        regions: Regions = {}
        for pairs in product(*per_axis):
            place, box = zip(*pairs, strict=True)
            if any(stretch.is_ghost for stretch in box) and not self._is_left_out(box):
                region = tuple(getattr(stretch, side) for stretch in box)
                regions.setdefault(self._rank_at(place), []).append(region)
        return regions

    def targets(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        per_axis = [
            [(s.owner, s) for s in self._stretches(a, mine, stagger, boundary) if s.owner != NOBODY]
            for a, mine in enumerate(self.place)
        ]
        return self._regions(per_axis, "here")

    def sources(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        per_axis = [
            [
                (block, stretch)
                for block in self.cuts[a].near(mine)
                for stretch in self._stretches(a, block, stagger, boundary)
                if stretch.owner == mine
            ]
            for a, mine in enumerate(self.place)
        ]
        return self._regions(per_axis, "there")

    def fills(
        self, stagger: tuple[int, ...], boundary: Rules, padding: bool
    ) -> Iterator[tuple[Region, bytes]]:
        per_axis = [self._stretches(a, at, stagger, boundary) for a, at in enumerate(self.place)]
        for box in product(*per_axis) if boundary or padding else ():
            region = tuple(stretch.here for stretch in box)
            # The axes are padded in turn, so the last one that mirrors nothing decides.
            last = max((a for a, s in enumerate(box) if s.owner == NOBODY), default=None)
            constant: Constant | None = None if last is None else box[last].constant
            if constant is not None and not self._is_left_out(box):
                yield region, constant[is_negated(region[last:])]
            elif padding and (last is not None or self._is_left_out(box)):
                yield region, b""


def _edges(
    ranks: Group, grid: tuple[int, ...], place: tuple[int, ...], shape: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """For each axis, where the blocks start. Only a row of sizes for each is passed round."""
    starts = list(accumulate(grid, initial=0))
    # The greatest size at each place, and minus the least.
    own = np.full((2, starts[-1]), np.iinfo(np.int64).min)
    own[:, np.add(starts[:-1], place)] = [shape, np.negative(shape)]
    most, least = ranks.reduce(own, np.maximum) * [[1], [-1]]
    for at in np.flatnonzero(most != least):
        axis = bisect_right(starts, at) - 1
        raise ValueError(
            f"the ranks at place {at - starts[axis]} along axis {axis} must have equally many "
            f"cells along it, but have from {least[at]} to {most[at]}"
        )
    return [tuple(accumulate(row.tolist(), initial=0)) for row in np.split(most, starts[1:-1])]
