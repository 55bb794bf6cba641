"""Random block grids, and what NumPy says their halos must do."""

from typing import NamedTuple

import numpy as np
from arrays import PADDED, WIDE, assign_values, random_array
from launching import world

import dunnage as dn

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


class Blocks(NamedTuple):
    cells: list  # For each axis, each block's cells.
    widths: list
    periodic: list
    corners: bool

    @property
    def grid(self):
        return tuple(map(len, self.cells))

    def halo(self, comm, **options):
        place = np.unravel_index(world.rank, self.grid)
        shape = [cells[at] for cells, at in zip(self.cells, place, strict=True)]
        return dn.Halo.grid(
            shape, self.widths, comm, self.grid, self.periodic, self.corners, **options
        )

    def points(self, rank, stagger):
        """For each local point: its global number, if it is owned, and if it is filled."""
        numbers, outside, ghost_axes = np.zeros((), int), np.zeros((), bool), np.zeros((), int)
        for axis, at in enumerate(np.unravel_index(rank, self.grid)):
            cells, (low, high), wraps = self.cells[axis], self.widths[axis], self.periodic[axis]
            start, stop, total = sum(cells[:at]), sum(cells[: at + 1]), sum(cells)
            extra = axis in stagger and not wraps and total > 0
            places = np.arange(start - low, stop + (axis in stagger) + high)
            ghost = (places < start) | (places >= stop + (extra and start < stop == total))
            beyond = (
                (places < 0) | (places >= total + extra)
                if not (wraps and total)
                else places != places
            )
            numbers = np.add.outer(numbers * (total + 1), places % max(total + extra, 1))
            outside = np.logical_or.outer(outside, beyond)
            ghost_axes = np.add.outer(ghost_axes, ghost.astype(int))
        filled = ~outside & ((ghost_axes == 1) | ((ghost_axes > 1) & self.corners))
        return numbers, ghost_axes == 0, filled


def random_blocks(rng, ranks):
    axes = int(rng.integers(1, 4))
    grid = [1] * axes
    for factor in {1: [], 4: [2, 2]}.get(ranks, [ranks]):
        grid[rng.integers(axes)] *= factor
    cells = [rng.choice([0, 1, 2, 5, 9], n, p=[0.1, 0.2, 0.2, 0.3, 0.2]).tolist() for n in grid]
    widths = [tuple(rng.choice([0, 1, 2, 2, 4], 2).tolist()) for _ in grid]
    return Blocks(cells, widths, (rng.random(axes) < 0.6).tolist(), bool(rng.random() < 0.7))


def random_field(rng, blocks, rank, size, op):
    """This rank's array, where its mesh axes start, its stagger, and what the array must become."""
    types = ["f8", "i2", "f4"] if op else ["f8", "f8", "u1", ">f4", PADDED, WIDE]
    dtype, seed = np.dtype(types[rng.integers(len(types))]), int(rng.integers(1000))
    stagger = tuple(np.flatnonzero(rng.random(len(blocks.grid)) < 0.25).tolist())
    components, leading = [(), (), (3,)][rng.integers(3)], bool(rng.integers(2))
    points = [blocks.points(r, stagger) for r in range(size)]
    arrays = [
        random_array((*p[0].shape, *components), dtype, seed + r) for r, p in enumerate(points)
    ]
    if op:
        arrays = [
            np.random.default_rng(seed + r).integers(-99, 99, a.shape).astype(dtype)
            for r, a in enumerate(arrays)
        ]
    whole = np.zeros((np.prod([sum(c) + 1 for c in blocks.cells]), *components), dtype)
    for (numbers, owned, _), array in zip(points, arrays, strict=True):
        assign_values(whole, array[owned], numbers[owned])
    for (numbers, _, filled), array in zip(points, arrays, strict=True) if op else ():
        UFUNCS[op].at(whole, numbers[filled], array[filled])
    (numbers, owned, filled), array = points[rank], arrays[rank]
    changed = owned if op else filled

    def finish():
        assign_values(array, whole[numbers[changed]], changed)

    view = np.moveaxis(array, -1, 0) if components and leading else array
    return array, view, int(view is not array), stagger, finish
