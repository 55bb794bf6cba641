"""Functions for use in pair functions. On plain numbers and arrays they are NumPy's."""

from typing import Any

import numpy as np

from .tracing import expressions


def _apply(name: str, *operands: Any) -> Any:
    if expressions.graph_of(*operands) is not None:
        return expressions.each(expressions.OPERATIONS[name], *operands)
    return 1 / np.sqrt(*operands) if name == "rsqrt" else getattr(np, name)(*operands)


def dot(a: Any, b: Any) -> Any:
    """The sum of the products of two vectors' components."""
    if expressions.graph_of(a, b) is not None:
        return expressions.dot(a, b)
    return np.sum(np.atleast_1d(np.multiply(a, b)), -1)


def sqrt(x: Any) -> Any:
    return _apply("sqrt", x)


def rsqrt(x: Any) -> Any:
    """A quick 1 / sqrt(x). At 0, at infinity and for subnormal numbers it may be NaN."""
    return _apply("rsqrt", x)


def exp(x: Any) -> Any:
    return _apply("exp", x)


def log(x: Any) -> Any:
    return _apply("log", x)


def sin(x: Any) -> Any:
    return _apply("sin", x)


def cos(x: Any) -> Any:
    return _apply("cos", x)


def floor(x: Any) -> Any:
    return _apply("floor", x)


def rint(x: Any) -> Any:
    """The nearest whole number, as for the nearest image in a periodic box."""
    return _apply("rint", x)


def minimum(a: Any, b: Any) -> Any:
    return _apply("minimum", a, b)


def maximum(a: Any, b: Any) -> Any:
    return _apply("maximum", a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, and else `b`. The one not taken may be NaN."""
    return _apply("where", condition, a, b)
