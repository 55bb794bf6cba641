"""A pattern: which places of a source go to each peer, and where theirs land in a target."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from ...layout import Integers, Step, step_of_list
from ...packing import Cache, RowLists
from ..boundaries import Constant, Rules


class Points(NamedTuple):
    """Some points along one axis: `turns` of them, from `start` on, spaced by `step`.

    A region's values change sign once for each axis that is `negated`. They are converted to the
    wire type if any axis `travels`: to another rank, or round a periodic grid.
    """

    start: int
    turns: int
    step: Step = Step(1)
    negated: bool = False
    travels: bool = True

    @classmethod
    def listed(cls, values: Integers) -> "Points":
        start, step = step_of_list(values)
        return cls(start, len(values), step)

    def cut(self, start: int, stop: int) -> "Points":
        offset, step = self.step.cut(start, stop)
        return self._replace(start=self.start + offset, turns=stop - start, step=step)

    def values(self) -> Integers:
        return self.start + self.step.offsets(self.turns)


Region = tuple[Points, ...]
# By rank: regions, each with the number of the block here that it lies in.
Regions = dict[int, list[tuple[int, Region]]]


def is_negated(region: Region) -> bool:
    return sum(points.negated for points in region) % 2 == 1


def travels(region: Region) -> bool:
    return any(points.travels for points in region)


class Contribution(NamedTuple):
    """Part of a region that is sent to `peer`, and so comes back in reverse.

    No two contributions of one round go `into` the same point. That is a point of the source, or in
    a negative round another point of the received region itself.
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

    rank: int
    axes: int
    # The other ranks that anything may come from or go to. The relation is mutual.
    neighbours: Sequence[int]
    # The cache for its prepared exchanges, and its key there. Only a pattern that holds index lists
    # has a cache of its own.
    cache: Cache
    key: object = None
    # If a field has an array for each block: how many blocks the source has, and the target.
    blocks: tuple[int, int] | None = None
    # Whether it is one of several slabs, which together write more than the CPU's cache holds.
    is_slab = False
    # For forward runs: the lists of rows to send, if those that arrive are stored consecutively.
    rows: RowLists | None = None
    # Whether it is a grid, whose fields may be staggered or have boundaries.
    has_edges = False

    source_shape: tuple[int, ...]
    target_shape: tuple[int, ...]

    def check_shape(
        self,
        shape: tuple[int, ...],
        stagger: tuple[int, ...],
        name: str,
        is_source: bool,
        block: int,
    ) -> None:
        """Raise ValueError unless a field may have this shape along the pattern's axes."""
        if self.blocks is None and shape != (
            wanted := self.source_shape if is_source else self.target_shape
        ):
            raise ValueError(
                f"{name} has the shape {shape} along the route's axes, but the route's "
                f"{'source' if is_source else 'target'} has {wanted}"
            )

    @abstractmethod
    def sources(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        """For each rank, this one included, the regions here that go to it."""

    @abstractmethod
    def targets(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        """For each rank, this one included, the regions here that come from it."""

    def check_boundary(self, stagger: tuple[int, ...], boundary: Rules, name: str) -> None:
        """Raise ValueError unless a field may have these rules. Zeros are `pad`'s default."""
        for rule in (rule for rules in boundary for rule in rules if rule is not None):
            if not isinstance(rule, Constant) or any(rule.value):
                raise ValueError(f"{name} has a boundary, which only a grid's fields can have")

    def owned(self, stagger: tuple[int, ...]) -> Region:
        """A halo's owned points, in a field with ghosts."""
        raise ValueError("a halo from lists does not know which points are owned; use from_ids")

    def padded_shape(self, stagger: tuple[int, ...]) -> tuple[int, ...]:
        raise NotImplementedError

    def fills(
        self, stagger: tuple[int, ...], boundary: Rules, padding: bool
    ) -> Iterator[tuple[int, Region, bytes]]:
        """The ghosts that get a constant, and its bytes. `padding` zeroes any that get nothing."""
        return iter(())

    def contributions(
        self, stagger: tuple[int, ...], boundary: Rules = ()
    ) -> Iterator[Contribution]:
        """The rounds of a reverse run. This default is for regions that are boxes."""
        sources, boxes, blocks = self.sources(stagger, boundary), [], []
        for peer in sorted(sources):
            for number, (block, box) in enumerate(sources[peer]):
                blocks.append(block)
                boxes.append((peer, number, (yield from _collapsed(peer, number, box))))
        ends = [np.add(p.step.bounds(p.turns), p.start) for *_, box in boxes for p in box]
        lows, lasts = np.reshape(ends, (-1, self.axes, 2)).T
        rounds, homes = np.zeros(len(boxes), int), np.array(blocks)
        for at, (peer, number, box) in enumerate(boxes):
            meeting = (lows[:, :at] <= lasts[:, [at]]) & (lows[:, [at]] <= lasts[:, :at])
            taken = set(rounds[:at][meeting.all(axis=0) & (homes[:at] == homes[at])].tolist())
            rounds[at] = free = next(n for n in count() if n not in taken)
            yield Contribution(free, peer, number, tuple(Points(0, p.turns) for p in box), box)


def _collapsed(peer: int, number: int, box: Region) -> Generator[Contribution, None, Region]:
    """If a box repeats one layer, combine its values pairwise until a single layer is left."""
    within, rounds = [Points(0, points.turns) for points in box], count(-1024)
    for axis, points in enumerate(box):
        while not points.step.stride and (turns := within[axis].turns) > 1:
            halves = [Points(start, turns // 2) for start in (turns - turns // 2, 0)]
            upper, lower = ((*within[:axis], half, *within[axis + 1 :]) for half in halves)
            yield Contribution(next(rounds), peer, number, upper, lower)
            within[axis] = Points(0, turns - turns // 2)
    return tuple(p._replace(turns=left.turns) for p, left in zip(box, within, strict=True))
