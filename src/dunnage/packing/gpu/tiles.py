"""The GPU's kernel for permutations. A block takes one tile, over any number of axes.

It reads the tile's source runs into shared memory in full words. Each thread then puts a word of
the destination together from units, whose places a table gives, and converts it on its way out.
"""

from functools import reduce
from operator import or_

from ...kernel import Int, Kernel, Pointer, Value, Words, i32, i64, u8, u16, u32, unsigned
from ...layout import Run
from ..conversions import converted, word
from .kernels import load_anywhere
from .table import Pattern, Record, quotient

# A plan is groups of four 32-bit numbers: the three below, and then two for each axis of tiles.
#   source:       words, words in a run, and that number's magic and shift
#   destination:  the same
#   the rest:     the start of a run's last word, the units in a run, a shift and a pitch for padding
#   places:       the number of axes, and where the two tables of runs and that of units start
# An axis has its tiles, their magic and shift, its extent; its last start; and its two strides.
HEADER_GROUPS, AXIS_GROUPS = 4, 3

_MOST_LOADS = 16


def piece_bytes(unit: Run, load: int) -> int:
    """A loaded word is kept in pieces of a bank's width, each kind in an array of its own."""
    return min(load, max(4, unit.src_size))


def shared_bytes(tile_bytes: int) -> int:
    return tile_bytes + tile_bytes // 32 + 1280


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
    loose: bool,
    tile_bytes: int,
) -> None:
    """`load` has a source word's bytes and alignment. A `loose` destination's runs are not aligned."""
    record = Record(k, table, owners, shift, slots, pattern)
    plan = k.pointer(record.extra())

    def group(number: Value | int) -> list[Value]:
        numbers = plan.of(u32.vector(4))[number]
        return [numbers.lane(n) for n in range(4)]

    reads, writes, (last_word, run_units, pad, pitch), (axes, *places) = map(group, range(4))
    rest, ends = k.variable(record.block), [k.variable(p.address) for p in (record.src, record.dst)]
    for at in k.range(
        k.constant(HEADER_GROUPS, u32), HEADER_GROUPS + axes * AXIS_GROUPS, AXIS_GROUPS
    ):
        tiles, magic, bits, extent = group(at)
        outer = quotient(rest.value, magic, bits)
        start = ((rest.value - outer * tiles) * extent).minimum(group(at + 1)[0]).to(i64)
        strides, rest.value = plan.of(i64.vector(2))[at + 2], outer
        for side, end in enumerate(ends):
            end.value += start * strides.lane(side)
    src, dst = (k.pointer(end.value) for end in ends)
    src_runs, dst_runs, units = (plan + place for place in places)

    size, piece = load[0], piece_bytes(unit, load[0])
    tile = k.shared(u8, shared_bytes(tile_bytes))
    loads = min(_MOST_LOADS, max(tile_bytes // size // k.threads, 1))
    for first in k.range(k.thread, reads[0], loads * k.threads):
        # Threads past the end move the last word again, which keeps branches from between the loads.
        numbers, values = [first + n * k.threads for n in range(loads)], []
        for number in (number.minimum(reads[0] - 1) for number in numbers):
            run = quotient(number, *reads[2:])
            within = ((number - run * reads[1]) * size).minimum(last_word)
            values.append(load_anywhere(k, src + src_runs.of(i64)[run] + within, *load))
        for number, value in zip(numbers, values, strict=True):
            with k.when(number < reads[0]):
                for n, part in enumerate(_pieces(value, piece)):
                    (tile + (number + (number >> pad) + pitch * n) * piece).store(part, piece)
    k.barrier()

    width = unit.dst_size
    for number in k.range(k.thread, writes[0], k.threads):
        run = quotient(number, *writes[2:])
        first_byte, at = dst + dst_runs.of(i64)[run], ((number - run * writes[1]) * lanes).to(i32)
        if loose:
            at -= ((first_byte.address >> (width.bit_length() - 1)) & (lanes - 1)).to(i32)
        entries = units.of(u16) + ((run * run_units).to(i32) + at)
        cells = [entries[n] for n in range(lanes)] if loose else _entries(entries, lanes)
        parts = [(tile + cell.to(u32)).load(word(unit.src_size), unit.src_size) for cell in cells]
        value, target = converted(unit, _word_of(parts)), first_byte + at * width
        if not loose:
            target.store(value, lanes * width)
            continue
        for whole in k.cases((at >= 0) & (at + lanes <= run_units.to(i32))):
            if whole:
                target.store(value, lanes * width)
                continue
            for n, part in enumerate(_pieces(value, width)):
                with k.when((at + n).to(u32) < run_units):
                    (target + n * width).store(part, width)


def _pieces(value: Value, size: int) -> list[Value]:
    count = value.type.size // size
    if count == 1:
        return [value]
    parts = value.bits_as(unsigned(size).vector(count))
    return [parts.lane(n) for n in range(count)]


def _entries(entries: Pointer, count: int) -> list[Value]:
    size = min(2 * count, 16)
    loaded = [(entries + n).load(word(size), size) for n in range(0, count, size // 2)]
    if count == 1:
        return loaded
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
