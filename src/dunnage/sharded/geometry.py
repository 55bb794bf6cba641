"""Where shards lie in the whole array, and where they meet a key or another split.

A loop of reshards asks the same again and again, so the answers that hold no index are kept.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from .copying.keys import Key
from .copying.parts import Box
from .placing.shares import Split
from .shards import Place

Shape = tuple[int, ...]


def box_of(shape: Shape, split: Split, number: int) -> Box:
    ranges = dict(zip(split.axes, split.ranges(number), strict=True))
    return tuple(ranges.get(axis, range(size)) for axis, size in enumerate(shape))


@lru_cache(maxsize=16)
def places_of(shape: Shape, split: Split, rank: int, several: bool) -> tuple[Place, ...]:
    """Those of one rank's shards."""
    return tuple(
        Place(split.devices[n], box_of(shape, split, n), split.ranges(n), several)
        for n in split.numbers(rank)
    )


def pieces(split: Split, key: Key) -> Iterator[tuple[int, tuple[Any, ...], tuple[Any, ...]]]:
    """Each shard that a key touches, the points in it, and their places in the plain shape."""
    (axes, edges, *_), points = split, list(key.points)
    places: list[Any] = [range(len(chosen)) for chosen in points]
    for shares in product(*map(key.shares, axes, edges)) if all(places) else ():
        number = 0
        for axis, cuts, share in zip(axes, edges, shares, strict=True):
            at, points[axis], places[axis] = share
            number = number * (len(cuts) - 1) + at
        yield number, tuple(points), tuple(places)


class Overlap(NamedTuple):
    """What two shards have in common, as points of each."""

    target: int
    source: int
    in_target: Box
    in_source: Box


@lru_cache(maxsize=4)
def overlaps(shape: Shape, target: Split, source: Split, rank: int) -> tuple[Overlap, ...]:
    """Those that concern one rank, by the target's shard and then the source's."""
    found = [
        Overlap(number, theirs, places, points)
        for number in target.numbers(rank)
        for theirs, points, places in pieces(source, Key.box(box_of(shape, target, number)))
    ]
    if len(target.numbers(rank)) < len(target.owners):
        found += (
            Overlap(number, theirs, points, places)
            for theirs in source.numbers(rank)
            for number, points, places in pieces(target, Key.box(box_of(shape, source, theirs)))
            if target.owners[number] != rank
        )
    return tuple(sorted(found, key=lambda overlap: overlap[:2]))
