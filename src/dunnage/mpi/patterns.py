"""A halo's pattern: which points of a field go to each neighbour, and where theirs arrive."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from ..layout import Integers, Step, listed


class Points(NamedTuple):
    """Some points along one axis: turn n of `step`, counted from `start`."""

    start: int
    turns: int
    step: Step = Step(1)

    @classmethod
    def listed(cls, values: Integers) -> "Points":
        start, step = listed(values)
        return cls(start, len(values), step)


Region = tuple[Points, ...]
Regions = dict[int, list[Region]]


class Contribution(NamedTuple):
    """Part of a region that is sent to `peer`, and so comes back when ghosts are accumulated.

    No two contributions of one round share an owned point.
    """

    round: int
    peer: int
    number: int
    within_region: Region
    owned: Region


class Pattern(ABC):
    """Two ranks list the regions that pass between them in the same order."""

    axes: int
    # The other ranks that anything may come from or go to. The relation is mutual.
    neighbours: list[int]

    @abstractmethod
    def check_shape(self, shape: tuple[int, ...], stagger: tuple[int, ...], name: str) -> None:
        """Raise ValueError unless a field's mesh axes may have this shape."""

    @abstractmethod
    def owned(self, stagger: tuple[int, ...]) -> Regions:
        """For each rank, this one included, the regions here that it has ghosts of."""

    @abstractmethod
    def ghosts(self, stagger: tuple[int, ...]) -> Regions:
        """For each rank, this one included, the ghost regions here that it owns."""

    @abstractmethod
    def contributions(self, stagger: tuple[int, ...]) -> Iterator[Contribution]: ...
