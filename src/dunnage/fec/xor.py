"""A block's layout, and the kernels that XOR its symbols on the CPU."""

from typing import Any

from numpy.typing import NDArray

from ..kernel import (
    Int,
    Kernel,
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
)

LENGTH_BYTES = 4

_VECTORS = 8
# Bytes read, from which on a second thread pays.
_THREAD_WORK = 2 << 20


def symbol_bytes(frame_bytes: int, k: int) -> int:
    return 4 * -(-(frame_bytes + LENGTH_BYTES) // (4 * k))


def frame_payload(k: Kernel, block: Pointer, length: Int, end: Int) -> None:
    """Write the length before the payload, and zeros from its end to that of the source symbols."""
    for at in k.parallel(end - length):
        is_length = at < LENGTH_BYTES
        byte = is_length.select(length >> (8 * (at & 3)), 0)
        block[is_length.select(at, length + at)] = byte.to(u8)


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


def run_on_host(address: int, size: int, spans: NDArray[Any], items: NDArray[Any]) -> None:
    """Run a schedule on the block at an address, whose symbols have `size` bytes."""
    if not spans.size:
        return
    work, kernel = size * int(spans.flat[-1] - spans.flat[0]), host_kernel(xor_stripes)
    # With no more blocks than stripes, the last has the stripe that the tail overlaps.
    threads = 1 if work < _THREAD_WORK else min(get_num_threads(), work >> 20)
    blocks = max(1, min(size // 512, 1 if threads == 1 else 2 * threads))
    arguments = (spans.ctypes.data, spans.size // 2, items.ctypes.data)
    kernel.run(blocks, address, size, *arguments, threads=threads)
