"""A wire: tagged messages of host bytes between the ranks of one communicator or process group."""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..memory import Gpu, View
from .tallies import TAGS, Tally

Request = Any
# Short messages use a bytearray, which has less Python overhead than a View.
Buffer = View | bytearray

# The wire's own tag, and the longest message under it.
NOTICE, NOTICE_BYTES = 0, 16 << 10
# Groups with negative numbers are for set-up: the ranks meet in them to open the other groups.
MOST_SETUP_GROUPS = 1000
FORKED = (
    "this process was forked from a rank, as a DataLoader's workers are, and only the rank itself "
    "can reach the others; make this call in the parent process"
)
_MOST_PROBES, _MOST_OLD_TALLIES = 4096, 64

_wires: weakref.WeakValueDictionary[int, "Wire"] = weakref.WeakValueDictionary()


class Fault(NamedTuple):
    """A rank that has given a group up, and how many of its collective steps it had finished."""

    rank: int
    steps: int
    # The error's message, if the rank's wait could never have ended.
    cause: str = ""


class Wire(ABC):
    """Messages with one tag arrive in the order sent. A receive's buffer may be too large.

    The caller keeps a request's memory alive. All groups on a wire share it, each under a number
    that gives it its tags.
    """

    name: str
    # Whether a second thread may use it.
    threaded = True
    # How many times to test requests in a tight loop, before the slower polling starts.
    spins = 0

    def __init__(self, rank: int, size: int, largest_tag: int) -> None:
        self.rank, self.size = rank, size
        self.slots = largest_tag // TAGS - MOST_SETUP_GROUPS - 1
        self.next_number = 0
        self.taken_slots: set[int] = set()
        # The ranks that this one shares memory with.
        self.near: Sequence[int] = ()
        # By GPU, the NCCL communicator that all groups share, or why it did not start.
        self.nccl: dict[Gpu, Any] = {}
        # For each group that was given up, the earliest fault that is known.
        self.abandoned: dict[int, Fault] = {}
        # The ranks that have ended, with the number of runs that they queued in each group.
        self.ended_ranks: dict[int, dict[int, int]] = {}
        self.probes: deque[Any] = deque(maxlen=_MOST_PROBES)
        self.tallies: dict[int, Tally] = {}
        self._dropped: deque[int] = deque()
        # Whether all ranks have joined, and whether this process has since left, or is a fork.
        self.joined = self.closed = self.forked = False
        _wires[id(self)] = self

    def claim(self, number: int) -> Tally:
        """Reserve a group's tags until `release`. Its tally is kept a little longer, for probes."""
        while len(self._dropped) > _MOST_OLD_TALLIES:
            self.tallies.pop(self._dropped.popleft(), None)
        if number >= 0:
            self.taken_slots.add(number % self.slots)
        return self.tallies.setdefault(number, Tally())

    def release(self, number: int) -> None:
        if number >= 0:
            self.taken_slots.discard(number % self.slots)
            self._dropped.append(number)

    def learn(self, number: int, fault: Fault) -> bool:
        """Record a group's fault if it is the earliest known one. Returns whether it is."""
        if news := number not in self.abandoned or fault.steps < self.abandoned[number].steps:
            self.abandoned[number] = fault
        return news

    def first_tag(self, number: int) -> int:
        return TAGS * (-number if number < 0 else 1 + MOST_SETUP_GROUPS + number % self.slots)

    def ready(self) -> bool:
        """Whether all ranks have joined. Nothing else may be called before."""
        return True

    def successor_has_ended(self) -> bool:
        """Whether the launcher has heard of the next rank's end. This works before `ready`."""
        return False

    def check_thread(self) -> None:  # noqa: B027
        """Raise ValueError if this thread may not use it."""

    @abstractmethod
    def send(self, buffer: Buffer, peer: int, tag: int) -> Request: ...

    @abstractmethod
    def receive(self, buffer: Buffer, peer: int, tag: int) -> Request: ...

    @abstractmethod
    def prepare(self, buffer: View, peer: int, tag: int, *, sending: bool) -> Request:
        """A request to `start` any number of times, and then to `free`."""

    @abstractmethod
    def start(self, requests: Sequence[Request]) -> None: ...

    @abstractmethod
    def free(self, request: Request) -> None: ...

    @abstractmethod
    def finished(self, requests: Sequence[Request]) -> bool:
        """Whether all are done. This may wait a moment, and raises if one has failed."""

    @abstractmethod
    def ended(self, request: Request) -> bool:
        """Whether it is done or has failed. This never waits."""

    @abstractmethod
    def give_up(self, request: Request, receiving: bool) -> None:
        """Cancel or free a request, so that the library does not report it at shutdown."""

    @abstractmethod
    def noticed(self) -> bool:
        """Whether there are any `notices`."""

    @abstractmethod
    def notices(self) -> Iterator[bytes | bytearray]:
        """The messages that have come under the tag NOTICE. Each may have trailing bytes."""


def all_wires() -> list[Wire]:
    return [wire for ref in _wires.valuerefs() if (wire := ref())]


def open_wires() -> list[Wire]:
    return [wire for wire in all_wires() if wire.joined and not wire.closed]
