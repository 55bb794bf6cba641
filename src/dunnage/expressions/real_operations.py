"""NumPy's functions of booleans, integers and floats, in the kernel language."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..kernel import Kernel, Type, Value, elementary, f32, f64, power, transcendental, u8


class ElementOperation(NamedTuple):
    """`function` takes the kernel and then the operands. `cost` is a rough instruction count."""

    function: Callable[..., Value]
    cost: int = 1


def _plain(function: Callable[..., Value], cost: int = 1) -> ElementOperation:
    return ElementOperation(lambda k, *values: function(*values), cost)


def _in_float64(function: Callable[..., Value], cost: int) -> ElementOperation:
    return _plain(lambda *xs: function(*(x.to(f64) for x in xs)).to(xs[0].type.scalar), cost)


def _divided_floats(k: Kernel, x: Value, y: Value) -> tuple[Value, Value]:
    count, rest = elementary.divided(k, x, y)
    zeros = (x.like(0.0).with_sign_of(sign) for sign in (x / y, y))
    return (count == 0.0).select(next(zeros), count), (rest == 0.0).select(next(zeros), rest)


def _divided_integers(x: Value, y: Value, *, floor: bool = True) -> tuple[Value, Value]:
    """The quotient and the remainder.

    As in NumPy, dividing by 0 gives 0, and the smallest integer divided by -1 wraps around. The
    processor would trap on both.
    """
    if x.type.kind == "uint":
        safe = (y == 0).select(1, y)
        return (y == 0).select(0, x // safe), x % safe
    safe = ((y == 0) | (y == -1)).select(1, y)
    count, rest = (y == -1).select(-x, (y == 0).select(0, x // safe)), x % safe
    if not floor:
        return count, rest
    over = (rest != 0) & ((rest < 0) ^ (y < 0))
    return over.select(count - 1, count), over.select(rest + y, rest)


def _integer_power(k: Kernel, x: Value, y: Value) -> Value:
    result, square, left = k.variable(x.like(1)), k.variable(x), k.variable(y)
    with k.loop() as loop:
        loop.leave_if(~(more := left.value > 0).any())
        result.value = (more & ((left.value & 1) != 0)).select(
            result.value * square.value, result.value
        )
        square.value, left.value = square.value * square.value, left.value >> 1
    return result.value


def _shifted(x: Value, count: Value, *, left: bool) -> Value:
    inside = count.to(Type("uint", x.type.bits)) < x.type.bits
    if not left and x.type.kind == "int":
        return x >> (inside.select(count, -1) & (x.type.bits - 1))
    # Without this mask, LLVM would drop the select on a GPU, and ignore the count's upper half.
    count &= x.type.bits - 1
    return inside.select(x << count if left else x >> count, 0)


def _tangent(k: Kernel, x: Value) -> Value:
    return Value.__truediv__(*elementary.sine_and_cosine(k, x.to(f64))).to(x.type.scalar)


def _next_after(x: Value, y: Value) -> Value:
    bits = x.bits_as(Type("int", x.type.bits, x.type.lanes))
    moved = ((x < y) ^ (x < 0.0)).select(bits + 1, bits - 1).bits_as(x.type)
    moved = (x == 0.0).select(bits.like(1).bits_as(x.type).with_sign_of(y), moved)
    return ((x != x) | (y != y)).select(math.nan, (x == y).select(y, moved))


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, (x == 0).select(0, x)))


def _minimum(a: Value, b: Value) -> Value:
    return ((a < b) | (a != a)).select(a, b)


def _maximum(a: Value, b: Value) -> Value:
    return ((a > b) | (a != a)).select(a, b)


def _truth(function: Callable[..., Value]) -> ElementOperation:
    return _plain(lambda *values: function(*(value != 0 for value in values)))


_SAME = _plain(lambda x: x)
_NEVER = _plain(lambda x: x != x)

# The operations by their NumPy names, grouped by the `dtype.kind` letters that they accept.
_TABLE: dict[str, dict[str, ElementOperation]] = {
    "biuf": {
        "less": _plain(operator.lt),
        "less_equal": _plain(operator.le),
        "greater": _plain(operator.gt),
        "greater_equal": _plain(operator.ge),
        "equal": _plain(operator.eq),
        "not_equal": _plain(operator.ne),
        "logical_and": _truth(operator.and_),
        "logical_or": _truth(operator.or_),
        "logical_xor": _truth(operator.xor),
        "logical_not": _truth(operator.invert),
        "minimum": _plain(_minimum, 2),
        "maximum": _plain(_maximum, 2),
        "fmin": _plain(lambda a, b: ((a < b) | (b != b)).select(a, b), 2),
        "fmax": _plain(lambda a, b: ((a > b) | (b != b)).select(a, b), 2),
        "clip": _plain(lambda x, low, high: _minimum(_maximum(x, low), high), 4),
        "isnan": _NEVER,
        "conjugate": _SAME,
    },
    "biu": {
        "bitwise_and": _plain(operator.and_),
        "bitwise_or": _plain(operator.or_),
        "bitwise_xor": _plain(operator.xor),
        "invert": _plain(operator.invert),
        "isinf": _NEVER,
        "isfinite": _plain(lambda x: x == x),
        **dict.fromkeys(("floor", "ceil", "trunc"), _SAME),
    },
    "b": {"add": _plain(operator.or_), "multiply": _plain(operator.and_)},
    "bu": {"absolute": _SAME},
    "i": {"absolute": _plain(lambda x: (x < 0).select(-x, x))},
    "iuf": {
        "add": _plain(operator.add),
        "subtract": _plain(operator.sub),
        "multiply": _plain(operator.mul),
        "negative": _plain(operator.neg),
        "positive": _SAME,
        "square": _plain(lambda x: x * x),
        "sign": _plain(_sign, 3),
    },
    "iu": {
        "floor_divide": _plain(lambda x, y: _divided_integers(x, y)[0], 25),
        "remainder": _plain(lambda x, y: _divided_integers(x, y)[1], 25),
        "fmod": _plain(lambda x, y: _divided_integers(x, y, floor=False)[1], 25),
        "power": ElementOperation(_integer_power, 10),
        "left_shift": _plain(partial(_shifted, left=True), 3),
        "right_shift": _plain(partial(_shifted, left=False), 3),
        "bitwise_count": _plain(lambda x: (x < 0).select(-x, x).count_ones().to(u8), 4),
    },
    "f": {
        "divide": _plain(operator.truediv, 6),
        "reciprocal": _plain(lambda x: 1.0 / x, 6),
        "floor_divide": ElementOperation(lambda k, x, y: _divided_floats(k, x, y)[0], 60),
        "remainder": ElementOperation(lambda k, x, y: _divided_floats(k, x, y)[1], 60),
        "fmod": ElementOperation(
            lambda k, x, y: elementary.divided(k, abs(x), abs(y))[1].with_sign_of(x), 60
        ),
        "absolute": _plain(abs),
        "fabs": _plain(abs),
        "copysign": _plain(Value.with_sign_of, 2),
        "nextafter": _plain(_next_after, 10),
        "signbit": _plain(Value.sign_bit),
        "isinf": _plain(lambda x: abs(x) == math.inf),
        "isfinite": _plain(lambda x: abs(x) < math.inf),
        "floor": _plain(Value.floor),
        "ceil": _plain(lambda x: -(-x).floor()),
        "trunc": _plain(lambda x: abs(x).floor().with_sign_of(x)),
        "rint": _plain(Value.rint),
        "heaviside": _plain(lambda x, h: (x == 0).select(h, (x < 0).select(0, _sign(x))), 4),
        "sqrt": _plain(Value.sqrt, 8),
        "rsqrt": ElementOperation(elementary.rsqrt, 10),
        "quick_rsqrt": ElementOperation(elementary.quick_rsqrt, 5),
        "power": _plain(power, 200),
        "float_power": _plain(power, 200),
        "exp": _plain(elementary.exp, 25),
        "log": _plain(elementary.log, 30),
        "sin": ElementOperation(elementary.sin, 40),
        "cos": ElementOperation(elementary.cos, 40),
        "tan": ElementOperation(_tangent, 50),
        "log2": _in_float64(partial(transcendental.log_in_base, base=2), 120),
        "log10": _in_float64(partial(transcendental.log_in_base, base=10), 120),
        "arctan": _in_float64(lambda x: transcendental.arctan2(x, x.like(1.0)), 50),
        "hypot": _in_float64(transcendental.hypot, 25),
        **{
            name: _in_float64(getattr(transcendental, name), 50)
            for name in "exp2 expm1 log1p sinh cosh tanh arctan2 arcsin arccos".split()  # noqa: SIM905
        },
        **dict.fromkeys(("deg2rad", "radians"), _plain(lambda x: x * (math.pi / 180))),
        **dict.fromkeys(("rad2deg", "degrees"), _plain(lambda x: x * (180 / math.pi))),
    },
}

OPERATIONS = {
    (name, kind): operation
    for kinds, operations in _TABLE.items()
    for name, operation in operations.items()
    for kind in kinds
}


def real_operation(k: Kernel, name: str, *values: Value) -> Value:
    """The operands have one type. As in NumPy, float16 is computed in float32 and then rounded."""
    type = values[0].type
    function = OPERATIONS[name, type.kind[0]].function
    if not type.is_half:
        return function(k, *values)
    result = function(k, *(value.to(f32) for value in values))
    return result.to(type.scalar) if result.type.kind == "float" else result
