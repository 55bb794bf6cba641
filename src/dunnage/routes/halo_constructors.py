"""The ways to make a halo."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import sub
from typing import Protocol, Self, TypeAlias

from ..comm import Comm, Group, open_group
from ..layout import integer
from ..memory import Array, Ints, part_of
from .geometry import Geometry
from .operators.handles import Handle
from .operators.operator import Operator
from .patterns.graphs import mesh_from_graph
from .patterns.grids import Grid
from .patterns.ids import mesh_from_ids
from .patterns.lists import from_lists
from .patterns.regions import Pattern
from .patterns.topology import UNSET, per_axis
from .route import Route
from .running.outputs import Outputs
from .running.runner import Runner
from .running.schedule import EARLY, LATE

# One number, or for each axis a number or a (low, high) pair.
Width: TypeAlias = int | Sequence[int | Sequence[int]]


class _Cells(Protocol):
    """As meshio's `CellBlock`."""

    @property
    def data(self) -> Array: ...


_Block: TypeAlias = Array | Sequence[Ints] | _Cells
# Rows of point ids, or several blocks of them.
Elements: TypeAlias = _Block | Sequence[_Block] | Mapping[str, _Block]


@part_of("Halo")
class HaloConstructors(Geometry):
    _runner: Runner
    _outputs: Outputs
    _handle: Handle | None
    # Whether a blocking call copies what stays on this rank EARLY or LATE.
    _local_copy: int

    # The routes that `gather` has made, by their root.
    _gathers: dict[int | None, Route]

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
        multiple: int | Sequence[int] = 1,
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
            multiple: cut only at multiples of this, as pooling and `coarsen` need. One number, or
                one for each axis.
            transport: one of those that the manual lists. By default the fastest.

        Raises:
            TypeError, ValueError: on every rank, if any rank's arguments are bad or differ.

        >>> halo = Halo.split((6, 4), 1)
        >>> halo.slices, halo.owned
        ((slice(0, 6, None), slice(0, 4, None)), (slice(1, 7, None), slice(1, 5, None)))
        """
        group = open_group(comm, "Halo.split", transport)
        settings = (width, ranks, periodic, corners, True, multiple)
        return cls._of(partial(Grid, group, comm, global_shape, *settings), group)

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
        group = open_group(comm, "Halo.grid", transport)
        pattern = partial(Grid, group, comm, shape, width, ranks, periodic, corners)
        return cls._of(pattern, group)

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
        group = open_group(comm, "Halo.from_ids", transport)
        return cls._of(partial(mesh_from_ids, group, owned, ghosts), group)

    @classmethod
    def from_graph(
        cls,
        elements: Elements,
        owner: Ints | int | None = None,
        comm: Comm = None,
        *,
        partitioned: bool = False,
        transport: str | None = None,
    ) -> Self:
        """The halo of a mesh, in which a point's neighbours are those that share an element.

        `halo.elements` then has the elements of this rank's points, renumbered for a padded field.
        An element that spans ranks is on each of them, so a sum over elements is complete at the
        owned points.

        Args:
            elements: a row of point ids for each edge, triangle or other element. Ids start at 0.
                Mixed elements may be ragged rows, blocks of different widths, or rows that are
                padded with -1 or a mask. A rank needs all elements with a point of its own, and
                may leave out the others.
            owner: each point's rank, as from a partitioner. Or the number of points, which then go
                to the ranks in equal ranges; by default that is the greatest id plus one.
            comm: an mpi4py communicator, a process group, or None for one process.
            partitioned: whether each element is given by just one rank, which may be any. They then
                travel to the ranks of their points.
            transport: by default DUNNAGE_TRANSPORT, or else "auto".

        Raises:
            TypeError, ValueError: on every rank, if an id or an owner is out of range, or a rank
                lacks an element of its points that another has.

        >>> halo = dn.Halo.from_graph([(0, 1), (1, 2)])
        >>> halo.pad(halo.part(np.array([5, 6, 8])))[halo.elements].tolist()
        [[5, 6], [6, 8]]
        """
        group = open_group(comm, "Halo.from_graph", transport)
        return cls._of(partial(mesh_from_graph, group, elements, owner, partitioned), group)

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
        group = open_group(comm, "Halo.from_lists", transport)
        return cls._of(partial(from_lists, group, send, recv), group)

    def coarsen(self, factor: int | Sequence[int], width: Width | None = None) -> Self:
        """The halo of the same blocks on a coarser grid, as after pooling. Collective.

        Args:
            factor: the cells that become one: one number, or one for each axis.
            width: that of the new halo. By default it is this one's.

        Raises:
            ValueError: on every rank, if a block does not hold a whole number of coarse cells.

        >>> dn.Halo.split((8, 12), 1, multiple=4).coarsen(4).shape
        (2, 3)
        """
        with self._runner.group as parent:
            with parent.together() as agreed:
                self._runner.check_ready()
                if not isinstance(grid := self._pattern, Grid):
                    raise TypeError("only a halo from Halo.split or Halo.grid can be coarsened")
                factors = [integer(n, "factor", 1) for n in per_axis(factor, "factor", grid.axes)]
                agreed["factor"] = factors
            for number, (axis, n) in enumerate(zip(grid.cuts, factors, strict=True)):
                if odd := [edge for edge in axis.edges if edge % n]:
                    hint = f"; pass multiple={n} to Halo.split" * (odd[0] < axis.edges[-1])
                    raise ValueError(
                        f"a block ends at cell {odd[0]} of axis {number}, which is no multiple "
                        f"of {n}{hint}"
                    )
            group = parent.child("Halo.coarsen")
        shape = [cells // n for cells, n in zip(self.shape, factors, strict=True)]
        widths = [axis.width for axis in grid.cuts] if width is None else width
        settings = (widths, grid.grid, [axis.periodic for axis in grid.cuts], grid.corners)
        pattern = partial(Grid, group, None, shape, *settings)
        return self._of(pattern, group)

    @classmethod
    def _of(cls, make: Callable[[], Pattern], group: Group) -> Self:
        self = object.__new__(cls)
        with group:
            self._pattern = pattern = make()
            self._runner = runner = Runner("halo", group, pattern.neighbours)
        self._local_copy, self._gathers = LATE if runner.peers else EARLY, {}
        self._outputs = Outputs(runner, pattern, partial(shape_of, pattern))
        self._handle = _handle_of(runner, pattern)
        return self


def shape_of(pattern: Pattern, padded: bool, stagger: tuple[int, ...]) -> tuple[int, ...]:
    if padded:
        return pattern.padded_shape(stagger)
    return tuple(points.turns for points in pattern.owned(stagger))


def _handle_of(runner: Runner, pattern: Pattern) -> Handle | None:
    try:
        shapes = [shape_of(pattern, padded, ()) for padded in (False, True)]
    except ValueError:
        return None  # A halo from lists has no pad.
    every = tuple(range(pattern.axes))
    faces = [map(sub, shape_of(pattern, bool(n), every), shape) for n, shape in enumerate(shapes)]
    return Handle(Operator(runner, pattern, True, tuple(shapes), tuple(map(tuple, faces))))
