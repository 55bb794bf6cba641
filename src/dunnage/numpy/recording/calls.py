"""What an operation does to arrays of given forms. NumPy decides that, on miniatures of them.

Each function returns None if there is no kernel for the operation, or if NumPy refuses it. The
caller then hands it to NumPy, which computes it or raises its own error.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, wraps
from struct import Struct
from typing import Any, TypeVar

import numpy as np
from numpy._core import umath
from numpy.lib.array_utils import normalize_axis_tuple

from ...expressions import REDUCTIONS, has_operation
from ...memory import Dtype
from ..forms import CODES, Form, Ints, broadcast_strides, enlarged
from ..fusion import ElementCall, Operand, rolled

F = TypeVar("F", bound=Callable[..., Any])
# An array's form, or a scalar's type.
Kind = Any

SCALARS = frozenset((bool, int, float, complex, *(np.dtype(c).type for c in "?bBhHiIlLqQefdFD")))
_WEAK = (int, float, complex)
_QUICK_PACKERS = {"f8": Struct("d").pack, "f4": Struct("f4x").pack}


def is_numpys_own(function: Any) -> bool:
    """Operations are looked up by name, and a user's ufunc may have the same name as NumPy's."""
    return function is np.where or function is getattr(umath, function.__name__, None)


def _cached_or_none(function: F) -> F:
    @lru_cache(maxsize=4096)
    @wraps(function)
    def decide(*arguments: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return function(*arguments)
        except (TypeError, ValueError, OverflowError, KeyError):
            return None

    return decide  # type: ignore[return-value]


def _packer(dtype: Dtype) -> Callable[[Any], bytes]:
    def packed(value: Any) -> bytes:
        return np.array(value, dtype).tobytes().ljust(8, b"\0")

    return _QUICK_PACKERS.get(CODES[dtype], packed)


def _miniature(kind: Kind) -> Any:
    return kind.miniature() if type(kind) is Form else kind(1)


def _call(
    name: str, types: Sequence[Dtype], kinds: Sequence[Kind], target: Form
) -> ElementCall | None:
    """`types` has the type in which each operand is computed, and then the result's."""
    operands, packers, shape = [], list[Any](), target.shape
    for kind, dtype in zip(kinds, types, strict=False):
        given = kind.dtype if type(kind) is Form else np.dtype(kind)
        if given.kind == "c" and dtype.kind not in "cb":
            return None
        if type(kind) is Form:
            operands.append(Operand(CODES[dtype], CODES[given], broadcast_strides(kind, shape)))
        else:
            operands.append(Operand(CODES[dtype]))
            packers.append(_packer(dtype))
    loses_part = types[-1].kind == "c" and target.dtype.kind not in "cb"
    if loses_part or not (target.size and target.writeable and target.distinct):
        return None
    strides = broadcast_strides(target, shape)
    return ElementCall(
        name, CODES[types[-1]], shape, tuple(operands), target, strides, packers=(*packers,)
    )


def _shapes(kinds: Sequence[Kind]) -> list[Ints]:
    return [kind.shape for kind in kinds if type(kind) is Form]


@_cached_or_none
def elementwise(function: Any, out: Form | None, options: tuple[Any, ...], *kinds: Kind) -> Any:
    """`function` is a ufunc or `np.where`.

    `options` has its dtype and casting, as name-value pairs.
    """
    if not is_numpys_own(function):
        return None
    shape, given = np.broadcast_shapes(*_shapes((*kinds, out))), dict(options)
    result = function(*map(_miniature, kinds), **given)
    if function is np.where:
        types = [np.dtype(bool), *[result.dtype] * 3]
    else:
        dtypes = [k.dtype if type(k) is Form else k if k in _WEAK else np.dtype(k) for k in kinds]
        signature = (*[None] * len(kinds), given.pop("dtype", None))
        types = function.resolve_dtypes((*dtypes, out and out.dtype), signature=signature, **given)
        if len(set(types[:-1])) > 1 or not has_operation(function.__name__, types[0].kind):
            return None
    # Kernels compute float16 in float32, where `nextafter` would take too small a step.
    if (out is not None and out.shape != shape) or (function is np.nextafter and types[0] == "e"):
        return None
    return _call(function.__name__, types, kinds, out or enlarged(result, shape))


@_cached_or_none
def assignment(out: Form, kind: Kind) -> Any:
    for shape in _shapes([kind]):
        extra = max(0, len(shape) - len(out.shape))
        if set(shape[:extra]) - {1} or np.broadcast_shapes(shape[extra:], out.shape) != out.shape:
            return None
    return _call("cast", [out.dtype] * 2, [kind], out)


@_cached_or_none
def conversion(form: Form, dtype: Dtype, order: Any) -> Any:
    """A copy, as `astype` makes it."""
    if order in ("A", "a"):
        order = "F" if form.stand_in().flags.fnc else "C"
    result = np.empty_like(form.miniature(), dtype, order)
    return _call("cast", [dtype] * 2, [form], enlarged(result, form.shape))


@_cached_or_none
def retargeted(call: ElementCall) -> Any:
    """The same call, writing into a new array."""
    target = conversion(call.target, call.target.dtype, "K").target
    return replace(call, target=target, strides=broadcast_strides(target, call.shape))


@_cached_or_none
def rolling(form: Form, shifts: Ints) -> Any:
    call = _call("cast", [form.dtype] * 2, [form], conversion(form, form.dtype, "K").target)
    assert call is not None
    call.turn = rolled(form.shape, shifts)
    return call


@_cached_or_none
def reduction(ufunc: Any, form: Form, axis: Any, dtype: Any) -> Any:
    """The call's target keeps the reduced axes, as with `keepdims`."""
    if not is_numpys_own(ufunc):
        return None
    every = range(len(form.shape))
    axes = normalize_axis_tuple(every if axis is None else axis, len(every))
    result = ufunc.reduce(form.miniature(), axis, dtype, keepdims=True)
    if result.dtype.kind not in REDUCTIONS[ufunc.__name__] or not (form.size and form.shape):
        return None
    target = enlarged(result, tuple(1 if n in axes else form.shape[n] for n in every))
    call = _call(ufunc.__name__, [result.dtype] * 2, [form], target)
    if call is not None:
        strides = broadcast_strides(form, form.shape)
        call.shape, call.reduced = form.shape, tuple(sorted(axes))
        call.operands = (call.operands[0]._replace(strides=strides),)
    return call
