"""Halos: filling ghost points from their owners, and accumulating them back."""

from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, NoReturn, Self

from ..comm import Comm, Group, chosen_transport, open_group
from ..layout import COMBINATIONS
from ..memory import StreamLike, public
from .patterns.grids import Grid, Unset
from .patterns.ids import mesh_from_ids
from .patterns.lists import from_lists
from .patterns.regions import Pattern
from .plans import ExchangePlan
from .running.binding import Binder
from .running.runner import EXCHANGE, Pending, Runner
from .running.schedule import Operation, Scheduler, schedule_of

_UNSET = Unset()


class Halo:
    """The ghost points of this rank, and who owns them. Make one with a class method.

    Constructors are collective, and so are the exchanges and `close`.
    """

    __module__ = "dunnage"

    _runner: Runner

    def __init__(self) -> None:
        raise TypeError("a Halo comes from Halo.grid, Halo.from_ids or Halo.from_lists")

    @classmethod
    def grid(
        cls,
        shape: Any,
        width: Any,
        comm: Comm = None,
        ranks: Any = None,
        periodic: Any = _UNSET,
        corners: bool = True,
        *,
        transport: str | None = None,
    ) -> Self:
        """The halo, `width` deep, of a block of `shape` cells in a grid of `ranks` blocks."""
        group = open_group(comm, "Halo.grid")
        pattern = partial(Grid, group, comm, shape, width, ranks, periodic, corners)
        return cls._of(pattern, group, transport)

    @classmethod
    def from_ids(
        cls, owned: Any, ghosts: Any, comm: Comm = None, *, transport: str | None = None
    ) -> Self:
        """The halo of fields that hold the points with these global ids: owned, then ghosts."""
        group = open_group(comm, "Halo.from_ids")
        return cls._of(partial(mesh_from_ids, group, owned, ghosts), group, transport)

    @classmethod
    def from_lists(
        cls, send: Any, recv: Any, comm: Comm = None, *, transport: str | None = None
    ) -> Self:
        """The halo that sends and receives these local indices, given as {rank: indices}."""
        group = open_group(comm, "Halo.from_lists")
        return cls._of(partial(from_lists, group, send, recv), group, transport)

    @classmethod
    def _of(cls, make: Callable[[], Pattern], group: Group, transport: str | None) -> Self:
        with group:
            pattern = make()
            scheduler = partial(schedule_of, pattern, group.rank)
            return cls._over(group, pattern.axes, scheduler, pattern.neighbours, transport)

    @classmethod
    def _over(
        cls,
        group: Group,
        axes: int,
        scheduler: Scheduler,
        peers: Sequence[int],
        transport: str | None,
    ) -> Self:
        self, name = object.__new__(cls), chosen_transport(group, transport)
        self._runner = Runner("halo", group, Binder(axes, scheduler, group.rank), peers, name)
        if name == "nccl":
            self._runner.connections.start_nccl()
        return self

    def exchange(self, *fields: object, axis: int = 0, stream: StreamLike = None) -> None:
        """Fill the fields' ghosts from their owners. The mesh axes start at `axis`."""
        runner = self._runner
        if stream is not None or type(axis) is not int or not runner.repeat(fields, axis):
            runner.run(partial(runner.binder.load, fields, axis, EXCHANGE), stream)

    def start(self, *fields: object, axis: int = 0, stream: StreamLike = None) -> Pending:
        """Begin an exchange. The owned values are read now, and may change before `wait`."""
        runner = self._runner
        return runner.start(partial(runner.binder.load, fields, axis, EXCHANGE), stream)

    def accumulate(
        self, *fields: object, op: str = "sum", axis: int = 0, stream: StreamLike = None
    ) -> None:
        """Combine the ghosts into their owners, by "sum", "min" or "max". The ghosts stay."""
        runner = self._runner
        runner.run(lambda: runner.binder.load(fields, axis, _accumulating(op)), stream)

    def plan(self, *fields: object, axis: int = 0, op: str | None = None) -> ExchangePlan:
        """An exchange of these very arrays, which on a GPU's stream need not block. Collective.

        Args:
            fields: arrays with their ghosts, or Fields.
            axis: where the mesh axes start.
            op: None to fill the ghosts, or "sum", "min" or "max" to accumulate them.

        Raises:
            TypeError, ValueError: on every rank, if any rank's fields do not suit the halo or
                differ from its neighbours'.

        >>> import numpy as np
        >>> u = np.array([0, 1, 2, 3, 0])
        >>> Halo.grid((3,), 1, periodic=True).plan(u).run()
        >>> u.tolist()
        [3, 1, 2, 3, 1]
        """
        return ExchangePlan._of(
            self._runner, lambda: (fields, axis, EXCHANGE if op is None else _accumulating(op))
        )

    @property
    @public
    def transports(self) -> dict[int, str]:
        """For each neighbouring rank, the transport that was last chosen for sending to it."""
        return self._runner.transports()

    def close(self) -> None:
        """Finish any exchange under way, and free the buffers and the plans."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._runner.close(politely=kind is None)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Halo holds buffers and a communicator, so it cannot be pickled or copied"
        )


def _accumulating(op: object) -> Operation:
    if not isinstance(op, str) or op not in COMBINATIONS:
        raise ValueError(f"op must be 'sum', 'min' or 'max', not {op!r}")
    return Operation(op)
