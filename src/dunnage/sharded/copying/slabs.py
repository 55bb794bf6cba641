"""Copies between ranks, in slabs that bound their buffers. Each slab is one exchange."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from ...comm import Group
from ...layout import Distribution, Step
from ...memory import is_interrupt
from ...packing import recall, remember
from ...routes import (
    LATE,
    Operation,
    PeerError,
    Pieces,
    Points,
    Redistribution,
    Regions,
    Runner,
    in_slabs,
    load,
)
from .keys import Key

COPY = Operation(None, False, LATE)
# A slab is what a rank sends at once. Small slabs stay in the cache, but each needs planning.
_LEAST_BYTES, _PEER_BYTES, _MOST_BYTES, _USUAL_SLABS = 1 << 20, 64 << 10, 32 << 20, 16


def _slab_count(nbytes: int, ends: Sequence[Distribution]) -> int:
    """All ranks take equally many slabs, since each exchange involves all of a rank's peers."""
    ranks, on_gpu = ends[0].owners[-1] + 1, any(map(is_on_gpu, ends))
    # A slab must outweigh the waits around it, which are longer on a GPU.
    few = min(-(-nbytes // max(_LEAST_BYTES, ranks * _PEER_BYTES)), _USUAL_SLABS)
    return max(-(-nbytes // _MOST_BYTES), 1 if on_gpu or few <= 4 else few) if ranks > 1 else 1


def is_on_gpu(distribution: Distribution) -> bool:
    return bool(set(distribution.devices) - {"cpu", "pinned"})


def between(
    rank: int, source: Distribution, target: Distribution, itemsize: int, peers: Sequence[int] = ()
) -> list[Pieces]:
    """The slabs that copy one distribution to another. `peers` take part even with no data."""
    key = (between, rank, source, target, itemsize, *peers)
    if (slabs := recall(key)) is None:
        pattern = Redistribution(rank, source, target)
        count = _slab_count(max(source.largest, target.largest) * itemsize, (source, target))
        slabs = remember(key, in_slabs(pattern, count, sorted({*peers, *pattern.neighbours})))
    return slabs  # type: ignore[no-any-return]


def pieces(whole: Distribution, key: Key) -> Iterator[tuple[int, tuple[Any, ...], tuple[Any, ...]]]:
    """Each shard that a key touches, the points in it, and their places in the plain shape."""
    points = list(key.points)
    places: list[Any] = [range(len(chosen)) for chosen in points]
    for shares in product(*map(key.shares, whole.axes, whole.edges)) if all(places) else ():
        for axis, share in zip(whole.axes, shares, strict=True):
            _, points[axis], places[axis] = share
        yield whole.number([share[0] for share in shares]), tuple(points), tuple(places)


def to_readers(
    rank: int, whole: Distribution, keys: list[Key | None], itemsize: int
) -> list[Pieces]:
    """The slabs that bring each rank the values that its key selects from the other ranks."""

    def region(points: Sequence[Any]) -> tuple[Points, ...]:
        return tuple(
            Points(p.start, len(p), Step(p.step)) if isinstance(p, range) else Points.listed(p)
            for p in points
        )

    numbers, known, own = whole.numbers(rank), dict[int, Any](), keys[rank]
    sent: Regions = {}
    received: Regions = {}
    for reader, key in enumerate(keys):
        if key is not None and reader != rank:
            if id(key) not in known:
                found = pieces(whole, key)
                known[id(key)] = [(n - numbers[0], region(p)) for n, p, _ in found if n in numbers]
            sent |= {reader: known[id(key)]} if known[id(key)] else {}
    for number, _, places in pieces(whole, own) if own else ():
        if number not in numbers:
            received.setdefault(whole.owners[number], []).append((0, region(places)))
    sizes = [math.prod(key.shape) for key in keys if key]
    repeats = not all(key.is_box() for key in keys if key)
    most = max(*sizes, 0, sum(size if repeats else min(size, whole.largest) for size in sizes))
    peers, blocks = sorted({*sent, *received}), (len(numbers), int(own is not None))
    pattern = Pieces(rank, len(whole.shape), blocks, (sent, received), peers)
    return in_slabs(pattern, _slab_count(most * itemsize, [whole]), peers)


def run_slabs(
    group: Group, runner: Runner, slabs: list[Pieces], arrays: tuple[Any, ...], error: Any = None
) -> None:
    """Run every slab, even after an error, and then raise that on all ranks of the group."""
    for slab in slabs:
        try:
            runner.refuse(error) if error else runner.run(load, slab, arrays, 0, COPY)
        except Exception as failure:
            if runner.group.fault is not None or is_interrupt(failure):
                raise
            error = error or failure
    with group.together():
        if error is not None and not isinstance(error, PeerError):
            raise error
