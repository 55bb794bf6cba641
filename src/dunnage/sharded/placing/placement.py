"""The arguments that say how an array is cut, checked."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ...layout import integer, real
from ...routes import as_flag, low_and_high, per_axis
from .device_lists import Tree, device_tree

# For each split axis, a sequence or None.
Shares = tuple[tuple[Any, ...] | None, ...]


class Placement(NamedTuple):
    """What one rank asks for. Tuples have an entry for each split axis."""

    axes: tuple[int, ...]
    # Whether `axis` was a sequence, so that other arguments and attributes are too.
    several: bool
    grid: tuple[int, ...] | None
    halo: tuple[tuple[int, int], ...]
    periodic: tuple[bool, ...]
    tree: Tree
    weights: Shares
    sizes: Shares

    @classmethod
    def checked(
        cls,
        shape: tuple[int, ...],
        devices: Any,
        axis: Any,
        weights: Any,
        sizes: Any,
        halo: Any,
        periodic: Any,
        grid: Any,
    ) -> "Placement":
        axes, several = split_axes(shape, axis)
        ghosts = _halos(halo, len(axes), several), _periods(periodic, len(axes), several)
        shares = _shares(weights, sizes, len(axes), several)
        tree = device_tree(devices)
        return cls(axes, several, checked_grid(grid, len(axes)), *ghosts, tree, *shares)

    def agreed(self) -> dict[str, object]:
        named = {"axis": self.axes, "halo": self.halo, "periodic": self.periodic}
        return {name: self.shown(value) for name, value in named.items()} | {"grid": self.grid}

    def shown(self, values: tuple[Any, ...]) -> Any:
        """One value for each split axis, as the user spells it."""
        return values if self.several else values[0]

    def changed(
        self,
        shape: tuple[int, ...],
        devices: Any,
        axis: Any,
        weights: Any,
        sizes: Any,
        halo: Any,
        periodic: Any,
        grid: Any,
    ) -> "Placement":
        """The same, but for the arguments that are not None."""
        axes, several = (self.axes, self.several) if axis is None else split_axes(shape, axis)
        count, tree = len(axes), self.tree if devices is None else device_tree(devices)
        grid = checked_grid(grid, count)
        alike = count == len(self.axes) and grid in (None, self.grid)
        if alike and devices is None and weights is None and sizes is None:
            grid, shares = self.grid if count > 1 else grid, self._shares_along(axes)
        else:
            shares = _shares(weights, sizes, count, several)
        return Placement(
            axes,
            several,
            grid,
            self._kept(self.halo, axes, (0, 0)) if halo is None else _halos(halo, count, several),
            self._kept(self.periodic, axes, False)
            if periodic is None
            else _periods(periodic, count, several),
            tree,
            *shares,
        )

    def _shares_along(self, axes: tuple[int, ...]) -> tuple[Shares, Shares]:
        """On another axis, sizes become weights."""
        weights, sizes = list(self.weights), list(self.sizes)
        for n, own in enumerate(self.sizes):
            if own is not None and axes[n] != self.axes[n]:
                weights[n], sizes[n] = tuple(map(Fraction, own)) if any(own) else None, None
        return tuple(weights), tuple(sizes)

    def _kept(self, values: tuple[Any, ...], axes: tuple[int, ...], other: Any) -> tuple[Any, ...]:
        """Carry a setting over to `axes`. A new axis inherits it only if all old ones agree."""
        known = dict(zip(self.axes, values, strict=True))
        return tuple(known.get(a, values[0] if len(set(values)) == 1 else other) for a in axes)


def split_axes(shape: tuple[int, ...], axis: Any) -> tuple[tuple[int, ...], bool]:
    several = isinstance(axis, (tuple, list, range))
    axes = [integer(each, "axis") for each in (axis if several else [axis])]
    for each in axes:
        if not -len(shape) <= each < len(shape):
            raise ValueError(f"an array of shape {shape} has no axis {each} to be split along")
    axes = [each % len(shape) for each in axes]
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis must name some axes, each once, unlike {axis}")
    return tuple(axes), several


def checked_grid(grid: Any, count: int) -> tuple[int, ...] | None:
    if grid is None:
        return None
    sizes = tuple(
        integer(n, "each size in grid", 1) for n in (grid if np.iterable(grid) else [grid])
    )
    if len(sizes) != count:
        raise ValueError(f"grid has {len(sizes)} entries, but {count} axes are split")
    return sizes


def _halos(halo: Any, count: int, several: bool) -> tuple[tuple[int, int], ...]:
    return tuple(map(low_and_high, per_axis(halo, "halo", count) if several else [halo]))


def _periods(periodic: Any, count: int, several: bool) -> tuple[bool, ...]:
    flags = per_axis(periodic, "periodic", count) if several else [periodic]
    return tuple(as_flag(flag, "periodic") for flag in flags)


def _shares(weights: Any, sizes: Any, count: int, several: bool) -> tuple[Shares, Shares]:
    def each(given: Any, name: str, check: Any) -> Shares:
        if given is None:
            return (None,) * count
        lists = (
            _listed(given, name, "a list with a sequence for each split axis")
            if several
            else [given]
        )
        if len(lists) != count or (several and any(np.isscalar(own) for own in lists)):
            raise ValueError(f"{name} needs a sequence for each of the {count} split axes")
        wanted = "a flat list with one entry for each shard"
        return tuple(
            None if own is None else tuple(map(check, _listed(own, name, wanted))) for own in lists
        )

    if weights is not None and sizes is not None:
        raise ValueError("give weights or sizes, not both")
    return (
        each(weights, "weights", lambda weight: Fraction(real(weight, "each of weights", 0))),
        each(sizes, "sizes", lambda size: integer(size, "each of sizes", 0)),
    )


def _listed(values: Any, name: str, wanted: str) -> list[Any]:
    if not isinstance(values, (list, tuple, range, np.ndarray)) or not np.iterable(values):
        raise TypeError(f"{name} must be {wanted}, not {values!r}")
    return list(values)
