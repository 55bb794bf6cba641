"""The array library that computes on a device, and a stand-in for CuPy on a simulated GPU."""

import importlib
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

import numpy as np

from ..devices.gpu import Gpu
from ..devices.registry import parse_device
from .device_array import DeviceArray, exported_view
from .foreign import view_readers
from .views import View


def array_module(device: str) -> Any:
    """The module to compute with on a device, so that one program serves them all.

    That is NumPy on the host, and CuPy on a GPU, which becomes this thread's current one. On a
    simulated GPU it is a NumPy whose arrays count as that GPU's, and which waits for no stream.

    Raises:
        ImportError: for a real GPU, if CuPy is not installed.

    >>> array_module("sim:0").arange(3).sum().item()
    3
    """
    gpu = parse_device(device).gpu
    if gpu is None:
        return np
    if gpu.simulated:
        return _SimulatedModule(np, _array_type(gpu))
    cupy = importlib.import_module("cupy")
    cupy.cuda.Device(gpu.ordinal).use()
    return cupy


class SimulatedArray(np.ndarray[Any, Any]):
    """Simulated GPUs use host memory, so each has its own subclass, which marks its arrays."""

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _seen_as(type(self), super().__array_function__(function, types, args, kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


@cache
def _array_type(gpu: Gpu) -> type[SimulatedArray]:
    def read(array: Any) -> View:
        view = view_readers[np.ndarray](array)
        view.gpu = gpu
        return view

    kind = type("SimulatedArray", (SimulatedArray,), {})
    view_readers[kind] = read
    return kind


def _seen_as(kind: type[SimulatedArray], result: Any) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_seen_as(kind, each) for each in result)
    return result.view(kind) if isinstance(result, np.ndarray) else result


def _readable(value: Any) -> Any:
    if not isinstance(value, DeviceArray) or not value.device.startswith("sim"):
        return value
    view = exported_view(value)
    assert view.gpu is not None
    view.gpu.synchronize(None)
    return view.as_numpy()


class _SimulatedModule:
    def __init__(self, module: ModuleType, kind: type[SimulatedArray]) -> None:
        self._module, self._kind = module, kind

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, ModuleType):
            return _SimulatedModule(value, self._kind)
        plain = not callable(value) or isinstance(value, (type, np.ufunc))
        return value if plain else self._converting(value)

    def _converting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return _seen_as(self._kind, function(*map(_readable, args), **kwargs))

        return call
