"""Fields: arrays with mesh axes, and the layouts of their regions."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..layout import Layout, Step, array_layout, axes_layout, integer, value_type
from ..memory import Dtype, View, view_of
from .patterns.regions import Region


@dataclass(frozen=True, eq=False)
class Field:
    """An array that needs its own `axis`, or lies on the faces along the mesh axes in `stagger`."""

    __module__ = "dunnage"

    array: Any
    axis: int = 0
    stagger: Sequence[int] | int = ()


class Form(NamedTuple):
    """All about a field but its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Dtype
    axis: int
    axes: int
    stagger: tuple[int, ...]

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        return self.shape[self.axis : self.axis + self.axes]

    def agreed(self) -> tuple[object, ...]:
        """What must be the same on both sides of a message."""
        before, after = self.shape[: self.axis], self.shape[self.axis + self.axes :]
        return str(value_type(self.dtype)), before, after, self.stagger

    def whole(self) -> Layout:
        return array_layout(self.shape, self.strides, self.dtype, "native")

    def layout(self, region: Region) -> Layout:
        axes = [
            (count, Step(stride)) for count, stride in zip(self.shape, self.strides, strict=True)
        ]
        offset = 0
        for at, (start, turns, step) in enumerate(region, self.axis):
            axes[at] = (turns, Step(step.stride * self.strides[at], step.indices))
            offset += start * self.strides[at]
        return axes_layout(axes, self.dtype, "native").shifted(offset)

    def packed(self, region: Region) -> "Form":
        """The form that a region has in a message."""
        shape = list(self.shape)
        shape[self.axis : self.axis + self.axes] = [points.turns for points in region]
        strides = np.cumprod([self.dtype.itemsize, *shape[:0:-1]])[::-1].tolist()
        return self._replace(shape=tuple(shape), strides=tuple(strides))


def describe(field: object, axis: int, axes: int, name: str, written: bool) -> tuple[View, Form]:
    stagger: tuple[int, ...] = ()
    if isinstance(field, Field):
        given: Any = field.stagger
        chosen = [
            integer(a, "an axis in stagger") for a in (given if np.iterable(given) else [given])
        ]
        if any(isinstance(a, bool) for a in np.ravel(given).tolist()) or not all(
            -axes <= a < axes for a in chosen
        ):
            raise ValueError(f"stagger must list some of the {axes} mesh axes, not {given!r}")
        field, axis, stagger = field.array, field.axis, tuple(sorted({a % axes for a in chosen}))
    view = view_of(field)
    axis, ndim = operator.index(axis), len(view.shape)
    start = axis + ndim if axis < 0 else axis
    if not 0 <= start <= ndim - axes:
        raise ValueError(
            f"{name} has the shape {view.shape}, which has no {axes} mesh axes from axis {axis} on"
        )
    if written and view.readonly:
        raise ValueError(f"{name} is read-only, so it cannot be written")
    return view, Form(view.shape, view.strides, view.dtype, start, axes, stagger)
