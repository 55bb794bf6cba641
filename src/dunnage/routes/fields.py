"""Fields: arrays with mesh axes, and the layouts of their regions."""

import operator
import pickle
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..layout import Layout, Step, array_layout, axes_layout, cast_layout, integer, value_type
from ..memory import Array, Dtype, DtypeLike, View, pass_interrupt, value_dtype, view_of
from ..packing import scalar_of
from .boundaries import Boundary, Rules, rules_of, spelled
from .patterns.regions import Region, is_negated, travels

_Held = TypeVar("_Held", bound=Array, covariant=True)


@dataclass(frozen=True, eq=False)
class Field(Generic[_Held]):
    """An array with settings of its own, for an exchange.

    Args:
        array: of any library and device.
        axis: where the mesh axes start.
        stagger: the mesh axes along which the values lie on faces, and so number one more.
        boundary: what fills the ghosts beyond a grid's non-periodic edges: one rule, or for each
            axis a rule or a (low, high) pair. A rule is None, which leaves them alone, a number,
            "edge", "symmetric" or "reflect" as in `np.pad`, or "antisymmetric".
        dtype: the type that the values travel in, as for `cast`.

    >>> import numpy as np
    >>> u = np.array([0, 1, 2, 3, 0])
    >>> Halo.split((3,), 1).exchange(Field(u, boundary=[(9, "antisymmetric")]))
    >>> u.tolist()
    [9, 1, 2, 3, -3]
    """

    array: _Held
    axis: int = 0
    stagger: Sequence[int] | int = ()
    _: KW_ONLY
    boundary: Boundary = None
    dtype: DtypeLike | None = None


FieldLike: TypeAlias = Array | Field[Array]


class FieldForm(NamedTuple):
    """Everything about a field but its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Dtype
    axis: int
    axes: int
    stagger: tuple[int, ...] = ()
    boundary: Rules = ()
    # The scalar type that the values are sent as, if it is not the field's own.
    wire: str = ""
    # For a field without ghosts, where its first point would lie in one with them.
    origin: tuple[int, ...] = ()

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        return self.shape[self.axis : self.axis + self.axes]

    def agreed(self) -> tuple[object, ...]:
        """What must be the same on both sides of a message."""
        before, after = self.shape[: self.axis], self.shape[self.axis + self.axes :]
        extras = filter(None, (spelled(self.boundary), self.wire))
        return _name(self.dtype), before, after, self.stagger, *extras

    def whole(self) -> Layout:
        return array_layout(self.shape, self.strides, self.dtype, "native")

    def loops(self, region: Region) -> tuple[int, list[tuple[int, Step]]]:
        """A region's offset in bytes, and its count and step along each of the array's axes."""
        axes = [
            (count, Step(stride)) for count, stride in zip(self.shape, self.strides, strict=True)
        ]
        offset = -sum(map(operator.mul, self.origin, self.strides[self.axis :]))
        for at, points in enumerate(region, self.axis):
            step = points.step
            axes[at] = (points.turns, Step(step.stride * self.strides[at], step.indices))
            offset += points.start * self.strides[at]
        return offset, axes

    def layout(self, region: Region) -> Layout:
        offset, axes = self.loops(region)
        return axes_layout(axes, self.dtype, "native").shifted(offset)

    def conversion(self, region: Region, reading: bool) -> tuple[str, bool]:
        """The kind that a region's values are rounded to, if any, and whether signs change."""
        return self.wire if self.wire and travels(region) else "", reading and is_negated(region)

    def carried(self, region: Region, reading: bool) -> Layout:
        """As `layout`, with the conversion for a message. The side that reads changes any signs."""
        layout, (wire, negated) = self.layout(region), self.conversion(region, reading)
        if not (wire or negated):
            return layout
        stored = scalar_of(self.dtype)
        return cast_layout(layout, stored._replace(negated=negated), wire or stored.kind, "native")

    def packed(self, region: Region) -> "FieldForm":
        """The form that a region has in a message."""
        shape = list(self.shape)
        shape[self.axis : self.axis + self.axes] = [points.turns for points in region]
        strides = np.cumprod([self.dtype.itemsize, *shape[:0:-1]])[::-1].tolist()
        return self._replace(shape=tuple(shape), strides=tuple(strides), origin=())


@lru_cache(maxsize=256)
def _name(dtype: Dtype) -> str:
    return str(value_type(dtype))


def arrays_of(fields: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([field.array if isinstance(field, Field) else field for field in fields])


def unwrapped(fields: tuple[Any, ...], boundary: Boundary) -> tuple[tuple[Any, ...], Hashable]:
    """The arrays, and a key that is equal only for equal settings. Nothing is checked."""
    plain = Field not in map(type, fields)
    if plain and (boundary is None or type(boundary) in (int, str)):
        return fields, boundary
    settings = [
        (f.axis, f.stagger, f.boundary, f.dtype) if type(f) is Field else None for f in fields
    ]
    try:
        # Unlike hashing, pickling accepts lists, and tells 0.0 from -0.0.
        key: Hashable = pickle.dumps((settings, boundary))
    except Exception as error:
        pass_interrupt(error)
        key = object()
    return tuple([f.array if type(f) is Field else f for f in fields]), key


def describe(
    field: object, axis: int, axes: int, name: str, written: bool, boundary: Boundary = None
) -> tuple[View, FieldForm]:
    """Check a field, and return its view and form. A Field's own axis and boundary come first."""
    stagger: tuple[int, ...] = ()
    wire = None
    if isinstance(field, Field):
        boundary = boundary if field.boundary is None else field.boundary
        stagger, wire = staggered(field.stagger, axes), field.dtype
        field, axis = field.array, field.axis
    view = view_of(field)
    axis, ndim = operator.index(axis), len(view.shape)
    start = axis + ndim if axis < 0 else axis
    if not 0 <= start <= ndim - axes:
        raise ValueError(
            f"{name} has the shape {view.shape}, which has no {axes} mesh axes from axis {axis} on"
        )
    if written and view.readonly:
        raise ValueError(f"{name} is read-only, so it cannot be written")
    rules = () if boundary is None else rules_of(boundary, axes, view.dtype)
    kind = "" if wire is None else _wire_kind(view.dtype, value_dtype(wire), name)
    return view, FieldForm(view.shape, view.strides, view.dtype, start, axes, stagger, rules, kind)


def staggered(given: Any, axes: int) -> tuple[int, ...]:
    chosen = [integer(a, "an axis in stagger") for a in (given if np.iterable(given) else [given])]
    if any(isinstance(a, bool) for a in np.ravel(given).tolist()) or not all(
        -axes <= a < axes for a in chosen
    ):
        raise ValueError(f"stagger must list some of the {axes} mesh axes, not {given!r}")
    return tuple(sorted({a % axes for a in chosen}))


def _wire_kind(dtype: Dtype, wire: Dtype, name: str) -> str:
    if value_type(dtype) == value_type(wire):
        return ""
    stored, kind = scalar_of(dtype).kind, scalar_of(wire).kind
    if stored.startswith("complex") != kind.startswith("complex"):
        raise TypeError(f"{name} holds {stored}, which cannot travel as {kind} and come back")
    return kind
