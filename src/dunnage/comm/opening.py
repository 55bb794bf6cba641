"""From what a user passes as `comm` to a group."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeAlias

from ..memory import is_interrupt
from .deadlocks import OutOfStepError
from .groups import PLAIN_TRANSPORTS, Group, Meeting
from .launching import check_mpi_world
from .nodes import Node
from .tallies import BOARD
from .transports import mpi, torch_distributed
from .waiting import poll, watch_for_end
from .wires import MOST_SETUP_GROUPS, Wire


class MpiComm(Protocol):
    def Get_rank(self) -> int: ...

    def Get_size(self) -> int: ...


class ProcessGroup(Protocol):
    def rank(self) -> int: ...

    def size(self) -> int: ...


class WrappedComm:
    """The base of the public Communicator, which is defined in a higher layer."""

    _native: Any


Comm: TypeAlias = WrappedComm | MpiComm | ProcessGroup | None


def native(comm: Comm) -> Any:
    """The underlying mpi4py communicator or process group, or None."""
    return comm._native if isinstance(comm, WrappedComm) else comm


def _attachments(comm: Comm) -> Any:
    """The objects attached to a communicator, by their class. None for a single rank."""
    comm = native(comm)
    if comm is None:
        return None
    library = _library_of(comm)
    if library is mpi:
        mpi.check_comm(comm)
        check_mpi_world(comm)
    return library.attachments(comm)


def _library_of(comm: Comm) -> Any:
    if mpi.is_mpi(comm):
        return mpi
    if isinstance(comm, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
        return torch_distributed
    raise TypeError(
        "comm must be an mpi4py communicator, a torch.distributed process group or None, "
        f"or come from dunnage.world(), not {comm!r}"
    )


def split_native(comm: Any, parts: list[list[int]]) -> tuple[Any, Callable[[], object]]:
    """The native communicator of this rank's part, if it is in one, and a function to free it.

    Each part lists its ranks in their new order. All ranks are known to be in this call.
    """
    return (None, tuple) if comm is None else _library_of(comm).split(comm, parts)


class _Opening(Meeting):
    """A meeting in a communicator's set-up group, which is replaced if it has been abandoned."""

    def __init__(self, attached: Any, purpose: str, transport: object) -> None:
        self._attached, self._asked_transport = attached, transport
        super().__init__(attached.get(Group) or Group(attached[Wire], -MOST_SETUP_GROUPS), purpose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: Any) -> None:
        if failure is not None and is_interrupt(failure):
            return None
        try:
            self.choose_transport(self._asked_transport)
        except ValueError as error:
            failure = failure or error
        return super().__exit__(kind, failure, traceback)

    def _step(self, case: bytes) -> dict[bytes, int]:
        while True:
            entered = False
            try:
                self.group = self._setup_group()
                self.group.check()
                entered = True
                return super()._step(case)
            except OutOfStepError as error:
                # If some rank has abandoned the set-up group, try again in a new one. Only a wait
                # of this meeting that could never end is an error.
                if vars(error).get("stuck") and (entered or self._entering):
                    raise

    def _setup_group(self) -> Group:
        old, wire, self._entering = self._attached.get(Group), self._attached[Wire], False
        if old is not None and old.fault is None:
            return old  # type: ignore[no-any-return]
        if not wire.joined:
            _join(wire)
        if (number := old.number - 1 if old else -1) <= -MOST_SETUP_GROUPS:
            raise ValueError("too many constructors were interrupted on this communicator")
        with Group(wire, number) as setup:
            self._attached[Group] = setup
            setup.check()
            self._entering = True
            setup.node = node = Node(wire.rank, setup.gather)
            wire.near, plain = node.ranks, os.environ.get("DUNNAGE_TRANSPORT") in PLAIN_TRANSPORTS
            if not setup.reduce(plain, operator.or_):
                del setup.board
                setup.leave_lane(BOARD)
                setup.lane_numbers[BOARD] = node.take_lane(0) or 0
        return setup


def meet(comm: Comm | Group, purpose: str, transport: object = None) -> Meeting:
    """A meeting that can open groups for a new object. Given a group, they keep its transport."""
    if isinstance(comm, Group):
        return Meeting(comm, purpose)
    if (attached := _attachments(comm)) is not None:
        return _Opening(attached, purpose, transport)
    (meeting := Meeting(Group(None), purpose)).choose_transport(transport)
    return meeting


def open_group(comm: Comm, purpose: str, transport: object = None) -> Group:
    """A new group for one object. This is collective."""
    with meet(comm, purpose, transport) as meeting:
        pass
    return meeting.open()


def last_group(wire: Wire) -> Group:
    """A group for the ranks' last messages at exit. Opening it is not collective."""
    return Group(wire, -MOST_SETUP_GROUPS)


def _join(wire: Wire) -> None:
    """Wait for all ranks to join. Each watches the next, so one that has ended is noticed."""
    following = [(wire.rank + 1) % wire.size]
    look = watch_for_end(wire.rank, lambda: following * wire.successor_has_ended())
    poll(wire.ready, lambda: set(range(wire.size)) - {wire.rank}, look=look)
