"""Frames over loopback: speed beside a bare loop of sendto and recv, then cost and latency."""

import math
import multiprocessing
import random
import select
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress

import numpy as np
from timing import header, processor, row

import dunnage as dn

TOTAL, LOSS = 512 << 20, 0.05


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


def forward(pipe, target, delay):
    rng, line, packets, nbytes = random.Random(0), deque(), 0, 0
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as opened:
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        opened.bind(("127.0.0.1", 0))
        pipe.send(opened.getsockname())
        while True:
            wait = max(0, line[0][0] - time.monotonic()) if line else 60
            ready = select.select([opened, pipe], [], [], wait)[0]
            if opened in ready:
                packet = opened.recv(65536)
                packets, nbytes = packets + 1, nbytes + len(packet) + 28
                if rng.random() >= LOSS:
                    line.append((time.monotonic() + delay, packet))
            elif ready or not line:
                return pipe.send((packets, nbytes))
            while line and line[0][0] <= time.monotonic():
                opened.sendto(line.popleft()[1], target)


@contextmanager
def lossy(target, delay):
    """An address, and a list that ends up with the packets and the bytes that were sent to it."""
    own, theirs = multiprocessing.Pipe()
    process, counts = started(forward, theirs, target, delay), []
    try:
        yield own.recv(), counts
    finally:
        own.send(None)
        counts += own.recv()
        process.join()


def small_frames(nbytes, count=10_000, interval=0.002):
    frame, delays = frame_of(nbytes), []

    def listen():
        with suppress(TimeoutError):
            while True:
                found = receiver.receive_frame(1)
                delays.append(time.time() - found.timestamp)
                assert np.array_equal(found.array, frame)

    with dn.udp.Receiver() as receiver:
        with dn.udp.Sender(receiver.address, LOSS) as sender:
            sender.send(frame)
            receiver.receive(10)
        with (
            lossy(receiver.address, 0.025) as (address, counts),
            dn.udp.Sender(address, LOSS) as sender,
        ):
            (listener := threading.Thread(target=listen)).start()
            for _ in range(count):
                sender.send(frame)
                time.sleep(interval)
            listener.join()
    packets, wire = np.divide(counts, count)
    p50, p99 = 1e3 * np.percentile(delays, [50, 99])
    row(f"{nbytes:,}", f"{packets:.0f}", wire / nbytes, f"{len(delays) / count:.2%}", p50, p99)


def new_sizes(low, high):
    data, seconds = frame_of(high), []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as opened:
        opened.bind(("127.0.0.1", 0))
        with dn.udp.Sender(opened.getsockname(), LOSS, math.inf, raw=True) as sender:
            sender.send(data[:100_000])
            for nbytes in random.Random(0).sample(range(low, high), 1000):
                start = time.perf_counter()
                sender.send(data[:nbytes])
                seconds.append(time.perf_counter() - start)
    row(f"{low:,} to {high:,}", 1e3 * np.median(seconds), 1e3 * np.mean(seconds))


if __name__ == "__main__":
    print(f"{processor()}; packets of 1,400 bytes, with parity for a loss of 5%")
    header("frame bytes", "pace, Gbit/s", "payload, Gbit/s", "frames", "repaired", "lost")
    for nbytes, rate in [(64 << 10, 500e6), (1 << 20, 500e6), (64 << 20, 300e6), (64 << 20, 500e6)]:
        stream(nbytes, rate)
    stream(8 << 20, math.inf)
    stream(8 << 20, 200e6, b"a key of some length")
    bare()
    header("frame bytes", "packets", "wire / payload", "whole", "p50, ms", "p99, ms")
    for nbytes in (64, 4096):
        small_frames(nbytes)
    header("raw frames of new sizes", "median send, ms", "mean, ms")
    for low, high in [(1000, 10_000), (20_000, 60_000), (100_000, 300_000)]:
        new_sizes(low, high)
