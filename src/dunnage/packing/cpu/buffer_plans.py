"""Plans for tiles of any shape. They go through a buffer if the move streams or converts."""

from itertools import product
from typing import NamedTuple

import numpy as np

from ...kernel import host_function, vector_bytes
from ...layout import DST, SRC, Integers, Run, Tile, grow_tile
from . import tiles
from .kernels import LINE
from .shuffles import LANE, MOST_FIELDS, field_count, fill_joined, fill_split, fill_transposed
from .tile_tables import PlanWords, crowded, row_bytes, rows_and_columns

_TILE_BYTES, _LARGE_TILE_BYTES = 32 << 10, 128 << 10
# The proportions of the source's runs and the destination's that are tried.
_SHAPES = ((4, 1), (1, 1), (1, 4))
_LINES_AHEAD, _LEAST_RUN = 128, 16


class _Fill(NamedTuple):
    kernel: int
    rows: list[int]
    columns: list[int]
    # Its steps in one plane, and the rows that it reads side by side.
    steps: int
    height: int


def plan_buffers(item: Tile, unit: Run, streaming: bool) -> PlanWords | None:
    # The runs of a large tile may be too many for the buffer. Then a smaller one is tried.
    for large in (_LARGE_TILE_BYTES, _LARGE_TILE_BYTES // 2) * streaming + (0,):
        shapes = product((_TILE_BYTES, large) if large else (_TILE_BYTES,), _SHAPES)
        candidates = (grow_tile(item, n // item.sizes[SRC], shape, LINE) for n, shape in shapes)
        if words := _buffered(min(candidates, key=_tile_cost), unit, large > 0):
            return words
    return None


def _buffered(tile: Tile, unit: Run, streaming: bool) -> PlanWords | None:
    """None if the tile's runs are too short for a buffer, or too many."""
    streams = unit if streaming and tile.run_bytes(DST) >= LINE else None
    buffered = streams is not None or unit != Run(0, 0, 1)
    if buffered and tile.run_bytes(DST) < _LEAST_RUN:
        return None
    words = _plan(tile, buffered, streams)
    if 2 * words.numbers[tiles.BUFFER] + words.numbers[tiles.CARRY] > tiles.BUFFER_BYTES:
        return None
    if buffered:
        drain = tiles.drain_rest if streams else tiles.drain_cached
        words.numbers[tiles.DRAIN] = host_function(drain, run=unit)
    return words


def _tile_cost(tile: Tile) -> float:
    """A tile's rough time relative to a plain copy. Short runs and a large buffer add to it."""
    ends = [
        (256 if crowded(tile, tile.others(DST, tile.chain(side)), side) else usual)
        / tile.run_bytes(side)
        for side, usual in ((SRC, 48), (DST, 24))
    ]
    cost = sum(ends) + 160 / row_bytes(tile, tile.chain(DST)) + 4 * (tile.run_bytes(DST) < LINE)
    return tile.overlap * (1 + cost + tile.items * tile.sizes[SRC] / 400_000)


def _axis_splits(tile: Tile) -> list[tuple[list[int], list[int]]]:
    """The ways to take rows from the destination run's axes, and columns from the source run's."""
    chains = (tile.chain(SRC), tile.chain(DST))
    return [
        (chains[DST][:m], chains[SRC][:n])
        for m, n in product(range(1, len(chains[DST]) + 1), range(1, len(chains[SRC]) + 1))
        if not set(chains[DST][:m]) & set(chains[SRC][:n])
    ]


def _plan(tile: Tile, buffered: bool, streams: Run | None) -> PlanWords:
    size, chain, sources = tile.sizes[SRC], tile.chain(DST), tile.strides(SRC)
    runs, carry = tile.run_starts(DST), tiles.carry_bytes(streams) if streams else 0
    pitch = tile.length(chain) * size + carry
    # An odd number of lines, so that the runs do not share the sets of a cache.
    pitch = (-(-pitch // LINE) | 1) * LINE if pitch >= LINE else pitch
    targets, stride = tile.strides(DST), size
    for group in (chain, tile.others(DST, chain)) if buffered else ():
        for number in group:
            targets[number], stride = stride, stride * tile.axes[number].extent
        stride = pitch
    fill = _choose_fill(tile, targets, streams)
    planes = tile.others(SRC, fill.rows, fill.columns)
    starts = np.column_stack([tile.offsets(planes, strides) for strides in (sources, targets)])
    words = rows_and_columns(tile, fill.rows, fill.columns, targets)
    _, numbers, tables = words
    tables |= {tiles.PLANES: starts, tiles.RUNS: np.pad(runs, (0, tiles.RUNS_AHEAD), "edge")}
    numbers |= {
        tiles.FILL: fill.kernel,
        tiles.CARRY: carry,
        tiles.BUFFER: buffered * -(-pitch * len(runs) // LINE) * LINE,
        tiles.PLANE_COUNT: len(starts),
        tiles.RUN_COUNT: len(runs),
        tiles.RUN_BYTES: tile.run_bytes(DST),
        tiles.PITCH: pitch,
    }
    if streams:
        lines = _lines(
            starts[:, SRC], tables[tiles.ROWS], tables[tiles.COLUMN_SOURCES], size, fill.height
        )
        line_ops, onward = _line_ops(lines, runs, tile.run_bytes(DST), pitch, streams)
        tables[tiles.LINE_OPS], start = line_ops, line_ops.ctypes.data
        numbers[tiles.LINE_OPS_END] = start + line_ops.nbytes
        numbers[tiles.LINE_OPS_ONWARD] = start + line_ops[:onward].nbytes
        numbers[tiles.LINE_OP_PACE] = (line_ops.nbytes << tiles.PACE_BITS) // (
            fill.steps * len(starts)
        )
    return words


def _lines(planes: Integers, rows: Integers, columns: Integers, size: int, height: int) -> Integers:
    """Offsets to prefetch: one in each cache line of a tile's source, at any alignment.

    They come in the order of use, a line of each of several rows in turn. That is also the order
    in which memory is fastest.
    """
    ends = np.add.outer(columns, [*range(0, size, LINE), size - 1]).ravel()
    within = np.append(ends[np.unique(ends // LINE, return_index=True)[1]], ends[-1])
    # Rows that fall into the same cache sets are better prefetched several lines at a time.
    step = 8 if len(np.unique(rows[:16] // LINE % 64)) < min(4, len(rows) // 4) else 1
    row, line = np.indices((len(rows), len(within))).reshape(2, -1)
    turns = np.lexsort((line, row, line // step, row // height))
    used = np.add.outer(planes, (rows[row] + within[line])[turns]).ravel()
    # Keep the first offset in each line, as it lies if the tile is aligned, and each run's end.
    firsts = np.unique(used // LINE, return_index=True)[1]
    order = np.argsort(used)
    lasts = order[np.append(np.diff(used[order]) > LINE, True)]
    kept: Integers = used[np.union1d(firsts, lasts)]
    return kept


def _line_ops(
    lines: Integers, runs: Integers, size: int, pitch: int, run: Run
) -> tuple[Integers, int]:
    """A tile's line operations, and the index of the first that prefetches from the next tile."""
    places = np.arange(0, size, LINE)
    count = max(len(lines), len(runs) * len(places))
    ahead = min(_LINES_AHEAD, len(lines))
    line_ops = np.zeros((count, 2), np.int64)
    prefetched = np.roll(lines, -ahead)[np.arange(count) * len(lines) // count]
    line_ops[:, 0] = prefetched << tiles.LOW_BITS
    # An operation that only prefetches gets an offset beyond the end of any run.
    line_ops[:, 1] = (1 << tiles.LOW_BITS) - 1
    writing = np.arange(len(runs) * len(places)) * count // (len(runs) * len(places))
    buffered = places // run.dst.size * run.src.size
    line_ops[writing, 0] |= np.add.outer(np.arange(len(runs)) * pitch, buffered).ravel()
    line_ops[writing, 1] = ((np.add.outer(runs, places) << tiles.LOW_BITS) | places).ravel()
    return line_ops, (len(lines) - ahead) * count // len(lines)


def _choose_fill(tile: Tile, targets: list[int], streams: Run | None) -> _Fill:
    """The fastest split of the tile's axes into rows and columns, and the kernel for it."""
    size, ways = tile.sizes[SRC], _axis_splits(tile)
    if size in (1, 2, 4, 8, LANE) and ways:
        for rows, columns in reversed(ways) if size < LANE else ():
            if (fill := _fields(tile, targets, rows, columns, streams)) is not None:
                return fill
        rows, columns = min(ways, key=lambda way: _transpose_cost(size, *map(tile.length, way)))
        height, width = _block(size, tile.length(rows), tile.length(columns))
        if height > 1 and (width > 1 or size == LANE):
            length, line = tile.length(columns), LINE // size
            staged = (
                (height > 8 or crowded(tile, rows, SRC))
                and -length % line <= length // 8
                and length >= line
            )
            structure = {
                "size": size,
                "block": (height, width),
                "staged": staged,
                "streams": streams,
            }
            blocks = -(-length // line) * line // width if staged else -(-length // width)
            steps = -(-tile.length(rows) // height) * blocks
            return _Fill(
                host_function(fill_transposed, **structure), rows, columns, steps, max(height, 16)
            )
    rows = tile.chain(DST)[:1]
    columns, width = tile.others(SRC, rows), min(1 << (size.bit_length() - 1), 32)
    while len(columns) > 1 and tile.length(columns[:-1]) >= 16:
        columns.pop()
    kernel = host_function(tiles.fill_items, width=width, exact=width == size, streams=streams)
    group = tiles.items_per_step(width)
    return _Fill(kernel, rows, columns, tile.length(rows) * -(-tile.length(columns) // group), 4)


def _block(size: int, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns that are transposed in registers at once."""
    column = LINE if size == LANE else min(vector_bytes(), 2 * LANE)
    height, width = min(rows, column // size), min(columns, LANE // size)
    return 1 << (height.bit_length() - 1), 1 << (width.bit_length() - 1)


def _transpose_cost(size: int, rows: int, columns: int) -> float:
    """The loads and stores per item, plus a little for starting each loop."""
    height, width = _block(size, rows, columns)
    strips, blocks = -(-rows // height), -(-columns // width)
    return (strips * (blocks * (height + 2 * width) + height + 4) + 16) / (rows * columns)


def _fields(
    tile: Tile, targets: list[int], rows: list[int], columns: list[int], streams: Run | None
) -> _Fill | None:
    """Where one side is a run of records of a few fields, whole vectors can be shuffled."""
    size, count = tile.sizes[SRC], field_count(tile.sizes[SRC], vector_bytes())
    for function, fields, records, strides in (
        (fill_split, columns, rows, tile.strides(SRC)),
        (fill_joined, rows, columns, targets),
    ):
        width, length = tile.length(fields), tile.length(records)
        if 1 < width <= MOST_FIELDS and width * size <= 40 and length >= count:
            rising = all(tile.strides(SRC)[number] > 0 for number in records)
            dense = np.array_equal(tile.offsets(records, strides), np.arange(length) * width * size)
            if rising and dense:
                kernel = host_function(function, size=size, fields=width, streams=streams)
                return _Fill(kernel, rows, columns, -(-length // count), 16)
    return None
