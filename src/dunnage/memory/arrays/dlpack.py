"""DLPack, in both directions."""

import ctypes
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..devices import sim
from ..devices.current_streams import LEGACY_STREAM
from ..devices.gpu import Gpu
from ..devices.registry import open_gpu
from .dtypes import EXTRA_TYPES, dtype_name, is_native, named_dtype
from .views import Library, View, c_strides

CPU, CUDA, CUDA_HOST, EXTENSION, CUDA_MANAGED = 1, 2, 3, 12, 13

_READ_ONLY, _COPIED = 1, 2
_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bool": (6, 8),
    **EXTRA_TYPES,
}
_NAMES = {code: name for name, code in _TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _Unversioned(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _capsule_function(name: str, result: Any) -> Any:
    prototype = ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)
    return prototype((f"PyCapsule_{name}", ctypes.pythonapi))


_is_valid = _capsule_function("IsValid", ctypes.c_int)
_get_pointer = _capsule_function("GetPointer", ctypes.c_void_p)
_set_name = _capsule_function("SetName", ctypes.c_int)

# A capsule keeps a pointer to its name, so these must never be freed.
_USED = {_Versioned: b"used_dltensor_versioned", _Unversioned: b"used_dltensor"}


def _contents(capsule: object) -> _Versioned | _Unversioned:
    if _is_valid(capsule, b"dltensor_versioned"):
        return _Versioned.from_address(_get_pointer(capsule, b"dltensor_versioned"))
    if _is_valid(capsule, b"dltensor"):
        return _Unversioned.from_address(_get_pointer(capsule, b"dltensor"))
    raise TypeError(f"__dlpack__ returned {capsule!r}, which is not an unused DLPack capsule")


class _Consumed:
    """A tensor taken out of its capsule. Its deleter runs once, when this object goes."""

    managed: _Versioned | _Unversioned | None = None

    def __init__(self, capsule: object) -> None:
        managed = _contents(capsule)
        _set_name(capsule, _USED[type(managed)])
        self.managed = managed

    def __del__(self, finalizing=sys.is_finalizing) -> None:  # type: ignore[no-untyped-def]
        if self.managed is not None and self.managed.deleter and not finalizing():
            self.managed.deleter(ctypes.addressof(self.managed))


class DlpackLibrary(Library):
    """A producer orders its work before a stream of ours each time that it exports."""

    demanding = True

    def streams(self) -> Iterable[tuple[Gpu, int]]:
        for view in self.views:
            if view.gpu is not None:
                _export(view.array, LEGACY_STREAM)
                yield view.gpu, LEGACY_STREAM

    def demanded_streams(self, gpu: Gpu, stream: int) -> Iterable[tuple[Gpu, int]]:
        for view in self.views:
            _export(view.array, stream if view.gpu is gpu else LEGACY_STREAM)
            if view.gpu is not None and view.gpu is not gpu:
                yield view.gpu, LEGACY_STREAM


def _export(array: Any, stream: int | None) -> tuple[object, bool]:
    """A capsule, and whether it is known not to hold a copy."""
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1), copy=False), True
    except (TypeError, BufferError, ValueError):
        try:
            return array.__dlpack__(stream=stream), False
        except BufferError as error:
            raise TypeError(f"this {type(array).__name__} cannot be exported: {error}") from error


def from_dlpack(array: Any, *, ready: bool = False) -> View:
    """A view of a DLPack producer. It is read-only unless the producer says that it is not.

    A `ready` array has no work queued on it, and never will have.
    """
    device_type = int(array.__dlpack_device__()[0])
    if device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED, EXTENSION):
        raise TypeError(f"DLPack device type {device_type} is neither the host nor an NVIDIA GPU")
    on_host = device_type in (CPU, CUDA_HOST)
    # -1 asks for no synchronisation, since each call does its own. JAX would mistake it for a
    # stream's handle.
    capsule, original = _export(array, None if on_host or ready else -1)
    consumed = _Consumed(capsule)
    managed = consumed.managed
    assert managed is not None
    readonly = True
    if isinstance(managed, _Versioned):
        if managed.major != 1:
            raise TypeError(f"DLPack {managed.major}.{managed.minor} is not supported")
        readonly = not original or bool(managed.flags & (_READ_ONLY | _COPIED))
    tensor = managed.tensor
    name = _NAMES.get((tensor.code, tensor.bits))
    if name is None or tensor.lanes != 1:
        raise TypeError(
            f"the DLPack type with code {tensor.code}, {tensor.bits} bits and {tensor.lanes} "
            "lane(s) is not supported"
        )
    dtype = named_dtype(name)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = c_strides(shape, dtype.itemsize)
    if tensor.strides and tensor.ndim:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    gpu = None
    if device_type == EXTENSION:
        gpu = open_gpu(tensor.device_id, simulated=True)
        if 0 not in shape and sim.locate(address) is None:
            raise TypeError("this array lies on a DLPack extension device that Dunnage cannot use")
    elif not on_host:
        gpu = open_gpu(tensor.device_id)
    library = None if on_host or ready else DlpackLibrary
    return View(array, address, shape, strides, dtype, readonly, gpu, library, consumed)


def to_dlpack(
    view: View,
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
    *,
    copied: bool = False,
) -> object:
    """A capsule that keeps the view's memory alive."""
    code = _TYPES.get(dtype_name(view.dtype))
    if code is None or not is_native(view.dtype):
        raise BufferError(f"DLPack has no type for {view.dtype}")
    # NumPy's capsules have a deleter in C, which is safe on any thread and at exit.
    carrier = np.dtype(np.complex128 if code[1] == 128 else f"u{code[1] // 8}")
    capsule = view.as_numpy().view(carrier).__dlpack__(max_version=max_version)
    managed = _contents(capsule)
    if copied and isinstance(managed, _Versioned):
        managed.flags |= _COPIED
    tensor = managed.tensor
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = code
    if 0 in view.shape:
        tensor.data = None
    return capsule
