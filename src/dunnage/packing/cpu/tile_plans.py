"""Planning a permutation for the CPU: the quickest kind of tile that suits it."""

import array
import math
from typing import NamedTuple

import numpy as np

from ...layout import DST, SRC, Level, Move, Step, one_item_tile
from . import tiles
from .buffer_plans import plan_buffers
from .kernels import LINE
from .line_plans import plan_lines, plan_runs
from .table import ONCE

_LEAST_ITEMS = 1024
# The longest items that gain from tiles: within the cache, and beyond it.
_LONGEST_ITEM = (32, 4096)


class TilePlan(NamedTuple):
    """A move whose inner level counts tiles, and the address of their plan, which `keep` owns."""

    move: Move
    nbytes: int
    address: int
    keep: object


def plan_tiles(move: Move, streaming: bool) -> TilePlan | None:
    """None, unless the move is a permutation of whole runs into a dense enough destination."""
    run = move.item[0]
    strided = [level for level in move.levels if level.strided]
    if len(move.item) > 1 or run.combines or not run.dst.size or len(strided) < 2:
        return None
    sizes, inner = (run.src_size, run.dst_size), strided[-1]
    closest = min(strided, key=lambda level: abs(level.src.stride) or math.inf)
    if (
        closest is inner
        or not inner.src.stride
        or inner.dst.stride != sizes[DST]
        or abs(closest.src.stride) > max(sizes[SRC], LINE - 1)
        or sizes[SRC] > _LONGEST_ITEM[streaming]
        or math.prod(level.turns for level in strided) * max(1, sizes[SRC] // 16) < _LEAST_ITEMS
    ):
        return None
    item, unit = one_item_tile(strided, sizes), run._replace(length=1)
    # A line operation has room for offsets of up to a terabyte.
    reach = max(
        sum(axis.turns * abs(axis.strides[side]) for axis in item.axes) for side in (SRC, DST)
    )
    streaming = streaming and not math.gcd(*item.strides(DST)) % run.dst.size and reach < 1 << 40
    words = plan_lines(item, unit, streaming)
    if streaming:
        words = words or plan_runs(item, unit)
    words = words or plan_buffers(item, unit, streaming)
    if words is None:
        return None
    tile, numbers, tables = words
    cut = sorted((axis for axis in tile.axes if axis.tiles > 1), key=lambda a: a.strides[DST])
    tables[tiles.AXES] = np.array(
        [[a.tiles, a.extent, a.turns - a.extent, *a.strides] for a in cut]
    )
    numbers |= {tiles.AXIS_COUNT: len(cut), **{at: t.ctypes.data for at, t in tables.items()}}
    plan = array.array("q", [numbers.get(place, 0) for place in range(tiles.PLAN_WORDS)])
    counting = Level(tile.tiles, Step(0), Step(0))
    listed = (level for level in move.levels if not level.strided)
    return TilePlan(
        move._replace(levels=(*listed, ONCE, counting)),
        move.nbytes,
        plan.buffer_info()[0],
        (plan, tables),
    )
