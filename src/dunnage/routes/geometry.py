"""Where a rank's block lies: in the whole grid, and in a field with ghosts."""

from .patterns.grids import Grid
from .patterns.regions import Pattern

Slices = tuple[slice, ...]


class Geometry:
    """A halo's attributes. A mesh from ids has `shape` and `owned`, and a grid has all."""

    _pattern: Pattern

    @property
    def _grid(self) -> Grid:
        if not isinstance(self._pattern, Grid):
            raise AttributeError("only a halo from Halo.split or Halo.grid has this attribute")
        return self._pattern

    @property
    def owned(self) -> Slices:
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
    def slices(self) -> Slices:
        """This rank's block, as slices of the global array."""
        places = zip(self._grid.cuts, self.coords, strict=True)
        return tuple(slice(*axis.edges[at : at + 2]) for axis, at in places)

    @property
    def offset(self) -> tuple[int, ...]:
        """The global index of the first owned cell."""
        return tuple(part.start for part in self.slices)

    @property
    def inner(self) -> Slices:
        """In a padded field, the owned cells whose stencil, as wide as the halo, reads no ghost."""
        parts = []
        for axis, owned in zip(self._grid.cuts, self.owned, strict=True):
            start = min(owned.start + axis.width[0], owned.stop)
            parts.append(slice(start, max(start, owned.stop - axis.width[1])))
        return tuple(parts)

    @property
    def shell(self) -> list[Slices]:
        """The other owned cells, as disjoint boxes in a padded field. None is empty."""
        inner, owned = self.inner, self.owned
        boxes = (
            (*inner[:axis], side, *owned[axis + 1 :])
            for axis, (a, b) in enumerate(zip(owned, inner, strict=True))
            for side in (slice(a.start, b.start), slice(b.stop, a.stop))
        )
        return [box for box in boxes if all(part.start < part.stop for part in box)]
