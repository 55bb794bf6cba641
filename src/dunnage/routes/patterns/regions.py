"""A pattern: which places of a source go to each peer, and where theirs land in a target."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from ...layout import Integers, Step, listed


class Points(NamedTuple):
    """Some points along one axis: turn n of `step`, counted from `start`."""

    start: int
    turns: int
    step: Step = Step(1)

    @classmethod
    def listed(cls, values: Integers) -> "Points":
        start, step = listed(values)
        return cls(start, len(values), step)

    def values(self) -> Integers:
        return self.start + self.step.offsets(self.turns)


Region = tuple[Points, ...]
Regions = dict[int, list[Region]]


class Contribution(NamedTuple):
    """Part of a region that is sent to `peer`, and so comes back in reverse.

    No two contributions of one round go `into` the same point. That is a point of the source, or
    in a round below zero another of the same region's.
    """

    round: int
    peer: int
    number: int
    within_region: Region
    into: Region


class Pattern(ABC):
    """Two ranks list the regions that pass between them in the same order.

    A halo's source and target are one array.
    """

    axes: int
    # The other ranks that anything may come from or go to. The relation is mutual.
    neighbours: list[int]
    staggers = False

    @abstractmethod
    def check_shape(
        self, shape: tuple[int, ...], stagger: tuple[int, ...], name: str, is_source: bool
    ) -> None:
        """Raise ValueError unless a field may have this shape along the pattern's axes."""

    @abstractmethod
    def sources(self, stagger: tuple[int, ...]) -> Regions:
        """For each rank, this one included, the regions here that go to it."""

    @abstractmethod
    def targets(self, stagger: tuple[int, ...]) -> Regions:
        """For each rank, this one included, the regions here that come from it."""

    def contributions(self, stagger: tuple[int, ...]) -> Iterator[Contribution]:
        """This serves regions that are boxes."""
        sources = self.sources(stagger)
        boxes = [(peer, *each) for peer in sorted(sources) for each in enumerate(sources[peer])]
        lows, sizes = (np.array([[p[n] for p in box] for *_, box in boxes]) for n in (0, 1))
        highs, rounds = lows + sizes, np.zeros(len(boxes), int)
        for at, (peer, number, box) in enumerate(boxes):
            meeting = ((lows[:at] < highs[at]) & (lows[at] < highs[:at])).all(axis=1)
            taken = set(rounds[:at][meeting].tolist())
            rounds[at] = free = next(n for n in count() if n not in taken)
            yield Contribution(free, peer, number, tuple(Points(0, p.turns) for p in box), box)


def check_exact_shape(
    shape: tuple[int, ...], wanted: tuple[int, ...], name: str, side: bool
) -> None:
    if shape != wanted:
        raise ValueError(
            f"{name} has the shape {shape} along the route's axes, but the route's "
            f"{'source' if side else 'target'} has {wanted}"
        )
