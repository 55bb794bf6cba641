"""Plain bytes for Dunnage's own use."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..devices.gpu import Gpu
from ..devices.host_pool import new_host_array
from .allocation import block_view
from .device_array import wrap
from .views import View

_BYTE = np.dtype(np.uint8)
_LINE = 64


def device_view(nbytes: int, gpu: Gpu, *, may_wait: bool = False) -> View:
    return block_view(gpu.pool.take(nbytes, may_wait=may_wait), (nbytes,), _BYTE)


def new_bytes(nbytes: int, gpu: Gpu | None, *, may_wait: bool) -> Any:
    """A new array of bytes, on a GPU or on the host."""
    if gpu is None:
        return np.empty(nbytes, _BYTE)
    return wrap(device_view(nbytes, gpu, may_wait=may_wait), gpu.name)


def host_view(nbytes: int, views: Iterable[View], gpu: Gpu | None = None) -> View:
    """New host bytes, which are pinned if `gpu` or the GPU of any of the views must use them."""
    gpus = [user for user in (gpu, *(view.gpu for view in views)) if user is not None]
    if gpus:
        # A simulated GPU can use a real one's pinned memory, but not the other way round.
        pool = min(gpus, key=lambda user: user.simulated).pinned_pool
        return block_view(pool.take(nbytes), (nbytes,), _BYTE)
    whole = new_host_array((nbytes + _LINE,), _BYTE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(whole))  # type: ignore[arg-type]
    return View(whole, address + -address % _LINE, (nbytes,), (1,), _BYTE)


def bytes_in(buffer: View, start: int, nbytes: int) -> View:
    """Part of a buffer of bytes."""
    if not 0 <= start <= start + nbytes <= buffer.shape[0]:
        raise ValueError(
            f"{nbytes:,} bytes at {start:,} lie outside a buffer of {buffer.shape[0]:,}"
        )
    place = (buffer.address + start, (nbytes,), (1,), _BYTE)
    return View(buffer.array, *place, False, buffer.gpu, buffer.library, buffer.keep)
