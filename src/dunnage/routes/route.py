"""Routes: which places of a source go to which places of each rank's target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, Self, TypeAlias, overload

from ..comm import Comm, Group, meet, open_group
from ..layout import COMBINATIONS
from ..memory import Array, ArrayT, Ints, StreamLike, public, refuse_tracked
from .closing import Closing
from .fields import Field, FieldLike, arrays_of
from .operators.handles import Handle
from .operators.operator import Operator
from .patterns.boxes import Boxes
from .patterns.ids import route_from_ids
from .patterns.lists import Listed, to_ranks
from .plans import ExchangePlan
from .running.outputs import Outputs, outs_for
from .running.rows import FORWARD
from .running.runner import Runner
from .running.schedule import EARLY, LATE, Operation

Box: TypeAlias = Sequence[slice] | slice | None


class Route(Closing):
    """Which places of this rank's source go to which places of each rank's target.

    Make one with a class method. All calls are collective. One that is dropped frees itself.
    """

    _pattern: Listed | Boxes
    _runner: Runner
    _outputs: Outputs
    _handle: Handle

    def __init__(self) -> None:
        raise TypeError("a Route comes from Route.from_ids, Route.to_ranks or Route.from_boxes")

    @classmethod
    def from_ids(
        cls, have: Ints, want: Ints, comm: Comm = None, *, transport: str | None = None
    ) -> Self:
        """The route on which source[i] has the global id have[i], and target[j] gets want[j].

        Args:
            have, want: 64-bit ids, on any device. One may be wanted any number of times.
            comm: an mpi4py communicator, a torch.distributed process group, or None.
            transport: as for a halo.

        Raises:
            ValueError: on every rank, if a wanted id is had by no rank, or twice.

        >>> import numpy as np
        >>> Route.from_ids([7, 8, 9], [9, 7, 9]).forward(np.array([1, 2, 3])).tolist()
        [3, 1, 3]
        """
        group = open_group(comm, "Route.from_ids", transport)
        return cls._of(partial(route_from_ids, group, have, want), group)

    @classmethod
    def to_ranks(
        cls,
        ranks: Ints,
        index: Ints | None = None,
        comm: Comm = None,
        size: int | None = None,
        *,
        transport: str | None = None,
    ) -> Self:
        """The route on which source[index[i]] goes to rank ranks[i], or with -1 nowhere.

        Values arrive in the order of their ranks, and then of i.

        Args:
            ranks: a rank for each entry, on any device.
            index: a point of the source for each entry, which may repeat. By default, i.
            comm: an mpi4py communicator, a torch.distributed process group, or None.
            size: the source's length. By default that of `ranks`, or max(index) + 1.
            transport: as for a halo.

        Raises:
            ValueError: on every rank, if a rank or an index is out of range.

        >>> import numpy as np
        >>> Route.to_ranks([0, -1, 0]).forward(np.array([1, 2, 3])).tolist()
        [1, 3]
        """
        pattern = to_ranks(meeting := meet(comm, "Route.to_ranks", transport), ranks, index, size)
        return cls._of(lambda: pattern, meeting.open())

    @classmethod
    def from_boxes(
        cls, have: Box, want: Box, comm: Comm = None, *, transport: str | None = None
    ) -> Self:
        """The route from one box of a global array, which this rank has, to one that it wants.

        Args:
            have, want: tuples of slices with a start and a stop, or None for nothing.
            comm: an mpi4py communicator, a torch.distributed process group, or None.
            transport: as for a halo.

        Raises:
            ValueError: on every rank, if a wanted point is had by no rank, or twice.

        >>> import numpy as np
        >>> Route.from_boxes(np.s_[4:6, 0:3], np.s_[5:6, 1:3]).forward(np.eye(2, 3)).tolist()
        [[1.0, 0.0]]
        """
        group = open_group(comm, "Route.from_boxes", transport)
        return cls._of(partial(Boxes, group, have, want), group)

    @classmethod
    def _of(cls, make: Callable[[], Listed | Boxes], group: Group) -> Self:
        self = object.__new__(cls)
        with group:
            self._pattern = pattern = make()
            self._runner = runner = Runner("route", group, pattern.neighbours)
        shapes = (pattern.source_shape, pattern.target_shape)
        self._outputs = Outputs(runner, pattern, lambda forward, _: shapes[forward])
        self._handle = Handle(Operator(runner, pattern, False, shapes, ((0,) * pattern.axes,) * 2))
        return self

    @property
    def source_shape(self) -> tuple[int, ...]:
        """The shape of this rank's source, along the route's own axes."""
        return self._pattern.source_shape

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of this rank's target, along the route's own axes."""
        return self._pattern.target_shape

    @property
    @public
    def transports(self) -> dict[int, str]:
        """For each peer, the transport that was last chosen for sending to it."""
        return self._runner.transports()

    @overload
    def forward(
        self,
        field: ArrayT | Field[ArrayT],
        /,
        *,
        axis: int = ...,
        out: ArrayT | None = ...,
        stream: StreamLike = ...,
    ) -> ArrayT: ...
    @overload
    def forward(
        self,
        first: ArrayT | Field[ArrayT],
        second: ArrayT | Field[ArrayT],
        /,
        *more: ArrayT | Field[ArrayT],
        axis: int = ...,
        out: Sequence[ArrayT] | None = ...,
        stream: StreamLike = ...,
    ) -> tuple[ArrayT, ...]: ...
    @overload
    def forward(
        self,
        *fields: FieldLike,
        axis: int = ...,
        out: Array | Sequence[Array] | None = ...,
        stream: StreamLike = ...,
    ) -> Any: ...
    def forward(
        self,
        *fields: FieldLike,
        axis: int = 0,
        out: Array | Sequence[Array] | None = None,
        stream: StreamLike = None,
    ) -> Any:
        """Copy the sources' values to the targets. Several fields share one message a peer.

        Args:
            fields: sources, of any library and device, or Fields with an axis of their own.
            axis: where the route's axes start. The other axes are components.
            out: the target, or a tuple of them. By default new arrays, like the fields.
            stream: orders the moves on a GPU. The call returns when they are done.

        Returns:
            The target, or for several fields a tuple.

        Raises:
            TypeError, ValueError: here and on the peers, if a field does not suit the route, or
                is a tensor that autograd tracks. Nothing has been written.

        >>> dn.Route.from_ids([5, 6], [6, 6, 5]).forward(np.array([1, 2])).tolist()
        [2, 2, 1]
        """
        return self._outputs.run(fields, FORWARD, axis, out, stream)

    @overload
    def reverse(
        self,
        field: ArrayT | Field[ArrayT],
        /,
        *,
        op: str = ...,
        axis: int = ...,
        out: ArrayT | None = ...,
        stream: StreamLike = ...,
    ) -> ArrayT: ...
    @overload
    def reverse(
        self,
        first: ArrayT | Field[ArrayT],
        second: ArrayT | Field[ArrayT],
        /,
        *more: ArrayT | Field[ArrayT],
        op: str = ...,
        axis: int = ...,
        out: Sequence[ArrayT] | None = ...,
        stream: StreamLike = ...,
    ) -> tuple[ArrayT, ...]: ...
    @overload
    def reverse(
        self,
        *fields: FieldLike,
        op: str = ...,
        axis: int = ...,
        out: Array | Sequence[Array] | None = ...,
        stream: StreamLike = ...,
    ) -> Any: ...
    def reverse(
        self,
        *fields: FieldLike,
        op: str = "sum",
        axis: int = 0,
        out: Array | Sequence[Array] | None = None,
        stream: StreamLike = None,
    ) -> Any:
        """Take the targets' values back to where they came from. A sum is `forward`'s transpose.

        Args:
            fields: targets, as for `forward`.
            op: "sum", "min" or "max" combine into `out`, in a fixed order. "copy" takes any
                type, and needs that no point of a source is wanted twice.
            axis: where the route's axes start.
            out: the source, or a tuple of them. Without it, "sum" and "copy" start from zeros.
            stream: orders the moves on a GPU. The call returns when they are done.

        Returns:
            The source, or for several fields a tuple.

        Raises:
            TypeError, ValueError: as for `forward`, and for "min" or "max" without `out`.

        >>> import numpy as np
        >>> Route.from_ids([7, 8, 9], [9, 7, 9]).reverse(np.array([1, 2, 3])).tolist()
        [2, 0, 4]
        """
        return self._outputs.run(
            fields, lambda: Operation(self._checked_op(op, out), False, LATE), axis, out, stream
        )

    def plan(
        self, *fields: FieldLike, out: Array | Sequence[Array], axis: int = 0, op: str | None = None
    ) -> ExchangePlan:
        """A run on these very arrays, which on a GPU's stream need not block.

        Args:
            fields: the arrays to read.
            out: the array to write, or a tuple of them.
            axis: where the route's axes start.
            op: None goes forward. Any op of `reverse` goes back, into what `out` then holds.

        Raises:
            TypeError, ValueError: on every rank, if any rank's arrays do not suit the route.

        >>> dn.Route.from_ids([5, 6], [6]).plan(np.array([1, 2]), out=(y := np.array([0]))).run()
        >>> y.tolist()
        [2]
        """

        def request() -> tuple[tuple[Any, ...], int, Operation]:
            if out is None:
                raise TypeError("a plan needs out, the arrays that each run writes")
            name = None if op is None else self._checked_op(op, out)
            return fields + outs_for(fields, out), axis, Operation(name, False, EARLY)

        return ExchangePlan._of(
            self._runner, self._pattern, request, partial(refuse_tracked, arrays_of(fields))
        )

    def _checked_op(self, op: object, out: object) -> str:
        if not isinstance(op, str) or op not in (*COMBINATIONS, "copy"):
            raise ValueError(f"op must be 'sum', 'min', 'max' or 'copy', not {op!r}")
        if out is None and op in ("min", "max"):
            raise ValueError(f"op={op!r} needs out, which holds the values to start from")
        if op == "copy" and self._pattern.repeats:
            raise ValueError(
                "op='copy' needs that no point is wanted twice, but on this route one is"
            )
        return op

    def close(self) -> None:
        """Finish any exchange under way, and free the buffers and the plans."""
        self._runner.close()

    def _close(self, wait_for_peers: bool) -> None:
        self._runner.close(wait_for_peers)

    def __repr__(self) -> str:
        return f"<Route from {self.source_shape} to {self.target_shape}>"

    def __deepcopy__(self, memo: object) -> Self:
        """The copy of a model shares this with its original."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Route holds buffers, so it cannot be pickled")
