"""Plans: exchanges of given arrays, which a GPU's stream can run with no help from the host."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

from ..comm import watch_runs
from ..memory import (
    StreamLike,
    begin_write,
    check_write,
    follow_demands,
    follow_libraries,
    forbid_resize,
    libraries_of,
    stream_handle,
)
from ..packing import Watch, identify
from .closing import Closing
from .patterns.regions import Pattern
from .running.prepared import Loaded, describe_all, load
from .running.queued import RUN, START, WAIT, QueuedExchange
from .running.runner import Pending, Runner
from .running.schedule import Operation

# Gives the fields, the axis and the operation, and raises if they are not fit to be run now.
Request = Callable[[], tuple[tuple[Any, ...], int, Operation]]


class ExchangePlan(Closing):
    """An exchange of given arrays, checked and bound once. It comes from a halo or a route.

    All calls are collective. The plan keeps its arrays alive, and is closed with its maker.
    """

    _runner: Runner
    _pattern: Pattern
    _request: tuple[tuple[Any, ...], int, Operation]
    _guard: Callable[[], object] | None
    _queued: QueuedExchange | None = None
    _pending: Pending | None = None
    _closed, _blocks = False, True

    def __init__(self) -> None:
        raise TypeError("an ExchangePlan comes from Halo.plan or Route.plan")

    @classmethod
    def _of(
        cls,
        runner: Runner,
        pattern: Pattern,
        request: Request,
        guard: Callable[[], object] | None = None,
    ) -> Self:
        self, peers = object.__new__(cls), runner.peers
        self._runner, self._pattern, self._guard = runner, pattern, guard
        with runner.group as group:
            with group.together():
                runner.check_ready()
                self._request = request()
                self._bind()
                prepared = self._load()[0]
            sizes = zip(peers, prepared.schedule.sent, strict=True)
            notes = group.announce({peer: (prepared.signature, size) for peer, size in sizes})
            with group.together():
                for n, peer in enumerate(peers):
                    runner.check_peer(prepared, n, *notes[peer])
            if (queued := QueuedExchange.open(runner, prepared)) is not None:
                with group.together():
                    self._queued, self._blocks, self._work = queued, False, queued.bind(prepared)
                watch_runs(group, peers)
        runner.plans_made += 1
        runner.plans[runner.plans_made] = self
        return self

    def _bind(self) -> None:
        fields, axis, operation = self._request
        views, _, written = describe_all(self._pattern, fields, axis, operation, None)
        prepared = load(self._pattern, fields, axis, operation)[0]
        check_write(libraries := libraries_of(views[written.start :]))
        if self._queued is not None:
            old = self._loaded[0]
            now, before = ((p.signature, p.gpu, p.schedule.constants) for p in (prepared, old))
            if now != before or not prepared.one_place:
                raise ValueError(
                    f"this plan is for the {old.schedule.description}, but a field has changed"
                )
            self._work = self._queued.bind(prepared)
        self._written, self._libraries = libraries, libraries + libraries_of(views[: written.start])
        self._demanding = [library for library in self._libraries if library.demanding]
        self._loaded: Loaded = (prepared, views, identify(views))
        self._fixed, self._watch = [forbid_resize(view) for view in views], Watch(views)

    def _load(self) -> Loaded:
        if self._guard is not None:
            self._guard()
        if self._watch.changed():
            self._bind()
        return self._loaded

    def _check_ready(self) -> None:
        if self._closed:
            raise ValueError(f"this plan, or its {self._runner.noun}, has been closed")
        if self._pending is not None:
            raise ValueError("this plan has an exchange under way; wait() for it first")

    def _queue(self, queued: QueuedExchange, part: int, stream: StreamLike) -> tuple[int, int]:
        """Queue the first part of a turn, or all of it. Gives the stream's handle, and the turn."""
        self._check_ready()
        queued.links.check()
        try:
            views, found = self._load()[1:]
            if stream is None:
                handle = follow_libraries(self._libraries, queued.gpu)
            else:
                follow_demands(
                    self._demanding, queued.gpu, handle := stream_handle(stream, queued.gpu)
                )
            begin_write(self._written)
        except Exception as error:
            # No header tells the peers of this error, so their run would be matched with our next.
            if queued.peers:
                self._runner.group.abandon(error)
            raise
        queued.links.stream = (handle, stream)
        turn = queued.queue(self._work, found[1], handle, part, None, views, self._libraries)
        if stream is None:
            queued.drain()
        return handle, turn

    def _finish(self, queued: QueuedExchange, stream: StreamLike, handle: int, turn: int) -> None:
        self._pending, (_, views, found) = None, self._loaded
        # The turn cannot be left half done.
        with self._runner.group as group, group.abandoning():
            if self._watch.changed():
                raise ValueError("a field was resized or moved between start() and wait()")
            begin_write(self._written)
            queued.queue(self._work, found[1], handle, WAIT, turn, views, self._libraries)
            if stream is None:
                queued.drain()

    @property
    def blocks(self) -> bool:
        """Whether a run on a stream has to wait on the host. It is the same on all ranks."""
        return self._blocks

    @property
    def transports(self) -> dict[int, str]:
        """For each peer, the transport of what goes to it."""
        self._check_ready()
        if self._queued is None:
            return self._runner.transports()
        return dict(sorted((p, t.name) for t in self._queued.links.transports for p in t.outboxes))

    def run(self, stream: StreamLike = None) -> None:
        """Do the exchange. Unless the plan `blocks`, a run on a stream is only queued.

        Args:
            stream: a GPU stream of any library, which a graph may be capturing. With None, the
                call follows the arrays' own libraries, and returns when it is done.

        Raises:
            TimeoutError: if this run, or an earlier one on a stream, outlasted DUNNAGE_TIMEOUT.
        """
        if self._queued is not None:
            with self._runner.group:
                self._queue(self._queued, RUN, stream)
            return
        if self._closed:
            self._check_ready()
        self._runner.run(self._load, stream=stream)

    def start(self, stream: StreamLike = None) -> Pending:
        """The first half of `run`. What is queued before `wait` overlaps with the transfer.

        The values that leave are read here, and may then change.
        """
        if (queued := self._queued) is None:
            self._check_ready()
            return self._runner.start(self._load, stream=stream)
        with self._runner.group:
            started = self._queue(queued, START, stream)
            self._pending = Pending._of(partial(self._finish, queued, stream, *started))
            return self._pending

    def check(self) -> None:
        """Raise if a run has timed out on any rank, as far as is known. This waits for nothing."""
        (self._queued.links if self._queued else self._runner.group).check()

    def close(self) -> None:
        """Wait for the runs that are queued, and free the buffers, unless a graph has them."""
        self._close(True)

    def _close(self, wait_for_peers: bool) -> None:
        queued, group, closed = self._queued, self._runner.group, self._closed
        self._closed = True
        if queued is not None and wait_for_peers and not closed and group.fault is None:
            with group:
                if self._pending is not None:
                    self._pending.wait()
                queued.close()
                if not queued.links.captured:
                    self._queued = None
                    del self._work

    def __reduce__(self) -> NoReturn:
        raise TypeError("a plan holds addresses, so it cannot be pickled or copied")
