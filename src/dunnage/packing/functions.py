"""The calls that need no plan."""

from __future__ import annotations

import typing
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..layout import Datatype, check_datarep, dtype_layout, integers
from ..memory import (
    Array,
    ArrayT,
    DeviceArray,
    DtypeLike,
    Gpu,
    StreamLike,
    View,
    empty_for,
    follow_libraries,
    is_native,
    is_pinned,
    libraries_of,
    new_bytes,
    parse_device,
    pinning_gpu,
    stream_gpu,
    stream_handle,
    view_of,
    wrap,
)
from .calls.binding import Binding, main_gpu, run_cached
from .calls.cache import recall, remember
from .calls.structure import identify
from .copies import Copies
from .selections.base import Selectable, Selection, Taken, contents, view_under
from .selections.casts import Cast
from .transfers import Transfer

# The names under which these calls are remembered.
_PACK, _UNPACK, _COPY, _FRESH, _NATIVE = "pack", "unpack", "copy", "fresh", "native"
_BYTE = np.dtype(np.uint8)


@overload
def pack(
    *selections: Selectable, out: ArrayT, datarep: str = ..., stream: StreamLike = ...
) -> ArrayT: ...
@overload
def pack(
    *selections: NDArray[Any], out: None = ..., datarep: str = ..., stream: StreamLike = ...
) -> NDArray[np.uint8]: ...
@overload
def pack(
    *selections: Selectable, out: Array | None = ..., datarep: str = ..., stream: StreamLike = ...
) -> Any: ...
def pack(
    *selections: Selectable,
    out: Array | None = None,
    datarep: str = "native",
    stream: StreamLike = None,
) -> Any:
    """The selections' values as one message: in `out`, or in a new array of bytes.

    Args:
        selections: strided arrays of any library and device, or what `take`, `cast` and `typed`
            give.
        out: a contiguous buffer of exactly the message's size, on any device.
        datarep: "native", or MPI's portable "external32".
        stream: queues the work on a GPU. Without it, the call returns when all is done.

    Returns:
        `out`, or uint8: NumPy's for selections on the host, and else a DeviceArray.

    Raises:
        TypeError, ValueError: for a bad argument. Nothing has been written.
        OverflowError: for a value too large for its external32 type.

    >>> u = np.arange(6, dtype="u1").reshape(2, 3)
    >>> dn.pack(u[:, 1], u[0]).tolist()
    [1, 4, 0, 1, 2]
    """
    name = _PACK if datarep is _NATIVE else (_PACK, check_datarep(datarep))
    fresh = out is None
    if fresh:
        found = identify(selections)
        known: tuple[Binding, int, Gpu | None] | None = recall((name, _FRESH, found[0]))
        if known is not None:
            binding, nbytes, gpu = known
            if binding.plain and stream is None:
                out = np.empty(nbytes, _BYTE)
                binding.plain(identify((out,))[1] + found[1])
                return out
            out = new_bytes(nbytes, gpu, may_wait=stream is None)
    if out is not None and run_cached(name, (out, *selections), stream):
        return out
    transfer = Transfer(selections, check_datarep(datarep))
    out = transfer.pack(0, transfer.message.nbytes, out, stream, name=name)
    if fresh and (learnt := recall((name, identify((out, *selections))[0]))) is not None:
        # A new message always has the same structure, so the selections alone identify the binding.
        known = (learnt, transfer.message.nbytes, main_gpu(transfer.views, None))
        remember((name, _FRESH, identify(selections)[0]), known, ())
    return out


def unpack(
    message: Array, *selections: Selectable, datarep: str = "native", stream: StreamLike = None
) -> None:
    """Write a message's values into the selections.

    Args:
        message: a contiguous buffer of exactly the selections' size, on any device.
        selections: where the values go, in order. None may name a byte twice. Where two overlap,
            the later one wins.
        datarep: "native", or MPI's portable "external32".
        stream: queues the work on a GPU. Without it, the call returns when all is done.

    Raises:
        TypeError, ValueError: for a wrong size or a read-only array. Nothing has been written.

    >>> u = np.zeros((2, 2), "u1")
    >>> dn.unpack(bytes([7, 8]), u[:, 1])
    >>> u.tolist()
    [[0, 7], [0, 8]]
    """
    name = _UNPACK if datarep is _NATIVE else (_UNPACK, check_datarep(datarep))
    if not run_cached(name, (message, *selections), stream):
        transfer = Transfer(selections, check_datarep(datarep))
        transfer.unpack(0, message, stream, whole=True, name=name)


def copy(dst: Selectable, src: Selectable, stream: StreamLike = None) -> None:
    """Copy one selection to another of the same shape and type, between any two devices.

    Args:
        dst: the selection to write. It may overlap `src`, which is then read first.
        src: the selection to read. For another type, give a `cast` of it.
        stream: queues the work on a GPU. Without it, the call returns when all is done.

    Raises:
        TypeError, ValueError: if the two do not match. Nothing has been written.

    >>> u = np.arange(4)
    >>> dn.copy(u, u[::-1])
    >>> u.tolist()
    [3, 2, 1, 0]
    """
    if not run_cached(_COPY, (dst, src), stream):
        Copies((dst,), (src,)).run(stream, _COPY)


def fill_zeros(array: Array) -> None:
    """Set all of an array's values to zero bytes."""
    view = view_of(array)
    if 0 not in view.shape:
        zeros = np.zeros(view.dtype.itemsize, _BYTE)
        zero = view_of(asarray(zeros, view.gpu.name) if view.gpu else zeros)
        spread = (zero.address, view.shape, (0,) * len(view.shape), view.dtype)
        source: Any = View(None, *spread, True, zero.gpu, keep=zero)
        copy(array, source)


def cast(selection: Selectable, dtype: DtypeLike) -> Selection:
    """A strided array or a `take`, seen in another type. Values are converted as they move.

    Reading it gives `dtype`, and writing it turns `dtype` into the array's own. The values are
    those of NumPy's `astype`, rounded once to nearest even. A float beyond an integer type's range
    saturates, and NaN gives 0. A message's byte order is its datarep's, whatever `dtype` has.

    Args:
        selection: an array of any library and device, or what `take` returns.
        dtype: bool, an integer type, float16, bfloat16, float32, float64, complex64 or complex128.

    Raises:
        TypeError: for any other type or selection, and in a move from a complex type to a real one.

    >>> pack(cast(np.array([1.5, 1e6]), "f2")).view("f2").tolist()
    [1.5, inf]
    """
    return Cast(selection, dtype)


def take(
    a: Array, index: Array | ArrayLike, axis: int | None = 0, stream: StreamLike = None
) -> Selection:
    """What `np.take(a, index, axis)` would give, as a selection: the array is not copied.

    Args:
        a: a strided array of any library and device.
        index: integers of any shape, on any device. They are copied and checked at once.
        axis: the axis that they index. None counts through the whole array.
        stream: orders the reading of an index on a GPU.

    Raises:
        IndexError: for an index that is out of range.

    >>> u = np.zeros(4, int)
    >>> dn.copy(dn.take(u, [3, 0]), np.array([7, 8]))
    >>> u.tolist()
    [8, 0, 0, 7]
    """
    if isinstance(a, Selection):
        raise TypeError("take selects from an array, not from another selection")
    if (
        not isinstance(index, (np.ndarray, list, tuple, range, int, float, str))
        and index is not None
    ):
        index = asarray(index, "cpu", stream)
    if stream is not None and (gpu := stream_gpu(stream, [])) is not None:
        # Work on the stream may still be writing a pinned index.
        gpu.synchronize(stream_handle(stream, gpu))
    return Taken(a, integers(index, "an index", IndexError), axis)


def is_array(x: object) -> bool:
    return (
        isinstance(x, np.ndarray)
        or hasattr(type(x), "__dlpack__")
        or hasattr(x, "__cuda_array_interface__")
    )


def on_host(values: Any) -> Any:
    """An index or a mask where NumPy can read it. Only other libraries' arrays change."""
    return (
        asarray(values, "cpu")
        if is_array(values) and not isinstance(values, np.ndarray)
        else values
    )


def in_place(x: object) -> Any:
    """Any array as NumPy's or as a DeviceArray, however it is strided. Only lists are copied.

    The result is for use now. On the host, nothing tells the library of a write to it.
    """
    if isinstance(x, DeviceArray) or type(x) is np.ndarray:
        return x
    if not is_array(x):
        return np.asarray(x)
    view = view_of(x)
    if view.gpu is not None:
        return wrap(view, view.gpu.name)
    follow_libraries(libraries_of([view]), None)
    return view.as_numpy()


@overload
def asarray(
    x: Selectable | ArrayLike, device: Literal["cpu", "pinned"], stream: StreamLike = ...
) -> NDArray[Any]: ...
@overload
def asarray(x: Selectable | ArrayLike, device: str, stream: StreamLike = ...) -> Any: ...
def asarray(x: Selectable | ArrayLike, device: str, stream: StreamLike = None) -> Any:
    """`x`, contiguous and on that device. It is copied only if it must be.

    Args:
        x: a strided array or a `take`, of any library.
        device: "cpu" or "pinned" for a NumPy array, or a GPU such as "cuda:0" for a DeviceArray,
            which is in native byte order.
        stream: queues the work on a GPU. Without it, the call returns when all is done.

    Raises:
        DeviceError: if the GPU is missing or full.

    >>> dn.asarray(dn.asarray(np.eye(2).T, "sim:0"), "cpu").tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    name, kind, gpu = parse_device(device)
    if isinstance(x, (list, tuple, range, int, float, complex)):
        x = np.asarray(x)
    view = view_under(x)
    shape, dtype = contents(x, view)
    if isinstance(dtype, Datatype):
        raise TypeError("a typed selection has no shape; pack it, or copy it into an array")
    dtype_layout(dtype, "native")
    if not isinstance(x, Selection) and view.gpu is gpu and view.contiguous_bytes() is not None:
        if gpu is None and (kind == "cpu" or is_pinned(*view.bounds(), pinning_gpu())):
            libraries = libraries_of([view])
            follow_libraries(libraries, None)
            for library in libraries:
                library.lend()
            return np.asarray(view.array) if isinstance(view.array, np.ndarray) else view.as_numpy()
        if isinstance(x, DeviceArray):
            if x.device == name and is_native(dtype):
                return x
        elif kind == "device" and is_native(dtype):
            return wrap(view, name)
    result = empty_for(shape, dtype, name)
    copy(result, typing.cast(Selectable, x), stream)
    return result
