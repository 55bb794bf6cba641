"""Functions for use in pair functions. On plain numbers and arrays they are NumPy's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..expressions import tracing

PairValue: TypeAlias = tracing.Traced | Sequence[tracing.Traced | float] | ArrayLike


def _apply(name: str, *operands: Any) -> Any:
    if tracing.graph_of(*operands) is not None:
        return tracing.each(tracing.OPERATIONS[name], *operands)
    return 1 / np.sqrt(*operands) if name == "rsqrt" else getattr(np, name)(*operands)


def dot(a: PairValue, b: PairValue) -> Any:
    """The sum of the products of two vectors' components.

    Args:
        a, b: two vectors, or two scalars. Plain arrays have their components on the last axis.

    Raises:
        TypeError: in a pair function, for vectors of different lengths.

    >>> squares = dn.nbody.pairwise(lambda target, source: dn.nbody.math.dot(source.v, source.v))
    >>> squares({"v": np.array([[1.0, 2], [3, 4]])})
    array([25.,  5.])
    """
    if tracing.graph_of(a, b) is not None:
        return tracing.dot(a, b)
    return np.sum(np.atleast_1d(_apply("multiply", a, b)), -1)


def sqrt(x: PairValue) -> Any:
    """The square root of a scalar, or of each component of a vector.

    >>> dn.nbody.math.sqrt([4, 9])
    array([2., 3.])
    """
    return _apply("sqrt", x)


def rsqrt(x: PairValue) -> Any:
    """1 / sqrt(x), and quicker than that.

    >>> dn.nbody.math.rsqrt([1, 4])
    array([1. , 0.5])
    """
    return _apply("rsqrt", x)


def exp(x: PairValue) -> Any:
    """The exponential of a scalar, or of each component of a vector.

    >>> dn.nbody.math.exp([0, 1]).round(3)
    array([1.   , 2.718])
    """
    return _apply("exp", x)


def log(x: PairValue) -> Any:
    """The natural logarithm of a scalar, or of each component of a vector.

    >>> dn.nbody.math.log([1, np.e])
    array([0., 1.])
    """
    return _apply("log", x)


def sin(x: PairValue) -> Any:
    """The sine of radians.

    >>> dn.nbody.math.sin([0, np.pi / 2])
    array([0., 1.])
    """
    return _apply("sin", x)


def cos(x: PairValue) -> Any:
    """The cosine of radians.

    >>> dn.nbody.math.cos([0, np.pi])
    array([ 1., -1.])
    """
    return _apply("cos", x)


def floor(x: PairValue) -> Any:
    """The largest whole number that is not above `x`.

    >>> dn.nbody.math.floor([-0.5, 1.5])
    array([-1.,  1.])
    """
    return _apply("floor", x)


def rint(x: PairValue) -> Any:
    """The nearest whole number, as for the nearest image in a periodic box. Ties go to even.

    >>> dn.nbody.math.rint([0.7, 2.5])
    array([1., 2.])
    """
    return _apply("rint", x)


def minimum(a: PairValue, b: PairValue) -> Any:
    """The smaller of two, component by component. A NaN on either side comes through.

    Args:
        a, b: scalars or vectors. A scalar goes with each component of a vector.

    Raises:
        TypeError: in a pair function, for vectors of different lengths.

    >>> dn.nbody.math.minimum([1, 5], 3)
    array([1, 3])
    """
    return _apply("minimum", a, b)


def maximum(a: PairValue, b: PairValue) -> Any:
    """The larger of two, component by component. A NaN on either side comes through.

    Args:
        a, b: scalars or vectors. A scalar goes with each component of a vector.

    Raises:
        TypeError: in a pair function, for vectors of different lengths.

    >>> dn.nbody.math.maximum([1, 5], 3)
    array([3, 5])
    """
    return _apply("maximum", a, b)


def where(condition: PairValue, a: PairValue, b: PairValue) -> Any:
    """`a` where the condition holds, and else `b`. It takes the place of `if`.

    Args:
        condition: a comparison, a boolean field, or a number, which holds unless it is 0.
        a, b: scalars or vectors. The one not taken may be NaN.

    Raises:
        TypeError: in a pair function, for vectors of different lengths.

    >>> above = dn.nbody.pairwise(lambda a, b: dn.nbody.math.where(b.x > a.x, b.x, 0))
    >>> above({"x": np.array([1.0, 2, 4])})
    array([6., 4., 0.])
    """
    return _apply("where", condition, a, b)
