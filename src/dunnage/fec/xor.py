"""A block's layout, and the kernels that XOR its symbols on the CPU."""

from functools import lru_cache
from typing import Any

from ..kernel import (
    Int,
    Kernel,
    Operand,
    Pointer,
    Type,
    Value,
    get_num_threads,
    host_kernel,
    i32,
    i64,
    u8,
    u16,
    u32,
    vector_bytes,
)
from .matrix import Matrix
from .solver import XorSchedule

LENGTH_BYTES = 4

_VECTORS, _AHEAD = 8, 6
# Sources up to this size are still in the cache after they have been packed.
_NEAR_BYTES = 2 << 20
# A second thread pays off once this many bytes are read.
_THREAD_WORK = 2 << 20


def symbol_bytes(frame_bytes: int, k: int) -> int:
    return 4 * -(-(frame_bytes + LENGTH_BYTES) // (4 * k))


def frame_payload(k: Kernel, block: Pointer, length: Int, end: Int) -> None:
    """Write the length before the payload, and pad the last source symbols with zeros."""
    for at in k.parallel(LENGTH_BYTES):
        block[at] = (length >> (8 * at)).to(u8)
    zeros = block + LENGTH_BYTES + length
    if k.threads == 1:
        k.call("memset", zeros, k.constant(0), end - LENGTH_BYTES - length)
        return
    for at in k.parallel(end - LENGTH_BYTES - length):
        zeros[at] = 0


def xor_stripes(
    k: Kernel, block: Pointer, size: Int, spans: Pointer, steps: Int, items: Pointer
) -> None:
    """Run all steps on one stripe of the symbols after another, while that stripe is cached."""
    spans, items, vector = spans.of(i32), items.of(u16), u32.vector(k.vector_bytes // 4)

    def run(start: Value, word: Type, count: int) -> None:
        stripe = block + start
        for step in k.range(0, steps):
            first = spans[2 * step].to(i64)
            sums = [k.variable(0, word) for _ in range(count)]
            for place in k.range(first + 1, spans[2 * step + 1].to(i64)):
                symbol = stripe + items[place].to(i64) * size
                for n, total in enumerate(sums):
                    total.value ^= (symbol + n * word.size).load(word)
            target = stripe + items[first].to(i64) * size
            for n, total in enumerate(sums):
                (target + n * word.size).store(total.value)

    width = _VECTORS * vector.size
    for number in k.parallel(size // width):
        run(number * width, vector, _VECTORS)
    with k.when(k.block == k.blocks - 1):
        # The steps read only symbols that arrived, so running them twice on some bytes is harmless.
        for wide in k.cases(size >= vector.size):
            word = vector if wide else u32
            for start in k.range(size // width * width, size, word.size):
                run(start.minimum(size - word.size), word, 1)


def climb_stairs(
    k: Kernel,
    block: Pointer,
    size: Int,
    starts: Pointer,
    rows: Pointer,
    sources: Int,
    m: Int,
    *,
    word: Type,
    count: int,
    far: bool,
) -> None:
    """Encode stripe by stripe, with the running sum in registers. `far` symbols are prefetched."""
    starts, rows, width = starts.of(i32), rows.of(u16), count * word.size

    def prefetch(symbol: Pointer) -> None:
        for at in range(0, width + 63, 64) if far else ():
            (symbol + at).prefetch()

    for number in k.parallel((size + width - 1) // width):
        # The last stripe, or its last word, overlaps the one before. Both write the same there.
        start = (number * width).minimum(size - width).maximum(0)
        stripe, last = block + start, starts[m].to(i64) - 1
        places: list[Operand] = [n * word.size for n in range(count - 1)]
        places.append((size - start).minimum(width) - word.size)
        sums = [k.variable(0, word) for _ in range(count)]
        for check in k.range(0, m):
            parity = stripe + (sources + check) * size
            prefetch(parity + 4 * size)
            # A row's first entry is its own parity symbol, and its last the one before.
            end = starts[check + 1].to(i64) - (check > 0).to(i64)
            for place in k.range(starts[check].to(i64) + 1, end):
                prefetch(stripe + rows[(place + _AHEAD).minimum(last)].to(i64) * size)
                symbol = stripe + rows[place].to(i64) * size
                for at, total in zip(places, sums, strict=True):
                    total.value ^= (symbol + at).load(word)
            for at, total in zip(places, sums, strict=True):
                (parity + at).store(total.value)


def _threads(work: int) -> int:
    return 1 if work < _THREAD_WORK else min(get_num_threads(), work >> 20)


@lru_cache(maxsize=64)
def _encoder(size: int, far: bool) -> tuple[Any, int]:
    """The kernel for symbols of this size, and its number of stripes."""
    word = u32.vector(min(vector_bytes(), 1 << (size.bit_length() - 1)) // 4)
    # AVX-512 has 32 registers, and the others 16.
    words, most = -(-size // word.size), 18 if word.size == 64 else 12
    stripes = -(-words // most)
    return host_kernel(climb_stairs, word=word, count=-(-words // stripes), far=far), stripes


def encode_on_host(matrix: Matrix, address: int, size: int, length: int) -> None:
    """Complete the block at an address, whose payload is in place."""
    host_kernel(frame_payload).run(1, address, length, matrix.k * size)
    kernel, stripes = _encoder(size, size * matrix.k > _NEAR_BYTES)
    threads = _threads(size * len(matrix.rows))
    blocks = 1 if threads == 1 else min(stripes, 2 * threads)
    kernel.run(blocks, address, size, *matrix.row_addresses, matrix.k, matrix.m, threads=threads)


def run_on_host(schedule: XorSchedule, address: int, size: int) -> None:
    """Run a schedule on the block at an address, whose symbols have `size` bytes."""
    spans = schedule.spans
    if len(spans):
        threads = _threads(size * int(spans[-1] - spans[0]))
        # With no more blocks than stripes, the last has the stripe that the tail overlaps.
        blocks = max(1, min(size // 512, 1 if threads == 1 else 2 * threads))
        arguments = (spans.ctypes.data, len(spans) // 2, schedule.items.ctypes.data)
        host_kernel(xor_stripes).run(blocks, address, size, *arguments, threads=threads)
