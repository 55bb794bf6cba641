"""CPU kernels that reorder items in registers.

In a transpose, the inner level is contiguous in the destination and the next one in the source.
"""

import math
from collections.abc import Iterator
from itertools import accumulate

from ..kernel import Kernel, Pointer, Type, Value, unsigned
from ..layout import Run
from .host_kernels import LINE, rows_of
from .host_table import read_level
from .items import move_item

# The rows of the source that are read side by side, and how far ahead each is prefetched.
_PANEL = 32
_AHEAD = 256


def tile_edge(size: int) -> int:
    """The items along each side of a tile: a cache line of them, if the registers allow."""
    return min(LINE // size, 16)


def _vector(run: Run, items: int) -> tuple[Type, int]:
    """The type that holds so many items, and the lanes that each item takes."""
    lanes = max(run.src_size // 8, 1)
    return unsigned(min(run.src_size, 8)).vector(items * lanes), lanes


def _pick(first: Value, second: Value, items: list[int], lanes: int) -> Value:
    return first.shuffle([item * lanes + lane for item in items for lane in range(lanes)], second)


def _covering(k: Kernel, count: Value, size: int) -> Iterator[Value]:
    """The starts of steps of `size` that cover [0, count). The last may overlap the one before."""
    for start in k.range(0, count, size):
        yield start.minimum(count - size)


def transpose_tiles(
    k: Kernel, record: Pointer, src: Pointer, dst: Pointer, *, run: Run, streaming: bool
) -> None:
    """Both levels are at least a tile long."""
    across, along = read_level(k, record, 0), read_level(k, record, 1)
    size = run.src_size
    edge = tile_edge(size)
    width = min(edge, k.vector_bytes // size)
    vector, lanes = _vector(run, width)
    # Where all rows of the destination are aligned alike, tiles can write whole cache lines.
    in_step = (along.dst.stride & (LINE - 1) == 0) & (dst.address & (size - 1) == 0)
    skew = in_step.select(dst.address & (edge * size - 1), 0) // size

    def strip(source: Pointer, target: Pointer, whole_lines: Value) -> None:
        """One vector's width of a tile. Each line of the destination is written in one go."""
        rows = [row.load(vector) for row in _lines(source, across.src.stride, edge)]
        squares = [_transposed(rows[n : n + width], lanes) for n in range(0, edge, width)]
        lines = [[square[n].swap_bytes(run.src.size) for square in squares] for n in range(width)]
        for aligned in k.cases(whole_lines) if streaming else [False]:
            for line, parts in zip(_lines(target, along.dst.stride, width), lines, strict=True):
                for n, part in enumerate(parts):
                    align = vector.size if aligned else 1
                    (line + n * vector.size).store(part, align, streaming=aligned)
                if streaming and not aligned:
                    (line + along.dst.stride * (2 * edge)).prefetch()

    for panel in k.range(-skew, across.turns, _PANEL):
        for b in _covering(k, along.turns, edge):
            for wanted in k.range(panel, (panel + _PANEL).minimum(across.turns), edge):
                a = wanted.maximum(0).minimum(across.turns - edge)
                source = src + (a * across.src.stride + b * size)
                target = dst + (b * along.dst.stride + a * size)
                for row in _lines(source, across.src.stride, edge):
                    (row + _AHEAD).prefetch()
                for column in k.range(0, edge, width):
                    strip(
                        source + column * size,
                        target + column * along.dst.stride,
                        in_step & (a == wanted),
                    )


def _lines(first: Pointer, stride: Value, count: int) -> list[Pointer]:
    return list(accumulate([stride] * (count - 1), Pointer.__add__, initial=first))


def _transposed(rows: list[Value], lanes: int) -> list[Value]:
    """Riffle the upper rows with the lower ones. After log2(edge) riffles, rows are columns."""
    edge = len(rows)
    riffle = [n // 2 + n % 2 * edge for n in range(2 * edge)]
    halves = (riffle[:edge], riffle[edge:])
    for _ in range(edge.bit_length() - 1):
        rows = [
            _pick(rows[n // 2], rows[(n + edge) // 2], halves[n % 2], lanes) for n in range(edge)
        ]
    return rows


def _gathered(vectors: list[Value], items: list[int], lanes: int) -> Value:
    """One vector of these items, which are numbered through all the vectors."""
    count = len(items)
    first, *others = sorted({item // count for item in items})
    result, places = vectors[first], [item % count for item in items]
    for number in others or [first]:
        pairs = zip(items, places, strict=True)
        taken = [
            count + item % count if item // count == number else place for item, place in pairs
        ]
        result, places = _pick(result, vectors[number], taken, lanes), list(range(count))
    return result


def sieve_group(size: int, vector_bytes: int) -> int:
    """The fewest items that fill whole vectors."""
    return vector_bytes // math.gcd(size, vector_bytes)


def sieve_items(
    k: Kernel, record: Pointer, src: Pointer, dst: Pointer, *, run: Run, stride: int
) -> None:
    """The inner level goes from items `stride` apart, forwards or backwards, to one run."""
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
        # So the last item goes alone: nothing need lie beyond it.
        for at in _covering(k, turns - 1, group):
            loaded = [(source + (at * stride + low + start)).load(vector) for start in starts]
            for n in range(0, len(wanted), vector.lanes):
                value = _gathered(loaded, wanted[n : n + vector.lanes], 1)
                (target + (at * size + n * lane)).store(value.swap_bytes(run.src.size))
        move_item(k, (run,), source + (turns - 1) * stride, target + (turns - 1) * size)


def split_fields(
    k: Kernel, record: Pointer, src: Pointer, dst: Pointer, *, run: Run, fields: int
) -> None:
    """AoS to SoA: the source is one run of records of a few `fields`."""
    records, planes = read_level(k, record, 0), read_level(k, record, 1)
    size = run.src_size
    count = k.vector_bytes // size
    vector, lanes = _vector(run, count)
    for at in _covering(k, records.turns, count):
        source = src + at * (fields * size)
        loaded = [(source + n * vector.size).load(vector) for n in range(fields)]
        for field in range(fields):
            value = _gathered(loaded, [n * fields + field for n in range(count)], lanes)
            (dst + (planes.dst.stride * field + at * size)).store(value.swap_bytes(run.src.size))


def join_fields(
    k: Kernel, record: Pointer, src: Pointer, dst: Pointer, *, run: Run, fields: int
) -> None:
    """SoA to AoS: the destination is one run of records of a few `fields`."""
    planes, records = read_level(k, record, 0), read_level(k, record, 1)
    size = run.src_size
    count = k.vector_bytes // size
    vector, lanes = _vector(run, count)
    for at in _covering(k, records.turns, count):
        loaded = [(src + (planes.src.stride * n + at * size)).load(vector) for n in range(fields)]
        target = dst + at * (fields * size)
        for part in range(fields):
            wanted = range(part * count, (part + 1) * count)
            value = _gathered(loaded, [n % fields * count + n // fields for n in wanted], lanes)
            (target + part * vector.size).store(value.swap_bytes(run.src.size))
