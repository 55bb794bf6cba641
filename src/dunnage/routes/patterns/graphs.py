"""A rank's part of a mesh: its points, their neighbours, and its elements."""

import zlib
from typing import Any

import numpy as np

from ...comm import Group, deliver, split
from ...layout import Integers, integer
from .elements import PADDING, padded_elements, widened
from .ids import mesh_from_ids
from .lists import Mesh, host_list
from .sorting import by_rank
from .topology import as_flag, even_edges

FROM_ZERO = "ids start at 0, so subtract 1 from ids that start at 1"


class _Owners:
    """Each point's rank. Equal ranges of points need no list."""

    def __init__(self, group: Group, owner: Any) -> None:
        self._rank, self._ranks = group.rank, None
        if isinstance(owner, (int, np.integer)):
            self.count, self.checksum = integer(owner, "the number of points", 0), 0
            self._edges = even_edges(self.count, group.size)
            return
        ranks = host_list(owner, "owner", 0)
        if ranks.max(initial=0) >= group.size:
            raise ValueError(f"owner names rank {ranks.max()}, but there are {group.size} rank(s)")
        # The last entry is for the padding.
        self._ranks = np.append(ranks, PADDING).astype(np.min_scalar_type(-group.size))
        self.count, self.checksum = len(ranks), zlib.crc32(self._ranks.data)

    def of(self, ids: Integers) -> Integers:
        """Padding has the rank -1."""
        if self._ranks is None:
            return np.searchsorted(self._edges, ids, "right") - 1
        return self._ranks[ids]

    def are_own(self, ids: Integers) -> Any:
        if self._ranks is None:
            return (ids >= self._edges[self._rank]) & (ids < self._edges[self._rank + 1])
        return self._ranks[ids] == self._rank

    def own(self) -> Integers:
        if self._ranks is None:
            return np.arange(*self._edges[self._rank : self._rank + 2])
        return np.flatnonzero(self._ranks == self._rank)


def mesh_from_graph(group: Group, elements: Any, owner: Any, partitioned: Any) -> Mesh:
    with group.together() as agreed:
        agreed["partitioned"] = partitioned = as_flag(partitioned, "partitioned")
        elements = padded_elements(elements)
        high = int(elements.max(initial=PADDING))
    # A rank with no elements may not know their width.
    highs, counts, widths = zip(*group.gather((high, *elements.shape)), strict=True)
    width = max((n for n, count in zip(widths, counts, strict=True) if count), default=widths[0])
    with group.together() as agreed:
        owners = _Owners(group, max(highs) + 1 if owner is None else owner)
        agreed["the number of points"] = owners.count
        agreed["the checksum of owner"] = owners.checksum
        _check_ids(elements, high, owners.count)
        elements = widened(elements, width)
    if partitioned:
        rows, ends = _at_their_owners(group, elements, owners, sum(counts[: group.rank]))[:2]
    else:
        rows = np.flatnonzero(owners.are_own(elements).any(axis=1))
        ends = elements[rows].astype(np.int64)
        _check_complete(group, elements, owners, ends)
    owned, mine = owners.own(), owners.are_own(ends)
    others = ~mine & (ends != PADDING)
    ghosts, places = np.unique(ends[others], return_inverse=True)
    ends[others], ends[mine] = len(owned) + places, np.searchsorted(owned, ends[mine])
    mesh = mesh_from_ids(group, owned, ghosts)
    mesh.elements, mesh.count = (rows, ends), owners.count
    return mesh


def _check_ids(elements: Integers, high: int, count: int) -> None:
    low = int(elements.min(initial=1))
    if low < PADDING or high >= count:
        from_one = high == count and not (elements == 0).any()
        raise ValueError(
            f"elements names point {low if low < PADDING else high}, but there are {count:,}"
            + f"; {FROM_ZERO}" * from_one
        )


def _at_their_owners(
    group: Group, elements: Integers, owners: _Owners, first: int
) -> tuple[Integers, Integers, dict[int, int]]:
    """Send each element to the ranks of its points.

    Gives the numbers of those that come, their rows, and how many come from each rank.
    """
    ranks, width = np.sort(owners.of(elements), axis=1), elements.shape[1] + 1
    ranks[:, 1:][ranks[:, 1:] == ranks[:, :-1]] = PADDING
    rows, columns = np.nonzero(ranks != PADDING)
    order, counts = by_rank(ranks[rows, columns], group.size)
    del ranks, columns
    rows = rows[order]
    arrived, sizes = deliver(group, split(np.column_stack([rows + first, elements[rows]]), counts))
    arrived = arrived.reshape(-1, width)
    senders = {peer: size // width for peer, size in sizes.items()}
    return arrived[:, 0].copy(), arrived[:, 1:].copy(), senders


def _check_complete(group: Group, elements: Integers, owners: _Owners, own: Integers) -> None:
    """Raise on every rank unless each has all the elements of its points that any rank has."""
    if group.size == 1:
        return
    forms = group.reduce(
        {(elements.shape, zlib.crc32(np.ascontiguousarray(elements).data))}, _first_few
    )
    if len(forms) == 1:
        return
    _, theirs, senders = _at_their_owners(group, elements, owners, 0)
    with group.together():
        if len(lacking := np.flatnonzero(~np.isin(_hashes(theirs), _hashes(own)))):
            row, sender = (
                theirs[lacking[0]],
                np.repeat(list(senders), list(senders.values()))[lacking[0]],
            )
            raise ValueError(
                f"rank {group.rank} lacks elements of its own points, such as "
                f"{tuple(row[row != PADDING].tolist())}, which rank {sender} has; give each rank "
                "all elements that have one of its points, or pass partitioned=True"
            )


def _first_few(first: set[Any], second: set[Any]) -> set[Any]:
    return set(sorted(first | second)[:2])


def _hashes(rows: Integers) -> Integers:
    """A hash of each row's points, which ignores their order and any padding."""
    mixed = rows.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return mixed.sum(axis=1)  # type: ignore[no-any-return]
