"""Kernel code that converts values on their way, for every target."""

from ..kernel import (
    Kernel,
    Pointer,
    Type,
    Value,
    bf16,
    f16,
    f32,
    f64,
    i64,
    signed,
    u8,
    u64,
    u128,
    unsigned,
)
from ..layout import Run, Scalar

_QUAD_FRACTION = 112
_QUAD_INFINITY = 0x7FFF << _QUAD_FRACTION
_DOUBLE_INFINITY = 0x7FF << 52
_DOUBLE_TO_QUAD_BIAS = 16383 - 1023

# The language's type for each kind that can be cast. A complex number is two of its parts.
_PARTS = {
    **{repr(kind(size)): kind(size) for kind in (signed, unsigned) for size in (1, 2, 4, 8)},
    **{repr(real): real for real in (f16, bf16, f32, f64)},
    "boolean": u8,
    "complex64": f32,
    "complex128": f64,
}


def most_lanes(run: Run, vector_bytes: int) -> int:
    """How many of the run's values one step can convert."""
    widest = max(run.src.size, run.dst.size)
    return 1 if run.converts and widest == 16 and not run.casts else vector_bytes // widest


def word(size: int) -> Type:
    """A type for `size` opaque bytes. Wide lanes keep a GPU from splitting them up."""
    return unsigned(size) if size <= 8 else u64.vector(size // 8)


def load_values(run: Run, src: Pointer, lanes: int, align: int = 1) -> Value:
    """`lanes` values of a run, as the bytes that its destination gets."""
    return converted(run, src.load(word(lanes * run.src.size), align))


def converted(run: Run, raw: Value) -> Value:
    """Convert the raw bytes of some of a run's values to what its destination gets."""
    lanes = raw.type.size // run.src.size
    if not run.converts:
        return raw.swap_bytes(run.src.size)
    if run.casts:
        return _cast(raw, run.src, run.dst).bits_as(word(lanes * run.dst.size))
    if run.combines:
        return raw.bits_as(Type(run.dst.kind.split()[1], 8 * run.dst.size, lanes))
    scalar = signed(run.src.size) if run.src.kind == "int" else unsigned(run.src.size)
    value = raw.bits_as(scalar.vector(lanes))
    value = _convert(value.swap_bytes(run.src.size) if run.src.swapped else value, run.src, run.dst)
    return value.swap_bytes(run.dst.size) if run.dst.swapped else value


def _cast(raw: Value, src: Scalar, dst: Scalar) -> Value:
    kind, part = src.kind, _PARTS[src.kind]
    value = raw.swap_bytes(part.size if src.swapped else 1)
    value = value.bits_as(part.vector(raw.type.size // part.size))
    value = (value != 0).to(u8) if kind == "boolean" else value
    value = -value if src.negated else value
    for target in filter(None, (src.via, dst.via, dst.kind)):
        part, is_float = _PARTS[target], value.type.kind in ("float", "bfloat")
        if target == "boolean":
            value = (value != 0).to(u8)
        elif is_float and part.kind in ("int", "uint"):
            value = value.saturated(part)
        else:
            value = value.to(part)
        if target.startswith("complex") and not kind.startswith("complex"):
            # Zero-extending each number's bits to twice their size adds an imaginary part of 0.
            wide = value.bits_as(unsigned(part.size).vector(value.type.lanes))
            value = wide.to(unsigned(2 * part.size)).bits_as(part.vector(2 * value.type.lanes))
        kind = target
    return value.swap_bytes(part.size if dst.swapped else 1)


def store_values(k: Kernel, run: Run, dst: Pointer, value: Value, align: int = 1) -> None:
    if run.combines:
        dst.store(_combine(run.dst.kind.split()[0], dst.load(value.type, align), value), align)
    elif run.dst.size:
        dst.store(value, align)
    else:
        with k.when(value.any()):
            dst.store(k.constant(1, u8))


def _combine(operation: str, old: Value, new: Value) -> Value:
    # A float32 sum of two half floats rounds to their own type as the exact sum would.
    half = new.type.is_half
    a, b = (value.to(f32) if half else value for value in (old, new))
    if operation == "sum":
        return (a + b).to(new.type.scalar) if half else a + b
    wins = b < a if operation == "min" else b > a
    # As in NumPy, a NaN on either side stays.
    return (wins | (b != b) if b.type.kind == "float" else wins).select(new, old)


def _convert(value: Value, src: Scalar, dst: Scalar) -> Value:
    if dst.kind.startswith("overflow"):
        narrow = value.type.scalar._replace(bits=8 * int(dst.kind.removeprefix("overflow")))
        return value.to(narrow).to(value.type.scalar) != value
    if src.kind in ("bool", "truth"):
        return (value != 0).to(unsigned(dst.size))
    if src.kind in ("int", "uint"):
        return value.to(unsigned(dst.size))
    return _LONG_DOUBLES[src.kind, dst.kind](value)


def _x87_to_quad(value: Value) -> Value:
    top = (value >> 64) & 0xFFFF
    exponent, integer_bit = top & 0x7FFF, (value >> 63) & 1
    # Exponent 0 with the integer bit set means exponent 1. Any other exponent without it is NaN.
    top = (exponent == 0).select(top | integer_bit, top)
    quad = (top << _QUAD_FRACTION) | ((value & ((1 << 63) - 1)) << 49)
    invalid = (exponent != 0) & (integer_bit == 0)
    return invalid.select(quad | _QUAD_INFINITY | (1 << 111), quad)


def _rounded_shift(value: Value, bits: Value | int) -> Value:
    """value / 2**bits, to nearest, with ties to even."""
    half = value.like(1) << (bits - 1)
    return (value + half - 1 + ((value >> bits) & 1)) >> bits


def _quad_to_x87(value: Value) -> Value:
    magnitude = value & ((1 << 127) - 1)
    # A carry out of the fraction raises the exponent, up to infinity, just as it should.
    rounded = _rounded_shift(magnitude, 49)
    rounded = (magnitude > _QUAD_INFINITY).select((magnitude >> 49) | (1 << 62), rounded)
    exponent = rounded >> 63
    fraction = (rounded & ((1 << 63) - 1)) | ((exponent != 0).to(u128) << 63)
    return ((value >> 127) << 79) | (exponent << 64) | fraction


def _double_to_quad(value: Value) -> Value:
    magnitude = value & ((1 << 63) - 1)
    # A subnormal double is a normal quad: shift its first 1 up to the hidden bit.
    shift = (magnitude >> 52 == 0).select(magnitude.leading_zeros() - 11, 0)
    bias = (magnitude >= _DOUBLE_INFINITY).select(0x7FFF - 0x7FF, _DOUBLE_TO_QUAD_BIAS - shift)
    quad = ((magnitude << shift).to(u128) << 60) + (bias.to(u128) << _QUAD_FRACTION)
    return (magnitude == 0).select(0, quad) | ((value >> 63).to(u128) << 127)


def _quad_to_double(value: Value) -> Value:
    magnitude = value & ((1 << 127) - 1)
    exponent = (magnitude >> _QUAD_FRACTION).to(i64) - _DOUBLE_TO_QUAD_BIAS
    significand = (magnitude & ((1 << _QUAD_FRACTION) - 1)) | (1 << _QUAD_FRACTION)
    # Subnormal results lose more bits. In normal ones, the hidden bit adds 1 back to the exponent.
    shift = (61 - exponent).maximum(60).minimum(120).to(u128)
    bits = _rounded_shift(significand, shift).to(u64) + ((exponent - 1).maximum(0).to(u64) << 52)
    bits = (exponent >= 0x7FF).select(_DOUBLE_INFINITY, bits)
    bits = (magnitude > _QUAD_INFINITY).select(_DOUBLE_INFINITY | (1 << 51), bits)
    return bits | ((value >> 127).to(u64) << 63)


_LONG_DOUBLES = {
    ("x87", "quad"): _x87_to_quad,
    ("quad", "x87"): _quad_to_x87,
    ("double", "quad"): _double_to_quad,
    ("quad", "double"): _quad_to_double,
}
