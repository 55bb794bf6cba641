"""More functions of float64 and its vectors, made from the elementary ones."""

import math
from decimal import Context, Decimal

from .elementary import LN2_WIDE, exp, log, nearest, polynomial, scaled
from .powers import exact_log, pair_product
from .values import Value

# Beyond this, exp overflows although half of it may not.
_LARGE = 700.0


def expm1(x: Value) -> Value:
    inside = (abs(x) > 40.0).select(x.like(40.0).with_sign_of(x), x)
    count, power = nearest(inside, 1 / math.log(2))
    rest = (inside - count * LN2_WIDE[0]) - count * LN2_WIDE[1]
    terms = [1 / math.factorial(n) for n in range(2, 15)]
    series, scale = (
        (rest * rest).multiply_add(polynomial(rest, terms), rest),
        scaled(x.like(1), power),
    )
    return (x > 40.0).select(exp(x), (x == 0.0).select(x, scale.multiply_add(series, scale - 1.0)))


def exp2(x: Value) -> Value:
    x = (abs(x) > 1200.0).select(x.like(1200.0).with_sign_of(x), x)
    count, power = nearest(x, 1.0)
    terms = [math.log(2) ** n / math.factorial(n) for n in range(14)]
    return scaled(polynomial(x - count, terms), power)


def log1p(x: Value) -> Value:
    total = x + 1.0
    rounding = ((total > 0.0) & (total < math.inf)).select((x - (total - 1.0)) / total, 0.0)
    return (total == 1.0).select(x, log(total) + rounding)


def log_in_base(x: Value, base: int) -> Value:
    """It is exact for powers of the base, since programs use it to count digits."""
    wide = Context(prec=50)
    factor = wide.divide(1, wide.ln(base))
    parts = x.like(float(factor)), x.like(float(factor - Decimal(float(factor))))
    high, low = pair_product(exact_log(x), parts)
    special = (x == 0.0).select(-math.inf, (x > 0.0).select(x, math.nan))
    return ((x > 0.0) & (x < math.inf)).select(high + low, special)


def sinh(x: Value) -> Value:
    large = abs(x) > _LARGE
    e = expm1(large.select(abs(x) * 0.5, abs(x)))
    return large.select((e * 0.5) * e, (e + e / (e + 1.0)) * 0.5).with_sign_of(x)


def cosh(x: Value) -> Value:
    large = abs(x) > _LARGE
    e = exp(large.select(abs(x) * 0.5, abs(x)))
    return large.select((e * 0.5) * e, e * 0.5 + 0.5 / e)


def tanh(x: Value) -> Value:
    e = expm1((abs(x) > 19.5).select(39.0, abs(x) * 2.0))
    return (e / (e + 2.0)).with_sign_of(x)


def _scaled_magnitudes(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """The smaller and the larger magnitude, scaled so that their squares fit, and the scale."""
    swapped = abs(x) > abs(y)
    small, large = swapped.select(abs(y), abs(x)), swapped.select(abs(x), abs(y))
    scale = (large > 2.0**500).select(2.0**-600, (large < 2.0**-400).select(x.like(2.0**600), 1.0))
    return small * scale, large * scale, scale


def hypot(x: Value, y: Value) -> Value:
    small, large, scale = _scaled_magnitudes(x, y)
    length = large.multiply_add(large, small * small).sqrt()
    length *= (scale < 1.0).select(2.0**600, (scale > 1.0).select(2.0**-600, scale))
    return ((abs(x) == math.inf) | (abs(y) == math.inf)).select(math.inf, length)


def arctan2(y: Value, x: Value) -> Value:
    steep = abs(y) > abs(x)
    small, large = steep.select(abs(x), abs(y)), steep.select(abs(y), abs(x))
    # Two zeros point along the axis, and two infinities along the diagonal.
    large = ((large == 0.0) & (small == 0.0)).select(1.0, large)
    equal = small == large
    # Above tan(pi / 8), the angle is measured from the diagonal.
    far, half = (small > large * 0.4142) | equal, (large > 1.0).select(x.like(0.5), 1.0)
    above = far.select((small - large) * half, small)
    t = equal.select(0.0, above / far.select(small * half + large * half, large))
    series = polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(1, 21)])
    angle = (t * t * t).multiply_add(series, t)
    eighths = far.select(x.like(1.0), 0.0)
    for mirrored, whole in ((steep, 2.0), (x.sign_bit(), 4.0)):
        eighths, angle = mirrored.select(whole - eighths, eighths), mirrored.select(-angle, angle)
    return (eighths * (math.pi / 4) + (eighths * 3.061616997868383e-17 + angle)).with_sign_of(y)


def arcsin(x: Value) -> Value:
    return arctan2(x, ((1.0 - x) * (1.0 + x)).sqrt())


def arccos(x: Value) -> Value:
    return arctan2(((1.0 - x) * (1.0 + x)).sqrt(), x)
