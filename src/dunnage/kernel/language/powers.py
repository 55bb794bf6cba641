"""x ** y, with C's special values. A result that a float can hold comes out exactly.

That takes a logarithm and an exponential of more than 53 bits, so they use double-double
arithmetic: each number is a pair of floats. Nothing relies on a fused multiply-add.
"""

import math
from fractions import Fraction

from .elementary import LN2_WIDE, exp, log, mantissa_and_power, nearest, polynomial, scaled
from .types import f64, i64
from .values import Value

Pair = tuple[Value, Value]

_LARGEST_LOGARITHM = 800.0


def _two_sum(a: Value, b: Value) -> Pair:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _two_product(a: Value, b: Value) -> Pair:
    def halves(x: Value) -> Pair:
        bits = x.bits_as(i64.vector(x.type.lanes))
        high = ((bits + (1 << 26)) & -(1 << 27)).bits_as(x.type)
        return high, x - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def pair_product(a: Pair, b: Pair) -> Pair:
    high, low = _two_product(a[0], b[0])
    return high, low + (a[0] * b[1] + a[1] * b[0])


def _pair_sum(a: Pair, b: Pair) -> Pair:
    high, low = _two_sum(a[0], b[0])
    return high, low + (a[1] + b[1])


def _series(x: Pair, coefficients: list[Fraction], exact: int) -> Pair:
    """A polynomial whose first `exact` terms are evaluated in double-double arithmetic."""
    total = polynomial(x[0], list(map(float, coefficients[exact:]))), x[0].like(0.0)
    for coefficient in reversed(coefficients[:exact]):
        parts = float(coefficient), float(coefficient - Fraction(float(coefficient)))
        total = _pair_sum((x[0].like(parts[0]), x[0].like(parts[1])), pair_product(total, x))
    return total


def exact_log(x: Value) -> Pair:
    mantissa, count = mantissa_and_power(x)
    above, below = mantissa - 1.0, _two_sum(mantissa, x.like(1.0))
    s = above / below[0]
    high, low = _two_product(s, below[0])
    ratio = s, ((above - high) - low - s * below[1]) / below[0]
    series = _series(pair_product(ratio, ratio), [Fraction(2, 2 * n + 1) for n in range(14)], 3)
    of_exponent = _two_sum(count * LN2_WIDE[0], count * LN2_WIDE[1])
    return _two_sum(*_pair_sum(of_exponent, pair_product(ratio, series)))


def _exp(x: Pair) -> Value:
    count, power = nearest(x[0], 1 / math.log(2))
    rest = _two_sum(x[0] - count * LN2_WIDE[0], x[1] - count * LN2_WIDE[1])
    high, low = _series(rest, [Fraction(1, math.factorial(n)) for n in range(16)], 3)
    return scaled(high + low, power)


def _power_of_magnitude(x: Value, y: Value) -> Value:
    if x.type.bits < 64:
        return exp(y.to(f64) * log(x.to(f64))).to(x.type.scalar)
    logarithm = exact_log(x)
    # Beyond the limit, only the sign matters. An infinity would turn the pairs into NaN.
    rough = y * ((x > 0.0) & (x < math.inf)).select(logarithm[0], x - 1.0 / x)
    extreme = (rough > 0.0).select(math.inf, (rough < 0.0).select(x.like(0.0), math.nan))
    usual = _exp(pair_product(logarithm, (y, y.like(0.0))))
    return (abs(rough) < _LARGEST_LOGARITHM).select(usual, extreme)


def power(x: Value, y: Value) -> Value:
    size = abs(x)
    result = ((size == 1.0) & (y == y)).select(1.0, _power_of_magnitude(size, y))
    whole = y.floor() == y
    odd = whole & ((y * 0.5).floor() != y * 0.5)
    result = (odd & ((x < 0.0) | (1.0 / x < 0.0))).select(-result, result)
    result = ((x < 0.0) & (size < math.inf) & ~whole).select(math.nan, result)
    return ((x == 1.0) | (y == 0.0)).select(1.0, result)
