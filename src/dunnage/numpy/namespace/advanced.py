"""Reading and writing through masks and index arrays."""

import operator
from typing import Any

import numpy as np

from ...expressions import has_operation
from ..recording.arrays import ndarray
from ..recording.calls import SCALARS
from ..recording.statements import compute
from . import split_keys
from .conversions import asarray
from .delegated import delegate, remote_among
from .fallback import in_numpy
from .keys import KeySelection, in_writing_order, parts_of, sole_mask, within_bounds
from .scatters import scatter
from .shapes import moved_to


def read(array: ndarray, key: Any) -> Any:
    tape = remote_among((array, key))
    parts = parts_of(array, key) if tape and (tape.split or array._storage.tape.remote) else None
    if parts is not None and not any(type(part) is ndarray for part in parts):
        result = array[tuple(parts)]
        return result.copy() if type(result) is ndarray else result
    if parts is not None and tape.split:
        if array.size and (result := split_keys.read(array, parts, tape)) is not None:
            return result
    # CuPy would wrap an index that is out of bounds.
    elif parts is not None and within_bounds(array, parts):
        return delegate(operator.getitem, (array, tuple(parts)), work=lambda _, a, key: a[key])
    return in_numpy(operator.getitem, (array, key), pure=True, name="indexing")


def write(array: ndarray, key: Any, value: Any) -> bool:
    """Returns whether it could be done without NumPy."""
    mask, scalar = key[0] if type(key) is tuple and len(key) == 1 else key, type(value) in SCALARS
    masked = type(mask) in (ndarray, np.ndarray) and mask.dtype == bool
    masked = masked and scalar and mask.shape == array.shape[: mask.ndim]
    if not (masked or array._storage.tape.remote):
        return False
    if scalar:
        # NumPy checks Python's numbers against the type, and casts its own.
        (converted := np.empty(1, array.dtype))[[0]] = value
        value = converted.reshape(())
    elif type(value) in (list, tuple):
        value = np.array(value, array.dtype)
    if masked:
        mask = mask[(..., *[None] * (array.ndim - mask.ndim))]
        return compute(np.where, (mask, value, array), array) is not None
    return at_places(array, key, value, None)


def at_places(array: ndarray, key: Any, value: Any, ufunc: np.ufunc | None) -> bool:
    """`array[key] = value`, or `ufunc.at`. Returns whether it could be done where the array is."""
    form, value, tape = array._form, asarray(value), array._storage.tape
    parts = parts_of(array, key) if form.writeable and form.distinct and form.size else None
    if parts is None or type(value) is not ndarray or (value.dtype.kind == "c" != form.dtype.kind):
        return False
    dtype, mask = form.dtype, sole_mask(parts)
    if ufunc is not None:
        try:
            dtype, *others = ufunc.resolve_dtypes((dtype, value.dtype, None))
        except TypeError:
            return False
        if set(others) != {dtype} or not has_operation(ufunc.__name__, dtype.kind):
            return False
    if not any(type(part) is ndarray for part in parts):
        if ufunc is None:
            array[tuple(parts)] = value
            return True
        array, parts = array[(None, *parts)], [asarray([0])]
    if mask is not None and len(parts) == 1 and mask.ndim == array.ndim and value.ndim > 1:
        return False
    if ufunc is None:
        parts, value = in_writing_order(array, parts, value)
    # Act as if the values were copied first.
    value = value.astype(dtype, copy=value._storage is array._storage)
    if tape.split:
        return split_keys.write(array, parts, moved_to(value, tape), ufunc)
    selection = KeySelection.of(array, parts)
    offsets = selection.offsets(tape)
    if offsets is None or (values := selection.fitted(value, offsets.shape)) is None:
        return False
    scatter(selection.view, offsets, values, ufunc)
    return True
