"""An operator's runs on a GPU, which its stream does by itself on whatever arrays come.

The hosts only greet each other, so that a peer's mistake is an error and not a stream that hangs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ...comm import StreamLinks, stream_transports
from ...memory import LEGACY_STREAM, View
from ..running.binding import BoundSchedule
from ..running.engine import Cargo, Step
from ..running.queueing import RUN, AlternatingRuns, Work, launches_at
from ..running.runner import Runner

_MOST_SETS = 64
_NOTHING = (None, b"", None)


class HeadersOnly(Cargo):
    """An exchange of headers alone."""

    gpu, one_place, reusable = None, False, True

    def __init__(self, binding: BoundSchedule) -> None:
        self.sent = self.received = dict.fromkeys(binding.sent, 0)
        self.signature, self.description = binding.signature ^ 1, f"GPU's {binding.description}"

    def packer(self, payloads: list[View]) -> Step:
        return lambda *unused: None

    def unpackers(self, payloads: list[View]) -> list[Step]:
        return []


class StreamBuffers(AlternatingRuns):
    """The buffers for the messages of one signature, which is the same on all ranks."""

    headers: HeadersOnly
    _handle = 0

    @property
    def closed(self) -> bool:
        return self.links.closed

    def queue(self, turns: list[list[Work]], tables: object, addresses: bytes, handle: int) -> None:
        """The framework orders the reuse of its memory on this stream, so nothing holds that."""
        tickets, last = self.gpu.tickets, self.links.ticket
        if handle != self._handle and last is not None:
            # The last run may still be using the buffers.
            tickets.wait(last) if self.gpu.capturing(handle) else tickets.follow(handle, last)
        launches, self._handle = launches_at(turns[self.next_turn(handle)][RUN], addresses), handle
        self.count_run()
        self.links.ticket = tickets.submit(launches, handle, id(tables), None, tables, ()) or last

    def close(self) -> None:
        links = self.links
        if links.ticket is not None:
            links.group.poll(partial(self.gpu.tickets.done, links.ticket), lambda: self.peers)
            links.group.check()
        # A graph holds the buffers for good.
        if not links.captured:
            links.close()
        links.closed = True


class StreamBinding:
    """The work on some buffers, for arrays of one structure."""

    def __init__(self, buffers: StreamBuffers, binding: BoundSchedule) -> None:
        self.buffers = buffers
        self._work, self._tables = buffers.work_of(binding)

    def run(self, addresses: bytes, stream: int | None) -> None:
        try:
            self.buffers.queue(self._work, self._tables, addresses, stream or LEGACY_STREAM)
        except BaseException as error:
            if self.buffers.peers:
                self.buffers.links.group.abandon(error)
            raise


class StreamBufferSets:
    """All ranks make the same calls, and so open and close the same sets."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        # None where some rank has no transport that a stream can drive.
        self._sets: dict[int, StreamBuffers | None] = {}

    def blocks(self, binding: BoundSchedule) -> bool:
        return self._sets.get(binding.signature, True) is None

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """After an error here, the streams of other peers would wait for this rank's values."""
        try:
            yield
        except Exception as error:
            self._runner.group.abandon(error)
            raise

    def trade_headers(self, headers: HeadersOnly) -> None:
        engine = self._runner.engine
        with self.in_step():
            if not engine.repeat(headers, (), _NOTHING):
                engine.finish(engine.start(lambda: (headers, (), _NOTHING), None, True))

    def bind(self, binding: BoundSchedule) -> StreamBinding | None:
        """This is collective for a new signature."""
        if binding.signature not in self._sets:
            if len(self._sets) >= _MOST_SETS and (oldest := self._sets.pop(next(iter(self._sets)))):
                oldest.close()
            self._sets[binding.signature] = self._open(binding)
        buffers = self._sets[binding.signature]
        if buffers is not None and buffers.gpu is not binding.gpu:
            raise ValueError(f"this {self._runner.noun} has run such arrays on {buffers.gpu.name}")
        return None if buffers is None else StreamBinding(buffers, binding)

    def _open(self, binding: BoundSchedule) -> StreamBuffers | None:
        runner, gpu = self._runner, binding.gpu
        sent = {peer: binding.sent[peer] for peer in runner.peers}
        transports = stream_transports(runner.connections, gpu, sent, binding.received)
        if transports is None or gpu is None:
            return None
        links = StreamLinks(runner.connections, gpu, transports, binding.local)
        buffers = StreamBuffers(links, gpu, runner.peers)
        buffers.headers = HeadersOnly(binding)
        return buffers

    def close(self, politely: bool) -> None:
        buffer_sets, self._sets = self._sets, {}
        if politely and self._runner.group.fault is None:
            with self._runner.group:
                for buffers in filter(None, buffer_sets.values()):
                    buffers.close()
