"""Index lists: private, immutable, and shared between all layouts that hold the same values."""

import weakref
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .lazy import lazy

Integers = NDArray[Any]

_INT32 = np.iinfo(np.int32)


class IndexTable:
    """The values of one index list. Equal lists share a table, so tables compare by identity."""

    # For a list that lies on a GPU already: the GPU, its address, and the block that holds it.
    home: tuple[Any, int, Any] | None = None

    def __init__(self, values: Integers, low: int, high: int) -> None:
        values.flags.writeable = False
        self.values = values
        self.count, self.width, self.low, self.high = len(values), values.itemsize, low, high

    @lazy
    def address(self) -> int:
        return int(self.values.ctypes.data)

    @lazy
    def gap(self) -> int:
        """The least distance between two entries: 0 if one is repeated."""
        gap = int(np.subtract(self.values[1:], self.values[:-1], dtype=np.int64).min())
        if gap >= 0:
            return gap
        ordered = np.sort(self.values)
        return int(np.subtract(ordered[1:], ordered[:-1], dtype=np.int64).min())


class Index(NamedTuple):
    """The entries [start, stop) of a table."""

    table: IndexTable
    start: int
    stop: int

    @property
    def values(self) -> Integers:
        return self.table.values[self.start : self.stop]

    def bounds(self) -> tuple[int, int]:
        """A lower and an upper bound on the entries, both inclusive."""
        if self.stop - self.start == self.table.count:
            return self.table.low, self.table.high
        return int(self.values.min()), int(self.values.max())


class Step(NamedTuple):
    """How a loop advances on one side: turn i is at i * stride, or at index[i] * stride."""

    stride: int
    indices: Index | None = None

    def offset(self, turn: int) -> int:
        return self.stride * (turn if self.indices is None else int(self.indices.values[turn]))

    def offsets(self, count: int) -> Integers:
        turns = np.arange(count) if self.indices is None else self.indices.values
        offsets: Integers = np.multiply(turns, self.stride, dtype=np.int64)
        return offsets

    def bounds(self, count: int) -> tuple[int, int]:
        """The least and the greatest offset."""
        low, high = (0, count - 1) if self.indices is None else self.indices.bounds()
        low, high = low * self.stride, high * self.stride
        return (low, high) if low <= high else (high, low)

    def gap(self) -> int:
        """No two turns are closer than this."""
        return abs(self.stride) * (1 if self.indices is None else self.indices.table.gap)

    def pace(self) -> float:
        """The usual distance between neighbouring turns."""
        if self.indices is None:
            return abs(self.stride)
        table = self.indices.table
        return abs(self.stride) * max(1.0, (table.high - table.low) / table.count)

    def cut(self, start: int, stop: int) -> tuple[int, "Step"]:
        """The turns [start, stop), as an offset and a step."""
        if self.indices is None:
            return start * self.stride, self
        table, first, _ = self.indices
        return 0, Step(self.stride, Index(table, first + start, first + stop))

    @property
    def width(self) -> int:
        """The bytes in an index entry, or 0 without an index."""
        return 0 if self.indices is None else self.indices.table.width


_tables: weakref.WeakValueDictionary[tuple[int, int], IndexTable] = weakref.WeakValueDictionary()


def step_of_list(values: Integers) -> tuple[int, Step]:
    """A copy of the list `values`, as a start and a step. A regular list becomes a stride."""
    if len(values) < 2:
        return (int(values[0]) if len(values) else 0), Step(0)
    first, stride = int(values[0]), int(values[1]) - int(values[0])
    if int(values[-1]) == first + stride * (len(values) - 1) and np.all(
        np.subtract(values[1:], values[:-1], dtype=np.int64) == stride
    ):
        return first, Step(stride)
    low, high = int(values.min()), int(values.max())
    narrow = _INT32.min <= low and high <= _INT32.max
    own = values.astype(np.int32 if narrow else np.int64)
    key = (len(own), zlib.crc32(own.data))
    table = _tables.get(key)
    if table is None or not np.array_equal(table.values, own):
        table = _tables[key] = IndexTable(own, low, high)
    return 0, Step(1, Index(table, 0, len(own)))
