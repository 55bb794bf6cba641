"""Elementary functions of floats and their vectors. GPUs have no library to call for these."""

import math
from collections.abc import Sequence

from .angles import quarter_turns
from .kernels import Kernel
from .types import Type, f64, signed
from .values import Value

_LN2 = (0.693359375, -2.1219444005469057e-4)
LN2_WIDE = (0.6931471803691238, 1.9082149292705877e-10)
# The first two parts end in zeros, so that their products with a count of quadrants are exact.
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_LARGEST_SHORT_ANGLE = 2.0**20


def _float_format(x: Value) -> tuple[Type, int, int]:
    """The integer type of the same size, the bits of the fraction, and the exponent's bias."""
    whole = signed(x.type.bits // 8).vector(x.type.lanes)
    return (whole, 52, 1023) if x.type.bits == 64 else (whole, 23, 127)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """The whole number nearest to x * factor, as a float and as an integer."""
    whole, fraction, _ = _float_format(x)
    magic = x.like(1.5 * 2.0**fraction)
    shifted = x.multiply_add(factor, magic)
    return shifted - magic, shifted.bits_as(whole) - magic.bits_as(whole)


def rounded_product(x: Value, factor: Value) -> Value:
    """Round x * factor in two operations. It must be below 2**22, or 2**51 in float64."""
    magic = x.like(1.5 * 2.0 ** _float_format(x)[1])
    return x.multiply_add(factor, magic) - magic


def divided(k: Kernel, x: Value, y: Value) -> tuple[Value, Value]:
    """NumPy's x // y and x % y. The remainder is exact."""
    size = abs(y)
    rest = k.variable(((abs(x) < math.inf) & (size > 0.0)).select(abs(x), math.nan))
    with k.loop() as loop:
        loop.leave_if(~(more := rest.value >= size).any())
        rest.value = more.select(_reduced(k, rest.value, size), rest.value)
    left = (x < 0.0).select(-rest.value, rest.value)
    over = (left != 0.0) & ((left < 0.0) ^ (y < 0.0))
    count = (x - left) / y - over.to(x.type.scalar)
    count = (count - count.floor() > 0.5).select(count.floor() + 1.0, count.floor())
    return (y == 0.0).select(x / y, count), over.select(left + y, left)


def _reduced(k: Kernel, x: Value, y: Value) -> Value:
    """x minus a multiple of y, exactly, for x >= y > 0. It removes up to 25 bits of x / y."""
    whole, fraction, _ = _float_format(x)
    half = fraction // 2

    def upper(value: Value, dropped: int) -> Value:
        return (value.bits_as(whole) & -(1 << dropped)).bits_as(x.type)

    # If the quotient is too large, scale y up, so that only its leading bits are removed.
    step = k.variable(y)
    with k.when((far := x / y > 2.0 ** (half - 1)).any()):
        gap = mantissa_and_power(x)[1] - mantissa_and_power(y)[1] - (half - 2.0)
        ahead = far.select(gap, 0.0).to(whole.scalar)
        step.value = scaled(scaled(y, ahead >> 1), ahead - (ahead >> 1))
    y = step.value
    # `count` and each half of y have at most half a mantissa's bits, so both products are exact.
    count, high = upper((x / y).floor(), fraction - half + 1), upper(y, half + 1)
    rest = (x - count * high) - count * (y - high)
    return (rest < 0.0).select(rest + y, rest)


def _minus_multiple(x: Value, count: Value, parts: Sequence[float]) -> Value:
    for part in parts:
        x = count.multiply_add(-part, x)
    return x


def rsqrt(k: Kernel, x: Value) -> Value:
    """1 / sqrt(x), within two units in the last place."""
    if k.rsqrt_estimate(x)[1] == x.type.bits:
        return quick_rsqrt(k, x)
    # The estimate flushes subnormal numbers to 0, and refining it gives NaN at 0 and infinity.
    tiny = x < 2.0 ** (1 - _float_format(x)[2])
    estimate, bits = k.rsqrt_estimate(x := tiny.select(x * 2.0**64, x))
    y = _refined(x, estimate, bits)
    y = (y == y).select(y, estimate)
    return tiny.select(y * 2.0**32, y)


def quick_rsqrt(k: Kernel, x: Value) -> Value:
    """`rsqrt`, but at 0, at infinity and for subnormal numbers it may be NaN."""
    return _refined(x, *k.rsqrt_estimate(x))


def _refined(x: Value, y: Value, bits: int) -> Value:
    order = -(-(_float_format(x)[1] - 1) // bits)
    if order == 1:
        return y
    # The series of (1 - e) ** -0.5.
    error = (-(x * y)).multiply_add(y, 1.0)
    if order == 2:
        return (y * 0.5).multiply_add(error, y)
    return (y * error).multiply_add(polynomial(error, (1 / 2, 3 / 8, 5 / 16)[: order - 1]), y)


def exp(x: Value) -> Value:
    _, fraction, bias = _float_format(x)
    wide = x.type.bits == 64
    limit = 1.1 * math.log(2) * (bias + fraction)
    x = (x > limit).select(limit, (x < -limit).select(-limit, x))
    count, power = nearest(x, 1 / math.log(2))
    terms = [1 / math.factorial(n) for n in range(14 if wide else 8)]
    return scaled(polynomial(_minus_multiple(x, count, LN2_WIDE if wide else _LN2), terms), power)


def scaled(x: Value, power: Value) -> Value:
    """x * 2**power. It scales in two steps, so that overflow and subnormal results are right."""
    _, fraction, bias = _float_format(x)
    for half in (power >> 1, power - (power >> 1)):
        x *= ((half + bias) << fraction).bits_as(x.type)
    return x


def mantissa_and_power(x: Value) -> tuple[Value, Value]:
    """Split a positive x into a mantissa within a factor of sqrt(2) of 1, and a float exponent."""
    whole, fraction, bias = _float_format(x)
    tiny = x < 2.0 ** (1 - bias)
    bits = tiny.select(x * 2.0**fraction, x).bits_as(whole)
    power = (bits - x.like(math.sqrt(0.5)).bits_as(whole)) >> fraction
    mantissa = (bits - (power << fraction)).bits_as(x.type)
    return mantissa, tiny.select(power - fraction, power).to(x.type.scalar)


def log(x: Value) -> Value:
    wide, (mantissa, count) = x.type.bits == 64, mantissa_and_power(x)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = s * polynomial(s * s, [2 / (2 * n + 1) for n in range(11 if wide else 5)])
    result = _minus_multiple(series, -count, (LN2_WIDE if wide else _LN2)[::-1])
    special = (x == 0.0).select(-math.inf, (x > 0.0).select(x, math.nan))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def sine_and_cosine(k: Kernel, x: Value) -> tuple[Value, Value]:
    angle, terms = x.to(f64), 9 if x.type.bits == 64 else 6
    count, near = nearest(angle, 2 / math.pi)
    turns, left = k.variable(near), k.variable(_minus_multiple(angle, count, _HALF_PI))
    large = (abs(angle) > _LARGEST_SHORT_ANGLE) & (abs(angle) < math.inf)
    with k.when(large.any()):
        for variable, exact in zip((turns, left), quarter_turns(angle), strict=True):
            variable.value = large.select(exact, variable.value)
    rest = left.value.to(x.type.scalar)
    square = rest * rest
    odd, even = ([(-1) ** n / math.factorial(2 * n + odd) for n in range(terms)] for odd in (1, 0))
    sine = (square * rest).multiply_add(polynomial(square, odd[1:]), rest)
    sine, cosine = (x == 0.0).select(x, sine), polynomial(square, even)

    def in_quadrant(quadrant: Value) -> Value:
        result = ((quadrant & 1) != 0).select(cosine, sine)
        return ((quadrant & 2) != 0).select(-result, result)

    return in_quadrant(turns.value), in_quadrant(turns.value + 1)


def sin(k: Kernel, x: Value) -> Value:
    return sine_and_cosine(k, x)[0]


def cos(k: Kernel, x: Value) -> Value:
    return sine_and_cosine(k, x)[1]
