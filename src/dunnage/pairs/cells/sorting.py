"""Sorting bodies into their buckets. The sort is stable, which fixes the order of every sum."""

import math

import numpy as np

from ...kernel import Int, Kernel, Pointer, Processor, Task, Type, Value, Words, f64, i32, i64
from ..reducing import Reduction, report
from ..rows import Rows, new_rows, real_type
from .grid import CellGrid, CellLayout, Cells

_CHUNK = 32
_MAGNITUDE = (1 << 63) - 1


def _sortable(bits: Value) -> Value:
    """Turn a float's bits into an integer that sorts as the float does. This is its own inverse."""
    return bits ^ ((bits >> 63) & _MAGNITUDE)


def bound(
    k: Kernel, found: Pointer, rows: Pointer, pitch: Int, count: Int, *, real: Type, axes: int
) -> None:
    """Report the maximum of each coordinate and of its negative. A NaN counts as infinity."""
    best = [k.variable(-_MAGNITUDE) for _ in range(2 * axes)]
    for at in k.parallel(count):
        for n, most in enumerate(best):
            x = (rows.of(real) + n // 2 * pitch)[at].to(f64)
            x = (x == x).select(-x if n % 2 else x, math.inf)
            most.value = most.value.maximum(_sortable(x.bits_as(i64)))
    report(k, found, best, Value.maximum)


def extents(processor: Processor, positions: Rows) -> list[float] | None:
    """How far the bodies spread along each axis, or None if a position is not finite."""
    place = (positions.address, positions.pitch, positions.count)
    real, axes = real_type(positions.dtype), positions.rows
    reduction = Reduction(processor, bound, 2 * axes, positions.count, place, real=real, axes=axes)
    bits = reduction.run(processor, positions).max(0)
    ends = (bits ^ ((bits >> 63) & _MAGNITUDE)).view(np.float64).tolist()
    return [sum(ends[n : n + 2]) for n in range(0, 2 * axes, 2)] if max(ends) < math.inf else None


def zero(k: Kernel, starts: Pointer, count: Int) -> None:
    for at in k.parallel(count):
        starts.of(i32)[at] = 0


def _wrapped(cells: Cells, rows: Pointer, pitch: Value, at: Value) -> list[Value]:
    return cells.wrapped([(rows + n * pitch)[at] for n in range(len(cells.lengths))])


def tally(
    k: Kernel,
    rows: Pointer,
    pitch: Int,
    count: Int,
    starts: Pointer,
    buckets: Pointer,
    arrivals: Pointer,
    words: Words,
    *,
    real: Type,
    layout: CellLayout,
) -> None:
    cells = Cells(k, words, layout)
    for at in k.parallel(count):
        cell = cells.cell(_wrapped(cells, rows.of(real), pitch, at))
        bucket = cells.bucket(cells.row(cell[1:])[0], cell[0])
        buckets.of(i32)[at] = bucket.to(i32)
        arrivals.of(i32)[at] = (starts.of(i32) + bucket).relaxed("add", 1)


def add_chunks(k: Kernel, values: Pointer, count: Int, sums: Pointer) -> None:
    for chunk in k.parallel((count + _CHUNK - 1) // _CHUNK):
        total = k.variable(0, i32)
        for at in k.range(chunk * _CHUNK, ((chunk + 1) * _CHUNK).minimum(count)):
            total.value += values.of(i32)[at]
        sums.of(i32)[chunk] = total.value


def scan_chunks(k: Kernel, values: Pointer, count: Int, before: Pointer) -> None:
    """An exclusive prefix sum in place. `before` holds the same for the chunks' totals."""
    for chunk in k.parallel((count + _CHUNK - 1) // _CHUNK):
        total = k.variable((chunk > 0).select(before.of(i32)[chunk], 0))
        for at in k.range(chunk * _CHUNK, ((chunk + 1) * _CHUNK).minimum(count)):
            value, values.of(i32)[at] = values.of(i32)[at], total.value
            total.value += value


def enlist(
    k: Kernel, count: Int, starts: Pointer, buckets: Pointer, arrivals: Pointer, members: Pointer
) -> None:
    for at in k.parallel(count):
        members.of(i32)[starts.of(i32)[buckets.of(i32)[at]] + arrivals.of(i32)[at]] = at.to(i32)


def settle(
    k: Kernel,
    rows: Pointer,
    pitch: Int,
    count: Int,
    starts: Pointer,
    buckets: Pointer,
    members: Pointer,
    order: Pointer,
    tags: Pointer,
    sorted_rows: Pointer,
    sorted_pitch: Int,
    words: Words,
    *,
    real: Type,
    layout: CellLayout,
) -> None:
    """Put each body in its sorted place.

    A bucket's members arrived in any order, so each body counts those with a lower index.
    """
    cells = Cells(k, words, layout)
    for at in k.parallel(count):
        ends = starts.of(i32) + buckets.of(i32)[at]
        place = k.variable(ends[0])
        for other in k.range(ends[0], ends[1]):
            place.value += (members.of(i32)[other] < at.to(i32)).to(i32)
        position = _wrapped(cells, rows.of(real), pitch, at)
        order.of(i32)[place.value] = at.to(i32)
        tags.of(i32)[place.value] = cells.row(cells.cell(position)[1:])[1]
        for n, x in enumerate(position):
            (sorted_rows.of(real) + n * sorted_pitch)[place.value] = x


class SortedBodies:
    """The bodies sorted by bucket: each one's index, tag and position, wrapped into the box."""

    def __init__(self, processor: Processor, positions: Rows, grid: CellGrid) -> None:
        count, loop = positions.count, processor.loop
        self.grid, self.positions = (
            grid,
            new_rows(processor, positions.rows, count, positions.dtype),
        )
        self.starts = new_rows(processor, 1, grid.buckets + 1, np.int32)
        self.order, self.tags, *spare = (new_rows(processor, 1, count, np.int32) for _ in range(5))
        starts, (buckets, arrivals, members) = self.starts.address, (r.address for r in spare)
        given = (positions.address, positions.pitch, count, starts, buckets)
        made = (self.order.address, self.tags.address, self.positions.address, self.positions.pitch)
        real, layout, words = real_type(positions.dtype), grid.layout, grid.words
        steps = [
            loop(zero, self.starts.count, starts, self.starts.count, work=1),
            loop(tally, count, *given, arrivals, work=40, words=words, real=real, layout=layout),
            *_scan(processor, self.starts, spare),
            loop(enlist, count, count, starts, buckets, arrivals, members),
            loop(
                settle,
                count,
                *given,
                members,
                *made,
                work=80,
                words=words,
                real=real,
                layout=layout,
            ),
        ]
        processor.run(steps, (self, positions, spare))


def _scan(processor: Processor, values: Rows, keep: list[Rows]) -> list[Task]:
    keep.append(sums := new_rows(processor, 1, -(-values.count // _CHUNK), np.int32))
    adding, scanning = (
        processor.loop(kernel, sums.count, values.address, values.count, sums.address, work=_CHUNK)
        for kernel in (add_chunks, scan_chunks)
    )
    return [adding, *_scan(processor, sums, keep), scanning] if sums.count > 1 else [scanning]
