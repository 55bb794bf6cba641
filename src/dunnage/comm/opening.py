"""From what a user passes as `comm` to a group."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

from .deadlocks import OutOfStepError
from .groups import Group
from .launching import check_mpi_world
from .transports import mpi, torch_distributed
from .waiting import poll, watch_for_end
from .wires import MOST_LOBBIES, Wire

T = TypeVar("T")


class MpiComm(Protocol):
    def Get_rank(self) -> int: ...

    def Get_size(self) -> int: ...


class ProcessGroup(Protocol):
    def rank(self) -> int: ...

    def size(self) -> int: ...


class WrappedComm:
    """The base of the public Communicator, which stands on a higher floor."""

    _native: Any


Comm: TypeAlias = WrappedComm | MpiComm | ProcessGroup | None

_alone: dict[object, Any] = {}


def native(comm: Comm) -> Any:
    """The library's own object, or None."""
    return comm._native if isinstance(comm, WrappedComm) else comm


def _attachments(comm: Comm) -> Any:
    """What lives as long as the communicator. One rank alone has nothing."""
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


def attached(comm: Comm, make: Callable[[], T]) -> T:
    """What `make` gave the first time for this communicator. All of one rank share theirs."""
    things = _attachments(comm) or _alone
    if make not in things:
        things[make] = make()
    thing: T = things[make]
    return thing


def split_native(comm: Any, parts: list[list[int]]) -> tuple[Any, Callable[[], object]]:
    """The library's own object for this rank's part, if it is in one, and what frees that.

    Each part lists its ranks in their new order. All ranks are known to be in this call.
    """
    return (None, tuple) if comm is None else _library_of(comm).split(comm, parts)


def open_group(comm: Comm, purpose: str) -> Group:
    """A new group for one object. This is collective."""
    things = _attachments(comm)
    if things is None:
        return Group(None)
    return open_group_on(things[Wire], purpose)


def open_group_on(wire: Wire, purpose: str) -> Group:
    if not wire.joined:
        _join(wire)
    while True:
        if -wire.lobby > MOST_LOBBIES:
            raise OutOfStepError("too many constructors were interrupted on this communicator")
        lobby, entered = Group(wire, wire.lobby), False
        try:
            with lobby:
                lobby.check()
                entered = True
                return lobby.child(purpose)
        except OutOfStepError as error:
            # A meeting that some rank has left counts as one that never began.
            if entered and vars(error).get("stuck"):
                raise
        finally:
            if lobby.fault is not None:
                wire.lobby -= 1


def _join(wire: Wire) -> None:
    """Each rank watches the next, so one of those that wait finds any that has ended."""
    following = [(wire.rank + 1) % wire.size]
    look = watch_for_end(wire.rank, lambda: following * wire.successor_has_ended())
    poll(wire.ready, lambda: set(range(wire.size)) - {wire.rank}, look=look)
