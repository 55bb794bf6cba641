"""The calls that need no plan."""

from typing import Any

import numpy as np

from ..layout import check_datarep, dtype_layout, pair, value_type
from ..memory import (
    DeviceArray,
    StreamLike,
    View,
    empty,
    follow_libraries,
    is_native,
    is_pinned,
    libraries_of,
    parse_device,
    pinning_gpu,
    view_of,
    wrap,
)
from .batch import Batch
from .recent import recall, remember
from .selections import Selection, Taken, contents, integers
from .transfers import Transfer, write

# Selections whose loops do not line up are copied through a buffer of this size.
_RELAY_BYTES = {False: 1 << 20, True: 32 << 20}


def pack(
    *selections: object, out: Any = None, datarep: str = "native", stream: StreamLike = None
) -> Any:
    """The selections' values as one message: in `out`, or in a new array of bytes."""
    transfer = Transfer(selections, check_datarep(datarep))
    return transfer.pack(0, transfer.message.nbytes, out, stream)


def unpack(
    message: Any, *selections: object, datarep: str = "native", stream: StreamLike = None
) -> None:
    """Write a message's values into the selections."""
    Transfer(selections, check_datarep(datarep)).unpack(0, message, stream, whole=True)


def copy(dst: object, src: object, stream: StreamLike = None) -> None:
    """Copy one selection to another of the same shape and type, between any two devices."""
    target, source = Transfer((dst,), "native"), Transfer((src,), "native")
    _check_alike(dst, target.views[0], src, source.views[0])
    target.check_writable()
    for library in target.libraries:
        library.check_writable()
    (writes,), (reads,), nbytes = (
        target.message.layouts,
        source.message.layouts,
        source.message.nbytes,
    )
    if target.meets(source.views[0].address, reads):
        target.unpack(0, source.pack(0, nbytes, None, stream), stream, whole=True)
        return
    key = ("copy", reads, writes)
    batch = recall(key)
    if batch is None:
        moves = pair(reads, writes)
        batch = moves is not None and Batch(move.between(1, 0) for move in moves)
        remember(key, batch, reads.moves + writes.moves)
    if batch:
        write(batch, target.views + source.views, target.libraries, source.libraries, stream)
        return
    size = min(nbytes, _RELAY_BYTES[source.views[0].gpu is not None])
    relay = source.new_buffer(size)
    for start in range(0, nbytes, size):
        piece = relay[: min(size, nbytes - start)]
        source.pack(start, start + len(piece), piece, stream)
        target.unpack(start, piece, stream, whole=False)


def _check_alike(dst: object, dst_view: View, src: object, src_view: View) -> None:
    (dst_shape, dst_type), (src_shape, src_type) = contents(dst, dst_view), contents(src, src_view)
    if dst_shape != src_shape:
        raise ValueError(f"cannot copy shape {src_shape} to shape {dst_shape}")
    if dst_type != src_type and value_type(dst_type) != value_type(src_type):
        raise TypeError(f"cannot copy {src_type} to {dst_type}: a copy never casts")


def take(a: object, index: Any, axis: int | None = 0, stream: StreamLike = None) -> Selection:
    """What `np.take(a, index, axis)` would give, as a selection: the array is not copied.

    The index is, so it may change afterwards. One that lies on a GPU is read on `stream`.
    """
    if isinstance(a, Selection):
        raise TypeError("take selects from an array, not from another selection")
    if (
        not isinstance(index, (np.ndarray, list, tuple, range, int, float, str))
        and index is not None
    ):
        index = asarray(index, "cpu", stream)
    elif isinstance(index, np.ma.MaskedArray):
        raise TypeError("an index cannot be a masked array; pass index.compressed()")
    return Taken(a, integers(index, "an index"), axis)


def asarray(x: object, device: str, stream: StreamLike = None) -> Any:
    """`x`, contiguous and on that device. It is copied only if it must be.

    The result is a NumPy array on "cpu" and "pinned". On a GPU it is a DeviceArray, in native
    byte order.
    """
    name, kind, gpu = parse_device(device)
    if isinstance(x, (list, tuple, range, int, float, complex)):
        x = np.asarray(x)
    view = view_of(x.array if isinstance(x, Selection) else x)
    shape, dtype = contents(x, view)
    dtype_layout(dtype, "native")
    if not isinstance(x, Selection) and view.gpu is gpu and view.contiguous_bytes() is not None:
        if gpu is None and (kind == "cpu" or is_pinned(*view.bounds(), pinning_gpu())):
            follow_libraries(libraries_of([view]), None)
            return view.array if type(view.array) is np.ndarray else view.as_numpy()
        if isinstance(x, DeviceArray):
            if x.device == name and is_native(dtype):
                return x
        elif kind == "device" and is_native(dtype):
            return wrap(view, name)
    result = empty(
        shape, dtype if gpu is None or is_native(dtype) else dtype.newbyteorder("="), name
    )
    copy(result, x, stream)
    return result
