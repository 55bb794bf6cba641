"""A prepared exchange as work that a GPU's stream does by itself, with no headers."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from ...comm import CAPTURED, TURNS, StreamLinks, stream_transports
from ...kernel import BYTES_SENT, EXCHANGES, counters
from ...memory import Gpu, Launch, Library, View, uninterrupted
from ...packing import Batch, Binding
from .prepared import PreparedExchange
from .runner import Runner

START, WAIT, RUN = range(3)


class Work:
    """The launches of each part of each turn. Making it may wait for the GPU, to load kernels."""

    def __init__(
        self, links: StreamLinks, peers: Sequence[int], prepared: PreparedExchange
    ) -> None:
        self._links, local = links, prepared.new_buffer(prepared.schedule.local)

        def moves(batch: Batch, boxes: dict[int, list[View]], turn: int) -> list[Any]:
            return [prepared.bind(batch, [boxes[peer][turn] for peer in peers], local)]

        def around(moment: str, turn: int) -> list[Any]:
            return [work for each in links.transports for work in getattr(each, moment)(turn)]

        self._turns: list[list[list[Any]]] = []
        for turn in range(TURNS):
            start = around("before_packing", turn)
            start += moves(prepared.schedule.pack, links.outboxes, turn) + around(
                "after_packing", turn
            )
            wait = around("before_unpacking", turn)
            wait += moves(prepared.rounds, links.inboxes, turn) if prepared.schedule.unpack else []
            wait += around("after_unpacking", turn)
            self._turns.append([links.launches(part) for part in (start, wait, start + wait)])
        self._last: dict[tuple[int, int], tuple[bytes, list[Launch]]] = {}

    def launches(self, turn: int, part: int, addresses: bytes) -> list[Launch]:
        known, launches = self._last.get((turn, part), (None, []))
        if known != addresses:
            launches = []
            for each in self._turns[turn][part]:
                launches += each.launches(addresses) if isinstance(each, Binding) else (each,)
            self._last[turn, part] = addresses, launches
        return launches


class QueuedExchange:
    """The buffers and transports for the messages of one signature, which runs use in turn."""

    def __init__(self, links: StreamLinks, gpu: Gpu, peers: Sequence[int], nbytes: int) -> None:
        self.links, self.gpu, self.peers, self._nbytes = links, gpu, peers, nbytes
        self._parity = self._handle = 0

    @classmethod
    def open(cls, runner: Runner, prepared: PreparedExchange) -> Self | None:
        """None means that some rank has no transport that a stream can drive. Collective."""
        group, peers, schedule = runner.group, runner.peers, prepared.schedule
        gpu = prepared.gpu if prepared.one_place else None
        sizes = (dict(zip(peers, each, strict=True)) for each in (schedule.sent, schedule.received))
        transports = stream_transports(group, gpu, *sizes)
        if transports is None or gpu is None:
            return None
        with group.together():
            return cls(StreamLinks(group, gpu, transports), gpu, peers, sum(schedule.sent))

    def bind(self, prepared: PreparedExchange) -> Work:
        return Work(self.links, self.peers, prepared)

    def queue(
        self,
        work: Work,
        addresses: bytes,
        handle: int,
        part: int = RUN,
        turn: int | None = None,
        keep: object = None,
        libraries: Sequence[Library] = (),
    ) -> int:
        """Queue a new turn, or the WAIT part of an earlier one. Returns the turn.

        `keep` is kept alive until the work is done.
        """
        links, tickets, tally = self.links, self.gpu.tickets, self.links.group.tally
        try:
            captured = bool(self.peers) and self.gpu.capturing(handle)
            if handle != self._handle and links.ticket is not None:
                # The last run may still be using the buffers.
                capturing = self.gpu.capturing(handle)
                tickets.wait(links.ticket) if capturing else tickets.follow(handle, links.ticket)
            if turn is None:
                self._parity ^= not captured
                turn = CAPTURED if captured else self._parity
                counters[EXCHANGES] += bool(self.peers)
                counters[BYTES_SENT] += self._nbytes
            if captured:
                links.note_capture()
            else:
                tally.runs_begun += part != WAIT
                tally.runs_awaited += part != START
            launches, self._handle = work.launches(turn, part, addresses), handle
            key, tables = (id(work), id(keep)), (work, keep)
            links.ticket = (
                tickets.submit(launches, handle, key, keep, tables, libraries) or links.ticket
            )
        except BaseException as error:
            # No header tells the peers of this error, so their run would be matched with our next.
            if self.peers:
                links.group.abandon(error)
            raise
        return turn

    def drain(self) -> None:
        """Wait on the host for the runs so far."""
        gpu, links = self.gpu, self.links
        if links.stream is not None and not gpu.capturing(links.stream[0]):
            # A graph's replays have no tickets.
            gpu.urge(event := gpu.record(links.stream[0]))
            self._wait(partial(gpu.happened, event), partial(gpu.wait, event))
            gpu.release(event)
        elif links.ticket is not None and links.stream is None:
            self._wait(
                *(partial(ask, links.ticket) for ask in (gpu.tickets.done, gpu.tickets.wait))
            )

    def _wait(self, done: Any, block: Any) -> None:
        if not self.peers:
            with uninterrupted():
                return block()  # type: ignore[no-any-return]
        self.links.group.wait_for_stream(done, self.peers)
        return self.links.check()

    def close(self) -> None:
        self.drain()
        # A CUDA graph may replay the run at any time, so its buffers are never freed.
        if not self.links.captured:
            self.links.close()
