"""The Sender."""

import math
import os
import secrets
import threading
import time
from typing import Any, NoReturn, Self

import numpy as np

from ..fec import LDGM, LENGTH_BYTES, checked_loss, choose, new_block, packet_slices
from ..layout import Datatype, integer, real
from ..memory import StreamLike
from ..packing import Transfer, contents
from . import packets
from .addresses import open_socket
from .checksums import TAG_BYTES, signer_for
from .frames import write_header
from .transmitting import MOST_PACKET_BYTES, Transmitter

# Bytes a second: 400 Mbit/s, which leaves room on a gigabit link.
DEFAULT_RATE = 50e6

_LEAST_PACKET_BYTES, _LEAST_ROOM = 192, 128
# More would need a little less parity, and much more solving.
_BLOCK_SOURCES = 2048
_RTP_CLOCK = 90_000


class Sender:
    """Sends frames to one address, so that 99.9% survive if `loss` of the packets are lost."""

    __module__ = "dunnage.udp"

    def __init__(
        self,
        address: Any,
        loss: float = 0.05,
        rate: float | None = None,
        *,
        packet_bytes: int = 1400,
        key: bytes | str | None = None,
        raw: bool = False,
        code: LDGM | None = None,
    ) -> None:
        self._loss, signer = checked_loss(loss), signer_for(key, raw)
        rate = real(DEFAULT_RATE if rate is None else rate, "rate", 1, math.inf)
        if not _LEAST_PACKET_BYTES <= integer(packet_bytes, "packet_bytes") <= MOST_PACKET_BYTES:
            raise ValueError(
                f"packet_bytes must be from {_LEAST_PACKET_BYTES} to {MOST_PACKET_BYTES:,}, "
                f"not {packet_bytes:,}"
            )
        if code is not None:
            _check_code(code, raw)
        self._raw, self._code, self._signed = bool(raw), code, signer is not None
        self._room = int(packet_bytes) - (packets.RAW_HEADER if raw else packets.HEADER)
        self._room -= TAG_BYTES * self._signed
        # A new source, so that a receiver does not take a restarted sender's frames for old ones.
        self._source, self._sequence = secrets.randbits(32), 0
        self._blocks: dict[str, Any] = {}
        self._lock, self._process = threading.Lock(), os.getpid()
        self._socket = open_socket(address, listening=False)
        self._transmitter = Transmitter(self._socket, rate, signer)

    def send(self, frame: object, stream: StreamLike = None) -> int:
        """Send a selection, and return its sequence number once the last packet has left."""
        source = Transfer([frame], "native")
        nbytes = source.message.nbytes
        shape, dtype = contents(frame, source.views[0])
        if isinstance(dtype, Datatype):
            shape, dtype = (nbytes,), np.dtype(np.uint8)
        if source.message.casts:
            # Blocks are cut at any byte, and a value cannot be cast in parts.
            source = Transfer([source.pack(0, nbytes, None, stream)], "native")
        if os.getpid() != self._process:
            raise ValueError("a Sender does not survive a fork; make one in this process")
        with self._lock:
            if self._socket.fileno() < 0:
                raise ValueError("this sender has been closed")
            sequence, now = self._sequence, time.time()
            header = b"" if self._raw else write_header(sequence, now, shape, dtype)
            # A small frame in a few full packets would need many times its size in parity.
            room = min(self._room, _LEAST_ROOM * (1 + (len(header) + nbytes) // 1024))
            room = self._room if self._code else room
            code, count, share = self._cut(len(header) + nbytes, room)
            block = self._block(code.block_bytes(share), source.views[0].gpu is not None)
            slices = packet_slices(code.k + code.m, code.symbol_bytes(share), room)
            payload, stamp = block[LENGTH_BYTES:][:share], int(now * _RTP_CLOCK) % (1 << 32)
            recipe = (code.k, code.m, code.c or 0, code.seed or 0)
            framing = None if self._raw else (count, self._signed)
            for number in range(count):
                _fill(payload, header, source, number * share, stream)
                code.encode(payload, block)
                # From its first packet on, a frame has used its number up.
                self._sequence = sequence + 1
                place = (number, sequence)
                start = packets.header(stamp, self._source, place, len(block), recipe, framing)
                self._transmitter.send(start, block.ctypes.data, slices, number == count - 1)
        return sequence

    def _cut(self, nbytes: int, room: int) -> tuple[LDGM, int, int]:
        """The code for a frame, its number of blocks, and the bytes of the frame in each."""
        count, share = 1, nbytes
        if not self._raw:
            most = _BLOCK_SOURCES * (self._room // 4 * 4) - LENGTH_BYTES
            count = math.ceil(nbytes / most)
            if count > packets.MOST_BLOCKS:
                raise ValueError(
                    f"a frame of {nbytes:,} bytes is past the limit of "
                    f"{packets.MOST_BLOCKS * most:,}, which grows with packet_bytes"
                )
            share = math.ceil(nbytes / count)
            if share < most // 8:
                # Such codes are tried out before use, so frames of similar sizes share one.
                step = 1 << max(share.bit_length() - 5, 0)
                share = -(-share // step) * step
        code = self._code or LDGM(*choose(self._loss, share, (room,), 1e-3 / count))
        return code, count, share

    def _block(self, nbytes: int, from_gpu: bool) -> Any:
        device = "pinned" if from_gpu else "cpu"
        if len(self._blocks.get(device, ())) < nbytes:
            self._blocks[device] = new_block(nbytes, device)
        return self._blocks[device][:nbytes]

    def close(self) -> None:
        with self._lock:
            self._socket.close()
            self._blocks.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sender holds a socket, so it cannot be pickled or copied")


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
