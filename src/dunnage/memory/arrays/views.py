"""A view: all that Dunnage knows about an array of any library."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..devices.gpu import Gpu
from ..devices.pools import PoolBlock

Dtype = np.dtype[Any]


class View:
    """An array's place in memory. It keeps that memory alive."""

    __slots__ = (
        "address",
        "array",
        "dtype",
        "gpu",
        "keep",
        "library",
        "readonly",
        "shape",
        "strides",
    )

    def __init__(
        self,
        array: Any,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: Dtype,
        readonly: bool = False,
        gpu: Gpu | None = None,
        library: "type[Library] | None" = None,
        keep: Any = None,
    ) -> None:
        self.array = array
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.readonly = readonly
        self.gpu = gpu
        self.library = library
        # Whatever else holds the memory, or what the library must know of it.
        self.keep = keep

    def bare(self) -> "View":
        """The same place, with none of its library's rules."""
        place = (self.address, self.shape, self.strides, self.dtype)
        return View(None, *place, gpu=self.gpu, keep=self)

    def bounds(self) -> tuple[int, int]:
        """The address of the first byte, and one past the last."""
        low, high = _byte_range(self.shape, self.strides, self.dtype.itemsize)
        return self.address + low, self.address + high

    def contiguous_bytes(self) -> int | None:
        """The array's size, if it is contiguous in C order."""
        size = self.dtype.itemsize
        if self.strides == (size,):
            return self.shape[0] * size
        for count, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if stride != size and count != 1:
                return 0 if 0 in self.shape else None
            size *= count
        return size

    def as_numpy(self) -> NDArray[Any]:
        """A NumPy array over the same addresses. On a GPU it is good for geometry only."""
        interface = {
            "version": 3,
            "typestr": f"|V{self.dtype.itemsize}",
            # NumPy 2.1.0 crashes without this.
            "descr": [("", f"|V{self.dtype.itemsize}")],
            # NumPy takes address 0, which empty arrays may have, for no address at all.
            "data": (self.address or 1, self.readonly),
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, view=self)).view(
            self.dtype
        )


@lru_cache(maxsize=1024)
def _byte_range(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    reach = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + itemsize


@lru_cache(maxsize=1024)
def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for count in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(int(count), 1)
    return tuple(reversed(strides))


class Library:
    """The rules of one array library, applied to the views that a call or a plan has from it."""

    # Whether a call on a given stream needs none of the rules.
    idle_on_stream = False
    # Whether `demanded_streams` may give any.
    demanding = False

    def __init__(self, views: list[View]) -> None:
        self.views = views

    def streams(self) -> Iterable[tuple[Gpu, int | None]]:
        """The streams whose queued work a call without a stream must follow. None is all."""
        return ()

    def demanded_streams(self, gpu: Gpu, stream: int) -> Iterable[tuple[Gpu, int]]:
        """The streams that even a call on this given stream must follow."""
        return ()

    def blocks(self) -> Iterable[PoolBlock]:
        """The pooled memory under these views."""
        return ()

    def moved(self) -> bool:
        """Whether an array is no longer as its view describes it."""
        return False

    def left_memory(self) -> bool:
        """Whether the memory that a view describes is no longer its array's."""
        return self.moved()

    def watch(self) -> tuple[list[int], Callable[[], object] | None]:
        """Addresses of words to compare, and a function to call, to tell if an array has moved."""
        return [], None

    def lend(self) -> None:
        """Prepare the views to be handed out as NumPy arrays, which are never checked again."""

    def _check_write(self) -> None:
        """Raise ValueError if the library forbids writing now."""

    def _begin_write(self) -> None:
        """`_check_write`, and then tell the library that the arrays change."""


def check_write(libraries: Iterable[Library]) -> None:
    """Raise now if `begin_write` would, for a call that has more to do before it writes."""
    for library in libraries:
        library._check_write()


def begin_write(libraries: Sequence[Library]) -> None:
    """Call this before every write into a library's arrays.

    The library is told first, so that neither an error nor Ctrl-C can hide a write from it.
    """
    if len(libraries) > 1:
        check_write(libraries)
    for library in libraries:
        library._begin_write()


def libraries_of(views: Iterable[View]) -> list[Library]:
    groups: dict[type[Library], list[View]] = {}
    for view in views:
        if view.library is not None:
            groups.setdefault(view.library, []).append(view)
    return [library(group) for library, group in groups.items()]
