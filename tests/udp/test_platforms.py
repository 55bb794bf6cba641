"""Streaming where the process, the C library or the network is not as usual."""

import os
import shutil
import socket
import struct
import subprocess
import sys

import numpy as np
import pytest
from launching import run
from processes import output_of
from relay import packets_of, play

from dunnage.udp import Receiver, Sender, frames, sender
from dunnage.udp.addresses import from_sockaddr


@pytest.mark.parametrize("kind", "SU")
def test_a_frame_whose_array_cannot_be_made_is_not_sent_and_blocks_no_receiver(monkeypatch, kind):
    empty = np.ndarray(3, f"{kind}0")
    with Receiver() as rx, Sender(rx.address) as tx:
        with pytest.raises(TypeError, match="lacks a length"):
            tx.send(empty)

        def careless(*fields):
            header = frames.write_header(*fields[:2], [((3,), np.dtype(f"{kind}1"))])
            return header.replace(f'{kind}1"'.encode(), f'{kind}0"'.encode())

        with monkeypatch.context() as patch:
            patch.setattr(sender, "write_header", careless)
            play(rx, packets_of(empty)[0])
        tx.send(np.arange(3))
        assert rx.receive(10).tolist() == [0, 1, 2]
        assert (rx.stats.delivered, rx.stats.lost) == (1, 1)


def test_a_default_timeout_leaves_a_senders_socket_blocking():
    socket.setdefaulttimeout(5)
    try:
        with Receiver() as rx, Sender(rx.address) as tx:
            assert os.get_blocking(tx._destination.socket.fileno())
            tx.send(b"abc")
            assert rx.receive(10).tobytes() == b"abc"
    finally:
        socket.setdefaulttimeout(None)


def test_frames_are_sent_without_sendmmsg():
    code = """
        import ctypes
        find = ctypes.CDLL.__getitem__
        def without(library, name):
            if name == "sendmmsg":
                raise AttributeError(name)
            return find(library, name)
        ctypes.CDLL.__getitem__ = without
        import dunnage as dn
        with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address) as tx:
            tx._transmitter._segmenting = False
            tx.send(b"abc" * 9000)
            print(rx.receive(10).tobytes() == b"abc" * 9000)
    """
    assert output_of(code) == "True"


def test_python_never_stores_into_the_rings_shared_words():
    # Only compiled code has stores with release ordering.
    with Receiver() as rx, Sender(rx.address) as tx:
        rx._worker.reader._arrays.state.flags.writeable = False
        for n in range(3):
            tx.send(np.full(5000, n))
            assert rx.receive(10).tolist() == [n] * 5000


def test_a_link_local_address_keeps_its_scope():
    host = socket.inet_pton(socket.AF_INET6, "fe80::1")
    raw = struct.pack("H", socket.AF_INET6) + struct.pack(">HI", 5004, 0) + host
    assert from_sockaddr(raw + struct.pack("II", 3, 0)) == ("fe80::1%3", 5004)


@pytest.fixture
def isolated():
    isolated = ["unshare", "--net", "--map-root-user"]
    if subprocess.run(["sh", "-c", f"{' '.join(isolated)} true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    return isolated


def test_between_hosts_on_a_lossy_link(isolated):
    if not shutil.which("ip"):
        pytest.skip("needs ip")
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("no tap device can be made here")
    tests = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/udp/between_hosts.py"]
    assert "8 passed" in run([*isolated, sys.executable, *tests])


def test_a_link_local_sender_can_be_answered(isolated):
    code = """if True:
        import fcntl, socket, struct, dunnage as dn
        with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as control:
            fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: up
            host = socket.inet_pton(socket.AF_INET6, "fe80::1")
            fcntl.ioctl(control, 0x8916, host + struct.pack("Ii", 64, 1))  # SIOCSIFADDR
        for _ in range(500):
            try:
                rx = dn.udp.Receiver(("fe80::1%lo", 0))
                break
            except OSError:  # The address is tentative for a moment.
                __import__("time").sleep(0.01)
        with rx, dn.udp.Sender(rx.address) as tx:
            tx.send(b"abc")
            print(rx.address[0], rx.receive_frame(10).sender[0])
    """
    done = subprocess.run([*isolated, sys.executable, "-c", code], capture_output=True, timeout=120)
    assert done.stdout.split() == [b"fe80::1%1"] * 2, done.stderr
