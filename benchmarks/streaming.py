"""Frames from one process to another over loopback, beside a bare loop of sendto and recv."""

import math
import multiprocessing
import socket
import time

import numpy as np
from timing import header, processor, row

import dunnage as dn

TOTAL = 512 << 20


def frame_of(nbytes):
    return np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)


def send(address, nbytes, count, rate, key):
    frame = frame_of(nbytes)
    with dn.udp.Sender(address, 0.05, rate, key=key) as sender:
        for _ in range(count):
            sender.send(frame)


def send_bare(address, count):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as opened:
        opened.connect(address)
        for _ in range(count):
            opened.send(bytes(1400))


def started(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    return process


def stream(nbytes, rate, key=None):
    count, out, times = min(TOTAL // nbytes, 5000), np.empty(nbytes, np.uint8), []
    expected = frame_of(nbytes)
    with dn.udp.Receiver(key=key) as receiver:
        sender = started(send, receiver.address, nbytes, count, rate, key)
        try:
            while len(times) < count:
                frame = receiver.receive_frame(3 if times else 30, out)
                assert times or np.array_equal(out, expected)
                times.append((frame.timestamp, time.time()))
        except TimeoutError:
            pass
        sender.join()
    gigabits = 8e-9 * nbytes * len(times) / (times[-1][1] - times[0][0]) if times else 0.0
    pace = "none" if rate == math.inf else 8e-9 * rate
    row(
        f"{nbytes:,}{', with a key' * bool(key)}",
        pace,
        gigabits,
        count,
        receiver.stats.repaired,
        count - len(times),
    )


def bare():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as opened:
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        opened.bind(("127.0.0.1", 0))
        sender = started(send_bare, opened.getsockname(), TOTAL // 1400)
        opened.recv(1400)
        opened.settimeout(0.5)
        count, start = 0, time.perf_counter()
        try:
            while opened.recv(1400):
                count, end = count + 1, time.perf_counter()
        except TimeoutError:
            sender.join()
    row("bare packets, from Python", "none", 8e-9 * 1400 * count / (end - start))


if __name__ == "__main__":
    print(f"{processor()}; packets of 1,400 bytes, with parity for a loss of 5%")
    header("frame bytes", "pace, Gbit/s", "payload, Gbit/s", "frames", "repaired", "lost")
    for nbytes, rate in [(64 << 10, 500e6), (1 << 20, 500e6), (64 << 20, 300e6), (64 << 20, 500e6)]:
        stream(nbytes, rate)
    stream(8 << 20, math.inf)
    stream(8 << 20, 200e6, b"a key of some length")
    bare()
