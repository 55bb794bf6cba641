"""NumPy's functions of complex numbers, on pairs of floats."""

import math
from collections.abc import Callable
from typing import Any

from ..kernel import Kernel, Value, elementary
from .real_operations import real_operation

Pair = tuple[Value, Value]


def product(a: Pair, b: Pair) -> Pair:
    return a[0].multiply_add(b[0], -(a[1] * b[1])), a[0].multiply_add(b[1], a[1] * b[0])


def _quotient(a: Pair, b: Pair) -> Pair:
    """Smith's method, which does not overflow where the result fits."""
    flat = abs(b[0]) >= abs(b[1])
    large, small = flat.select(b[0], b[1]), flat.select(b[1], b[0])
    first, second = flat.select(a[0], a[1]), flat.select(a[1], a[0])
    ratio = small / large
    scale = 1.0 / (large + small * ratio)
    real = (first + second * ratio) * scale
    imaginary = flat.select(second - first * ratio, first * ratio - second) * scale
    zero = (b[0] == 0.0) & (b[1] == 0.0)
    return zero.select(a[0] * math.inf, real), zero.select(a[1] * math.inf, imaginary)


def _exp(k: Kernel, z: Pair) -> Pair:
    x, y = z
    # exp(x) may overflow where the result still fits, so it is applied in up to three factors.
    step = 700.0 if x.type.bits == 64 else 80.0
    first, second = x > step, x > 2 * step
    size = real_operation(k, "exp", second.select(x - 2 * step, first.select(x - step, x)))
    imaginary, real = elementary.sine_and_cosine(k, y)
    for taken in (first, second):
        factor = taken.select(x.like(math.exp(step)), 1.0)
        real, imaginary = real * factor, imaginary * factor
    undefined = ~(abs(y) < math.inf)
    vanishes, endless = undefined & (x == -math.inf), undefined & (x == math.inf)
    return (
        vanishes.select(0.0, endless.select(x, real * size)),
        vanishes.select(x.like(0.0).with_sign_of(y), (y == 0.0).select(y, imaginary * size)),
    )


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda k, *pairs: function(*pairs)


def _each(name: str) -> Callable[..., Any]:
    return lambda k, *pairs: tuple(real_operation(k, name, *xs) for xs in zip(*pairs, strict=True))


def _either(name: str) -> Callable[..., Any]:
    return lambda k, *pairs: (found := _each(name)(k, *pairs))[0] | found[1]


def _both(name: str) -> Callable[..., Any]:
    return lambda k, *pairs: (found := _each(name)(k, *pairs))[0] & found[1]


# Each entry is a function that takes the kernel first, and its rough cost in instructions.
OPERATIONS: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (_each(name), 2) for name in ("add", "subtract", "negative", "positive", "rint")},
    **{name: (_either(name), 3) for name in ("isnan", "isinf", "not_equal")},
    **{name: (_both(name), 3) for name in ("isfinite", "equal")},
    "multiply": (_plain(product), 4),
    "square": (_plain(lambda z: product(z, z)), 4),
    "divide": (_plain(_quotient), 25),
    "conjugate": (_plain(lambda z: (z[0], -z[1])), 1),
    "absolute": (lambda k, z: real_operation(k, "hypot", *z), 25),
    "exp": (_exp, 80),
}
