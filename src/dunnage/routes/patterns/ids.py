"""Patterns from global ids. Each id has a home rank, which learns its owner and answers queries."""

import operator
from typing import Any, NamedTuple

import numpy as np

from ...comm import Group, deliver, split, transfer
from ...layout import Integers
from .lists import ListedRoute, Mesh, as_lists, host_list
from .sorting import by_home, by_rank, match, suspected_repeats

# Blocks of consecutive ids share a home, so a rank with one range of ids writes to about this many
# homes.
_BLOCKS_A_RANK = 64


class _Wording(NamedTuple):
    """The arguments' names and phrases for errors, and whether even unwanted ids must be unique."""

    have: str
    want: str
    twice: str
    lost: str
    all_distinct: bool


_OF_ROUTES = _Wording(
    "have", "want", "is had twice, by", "which rank {} wants, is had by no rank", False
)
_OF_HALOS = _Wording(
    "owned", "ghosts", "is owned twice, by", "a ghost on rank {}, has no owner", True
)


class _Found(NamedTuple):
    send: dict[int, Integers]
    recv: dict[int, Integers]
    lengths: tuple[int, int]
    # Whether an id is wanted twice. This is exact only without `all_distinct`, so only for routes.
    repeats: bool


def route_from_ids(group: Group, have: Any, want: Any) -> ListedRoute:
    send, recv, lengths, repeats = _find(group, _checked(group, have, want, _OF_ROUTES), _OF_ROUTES)
    repeats = group.reduce(repeats, operator.or_)
    return ListedRoute(group.rank, as_lists(send), as_lists(recv), lengths[0], repeats)


def mesh_from_ids(group: Group, owned: Any, ghosts: Any) -> Mesh:
    lists = _checked(group, owned, ghosts, _OF_HALOS)
    ids = np.concatenate(lists)
    send, recv, lengths, _ = _find(group, lists, _OF_HALOS)
    recv = {peer: lengths[0] + points for peer, points in recv.items()}
    return Mesh(group.rank, as_lists(send), as_lists(recv), (ids, lengths[0]))


def _checked(group: Group, have: Any, want: Any, wording: _Wording) -> list[Integers]:
    with group.together():
        return [host_list(have, wording.have), host_list(want, wording.want)]


def _find(group: Group, lists: list[Integers], wording: _Wording) -> _Found:
    """This empties `lists`, so that their memory is free as soon as they are sorted."""
    want, have = lists.pop(), lists.pop()
    lengths = (len(have), len(want))
    share = group.reduce(len(have), operator.add) // group.size
    shift = max((share // _BLOCKS_A_RANK).bit_length() - 1, 0)
    told, have, told_counts = by_home(have, group.size, shift)
    asked, want, asked_counts = by_home(want, group.size, shift)

    # Each home also learns where its part starts among the sender's sorted ids, so no indices need
    # to be sent with them.
    starts = np.cumsum([0, *told_counts.values()]).tolist()
    notes = group.announce(dict(zip(told_counts, zip(told_counts.values(), starts), strict=True)))  # noqa: B905
    tellers = {peer: count for peer, (count, _) in notes.items()}
    had = transfer(group, split(have, told_counts), tellers)
    del have
    wanted, askers = deliver(group, split(want, asked_counts))

    with group.together():
        # `match` finds repeats only among the ids that it looks for, so add the likely ones.
        sought = np.append(wanted, suspected_repeats(had)) if wording.all_distinct else wanted
        entries, repeats, twice = match(had, sought)
        entries = entries[: len(wanted)]
        if twice is not None:
            repeated = had[twice]
            first, second = _ranks_at(np.flatnonzero(had == repeated)[:2], tellers)[0]
            raise ValueError(f"id {repeated} {wording.twice} rank {first} and by rank {second}")
        if len(lost := np.flatnonzero(entries < 0)[:1]):
            asker = _ranks_at(lost, askers)[0][0]
            raise ValueError(f"id {wanted[lost[0]]}, {wording.lost.format(asker)}")
        owners, numbers = _ranks_at(entries, tellers)
        shifts = np.array([start for _, start in notes.values()], np.int64)
        shifts -= np.cumsum([0, *tellers.values()])[:-1]
        answers = np.column_stack([owners, entries + shifts[numbers]])
    pairs = {home: 2 * count for home, count in asked_counts.items()}
    answers = transfer(group, split(answers, askers), pairs).reshape(-1, 2)
    owners, places = np.empty((2, lengths[1]), np.int64)
    owners[asked], places[asked] = answers.T

    order, counts = by_rank(owners, group.size)
    requested, requesters = deliver(group, split(places[order], counts))
    return _Found(split(told[requested], requesters), split(order, counts), lengths, repeats)


def _ranks_at(entries: Integers, counts: dict[int, int]) -> tuple[Integers, Integers]:
    """The rank that each entry came from, and that rank's index in `counts`."""
    numbers = np.searchsorted(np.cumsum(list(counts.values())), entries, side="right")
    return np.array(list(counts), np.int64)[numbers], numbers
