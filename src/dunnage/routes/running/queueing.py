"""A bound schedule as work that a stream does by itself."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...comm import CAPTURED, TURNS, Queued, StreamLinks
from ...memory import (
    Gpu,
    Launch,
    StreamLike,
    View,
    begin_write,
    follow_demands,
    follow_libraries,
    libraries_of,
    stream_handle,
    uninterrupted,
)
from ...packing import Batch, Binding
from .binding import BoundSchedule

START, WAIT, RUN = range(3)


class Started(NamedTuple):
    """A turn on a stream. `stream` is the caller's, and None if the host is to wait."""

    turn: int
    handle: int
    stream: StreamLike


class QueuedSchedule:
    def __init__(self, links: StreamLinks, gpu: Gpu, peers: Sequence[int]) -> None:
        self.links, self.gpu, self._peers = links, gpu, [*peers, links.group.rank]
        self._parity = 0
        # A graph holds the links for good, and they hold all that the graph uses.
        self._tables: list[object] = [links]

    def bind(self, binding: BoundSchedule, views: Sequence[View]) -> None:
        """Use these fields from now on. This loads all kernels, which may wait for the GPU."""
        links, schedule = self.links, binding.schedule
        tables: list[object] = [links]

        def launches(batch: Batch, boxes: dict[int, list[View]], turn: int) -> Queued:
            slots = [view.bare() for view in (*views, *(boxes[p][turn] for p in self._peers))]
            work, keep = Binding(batch, [], [], slots).launches()
            tables.append(keep)
            return list(work)

        def around(moment: str, turn: int) -> Queued:
            return [work for each in links.transports for work in getattr(each, moment)(turn)]

        work: list[list[list[Launch]]] = []
        for turn in range(TURNS):
            start = around("before_packing", turn) + launches(schedule.first, links.outboxes, turn)
            start += around("after_packing", turn)
            wait = around("before_unpacking", turn)
            for batch in schedule.then:
                wait += launches(batch, links.inboxes, turn)
            wait += around("after_unpacking", turn)
            work.append([links.launches(part) for part in (start, wait, start + wait)])
        written = libraries_of(views[binding.written.start :])
        libraries = written + libraries_of(views[: binding.written.start])
        self._demanding = [library for library in libraries if library.demanding]
        self._work, self._tables, self._views = work, tables, views
        self._written, self._libraries = written, libraries

    def begin(self, part: int, stream: StreamLike) -> Started:
        """Queue the first part of a turn, or all of it."""
        gpu = self.gpu
        if stream is None:
            handle = follow_libraries(self._libraries, gpu)
        else:
            handle = stream_handle(stream, gpu)
            follow_demands(self._demanding, gpu, handle)
        begin_write(self._written)
        if len(self._peers) > 1 and gpu.capturing(handle):
            turn = CAPTURED
            self.links.note_capture()
        else:
            turn = self._parity = self._parity ^ 1
        started, self.links.stream = Started(turn, handle, stream), (handle, stream)
        self._queue(started, part)
        return started

    def end(self, started: Started) -> None:
        begin_write(self._written)
        self._queue(started, WAIT)

    def _queue(self, started: Started, part: int) -> None:
        turn, handle, stream = started
        work, tables = self._work[turn][part], self._tables
        try:
            self.gpu.tickets.submit(work, handle, id(tables), self._views, tables, self._libraries)
        except BaseException as error:
            self.links.group.abandon(error)
            raise
        if stream is None:
            self.drain()

    def drain(self) -> None:
        """Wait on the host for the last stream that was used."""
        gpu, group = self.gpu, self.links.group
        if self.links.stream is None or gpu.capturing(handle := self.links.stream[0]):
            return
        if len(self._peers) == 1:
            with uninterrupted():
                gpu.synchronize(handle)
            return
        event = gpu.record(handle)
        gpu.urge(event)
        group.poll(partial(gpu.happened, event), lambda: self._peers[:-1])
        gpu.release(event)
        group.check()
