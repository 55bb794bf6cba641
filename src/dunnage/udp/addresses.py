"""Addresses, as pairs or as text."""

import re
import socket
import struct
from typing import Any, TypeAlias

from ..layout import integer

LOOPBACK = "127.0.0.1"

# The tuples are those of Python's sockets, for IPv4 and IPv6.
Address: TypeAlias = str | int | tuple[str, int] | tuple[str, int, int, int]

_TEXT = re.compile(r"(?:(?:\[([^\]\s]+)\]|([^:\s\[\]]*)):)?([0-9]{1,9})")


def parse_address(address: Any) -> tuple[str, int]:
    """(host, port) from such a pair, "host:port", "[::1]:port", or a port on loopback."""
    if isinstance(address, str):
        match = _TEXT.fullmatch(address.strip())
        if match is None:
            raise ValueError(
                f"cannot read the address {address!r:.200}; write HOST:PORT, or for IPv6 [::1]:PORT"
            )
        address = (match[1] or match[2] or LOOPBACK, int(match[3]))
    elif not isinstance(address, (tuple, list)):
        address = (LOOPBACK, address)
    if len(address) not in (2, 4) or not isinstance(address[0], str):
        raise TypeError(f"an address is a (host, port) pair, not {address!r:.200}")
    port = integer(address[1], "the port", 0)
    if port > 65535:
        raise ValueError(f"the port must be 65535 at most, not {port}")
    return address[0] + (f"%{address[3]}" if len(address) == 4 and address[3] else ""), port


def to_sockaddr(place: tuple[Any, ...]) -> bytes:
    """A resolved address as Linux's `struct sockaddr`."""
    if len(place) == 2:
        return struct.pack("H", socket.AF_INET) + struct.pack(
            ">H4s8x", place[1], socket.inet_pton(socket.AF_INET, place[0])
        )
    rest = struct.pack(">H4x16s", place[1], socket.inet_pton(socket.AF_INET6, place[0]))
    return struct.pack("H", socket.AF_INET6) + rest + struct.pack("I", place[3])


def from_sockaddr(raw: bytes) -> tuple[str, int]:
    """The host and the port in Linux's `struct sockaddr`."""
    port = int.from_bytes(raw[2:4], "big")
    if memoryview(raw).cast("H")[0] == socket.AF_INET:
        return socket.inet_ntop(socket.AF_INET, raw[4:8]), port
    host, scope = socket.inet_ntop(socket.AF_INET6, raw[8:24]), memoryview(raw).cast("I")[6]
    # A link-local address means nothing without its interface.
    return host + (f"%{scope}" if scope else ""), port
