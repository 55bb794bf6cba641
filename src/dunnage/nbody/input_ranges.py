"""A pass over all bodies before a sum, to choose its units and to find invalid values."""

import math
import struct
from typing import NamedTuple

from ..kernel import Int, Kernel, Pointer, Processor, Type, Value, f64, i64
from ..pairs import Reduction, Rows, real_type, report

_INFINITY = 0x7FF << 52


def find_ranges(
    k: Kernel,
    found: Pointer,
    rows: Pointer,
    pitch: Int,
    masses: Pointer,
    start: Int,
    count: Int,
    *,
    real: Type,
    weight: Type,
) -> None:
    """Report each block's ranges, as floats' bits, which compare as the floats do.

    They are the largest coordinate, the largest mass, minus the smallest positive mass, and whether
    any mass is 0. The entries before `start` are targets, which have no mass.
    """
    best = [k.variable(value) for value in (0, 0, -_INFINITY, 0)]
    for at in k.parallel(count):
        for row in range(3):
            best[0].value = best[0].value.maximum(
                abs((rows.of(real) + row * pitch)[at].to(f64)).bits_as(i64)
            )
        with k.when(at >= start):
            mass = masses.of(weight)[at].to(f64)
            bits = (mass >= 0).select(abs(mass), math.inf).bits_as(i64)
            news = (bits, (bits > 0).select(-bits, -_INFINITY), (bits == 0).to(i64))
            for finding, new in zip(best[1:], news, strict=True):
                finding.value = finding.value.maximum(new)
    report(k, found, best, Value.maximum)


class Ranges(NamedTuple):
    """`extent` or `heaviest` is not finite if a coordinate or a mass is invalid."""

    extent: float
    lightest: float
    heaviest: float
    massless: bool


class RangeFinder:
    def __init__(self, processor: Processor, rows: Rows, masses: Rows, start: int) -> None:
        # The kernel has only the rows' addresses, so keep their memory alive.
        self._rows, real, weight = (rows, masses), real_type(rows.dtype), real_type(masses.dtype)
        arguments = (rows.address, rows.pitch, masses.address, start, rows.count)
        self._reduction = Reduction(
            processor, find_ranges, 4, rows.count, arguments, real=real, weight=weight
        )

    def run(self, processor: Processor) -> Ranges:
        extent, heaviest, lightest, massless = self._reduction.run(processor, self).max(0).tolist()
        extent, lightest, heaviest = struct.unpack(
            "3d", struct.pack("3q", extent, -lightest, heaviest)
        )
        return Ranges(extent, min(lightest, heaviest), heaviest, bool(massless))
