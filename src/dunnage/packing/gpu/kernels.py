"""GPU kernels. One launch runs many moves, and each block looks up the one that it is part of."""

from collections.abc import Sequence
from itertools import pairwise

from ...kernel import Kernel, Pointer, Value, Words, i64, u8, u32, u64
from ...layout import Item, Run, item_sizes
from ..conversions import converted, word as word_type
from ..items import alignment, move_item
from .table import Pattern, Record

THREADS = 256
# Memory is read and written in whole sectors of these bytes.
SECTOR = 32


def load_anywhere(k: Kernel, src: Pointer, size: int, align: int) -> Value:
    """Bytes at any address, from the aligned 32-bit words that they touch."""
    if align >= min(size, 4) or size < 4:
        return src.load(word_type(size), min(align, size))
    first, last = (k.pointer(end.address & -4, u32) for end in (src, src + (size - 1)))
    return shifted_down([*(first[n] for n in range(size // 4)), last[0]], src.address.to(u32) & 3)


def shifted_down(parts: Sequence[Value], skip: Value) -> Value:
    """The bytes of some 32-bit words, less the first `skip` and the last 4 - `skip`."""
    bits = (skip * 8).to(u64)
    shifted = [
        (((high.to(u64) << 32) | low.to(u64)) >> bits).to(u32) for low, high in pairwise(parts)
    ]
    value = shifted[0].repeated(len(shifted))
    for n, part in enumerate(shifted[1:], 1):
        value = value.with_lane(n, part)
    return value.bits_as(word_type(4 * len(shifted)))


def copy_words(
    k: Kernel,
    words: Words,
    *,
    pattern: Pattern,
    inline: int,
    word: Run,
    aligns: tuple[int, int],
    unroll: int,
    gaps: bool,
) -> None:
    """Neighbouring threads move neighbouring words, and each has `unroll` loads in flight.

    With `gaps` between the destination's rows, a row may end within a sector. The cache must then
    read the rest of that sector from memory, so it is prefetched before the store.
    """
    record = Record(k, words, pattern, inline)
    numbers = [(record.block * unroll + n) * k.threads + k.thread for n in range(unroll)]
    # Threads past the end read the last word again, so that there are no branches between loads.
    turns = [record.turns(n.minimum(record.count - 1)) for n in numbers]
    ends = list(map(record.locate, turns))
    values = [converted(word, load_anywhere(k, src, word.src_size, aligns[0])) for src, _ in ends]
    for (turn, *_), (_, dst) in zip(turns, ends, strict=True) if gaps else ():
        for edge, at in ((dst, turn == 0), (dst + word.dst_size, turn == record.row - 1)):
            with k.when(at & (edge.address.to(u32) & (SECTOR - 1) != 0)):
                edge.prefetch()
    for number, (_, dst), value in zip(numbers, ends, values, strict=True):
        with k.when(number < record.count):
            dst.store(value, aligns[1])


def copy_records(
    k: Kernel,
    words: Words,
    *,
    pattern: Pattern,
    inline: int,
    item: Item,
    aligns: tuple[int, int],
    dense: tuple[bool, bool],
    unroll: int,
) -> None:
    """Each thread moves whole items.

    A `dense` side is one run of items. It goes through shared memory, so that it is moved in
    wide words however the items' fields are aligned.
    """
    record = Record(k, words, pattern, inline)
    per_block = unroll * k.threads
    first = record.block * per_block
    count = (record.count - first).minimum(per_block)
    sizes = item_sizes(item)
    tiles = [
        k.shared(u8, per_block * size) if d else None for size, d in zip(sizes, dense, strict=True)
    ]
    if tiles[0] is not None:
        source = record.src + first.to(i64) * sizes[0]
        _copy_together(k, source, tiles[0], count * sizes[0], aligns[0])
        k.barrier()
    for n in k.range(k.thread, count, k.threads):
        ends, end_aligns = list(record.locate(record.turns(first + n))), list(aligns)
        for side, tile in enumerate(tiles):
            if tile is not None:
                ends[side], end_aligns[side] = tile + n * sizes[side], alignment(sizes[side])
        move_item(k, item, ends[0], ends[1], (end_aligns[0], end_aligns[1]))
    if tiles[1] is not None:
        k.barrier()
        target = record.dst + first.to(i64) * sizes[1]
        _copy_together(k, tiles[1], target, count * sizes[1], aligns[1])


def _copy_together(k: Kernel, src: Pointer, dst: Pointer, size: Value, align: int) -> None:
    word = word_type(align)
    for n in k.range(k.thread, size // align, k.threads):
        dst.of(word)[n] = src.of(word)[n]
    for n in k.range((size & -align) + k.thread, size, k.threads):
        dst[n] = src[n]
