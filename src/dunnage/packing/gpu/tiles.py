"""The GPU's kernel for permutations, in tiles over any number of axes.

A block reads a tile's source runs into shared memory in full words. Each thread then assembles
words of the destination from units, the pieces that stay contiguous, and converts them on their
way out. All offsets come from tables, which the blocks share in L1. So a thread needs few
registers, and enough blocks fit on a multiprocessor to keep the memory busy.

A side is loose if its runs start at addresses that are not aligned to its words.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_

from ...kernel import Kernel, Pointer, Type, Value, Words, i64, u8, u16, u32, unsigned
from ...layout import Run
from ..conversions import converted, word
from .kernels import SECTOR, shifted_down
from .table import Pattern, Record, quotient

# A plan starts with groups of four 32-bit numbers: these three, and three for each axis of tiles.
#   0. The words read and written in a tile, the shift that pads shared memory (or for a loose
#      source, where the table of its words' cells starts), and the number of axes.
#   1. Where four tables start: the source offsets, the destination offsets, the starts of a loose
#      destination's runs, and each unit's cell, which is its offset in shared memory.
#   2. The number of those runs, their bytes, and the magic and shift that divide by their words.
# An axis's first group has its tile count, the magic and shift that divide by it, and its extent.
# The second has the start of its last tile, and the third its two 64-bit strides.
HEADER_GROUPS, AXIS_GROUPS = 3, 3

# Larger tiles leave room for too few blocks, and smaller ones have short runs.
TILE_BYTES = 16 << 10
_READS_AT_ONCE, _WRITES_AT_ONCE = 8, 4
# The aligned words in which a loose destination is written.
LOOSE_WORD = 8
# For a loose destination, the assembler would take so many registers that few blocks fit.
_REGISTERS = 48


def shared_bytes(loose_source: bool) -> int:
    return TILE_BYTES * (12 if loose_source else 9) // 8 + 1024


def permute_tiles(
    k: Kernel,
    words: Words,
    *,
    pattern: Pattern,
    inline: int,
    unit: Run,
    load: tuple[int, int, bool],
    lanes: int,
    held: int,
    ends: int,
    offset: Type,
    lines: bool,
) -> None:
    """`lanes` is the number of units in a word written.

    `load` has a source word's bytes, the source's alignment, and whether it is loose. With `lines`,
    the source is fetched in whole lines. For a loose destination, each thread assembles `held`
    words and puts them back into shared memory, from where the runs are copied. At most `ends`
    bytes of a run lie outside its whole sectors.
    """
    record = Record(k, words, pattern, inline)
    plan = record.head
    reads, writes, pad, axes = _group(plan, 0)
    sources, targets, runs, cells = (record.extra + place for place in _group(plan, 1))
    src, dst = _locate(k, plan, axes, record.block, (record.src, record.dst))
    (size, align, loose), width = load, unit.dst_size
    tile = k.shared(u8, shared_bytes(loose))
    # A loose source is read in the aligned words around its runs, so its cells move with the tile.
    skew = src.address.to(u32) & (size - 1 if loose else 0)

    direct = k.copies_to_shared and size >= 4
    for numbers in _rounds(k, reads, _READS_AT_ONCE // (1 + loose)):
        # Threads past the end look up the last word, so that there are no branches between loads.
        entries = [number.minimum(reads - 1) for number in numbers]
        starts = [src + sources.of(offset)[entry] for entry in entries]
        places = [(number + (number >> pad)) * size for number in numbers]
        if loose:
            starts = [k.pointer(start.address & -size) for start in starts]
            places = [(record.extra + pad).of(u16)[entry].to(u32) + skew for entry in entries]
            places = [place - (place & (size - 1)) for place in places]
        values = [] if direct else [start.load(word(size), size) for start in starts]
        for n, number in enumerate(numbers):
            with k.when(number < reads):
                if direct:
                    k.start_copy(tile + places[n], starts[n], size, whole_line=lines)
                else:
                    (tile + places[n]).store(values[n], size)
    k.barrier()

    def assembled(number: Value) -> tuple[Value, Value]:
        entry, nbytes = number.minimum(writes - 1), unit.src_size
        places = _cells(cells.of(u16) + entry * lanes, lanes)
        parts = [(tile + skew + at).load(word(nbytes), min(nbytes, align)) for at in places]
        return targets.of(offset)[entry], converted(unit, _word_of(parts))

    if held:
        k.limit_registers(_REGISTERS)
        ready = [assembled(k.thread + n * k.threads) for n in range(held)]
        k.barrier()
        for place, value in ready:
            (tile + place).store(value, lanes * width)
        k.barrier()
        return _copy_runs(k, tile, dst, runs.of(offset), _group(plan, 2), width, ends)
    for numbers in _rounds(k, writes, max(1, _WRITES_AT_ONCE // max(1, lanes // 4))):
        ready = list(map(assembled, numbers))
        _store_all(
            k, [(n < writes, dst + at, x) for n, (at, x) in zip(numbers, ready, strict=True)]
        )
    return None


def _copy_runs(
    k: Kernel,
    tile: Pointer,
    dst: Pointer,
    starts: Pointer,
    sizes: Sequence[Value],
    width: int,
    ends: int,
) -> None:
    """Copy runs that lie end to end in the tile: their whole sectors, and then the other units.

    A store to part of a sector is slow, so one instruction writes all of a run's part.
    """
    (runs, length, magic, shift), size = sizes, LOOSE_WORD

    def located(run: Value) -> tuple[Value, Pointer, Value, Value]:
        """A run's place on both sides, its bytes before a sector starts, and in whole sectors."""
        run = run.minimum(runs - 1)
        start = dst + starts[run]
        head = (-start.address.to(u32) & (SECTOR - 1)).minimum(length)
        return run * length, start, head, (length - head) // SECTOR * SECTOR

    words = length // size
    for numbers in _rounds(k, runs * words, _WRITES_AT_ONCE):
        stores = []
        for number in numbers:
            cell, start, head, middle = located(run := quotient(number, magic, shift))
            at = head + (within := (number - run * words) * size)
            first = tile.of(u32) + ((cell + at) >> 2)
            value = shifted_down([first[n] for n in range(size // 4 + 1)], (cell + at) & 3)
            stores.append(((run < runs) & (within < middle), start + at, value))
        _store_all(k, stores)

    units = ends // width
    for numbers in _rounds(k, runs * units, _WRITES_AT_ONCE):
        stores = []
        for number in numbers:
            (cell, start, head, middle), at = located(number // units), k.thread % units * width
            at += (at < head).select(at.like(0), middle)
            value = (tile + (cell + at)).load(word(width), width)
            stores.append(((number < runs * units) & (at < length), start + at, value))
        _store_all(k, stores)


def _store_all(k: Kernel, stores: Sequence[tuple[Value, Pointer, Value]]) -> None:
    for wanted, place, value in stores:
        with k.when(wanted):
            place.store(value, value.type.size)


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
