"""NumPy's ufuncs and their methods on our arrays."""

import math
from collections.abc import Hashable, Sequence
from itertools import product
from typing import Any

import numpy as np

from ...expressions import Accumulator
from ..forms import form_of
from ..recording import calls
from ..recording.arrays import WHOLE, is_supported, ndarray, with_form
from ..recording.calls import SCALARS
from ..recording.settings import HOST
from ..recording.statements import compute, is_slight, must_report, record_new
from ..recording.transfers import element
from . import rare_ufuncs
from .creation import asarray
from .delegated import delegate, gpu_among, widened
from .fallback import in_numpy
from .indexing import at_places, sliced
from .slabs import ufunc_in_slabs

# A reduction of up to this many terms is recorded as plain arithmetic, which fuses with all else.
_MOST_UNROLLED = 16
ORDINARY = SCALARS | {ndarray, np.ndarray, list, tuple}
POWERS_OF_TWO = frozenset(2.0**n for n in range(-30, 31))
_SCANS: dict[Any, str] = {np.add: "cumsum", np.multiply: "cumprod"}


def call_method(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if "out" in kwargs and len(kwargs["out"]) == 1:
        (kwargs["out"],) = kwargs["out"]
    result = None
    if method in _METHODS and (ORDINARY.issuperset(map(type, inputs)) or method == "at"):
        result = _METHODS[method](ufunc, *inputs, **kwargs)
    if result is None:
        pure = method != "at" and "out" not in kwargs and ORDINARY.issuperset(map(type, inputs))
        return in_numpy(getattr(ufunc, method), inputs, kwargs, pure=pure, name=ufunc.__name__)
    return None if method == "at" else result


def apply(ufunc: Any, *inputs: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    """None if only NumPy can do it."""
    scalar, out = out is None, None if out is ... else out
    if options.get("dtype") is None:
        options.pop("dtype", None)
    else:
        options["dtype"] = np.dtype(options["dtype"])
    options.pop("subok", None)
    if ufunc.signature is not None:
        return _product(ufunc, inputs, options if out is None else {**options, "out": out})
    if ufunc is np.divmod and type(out) is tuple and where is True and not options:
        parts = apply(ufunc, *inputs) if {*map(type, out)} == {ndarray} else None
        return parts and tuple(np.positive(x, out=y) for x, y in zip(parts, out, strict=True))
    if options.get("order") in ("C", "F", "K") and where is True and ufunc.nout == 1:
        order = options.pop("order")
        result = apply(ufunc, *inputs, out=out, **options)
        return (
            result.astype(result.dtype, order, copy=False)
            if out is None and type(result) is ndarray
            else result
        )
    if options.keys() - {"dtype", "casting"} or (ufunc.nout > 1 and (out is not None or options)):
        return None
    if where is not True:
        return _masked(ufunc, inputs, out, where, options)
    if ufunc is np.divmod:
        both = apply(np.floor_divide, *inputs), apply(np.remainder, *inputs)
        return None if both[0] is None else both
    result = None
    if not options and type(inputs[0]) is ndarray and (ufunc is np.power or ufunc is np.divide):
        result = _simpler(ufunc, inputs[0], inputs[1], out)
    if result is None and ufunc.nout == 1 and not _negative_power(ufunc, inputs):
        result = compute(ufunc, inputs, out, tuple(options.items()))
    if result is None:
        return _by_library(ufunc, inputs, out, options, scalar)
    return element(result) if scalar and not result._form.shape else result


def _simpler(ufunc: np.ufunc, x: Any, y: Any, out: Any) -> Any:
    """Cheaper operations with the same bits, or for powers nearly so."""
    if type(y) not in (int, float) or x.dtype.char not in "fdFD" or must_report():
        return None
    if ufunc is np.divide:
        exact = y in POWERS_OF_TWO and x.dtype.kind == "f"
        return compute(np.multiply, (x, 1 / y), out) if exact else None
    if y in (2, -1, 0.5) and (x.dtype.kind == "f" or y == 2):
        return compute({2: np.square, -1: np.reciprocal, 0.5: np.sqrt}[y], (x,), out)
    if y in (3, 4) and x.dtype.kind == "f" and (square := compute(np.square, (x,))) is not None:
        return compute(np.multiply, (square, x if y == 3 else square), out)
    return None


def _negative_power(ufunc: np.ufunc, inputs: Sequence[Any]) -> bool:
    """NumPy refuses an integer's, which a kernel cannot."""
    if ufunc is not np.power:
        return False
    x, y = (each if type(each) in SCALARS else asarray(each) for each in inputs)
    if np.ndarray in (type(x), type(y)):
        return True
    integers = np.result_type(*(getattr(each, "dtype", each) for each in (x, y))).kind == "i"
    return integers and bool(np.any(y < 0))


def _by_library(
    ufunc: np.ufunc, inputs: Sequence[Any], out: Any, options: dict[str, Any], scalar: bool
) -> Any:
    kwargs = options if scalar else {**options, "out": ... if out is None else out}
    result = None if options else rare_ufuncs.on_gpu(ufunc, inputs)
    if result is None and out is None and not options:
        result = ufunc_in_slabs(ufunc, inputs)
    if result is not None and out is None:
        return result
    if result is not None and (out.shape, out.dtype) == (result.shape, result.dtype):
        out[...] = result
        return out
    return in_numpy(ufunc, inputs, kwargs, pure=out is None)


def _masked(ufunc: np.ufunc, inputs: Sequence[Any], out: Any, where: Any, options: Any) -> Any:
    where = asarray(where)
    if type(out) is not ndarray or out._storage is WHOLE or where.dtype != bool or must_report():
        return None
    if _negative_power(ufunc, inputs) or is_slight(out._storage.tape, out.nbytes):
        return None
    result = apply(ufunc, *inputs, out=np.empty_like(out), **options)
    return None if result is None else compute(np.where, (where, result, out), out)


def _product(ufunc: np.ufunc, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if ufunc is np.matmul and not kwargs and (result := vector_product(*inputs)) is not None:
        return result
    if ufunc is np.vecdot and kwargs.keys() <= {"axis"} and gpu_among(inputs) is not None:
        axis = kwargs.get("axis", -1)
        x, y = (np.moveaxis(asarray(each), axis, -1) for each in inputs)
        if x.shape[-1] == y.shape[-1]:
            terms = (x.conj() if x.dtype.kind == "c" else x) * y
            return terms.sum(-1, dtype=terms.dtype)
    return delegate(ufunc, inputs, kwargs)


def vector_product(x: Any, y: Any) -> Any:
    """Of two long vectors. It fuses with the statements that compute them."""
    if type(x) is type(y) is ndarray and x._form is not None and y._form is not None:
        floats = x.dtype.char in "fd" and y.dtype.char in "fd"
        if floats and x.shape == y.shape and x.ndim == 1:
            terms = compute(np.multiply, (x, y))
            return None if terms is None else reduce(np.add, terms)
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
    if is_slight(tape, array.nbytes) or out is ... or not isinstance(axis, Hashable):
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
    if result is None and tape.gpu is None and Accumulator(call.name, call.code).in_order:
        return None
    if result is None:
        result = record_new(call, tape, array, None, False)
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
    if is_slight(array._storage.tape, array.size // count * min(array.itemsize, dtype.itemsize)):
        return None
    keys = (
        [slice(n, n + 1) for n in range(size)] if axis in axes else [slice(None)]
        for axis, size in enumerate(shape)
    )
    terms: list[Any] = [sliced(array, key).astype(dtype, copy=False) for key in product(*keys)]
    fastest = min(range(len(shape)), key=lambda n: abs(strides[n]) if shape[n] > 1 else math.inf)
    if ufunc is np.add and fastest in axes and count >= 8:
        # NumPy's own order, so that even the bits are its.
        if count == 16:
            terms = list(map(ufunc, terms[:8], terms[8:]))
        for half in (4, 2, 1):
            terms[: 2 * half] = map(ufunc, terms[: 2 * half : 2], terms[1 : 2 * half : 2])
    total = terms[0]
    for term in terms[1:]:
        total = ufunc(total, term)
    # A sum starts from 0, which makes one of negative zeros positive.
    total = total + dtype.type(0) if ufunc is np.add else total if count > 1 else total.copy("K")
    return total if total._form is not None else None


def _accumulate(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    if ufunc not in _SCANS or gpu_among(array) is None or not array.ndim or type(axis) is not int:
        return None
    return scan(ufunc, array, axis, dtype, out)


def scan(ufunc: np.ufunc, array: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """`cumsum` or `cumprod`."""
    name = _SCANS[ufunc]
    if gpu_among(array) and ufunc is np.add and array.dtype.char in "fF" and dtype is out is None:
        return scan(ufunc, widened(array), axis).astype(array.dtype)

    def work(library: Any, array: Any, axis: Any, dtype: Any) -> Any:
        if axis is None or array.ndim == 0:
            array, axis = array.reshape(-1), axis or 0
        # For a lone vector, CuPy's order of addition changes from run to run.
        return getattr(library, name)(array[None], range(array.ndim)[axis] + 1, dtype)[0]

    function, kwargs = getattr(np, name), {} if out is None else {"out": out}
    if ufunc is np.add or not gpu_among(array):
        return delegate(function, (array, axis, dtype), kwargs, work)
    # In CuPy's order, one part of a product could overflow and another underflow.
    if (
        out is None
        and np.isfinite(result := delegate(function, (array, axis, dtype), {}, work)).all()
    ):
        return result
    return in_numpy(function, (array, axis, dtype), kwargs)


def _outer(ufunc: np.ufunc, x: Any, y: Any, **kwargs: Any) -> Any:
    x, y = asarray(x), asarray(y)
    if type(x) is not ndarray or type(y) is not ndarray:
        return None
    return apply(ufunc, x[(..., *[None] * y.ndim)], y, **kwargs)


def _at(ufunc: np.ufunc, array: Any, key: Any, *values: Any) -> Any:
    on_gpu = type(array) is ndarray and array._storage.tape is not HOST and not must_report()
    if on_gpu and len(values) == 1 and ufunc is not np.power:
        value = values[0] if type(values[0]) is ndarray else np.asarray(values[0])
        if type(value) is ndarray or is_supported(value):
            return at_places(array, key, value, ufunc) or None
    return None


_METHODS: dict[str, Any] = {
    "__call__": apply,
    "reduce": reduce,
    "accumulate": _accumulate,
    "outer": _outer,
    "at": _at,
}
