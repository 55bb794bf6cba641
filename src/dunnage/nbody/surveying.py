"""A look at all bodies before a sum, for its units and for values that are not sound."""

import math
import struct
from typing import NamedTuple

from ..kernel import Int, Kernel, Pointer, Processor, Type, f64, i64
from .rows import Rows, real_type

_FINDINGS, _MOST_BLOCKS, _THREADS = 4, 32, 128
_INFINITY = 0x7FF << 52


def survey(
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
    """For each block, as bits that compare as the numbers do: the largest coordinate, the largest
    mass, minus the least positive one, and whether any is 0. The bodies start at `start`."""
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
    tile = k.shared(i64, _FINDINGS * k.threads)
    for n, finding in enumerate(best):
        tile[k.thread * _FINDINGS + n] = finding.value
    k.barrier()
    for which in k.range(k.thread.to(i64), _FINDINGS, k.threads):
        most = k.variable(tile[which])
        for thread in k.range(1, k.threads):
            most.value = most.value.maximum(tile[thread * _FINDINGS + which])
        found.of(i64)[k.block.to(i64) * _FINDINGS + which] = most.value


class Findings(NamedTuple):
    """The first and the third are not finite if some value is not sound."""

    extent: float
    lightest: float
    heaviest: float
    massless: bool


class Survey:
    def __init__(self, processor: Processor, rows: Rows, masses: Rows, start: int) -> None:
        blocks, self._rows = min(1 + rows.count // (4 * _THREADS), _MOST_BLOCKS), (rows, masses)
        found, address = processor.mailbox(_FINDINGS * blocks)
        arguments = (address, rows.address, rows.pitch, masses.address, start, rows.count)
        self._step = processor.tasks(
            survey,
            blocks,
            _THREADS,
            4 * rows.count,
            arguments,
            real=real_type(rows.dtype),
            weight=real_type(masses.dtype),
        )
        self._found = found.reshape(blocks, _FINDINGS)

    def run(self, processor: Processor) -> Findings:
        processor.run([self._step], self)
        processor.wait()
        extent, heaviest, lightest, massless = self._found.max(0).tolist()
        extent, lightest, heaviest = struct.unpack(
            "3d", struct.pack("3q", extent, -lightest, heaviest)
        )
        return Findings(extent, min(lightest, heaviest), heaviest, bool(massless))
