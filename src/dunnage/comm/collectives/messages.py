"""Collectives between nodes, built from point-to-point messages.

MPI's and Gloo's own collectives would know the network better. But neither can be abandoned after a
timeout or Ctrl-C without breaking the communicator for all other objects.
"""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ...kernel import KERNELS, counters
from ...memory import view_of
from ..groups import Group

Bytes = NDArray[np.uint8]

# A longer array is reduced in parts, which bounds the buffer. A part is halved at multiples of
# _GRAIN bytes, so that no value is split.
_PART_BYTES, _GRAIN = 8 << 20, 64
_COMBINER = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


def bytes_at(address: int, nbytes: int) -> Bytes:
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), np.uint8)


def combine_into(combiner: int, out: Bytes, first: Bytes, second: Bytes) -> None:
    sources = np.array([first.ctypes.data, second.ctypes.data])
    _COMBINER(combiner)(out.ctypes.data, sources.ctypes.data, 2, len(out))
    counters[KERNELS] += 1


def _trade(
    group: Group, sent: Sequence[tuple[int, Bytes]], received: Sequence[tuple[int, Bytes]]
) -> None:
    group.trade(*([(peer, view_of(part)) for peer, part in parts] for parts in (sent, received)))


def reduce(group: Group, among: Sequence[int], values: Bytes, combiner: int) -> None:
    """Allreduce in place, by Rabenseifner's halving and doubling. One rank sums each value."""
    own, whole = among.index(group.rank), 1 << (len(among).bit_length() - 1)
    # An abandoned request goes on using its buffer, so that must not be the caller's memory.
    buffers = np.empty((2, min(len(values), _PART_BYTES)), np.uint8)
    for start in range(0, len(values), _PART_BYTES):
        original = values[start : start + _PART_BYTES]
        part, spare = buffers[:, : len(original)]
        part[:] = original
        # Ranks beyond a power of two hand their values to another, and get the result back.
        helpers = [(among[own + whole], spare)] if own + whole < len(among) else []
        if own >= whole:
            _trade(group, [(among[own - whole], part)], [(among[own - whole], spare)])
            original[:] = spare
            continue
        _trade(group, [], helpers)
        if helpers:
            combine_into(combiner, part, part, spare)
        halvings, kept = [], part
        for bit in range(whole.bit_length() - 1):
            peer, middle = among[own ^ (1 << bit)], len(kept) // 2 & -_GRAIN
            halves = kept[:middle], kept[middle:]
            kept, given = halves[::-1] if own >> bit & 1 else halves
            _trade(group, [(peer, given)], [(peer, spare[: len(kept)])])
            combine_into(combiner, kept, kept, spare)
            halvings.append((peer, kept, given))
        for peer, kept, given in reversed(halvings):
            _trade(group, [(peer, kept)], [(peer, given)])
        _trade(group, [(peer, part) for peer, _ in helpers], [])
        original[:] = part


def gather(
    group: Group, own: Bytes, whole: Bytes | None, counts: Sequence[int], root: int | None
) -> None:
    """Gather the ranks' bytes on the root.

    With no root, they are gathered on one rank and then broadcast down a binomial tree.
    """
    rank, size = group.rank, group.size
    first = int(np.argmax(counts)) if root is None else root
    if rank == first:
        assert whole is not None
        ends = zip(accumulate(counts), counts, strict=True)
        parts = dict(enumerate(whole[end - count : end] for end, count in ends))
        parts.pop(rank)[:] = own
        _trade(group, [], list(parts.items()))
    else:
        _trade(group, [(first, own)], [])
    if root is None:
        assert whole is not None
        distance = (rank - first) % size
        if distance:
            _trade(group, [], [((rank - (1 << distance.bit_length() - 1)) % size, whole)])
        steps = (1 << bit for bit in range(distance.bit_length(), size.bit_length()))
        _trade(
            group, [((rank + step) % size, whole) for step in steps if distance + step < size], []
        )
