"""Selections that MPI datatypes describe."""

from __future__ import annotations

from ...layout import (
    Datarep,
    Datatype,
    Layout,
    check_type,
    data_span,
    integer,
    split_among,
    type_layout,
)
from ...memory import Array, View, view_of
from .base import Contents, Selection


class Typed(Selection):
    """Elements of a datatype in a contiguous buffer."""

    def __init__(self, buffer: object, datatype: Datatype, count: int, origin: int) -> None:
        self.array = buffer
        self.datatype = check_type(datatype, "datatype")
        self.count, self.origin = integer(count, "count", 0), integer(origin, "origin")
        integer(self.count * datatype.size, "the size of all the elements")
        self._span = data_span(datatype, self.count, self.origin)
        self._check(view_of(buffer))

    def _check(self, view: View) -> None:
        size = _buffer_size(view)
        if self._span is not None and not 0 <= self._span[0] <= self._span[1] <= size:
            raise ValueError(
                f"{self.count:,} element(s) of this type at origin {self.origin:,} reach from byte "
                f"{self._span[0]:,} to {self._span[1]:,}, outside the buffer's {size:,} bytes"
            )

    def layout(self, view: View, datarep: Datarep) -> Layout:
        self._check(view)
        return type_layout(self.datatype, datarep, self.count, self.origin)

    def contents(self, view: View) -> Contents:
        return (self.count,), self.datatype

    def __repr__(self) -> str:
        return f"<selection of {self.count} x {self.datatype} at origin {self.origin}>"


def _buffer_size(view: View) -> int:
    if view.dtype.hasobject:
        raise TypeError(f"a typed buffer must hold bytes or numbers, not {view.dtype}")
    size = view.contiguous_bytes()
    if size is None:
        size = View(None, 0, view.shape[::-1], view.strides[::-1], view.dtype).contiguous_bytes()
    if size is None:
        raise ValueError(
            f"a typed buffer must be contiguous, but this has shape {view.shape} and strides "
            f"{view.strides}; pass the whole array, and an origin"
        )
    return size


def typed(buffer: Array, datatype: Datatype, count: int = 1, origin: int = 0) -> Selection:
    """`count` elements of a datatype, as a selection. Displacement 0 is at byte `origin`.

    Args:
        buffer: an array that is contiguous in C or Fortran order. It counts as plain bytes.
        datatype: from `dunnage.types`.
        count: how many elements follow one another, an extent apart.
        origin: above 0 for a type that reaches backwards.

    Raises:
        ValueError: if the type reaches outside the buffer.

    >>> dn.pack(dn.typed(b"abcdef", dn.types.vector(2, 1, 3, dn.types.BYTE))).tobytes()
    b'ad'
    """
    return Typed(buffer, datatype, count, origin)


def address(array: Array) -> int:
    """Where an array's first element lies, on any device: MPI's Get_address.

    >>> u = np.zeros(4, "f8")
    >>> dn.address(u[1:]) - dn.address(u)
    8
    """
    return view_of(array).address


def absolute(datatype: Datatype, *arrays: Array, count: int = 1) -> tuple[Selection, ...]:
    """A type whose displacements are addresses in these arrays, as with MPI_BOTTOM.

    The result is a tuple of `typed` selections, in order, for `pack(*selections)` and the like.

    Args:
        datatype: one whose displacements come from `address`.
        arrays: all that it reaches into.
        count: how many elements follow one another, an extent apart.

    Raises:
        ValueError: for an address outside these arrays.

    >>> u = np.arange(5, dtype="u1")
    >>> last = dn.types.hindexed([2], [dn.address(u[3:])], dn.types.BYTE)
    >>> dn.pack(*dn.absolute(last, u)).tolist()
    [3, 4]
    """
    views = [view_of(array) for array in arrays]
    spans = [(view.address, view.address + _buffer_size(view)) for view in views]
    parts = split_among(spans, check_type(datatype, "datatype"), integer(count, "count", 0), 0)
    return tuple(
        Typed(arrays[number], part, elements, origin - views[number].address)
        for number, part, elements, origin in parts
    )
