"""Brief messages between the ranks of one node, through rings in shared memory.

A wire uses these if its library has nothing quicker than sockets. Each rank's memory has a ring for
each other rank of its node. Plain loads and stores order them, which only x86-64 promises.
"""

import pickle
import platform
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ...memory import SharedBytes
from ..wires import BRIEF_BYTES, this_node

_SLOTS = 256
# The two counts have a cache line each.
_RING = np.dtype(
    [
        ("written", "i8", 8),
        ("read", "i8", 8),
        ("tags", "i8", _SLOTS),
        ("texts", "u1", _SLOTS * BRIEF_BYTES),
    ]
)

# Gives all ranks' bytes, for a step's name and this rank's own.
Gather = Callable[[str, bytes], list[bytes]]


class _Ring:
    def __init__(self, memory: SharedBytes, number: int) -> None:
        ring = memory.view.as_numpy().view(_RING)[number : number + 1]
        # The memory is on offer for as long as this process listens.
        self._memory = memory
        self.written, self.read, self.tags, self.texts = (
            ring[name][0].data for name in _RING.names or ()
        )


class Mailbox:
    """Messages to and from one peer. Those with one tag keep their order."""

    def __init__(self, outgoing: _Ring, incoming: _Ring, alive: Callable[[], bool]) -> None:
        self._out, self._in, self.alive = outgoing, incoming, alive
        self._unsent: deque[tuple[int, bytes]] = deque()
        self._arrived: dict[int, list[bytes]] = {}
        self._lock = threading.Lock()

    def send(self, tag: int, text: memoryview) -> None:
        self._unsent.append((tag, text.tobytes()))

    def sent(self) -> bool:
        """Whether the ring has had room for all."""
        ring = self._out
        with self._lock:
            while self._unsent and (count := ring.written[0]) - ring.read[0] < _SLOTS:
                (tag, text), slot = self._unsent.popleft(), count % _SLOTS
                ring.tags[slot] = tag
                ring.texts[slot * BRIEF_BYTES : (slot + 1) * BRIEF_BYTES] = text
                ring.written[0] = count + 1
            return not self._unsent

    def take(self, tag: int, into: memoryview) -> bool:
        ring = self._in
        with self._lock:
            while (count := ring.read[0]) < ring.written[0]:
                slot = count % _SLOTS
                text = ring.texts[slot * BRIEF_BYTES : (slot + 1) * BRIEF_BYTES].tobytes()
                self._arrived.setdefault(ring.tags[slot], []).append(text)
                ring.read[0] = count + 1
            if tag not in self._arrived:
                return False
            into[:] = self._arrived[tag].pop(0)
            if not self._arrived[tag]:
                del self._arrived[tag]
            return True


def open_mailboxes(rank: int, gather: Gather) -> dict[int, Mailbox]:
    """One for each peer with which both sides could map the other's memory. Collective."""
    nodes = gather("nodes", b"%d" % this_node())
    near = [peer for peer, node in enumerate(nodes) if node == nodes[rank]]
    mine, theirs = None, {}
    if len(near) > 1 and platform.machine() == "x86_64":
        with suppress(OSError):
            mine = SharedBytes.create(len(near) * _RING.itemsize, None)
    handles = gather("handles", mine.handle if mine else b"-")
    for peer in near:
        if mine and peer != rank and handles[peer] != b"-":
            with suppress(OSError):
                theirs[peer] = SharedBytes.open(handles[peer], None, False)
    mapped = gather("mapped", pickle.dumps(set(theirs)))
    return {
        peer: Mailbox(
            _Ring(memory, near.index(rank)), _Ring(mine, near.index(peer)), memory.offered
        )
        for peer, memory in theirs.items()
        if mine and rank in pickle.loads(mapped[peer])
    }
