"""The Sender."""

from __future__ import annotations

import math
import os
import secrets
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, Self

import numpy as np

from ..fec import LDGM, LENGTH_BYTES, Link, checked_loss, new_block
from ..layout import Datatype, integer, real
from ..memory import StreamLike
from ..packing import Selectable, Transfer, contents, in_place, is_array
from . import cutting, packets, video
from .addresses import Address
from .checksums import TAG_BYTES, signer_for
from .cutting import FrameCut
from .frames import Described, Json, write_header
from .reports import LossFollower
from .sockets import Destination
from .transmitter import MOST_PACKET_BYTES, Transmitter

# Bytes a second: 400 Mbit/s, which leaves room on a gigabit link.
DEFAULT_RATE = 50e6
MOST_BURST = 1000

_LEAST_PACKET_BYTES, _SMALL_BYTES = 192, 64_000
_PLAIN_TYPES: tuple[type, ...] = (bool, int, float, str, list, dict)

# A header, the selections whose message follows it, and where in those a block starts.
_Part = tuple[bytes, Transfer, int]


class Sender:
    """Sends frames to one address, so that 99.9% survive if `loss` of the packets are lost.

    Args:
        address: a (host, port) pair, "host:port", "[::1]:port", or a port on loopback. The host
            may be a multicast group.
        loss: the fraction of packets, up to 0.5, that is lost at random. With "auto" the
            sender follows its receivers' reports, between 0.03 and 0.3.
        rate: bytes a second on the wire, by default 50 million. `math.inf` sends unpaced.
        packet_bytes: the most that a UDP packet holds, from 192 to 65,507. It is less where the
            route takes less.
        key: a secret with which all packets are signed.
        raw: send plain bytes or video, in UltraGrid's packets.
        code: for a raw sender, the code to use in place of its own choice.
        burst: the longest run of lost packets, up to 1,000, that a frame survives beside `loss`.
        ttl: how many routers a group's packets may pass, plus one.
        interface: for a group, the name, the index or the IPv4 address of the one to send on.

    Raises:
        TypeError, ValueError: for a bad argument.
        OSError: if the address is unknown, or has no route.

    >>> with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address) as tx:
    ...     tx.send({"u": np.eye(2)}, meta={"step": 7})
    ...     frame = rx.receive_frame(timeout=10)
    0
    >>> frame.array["u"].shape, frame.meta
    ((2, 2), {'step': 7})
    """

    def __init__(
        self,
        address: Address,
        loss: float | Literal["auto"] = 0.05,
        rate: float | None = None,
        *,
        packet_bytes: int = 1400,
        key: bytes | str | None = None,
        raw: bool = False,
        code: LDGM | None = None,
        burst: int = 1,
        ttl: int = 1,
        interface: str | int | None = None,
    ) -> None:
        follows, signer = isinstance(loss, str) and loss == "auto", signer_for(key, raw)
        if follows and raw:
            raise ValueError("raw packets cannot ask for reports, so loss must be a number")
        if integer(burst, "burst", 1) > MOST_BURST:
            raise ValueError(f"burst must be {MOST_BURST:,} at most, not {burst:,}")
        self._link = Link(0.0 if follows else checked_loss(loss), int(burst))
        rate = real(DEFAULT_RATE if rate is None else rate, "rate", 1, math.inf)
        if not _LEAST_PACKET_BYTES <= integer(packet_bytes, "packet_bytes") <= MOST_PACKET_BYTES:
            raise ValueError(
                f"packet_bytes must be from {_LEAST_PACKET_BYTES} to {MOST_PACKET_BYTES:,}, "
                f"not {packet_bytes:,}"
            )
        if code is not None:
            _check_code(code, raw)
        self._raw, self._code, self._most_bytes = bool(raw), code, int(packet_bytes)
        self._flags = packets.SIGNED * bool(signer) | packets.ASKING * follows
        self._own_bytes = (packets.RAW_HEADER if raw else packets.HEADER) + TAG_BYTES * bool(signer)
        # A new source, so that a receiver does not take a restarted sender's frames for old ones.
        self._source, self._sequence, self._ticks = secrets.randbits(32), 0, 0
        self._blocks: dict[str, Any] = {}
        self._tiling = False
        self._lock, self._process = threading.Lock(), os.getpid()
        self._destination = destination = Destination(address, ttl, interface, follows)
        self._transmitter = Transmitter(destination, rate, signer)
        self._follower = LossFollower(destination.socket, self._source, signer) if follows else None

    @property
    def loss(self) -> float:
        """The loss that the last frame was prepared for."""
        return self._follower.loss if self._follower else self._link.loss

    @property
    def packet_bytes(self) -> int:
        """The most that a packet now holds: what was asked for, or what the route takes whole."""
        return max(min(self._most_bytes, self._destination.most_bytes()), _LEAST_PACKET_BYTES)

    def send(
        self,
        frame: Selectable | Mapping[str, Selectable],
        stream: StreamLike = None,
        *,
        meta: Json = None,
    ) -> int:
        """Send a frame, and return its sequence number once the last packet has left.

        Args:
            frame: a selection on any device, or a mapping of names to up to 256 of them.
            stream: orders the reading of a GPU's arrays.
            meta: a JSON value to go with it. With the names and the types it may take 65,000 bytes.

        Raises:
            TypeError, ValueError: for what is past a limit or no JSON, for names or `meta` in raw
                mode, or if the sender has been closed. Nothing has been sent.
            OSError: if the system refuses the packets.

        >>> with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address) as tx:
        ...     tx.send(np.arange(6)[::2]), rx.receive(10).tolist()
        (0, [0, 2, 4])
        """
        named = isinstance(frame, Mapping)
        if self._raw and (named or meta is not None):
            raise ValueError("a raw frame is plain bytes, and has no room for names or meta")
        names, selections = (
            ([*frame], [*frame.values()]) if isinstance(frame, Mapping) else (None, [frame])
        )
        for name, value in zip(names or (), selections, strict=False):
            if value is None or type(value) in _PLAIN_TYPES:
                raise TypeError(f"{name!r:.60} is no array; plain values go in meta")
        source, arrays = _source(selections, stream)
        nbytes = source.message.nbytes
        with self._sending() as (link, room):
            now = time.time()
            header = b"" if self._raw else write_header(self._sequence, now, arrays, names, meta)
            total = len(header) + nbytes
            if self._raw:
                cut = self._raw_cut(total, room, link)
            else:
                small = cutting.small_frame(total, room, link) if nbytes < _SMALL_BYTES else None
                cut = small or cutting.large_frame(total, room, link)
            parts = [(header, source, n * cut.share) for n in range(cut.blocks)]
            return self._transmit(parts, cut, now, stream)

    def _raw_cut(self, nbytes: int, room: int, link: Link) -> FrameCut:
        if self._code is not None:
            return FrameCut(self._code, 1, nbytes, room)
        if cut := cutting.for_ultragrid(nbytes, room, link):
            return cut
        cut = cutting.one_block(nbytes, room, link)
        warnings.warn(
            "no code within UltraGrid's limits suits this frame at this loss and burst, so only "
            "Dunnage can receive it; send_video would cut a picture into tiles",
            RuntimeWarning,
            stacklevel=3,
        )
        return cut

    def send_video(self, image: Selectable, fps: float = 30, stream: StreamLike = None) -> int:
        """Send a picture as UltraGrid's uncompressed video, and return its sequence number.

        Args:
            image: uint8 on any device, as (h, w, 3) RGB, (h, w, 4) RGBA or (h, w, 2) UYVY.
            fps: the rate that the header states. The pace of the calls is yours.
            stream: orders the reading of a GPU's array.

        Raises:
            TypeError, ValueError: if the sender is not raw or has been closed, or if UltraGrid
                could not take the picture. Nothing has been sent.
            OSError: if the system refuses the packets.

        >>> with dn.udp.Receiver(raw=True) as rx, dn.udp.Sender(rx.address, raw=True) as tx:
        ...     tx.send_video(np.zeros((4, 6, 3), "u1")), rx.receive_frame(10).video.codec
        (0, 'RGB')
        """
        if not self._raw:
            raise ValueError("video goes in UltraGrid's packets, so it needs Sender(raw=True)")
        source, ((shape, dtype),) = _source([image], stream)
        video.check_picture(shape, dtype)
        rate = video.rate_word(fps)
        with self._sending() as (link, room):
            room = min(room, video.MOST_PACKET_BYTES - self._own_bytes)
            cut = cutting.picture(
                shape, room, link, self._code, self._transmitter.rate, self._tiling
            )
            parts = [(video.write_video_header(shape, rate), source, 0)]
            if cut.blocks > 1:
                self._tiling = True
                whole = (
                    in_place(image)
                    if is_array(image)
                    else source.pack(0, math.prod(shape), None, stream).reshape(shape)
                )
                parts = [
                    (video.write_video_header(tile.shape, rate, n), Transfer([tile], "native"), 0)
                    for n, tile in enumerate(video.tiles_of(whole))
                ]
            return self._transmit(parts, cut, time.time(), stream)

    @contextmanager
    def _sending(self) -> Iterator[tuple[Link, int]]:
        """Take the lock, and yield the loss to prepare for and the room in a packet."""
        if os.getpid() != self._process:
            raise ValueError("a Sender does not survive a fork; make one in this process")
        with self._lock:
            if self._destination.socket.fileno() < 0:
                raise ValueError("this sender has been closed")
            if self._follower:
                self._follower.update(self._sequence, packets.NUMBERS)
            yield self._link._replace(loss=self.loss), self.packet_bytes - self._own_bytes

    def _transmit(
        self, parts: Sequence[_Part], cut: FrameCut, now: float, stream: StreamLike
    ) -> int:
        (code, count, share, room, copies), sequence = cut, self._sequence
        block = self._block(code.block_bytes(share), any(view.gpu for view in parts[0][1].views))
        slicing = (code.k + code.m * (not copies), code.symbol_bytes(share), room)
        # UltraGrid tells frames apart by their times, and drops those that go back.
        self._ticks = max(int(now * packets.RTP_CLOCK), self._ticks + 1)
        payload, stamp = block[LENGTH_BYTES:][:share], self._ticks % (1 << 32)
        recipe = (code.k, code.m, code.c or 0, code.seed or 0)
        framing = None if self._raw else (count, self._flags)
        for number, part in enumerate(parts):
            _fill(payload, *part, stream)
            code.encode(payload, block)
            # Once any packet has left, the frame's number must not be used again, even on an error.
            self._sequence, place = sequence + 1, (number, sequence)
            start = packets.header(stamp, self._source, place, len(block), recipe, framing)
            for left in reversed(range(copies or 1)):
                last = number == count - 1 and not left
                self._transmitter.send(start, block.ctypes.data, slicing, last)
        return sequence

    def _block(self, nbytes: int, from_gpu: bool) -> Any:
        device = "pinned" if from_gpu else "cpu"
        if len(self._blocks.get(device, ())) < nbytes:
            self._blocks[device] = new_block(nbytes, device)
        return self._blocks[device][:nbytes]

    def close(self) -> None:
        """Close the socket, once any frame under way has left."""
        with self._lock:
            self._destination.close()
            self._blocks.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sender holds a socket, so it cannot be pickled or copied")


def _source(selections: Sequence[object], stream: StreamLike) -> tuple[Transfer, list[Described]]:
    source, arrays = Transfer(selections, "native"), list[Described]()
    for selection, view, layout in zip(
        selections, source.views, source.message.layouts, strict=True
    ):
        shape, dtype = contents(selection, view)
        arrays.append(
            ((layout.nbytes,), np.dtype(np.uint8))
            if isinstance(dtype, Datatype)
            else (shape, dtype)
        )
    if source.message.casts:
        # Blocks are cut at any byte, and a value cannot be cast in parts.
        source = Transfer([source.pack(0, source.message.nbytes, None, stream)], "native")
    return source, arrays


def _check_code(code: LDGM, raw: bool) -> None:
    if not isinstance(code, LDGM):
        raise TypeError(f"code must be a dunnage.fec.LDGM, not {type(code).__name__}")
    if not raw:
        raise ValueError("only a raw sender takes a code; any other chooses its own from loss")
    if code.c is None or code.c * code.k > packets.MOST_ENTRIES:
        raise ValueError(
            f"a receiver cannot build {code}: c and seed must be known, and c times k "
            f"{packets.MOST_ENTRIES:,} at most"
        )


def _fill(payload: Any, header: bytes, source: Transfer, start: int, stream: StreamLike) -> None:
    """Put a frame's bytes from `start` on into `payload`: its header, its message, and zeros."""
    text = header[start : start + len(payload)]
    payload[: len(text)] = np.frombuffer(text, np.uint8)
    low = min(max(start - len(header), 0), source.message.nbytes)
    high = min(low + len(payload) - len(text), source.message.nbytes)
    end = len(text) + high - low
    source.pack(low, high, payload[len(text) : end], stream, wait=True)
    payload[end:] = 0
