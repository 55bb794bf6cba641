"""A group: the ranks of one object, with tags of its own, so that its faults are its own too."""

import math
import operator
import pickle
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..memory import DeviceError, OutOfDeviceMemoryError, View, view_of
from . import orphans
from .waiting import bad_timeout, poll
from .wires import COLLECTIVE, NOTICE, Request, Wire, this_node

T = TypeVar("T")

_SHARED_ERRORS = (
    OutOfDeviceMemoryError,
    DeviceError,
    FileNotFoundError,
    OSError,
    TypeError,
    IndexError,
    MemoryError,
    OverflowError,
    ValueError,
    RuntimeError,
)
_ALONE = nullcontext()
# A collective's message: the value's length, the sender's node, the step, and the value's start.
_FRONT = struct.Struct("=QQ16s")
_ROOM = 1024
# Beyond this many ranks, news of a fault is passed on from rank to rank.
_MOST_TOLD = 64

# Their requests are still under way.
_abandoned: list["Group"] = []


class BrokenError(ValueError):
    """The ranks of an object are out of step for good."""


class Group:
    """Some ranks. Each public call of its object runs `with` it, which notices Ctrl-C.

    A group of one rank has no wire, and never breaks.
    """

    def __init__(self, wire: Wire | None, number: int = 0, within: "Group | None" = None) -> None:
        self.wire, self.number = wire, number
        self.rank, self.size = (wire.rank, wire.size) if wire else (0, 1)
        self.tag = wire.first_tag(number) if wire else 0
        # While set, that group's faults are this one's too.
        self.within = within
        self.fault: BaseException | None = None
        self.on_fault: list[Callable[[], object]] = []
        # What requests under way are using, and those that nothing else lists.
        self.held: list[object] = []
        self._posted: list[tuple[Request, bool]] = []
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
        if not isinstance(error, Exception) or getattr(error, "out_of_step", False):
            self.abandon(error)

    def abandon(self, cause: BaseException, *, tell: bool = True) -> None:
        """Break this group on all ranks, so that none waits on, or takes an old message."""
        if self.wire is None:
            return
        vars(cause)["out_of_step"] = True
        if self.fault is None:
            _abandoned.append(self)
            # The error itself would keep its frames alive.
            self.fault = type(cause)(*cause.args) if type(cause) in _PLAIN else RuntimeError(cause)
            for action in self.on_fault:
                action()
        if tell and self.number not in self.wire.abandoned:
            _tell(self.wire, self.number, self.rank)

    def is_sound(self) -> bool:
        return self.fault is None and (self.wire is None or self.number not in self.wire.abandoned)

    def check(self) -> None:
        """Raise if any rank is known to have given this group up."""
        wire = self.wire
        if wire is None:
            return
        if self.fault is None:
            if (notices := wire.notices()) is not None:
                _hear(wire, notices)
            if not wire.abandoned:
                return
            numbers = (self.number, self.within.number if self.within else self.number)
            if (rank := wire.abandoned.get(numbers[0], wire.abandoned.get(numbers[1]))) is None:
                return
            self.abandon(BrokenError(f"a call was interrupted or timed out on rank {rank}"))
        assert self.fault is not None
        self.abandon(self.fault)
        cause = str(self.fault) if isinstance(self.fault, Exception) else "a call was interrupted"
        kind = TimeoutError if isinstance(self.fault, TimeoutError) else BrokenError
        error = kind(f"this object's ranks are out of step, so make a new one: {cause}")
        self.abandon(error)
        raise error

    def poll(
        self,
        done: Callable[[], object],
        late: Callable[[], Iterable[int]],
        patience: float = math.inf,
    ) -> bool:
        try:
            return poll(done, late, self.check, patience)
        except BaseException as error:
            self.abandon(error)
            raise

    def wait(
        self, requests: Sequence[Request], peers: Sequence[int], patience: float = math.inf
    ) -> bool:
        """Wait for requests, each with its peer. Gives False once `patience` has run out."""
        done = not requests or self._wait(requests, peers, patience)
        self._posted.clear()
        self.held.clear()
        return done

    def _wait(
        self, requests: Sequence[Request], peers: Sequence[int], patience: float = math.inf
    ) -> bool:
        wire = self.wire
        assert wire is not None

        def late() -> list[int]:
            return [p for p, r in zip(peers, requests, strict=True) if not wire.ended(r)]

        return self.poll(partial(wire.finished, requests), late, patience)

    def post(self, buffer: View, peer: int, tag: int, *, sending: bool) -> Request:
        """A request that the next `wait` must include."""
        assert self.wire is not None
        self.held.append(buffer)
        request = (self.wire.send if sending else self.wire.receive)(buffer, peer, self.tag + tag)
        self._posted.append((request, not sending))
        return request

    def swap(self, step: str, outgoing: dict[int, Any], sources: Sequence[int]) -> list[Any]:
        """Send some ranks a value each, and get those of others. All must be in the same step."""
        try:
            return self._swap(step.encode(), outgoing, sources)
        except BaseException as error:
            self.abandon(error)
            raise

    def _swap(self, step: bytes, outgoing: dict[int, Any], sources: Sequence[int]) -> list[Any]:
        assert self.wire is not None
        if self.fault is not None:
            self.check()
        inboxes = [np.empty(_ROOM, np.uint8) for _ in sources]
        firsts = [self._post(a, p, False) for a, p in zip(inboxes, sources, strict=True)]
        rests = []
        for peer, value in outgoing.items():
            text = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            whole = np.frombuffer(_FRONT.pack(len(text), this_node(), step) + text, np.uint8)
            firsts.append(self._post(whole[:_ROOM], peer, True))
            if len(whole) > _ROOM:
                rests.append((self._post(whole[_ROOM:], peer, True), peer))
        self._wait(firsts, [*sources, *outgoing])
        for at, peer in enumerate(sources):
            length, self.wire.nodes[peer], theirs = _FRONT.unpack_from(inboxes[at].data)
            if theirs.rstrip(b"\0") != step:
                raise BrokenError(f"rank {peer} is in another call than rank {self.rank}")
            if _FRONT.size + length > _ROOM:
                inboxes[at] = np.resize(inboxes[at], _FRONT.size + length)
                rests.append((self._post(inboxes[at][_ROOM:], peer, False), peer))
        self.wait([request for request, _ in rests], [peer for _, peer in rests])
        return [pickle.loads(inbox.data[_FRONT.size :]) for inbox in inboxes]

    def _post(self, array: NDArray[np.uint8], peer: int, sending: bool) -> Request:
        return self.post(view_of(array), peer, COLLECTIVE, sending=sending)

    def reduce(self, value: T, combine: Callable[[T, T], T], step: str = "reduce") -> T:
        """All ranks' values combined, in any order, by recursive doubling."""
        rank, whole = self.rank, 1 << (self.size.bit_length() - 1)
        if self.size == 1:
            return value
        helpers = [rank + whole] * (rank + whole < self.size)
        if rank >= whole:
            value = self.swap(step, {rank - whole: value}, [rank - whole])[0]
        else:
            for theirs in self.swap(step, {}, helpers) if helpers else ():
                value = combine(value, theirs)
            for bit in range(whole.bit_length() - 1):
                peer = rank ^ (1 << bit)
                theirs = self.swap(step, {peer: value}, [peer])[0]
                value = combine(value, theirs) if rank < peer else combine(theirs, value)
            if helpers:
                self.swap(step, {helpers[0]: value}, [])
        try:
            self.check()
        finally:
            # All ranks have now come this far.
            self.within = None
        return value

    def together(self) -> AbstractContextManager[None]:
        """If the body raises on any rank, raise on all. The body itself must not communicate."""
        return _ALONE if self.size == 1 else self._together()

    @contextmanager
    def _together(self) -> Iterator[None]:
        failure: Exception | None = None
        with self:
            try:
                yield
            except Exception as error:
                failure = error
            own = (self.size, 0, "")
            if failure is not None:
                kind = next((n for n, e in enumerate(_SHARED_ERRORS) if isinstance(failure, e)), -1)
                own = (self.rank, kind, str(failure) if kind >= 0 else repr(failure))
            first, kind, text = self.reduce(own, min, "together")
        if first < self.size:
            if failure is not None and type(failure) not in _SHARED_ERRORS:
                raise failure
            raise _SHARED_ERRORS[kind](f"on rank {first}: {text}") from failure

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must be small."""
        values = self.reduce({self.rank: value}, operator.or_, "gather")
        return [values[rank] for rank in range(self.size)]

    def agree(self, **settings: object) -> None:
        """Raise ValueError unless all ranks have the same settings."""
        (_, first), *others = self.reduce([(self.rank, settings)], _first_two, "agree")
        for rank, theirs in others:
            name = next(name for name in first | theirs if theirs.get(name) != first.get(name))
            raise ValueError(
                f"{name} is {first.get(name)} on rank 0, but {theirs.get(name)} on rank {rank}"
            )

    def child(self, purpose: str) -> "Group":
        """A new group of the same ranks, with no communicator of its own."""
        wire = self.wire
        if wire is None:
            return Group(None)
        while True:
            own = (wire.next_number, bad_timeout(), {purpose})
            number, problem, purposes = self.reduce(own, _meet, "open")
            wire.next_number = number + 1
            if problem:
                raise ValueError(problem)
            if len(purposes) > 1:
                raise ValueError(f"the ranks are in different calls: {', '.join(sorted(purposes))}")
            # Once the numbers have gone round the tags, an old group may still have these.
            taken = number % wire.slots in wire.taken_slots
            if number < wire.slots or not self.reduce(taken, operator.or_):
                return Group(wire, number, self)
            if len(wire.taken_slots) >= wire.slots:
                raise MemoryError(f"a communicator has room for {wire.slots:,} open objects")


_PLAIN = (KeyboardInterrupt, SystemExit, TimeoutError, BrokenError)


def _meet(first: Any, second: Any) -> Any:
    return max(first[0], second[0]), max(first[1], second[1]), first[2] | second[2]


def _first_two(first: list[Any], second: list[Any]) -> list[Any]:
    """The lowest rank, and the lowest whose settings differ from that one's."""
    lowest, *others = sorted(first + second, key=operator.itemgetter(0))
    return [lowest, *[other for other in others if other[1] != lowest[1]][:1]]


def _hear(wire: Wire, notices: Iterable[Sequence[int]]) -> None:
    for number, rank in notices:
        if number not in wire.abandoned and wire.size > _MOST_TOLD:
            _tell(wire, number, rank)
        wire.abandoned.setdefault(number, rank)


def _tell(wire: Wire, number: int, origin: int) -> None:
    wire.abandoned[number] = origin
    notice = view_of(np.array([number, origin], np.int64).view(np.uint8))
    steps = {sign << bit for bit in range(wire.size.bit_length()) for sign in (1, -1)}
    steps = steps if wire.size > _MOST_TOLD else set(range(wire.size))
    for peer in {(wire.rank + step) % wire.size for step in steps} - {wire.rank}:
        orphans.adopt(wire, wire.send(notice, peer, NOTICE), notice)


def give_up_abandoned() -> None:
    for group in _abandoned:
        assert group.wire is not None
        for request, receiving in group._posted:
            group.wire.give_up(request, receiving)
