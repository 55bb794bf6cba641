"""Conversions to and from float16 and bfloat16, which give the same bits on every target.

LLVM would call a library for most of these, and round some twice. So it sees these types only as
16-bit integers.
"""

from typing import Any

from llvmlite import ir

from .types import Type, f32, f64, i32, u16, u32

# A Value, which cannot be imported here, since its own conversions call these.
Lanes = Any

_INFINITY = 0x7F80_0000


def _as(value: Lanes, scalar: Type) -> Lanes:
    return value.bits_as(scalar.vector(value.type.lanes))


def _half(lanes: int) -> Any:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)


def widened(value: Lanes) -> Lanes:
    """The same numbers as float32."""
    builder, lanes = value.builder, value.type.lanes
    bits = _as(value, u16).to(u32)
    if value.type.kind == "bfloat":
        return _as(bits << 16, f32)
    if builder.converts_float16:
        wide = f32.vector(lanes)
        return type(value)(
            builder, builder.fpext(builder.bitcast(value.llvm, _half(lanes)), wide.llvm), wide
        )
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).select(magnitude.like(224 << 23), 112 << 23)
    subnormal = _as(_as(magnitude, i32).to(f32) * 2.0**-24, u32)
    return _as((magnitude < 0x400).select(subnormal, normal) | ((bits & 0x8000) << 16), f32)


def rounded(value: Lanes, scalar: Type) -> Lanes:
    """Round numbers of any type to the nearest float16 or bfloat16, with ties to even."""
    single, builder, lanes = _float32_rounded_to_odd(value), value.builder, value.type.lanes
    bits = _as(single, u32)
    if scalar.kind == "bfloat":
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return _as((single != single).select((bits >> 16) | 0x40, nearest).to(u16), scalar)
    if builder.converts_float16:
        narrow = scalar.vector(lanes)
        word = builder.bitcast(builder.fptrunc(single.llvm, _half(lanes)), narrow.llvm)
        return type(value)(builder, word, narrow)
    magnitude = bits & 0x7FFF_FFFF
    normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # Adding 0.5 rounds to a multiple of 2**-24, the spacing of float16's subnormal numbers.
    subnormal = _as(abs(single) + 0.5, u32) - 0x3F00_0000
    result = (magnitude < 0x3880_0000).select(subnormal, normal.minimum(0x7C00))
    result = (magnitude > _INFINITY).select(0x7E00, result) | ((bits >> 16) & 0x8000)
    return _as(result.to(u16), scalar)


def _float32_rounded_to_odd(value: Lanes) -> Lanes:
    """An inexact result gets its last bit set, which avoids the error of double rounding."""
    old = value.type
    if old.bits <= 16 or old.scalar == f32:
        return value.to(f32)
    if old.kind != "float" and old.bits == 64:
        exact = (value >> 53 == 0) | (value >> 53 == -1) if old.kind == "int" else value >> 53 == 0
        value = exact.select(value, (value | ((value & 0x7FF) + 0x7FF)) & -0x800)
    double = value.to(f64)
    single = double.to(f32)
    back = single.to(f64)
    towards_zero = _as(single, u32) - (abs(back) > abs(double)).to(u32)
    return _as(towards_zero | ((back < double) | (back > double)).to(u32), f32)
