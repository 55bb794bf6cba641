"""Headers and payloads in the wire's own messages, for a peer that shares no memory.

A payload lies right behind its header. One that is too large for the receiver's buffer follows in a
second message, so that none is truncated. The buffer then grows to that size.
"""

import struct

from ...memory import Gpu, View, bytes_in, host_view
from ..exchanging import ARRIVED_WORDS
from ..groups import Group
from ..tallies import HEADER
from ..wires import Request

HEADER_FORMAT = struct.Struct(f"{ARRIVED_WORDS}q")
_HEADER_BYTES = HEADER_FORMAT.size


class Messages:
    """The messages to and from one peer. The `fit_` methods return whether the buffer is new."""

    def __init__(self, group: Group, peer: int) -> None:
        assert group.wire is not None
        self._wire, self._address = group.wire, (peer, group.tag + HEADER)
        # The size of the largest payload that the peer's buffer holds.
        self.room = 0
        self.receive: Request = None
        self._sends: dict[int, Request] = {}
        self._outbox = self._inbox = host_view(0, [])
        self._pinned = [False, False]
        self.fit_outbox(None)
        self.fit_inbox(0, None)

    def fit_outbox(self, gpu: Gpu | None) -> bool:
        if self._outbox.shape[0] >= _HEADER_BYTES + self.room and self._pinned[0] >= bool(gpu):
            return False
        self._outbox, self._pinned[0] = host_view(_HEADER_BYTES + self.room, [], gpu), bool(gpu)
        self.front = self._outbox.as_numpy().data[:_HEADER_BYTES]
        self.free_sends()
        return True

    def fit_inbox(self, room: int, gpu: Gpu | None) -> bool:
        if self._inbox.shape[0] >= _HEADER_BYTES + room and self._pinned[1] >= bool(gpu):
            return False
        inbox = host_view(max(_HEADER_BYTES + room, self._inbox.shape[0]), [], gpu)
        if self.receive is not None:
            self._wire.free(self.receive)
        self._inbox, self.arrived, self._pinned[1] = (
            inbox,
            inbox.as_numpy().data[:_HEADER_BYTES],
            bool(gpu),
        )
        self.receive = self._wire.prepare(inbox, *self._address, sending=False)
        return True

    def outgoing(self, nbytes: int) -> tuple[View, Request]:
        """Room for a payload behind the header, and the request that sends both."""
        if nbytes not in self._sends:
            whole = bytes_in(self._outbox, 0, _HEADER_BYTES + nbytes)
            self._sends[nbytes] = self._wire.prepare(whole, *self._address, sending=True)
        return bytes_in(self._outbox, _HEADER_BYTES, nbytes), self._sends[nbytes]

    def incoming(self, nbytes: int) -> View:
        return bytes_in(self._inbox, _HEADER_BYTES, nbytes)

    def free_sends(self) -> None:
        while self._sends:
            self._wire.free(self._sends.popitem()[1])

    def close(self) -> None:
        self.free_sends()
        self._wire.give_up(self.receive, True)
