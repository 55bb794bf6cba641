"""A rank's part of a mesh that is given whole: its points, their neighbours, and its elements."""

import zlib
from typing import Any

import numpy as np

from ...comm import Group, deliver
from ...layout import Integers, integer, integers
from ...packing import on_host
from .ids import mesh_from_ids
from .lists import Mesh, host_list
from .topology import even_edges

FROM_ZERO = "ids start at 0, so subtract 1 from ids that start at 1"


def mesh_from_graph(group: Group, elements: Any, owner: Any) -> Mesh:
    with group.together():
        elements = integers(on_host(elements), "elements")
        if elements.shape == (0,):
            elements = elements.reshape(0, 2)
        if elements.ndim != 2:
            raise ValueError(
                f"elements needs a row of ids for each element, but has shape {elements.shape}"
            )
        low, high = (int(elements.min()), int(elements.max())) if elements.size else (0, -1)
    greatest = group.reduce(high, max)
    with group.together() as agreed:
        owners = _owners(group, greatest + 1 if owner is None else owner)
        agreed["the number of points"] = len(owners)
        agreed["the checksum of owner"] = zlib.crc32(owners.data)
        if low < 0 or high >= len(owners):
            hint = f"; {FROM_ZERO}" * (low > 0 and high == len(owners))
            raise ValueError(
                f"elements names point {low if low < 0 else high}, but there are "
                f"{len(owners):,}{hint}"
            )
        mine = owners == group.rank
        rows = np.flatnonzero(mine[elements].any(axis=1))
        ends = elements[rows].astype(np.int64)
        owned, ghosts = np.flatnonzero(mine), np.unique(ends[~mine[ends]])
    _check_complete(group, elements, owners, ends)
    mesh = mesh_from_ids(group, owned, ghosts)
    behind = len(owned) + np.searchsorted(ghosts, ends)
    mesh.elements = rows, np.where(mine[ends], np.searchsorted(owned, ends), behind)
    mesh.count = len(mine)
    return mesh


def _owners(group: Group, owner: Any) -> Integers:
    """Each point's rank."""
    dtype = np.min_scalar_type(group.size)
    if isinstance(owner, (int, np.integer)):
        edges = even_edges(integer(owner, "the number of points", 0), group.size)
        return np.repeat(np.arange(group.size, dtype=dtype), np.diff(edges))
    ranks = host_list(owner, "owner", 0)
    if ranks.max(initial=0) >= group.size:
        raise ValueError(f"owner names rank {ranks.max()}, but there are {group.size} rank(s)")
    return ranks.astype(dtype)


def _check_complete(group: Group, elements: Integers, owners: Integers, own: Integers) -> None:
    """Raise on every rank unless each has all the elements of its points that any rank has."""
    if group.size == 1:
        return
    forms = group.reduce(
        {(elements.shape, zlib.crc32(np.ascontiguousarray(elements).data))}, _first_few
    )
    if len(forms) == 1:
        return
    width = group.reduce(elements.shape[1] if len(elements) else 0, max)
    with group.together():
        if len(elements) and elements.shape[1] != width:
            raise ValueError(f"elements has rows of {elements.shape[1]} ids, but others of {width}")
        ranks = owners[elements]
        peers = set(np.unique(ranks).tolist()) - {group.rank}
        outgoing = {peer: elements[(ranks == peer).any(axis=1)] for peer in sorted(peers)}
    arrived, counts = deliver(group, outgoing)
    with group.together():
        theirs = arrived.reshape(-1, max(width, 1))
        if len(lacking := np.flatnonzero(~np.isin(_hashes(theirs), _hashes(own)))):
            sender = np.repeat(list(counts), list(counts.values()))[lacking[0] * width]
            raise ValueError(
                f"rank {group.rank} lacks elements of its own points, such as "
                f"{tuple(theirs[lacking[0]].tolist())}, which rank {sender} has; give each rank "
                "all elements that have one of its points"
            )


def _first_few(first: set[Any], second: set[Any]) -> set[Any]:
    return set(sorted(first | second)[:2])


def _hashes(rows: Integers) -> Integers:
    """Of each row's points, in any order."""
    mixed = rows.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return mixed.sum(axis=1)  # type: ignore[no-any-return]
