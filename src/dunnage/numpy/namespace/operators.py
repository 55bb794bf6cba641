"""Python's operators. Most recording happens here, so the usual cases come first."""

import operator
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from ..recording.arrays import WHOLE, blank, is_supported, ndarray, on_host
from ..recording.calls import SCALARS, elementwise, is_numpys_own
from ..recording.settings import settings
from ..recording.statements import (
    all_suit_numpy,
    error_state,
    must_report,
    record,
    record_new,
    suits_numpy,
)
from ..recording.transfers import adopted
from .fallback import in_numpy
from .ufuncs import ORDINARY, POWERS_OF_TWO, apply, call_method

Method = Callable[..., Any]

_PLAIN = np.ndarray
_REAL = (int, float)

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "matmul": np.matmul,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}


def _general(ufunc: Any, python: Method, x: Any, y: Any, out: Any = None) -> Any:
    """The slow path. For foreign operands it uses NumPy's operator, which knows when to defer."""
    usual = all(is_supported(z) if type(z) is _PLAIN else type(z) in ORDINARY for z in (x, y))
    if usual and not ufunc.signature and ufunc.nout == 1 and all_suit_numpy((x, y)):
        first = on_host(x, writing=out is not None) if type(x) is ndarray else x
        result = python(first, on_host(y) if type(y) is ndarray else y)
        return adopted(result) if out is None else out
    # For booleans, `x ** 2` has a different type from `np.power(x, 2)`.
    squared = python is not ufunc is np.power and type(y) is int and y == 2 and x.dtype == bool
    result = apply(ufunc, x, y, out=out) if usual and not squared else None
    return in_numpy(python, (x, y), name=ufunc.__name__) if result is None else result


def _binary(ufunc: Any, python: Method, *, reflected: bool = False) -> Method:
    grows, divides = not ufunc.signature, ufunc is np.divide and not reflected
    # These ufuncs' results may be large, or of a type that stays with NumPy.
    unusual = not (grows and is_numpys_own(ufunc))
    # A power depends on its exponent's value, so only squares take the fast path.
    recorded, squares = grows and ufunc is not np.power, ufunc is np.power and not reflected

    def method(self: ndarray, other: Any) -> Any:
        kind: Any
        result: Any
        form, kind = self._form, type(other)
        if form is None:
            x, y = self._plain, other
            if kind is ndarray:
                y = other._plain
                usual = y is not None and other._storage.root is not None
                if usual and grows and x.shape != y.shape:
                    usual = _stays_small(x, y)
            else:
                usual = kind in SCALARS or (kind is _PLAIN and _stays_small(x, y))
            if usual and self._storage.root is not None:
                plain = python(y, x) if reflected else python(x, y)
                if type(plain) is not _PLAIN:
                    return plain
                if kind is _PLAIN or unusual:
                    return adopted(plain)
                result = blank(ndarray)
                result._plain, result._storage = plain, WHOLE
                result._form = result._base = None
                return result
        elif form.shape and not (error_state(None) and must_report()):
            tape, own, operand = self._storage.tape, ufunc, other
            if kind is ndarray:
                kind = other._form if recorded and other._storage.tape is tape else None
            elif divides and kind in _REAL and other in POWERS_OF_TWO and form.dtype.char in "fd":
                own, operand, kind = np.multiply, 1 / other, float
            elif squares and kind is int and other == 2 and form.dtype.char in "fd":
                own, operand, kind = np.multiply, self, form
            elif not recorded or kind not in SCALARS:
                kind = None
            if kind is not None and (
                tape.remote
                or (form.nbytes >= settings.split_bytes and not (tape.pause or self._storage.loans))
            ):
                call = (
                    elementwise(own, None, (), kind, form)
                    if reflected
                    else elementwise(own, None, (), form, kind)
                )
                if call is not None:
                    result = record_new(call, tape, self, operand, reflected)
                    if result is not None:
                        return result
        return _general(ufunc, python, *((other, self) if reflected else (self, other)))

    return method


@lru_cache(maxsize=512)
def _binary_ufunc(ufunc: np.ufunc, reflected: bool) -> Method:
    return _binary(ufunc, ufunc, reflected=reflected)


def array_ufunc(self: ndarray, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if not kwargs and method == "__call__" and ufunc.nout == 1:
        if len(inputs) == 2:
            reflected = inputs[0] is not self
            return _binary_ufunc(ufunc, reflected)(self, inputs[not reflected])
        form, tape = self._form, self._storage.tape
        if len(inputs) == 1 and form is None and self._storage.root is not None:
            return adopted(ufunc(self._plain))
        if (
            len(inputs) == 1
            and form is not None
            and form.shape
            and not (must_report() or self._storage.loans)
        ):
            call = None if suits_numpy(tape, form.nbytes) else elementwise(ufunc, None, (), form)
            if call is not None:
                return record_new(call, tape, self, None, False)
    elif method == "__call__" and len(kwargs) == ufunc.nout == 1 and "out" in kwargs:
        (out,) = kwargs["out"]
        if all(map(_is_ready, (*inputs, out))) and type(out) is ndarray:
            ufunc(*[x._plain if type(x) is ndarray else x for x in inputs], out=out._plain)
            return out
    return call_method(ufunc, method, inputs, kwargs)


def _is_ready(x: Any) -> bool:
    """Whether `x` is a scalar, or a small array with no pending statements."""
    if type(x) is ndarray:
        return x._form is None and x._storage.root is not None
    return type(x) in SCALARS


def _stays_small(x: Any, y: Any) -> bool:
    if x.size * y.size * 16 < settings.split_bytes or x.shape == y.shape:
        return True
    try:
        return bool(np.broadcast(x, y).size * max(x.itemsize, y.itemsize) < settings.split_bytes)
    except ValueError:
        return bool(y.nbytes < settings.split_bytes)


def _in_place(ufunc: Any, python: Method) -> Method:
    recorded, divides = ufunc not in (np.power, np.matmul), ufunc is np.divide

    def method(self: ndarray, other: Any) -> Any:
        if self._form is None and self._storage.root is not None:
            if type(other) in SCALARS:
                python(self._plain, other)
                return self
            if type(other) is ndarray and other._form is None and other._storage.root is not None:
                python(self._plain, other._plain)
                return self
        elif (
            recorded
            and (form := self._form) is not None
            and not (error_state(None) and must_report())
        ):
            kind: Any
            tape, kind = self._storage.tape, type(other)
            if kind is ndarray:
                kind = other._form if other._storage.tape is tape else None
            elif kind not in SCALARS or divides:
                kind = None
            if kind is not None and (
                tape.remote or (form.nbytes >= settings.split_bytes and not tape.pause)
            ):
                call = elementwise(ufunc, form, (), form, kind)
                if call is not None and record(call, tape, (self, other), self) is not None:
                    return self
        return _general(ufunc, python, self, other, self)

    return method


def _unary(ufunc: Any) -> Method:
    def method(self: ndarray) -> Any:
        return array_ufunc(self, ufunc, "__call__", self)

    return method


def operators() -> Iterator[tuple[str, Method]]:
    for name, ufunc in _ARITHMETIC.items():
        python = getattr(operator, f"__{name}__")
        yield f"__{name}__", _binary(ufunc, python)
        yield f"__r{name}__", _binary(ufunc, python, reflected=True)
        yield f"__i{name}__", _in_place(ufunc, getattr(operator, f"__i{name}__"))
    for name, ufunc in _COMPARISONS.items():
        yield f"__{name}__", _binary(ufunc, getattr(operator, name))
    for name, unary in _UNARY.items():
        yield f"__{name}__", _unary(unary)
    yield "__divmod__", lambda self, other: _general(np.divmod, divmod, self, other)
    yield "__rdivmod__", lambda self, other: _general(np.divmod, divmod, other, self)
