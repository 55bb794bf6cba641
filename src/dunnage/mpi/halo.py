"""Halos: filling ghost points from their owners, and accumulating them back."""

from functools import partial
from types import TracebackType
from typing import Any, NoReturn, Self

from ..layout import COMBINATIONS
from ..memory import StreamLike, public
from . import lists
from .connections import Connections
from .exchanger import Exchanger, Flight
from .grids import Grid, Unset
from .patterns import Pattern
from .ranks import Ranks
from .schedule import EXCHANGE, Scheduler, schedule_of

_UNSET = Unset()


@public
class Pending:
    """An exchange that has been started. The ghosts are valid after `wait`."""

    def __init__(self, halo: "Halo", flight: Flight) -> None:
        self._halo, self._flight = halo, flight

    def wait(self) -> None:
        """Block until the ghosts have been filled."""
        if self._halo._flight is self._flight:
            self._halo._finish()
        elif self._flight.interrupted:
            raise ValueError("this exchange was interrupted, so its ghosts are not valid")


class Halo:
    """The ghost points of this rank, and who owns them. Make one with a class method.

    Constructors are collective, and so are the exchanges and `close`.
    """

    __module__ = "dunnage"

    _exchanger: Exchanger | None
    _flight: Flight | None
    _connections: Connections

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
        scheduler = partial(schedule_of, pattern, group.rank)
        return cls._over(pattern.axes, scheduler, Connections(group, pattern.neighbours, transport))

    @classmethod
    def _over(cls, axes: int, scheduler: Scheduler, connections: Connections) -> Self:
        self = object.__new__(cls)
        self._connections, self._flight = connections, None
        self._exchanger = Exchanger(axes, scheduler, connections)
        connections.on_free = self._exchanger.forget
        connections.belong_to(self)
        return self

    def exchange(self, *fields: object, axis: int = 0, stream: StreamLike = None) -> None:
        """Fill the fields' ghosts from their owners. The mesh axes start at `axis`."""
        exchanger = self._ready()
        if stream is not None or type(axis) is not int or not exchanger.repeat(fields, axis):
            exchanger.finish(exchanger.start(fields, axis, EXCHANGE, stream))

    def start(self, *fields: object, axis: int = 0, stream: StreamLike = None) -> Pending:
        """Begin an exchange. The owned values are read now, and may change before `wait`."""
        self._flight = self._ready().start(fields, axis, EXCHANGE, stream)
        _in_flight.add(self)
        self._connections.busy = True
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
    @public
    def transports(self) -> dict[int, str]:
        """For each neighbouring rank, the transport that was last chosen for sending to it."""
        return self._ready().transports()

    def _ready(self) -> Exchanger:
        if self._exchanger is None or self._connections.freed:
            raise ValueError("this halo has been closed")
        if self._flight is not None:
            raise ValueError("this halo has an exchange under way; wait() for it first")
        return self._exchanger

    def _finish(self) -> None:
        flight = self._flight
        assert flight is not None
        assert self._exchanger is not None
        self._flight, flight.interrupted = None, True
        _in_flight.discard(self)
        self._connections.busy = False
        try:
            self._exchanger.finish(flight)
        except Exception:
            flight.interrupted = False
            raise
        flight.interrupted = False

    def close(self) -> None:
        """Finish any exchange under way, and free the buffers and the communicator."""
        try:
            if self._flight is not None:
                self._finish()
        finally:
            self._exchanger = None
            self._connections.free(politely=True)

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
            self._exchanger = None
            self._connections.free(politely=False)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Halo holds buffers and a communicator, so it cannot be pickled or copied"
        )


# MPI is still using the buffers of these, even if their caller has dropped them.
_in_flight: set[Halo] = set()
