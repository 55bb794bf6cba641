"""Building our version of each NumPy function from the table."""

import inspect
from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from ..recording.arrays import ndarray
from ..recording.settings import HOST, settings
from . import conversions, files, ranges
from .delegated import delegate, remote_among, widened
from .fallback import arrays_in, converted, in_numpy, replaced
from .rebinding import Rebinding
from .slabs import fft_in_slabs, threads_for
from .small_calls import quick
from .split_calls import split_call
from .table import (
    DELEGATED,
    FOR_ANY_SIZE,
    FUSED,
    GROWING,
    MADE_ON_HOST,
    OWN,
    THROUGH_DELEGATED,
    VIEWS,
    Function,
)

_FFTS_ALONG_ONE_AXIS = (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft)
_FFTS_ALONG_SEVERAL = [
    getattr(np.fft, f"{kind}fft{n}") for kind in ("", "i", "r", "ir") for n in "2n"
]
# These compare values, so CuPy must not flush subnormal numbers to zero.
_COMPARING = (np.argmax, np.argmin, np.isin, np.nonzero, np.searchsorted)


def _named(names: str) -> Iterator[tuple[str, Any]]:
    return ((name, attrgetter(name)(np)) for name in names.split())


def or_numpy(function: Function, ours: Function, *, pure: bool = False) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        return in_numpy(function, args, kwargs, pure=pure) if result is NotImplemented else result

    return call


def _lazily_rebound(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        box = [rebound(function)(*args, **kwargs)]
        return box[0] if type(box[0]) is not np.ndarray or "out" in kwargs else converted(box)

    return call


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> Any:
    """With no axis, NumPy's code relies on `flat` giving a view."""
    if axis is None:
        return in_numpy(np.put_along_axis, (arr, indices, values, axis))
    return rebound(np.put_along_axis)(arr, indices, values, axis)


def _with_device(ours: Function) -> Function:
    """For functions that make an array, and take its device."""

    def call(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        return result if device is None or type(result) is not ndarray else result.to_device(device)

    return call


@cache
def _parameters(function: Function) -> list[str]:
    # Some of NumPy's functions in C have no signature. None of those takes `out`.
    return (
        list(inspect.signature(function).parameters)
        if inspect.isfunction(inspect.unwrap(function))
        else []
    )


def _delegating(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        names = _parameters(function)
        if "out" in names[: len(args)]:
            args, kwargs = args[: names.index("out")], {**kwargs, "out": args[names.index("out")]}
        result, tape = None, remote_among(args)
        if tape and tape.split:
            result = split_call(function, args, kwargs)
        elif function in _FFTS_ALONG_ONE_AXIS:
            result = fft_in_slabs(function, *args, **kwargs)
        elif function in _FFTS_ALONG_SEVERAL and threads_for(args[:1]) > 1:
            result = rebound(function)(*args, **kwargs)
        elif function in _COMPARING:
            args = tuple(map(widened, args))
        return delegate(function, args, kwargs, _names[function]) if result is None else result

    return call


def _sized(function: Function, ours: Function) -> Function:
    """For the `_like` functions: a small prototype may come with a large shape or a device."""
    usual = quick(function, ours)

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") == "cpu" and settings.tape is HOST:
            del kwargs["device"]
        return (ours if "shape" in kwargs or "device" in kwargs else usual)(*args, **kwargs)

    return call


def _identity(n: Any, dtype: Any = None) -> Any:
    return rebound(np.eye)(n, dtype=dtype or float)


def _making(function: Function) -> Function:
    usual, name = by_numpy(function), function.__name__
    own: Any = {"load": files.load, "identity": _identity}.get(name) or vars(ranges).get(name)

    def call(*args: Any, **kwargs: Any) -> Any:
        result, tape = NotImplemented, settings.tape
        if (tape.split or (tape.remote and own is files.load)) and "like" not in kwargs:
            result = (own or _lazily_rebound(function))(*args, **kwargs)
        return usual(*args, **kwargs) if result is NotImplemented else result

    return call


def _implementations() -> Iterator[tuple[Function, Function]]:
    for _, function in _named(VIEWS + FUSED + THROUGH_DELEGATED):
        yield function, quick(function, _lazily_rebound(function))
    yield np.put_along_axis, quick(np.put_along_axis, _put_along_axis)
    for _, function in _named(GROWING):
        yield function, _lazily_rebound(function)
    for _, function in _named(DELEGATED):
        yield function, quick(function, _delegating(function))
    for _, function in _named(MADE_ON_HOST):
        yield function, _with_device(_making(function))
    for own in OWN.values():
        for name, function in _named(" ".join(own)):
            ours = or_numpy(function, own[name])
            if name.endswith("_like"):
                yield function, _sized(function, ours)
            else:
                yield function, ours if name in FOR_ANY_SIZE.split() else quick(function, ours)


def by_numpy(function: Function) -> Function:
    def general(*args: Any, **kwargs: Any) -> Any:
        return in_numpy(function, args, kwargs)

    return quick(function, general, may_keep=True)


_names = {function: name for name, function in _named(DELEGATED)}
IMPLEMENTATIONS: dict[Any, Function] = dict(_implementations())


def _for_our_arrays(function: Function, ours: Function) -> Function:
    """Use ours only for our arrays, so NumPy's internal arrays of widths and shapes stay plain."""
    return lambda *args, **kwargs: (ours if arrays_in(args, kwargs) else function)(*args, **kwargs)


def _broadcast(*arrays: Any) -> Any:
    """NumPy's code uses `np.broadcast` only for its shape, so no values are needed."""
    return np.broadcast(*replaced(arrays, lambda x: np.broadcast_to(0, x.shape)))


class _Ufunc:
    """NumPy's code asks for a 0-d array with `out=...`, which NumPy does not pass on to us."""

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ufunc, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._ufunc(*args, **kwargs)
        return conversions.asanyarray(result) if kwargs.get("out") is ... else result

    def reduce(self, array: Any, *args: Any, **kwargs: Any) -> Any:
        """NumPy's own would gather each array of a list, as in `np.min([a, b], axis=0)`."""
        listed = type(array) in (list, tuple) and arrays_in(array, {})
        return self._ufunc.reduce(conversions.asarray(array) if listed else array, *args, **kwargs)


_MAKERS = (np.arange, np.broadcast_arrays, np.empty, np.full, np.indices, np.ones, np.zeros)
_COUNTERPARTS = {
    id(each): ours if function in _MAKERS else _for_our_arrays(function, ours)
    for function, ours in IMPLEMENTATIONS.items()
    for each in (function, getattr(function, "_implementation", function))
} | {id(np.ndarray): ndarray, id(np.broadcast): _broadcast}
_COUNTERPARTS |= {id(each): _Ufunc(each) for each in vars(np).values() if type(each) is np.ufunc}
rebound = cache(Rebinding(_COUNTERPARTS).function)
