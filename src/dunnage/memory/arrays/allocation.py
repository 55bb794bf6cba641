"""New arrays, on any device."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from ..devices.errors import OutOfDeviceMemoryError
from ..devices.pools import PoolBlock
from ..devices.registry import Device, parse_device, pinning_gpu
from .device_array import PooledLibrary, mark_exported, value_dtype, wrap
from .dtypes import is_native
from .protocols import DtypeLike
from .views import Dtype, View, c_strides


def block_view(block: PoolBlock, shape: tuple[int, ...], dtype: Dtype) -> View:
    """A contiguous array at the start of a block."""
    strides = c_strides(shape, dtype.itemsize)
    if block.pool.kind == "pinned":
        return View(None, block.address, shape, strides, dtype, keep=block)
    return View(
        None, block.address, shape, strides, dtype, False, block.pool.gpu, PooledLibrary, block
    )


def empty_for(shape: tuple[int, ...], dtype: Dtype, device: str) -> Any:
    """A new array for values of `dtype`. On a GPU it is in native byte order, as libraries need."""
    _check_size(shape, dtype)
    place = parse_device(device)
    as_it_is = place.gpu is None or is_native(dtype)
    return _allocated(shape, dtype if as_it_is else dtype.newbyteorder("="), place)


def checked_shape(shape: int | Iterable[int], dtype: DtypeLike) -> tuple[tuple[int, ...], Dtype]:
    """The shape and the type of a new array."""
    dtype = value_dtype(dtype)
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    sizes, dtype = sizes + dtype.shape, dtype.base
    _check_size(sizes, dtype)
    return sizes, dtype


def _check_size(sizes: tuple[int, ...], dtype: Dtype) -> None:
    if not dtype.itemsize and dtype.kind in "SU":
        raise TypeError(f"the type {dtype} lacks a length; give one, as in {dtype.kind}8")
    if math.prod(sizes) * dtype.itemsize >= 1 << 63:
        raise ValueError(f"an array of shape {sizes} and type {dtype} is larger than any memory")


@overload
def empty(
    shape: int | Iterable[int], dtype: DtypeLike, device: Literal["cpu", "pinned"] = ...
) -> NDArray[Any]: ...
@overload
def empty(shape: int | Iterable[int], dtype: DtypeLike, device: str) -> Any: ...
def empty(shape: int | Iterable[int], dtype: DtypeLike, device: str = "cpu") -> Any:
    """A new array: NumPy's on "cpu" and "pinned", and a DeviceArray on a GPU.

    Args:
        shape: a size, or one for each axis.
        dtype: any fixed-size NumPy type.
        device: "cpu", "pinned", or a GPU such as "cuda:0", "cuda:local" or "sim:0".

    Raises:
        DeviceError: if the GPU is missing or full.

    >>> dn.empty((2, 3), "f4", "sim:0").nbytes
    24
    """
    return _allocated(*checked_shape(shape, dtype), parse_device(device))


def _allocated(sizes: tuple[int, ...], dtype: Dtype, device: Device) -> Any:
    name, kind, gpu = device
    if kind == "cpu":
        return np.empty(sizes, dtype)
    nbytes = math.prod(sizes) * dtype.itemsize
    if gpu is None:
        block = pinning_gpu().pinned_pool.take(nbytes, may_wait=True)
        return mark_exported(block_view(block, sizes, dtype)).as_numpy()
    if kind == "managed":
        # The driver would grant more, but paging it in and out can hang the GPU. It also
        # counts managed memory as free until it is touched.
        free = gpu.free_bytes() - gpu.managed_pool.live_bytes
        if nbytes > free:
            raise OutOfDeviceMemoryError(
                f"{name} has {max(free, 0):,} bytes free, and {nbytes:,} were asked for"
            )
    pool = gpu.managed_pool if kind == "managed" else gpu.pool
    return wrap(block_view(pool.take(nbytes, may_wait=True), sizes, dtype), name)
