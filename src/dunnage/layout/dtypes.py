"""The datatypes of NumPy's types."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from . import named
from .arrays import fields_of
from .constructors import contiguous, resized, struct
from .datatype import Datatype

# Fixed-width names, so that an int64 stays 8 bytes wide in external32 as it does in an array.
_SCALARS = {
    "bool": named.C_BOOL,
    **{
        f"{u}int{n}": named.NAMED[f"{u}int{n}_t".upper()]
        for u in ("", "u")
        for n in (8, 16, 32, 64)
    },
    "float16": named.FLOAT16_T,
    "bfloat16": named.BFLOAT16_T,
    "float32": named.FLOAT,
    "float64": named.DOUBLE,
    "complex64": named.C_FLOAT_COMPLEX,
    "complex128": named.C_DOUBLE_COMPLEX,
}
_BY_CLASS: dict[type, Datatype] = {
    np.longdouble: named.LONG_DOUBLE,
    np.clongdouble: named.C_LONG_DOUBLE_COMPLEX,
    np.datetime64: named.INT64_T,
    np.timedelta64: named.INT64_T,
    np.bytes_: named.CHAR,
    np.str_: named.WCHAR,
    np.void: named.BYTE,
}


def from_numpy(dtype: DTypeLike) -> Datatype:
    """The type of one element of a NumPy array, which must be in native byte order.

    >>> dn.types.from_numpy(np.dtype("u1,f8", align=True)).extent
    16
    """
    dtype = np.dtype(dtype)
    if dtype.names is not None:
        fields = fields_of(dtype)
        lengths = [math.prod(field.shape) for field, _ in fields]
        members = [from_numpy(field.base) for field, _ in fields]
        return resized(
            struct(lengths, [offset for _, offset in fields], members), 0, dtype.itemsize
        )
    if dtype.subdtype is not None:
        return contiguous(math.prod(dtype.shape), from_numpy(dtype.base))
    if not dtype.isnative:
        raise ValueError(
            f"datatypes are in native byte order, and {dtype} is not; pack the array itself, "
            "which swaps it on the way"
        )
    scalar = _BY_CLASS.get(dtype.type) or _SCALARS.get(dtype.name)
    if scalar is None and dtype.itemsize == 1:
        scalar = named.BYTE
    if scalar is None:
        raise TypeError(f"MPI has no datatype for {dtype}")
    return (
        scalar
        if scalar.size == dtype.itemsize
        else contiguous(dtype.itemsize // scalar.size, scalar)
    )
