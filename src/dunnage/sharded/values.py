"""The right side of an assignment, cast and broadcast as NumPy does it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layout import value_type
from ..memory import DeviceArray, Dtype, parse_device, rearranged
from ..packing import Transfer, asarray, in_place
from .keys import Key

_ARRAY_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")


def as_array(x: Any, dtype: Dtype | None = None) -> Any:
    """NumPy's array or a DeviceArray. It is copied only to cast it."""
    if isinstance(x, np.ndarray) or any(hasattr(x, name) for name in _ARRAY_PROTOCOLS):
        x = in_place(x)
        if dtype is None or value_type(x.dtype) == value_type(dtype):
            return x
        if isinstance(x, DeviceArray):
            x = asarray(x, "cpu")
    return np.asarray(x, dtype)


def checked_out(out: Any, shape: tuple[int, ...], dtype: Dtype) -> Any:
    """An array that is about to receive a gather, as NumPy's or as a DeviceArray."""
    transfer = Transfer([out], "native")
    view = transfer.views[0]
    if view.shape != shape:
        raise ValueError(f"out has shape {view.shape}, but the array has shape {shape}")
    if value_type(view.dtype) != value_type(dtype):
        raise TypeError(f"out holds {view.dtype}, but the array holds {dtype}")
    transfer.check_writable()
    for library in transfer.libraries:
        library.check_writable()
        library.note_written()
    return in_place(out)


class Assigned:
    """A value that has been checked against a key."""

    def __init__(self, value: Any, key: Key, dtype: Dtype) -> None:
        self._key, self._copies = key, dict[str, Any]()
        value = as_array(value, dtype)
        shape = value.shape
        while len(shape) > len(key.shape) and shape[0] == 1:
            shape = shape[1:]
        if len(shape) > len(key.shape) or any(
            n not in (1, m) for n, m in zip(shape[::-1], key.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"cannot broadcast a value of shape {value.shape} to shape {key.shape}"
            )
        self._value = value.reshape(shape)
        try:
            self._plain = rearranged(self._value, self._broadcast)
        except ValueError:
            # An index array of several axes, along which no one stride steps through the value.
            whole = rearranged(self._value, lambda array: np.broadcast_to(array, key.shape))
            self._value = asarray(whole, "cpu")
            self._plain = self._broadcast(self._value)

    def _broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._key.plain(np.broadcast_to(array, self._key.shape))

    def on(self, device: str) -> Any:
        """The value in the key's plain shape. A small one crosses to a GPU before it spreads."""
        gpu = parse_device(device).gpu
        if gpu is None or 16 * self._value.size > math.prod(self._key.shape):
            return self._plain
        if gpu.name not in self._copies:
            try:
                self._copies[gpu.name] = rearranged(asarray(self._value, gpu.name), self._broadcast)
            except (ValueError, MemoryError):
                self._copies[gpu.name] = self._plain
        return self._copies[gpu.name]
