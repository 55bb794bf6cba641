"""Plans: selections that are checked and compiled once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, overload

from ..layout import Datarep, check_datarep
from ..memory import Array, ArrayT, StreamLike
from .bound_transfer import BoundTransfer
from .messages import Message
from .overflow import OverflowFlag
from .selections.base import Selectable, Selection, view_under
from .selections.typed import Typed
from .transfers import Transfer

HostEntry = Callable[[object], object]


def _no_entry(message: object) -> bool:
    return False


class Plan:
    """Selections that are checked and compiled once, to be packed and unpacked many times.

    A plan keeps its arrays alive, and may be used from several threads at once.

    Args:
        selections: as for `pack`.
        datarep: "native", or MPI's portable "external32".

    Raises:
        TypeError, ValueError: for a bad selection.

    >>> u = np.zeros((2, 2), "u1")
    >>> plan = dn.Plan(u[:, 0])
    >>> u += 5
    >>> plan.pack().tolist()
    [5, 5]
    """

    def __init__(self, *selections: Selectable, datarep: str = "native") -> None:
        self._overflow = OverflowFlag()
        self._bind(selections, check_datarep(datarep), None)

    def _bind(self, selections: Sequence[object], datarep: Datarep, like: Message | None) -> None:
        self._transfer = transfer = Transfer(selections, datarep, like)
        self._nbytes = transfer.message.nbytes
        self._bound = BoundTransfer(transfer, self._overflow)
        self._pack_entry: HostEntry = self._bound.entry(unpacking=False) or _no_entry
        self._unpack_entry: HostEntry = _no_entry

    @property
    def nbytes(self) -> int:
        """The size of the message."""
        return self._nbytes

    @property
    def datarep(self) -> str:
        """The message's format: "native" or "external32"."""
        return self._transfer.message.datarep

    @overload
    def pack(self, out: ArrayT, stream: StreamLike = ...) -> ArrayT: ...
    @overload
    def pack(self, out: None = ..., stream: StreamLike = ...) -> Any: ...
    def pack(self, out: Array | None = None, stream: StreamLike = None) -> Any:
        """Pack the selections into `out`, or into a new array, and return that.

        Args:
            out: a contiguous buffer of `nbytes` bytes, on any device.
            stream: queues the work on a GPU. Without it, the call returns when all is done.

        Raises:
            ValueError: if `out` has another size.

        >>> dn.Plan(b"ab", b"c").pack(bytearray(3))
        bytearray(b'abc')
        """
        if stream is None and out is not None and self._pack_entry(out):
            return out
        bound = self._current()
        if out is None:
            out = bound.transfer.new_buffer(self._nbytes, stream)
            if stream is None and self._pack_entry(out):
                return out
        if not bound.move(out, False, stream, (0, self._nbytes)):
            bound.transfer.pack(0, self._nbytes, out, stream)
        return out

    def unpack(self, message: Array, stream: StreamLike = None) -> None:
        """Write a message's values into the selections.

        Args:
            message: a contiguous buffer of `nbytes` bytes, on any device.
            stream: queues the work on a GPU. Without it, the call returns when all is done.

        Raises:
            ValueError: if it has another size. Nothing has been written.

        >>> dn.Plan(u := bytearray(2)).unpack(b"ab")
        >>> u
        bytearray(b'ab')
        """
        if stream is None and self._unpack_entry(message):
            return
        bound = self._current()
        if not bound.move(message, True, stream, (0, self._nbytes)):
            bound.transfer.unpack(0, message, stream, whole=True)
        # The first write has now shown that the selections can be written.
        if self._unpack_entry is _no_entry and self._pack_entry is not _no_entry:
            self._unpack_entry = bound.entry(unpacking=True) or _no_entry

    def pack_range(
        self, start: int, stop: int, out: Array | None = None, stream: StreamLike = None
    ) -> Any:
        """Pack only the bytes [start, stop) of the message.

        Args:
            start, stop: places in the message.
            out: a contiguous buffer of that many bytes, on any device.
            stream: queues the work on a GPU. Without it, the call returns when all is done.

        Raises:
            ValueError: if the range leaves the message, or splits an external32 value.

        >>> dn.Plan(b"ab", b"cd").pack_range(1, 3).tobytes()
        b'bc'
        """
        start, stop = operator.index(start), operator.index(stop)
        self._check_range(start, stop)
        bound = self._current()
        if out is None:
            out = bound.transfer.new_buffer(stop - start, stream)
        if not bound.move(out, False, stream, (start, stop)):
            bound.transfer.pack(start, stop, out, stream)
        return out

    def unpack_range(self, piece: Array, start: int, stream: StreamLike = None) -> None:
        """Write the values in `piece`, which holds the message's bytes from `start` on.

        Args:
            piece: a contiguous buffer, on any device.
            start: its place in the message.
            stream: queues the work on a GPU. Without it, the call returns when all is done.

        Raises:
            ValueError: if it leaves the message, or splits an external32 value.

        >>> dn.Plan(u := bytearray(b"....")).unpack_range(b"bc", 1)
        >>> u
        bytearray(b'.bc.')
        """
        start = operator.index(start)
        self._check_range(start, start)
        self._current().transfer.unpack(start, piece, stream, whole=False)

    def rebind(self, *arrays: Array) -> Plan:
        """The same plan over other arrays of the same shapes and types, one for each selection.

        Args:
            arrays: their strides and devices may differ. For `take` and `typed`, the array inside.

        Raises:
            TypeError, ValueError: for another number, shape or type.

        >>> dn.Plan(dn.take(b"abc", [2, 0])).rebind(b"xyz").pack().tobytes()
        b'zx'
        """
        transfer = self._transfer
        if len(arrays) != len(transfer.selections):
            raise ValueError(
                f"the plan has {len(transfer.selections)} selection(s), "
                f"but {len(arrays)} array(s) were given"
            )
        selections = tuple(
            old.over(array) if isinstance(old, Selection) else array
            for old, array in zip(transfer.selections, arrays, strict=True)
        )
        self._check_alike(selections)
        return self._like(selections, OverflowFlag())

    def check(self) -> None:
        """Raise OverflowError if a finished pack on a stream met a value too large to pack."""
        self._overflow.check()

    def __repr__(self) -> str:
        count = len(self._transfer.selections)
        return f"<Plan of {count} selection(s), {self._nbytes:,} bytes, {self.datarep}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan holds addresses, so it cannot be pickled or copied; make a new one")

    def _check_alike(self, selections: Sequence[object]) -> None:
        for number, (old, selection) in enumerate(
            zip(self._transfer.views, selections, strict=True)
        ):
            new = view_under(selection)
            alike = (old.shape, old.dtype) == (new.shape, new.dtype)
            # To a datatype, any buffer that is long enough is the same.
            if not alike and not isinstance(selection, Typed):
                error = ValueError if old.shape != new.shape else TypeError
                raise error(
                    f"array {number} has shape {new.shape} and type {new.dtype}, "
                    f"but the plan was made for shape {old.shape} and type {old.dtype}"
                )

    def _like(self, selections: Sequence[object], overflow: OverflowFlag) -> Plan:
        plan = object.__new__(Plan)
        plan._overflow = overflow
        plan._bind(selections, self._transfer.message.datarep, self._transfer.message)
        return plan

    def _current(self) -> BoundTransfer:
        """The arrays as they are now. They can be moved or reshaped in place."""
        if self._overflow.view is not None:
            self.check()
        bound = self._bound
        if not bound.watch.changed():
            return bound
        selections, message = bound.transfer.selections, bound.transfer.message
        # A plan accepts a reshaped array, if it has the same bytes in the same order.
        if Transfer(selections, message.datarep, message).message is not message:
            self._check_alike(selections)
        plan = self._like(selections, self._overflow)
        vars(self).update(vars(plan))
        return plan._bound

    def _check_range(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self._nbytes:
            raise ValueError(
                f"[{start:,}, {stop:,}) is not a range within the message's {self._nbytes:,} bytes"
            )
