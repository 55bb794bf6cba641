"""One object's links, the exchanges of messages over them, and their closing."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ..kernel import BYTES_SENT, EXCHANGES, counters
from ..memory import DeviceError, Event, Gpu, View, current_gpu, uninterrupted
from . import notices, orphan_requests
from .groups import Group
from .links import Link, Outgoing
from .logs import log
from .tallies import PAYLOAD
from .transports import nccl
from .transports.interface import (
    FOLLOWS,
    GPU_AWARE,
    IPC,
    MESSAGES,
    NCCL,
    SHARED,
    Header,
    Peer,
    Transport,
)
from .transports.ipc import Ipc
from .transports.mpi import GpuAware, is_gpu_aware
from .transports.shared import SharedMemory
from .waiting import poll
from .wires import Request, Wire

TRANSPORTS = ("auto", "mpi", "torch", "shared", "ipc", "gpu-aware", "nccl")

# How long a call waits for a peer that has only started the exchange to take a payload: a call that
# has itself only started, and a blocking one.
_PATIENCE = (0.25, 1.0)

_nccl_failures: weakref.WeakKeyDictionary[Wire, str] = weakref.WeakKeyDictionary()
_open: set["Connections"] = set()
# Payloads that their peers have not yet taken.
_unsent: dict[object, tuple[Group, int]] = {}


def chosen_transport(group: Group, transport: str | None) -> str:
    """This is collective."""
    name = os.environ.get("DUNNAGE_TRANSPORT") or "auto" if transport is None else transport
    with group.together() as agreed:
        if not isinstance(name, str) or name not in TRANSPORTS:
            raise ValueError(f"the transport must be one of {list(TRANSPORTS)}, not {name!r}")
        # A link's sender picks its transport, but NCCL needs all ranks.
        agreed["whether the transport is 'nccl'"] = name == "nccl"
    return name


class OutgoingMessages(NamedTuple):
    """A message for each of some links, and the requests and peers of the whole exchange."""

    messages: list[Outgoing]
    requests: list[Request]
    peers: list[int]
    once: list[Callable[[], None]]
    steady: bool
    nbytes: int


class Connections:
    """This rank's links to some others. It is closed when its `owner` is dropped."""

    def __init__(self, group: Group, transport: str, owner: object) -> None:
        self.group, self.transport, self.closed = group, transport, False
        self.links: dict[int, Link] = {}
        self.nccl: nccl.Communicator | None = None
        self._why_no_nccl: str | None = None
        self._nccl_event: Event = None
        if group.wire is not None:
            orphan_requests.collect()
            _open.add(self)
            weakref.finalize(
                owner, orphan_requests.later, partial(self.close, politely=False)
            ).atexit = False

    def start_nccl(self, gpu: Gpu | None = None) -> bool:
        """Whether all ranks have NCCL on their `gpu`, or on their current one. Collective."""
        if self.group.size == 1:
            return False
        try:
            gpu = gpu or current_gpu()
            other = self.nccl is not None and self.nccl.gpu is not gpu
            why = "NCCL was started on another GPU" if other else nccl.why_unusable(gpu)
        except DeviceError as error:
            why = str(error)
        if self.transport != "nccl" and self.group.wire is not None:
            why = why or _nccl_failures.get(self.group.wire)
        self._why_no_nccl = self.group.reduce(why or "", max) or None
        if gpu is not None and self.nccl is None and not self._why_no_nccl:
            self._start_nccl_on(gpu)
        if self._why_no_nccl:
            log.info("rank %d: NCCL is not used: %s", self.group.rank, self._why_no_nccl)
        return not self._why_no_nccl

    def _start_nccl_on(self, gpu: Gpu) -> None:
        wire = self.group.wire
        assert wire is not None
        try:
            self.nccl = nccl.Communicator(self.group, gpu)
        except DeviceError as error:
            # All ranks have it, and will not try again on this wire.
            if self.transport == "nccl" or self.group.fault is not None:
                raise
            self._why_no_nccl = _nccl_failures[wire] = str(error)
            if wire.rank == 0:
                text = f"NCCL did not start, so values take a slower way between GPUs: {error}"
                warnings.warn(text, RuntimeWarning, stacklevel=2)
            return
        self.group.on_fault.append(self.nccl.abort)
        self.group.probes.append(self.nccl.check)

    def check_nccl(self, gpu: Gpu) -> None:
        if self.transport == "nccl" and self._why_no_nccl and not gpu.simulated:
            raise DeviceError(f"the transport is 'nccl', but {self._why_no_nccl}")

    def link(self, rank: int) -> Link:
        if rank not in self.links:
            self.links[rank] = Link(Peer(self.group, rank), self._new_transport)
        return self.links[rank]

    def _new_transport(self, way: int, peer: Peer) -> Transport:
        if way == IPC:
            return Ipc(peer, self.transport == "ipc")
        if way == NCCL:
            return nccl.Nccl(peer, self.nccl)
        return SharedMemory(peer) if way == SHARED else GpuAware(peer)

    def way_for(self, gpu: Gpu | None) -> int:
        """The transport to try for values that all lie on `gpu`, or on the host."""
        wire, transport = self.group.wire, self.transport
        if wire is None or transport in ("mpi", "torch"):
            return MESSAGES
        if gpu is None:
            return SHARED
        self.check_nccl(gpu)
        if transport == "gpu-aware":
            if wire.name != "mpi":
                raise ValueError("the transport 'gpu-aware' needs an mpi4py communicator")
            if not (gpu.simulated or is_gpu_aware()):
                raise ValueError(
                    "the transport is 'gpu-aware', but this MPI does not say that it is"
                )
            # MPI needs a current context in every call that may move a GPU's bytes on.
            gpu.claim_thread()
            return GPU_AWARE
        if transport == "nccl" and self.nccl is not None:
            return NCCL
        return MESSAGES if transport == "shared" else IPC

    def departure(
        self,
        links: Sequence[Link],
        header: Header,
        sizes: Mapping[int, int],
        how: tuple[int, Gpu | None, int, bool],
    ) -> OutgoingMessages:
        """Room for payloads of these sizes. `how` has the last arguments of `Link.outgoing`."""
        orphan_requests.collect()
        return _of(
            links, [each.outgoing(header._replace(nbytes=sizes[each.rank]), *how) for each in links]
        )

    def failure(self, links: Sequence[Link], prompt: bool) -> OutgoingMessages:
        return _of(links, [link.failure(prompt) for link in links])

    def post(self, departure: OutgoingMessages) -> None:
        if self.nccl is not None:
            self._start_nccl_transfers(self.nccl)
        headers = self.group.tally.headers
        for message in departure.messages:
            message.front[:] = message.header
            headers[message.rank] += 1
        counters[EXCHANGES] += 1
        counters[BYTES_SENT] += departure.nbytes
        if departure.once:
            # Each notes the memory of the request that it has just made.
            with uninterrupted():
                for action in departure.once:
                    action()
        self.group.wire.start(departure.requests)  # type: ignore[union-attr]

    def trade(self, departure: OutgoingMessages) -> None:
        """`post` and `wait` in the fewest Python calls, for a steady departure of host fields."""
        wire: Any = self.group.wire
        requests = departure.requests
        try:
            if self.nccl is not None or not wire.spins:
                self.post(departure)
                return self.wait(departure)
            headers = self.group.tally.headers
            for message in departure.messages:
                message.front[:] = message.header
                headers[message.rank] += 1
            wire.start(requests)
            counters[EXCHANGES] += 1
            counters[BYTES_SENT] += departure.nbytes
            # The first of two looks, as in `check`, while the messages are under way.
            wire.noticed()
            for _ in range(wire.spins):
                if wire.finished(requests):
                    break
            else:
                return self.wait(departure)
            if wire.abandoned or wire.noticed():
                self.group.check()
        except BaseException as error:
            self.group.abandon(error)
            raise

    def _start_nccl_transfers(self, communicator: nccl.Communicator) -> None:
        pairs = [
            (rank, each.outgoing, each.incoming)
            for rank, link in self.links.items()
            if isinstance(each := link.transports.get(NCCL), nccl.Nccl)
            and (each.outgoing or each.incoming)
        ]
        if pairs:
            communicator.transfer(pairs, communicator.stream)
            self._nccl_event = communicator.gpu.record(communicator.stream)

    def wait(self, departure: OutgoingMessages) -> None:
        """Until the headers have come, and the payloads that do not follow them."""
        group = self.group
        group.wait(departure.requests, departure.peers)
        if self._nccl_event is not None and self.nccl is not None:
            gpu, event, self._nccl_event = self.nccl.gpu, self._nccl_event, None
            group.poll(partial(gpu.happened, event), self.links.keys)
            gpu.release(event)
        group.check()

    def arrive(
        self, links: Sequence[Link], gpu: Gpu | None, prompt: bool
    ) -> tuple[list[Header], list[View]]:
        """The headers, and the payloads. Those that follow are exchanged now."""
        group, headers = self.group, [link.header() for link in links]
        payloads = [link.incoming(h, gpu) for link, h in zip(links, headers, strict=True)]
        awaited: list[tuple[Request, int]] = []
        others: list[tuple[Request, int]] = []
        for link, header, payload in zip(links, headers, payloads, strict=True):
            if header.state == FOLLOWS:
                awaited.append((group.post(payload, link.rank, PAYLOAD, sending=False), link.rank))
            if link.following:
                # A peer that has only started may not come back before we have returned.
                (awaited if header.prompt else others).append((link.following[0], link.rank))
        for work, patience in ((awaited, math.inf), (others, _PATIENCE[prompt])):
            if work:
                requests, ranks = zip(*work, strict=True)
                group.wait(requests, ranks, patience, PAYLOAD)
        for link in links:
            if link.following:
                _unsent[mark := object()] = (group, link.rank)
                orphan_requests.adopt(
                    link.peer.wire, *link.following, then=partial(_unsent.pop, mark)
                )
                link.following = None
        orphan_requests.collect()
        group.check()
        return headers, payloads

    def close(self, *, politely: bool) -> None:
        """Politely means waiting until the peers have our payloads, and let go of our memory."""
        closed, self.closed = self.closed, True
        # After a fault, requests are still using the buffers.
        if closed or self.group.fault is not None or self not in _open:
            return
        _open.remove(self)
        ended = self.group.wire.ended_ranks if self.group.wire else {}
        tests = {
            rank: [transport.close() for transport in link.transports.values()]
            for rank, link in self.links.items()
        }

        def late() -> list[int]:
            orphan_requests.collect()
            lent = [rank for rank, own in tests.items() if not all(test() for test in own)]
            unsent = [rank for group, rank in [*_unsent.values()] if group is self.group]
            return [rank for rank in lent + unsent if rank not in ended]

        self.links.clear()
        if politely:
            self.group.poll(lambda: not late(), late)
        if self.nccl is not None:
            self.nccl.close()


def _of(links: Sequence[Link], messages: list[Outgoing]) -> OutgoingMessages:
    requests = [link.messages.receive for link in links] + [each.request for each in messages]
    once = [action for message in messages for action in message.once]
    nbytes = sum(message.payload.shape[0] for message in messages)
    steady = all(message.steady for message in messages)
    return OutgoingMessages(
        messages, requests, [link.rank for link in links] * 2, once, steady, nbytes
    )


def wait_until_sent() -> None:
    """At exit: until the peers that are still running have taken our last payloads."""

    def late() -> list[int]:
        orphan_requests.collect()
        waited_for = []
        for group, rank in [*_unsent.values()]:
            assert group.wire is not None
            notices.read(group.wire)
            waited_for += [rank] * (group.is_sound() and rank not in group.wire.ended_ranks)
        return waited_for

    with suppress(TimeoutError):
        poll(lambda: not late(), late)


def close_all() -> None:
    """At exit. Requests may be under way, so all memory stays."""
    while _open:
        orphan_requests.keep_for_good(connections := _open.pop())
        connections.closed = True
        for link in connections.links.values():
            link.messages.close()
            if link.following:
                link.peer.wire.give_up(link.following[0], False)


def _forget() -> None:
    _open.clear()
    _unsent.clear()


os.register_at_fork(after_in_child=_forget)
