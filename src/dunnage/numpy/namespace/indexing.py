"""Reading and writing through slices, masks and index arrays."""

import operator
from typing import Any

import numpy as np

from ...expressions import has_operation
from ..forms import ORIGIN, address_of, form_of
from ..recording.arrays import (
    WHOLE,
    blank,
    ndarray,
    on_host,
    plain_view,
    with_form,
)
from ..recording.calls import SCALARS
from ..recording.settings import HOST, settings
from ..recording.statements import assign, compute
from ..recording.transfers import adopted, element, uploaded
from .conversions import asarray
from .delegated import delegate
from .fallback import in_numpy
from .scatters import scatter

_INTEGERS = frozenset((int, *(np.dtype(char).type for char in "bBhHiIlLqQ")))
_BASIC = _INTEGERS | {slice, type(None), type(...)}
_PLAIN = np.ndarray


def getitem(self: ndarray, key: Any) -> Any:
    storage = self._storage
    x = storage.root
    if x is not None:
        if self._form is not storage.form:
            x = self._plain
        if x is not None:
            if type(key) is ndarray:
                if key._form is not None or key._storage.root is None:
                    return _advanced(self, key)
                key = key._plain
            view = x[key]
            if type(view) is not _PLAIN:
                return view
            owner = view.base
            if owner is None or (owner is not x.base and owner is not x):
                return adopted(view, None if storage is WHOLE else HOST)
            if view.nbytes >= settings.split_bytes:
                return plain_view(self, view)
            result = blank(ndarray)
            result._plain, result._form, result._storage = view, None, storage
            result._base = self if self._base is None else self._base
            return result
    if not (_BASIC.issuperset(map(type, key)) if type(key) is tuple else type(key) in _BASIC):
        return _advanced(self, key)
    if self._form is None:
        self = with_form(self)
    outline = self._form.outline[key]
    if type(outline) is _PLAIN:
        return _view(self, outline)
    if storage.tape is HOST:
        return on_host(self)[key]
    return element(sliced(self, key))


def _view(array: ndarray, outline: Any) -> ndarray:
    form, view = array._form, blank(ndarray)
    view._form = form = form_of(outline.shape, outline.strides, form.dtype, form.writeable)
    view._offset = array._offset + address_of(outline) - ORIGIN if form.size else 0
    view._plain, view._storage = None, array._storage
    view._base = array if array._base is None else array._base
    return view


def sliced(array: ndarray, key: Any) -> ndarray:
    """The view for a basic key, even of one element."""
    outline = array._form.outline[key]
    if type(outline) is not _PLAIN:
        outline = array._form.outline[(*key, ...) if type(key) is tuple else (key, ...)]
    return _view(array, outline)


def setitem(self: ndarray, key: Any, value: Any) -> None:
    storage = self._storage
    x = storage.root
    if x is not None:
        if self._form is not storage.form:
            x = self._plain
            if type(key) is ndarray and key._storage is WHOLE:
                key = key._plain
        elif type(key) is not int and not (type(key) is tuple and int in map(type, key)):
            x = None
        if x is not None:
            if type(value) is not ndarray:
                x[key] = value
                return
            if value._form is None and value._storage.root is not None:
                x[key] = value._plain
                return
    basic = _BASIC.issuperset(map(type, key)) if type(key) is tuple else type(key) in _BASIC
    if storage is not WHOLE:
        array = with_form(self)
        if not basic:
            done = _written_through(array, key, value)
        elif type(outline := array._form.outline[key]) is _PLAIN:
            view = _view(array, outline)
            if not (done := assign(view, value)) and storage.tape is not HOST:
                self, key = view, ...
                if not view.size and type(value) is ndarray:
                    value = np.broadcast_to(np.zeros((), value.dtype), value.shape)
        else:
            done = type(value) in SCALARS and assign(sliced(array, key), value)
        if done:
            return
    if storage.tape is HOST and basic and type(value) in SCALARS:
        on_host(self, writing=True)[key] = value
    elif storage.tape is HOST and basic and type(value) is ndarray and value._storage.tape is HOST:
        on_host(self, writing=True)[key] = on_host(value)
    else:
        in_numpy(operator.setitem, (self, key, value), name="an assignment")


def _parts(array: ndarray, key: Any) -> list[Any] | None:
    """A key's parts, with index arrays as ours. None if it is wrong or rare, which NumPy can
    say."""
    parts = []
    for part in key if type(key) is tuple else (key,):
        if type(part) not in _BASIC:
            part = asarray(part) if type(part) in (ndarray, _PLAIN, list, tuple, range) else None
            if type(part) is not ndarray or part.dtype.kind not in "biu":
                return None
            if not part.ndim and part.dtype.kind != "b":
                part = operator.index(part)
            elif not part.ndim:
                return None
        parts.append(part)
    taken = [p.ndim if _is_mask(p) else int(p is not None and p is not ...) for p in parts]
    left, axis = array.ndim - sum(taken), 0
    if left < 0:
        return None
    # CuPy would wrap an index that is out of bounds.
    for part, count in zip(parts, taken, strict=True):
        if _is_mask(part):
            if part.shape != array.shape[axis : axis + count]:
                return None
        elif type(part) in _INTEGERS or (type(part) is ndarray and part.size):
            low, high = (part.min(), part.max()) if type(part) is ndarray else (part, part)
            if int(low) < -array.shape[axis] or int(high) >= array.shape[axis]:
                return None
        axis += left if part is ... else count
    return parts


def _is_mask(part: Any) -> bool:
    return type(part) is ndarray and part.dtype.kind == "b"


def _advanced(array: ndarray, key: Any) -> Any:
    parts = None if array._storage.tape is HOST else _parts(array, key)
    if parts is None:
        return in_numpy(operator.getitem, (array, key), pure=True, name="indexing")
    if not any(type(part) is ndarray for part in parts):
        result = getitem(array, tuple(parts))
        return result.copy() if type(result) is ndarray else result
    return delegate(operator.getitem, (array, tuple(parts)), work=lambda _, a, key: a[key])


def _written_through(array: ndarray, key: Any, value: Any) -> bool:
    mask = key[0] if type(key) is tuple and len(key) == 1 else key
    masked = type(mask) in (ndarray, _PLAIN) and mask.dtype == bool
    if masked and type(value) in SCALARS and mask.shape == array.shape[: mask.ndim]:
        converted = np.empty((), array.dtype)
        converted[...] = value
        mask = mask[(..., *[None] * (array.ndim - mask.ndim))]
        return compute(np.where, (mask, converted, array), array) is not None
    if array._storage.tape is HOST:
        return False
    if type(value) in SCALARS or type(value) in (list, tuple):
        value = np.array(value, array.dtype)
    return at_places(array, key, value, None)


def at_places(array: ndarray, key: Any, value: Any, ufunc: np.ufunc | None) -> bool:
    """`array[key] = value`, or `ufunc.at`, on a GPU. Returns whether it could be done there."""
    form, value = array._form, asarray(value)
    parts = _parts(array, key) if form.writeable and form.distinct else None
    if parts is None or type(value) is not ndarray or (value.dtype.kind == "c" != form.dtype.kind):
        return False
    dtype = form.dtype
    try:
        if ufunc is not None:
            dtype, *others = ufunc.resolve_dtypes((dtype, value.dtype, None))
            if set(others) != {dtype} or not has_operation(ufunc.__name__, dtype.kind):
                return False
        offsets = _offsets(array, parts)
        if sum(map(_is_mask, parts)) == len(parts) == 1 and offsets.ndim == 1 < value.ndim:
            return False
        while value.ndim > offsets.ndim and value.shape[0] == 1:
            value = value[0, ...]
        values = np.broadcast_to(value.astype(dtype, copy=False), offsets.shape)
    except (TypeError, ValueError, IndexError):
        return False
    scatter(array, offsets, values, ufunc)
    return True


def _offsets(array: ndarray, parts: list[Any]) -> Any:
    """Of the elements that a key selects, in bytes, and in the shape that reading them gives."""
    tape, shape, strides = array._storage.tape, array.shape, array.strides
    listed = all(type(part) is ndarray and not _is_mask(part) for part in parts)
    total: Any = uploaded(np.zeros((), np.int64), tape)
    total = total[None]
    for part, length, stride in zip(parts if listed else (), shape, strides, strict=False):
        part = part.astype(np.int64, copy=False)
        total = total + np.where(part < 0, part + length, part) * stride
    first = len(parts) * listed
    for axis in range(first, len(shape)):
        steps = uploaded(np.arange(shape[axis]) * strides[axis], tape)
        total = (total[..., None] if first or axis else total) + steps
    if listed:
        return total
    selected = total.reshape(shape)[tuple(parts)]
    return selected if type(selected) is ndarray else uploaded(np.array(selected), tape)
