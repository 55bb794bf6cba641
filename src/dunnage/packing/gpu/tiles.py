"""The GPU's kernel for permutations, in tiles over any number of axes.

A block reads a tile's source runs into shared memory in full words. Each thread then puts words of
the destination together from units, and converts them on their way out. Tables say where all these
lie. A thread keeps its entries in registers for several tiles, and loads one as it writes the last.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from ...kernel import Int, Kernel, Pointer, Type, Value, Words, i32, i64, u8, u16, u32, unsigned
from ...layout import Run
from ..conversions import converted, word
from .kernels import load_anywhere
from .table import Pattern, Record, quotient

# A plan is groups of four 32-bit numbers: these three, and then three for each axis of tiles.
#   counts:   words read and written in a tile, tiles, and blocks
#   padding:  its shift and its pitch, the units in a run of the destination, and the axes
#   places:   of the tables of the source's offsets, the destination's, its units, and their cells
# An axis has its tiles, their magic and shift, and its extent; its last start; and two strides.
HEADER_GROUPS, AXIS_GROUPS = 3, 3

MOST_TILES_A_BLOCK = 16


def piece_bytes(unit: Run, load: int) -> int:
    """A loaded word is kept in pieces of a bank's width, each kind in an array of its own."""
    return min(load, max(4, unit.src_size))


def permute_tiles(
    k: Kernel,
    table: Pointer,
    owners: Pointer,
    shift: Int,
    slots: Words,
    *,
    pattern: Pattern,
    unit: Run,
    load: tuple[int, int],
    lanes: int,
    rounds: tuple[int, int],
    loose: bool,
    offset: Type,
) -> None:
    """`load` has a source word's bytes and alignment, and `lanes` the units in a word written.

    Each thread reads and writes so many `rounds` of words. A `loose` destination is not aligned.
    """
    record = Record(k, table, owners, shift, slots, pattern)
    plan = k.pointer(record.extra())
    (reads, writes, tiles, blocks), (pad, pitch, run_units, axes) = (
        _group(plan, n) for n in (0, 1)
    )
    sources, targets, units, cells = (plan + place for place in _group(plan, 2))
    count = (tiles - record.block + blocks - 1) // blocks
    ends = k.shared(i64, 2 * MOST_TILES_A_BLOCK)
    with k.when(k.thread < count):
        number = record.block + k.thread * blocks
        for side, end in enumerate(_locate(k, plan, axes, number, (record.src, record.dst))):
            ends[2 * k.thread + side] = end

    (size, align), piece, width = load, piece_bytes(unit, load[0]), unit.dst_size
    tile = k.shared(u8, rounds[0] * k.threads * size * 33 // 32 + 1280)
    # Threads past the end read the last word again, which keeps branches from between the loads.
    reading, writing = ([k.thread + n * k.threads for n in range(each)] for each in rounds)
    starts = [sources.of(offset)[number.minimum(reads - 1)] for number in reading]
    places = [number.minimum(writes - 1) for number in writing if not loose]
    held = [(targets.of(offset)[at], _cells(cells.of(u16) + at * lanes, lanes)) for at in places]
    k.barrier()

    def loads(turn: Value) -> list[Value]:
        src = k.pointer(ends[2 * turn])
        return [load_anywhere(k, src + start, size, align) for start in starts]

    def gathered(places: Sequence[Value]) -> Value:
        parts = [(tile + place).load(word(unit.src_size), unit.src_size) for place in places]
        return converted(unit, _word_of(parts))

    values = [k.variable(value) for value in loads(k.constant(0, u32))]
    for turn in k.range(k.constant(0, u32), count):
        for number, value in zip(reading, values, strict=True):
            with k.when(number < reads):
                for n, part in enumerate(_pieces(value.value, piece)):
                    (tile + (number + (number >> pad) + pitch * n) * piece).store(part, piece)
        k.barrier()
        with k.when(turn + 1 < count):
            for value, loaded in zip(values, loads(turn + 1), strict=True):
                value.value = loaded
        dst = k.pointer(ends[2 * turn + 1])
        for number, (start, pairs) in zip(writing, held, strict=False):
            with k.when(number < writes):
                halves = [half for pair in pairs for half in (pair & 0xFFFF, pair >> 16)]
                (dst + start).store(gathered(halves[:lanes]), lanes * width)
        for number in k.range(k.thread, writes, k.threads) if loose else []:
            # The word starts at the aligned address before its place, and may stick out of its run.
            target, entry = dst + targets.of(offset)[number], units.of(u32)[number]
            back = (target.address.to(u32) // width & (lanes - 1)).to(i32)
            at, first = (
                (entry >> 16).to(i32) - back,
                cells.of(u16) + ((entry & 0xFFFF).to(i32) - back),
            )
            whole = gathered([first[n].to(u32) for n in range(lanes)])
            _store_within(k, whole, target + -back * width, at, run_units, width)
        k.barrier()


def _group(plan: Pointer, number: Value | int) -> list[Value]:
    numbers = plan.of(u32.vector(4))[number]
    return [numbers.lane(n) for n in range(4)]


def _locate(
    k: Kernel, plan: Pointer, axes: Value, number: Value, origins: Sequence[Pointer]
) -> list[Value]:
    """Where a tile starts on both sides."""
    rest, ends = k.variable(number), [k.variable(origin.address) for origin in origins]
    for axis in k.range(k.constant(0, u32), axes):
        at = HEADER_GROUPS + axis * AXIS_GROUPS
        tiles, magic, shift, extent = _group(plan, at)
        outer = quotient(rest.value, magic, shift)
        start = ((rest.value - outer * tiles) * extent).minimum(_group(plan, at + 1)[0]).to(i64)
        strides, rest.value = plan.of(i64.vector(2))[at + 2], outer
        for side, end in enumerate(ends):
            end.value += start * strides.lane(side)
    return [end.value for end in ends]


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
    """Places in shared memory, two to a register."""
    size = min(2 * count, 16)
    loaded = [(cells + n).load(word(size), size) for n in range(0, count, size // 2)]
    return [loaded[0].to(u32)] if count == 1 else [p for value in loaded for p in _pieces(value, 4)]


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
