"""Masks and index arrays, on arrays that NumPy cannot reach."""

import operator
from functools import partial
from typing import Any

import numpy as np

from ...expressions import has_operation
from ..forms import ORIGIN, address_of
from ..ranks.blocks import split_as
from ..recording.arrays import around, ndarray
from ..recording.calls import SCALARS
from ..recording.settings import settings
from ..recording.statements import compute
from ..recording.transfers import readable, uploaded
from .conversions import asarray
from .delegated import delegate, remote_among
from .fallback import in_numpy
from .scatters import scatter
from .shapes import moved_to
from .split import masks, places

_INTEGERS = frozenset((int, *(np.dtype(char).type for char in "bBhHiIlLqQ")))
BASIC = _INTEGERS | {slice, type(None), type(...)}


def _is_mask(part: Any) -> bool:
    return type(part) is ndarray and part.dtype.kind == "b"


def _axes(array: ndarray, parts: list[Any]) -> list[range]:
    """Those of the array that each part stands for."""
    counts = [p.ndim if _is_mask(p) else int(p is not None and p is not ...) for p in parts]
    left, axes = array.ndim - sum(counts), [range(0)]
    for part, count in zip(parts, counts, strict=True):
        axes.append(range(axes[-1].stop, axes[-1].stop + (max(left, 0) if part is ... else count)))
    return axes[1:]


def _parts(array: ndarray, key: Any) -> list[Any] | None:
    """A key's parts, with index arrays as ours. None if it is wrong or rare, as NumPy can say."""
    parts = []
    for part in key if type(key) is tuple else (key,):
        if type(part) not in BASIC:
            part = (
                asarray(part) if type(part) in (ndarray, np.ndarray, list, tuple, range) else None
            )
            if type(part) is not ndarray or part.dtype.kind not in "biu":
                return None
            if not part.ndim and part.dtype.kind != "b":
                part = operator.index(part)
            elif not part.ndim:
                return None
        parts.append(part)
    for part, axes in zip(parts, _axes(array, parts), strict=True):
        shape = array.shape[axes.start : axes.stop]
        if axes.stop > array.ndim or (_is_mask(part) and part.shape != shape):
            return None
    return parts if sum(part is ... for part in parts) < 2 else None


def _within_bounds(array: ndarray, parts: list[Any]) -> bool:
    for part, axes in zip(parts, _axes(array, parts), strict=True):
        if type(part) in _INTEGERS or (type(part) is ndarray and part.size and not _is_mask(part)):
            low, high = (part.min(), part.max()) if type(part) is ndarray else (part, part)
            if int(low) < -array.shape[axes.start] or int(high) >= array.shape[axes.start]:
                return False
    return True


def _offsets(parts: list[Any], tape: Any, array: Any) -> Any:
    """Of the elements that a key selects, in bytes, in the shape that reading them gives.

    None if the key is wrong.
    """
    if not _within_bounds(array, parts):
        return None
    key, indices, numbers, axis = list[Any](), dict[int, Any](), [], 0
    for number, (part, axes) in enumerate(zip(parts, _axes(array, parts), strict=True)):
        if type(part) is ndarray or type(part) in _INTEGERS:
            own = part.nonzero() if _is_mask(part) else [part]
            indices.update(enumerate(own, axis))
            key += [slice(None)] * len(axes)
            numbers.append(number)
        else:
            key.append(part)
        axis += len(axes) + (part is None)
    view = array._form.outline[tuple(key)]
    total: Any = uploaded(np.array([address_of(view) - ORIGIN]), tape, as_operand=True)
    try:
        shape = np.broadcast_shapes(*map(np.shape, indices.values()))
    except ValueError:
        return None
    for axis, index in indices.items():
        index = index.astype(np.int64, copy=False) if type(index) is ndarray else int(index)
        total = total + (index + (index < 0) * view.shape[axis]) * view.strides[axis]
    rest = [axis for axis in range(view.ndim) if axis not in indices]
    # The index arrays' axes come first, unless those arrays stand side by side.
    before = min(indices) if numbers[-1] - numbers[0] < len(numbers) else 0
    total = total.reshape((1,) * before + shape + (1,) * (len(rest) - before))
    for at, axis in enumerate(rest):
        after = len(rest) - at - 1 + len(shape) * (at < before)
        total = total + (np.arange(view.shape[axis]) * view.strides[axis]).reshape(-1, *[1] * after)
    return moved_to(total, tape)


def _sole_mask(parts: list[Any]) -> Any:
    rest = all(part is ... or (type(part) is slice and part == slice(None)) for part in parts[1:])
    return parts[0] if parts and _is_mask(parts[0]) and rest else None


def read(array: ndarray, key: Any) -> Any:
    tape = remote_among((array, key))
    parts = _parts(array, key) if tape and (tape.split or array._storage.tape.remote) else None
    if parts is not None and not any(type(part) is ndarray for part in parts):
        result = array[tuple(parts)]
        return result.copy() if type(result) is ndarray else result
    if parts is not None and tape.split:
        if array.size and (result := _read_split(array, parts, tape)) is not None:
            return result
    # CuPy would wrap an index that is out of bounds.
    elif parts is not None and _within_bounds(array, parts):
        return delegate(operator.getitem, (array, tuple(parts)), work=lambda _, a, key: a[key])
    return in_numpy(operator.getitem, (array, key), pure=True, name="indexing")


def _read_split(array: Any, parts: list[Any], tape: Any) -> Any:
    if (mask := _sole_mask(parts)) is not None and not masks.are_better_routed(array, mask):
        return masks.selected(moved_to(array, tape), moved_to(mask, tape))
    offsets = partial(_offsets, parts, tape)
    if array.nbytes < settings.split_bytes and remote_among(parts):
        table = readable(array).copy()
        found = offsets(around(table, shared=False))
        if found is not None and found.size:
            return places.taken_from_copies(table, found)
    else:
        array = moved_to(array, tape)
        array = array if places.is_routable(array) else array.copy()
        if type(found := places.route_for(array, parts, offsets)) is tuple:
            return places.taken(array, found[0])
    return None if found is None else found.astype(array.dtype)


def write(array: ndarray, key: Any, value: Any) -> bool:
    """Returns whether it could be done without NumPy."""
    mask = key[0] if type(key) is tuple and len(key) == 1 else key
    masked = type(mask) in (ndarray, np.ndarray) and mask.dtype == bool
    if masked and type(value) in SCALARS and mask.shape == array.shape[: mask.ndim]:
        converted = np.empty((), array.dtype)
        converted[...] = value
        mask = mask[(..., *[None] * (array.ndim - mask.ndim))]
        return compute(np.where, (mask, converted, array), array) is not None
    if not array._storage.tape.remote:
        return False
    if type(value) in SCALARS or type(value) in (list, tuple):
        value = np.array(value, array.dtype)
    return at_places(array, key, value, None)


def at_places(array: ndarray, key: Any, value: Any, ufunc: np.ufunc | None) -> bool:
    """`array[key] = value`, or `ufunc.at`. Returns whether it could be done where the array is."""
    form, value, tape = array._form, asarray(value), array._storage.tape
    parts = _parts(array, key) if form.writeable and form.distinct else None
    if parts is None or type(value) is not ndarray or (value.dtype.kind == "c" != form.dtype.kind):
        return False
    dtype, mask = form.dtype, _sole_mask(parts)
    if ufunc is not None:
        try:
            dtype, *others = ufunc.resolve_dtypes((dtype, value.dtype, None))
        except TypeError:
            return False
        if set(others) != {dtype} or not has_operation(ufunc.__name__, dtype.kind):
            return False
    if not any(type(part) is ndarray for part in parts):
        parts = [None, *parts]
        array, parts = array[tuple(parts)], [asarray([0])]
    if mask is not None and len(parts) == 1 and mask.ndim == array.ndim and value.ndim > 1:
        return False
    value, offsets = value.astype(dtype, copy=False), partial(_offsets, parts, tape)
    if not tape.split:
        if (found := offsets(array)) is None or (values := _fitted(value, found.shape)) is None:
            return False
        scatter(array, found, values, ufunc)
        return True
    if not array.size:
        return False
    if mask is not None and ufunc is None and not masks.are_better_routed(array, mask):
        return masks.put(array, moved_to(mask, tape), moved_to(value, tape))
    return _write_split(array, parts, moved_to(value, tape), ufunc)


def _fitted(value: Any, shape: tuple[int, ...]) -> Any:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0, ...]
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        return None


def _write_split(array: Any, parts: list[Any], value: Any, ufunc: np.ufunc | None) -> bool:
    tape = array._storage.tape
    offsets = partial(_offsets, parts, tape)
    longest = max(part.size for part in parts if type(part) is ndarray)
    if ufunc is np.add and value.dtype == array.dtype and array.size * tape.parts.script <= longest:
        dense = array.copy()
        if (found := offsets(dense)) is None or (values := _fitted(value, found.shape)) is None:
            return False
        if found.size:
            sums = places.sums_at(array.size, found, values).reshape(array.shape)
            array[...] = np.where(sums != 0, dense + sums, dense)
        return True
    own = array if places.is_routable(array) else array.copy()
    found = places.route_for(own, parts, offsets, value.dtype)
    if found is None:
        return False
    if (values := _fitted(value, found[1] if type(found) is tuple else found.shape)) is None:
        return False
    if type(found) is tuple:
        found[0].run(own, split_as(values.reshape(-1), found[0].distribution), ufunc)
        array[...] = own
    return True
