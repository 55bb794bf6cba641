"""Coding a block on a GPU.

A thread block works on the same 32 words of every symbol, so a symbol that several checks read
comes from its cache. Its warps share out the checks.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernel import Int, Kernel, Pointer, Type, Value, gpu_kernel, i32, i64, u8, u16, u32
from ..memory import Gpu, Launch, PoolBlock
from .matrix import Matrix
from .solver import XorSchedule
from .xor import frame_payload

_WARP, _THREADS = 32, 512
# Loads in flight in one thread.
_AHEAD = 8
# How many thread blocks copy one symbol.
_PARTS = 4


class _Column:
    """One thread's word of every symbol."""

    def __init__(self, k: Kernel, block: Pointer, size: Value, items: Pointer, word: Type) -> None:
        self.k, self._items, self._word, self._size = k, items.of(u16), word, size.to(u32)
        self.lane, self.warp = (k.thread % _WARP).to(i32), (k.thread // _WARP).to(i32)
        offset = (k.block * _WARP + self.lane.to(u32)) * word.size
        self.exists, self._start = offset < self._size, block + offset

    def at(self, symbol: Value) -> Pointer:
        return (self._start + symbol.to(u32) * self._size).of(self._word)

    def item(self, place: Value) -> Pointer:
        return self.at(self._items[place])

    def sum(self, first: Value, end: Value) -> Value:
        total = self.k.variable(0, self._word)
        for place in self.k.range(first, end, _AHEAD):
            for n in range(_AHEAD):
                word = self.item((place + n).minimum(end - 1))[0]
                total.value ^= (place + n < end).select(word, 0)
        return total.value


def encode_columns(
    k: Kernel,
    block: Pointer,
    size: Int,
    starts: Pointer,
    rows: Pointer,
    sources: Int,
    m: Int,
    *,
    word: Type,
) -> None:
    """Encode. Each parity symbol is the one before, XORed with its check's sources.

    That is a prefix sum: each warp scans its own range of checks, and then adds the totals of the
    earlier warps.
    """
    column, starts, warps = _Column(k, block, size, rows, word), starts.of(i32), k.threads // _WARP
    flight = (m.to(i32) + warps - 1) // warps
    low = column.warp * flight
    high = column.exists.select((low + flight).minimum(m.to(i32)), 0)
    totals, total = k.shared(word, k.threads), k.variable(0, word)
    for check in k.range(low, high):
        # A row's first entry is its own parity symbol, and its last the one before.
        total.value ^= column.sum(starts[check] + 1, starts[check + 1] - (check > 0).to(i32))
        column.at(sources.to(i32) + check)[0] = total.value
    totals[k.thread] = total.value
    k.barrier()
    k.leave_if(column.warp == 0)
    below = k.variable(0, word)
    for warp in k.range(0, column.warp):
        below.value ^= totals[warp * _WARP + column.lane]
    for check in k.range(low, high, _AHEAD):
        places = [column.at(sources.to(i32) + (check + n).minimum(high - 1)) for n in range(_AHEAD)]
        for place, value in [(place, place[0]) for place in places]:
            place[0] = value ^ below.value


def decode_columns(
    k: Kernel,
    block: Pointer,
    size: Int,
    starts: Pointer,
    levels: Int,
    spans: Pointer,
    items: Pointer,
    *,
    word: Type,
) -> None:
    column, starts, spans = _Column(k, block, size, items, word), starts.of(i32), spans.of(i32)
    for level in k.range(0, levels):
        end = column.exists.select(starts[level + 1], 0)
        for step in k.range(starts[level] + column.warp, end, k.threads // _WARP):
            first = spans[2 * step]
            column.item(first)[0] = column.sum(first + 1, spans[2 * step + 1])
        k.barrier()


def copy_symbols(
    k: Kernel, dst: Pointer, src: Pointer, size: Int, symbols: Pointer, *, word: Type
) -> None:
    """Copy the listed symbols. Warps start at multiples of 128 bytes, which suits the bus."""
    number, part = k.block // _PARTS, (k.block % _PARTS).to(i64)
    start = symbols.of(u16)[number].to(i64) * size
    step = _PARTS * k.threads * word.size
    first = (
        start - ((src.address + start) & 127) + (part * k.threads + k.thread.to(i64)) * word.size
    )
    for at in k.range(first, start + size, 4 * step):
        places = [
            (at + n * step).maximum(start).minimum(start + size - word.size) for n in range(4)
        ]
        words = [(src + place).of(word)[0] for place in places]
        for n, (place, value) in enumerate(zip(places, words, strict=True)):
            with k.when(place == at + n * step):
                (dst + place).of(word)[0] = value


def _word_for(*addresses: int) -> Type:
    return u8 if any(address % 4 for address in addresses) else u32


def _upload(gpu: Gpu, *arrays: NDArray[Any]) -> tuple[PoolBlock, list[int]]:
    """Upload arrays into one block, and return their addresses. The widest type must come first."""
    data = np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])
    block = gpu.pool.take(max(len(data), 1 << 16))
    gpu.upload(block.address, data.ctypes.data, len(data))
    return block, (block.address + np.cumsum([0, *(a.nbytes for a in arrays[:-1])])).tolist()


def _over_columns(function: Any, gpu: Gpu, address: int, size: int, *arguments: int) -> Launch:
    word = _word_for(address)
    blocks = -(-size // (_WARP * word.size))
    return gpu_kernel(function, gpu, _THREADS, word=word).prepare(blocks, address, size, *arguments)


def encoding(matrix: Matrix, gpu: Gpu, address: int, size: int, length: int) -> list[Launch]:
    """The launches that complete a block whose payload is in place. They use `matrix`'s memory."""
    if gpu not in matrix.uploaded:
        matrix.uploaded.setdefault(gpu, _upload(gpu, matrix.row_starts, matrix.rows)[0])
    starts = matrix.uploaded[gpu].address
    tables = (starts, starts + matrix.row_starts.nbytes)
    return [
        gpu_kernel(frame_payload, gpu, 256).prepare(4, address, length, matrix.k * size),
        _over_columns(encode_columns, gpu, address, size, *tables, matrix.k, matrix.m),
    ]


def decoding(
    schedule: XorSchedule,
    gpu: Gpu,
    address: int,
    size: int,
    pinned: tuple[int, NDArray[Any]] | None,
) -> tuple[list[Launch], PoolBlock]:
    """The launches that repair a block, and the memory that they use.

    `pinned` is the address of a block in pinned memory, and its lost sources. If it is given, the
    block on the GPU is only scratch space.
    """
    spans, starts = schedule.in_levels()
    lists = [] if pinned is None else [schedule.inputs(), pinned[1]]
    items = schedule.items[: spans.max()]
    block, at = _upload(gpu, starts, spans, items, *(each.astype(np.uint16) for each in lists))
    repair = _over_columns(decode_columns, gpu, address, size, at[0], len(starts) - 1, at[1], at[2])
    if pinned is None:
        return [repair], block
    copy = gpu_kernel(copy_symbols, gpu, 256, word=_word_for(address, pinned[0]))
    return [
        copy.prepare(_PARTS * len(lists[0]), address, pinned[0], size, at[3]),
        repair,
        copy.prepare(_PARTS * len(lists[1]), pinned[0], address, size, at[4]),
    ], block
