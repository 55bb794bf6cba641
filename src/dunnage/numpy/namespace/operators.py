"""Python's operators. A program spends most of its recording here, so the usual cases come first."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..recording.arrays import WHOLE, blank, ndarray
from ..recording.calls import SCALARS, elementwise
from ..recording.settings import settings
from ..recording.statements import must_report, record
from .fallback import in_numpy
from .ufuncs import apply

Method = Callable[..., Any]

_PLAIN = np.ndarray
_ORDINARY = SCALARS | {ndarray, np.ndarray, list, tuple}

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
    """NumPy's own operator knows when to give way to another library's."""
    result = None
    if (
        type(x) in _ORDINARY
        and type(y) in _ORDINARY
        and not (ufunc is np.matmul and out is not None)
    ):
        if ufunc is np.power and type(y) is int and y == 2 and x.dtype == bool:
            return in_numpy(python, (x, y))
        result = apply(ufunc, x, y, out=out)
    return in_numpy(python, (x, y), name=ufunc.__name__) if result is None else result


def _binary(ufunc: Any, python: Method, *, reflected: bool = False) -> Method:
    recorded = ufunc not in (np.power, np.matmul)
    divides, grows = ufunc is np.divide and not reflected, ufunc is not np.matmul

    def method(self: ndarray, other: Any) -> Any:
        form, kind = self._form, type(other)
        if form is None:
            x, y = self._plain, other
            if kind is ndarray:
                y = other._plain
                usual = y is not None and other._storage.root is not None
                if (
                    usual
                    and grows
                    and x.shape != y.shape
                    and x.size * y.size * 16 > settings.split_bytes
                ):
                    usual = _stays_small(x, y)
            else:
                usual = kind in SCALARS
            if usual and self._storage.root is not None:
                plain = python(y, x) if reflected else python(x, y)
                if type(plain) is not _PLAIN:
                    return plain
                result = blank(ndarray)
                result._plain, result._storage = plain, WHOLE
                result._form = result._base = None
                return result
        elif recorded and form.shape and not must_report():
            tape = self._storage.tape
            if kind is ndarray:
                kind = other._form if other._storage.tape is tape else None
            elif kind not in SCALARS or divides:
                kind = None
            if kind is not None and (form.nbytes >= settings.split_bytes or tape.gpu is not None):
                if reflected:
                    call, operands = elementwise(ufunc, None, (), kind, form), (other, self)
                else:
                    call, operands = elementwise(ufunc, None, (), form, kind), (self, other)
                if call is not None and (done := record(call, tape, operands, None)) is not None:
                    return done
        return _general(ufunc, python, *((other, self) if reflected else (self, other)))

    return method


def _stays_small(x: Any, y: Any) -> bool:
    try:
        return bool(np.broadcast(x, y).size * max(x.itemsize, y.itemsize) < settings.split_bytes)
    except ValueError:
        return True


def _in_place(ufunc: Any, python: Method) -> Method:
    def method(self: ndarray, other: Any) -> Any:
        if self._form is None and self._storage.root is not None:
            if type(other) in SCALARS:
                python(self._plain, other)
                return self
            if type(other) is ndarray and other._form is None and other._storage.root is not None:
                python(self._plain, other._plain)
                return self
        return _general(ufunc, python, self, other, self)

    return method


def _unary(ufunc: Any) -> Method:
    def method(self: ndarray) -> Any:
        return self.__array_ufunc__(ufunc, "__call__", self)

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
