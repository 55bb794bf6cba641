"""Putting a block's packets on the wire: in bursts of one system call each, at a steady pace."""

import ctypes
import errno
import os
import secrets
import socket
import struct
import time
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ..fec import packet_slices
from ..kernel import host_callable
from .addresses import to_sockaddr
from .checksums import CRC_TABLES, TAG_BYTES, Signer
from .packets import write_packets
from .sockets import Destination

MOST_PACKET_BYTES = 65_507

_UDP_SEGMENT = 103
_MOST_PACKETS = 64
# How much sending time one burst holds, and how much a delayed sender may catch up.
_BURST_SECONDS, _CATCH_UP_SECONDS = 0.0005, 0.002
# The size of Linux's mmsghdr in words, and the indices of its msg_iov and msg_iovlen.
_MESSAGE_WORDS, _VECTOR, _VECTORS = 8, 2, 3

_libc = ctypes.CDLL(None, use_errno=True)


def _send_some(descriptor: int, messages: ctypes.c_void_p, count: int) -> int:
    """How many of the messages were sent, or -1."""
    if hasattr(_libc, "sendmmsg"):
        return int(_libc.sendmmsg(descriptor, messages, count, 0))
    return -1 if _libc.sendmsg(descriptor, messages, 0) < 0 else 1


def _packets_of(
    symbols: int, size: int, room: int, added: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], list[int], bool]:
    """A block's slices, its packets' sizes and ends, and whether all but the last are alike."""
    slices = packet_slices(symbols, size, room)
    sizes = np.diff(slices) + added
    return slices, sizes, [0, *np.cumsum(sizes).tolist()], bool((sizes[:-1] == sizes[0]).all())


class Transmitter:
    def __init__(self, destination: Destination, rate: float, signer: Signer | None) -> None:
        self._socket, self.rate, self._signer = destination.socket, rate, signer
        self._spare = TAG_BYTES * bool(signer)
        self._lower_bytes, self._target = (
            destination.lower_bytes,
            [destination.target] * bool(destination.target),
        )
        self._sequence, self._due = secrets.randbits(16), 0.0
        self._buffer = np.zeros(MOST_PACKET_BYTES, np.uint8)
        self._vectors = np.zeros((_MOST_PACKETS, 2), np.int64)
        self._messages = np.zeros((_MOST_PACKETS, _MESSAGE_WORDS), np.int64)
        self._messages[:, _VECTOR] = self._vectors.ctypes.data + 16 * np.arange(_MOST_PACKETS)
        self._messages[:, _VECTORS] = 1
        if destination.target:
            self._name = np.frombuffer(to_sockaddr(destination.target), np.uint8)
            self._messages[:, :_VECTOR] = self._name.ctypes.data, len(self._name)
        # The kernel's segmentation offload has failed for packets of this size, so skip larger too.
        self._unsegmented = MOST_PACKET_BYTES + 1
        self._write = host_callable(write_packets, brief=True)
        # Most blocks are cut as the one before.
        self._packets_of = lru_cache(1)(_packets_of)
        try:
            self._socket.getsockopt(socket.IPPROTO_UDP, _UDP_SEGMENT)
            self._segmenting = True
        except OSError:
            self._segmenting = False

    def send(self, header: bytes, block: int, slicing: tuple[int, int, int], last: bool) -> None:
        """Send the block at an address, cut as `packet_slices(*slicing)` says.

        If it is the `last` of its frame, its final packet gets RTP's marker bit.
        """
        slices, sizes, ends, alike = self._packets_of(*slicing, len(header) + self._spare)
        size, total = ends[1], len(sizes)
        burst = max(
            1, min(_MOST_PACKETS, int(min(MOST_PACKET_BYTES, self.rate * _BURST_SECONDS)) // size)
        )
        start = np.frombuffer(header, np.uint8)
        fixed = (self._buffer.ctypes.data, start.ctypes.data, len(header), self._spare, block)
        table, tables, data = slices.ctypes.data, CRC_TABLES.ctypes.data, self._buffer.data
        for first in range(0, total, burst):
            count, marked = min(burst, total - first), total - 1 - first if last else -1
            self._write(*fixed, table + 8 * first, count, self._sequence, marked, tables)
            self._sequence += count
            nbytes = ends[first + count] - ends[first]
            if self._signer is not None:
                for n in range(first, first + count):
                    low, high = ends[n] - ends[first], ends[n + 1] - ends[first] - TAG_BYTES
                    data[high : high + TAG_BYTES] = self._signer.tag(data[low:high])
            self._wait_turn(nbytes + count * self._lower_bytes)
            cuttable = alike and self._segmenting and size < self._unsegmented
            if not (cuttable and self._send_segments(data[:nbytes], size)):
                self._send_each(sizes[first : first + count])

    def _wait_turn(self, nbytes: int) -> None:
        now = time.monotonic()
        if self._due > now:
            time.sleep(self._due - now)
        self._due = max(self._due, now - _CATCH_UP_SECONDS) + nbytes / self.rate

    def _send_segments(self, packets: memoryview, size: int) -> bool:
        """Let the kernel, or the network card, cut one buffer into packets."""
        option = (socket.IPPROTO_UDP, _UDP_SEGMENT, struct.pack("H", size))
        try:
            self._socket.sendmsg([packets], [option], 0, *self._target)
        except OSError as error:
            # This fails if the packets are larger than the path's MTU, for example.
            if error.errno in (errno.EINVAL, errno.EIO, errno.EMSGSIZE):
                self._unsegmented = size
            return False
        return True

    def _send_each(self, sizes: NDArray[np.int64]) -> None:
        self._vectors[: len(sizes), 0] = self._buffer.ctypes.data + np.cumsum(sizes) - sizes
        self._vectors[: len(sizes), 1] = sizes
        done = retries = 0
        while done < len(sizes):
            address = ctypes.c_void_p(self._messages[done].ctypes.data)
            sent = _send_some(self._socket.fileno(), address, len(sizes) - done)
            if sent > 0:
                done, retries = done + sent, 0
                continue
            # An error may be about an earlier packet (nobody listens yet, or too large), so retry.
            number, retries = ctypes.get_errno(), retries + 1
            passing = number in (errno.ECONNREFUSED, errno.EINTR, errno.ENOBUFS)
            if not passing and retries > 2:
                raise OSError(number, f"cannot send: {os.strerror(number)}")
            done += retries > 8
