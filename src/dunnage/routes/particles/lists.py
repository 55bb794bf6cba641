"""The pattern of particles that kernels have sorted by rank. Its lists stay on their processor."""

from collections.abc import Iterator

import numpy as np

from ...kernel import Processor
from ...packing import resident_list
from ..boundaries import Rules
from ..patterns.lists import MOST_ROUNDS, SortedRoute, end_to_end
from ..patterns.regions import Contribution, Points
from .binning import Binning, new_buffer, table_on
from .ghost_kernels import sort_by_round


class Binned(SortedRoute):
    def contributions(
        self, stagger: tuple[int, ...], boundary: Rules = ()
    ) -> Iterator[Contribution]:
        if self._sorted.most > MOST_ROUNDS:
            yield from super().contributions(stagger)
        elif self._sorted.most > 1:
            yield from self._in_rounds()
        else:
            for peer, points in self._send.items():
                yield Contribution(0, peer, 0, (Points(0, points.turns),), (points,))

    def _in_rounds(self) -> Iterator[Contribution]:
        """A particle's first images come back in the first round, and so on."""
        order, counts, length, rounds, earlier = self._sorted
        assert earlier is not None
        processor, total, peers = Processor(order.gpu), sum(counts.values()), list(counts)
        ends = table_on(np.cumsum(list(counts.values())), order.gpu)
        places, points = (new_buffer(4 * total, order.gpu) for _ in range(2))
        views = (order, earlier, places, points)
        words = [ends.address, len(peers), rounds, *(view.address for view in views)]
        binning = Binning(processor, sort_by_round, total, len(peers) * rounds)
        sizes = binning.count(words, (ends, views))[0]
        starts, firsts = np.cumsum(sizes) - sizes, end_to_end(counts)
        binning.place(starts, words, (ends, views))
        processor.wait()
        for number in np.flatnonzero(sizes).tolist():
            peer, start, size = peers[number // rounds], int(starts[number]), int(sizes[number])
            within = Points(-firsts[peer].start, size, resident_list(places, start, size, total))
            into = Points(0, size, resident_list(points, start, size, length))
            yield Contribution(number % rounds, peer, 0, (within,), (into,))
