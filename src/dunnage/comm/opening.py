"""From what a user passes as `comm` to a group."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from . import orphan_requests
from .channels import BrokenError, give_up_abandoned
from .connections import close_all
from .groups import Group
from .transports import mpi, torch_distributed
from .waiting import poll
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
    return None if comm is None else _library_of(comm).attachments(comm)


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


def open_group(comm: Comm, purpose: str) -> Group:
    """A new group for one object. This is collective."""
    things = _attachments(comm)
    if things is None:
        return Group(None)
    wire: Wire = things[Wire]
    poll(wire.ready, lambda: set(range(wire.size)) - {wire.rank})
    while True:
        if -wire.lobby > MOST_LOBBIES:
            raise BrokenError("too many constructors were interrupted on this communicator")
        lobby = Group(wire, wire.lobby)
        try:
            with lobby:
                lobby.check()
                group = lobby.child(purpose)
            break
        except BrokenError:
            # A meeting that some rank has left counts as one that never began.
            continue
        finally:
            if lobby.fault is not None:
                wire.lobby -= 1
    return group


def launched_comm() -> Comm:
    """The library's own object for all the ranks that a launcher has started, or None."""
    if os.environ.get("WORLD_SIZE", "1") != "1" and "MASTER_ADDR" in os.environ:
        return cast(Comm, torch_distributed.world())
    sizes = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
    several = any(os.environ.get(name, "1") != "1" for name in sizes)
    return mpi.mpi().COMM_WORLD if several or "PMIX_RANK" in os.environ else None


def abort_all(comm: Comm, status: int) -> None:
    """End this process at once, in such a way that the launcher ends the other ranks."""
    if mpi.is_mpi(comm):
        cast(Any, comm).Abort(status)
    os._exit(status)


@atexit.register
def _tidy_up(process: int = os.getpid()) -> None:
    """Some libraries complain of every request that is left when they shut down."""
    if os.getpid() == process:
        close_all()
        give_up_abandoned()
        orphan_requests.give_up()
        mpi.close_wires()
        torch_distributed.close_wires()
