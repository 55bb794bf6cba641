"""Moving listed rows to and from many messages, with the counts and the lists given at run time.

It needs no planning, which suits a route that is used once. Messages have the same layout as a
schedule's: one field after another, each at a multiple of 16 bytes.
"""

import array
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..kernel import (
    MOST_WORDS,
    Grid,
    Int,
    Kernel,
    Pointer,
    Value,
    Words,
    bind_grids,
    gpu_kernel,
    host_kernel,
    i32,
    i64,
    unsigned,
)
from ..layout import Move, lazy, normalise
from ..memory import Gpu, View
from .calls.batch import Batch
from .calls.call import GpuCall, HostCall
from .cpu.program import HostProgram
from .gpu.program import Place

_UNROLLED, _AHEAD = 8, 16
_THREADS, _MOST_BLOCKS = 256, 1 << 16


class RowLists(NamedTuple):
    """`order` has the source's rows as 32-bit numbers, on the processor that will move them.

    `parts` has four numbers for each peer, and last for this rank: the start and the count of its
    entries in `order`, and of its rows in the target.
    """

    order: View
    parts: Sequence[int]


def _copy(
    k: Kernel, dst: Value, src: Value, order: Pointer | None, count: Value, row: int, unit: int
) -> None:
    """Rows of `row` bytes, in words of `unit`. Without an `order`, they follow one another."""
    word, words, align = unsigned(unit), row // unit, unit if k.threads > 1 else 1
    target, source = k.pointer(dst), k.pointer(src)
    if k.threads > 1:
        for n in k.parallel(count * words):
            at = n if order is None else order[n // words].to(i64) * words + n % words
            (target + n * unit).store((source + at * unit).load(word, align), align)
    elif order is None:
        block, blocks = k.block.to(i64), k.blocks.to(i64)
        start, stop = (count * n // blocks * row for n in (block, block + 1))
        k.call("memcpy", target + start, source + start, stop - start)
    else:
        for n in k.parallel(count):
            (source + order[(n + _AHEAD).minimum(count - 1)].to(i64) * row).prefetch()
            here, there = target + n * row, source + order[n].to(i64) * row
            if words > _UNROLLED:
                k.call("memcpy", here, there, k.constant(row))
            for offset in range(0, row * (words <= _UNROLLED), unit):
                (here + offset).store((there + offset).load(word))


def _move(
    k: Kernel,
    table: Pointer,
    slot: Callable[[Value], Value],
    rows: tuple[tuple[int, int], ...],
    packing: bool,
) -> None:
    """The slots have the sources, the targets, and then the messages."""
    peers, order, fields = table[0], k.pointer(table[1], i32), len(rows)
    sources, targets = (
        [slot(k.constant(n + first)) for n in range(fields)] for first in (0, fields)
    )
    for peer in k.range(0, peers):
        part, message = table + (2 + 4 * peer + 2 * (not packing)), slot(2 * fields + peer)
        for source, target, (row, unit) in zip(sources, targets, rows, strict=True):
            if packing:
                _copy(k, message, source, order + part[0], part[1], row, unit)
            else:
                _copy(k, target + part[0] * row, message, None, part[1], row, unit)
            message += (part[1] * row + 15) & -16
    own = table + (2 + 4 * peers)
    for source, target, (row, unit) in () if packing else zip(sources, targets, rows, strict=True):
        _copy(k, target + own[2] * row, source, order + own[0], own[1], row, unit)


def move_rows(
    k: Kernel,
    table: Pointer,
    first: Int,
    others: Pointer,
    *,
    rows: tuple[tuple[int, int], ...],
    packing: bool,
) -> None:
    def slot(n: Value) -> Value:
        return (n == 0).select(first, others.of(i64)[(n - 1).maximum(0)])

    _move(k, table.of(i64), slot, rows, packing)


def move_rows_on_gpu(
    k: Kernel, words: Words, *, rows: tuple[tuple[int, int], ...], packing: bool
) -> None:
    slots = words + (6 + 4 * words[0])
    _move(k, words, slots.__getitem__, rows, packing)


class RowBatch(Batch):
    """Packs dense fields with these sizes of row, or unpacks them and copies this rank's own rows.

    `moves` gives the same work as ordinary moves, for when the row kernels cannot be used, as when
    the arrays and the lists are on different devices.
    """

    def __init__(
        self, lists: RowLists, rows: Sequence[int], packing: bool, moves: Callable[[], list[Move]]
    ) -> None:
        self._lists, self._rows, self._packing, self._moves = lists, rows, packing, moves
        self._table = [len(lists.parts) // 4 - 1, lists.order.address, *lists.parts]
        self._count = sum(lists.parts[1:-4:4] if packing else lists.parts[3::4])

    @lazy
    def moves(self) -> list[Move]:
        return list(map(normalise, self._moves()))

    @lazy
    def on_host(self) -> HostCall:
        if self._lists.order.gpu is not None:
            return HostCall(HostProgram(self.moves))
        rows = tuple([(row, math.gcd(row, 16)) for row in self._rows])
        kernel = host_kernel(move_rows, rows=rows, packing=self._packing)
        program, work = object.__new__(HostProgram), self._count * sum(self._rows)
        program._load(kernel, array.array("q", self._table), work, 1, self._lists)
        return HostCall(program)

    def on_gpu(self, places: tuple[Place, ...], gpu: Gpu, on_stream: bool) -> GpuCall:
        fields, slots = len(self._rows), 2 * len(self._rows) + self._table[0]
        words = len(self._table) + slots
        reached = all(place.gpu is gpu or place.pinned for place in places[:slots])
        if not reached or self._lists.order.gpu is not gpu or words > MOST_WORDS:
            return GpuCall(self.moves, places, gpu, False)
        rows = tuple(
            (row, math.gcd(row, 16, places[n].low_bits, places[fields + n].low_bits))
            for n, row in enumerate(self._rows)
        )
        room = MOST_WORDS if words > MOST_WORDS // 4 else MOST_WORDS // 4
        kernel = gpu_kernel(move_rows_on_gpu, gpu, _THREADS, room, rows=rows, packing=self._packing)
        blocks = min(
            1 + self._count * max(row // unit for row, unit in rows) // _THREADS, _MOST_BLOCKS
        )
        at = bind_grids(gpu, [Grid(kernel, blocks, tuple(self._table), tuple(range(slots)))])
        call = GpuCall([], places, gpu, False)
        call.launches_at = lambda addresses: [at(addresses)]
        return call
