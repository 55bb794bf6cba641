"""Plans: exchanges of given arrays, which a GPU's stream can run with no help from the host."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

from ..comm import StreamLinks, stream_transports, watch_runs
from ..memory import StreamLike, check_write, forbid_resize, libraries_of
from ..packing import Watch, identify
from .closing import Closing
from .running.binding import BoundSchedule
from .running.engine import Loaded
from .running.queueing import RUN, START, QueuedSchedule, Started
from .running.runner import Pending, Runner
from .running.schedule import Operation

# Gives the fields, the axis and the operation, and raises if they are not fit to be run now.
Request = Callable[[], tuple[tuple[Any, ...], int, Operation]]


# A transport may still write into the buffers of these, even if their callers have dropped them.
_under_way: set[PlanState] = set()


class PlanState:
    """Making it is collective."""

    def __init__(self, runner: Runner, request: Request, guard: Callable[[], object]) -> None:
        self.runner, self.group, self._guard = runner, runner.group, guard
        self.closed, self.pending = False, list[Pending]()
        self.queued: QueuedSchedule | None = None
        group, peers = runner.group, runner.peers
        with group.together():
            runner.check_ready()
            self._request = request()
            guard()
            binding = self._bind()
        notes = {peer: (binding.signature, binding.sent[peer]) for peer in peers}
        theirs = group.swap(b"plan", notes, peers) if peers else []
        with group.together():
            for peer, note in zip(peers, theirs, strict=True):
                binding.check_peer(peer, *note)
        gpu = binding.gpu if binding.one_place else None
        sent = {peer: binding.sent[peer] for peer in peers}
        transports = stream_transports(runner.connections, gpu, sent, binding.received)
        if transports is not None and gpu is not None:
            with group.together():
                links = StreamLinks(runner.connections, gpu, transports, binding.local)
                self.queued = QueuedSchedule(links, gpu, peers)
                self.queued.bind(binding, self._loaded[1])
            watch_runs(group, peers)
        runner.engine.passing = 0
        runner.plans_made += 1
        runner.plans[runner.plans_made] = self

    def _bind(self) -> BoundSchedule:
        binding, views = self.runner.binder.bind(*self._request)
        check_write(libraries_of(views[binding.written.start :]))
        if self.queued is not None:
            old = self._binding
            now, before = ((b.signature, b.gpu, b.schedule.constants) for b in (binding, old))
            if now != before or not binding.one_place:
                raise ValueError(f"this plan is for the {old.description}, but a field has changed")
            self.queued.bind(binding, views)
        self._binding: BoundSchedule = binding
        self._loaded: Loaded = (binding, views, identify(views))
        self._fixed, self._watch = [forbid_resize(view) for view in views], Watch(views)
        return binding

    def load(self) -> Loaded:
        self._guard()
        if self._watch.changed():
            self._bind()
        return self._loaded

    def check_ready(self) -> None:
        if self.closed:
            raise ValueError(f"this plan, or its {self.runner.noun}, has been closed")
        if self.pending:
            raise ValueError("this plan has an exchange under way; wait() for it first")

    def begin(self, queued: QueuedSchedule, part: int, stream: StreamLike) -> Started:
        self.check_ready()
        self.group.check()
        try:
            self.load()
            return queued.begin(part, stream)
        except Exception as error:
            # No header can tell the peers, whose run would meet this rank's next one.
            if self.runner.peers:
                self.group.abandon(error)
            raise

    def finish(self, queued: QueuedSchedule, started: Started) -> None:
        self.pending.clear()
        with self.group:
            try:
                if self._watch.changed():
                    raise ValueError("a field was resized or moved between start() and wait()")
                queued.end(started)
                _under_way.discard(self)
            except Exception as error:
                # The turn cannot be left half done.
                self.group.abandon(error)
                raise

    def close(self, politely: bool) -> None:
        queued, group, closed = self.queued, self.group, self.closed
        self.closed = True
        if closed or queued is None or not politely or group.fault is not None:
            return
        with group:
            for pending in self.pending:
                pending.wait()
            queued.drain()
            if not queued.links.captured:
                queued.links.close()
                self.queued = None


class ExchangePlan(Closing):
    """An exchange of given arrays, checked and bound once. It comes from a halo or a route.

    All calls are collective. The plan keeps its arrays alive, and is closed with its maker.
    """

    _state: PlanState
    _blocks: bool

    def __init__(self) -> None:
        raise TypeError("an ExchangePlan comes from Halo.plan or Route.plan")

    @classmethod
    def _of(cls, runner: Runner, request: Request, guard: Callable[[], object] = tuple) -> Self:
        self = object.__new__(cls)
        with runner.group:
            self._state = PlanState(runner, request, guard)
        self._blocks = self._state.queued is None
        return self

    @property
    def blocks(self) -> bool:
        """Whether a run on a stream has to wait on the host. It is the same on all ranks."""
        return self._blocks

    @property
    def transports(self) -> dict[int, str]:
        """For each peer, the transport of what goes to it."""
        state = self._state
        state.check_ready()
        if state.queued is None:
            return state.runner.transports()
        pairs = [(peer, t.name) for t in state.queued.links.transports for peer in t.outboxes]
        return dict(sorted(pair for pair in pairs if pair[0] != state.group.rank))

    def run(self, stream: StreamLike = None) -> None:
        """Do the exchange. Unless the plan `blocks`, a run on a stream is only queued.

        Args:
            stream: a GPU stream of any library, which a graph may be capturing. With None, the
                call follows the arrays' own libraries, and returns when it is done.

        Raises:
            TimeoutError: if this run, or an earlier one on a stream, outlasted DUNNAGE_TIMEOUT.
        """
        state = self._state
        if state.queued is None:
            state.check_ready()
            state.runner.run(state.load, stream)
            return
        with state.group:
            state.begin(state.queued, RUN, stream)

    def start(self, stream: StreamLike = None) -> Pending:
        """The first half of `run`. What is queued before `wait` overlaps with the transfer.

        The values that leave are read here, and may then change.
        """
        state = self._state
        if state.queued is None:
            state.check_ready()
            return state.runner.start(state.load, stream)
        with state.group:
            started = state.begin(state.queued, START, stream)
            _under_way.add(state)
            state.pending.append(Pending._of(partial(state.finish, state.queued, started)))
            return state.pending[0]

    def check(self) -> None:
        """Raise if a run has timed out on any rank, as far as is known. This waits for nothing."""
        self._state.group.check()

    def close(self) -> None:
        """Wait for the runs that are queued, and free the buffers, unless a graph has them."""
        self._state.close(True)

    def _close(self, politely: bool) -> None:
        self._state.close(politely)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a plan holds addresses, so it cannot be pickled or copied")
