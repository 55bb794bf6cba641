"""One object's links to its peers: how each payload travels, and the steps of an exchange.

In every exchange each side gives the other a header, through their lane if they share a node, and
otherwise in a message. The sender picks the payload's way (its transport), and the header names it.
So finishing an exchange needs only that the peers have started it.
"""

import array
import ctypes
import logging
import math
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..kernel import builtin
from ..memory import DeviceError, Gpu, View, bytes_in, device_view, host_view, uninterrupted
from ..packing import Cache, copy_bytes
from . import exchanging, notices, orphan_requests
from .exchanging import (
    ARRIVED_WORDS,
    FAILED,
    FOLLOWS,
    GPU_AWARE,
    INLINE,
    IPC,
    NCCL,
    SHARED,
    START,
    STEPS,
    WAIT,
    ExchangeCall,
    offsets_of,
)
from .groups import Group
from .lanes import STEP
from .logs import log
from .tallies import HEADER, PAYLOAD
from .transports import gpu_blocks, nccl
from .transports.messages import HEADER_FORMAT, Messages
from .transports.mpi import check_gpu_aware
from .waiting import poll
from .wires import Request

# The seconds to wait for a peer in a non-blocking exchange to take our payload: if this call is
# non-blocking too, and if it blocks.
_PATIENCE = (0.25, 1.0)
# Scattered stores are slow into cache lines that the wire has read. So messages of these sizes are
# packed elsewhere, and then copied into the send buffer.
_COPIED_BYTES = range(2048, 256 << 10)
_NAMES = {SHARED: "shared", IPC: "ipc", GPU_AWARE: "gpu-aware", NCCL: "nccl"}
_BYTE = np.dtype(np.uint8)

_open: set["Links"] = set()
# Payloads that their peers have not yet taken.
_unsent: dict[object, tuple[Group, int]] = {}


class Header(NamedTuple):
    """A directory entry (see `exchanging`), with the sender's block address and signature."""

    offset: int
    nbytes: int
    way: int
    prompt: int
    card: int
    serial: int
    block: int
    signature: int

    @property
    def steady(self) -> bool:
        """Whether the payload arrives with the header, and needs no further transfer."""
        return self.way in (SHARED, IPC, INLINE)


class Departure:
    """The buffers and actions that send an exchange's payloads. A `steady` one can be reused."""

    call: ExchangeCall
    state: object

    def __init__(self, prompt: bool) -> None:
        self.prompt, self.steady = prompt, True
        self.payloads: list[View] = []
        self.ways: list[int] = []
        # What to do once the payloads are packed.
        self.actions: list[Callable[[], object]] = []
        self.requests: list[Request] = []


class Links:
    """Making the links is collective. They are closed when their `owner` is dropped."""

    def __init__(self, group: Group, peers: Sequence[int], owner: object) -> None:
        self.group, self.peers, self.closed = group, peers, False
        self.lane = lane = group.lane(HEADER)
        members = group.node.members if group.node and lane.number is not None else {}
        lane.connect([peer for peer in peers if peer in members])
        self._far = {peer: Messages(group, peer) for peer in peers if peer not in members}
        self._senders = [peer for peer in self._far for _ in range(2)]
        # Whether `advance` alone can run an exchange of host arrays.
        self.all_near = not self._far
        self._arrived = array.array("q", bytes(8 * ARRIVED_WORDS * len(lane.peers)))
        self._directory = exchanging.directory_bytes(len(members))
        lane.words[exchanging.ARRIVED] = self._arrived.buffer_info()[0]
        lane.words[exchanging.DIRECTORY] = self._directory
        self.advance: Callable[[bytes], Any] = builtin(exchanging.advance, lane.state)
        # The most bytes of payloads that the lane has room for.
        self.room = -1 if lane.peers else math.inf
        # Caches whatever holds the buffers' addresses, and is cleared when those change.
        self.bound = Cache(256)
        self._blocks: dict[Gpu | None, gpu_blocks.GpuBlock] = {}
        self._locals: dict[object, View] = {}
        self.local_room = self.salt = 0
        self._following: dict[int, tuple[Request, View]] = {}
        # The ways of the last payloads, or None for shared memory to all.
        self.ways: Sequence[int] | None = None
        self._logged: set[object] = set()
        self._nccl = nccl.start(group) if group.transport == "nccl" else None
        group.tally.peers = peers
        if self._far or self._nccl or group.transport == "gpu-aware":
            _open.add(self)
            weakref.finalize(
                owner, orphan_requests.later, partial(self.close, False)
            ).atexit = False

    def reserve(self, room: int) -> None:
        if room > self.room:
            self.lane.reserve(self._directory + room)
            self.room = self.lane.room - self._directory
            self.bound.clear()

    def local(self, nbytes: int, gpu: Gpu | None, pinned: bool = False) -> View:
        """A buffer for what stays on this rank between packing and unpacking."""
        buffer = self._locals.get((gpu, pinned))
        if buffer is None or buffer.shape[0] < nbytes:
            buffer = device_view(nbytes, gpu) if gpu and not pinned else host_view(nbytes, [], gpu)
            self._locals[gpu, pinned] = buffer
            self.bound.clear()
            if gpu is None:
                self.lane.words[exchanging.LOCAL], self.local_room = buffer.address, nbytes
        return buffer

    def state(self, gpu: Gpu | None) -> tuple[Any, ...]:
        """A departure can be reused for as long as this is the same."""
        block = self._blocks.get(gpu)
        return self.lane.words[STEP] & 1, self.salt, block and block.answers.tobytes()

    def set_salt(self, salt: int) -> None:
        """Set an extra value that the peers must agree on in all later exchanges."""
        self.salt = self.lane.words[exchanging.SALT] = salt

    def transports(self) -> dict[int, str]:
        ways = self.ways or [INLINE if peer in self._far else SHARED for peer in self.peers]
        library = self.group.wire.name if self.group.wire else ""
        return {peer: _NAMES.get(way, library) for peer, way in zip(self.peers, ways, strict=True)}

    def log(self, gpu: Gpu | None) -> None:
        for peer, name in self.transports().items() if log.isEnabledFor(logging.INFO) else ():
            why = "the transport setting asks for it"
            if self.group.transport == "auto":
                why = (
                    "it shares no memory with this rank"
                    if peer in self._far
                    else "it is on this node"
                )
                why += ", but has not mapped this GPU's memory" * bool(gpu and name == "shared")
            if (choice := (gpu.name if gpu else "the host", peer, name, why)) not in self._logged:
                self._logged.add(choice)
                log.info("rank %d: values on %s go to rank %d by %s: %s", self.group.rank, *choice)

    def _special_way(self, gpu: Gpu | None, prompt: bool) -> int | None:
        """The way for all payloads on this GPU, if the transport setting forces one."""
        if gpu is None or self.group.wire is None:
            return None
        nccl.check_started(self.group, self._nccl, gpu)
        if self.group.transport == "gpu-aware":
            check_gpu_aware(self.group.wire, gpu)
            return GPU_AWARE
        # NCCL has no tags, so both sides must be in the same call until it is over.
        return NCCL if self._nccl and self._nccl.gpu is gpu and prompt else None

    def _gpu_block(self, nbytes: int, gpu: Gpu) -> gpu_blocks.GpuBlock | None:
        node, lane, block = self.group.node, self.lane.number, self._blocks.get(gpu)
        if self.group.transport == "shared" or node is None or lane is None or not nbytes:
            return None
        if (old := block.memory.size if block else 0) < 2 * nbytes:
            try:
                block = gpu_blocks.take_block(node, lane, max(2 * nbytes, old * 3 // 2), gpu)
            except (OSError, DeviceError):
                return None
            self._blocks[gpu] = block
            self.bound.clear()
        return block

    def departure(
        self, signature: int, sizes: Sequence[int], gpu: Gpu | None, all_there: bool, prompt: bool
    ) -> Departure:
        """Choose each payload's way and buffer.

        `gpu` packs them, or the host if it is None. `all_there` says whether all fields lie on that
        GPU, and `prompt` whether the call blocks until the exchange is over.
        """
        orphan_requests.collect()
        lane, departure, there = self.lane, Departure(prompt), gpu if all_there else None
        special, near = self._special_way(there, prompt), set(lane.peers)
        shared = [
            size * (peer in near and not special)
            for peer, size in zip(self.peers, sizes, strict=True)
        ]
        *offsets, total = offsets_of(shared)
        block = self._gpu_block(total, there) if there else None
        members, entries = self.group.node.members if self.group.node else {}, list[int]()
        departure.state = *_, answers = self.state(gpu)
        by_ipc = {p for p in near if block and answers[members[p]] == gpu_blocks.MAPPED}
        room = 0 if by_ipc == near else total
        self.reserve(room)
        for peer, size, offset in zip(self.peers, sizes, offsets, strict=True):
            if special and size:
                way, payload = special, device_view(size, there)  # type: ignore[arg-type]
            elif block and peer in by_ipc:
                offset += (lane.words[STEP] & 1) * block.memory.size // 2
                way, payload = IPC, bytes_in(block.memory.view, offset, size)
            elif peer in near:
                way, payload = SHARED, _bytes_at(lane.next_block() + self._directory + offset, size)
                if gpu is not None:
                    address, payload = payload.address, host_view(size, [], gpu)
                    departure.actions.append(
                        partial(ctypes.memmove, address, payload.address, size)
                    )
            elif size > self._far[peer].room:
                way, payload = FOLLOWS, host_view(size, [], gpu)
            else:
                way = INLINE
            entry = (
                offset,
                size,
                way,
                prompt,
                *((block.card[0], block.serial) if block else (0, 0)),
            )
            if peer in near:
                entries += (*entry, 0)
            else:
                inline = self._message(departure, peer, (*entry[:4], 0, 0, 0, signature), gpu)
                if way == INLINE:
                    payload = inline
                if way == INLINE and gpu is None and size in _COPIED_BYTES:
                    payload = host_view(size, [])
                    departure.actions.append(
                        partial(ctypes.memmove, inline.address, payload.address, size)
                    )
            if way in (FOLLOWS, GPU_AWARE):
                departure.actions.append(partial(self._send_following, peer, payload, way))
            departure.steady &= way in (SHARED, IPC, INLINE)
            departure.payloads.append(payload)
            departure.ways.append(way)
        departure.call = ExchangeCall(signature, entries, room, sum(sizes) if sizes else None)
        return departure

    def _message(
        self, departure: Departure, peer: int, words: Sequence[int], gpu: Gpu | None
    ) -> View:
        messages, header = self._far[peer], Header(*words)
        if messages.fit_outbox(gpu) | messages.fit_inbox(0, gpu):
            self.bound.clear()
        payload, request = messages.outgoing(header.nbytes * (header.way == INLINE))
        text = HEADER_FORMAT.pack(*words[:-1], words[-1] ^ self.salt)
        departure.actions.append(partial(messages.front.__setitem__, slice(None), text))
        departure.requests += (messages.receive, request)
        return payload

    def failure(self) -> Departure:
        """Headers that tell the peers not to expect any values."""
        departure, entry = Departure(True), (0, 0, FAILED, True, 0, 0, 0)
        self.reserve(0)
        for peer in self._far:
            self._message(departure, peer, (*entry, 0), None)
        departure.call = ExchangeCall(0, entry * len(self.lane.peers), 0, 0 if self.peers else None)
        return departure

    def _send_following(self, peer: int, payload: View, way: int) -> None:
        group, wire = self.group, self.group.wire
        assert wire is not None
        if way == FOLLOWS:
            self._far[peer].room = payload.shape[0]
        # An interrupt must not come between starting the send and recording its buffer.
        with uninterrupted():
            group.tally.messages[peer, PAYLOAD, True] += 1
            self._following[peer] = (wire.send(payload, peer, group.tag + PAYLOAD), payload)

    def post(self, departure: Departure) -> None:
        try:
            for action in departure.actions:
                action()
            if departure.requests:
                self.group.wire.start(departure.requests)  # type: ignore[union-attr]
            self.advance(STEPS[START] + departure.call.name)
        except BaseException as error:
            self.group.abandon(error)
            raise
        self.ways = departure.ways or self.ways

    def wait(self, call: ExchangeCall, requests: Sequence[Request] = ()) -> bytes:
        """Wait for all headers. Returns their bytes, which also serve as a cache key."""
        group, again = self.group, STEPS[WAIT] + call.name
        if requests:
            group.wait(requests, self._senders)
            group.check()
        if self.lane.peers:
            group.finish_step(self.lane, self.advance, again, self.advance(again))
        return b"".join([self._arrived, *[messages.arrived for messages in self._far.values()]])

    def arrive(
        self, texts: bytes, departure: Departure, gpu: Gpu | None
    ) -> tuple[list[Header], list[View]]:
        """Returns the headers and the payloads, after exchanging those that travel separately."""
        group, prompt = self.group, departure.prompt
        listed = map(Header._make, HEADER_FORMAT.iter_unpack(texts))
        by_peer = dict(zip((*self.lane.peers, *self._far), listed, strict=True))
        headers = [by_peer[peer] for peer in self.peers]
        payloads = [self._payload(peer, by_peer[peer], prompt, gpu) for peer in self.peers]
        sent = dict(
            zip(self.peers, zip(departure.ways, departure.payloads, strict=True), strict=False)
        )
        awaited: list[tuple[Request, int]] = []
        others: list[tuple[Request, int]] = []
        pairs = []
        for peer, header, payload in zip(self.peers, headers, payloads, strict=True):
            way, own = sent.get(peer, (FAILED, payload))
            if way == NCCL and not header.prompt:
                copy_bytes(spare := host_view(own.shape[0], [], own.gpu), own, None)
                self._send_following(peer, spare, way)
            by_nccl = header.way == NCCL and prompt
            if by_nccl or (way == NCCL and header.prompt):
                pairs.append(
                    (
                        peer,
                        own if way == NCCL and header.prompt else None,
                        payload if by_nccl else None,
                    )
                )
            if header.way in (FOLLOWS, GPU_AWARE, NCCL) and not by_nccl:
                awaited.append((group.post(payload, peer, PAYLOAD, sending=False), peer))
            if peer in self._following:
                # A peer in a non-blocking exchange may not receive until this call has returned.
                (awaited if header.prompt else others).append((self._following[peer][0], peer))
        if pairs and self._nccl:
            self._nccl.trade(group, pairs)
        for work, patience in ((awaited, math.inf), (others, _PATIENCE[prompt])):
            if work:
                group.wait([r for r, _ in work], [peer for _, peer in work], patience, PAYLOAD)
                group.check()
        while self._following:
            peer, following = self._following.popitem()
            _unsent[mark := object()] = (group, peer)
            orphan_requests.adopt(group.wire, *following, then=partial(_unsent.pop, mark))  # type: ignore[arg-type]
        orphan_requests.collect()
        return headers, payloads

    def _payload(self, peer: int, header: Header, prompt: bool, gpu: Gpu | None) -> View:
        """The memory that holds a peer's payload, or a buffer to receive it in."""
        node, lane, nbytes, block = self.group.node, self.lane.number, header.nbytes, None
        if header.serial and node is not None and lane is not None:
            place = (node.members[peer], header.card, header.serial)
            block = gpu_blocks.mapped_block(node, lane, *place, gpu)
        if header.way == IPC and block is not None:
            return bytes_in(block, header.offset, nbytes)
        if header.way == SHARED:
            return _bytes_at(header.block + header.offset, nbytes)
        if header.way == INLINE:
            return self._far[peer].incoming(nbytes)
        if header.way == FOLLOWS and self._far[peer].fit_inbox(nbytes, gpu):
            self.bound.clear()
        if header.way == NCCL and prompt and self._nccl:
            return device_view(nbytes, self._nccl.gpu)
        on_gpu = gpu is not None and header.way == GPU_AWARE
        return device_view(nbytes, gpu) if gpu and on_gpu else host_view(nbytes, [], gpu)

    def close(self, wait_for_peers: bool) -> None:
        closed, self.closed = self.closed, True
        # After a fault, requests are still using the buffers.
        if closed or self.group.fault is not None:
            return
        _open.discard(self)
        self.bound.clear()
        self.group.leave_lane(HEADER)
        self._blocks, self._locals = {}, {}
        while self._far:
            self._far.popitem()[1].close()
        if wait_for_peers and _unsent:
            late = partial(_late, self.group)
            self.group.poll(lambda: not late(), late)


def _bytes_at(address: int, nbytes: int) -> View:
    return View(None, address, (nbytes,), (1,), _BYTE)


def _late(only: Group | None = None) -> list[int]:
    """The peers that are still running, and have yet to take a payload."""
    orphan_requests.collect()
    ranks = []
    for group, rank in [each for each in list(_unsent.values()) if only in (None, each[0])]:
        assert group.wire is not None
        notices.read(group.wire)
        ranks += [rank] * (group.is_sound() and rank not in group.wire.ended_ranks)
    return ranks


def wait_until_sent() -> None:
    with suppress(TimeoutError):
        poll(lambda: not _late(), _late)


def close_all() -> None:
    """Close all links at exit. Their memory is kept, since requests may still be using it."""
    while _open:
        orphan_requests.keep_for_good(links := _open.pop())
        links.closed = True
        for messages in links._far.values():
            messages.close()
        for request, _ in links._following.values():
            links.group.wire.give_up(request, False)  # type: ignore[union-attr]


def _forget() -> None:
    _open.clear()
    _unsent.clear()


os.register_at_fork(after_in_child=_forget)
