"""Selections: whole arrays, and the parts of arrays that `take` names."""

import math
import operator
from abc import ABC, abstractmethod
from typing import NoReturn, Self, TypeAlias

import numpy as np

from ...layout import (
    Datarep,
    Datatype,
    Integers,
    Layout,
    Step,
    array_layout,
    axes_layout,
    step_of_list,
)
from ...memory import Array, Dtype, View, view_of

# A shape, and the type of its elements.
Contents = tuple[tuple[int, ...], Dtype | Datatype]


class Selection(ABC):
    """Part of an array, from `take`, `cast` or `typed`. Each call looks at the array anew."""

    array: object

    @abstractmethod
    def layout(self, view: View, datarep: Datarep) -> Layout:
        """Where the values lie in a view of the array."""

    @abstractmethod
    def contents(self, view: View) -> Contents:
        """The shape and the type of what is selected."""

    @property
    def __array_interface__(self) -> NoReturn:
        raise TypeError(
            "a selection from take or typed, or a cast, cannot stand where an array or a buffer "
            "is needed; pass the array itself, or make one with dunnage.asarray or dunnage.pack"
        )

    def over(self, array: object) -> Self:
        """The same part of another array."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), array=array)
        return other


Selectable: TypeAlias = Array | Selection


def view_under(selection: object) -> View:
    """The view of the whole array that a selection is part of."""
    return view_of(selection.array if isinstance(selection, Selection) else selection)


def layout_of(selection: object, view: View, datarep: Datarep) -> Layout:
    if isinstance(selection, Selection):
        return selection.layout(view, datarep)
    return array_layout(view.shape, view.strides, view.dtype, datarep)


def contents(selection: object, view: View) -> Contents:
    return (
        selection.contents(view) if isinstance(selection, Selection) else (view.shape, view.dtype)
    )


class Taken(Selection):
    """What `np.take` would give, without the copy."""

    def __init__(self, array: object, index: Integers, axis: int | None) -> None:
        view = view_of(array)
        self.array = array
        self._whole_shape, self.dtype = view.shape, view.dtype
        if axis is not None:
            axis = np.lib.array_utils.normalize_axis_index(operator.index(axis), len(view.shape))
        self._axis = axis
        length = math.prod(view.shape) if axis is None else view.shape[axis]
        before, after = ((), ()) if axis is None else (view.shape[:axis], view.shape[axis + 1 :])
        self.shape = (*before, *index.shape, *after)
        self._count = index.size
        self._start, self._step = step_of_list(_in_range(index, length, axis))
        self._layouts: dict[object, Layout] = {}
        self.layout(view, "native")

    def contents(self, view: View) -> Contents:
        return self.shape, view.dtype

    def layout(self, view: View, datarep: Datarep) -> Layout:
        if view.shape != self._whole_shape:
            raise ValueError(
                f"the index was checked against shape {self._whole_shape}, "
                f"but the array now has shape {view.shape}"
            )
        key = (view.strides, view.dtype, datarep)
        layout = self._layouts.get(key)
        if layout is None:
            layout = self._lay_out(view, datarep)
            self._layouts = {key: layout}
        return layout

    def _lay_out(self, view: View, datarep: Datarep) -> Layout:
        axes = [
            (count, Step(stride)) for count, stride in zip(view.shape, view.strides, strict=True)
        ]
        start, step, axis = self._start, self._step, self._axis
        if axis is None:
            axis, axes = 0, [(0, Step(view.dtype.itemsize))]
            if view.contiguous_bytes() is None:
                # No one stride goes through the array, so the list becomes one of offsets.
                unit = math.gcd(*view.strides) or 1
                places = np.unravel_index(start + step.offsets(self._count), view.shape)
                offsets = sum(p * (s // unit) for p, s in zip(places, view.strides, strict=True))
                (start, step), axes = step_of_list(np.asarray(offsets)), [(0, Step(unit))]
        stride = axes[axis][1].stride
        axes[axis] = (self._count, Step(step.stride * stride, step.indices if stride else None))
        return axes_layout(axes, view.dtype, datarep).shifted(start * stride)

    def __repr__(self) -> str:
        return f"<selection of shape {self.shape} and type {self.dtype}, from take>"


def _in_range(index: Integers, length: int, axis: int | None) -> Integers:
    """A private, flat copy of the index, with negative entries counted from the end."""
    # Copied before it is checked, so that no other thread can change it in between.
    index = np.array(index, order="C").ravel()
    if not index.size:
        return index
    low, high = int(index.min()), int(index.max())
    if low < -length or high >= length:
        where = "the flattened array" if axis is None else f"axis {axis}"
        bad = high if high >= length else low
        raise IndexError(f"index {bad} is out of range for {where}, of size {length}")
    if low < 0 or index.dtype.kind == "u" or not index.dtype.isnative:
        index = index.astype(np.int64)
        index[index < 0] += length
    return index
