"""Targets, sources and ghosts as users give them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..kernel import Processor
from ..memory import Array, Dtype
from ..packing import asarray, in_place
from .marshalling import check_real, move_in
from .rows import Rows
from .tracing.traces import Fields

BODY_FIELDS = ("mass", "position", "velocity")


class BodiesLike(Protocol):
    """Anything with the arrays of a `Bodies`. It may have a `time` too."""

    @property
    def mass(self) -> Array | ArrayLike: ...
    @property
    def position(self) -> Array | ArrayLike: ...
    @property
    def velocity(self) -> Array | ArrayLike: ...


# An Array here must hold records.
BodySet: TypeAlias = Mapping[str, Array | ArrayLike] | BodiesLike | Array


def fields_in(given: Any) -> Any:
    """The fields of a Bodies-like object as a mapping. Anything else is returned unchanged."""
    if not isinstance(given, Mapping) and all(hasattr(given, name) for name in BODY_FIELDS):
        return (
            given
            if isinstance(given, np.ndarray)
            else {name: getattr(given, name) for name in BODY_FIELDS}
        )
    return given


class SetShapes:
    """The fields of a set, by their shapes and types alone."""

    def __init__(self, forms: Mapping[str, tuple[tuple[int, ...], Dtype]], name: str) -> None:
        self.forms, self.name = forms, name
        lengths = {key: shape[0] if shape else None for key, (shape, _) in forms.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise ValueError(
                f"{name} must have fields of one length, but their lengths are {lengths}"
            )
        self.count = next(iter(forms.values()))[0][0]
        flags = [key for key, (_, dtype) in forms.items() if dtype.kind == "b"]
        self.fields = Fields(tuple(forms), self.width, flags)

    def width(self, key: str) -> int | None:
        shape, dtype = self.forms[key]
        check_real(dtype, f"the field {key!r} of {self.name}")
        if len(shape) > 2 or 0 in shape[1:]:
            raise TypeError(f"the field {key!r} has shape {shape}, and not (n,) or (n, c)")
        return shape[1] if len(shape) == 2 else None

    def follow(self, bodies: "SetShapes") -> None:
        """Give ghosts the same rows as `bodies`. They may lack the fields that only targets use."""
        for key, place in bodies.fields.used.items():
            if key not in self.forms and key in bodies.fields.of_sources:
                raise ValueError(
                    f"ghosts have no field {key!r}, which the function needs of a source"
                )
            if key in self.forms and self.width(key) != place[1]:
                raise ValueError(
                    f"the field {key!r} has the shape {self.forms[key][0]} for ghosts, but "
                    f"{bodies.forms[key][0]} for bodies"
                )
        self.fields.used = {key: at for key, at in bodies.fields.used.items() if key in self.forms}

    def used_types(self) -> list[Dtype]:
        return [self.forms[key][1] for key in self.fields.used if key in self.forms]


class SetArrays(SetShapes):
    """A mapping of arrays, or an array of records."""

    def __init__(self, given: Any, name: str) -> None:
        if isinstance(given := fields_in(given), Mapping):
            self.arrays = {key: in_place(value) for key, value in given.items()}
        else:
            records = in_place(given)
            if not records.dtype.names or records.ndim != 1:
                raise TypeError(
                    f"{name} must be a mapping of arrays or a flat array of records, not a "
                    f"{type(given).__name__} of {records.dtype} and shape {records.shape}"
                )
            self.arrays = {key: records[key] for key in records.dtype.names}
        super().__init__(
            {key: (array.shape, array.dtype) for key, array in self.arrays.items()}, name
        )

    def like(self, arrays: Mapping[str, Any], name: str) -> "SetArrays":
        """Other bodies, whose fields get the same rows."""
        other = SetArrays(arrays, name)
        other.fields.used = {key: at for key, at in self.fields.used.items() if key in arrays}
        other.fields.rows, other.fields.of_sources = self.fields.rows, self.fields.of_sources
        return other

    def used(self) -> list[Any]:
        return [self.arrays[key] for key in self.fields.used]

    def check_integers(self, processor: Processor) -> None:
        for key, array in zip(self.fields.used, self.used(), strict=True):
            if array.dtype.kind in "iu" and array.dtype.itemsize == 8 and array.size:
                values = asarray(array, "cpu", processor.stream)
                if max(int(values.max()), -int(values.min())) > 1 << 53:
                    raise OverflowError(f"the field {key!r} holds integers that a float64 cannot")

    def move_into(self, processor: Processor, rows: Rows) -> Rows:
        self.check_integers(processor)
        places = self.fields.used.items()
        move_in(
            processor,
            [(rows.band(row, width or 1), self.arrays[key]) for key, (row, width) in places],
        )
        return rows


def precision(dtypes: Sequence[Dtype], constants: Sequence[float]) -> Dtype:
    floats = any(dtype.kind == "f" for dtype in dtypes)
    dtype = np.result_type(*dtypes, np.float32 if floats else np.float64)
    limits = np.finfo(dtype)
    for constant in constants if dtype == np.float32 else ():
        if (
            constant
            and math.isfinite(constant)
            and not float(limits.tiny) <= abs(constant) <= float(limits.max)
        ):
            raise OverflowError(f"the constant {constant} does not fit float32; use float64 fields")
    return dtype
