"""New arrays of another array's library, device and type."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..devices.host_pool import LEAST_BYTES, new_host_array
from .allocation import empty
from .array_module import SimulatedArray
from .device_array import DeviceArray
from .foreign import is_instance
from .views import View


class ArrayFactory(NamedTuple):
    """`new` makes an array to fill. `finish`, if given, converts that to the library's type."""

    new: Callable[[], Any]
    finish: Callable[[Any], Any] | None = None


# For the array types of higher layers. Each takes an array and a shape, and returns a function that
# makes a new array.
array_makers: dict[type, Callable[[Any, tuple[int, ...]], Callable[[], Any]]] = {}


def maker_like(array: Any, view: View, shape: tuple[int, ...]) -> ArrayFactory:
    """For an array of any other library, the new ones are NumPy's or DeviceArrays."""
    if type(array) in array_makers:
        return ArrayFactory(array_makers[type(array)](array, shape))
    if is_instance(array, "torch", "Tensor"):
        torch = sys.modules["torch"]
        return ArrayFactory(partial(torch.empty, shape, dtype=array.dtype, device=array.device))
    if is_instance(array, "cupy", "ndarray"):
        return ArrayFactory(partial(_new_cupy, shape, array.dtype, array.device.id))
    if isinstance(array, SimulatedArray):
        return ArrayFactory(partial(type(array), shape, view.dtype))
    if view.gpu is None:
        large = math.prod(shape) * view.dtype.itemsize >= LEAST_BYTES
        new: Any = partial(new_host_array if large else np.empty, shape, view.dtype)
    else:
        name = array.device if isinstance(array, DeviceArray) else view.gpu.name
        new = partial(empty, shape, view.dtype, name)
    if not is_instance(array, "jax", "Array"):
        return ArrayFactory(new)
    jax, (device,) = sys.modules["jax"], array.devices()
    return ArrayFactory(
        new, jax.numpy.from_dlpack if view.gpu else partial(jax.device_put, device=device)
    )


def _new_cupy(shape: tuple[int, ...], dtype: object, ordinal: int) -> Any:
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(ordinal):
        return cupy.empty(shape, dtype)
