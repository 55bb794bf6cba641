"""A bound schedule as work that a stream does by itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...comm import CAPTURED, TURNS, Queued, StreamLinks
from ...kernel import BYTES_SENT, EXCHANGES, counters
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
from ...packing import Batch, Binding, Rounds, addresses_of
from .binding import BoundSchedule

START, WAIT, RUN = range(3)


class Started(NamedTuple):
    """A turn on a stream. `stream` is the caller's, and None if the host is to wait."""

    turn: int
    handle: int
    stream: StreamLike


class _Moves(NamedTuple):
    """Gives its launches for the fields' addresses."""

    at: Callable[[bytes], list[Launch]]


Work = list[Launch | _Moves]


def launches_at(work: Work, addresses: bytes) -> list[Launch]:
    launches: list[Launch] = []
    for each in work:
        launches += each.at(addresses) if isinstance(each, _Moves) else (each,)
    return launches


class AlternatingRuns:
    """The runs over some links, which use their buffers in turn."""

    def __init__(self, links: StreamLinks, gpu: Gpu, peers: Sequence[int]) -> None:
        self.links, self.gpu, self.peers = links, gpu, peers
        self._parity = 0
        self._nbytes = sum(links.outboxes[peer][0].shape[0] for peer in peers)

    def count_run(self) -> None:
        counters[EXCHANGES] += bool(self.peers)
        counters[BYTES_SENT] += self._nbytes

    def work_of(self, binding: BoundSchedule) -> tuple[list[list[Work]], list[object]]:
        """Each part of each turn, and all that it uses. Loading kernels may wait for the GPU."""
        links, schedule = self.links, binding.schedule
        # A graph holds these for good.
        tables: list[object] = [links]

        def moves(batch: Batch, boxes: dict[int, list[View]], turn: int) -> list[Any]:
            buffers = [*(boxes[peer][turn] for peer in self.peers), binding.local]
            tables.append(bound := Binding(batch, binding.views, (), [b.bare() for b in buffers]))
            return [_Moves(bound.launches)]

        def around(moment: str, turn: int) -> Queued:
            return [work for each in links.transports for work in getattr(each, moment)(turn)]

        work: list[list[Any]] = []
        for turn in range(TURNS):
            start = around("before_packing", turn) + moves(schedule.first, links.outboxes, turn)
            start += around("after_packing", turn)
            wait = around("before_unpacking", turn)
            if schedule.then:
                wait += moves(Rounds(schedule.then), links.inboxes, turn)
            wait += around("after_unpacking", turn)
            work.append([links.launches(part) for part in (start, wait, start + wait)])
        return work, tables

    def next_turn(self, handle: int) -> int:
        if self.peers and self.gpu.capturing(handle):
            self.links.note_capture()
            return CAPTURED
        self._parity ^= 1
        return self._parity


class QueuedSchedule(AlternatingRuns):
    """Turns on given arrays."""

    def bind(self, binding: BoundSchedule, views: Sequence[View]) -> None:
        """Use these fields from now on."""
        (turns, tables), addresses = self.work_of(binding), addresses_of(views)
        work = [[launches_at(part, addresses) for part in parts] for parts in turns]
        written = libraries_of(views[binding.written.start :])
        libraries = written + libraries_of(views[: binding.written.start])
        self._demanding = [library for library in libraries if library.demanding]
        self._work, self._tables, self._views = work, [*tables, views], views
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
        started = Started(self.next_turn(handle), handle, stream)
        self.links.stream = (handle, stream)
        self._queue(started, part)
        return started

    def end(self, started: Started) -> None:
        begin_write(self._written)
        self._queue(started, WAIT)

    def _queue(self, started: Started, part: int) -> None:
        turn, handle, stream = started
        work, tables = self._work[turn][part], self._tables
        if turn != CAPTURED:
            tally = self.links.group.tally
            tally.runs_begun += part != WAIT
            tally.runs_awaited += part != START
        if part != WAIT:
            self.count_run()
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
        if not self.peers:
            with uninterrupted():
                gpu.synchronize(handle)
            return
        event = gpu.record(handle)
        gpu.urge(event)
        group.wait_for_stream(partial(gpu.happened, event), self.peers)
        gpu.release(event)
        group.check()
