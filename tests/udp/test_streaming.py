import gc
import random
import socket
import threading
import time

import numpy as np
import pytest
from arrays import (
    BACKWARDS,
    NESTED,
    PADDED,
    download,
    expected_message,
    random_array,
    random_bytes,
    twin_of,
)
from relay import all_frames, packets_of, plain_socket, play, relay, wait_until

import dunnage as dn
from dunnage.fec import LDGM
from dunnage.memory import named_dtype
from dunnage.udp import Receiver, Sender

MANY = np.dtype([(f"field {n}\N{DEGREE SIGN}", "u1") for n in range(200)])


@pytest.mark.parametrize(
    "dtype",
    [
        "f8",
        ">f4",
        "?",
        "U3",
        "M8[5ms]",
        PADDED,
        NESTED,
        BACKWARDS,
        MANY,
        [("a", "i4", (3, 2)), ("b", "S0")],
    ],
)
def test_type_and_shape_are_restored(dtype):
    with Receiver() as rx, Sender(rx.address) as tx:
        for sequence, shape in enumerate([(), (0, 3), (7,), (30, 20)]):
            x, before = random_array(shape, dtype).T, time.time()
            assert tx.send(x) == sequence
            frame = rx.receive_frame(10)
            assert (frame.array.dtype, frame.array.shape, frame.sequence) == (
                x.dtype,
                x.shape,
                sequence,
            )
            assert expected_message(frame.array) == expected_message(x)
            assert before <= frame.timestamp <= time.time()
            assert frame.sender[0] == "127.0.0.1" == rx.address[0]


def test_any_selection_goes_from_any_device_to_any_other(device):
    x = random_array((900, 900))
    half = x.view(named_dtype("bfloat16"))[:3]
    with Receiver() as rx, Sender(rx.address, rate=100e6) as tx:
        tx.send(twin_of(x, device)[::2].T)
        assert download(rx.receive(10, device)) == x[::2].T.tobytes()
        tx.send(dn.take(twin_of(x, device), [5, 1]))
        out = dn.empty((900, 2), "f8", device)
        with pytest.raises(ValueError, match="the next frame has shape"):
            rx.receive_frame(10, out)
        rx.receive_frame(10, out.T)
        assert download(out) == x[[5, 1]].T.tobytes()
        tx.send(dn.typed(x, dn.types.vector(900, 1, 900, dn.types.DOUBLE)))
        assert rx.receive(10).tobytes() == x[:, 0].tobytes()
        tx.send(half)
        assert rx.receive(10, device).dtype == half.dtype


def test_ipv6():
    try:
        rx = Receiver("[::1]:0")
    except OSError:
        pytest.skip("needs IPv6")
    with rx, Sender(rx.address) as tx:
        tx.send(b"six")
        frame = rx.receive_frame(10)
    assert (bytes(frame.array), frame.sender[0]) == (b"six", "::1")


class Weather:
    """Drops packets at random and in bursts, damages, repeats and reorders them."""

    def __init__(self, loss, burst):
        self.rng, self.loss, self.burst = random.Random(5), loss, burst
        self.held, self.dropping = [], 0

    def __call__(self, packet):
        rng = self.rng
        if packet is None:
            released, self.held = self.held, []
            return released
        self.dropping = 40 if rng.random() < self.burst else max(self.dropping - 1, 0)
        if self.dropping or rng.random() < self.loss:
            return []
        if rng.random() < 0.02:
            at = rng.choice([rng.randrange(48), rng.randrange(len(packet))])
            packet = packet[:at] + rng.choice([b"", bytes([packet[at] ^ 4]) + packet[at + 1 :]])
        self.held += [packet] * rng.choice([1] * 20 + [2])
        return [self.held.pop(rng.randrange(len(self.held))) for _ in self.held[60:]]


@pytest.mark.parametrize(("loss", "burst", "key"), [(0.05, 0, None), (0.07, 0.003, b"secret")])
def test_through_bad_weather_a_frame_is_exact_or_counted_as_lost(loss, burst, key):
    sent = [random_bytes([100, 30_000, 200_000][n % 3] + n, n) for n in range(30)]
    with Receiver(key=key, frame_timeout=1.5) as rx:
        with (
            relay(rx.address, Weather(loss, burst)) as address,
            Sender(address, 0.08, 8e6, key=key) as tx,
        ):
            for x in [random_bytes(200_000), *sent, random_bytes(200_000)]:
                tx.send(x)
        wait_until(lambda: rx.stats.delivered + rx.stats.lost == 32)
        frames, stats = all_frames(rx, 0), rx.stats
    assert len({frame.sequence for frame in frames}) == len(frames) == stats.delivered
    for frame in frames:
        assert not 1 <= frame.sequence <= 30 or np.array_equal(
            frame.array, sent[frame.sequence - 1]
        )
    assert stats.repaired > 5
    assert stats.rejected > 20
    assert stats.lost > 0 if burst else stats.lost == 0


def test_a_frame_of_many_blocks_survives_the_stated_loss():
    x, rng = random_bytes(2_000_000), random.Random(0)
    (packets,) = packets_of(x, packet_bytes=256, rate=10e6)
    assert len({packet[24:26] for packet in packets}) == 5
    kept = [packet for packet in packets if rng.random() > 0.05]
    with Receiver() as rx:
        play(rx, rng.sample(kept, len(kept)))
        assert np.array_equal(rx.receive(10), x)
        assert (rx.stats.delivered, rx.stats.repaired) == (1, 1)


def test_a_frame_is_delivered_by_the_packet_that_determines_it():
    code, x = LDGM(100, 80, 5), random_bytes(130_000)
    (packets,) = packets_of(x, raw=True, code=code)
    order, lost = random.Random(3).sample(range(180), 180), np.ones(180, bool)
    with Receiver(raw=True) as rx, plain_socket() as source:
        for symbol in order:
            lost[symbol] = False
            try:
                code.decode(np.zeros(720, "u1"), lost=lost)
            except dn.fec.Unrecoverable:
                play(rx, [packets[symbol]], source)
            else:
                break
        with pytest.raises(TimeoutError):
            rx.receive(0.1)
        play(rx, [packets[symbol]], source)
        assert np.array_equal(rx.receive(1), x)


def test_a_restarted_sender_is_heard_and_missing_frames_are_counted():
    first, second = (packets_of(*[bytes([run, n]) for n in range(4)]) for run in (0, 1))
    with Receiver(frame_timeout=0.3) as rx, plain_socket() as source:
        play(rx, first[1] + first[0] + first[3] + first[1] + second[0] + first[0], source)
        wait_until(lambda: rx.stats.lost == 1)
        assert [frame.array.tolist() for frame in all_frames(rx)] == [
            [0, 1],
            [0, 0],
            [0, 3],
            [1, 0],
        ]


def test_frame_numbers_wrap():
    with Receiver() as rx, Sender(rx.address) as tx:
        tx._sequence = 2**22 - 2
        sent = [tx.send(b"x") for _ in range(4)]
        assert [rx.receive_frame(10).sequence for _ in sent] == sent
    assert rx.stats.lost == 0


def test_a_key_keeps_strangers_out():
    (good,), (forged,), (plain,) = (
        packets_of(b"hello", key=key) for key in ("ours", "theirs", None)
    )
    with Receiver(key=b"ours") as rx:
        play(rx, forged + plain + good)
        assert [bytes(frame.array) for frame in all_frames(rx)] == [b"hello"]
        assert (rx.stats.rejected, rx.stats.lost) == (len(forged + plain), 0)


def test_limits_hold_and_what_they_drop_is_counted():
    sizes = [500_000, 60_000, 60_000, 60_000, 60_000, 100_001]
    large, *small, over = packets_of(*map(random_bytes, sizes))
    with (
        Receiver(max_frame_bytes=100_000, max_in_flight=2, max_queued=2) as rx,
        plain_socket() as source,
    ):
        play(rx, large, source)
        assert (rx.stats.rejected, rx.stats.lost) == (len(large), 1)
        play(rx, [packets[0] for packets in small[:3]], source)
        play(rx, [packet for packets in (*small, over) for packet in packets], source)
        assert [frame.sequence for frame in all_frames(rx)] == [3, 4]
        assert (rx.stats.delivered, rx.stats.lost) == (2, 4)
    with Receiver(max_memory=200_000) as rx:
        play(rx, [packet for packets in (large, *small) for packet in packets])
        assert [frame.sequence for frame in all_frames(rx)] == [3, 4]


def test_the_sender_keeps_its_pace(monkeypatch):
    now = [100.0]
    clock = type(
        "Clock",
        (),
        {"monotonic": lambda: now[0], "sleep": lambda s: now.__setitem__(0, now[0] + s)},
    )
    monkeypatch.setattr("dunnage.udp.transmitter.time", clock)
    (packets,) = packets_of(random_bytes(100_000), rate=1e6)
    assert now[0] - 100 == pytest.approx(sum(len(p) + 28 for p in packets) / 1e6, abs=0.004)


def test_the_ring_is_used_again_from_its_start():
    x = random_bytes(3_000_000)
    with Receiver() as rx, Sender(rx.address, rate=100e6, packet_bytes=9000) as tx:
        for _ in range(12):
            tx.send(x)
            assert np.array_equal(rx.receive(10), x)


def test_a_stalled_receiver_has_the_whole_ring_wherever_it_stalls():
    x = random_bytes(400_000)
    with Receiver() as rx, Sender(rx.address, rate=30e6) as tx:
        for before in (7, 8, 9):
            for _ in range(before):
                tx.send(x)
                rx.receive(10)
            with rx._worker.assembly.changed:
                for _ in range(25):
                    tx.send(x)
            assert all(np.array_equal(rx.receive(10), x) for _ in range(25))


@pytest.mark.parametrize(("loss", "packet_bytes"), [(0.5, 1400), (0.2, 8972), (0.05, 65_507)])
def test_small_frames_go_at_any_setting(loss, packet_bytes):
    with Receiver() as rx, Sender(rx.address, loss, packet_bytes=packet_bytes) as tx:
        for nbytes in (0, 1000, 30_000):
            tx.send(random_bytes(nbytes))
            assert np.array_equal(rx.receive(10), random_bytes(nbytes))


def test_a_record_whose_fields_overlap_reaches_a_gpu(gpu):
    x = np.arange(5, dtype="i4").view(
        {"names": ["a", "b"], "formats": ["i4", "i2"], "offsets": [0, 0]}
    )
    with Receiver() as rx, Sender(rx.address) as tx:
        tx.send(x)
        assert download(rx.receive(10, gpu)) == x.tobytes()


def test_a_sender_refuses_to_share_its_numbers_with_a_forked_child(monkeypatch):
    with plain_socket() as target, Sender(target.getsockname()) as tx:
        monkeypatch.setattr("os.getpid", lambda: 1)
        with pytest.raises(ValueError, match="fork"):
            tx.send(b"")


def test_sending_to_nobody_is_no_error():
    with plain_socket() as gone:
        address = gone.getsockname()
    with Sender(address) as tx:
        assert [tx.send(random_bytes(99_999)) for _ in range(3)] == [0, 1, 2]


def test_closing_or_dropping_a_receiver_ends_its_threads():
    def threads():
        return sum(t.name in ("dunnage-reader", "dunnage-receiver") for t in threading.enumerate())

    rx = Receiver()
    threading.Timer(0.05, rx.close).start()
    with pytest.raises(ValueError, match="closed"):
        rx.receive()
    address = Receiver().address
    gc.collect()
    wait_until(lambda: not threads())
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as again:
        again.bind(address)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda to: Sender(to, loss=5), ValueError, "fraction"),
        (lambda to: Sender(to, rate=0), ValueError, "rate"),
        (lambda to: Sender(to, packet_bytes=70_000), ValueError, "packet_bytes"),
        (lambda to: Sender(to, key=b""), ValueError, "empty"),
        (lambda to: Sender(to, key=b"k", raw=True), ValueError, "raw"),
        (lambda to: Sender(to, code=LDGM()), ValueError, "raw"),
        (lambda to: Sender(("127.0.0.1", 0)), ValueError, "port 0"),
        (lambda to: Sender("::1:80"), ValueError, "IPv6"),
        (lambda to: Sender(to).send(np.broadcast_to(0, 1 << 30)), ValueError, "past the limit"),
        (lambda to: Sender(to).send(np.array([None])), TypeError, "objects"),
        (lambda to: Receiver(to), OSError, "cannot listen on 127.0.0.1"),
        (lambda to: Receiver(70_000), ValueError, "65535"),
        (lambda to: Receiver().receive(-1), ValueError, "timeout"),
        (lambda to: Receiver().receive(0), TimeoutError, "no frame"),
    ],
)
def test_bad_input_is_refused(call, error, cause):
    with plain_socket() as taken, pytest.raises(error, match=cause):
        call(taken.getsockname())
