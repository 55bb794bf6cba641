"""Host and GPU memory that another process on this node can map."""

import ctypes
import mmap
import os
import secrets
import struct
import weakref
from collections.abc import Callable
from typing import Self

import numpy as np

from ..devices.cuda import CudaGpu
from ..devices.errors import DeviceError
from ..devices.gpu import Gpu
from .views import View

# The kind of memory, its size, and what identifies it.
_HANDLE = struct.Struct("=cQ16s64s")
_FILE = struct.Struct("=qq")
_HOST, _SIMULATED, _CUDA = b"h", b"s", b"c"

# The driver puts smaller allocations together, and a handle would expose them all.
_CUDA_UNIT = 2 << 20
_CLOSE_ON_EXEC = _MAY_MOVE = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class _Owner:
    """Views hold this, and the memory goes when it does."""


class SharedBytes:
    """A buffer that one process creates, and another opens by its handle.

    After `close`, the creator's handle need not open any more, and the opener must not read.
    """

    def __init__(
        self, address: int, size: int, gpu: Gpu | None, owner: object, handle: bytes
    ) -> None:
        self.size, self.handle = size, handle
        self.view = View(None, address, (size,), (1,), np.dtype(np.uint8), gpu=gpu, keep=owner)
        self.close: Callable[[], object] = lambda: None
        self._descriptor = -1

    @classmethod
    def create(cls, size: int, gpu: Gpu | None) -> Self:
        """Raises OSError or DeviceError where memory cannot be shared."""
        owner = _Owner()
        if isinstance(gpu, CudaGpu):
            address = gpu.allocate("device", -(-size // _CUDA_UNIT) * _CUDA_UNIT)
            weakref.finalize(
                owner, _unless_inherited, gpu, "free", "device", address
            ).atexit = False
            handle = _HANDLE.pack(_CUDA, size, gpu.uuid(), gpu.ipc_handle(address))
            return cls(address, size, gpu, owner, handle)
        # An anonymous file needs no cleaning up, however the processes end.
        token = secrets.token_bytes(16)
        descriptor = _anonymous_file(f"dunnage-{token.hex()}")
        withdraw = weakref.finalize(owner, os.close, descriptor)
        os.posix_fallocate(descriptor, 0, size)
        place = _FILE.pack(os.getpid(), descriptor)
        handle = _HANDLE.pack(_HOST if gpu is None else _SIMULATED, size, token, place)
        self = cls(_map(descriptor, size, owner), size, gpu, owner, handle)
        self.close, self._descriptor = withdraw, descriptor
        return self

    @classmethod
    def open(cls, handle: bytes, gpu: Gpu | None) -> Self:
        """Map another process's buffer. It may lie on another GPU, if this one can reach that."""
        kind, size, _, place = _HANDLE.unpack_from(handle)
        owner = _Owner()
        if kind != (_HOST if gpu is None else _SIMULATED if gpu.simulated else _CUDA):
            raise DeviceError("the two ranks' GPUs are of different kinds")
        if isinstance(gpu, CudaGpu):
            address = gpu.ipc_open(place)
            self = cls(address, size, gpu, owner, handle)
            self.close = closing = weakref.finalize(
                owner, _unless_inherited, gpu, "ipc_close", address
            )
            closing.atexit = False
            return self
        with open(_path(handle), "r+b") as file:
            return cls(_map(file.fileno(), size, owner), size, gpu, owner, handle)

    def grow(self, size: int) -> None:
        """Map more of host memory, which its creator will `reserve`. Old addresses stay valid."""
        _libc.mremap.restype, old = ctypes.c_ssize_t, self.view
        place = map(ctypes.c_size_t, (old.address, 0, size))
        address = _owned(_libc.mremap(*place, _MAY_MOVE), size, old.keep)
        self.size, self.view = size, View(None, address, (size,), (1,), old.dtype, keep=old.keep)

    def reserve(self, start: int, size: int) -> None:
        """Allocate the pages now. Running out of them at the first write would kill the process."""
        os.posix_fallocate(self._descriptor, start, size)

    def discard(self, start: int, size: int) -> None:
        """Give whole pages back to the system."""
        _libc.madvise(*map(ctypes.c_size_t, (self.view.address + start, size)), mmap.MADV_REMOVE)


def _path(handle: bytes) -> str:
    _, _, identity, place = _HANDLE.unpack_from(handle)
    path = "/proc/{}/fd/{}".format(*_FILE.unpack_from(place))
    # In another container, the same number may be another process's.
    if identity.hex() not in os.readlink(path):
        raise OSError("the other rank's memory is not visible here")
    return path


def _anonymous_file(name: str) -> int:
    # Conda's Python has no os.memfd_create, though the C library under it has the function.
    if not hasattr(_libc, "memfd_create"):
        raise OSError("this system has no anonymous shared files")
    descriptor: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "could not create shared memory")
    return descriptor


def _map(descriptor: int, size: int, owner: _Owner) -> int:
    # Python's mmap would keep a descriptor open for each mapping, and a halo has many.
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE
    address: int = _libc.mmap(
        None, ctypes.c_size_t(size), access, flags, descriptor, ctypes.c_long(0)
    )
    return _owned(address, size, owner)


def _owned(address: int, size: int, owner: object) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), "could not map shared memory")
    weakref.finalize(
        owner, _libc.munmap, ctypes.c_void_p(address), ctypes.c_size_t(size)
    ).atexit = False
    return address


def _unless_inherited(gpu: CudaGpu, method: str, *arguments: object) -> None:
    if not gpu.inherited:
        getattr(gpu, method)(*arguments)
