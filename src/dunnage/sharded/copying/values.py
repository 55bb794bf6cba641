"""The right side of an assignment, cast and broadcast as NumPy does it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...layout import value_type
from ...memory import DeviceArray, Dtype, begin_write, check_castable, parse_device, rearranged
from ...packing import Transfer, asarray, in_place, is_array
from .keys import Key, as_slice
from .parts import Part


def as_array(x: Any, dtype: Dtype | None = None) -> Any:
    """NumPy's array or a DeviceArray. It is copied only to cast it."""
    if is_array(x):
        x = in_place(x)
        if dtype is None or value_type(x.dtype) == value_type(dtype):
            return x
        check_castable(x.dtype)
        if isinstance(x, DeviceArray):
            x = asarray(x, "cpu")
    if dtype is not None and getattr(x, "dtype", None) != dtype:
        check_castable(dtype)
    if isinstance(x, np.generic) and dtype is not None:
        # Only an assignment refuses a NaN for an integer, as it does for Python's numbers.
        one = np.empty((), dtype)
        one[()] = x
        return one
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
    begin_write(transfer.libraries)
    return in_place(out)


class Assigned:
    """A value that has been checked against a key."""

    def __init__(self, value: Any, key: Key, dtype: Dtype, ranks: int) -> None:
        self._key, self._dtype, self._copies = key, dtype, dict[str, Any]()
        # A value larger than a rank's share is cast part by part.
        large = (
            isinstance(value, np.ndarray)
            and ranks > 1
            and value.size * ranks > math.prod(key.shape)
        )
        value = as_array(value, None if large else dtype)
        shape = value.shape
        if key.scalar and shape:
            raise ValueError(f"cannot assign a value of shape {shape} to a single element")
        while len(shape) > len(key.shape) and shape[0] == 1:
            shape = shape[1:]
        if len(shape) > len(key.shape) or any(
            n not in (1, m) for n, m in zip(shape[::-1], key.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"cannot broadcast a value of shape {value.shape} to shape {key.shape}"
            )
        self.value = value.reshape(shape)
        try:
            self._plain = rearranged(self.value, self._broadcast)
        except ValueError:
            # The key has an index array of several axes, and the broadcast value cannot be
            # flattened over them without a copy.
            whole = rearranged(self.value, lambda array: np.broadcast_to(array, key.shape))
            self.value = asarray(whole, "cpu")
            self._plain = self._broadcast(self.value)

    def whole(self) -> Any:
        """The value in the shape of the key, and in the array's type."""
        value = as_array(self.value, self._dtype)
        return rearranged(value, lambda array: np.broadcast_to(array, self._key.shape))

    def _broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._key.plain(np.broadcast_to(array, self._key.shape))

    def part(self, device: str, places: Part) -> Part:
        """The value at some places of the key's plain shape, for a shard on a device."""
        if value_type(self.value.dtype) == value_type(self._dtype):
            return places._replace(array=self._on(device))
        check_castable(self.value.dtype, self._dtype)
        box = tuple(as_slice(p) if isinstance(p, range) else p for p in places.points)
        cast = self._plain[box].astype(self._dtype)
        return Part(cast, tuple(map(range, cast.shape)))

    def _on(self, device: str) -> Any:
        """The value in the key's plain shape. A small one goes to the GPU before broadcasting."""
        gpu = parse_device(device).gpu
        if gpu is None or 16 * self.value.size > math.prod(self._key.shape):
            return self._plain
        if gpu.name not in self._copies:
            try:
                self._copies[gpu.name] = rearranged(asarray(self.value, gpu.name), self._broadcast)
            except (ValueError, MemoryError):
                self._copies[gpu.name] = self._plain
        return self._copies[gpu.name]
