"""Process grids: the ranks along each axis, and which axes are periodic."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...comm import Comm, is_mpi, mpi, native
from ...layout import integer

MOST_AXES = 8

Counts = tuple[int, ...]


class Unset(int):
    """The default of `periodic`. It is False, but gives way to a Cartesian communicator's own."""

    def __repr__(self) -> str:
        return "False"


UNSET = Unset()


def as_list(value: Any) -> list[Any]:
    return list(value) if np.iterable(value) else [value]


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        raise TypeError(f"{name} takes True or False, not {value!r}")
    return bool(value)


def per_axis(value: Any, name: str, axes: int) -> list[Any]:
    values = list(value) if np.iterable(value) else [value] * axes
    if len(values) != axes:
        raise ValueError(f"{name} has {len(values)} entries, but there are {axes} axes")
    return values


def topology(
    comm: Comm, size: int, axes: int, grid: Any, periodic: Any, default: Callable[[], Sequence[int]]
) -> tuple[Counts, tuple[bool, ...]]:
    """The process grid and the periods: a Cartesian communicator's, or else those given."""
    flags = per_axis(False if isinstance(periodic, Unset) else periodic, "periodic", axes)
    periods = tuple(as_flag(flag, "periodic") for flag in flags)
    if grid is not None:
        grid = tuple(integer(n, "each size in ranks", 1) for n in as_list(grid))
    if is_mpi(library := native(comm)) and library.Get_topology() == mpi().CART:
        dims, wraps, _ = mpi().Cartcomm(library).Get_topo()
        own = (tuple(dims), tuple(map(bool, wraps)))
        if grid not in (None, own[0]) or not (isinstance(periodic, Unset) or periods == own[1]):
            raise ValueError(
                f"the communicator has the grid {own[0]} and the periods {own[1]}, which "
                f"ranks={grid} and periodic={periodic} contradict"
            )
        grid, periods = own
    elif grid is None:
        grid = tuple(default())
    if len(grid) != axes or math.prod(grid) != size:
        raise ValueError(f"a process grid of {grid} does not fit {size} rank(s) and {axes} axes")
    return grid, periods


def squarest(size: int, axes: int) -> list[int]:
    """The `axes` factors of `size` that lie closest together, greatest first."""
    if axes == 1:
        return [size]
    lows = [n for n in range(1, math.isqrt(size) + 1) if not size % n and n**axes <= size]
    grids = (sorted([*squarest(size // low, axes - 1), low], reverse=True) for low in lows)
    return min(grids, key=lambda grid: (grid[0] - grid[-1], grid))


def least_halo(
    size: int, lengths: Sequence[float], widths: Sequence[float], corners: bool, cells: bool = True
) -> Counts:
    """The grid with the fewest ghosts. If the lengths count `cells`, fewer idle ranks win first."""

    def cost(grid: Counts) -> tuple[object, ...]:
        ghosts = [count * width for count, width in zip(grid, widths, strict=True)]
        if corners:
            halo = math.prod(map(sum, zip(lengths, ghosts, strict=True)))
        else:
            halo = sum(
                g * math.prod([*lengths[:a], *lengths[a + 1 :]]) for a, g in enumerate(ghosts)
            )
        busy = math.prod(map(min, grid, lengths)) if cells else 0
        # Among equals, cuts along the first axes leave the longest rows.
        return -busy, float(f"{halo:.12e}"), max(grid), grid[::-1]

    return min(_grids(size, len(lengths)), key=cost)


def _grids(size: int, axes: int) -> Iterator[Counts]:
    if axes == 1:
        yield (size,)
        return
    lows = [n for n in range(1, math.isqrt(size) + 1) if not size % n]
    for first in {*lows, *(size // low for low in lows)}:
        yield from ((first, *rest) for rest in _grids(size // first, axes - 1))


def even_edges(length: int, parts: int) -> Counts:
    """Where `np.array_split` cuts."""
    return tuple(n * (length // parts) + min(n, length % parts) for n in range(parts + 1))
