"""A channel: one object's own tags on a wire, so that its faults are its own too."""

import math
import pickle
import struct
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self

from ..memory import View, view_of
from . import orphan_requests
from .waiting import poll
from .wires import COLLECTIVE, NOTICE, NOTICE_FORMAT, Fault, Request, Wire, this_node

# A collective's message: the value's length, the sender's node, the step, and the value's start.
_FRONT = struct.Struct("=QQ16s")
_ROOM = 1024
# Beyond this many ranks, news of a fault is passed on from rank to rank.
_MOST_TOLD = 64

# Their requests are still under way.
_abandoned: list["Channel"] = []


class BrokenError(ValueError):
    """The ranks of an object are out of step for good."""


class Channel:
    """Some ranks. Each public call of its object runs `with` it, which notices Ctrl-C.

    One rank alone has no wire, and never breaks.
    """

    def __init__(self, wire: Wire | None, number: int = 0, within: "Channel | None" = None) -> None:
        self.wire, self.number = wire, number
        self.rank, self.size = (wire.rank, wire.size) if wire else (0, 1)
        self.tag = wire.first_tag(number) if wire else 0
        # While set, that channel's faults are this one's too.
        self.within = within
        self.fault: BaseException | None = None
        # How many collective steps this rank has finished.
        self.steps = 0
        # Whether even an ordinary error breaks it, since not all who wait would hear of that.
        self.brittle = False
        self.on_fault: list[Callable[[], object]] = []
        # Each raises if a transport has failed in such a way that a wait would never end.
        self.probes: list[Callable[[], object]] = []
        # For each request under way: its buffer, itself, and whether it receives.
        self._posted: list[list[Any]] = []
        if wire and number >= 0:
            wire.taken_slots.add(number % wire.slots)
            weakref.finalize(self, wire.taken_slots.discard, number % wire.slots).atexit = False

    def __enter__(self) -> Self:
        if self.fault is not None:
            self.check()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self.note(error)

    def note(self, error: BaseException) -> None:
        """An ordinary error is raised on all ranks that it concerns, and leaves them in step."""
        if self.brittle or not isinstance(error, Exception) or getattr(error, "out_of_step", False):
            self.abandon(error)

    def abandon(self, cause: BaseException, *, tell: bool = True) -> None:
        """Break this channel on all ranks, so that none waits on, or takes an old message."""
        if self.wire is None:
            return
        vars(cause)["out_of_step"] = True
        first = self.fault is None
        if first:
            _abandoned.append(self)
            # The error itself would keep its frames alive.
            self.fault = type(cause)(*cause.args) if type(cause) in _PLAIN else RuntimeError(cause)
        if tell and self._heard() is None:
            _tell(self.wire, self.number, Fault(self.rank, self.steps))
        for action in self.on_fault if first else ():
            action()

    def is_sound(self) -> bool:
        return self.fault is None and (self.wire is None or self.number not in self.wire.abandoned)

    def _heard(self) -> Fault | None:
        """A rank that has finished the step that this one is in cannot hold that step up."""
        fault = self.wire.abandoned.get(self.number) if self.wire else None
        return fault if fault and fault.steps <= self.steps else None

    def check(self) -> None:
        """Raise if any rank is known to have given this channel up."""
        wire = self.wire
        if wire is None:
            return
        if self.fault is None:
            # A look also makes MPI fetch what has come, which only the next look may see.
            if wire.noticed() or wire.noticed():
                _hear(wire, wire.notices())
            if not wire.abandoned:
                return
            if (heard := self._heard() or (self.within or self)._heard()) is None:
                return
            rank = heard.rank
            self.abandon(BrokenError(f"a call failed, was interrupted or timed out on rank {rank}"))
        assert self.fault is not None
        self.abandon(self.fault)
        cause = str(self.fault) if isinstance(self.fault, Exception) else "a call was interrupted"
        kind = TimeoutError if isinstance(self.fault, TimeoutError) else BrokenError
        error = kind(f"this object's ranks are out of step, so make a new one: {cause}")
        self.abandon(error)
        raise error

    def _probe(self) -> None:
        self.check()
        for probe in self.probes:
            probe()

    def poll(
        self,
        done: Callable[[], object],
        late: Callable[[], Iterable[int]],
        patience: float = math.inf,
    ) -> bool:
        try:
            return poll(done, late, self._probe, patience)
        except BaseException as error:
            self.abandon(error)
            raise

    def wait(
        self, requests: Sequence[Request], peers: Sequence[int], patience: float = math.inf
    ) -> bool:
        """Wait for requests, each with its peer. Gives False once `patience` has run out."""
        done = self._wait(requests, peers, patience)
        self._posted.clear()
        return done

    def _wait(
        self, requests: Sequence[Request], peers: Sequence[int], patience: float = math.inf
    ) -> bool:
        wire = self.wire
        assert wire is not None
        finished = wire.finished
        for _ in range(wire.spins):
            if finished(requests):
                return True
        pairs = zip(peers, requests, strict=True)
        late = (peer for peer, request in pairs if not wire.ended(request))
        return self.poll(partial(finished, requests), lambda: late, patience)

    def post(self, buffer: View | bytearray, peer: int, tag: int, sending: bool) -> Request:
        """A request that the next `wait` must include."""
        assert self.wire is not None
        self._posted.append(entry := [buffer, None, not sending])
        entry[1] = (self.wire.send if sending else self.wire.receive)(buffer, peer, self.tag + tag)
        return entry[1]

    def swap(self, step: bytes, outgoing: dict[int, Any], sources: Sequence[int]) -> list[Any]:
        """Send some ranks a value each, and get those of others. All must be in the same step."""
        try:
            if self.fault is not None:
                self.check()
            return self._swap(step, outgoing, sources)
        except BaseException as error:
            self.abandon(error)
            raise

    def _swap(self, step: bytes, outgoing: dict[int, Any], sources: Sequence[int]) -> list[Any]:
        assert self.wire is not None
        post, inboxes, firsts, rests = self.post, [], [], []
        for peer, value in outgoing.items():
            text = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            whole = bytearray(_FRONT.pack(len(text), this_node(), step) + text)
            firsts.append(post(whole[:_ROOM], peer, COLLECTIVE, True))
            if len(whole) > _ROOM:
                rests.append((post(view_of(whole[_ROOM:]), peer, COLLECTIVE, True), peer))
        for peer in sources:
            inboxes.append([bytearray(_ROOM)])
            firsts.append(post(inboxes[-1][0], peer, COLLECTIVE, False))
        self._wait(firsts, [*outgoing, *sources])
        for peer, parts in zip(sources, inboxes, strict=True):
            length, self.wire.nodes[peer], theirs = _FRONT.unpack_from(parts[0])
            if theirs.rstrip(b"\0") != step:
                raise BrokenError(f"rank {peer} is in another call than rank {self.rank}")
            if _FRONT.size + length > _ROOM:
                parts.append(bytearray(_FRONT.size + length - _ROOM))
                rests.append((post(view_of(parts[1]), peer, COLLECTIVE, False), peer))
        if rests:
            self._wait([request for request, _ in rests], [peer for _, peer in rests])
        self._posted.clear()
        return [pickle.loads(b"".join(parts)[_FRONT.size :]) for parts in inboxes]


_PLAIN = (KeyboardInterrupt, SystemExit, TimeoutError, BrokenError)


def _hear(wire: Wire, notices: Iterable[Sequence[int]]) -> None:
    for number, rank, steps in notices:
        if wire.learn(number, fault := Fault(rank, steps)) and wire.size > _MOST_TOLD:
            _tell(wire, number, fault)


def _tell(wire: Wire, number: int, fault: Fault) -> None:
    wire.abandoned[number] = fault
    notice = view_of(bytearray(NOTICE_FORMAT.pack(number, *fault)))
    steps = {sign << bit for bit in range(wire.size.bit_length()) for sign in (1, -1)}
    steps = steps if wire.size > _MOST_TOLD else set(range(wire.size))
    for peer in {(wire.rank + step) % wire.size for step in steps} - {wire.rank}:
        orphan_requests.adopt(wire, wire.send(notice, peer, NOTICE), notice)


def give_up_abandoned() -> None:
    orphan_requests.keep_for_good(_abandoned)
    for channel in _abandoned:
        assert channel.wire is not None
        for _, request, receiving in channel._posted:
            if request is not None:
                channel.wire.give_up(request, receiving)
