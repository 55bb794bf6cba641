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
from ..running.queueing import RUN, Turns, Work, launches_at
from ..running.runner import Runner

_MOST_LANES = 64
_NOTHING = (None, b"", None)


class Greeting(Cargo):
    """An exchange of headers alone."""

    gpu, one_place, reusable = None, False, True

    def __init__(self, binding: BoundSchedule) -> None:
        self.sent = self.received = dict.fromkeys(binding.sent, 0)
        self.signature, self.description = binding.signature ^ 1, f"GPU's {binding.description}"

    def packer(self, payloads: list[View]) -> Step:
        return lambda *unused: None

    def unpackers(self, payloads: list[View]) -> list[Step]:
        return []


class Lane(Turns):
    """The buffers for the messages of one signature, which is the same on all ranks."""

    greeting: Greeting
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
    """A lane's work for arrays of one structure."""

    def __init__(self, lane: Lane, binding: BoundSchedule) -> None:
        self.lane = lane
        self._work, self._tables = lane.work_of(binding)

    def run(self, addresses: bytes, stream: int | None) -> None:
        try:
            self.lane.queue(self._work, self._tables, addresses, stream or LEGACY_STREAM)
        except BaseException as error:
            if self.lane.peers:
                self.lane.links.group.abandon(error)
            raise


class Lanes:
    """All ranks make the same calls, and so open and close the same lanes."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        # None where some rank has no transport that a stream can drive.
        self._lanes: dict[int, Lane | None] = {}

    def blocks(self, binding: BoundSchedule) -> bool:
        return self._lanes.get(binding.signature, True) is None

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """After an error here, the streams of other peers would wait for this rank's values."""
        try:
            yield
        except Exception as error:
            self._runner.group.abandon(error)
            raise

    def greet(self, greeting: Greeting) -> None:
        engine = self._runner.engine
        with self.in_step():
            if not engine.repeat(greeting, (), _NOTHING):
                engine.finish(engine.start(lambda: (greeting, (), _NOTHING), None, True))

    def bind(self, binding: BoundSchedule) -> StreamBinding | None:
        """This is collective for a new signature."""
        if binding.signature not in self._lanes:
            if len(self._lanes) >= _MOST_LANES and (
                oldest := self._lanes.pop(next(iter(self._lanes)))
            ):
                oldest.close()
            self._lanes[binding.signature] = self._open(binding)
        lane = self._lanes[binding.signature]
        if lane is not None and lane.gpu is not binding.gpu:
            raise ValueError(f"this {self._runner.noun} has run such arrays on {lane.gpu.name}")
        return None if lane is None else StreamBinding(lane, binding)

    def _open(self, binding: BoundSchedule) -> Lane | None:
        runner, gpu = self._runner, binding.gpu
        sent = {peer: binding.sent[peer] for peer in runner.peers}
        transports = stream_transports(runner.connections, gpu, sent, binding.received)
        if transports is None or gpu is None:
            return None
        links = StreamLinks(runner.connections, gpu, transports, binding.local)
        lane = Lane(links, gpu, runner.peers)
        lane.greeting = Greeting(binding)
        return lane

    def close(self, politely: bool) -> None:
        lanes, self._lanes = self._lanes, {}
        if politely and self._runner.group.fault is None:
            with self._runner.group:
                for lane in filter(None, lanes.values()):
                    lane.close()
