"""Halos: filling ghost points from their owners, and accumulating them back."""

from __future__ import annotations

import operator
from functools import partial
from typing import NoReturn, Self, overload

from ..comm import Group
from ..kernel import GATHERS, counters
from ..layout import COMBINATIONS
from ..memory import ArrayT, StreamLike, public, refuse_tracked
from .boundaries import Boundary
from .closing import Closing
from .collectives.joins import checked_root
from .fields import Field, FieldLike, describe
from .halo_constructors import HaloConstructors, shape_of
from .patterns.boxes import Boxes
from .patterns.grids import Grid
from .patterns.ids import route_from_ids
from .plans import ExchangePlan
from .route import Route
from .running.prepared import load
from .running.runner import Pending
from .running.schedule import EARLY, LATE, Operation

_START = Operation()
# With neighbours, a blocking call copies its local share LATE, so that it has written nothing if
# one of them fails.
_EXCHANGE = {own: Operation(own=own) for own in (EARLY, LATE)}
_PAD = {own: Operation(None, False, own, True) for own in (EARLY, LATE)}
_FOLD = {own: Operation("sum", False, own, True) for own in (EARLY, LATE)}


class Halo(HaloConstructors, Closing):
    """The ghost points of this rank, and who owns them. Make one with a class method.

    Constructors are collective, and so are the exchanges and `close`.
    """

    def __init__(self) -> None:
        raise TypeError("a Halo comes from Halo.split, grid, from_graph, from_ids or from_lists")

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
        self._runner.run(
            load, self._pattern, fields, axis, _EXCHANGE[self._local_copy], stream=stream
        )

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
        result: ArrayT = self._outputs.run(
            (x,), _PAD[self._local_copy], axis, out, stream, boundary
        )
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
        fold = _FOLD[EARLY if out is None else self._local_copy]
        result: ArrayT = self._outputs.run((padded,), fold, axis, out, stream, boundary)
        return result

    @overload
    def gather(self, x: ArrayT, axis: int = ..., *, root: None = ...) -> ArrayT: ...
    @overload
    def gather(self, x: ArrayT, axis: int = ..., *, root: int) -> ArrayT | None: ...
    def gather(self, x: ArrayT, axis: int = 0, *, root: int | None = None) -> ArrayT | None:
        """The global array of all ranks' owned cells. This undoes `part`.

        Args:
            x: this rank's owned cells, of any library and device. The result is like it.
            axis: where the mesh axes start.
            root: the one rank that gets it, while the others get None. By default all do.

        Raises:
            TypeError, ValueError: on every rank, if an `x` does not suit the halo, or a mesh's ids
                are not those from 0 to n - 1.

        >>> dn.Halo.from_ids([1, 0], []).gather(np.array([11, 10])).tolist()
        [10, 11]
        """
        with self._runner.group as group:
            with group.together() as agreed:
                self._runner.check_ready()
                root = None if root is None else checked_root(root, group.size)
                refuse_tracked((x,))
                form = describe(x, axis, self._pattern.axes, "x", False)[1]
                if form.mesh_shape != (shape := shape_of(self._pattern, False, ())):
                    raise ValueError(
                        f"x has the shape {form.mesh_shape} along its mesh axes, but this rank "
                        f"owns {shape} cells"
                    )
                agreed.update({"root": root, "the type and the components of x": form.agreed()})
            wanted = root in (None, group.rank)
            if root not in self._gathers:
                self._gathers[root] = self._gathering(group, wanted)
            whole = self._gathers[root].forward(x, axis=axis)
        counters[GATHERS] += 1
        return whole if wanted else None

    def _gathering(self, parent: Group, wanted: bool) -> Route:
        group = parent.child("Halo.gather")
        if isinstance(self._pattern, Grid):
            whole = tuple(map(slice, [0] * len(self.ranks), self.global_shape)) if wanted else None
            return Route._of(partial(Boxes, group, self.slices, whole), group)
        own = self.ids[self.owned]
        count = parent.reduce(len(own), operator.add)
        with parent.together():
            if len(stray := own[(own < 0) | (own >= count)]):
                raise ValueError(f"gather needs ids from 0 to {count - 1}, but one is {stray[0]}")
        want = range(count * wanted)
        return Route._of(partial(route_from_ids, group, own, want), group)

    def start(self, *fields: FieldLike, axis: int = 0, stream: StreamLike = None) -> Pending:
        """Begin an exchange. The owned values are read now, and may change before `wait`.

        It has the arguments and errors of `exchange`. A halo has one exchange under way at a time.

        >>> pending = dn.Halo.grid((2,), 1, periodic=True).start(u := np.array([0, 1, 2, 0]))
        >>> pending.wait()
        >>> u.tolist()
        [2, 1, 2, 1]
        """
        return self._runner.start(load, self._pattern, fields, axis, _START, stream=stream)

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
        self._runner.run(
            lambda: load(self._pattern, fields, axis, _accumulating(op)), stream=stream
        )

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
            self._runner,
            self._pattern,
            lambda: (fields, axis, _START if op is None else _accumulating(op)),
        )

    @property
    @public
    def transports(self) -> dict[int, str]:
        """For each neighbouring rank, the transport that was last chosen for sending to it."""
        return self._runner.transports()

    def close(self) -> None:
        """Finish any exchange under way, and free the buffers and the plans."""
        self._close(True)

    def _close(self, wait_for_peers: bool) -> None:
        try:
            self._runner.close(wait_for_peers)
        finally:
            while self._gathers:
                self._gathers.popitem()[1]._close(wait_for_peers)

    def __deepcopy__(self, memo: object) -> Self:
        """The copy of a model shares this with its original."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Halo holds buffers and a communicator, so it cannot be pickled")


def _accumulating(op: object) -> Operation:
    if not isinstance(op, str) or op not in COMBINATIONS:
        raise ValueError(f"op must be 'sum', 'min' or 'max', not {op!r}")
    return Operation(op)
