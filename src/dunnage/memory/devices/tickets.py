"""Keeping memory alive until the queued work that uses it has finished."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol

from ..interrupts import is_interrupt

_PER_THREAD_STREAM = 2
_COLLECT_SECONDS = 0.001


Event = Any
# Prepared work. Only `Gpu.submit` calls it, with a stream and an event's handle, or 0, or WAIT.
Launch = Callable[[int, int], Any]


class _Block(Protocol):
    pending: set["Ticket"]


class _Library(Protocol):
    def blocks(self) -> Iterable[_Block]: ...


class Ticket:
    """Some queued work, and what it must keep alive."""

    __slots__ = ("blocks", "event", "gpu", "keep", "key", "latest")

    def __init__(self, gpu: Any, key: object, keep: Any) -> None:
        self.gpu = gpu
        self.event: Any = gpu.new_event()
        self.key = key
        self.keep = keep
        # What the last repeat of the work keeps alive.
        self.latest: object = None
        self.blocks: list[_Block] = []


class Tickets:
    """The unfinished work that Dunnage has queued on one GPU."""

    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        self._lock = threading.RLock()
        self._queues: dict[Hashable, deque[Ticket]] = {}
        self._collected = 0.0
        self._captured: dict[int, object] = {}

    def submit(
        self,
        launches: Sequence[Launch],
        stream: int,
        key: object,
        keep: object,
        tables: object,
        libraries: Sequence[_Library],
    ) -> Ticket | None:
        """Queue launches, and keep `key`, `keep` and `tables` alive until they are done.

        One key stands for the same memory each time, so that a repeated call needs no new ticket.
        Launches that a graph captures have none.
        """
        gpu = self._gpu
        name = (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
        if gpu.inherited:
            gpu.check_process()
        with self._lock:
            queue = self._queues.get(name)
            try:
                if queue and queue[-1].key == key:
                    queue[-1].latest = keep
                    if gpu.submit(launches, stream, queue[-1].event):
                        return queue[-1]
                    self._keep_for_graph(tables, libraries)
                    return None
                ticket = self._submit_anew(
                    launches, stream, name, Ticket(gpu, key, (keep, tables)), libraries
                )
            except BaseException as error:
                # A launch may have been queued with no event after it.
                if is_interrupt(error) and not gpu.capturing(stream):
                    gpu.synchronize(stream)
                raise
        if time.monotonic() - self._collected > _COLLECT_SECONDS:
            self.collect()
        return ticket

    def _submit_anew(
        self,
        launches: Sequence[Launch],
        stream: int,
        name: Hashable,
        ticket: Ticket,
        libraries: Sequence[_Library],
    ) -> Ticket | None:
        if not self._gpu.submit(launches, stream, ticket.event):
            self._keep_for_graph(ticket.keep[1], libraries)
            self._gpu.release(ticket.event)
            return None
        ticket.blocks = [block for library in libraries for block in library.blocks()]
        for block in ticket.blocks:
            block.pending.add(ticket)
        self._queues.setdefault(name, deque()).append(ticket)
        return ticket

    def _keep_for_graph(self, tables: object, libraries: Sequence[_Library]) -> None:
        # Nothing says when a graph is replayed for the last time, so these stay for good.
        blocks = [block for library in libraries for block in library.blocks()]
        self._captured.update((id(thing), thing) for thing in (tables, *blocks))

    def collect(self) -> None:
        """Let go of what finished work kept alive."""
        if not self._queues:
            return
        self._collected = time.monotonic()
        finished = []
        with self._lock:
            for name, queue in list(self._queues.items()):
                while queue and self._gpu.happened(queue[0].event):
                    ticket = queue.popleft()
                    event, ticket.event = ticket.event, None
                    self._gpu.release(event)
                    finished.append(ticket)
                if not queue:
                    del self._queues[name]
        # Outside the lock, since dropping an array can run any code.
        for ticket in finished:
            for block in ticket.blocks:
                block.pending.discard(ticket)
            ticket.blocks, ticket.keep, ticket.key, ticket.latest = [], None, None, None

    def wait(self, ticket: Ticket) -> None:
        """Block until the ticket's work is done."""
        # If the event is reused meanwhile, our work was done, and we merely wait longer.
        event = ticket.event
        if event is not None:
            self._gpu.wait(event)

    def done(self, ticket: Ticket) -> bool:
        with self._lock:
            if ticket.event is not None:
                self._gpu.urge(ticket.event)
            return ticket.event is None or bool(self._gpu.happened(ticket.event))

    def follow(self, stream: int, ticket: Ticket) -> None:
        """Hold the stream's later work back until the ticket's work is done."""
        with self._lock:
            if ticket.event is not None:
                self._gpu.follow(stream, ticket.event)
