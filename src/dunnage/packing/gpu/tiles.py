"""The GPU's kernel for permutations, in tiles over any number of axes.

A block reads a tile's source runs into shared memory in full words. Each thread then assembles
words of the destination from units, the pieces that stay contiguous, and converts them on their
way out. All offsets come from tables, which the blocks share in L1. So a thread needs few
registers, and enough blocks fit on a multiprocessor to keep the memory busy.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_

from ...kernel import Kernel, Pointer, Type, Value, Words, i32, i64, u8, u16, u32, unsigned
from ...layout import Run
from ..conversions import converted, word
from .kernels import load_anywhere
from .table import Pattern, Record, quotient

# A plan starts with groups of four 32-bit numbers: these three, and three for each axis of tiles.
#   0. The words read and written in a tile, the shift that pads shared memory, and the
#      number of axes.
#   1. Where four tables start: the source offsets, the destination offsets, each destination word's
#      first unit, and each unit's cell, which is its offset in shared memory.
#   2. The units in a run of the destination.
# An axis's first group has its tile count, the magic and shift that divide by it, and its extent.
# The second has the start of its last tile, and the third its two 64-bit strides.
HEADER_GROUPS, AXIS_GROUPS = 3, 3

# Larger tiles leave room for too few blocks, and smaller ones have short runs.
TILE_BYTES = 16 << 10
SHARED_BYTES = TILE_BYTES * 9 // 8 + 1024
_READS_AT_ONCE, _WRITES_AT_ONCE = 8, 4


def permute_tiles(
    k: Kernel,
    words: Words,
    *,
    pattern: Pattern,
    inline: int,
    unit: Run,
    load: tuple[int, int],
    lanes: int,
    loose: bool,
    offset: Type,
    lines: bool,
) -> None:
    """`load` has a source word's bytes and alignment, and `lanes` the units in a word written.

    A `loose` destination is not aligned. With `lines`, the source is fetched in whole lines.
    """
    record = Record(k, words, pattern, inline)
    plan = record.head
    reads, writes, pad, axes = _group(plan, 0)
    sources, targets, units, cells = (record.extra + place for place in _group(plan, 1))
    src, dst = _locate(k, plan, axes, record.block, (record.src, record.dst))
    (size, align), width, tile = load, unit.dst_size, k.shared(u8, SHARED_BYTES)

    direct = k.copies_to_shared and size == align >= 4
    for numbers in _rounds(k, reads, _READS_AT_ONCE):
        # Threads past the end look up the last word, so that there are no branches between loads.
        starts = [src + sources.of(offset)[n.minimum(reads - 1)] for n in numbers]
        values = [] if direct else [load_anywhere(k, start, size, align) for start in starts]
        for n, number in enumerate(numbers):
            with k.when(number < reads):
                place = tile + (number + (number >> pad)) * size
                if direct:
                    k.start_copy(place, starts[n], size, whole_line=lines)
                else:
                    place.store(values[n], size)
    k.barrier()

    def gathered(places: Sequence[Value]) -> Value:
        parts = [(tile + place).load(word(unit.src_size), unit.src_size) for place in places]
        return converted(unit, _word_of(parts))

    unroll = max(1, _WRITES_AT_ONCE // max(1, lanes // 4))
    for numbers in [] if loose else _rounds(k, writes, unroll):
        entries = [number.minimum(writes - 1) for number in numbers]
        ends = [dst + targets.of(offset)[entry] for entry in entries]
        values = [gathered(_cells(cells.of(u16) + entry * lanes, lanes)) for entry in entries]
        for number, end, value in zip(numbers, ends, values, strict=True):
            with k.when(number < writes):
                end.store(value, lanes * width)
    for number in k.range(k.thread, writes, k.threads) if loose else []:
        # The word starts at the aligned address before its place, and may stick out of its run.
        target, entry = dst + targets.of(offset)[number], units.of(u32)[number]
        back = (target.address.to(u32) // width & (lanes - 1)).to(i32)
        first = cells.of(u16) + ((entry & 0xFFFF).to(i32) - back)
        whole = gathered([first[n].to(u32) for n in range(lanes)])
        at = (entry >> 16).to(i32) - back
        _store_within(k, whole, target + -back * width, at, _group(plan, 2)[0], width)


def _rounds(k: Kernel, count: Value, unroll: int) -> Iterator[list[Value]]:
    """This thread's numbers below `count`, several at a time. The last few may lie beyond."""
    for first in k.range(k.thread, count, unroll * k.threads):
        yield [first + n * k.threads for n in range(unroll)]


def _group(plan: Pointer, number: Value | int) -> list[Value]:
    numbers = (plan + number * 16).load(u32.vector(4), 8)
    return [numbers.lane(n) for n in range(4)]


def _locate(
    k: Kernel, plan: Pointer, axes: Value, number: Value, origins: Sequence[Pointer]
) -> list[Pointer]:
    """Where a tile starts on both sides."""
    rest, ends = k.variable(number), [k.variable(origin.address) for origin in origins]
    for axis in k.range(k.constant(0, u32), axes):
        at = HEADER_GROUPS + axis * AXIS_GROUPS
        tiles, magic, shift, extent = _group(plan, at)
        outer = quotient(rest.value, magic, shift)
        start = ((rest.value - outer * tiles) * extent).minimum(_group(plan, at + 1)[0]).to(i64)
        strides, rest.value = (plan + (at + 2) * 16).load(i64.vector(2), 8), outer
        for side, end in enumerate(ends):
            end.value += start * strides.lane(side)
    return [k.pointer(end.value) for end in ends]


def _store_within(
    k: Kernel, value: Value, dst: Pointer, at: Value, units: Value, width: int
) -> None:
    """Store those of a word's units, which start at number `at`, that lie within their run."""
    parts = _pieces(value, width)
    for whole in k.cases((at >= 0) & (at + len(parts) <= units.to(i32))):
        if whole:
            dst.store(value, value.type.size)
            continue
        for n, part in enumerate(parts):
            with k.when((at + n).to(u32) < units):
                (dst + n * width).store(part, width)


def _pieces(value: Value, size: int) -> list[Value]:
    count = value.type.size // size
    if count == 1:
        return [value]
    parts = value.bits_as(unsigned(size).vector(count))
    return [parts.lane(n) for n in range(count)]


def _cells(cells: Pointer, count: int) -> list[Value]:
    """Some places in shared memory, in the fewest loads."""
    size = min(2 * count, 16)
    loaded = [(cells + n).load(word(size), size) for n in range(0, count, size // 2)]
    if count == 1:
        return [loaded[0].to(u32)]
    pairs = [pair for value in loaded for pair in _pieces(value, 4)]
    return [half for pair in pairs for half in (pair & 0xFFFF, pair >> 16)]


def _word_of(parts: list[Value]) -> Value:
    """Narrow parts are shifted into place, since a GPU has no registers for them."""
    size, total = parts[0].type.size, len(parts) * parts[0].type.size
    if len(parts) == 1:
        return parts[0]
    if size == 16:
        parts = [half for part in parts for half in _pieces(part, 8)]
    elif size < 4:
        whole, count = unsigned(min(total, 4)), min(total, 4) // size
        groups = [parts[n : n + count] for n in range(0, len(parts), count)]
        parts = [
            reduce(or_, (p.to(whole) << 8 * size * n for n, p in enumerate(g))) for g in groups
        ]
    if len(parts) == 1:
        return parts[0]
    vector = parts[0].repeated(len(parts))
    for n, part in enumerate(parts):
        vector = vector.with_lane(n, part)
    return vector.bits_as(word(total))
