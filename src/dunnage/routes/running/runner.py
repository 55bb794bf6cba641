"""The one way to run an exchange: pack, give each peer a header, check theirs, and unpack.

An error in loading or packing is told to the peers, and leaves all in step. Any other, between the
first header and the last, breaks the group.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

from ...comm import FAILED, READY, STEPS_OF_A_CALL, Departure, Group, Links
from ...kernel import get_num_threads
from ...memory import (
    StreamLike,
    is_interrupt,
    libraries_of,
    pass_interrupt,
    public,
    uninterrupted,
)
from ...packing import Identified, identify
from .prepared import Loaded, PreparedExchange, Step

_START, _FINISH, _WHOLE = STEPS_OF_A_CALL
_ONE_STEP = nullcontext()

# Peers and streams still use the memory of these, even if their callers have dropped them.
_under_way: set["Pending"] = set()


class PeerError(ValueError):
    """A call failed on another rank, which says why."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rank, *self.args)


@public
class Pending:
    """An exchange that has been started. Its results are valid after `wait`."""

    _finish: Callable[[], None] | None
    _valid: bool

    def __init__(self) -> None:
        raise TypeError("a Pending comes from Halo.start or ExchangePlan.start")

    @classmethod
    def _of(cls, finish: Callable[[], None]) -> "Pending":
        self = object.__new__(cls)
        self._finish, self._valid = finish, False
        _under_way.add(self)
        return self

    def wait(self) -> None:
        """Block until the values have arrived, or for a plan on a stream, order it after them."""
        finish, self._finish = self._finish, None
        if finish is not None:
            _under_way.discard(self)
            try:
                finish()
            except Exception as error:
                self._valid = not (getattr(error, "out_of_step", False) or is_interrupt(error))
                raise
            self._valid = True
        elif not self._valid:
            raise ValueError("this exchange was interrupted, so its results are not valid")


class _Closable(Protocol):
    def _close(self, wait_for_peers: bool) -> None: ...


def _mismatch(peer: int, description: str) -> ValueError:
    return ValueError(
        f"rank {peer} differs from this one in its operation, or in its fields' number, "
        f"types, components, staggering or boundaries. Here it is the {description}"
    )


def fail_with(error: Exception) -> Loaded:
    raise error


class Runner:
    """An object's exchanges with its peers, one at a time. Making one is collective."""

    def __init__(
        self,
        noun: str,
        group: Group,
        peers: Sequence[int],
        mismatch: Callable[[int, str], ValueError] = _mismatch,
    ) -> None:
        self.noun, self.group, self.peers, self.mismatch = noun, group, peers, mismatch
        self.links = Links(group, peers, self)
        self.pending: Pending | None = None
        # Numbered in the order of creation, so that all ranks close them in the same order.
        self.plans: weakref.WeakValueDictionary[int, _Closable] = weakref.WeakValueDictionary()
        self.plans_made = 0
        # Waits for the calls that a framework has dispatched, but not yet run.
        self.catch_up: Callable[[], object] | None = None
        # A rank on another node cannot mark the lane when it abandons the group, so each run must
        # poll for notices.
        self._polls_for_faults = (
            self.links.all_near and group.node is not None and not group.node.whole
        )

    def check_open(self) -> None:
        if self.links.closed:
            raise ValueError(f"this {self.noun} has been closed")

    def check_ready(self) -> None:
        if self.catch_up:
            self.catch_up()
        self.check_idle()

    def check_idle(self) -> None:
        self.check_open()
        if self.pending is not None and self.pending._finish is not None:
            raise ValueError(f"this {self.noun} has an exchange under way; wait() for it first")

    def run(self, load: Callable[..., Loaded], *arguments: Any, stream: StreamLike = None) -> None:
        # This is `with self.group` written out, which would take as long as a short exchange does.
        group = self.group
        try:
            if group.fault is not None or self._polls_for_faults:
                group.check()
            if self.catch_up or self.pending or self.links.closed:
                self.check_ready()
            self.exchange(load, arguments, stream)
        except BaseException as error:
            group.note(error)
            raise

    def start(self, load: Callable[..., Loaded], *arguments: Any, stream: StreamLike) -> Pending:
        with self.group:
            self.check_ready()
            self.pending = self.exchange(load, arguments, stream, False)
            assert self.pending is not None
            return self.pending

    def exchange(
        self, load: Callable[..., Loaded], arguments: Any, stream: StreamLike, prompt: bool = True
    ) -> Pending | None:
        """Run the exchange that `load(*arguments)` gives. Unless `prompt`, only start it."""
        links, departure = self.links, None
        try:
            prepared, fields, found = loaded = load(*arguments)
            call = prepared.call if links.all_near and stream is None else None
            if call is None or (prepared.large and get_num_threads() > 1):
                if prompt and not (self.peers or prepared.local):
                    return _run_steps(prepared.alone, fields, found, stream)  # type: ignore[func-returns-value]
                pack, departure = self._departure(prepared, prompt)
                pack(fields, found, stream, True)
            else:
                if call.room > links.room or prepared.local > links.local_room:
                    links.reserve(call.room)
                    links.local(prepared.local, None)
                    links.log(None)
                if prepared.admit is not None:
                    prepared.admit(fields, found)
        except Exception as error:
            pass_interrupt(error)
            # The peers are waiting for a header, so they get one that says we failed.
            with self.group.abandoning():
                links.post(departure := links.failure())
                links.arrive(links.wait(departure.call, departure.requests), departure, None)
            raise
        if departure is None and call is not None:
            links.ways = None
            outcome = links.advance((_WHOLE if prompt else _START) + call.name + found[1])
            if prompt and outcome == READY:
                return None
        elif departure is not None:
            links.post(departure)
        if prompt:
            return self._finish(loaded, stream, departure, True)  # type: ignore[func-returns-value]
        return Pending._of(partial(self._finish_pending, loaded, stream, departure))

    def _departure(self, prepared: PreparedExchange, prompt: bool) -> tuple[Step, Departure]:
        links, schedule = self.links, prepared.schedule
        known = links.bound.recall((prepared, prompt, links.state(prepared.gpu)))
        if known is None:
            place = (prepared.gpu, prepared.one_place)
            departure = links.departure(prepared.signature, schedule.sent, *place, prompt)
            local = links.local(schedule.local, prepared.gpu, not prepared.one_place)
            known = prepared.bind(schedule.pack, departure.payloads, local).run, departure
            if departure.steady:
                links.bound.remember((prepared, prompt, departure.state), known)
                links.ways = departure.ways
                links.log(prepared.gpu)
        return known  # type: ignore[no-any-return]

    def _finish_pending(self, *started: Any) -> None:
        with self.group:
            self.pending = None
            self._finish(*started, False)  # type: ignore[call-arg]

    def _finish(
        self, loaded: Loaded, stream: StreamLike, departure: Departure | None, prompt: bool
    ) -> None:
        (prepared, fields, found), links = loaded, self.links
        moved = not prompt and _has_moved(fields, found)
        if departure is None:
            departure = Departure(prompt)
            departure.call = prepared.call  # type: ignore[assignment]
            if prompt or not (moved or prepared.admit):
                again = _FINISH + departure.call.name + found[1]
                outcome = self.group.finish_step(
                    links.lane, links.advance, again, links.advance(again)
                )
                if outcome == READY:
                    return
        key = (prepared, texts := links.wait(departure.call, departure.requests), links.salt)
        steps = links.bound.recall(key) if departure.steady else None
        if steps is None:
            with self.group.abandoning():
                headers, payloads = links.arrive(texts, departure, prepared.gpu)
            for n, header in enumerate(headers):
                self.check_peer(
                    prepared, n, header.signature ^ links.salt, header.nbytes, header.way
                )
            local = links.local(prepared.schedule.local, prepared.gpu, not prepared.one_place)
            steps = prepared.unpackers(payloads, local)
            if all(header.steady for header in headers):
                links.bound.remember(key, steps)
        if moved:
            raise ValueError("a field was resized or moved between start() and wait()")
        _run_steps(steps, fields, found, stream)

    def check_peer(
        self, prepared: PreparedExchange, n: int, signature: int, nbytes: int, way: int = 0
    ) -> None:
        """Raise unless the nth peer sends what this rank expects."""
        peer = self.peers[n]
        if way == FAILED:
            raise PeerError(
                peer, f"this call failed on rank {peer}, which says why; no values came"
            )
        if (signature, nbytes) != (prepared.signature, prepared.schedule.received[n]):
            raise self.mismatch(peer, prepared.schedule.description)

    def refuse(self, error: Exception) -> None:
        """In place of a run: raise this error here, and tell the peers."""
        self.run(fail_with, error)

    def transports(self) -> dict[int, str]:
        self.check_ready()
        return self.links.transports()

    def close(self, wait_for_peers: bool = True) -> None:
        """Without `wait_for_peers`, the other ranks may not be closing too."""
        if self.links.closed or (self.pending and not wait_for_peers):
            return
        try:
            if self.catch_up:
                self.catch_up()
            if self.pending is not None and self.group.fault is None:
                self.pending.wait()
        finally:
            try:
                for _, plan in sorted(self.plans.items()) if self.plans else ():
                    plan._close(wait_for_peers)
            finally:
                self.pending = None
                self.links.close(wait_for_peers)


def _run_steps(steps: Sequence[Step], fields: Any, found: Identified, stream: StreamLike) -> None:
    # A sum takes several rounds, and an interrupt between them would leave partial sums.
    with uninterrupted() if len(steps) > 1 else _ONE_STEP:
        for step in steps:
            step(fields, found, stream, True)


def _has_moved(fields: Any, found: Identified) -> bool:
    if found[2] is None:
        return identify(fields) != found
    return any(library.moved() for library in libraries_of(found[2]))
