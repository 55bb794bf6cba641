"""NumPy's functions for split arrays. Each returns None if its arguments need a gather."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..forms import dense_form, enlarged, form_like
from ..ranks.blocks import distribution_of, split_as
from ..recording.arrays import is_supported, ndarray
from ..recording.calls import SCALARS
from ..recording.statements import must_report
from .conversions import asarray
from .delegated import into, remote_among
from .products import product
from .shapes import moved_to
from .split import axes, masks
from .split.long_ffts import long_fft
from .split.sources import counting

_fft = np.fft


def is_split(x: Any) -> bool:
    """Whether `x` is a split array that is neither empty nor 0-d."""
    return type(x) is ndarray and x._storage.tape.split and bool(x.size and x.ndim)


def _transform(function: Any, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    axis = normalize_axis_index(axis, a.ndim)
    if axes.can_have_whole(a, axis):
        return axes.transformed(a, [(function, n, axis)], norm)
    result = long_fft(function, a.reshape(-1), n, norm)
    return result.reshape(*a.shape[:axis], -1, *a.shape[axis + 1 :]) if a.ndim > 1 else result


def _transforms(one: Any, others: Any, a: Any, s: Any, listed: Any, norm: Any) -> Any:
    """An FFT along several axes: `one` along the last of them, and `others` along the rest."""
    if (listed is None and s is not None) or (s is not None and None in s):
        return None
    listed = [
        normalize_axis_index(n, a.ndim) for n in (range(a.ndim) if listed is None else listed)
    ]
    sizes = [None] * len(listed) if s is None else list(s)
    if len(sizes) != len(listed) or len(set(listed)) < len(listed) or not listed:
        return None
    sizes = [a.shape[axis] if n == -1 else n for n, axis in zip(sizes, listed, strict=True)]
    steps = [(others, n, axis) for n, axis in zip(sizes, listed, strict=True)]
    steps[-1] = (one, *steps[-1][1:])
    steps = steps if one is _fft.irfft else steps[::-1]
    if all(axes.can_have_whole(a, axis) for axis in listed):
        return axes.transformed(a, steps, norm)
    for function, n, axis in steps:
        a = _transform(function, a, n, axis, norm)
    return a


def _several(one: Any, others: Any, usual: Any) -> Callable[..., Any]:
    def call(a: Any, s: Any = None, axes: Any = usual, norm: Any = None) -> Any:
        return _transforms(one, others, a, s, axes, norm)

    return call


def _extreme(name: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """`argmax` or `argmin`: the first index of the extreme value, or of a NaN."""
    if a.dtype.kind == "c":
        return None
    along = range(a.ndim) if axis is None else [normalize_axis_index(axis, a.ndim)]
    numbers, step, tape = 0, 1, a._storage.tape
    for n in reversed(along):
        numbers = numbers + counting(tape, a.shape[n]).reshape(-1, *[1] * (a.ndim - n - 1)) * step
        step *= a.shape[n]
    found = (a == getattr(a, name)(axis, keepdims=True)) | (a != a)
    keep = keepdims is not np._NoValue and bool(keepdims)
    places = np.where(found, numbers, step).min(axis, keepdims=keep)
    return places if places.flags.c_contiguous else places.copy("C")


def _vdot(a: Any, b: Any, /) -> Any:
    b = asarray(b)
    if type(b) is not ndarray or a.size != b.size:
        return None
    dtype = np.result_type(a.dtype, b.dtype)
    return (a.conj() * b.reshape(a.shape)).sum(dtype=dtype, keepdims=True).ravel()[0]


def _searched(block: Any, table: Any, side: Any) -> Any:
    return np.searchsorted(table, block, side)


def _beside_table(function: Any, array: Any, table: Any, *arguments: Any, **options: Any) -> Any:
    """function(array, table, ...) on each block, with the whole table sent to every part."""
    if (
        not is_split(array)
        or np.size(table) > array.size
        or not is_supported(table := np.asarray(table))
    ):
        return None
    sample = function(array._form.miniature(), table, *arguments, **options)
    form = dense_form(array.shape, sample.dtype)
    return axes.mapped(function, [split_as(array)], form, table, *arguments, **options)


def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    return _beside_table(_searched, v, a, side) if sorter is None else None


def _isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False) -> Any:
    return _beside_table(np.isin, element, test_elements, invert=invert)


_ALONG_SEVERAL = {
    "fft": (_fft.fft, _fft.fft),
    "ifft": (_fft.ifft, _fft.ifft),
    "rfft": (_fft.rfft, _fft.fft),
    "irfft": (_fft.irfft, _fft.ifft),
}
# These need their first argument to be split.
_OF_ONE: dict[Any, Callable[..., Any]] = {
    **{
        f: partial(_transform, f)
        for f in (_fft.hfft, _fft.ihfft, *(one for one, _ in _ALONG_SEVERAL.values()))
    },
    **{
        getattr(_fft, name + end): _several(*steps, usual)
        for name, steps in _ALONG_SEVERAL.items()
        for end, usual in (("n", None), ("2", (-2, -1)))
    },
    np.argmax: partial(_extreme, "max"),
    np.argmin: partial(_extreme, "min"),
    np.nonzero: masks.nonzero,
    np.vdot: _vdot,
}
_OF_SEVERAL: dict[Any, Callable[..., Any]] = {
    np.inner: lambda a, b: product(np.inner, (a, b), {}),
    np.isin: _isin,
    np.searchsorted: _searchsorted,
}


def split_call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    own = _OF_SEVERAL.get(function) or (args and is_split(args[0]) and _OF_ONE.get(function))
    out, options = kwargs.get("out"), {k: v for k, v in kwargs.items() if k not in ("out", "kind")}
    return into(out, own(*args, **options)) if own and not must_report() else None


def _applied(*blocks_and_more: Any) -> Any:
    *blocks, ufunc, inputs, number = blocks_and_more
    own = iter(blocks)
    result = ufunc(*(next(own) if x is None else x for x in inputs))
    return result[number] if ufunc.nout > 1 else result


def split_ufunc(ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
    """Apply a ufunc that has no kernel to each block. The other ranks must be able to import it."""
    tape = remote_among(inputs)
    if not (tape and tape.split) or must_report() or not _has_a_name(ufunc):
        return None
    given = [x if type(x) in SCALARS else asarray(x) for x in inputs]
    if not all(type(x) is ndarray or type(x) in SCALARS for x in given):
        return None
    arrays: list[Any] = [x for x in given if type(x) is ndarray]
    with np.errstate(all="ignore"):
        tiny = ufunc(
            *(
                (x._form or form_like(x._plain)).miniature() if type(x) is ndarray else x
                for x in given
            )
        )
    shape, samples = (
        np.broadcast_shapes(*(x.shape for x in arrays)),
        tiny if ufunc.nout > 1 else [tiny],
    )
    if not (shape and math.prod(shape) and all(map(is_supported, samples))):
        return None
    arrays = [np.broadcast_to(moved_to(x, tape), shape) for x in arrays]
    largest = max(arrays, key=lambda x: all(x.strides))
    distribution = (all(largest.strides) and distribution_of(largest)) or tape.usual_distribution(
        shape
    )
    sources = [split_as(x, distribution) for x in arrays]
    scalars = [None if type(x) is ndarray else x for x in given]
    results = tuple(
        axes.mapped(_applied, sources, enlarged(sample, shape), ufunc, scalars, number)
        for number, sample in enumerate(samples)
    )
    return results if ufunc.nout > 1 else results[0]


def _has_a_name(ufunc: np.ufunc) -> bool:
    modules = (np, sys.modules.get("scipy.special"))
    return any(getattr(module, ufunc.__name__, None) is ufunc for module in modules)
