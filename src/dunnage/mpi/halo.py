"""Halos: filling ghost points from their owners, and accumulating them back."""

import atexit
import os
import weakref
from types import TracebackType
from typing import Any, NoReturn, Self

from ..layout import COMBINATIONS
from ..memory import StreamLike
from . import lingering, lists
from .exchanger import Exchanger, Flight
from .grids import Grid, Unset
from .library import mpi
from .links import TRANSPORTS, Link
from .patterns import Pattern
from .ranks import Ranks
from .schedule import EXCHANGE

_UNSET = Unset()

# Halos that were dropped without close(). The collector may run on any thread, so it only lists
# them, and the next constructor frees them.
_dropped: list[tuple[Exchanger, Any]] = []


def chosen_transport(transport: str | None) -> str:
    name = os.environ.get("DUNNAGE_TRANSPORT") or "auto" if transport is None else transport
    if name not in ("auto", *TRANSPORTS):
        raise ValueError(f"the transport must be one of {['auto', *TRANSPORTS]}, not {name!r}")
    return name


class Pending:
    """An exchange that has been started. The ghosts are valid after `wait`."""

    def __init__(self, halo: "Halo", flight: Flight) -> None:
        self._halo, self._flight = halo, flight

    def wait(self) -> None:
        """Block until the ghosts have been filled."""
        if self._halo._flight is self._flight:
            self._halo._finish()


class Halo:
    """The ghost points of this rank, and who owns them. Make one with a class method.

    Constructors are collective, and so are the exchanges and `close`.
    """

    __module__ = "dunnage"

    _exchanger: Exchanger | None
    _flight: Flight | None
    _comm: Any
    _dropping: Any

    def __init__(self) -> None:
        raise TypeError("a Halo comes from Halo.grid, Halo.from_ids or Halo.from_lists")

    @classmethod
    def grid(
        cls,
        shape: Any,
        width: Any,
        comm: Any = None,
        ranks: Any = None,
        periodic: Any = _UNSET,
        corners: bool = True,
        *,
        transport: str | None = None,
    ) -> Self:
        """The halo, `width` deep, of a block of `shape` cells in a grid of `ranks` blocks."""
        group = Ranks(comm)
        return cls._of(Grid(group, shape, width, ranks, periodic, corners), group, transport)

    @classmethod
    def from_ids(
        cls, owned: Any, ghosts: Any, comm: Any = None, *, transport: str | None = None
    ) -> Self:
        """The halo of fields that hold the points with these global ids: owned, then ghosts."""
        group = Ranks(comm)
        return cls._of(lists.from_ids(group, owned, ghosts), group, transport)

    @classmethod
    def from_lists(
        cls, send: Any, recv: Any, comm: Any = None, *, transport: str | None = None
    ) -> Self:
        """The halo that sends and receives these local indices, given as {rank: indices}."""
        group = Ranks(comm)
        return cls._of(lists.from_lists(group, send, recv), group, transport)

    @classmethod
    def _of(cls, pattern: Pattern, group: Ranks, transport: str | None) -> Self:
        with group.together():
            name = chosen_transport(transport)
        _free_dropped()
        self = object.__new__(cls)
        self._comm = group.comm.Dup() if group.size > 1 else None
        links = []
        if self._comm is not None:
            node = self._comm.Split_type(mpi().COMM_TYPE_SHARED)
            nearby = set(node.allgather(group.rank))
            node.Free()
            links = [
                Link(self._comm, peer, peer in nearby, name == "ipc") for peer in pattern.neighbours
            ]
        self._exchanger, self._flight = Exchanger(pattern, group.rank, links, name), None
        self._dropping = weakref.finalize(self, _dropped.append, (self._exchanger, self._comm))
        self._dropping.atexit = False
        _open.add(self)
        return self

    def exchange(self, *fields: object, axis: int = 0, stream: StreamLike = None) -> None:
        """Fill the fields' ghosts from their owners. The mesh axes start at `axis`."""
        exchanger = self._ready()
        exchanger.finish(exchanger.start(fields, axis, EXCHANGE, stream))

    def start(self, *fields: object, axis: int = 0, stream: StreamLike = None) -> Pending:
        """Begin an exchange. The owned values are read now, and may change before `wait`."""
        self._flight = self._ready().start(fields, axis, EXCHANGE, stream)
        _in_flight.add(self)
        return Pending(self, self._flight)

    def accumulate(
        self, *fields: object, op: str = "sum", axis: int = 0, stream: StreamLike = None
    ) -> None:
        """Combine the ghosts into their owners, by "sum", "min" or "max". The ghosts stay."""
        exchanger = self._ready()
        # An unknown op is refused further in, where the neighbours are told of it.
        name = op if isinstance(op, str) and op in COMBINATIONS else repr(op)
        exchanger.finish(exchanger.start(fields, axis, name, stream))

    @property
    def transports(self) -> dict[int, str]:
        """For each neighbouring rank, the transport that was last chosen for sending to it."""
        return self._ready().transports()

    def _ready(self) -> Exchanger:
        if self._exchanger is None:
            raise ValueError("this halo has been closed")
        if self._flight is not None:
            raise ValueError("this halo has an exchange under way; wait() for it first")
        return self._exchanger

    def _finish(self) -> None:
        flight, self._flight = self._flight, None
        assert flight is not None
        assert self._exchanger is not None
        _in_flight.discard(self)
        self._exchanger.finish(flight)

    def close(self) -> None:
        """Finish any exchange under way, and free the buffers and the communicator."""
        try:
            if self._flight is not None:
                self._finish()
        finally:
            if self._dropping.detach():
                exchanger, self._exchanger = self._exchanger, None
                assert exchanger is not None
                _free(exchanger, self._comm, politely=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        elif self._flight is None:
            # The other ranks may not be leaving too, so we must not wait for them.
            self._abandon()
            _free_dropped()

    def _abandon(self) -> None:
        self._exchanger = None
        self._dropping()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Halo holds buffers and a communicator, so it cannot be pickled or copied"
        )


# MPI is still using the buffers of these, even if their caller has dropped them.
_in_flight: set[Halo] = set()


_open: weakref.WeakSet[Halo] = weakref.WeakSet()


def _free_dropped() -> None:
    while _dropped:
        _free(*_dropped.pop(), politely=False)


@atexit.register
def _free_all() -> None:
    """Some MPIs complain of every request that is left when they shut down."""
    for halo in set(_open) - _in_flight:
        halo._abandon()
    _free_dropped()
    lingering.give_up()


def _forget_all() -> None:
    _open.clear()
    _dropped.clear()
    lingering.forget()


os.register_at_fork(after_in_child=_forget_all)


def _free(exchanger: Exchanger, comm: Any, *, politely: bool) -> None:
    exchanger.forget()
    if comm is None or mpi().Is_finalized():
        return
    unfinished = [request for link in exchanger.links for request in link.close()]
    if politely:
        mpi().Request.Waitall(unfinished)
    lingering.collect()
    exchanger.links.clear()
    comm.Free()
