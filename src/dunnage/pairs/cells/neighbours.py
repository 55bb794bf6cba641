"""Sums within a cutoff, and the lists that they keep from call to call."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...kernel import Processor, vector_bytes, words_of
from ...memory import View
from ...packing import asarray
from ..rows import Rows, new_rows, real_type
from ..tracing.programs import Program
from ..tracing.reach import Reach
from . import kernels
from .grid import CellGrid
from .lists import Lists
from .sorting import SortedBodies, extents

MOST_BODIES = 1 << 30


class Neighbours:
    """Cached neighbour lists. Calls hold a lock, and on a GPU leave their last kernel queued."""

    def __init__(self, reach: Reach) -> None:
        self.reach, self._lock = reach, threading.Lock()
        # Keyed by whether all bodies are targets, which they are for a gradient.
        self._kept: dict[bool, tuple[object, Lists]] = {}
        self._width = 0

    def sum(
        self,
        processor: Processor,
        program: Program,
        constants: Sequence[float],
        bodies: Rows,
        outs: Sequence[View],
    ) -> None:
        """Fill the dense arrays `outs` with the sums of the first bodies, which are the targets.

        The first rows of `bodies` are the positions.
        """
        targets = outs[0].shape[0]
        if bodies.count > MOST_BODIES:
            raise ValueError(f"within takes {MOST_BODIES:,} bodies at most, not {bodies.count:,}")
        if not targets:
            return
        kind = (processor.gpu, bodies.dtype, bodies.count, targets, program.axes)
        run, whole = (
            partial(self._run, processor, program, constants, bodies, outs),
            targets == bodies.count,
        )
        with self._lock:
            known, lists = self._kept.pop(whole, (None, None))
            if lists is None or known != kind or not run(lists, False):
                lists = None  # Its memory can serve the new ones.
                lists = self._list(processor, bodies.band(0, program.axes), targets)
                run(lists, True)
            if self.reach.skin:
                self._kept[whole] = (kind, lists)

    def _list(self, processor: Processor, positions: Rows, targets: int) -> Lists:
        if (spread := extents(processor, positions)) is None:
            values = asarray(positions.array(), "cpu").T
            at = int(np.isfinite(values).all(1).argmin())
            name = f"body {at}" if at < targets else f"ghost {at - targets}"
            raise ValueError(
                f"the position of {name} is {values[at].tolist()}, which is not finite"
            )
        reach = self.reach
        grid = CellGrid(
            reach.cutoff + reach.skin, reach.lengths(positions.rows), spread, positions.count
        )
        lists = Lists(processor, SortedBodies(processor, positions, grid), targets, self._width)
        self._width = lists.next_width
        return lists

    def _run(
        self,
        processor: Processor,
        program: Program,
        constants: Sequence[float],
        bodies: Rows,
        outs: Sequence[View],
        lists: Lists,
        fresh: bool,
    ) -> bool:
        """Run the sum. Returns False, with nothing written, if the lists have gone stale."""
        count, real, listed = bodies.count, real_type(bodies.dtype), lists.bodies
        length = kernels.record_length(bodies.rows)
        # A vector may start at the last record.
        records = new_rows(processor, 1, (count + 16) * length, bodies.dtype)
        lanes = 1 if processor.gpu else max(4, vector_bytes() // real.size)
        before = (listed.positions.address, listed.positions.pitch)
        arranging = processor.loop(
            kernels.arrange,
            count,
            *(bodies.address, bodies.pitch, count, listed.order.address, *before, records.address),
            *(-1 if fresh else self.reach.skin / 2, lists.alarm_address),
            work=10 * length,
            words=listed.grid.words,
            real=real,
            numbers=bodies.rows,
            layout=listed.grid.layout,
        )
        keep = (bodies, outs, lists, records)
        processor.run([arranging], keep)
        summing = processor.loop(
            kernels.sum_neighbours,
            count,
            *(records.address, count, lists.targets, listed.order.address, lists.entries.address),
            *(lists.width, lists.counts.address, lists.limit, listed.starts.address),
            *(listed.tags.address, *before),
            work=0 if processor.gpu else (8 + lists.width) * program.cost // 4,
            words=(*listed.grid.words, *(out.address for out in outs), *words_of(*constants)),
            program=program,
            type=real.vector(lanes),
            crowded=lists.crowded,
            widths=tuple(out.shape[1] if len(out.shape) > 1 else 1 for out in outs),
            layout=listed.grid.layout,
        )
        # After this wait the lists are complete, so the next call may use them on any stream.
        processor.wait()
        if whole := not lists.alarm[0]:
            processor.run([summing], keep)
        return whole
