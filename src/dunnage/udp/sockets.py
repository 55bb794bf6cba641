"""Sockets that listen and send, to one host or to a multicast group."""

import errno
import ipaddress
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..layout import integer
from .addresses import Address, parse_address

_IP_MTU, _IPV6_MTU, _IP_MULTICAST_ALL = 14, 24, 49
_PROBE_SECONDS = 0.1

# A network interface's name, its index, or its IPv4 address.
Interface = str | int | None


class _Endpoint:
    """An address, resolved, with the interface for a group."""

    def __init__(self, address: Address, interface: Interface) -> None:
        host, port = parse_address(address)
        # A name with both kinds of address means IPv4, so that the two ends choose alike.
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_DGRAM)
        family, _, _, _, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        self.family: int = family
        self.place: Any = place
        self.group = ipaddress.ip_address(self.place[0])
        self.index, self.own = self.place[3] if len(self.place) > 3 else 0, bytes(4)
        if interface is None:
            return
        if not self.group.is_multicast:
            raise ValueError(f"interface is for a multicast group, and {host} is none")
        if not isinstance(interface, str):
            self.index = integer(interface, "interface", 0)
        elif self.family == socket.AF_INET and interface.replace(".", "").isdigit():
            self.own = ipaddress.IPv4Address(interface).packed
        elif (index := {name: n for n, name in socket.if_nameindex()}.get(interface)) is None:
            names = [name for _, name in socket.if_nameindex()]
            raise ValueError(f"there is no interface {interface!r:.60}, only {names}")
        else:
            self.index = index
        if self.index >= 1 << 31:
            raise ValueError(f"there is no interface number {self.index}")
        if self.family == socket.AF_INET6:
            self.place = (*self.place[:3], self.index)

    @property
    def membership(self) -> bytes:
        return (
            self.group.packed
            + self.own * (self.family == socket.AF_INET)
            + struct.pack("i", self.index)
        )


@contextmanager
def _opening(
    doing: str, address: Address, interface: Interface
) -> Iterator[tuple[_Endpoint, ExitStack]]:
    """Whatever is put on the stack is closed if the body fails."""
    host, port, place = *parse_address(address), None
    try:
        with ExitStack() as stack:
            yield (place := _Endpoint(address, interface)), stack
            stack.pop_all()
    except OSError as error:
        unrouted = error.errno in (errno.ENODEV, errno.ENETUNREACH, errno.EINVAL)
        hint = f"; name {'an' if interface is None else 'another'} interface for this group"
        hint *= bool(place and place.group.is_multicast and unrouted)
        raise OSError(
            error.errno, f"cannot {doing} {host} port {port}: {error.strerror}{hint}"
        ) from None


def _new_socket(place: _Endpoint, stack: ExitStack) -> socket.socket:
    opened = stack.enter_context(socket.socket(place.family, socket.SOCK_DGRAM))
    # A default timeout would make it non-blocking, and a full buffer an error.
    opened.setblocking(True)
    return opened


def listening_socket(address: Address, interface: Interface) -> socket.socket:
    with _opening("listen on", address, interface) as (place, stack):
        opened = _new_socket(place, stack)
        if place.group.is_multicast:
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if place.family == socket.AF_INET:
                opened.setsockopt(socket.IPPROTO_IP, _IP_MULTICAST_ALL, 0)
                opened.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, place.membership)
            else:
                opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, place.membership)
        opened.bind(place.place)
    return opened


class Destination:
    """A socket to send from. If `answered`, it stays unconnected, to hear reports from anywhere."""

    def __init__(self, address: Address, ttl: int, interface: Interface, answered: bool) -> None:
        if not parse_address(address)[1]:
            raise ValueError("frames cannot be sent to port 0")
        if integer(ttl, "ttl", 1) > 255:
            raise ValueError(f"ttl must be 255 at most, not {ttl}")
        with _opening("send to", address, interface) as (place, stack):
            self.socket, self._probe = both = [_new_socket(place, stack) for _ in range(2)]
            for opened in both if place.group.is_multicast else ():
                if place.family == socket.AF_INET:
                    opened.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, int(ttl))
                    opened.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, place.membership)
                else:
                    opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, int(ttl))
                    opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, place.index)
            for opened in both[answered:]:
                opened.connect(place.place)
        # The address to send to, if the socket is not connected.
        self.target: Any = place.place if answered else None
        self._place, self._probed, self._most = place.place, -_PROBE_SECONDS, 1 << 16
        # The headers of UDP and IP.
        self.lower_bytes = 28 if place.family == socket.AF_INET else 48

    def most_bytes(self) -> int:
        """The largest packet that is not fragmented, as far as the system has learnt by now."""
        if (now := time.monotonic()) - self._probed >= _PROBE_SECONDS:
            self._probed, ipv4 = now, self.lower_bytes == 28
            with suppress(OSError):
                # Only connecting looks the route up again.
                self._probe.connect(self._place)
                option = (socket.IPPROTO_IP, _IP_MTU) if ipv4 else (socket.IPPROTO_IPV6, _IPV6_MTU)
                self._most = self._probe.getsockopt(*option) - self.lower_bytes
        return self._most

    def close(self) -> None:
        self.socket.close()
        self._probe.close()
