"""A rank's part of a mesh that is given whole: its points, their neighbours, and its elements."""

from typing import Any

import numpy as np

from ...comm import Group
from ...layout import Integers, integer, integers
from ...packing import on_host
from .ids import mesh_from_ids
from .lists import Mesh, host_list
from .topology import even_edges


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
        mine = _owned(group, greatest + 1 if owner is None else owner)
        agreed["the number of points"] = len(mine)
        if low < 0 or high >= len(mine):
            raise ValueError(
                f"elements names point {low if low < 0 else high}, but there are {len(mine):,}"
            )
        rows = np.flatnonzero(mine[elements].any(axis=1))
        ends = elements[rows].astype(np.int64)
        owned, ghosts = np.flatnonzero(mine), np.unique(ends[~mine[ends]])
    mesh = mesh_from_ids(group, owned, ghosts)
    behind = len(owned) + np.searchsorted(ghosts, ends)
    mesh.elements = rows, np.where(mine[ends], np.searchsorted(owned, ends), behind)
    mesh.count = len(mine)
    return mesh


def _owned(group: Group, owner: Any) -> Integers:
    """For each point, whether it is this rank's."""
    if isinstance(owner, (int, np.integer)):
        mine = np.zeros(integer(owner, "the number of points", 0), bool)
        mine[slice(*even_edges(len(mine), group.size)[group.rank : group.rank + 2])] = True
        return mine
    ranks = host_list(owner, "owner", 0)
    if ranks.max(initial=0) >= group.size:
        raise ValueError(f"owner names rank {ranks.max()}, but there are {group.size} rank(s)")
    return np.equal(ranks, group.rank)
