"""What an operation does to arrays of some forms. NumPy itself decides, on miniatures of them.

Each function gives None for what no kernel does, and for what NumPy refuses. The caller then hands
the operation to NumPy, which raises its own error.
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
    """Operations are known by their names, which a program's own ufunc may have too."""
    return function is np.where or function is getattr(umath, function.__name__, None)


def _decided(function: F) -> F:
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
    """`types` are those that it computes in, and last its result's."""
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


@_decided
def elementwise(function: Any, out: Form | None, options: tuple[Any, ...], *kinds: Kind) -> Any:
    """`function` is a ufunc or `np.where`. The options are pairs for its dtype and its casting."""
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
    # The neighbours of a float16 are not those of the float32 that kernels compute with.
    if (out is not None and out.shape != shape) or (function is np.nextafter and types[0] == "e"):
        return None
    return _call(function.__name__, types, kinds, out or enlarged(result, shape))


@_decided
def assignment(out: Form, kind: Kind) -> Any:
    for shape in _shapes([kind]):
        extra = max(0, len(shape) - len(out.shape))
        if set(shape[:extra]) - {1} or np.broadcast_shapes(shape[extra:], out.shape) != out.shape:
            return None
    return _call("cast", [out.dtype] * 2, [kind], out)


@_decided
def conversion(form: Form, dtype: Dtype, order: Any) -> Any:
    """A copy, as `astype` makes it."""
    if order in ("A", "a"):
        order = "F" if form.stand_in().flags.fnc else "C"
    result = np.empty_like(form.miniature(), dtype, order)
    return _call("cast", [dtype] * 2, [form], enlarged(result, form.shape))


@_decided
def retargeted(call: ElementCall) -> Any:
    """The same call into a new array."""
    target = conversion(call.target, call.target.dtype, "K").target
    return replace(call, target=target, strides=broadcast_strides(target, call.shape))


@_decided
def rolling(form: Form, shifts: Ints) -> Any:
    call = _call("cast", [form.dtype] * 2, [form], conversion(form, form.dtype, "K").target)
    assert call is not None
    call.turn = rolled(form.shape, shifts)
    return call


@_decided
def reduction(ufunc: Any, form: Form, axis: Any, dtype: Any) -> Any:
    """Its target keeps the reduced axes."""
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
