"""Plans for tiles that go from the source to whole lines of the destination, with no buffer."""

import math
from collections.abc import Iterator
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np

from ...kernel import host_function, host_machine, vector_bytes
from ...layout import DST, SRC, Run, Tile
from . import tiles
from .kernels import LINE
from .lines import MOST_ROWS, fill_lines, fill_runs
from .shuffles import LANE
from .tile_tables import PlanWords, crowded, row_bytes, rows_and_columns

# The lengths that are wanted of a tile's runs, in the source and in the destination.
_ROW_BYTES = 4096
_RUN_ROW_BYTES, _RUN_COLUMN_BYTES = 16 << 10, 1024
# Above this cost, the ends of the runs take longer than going through a buffer.
_MOST_COST = 2.2


class _Tuning(NamedTuple):
    """What suits a processor's memory system, as measured on the standard permutations."""

    column_bytes: tuple[int, ...]
    # The lines that each column gets at a time, by the power of two in the columns' stride.
    lines: dict[int, int]
    # Whether columns that share the cache's sets are better written from a buffer.
    buffers_crowded: bool = True


_ZEN = _Tuning((256, 512, 1024), {64: 1, 128: 1, 256: 2, 512: 2})
_WIDE_ZEN = _ZEN._replace(buffers_crowded=False)
_OTHERS = _Tuning((256, 512), {64: 1, 128: 2, 256: 2, 512: 4})

_Shape = tuple[Tile, list[int], list[int]]


def _memory_tuning() -> _Tuning:
    if not host_machine().cpu.startswith("znver"):
        return _OTHERS
    return _WIDE_ZEN if vector_bytes() == LINE else _ZEN


def _shape(item: Tile, source_axes: int, lengths: tuple[int, int], grain: int) -> _Shape:
    """A tile, its row axes and its column axes.

    The columns come from the `source_axes` axes with the smallest strides in the source.
    """
    order = item.order(SRC)
    tile = item.lengthened(DST, lengths[DST], grain, order[:source_axes])
    rows = [number for number in tile.chain(DST) if tile.axes[number].extent > 1]
    tile = tile.lengthened(SRC, lengths[SRC], grain, rows + order[source_axes:])
    columns = takewhile(lambda n: n not in rows and tile.axes[n].extent > 1, tile.chain(SRC))
    return tile, rows, list(columns)


def _joins(tile: Tile, rows: list[int], columns: list[int]) -> bool:
    """Whether each column ends where the next starts, and can reach back to the one before."""
    rising = all(tile.axes[number].strides[SRC] > 0 for number in rows + columns)
    return rising and tile.axes[columns[0]].strides[DST] == tile.length(rows) * tile.sizes[DST]


def _costs(item: Tile, tuning: _Tuning) -> Iterator[tuple[float, _Shape]]:
    """The tiles whose columns are all aligned alike, with their times relative to a plain copy."""
    height = LINE // item.sizes[DST]
    for source_axes, length in product(range(1, len(item.axes)), tuning.column_bytes):
        tile, rows, columns = shape = _shape(item, source_axes, (_ROW_BYTES, length), LINE)
        run = tile.length(columns) * tile.sizes[SRC]
        alike = not math.gcd(*(tile.axes[number].strides[DST] for number in columns)) % LINE
        if alike and run >= LINE and height <= tile.length(rows) <= MOST_ROWS:
            row = row_bytes(tile, rows) * (tile.axes[columns[0]].extent if _joins(*shape) else 1)
            ends = 2 * LINE / run + 32 * height / row + height / (4 * tile.length(rows))
            yield tile.overlap * (1 + ends), shape


def plan_lines(item: Tile, unit: Run, streaming: bool) -> PlanWords | None:
    # Within the cache narrow items gain nothing here, and their kernels are slow to compile.
    if not set(item.sizes) <= ({1, 2, 4, 8, 16} if streaming else {4, 8, 16}):
        return None
    tuning = _memory_tuning() if streaming else _OTHERS
    cost, (tile, rows, columns) = min(_costs(item, tuning), default=(math.inf, (item, [], [])))
    if cost > _MOST_COST or (streaming and tuning.buffers_crowded and crowded(tile, columns, DST)):
        return None
    words, (size, out) = rows_and_columns(tile, rows, columns, tile.strides(DST)), tile.sizes
    follows = np.diff(words.tables[tiles.COLUMNS]) == tile.length(rows) * out
    words.tables[tiles.JOINED] = np.pad(follows & _joins(tile, rows, columns), 1).astype(np.int64)
    # Memory is fastest when few rows are read side by side. But if the columns' lines map to only
    # a few memory channels, each column must get several lines at a time.
    lines = tuning.lines[math.gcd(tile.axes[columns[0]].strides[DST], 512)]
    words.numbers[tiles.BAND] = max(LINE, lines * LINE * min(out, 4) // 4) // out
    staged = size < 4 or (streaming and crowded(tile, rows, SRC))
    words.numbers[tiles.FILL] = host_function(
        fill_lines, run=unit, size=size, staged=staged, streams=streaming
    )
    return words


def plan_runs(item: Tile, unit: Run) -> PlanWords | None:
    size = item.sizes[SRC]
    if unit.converts or size < 2 * LANE or math.gcd(size, *item.strides(DST)) % LANE:
        return None
    lengths = (_RUN_ROW_BYTES, max(_RUN_COLUMN_BYTES, 2 * size))
    tile, rows, columns = _shape(item, len(item.axes), lengths, LANE)
    for source_axes in range(len(item.axes) - 1, 0, -1):
        if 2 * tile.length(rows) * size < lengths[DST]:
            tile, rows, columns = _shape(item, source_axes, lengths, LANE)
    if not columns or tile.length(rows) * size < 8 * LINE:
        return None
    words = rows_and_columns(tile, rows, columns, tile.strides(DST))
    words.numbers[tiles.FILL] = host_function(fill_runs, run=unit)
    return words
