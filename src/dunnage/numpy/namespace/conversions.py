"""Arrays from lists, plain arrays and files, and ours in another type or order."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ...sharded import is_sliced, sliced_slabs
from ..forms import CODES, dense_form
from ..ranks.devices import tape_on
from ..recording.arrays import WHOLE, ndarray, new_array
from ..recording.settings import settings
from ..recording.statements import tape_of
from ..recording.transfers import adopted
from .fallback import CONTAINERS, arrays_in, in_numpy
from .shapes import is_contiguous, lies_on, to_device
from .split.stores import read_by_all

_PACKAGE = __name__.removesuffix(".namespace.conversions")


def converted(
    x: Any, dtype: Any, order: Any, copy: Any, device: Any = None, *, subok: Any = False
) -> Any:
    """`np.array`. All other conversions are special cases of it."""
    if type(x) in CONTAINERS and device is None and copy is not False and not arrays_in(x):
        return adopted(np.array(x, dtype, order=order or "K"))
    copy = None if copy is np._CopyMode.IF_NEEDED else copy
    if type(x) in CONTAINERS and copy is not False and (whole := _stacked(x, dtype)) is not None:
        x, copy, order = whole, None, "F" if order in ("F", "f") else "C"
    elif settings.tape.remote and copy is not False and _is_stored(x):
        x, copy = _read(x), None
    elif _gives_ours(x):
        x = x.__array__()
    if type(x) is not ndarray:
        options = {"order": order or "K", "copy": copy, "subok": subok}
        result = in_numpy(np.array, (x, dtype), options, tape=device and tape_on(device))
    else:
        dtype = x.dtype if dtype is None else np.dtype(dtype)
        same = dtype == x.dtype and is_contiguous(x, "K" if order in ("A", "a") else order)
        if copy is False and not (same and (device is None or lies_on(x, device))):
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        result = x if same and not copy else x.astype(dtype, order or "K")
    return to_device(result, device) if device is not None and type(result) is ndarray else result


def _gives_ours(x: Any) -> bool:
    """Whether its `__array__` comes from a module that uses `dunnage.numpy`.

    That may return one of our arrays, which NumPy would refuse.
    """
    names = getattr(getattr(type(x), "__array__", None), "__globals__", {})
    return any(each is sys.modules[_PACKAGE] for each in names.values())


def _stacked(items: Any, dtype: Any) -> Any:
    """Stack a sequence of arrays of one shape, if some of them are large. Otherwise None."""
    if not any(x._storage is not WHOLE and x._form is not None for x in arrays_in(items)):
        return None
    parts = [asarray(item, dtype) for item in items]
    if any(type(part) is not ndarray or part.shape != parts[0].shape for part in parts):
        return None
    dtype = np.result_type(*(part.dtype for part in parts))
    result = new_array(dense_form((len(parts), *parts[0].shape), dtype), tape_of(parts))
    for n, part in enumerate(parts):
        result[n, ...] = part
    return result


def _is_stored(x: Any) -> bool:
    library = type(x).__module__.partition(".")[0]
    return library in ("h5py", "zarr") and is_sliced(x) and x.dtype in CODES and bool(x.shape)


def _read(source: Any) -> Any:
    """Read an h5py or zarr array, a slab at a time."""
    form, tape = dense_form(source.shape, source.dtype), settings.tape
    if form.nbytes < settings.split_bytes:
        return adopted(np.asarray(source))
    if tape.split and form.size and (array := read_by_all(source, tape, form)) is not None:
        return array
    array = new_array(form, tape)
    for key in sliced_slabs(source, source.shape, source.dtype):
        array[key] = np.asarray(source[key])
    return array


def asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: Any = None,
    like: Any = None,
) -> Any:
    if type(a) is ndarray and dtype is order is device is copy is None:
        return a
    return converted(a, dtype, order, copy, device)


def asanyarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: Any = None,
    like: Any = None,
) -> Any:
    if type(a) is ndarray and dtype is order is device is copy is None:
        return a
    return converted(a, dtype, order, copy, device, subok=True)


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: Any = False,
    ndmin: int = 0,
    like: Any = None,
    **more: Any,
) -> Any:
    if more:
        return NotImplemented
    result = converted(object, dtype, order, copy, subok=subok)
    return result[(*[None] * (ndmin - result.ndim), ...)] if ndmin > result.ndim else result


def contiguous(order: str) -> Callable[..., Any]:
    def convert(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
        return array(a, dtype, copy=None, order=order, ndmin=1)

    return convert
