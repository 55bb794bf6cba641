"""What all plans of tiles for the CPU are made of."""

from typing import NamedTuple

import numpy as np

from ...layout import DST, SRC, Integers, Tile
from . import tiles
from .kernels import LINE

Tables = dict[int, Integers]


class PlanWords(NamedTuple):
    """A tile and the words of its plan, by index. A word is a number, or points to a table."""

    tile: Tile
    numbers: dict[int, int]
    tables: Tables


def rows_and_columns(
    tile: Tile, rows: list[int], columns: list[int], targets: list[int]
) -> PlanWords:
    """The words for these axes. The columns are put in the source's rising order."""
    sources = tile.offsets(columns, tile.strides(SRC))
    rising = np.argsort(sources, kind="stable")
    numbers = {
        tiles.ITEM_BYTES: tile.sizes[SRC],
        tiles.ROW_COUNT: tile.length(rows),
        tiles.COLUMN_COUNT: tile.length(columns),
    }
    tables = {
        tiles.ROWS: tile.offsets(rows, tile.strides(SRC)) + sources[rising[0]],
        tiles.COLUMNS: tile.offsets(columns, targets)[rising],
        tiles.COLUMN_SOURCES: sources[rising] - sources[rising[0]],
    }
    return PlanWords(tile, numbers, tables)


def row_bytes(tile: Tile, chain: list[int]) -> int:
    """How many contiguous bytes of the destination a run and its next tiles' runs cover.

    That ends at the first axis outside `chain` of which a tile has several turns.
    """
    row = tile.sizes[DST]
    for number in tile.order(DST):
        axis = tile.axes[number]
        if axis.strides[DST] != row or (number not in chain and axis.extent > 1):
            break
        row *= axis.turns
    return row


def crowded(tile: Tile, numbers: list[int], side: int) -> bool:
    """Whether neighbours along these axes fall into the same few sets of the L1 cache."""
    offsets = tile.offsets(numbers, tile.strides(side))[:16]
    return len(offsets) > 4 * len(np.unique(offsets // LINE % 64))
