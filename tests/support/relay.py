"""Sockets on 127.0.0.1 that catch, spoil and forward packets."""

import socket
import threading
import time
import zlib
from contextlib import contextmanager, suppress

from dunnage.udp import Sender


def plain_socket():
    opened = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    opened.bind(("127.0.0.1", 0))
    opened.settimeout(0.05)
    return opened


@contextmanager
def relay(target, spoil):
    """An address whose packets go through `spoil`, which gives a list of packets for each.

    When the line falls silent it is given None.
    """
    stop = threading.Event()

    def forward():
        while True:
            stopping = stop.is_set()
            try:
                packet = opened.recv(65536)
            except TimeoutError:
                packet = None
            for spoiled in spoil(packet):
                opened.sendto(spoiled, target)
            if packet is None and stopping:
                return

    with plain_socket() as opened:
        thread = threading.Thread(target=forward)
        thread.start()
        try:
            yield opened.getsockname()
        finally:
            stop.set()
            thread.join()


def packets_of(*frames, send=Sender.send, **options):
    """For each frame, the packets that one sender makes of it."""
    caught = [[]]

    def keep(packet):
        if packet is not None:
            caught[-1].append(packet)
            if packet[1] & 0x80:
                caught.append([])
        return []

    with relay(None, keep) as address, Sender(address, **{"rate": 20e6, **options}) as sender:
        for frame in frames:
            send(sender, frame)
    assert len(caught) == len(frames) + 1
    return caught[:-1]


def sealed(packet):
    blank = packet[:20] + bytes(4) + packet[24:]
    return packet[:20] + zlib.crc32(blank).to_bytes(4) + packet[24:]


def spoiled(rng, data, within):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        new = rng.choice(
            [rng.randbytes(1), rng.randbytes(4), b"\xff", b"\0", b"9", b"[", b"-", b""]
        )
        at = rng.randrange(min(within, len(data)) + 1)
        data[at : rng.choice([at + len(new)] * 8 + [at + 1, None])] = new
    return bytes(data)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def play(receiver, packets, source=None):
    """Send packets, and wait until the receiver has counted them all."""

    def counted():
        return receiver.stats.received + receiver.stats.rejected

    with plain_socket() as own:
        for start in range(0, len(packets), 64):
            goal = counted() + len(packets[start:][:64])
            for packet in packets[start:][:64]:
                (source or own).sendto(packet, receiver.address)
            wait_until(lambda goal=goal: counted() == goal)


def all_frames(receiver, timeout=0.2):
    frames = []
    with suppress(TimeoutError):
        while True:
            frames.append(receiver.receive_frame(timeout))
    return frames
