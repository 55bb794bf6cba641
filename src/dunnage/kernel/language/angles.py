"""Payne-Hanek range reduction: any angle as a count of quarter turns and a remainder."""

import math
from functools import cache

from .types import f64, i64, u64
from .values import Value

_WORDS = 20
# The bits of 2 / pi start at this bit of the words, so that small exponents find zeros.
_LEAD = 66
_HALF = (1 << 32) - 1


@cache
def _two_over_pi() -> list[int]:
    bits = 64 * _WORDS - _LEAD
    one = 1 << (bits + 64)

    def arctangent(inverse: int) -> int:
        return sum(
            (-1) ** n * (one // inverse ** (2 * n + 1) // (2 * n + 1)) for n in range(bits // 4)
        )

    # Machin's formula.
    whole = (2 * one << bits) // (16 * arctangent(5) - 4 * arctangent(239))
    return [whole >> (64 * n) & ((1 << 64) - 1) for n in reversed(range(_WORDS))]


def _high_product(a: Value, b: Value) -> Value:
    """The upper 64 bits of the product."""
    a_high, a_low, b_high, b_low = a >> 32, a & _HALF, b >> 32, b & _HALF
    first = a_high * b_low + ((a_low * b_low) >> 32)
    second = a_low * b_high + (first & _HALF)
    return a_high * b_high + (first >> 32) + (second >> 32)


def quarter_turns(angle: Value) -> tuple[Value, Value]:
    """For a float64 of at least 1: a count of quarter turns, modulo 4, and the angle that is left.

    The bits of 2 / pi that would only add whole turns are skipped, and the next 192 are used.
    """
    bits = angle.bits_as(u64.vector(angle.type.lanes))
    mantissa = (bits & ((1 << 52) - 1)) | (1 << 52)
    start = ((bits >> 52) & 0x7FF) + (_LEAD - 2 - 1075)
    table, first, shift = _two_over_pi(), start >> 6, start & 63
    words = [bits.like(0)] * 4
    for n in range(_WORDS - 3):
        here = first == n
        words = [here.select(table[n + m], word) for m, word in enumerate(words)]
    top, middle, low = (
        (words[m] << shift) | ((words[m + 1] >> 1) >> (63 - shift)) for m in range(3)
    )
    carried = _high_product(mantissa, low)
    lower = mantissa * middle + carried
    upper = mantissa * top + _high_product(mantissa, middle) + (lower < carried).to(u64)
    # The two upper bits count quarter turns. The rest is a signed fraction of one, in two words.
    count = ((upper + (1 << 61)) >> 62).to(i64)
    coarse = ((upper << 2) | (lower >> 62)).to(i64).to(f64) + ((lower >> 61) & 1).to(i64).to(f64)
    rest = (coarse + (lower << 2).to(i64).to(f64) * 2.0**-64) * (math.pi * 2.0**-65)
    negative = angle < 0.0
    return negative.select(-count, count), negative.select(-rest, rest)
