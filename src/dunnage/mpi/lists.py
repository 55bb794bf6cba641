"""The pattern of an unstructured mesh: from lists of local indices, or from global ids."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from ..layout import Integers, integer, integer_list
from ..packing import on_host
from .patterns import Contribution, Pattern, Points, Regions
from .ranks import Ranks

Lists = dict[int, Integers]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Listed(Pattern):
    axes = 1

    def __init__(self, rank: int, send: Lists, recv: Lists, length: int | None) -> None:
        self._send = {
            peer: Points.listed(points) for peer, points in sorted(send.items()) if len(points)
        }
        self._recv = {
            peer: Points.listed(points) for peer, points in sorted(recv.items()) if len(points)
        }
        self.neighbours = sorted({*self._send, *self._recv} - {rank})
        self._length = length
        self._least = max(
            (int(p.max()) + 1 for p in (*send.values(), *recv.values()) if len(p)), default=0
        )

    def check_shape(self, shape: tuple[int, ...], stagger: tuple[int, ...], name: str) -> None:
        if stagger:
            raise ValueError(f"{name} is staggered, which only a grid's fields can be")
        if self._length is not None and shape[0] != self._length:
            raise ValueError(
                f"{name} has {shape[0]:,} points, "
                f"but the owned ones and the ghosts make {self._length:,}"
            )
        if shape[0] < self._least:
            raise ValueError(
                f"{name} has {shape[0]:,} points, but the lists name point {self._least - 1:,}"
            )

    def owned(self, stagger: tuple[int, ...]) -> Regions:
        return {peer: [(points,)] for peer, points in self._send.items()}

    def ghosts(self, stagger: tuple[int, ...]) -> Regions:
        return {peer: [(points,)] for peer, points in self._recv.items()}

    def contributions(self, stagger: tuple[int, ...]) -> Iterator[Contribution]:
        lists = [points.start + points.step.offsets(points.turns) for points in self._send.values()]
        if not lists:
            return
        # The nth time that a point is named falls in round n.
        everything = np.concatenate(lists)
        order = np.argsort(everything, kind="stable")
        ordered, rounds = everything[order], np.empty_like(everything)
        rounds[order] = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
        ends = np.cumsum([0, *map(len, lists)])
        for peer, owned, (start, stop) in zip(self._send, lists, pairwise(ends), strict=True):
            order, counts = _grouped(rounds[start:stop], 0)
            for number, places in _split(order, counts).items():
                yield Contribution(
                    number, peer, 0, (Points.listed(places),), (Points.listed(owned[places]),)
                )


def _host_list(values: Any, name: str, least: int | None = None) -> Integers:
    return integer_list(on_host(values), name, least)


def _grouped(groups: Integers, size: int) -> tuple[Integers, Integers]:
    """The order that sorts by group and keeps each group's own order, and the groups' sizes."""
    counts = np.bincount(groups, minlength=size)
    # NumPy sorts narrow integers in linear time.
    return np.argsort(groups.astype(np.min_scalar_type(len(counts))), kind="stable"), counts


def _split(values: Integers, counts: Integers) -> Lists:
    ends = np.cumsum(counts)
    return {int(n): values[ends[n] - counts[n] : ends[n]] for n in np.flatnonzero(counts)}


def _first_repeat(ordered: Integers) -> int | None:
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1])
    return int(repeats[0]) if len(repeats) else None


def from_lists(ranks: Ranks, send: Any, recv: Any) -> Listed:
    with ranks.together():
        sends, recvs = _checked(send, "send", ranks.size), _checked(recv, "recv", ranks.size)
        ghosts = np.sort(np.concatenate([np.empty(0, np.int64), *recvs.values()]))
        if (at := _first_repeat(ghosts)) is not None:
            raise ValueError(f"recv names point {ghosts[at]} twice")
        for points in sends.values():
            if len(both := points[np.isin(points, ghosts)]):
                raise ValueError(f"point {both[0]} is in both send and recv, but only owners send")
    counts = np.array([len(sends.get(peer, ())) for peer in range(ranks.size)], np.int64)
    coming = ranks.swap_counts(counts)
    with ranks.together():
        for peer, count in enumerate(coming.tolist()):
            if count != len(recvs.get(peer, ())):
                raise ValueError(
                    f"rank {peer} sends {count:,} point(s), but recv lists "
                    f"{len(recvs.get(peer, ())):,} for it"
                )
        pattern = Listed(ranks.rank, sends, recvs, None)
    return pattern


def _checked(lists: Any, name: str, size: int) -> Lists:
    if not isinstance(lists, Mapping):
        raise TypeError(
            f"{name} must map ranks to lists of indices, but is a {type(lists).__name__}"
        )
    for peer in lists:
        if not 0 <= integer(peer, f"a rank in {name}") < size:
            raise ValueError(f"{name} names rank {peer}, but there are {size} rank(s)")
    return {int(peer): _host_list(points, f"{name}[{peer}]", 0) for peer, points in lists.items()}


def from_ids(ranks: Ranks, owned: Any, ghosts: Any) -> Listed:
    """Each id has a home rank, which learns who owns it and tells those who ask."""
    with ranks.together():
        owned, ghosts = _host_list(owned, "owned"), _host_list(ghosts, "ghosts")
        (told, told_counts), (asked, asked_counts) = (
            _by_home(ids, ranks.size) for ids in (owned, ghosts)
        )
    tellers, askers = ranks.swap_counts(told_counts), ranks.swap_counts(asked_counts)
    ids, indices = (ranks.swap(values, told_counts, tellers) for values in (owned[told], told))
    wanted = ranks.swap(ghosts[asked], asked_counts, askers)

    def rank_of(entry: Any, counts: Integers) -> Any:
        return np.searchsorted(np.cumsum(counts), entry, side="right")

    with ranks.together():
        order = np.argsort(ids)
        ids = ids[order]
        if (at := _first_repeat(ids)) is not None:
            first, second = sorted(rank_of(order[at : at + 2], tellers))
            raise ValueError(f"id {ids[at]} is owned twice, by rank {first} and by rank {second}")
        found = np.minimum(np.searchsorted(ids, wanted), len(ids) - 1)
        lost = np.flatnonzero(ids[found] != wanted) if len(ids) else np.arange(len(wanted))
        if len(lost):
            raise ValueError(
                f"id {wanted[lost[0]]}, a ghost on rank {rank_of(lost[0], askers)}, has no owner"
            )
        entries = order[found]
    owners, places = np.empty_like(ghosts), np.empty_like(ghosts)
    owners[asked] = ranks.swap(rank_of(entries, tellers), askers, asked_counts)
    places[asked] = ranks.swap(indices[entries], askers, asked_counts)

    order, counts = _grouped(owners, ranks.size)
    send_counts = ranks.swap_counts(counts)
    send = _split(ranks.swap(places[order], counts, send_counts), send_counts)
    return Listed(ranks.rank, send, _split(len(owned) + order, counts), len(owned) + len(ghosts))


def _by_home(ids: Integers, size: int) -> tuple[Integers, Integers]:
    # A hash spreads the ids evenly, however they are numbered.
    homes = ids.view(np.uint64) * _GOLDEN
    homes >>= np.uint64(32)
    homes %= np.uint64(size)
    return _grouped(homes.view(np.int64), size)
