"""Taking any library's array as a view, without copying it."""

import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..devices.current_streams import LEGACY_STREAM, cupy_stream
from ..devices.gpu import Gpu
from ..devices.registry import gpu_at, open_gpu
from .dlpack import from_dlpack
from .pytorch import from_torch
from .structs import NumpyStruct, word_at
from .views import Library, View, c_strides

_DATA = NumpyStruct.DATA


def _from_numpy(array: Any) -> View:
    address = word_at(id(array) + _DATA) if NumpyStruct.known else array.ctypes.data
    return View(array, address, array.shape, array.strides, array.dtype, not array.flags.writeable)


def _from_scalar(scalar: Any) -> View:
    array = np.array(scalar)
    array.flags.writeable = False
    return _from_numpy(array)


def _from_masked(array: Any) -> View:
    raise TypeError("a masked array's mask would be lost; pass its .data and .mask, or .filled()")


def forbid_resize(view: View) -> object:
    """While the result lives, NumPy refuses to resize the view's memory, even without refcheck."""
    array = view.array
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return weakref.ref(array) if isinstance(array, np.ndarray) else None


class CupyLibrary(Library):
    idle_on_stream = True

    def __init__(self, views: list[View]) -> None:
        super().__init__(views)
        self._gpus = {view.gpu for view in views if view.gpu is not None}

    def streams(self) -> Iterable[tuple[Gpu, int]]:
        return [(gpu, cupy_stream(gpu.ordinal)) for gpu in self._gpus]


def _from_cupy(array: Any) -> View:
    data = array.data
    gpu = open_gpu(data.device_id)
    return View(array, data.ptr, array.shape, array.strides, array.dtype, False, gpu, CupyLibrary)


def _from_jax(array: Any) -> View:
    try:
        # A JAX array never changes, so this one wait orders all later reads.
        view = from_dlpack(array.block_until_ready(), ready=True)
    except (RuntimeError, AttributeError, BufferError) as error:
        raise TypeError(f"this JAX array is deleted, traced or sharded: {error}") from error
    view.readonly = True
    return view


class InterfaceLibrary(Library):
    """The CUDA array interface names a stream to follow, and may name another one next time."""

    demanding = True

    def demanded_streams(self, gpu: Gpu, stream: int) -> Iterable[tuple[Gpu, int]]:
        return self._named_streams()

    def _named_streams(self) -> Iterable[tuple[Gpu, int]]:
        for view in self.views:
            stream = _interface_stream(view.array.__cuda_array_interface__)
            if stream is not None and view.gpu is not None:
                yield view.gpu, stream

    def streams(self) -> Iterable[tuple[Gpu, int]]:
        yield from self._named_streams()
        for view in self.views:
            # Before version 3 nothing is said about streams, and libraries use the default one.
            if view.array.__cuda_array_interface__.get("version", 0) < 3 and view.gpu is not None:
                yield view.gpu, LEGACY_STREAM

    def watch(self) -> tuple[list[int], Callable[[], object] | None]:
        return [], self.moved

    def moved(self) -> bool:
        return any(
            _geometry(view.array.__cuda_array_interface__) != view.keep for view in self.views
        )


def _interface_stream(interface: dict[str, Any]) -> int | None:
    stream = interface.get("stream")
    if stream == 0:
        raise ValueError("__cuda_array_interface__ names stream 0, which the protocol forbids")
    return None if stream is None else operator.index(stream)


def _geometry(interface: dict[str, Any]) -> object:
    strides = tuple(interface.get("strides") or ())
    return tuple(interface["data"]), tuple(interface["shape"]), strides, interface["typestr"]


def _from_cuda_interface(array: Any) -> View:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a masked GPU array's mask would be lost; pass its data and its mask")
    _interface_stream(interface)
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and interface.get("descr", [("", "")])[0][0:2] != ("", dtype.str):
        dtype = np.lib.format.descr_to_dtype(interface.get("descr") or dtype.str)
    # NumPy's integers would wrap in the sums of addresses.
    shape = tuple(map(operator.index, interface["shape"]))
    given = interface.get("strides")
    strides = tuple(map(operator.index, given)) if given else c_strides(shape, dtype.itemsize)
    if min(shape, default=0) < 0 or len(strides) != len(shape):
        raise ValueError(f"__cuda_array_interface__ has shape {shape} and strides {strides}")
    address, readonly = interface["data"]
    view = View(array, operator.index(address or 0), shape, strides, dtype, bool(readonly))
    view.library, view.keep = InterfaceLibrary, _geometry(interface)
    low, high = view.bounds()
    if low < high:
        view.gpu = gpu_at(low)
        if view.gpu is None or gpu_at(high - 1) is not view.gpu:
            raise ValueError(f"the GPU array at {low:#x} does not lie in the memory of any one GPU")
    return view


def _from_anything(array: Any) -> View:
    if hasattr(array, "__cuda_array_interface__"):
        return _from_cuda_interface(array)
    if hasattr(array, "__array_interface__") or hasattr(array, "__array_struct__"):
        return _from_numpy(np.asarray(array))
    try:
        buffer = memoryview(array)
    except TypeError:
        if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
            return from_dlpack(array)
        raise TypeError(
            f"{type(array).__name__} is not an array: it offers no buffer, array interface, DLPack "
            "or CUDA array interface. Pass several arrays as *arrays; np.asarray copies "
            "numbers or a table into a new one"
        ) from None
    # The memoryview stops a bytearray from being resized, and a memory map from being closed.
    return _from_numpy(np.asarray(buffer))


Reader = Callable[[Any], View]

view_readers: dict[type, Reader] = {np.ndarray: _from_numpy, View: lambda view: view}


def is_instance(array: object, module: str, name: str) -> bool:
    """`isinstance`, without importing the class's library."""
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def _reader_for(array: object) -> Reader:
    known: list[tuple[str, str, Reader]] = [
        ("numpy.ma", "MaskedArray", _from_masked),
        ("numpy", "ndarray", _from_numpy),
        ("numpy", "generic", _from_scalar),
        ("cupy", "ndarray", _from_cupy),
        ("torch", "Tensor", from_torch),
        ("jax", "Array", _from_jax),
    ]
    for module, name, reader in known:
        if is_instance(array, module, name):
            return reader
    return _from_anything


def view_of(array: object) -> View:
    """The view of any supported array."""
    reader = view_readers.get(type(array))
    if reader is None:
        reader = _reader_for(array)
        if reader is not _from_anything:
            view_readers[type(array)] = reader
    return reader(array)
