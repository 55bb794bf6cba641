"""A group: the ranks of one object, and its collective steps.

On one node a step is one round on the group's board. Otherwise it takes about log2(size) messages
a rank, by recursive doubling.
"""

import functools
import operator
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any, Self, TypeVar

from ..layout import lazy
from ..memory import DeviceError, OutOfDeviceMemoryError, is_interrupt
from . import orphan_requests
from .boards import Board
from .channels import Channel
from .deadlocks import OutOfStepError
from .tallies import BOARD, HEADER
from .waiting import bad_timeout

T = TypeVar("T")

TRANSPORTS = ("auto", "mpi", "torch", "shared", "ipc", "gpu-aware", "nccl")
PLAIN_TRANSPORTS = ("mpi", "torch")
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
_dumps = functools.partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL)


class Group(Channel):
    # This rank's transport setting, and whether any rank asked for plain messages only. If so, the
    # group has no lanes.
    transport, plain = "auto", False

    @lazy
    def board(self) -> Board:
        return Board(self.lane(BOARD))

    def _on_board(self, value: object, step: bytes) -> list[Any] | None:
        """All ranks' values, or None unless all are on the board. Equal values are one object."""
        if self.board.size < self.size:
            return None
        try:
            if self.fault is not None:
                self.check()
            if (texts := self.board.trade(self, step.ljust(8)[:8], _dumps(value))) is None:
                raise OutOfStepError(f"some rank is in another call than rank {self.rank}")
            self._count_step()
        except BaseException as error:
            self.abandon(error)
            raise
        values = dict(zip(distinct := set(texts), map(pickle.loads, distinct), strict=True))
        return list(map(values.__getitem__, texts))

    def reduce(self, value: T, combine: Callable[[T, T], T], step: bytes = b"reduce") -> T:
        """All ranks' values combined, in any order."""
        if self.size == 1:
            return value
        if values := self._on_board(value, step):
            return functools.reduce(combine, values)  # type: ignore[no-any-return]
        value = self.reduce_among(range(self.size), value, combine, step)
        self.check()
        self._count_step()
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

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must be small."""
        if self.size > 1 and (listed := self._on_board(value, b"gather")):
            return listed
        values = self.reduce({self.rank: value}, operator.or_, b"gather")
        return [values[rank] for rank in range(self.size)]

    def announce(self, notes: Mapping[int, T]) -> dict[int, T]:
        """Send some ranks a small value each. Returns the values that came here, by rising rank.

        Between nodes this is Bruck's algorithm: a value makes a hop for each set bit of its
        distance.
        """
        rank, size = self.rank, self.size
        if size == 1 or (everyones := self._on_board(dict(notes), b"announce")):
            return _addressed_to(rank, everyones if size > 1 else [notes])
        held = [((peer - rank) % size, rank, note) for peer, note in notes.items()]
        for bit in (1 << n for n in range((size - 1).bit_length())):
            leaving = {(rank + bit) % size: [each for each in held if each[0] & bit]}
            held = [each for each in held if not each[0] & bit]
            held += self.swap(b"announce", leaving, [(rank - bit) % size])[0]
        self.check()
        self._count_step()
        return {sender: note for _, sender, note in sorted(held, key=operator.itemgetter(1))}

    def together(self) -> AbstractContextManager[dict[str, object]]:
        """A `Meeting` that opens no group. It yields the dict of settings that must agree."""
        return nullcontext({}) if self.size == 1 else _Together(self)

    def agree(self, **settings: object) -> None:
        """Raise ValueError unless all ranks have the same settings."""
        with self.together() as agreed:
            agreed.update(settings)

    def child(self, purpose: str) -> "Group":
        """A new group of the same ranks, with no communicator of its own."""
        with Meeting(self, purpose) as meeting:
            pass
        return meeting.open()


def _addressed_to(rank: int, everyones: Any) -> dict[int, Any]:
    return {sender: notes[rank] for sender, notes in enumerate(everyones) if rank in notes}


class Meeting:
    """A `with` block that does not communicate, followed by one collective step.

    If the block raises on any rank, all raise. The ranks must have the same `purpose`, and the same
    `agreed` settings. Afterwards `offers` has each rank's `offer`, if all made one, and `flags` is
    the OR of all ranks' flags. `notes` maps ranks to values for them, and is replaced by the values
    that came, by sender.
    """

    def __init__(self, group: Group, purpose: str = "") -> None:
        self.group, self._purpose, self._transport = group, purpose, group.transport
        self.agreed: dict[str, object] = {}
        self.offer: Any = None
        self.notes: dict[int, Any] | None = None
        self.flags = 0
        # Whether any rank wants nothing but plain messages.
        self._plain = group.plain

    def choose_transport(self, transport: object) -> None:
        """Set the transport of the groups that this opens. By default they inherit its group's."""
        name = os.environ.get("DUNNAGE_TRANSPORT") or "auto" if transport is None else transport
        if not isinstance(name, str) or name not in TRANSPORTS:
            raise ValueError(f"the transport must be one of {list(TRANSPORTS)}, not {name!r}")
        if self.group.size > 1 and (problem := bad_timeout()):
            raise ValueError(problem)
        # A payload's sender picks its way, but NCCL needs all ranks.
        self.agreed["whether the transport is 'nccl'"] = name == "nccl"
        self._transport, self._plain = name, name in PLAIN_TRANSPORTS

    def __enter__(self) -> Self:
        self.group.__enter__()
        return self

    def __exit__(
        self, _: object, failure: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self.group.size == 1:
            self.offers = [self.offer]
            return None
        cause = None
        if failure is not None:
            if is_interrupt(failure):
                return self.group.abandon(failure)
            kind = next((n for n, e in enumerate(_SHARED_ERRORS) if isinstance(failure, e)), -1)
            cause = (kind, str(failure) if kind >= 0 else repr(failure))
        cases = self._step(_dumps((self._purpose, cause, None if cause else self.agreed)))
        if len(cases) > 1 or failure is not None:
            _raise_for({rank: pickle.loads(case) for case, rank in cases.items()}, failure)
        if self.notes is not None and self.group.board.size < self.group.size:
            self.notes = self.group.announce(self.notes)
        return None

    def _step(self, case: bytes) -> dict[bytes, int]:
        """Returns each distinct case, with the lowest rank that has it."""
        group = self.group
        with group:
            wire, node = group.wire, group.node
            assert wire is not None
            orphan_requests.collect()
            # Only a meeting with a purpose may open groups, and no two threads hold such at once.
            taken = node.taken_lanes() if node and self._purpose else -1
            own = (wire.next_number, taken, self.flags << 1 | self._plain)
            if notes := group._on_board((*own, case, self.offer, self.notes), b"meeting"):
                numbers, lanes, flags, cases, self.offers, told = zip(*notes, strict=True)  # type: ignore[assignment]
                own = (max(numbers), *(functools.reduce(operator.or_, n) for n in (lanes, flags)))
                firsts = dict(zip(cases[::-1], range(group.size - 1, -1, -1), strict=True))
                if None not in told:
                    self.notes = _addressed_to(group.rank, told)
            else:
                offers = {} if self.offer is None else {group.rank: self.offer}
                note = (*own, {case: group.rank}, offers)
                *own, firsts, offers = group.reduce(note, _merged, b"meeting")  # type: ignore[assignment]
                self.offers = [offers[rank] for rank in sorted(offers)]
            self._number, self._taken, bits = own
            self.flags, self._plain = bits >> 1, bool(bits & 1)
            if node and self._purpose:
                node.note_taken(self._taken)
        return firsts

    def open(self, within: Group | None = None) -> Group:
        """Open a new group. Any later fault in the group `within` breaks it too."""
        parent, wire = self.group, self.group.wire
        if wire is None:
            return Group(None)
        # Once the group numbers have wrapped around the tags, an old group may still hold these.
        while self._number >= wire.slots and parent.reduce(
            self._number % wire.slots in wire.taken_slots, operator.or_
        ):
            if len(wire.taken_slots) >= wire.slots:
                raise MemoryError(f"a communicator has room for {wire.slots:,} open objects")
            self._number += 1
        group = Group(wire, self._number, parent.node)
        wire.next_number = self._number = self._number + 1
        # A rank that failed in the meeting never opens this group, so its fault must break it.
        group.parent = (within.number, 1 << 62) if within else (parent.number, parent.steps - 1)
        group.transport, group.plain = self._transport, self._plain
        for tag in () if self._plain or parent.node is None else (BOARD, HEADER):
            if (lane := parent.node.take_lane(self._taken)) is not None:  # type: ignore[union-attr]
                self._taken |= 1 << lane
                group.lane_numbers[tag] = lane
        return group


class _Together(Meeting):
    def __enter__(self) -> dict[str, object]:  # type: ignore[override]
        self.group.__enter__()
        return self.agreed


def _merged(first: Any, second: Any) -> Any:
    cases = first[3] | {case: min(n, first[3].get(case, n)) for case, n in second[3].items()}
    own = max(first[0], second[0]), first[1] | second[1], first[2] | second[2]
    return *own, cases, first[4] | second[4]


def _raise_for(cases: dict[int, Any], failure: BaseException | None) -> None:
    """Raise the error that all ranks share, unless this rank's own is to propagate.

    Each case has a purpose, the cause of any failure, and the settings.
    """
    purposes = {case[0] or "another call" for case in cases.values()}
    if failure is not None and (len(purposes) > 1 or type(failure) not in _SHARED_ERRORS):
        return
    if len(purposes) > 1:
        raise ValueError(f"the ranks are in different calls: {', '.join(sorted(purposes))}")
    for rank, (_, cause, _) in sorted(cases.items()):
        if cause is not None:
            raise _SHARED_ERRORS[cause[0]](f"on rank {rank}: {cause[1]}") from failure
    first = cases[0][2]
    for rank, (_, _, theirs) in sorted(cases.items()):
        for name in (name for name in first | theirs if theirs.get(name) != first.get(name)):
            raise ValueError(
                f"{name} is {first.get(name)} on rank 0, but {theirs.get(name)} on rank {rank}"
            )
