"""Communicators: a rank's number and sums over all ranks, the same under every launcher."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, Self, TypeVar, overload

from ..comm import (
    Comm,
    Group,
    Team,
    WrappedComm,
    launched_comm,
    native,
    open_group,
    split_native,
)
from ..kernel import GATHERS, counters
from ..layout import integer
from ..memory import ArrayT, StreamLike
from .closing import Closing
from .collectives import joins
from .collectives.agreement import Agreement, Settings
from .collectives.sums import Sums
from .halo import Halo

T = TypeVar("T", bound=list[Any] | tuple[Any, ...] | Mapping[Any, Any])

# The frameworks' allreduce goes up a tree, in which each node combines this many ranks' values.
FAN_IN = 16


class Communicator(WrappedComm, Closing):
    """Some ranks, with the same calls whatever library joins them. It serves as any `comm=`.

    `dunnage.world()` gives that of the whole job. Making one is collective, and so are all its
    methods.

    Args:
        comm: an mpi4py communicator, a torch.distributed process group, or None for one process.

    Raises:
        TypeError: for anything else.

    >>> comm = dn.Communicator(None)
    >>> comm.rank, comm.size
    (0, 1)
    """

    def __init__(self, comm: Comm) -> None:
        self._native, self._closed = native(comm), False
        with open_group(comm, "Communicator") as group:
            team = Team(group)
        self._group, self._agreement = group, Agreement(group, team)
        self._sums, self._joins = Sums(self._agreement), joins.Joins(self._agreement)
        self._free_native: Callable[[], object] = tuple
        # The levels of that tree, for the frameworks' allreduce, which must run on a stream. Each
        # is a halo of one point for each node, which the node's first rank owns.
        self._levels: list[Halo] = []
        step = 1
        while step < group.size:
            point, first = [group.rank // (step * FAN_IN)], not group.rank % (step * FAN_IN)
            ghosts = point * (not first and not group.rank % step)
            self._levels.append(Halo.from_ids(point * first, ghosts, comm))
            step *= FAN_IN
        # A fault in one level abandons them all, so that no rank waits in another for the rank that
        # failed.
        cause = RuntimeError("an allreduce has failed, or was cut short")
        for own in (level._runner.group for level in self._levels):
            own.abort_on_any_error = True
            # A reference cycle would keep the wire and Gloo's threads alive until a collection.
            own.on_fault.append(partial(_abandon, weakref.ref(group), cause))
            group.on_fault.append(partial(own.abandon, cause))

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._group.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._group.size

    @property
    def native(self) -> Any:
        """The mpi4py communicator or the process group, for that library's calls. Or None."""
        return self._native

    @overload
    def allreduce(self, x: ArrayT, op: str = ..., *, stream: StreamLike = ...) -> ArrayT: ...
    @overload
    def allreduce(self, x: int, op: str = ..., *, stream: StreamLike = ...) -> int: ...
    @overload
    def allreduce(self, x: float, op: str = ..., *, stream: StreamLike = ...) -> float: ...
    @overload
    def allreduce(self, x: complex, op: str = ..., *, stream: StreamLike = ...) -> complex: ...
    @overload
    def allreduce(self, x: T, op: str = ..., *, stream: StreamLike = ...) -> T: ...
    def allreduce(
        self, x: ArrayT | complex | T, op: str = "sum", *, stream: StreamLike = None
    ) -> Any:
        """All ranks' values, combined one by one. Every rank and every run gets the same bits.

        Args:
            x: a number on every rank, or arrays of one shape and type, of any library and device.
                Or a list, a tuple or a dict of them, which travel together.
            op: "sum", "min" or "max". In the last two, NaN wins.
            stream: orders the moves on a GPU. The call returns when they are done.

        Returns:
            A number, or a new array like `x`, or the same container of them.

        Raises:
            TypeError, ValueError: on every rank, if the ranks' arguments are bad or differ, or one
                is a tensor that autograd tracks.
            OverflowError: on every rank, if a sum of integers does not fit their type.

        >>> dn.world().allreduce({"count": 3, "mass": np.array([1.0, 2.0])})
        {'count': 3, 'mass': array([1., 2.])}
        """
        # This is `with self._group` written out, which would take as long as a short sum does.
        if self._group.fault is not None or self._closed:
            self._group.check()
            self._check_open()
        try:
            return self._sums.allreduce(x, op, stream)
        except BaseException as error:
            self._group.note(error)
            raise

    def broadcast(self, x: ArrayT | complex | None, root: int = 0) -> Any:
        """The root's number, or a new array of its values, on every rank.

        Args:
            x: on the root, a number or an array of any library and device. Another rank may pass
                an array of that shape and type, which its result is then like. With None, the
                result is of the root's library, on the host or on this rank's current GPU.
            root: the rank that has the values.

        Raises:
            TypeError, ValueError: on every rank, if the ranks' arguments are bad or differ.

        >>> comm = dn.world()
        >>> comm.broadcast(np.arange(3) if comm.rank == 0 else None).tolist()
        [0, 1, 2]
        """
        with self._group:
            self._check_open()
            return self._joins.run(joins.broadcast, x, root)

    def gather(self, x: ArrayT | complex, root: int | None = None, axis: int = 0) -> Any:
        """The ranks' arrays, joined in rank order, as a new array like `x`.

        Args:
            x: an array of any library and device, or a number, which counts as an array of one.
            root: the one rank that gets it, while the others get None. By default all do.
            axis: along this axis, the arrays may have any lengths.

        Raises:
            TypeError, ValueError: on every rank, if the ranks' arguments are bad, or their arrays
                differ in type or along another axis.

        >>> comm = dn.world()
        >>> comm.gather(np.arange(comm.rank + 2)).tolist()
        [0, 1]
        """
        with self._group:
            self._check_open()
            whole = self._joins.run(joins.gather, x, root, axis)
        counters[GATHERS] += 1
        return whole

    def barrier(self) -> None:
        """Return once all ranks have called it. It waits for no GPU.

        >>> dn.world().barrier()
        """
        with self._group:
            self._check_open()
            self._agreement.checked("barrier", lambda: (None, {}))

    @overload
    def split(self, color: int, key: int = ...) -> Communicator: ...
    @overload
    def split(self, color: int | None, key: int = ...) -> Communicator | None: ...
    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """A Communicator of the ranks that pass this color, with a `native` of its own.

        Args:
            color: an integer. A rank that passes None joins no group, and gets None.
            key: the new ranks go by rising key, and then by their ranks here.

        Raises:
            TypeError: on every rank, if a color or a key is no integer.
            ValueError: if a key would reorder the ranks, and this PyTorch cannot do that.

        >>> comm = dn.world()
        >>> comm.split(comm.rank % 2).rank
        0
        """

        def check() -> tuple[tuple[int | None, int], Settings]:
            return (None if color is None else integer(color, "color"), integer(key, "key")), {}

        with self._group:
            self._check_open()
            choices = self._group.gather(self._agreement.checked("split", check))
            parts: dict[int, list[int]] = {}
            for rank in sorted(range(self.size), key=lambda rank: choices[rank][1]):
                if choices[rank][0] is not None:
                    parts.setdefault(choices[rank][0], []).append(rank)
            own, free = split_native(self._native, list(parts.values()))
        if color is None:
            return None
        part = Communicator(own)
        part._free_native = free
        return part

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this communicator has been closed")

    def close(self) -> None:
        """Free its buffers, and any `native` from `split`. Objects that were made on it work on."""
        self._close(True)

    def _close(self, wait_for_peers: bool) -> None:
        self._closed = True
        vars(self).update(_sums=None, _joins=None, _agreement=None)
        for level in self._levels:
            level._close(wait_for_peers)
        if wait_for_peers:
            free, self._free_native = self._free_native, tuple
            free()

    def __repr__(self) -> str:
        return f"<Communicator, rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: object) -> Self:
        """The copy of a model shares this with its original."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be pickled")


def _abandon(group: weakref.ref[Group], cause: BaseException) -> None:
    if (alive := group()) is not None:
        alive.abandon(cause)


def levels_of(comm: object) -> list[Halo]:
    """The halos of the frameworks' allreduce, which folds up these levels and pads back down."""
    if not isinstance(comm, Communicator):
        raise TypeError(
            "allreduce first takes a Communicator, as from dunnage.world(), "
            f"not a {type(comm).__name__}"
        )
    comm._check_open()
    return comm._levels


_world: Communicator | None = None


def world() -> Communicator:
    """All the ranks that mpiexec, srun or torchrun has started. The first call is collective.

    They are MPI's world, or PyTorch's default group, which is set up if need be. For one process
    no library is started.

    Raises:
        ImportError: if a launcher has started several ranks, and its library is not installed.
        RuntimeError: if it has, but MPI knows of only one, as with another MPI's launcher.

    >>> comm = dn.world()
    >>> comm.allreduce(dn.Halo.split(6, 1, comm).shape[0])
    6
    """
    global _world
    comm = launched_comm()
    if _world is None or _world._closed or _world.native is not comm:
        _world = Communicator(comm)
    return _world
