"""Moving parts of shards: one batch within a rank, and bounded slabs between ranks."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from ...comm import Group
from ...layout import Integers
from ...packing import Copies, take
from ...routes import Load, Loads
from .keys import as_slice

# A slab must outweigh the waits around it, which are longer on a GPU.
_HOST_SLAB, _GPU_SLAB, _LEAST_SLAB = 2 << 20, 16 << 20, 64 << 10
# A rank's buffers for all its peers, two slabs each, stay within this.
_ALL_SLABS = 128 << 20

Box = tuple[range, ...]


class Part(NamedTuple):
    """Points along each axis of an array on some rank. Elsewhere, `array` is None."""

    rank: int
    array: Any
    points: tuple[range | Integers, ...]

    def selection(self, box: Box | None = None) -> object:
        """All of the part, or the points at these places in it."""
        points = self.points
        if box is not None:
            points = tuple(p[b.start : b.stop] for p, b in zip(points, box, strict=True))
        view = self.array[
            tuple(as_slice(p) if isinstance(p, range) else slice(None) for p in points)
        ]
        for axis, listed in enumerate(points):
            if not isinstance(listed, range):
                return take(view, listed, axis)
        return view


def slabs(box: Box, itemsize: int, limit: int) -> Iterator[Box]:
    """Boxes of about `limit` bytes or less, which follow one another through `box` in C order."""
    sizes = list(map(len, box))
    if 0 in sizes:
        return
    rows = [math.prod(sizes[axis + 1 :]) * itemsize for axis in range(len(box))]
    axis = next((a for a, row in enumerate(rows) if row <= limit), len(box) - 1)
    count = max(1, limit // max(rows[axis], 1))
    for outer in product(*box[:axis]):
        for start in range(0, sizes[axis], count):
            ones = (range(point, point + 1) for point in outer)
            yield (*ones, box[axis][start : start + count], *box[axis + 1 :])


def selections(pairs: Sequence[tuple[Part, Part]], rank: int) -> list[tuple[object, object]]:
    """The (dst, src) pairs that lie on one rank."""
    return [
        (dst.selection(), src.selection()) for dst, src in pairs if dst.rank == src.rank == rank
    ]


def copy_within(pairs: Sequence[tuple[Part, Part]], rank: int) -> None:
    if listed := selections(pairs, rank):
        Copies([dst for dst, _ in listed], [src for _, src in listed]).run(None)


def slab_loads(
    group: Group, pairs: Sequence[tuple[Part, Part]], itemsize: int, on_gpu: bool
) -> Loads:
    """The pairs that span two ranks, in slabs. Both ranks list those in the same order."""
    limit = min(_GPU_SLAB if on_gpu else _HOST_SLAB, _ALL_SLABS // (2 * group.size))
    routes: dict[tuple[int, int], list[Part]] = {}
    for dst, src in pairs:
        routes.setdefault((dst.rank, src.rank), []).append(dst if dst.rank == group.rank else src)

    def loads(receiver: int, sender: int) -> Iterator[Load]:
        for part in routes.get((receiver, sender), ()):
            whole = tuple(range(len(points)) for points in part.points)
            for box in slabs(whole, itemsize, max(limit, _LEAST_SLAB)):
                yield partial(part.selection, box)

    rank = group.rank
    peers = {peer for ends in routes for peer in ends} - {rank}
    return {peer: (loads(peer, rank), loads(rank, peer)) for peer in peers}
