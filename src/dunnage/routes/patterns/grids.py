"""The pattern of a structured grid that is cut into blocks."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from ...comm import Comm, Group, is_mpi, mpi
from ...layout import integer
from .regions import Pattern, Points, Regions

_MOST_AXES = 8
_MOST_WRAPS = 100


class Unset(int):
    """The default of `periodic`. It is False, but gives way to a Cartesian communicator's own."""

    def __repr__(self) -> str:
        return "False"


class _Stretch(NamedTuple):
    """Part of a block's padded axis that one block owns, and where it lies in each of the two."""

    owner: int
    here: Points
    there: Points
    is_ghost: bool


class Axis(NamedTuple):
    # Block b has the cells [edges[b], edges[b + 1]).
    edges: tuple[int, ...]
    width: tuple[int, int]
    periodic: bool

    def check(self) -> None:
        if self.periodic and max(self.width) > _MOST_WRAPS * self.edges[-1] > 0:
            raise ValueError(f"a halo may go {_MOST_WRAPS} times round a periodic axis at most")

    def stretches(self, block: int, staggered: bool) -> Iterator[_Stretch]:
        cells, low = self.edges[-1], self.width[0]
        first = self.edges[block] - low
        point, stop = first, self.edges[block + 1] + staggered + self.width[1]
        # The last cell owns the face at a non-periodic upper edge as well as its low one.
        extra = staggered and not self.periodic
        if not self.periodic:
            point, stop = max(point, 0), min(stop, cells + extra)
        while cells and point < stop:
            wraps, place = divmod(point, cells + extra)
            owner = bisect_right(self.edges, min(place, cells - 1)) - 1
            end = self.edges[owner + 1] + (extra and self.edges[owner + 1] == cells)
            length = min(stop - point, end - place)
            here, there = (
                Points(point - first, length),
                Points(place - self.edges[owner] + low, length),
            )
            yield _Stretch(owner, here, there, owner != block or wraps != 0)
            point += length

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


class Grid(Pattern):
    staggers = True

    def __init__(
        self,
        ranks: Group,
        comm: Comm,
        shape: Any,
        width: Any,
        grid: Any,
        periodic: Any,
        corners: Any,
    ) -> None:
        with ranks.together() as agreed:
            self.shape = tuple(integer(n, "each size in shape", 0) for n in _as_list(shape))
            self.axes = len(self.shape)
            if not 1 <= self.axes <= _MOST_AXES:
                raise ValueError(f"shape must have from 1 to {_MOST_AXES} axes, not {self.axes}")
            widths = tuple(map(low_and_high, self._per_axis(width, "width")))
            self.grid, periods = self._topology(ranks, comm, grid, periodic)
            self._corners = as_flag(corners, "corners")
            agreed.update(ranks=self.grid, width=widths, periodic=periods, corners=self._corners)
        self._place = tuple(int(n) for n in np.unravel_index(ranks.rank, self.grid))
        edges = _edges(ranks, self.grid, self._place, self.shape)
        self._axes = list(map(Axis, edges, widths, periods))
        for axis in self._axes:
            axis.check()
        # Whatever the fields' staggering, neighbours must agree on who they are.
        reach = [self._in_reach(a) for a in range(self.axes)]
        places = (
            p for p in product(*reach) if self._corners or sum(map(int.__ne__, p, self._place)) == 1
        )
        self.neighbours = sorted({self._rank_at(place) for place in places} - {ranks.rank})

    def _per_axis(self, value: Any, name: str) -> list[Any]:
        values = list(value) if np.iterable(value) else [value] * self.axes
        if len(values) != self.axes:
            raise ValueError(f"{name} has {len(values)} entries, but shape has {self.axes} axes")
        return values

    def _topology(
        self, ranks: Group, comm: Comm, grid: Any, periodic: Any
    ) -> tuple[tuple[int, ...], tuple[bool, ...]]:
        flags = self._per_axis(False if isinstance(periodic, Unset) else periodic, "periodic")
        periods = tuple(as_flag(flag, "periodic") for flag in flags)
        if grid is not None:
            grid = tuple(integer(n, "each size in ranks", 1) for n in _as_list(grid))
        if is_mpi(comm) and comm.Get_topology() == mpi().CART:
            dims, wraps, _ = mpi().Cartcomm(comm).Get_topo()
            own = (tuple(dims), tuple(map(bool, wraps)))
            if grid not in (None, own[0]) or not (isinstance(periodic, Unset) or periods == own[1]):
                raise ValueError(
                    f"the communicator has the grid {own[0]} and the periods {own[1]}, which "
                    f"ranks={grid} and periodic={periodic} contradict"
                )
            grid, periods = own
        elif grid is None:
            grid = tuple((mpi().Compute_dims if is_mpi(comm) else _squarest)(ranks.size, self.axes))
        if len(grid) != self.axes or math.prod(grid) != ranks.size:
            raise ValueError(
                f"a process grid of {grid} does not fit {ranks.size} rank(s) and {self.axes} axes"
            )
        return grid, periods

    def _rank_at(self, place: tuple[int, ...]) -> int:
        return int(np.ravel_multi_index(place, self.grid))

    def _in_reach(self, a: int) -> set[int]:
        axis, mine = self._axes[a], self._place[a]
        askers = (
            b for b in axis.near(mine) if any(s.owner == mine for s in axis.stretches(b, True))
        )
        return {mine, *askers, *(stretch.owner for stretch in axis.stretches(mine, True))}

    def check_shape(
        self, shape: tuple[int, ...], stagger: tuple[int, ...], name: str, is_source: bool
    ) -> None:
        padded = tuple(
            n + sum(axis.width) + (a in stagger)
            for a, (n, axis) in enumerate(zip(self.shape, self._axes, strict=True))
        )
        if shape != padded:
            raise ValueError(
                f"{name} has the shape {shape} along its mesh axes, but {self.shape} cells with "
                f"their ghosts{' and staggering' if stagger else ''} make {padded}"
            )

    def _boxes(self, per_axis: list[list[Any]]) -> Iterator[tuple[int, tuple[_Stretch, ...]]]:
        """Each ghost box that (block, stretch) pairs along the axes make, with the blocks' rank."""
        for pairs in product(*per_axis):
            place, box = zip(*pairs, strict=True)
            ghost_axes = sum(stretch.is_ghost for stretch in box)
            if ghost_axes == 1 or (ghost_axes and self._corners):
                yield self._rank_at(place), box

    def targets(self, stagger: tuple[int, ...]) -> Regions:
        per_axis = [
            [(stretch.owner, stretch) for stretch in axis.stretches(self._place[a], a in stagger)]
            for a, axis in enumerate(self._axes)
        ]
        regions: Regions = {}
        for rank, box in self._boxes(per_axis):
            regions.setdefault(rank, []).append(tuple(stretch.here for stretch in box))
        return regions

    def sources(self, stagger: tuple[int, ...]) -> Regions:
        per_axis = [
            [
                (block, stretch)
                for block in axis.near(self._place[a])
                for stretch in axis.stretches(block, a in stagger)
                if stretch.owner == self._place[a]
            ]
            for a, axis in enumerate(self._axes)
        ]
        regions: Regions = {}
        for rank, box in self._boxes(per_axis):
            regions.setdefault(rank, []).append(tuple(stretch.there for stretch in box))
        return regions


def _squarest(size: int, axes: int) -> list[int]:
    """The falling factors of `size` that lie closest together."""
    if axes == 1:
        return [size]
    lows = [n for n in range(1, math.isqrt(size) + 1) if not size % n and n**axes <= size]
    grids = (sorted([*_squarest(size // low, axes - 1), low], reverse=True) for low in lows)
    return min(grids, key=lambda grid: (grid[0] - grid[-1], grid))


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


def _as_list(value: Any) -> list[Any]:
    return list(value) if np.iterable(value) else [value]


def low_and_high(width: Any) -> tuple[int, int]:
    sides = list(width) if np.iterable(width) else [width, width]
    if len(sides) != 2:
        raise ValueError(f"an axis has one width or a (low, high) pair, not {width!r}")
    return integer(sides[0], "a width", 0), integer(sides[1], "a width", 0)


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        raise TypeError(f"{name} takes True or False, not {value!r}")
    return bool(value)
