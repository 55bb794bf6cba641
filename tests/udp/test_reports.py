"""Measuring loss, and what reports can and cannot do to a sender."""

import hmac
import random
import struct
import time
from contextlib import suppress

import pytest
from arrays import random_bytes
from relay import packets_of, plain_socket, play, spoiled

from dunnage.udp import Receiver, Sender, reports


def waiting(opened):
    found = []
    with suppress(TimeoutError):
        while True:
            found.append(opened.recvfrom(65536))
    return found


@pytest.mark.parametrize("raw", [False, True])
def test_packet_loss_is_that_of_the_latest_packets(raw):
    first, second = packets_of(*[random_bytes(4_000_000)] * 2, raw=raw)
    with Receiver(raw=raw) as rx, plain_socket() as source:
        assert rx.stats.packet_loss == 0
        left = [packet for n, packet in enumerate(first) if n % 5]
        play(rx, left[:-9] + left[:-10:-1] + left[-500:], source)
        assert rx.stats.packet_loss == pytest.approx(0.2, abs=0.002)
        time.sleep(0.2)
        assert rx.stats.packet_loss == pytest.approx(0.2, abs=0.002)
        play(rx, second, source)
        assert rx.stats.packet_loss == 0


@pytest.mark.parametrize("key", [None, b"k"])
def test_only_a_sender_that_asks_is_answered_and_with_fewer_bytes(key):
    with Receiver(key=key) as rx, plain_socket() as source:
        play(rx, packets_of(b"x", key=key)[0], source)
        assert waiting(source) == []
        packets = packets_of(b"", key=key, loss="auto")[0]
        start = time.monotonic()
        play(rx, packets * 50, source)
        answers = [data for data, _ in waiting(source)]
        assert 1 <= len(answers) <= 1 + 5 * (time.monotonic() - start)
    text = b"DNRR\1\0\0" + packets[0][8:12] + bytes(4)
    assert answers[0] == text + (hmac.digest(key, text, "sha256")[:16] if key else b"")
    assert len(answers[0]) < len(packets[0])


def test_a_slow_streams_reports_tell_of_its_latest_packets():
    (packets,) = packets_of(random_bytes(4_000_000), loss="auto")
    with Receiver() as rx, plain_socket() as source:
        play(rx, packets[:2000] + packets[2000:2400:2], source)
        for packet in packets[2400:2414:2]:
            time.sleep(0.21)
            play(rx, [packet], source)
        loss = int.from_bytes(waiting(source)[-1][0][5:7]) / 0xFFFF
        assert (loss, rx.stats.packet_loss) == pytest.approx((0.5, 0.1), abs=0.01)


@pytest.mark.parametrize("key", [None, b"k"])
def test_a_forged_report_raises_the_parity_to_the_cap_at_worst(key, monkeypatch):
    rng = random.Random(0)
    with plain_socket() as peer, Sender(peer.getsockname(), "auto", key=key) as tx:
        tx.send(b"x")
        packet, address = waiting(peer)[0]

        def report(loss, source=packet[8:12], frame=0, key=key):
            text = struct.pack(">4sBH4sI", b"DNRR", 1, loss, source, frame)
            return text + (hmac.digest(key, text, "sha256")[:16] if key else b"")

        def loss_after(*datagrams):
            for datagram in datagrams:
                peer.sendto(datagram, address)
            time.sleep(0.01)
            tx.send(b"x")
            return tx.loss

        strangers = report(0xFFFF, b"else"), report(0xFFFF, frame=99), report(0xFFFF, key=b"other")
        assert loss_after(b"", *strangers) == 0.03
        assert loss_after(report(0xFFFF // 10)) == 0.16
        assert loss_after(report(0)) == 0.16
        for _ in range(20):
            assert loss_after(*(spoiled(rng, report(9), 31) for _ in range(100))) <= 0.3
        assert loss_after(*[report(0xFFFF)] * 100) == 0.3
        monkeypatch.setattr(reports, "_HOLD_SECONDS", 0)
        assert [loss_after() for _ in range(5)][-1] == 0.03
