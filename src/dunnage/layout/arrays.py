"""The layouts of NumPy types and of strided arrays."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .index import Step
from .layouts import Layout, concatenate, repeat, scalars
from .scalars import Basic, Datarep, boolean, long_double, narrowed, plain

Dtype = np.dtype[Any]


@lru_cache(maxsize=2048)
def array_layout(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: Dtype, datarep: Datarep
) -> Layout:
    """The values of a strided array, in C order."""
    return axes_layout([(n, Step(s)) for n, s in zip(shape, strides, strict=True)], dtype, datarep)


def axes_layout(axes: Sequence[tuple[int, Step]], dtype: Dtype, datarep: Datarep) -> Layout:
    """The values of an array whose axes, outermost first, are strided or indexed."""
    layout = dtype_layout(dtype, datarep)
    for count, step in reversed(axes):
        layout = repeat(layout, count, step)
    return layout


@lru_cache(maxsize=256)
def dtype_layout(dtype: Dtype, datarep: Datarep) -> Layout:
    """The values of one array element, without its padding."""
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError(
            f"{dtype} holds references to Python objects or strings, not values; "
            "convert the array to a fixed-size type"
        )
    if dtype.names is not None:
        return concatenate(
            dtype_layout(field, datarep).shifted(offset) for field, offset in fields_of(dtype)
        )
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        return repeat(dtype_layout(base, datarep), int(np.prod(shape)), Step(base.itemsize))
    basic = basic_of(dtype)
    count = dtype.itemsize // basic.stored.size
    return scalars(basic if dtype.isnative else basic.swapped(), count, datarep)


def fields_of(dtype: Dtype) -> list[tuple[Dtype, int]]:
    """The type and the offset of each field of a record, in order."""
    fields: Any = dtype.fields
    return [(fields[name][0], fields[name][1]) for name in dtype.names or ()]


def basic_of(dtype: Dtype) -> Basic:
    """The scalar that a non-record type is made of. Strings and complex numbers hold several."""
    if dtype.type in (np.longdouble, np.clongdouble):
        return long_double()
    if dtype.kind == "b":
        return boolean(1)
    if dtype.kind == "U":
        return narrowed(4, 2, signed=False)
    if issubclass(dtype.type, (np.bytes_, np.void)):
        return plain(1)
    size = dtype.itemsize // 2 if "complex" in dtype.name else dtype.itemsize
    if size not in (1, 2, 4, 8, 16):
        raise TypeError(f"the byte order of {dtype} is unknown; view it as one of NumPy's types")
    return plain(size)


def value_type(dtype: Dtype) -> Dtype:
    """`dtype` in this machine's byte order, and with no padding."""
    # Not cached, since fields can be renamed in place.
    if dtype.names is not None:
        types = [value_type(field) for field, _ in fields_of(dtype)]
        return np.dtype({"names": list(dtype.names), "formats": types})
    if dtype.subdtype is not None:
        member = value_type(dtype.subdtype[0])
        return np.dtype((member.base, dtype.subdtype[1] + member.shape))
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def records_in(dtype: Dtype) -> list[Dtype]:
    """The type itself if it is a record, and all records within it."""
    if (dtype := dtype.base).names is None:
        return []
    return [dtype, *(inner for name in dtype.names for inner in records_in(dtype[name]))]
