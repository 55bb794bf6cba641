"""Functions that NumPy implements in C. Each returns NotImplemented if NumPy must do the work."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..forms import dense_form, enlarged, form_like
from ..recording import calls
from ..recording.arrays import WHOLE, ndarray, new_array, with_form
from ..recording.calls import SCALARS
from ..recording.settings import HOST
from ..recording.statements import compute, record_new, tape_of
from .advanced import at_places
from .conversions import asanyarray, asarray
from .delegated import delegate, into, remote_among
from .fallback import in_numpy, replaced
from .products import product
from .reductions import vector_product
from .shapes import moved_to, view_by
from .split.axes import can_have_whole, sorted_along
from .split_calls import is_split


def _or_numpy(result: Any) -> Any:
    return NotImplemented if result is None else result


def _into(out: Any, result: Any) -> Any:
    return result if result is NotImplemented else _or_numpy(into(out, result))


def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(asarray(condition))
    return _or_numpy(compute(np.where, (condition, *choices)) if len(choices) == 2 else None)


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    source = src if type(src) in SCALARS else asarray(src)
    if type(dst) is not ndarray or dst._storage is WHOLE or casting == "same_value":
        return NotImplemented
    if type(source) in SCALARS:
        np.copyto(source := np.empty((), dst.dtype), src, casting)
    elif type(source) is not ndarray or not np.can_cast(source.dtype, dst.dtype, casting):
        return NotImplemented
    if where is True:
        dst[...] = source
        return None
    mask = asarray(where)
    chosen = (
        mask.dtype == bool
        and compute(np.where, (mask, source.astype(dst.dtype, copy=False), dst), dst) is not None
    )
    return None if chosen else NotImplemented


def concatenate(arrays: Any, /, axis: Any = 0, out: Any = None, **options: Any) -> Any:
    if out is not None and type(out) is ndarray and options.get("dtype") is None:
        return _into(out, concatenate(arrays, axis, **{**options, "dtype": out.dtype}))
    if out is not None or type(arrays) not in (list, tuple, ndarray):
        return NotImplemented
    parts = list(map(asarray, arrays))
    subclasses = any(type(x) is not np.ndarray and isinstance(x, np.ndarray) for x in arrays)
    if subclasses or any(type(part) is not ndarray for part in parts):
        return NotImplemented
    if axis is None:
        if not all(part.ndim for part in parts):
            return NotImplemented
        parts, axis = [part.ravel() for part in parts], 0
    axis = normalize_axis_index(axis, max(parts[0].ndim, 1))
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        return NotImplemented
    forms = [part._form or form_like(part._plain) for part in parts]
    miniature = np.concatenate([form.miniature() for form in forms], axis, **options)
    if type(asarray(miniature[:0])) is not ndarray:
        return NotImplemented
    length, shape = sum(part.shape[axis] for part in parts), parts[0].shape
    result = new_array(
        enlarged(miniature, (*shape[:axis], length, *shape[axis + 1 :])), tape_of(parts)
    )
    start = 0
    for part in parts:
        result[(*[slice(None)] * axis, slice(start, start := start + part.shape[axis]))] = part
    return result


def append(arr: Any, values: Any, axis: Any = None) -> Any:
    parts = [asanyarray(arr), asanyarray(values)]
    return concatenate([x.ravel() for x in parts] if axis is None else parts, axis or 0)


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = asanyarray(a)
    if type(a) is not ndarray or a._storage is WHOLE:
        return NotImplemented
    shape = (a := with_form(a))._form.shape
    if not shape or 0 in shape:
        return NotImplemented
    if axis is None:
        flat = roll(a.ravel(), shift, 0)
        return flat if flat is NotImplemented else flat.reshape(a.shape)
    shifts = [0] * len(shape)
    if type(shift) is type(axis) is int:
        shifts[normalize_axis_index(axis, len(shape))] = shift
    else:
        pairs = np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
        if pairs.ndim > 1:
            return NotImplemented
        for by, along in pairs:
            shifts[along] += int(by)
    a = a if tape_of([a]) is a._storage.tape else a.copy("K")
    call, tape = calls.rolling(a._form, tuple(map(operator.mod, shifts, shape))), a._storage.tape
    return record_new(call, tape, a, None, False)


def broadcast_arrays(*arrays: Any, subok: bool = False) -> Any:
    if subok and any(type(x) is not np.ndarray and isinstance(x, np.ndarray) for x in arrays):
        return NotImplemented
    parts = list(map(asarray, arrays))
    if any(type(part) is not ndarray for part in parts):
        return NotImplemented
    shape = np.broadcast_shapes(*(part.shape for part in parts))
    return tuple(x if x.shape == shape else view_by(np.broadcast_to)(x, shape) for x in parts)


def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if type(a) is not ndarray or not a.ndim:
        return NotImplemented
    a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if isinstance(repeats, (int, np.integer)) and repeats >= 0:
        spread = np.broadcast_to(
            np.expand_dims(a, axis + 1), (*before, length, int(repeats), *after)
        )
        return spread.copy().reshape(*before, length * int(repeats), *after)
    if a._storage.tape is HOST:
        return NotImplemented
    counts = asarray(repeats)
    if counts.dtype.kind != "i" or counts.shape != (length,) or not length or counts.min() < 0:
        return NotImplemented
    ends = counts.cumsum()
    # Count the ends at each position. Their running sum is the index of the element to repeat.
    steps = new_array(dense_form((int(ends[-1]) + 1,), ends.dtype), a._storage.tape)
    steps[...] = 0
    np.add.at(steps, ends, 1)
    return take(a, steps[:-1].cumsum(), axis)


def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    if type(out) is ndarray and remote_among(a):
        return _into(out, take(a, indices, axis, None, mode))
    if (
        type(a) is not ndarray
        or out is not None
        or mode not in ("raise", "wrap", "clip")
        or not remote_among((a, indices))
    ):
        return NotImplemented
    if not a.ndim or (indices := asarray(indices)).dtype.kind not in "iu" or indices.dtype == "u8":
        return NotImplemented
    a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if mode != "raise" and a.shape[axis]:
        indices, length = indices.astype(np.intp), a.shape[axis]
        indices = indices % length if mode == "wrap" else indices.clip(0, length - 1)
    result = a[(*[slice(None)] * axis, indices)]
    return asarray(result, order="C") if type(result) is ndarray else result


def dot(a: Any, b: Any, out: Any = None) -> Any:
    if out is None and (result := vector_product(a, b)) is not None:
        return result
    if not (np.ndim(a) and np.ndim(b)):
        return np.multiply(asanyarray(a), asanyarray(b)) if out is None else NotImplemented
    return product(np.dot, (a, b), {} if out is None else {"out": out})


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if type(a) is not ndarray:
        return NotImplemented
    return a.astype(bool, copy=False).sum(axis, np.intp, keepdims=keepdims)


def round_(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    if type(out) is ndarray:
        return _into(out, round_(a, decimals))
    if type(a) is not ndarray or out is not None or type(decimals) is not int or not a.ndim:
        return NotImplemented
    if a.dtype.kind in "iu" and decimals >= 0:
        return a.copy("K")
    if a.dtype.kind in "fc" and not decimals:
        return np.rint(a)
    if a.dtype.kind == "b" or abs(decimals) > 22:
        return NotImplemented
    if a.dtype.kind == "c":
        result = np.empty_like(a)
        result.real, result.imag = np.round(a.real, decimals), np.round(a.imag, decimals)
        return result
    x: Any = a
    scale = 10.0 ** abs(decimals)
    result = np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale
    return result.astype(a.dtype, copy=False)


def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    tape, x = remote_among((x, weights)), asarray(x)
    usual = x.ndim == 1 and x.size and x.dtype.kind in "biu" and np.can_cast(x.dtype, np.intp)
    if tape is None or not usual or operator.index(minlength) < 0 or x.min() < 0:
        return NotImplemented
    x = x.astype(np.intp, copy=False)
    if weights is None and not tape.split:
        return delegate(np.bincount, (x,), {"minlength": minlength})
    terms = asarray(1 if weights is None else weights)
    if weights is not None and (terms.shape != x.shape or not np.can_cast(terms.dtype, float)):
        return NotImplemented
    dtype = np.dtype(np.intp if weights is None else float)
    sums = new_array(dense_form((max(int(x.max()) + 1, minlength),), dtype), tape)
    sums[...] = 0
    return sums if at_places(sums, x, terms, np.add) else NotImplemented


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    tape, a = remote_among((a, weights)), asarray(a)
    weights = None if weights is None else asarray(weights)
    usual = all(
        type(x) is ndarray and x.dtype.kind in "iuf" and x.shape == a.shape
        for x in (a, a if weights is None else weights)
    )
    if (
        tape is None
        or not usual
        or not a.size
        or isinstance(bins, str)
        or (weights is not None and weights.dtype.kind != "f")
    ):
        return NotImplemented
    # The edges depend only on the least value and the greatest.
    edges = np.histogram_bin_edges(np.array([a.min(), a.max()]), np.asarray(bins)[()], range)
    count, a = len(edges) - 1, moved_to(a, tape).ravel()
    places = (
        np.searchsorted(edges, a.astype(np.result_type(edges, a.dtype), copy=False), "right") - 1
    )
    places = np.where((a >= edges[0]) & (a <= edges[-1]), np.minimum(places, count - 1), count)
    sums = np.bincount(places, None if weights is None else weights.ravel(), count + 1)[:count]
    sums = sums.astype(np.intp if weights is None else weights.dtype)
    return sums / np.diff(edges).astype(float) / sums.sum() if density else sums, asarray(edges)


def of_types(function: Any) -> Any:
    """For a function that looks only at its arrays' types."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*replaced(args, lambda array: np.empty(0, array.dtype)), **kwargs)

    return call


def sorting(function: Any) -> Any:
    def work(library: Any, a: Any, axis: Any) -> Any:
        return getattr(library, function.__name__)(a, axis, kind="stable")

    def call(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, **more: Any) -> Any:
        if (
            remote_among(a) is None
            or order is not None
            or more.keys() - {"stable"}
            or not np.ndim(a)
        ):
            return in_numpy(function, (a, axis, kind, order), more, pure=True)
        function([], -1, kind, **more)
        if (
            is_split(a)
            and axis is not None
            and can_have_whole(a, normalize_axis_index(axis, a.ndim))
        ):
            return sorted_along(function, a, axis % a.ndim, kind=kind, **more)
        if not remote_among(a).gpu:
            return in_numpy(function, (a, axis, kind), more, pure=True)
        return delegate(function, (a, axis), work=work)

    return call
