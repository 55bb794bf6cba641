"""The function `gravity`."""

import math
import struct
from typing import Any

import numpy as np

from ..kernel import Int, Kernel, Pointer, Type, f64, i64
from ..layout import integer
from ..memory import StreamLike, empty, view_of
from ..packing import Copies, asarray, in_place, take
from .bodies import check_values, real_number
from .marshalling import check_real, converting, move_in, moving_out
from .newton import ROWS, TOTALS, Units, explain, ordered, summing_of
from .processors import Processor, Rows, real_type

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
            mass = masses.of(f64)[at]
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


def _surveyed(
    processor: Processor, rows: Rows, masses: Rows, start: int
) -> tuple[float, float, float, bool]:
    blocks = min(1 + rows.count // (4 * _THREADS), _MOST_BLOCKS)
    found, address = processor.mailbox(_FINDINGS * blocks)
    arguments = (address, rows.address, rows.pitch, masses.address, start, rows.count)
    step = processor.tasks(
        survey, blocks, _THREADS, 4 * rows.count, arguments, real=real_type(rows.dtype)
    )
    processor.run([step], (rows, masses, found))
    processor.wait()
    extent, heaviest, lightest, massless = found.reshape(blocks, -1).max(0).tolist()
    extent, lightest, heaviest = struct.unpack("3d", struct.pack("3q", extent, -lightest, heaviest))
    return extent, min(lightest, heaviest), heaviest, bool(massless)


def _points(value: Any, name: str) -> Any:
    array = in_place(value)
    array = array.reshape(0, 3) if array.shape == (0,) else array
    check_real(array.dtype, name)
    if array.ndim != 2 or array.shape[1] != 3:
        raise ValueError(f"{name} must have the shape (n, 3), not {array.shape}")
    return array


def checked_ni(ni: Any, count: int) -> int:
    if ni is not None and integer(ni, "ni", 0) > count:
        raise ValueError(f"ni is {ni:,}, but there are only {count:,} bodies")
    return count if ni is None else int(ni)


def gravity(
    position: Any,
    mass: Any,
    eps: float = 0.0,
    G: float = 1.0,
    ni: int | None = None,
    targets: Any = None,
    stream: StreamLike = None,
) -> tuple[Any, Any]:
    """The acceleration and the potential of each body, of the first `ni`, or at other `targets`.

    They are computed on the device and in the precision of `position`, with Plummer softening.
    """
    position, mass = _points(position, "position"), in_place(mass)
    eps, g, count = real_number(eps, "eps", 0), real_number(G, "G"), len(position)
    check_real(mass.dtype, "mass")
    if mass.shape != (count,):
        raise ValueError(f"mass has the shape {mass.shape}, but there are {count:,} positions")
    if targets is not None and ni is not None:
        raise ValueError("give ni or targets, not both")
    points = np.empty((0, 3)) if targets is None else _points(targets, "targets")
    ni, start = checked_ni(ni, count) if targets is None else 0, len(points)
    dtype = np.dtype(np.float32 if position.dtype.str[1:] == "f4" else np.float64)
    views = [view_of(array) for array in (position, mass, points)]
    processor = Processor(views[0].gpu, views, stream)

    # Any targets come first, and then the bodies. Masses stay wide until they have been scaled.
    rows, masses = (
        processor.rows(n, start + count, t) for n, t in ((ROWS, dtype), (1, np.float64))
    )
    places, weights = rows.band(0, 3), masses.cut(start, start + count)
    fields = [(places.cut(start, start + count), position), (weights, mass)]
    move_in(processor, [*fields, (places.cut(0, start), points)] if start else fields)
    extent, lightest, heaviest, massless = _surveyed(processor, rows, masses, start)
    if not math.isfinite(extent) or not math.isfinite(heaviest):
        given = {"mass": mass, "position": position, "targets": points}
        check_values(**{name: asarray(array, "cpu") for name, array in given.items()})
        raise OverflowError(f"targets holds coordinates that are too large for {dtype}")
    order, sources = None, range(count)
    if massless:
        order, sources = ordered(asarray(mass, "cpu"), ni)
        move_in(processor, fields, order)

    units, wanted = Units.fitting(dtype, max(extent, eps), lightest, heaviest), start + ni
    totals, (alarm, alarm_address) = (
        processor.rows(TOTALS, wanted, np.float64),
        processor.mailbox(1),
    )
    sources = range(start + sources.start, start + sources.stop)
    summing = summing_of(
        processor, rows, range(wanted), sources, totals, math.ldexp(eps, units.length)
    )
    acceleration, first = moving_out(
        processor, totals.band(0, 3), True, dtype, alarm_address, units.factors(g, 2)
    )
    potential, second = moving_out(
        processor, totals.band(3, 1), False, dtype, alarm_address, units.factors(-g, 1)
    )
    scaling = [
        converting(processor, places, places, 2.0**units.length),
        converting(processor, rows.band(3, 1).cut(start, start + count), weights, 2.0**units.mass),
    ]
    results = [acceleration, potential]
    processor.run(
        [*scaling, *summing.steps, first, second],
        (summing, rows, masses, alarm, list(map(view_of, results))),
    )
    processor.wait()
    if order is not None and ni:
        unordered = [empty(result.shape, dtype, processor.device) for result in results]
        Copies([take(array, order[:ni]) for array in unordered], results).run(None)
        results = unordered
    if alarm[0]:
        _blame(results, position, mass, None if targets is None else points, eps)
    return results[0], results[1]


def _blame(results: list[Any], position: Any, mass: Any, points: Any, eps: float) -> None:
    acceleration, potential, position, mass = (
        asarray(a, "cpu") for a in (*results, position, mass)
    )
    bad, is_source = (
        int(np.argmin(np.isfinite(acceleration).all(1) & np.isfinite(potential))),
        mass > 0,
    )
    if points is None:
        is_source[bad] = False
        explain(f"body {bad}", position[bad], position, is_source, eps, potential.dtype)
    point = asarray(points, "cpu")[bad].astype(potential.dtype)
    explain(f"target {bad}", point, position, is_source, eps, potential.dtype)
