"""An array's shape, strides and type as one shared object, which can be compared by identity."""

import math
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..memory import Dtype, NumpyStruct, all_words

Ints = tuple[int, ...]

# The types that kernels support, and their type codes in graphs.
CODES: dict[Dtype, str] = {np.dtype(char): np.dtype(char).str[1:] for char in "?bBhHiIlLefdFD"}
# The made-up address of stand-in arrays, which have no memory.
ORIGIN = 1 << 46
_DATA = NumpyStruct.DATA // 8 - 1


class Form:
    """An array's shape, strides and type.

    `low` and `high` are the bounds of its bytes, relative to its first element. It is `distinct` if
    no two elements share a byte.
    """

    __slots__ = (
        "distinct",
        "dtype",
        "high",
        "low",
        "nbytes",
        "outline",
        "shape",
        "size",
        "strides",
        "writeable",
    )

    def __init__(self, shape: Ints, strides: Ints, dtype: Dtype, writeable: bool) -> None:
        self.shape, self.strides, self.dtype, self.writeable = shape, strides, dtype, writeable
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.low, reach, self.distinct = 0, dtype.itemsize, True
        for step, stride, count in sorted(zip(map(abs, strides), strides, shape, strict=True)):
            # To be safe, interleaved axes count as overlapping.
            self.distinct &= count < 2 or step >= reach
            reach += step * (count - 1)
            self.low += min(stride, 0) * (count - 1)
        self.low, self.high = (self.low, self.low + reach) if self.size else (0, 0)
        # Its items have zero bytes, so NumPy can index it without reading memory.
        self.outline = array_at(ORIGIN, shape, strides, np.dtype("V0"), writeable)

    @property
    def is_dense(self) -> bool:
        return self.distinct and self.high == self.nbytes and not self.low

    def stand_in(self) -> NDArray[Any]:
        """A NumPy array with no memory, for working out views. Reading it crashes the process."""
        return array_at(ORIGIN, self.shape, self.strides, self.dtype, self.writeable)

    def miniature(self) -> NDArray[Any]:
        """An array of ones, with at most two along each axis, and the same axis order in memory."""
        steps = sorted({abs(stride) for stride in self.strides} - {0})
        strides = [
            (1 + steps.index(abs(s))) * self.dtype.itemsize if s else 0 for s in self.strides
        ]
        ones = np.ones(1 + len(strides) ** 2, self.dtype)
        return np.ndarray([min(n, 2) for n in self.shape], self.dtype, ones, 0, strides)


form_of = lru_cache(maxsize=8192)(Form)


def array_at(
    address: int, shape: Ints, strides: Ints, dtype: Dtype, writeable: bool, keep: object = None
) -> NDArray[Any]:
    interface = {
        "version": 3,
        "typestr": dtype.str,
        "descr": [("", dtype.str)],
        "data": (address or ORIGIN, not writeable),
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, keep=keep))


def address_of(array: NDArray[Any]) -> int:
    return all_words[(id(array) >> 3) + _DATA] if NumpyStruct.known else array.ctypes.data


def form_like(array: NDArray[Any]) -> Form:
    return form_of(array.shape, array.strides, array.dtype, array.flags.writeable)


def memory_order(strides: Ints) -> Ints:
    """The axes, from the slowest to the fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


@lru_cache(maxsize=1024)
def dense_form(shape: Ints, dtype: Dtype, order: Ints | None = None) -> Form:
    strides, step = [0] * len(shape), dtype.itemsize * (0 not in shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return form_of(shape, tuple(strides), dtype, True)


def enlarged(miniature: Any, shape: Ints) -> Form:
    """The form of a new array of this shape, laid out like NumPy's result for miniatures."""
    # An axis of one element has the stride of the next slower one.
    order = sorted(range(len(shape)), key=lambda n: (-miniature.strides[n], shape[n] > 1))
    return dense_form(shape, miniature.dtype, None if miniature.flags.c_contiguous else (*order,))


def broadcast_strides(form: Form, shape: Ints) -> Ints:
    own = tuple(s if n > 1 else 0 for n, s in zip(form.shape, form.strides, strict=True))
    return ((0,) * len(shape) + own)[len(own) :]
