"""Neighbour lists: for each sorted target, the sorted bodies that were within reach of it.

Each list has room for `width` entries, and is padded with the target's own index. On a GPU, the
lists of a warp are interleaved 16 bytes at a time. A target with far more neighbours than average
has no list.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernel import (
    Int,
    Kernel,
    Pointer,
    Processor,
    Type,
    Value,
    Words,
    i32,
    i64,
    u8,
    u32,
    unsigned,
)
from ..reducing import Reduction, report
from ..rows import new_rows, real_type
from ..tiles.kernels import WARP
from .grid import CellLayout, Cells
from .sorting import SortedBodies

# Entries that may be read or written beyond a list's last.
SPARE = 16
# How many candidates the CPU looks at together, and how many bodies a GPU's thread loads at once.
_LANES, GPU_AHEAD = 8, 4
# A list may be four times as long as the mean, within these bounds.
_LEAST_LIMIT, _MOST_LIMIT = 64, 1024


def list_of(k: Kernel, lists: Pointer, target: Value, width: Value) -> tuple[Pointer, int]:
    """The address of a target's list, and the stride by which to multiply an entry's index."""
    if k.threads == 1:
        return lists.of(i32) + target * (width + SPARE), 1
    return lists.of(i32) + (target & -WARP) * (width + SPARE) + target % WARP * GPU_AHEAD, WARP


@cache
def _lanes_set() -> NDArray[Any]:
    """For each mask, the indices of the lanes that are set, in rising order."""
    unset = 1 - (np.arange(1 << _LANES)[:, None] >> np.arange(_LANES) & 1)
    return np.argsort(unset, 1, kind="stable").astype(np.uint8)


def search(
    k: Kernel,
    positions: Pointer,
    pitch: Int,
    count: Int,
    targets: Int,
    starts: Pointer,
    order: Pointer,
    tags: Pointer,
    lists: Pointer,
    width: Int,
    counts: Pointer,
    lanes_set: Pointer,
    words: Words,
    *,
    real: Type,
    layout: CellLayout,
) -> None:
    cells, lanes = Cells(k, words, layout), _LANES if k.threads == 1 else GPU_AHEAD
    rows = [positions.of(real) + n * pitch for n in range(len(layout.periodic))]
    reach, room = cells.reach.to(real), width.to(i32)

    def append(number: Value) -> None:
        group.value = group.value.shuffle([1, 2, 3, 3]).with_lane(3, number)
        with k.when(found.value & 3 == 3):
            (entries + (found.value - 3).minimum(room) * stride).store(group.value, 16)
        found.value += 1

    for target in k.parallel(count):
        found, (entries, stride) = k.variable(0, i32), list_of(k, lists, target, width)
        own, place = target.to(i32), [row[target] for row in rows]
        # A GPU stores four entries at once, since each thread's store is a separate transaction.
        group = k.variable(own.repeated(GPU_AHEAD))
        with k.when(order.of(i32)[target] < targets.to(i32)):
            for run in cells.runs(starts.of(i32), place):
                beside = place if layout.narrow else list(map(Value.__add__, place, run.shifts))
                for at in k.range(run.start, run.stop, lanes):
                    squared = k.constant(0, real.vector(lanes))
                    for axis, (row, x) in enumerate(zip(rows, beside, strict=True)):
                        d = (row + at).load(squared.type, real.size) - x
                        d = cells.nearest(d, axis) if layout.narrow else d
                        squared = d.multiply_add(d, squared)
                    numbers = k.lane_numbers(lanes) + at
                    near = (squared <= reach * reach) & (numbers != own) & (numbers < run.stop)
                    near &= (tags.of(i32) + at).load(numbers.type, 4) == run.tag
                    if k.threads > 1:
                        for lane in range(lanes):
                            with k.when(near.lane(lane)):
                                append(at + lane)
                        continue
                    mask = near.bits_as(unsigned(1)).to(u32)
                    chosen = (lanes_set + mask * lanes).load(u8.vector(lanes)).to(i32) + at
                    (entries + found.value.minimum(room)).store(chosen, 4)
                    found.value += mask.count_ones().to(i32)
        counts.of(i32)[target] = found.value
        if k.threads == 1:
            (entries + found.value.minimum(room)).store(own.repeated(SPARE), 4)
        for _ in range(GPU_AHEAD - 1 if k.threads > 1 else 0):
            append(own)


def measure(k: Kernel, found: Pointer, counts: Pointer, count: Int) -> None:
    """Report the sum of the counts in each block, followed by the largest count in each block."""
    total, most = k.variable(0), k.variable(0)
    for at in k.parallel(count):
        own = counts.of(i32)[at].minimum(_MOST_LIMIT + 1).to(i64)
        total.value, most.value = total.value + own, most.value.maximum(own)
    report(k, found, [total], Value.__add__)
    report(k, found.of(i64) + k.blocks, [most], Value.maximum)


class Lists:
    """The neighbour lists. A target with more than `limit` neighbours has none.

    `width` is a first guess at the longest list. If it is too small, the search runs again.
    """

    def __init__(
        self, processor: Processor, bodies: SortedBodies, targets: int, width: int
    ) -> None:
        count = bodies.order.count
        self.bodies, self.targets = bodies, targets
        self.counts = new_rows(processor, 1, count, np.int32)
        self._search(processor, width)
        # Set by the kernel that finds a body too far from where it was listed.
        self.alarm, self.alarm_address = processor.mailbox(1)
        measuring = Reduction(processor, measure, 2, count, (self.counts.address, count))
        total, most = measuring.run(processor, self).reshape(2, -1)
        self.limit = min(max(4 * int(total.sum()) // targets, _LEAST_LIMIT), _MOST_LIMIT)
        needed = min(int(most.max()), self.limit)
        self.crowded = int(most.max()) > self.limit
        # Keep the width if it is close enough, so that the pool can reuse the same allocation.
        self.next_width = (
            width if needed <= width <= 2 * needed + 8 else (needed + needed // 8 + 4) & -4
        )
        if needed > width:
            self._search(processor, self.next_width)

    def _search(self, processor: Processor, width: int) -> None:
        bodies, positions, count = self.bodies, self.bodies.positions, self.counts.count
        self.width = width
        self.entries = new_rows(processor, 1, -(-count // WARP) * WARP * (width + SPARE), np.int32)
        step = processor.loop(
            search,
            count,
            *(positions.address, positions.pitch, count, self.targets),
            *(rows.address for rows in (bodies.starts, bodies.order, bodies.tags, self.entries)),
            *(width, self.counts.address, _lanes_set().ctypes.data),
            work=100 + 4 * width,
            words=bodies.grid.words,
            real=real_type(positions.dtype),
            layout=bodies.grid.layout,
        )
        processor.run([step], (self, self.entries))
