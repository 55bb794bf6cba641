"""Selections that are cast to another type as they move."""

from functools import lru_cache
from typing import Self

from ...layout import Datarep, Layout, Scalar, cast_layout, cast_scalar
from ...memory import Dtype, DtypeLike, View, dtype_name, value_dtype, view_of
from .base import Contents, Selection, Taken, contents, layout_of

_cast_layout = lru_cache(maxsize=256)(cast_layout)


@lru_cache(maxsize=256)
def scalar_of(dtype: Dtype) -> Scalar:
    name = str(dtype) if dtype.kind in "SUV" and dtype_name(dtype) != "bfloat16" else None
    return cast_scalar(name or dtype_name(dtype), not dtype.isnative)


class Cast(Selection):
    """An array or a `take`, whose values are converted as they are read or written."""

    def __init__(self, selection: object, dtype: DtypeLike) -> None:
        if isinstance(selection, Selection) and not isinstance(selection, Taken):
            raise TypeError("cast takes an array or a take, and not a typed selection or a cast")
        if dtype is None:
            raise TypeError("cast needs a type, such as 'float16'")
        self._taken = selection if isinstance(selection, Taken) else None
        self.array = selection if self._taken is None else self._taken.array
        self.dtype = value_dtype(dtype)
        scalar_of(self.dtype)
        view = view_of(self.array)
        self.shape = contents(self._taken, view)[0]
        scalar_of(view.dtype)

    def contents(self, view: View) -> Contents:
        return contents(self._taken, view)[0], self.dtype

    def layout(self, view: View, datarep: Datarep) -> Layout:
        stored, seen = scalar_of(view.dtype), scalar_of(self.dtype)
        if stored.kind == seen.kind:
            return layout_of(self._taken, view, datarep)
        native = layout_of(self._taken, view, "native")
        # The cache must not keep an index alive.
        convert = _cast_layout if self._taken is None else cast_layout
        return convert(native, stored, seen.kind, datarep)

    def over(self, array: object) -> Self:
        other = super().over(array)
        other._taken = self._taken and self._taken.over(array)
        return other

    def __repr__(self) -> str:
        return f"<selection of shape {self.shape}, cast to {dtype_name(self.dtype)}>"
