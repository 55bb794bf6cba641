"""CPU kernels that reorder items in registers."""

import math
from collections.abc import Iterator

from ...kernel import Kernel, Pointer, Type, Value, u8, unsigned
from ...layout import Run
from ..conversions import word
from ..items import move_item
from .kernels import LINE, rows_of
from .table import read_level
from .tiles import Fill

MOST_FIELDS = 8

# Shuffles within this many bytes are cheap at any item size, and wide vectors do several at once.
LANE = 16


def covering(k: Kernel, count: Value, size: int) -> Iterator[Value]:
    """The starts of steps of `size` that cover [0, count). The last may overlap the one before."""
    for start in k.range(0, count, size):
        yield start.minimum(count - size)


def concatenated(parts: list[Value]) -> Value:
    """One vector of several, whose number is a power of two."""
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.lanes)
        parts = [
            first.shuffle(lanes, second)
            for first, second in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _cut(vector: Value, count: int) -> list[Value]:
    return [vector.shuffle(range(n, n + count)) for n in range(0, vector.type.lanes, count)]


def fill_transposed(
    k: Kernel,
    plan: Pointer,
    src: Pointer,
    out: Pointer,
    progress: Pointer,
    *,
    size: int,
    block: tuple[int, int],
    staged: bool,
    streams: Run | None,
) -> None:
    """Transpose a tile in registers, one `block` of (rows, columns) at a time.

    Many rows may not fit in one cache set. With `staged`, a whole line of each is first copied to
    a small buffer.
    """
    fill, (height, width) = Fill(k, plan, src, out, progress, streams), block
    group = LINE // size if staged else width
    stage = k.shared(word(32), 2 * height).of(u8)
    for source, target in fill.planes():
        for row in covering(k, fill.row_count, height):
            starts, end = [source + fill.rows[row + n] for n in range(height)], target + row * size
            for first in covering(k, fill.column_count, group):
                lines = [start + first * size for start in starts]
                if staged:
                    for n in k.range(0, height):
                        line = source + (fill.rows[row + n] + first * size)
                        (stage + n * LINE).store(line.load(word(LINE)))
                    lines = [stage + n * LINE for n in range(height)]
                for column in k.range(0, group, width) if staged else [k.constant(0)]:
                    fill.step()
                    rows = [(line + column * size).load(items_type(size, width)) for line in lines]
                    for m, value in enumerate(transposed(rows, size)):
                        (end + fill.columns[first + column + m]).store(value)


def items_type(size: int, count: int) -> Type:
    return unsigned(min(size, 8)).vector(count * max(size // 8, 1))


def transposed(rows: list[Value], size: int) -> Iterator[Value]:
    if size == LANE:
        yield concatenated(rows)
        return
    height, width = len(rows), rows[0].type.lanes
    halves = 2 if height * size > LANE else 1
    tall = height // halves
    count = min(LANE // size, tall * width)
    vectors = [
        concatenated(
            [r for half in range(0, height, tall) for r in rows[half + n :][: count // width]]
        )
        for n in range(0, tall, count // width)
    ]
    for _ in range(tall.bit_length() - 1):
        vectors = _interleaved(vectors, count)
    for n in range(width):
        vector, at = vectors[n * tall // count], n * tall % count
        yield vector.shuffle([h * count + at + m for h in range(halves) for m in range(tall)])


def _interleaved(vectors: list[Value], count: int) -> list[Value]:
    """The first half of the items interleaved with the second, in each lane of `count` items.

    Doing this log2(rows) times transposes the block.
    """
    total, half = vectors[0].type.lanes, len(vectors) // 2

    def mask(first: int, second: int) -> list[int]:
        pairs = [(second if n % 2 else first) + n // 2 for n in range(count)]
        return [lane + n for lane in range(0, total, count) for n in pairs]

    if not half:
        return [vectors[0].shuffle(mask(0, count // 2))]
    return [
        vectors[n].shuffle(mask(start, total + start), vectors[half + n])
        for n in range(half)
        for start in (0, count // 2)
    ]


def _gathered(vectors: list[Value], items: list[int]) -> Value:
    """One vector of these items, which are numbered through all the vectors.

    Where the vectors have room for more items, each of their parts is treated alike.
    """
    count, total = len(items), vectors[0].type.lanes
    first, *others = sorted({item // count for item in items})
    result, places = vectors[first], [item % count for item in items]
    for number in others or [first]:
        pairs = zip(items, places, strict=True)
        taken = [
            total + item % count if item // count == number else place for item, place in pairs
        ]
        lanes = [part + place for part in range(0, total, count) for place in taken]
        result, places = result.shuffle(lanes, vectors[number]), list(range(count))
    return result


def sieve_group(size: int, vector_bytes: int) -> int:
    """The fewest items that fill whole vectors."""
    return vector_bytes // math.gcd(size, vector_bytes)


def sieve_items(
    k: Kernel, record: Pointer, src: Pointer, dst: Pointer, *, run: Run, stride: int
) -> None:
    """Gather items that lie `stride` apart, forwards or backwards, into one contiguous run."""
    turns, size = read_level(k, record, 0).turns, run.src_size
    lane, group = math.gcd(size, stride, 8), sieve_group(size, k.vector_bytes)
    vector = unsigned(lane).vector(k.vector_bytes // lane)
    # The bytes loaded reach from a group's first item up to the next group's first.
    low, span = (0, group * stride) if stride > 0 else (group * stride + size, -group * stride)
    starts = [min(at, span - vector.size) for at in range(0, span, vector.size)]

    def lane_at(byte: int) -> int:
        number = (byte - low) // vector.size
        return number * vector.lanes + (byte - low - starts[number]) // lane

    wanted = [lane_at(n * stride + byte) for n in range(group) for byte in range(0, size, lane)]
    for source, target in rows_of(k, record, src, dst):
        # The last item goes alone, since a group's loads would reach past it.
        for at in covering(k, turns - 1, group):
            loaded = [(source + (at * stride + low + start)).load(vector) for start in starts]
            for n in range(0, len(wanted), vector.lanes):
                value = _gathered(loaded, wanted[n : n + vector.lanes])
                (target + (at * size + n * lane)).store(value.swap_bytes(run.src.size))
        move_item(k, (run,), source + (turns - 1) * stride, target + (turns - 1) * size)


def field_count(size: int, vector_bytes: int) -> int:
    """The records that are split or joined at once."""
    return (vector_bytes if size >= 4 else min(vector_bytes, 2 * LANE)) // size


def _field_shape(k: Kernel, size: int) -> tuple[int, int]:
    """The records in one step, and in one part of a vector that is shuffled by itself."""
    count = field_count(size, k.vector_bytes)
    return count, count if size >= 4 else LANE // size


def fill_split(
    k: Kernel,
    plan: Pointer,
    src: Pointer,
    out: Pointer,
    progress: Pointer,
    *,
    size: int,
    fields: int,
    streams: Run | None,
) -> None:
    """AoS to SoA: the rows are one run of records of a few `fields`."""
    fill, (count, part) = Fill(k, plan, src, out, progress, streams), _field_shape(k, size)
    for source, target in fill.planes():
        first, ends = source + fill.rows[0], [target + fill.columns[n] for n in range(fields)]
        for at in covering(k, fill.row_count, count):
            fill.step()
            records = (first + at * (fields * size)).of(unsigned(size).vector(part))
            loaded = [
                concatenated(
                    [
                        (records + m).load(records.type)
                        for m in range(n, count // part * fields, fields)
                    ]
                )
                for n in range(fields)
            ]
            for field, end in enumerate(ends):
                (end + at * size).store(
                    _gathered(loaded, [n * fields + field for n in range(part)])
                )


def fill_joined(
    k: Kernel,
    plan: Pointer,
    src: Pointer,
    out: Pointer,
    progress: Pointer,
    *,
    size: int,
    fields: int,
    streams: Run | None,
) -> None:
    """SoA to AoS: the columns are one run of records of a few `fields`."""
    fill, (count, part) = Fill(k, plan, src, out, progress, streams), _field_shape(k, size)
    for source, target in fill.planes():
        starts = [source + fill.rows[n] for n in range(fields)]
        for at in covering(k, fill.column_count, count):
            fill.step()
            loaded = [(start + at * size).load(unsigned(size).vector(count)) for start in starts]
            records = (target + at * (fields * size)).of(unsigned(size).vector(part))
            for m in range(fields):
                wanted = [n % fields * part + n // fields for n in range(m * part, (m + 1) * part)]
                for half, piece in enumerate(_cut(_gathered(loaded, wanted), part)):
                    (records + (half * fields + m)).store(piece)
