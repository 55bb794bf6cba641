"""Checking the numbers, and lists of integers, that users pass."""

import math
import numbers
import operator
import sys
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from .index import Integers

LIMIT = 1 << 63


def within_63_bits(value: int, name: str) -> int:
    if not -LIMIT < value < LIMIT:
        raise ValueError(f"{name} would be {value:,}, which is past the limit of 63 bits")
    return value


def integer(value: Any, name: str, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return within_63_bits(number, name)


def real(
    value: Any, name: str, least: float = -sys.float_info.max, most: float = sys.float_info.max
) -> float:
    """A number within bounds. By default it must be finite."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r:.60}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None
    if not least <= number <= most:
        wanted = f"at least {least:g}" if number < least else f"at most {most:g}"
        raise ValueError(
            f"{name} must be {wanted if math.isfinite(number) else 'finite'}, not {value}"
        )
    return number


def integers(values: Any, name: str, too_large: type[Exception] = ValueError) -> Integers:
    """A host array of integers, or a list of them, as a NumPy array."""
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError(f"{name} cannot be a masked array; pass its compressed() values")
    if isinstance(values, (Set, Mapping, Iterator)):
        raise TypeError(f"{name} must be a list or an array, not a {type(values).__name__}")
    if isinstance(values, range) and max(abs(values.start), abs(values.stop)) < LIMIT:
        return np.arange(values.start, values.stop, values.step)
    array = np.asarray(values)
    if array.dtype.kind in "iu":
        return array
    if not array.size:
        return array.astype(np.int64)
    if array.dtype.kind in "Of" and not isinstance(values, np.ndarray):
        entries = np.array(values, dtype=object).ravel()
        if all(isinstance(entry, int) for entry in entries):
            raise too_large(f"{name} holds {max(entries, key=abs)}, which is past 63 bits")
    hint = "; np.flatnonzero turns a mask into a list" if array.dtype.kind == "b" else ""
    raise TypeError(f"{name} must hold integers, not {array.dtype}{hint}")


def integer_list(values: Any, name: str, least: int | None = None) -> Integers:
    """A private, read-only copy of a flat list."""
    array = integers(values, name)
    if array.ndim != 1:
        raise TypeError(f"{name} must be a flat list of integers, but has shape {array.shape}")
    if array.size:
        within_63_bits(int(array.max()), f"an entry of {name}")
    array = array.astype(np.int64)
    if array.size:
        integer(array.min(), f"every entry of {name}", least)
    array.flags.writeable = False
    return array
