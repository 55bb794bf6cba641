"""NumPy's ufuncs and their methods on our arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..recording.arrays import WHOLE, is_supported, ndarray
from ..recording.calls import SCALARS, is_numpys_own
from ..recording.statements import compute, must_report, suits_numpy
from ..recording.transfers import element, readable
from . import rare_ufuncs
from .advanced import at_places
from .conversions import asarray
from .delegated import into, remote_among
from .fallback import arrays_in, in_numpy, replaced
from .products import product
from .reductions import accumulate, reduce, vector_product
from .shapes import moved_to
from .slabs import ufunc_in_slabs
from .split_calls import split_ufunc

ORDINARY = SCALARS | {ndarray, np.ndarray, list, tuple}
POWERS_OF_TWO = frozenset(2.0**n for n in range(-30, 31))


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
    """A cheaper equivalent of a division or a power. Only powers may differ in the last bits."""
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
    """Whether this may raise an integer to a negative power.

    NumPy refuses that, but a kernel cannot.
    """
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
    if (tape := remote_among(inputs)) and not all(x.size for x in arrays_in(inputs)):
        # An empty result needs no values.
        blanks = replaced(tuple(inputs), lambda x: np.broadcast_to(x.dtype.type(1), x.shape))
        return in_numpy(ufunc, blanks, kwargs, tape=tape)
    result = None if options else rare_ufuncs.on_gpu(ufunc, inputs)
    if result is None and not options:
        result = split_ufunc(ufunc, inputs)
    if result is None and out is None and not options:
        result = ufunc_in_slabs(ufunc, inputs)
    result = into(out, result)
    return in_numpy(ufunc, inputs, kwargs, pure=out is None) if result is None else result


def _masked(ufunc: np.ufunc, inputs: Sequence[Any], out: Any, where: Any, options: Any) -> Any:
    where = asarray(where)
    if type(out) is not ndarray or out._storage is WHOLE or where.dtype != bool or must_report():
        return None
    if _negative_power(ufunc, inputs) or suits_numpy(out._storage.tape, out.nbytes):
        return None
    result = apply(ufunc, *inputs, out=np.empty_like(out), **options)
    return None if result is None else compute(np.where, (where, result, out), out)


def _product(ufunc: np.ufunc, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if ufunc is np.matmul and not kwargs and (result := vector_product(*inputs)) is not None:
        return result
    if ufunc is np.vecdot and kwargs.keys() <= {"axis"} and remote_among(inputs) is not None:
        axis = kwargs.get("axis", -1)
        x, y = (np.moveaxis(asarray(each), axis, -1) for each in inputs)
        if x.shape[-1] == y.shape[-1]:
            terms = (x.conj() if x.dtype.kind == "c" else x) * y
            return terms.sum(-1, dtype=terms.dtype)
    return product(ufunc, inputs, kwargs)


def _outer(ufunc: np.ufunc, x: Any, y: Any, **kwargs: Any) -> Any:
    x, y = asarray(x), asarray(y)
    if type(x) is not ndarray or type(y) is not ndarray:
        return None
    return apply(ufunc, x[(..., *[None] * y.ndim)], y, **kwargs)


def _at(ufunc: np.ufunc, array: Any, key: Any, *values: Any) -> Any:
    tape = type(array) is ndarray and not must_report() and remote_among((array, key, *values))
    if not tape or len(values) != 1 or ufunc is np.power or not is_numpys_own(ufunc):
        return None
    value = values[0] if type(values[0]) is ndarray else np.asarray(values[0])
    if not (type(value) is ndarray or is_supported(value)) or not array.flags.writeable:
        return None
    # A small host array moves to the device of the indices or values, and is then copied back.
    own = array if array._storage.tape.remote else moved_to(array, tape)
    if not at_places(own, key, value, ufunc):
        return None
    array[...] = own if own is array else readable(own)
    return True


_METHODS: dict[str, Any] = {
    "__call__": apply,
    "reduce": reduce,
    "accumulate": accumulate,
    "outer": _outer,
    "at": _at,
}
