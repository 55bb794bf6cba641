"""The link to one peer.

In every exchange each side sends the other a message on the wire, which starts with a header. The
sender picks the payload's transport. One that needs memory on both sides is offered behind a
header, and until it is ready payloads go on the wire. So finishing an exchange needs only that the
peer has started it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..memory import Gpu, View
from .logs import log
from .tallies import PAYLOAD
from .transports.interface import (
    FOLLOWS,
    HEADER_FORMAT,
    MESSAGES,
    STEADY,
    Header,
    Peer,
    Transport,
)
from .transports.messages import Messages
from .wires import Request, this_node


class Outgoing(NamedTuple):
    """How a message leaves. Only a `steady` one, with nothing to do `once`, can leave again."""

    rank: int
    payload: View
    front: memoryview
    header: bytes
    request: Request
    once: list[Callable[[], None]]
    steady: bool


class Link:
    def __init__(self, peer: Peer, make: Callable[[int, Peer], Transport]) -> None:
        self.peer, self.rank, self._make = peer, peer.rank, make
        self.messages = Messages(peer)
        self.transports: dict[int, Transport] = {MESSAGES: self.messages}
        self.chosen: Transport = self.messages
        self._logged: object = None
        # The request and the buffer of a payload that follows its header.
        self.following: tuple[Request, View] | None = None

    def transport(self, way: int) -> Transport:
        if way not in self.transports:
            self.transports[way] = self._make(way, self.peer)
        return self.transports[way]

    def _message(self, header: Header, payload: View, inline: int, handle: bytes) -> Outgoing:
        text, request = HEADER_FORMAT.pack(*header) + handle, self.messages.send(inline)
        return Outgoing(
            self.rank, payload, self.messages.front[: len(text)], text, request, [], True
        )

    def failure(self, prompt: bool) -> Outgoing:
        """A header that tells the peer not to expect any values."""
        header = Header(node=this_node(), prompt=prompt)
        return self._message(header, self.messages.outbox(0, None, 0).buffer, 0, b"")

    def outgoing(
        self, header: Header, way: int, gpu: Gpu | None, parity: int, lasting: bool
    ) -> Outgoing:
        """Make room for a payload. Only for a `lasting` link is anything set up for the next."""
        peer, nbytes, offer = self.peer, header.nbytes, None
        if gpu is not None and peer.gpu is None:
            peer.gpu = gpu
            self.messages.pin()
        transport = self.transport(way := way if nbytes else MESSAGES)
        outbox = transport.outbox(nbytes, gpu, parity)
        if outbox is None and lasting and not transport.refusal:
            offer = transport.offer(nbytes, gpu)
        steady = outbox is not None or bool(transport.refusal)
        if nbytes:
            self.chosen = self.messages if outbox is None and steady else transport
        if nbytes and steady:
            self._log(transport, gpu)
        header = header._replace(node=this_node(), on_gpu=gpu is not None)
        header = header._replace(offer=way) if offer else header
        if outbox is None:
            way, outbox = MESSAGES, self.messages.outbox(nbytes, gpu, parity)
        place = outbox.place if way != MESSAGES or (steady and lasting) else 0
        state = FOLLOWS if outbox.follows else STEADY
        header = header._replace(place=place, transport=way, state=state)
        inline = nbytes if way == MESSAGES and not outbox.follows else 0
        message = self._message(header, outbox.buffer, inline, offer.handle if offer else b"")
        if outbox.follows:
            message.once.append(partial(self._send_following, outbox.buffer, place))
        if offer:
            message.once.append(offer.made)
        return message._replace(steady=steady and not message.once)

    def _log(self, tried: Transport, gpu: Gpu | None) -> None:
        if self._logged != (choice := (self.chosen.name, gpu)):
            self._logged, group = choice, self.peer.group
            why = tried.reason if tried is self.chosen else f"not {tried.name}, as {tried.refusal}"
            place = gpu.name if gpu else "the host"
            log.info(
                "rank %d: values on %s go to rank %d by %s: %s",
                *(group.rank, place, self.rank, self.chosen.name, why),
            )

    def _send_following(self, payload: View, room: int) -> None:
        peer = self.peer
        self.messages.agree(room)
        peer.group.tally.messages[peer.rank, PAYLOAD, True] += 1
        self.following = (peer.wire.send(payload, peer.rank, peer.group.tag + PAYLOAD), payload)

    def header(self) -> Header:
        return Header(*HEADER_FORMAT.unpack(self.messages.arrived))

    def incoming(self, header: Header, gpu: Gpu | None) -> View:
        """Where the peer's payload lies, or must be received if it follows."""
        peer = self.peer
        peer.wire.nodes[peer.rank] = header.node
        if header.on_gpu and not peer.has_gpu:
            peer.has_gpu = True
            peer.changes += 1
        if header.offer != MESSAGES:
            self.transport(header.offer).accept(self.messages.offered())
        return self.transport(header.transport).inbox(header, gpu)
