"""Halos: filling ghost points from their owners, and accumulating them back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import sub
from types import TracebackType
from typing import Any, NoReturn, Self, TypeAlias

from ..comm import Comm, Group, chosen_transport, open_group
from ..layout import COMBINATIONS
from ..memory import ArrayT, Ints, StreamLike, public
from .boundaries import Boundary
from .fields import Field, FieldLike
from .geometry import Geometry
from .operators.handles import Handle
from .operators.operator import Operator
from .patterns.grids import Grid
from .patterns.ids import mesh_from_ids
from .patterns.lists import from_lists
from .patterns.regions import Pattern
from .patterns.topology import UNSET
from .plans import ExchangePlan
from .running.binding import Binder
from .running.outputs import Outputs
from .running.runner import Pending, Runner
from .running.schedule import EARLY, LATE, Operation, Scheduler
from .running.scheduling import schedule_of

# One number, or for each axis a number or a (low, high) pair.
Width: TypeAlias = int | Sequence[int | Sequence[int]]

_START = Operation()
# Where a neighbour may fail, a call that returns only when it is done writes nothing before.
_EXCHANGE = {own: Operation(own=own) for own in (EARLY, LATE)}
_PAD = {own: Operation(None, False, own, True) for own in (EARLY, LATE)}
_FOLD = {own: Operation("sum", False, own, True) for own in (EARLY, LATE)}


class Halo(Geometry):
    """The ghost points of this rank, and who owns them. Make one with a class method.

    Constructors are collective, and so are the exchanges and `close`.
    """

    __module__ = "dunnage"

    _runner: Runner
    _outputs: Outputs
    _handle: Handle | None
    # When a blocking call copies what stays on this rank.
    _own: int

    def __init__(self) -> None:
        raise TypeError("a Halo comes from Halo.split, grid, from_ids or from_lists")

    @classmethod
    def split(
        cls,
        global_shape: int | Sequence[int],
        width: Width,
        comm: Comm = None,
        ranks: Sequence[int] | None = None,
        periodic: bool | Sequence[bool] = UNSET,  # type: ignore[assignment]
        corners: bool = True,
        *,
        transport: str | None = None,
    ) -> Self:
        """Cut a global grid into a block for each rank, as `np.array_split` does along each axis.

        Args:
            global_shape: the cells of the whole grid, on up to 8 axes.
            width: the ghosts' depth: one number, or for each axis one or a (low, high) pair.
            comm: an mpi4py communicator, a torch.distributed process group, or None.
            ranks: the number of blocks along each axis. By default, that with the least halo.
            periodic: one flag, or one for each axis.
            corners: whether to fill the ghosts that lie beyond the block along several axes.
            transport: one of those that the manual lists. By default the fastest.

        Raises:
            TypeError, ValueError: on every rank, if any rank's arguments are bad or differ.

        >>> halo = Halo.split((6, 4), 1)
        >>> halo.slices, halo.owned
        ((slice(0, 6, None), slice(0, 4, None)), (slice(1, 7, None), slice(1, 5, None)))
        """
        group = open_group(comm, "Halo.split")
        pattern = partial(Grid, group, comm, global_shape, width, ranks, periodic, corners, True)
        return cls._of(pattern, group, transport)

    @classmethod
    def grid(
        cls,
        shape: int | Sequence[int],
        width: Width,
        comm: Comm = None,
        ranks: Sequence[int] | None = None,
        periodic: bool | Sequence[bool] = UNSET,  # type: ignore[assignment]
        corners: bool = True,
        *,
        transport: str | None = None,
    ) -> Self:
        """The halo, `width` deep, of a block of `shape` cells in a grid of `ranks` blocks.

        Args:
            shape: this rank's owned cells, on up to 8 axes. Blocks may be uneven, or empty.
            width: a number, or a number or a (low, high) pair for each axis.
            comm: an mpi4py communicator, a process group, or None for one process.
            ranks: the blocks along each axis, numbered row-major. By default the squarest grid.
            periodic: one flag, or one for each axis.
            corners: False fills only the faces.
            transport: by default DUNNAGE_TRANSPORT, or else "auto".

        Raises:
            TypeError, ValueError: on every rank, for a bad argument or blocks that do not fit.

        >>> dn.Halo.grid((4, 3), 1).owned
        (slice(1, 5, None), slice(1, 4, None))
        """
        group = open_group(comm, "Halo.grid")
        pattern = partial(Grid, group, comm, shape, width, ranks, periodic, corners)
        return cls._of(pattern, group, transport)

    @classmethod
    def from_ids(
        cls, owned: Ints, ghosts: Ints, comm: Comm = None, *, transport: str | None = None
    ) -> Self:
        """The halo of fields that hold the points with these global ids: owned, then ghosts.

        Args:
            owned, ghosts: 64-bit integers. Each ghost's id must be owned exactly once.
            comm: an mpi4py communicator, a process group, or None for one process.
            transport: by default DUNNAGE_TRANSPORT, or else "auto".

        Raises:
            TypeError, ValueError: on every rank, naming an id with no owner or several.

        >>> dn.Halo.from_ids([10, 20], [20]).pad(np.array([1, 2])).tolist()
        [1, 2, 2]
        """
        group = open_group(comm, "Halo.from_ids")
        return cls._of(partial(mesh_from_ids, group, owned, ghosts), group, transport)

    @classmethod
    def from_lists(
        cls,
        send: Mapping[int, Ints],
        recv: Mapping[int, Ints],
        comm: Comm = None,
        *,
        transport: str | None = None,
    ) -> Self:
        """The halo that sends and receives these local indices, given as {rank: indices}.

        Args:
            send, recv: no point may be received twice, or be both sent and received.
            comm: an mpi4py communicator, a process group, or None for one process.
            transport: by default DUNNAGE_TRANSPORT, or else "auto".

        Raises:
            TypeError, ValueError: on every rank, if the two ends of a list differ in length.

        >>> dn.Halo.from_lists({0: [0]}, {0: [2]}).exchange(u := np.array([7, 8, 0]))
        >>> u.tolist()
        [7, 8, 7]
        """
        group = open_group(comm, "Halo.from_lists")
        return cls._of(partial(from_lists, group, send, recv), group, transport)

    @classmethod
    def _of(cls, make: Callable[[], Pattern], group: Group, transport: str | None) -> Self:
        with group:
            pattern = make()
            scheduler = partial(schedule_of, pattern, group.rank)
            self = cls._over(group, pattern.axes, scheduler, pattern.neighbours, transport)
        self._pattern, self._outputs = pattern, Outputs(self._runner, partial(_shape, pattern))
        self._handle = _handle_of(self._runner, pattern)
        return self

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
        self._own = LATE if peers else EARLY
        if name == "nccl":
            self._runner.connections.start_nccl()
        return self

    def exchange(self, *fields: FieldLike, axis: int = 0, stream: StreamLike = None) -> None:
        """Fill the fields' ghosts from their owners. The mesh axes start at `axis`.

        Args:
            fields: arrays with their ghosts, or Fields. They must not share memory.
            axis: the axes that are not the mesh's are components.
            stream: orders the moves on a GPU. The call returns when they are done.

        Raises:
            TypeError, ValueError: here and on the neighbours, if a field does not suit the halo.

        >>> dn.Halo.grid((2,), 1, periodic=True).exchange(u := np.array([0, 1, 2, 0]))
        >>> u.tolist()
        [2, 1, 2, 1]
        """
        runner, exchange = self._runner, _EXCHANGE[self._own]
        if stream is not None or type(axis) is not int or not runner.repeat(exchange, fields, axis):
            runner.run(partial(runner.binder.load, fields, axis, exchange), stream)

    def pad(
        self,
        x: ArrayT | Field[ArrayT],
        boundary: Boundary = 0,
        axis: int = 0,
        stream: StreamLike = None,
        *,
        out: ArrayT | None = None,
    ) -> ArrayT:
        """A new array that has `x` in its owned cells, and its ghosts filled.

        Args:
            x: this rank's owned cells, of any library and device, or a Field of them.
            boundary: the rules beyond non-periodic edges, as for a Field. None gives zeros.
            axis: where the mesh axes start. The other axes are components.
            stream: orders the moves on a GPU. The call returns when they are done.
            out: an array to fill instead.

        Raises:
            TypeError, ValueError: here and on the neighbours, if `x` or a rule does not suit the
                halo, or `x` is a tensor that autograd tracks.

        >>> import numpy as np
        >>> Halo.split((3,), 2).pad(np.array([1, 2, 3]), "reflect").tolist()
        [3, 2, 1, 2, 3, 2, 1]
        """
        result: ArrayT = self._apply(_PAD[self._own], x, boundary, axis, stream, out)
        return result

    def fold(
        self,
        padded: ArrayT | Field[ArrayT],
        boundary: Boundary = 0,
        axis: int = 0,
        stream: StreamLike = None,
        *,
        out: ArrayT | None = None,
    ) -> ArrayT:
        """A new array of the owned cells, with each ghost added to where it came from.

        This is the transpose of `pad`, and has its arguments. A number sends nothing back.

        Raises:
            TypeError, ValueError: as for `pad`, and for a type that `accumulate` refuses.

        >>> import numpy as np
        >>> Halo.split((3,), 1, periodic=True).fold(np.array([10, 1, 2, 3, 20])).tolist()
        [21, 2, 13]
        """
        fold = _FOLD[EARLY if out is None else self._own]
        result: ArrayT = self._apply(fold, padded, boundary, axis, stream, out)
        return result

    def _apply(
        self,
        operation: Operation,
        x: Any,
        boundary: Boundary,
        axis: int,
        stream: StreamLike,
        out: Any,
    ) -> Any:
        if out is None and stream is None and type(axis) is int:
            result = self._outputs.repeat(x, operation, axis, boundary)
            if result is not None:
                return result
        return self._outputs.run((x,), lambda: operation, axis, out, stream, boundary)

    def start(self, *fields: FieldLike, axis: int = 0, stream: StreamLike = None) -> Pending:
        """Begin an exchange. The owned values are read now, and may change before `wait`.

        It has the arguments and errors of `exchange`. A halo has one exchange under way at a time.

        >>> pending = dn.Halo.grid((2,), 1, periodic=True).start(u := np.array([0, 1, 2, 0]))
        >>> pending.wait()
        >>> u.tolist()
        [2, 1, 2, 1]
        """
        runner = self._runner
        return runner.start(partial(runner.binder.load, fields, axis, _START), stream)

    def accumulate(
        self, *fields: FieldLike, op: str = "sum", axis: int = 0, stream: StreamLike = None
    ) -> None:
        """Combine the ghosts into their owners, by "sum", "min" or "max". The ghosts stay.

        The other arguments are as for `exchange`. The order is fixed, so every run has the same
        bits.

        Raises:
            TypeError, ValueError: as for `exchange`, and for a type that `op` cannot combine.

        >>> dn.Halo.grid((2,), 1, periodic=True).accumulate(u := np.array([10, 1, 2, 20]))
        >>> u.tolist()
        [10, 21, 12, 20]
        """
        runner = self._runner
        runner.run(lambda: runner.binder.load(fields, axis, _accumulating(op)), stream)

    def plan(self, *fields: FieldLike, axis: int = 0, op: str | None = None) -> ExchangePlan:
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
            self._runner, lambda: (fields, axis, _START if op is None else _accumulating(op))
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

    def __deepcopy__(self, memo: object) -> Self:
        """The copy of a model shares this with its original."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Halo holds buffers and a communicator, so it cannot be pickled")


def _shape(pattern: Pattern, padded: bool, stagger: tuple[int, ...]) -> tuple[int, ...]:
    if padded:
        return pattern.padded_shape(stagger)
    return tuple(points.turns for points in pattern.owned(stagger))


def _handle_of(runner: Runner, pattern: Pattern) -> Handle | None:
    try:
        shapes = [_shape(pattern, padded, ()) for padded in (False, True)]
    except ValueError:
        return None  # A halo from lists has no pad.
    every = tuple(range(pattern.axes))
    faces = [map(sub, _shape(pattern, bool(n), every), shape) for n, shape in enumerate(shapes)]
    return Handle(Operator(runner, True, tuple(shapes), tuple(map(tuple, faces))))


def _accumulating(op: object) -> Operation:
    if not isinstance(op, str) or op not in COMBINATIONS:
        raise ValueError(f"op must be 'sum', 'min' or 'max', not {op!r}")
    return Operation(op)
