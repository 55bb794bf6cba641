"""The link to one neighbour, and the transports that carry its messages.

In every exchange each side sends the other an MPI message that starts with a header. The sender
picks the transport, and the header says where the payload is:

- "mpi": right behind the header. One that is larger than the receiver has room for follows in a
  second message, so that none is ever cut short.
- "shared", "ipc": in the sender's host or GPU memory, which the receiver has mapped. There are
  two halves, used in turn. A half is written again only after the receiver's next header has
  come, which it sends once it has finished reading.
- "gpu-aware": in a second message, from GPU to GPU.

Memory to map is offered in a header, and used once the answer has come. Until then payloads go
by MPI, so finishing an exchange needs only that the neighbour has started it.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..memory import DeviceError, Gpu, SharedBytes, View, bytes_in, device_view, host_view
from .library import mpi, with_bytes
from .lingering import linger

TRANSPORTS = ("mpi", "shared", "ipc", "gpu-aware")
MPI, SHARED, IPC, GPU_AWARE = range(4)
STEADY, FOLLOWS, FAILED = range(3)

_NEVER, _MAPPED, _NO_GPU_YET = range(3)
_HEADER_TAG, _PAYLOAD_TAG, _ANSWER_TAG, _CLOSE_TAG = range(4)
_FORMAT = struct.Struct("=QQQBBB?")
# The header, and after it the handle of any memory on offer.
_FRONT = 256
_PAGE = 4096


class Header(NamedTuple):
    signature: int = 0
    nbytes: int = 0
    # Where the payload starts in mapped memory; for one that follows, the room to keep from now on.
    place: int = 0
    transport: int = MPI
    state: int = FAILED
    offer: int = MPI
    on_gpu: bool = False


class Outgoing(NamedTuple):
    """How a message leaves. One with something to do `once` it is sent cannot be used again."""

    payload: View
    front: memoryview
    header: bytes
    request: Any
    once: list[Callable[[], None]]

    def seal(self) -> None:
        """Make the message ready for its request to be started."""
        self.front[:] = self.header
        for action in self.once:
            action()


class _Offer(NamedTuple):
    transport: int
    memory: SharedBytes
    # The neighbour may be reading this until it answers.
    replaced: SharedBytes | None
    answer: Any
    request: Any


class Link:
    def __init__(self, comm: Any, peer: int, nearby: bool, any_gpu: bool) -> None:
        self._comm, self.peer, self._any_gpu = comm, peer, any_gpu
        self.transport = MPI
        # Counts the changes of buffers, which make bound moves and requests stale.
        self.changes = 0
        self.receive: Any = None
        self.offer: _Offer | None = None
        self._sends: dict[int, Any] = {}
        self._mine: dict[int, SharedBytes] = {}
        self._theirs: dict[int, SharedBytes] = {}
        self._refused = set() if nearby else {SHARED, IPC}
        self._peer_lacked_gpu = self._peer_has_gpu = False
        self._lent_gpu = self._borrowed_gpu = False
        self._agreed_room = 0
        self._new_outbox(0, None)
        self._new_inbox(0, None)

    def _new_outbox(self, room: int, gpu: Gpu | None) -> None:
        outbox = host_view(_FRONT + room, [], gpu)
        self._free_sends()
        self._outbox, self._outbox_gpu, self._front = outbox, gpu, outbox.as_numpy().data

    def _new_inbox(self, room: int, gpu: Gpu | None) -> None:
        inbox = host_view(_FRONT + room, [], gpu)
        if self.receive is not None:
            self.receive.Free()
        self._inbox, self._inbox_gpu = inbox, gpu
        self.arrived = inbox.as_numpy().data[: _FORMAT.size]
        self.receive = with_bytes(self._comm.Recv_init, inbox, self.peer, _HEADER_TAG)
        self.changes += 1

    def _free_sends(self) -> None:
        while self._sends:
            self._sends.popitem()[1].Free()
        self.changes += 1

    def _message(
        self, header: Header, payload: View, inline: int = 0, handle: bytes = b""
    ) -> Outgoing:
        if inline not in self._sends:
            if len(self._sends) > 16:
                self._free_sends()
            whole = bytes_in(self._outbox, 0, _FRONT + inline)
            self._sends[inline] = with_bytes(self._comm.Send_init, whole, self.peer, _HEADER_TAG)
        text = _FORMAT.pack(*header) + handle
        return Outgoing(payload, self._front[: len(text)], text, self._sends[inline], [])

    def failure(self) -> Outgoing:
        """A header that tells the neighbour not to expect any values."""
        return self._message(Header(), bytes_in(self._outbox, _FRONT, 0))

    def outgoing(
        self, signature: int, nbytes: int, transport: int, gpu: Gpu | None, parity: int
    ) -> Outgoing:
        """Make room for a message from fields that `gpu`, if any, must be able to pack into."""
        if gpu is not None and self._inbox_gpu is None:
            self._new_inbox(self._inbox.shape[0] - _FRONT, gpu)
        self._read_answer()
        no_gpu = transport == IPC and self._peer_lacked_gpu and not self._peer_has_gpu
        transport = MPI if transport in self._refused or no_gpu or not nbytes else transport
        self.transport = transport if nbytes else self.transport
        header = Header(signature, nbytes, 0, MPI, STEADY, MPI, gpu is not None)
        mine = self._mine.get(transport)
        if mine is not None and mine.view.gpu is gpu and 2 * nbytes <= mine.size:
            header = header._replace(place=parity * mine.size // 2, transport=transport)
            return self._message(header, bytes_in(mine.view, header.place, nbytes))
        if transport == GPU_AWARE and gpu is not None:
            return self._following(header._replace(transport=transport), device_view(nbytes, gpu))
        if transport != MPI and self.offer is None:
            try:
                memory = SharedBytes.create(2 * (-(-nbytes // _PAGE) * _PAGE), gpu)
            except (OSError, DeviceError):
                self._refused.add(transport)
                return self.outgoing(signature, nbytes, transport, gpu, parity)
            header = header._replace(offer=transport)
            message = self._following(header, host_view(nbytes, [], gpu), memory.handle)
            message.once.append(partial(self._await_answer, transport, memory))
            return message
        if nbytes > self._agreed_room:
            header = header._replace(place=nbytes if transport == MPI else 0)
            return self._following(header, host_view(nbytes, [], gpu))
        if self._outbox.shape[0] < _FRONT + nbytes or (gpu and self._outbox_gpu is None):
            self._new_outbox(self._agreed_room, gpu or self._outbox_gpu)
        return self._message(header, bytes_in(self._outbox, _FRONT, nbytes), nbytes)

    def _following(self, header: Header, payload: View, handle: bytes = b"") -> Outgoing:
        def send_payload() -> None:
            self._agreed_room = max(self._agreed_room, header.place)
            linger(with_bytes(self._comm.Isend, payload, self.peer, _PAYLOAD_TAG), payload)

        message = self._message(header._replace(state=FOLLOWS), payload, 0, handle)
        message.once.append(send_payload)
        return message

    def _await_answer(self, transport: int, memory: SharedBytes) -> None:
        answer = np.zeros(1, np.uint8)
        request = self._comm.Irecv(answer, self.peer, _ANSWER_TAG)
        self.offer = _Offer(transport, memory, self._mine.pop(transport, None), answer, request)
        self._lent_gpu |= transport == IPC
        self.changes += 1

    def _read_answer(self) -> None:
        offer = self.offer
        if offer is not None and offer.request.Test():
            self.offer = None
            offer.memory.close()
            if offer.answer[0] == _MAPPED:
                self._mine[offer.transport] = offer.memory
            elif offer.answer[0] == _NEVER:
                self._refused.add(offer.transport)
            else:
                self._peer_lacked_gpu = True

    def header(self) -> Header:
        return Header(*_FORMAT.unpack(self.arrived))

    def incoming(self, header: Header, gpu: Gpu | None, requests: list[Any]) -> View:
        """Where the neighbour's payload lies, once any `requests` that this adds are done."""
        if header.on_gpu and not self._peer_has_gpu:
            self._peer_has_gpu = True
            self.changes += self._peer_lacked_gpu
        if header.offer != MPI:
            answer = np.array([self._map(header.offer)], np.uint8)
            linger(self._comm.Isend(answer, self.peer, _ANSWER_TAG), answer)
        if header.state != FOLLOWS:
            if header.transport == MPI:
                return bytes_in(self._inbox, _FRONT, header.nbytes)
            return bytes_in(self._theirs[header.transport].view, header.place, header.nbytes)
        if _FRONT + header.place > self._inbox.shape[0]:
            self._new_inbox(header.place, self._inbox_gpu)
        if header.transport == GPU_AWARE and gpu is not None:
            payload = device_view(header.nbytes, gpu)
        else:
            payload = host_view(header.nbytes, [], gpu)
        requests.append(with_bytes(self._comm.Irecv, payload, self.peer, _PAYLOAD_TAG))
        return payload

    def _map(self, transport: int) -> int:
        if transport in self._theirs:
            self._theirs.pop(transport).close()
            self.changes += 1
        self._borrowed_gpu |= transport == IPC
        gpu = self._inbox_gpu if transport == IPC else None
        if transport == IPC and gpu is None:
            return _NO_GPU_YET
        handle = self._inbox.as_numpy()[_FORMAT.size : _FRONT].tobytes()
        try:
            self._theirs[transport] = SharedBytes.open(handle, gpu, self._any_gpu)
        except (OSError, DeviceError):
            return _NEVER
        return _MAPPED

    def close(self) -> list[Any]:
        """Free everything. GPU memory that we lent stays until the requests returned are done."""
        self._free_sends()
        self.receive.Free()
        while self._theirs:
            self._theirs.popitem()[1].close()
        nothing, requests = [None, 0, mpi().BYTE], []
        if self._borrowed_gpu:
            linger(self._comm.Isend(nothing, self.peer, _CLOSE_TAG), None)
        if self.offer is not None:
            requests.append(self.offer.request)
        if self._lent_gpu:
            requests.append(self._comm.Irecv(nothing, self.peer, _CLOSE_TAG))
        for request in requests:
            linger(request, self, receiving=True)
        return requests if self._lent_gpu else []
