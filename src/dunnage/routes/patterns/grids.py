"""The pattern of a structured grid that is cut into blocks."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np

from ...comm import Comm, Group, is_mpi, mpi, native
from ...layout import Distribution, integer
from .axes import low_and_high
from .redistribution import Redistribution
from .regions import Region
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


class Grid(Redistribution):
    """`shape` is that of this rank's block, or with `split` that of the whole grid."""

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
        lengths = [each[-1] for each in edges]
        blocks = Distribution.cut_at(
            tuple(lengths), tuple(range(self.axes)), edges, range(ranks.size)
        )
        super().__init__(ranks.rank, blocks, None, periods, widths, self.corners)
        self.blocks = None

    def owned(self, stagger: tuple[int, ...]) -> Region:
        return tuple(axis.owned(self.place[a], a in stagger) for a, axis in enumerate(self.cuts))

    def padded_shape(self, stagger: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            points.turns + sum(axis.width) + (a in stagger)
            for a, (points, axis) in enumerate(zip(self.owned(()), self.cuts, strict=True))
        )

    def check_shape(
        self,
        shape: tuple[int, ...],
        stagger: tuple[int, ...],
        name: str,
        is_source: bool,
        block: int,
    ) -> None:
        if shape != (padded := self.padded_shape(stagger)):
            cells = tuple(points.turns for points in self.owned(()))
            raise ValueError(
                f"{name} has the shape {shape} along its mesh axes, but {cells} cells with "
                f"their ghosts{' and staggering' if stagger else ''} make {padded}"
            )


def _edges(
    ranks: Group, grid: tuple[int, ...], place: tuple[int, ...], shape: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """For each axis, where the blocks start. The ranks reduce only one row of sizes per axis."""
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
