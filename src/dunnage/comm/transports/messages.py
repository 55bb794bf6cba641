"""Payloads in the wire's own messages, which also carry the headers of all other transports.

A payload lies right behind its header. One that is larger than the receiver has room for follows
in a second message, so that none is ever cut short, and names the room to keep from then on.
"""

from collections.abc import Callable

from ...memory import Gpu, View, bytes_in, host_view
from ..tallies import HEADER
from ..wires import BRIEF_BYTES, Request
from .interface import FOLLOWS, HEADER_FORMAT, Header, Outbox, Peer, Transport

# The header, and after it any offer.
_FRONT = BRIEF_BYTES
_MOST_SENDS = 16


class Messages(Transport):
    reason = "the transport setting asks for it, or the values are too few or in several places"

    def __init__(self, peer: Peer) -> None:
        super().__init__(peer)
        self.name, self._tag = peer.wire.name, peer.group.tag + HEADER
        self.receive: Request = None
        self._agreed_room = 0
        self._sends: dict[tuple[int, bool], Request] = {}
        self._new_outbox(0, None)
        self._new_inbox(0)

    def _new_outbox(self, room: int, gpu: Gpu | None) -> None:
        outbox = host_view(_FRONT + room, [], gpu)
        self._free_sends()
        self._outbox, self._outbox_gpu, self.front = outbox, gpu, outbox.as_numpy().data

    def _new_inbox(self, room: int) -> None:
        wire, inbox = self.peer.wire, host_view(_FRONT + room, [], self.peer.gpu)
        if self.receive is not None:
            wire.free(self.receive)
        self._inbox, self._front_in = inbox, inbox.as_numpy().data[:_FRONT]
        self.arrived = self._front_in[: HEADER_FORMAT.size]
        prepare = wire.prepare if room else wire.prepare_brief
        self.receive = prepare(inbox, self.peer.rank, self._tag, sending=False)
        self.peer.changes += 1

    def pin(self) -> None:
        """The fields are on a GPU now, which must be able to read what comes."""
        self._new_inbox(self._inbox.shape[0] - _FRONT)

    def _free_sends(self) -> None:
        while self._sends:
            self.peer.wire.free(self._sends.popitem()[1])
        self.peer.changes += 1

    def send(self, inline: int) -> Request:
        """The request for a header with so many bytes of payload."""
        peer, key = self.peer, (inline, not self._agreed_room)
        if key not in self._sends:
            if len(self._sends) > _MOST_SENDS:
                self._free_sends()
            prepare = peer.wire.prepare if self._agreed_room else peer.wire.prepare_brief
            whole = bytes_in(self._outbox, 0, _FRONT + inline)
            self._sends[key] = prepare(whole, peer.rank, self._tag, sending=True)
        return self._sends[key]

    def agree(self, room: int) -> None:
        """The peer is being told to keep this much room."""
        if room > self._agreed_room:
            self._agreed_room = room
            self.peer.changes += 1

    def outbox(self, nbytes: int, gpu: Gpu | None, parity: int) -> Outbox:
        if nbytes > self._agreed_room:
            return Outbox(host_view(nbytes, [], gpu), nbytes, follows=True)
        if self._outbox.shape[0] < _FRONT + nbytes or (gpu and self._outbox_gpu is None):
            self._new_outbox(self._agreed_room, gpu or self._outbox_gpu)
        return Outbox(bytes_in(self._outbox, _FRONT, nbytes))

    def offered(self) -> bytes:
        return self._front_in[HEADER_FORMAT.size :].tobytes()

    def inbox(self, header: Header, gpu: Gpu | None) -> View:
        if header.state != FOLLOWS:
            return bytes_in(self._inbox, _FRONT, header.nbytes)
        if _FRONT + header.place > self._inbox.shape[0]:
            self._new_inbox(header.place)
        return host_view(header.nbytes, [], gpu)

    def close(self) -> Callable[[], bool]:
        self._free_sends()
        self.peer.wire.give_up(self.receive, True)
        return super().close()
