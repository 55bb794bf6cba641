"""The transports of one plan on a stream: choosing them, watching them, and closing them."""

import math
import operator
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby

import numpy as np

from ..memory import DeviceError, Event, Flag, Gpu, Launch, Ticket, host_view
from . import notices, orphan_requests
from .deadlocks import is_lost
from .ending import abort_job
from .groups import Group
from .logs import log
from .transports import nccl
from .transports.interface import Awaited, Queued, StreamTransport
from .transports.ipc import StreamIpc
from .waiting import named, timed_out, timeout

_LOOK_SECONDS, _RELEASE_SECONDS = 0.05, 0.001
# The seconds between checks for runs whose peers have ended, and how many checks in a row must find
# some before the job is aborted.
_ENDED_SECONDS, _ENDED_LOOKS = 1.0, 5

# The groups that have plans on streams, with their peers.
_watched: weakref.WeakKeyDictionary[Group, Sequence[int]] = weakref.WeakKeyDictionary()
_watching = threading.Lock()


def stream_transports(
    group: Group, gpu: Gpu | None, sent: Mapping[int, int], received: Mapping[int, int]
) -> list[StreamTransport] | None:
    """Transports to all peers that `gpu` can drive, or None if any rank lacks one. Collective."""
    transports = _stream_transports(group, gpu, sent, received)
    if gpu is not None and sent:
        ways = [f"{t.name} to {named(t.outboxes)}" for t in transports or () if t.outboxes]
        blocking = "the host, as some rank has no transport that its GPU can drive"
        log.info("rank %d: a stream's values go by %s", group.rank, ", ".join(ways) or blocking)
    return transports


def _stream_transports(
    group: Group, gpu: Gpu | None, sent: Mapping[int, int], received: Mapping[int, int]
) -> list[StreamTransport] | None:
    own = {group.transport, "host" if gpu is None else gpu.uuid(), "linked" * bool(sent)}
    facts = group.reduce(own, operator.or_)
    if gpu is None or "host" in facts or "linked" not in facts:
        return None if "host" in facts else []
    if facts & {"mpi", "torch", "shared", "gpu-aware"}:
        return None
    setting = "ipc" if "ipc" in facts else group.transport
    # NCCL refuses two ranks on one GPU.
    apart = sum(isinstance(fact, bytes) for fact in facts) == group.size
    if setting == "nccl" or (setting == "auto" and apart):
        if shared := nccl.start(group, gpu):
            return [nccl.StreamNccl(group, shared, sent, received)]
        with group.together():
            nccl.check_started(group, shared, gpu)
    ipc = StreamIpc(group, gpu, sent, received)
    rest = {peer: size for peer, size in sent.items() if peer not in ipc.inboxes}
    if not group.reduce(bool(rest), operator.or_):
        return [ipc]
    if apart and (shared := nccl.start(group, gpu)):
        return [ipc, nccl.StreamNccl(group, shared, rest, received)]
    ipc.close()
    return None


class StreamLinks:
    """A plan's transports. After a fault, a thread lets the stream go on, with NaN for values.

    With a timeout, the stream writes to pinned memory which wait it is in, and the same thread
    watches that.
    """

    def __init__(self, group: Group, gpu: Gpu, transports: list[StreamTransport]) -> None:
        self.group, self._gpu, self.transports = group, gpu, transports
        self.outboxes = {p: boxes for t in self.transports for p, boxes in t.outboxes.items()}
        self.inboxes = {p: boxes for t in self.transports for p, boxes in t.inboxes.items()}
        self.closed = self.captured = False
        # The handle of the stream that was last used, and whatever keeps it alive.
        self.stream: tuple[int, object] | None = None
        # Or, where nothing keeps the stream alive, the last work on it.
        self.ticket: Ticket | None = None
        # After a fault, an event behind the work that must be released.
        self._last: Event = None
        self._limit = timeout() if transports else math.inf
        self._thread: threading.Thread | None = None
        self._memory = host_view(8, [], gpu)
        # The number of the wait that the stream is in, from 1, and whether it has made progress.
        self._words = self._memory.as_numpy().view(np.uint32)
        self._words[:], self._waits = 0, list[list[int]]()
        if self._limit < math.inf:
            self._start_watching()
        for transport in transports:
            weakref.finalize(self, orphan_requests.later, transport.close).atexit = False
        if transports:
            self.group.on_fault.append(partial(_rescue, weakref.ref(self)))

    def launches(self, work: Queued) -> list[Launch]:
        """The launches for some work. Consecutive flags are merged into one launch."""
        plain: list[Flag | Launch] = []
        for each in work:
            if not isinstance(each, Awaited):
                plain.append(each)
            elif self._limit == math.inf:
                plain.append(each.work)
            else:
                self._waits.append(list(each.peers))
                waiting, moved = self._memory.address, self._memory.address + 4
                plain += [
                    Flag(waiting, len(self._waits)),
                    each.work,
                    Flag(waiting, 0),
                    Flag(moved, 1),
                ]
        launches: list[Launch] = []
        for are_flags, part in groupby(plain, lambda each: isinstance(each, Flag)):
            same: list = list(part)  # type: ignore[type-arg]
            launches += [self._gpu.prepare_flags(same)] if are_flags else same
        return launches

    def rescue(self) -> None:
        """After a fault, make sure that the work queued on the last stream comes to an end."""
        # A late peer may still write into this memory.
        orphan_requests.keep_for_good(self.transports)
        if self.stream is None and self.ticket is None:
            return
        # With a timeout, the stream reports its own waits. It then needs no event, which the
        # watching thread could not safely record.
        if self.stream and self._limit == math.inf and not self._gpu.capturing(self.stream[0]):
            self._last = self._gpu.record(self.stream[0])
        self._start_watching()

    def _start_watching(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(
                None, _watch, "dunnage-stream", (weakref.ref(self),), daemon=True
            )
            self._since = time.monotonic()
            self._thread.start()

    def _look(self) -> float:
        """Check for a timeout, and release the stream after a fault. Returns the time to sleep."""
        waiting, now, group = int(self._words[0]), time.monotonic(), self.group
        if self._words[1] or not waiting:
            self._words[1], self._since = 0, now
        elif group.fault is None and now - self._since > self._limit:
            error = timed_out(self._waits[waiting - 1], self._limit)
            # A warning that is an error must not end this thread.
            with suppress(RuntimeWarning):
                warnings.warn(
                    f"a stream {error}; its results are void", RuntimeWarning, stacklevel=1
                )
            group.abandon(error, tell=bool(group.wire and group.wire.threaded))
        if self._last is not None and self._gpu.happened(self._last):
            self._last = None
        if group.fault is None:
            return _LOOK_SECONDS
        if not (waiting or self._last or (self.ticket and not self._gpu.tickets.done(self.ticket))):
            return _LOOK_SECONDS
        for transport in self.transports:
            transport.release()
        return _RELEASE_SECONDS

    def check(self) -> None:
        try:
            for transport in self.transports:
                transport.check()
        except Exception as error:
            self.group.abandon(error)
        self.group.check()

    def note_capture(self) -> None:
        """A CUDA graph has captured a run, so the buffers must never be freed."""
        self.captured = True
        for transport in self.transports:
            transport.note_capture()

    def close(self) -> None:
        self.closed = True
        for transport in self.transports:
            transport.close()


def watch_runs(group: Group, peers: Sequence[int]) -> None:
    """End the job if a stream is ever left waiting for a rank that has ended.

    The program would be blocked in another library's wait for that stream, where nothing can raise.
    """
    group.tally.has_plans = True
    if peers and group.wire is not None and group.wire.threaded:
        _watched[group] = peers
        if _watching.acquire(blocking=False):
            threading.Thread(None, _watch_for_ended, "dunnage-plans", daemon=True).start()


def _lost_runs() -> list[str]:
    lost = []
    for reference in _watched.keyrefs():
        group = reference()
        if group and group.wire and group.fault is None:
            notices.read(group.wire)
            needs = group.stream_needs(_watched[group])
            if gone := [need.peer for need in needs if is_lost(group.wire, group.number, need)]:
                lost.append(f"rank {group.rank} has queued more runs of a plan than {named(gone)}")
    return lost


def _watch_for_ended() -> None:
    looks = 0
    while True:
        time.sleep(_ENDED_SECONDS)
        lost = _lost_runs()
        looks = (looks + 1) * bool(lost)
        if looks >= _ENDED_LOOKS:
            print(f"dunnage: {lost[0]}, which has ended; stopping the job", file=sys.stderr)
            abort_job(1)


def _rescue(links: "weakref.ref[StreamLinks]") -> None:
    if (alive := links()) is not None and not alive.closed:
        with suppress(DeviceError):
            alive.rescue()


def _watch(links: "weakref.ref[StreamLinks]") -> None:
    while (alive := links()) is not None and not alive.closed:
        pause = alive._look()
        del alive
        time.sleep(pause)
