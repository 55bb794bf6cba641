"""New arrays, and arrays from other things."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ...memory import buffer_size
from ...sharded import is_sliced, sliced_slabs
from ..forms import CODES, dense_form, enlarged, form_like
from ..recording.arrays import WHOLE, is_supported, ndarray, new_array, small
from ..recording.calls import conversion
from ..recording.settings import HOST, settings, tape_on
from ..recording.statements import is_slight, tape_of
from ..recording.transfers import adopted
from .fallback import CONTAINERS, arrays_in, in_numpy
from .shapes import is_contiguous, to_device

# No type that kernels have is wider.
_WIDEST = 16


def _sizes(shape: Any) -> tuple[int, ...] | None:
    try:
        listed = type(shape) is tuple or np.iterable(shape)
        sizes = tuple(map(operator.index, shape if listed else (shape,)))
    except TypeError:
        return None
    return sizes if min(sizes, default=0) >= 0 and math.prod(sizes) < 1 << 58 else None


def _filled(function: Any, miniature: Any, shape: tuple[int, ...], tape: Any, forced: bool) -> Any:
    """The array that `miniature` stands for, or None if it stays with NumPy."""
    if not is_supported(miniature) or miniature.ndim != len(shape):
        return None
    form = enlarged(miniature, shape)
    if form.nbytes < settings.split_bytes and not (forced and tape.gpu):
        return None
    array = new_array(form, tape)
    if function is np.zeros:
        array._storage.memory = tape.arena.untouched_zeros(buffer_size(form.nbytes))
        if array._storage.memory is not None:
            return array
    if form.size and function not in (np.empty, np.empty_like):
        array[...] = miniature.flat[0]
    return array


def from_shape(function: Any) -> Callable[..., Any]:
    """`empty`, `zeros`, `ones` and `full`."""

    def make(shape: Any, *args: Any, device: Any = None, like: Any = None, **kwargs: Any) -> Any:
        sizes = (shape,) if type(shape) is int and shape >= 0 else _sizes(shape)
        if function is np.full:
            value: Any = args[0] if args else kwargs.get("fill_value")
            if sizes is not None and (np.ndim(value) or type(value) is ndarray):
                return _full_of(device, sizes, *args, **kwargs)
        if sizes is not None and math.prod(sizes) * _WIDEST < settings.split_bytes and not device:
            plain = function(shape, *args, **kwargs)
            return small(plain) if plain.dtype in CODES else plain
        tape, array = settings.tape if device is None else tape_on(device), None
        if sizes is not None:
            miniature = function([min(n, 2) for n in sizes], *args, **kwargs)
            array = _filled(function, miniature, sizes, tape, device is not None)
        return in_numpy(function, (shape, *args), kwargs) if array is None else array

    return make


def _full_of(device: Any, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    value = asarray(fill_value)
    array = from_shape(np.empty)(
        shape, value.dtype if dtype is None else dtype, order, device=device
    )
    array[...] = value
    return array


def from_prototype(function: Any) -> Callable[..., Any]:
    """`empty_like`, `zeros_like`, `ones_like` and `full_like`."""
    names = ("fill_value",) * (function is np.full_like) + ("dtype", "order", "subok", "shape")

    def make(a: Any = None, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if type(a) is ndarray and a._form is not None and not (args or kwargs or device):
            call = conversion(a._form, a._form.dtype, "K")
            if (
                call is not None
                and function is not np.full_like
                and not is_slight(a._storage.tape, a.nbytes)
            ):
                array = new_array(call.target, tape_of([a]))
                if function is not np.empty_like:
                    array[...] = int(function is np.ones_like)
                return array
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            return NotImplemented
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if type(a) is not ndarray and not is_supported(a):
            return NotImplemented
        value: Any = given.get("fill_value")
        if np.ndim(value) or type(value) is ndarray:
            del given["fill_value"]
            array = from_prototype(np.empty_like)(a, device=device, **given)
            if array is not NotImplemented:
                array[...] = value
            return array
        form = form_like(a) if type(a) is not ndarray else a._form or form_like(a._plain)
        shape = form.shape if given.get("shape") is None else _sizes(given["shape"])
        if shape is None:
            return NotImplemented
        if given.get("order") in ("A", "a"):
            given["order"] = "F" if form.stand_in().flags.fnc else "C"
        miniature = function(form.miniature(), **{**given, "shape": [min(n, 2) for n in shape]})
        tape = tape_of([a]) if device is None else tape_on(device)
        on_gpu = type(a) is ndarray and a._storage.tape is not HOST
        array = _filled(function, miniature, shape, tape, device is not None or on_gpu)
        return NotImplemented if array is None else array

    return make


def converted(
    x: Any, dtype: Any, order: Any, copy: Any, device: Any = None, *, subok: Any = False
) -> Any:
    """`np.array`, which all other conversions are cases of."""
    if type(x) in CONTAINERS and device is None and copy is not False and not arrays_in(x):
        return adopted(np.array(x, dtype, order=order or "K"))
    copy = None if copy is np._CopyMode.IF_NEEDED else copy
    if (
        type(x) in (list, tuple)
        and (stacked := _stacked(x, dtype)) is not None
        and copy is not False
    ):
        x, copy, order = stacked, None, "F" if order in ("F", "f") else "C"
    elif type(x) is not ndarray and is_sliced(x) and settings.tape.gpu and copy is not False:
        x, copy = _read(x), None if x.dtype in CODES else copy
    elif _gives_ours(x):
        x = x.__array__()
    if type(x) is not ndarray:
        options = {"order": order or "K", "copy": copy, "subok": subok}
        result = in_numpy(np.array, (x, dtype), options, tape=device and tape_on(device))
    else:
        same = (dtype is None or np.dtype(dtype) == x.dtype) and is_contiguous(
            x, "K" if order in ("A", "a") else order
        )
        if copy is False and not (same and (device is None or tape_on(device) is x._storage.tape)):
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        result = (
            x if same and not copy else x.astype(x.dtype if dtype is None else dtype, order or "K")
        )
    return to_device(result, device) if device is not None and type(result) is ndarray else result


def _gives_ours(x: Any) -> bool:
    """Whether it is of one of the program's own classes, whose `__array__` NumPy would refuse."""
    names = getattr(getattr(type(x), "__array__", None), "__globals__", {})
    return sys.modules[__name__.rsplit(".", 2)[0]] in [
        each for each in names.values() if type(each) is type(sys)
    ]


def _stacked(items: Any, dtype: Any) -> Any:
    """A sequence of equal arrays as one, if some of them are large."""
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


def _read(source: Any) -> Any:
    """An h5py or zarr array, a slab at a time."""
    if source.dtype not in CODES or not source.shape or hasattr(source, "scale_factor"):
        return source
    array = from_shape(np.empty)(source.shape, source.dtype)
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
