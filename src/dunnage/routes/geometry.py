"""Where a rank's block lies: in the whole grid, and in a field with ghosts."""

from __future__ import annotations

from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ..layout import integer
from ..memory import Array, DeviceArray
from ..packing import asarray, take
from .patterns.graphs import FROM_ZERO
from .patterns.grids import Grid
from .patterns.lists import Mesh
from .patterns.regions import Pattern

T = TypeVar("T")


class Geometry:
    """A halo's attributes. Grids and meshes have `shape`, `owned` and `part` in common."""

    _pattern: Pattern

    @property
    def _grid(self) -> Grid:
        if not isinstance(self._pattern, Grid):
            raise AttributeError("only a halo from Halo.split or Halo.grid has this attribute")
        return self._pattern

    @property
    def owned(self) -> tuple[slice, ...]:
        """The owned cells, as slices of a padded field."""
        try:
            region = self._pattern.owned(())
        except ValueError as error:
            raise AttributeError(*error.args) from None
        return tuple(slice(points.start, points.start + points.turns) for points in region)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of owned cells along each axis."""
        return tuple(part.stop - part.start for part in self.owned)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The process grid: the number of blocks along each axis."""
        return self._grid.grid

    @property
    def coords(self) -> tuple[int, ...]:
        """This rank's place in the process grid, which is numbered row-major."""
        return self._grid.place

    @property
    def global_shape(self) -> tuple[int, ...]:
        """The number of cells in the whole grid along each axis."""
        return tuple(axis.edges[-1] for axis in self._grid.cuts)

    @property
    def slices(self) -> tuple[slice, ...]:
        """This rank's block, as slices of the global array."""
        places = zip(self._grid.cuts, self.coords, strict=True)
        return tuple(slice(*axis.edges[at : at + 2]) for axis, at in places)

    @property
    def offset(self) -> tuple[int, ...]:
        """The global index of the first owned cell."""
        return tuple(part.start for part in self.slices)

    @property
    def inner(self) -> tuple[slice, ...]:
        """In a padded field, the owned cells whose stencil, as wide as the halo, reads no ghost."""
        parts = []
        for axis, owned in zip(self._grid.cuts, self.owned, strict=True):
            start = min(owned.start + axis.width[0], owned.stop)
            parts.append(slice(start, max(start, owned.stop - axis.width[1])))
        return tuple(parts)

    @property
    def shell(self) -> list[tuple[slice, ...]]:
        """The other owned cells, as disjoint, non-empty boxes in a padded field."""
        inner, owned = self.inner, self.owned
        boxes = (
            (*inner[:axis], side, *owned[axis + 1 :])
            for axis, (a, b) in enumerate(zip(owned, inner, strict=True))
            for side in (slice(a.start, b.start), slice(b.stop, a.stop))
        )
        return [box for box in boxes if all(part.start < part.stop for part in box)]

    @property
    def ids(self) -> NDArray[np.int64]:
        """On a mesh, a copy of the global ids of a padded field's points: owned, then ghosts."""
        if not isinstance(self._pattern, Mesh) or self._pattern.ids is None:
            raise AttributeError("only a halo from Halo.from_ids or Halo.from_graph has ids")
        return self._pattern.ids.copy()

    def _elements(self, side: int) -> NDArray[np.int64]:
        if not isinstance(self._pattern, Mesh) or self._pattern.elements is None:
            raise AttributeError("only a halo from Halo.from_graph has elements")
        return self._pattern.elements[side].copy()

    @property
    def elements(self) -> NDArray[np.int64]:
        """From `from_graph`, a copy of the rows with an owned point, to index a padded field.

        Shorter rows are filled up with -1.
        """
        return self._elements(1)

    @property
    def element_ids(self) -> NDArray[np.int64]:
        """The index of each row of `elements` among the rows that this rank gave, in rising order.

        With `partitioned=True`, the numbers count through all ranks' rows, in the ranks' order.
        """
        return self._elements(0)

    def part(self, whole: T, axis: int = 0) -> T:
        """The owned cells of a global array: a view of a grid's block, or a copy of mesh points.

        Args:
            whole: anything with a shape and indexing. On a mesh, its index is the points' id.
            axis: where the mesh axes start.

        Raises:
            ValueError: if it has not the shape of the whole grid or mesh.

        >>> dn.Halo.from_ids([2, 0], []).part(np.array([10, 11, 12])).tolist()
        [12, 10]
        """
        array: Any = whole
        shape, axes, axis = tuple(array.shape), self._pattern.axes, integer(axis, "axis")
        if not 0 <= (start := axis + len(shape) if axis < 0 else axis) <= len(shape) - axes:
            raise ValueError(f"the shape {shape} has no {axes} mesh axes from axis {axis} on")
        own: tuple[Any, ...]
        if not isinstance(self._pattern, Grid):
            own = (ids := self.ids[self.owned],)
            if (count := getattr(self._pattern, "count", None)) not in (None, shape[start]):
                more = "if the last have no element, give from_graph their number as owner"
                raise ValueError(
                    f"the mesh has {count:,} points, but the array has {shape[start]:,} along axis "
                    f"{axis}; {more if shape[start] > (count or 0) else FROM_ZERO}"
                )
            if len(ids) and not 0 <= ids.min() <= ids.max() < shape[start]:
                raise ValueError(
                    f"this rank owns ids from {ids.min()} to {ids.max()}, but the array has "
                    f"{shape[start]:,} points along axis {axis}; {FROM_ZERO}"
                )
        elif shape[start : start + axes] == self.global_shape:
            own = self.slices
        else:
            raise ValueError(
                f"the whole grid has the shape {self.global_shape}, but the array has "
                f"{shape[start:]} from axis {axis} on"
            )
        if isinstance(array, DeviceArray) and not isinstance(own[0], slice):
            return cast(T, asarray(take(array, own[0], start), array.device))
        key = (slice(None),) * start + own
        return cast(T, array[key if len(key) > 1 else key[0]])

    def at(self, *index: int | slice, axis: int = 0, of: Array | None = None) -> tuple[slice, ...]:
        """The key of this rank's owned cells among those that a global index selects.

        On other ranks it selects nothing. An integer keeps its axis, with a length of 1 or 0.

        Args:
            index: for the grid's first axes, integers or slices that step forwards.
            axis: how many axes of components come before those.
            of: the field that the key is for, with or without its ghosts. By default it has none.

        Raises:
            IndexError: for too many entries, or an integer that is out of range.
            ValueError: if `of` has neither the owned shape nor the padded one.

        >>> u = np.zeros((halo := dn.Halo.split((2, 3), 1)).shape, int)
        >>> u[halo.at(-1, slice(1, None), of=u)] = 7
        >>> u.tolist()
        [[0, 0, 0], [0, 7, 7]]
        """
        if len(index) > len(self.slices):
            raise IndexError(f"the index has {len(index)} entries for {len(self.slices)} axes")
        axis, own = (
            integer(axis, "axis", 0),
            list(map(_within, index, self.global_shape, self.slices)),
        )
        shape = self.shape if of is None else tuple(np.shape(of)[axis:][: len(self.shape)])  # type: ignore[arg-type]
        if shape != self.shape:
            if shape != (padded := self._pattern.padded_shape(())):
                raise ValueError(
                    f"of has the shape {shape} from axis {axis} on, but this rank's fields have "
                    f"{self.shape}, or {padded} with their ghosts"
                )
            own = [
                slice(part.start + owned.start, part.stop + owned.start, part.step)
                for part, owned in zip(own, self.owned, strict=False)
            ] + list(self.owned[len(own) :])
        return (slice(None),) * axis + tuple(own)


def _within(entry: int | slice, length: int, block: slice) -> slice:
    if isinstance(entry, slice):
        points = range(length)[entry]
        if points.step < 0:
            raise ValueError(f"a slice must step forwards, unlike {entry}")
    elif -length <= (cell := integer(entry, "each entry that is no slice")) < length:
        points = range(cell % length, cell % length + 1)
    else:
        raise IndexError(f"index {entry} is out of range for an axis of {length} cells")
    first, last = (len(range(points.start, end, points.step)) for end in (block.start, block.stop))
    if not (own := points[first:last]):
        return slice(0, 0)
    return slice(own[0] - block.start, own[-1] + 1 - block.start, own.step)
