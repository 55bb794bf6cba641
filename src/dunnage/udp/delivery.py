"""A whole frame's bytes as the arrays that the user gets."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ..layout import value_type
from ..memory import DeviceArray, StreamLike, empty, from_stored, is_native, view_of
from ..packing import Transfer, contents, copy, in_place, is_array
from .frames import Item
from .partial_frames import Bytes, WholeFrame, byte_range, first_bytes
from .video import HEADER_BYTES, Video, read_video_header


class _Fields(NamedTuple):
    array: Any
    sequence: int
    timestamp: float
    sender: tuple[str, int]


class Frame(_Fields):
    """What `Receiver.receive_frame` gives: a tuple of four, with `meta` and `video` beside it.

    Args:
        array: a NumPy array or a DeviceArray, a dict of them, or the `out` that was given.
        sequence: its number, which `send` returned.
        timestamp: the sender's `time.time()`, or for a raw frame RTP's clock in seconds.
        sender: the host and the port that it came from.

    `meta` is the sender's JSON value, or None. `video` is None but for a raw frame that is a
    picture.

    >>> with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address) as tx:
    ...     _ = tx.send(np.arange(3), meta="first")
    ...     frame = rx.receive_frame(10)
    >>> frame.array.tolist(), frame.sequence, frame.meta
    ([0, 1, 2], 0, 'first')
    """

    meta: Any = None
    video: Video | None = None

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, meta={self.meta!r}, video={self.video!r})"

    def _replace(self, **fields: Any) -> Self:
        frame = super()._replace(**fields)
        frame.meta, frame.video = self.meta, self.video
        return frame


def frame_of(whole: WholeFrame, raw: bool, out: Any, device: str, stream: StreamLike) -> Frame:
    """The Frame for the user. If `out` does not fit, this raises before it writes anything."""
    header, video = whole.header, None
    if header.names is None and isinstance(out, Mapping):
        raise TypeError("out is a mapping, but the next frame is one array")
    if (
        header.names is not None
        and out is not None
        and (not isinstance(out, Mapping) or set(out) != set(header.names))
    ):
        raise ValueError(
            f"the next frame is named arrays, so out must map {header.names!r:.300} to arrays"
        )
    if raw and (found := read_video_header(first_bytes(whole.pieces, HEADER_BYTES), header.nbytes)):
        array, video = _picture(whole, *found, out, device, stream)
    else:
        outs = [out] if header.names is None else [out and out[name] for name in header.names]
        targets = [
            None if each is None else _target(each, item)
            for each, item in zip(outs, header.items, strict=True)
        ]
        arrays, start = [], 0
        for item, each, target in zip(header.items, outs, targets, strict=True):
            pieces = byte_range(whole.pieces, start, start := start + item.nbytes)
            arrays.append(_array(item, pieces, each, target, device, stream))
        array = arrays[0] if header.names is None else dict(zip(header.names, arrays, strict=True))
    frame = Frame(array, header.sequence, header.timestamp, whole.sender)
    frame.meta, frame.video = header.meta and json.loads(header.meta), video
    return frame


def _picture(
    whole: WholeFrame,
    shape: tuple[int, ...],
    video: Video,
    out: Any,
    device: str,
    stream: StreamLike,
) -> tuple[Any, Video]:
    """`out` may be for all the bytes, or for the picture alone."""
    (item,) = whole.header.items
    pixels, pieces = item._replace(shape=shape), byte_range(whole.pieces, HEADER_BYTES, item.nbytes)
    given = () if out is None else contents(out, Transfer([out], "native").views[0])[0]
    if len(given) > 1:
        return out, video._replace(
            image=_array(pixels, pieces, out, _target(out, pixels), device, stream)
        )
    array = _array(
        item, whole.pieces, out, None if out is None else _target(out, item), device, stream
    )
    if is_array(array) and view_of(array).contiguous_bytes() is not None:
        flat = array if isinstance(array, (np.ndarray, DeviceArray)) else in_place(array)
        return array, video._replace(image=flat[HEADER_BYTES:].reshape(shape))
    return array, video._replace(image=_array(pixels, pieces, None, None, device, stream))


def _target(out: Any, item: Item) -> Transfer:
    target, dtype = Transfer([out], "native"), from_stored(item.dtype)
    shape, kind = contents(out, target.views[0])
    if not isinstance(kind, np.dtype):
        fits = target.message.nbytes == item.nbytes
    else:
        fits = shape == item.shape and value_type(kind) == value_type(dtype)
    if not fits:
        raise (TypeError if shape == item.shape else ValueError)(
            f"out has shape {shape} and type {kind}, but the next frame has shape "
            f"{item.shape} and type {dtype}"
        )
    target.check_writable()
    return target


def _array(
    item: Item,
    pieces: list[Bytes],
    out: Any,
    target: Transfer | None,
    device: str,
    stream: StreamLike,
) -> Any:
    dtype = from_stored(item.dtype)
    if out is None and item.packed == item.dtype and is_native(dtype):
        # Copy plain bytes, so that a sender cannot make us compile a kernel for each new type.
        out = empty(item.shape, dtype, device)
        target = Transfer([out.reshape(-1).view(np.uint8)] if item.nbytes else [], "native")
    if target is not None and is_native(item.packed):
        start = 0
        # Blocks are cut at any byte, and a value cannot be cast in parts.
        for piece in [np.concatenate(pieces)] if target.message.casts and pieces else pieces:
            target.unpack(start, piece, stream, whole=False)
            start += len(piece)
        return out
    array = np.zeros(item.shape, item.dtype)
    if item.nbytes:
        array[...] = np.concatenate(pieces).view(item.packed).reshape(item.shape)
    array = array.view(dtype) if dtype != item.dtype else array
    if out is None:
        if device == "cpu":
            return array
        if device != "pinned":
            array = array.astype(dtype if is_native(dtype) else dtype.newbyteorder("="), copy=False)
        out = empty(array.shape, array.dtype, device)
        if array.nbytes:
            copy(out.reshape(-1).view(np.uint8), array.reshape(-1).view(np.uint8), stream)
        return out
    copy(out, array, stream)
    return out
