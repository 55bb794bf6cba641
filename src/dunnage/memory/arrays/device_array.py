"""Dunnage's own arrays."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from traceback import walk_stack
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from ..devices.current_streams import LEGACY_STREAM, current_streams
from ..devices.gpu import Gpu
from ..devices.pools import PoolBlock
from ..devices.streams import stream_handle
from . import dlpack
from .dtypes import is_native, named_dtype
from .foreign import view_of, view_readers
from .ordering import follow_libraries
from .protocols import DtypeLike, Index
from .views import Dtype, Library, View, libraries_of

_JAX_ALIGNMENT = 16


class PooledLibrary(Library):
    """Dunnage's own arrays follow the default stream, and whatever Dunnage queued on them."""

    def blocks(self) -> Iterable[PoolBlock]:
        return [view.keep for view in self.views]

    def streams(self) -> Iterable[tuple[Gpu, int | None]]:
        kinds = {(v.keep.pool.gpu, v.keep.on_hidden_stream, v.keep.exported) for v in self.views}
        for gpu, hidden, exported in kinds:
            yield gpu, LEGACY_STREAM
            if hidden:
                yield gpu, None
            elif exported and not gpu.simulated:
                # Another library has this memory too, and may have queued work on it.
                yield from ((gpu, stream) for stream in current_streams(gpu.ordinal))


class _Memory:
    """What an array and its views share. Closing any of them empties it."""

    __slots__ = ("device", "whole")

    def __init__(self, whole: View, device: str) -> None:
        self.whole: View | None = whole
        self.device = device


class DeviceArray:
    """An array in a GPU's memory, made by `empty`, `asarray` or `pack`.

    It does no arithmetic. CuPy, PyTorch and JAX take it with no copy, through DLPack.

    >>> u = dn.asarray(np.arange(6), "sim:0").reshape(2, 3)
    >>> dn.asarray(u.T[1], "cpu").tolist()
    [1, 4]
    """

    __slots__ = ("__weakref__", "_exported", "_geometry", "_memory")

    _memory: _Memory
    # Address, shape, strides and dtype.
    _geometry: tuple[int, tuple[int, ...], tuple[int, ...], Dtype]
    _exported: View | None

    def __init__(self) -> None:
        raise TypeError("a DeviceArray comes from dunnage.empty, dunnage.asarray or dunnage.pack")

    @classmethod
    def _over(cls, memory: _Memory, view: View) -> Self:
        self = object.__new__(cls)
        self._memory, self._exported = memory, None
        self._geometry = (view.address, view.shape, view.strides, view.dtype)
        return self

    def _view(self) -> View:
        whole = self._memory.whole
        if whole is None:
            raise ValueError("this DeviceArray has been closed")
        library = whole.library
        if library is not PooledLibrary and library is not None and library([whole]).left_memory():
            raise ValueError("the array under this DeviceArray has been resized or moved")
        return View(whole.array, *self._geometry, whole.readonly, whole.gpu, library, whole.keep)

    def _stand_in(self) -> NDArray[Any]:
        """A NumPy array that works out shapes and strides for us. It must never be read."""
        self._view()
        return View(None, *self._geometry).as_numpy()

    def _derived(self, stand_in: NDArray[Any]) -> Self:
        address = stand_in.__array_interface__["data"][0]
        view = View(None, address, stand_in.shape, stand_in.strides, stand_in.dtype)
        return self._over(self._memory, view)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._geometry[1]

    @property
    def strides(self) -> tuple[int, ...]:
        """The steps along each axis, in bytes."""
        return self._geometry[2]

    @property
    def dtype(self) -> Dtype:
        """The type of its values."""
        return self._geometry[3]

    @property
    def device(self) -> str:
        """Where it lies, such as "cuda:0"."""
        return self._memory.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its values take."""
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self._derived(self._stand_in().T)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d DeviceArray has no length")
        return self.shape[0]

    def __getitem__(self, key: Index | str) -> Self:
        """A view: by integers, slices, None and Ellipsis, or by a field's name. No index lists."""
        if isinstance(key, str):
            return self._derived(self._stand_in()[key])
        parts = [_basic_index(part) for part in (key if isinstance(key, tuple) else (key,))]
        if not any(part is Ellipsis for part in parts):
            parts.append(Ellipsis)  # So that NumPy gives a 0-d view, and does not read a value.
        return self._derived(self._stand_in()[tuple(parts)])

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """A view with another shape. Raises ValueError where that would need a copy."""
        wanted: Any = shape[0] if len(shape) == 1 else shape
        return self._derived(self._stand_in().reshape(wanted, copy=False))

    def view(self, dtype: DtypeLike) -> Self:
        """The same bytes as another type."""
        return self._derived(self._stand_in().view(value_dtype(dtype)))

    def close(self) -> None:
        """Let go of the memory, for this array and all its views.

        It is freed once no plan, queued move or other library holds it.
        """
        whole, self._memory.whole = self._memory.whole, None
        if whole is not None and whole.gpu is not None and not whole.gpu.inherited:
            whole.gpu.tickets.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = ", closed" if self._memory.whole is None else ""
        return (
            f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r}{closed})"
        )

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(f"this array is on {self.device}; dunnage.asarray(x, 'cpu') copies it here")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"this array is on {self.device}; pickle dunnage.asarray(x, 'cpu') instead")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        view = self._view()
        if not is_native(view.dtype):
            raise TypeError(f"GPU libraries misread {view.dtype}; copy it to native byte order")
        # PyTorch ignores the interface's stream, so the work is finished before we answer.
        follow_libraries(libraries_of([view]), None, lending=True)
        # The consumer holds only this object, which must then outlast close().
        self._exported = mark_exported(view)
        return {
            "version": 3,
            "shape": view.shape,
            "typestr": view.dtype.str,
            "descr": view.dtype.descr,
            "data": (view.address if self.size else 0, view.readonly),
            "strides": None if view.contiguous_bytes() is not None else view.strides,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._view().gpu
        assert gpu is not None
        if gpu.simulated:
            return dlpack.EXTENSION, gpu.ordinal
        # Managed memory too: it serves as a GPU's own, and PyTorch and JAX take no other kind.
        return dlpack.CUDA, gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        view, device = self._view(), self.__dlpack_device__()
        assert view.gpu is not None
        wanted = device if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if self.device.startswith("managed"):
            managed = (dlpack.CUDA_MANAGED, device[1])
            # A consumer that names no stream, such as NumPy, may want to read it on the host.
            if wanted == managed or (stream is None and dl_device is None):
                wanted = device = managed
        if wanted not in (device, (dlpack.CPU, 0)) or (wanted != device and copy is False):
            raise BufferError(
                f"an array on {self.device} can be exported there, or copied to the host"
            )
        if copy or wanted != device or (_is_called_by_jax() and _jax_needs_a_copy(view, copy)):
            return dlpack.to_dlpack(
                _copied(view, wanted != device), wanted, max_version, copied=True
            )
        capsule = dlpack.to_dlpack(mark_exported(view), device, max_version)
        libraries = libraries_of([view])
        if device[0] == dlpack.CUDA_MANAGED and stream is None:
            follow_libraries(libraries, None, lending=True)
        elif stream != -1:
            consumer = stream_handle(stream or LEGACY_STREAM, view.gpu)
            behind = follow_libraries(libraries, view.gpu, lending=True)
            if not view.gpu.capturing(behind):
                view.gpu.order(consumer, behind)
        if isinstance(view.keep, PoolBlock) and not _can_follow(view.gpu, stream):
            view.keep.on_hidden_stream = True
        return capsule


view_readers[DeviceArray] = DeviceArray._view


def _can_follow(gpu: Gpu, stream: int | None) -> bool:
    """Whether a consumer works on a stream that later calls can find, as CuPy and PyTorch do.

    JAX names a stream of its own, and works on others. A wrapper may leave the stream out.
    """
    if stream is None or stream == -1:
        return "jax" not in sys.modules
    known = {LEGACY_STREAM} if gpu.simulated else current_streams(gpu.ordinal)
    return (stream or LEGACY_STREAM) in known


def _is_called_by_jax() -> bool:
    """DLPack gives a consumer no way to state its needs, and JAX refuses some layouts."""
    frames = walk_stack(sys._getframe()) if "jax" in sys.modules else ()
    return any(frame.f_globals.get("__name__") == "jax._src.dlpack" for frame, _ in frames)


def _jax_needs_a_copy(view: View, copy: bool | None) -> bool:
    """JAX takes only arrays without gaps, at an aligned address."""
    order = sorted(zip(view.strides, view.shape, strict=True), reverse=True)
    strides, shape = (tuple(axis[n] for axis in order) for n in (0, 1))
    if View(None, 0, shape, strides, view.dtype).contiguous_bytes() is None:
        raise BufferError(
            f"JAX cannot take an array of shape {view.shape} with the strides {view.strides}; "
            "dunnage.asarray(x, x.device) makes a contiguous copy"
        )
    misaligned = bool(view.address % _JAX_ALIGNMENT) and 0 not in view.shape
    if misaligned and copy is False:
        raise BufferError(f"JAX needs a copy of an array not aligned to {_JAX_ALIGNMENT} bytes")
    return misaligned


def _copied(view: View, to_host: bool) -> View:
    """A finished copy of the bytes that a view on a GPU spans, with the same strides."""
    gpu, (low, high) = view.gpu, view.bounds()
    assert gpu is not None
    keep: Any = np.empty(high - low, np.uint8) if to_host else gpu.pool.take(high - low)
    start, stream = (
        keep.ctypes.data if to_host else keep.address,
        follow_libraries(libraries_of([view]), gpu),
    )
    gpu.finish([gpu.prepare_copy(start, low, high - low)] if low < high else [], stream)
    return mark_exported(
        View(None, start + view.address - low, view.shape, view.strides, view.dtype, keep=keep)
    )


def mark_exported(view: View) -> View:
    if isinstance(view.keep, PoolBlock):
        view.keep.exported = True
    return view


def exported_view(array: object) -> View:
    """The view of an array whose address is being handed to code that we do not know."""
    return mark_exported(view_of(array))


def rearranged(array: Any, function: Callable[[NDArray[Any]], NDArray[Any]]) -> Any:
    """A view of a NumPy array or a DeviceArray. `function` makes it, and must read no value."""
    if isinstance(array, DeviceArray):
        return array._derived(function(array._stand_in()))
    return function(array)


def _basic_index(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, (int, np.integer)) and not isinstance(part, bool):
        return int(part)
    raise TypeError(
        f"a DeviceArray takes integers, slices, None and Ellipsis, not {type(part).__name__}; "
        "dunnage.take selects by an index list"
    )


def value_dtype(dtype: Any) -> Dtype:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    result = named_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    if result.hasobject or result.kind == "T":
        raise TypeError(f"{result} holds references to Python objects or strings, not values")
    return result


def wrap(view: View, device: str) -> DeviceArray:
    """A DeviceArray over a view that lies on a GPU."""
    return DeviceArray._over(_Memory(view, device), view)
