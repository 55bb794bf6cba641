"""Notices: short messages that a rank may get at any time, and reads when it next polls."""

import pickle
import threading
from typing import NamedTuple

from ..memory import view_of
from . import orphan_requests
from .wires import NOTICE, NOTICE_BYTES, Fault, Wire

# Beyond this many ranks, news of a fault is passed on from rank to rank.
_MOST_TOLD = 64

# No thread may be reading notices while MPI shuts down.
reading = threading.RLock()


class _Abandoned(NamedTuple):
    number: int
    fault: Fault


class _Ended(NamedTuple):
    rank: int
    # By their groups' numbers, how many runs the rank has queued on streams.
    runs: dict[int, int]


def send(wire: Wire, peer: int, notice: object) -> None:
    text = view_of(bytearray(pickle.dumps(notice, pickle.HIGHEST_PROTOCOL)))
    assert text.shape[0] <= NOTICE_BYTES
    orphan_requests.adopt(wire, wire.send(text, peer, NOTICE), text)


def read(wire: Wire) -> None:
    """Process the notices that have arrived. Deadlock probes are queued in `wire.probes`."""
    with reading:
        for text in () if wire.closed else wire.notices():
            notice = pickle.loads(text)
            if isinstance(notice, _Ended):
                wire.ended_ranks[notice.rank] = notice.runs
            elif not isinstance(notice, _Abandoned):
                wire.probes.append(notice)
            elif wire.learn(*notice) and wire.size > _MOST_TOLD:
                tell_fault(wire, *notice)


def _partners(wire: Wire) -> set[int]:
    """All other ranks, or in a large job those that are a power of two away."""
    rank, size = wire.rank, wire.size
    if size <= _MOST_TOLD:
        return set(range(size)) - {rank}
    steps = [sign << bit for bit in range(size.bit_length()) for sign in (1, -1)]
    return {(rank + step) % size for step in steps} - {rank}


def tell_fault(wire: Wire, number: int, fault: Fault) -> None:
    wire.abandoned[number] = fault
    for peer in _partners(wire) - wire.ended_ranks.keys():
        send(wire, peer, _Abandoned(number, fault))


def tell_end(wire: Wire) -> set[int]:
    """Tell the ranks that could wait for this one. Gives those that were told."""
    read(wire)
    tallies = list(wire.tallies.items())
    peers = _partners(wire).union(wire.near, *(tally.peers for _, tally in tallies))
    runs = [(number, tally.runs_begun) for number, tally in tallies if tally.has_plans]
    told = peers - wire.ended_ranks.keys() - {wire.rank}
    for peer in told:
        send(wire, peer, _Ended(wire.rank, dict(runs[-128:])))
    return told
