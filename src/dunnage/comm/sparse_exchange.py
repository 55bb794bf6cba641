"""Exchanges of integers in which each rank has few peers, and may not know who writes to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..memory import view_of
from .groups import Group

Arrays = Mapping[int, NDArray[Any]]


def transfer(group: Group, outgoing: Arrays, counts: Mapping[int, int]) -> NDArray[np.int64]:
    """Exchange 64-bit integers. Returns those that arrive, joined in the order of `counts`."""
    arrived = np.empty(sum(counts.values()), np.int64)
    incoming = split(arrived, counts)
    if group.rank in incoming:
        incoming[group.rank][:] = outgoing[group.rank].reshape(-1)
    parts = (
        [
            (peer, view_of(np.ascontiguousarray(values, np.int64).reshape(-1).view(np.uint8)))
            for peer, values in arrays.items()
            if peer != group.rank and values.size
        ]
        for arrays in (outgoing, incoming)
    )
    with group:
        group.trade(*parts)
    return arrived


def deliver(group: Group, outgoing: Arrays) -> tuple[NDArray[np.int64], dict[int, int]]:
    """As `transfer`, when the receivers do not know the counts. Also returns those counts."""
    counts = group.announce({peer: values.size for peer, values in outgoing.items() if values.size})
    return transfer(group, outgoing, counts), counts


def split(values: NDArray[Any], counts: Mapping[int, int]) -> dict[int, NDArray[Any]]:
    """Cut an array into consecutive parts, one for each rank in `counts`."""
    parts, start = {}, 0
    for peer, count in counts.items():
        parts[peer], start = values[start : start + count], start + count
    return parts
