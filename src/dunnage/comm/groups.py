"""A group: the ranks of one object, and the collective steps over its channel."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any, TypeVar

from ..memory import DeviceError, OutOfDeviceMemoryError, is_interrupt
from .channels import Channel
from .waiting import bad_timeout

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


class Group(Channel):
    """Each step takes about log2(size) messages a rank."""

    def reduce(self, value: T, combine: Callable[[T, T], T], step: bytes = b"reduce") -> T:
        """All ranks' values combined, in any order, by recursive doubling."""
        if self.size == 1:
            return value
        value = self.reduce_among(range(self.size), value, combine, step)
        self.end_step()
        return value

    def reduce_among(
        self, ranks: Sequence[int], value: T, combine: Callable[[T, T], T], step: bytes
    ) -> T:
        own, whole = ranks.index(self.rank), 1 << (len(ranks).bit_length() - 1)
        if own >= whole:
            peer = ranks[own - whole]
            return self.swap(step, {peer: value}, [peer])[0]  # type: ignore[no-any-return]
        helpers = ranks[own + whole : own + whole + 1]
        for theirs in self.swap(step, {}, helpers) if helpers else ():
            value = combine(value, theirs)
        for bit in range(whole.bit_length() - 1):
            peer = ranks[own ^ (1 << bit)]
            theirs = self.swap(step, {peer: value}, [peer])[0]
            value = combine(theirs, value) if own >> bit & 1 else combine(value, theirs)
        if helpers:
            self.swap(step, {helpers[0]: value}, [])
        return value

    def end_step(self) -> None:
        """For a rank that has heard, if only through others, that all have entered the step."""
        try:
            self.check()
        finally:
            self.within = None
        # Each meeting in a lobby has a new group, so there the count would mean nothing.
        self.steps += self.number >= 0

    def together(self) -> AbstractContextManager[dict[str, object]]:
        """If the body raises on any rank, raise on all. The body itself must not communicate.

        What the body puts in the dictionary that it gets must `agree`.
        Afterwards each rank knows of all channels that any had given up before.
        """
        return nullcontext({}) if self.size == 1 else _Together(self)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must be small."""
        values = self.reduce({self.rank: value}, operator.or_, b"gather")
        return [values[rank] for rank in range(self.size)]

    def agree(self, **settings: object) -> None:
        """Raise ValueError unless all ranks have the same settings."""
        _check_agreed(self.reduce([(self.rank, settings)], _first_two, b"agree"))

    def child(self, purpose: str) -> "Group":
        """A new group of the same ranks, with no communicator of its own."""
        wire = self.wire
        if wire is None:
            return Group(None)
        while True:
            own = (wire.next_number, bad_timeout(), {purpose})
            number, problem, purposes = self.reduce(own, _meet, b"open")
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


class _Together:
    def __init__(self, group: Group) -> None:
        self._group, self._settings = group, dict[str, object]()

    def __enter__(self) -> dict[str, object]:
        self._group.__enter__()
        return self._settings

    def __exit__(
        self, _: object, failure: BaseException | None, traceback: TracebackType | None
    ) -> None:
        group = self._group
        own = (group.size, 0, "")
        if failure is not None:
            if is_interrupt(failure):
                return group.abandon(failure)
            kind = next((n for n, e in enumerate(_SHARED_ERRORS) if isinstance(failure, e)), -1)
            own = (group.rank, kind, str(failure) if kind >= 0 else repr(failure))
        assert group.wire is not None
        with group:
            news = (own, [*group.wire.abandoned.items()], [(group.rank, self._settings)])
            (first, kind, text), abandoned, settings = group.reduce(news, _join, b"together")
            for number, fault in abandoned:
                group.wire.learn(number, fault)
        if first < group.size and (failure is None or type(failure) in _SHARED_ERRORS):
            raise _SHARED_ERRORS[kind](f"on rank {first}: {text}") from failure
        return None if failure is not None else _check_agreed(settings)


def _join(first: Any, second: Any) -> Any:
    return min(first[0], second[0]), {*first[1], *second[1]}, _first_two(first[2], second[2])


def _check_agreed(settings: list[Any]) -> None:
    first = settings[0][1]
    for rank, theirs in settings[1:]:
        name = next(name for name in first | theirs if theirs.get(name) != first.get(name))
        raise ValueError(
            f"{name} is {first.get(name)} on rank 0, but {theirs.get(name)} on rank {rank}"
        )


def _meet(first: Any, second: Any) -> Any:
    return max(first[0], second[0]), max(first[1], second[1]), first[2] | second[2]


def _first_two(first: list[Any], second: list[Any]) -> list[Any]:
    """The lowest rank, and the lowest whose settings differ from that one's."""
    lowest, *others = sorted(first + second, key=operator.itemgetter(0))
    return [lowest, *[other for other in others if other[1] != lowest[1]][:1]]
