"""The link to one neighbour, and the transports that carry its messages.

In every exchange each side sends the other one MPI message, which starts with a header. The
sender picks the transport, and the header says where the payload is:

- "mpi": right behind the header.
- "shared", "ipc": in the sender's host or GPU memory, which the receiver has mapped. There are
  two halves, used in turn. A half is written again only after the receiver's next header has
  come, which it sends once it has finished reading.
- "gpu-aware": in a second message, from GPU to GPU.

A sender that needs more room than the two have agreed on marks its header as an offer. So no
message is ever cut short, and a receiver that cannot map the memory can say so.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from ..memory import DeviceError, Gpu, SharedBytes, View, bytes_in, device_view, host_view
from ..packing import copy_bytes
from .library import mpi, with_bytes

TRANSPORTS = ("mpi", "shared", "ipc", "gpu-aware")
MPI, SHARED, IPC, GPU_AWARE = range(4)
STEADY, OFFER, FAILED = range(3)

_HEADER_TAG, _PAYLOAD_TAG, _ANSWER_TAG, _CLOSE_TAG = range(4)
_FORMAT = struct.Struct("=QQQII")
# The header, and after it the handle of any memory on offer.
_FRONT = 256

# GPU memory that a neighbour may still be reading, and that only close() can safely free.
abandoned: list[object] = []


class Header(NamedTuple):
    signature: int = 0
    nbytes: int = 0
    # Where the payload starts in shared memory; in an offer, the room that it needs.
    place: int = 0
    transport: int = MPI
    state: int = FAILED


class Outgoing(NamedTuple):
    """How one exchange's message leaves: its payload's place, its header, and its request."""

    payload: View
    front: memoryview
    header: bytes
    request: Any


class Link:
    def __init__(self, comm: Any, peer: int, nearby: bool, any_gpu: bool) -> None:
        self._comm, self.peer, self._any_gpu = comm, peer, any_gpu
        self.refused = set() if nearby else {SHARED, IPC}
        self.transport = MPI
        # Counts the changes of buffers, which make bound moves and requests stale.
        self.changes = 0
        self._sends: dict[int, Any] = {}
        self.receive: Any = None
        self._offered: tuple[Header, View] | None = None
        self._mine: dict[int, SharedBytes] = {}
        self._theirs: dict[int, SharedBytes] = {}
        self._device_boxes: dict[str, View] = {}
        self._agreed_room = 0
        self._new_outbox(0, None)
        self._new_inbox(0, None)

    def _new_outbox(self, room: int, gpu: Gpu | None) -> None:
        self._free_sends()
        self._outbox, self._outbox_gpu = host_view(_FRONT + room, [], gpu), gpu
        self._front = self._outbox.as_numpy().data
        self.changes += 1

    def _new_inbox(self, room: int, gpu: Gpu | None) -> None:
        inbox = host_view(_FRONT + room, [], gpu)
        if self.receive is not None:
            self.receive.Free()
        self._inbox, self._inbox_gpu = inbox, gpu
        self.arrived = inbox.as_numpy().data[: _FORMAT.size]
        self.receive = with_bytes(
            self._comm.Recv_init, inbox.address, _FRONT + room, self.peer, _HEADER_TAG
        )
        self.changes += 1

    def _free_sends(self) -> None:
        while self._sends:
            self._sends.popitem()[1].Free()

    def _send(
        self, header: Header, payload: View, inline: int = 0, handle: bytes = b""
    ) -> Outgoing:
        if inline not in self._sends:
            if len(self._sends) > 16:
                self._free_sends()
                self.changes += 1
            place = (self._outbox.address, _FRONT + inline, self.peer, _HEADER_TAG)
            self._sends[inline] = with_bytes(self._comm.Send_init, *place)
        text = _FORMAT.pack(*header) + handle
        return Outgoing(payload, self._front[: len(text)], text, self._sends[inline])

    def failure(self) -> Outgoing:
        """A header that tells the neighbour not to expect any values."""
        self._offered = None
        return self._send(Header(), bytes_in(self._outbox, _FRONT, 0))

    def outgoing(
        self, signature: int, nbytes: int, transport: int, gpu: Gpu | None, parity: int
    ) -> Outgoing:
        """Make room for a message from fields that `gpu`, if any, must be able to pack into."""
        if gpu is not None and self._inbox_gpu is None:
            self._new_inbox(self._inbox.shape[0] - _FRONT, gpu)
        transport = MPI if transport in self.refused or not nbytes else transport
        header = Header(signature, nbytes, 0, transport, STEADY)
        self.transport = transport if nbytes else self.transport
        handle = b""
        if transport == MPI:
            room = self._outbox.shape[0] - _FRONT
            if nbytes > room or (gpu is not None and self._outbox_gpu is None):
                self._new_outbox(max(nbytes, room), gpu or self._outbox_gpu)
            payload = bytes_in(self._outbox, _FRONT, nbytes)
            if nbytes <= self._agreed_room:
                return self._send(header, payload, nbytes)
            header = header._replace(place=nbytes, state=OFFER)
        elif transport == GPU_AWARE:
            payload, header = self._device_box("out", nbytes, gpu), header._replace(state=OFFER)
        else:
            mine = self._mine.get(transport)
            if mine is not None and mine.view.gpu is gpu and 2 * nbytes <= mine.size:
                place = parity * mine.size // 2
                return self._send(header._replace(place=place), bytes_in(mine.view, place, nbytes))
            try:
                offer = SharedBytes.create(2 * (-(-nbytes // 4096) * 4096), gpu)
            except (OSError, DeviceError):
                self.refused.add(transport)
                return self.outgoing(signature, nbytes, transport, gpu, parity)
            self._offer, handle = offer, offer.handle
            header = header._replace(place=parity * offer.size // 2, state=OFFER)
            payload = bytes_in(offer.view, header.place, nbytes)
        self._offered = header, payload
        return self._send(header, payload, handle=handle)

    def _device_box(self, name: str, nbytes: int, gpu: Gpu | None) -> View:
        assert gpu is not None
        box = self._device_boxes.get(name)
        if box is None or box.gpu is not gpu or box.shape[0] < nbytes:
            box = self._device_boxes[name] = device_view(nbytes, gpu)
        return bytes_in(box, 0, nbytes)

    @property
    def offering(self) -> bool:
        return self._offered is not None

    def header(self) -> Header:
        return Header(*_FORMAT.unpack(self.arrived))

    def incoming(self, header: Header, gpu: Gpu | None, requests: list[Any]) -> View:
        """Where the neighbour's payload lies, once any `requests` that this adds are done."""
        transport, nbytes = header.transport, header.nbytes
        if header.state != OFFER:
            if transport == MPI:
                return bytes_in(self._inbox, _FRONT, nbytes)
            return bytes_in(self._theirs[transport].view, header.place, nbytes)
        if transport == MPI:
            self._new_inbox(
                max(header.place, self._inbox.shape[0] - _FRONT), gpu or self._inbox_gpu
            )
            payload = bytes_in(self._inbox, _FRONT, nbytes)
        elif transport == GPU_AWARE:
            payload = self._device_box("in", nbytes, gpu) if gpu else host_view(nbytes, [])
        else:
            accepted = self._map(transport, gpu)
            requests.append(
                self._comm.Isend(np.array([accepted], np.uint8), self.peer, _ANSWER_TAG)
            )
            if accepted:
                return bytes_in(self._theirs[transport].view, header.place, nbytes)
            payload = host_view(nbytes, [], gpu)
        requests.append(
            with_bytes(self._comm.Irecv, payload.address, nbytes, self.peer, _PAYLOAD_TAG)
        )
        return payload

    def _map(self, transport: int, gpu: Gpu | None) -> bool:
        if transport in self._theirs:
            self._theirs.pop(transport).close()
        self.changes += 1
        if transport == IPC and gpu is None:
            return False
        handle = self._inbox.as_numpy()[_FORMAT.size : _FRONT].tobytes()
        try:
            self._theirs[transport] = SharedBytes.open(
                handle, gpu if transport == IPC else None, self._any_gpu
            )
        except (OSError, DeviceError):
            return False
        return True

    def settle(self, requests: list[Any]) -> View | None:
        """Follow our offer up. The result must stay alive until the `requests` are done."""
        if self._offered is None:
            return None
        (header, payload), self._offered = self._offered, None
        if header.transport == MPI:
            self._agreed_room = header.place
        elif header.transport != GPU_AWARE:
            accepted = np.zeros(1, np.uint8)
            self._comm.Recv(accepted, self.peer, _ANSWER_TAG)
            # With its answer, the neighbour has let go of the memory that it had mapped before.
            self._mine.pop(header.transport, None)
            offer = self._offer
            del self._offer
            self.changes += 1
            if accepted[0]:
                self._mine[header.transport] = offer
                return None
            self.refused.add(header.transport)
            self.transport = MPI
            shared, payload = payload, host_view(header.nbytes, [])
            copy_bytes(payload, shared, None)
        requests.append(
            with_bytes(self._comm.Isend, payload.address, header.nbytes, self.peer, _PAYLOAD_TAG)
        )
        return payload

    def close(self, requests: list[Any] | None) -> object:
        """Free what is ours alone. The result must stay alive until the `requests` are done."""
        self._free_sends()
        self.receive.Free()
        reading, lending = IPC in self._theirs, self._mine.pop(IPC, None)
        while self._theirs:
            self._theirs.popitem()[1].close()
        if requests is None:
            abandoned.extend([lending] if lending else [])
            return None
        nothing = [None, 0, mpi().BYTE]
        if reading:
            requests.append(self._comm.Isend(nothing, self.peer, _CLOSE_TAG))
        if lending is not None:
            requests.append(self._comm.Irecv(nothing, self.peer, _CLOSE_TAG))
        return lending
