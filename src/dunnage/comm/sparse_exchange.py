"""Messages between ranks that do not know who will write to them, with no step over all ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..memory import view_of
from .groups import Group

Arrays = Mapping[int, NDArray[Any]]


def transfer(group: Group, outgoing: Arrays, counts: Mapping[int, int]) -> NDArray[np.int64]:
    """Send 64-bit integers. Gives those that come, one rank's after another as in `counts`."""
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
    """`transfer`, to ranks that expect nothing. Also gives how many came from each."""
    counts = group.announce({peer: values.size for peer, values in outgoing.items() if values.size})
    return transfer(group, outgoing, counts), counts


def split(values: NDArray[Any], counts: Mapping[int, int]) -> dict[int, NDArray[Any]]:
    """Each rank's part of values that lie one rank's after another."""
    parts, start = {}, 0
    for peer, count in counts.items():
        parts[peer], start = values[start : start + count], start + count
    return parts
