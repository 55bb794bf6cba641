"""Rows of numbers on a processor, as the kernels for pairs take them."""

from typing import Any, NamedTuple

import numpy as np

from ..kernel import Processor, Type, f32, f64
from ..memory import Dtype, View, device_view, host_view, wrap

# Padding, since a CPU's vector load may start at a row's last number.
_SLACK = 32
WAITING = "a sum over pairs, which waits for its result"


def real_type(dtype: Dtype) -> Type:
    return f32 if dtype.itemsize == 4 else f64


class Rows(NamedTuple):
    """Rows of `count` numbers, `pitch` apart. `whole` keeps their memory alive."""

    whole: View
    address: int
    dtype: Dtype
    rows: int
    count: int  # type: ignore[assignment]
    pitch: int

    def cut(self, start: int, stop: int) -> "Rows":
        return self._replace(address=self.address + start * self.dtype.itemsize, count=stop - start)

    def band(self, first: int, rows: int) -> "Rows":
        return self._replace(
            address=self.address + first * self.pitch * self.dtype.itemsize, rows=rows
        )

    def view(self) -> View:
        whole, size = self.whole, self.dtype.itemsize
        place = (self.address, (self.rows, self.count), (self.pitch * size, size), self.dtype)
        return View(whole.array, *place, False, whole.gpu, whole.library, whole.keep)

    def array(self) -> Any:
        return array_of(self.view())


def array_of(view: View) -> Any:
    return view.as_numpy() if view.gpu is None else wrap(view, view.gpu.name)


def new_rows(processor: Processor, rows: int, count: int, dtype: Any) -> Rows:
    # The pitch is an odd multiple of _SLACK, so that rows fall into different cache sets.
    dtype, pitch = np.dtype(dtype), (-(-count // _SLACK) + 1 | 1) * _SLACK
    nbytes = max(rows, 1) * pitch * dtype.itemsize
    whole = (
        host_view(nbytes, [])
        if processor.gpu is None
        else device_view(nbytes, processor.gpu, may_wait=True)
    )
    return Rows(whole, whole.address, dtype, rows, count, pitch)
