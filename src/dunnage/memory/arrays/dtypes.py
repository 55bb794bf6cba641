"""Types by name, including those that NumPy lacks."""

import importlib
from functools import cache

import numpy as np

from .views import Dtype

# The types beyond NumPy's own, with their DLPack codes and their bits.
EXTRA_TYPES = {
    "bfloat16": (4, 16),
    "complex32": (5, 32),
    "float8_e3m4": (7, 8),
    "float8_e4m3": (8, 8),
    "float8_e4m3b11fnuz": (9, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}


@cache
def named_dtype(name: str) -> Dtype:
    """A type by its name. Without ml_dtypes, an extra type is a record of its bits."""
    if name not in EXTRA_TYPES:
        return np.dtype(name)
    try:
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
        return np.dtype(scalar)
    except (ImportError, AttributeError):
        return _bits_of(name)


def _bits_of(name: str) -> Dtype:
    return np.dtype([(name, "2u2" if name == "complex32" else f"u{EXTRA_TYPES[name][1] // 8}")])


def to_stored(dtype: Dtype) -> Dtype:
    """The type under which files and frames hold `dtype`: itself, unless NumPy lacks it."""
    if dtype.name in EXTRA_TYPES:
        return _bits_of(dtype.name)
    _check_numpys_own(dtype)
    return dtype


def _check_numpys_own(dtype: Dtype) -> None:
    for name in dtype.names or ():
        _check_numpys_own(dtype[name].base)
    if dtype.isbuiltin == 2:
        raise TypeError(f"{dtype} is not one of NumPy's own types; view it as one that is")


def from_stored(dtype: Dtype) -> Dtype:
    """The inverse of `to_stored`."""
    name = (dtype.names or [""])[0]
    return named_dtype(name) if name in EXTRA_TYPES and dtype == _bits_of(name) else dtype


def dtype_name(dtype: Dtype) -> str:
    """The inverse of `named_dtype`."""
    if dtype.names and dtype.names[0] in EXTRA_TYPES and dtype == named_dtype(dtype.names[0]):
        return dtype.names[0]
    return dtype.name


def check_castable(*dtypes: Dtype) -> None:
    """NumPy would cast the record that stands in for a type as if its bits were an integer."""
    for dtype in dtypes:
        if dtype.names and dtype_name(dtype) in EXTRA_TYPES:
            raise TypeError(f"casting to or from {dtype_name(dtype)} needs the package ml_dtypes")


def is_native(dtype: Dtype) -> bool:
    """Whether every value is in this machine's byte order. NumPy's own test skips subarrays."""
    if dtype.names is not None:
        return all(is_native(dtype[name]) for name in dtype.names)
    return dtype.isnative if dtype.subdtype is None else is_native(dtype.base)
