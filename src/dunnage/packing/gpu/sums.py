"""Several rounds of combining moves as one launch, in which each value gathers all of its terms.

The terms keep the order of their rounds, so the result is bit for bit that of separate launches.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...kernel import MOST_WORDS, Grid, Int, Kernel, Pointer, Words, bind_grids, gpu_kernel, i64
from ...layout import Integers, Move, Run
from ...memory import Gpu
from ..conversions import load_values, store_values
from .program import GpuProgram, Place

# Beyond this many terms, listing them costs more than the launches that it saves.
_MOST_TERMS = 1 << 20
# A place is a slot in the low bits, and an offset above them.
_SLOT_BITS = 9
_THREADS, _FEW_SLOTS = 256, 12


def gather_terms(
    k: Kernel, cells: Pointer, terms: Pointer, count: Int, width: Int, slots: Words, *, run: Run
) -> None:
    """Each cell has the place of `width` values, and the index in `terms` where its terms end.

    A cell's terms start where those of the one before end, so `cells` begins with a row of zeros.
    """

    def at(place: Any, value: Any) -> Pointer:
        address = slots[place & (1 << _SLOT_BITS) - 1] + (place >> _SLOT_BITS)
        return k.pointer(address + value * run.dst.size)

    for n in k.parallel(count * width):
        cell, value = cells.of(i64) + 2 * (n // width), n % width
        for term in k.range(cell[1], cell[3]):
            new = load_values(run, at(terms.of(i64)[term], value), 1, run.dst.size)
            store_values(k, run, at(cell[2], value), new, run.dst.size)


def _places(move: Move, unit: int) -> Integers:
    """Where a move reads each of its pieces of `unit` bytes."""
    starts = [np.arange(run.src_offset, run.src_offset + run.src_size, unit) for run in move.item]
    steps = [level.src.offsets(level.turns) for level in move.levels]
    offsets = reduce(np.add.outer, [*steps, np.concatenate(starts)]).ravel() + move.src_offset
    return offsets << _SLOT_BITS | move.src_slot  # type: ignore[no-any-return]


def _unit(moves: Sequence[Move]) -> int:
    """A size at which any two pieces of the destination either coincide or are disjoint."""
    sizes = [n for m in moves for r in m.item for n in (m.dst_offset + r.dst_offset, r.dst_size)]
    return math.gcd(*sizes, *(level.dst.stride for move in moves for level in move.levels))


def can_gather(moves: Sequence[Move], gpu: Gpu, places: Sequence[Place]) -> bool:
    if len(places) > MOST_WORDS - 4 or not all(run.combines for m in moves for run in m.item):
        return False
    read, written = {move.src_slot for move in moves}, {move.dst_slot for move in moves}
    for move in [*moves, *(move.reversed() for move in moves)]:
        place, size = places[move.src_slot], move.item[0].dst.size
        offsets = (move.src_offset + run.src_offset for run in move.item)
        strides = (level.src.stride for level in move.levels)
        # Lists that lie on the GPU would have to be fetched, for a route that may run only once.
        resident = any(table.home for table in move.tables())
        reached = place.gpu is gpu or (place.pinned and move.src_slot in read)
        if resident or not reached or math.gcd(size, place.low_bits, *offsets, *strides) < size:
            return False
    terms = sum(move.nbytes for move in moves) // _unit(moves)
    return not read & written and terms <= _MOST_TERMS


class GatheredSums(GpuProgram):
    """For moves that `can_gather`. There is a launch for each type."""

    def __init__(self, moves: Sequence[Move], gpu: Gpu, slots: int) -> None:
        self.gpu, self.blocks, self.copies, self.grids = gpu, [], [], []
        kinds: dict[Run, list[Move]] = {}
        for move in moves:
            kinds.setdefault(Run(0, 0, 1, *move.item[0][3:]), []).append(move)
        for run, own in kinds.items():
            unit = _unit(own)
            sources = np.concatenate([_places(move, unit) for move in own])
            targets = np.concatenate([_places(move.reversed(), unit) for move in own])
            order = np.argsort(targets, kind="stable")
            places, counts = np.unique(targets, return_counts=True)
            cells = np.vstack([(0, 0), np.column_stack([places, counts.cumsum()])])
            self.blocks += (tables := [self._upload(each) for each in (cells, sources[order])])
            room = _FEW_SLOTS if slots <= _FEW_SLOTS else MOST_WORDS - 4
            kernel, width = (
                gpu_kernel(gather_terms, gpu, _THREADS, room, run=run),
                unit // run.dst.size,
            )
            arguments = (*(table.address for table in tables), len(places), width)
            blocks = min(1 + len(places) * width // _THREADS, 1 << 16)
            self.grids.append(Grid(kernel, blocks, arguments, tuple(range(slots))))
        self._at = bind_grids(gpu, self.grids)
