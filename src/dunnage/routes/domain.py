"""Domains: a box that is cut among ranks, and the routes of the particles in it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from ..comm import Comm, Meeting, meet
from ..layout import real
from ..memory import Array, ArrayT, StreamLike
from .closing import Closing
from .halo import Halo
from .particles.balancing import Balancing
from .particles.lists import Binned
from .particles.parts import Cuts, DomainParts, checked_box
from .particles.positions import Positions
from .patterns.topology import UNSET, least_halo, per_axis, topology
from .route import Route

# For each axis a length, or a (low, high) pair.
Lengths: TypeAlias = float | Sequence[float | Sequence[float]]


class Domain(Closing):
    """A box in parts, one for each rank. A part holds its low edge and not its high one.

    The parts are equal, unless the domain comes from `balanced`. On an open axis the outer parts
    also own all that lies beyond the box. All calls but `wrap` are collective.

    Args:
        box: a length or a (low, high) pair for each axis.
        comm: an mpi4py communicator, a torch.distributed process group, or None.
        ranks: the number of parts along each axis, which go row-major. By default, that with the
            least surface.
        periodic: one flag, or one for each axis.
        transport: as for a halo, for the routes that this domain makes.

    Raises:
        TypeError, ValueError: on every rank, if any rank's arguments are bad or differ.

    >>> import numpy as np
    >>> domain, position = Domain([10], periodic=True), np.array([[4.0], [-0.5]])
    >>> position = domain.migrate(position).forward(position)
    >>> route, shift = domain.ghosts(position, 1.0)
    >>> position.tolist(), (route.forward(position) + shift).tolist()
    ([[4.0], [9.5]], [[-0.5]])
    """

    def __init__(
        self,
        box: Lengths,
        comm: Comm = None,
        ranks: Sequence[int] | None = None,
        periodic: bool | Sequence[bool] = UNSET,  # type: ignore[assignment]
        *,
        transport: str | None = None,
    ) -> None:
        def default() -> tuple[int, ...]:
            lengths = [high - low for low, high in ends]
            return least_halo(group.size, lengths, [1] * len(ends), corners=False, cells=False)

        with meet(comm, "Domain", transport) as meeting:
            group, ends = meeting.group, checked_box(box)
            grid, periods = topology(comm, group.size, len(ends), ranks, periodic, default)
            meeting.agreed.update(box=ends, ranks=grid, periodic=periods)
        place, marks = np.unravel_index(group.rank, grid), [range(count + 1) for count in grid]
        self._open(meeting, DomainParts(list(map(Cuts.of, ends, marks, periods, map(int, place)))))

    @classmethod
    def from_halo(
        cls, halo: Halo, box: Lengths | None = None, *, transport: str | None = None
    ) -> Self:
        """The domain whose parts are a grid's blocks, even where those are uneven.

        Args:
            halo: from `Halo.split` or `Halo.grid`. It gives the ranks and the periodic axes.
            box: what the whole grid spans. By default a cell is 1 long, and the grid starts at 0.
            transport: as for a halo.

        >>> dn.Domain.from_halo(dn.Halo.split((8,), 1)).bounds
        ((0.0, 8.0),)
        """
        if not isinstance(halo, Halo) or not hasattr(halo, "ranks"):
            raise TypeError("halo must come from Halo.split or Halo.grid")
        with Meeting(halo._runner.group, "Domain.from_halo") as meeting:
            meeting.choose_transport(transport)
            halo._runner.check_open()
            cells = halo.global_shape
            meeting.agreed["box"] = ends = checked_box(cells if box is None else box)
            if len(ends) != len(cells) or not all(cells):
                raise ValueError(f"a box of {len(ends)} axes cannot span a grid of {cells}")
        self, axes = object.__new__(cls), zip(ends, halo._grid.cuts, halo.coords, strict=True)
        self._open(meeting, DomainParts([Cuts.of(e, a.edges, a.periodic, at) for e, a, at in axes]))
        return self

    def balanced(
        self, position: Array, weights: Array | None = None, *, stream: StreamLike = None
    ) -> Self:
        """A new domain of the same box, whose parts hold equal shares. Then call its `migrate`.

        The parts are boxes, cut by recursive bisection. No position leaves its rank or its device.
        Particles at one point stay together.

        Args:
            position: as for `migrate`. They may lie anywhere, and are not changed.
            weights: each particle's cost, on the positions' device. By default all cost the same.
            stream: the GPU stream that wrote them. The call returns when it is done.

        Raises:
            TypeError, ValueError: on every rank, if a position is NaN, or a weight is negative or
                not finite.

        >>> dn.Domain([10.0]).balanced(np.array([[1.0], [2.0]])).bounds
        ((0.0, 10.0),)
        """
        with self._group as group:
            with Meeting(group, "Domain.balanced") as meeting:
                meeting.agreed["whether there are weights"] = weights is not None
                balancing = Balancing(self._positions(position, stream, weights))
            with group.abandoning():
                parts, domain = balancing.bisection(group), object.__new__(type(self))
            with Meeting(group, "Domain.balanced") as meeting:
                pass
        domain._open(meeting, parts)
        return domain

    def _open(self, meeting: Meeting, parts: DomainParts) -> None:
        self._group, self._parts, self._closed = meeting.open(), parts, False

    @property
    def bounds(self) -> tuple[tuple[float, float], ...]:
        """This rank's (low, high) on each axis."""
        return self._parts.bounds

    @property
    def ranks(self) -> tuple[int, ...]:
        """The number of parts along each axis. Balanced parts are no grid, and count as one row."""
        return self._parts.ranks

    @property
    def coords(self) -> tuple[int, ...]:
        """This rank's place among them."""
        return self._parts.coords

    def migrate(self, position: Array, *, stream: StreamLike = None) -> Route:
        """Wrap the positions into the box, in place, and give the route to their owners.

        Particles arrive in the order of the ranks that had them, and keep their order there.

        Args:
            position: (n, d) float32 or float64, of any library and device.
            stream: the GPU stream that wrote them. The call returns when it is done.

        Raises:
            TypeError, ValueError: on every rank, if a position is NaN, or must be wrapped and is
                read-only. Nothing has changed.

        >>> x = np.array([[12.5]])
        >>> dn.Domain([10.0], periodic=True).migrate(x).forward(x).tolist()
        [[2.5]]
        """
        with self._group as group:
            with Meeting(group, "Domain.migrate") as meeting:
                meeting.notes, place = self._positions(position, stream).by_owner()
            # An error here is on one rank alone.
            with group.abandoning(), (fresh := meeting.open()).abandoning():
                return Route._of(partial(Binned, group.rank, place(), meeting.notes, False), fresh)

    def ghosts(
        self, position: ArrayT, reach: float | Sequence[float], *, stream: StreamLike = None
    ) -> tuple[Route, ArrayT]:
        """The route to all images near this rank's part, and the shift of each one's position.

        An image is near if it lies outside the part, but along every axis in
        [low - reach, high + reach).

        Args:
            position: as for `migrate`, after which they must not have left their parts.
            reach: one distance, or one for each axis. It may exceed a part, or the box.
            stream: the GPU stream that wrote them. The call returns when it is done.

        Raises:
            TypeError, ValueError: on every rank, if a position is NaN or outside its rank's part.

        >>> route, shift = dn.Domain([10.0], periodic=True).ghosts(x := np.array([[0.5]]), 1)
        >>> (route.forward(x) + shift).tolist()
        [[10.5]]
        """
        return self._ghosts(position, reach, stream, once=False)

    def _ghosts(
        self, position: Any, reach: Any, stream: StreamLike, *, once: bool
    ) -> tuple[Route, Any]:
        """With `once`, a rank gets no particle twice, and none of its own."""
        with self._group as group:
            with Meeting(group, "Domain.ghosts") as meeting:
                given = per_axis(reach, "reach", len(self._parts.cuts))
                reaches = tuple([real(each, "reach", 0) for each in given])
                positions = self._positions(position, stream)
                own, meeting.notes = positions.by_image(reaches, once)
                meeting.agreed.update(
                    {"reach": reaches, "the positions' type": positions.type_name}
                )
                meeting.flags = own.most > 1
            with group.abandoning(), (fresh := meeting.open()).abandoning():
                coming, shift = positions.shifts(meeting.notes)
                return Route._of(
                    partial(Binned, group.rank, own, coming, bool(meeting.flags)), fresh
                ), shift

    def wrap(self, position: ArrayT, *, stream: StreamLike = None) -> ArrayT:
        """A new array of the positions, wrapped into the box. JAX's need this before `migrate`.

        >>> dn.Domain([10.0], periodic=True).wrap(np.array([[-1.0]])).tolist()
        [[9.0]]
        """
        wrapped: ArrayT = self._positions(position, stream).wrapped()
        return wrapped

    def _positions(self, position: Any, stream: StreamLike, weights: Any = None) -> Positions:
        if self._closed:
            raise ValueError("this domain has been closed")
        return Positions(position, self._parts, stream, weights)

    def close(self) -> None:
        """Refuse further calls. The routes that it has made go on working."""
        self._closed = True

    def _close(self, wait_for_peers: bool) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Domain of {self.ranks} parts, here {self.bounds}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Domain holds a communicator, so it cannot be pickled or copied")
