"""New arrays that are filled with one value, or left empty."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...memory import buffer_size
from ..forms import CODES, enlarged, form_like
from ..ranks.devices import tape_on
from ..recording.arrays import is_supported, ndarray, new_array, small
from ..recording.calls import conversion
from ..recording.settings import HOST, settings
from ..recording.statements import suits_numpy, tape_of
from .conversions import asarray
from .fallback import in_numpy

# The largest item size that kernels support.
_WIDEST = 16


def sizes_of(shape: Any) -> tuple[int, ...] | None:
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
    if form.nbytes < settings.split_bytes and not (forced and tape.remote):
        return None
    array = new_array(form, tape)
    if function is np.zeros and not tape.split:
        array._storage.memory = tape.arena.untouched_zeros(buffer_size(form.nbytes))
        if array._storage.memory is not None:
            return array
    if form.size and function not in (np.empty, np.empty_like):
        array[...] = miniature.flat[0]
    return array


def from_shape(function: Any) -> Callable[..., Any]:
    """`empty`, `zeros`, `ones` and `full`."""

    def make(shape: Any, *args: Any, device: Any = None, like: Any = None, **kwargs: Any) -> Any:
        sizes = (shape,) if type(shape) is int and shape >= 0 else sizes_of(shape)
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
            array = _filled(function, miniature, sizes, tape, device not in (None, "cpu"))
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
                and not suits_numpy(a._storage.tape, a.nbytes)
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
        shape = form.shape if given.get("shape") is None else sizes_of(given["shape"])
        if shape is None:
            return NotImplemented
        if given.get("order") in ("A", "a"):
            given["order"] = "F" if form.stand_in().flags.fnc else "C"
        miniature = function(form.miniature(), **{**given, "shape": [min(n, 2) for n in shape]})
        tape = tape_of([a]) if device is None else tape_on(device)
        remote = type(a) is ndarray and a._storage.tape is not HOST
        array = _filled(function, miniature, shape, tape, device is not None or remote)
        return NotImplemented if array is None else array

    return make
