"""The pattern of a structured grid that is cut into blocks."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, count, product
from typing import Any, NamedTuple

import numpy as np

from ..layout import integer
from .library import mpi
from .patterns import Contribution, Pattern, Points, Region, Regions
from .ranks import Ranks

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


class Grid(Pattern):
    def __init__(
        self, ranks: Ranks, shape: Any, width: Any, grid: Any, periodic: Any, corners: Any
    ) -> None:
        with ranks.together():
            self.shape = tuple(integer(n, "each size in shape", 0) for n in _as_list(shape))
            self.axes = len(self.shape)
            if not 1 <= self.axes <= _MOST_AXES:
                raise ValueError(f"shape must have from 1 to {_MOST_AXES} axes, not {self.axes}")
            widths = tuple(map(low_and_high, self._per_axis(width, "width")))
            self.grid, periods = self._topology(ranks, grid, periodic)
            self._corners = as_flag(corners, "corners")
        ranks.agree(ranks=self.grid, width=widths, periodic=periods, corners=self._corners)
        sizes = np.array(ranks.gather(self.shape)).reshape(*self.grid, self.axes)
        self._axes = [Axis(_edges(sizes, a), widths[a], periods[a]) for a in range(self.axes)]
        for axis in self._axes:
            axis.check()
        self._place = tuple(int(n) for n in np.unravel_index(ranks.rank, self.grid))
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
        self, ranks: Ranks, grid: Any, periodic: Any
    ) -> tuple[tuple[int, ...], tuple[bool, ...]]:
        flags = self._per_axis(False if isinstance(periodic, Unset) else periodic, "periodic")
        periods = tuple(as_flag(flag, "periodic") for flag in flags)
        if grid is not None:
            grid = tuple(integer(n, "each size in ranks", 1) for n in _as_list(grid))
        if ranks.comm is not None and ranks.comm.Get_topology() == mpi().CART:
            dims, wraps, _ = mpi().Cartcomm(ranks.comm).Get_topo()
            own = (tuple(dims), tuple(map(bool, wraps)))
            if grid not in (None, own[0]) or not (isinstance(periodic, Unset) or periods == own[1]):
                raise ValueError(
                    f"the communicator has the grid {own[0]} and the periods {own[1]}, which "
                    f"ranks={grid} and periodic={periodic} contradict"
                )
            grid, periods = own
        elif grid is None:
            grid = (
                tuple(mpi().Compute_dims(ranks.size, self.axes))
                if ranks.size > 1
                else (1,) * self.axes
            )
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
            b for b in range(self.grid[a]) if any(s.owner == mine for s in axis.stretches(b, True))
        )
        return {mine, *askers, *(stretch.owner for stretch in axis.stretches(mine, True))}

    def check_shape(self, shape: tuple[int, ...], stagger: tuple[int, ...], name: str) -> None:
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

    def ghosts(self, stagger: tuple[int, ...]) -> Regions:
        per_axis = [
            [(stretch.owner, stretch) for stretch in axis.stretches(self._place[a], a in stagger)]
            for a, axis in enumerate(self._axes)
        ]
        regions: Regions = {}
        for rank, box in self._boxes(per_axis):
            regions.setdefault(rank, []).append(tuple(stretch.here for stretch in box))
        return regions

    def owned(self, stagger: tuple[int, ...]) -> Regions:
        per_axis = [
            [
                (block, stretch)
                for block in range(self.grid[a])
                for stretch in axis.stretches(block, a in stagger)
                if stretch.owner == self._place[a]
            ]
            for a, axis in enumerate(self._axes)
        ]
        regions: Regions = {}
        for rank, box in self._boxes(per_axis):
            regions.setdefault(rank, []).append(tuple(stretch.there for stretch in box))
        return regions

    def contributions(self, stagger: tuple[int, ...]) -> Iterator[Contribution]:
        earlier: list[Contribution] = []
        for peer, regions in sorted(self.owned(stagger).items()):
            for number, region in enumerate(regions):
                taken = {other.round for other in earlier if _boxes_meet(other.owned, region)}
                free = next(n for n in count() if n not in taken)
                whole = tuple(Points(0, points.turns) for points in region)
                earlier.append(Contribution(free, peer, number, whole, region))
        return iter(earlier)


def _boxes_meet(first: Region, second: Region) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a.start < b.start + b.turns and b.start < a.start + a.turns for a, b in pairs)


def _edges(sizes: Any, a: int) -> tuple[int, ...]:
    along = np.moveaxis(sizes[..., a], a, 0).reshape(sizes.shape[a], -1)
    for block, row in enumerate(along):
        if row.min() != row.max():
            raise ValueError(
                f"the ranks at place {block} along axis {a} must have equally many cells along "
                f"it, but have from {row.min()} to {row.max()}"
            )
    return tuple(accumulate(along[:, 0].tolist(), initial=0))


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
