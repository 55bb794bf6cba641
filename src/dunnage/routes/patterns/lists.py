"""Patterns of listed points: from local indices, or from a rank for each point."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from ...comm import Group, Meeting, split
from ...layout import Integers, integer, integer_list, lazy
from ...memory import View, view_of
from ...packing import Cache, RowLists, on_host, resident_list
from ..boundaries import Rules
from .regions import Contribution, Pattern, Points, Region, Regions
from .sorting import by_rank

Lists = dict[int, Points]

# If a point is sent to n places, `reverse` takes n rounds. If one peer gets it more often than
# this, that peer's values for each point are first combined pairwise.
MOST_ROUNDS = 64


class Listed(Pattern):
    axes = 1
    # Whether a point of any rank's source goes to several places.
    repeats = True

    def __init__(self, rank: int, send: Lists, recv: Lists) -> None:
        self._send, self._recv = (
            {peer: lists[peer] for peer in sorted(lists) if lists[peer].turns}
            for lists in (send, recv)
        )
        self.rank, self.cache = rank, Cache()
        self.neighbours = sorted({*self._send, *self._recv} - {rank})

    def sources(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        return {peer: [(0, (points,))] for peer, points in self._send.items()}

    def targets(self, stagger: tuple[int, ...], boundary: Rules = ()) -> Regions:
        return {peer: [(0, (points,))] for peer, points in self._recv.items()}

    def contributions(
        self, stagger: tuple[int, ...], boundary: Rules = ()
    ) -> Iterator[Contribution]:
        lists = [points.values() for points in self._send.values()]
        places = [np.arange(len(points)) for points in lists]
        rounds = _occurrences(np.concatenate([np.empty(0, int), *lists]))
        if rounds.max(initial=0) >= MOST_ROUNDS:
            for n, peer in enumerate(self._send):
                if _occurrences(lists[n]).max() >= MOST_ROUNDS:
                    places[n] = yield from _in_pairs(peer, lists[n])
                    lists[n] = lists[n][places[n]]
            rounds = _occurrences(np.concatenate(lists))
        ends = pairwise(np.cumsum([0, *map(len, lists)]))
        for peer, points, own, (start, stop) in zip(self._send, lists, places, ends, strict=True):
            order, counts = by_rank(rounds[start:stop], int(rounds[start:stop].max()) + 1)
            for number, chosen in split(order, counts).items():
                regions = ((Points.listed(each[chosen]),) for each in (own, points))
                yield Contribution(number, peer, 0, *regions)


class Mesh(Listed):
    """A mesh halo's pattern. `points` has all points' ids and the number owned, if known."""

    ids: Integers | None
    # From a graph: how many points all ranks have; the numbers of this rank's elements, and their
    # points' places in a field.
    count: int | None = None
    elements: tuple[Integers, Integers] | None = None

    def __init__(
        self, rank: int, send: Lists, recv: Lists, points: tuple[Integers, int] | None
    ) -> None:
        super().__init__(rank, send, recv)
        self.ids, self._owned = (None, 0) if points is None else points
        self._length = None if self.ids is None else len(self.ids)
        lists = (*self._send.values(), *self._recv.values())
        self._least = max((p.start + p.step.bounds(p.turns)[1] + 1 for p in lists), default=0)

    def owned(self, stagger: tuple[int, ...]) -> Region:
        if self.ids is None:
            return super().owned(stagger)
        return (Points(0, self._owned, travels=False),)

    def padded_shape(self, stagger: tuple[int, ...]) -> tuple[int, ...]:
        return (self._length or self.owned(stagger)[0].turns,)

    def check_shape(
        self,
        shape: tuple[int, ...],
        stagger: tuple[int, ...],
        name: str,
        is_source: bool,
        block: int,
    ) -> None:
        if self._length is not None and shape[0] != self._length:
            raise ValueError(
                f"{name} has {shape[0]:,} points, "
                f"but the owned ones and the ghosts make {self._length:,}"
            )
        if shape[0] < self._least:
            raise ValueError(
                f"{name} has {shape[0]:,} points, but the lists name point {self._least - 1:,}"
            )


class ListedRoute(Listed):
    def __init__(self, rank: int, send: Lists, recv: Lists, length: int, repeats: bool) -> None:
        super().__init__(rank, send, recv)
        self.source_shape, self.repeats = (length,), repeats
        self.target_shape = (sum(points.turns for points in recv.values()),)


class Sorted(NamedTuple):
    """Indices into `length` points, sorted by their destination. None occurs over `most` times."""

    order: View
    counts: dict[int, int]
    length: int
    most: int = 1
    # For each entry, which of its point's images it is, from 0.
    earlier: View | None = None


class SortedRoute(Listed):
    """Its lists are in one array, which stays on the processor that sorted them.

    So neither making it nor running it forward builds a Python list of points for each peer.
    """

    def __init__(self, rank: int, own: Sorted, coming: Mapping[int, int], repeats: bool) -> None:
        self.rank, self.cache, self.repeats = rank, Cache(), repeats
        self._sorted, self._coming, ends = own, coming, []
        self.neighbours = sorted({*own.counts, *coming} - {rank})
        for counts in (own.counts, coming):
            starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
            ends += [
                map(each.get, [*self.neighbours, rank], repeat(0)) for each in (starts, counts)
            ]
        self.rows = RowLists(own.order, list(chain.from_iterable(zip(*ends, strict=True))))
        self.source_shape, self.target_shape = (own.length,), (sum(coming.values()),)

    @lazy
    def _send(self) -> Lists:
        order, counts, length, *_ = self._sorted
        return {
            peer: Points(0, part.turns, resident_list(order, part.start, part.turns, length))
            for peer, part in end_to_end(counts).items()
        }

    @lazy
    def _recv(self) -> Lists:
        return end_to_end(self._coming)


def _occurrences(points: Integers) -> Integers:
    """For each entry, how many equal ones come before it."""
    if first_repeat(np.sort(points)) is None:
        return np.zeros_like(points)
    order = np.argsort(points, kind="stable")
    ordered, counts = points[order], np.empty_like(points)
    counts[order] = np.arange(len(points)) - np.searchsorted(ordered, ordered)
    return counts


def _in_pairs(peer: int, points: Integers) -> Any:
    """Yield contributions that combine each point's values into its first. Return those places."""
    order = np.argsort(points, kind="stable")
    counts = _occurrences(points)[order]
    for bit in range(int(counts.max()).bit_length()):
        odd = np.flatnonzero(counts & ((2 << bit) - 1) == 1 << bit)
        regions = ((Points.listed(order[each]),) for each in (odd, odd - (1 << bit)))
        yield Contribution(bit - 64, peer, 0, *regions)
    return np.sort(order[counts == 0])


def host_list(values: Any, name: str, least: int | None = None) -> Integers:
    return integer_list(on_host(values), name, least)


def first_repeat(ordered: Integers) -> int | None:
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1])
    return int(repeats[0]) if len(repeats) else None


def as_lists(parts: Mapping[int, Integers]) -> Lists:
    return {peer: Points.listed(points) for peer, points in parts.items()}


def end_to_end(counts: Mapping[int, int]) -> Lists:
    """Consecutive ranges of points, one for each rank in `counts`."""
    starts = accumulate(counts.values(), initial=0)
    return {peer: Points(start, n) for (peer, n), start in zip(counts.items(), starts)}  # noqa: B905


def from_lists(group: Group, send: Any, recv: Any) -> Mesh:
    with group.together():
        sends, recvs = _checked(send, "send", group.size), _checked(recv, "recv", group.size)
        ghosts = np.sort(np.concatenate([np.empty(0, np.int64), *recvs.values()]))
        if (at := first_repeat(ghosts)) is not None:
            raise ValueError(f"recv names point {ghosts[at]} twice")
        for points in sends.values():
            if len(both := points[np.isin(points, ghosts)]):
                raise ValueError(f"point {both[0]} is in both send and recv, but only owners send")
    coming = group.announce({peer: len(points) for peer, points in sends.items() if len(points)})
    with group.together():
        for peer in sorted({*coming, *recvs}):
            if coming.get(peer, 0) != len(recvs.get(peer, ())):
                raise ValueError(
                    f"rank {peer} sends {coming.get(peer, 0):,} point(s), but recv lists "
                    f"{len(recvs.get(peer, ())):,} for it"
                )
        pattern = Mesh(group.rank, as_lists(sends), as_lists(recvs), None)
    return pattern


def _checked(lists: Any, name: str, size: int) -> dict[int, Integers]:
    if not isinstance(lists, Mapping):
        raise TypeError(
            f"{name} must map ranks to lists of indices, but is a {type(lists).__name__}"
        )
    for peer in lists:
        if not 0 <= integer(peer, f"a rank in {name}") < size:
            raise ValueError(f"{name} names rank {peer}, but there are {size} rank(s)")
    return {int(peer): host_list(points, f"{name}[{peer}]", 0) for peer, points in lists.items()}


def to_ranks(meeting: Meeting, ranks: Any, index: Any, size: Any) -> Listed:
    with meeting:
        group = meeting.group
        ranks = host_list(ranks, "ranks", -1)
        if ranks.max(initial=0) >= group.size:
            raise ValueError(f"ranks names rank {ranks.max()}, but there are {group.size} rank(s)")
        order, counts = by_rank(ranks, group.size)
        length = len(ranks) if size is None else integer(size, "size", 0)
        if index is None and length != len(ranks):
            raise ValueError(f"without an index, size must be that of ranks, {len(ranks):,}")
        if index is not None:
            index = host_list(index, "index", 0)
            if len(index) != len(ranks):
                raise ValueError(f"index has {len(index):,} entries, but ranks has {len(ranks):,}")
            least = int(index.max(initial=-1)) + 1
            if (length := least if size is None else length) < least:
                raise ValueError(f"index names point {least - 1:,}, but size is {length:,}")
            order = index[order]
        meeting.flags = index is not None and first_repeat(np.sort(order)) is not None
        meeting.notes = counts
    coming, repeats = meeting.notes, bool(meeting.flags)
    if length >= 1 << 31:
        return ListedRoute(
            group.rank, as_lists(split(order, counts)), end_to_end(coming), length, repeats
        )
    own = Sorted(view_of(order.astype(np.int32).view(np.uint8)), counts, length)
    return SortedRoute(group.rank, own, coming, repeats)
