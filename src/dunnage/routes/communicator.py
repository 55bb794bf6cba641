"""Communicators: a rank's number and sums over all ranks, the same under every launcher."""

from __future__ import annotations

import math
import numbers
import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self, overload

import numpy as np
from numpy.typing import NDArray

from ..comm import Comm, Group, WrappedComm, launched_comm, native, open_group
from ..layout import combining
from ..memory import ArrayT, StreamLike, maker_like, refuse_tracked, view_of, wait_for
from ..packing import asarray, copy, is_array
from .closing import Closing
from .halo import Halo

# How many ranks' values meet on one of them, at each level of the tree.
FAN_IN = 16
# A longer array goes in parts, which bounds the buffers.
SLAB_BYTES = 2 << 20

_NUMBERS = (numbers.Complex, np.bool_)
# NaN wins, as in `accumulate`.
_OF_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "min": lambda a, b: a if a <= b or a != a else b,
    "max": lambda a, b: a if a >= b or a != a else b,
}


class Communicator(WrappedComm, Closing):
    """Some ranks, with the same calls whatever library joins them. It serves as any `comm=`.

    `dunnage.world()` gives that of the whole job. Making one, `allreduce` and `close` are
    collective.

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
            # Until its first step, a group shares the faults of every constructor.
            group.agree()
        self._group = group
        # Each level is a halo of one point, which the first of its ranks owns.
        self._levels: list[Halo] = []
        step = 1
        while step < group.size:
            point, first = [group.rank // (step * FAN_IN)], not group.rank % (step * FAN_IN)
            ghosts = point * (not first and not group.rank % step)
            self._levels.append(Halo.from_ids(point * first, ghosts, comm))
            step *= FAN_IN
        # A rank that leaves one level must not be waited for in another.
        cause = RuntimeError("an allreduce has failed, or was cut short")
        for own in (level._runner.group for level in self._levels):
            own.brittle = True
            # A cycle would keep the wire, and so Gloo's threads, until the collector came.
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
    def allreduce(self, x: ArrayT | complex, op: str = "sum", *, stream: StreamLike = None) -> Any:
        """All ranks' values, combined one by one. Every rank and every run gets the same bits.

        Args:
            x: a number on every rank, or arrays of one shape and type, of any library and device.
            op: "sum", "min" or "max".
            stream: orders the moves on a GPU. The call returns when they are done.

        Returns:
            A number, or a new array like `x`.

        Raises:
            TypeError, ValueError: on every rank, if the ranks' arguments are bad or differ, or one
                is a tensor that autograd tracks.
            OverflowError: on every rank, if a sum of integers does not fit their type.

        >>> dn.world().allreduce(np.array([1.0, 2.0]), "max").tolist()
        [1.0, 2.0]
        """
        with self._group:
            self._check_open()
            # A dot product waits for this, so a number travels with the check.
            number = self._of_numbers(x if isinstance(x, _NUMBERS) else None, op)
            return self._of_arrays(x, op, stream) if number is None else number

    def _of_numbers(self, x: Any, op: object) -> Any:
        """None stands for an array."""
        # NumPy's integers are added as Python's, which do not wrap around.
        exact = isinstance(x, (bool, np.bool_, np.integer))
        own = _Partial(
            op, int(x) if exact else x, dtype=x.dtype if isinstance(x, np.integer) else None
        )
        valid = isinstance(op, str) and op in _OF_NUMBERS
        if not valid or not (op == "sum" or x is None or isinstance(own.value, numbers.Real)):
            own = _Partial(problem=f"op must be 'sum', or for real numbers 'min' or 'max': {op!r}")
        result = self._group.reduce(own, _combined, b"allreduce")
        if result.problem:
            raise ValueError(result.problem)
        if result.dtype is None or not isinstance(result.value, int):
            return result.value
        if not np.iinfo(result.dtype).min <= result.value <= np.iinfo(result.dtype).max:
            raise OverflowError(
                f"the {op}, {result.value:,}, does not fit {result.dtype}; pass int(x)"
            )
        return result.dtype.type(result.value)

    def _of_arrays(self, x: Any, op: str, stream: StreamLike) -> Any:
        with self._group.together() as agreed:
            refuse_tracked((x,))
            if not is_array(x):
                raise TypeError(f"x must be a number or an array, not a {type(x).__name__}")
            view = view_of(x)
            combining(op, view.dtype)
            new, finish = maker_like(x, view, view.shape)
            result = new()
            if stream is not None:
                # New memory may still be in use on its library's own stream.
                wait_for([view_of(result)], None)
            copy(result, x, stream)
            agreed.update(op=op, shape=view.shape, dtype=view.dtype)
        values, step = result.reshape(1, math.prod(view.shape)), SLAB_BYTES // view.dtype.itemsize
        for start in range(0, values.shape[1], step):
            self._combine(values[:, start : start + step], op, stream)
        if op == "sum" and view.dtype.kind in "iu" and self.size > 1:
            self._check_range(asarray(x, "cpu", stream), result, stream)
        return finish(result) if finish else result

    def _check_range(self, own: NDArray[Any], total: Any, stream: StreamLike) -> None:
        """Raise on every rank if a sum of integers has wrapped around."""
        limits, ends = np.iinfo(own.dtype), (int(own.min(initial=0)), int(own.max(initial=0)))
        low, high = self._group.reduce(ends, lambda a, b: (a[0] + b[0], a[1] + b[1]))
        if low < limits.min or high > limits.max:
            rough = self._of_arrays(own.astype(np.float64), "sum", None)
            check_unwrapped(asarray(total, "cpu", stream), rough)

    def _combine(self, point: Any, op: str, stream: StreamLike) -> None:
        fields = [point[: len(level.ids)] for level in self._levels]
        for level, field in zip(self._levels, fields, strict=True):
            level.accumulate(field, op=op, stream=stream)
        for level, field in zip(self._levels[::-1], fields[::-1], strict=True):
            level.exchange(field, stream=stream)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this communicator has been closed")

    def close(self) -> None:
        """Free its buffers. The objects that were made on it go on working."""
        self._close(True)

    def _close(self, politely: bool) -> None:
        self._closed = True
        for level in self._levels:
            level._close(politely)

    def __repr__(self) -> str:
        return f"<Communicator, rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: object) -> Self:
        """The copy of a model shares this with its original."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be pickled")


def check_unwrapped(total: NDArray[Any], rough: NDArray[Any]) -> None:
    """Compare a sum of integers with the same sum in floats."""
    wrapped = np.abs(rough - total) > 2.0 ** (8 * total.itemsize - 1)
    if wrapped.any():
        raise OverflowError(
            f"a sum of about {rough[wrapped][0]:,.0f} does not fit {total.dtype}; convert x to a "
            "wider type"
        )


def _abandon(group: weakref.ref[Group], cause: BaseException) -> None:
    if (alive := group()) is not None:
        alive.abandon(cause)


class _Partial(NamedTuple):
    op: Any = None
    value: Any = None
    problem: str = ""
    # Of NumPy's integers.
    dtype: Any = None


def _combined(first: _Partial, second: _Partial) -> _Partial:
    """This must not raise, since only some of the ranks would."""
    if first.problem or second.problem:
        return first if first.problem else second
    if first.op != second.op:
        return _Partial(problem=f"op is {first.op!r} on one rank, but {second.op!r} on another")
    if (first.value is None) != (second.value is None):
        return _Partial(problem="x is a number on some ranks, but not on all")
    if first.value is None:
        return first
    try:
        with np.errstate(all="ignore"):
            value = _OF_NUMBERS[first.op](first.value, second.value)
        types = [each.dtype for each in (first, second) if each.dtype is not None]
        common = np.result_type(*types) if types else None
        # Signed and unsigned 64 bits have only a float in common.
        return _Partial(first.op, value, dtype=common if types and common.kind != "f" else None)  # type: ignore[union-attr]
    except (ArithmeticError, TypeError) as error:
        return _Partial(problem=f"the ranks' numbers cannot be combined: {error}")


def levels_of(comm: object) -> list[Halo]:
    """For the frameworks, whose sum is a `fold` up these and a `pad` down them."""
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
