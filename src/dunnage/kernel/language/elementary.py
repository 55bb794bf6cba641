"""Elementary functions of floats and their vectors. GPUs have no library to call for these."""

import math
from collections.abc import Sequence

from .kernels import Kernel
from .types import Type, f64, signed
from .values import Value

_LN2 = (0.693359375, -2.1219444005469057e-4)
_LN2_WIDE = (0.6931471803691238, 1.9082149292705877e-10)
# The first two parts end in zeros, so that their products with a count of quadrants are exact.
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_LARGEST_ANGLE = 2.0**40


def _float_format(x: Value) -> tuple[Type, int, int]:
    """The integer type of the same size, the bits of the fraction, and the exponent's bias."""
    whole = signed(x.type.bits // 8).vector(x.type.lanes)
    return (whole, 52, 1023) if x.type.bits == 64 else (whole, 23, 127)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """The whole number nearest to x * factor, as a float and as an integer."""
    whole, fraction, _ = _float_format(x)
    magic = x.like(1.5 * 2.0**fraction)
    shifted = x.multiply_add(factor, magic)
    return shifted - magic, shifted.bits_as(whole) - magic.bits_as(whole)


def rounded_product(x: Value, factor: Value) -> Value:
    """The whole number nearest to a product below 2**22, or in float64 2**51, in two operations."""
    magic = x.like(1.5 * 2.0 ** _float_format(x)[1])
    return x.multiply_add(factor, magic) - magic


def divided(x: Value, y: Value) -> tuple[Value, Value]:
    """Python's x // y and x % y. The remainder is exact where products are fused."""
    count = (x / y).floor()
    rest = (count == 0.0).select(x, (-count).multiply_add(y, x))
    # The quotient may have been rounded up to a whole number.
    over = (rest != 0.0) & ((rest < 0.0) ^ (y < 0.0)) & (rest == rest)
    return over.select(count - 1.0, count), over.select(rest + y, rest)


def _minus_multiple(x: Value, count: Value, parts: Sequence[float]) -> Value:
    for part in parts:
        x = count.multiply_add(-part, x)
    return x


def rsqrt(k: Kernel, x: Value) -> Value:
    """1 / sqrt(x), within two units in the last place. At 0 and infinity it may be NaN."""
    y, bits = k.rsqrt_estimate(x)
    order = -(-(_float_format(x)[1] - 1) // bits)
    if order == 1:
        return y
    # The series of (1 - e) ** -0.5.
    error = (-(x * y)).multiply_add(y, 1.0)
    if order == 2:
        return (y * 0.5).multiply_add(error, y)
    return (y * error).multiply_add(_polynomial(error, (1 / 2, 3 / 8, 5 / 16)[: order - 1]), y)


def exp(x: Value) -> Value:
    _, fraction, bias = _float_format(x)
    wide = x.type.bits == 64
    limit = 1.1 * math.log(2) * (bias + fraction)
    x = (x > limit).select(limit, (x < -limit).select(-limit, x))
    count, power = _nearest(x, 1 / math.log(2))
    terms = [1 / math.factorial(n) for n in range(14 if wide else 8)]
    result = _polynomial(_minus_multiple(x, count, _LN2_WIDE if wide else _LN2), terms)
    # In two halves, so that overflow and subnormal results come out right.
    for half in (power >> 1, power - (power >> 1)):
        result *= ((half + bias) << fraction).bits_as(x.type)
    return result


def log(x: Value) -> Value:
    whole, fraction, bias = _float_format(x)
    wide, tiny = x.type.bits == 64, x < 2.0 ** (1 - bias)
    bits = tiny.select(x * 2.0**fraction, x).bits_as(whole)
    power = (bits - x.like(math.sqrt(0.5)).bits_as(whole)) >> fraction
    mantissa = (bits - (power << fraction)).bits_as(x.type)
    count = tiny.select(power - fraction, power).to(x.type.scalar)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(11 if wide else 5)])
    result = _minus_multiple(series, -count, (_LN2_WIDE if wide else _LN2)[::-1])
    special = (x == 0.0).select(-math.inf, (x > 0.0).select(x, math.nan))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def _shifted_sine(x: Value, quadrants_ahead: int) -> Value:
    angle, terms = x.to(f64), 9 if x.type.bits == 64 else 6
    count, quadrant = _nearest(angle, 2 / math.pi)
    rest, quadrant = (
        _minus_multiple(angle, count, _HALF_PI).to(x.type.scalar),
        quadrant + quadrants_ahead,
    )
    sine, cosine = (
        _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + odd) for n in range(terms)])
        for odd in (1, 0)
    )
    result = ((quadrant & 1) != 0).select(cosine, sine * rest)
    result = ((quadrant & 2) != 0).select(-result, result)
    return (abs(x) <= _LARGEST_ANGLE).select(result, math.nan)


def sin(x: Value) -> Value:
    """NaN beyond 2**40, where neighbouring floats are too far apart to say much."""
    return _shifted_sine(x, 0)


def cos(x: Value) -> Value:
    return _shifted_sine(x, 1)
