"""Reductions and scans."""

import math
from collections.abc import Hashable
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...expressions import Accumulator
from ..forms import CODES, form_of
from ..recording import calls
from ..recording.arrays import WHOLE, ndarray, with_form
from ..recording.calls import SCALARS
from ..recording.statements import compute, must_report, record_new, suits_numpy
from ..recording.transfers import element
from .conversions import asarray
from .delegated import delegate, into, remote_among, widened
from .fallback import in_numpy
from .indexing import sliced
from .split.axes import scanned
from .split_calls import is_split

# A reduction of up to this many terms is recorded as plain arithmetic, which fuses with all else.
_MOST_UNROLLED = 16
_SCANS: dict[Any, str] = {np.add: "cumsum", np.multiply: "cumprod"}


def vector_product(x: Any, y: Any) -> Any:
    """The dot product of two long vectors, fused with the statements that compute them."""
    if type(x) is type(y) is ndarray and x._form is not None and y._form is not None:
        floats = x.dtype.char in "fd" and y.dtype.char in "fd"
        if floats and x.shape == y.shape and x.ndim == 1:
            # The array of terms is dropped before the sum is read, so it is never stored.
            total = reduce(np.add, compute(np.multiply, (x, y)), keepdims=True)
            return None if total is None else element(total)
    return None


def reduce(
    ufunc: Any,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = np._NoValue,
    where: Any = True,
) -> Any:
    if type(array) is not ndarray or array._storage is WHOLE or must_report():
        return None
    tape, seeded = array._storage.tape, initial is not np._NoValue
    if suits_numpy(tape, array.nbytes) or out is ... or not isinstance(axis, Hashable):
        return None
    array = with_form(array)
    if dtype is None and type(out) is ndarray and np.can_cast(array.dtype, out.dtype):
        dtype = out.dtype
    call = calls.reduction(ufunc, array._form, axis, None if dtype is None else np.dtype(dtype))
    if call is None or (seeded and type(initial) not in SCALARS):
        return None
    dtype = call.target.dtype
    if where is not True:
        where = asarray(where)
        fits = where.dtype == bool and np.broadcast_shapes(where.shape, array.shape) == array.shape
        if not fits or (ufunc.identity is None and not seeded):
            return None
        neutral = (
            np.array(initial, dtype)
            if ufunc.identity is None
            else np.array(ufunc.identity).astype(dtype)
        )
        chosen = np.where(where, array.astype(dtype, copy=False), neutral)
        return reduce(ufunc, chosen, axis, dtype, out, keepdims, initial)
    result: Any = _unrolled(ufunc, array, call.reduced, dtype)
    in_order = tape.gpu is None and Accumulator(call.name, call.code).in_order
    if result is None and ((in_order and not tape.split) or not call.reduced):
        return None
    if result is None:
        result = record_new(call, tape, array, None, False)
        if in_order and not _stayed_in_range(result, array):
            return None
    if seeded:
        ufunc(np.array(initial, dtype), result, out=result)
    if not keepdims:
        form = result._form
        axes = [n for n in range(len(form.shape)) if n not in call.reduced]
        shape, strides = (tuple(map(each.__getitem__, axes)) for each in (form.shape, form.strides))
        result._form = form_of(shape, strides, dtype, True)
    if out is None:
        return result if result.shape else element(result)
    if type(out) is not ndarray or (out.shape, out.dtype) != (result.shape, dtype):
        return None
    out[...] = result
    return out


def _unrolled(ufunc: np.ufunc, array: ndarray, axes: tuple[int, ...], dtype: Any) -> Any:
    shape, strides = array.shape, array.strides
    count = math.prod(shape[axis] for axis in axes)
    if count > 1 and (count > _MOST_UNROLLED or count * count > array.size or dtype.char == "e"):
        return None
    if suits_numpy(array._storage.tape, array.size // count * min(array.itemsize, dtype.itemsize)):
        return None
    keys = (
        [slice(n, n + 1) for n in range(size)] if axis in axes else [slice(None)]
        for axis, size in enumerate(shape)
    )
    terms: list[Any] = [sliced(array, key) for key in product(*keys)]
    if dtype != array.dtype:
        terms = [term.astype(dtype) for term in terms]
    fastest = min(range(len(shape)), key=lambda n: abs(strides[n]) if shape[n] > 1 else math.inf)
    if ufunc is np.add and fastest in axes and count >= 8:
        # Add in NumPy's pairwise order, so that the result matches bit for bit.
        if count == 16:
            terms = list(map(ufunc, terms[:8], terms[8:]))
        for half in (4, 2, 1):
            terms[: 2 * half] = map(ufunc, terms[: 2 * half : 2], terms[1 : 2 * half : 2])
    total = terms[0]
    for term in terms[1:]:
        total = ufunc(total, term)
    # NumPy's sum starts from 0, so a sum of negative zeros is positive.
    total = total + dtype.type(0) if ufunc is np.add else total if count > 1 else total.copy("K")
    return total if total._form is not None else None


def accumulate(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    if remote_among(array) is None or not np.ndim(array) or type(axis) is not int:
        return None
    if ufunc in (np.minimum, np.maximum) and is_split(array) and out is None:
        return scanned(ufunc, array, normalize_axis_index(axis, array.ndim), dtype)
    return scan(ufunc, array, axis, dtype, out) if ufunc in _SCANS else None


def _stayed_in_range(result: Any, factors: Any) -> bool:
    """Check a product, which in another order than NumPy's may have overflowed or underflowed."""
    return bool(np.isfinite(result).all() and (result.all() or not factors.all()))


def _split_scan(ufunc: np.ufunc, array: Any, axis: Any, dtype: Any) -> Any:
    array, axis = (
        (array.ravel(), 0) if axis is None else (array, normalize_axis_index(axis, array.ndim))
    )
    if dtype is not None and np.dtype(dtype) not in CODES:
        return None
    result = scanned(ufunc, array, axis, dtype)
    return (
        result
        if ufunc is np.add or result.dtype.kind not in "fc" or _stayed_in_range(result, array)
        else None
    )


def scan(ufunc: np.ufunc, array: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """`cumsum` or `cumprod`."""
    name, tape = _SCANS[ufunc], remote_among(array)
    result = (
        _split_scan(ufunc, array, axis, dtype) if is_split(array) and not must_report() else None
    )
    if result is not None and (result := into(out, result)) is not None:
        return result
    if tape and tape.gpu and ufunc is np.add and array.dtype.char in "fF" and dtype is out is None:
        return scan(ufunc, widened(array), axis).astype(array.dtype)

    def work(library: Any, array: Any, axis: Any, dtype: Any) -> Any:
        if axis is None or array.ndim == 0:
            array, axis = array.reshape(-1), axis or 0
        # For a lone vector, CuPy's order of addition changes from run to run.
        return getattr(library, name)(array[None], range(array.ndim)[axis] + 1, dtype)[0]

    function, kwargs = getattr(np, name), {} if out is None else {"out": out}
    if ufunc is np.add or not (tape and tape.gpu):
        return delegate(function, (array, axis, dtype), kwargs, work)
    # In CuPy's order, one partial product could overflow and another underflow.
    if (
        out is None
        and np.isfinite(result := delegate(function, (array, axis, dtype), {}, work)).all()
    ):
        return result
    return in_numpy(function, (array, axis, dtype), kwargs)
