"""Named arrays, meta, small frames and bursts."""

import itertools
import math
import random
import struct
import tracemalloc

import numpy as np
import pytest
from arrays import NESTED, download, expected_message, random_array, random_bytes, twin_of
from relay import all_frames, packets_of, plain_socket, play, sealed

import dunnage as dn
from dunnage.udp import Receiver, Sender


@pytest.mark.parametrize("rows", [0, 5, 40_000])
def test_named_arrays_and_meta(device, rows):
    arrays = {
        "u": random_array((rows, 9)),
        "é/\0": random_array((rows,), NESTED),
        "n": np.int8(3)[...],
    }
    meta = {"step": np.int64(7), "big": 10**30, "list": (1.5, None, True, "\ud800")}
    with Receiver() as rx, Sender(rx.address) as tx:
        for _ in range(2):
            tx.send({**arrays, "u": twin_of(arrays["u"], device)}, meta=meta)
        tx.send({})
        frame = rx.receive_frame(10)
        out = {name: np.zeros(array.shape, array.dtype) for name, array in arrays.items()}
        out["u"] = dn.empty((rows, 9), "f8", device)
        for wrong in (out["u"], {"u": out["u"]}, {**out, "n": np.zeros(2, "i1")}):
            with pytest.raises(ValueError, match="next frame"):
                rx.receive_frame(10, wrong)
        assert not out["é/\0"].view("u1").any()
        rx.receive_frame(10, out)
        assert rx.receive(10) == {}
    assert frame.meta == {"step": 7, "big": 10**30, "list": [1.5, None, True, "\ud800"]}
    assert [(n, a.dtype, a.shape, expected_message(a)) for n, a in frame.array.items()] == [
        (n, a.dtype, a.shape, expected_message(a)) for n, a in arrays.items()
    ]
    assert (download(out["u"]), out["n"]) == (arrays["u"].tobytes(), 3)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("frame", "meta", "cause"),
    [
        ({1: b"x"}, None, "must be text"),
        ({"step": 3}, None, "'step' is no array"),
        ({"": b"x"}, None, "1 to 255"),
        ({"x" * 256: b"x"}, None, "1 to 255"),
        ({str(n): b"x" for n in range(257)}, None, "256 arrays"),
        (b"x", "x" * 66_000, "65,535"),
        (b"x", {1: 2}, "text for keys"),
        (b"x", np.zeros(2), "meta holds"),
        (b"x", [math.nan], "no nan"),
        (b"x", nested(17), "16 deep"),
    ],
    ids=range(10),
)
def test_what_is_past_a_limit_is_refused_and_takes_no_number(frame, meta, cause):
    with Receiver() as rx, Sender(rx.address) as tx:
        with pytest.raises((TypeError, ValueError), match=cause):
            tx.send(frame, meta=meta)
        assert tx.send(b"y", meta=["x" * 65_000, nested(15)]) == 0
        assert rx.receive_frame(10).meta == ["x" * 65_000, nested(15)]


def times(a, b):
    """In GF(256)."""
    product = 0
    for bit in range(8):
        product ^= a * (b >> bit & 1)
        a = a << 1 ^ 0x11D * (a >> 7)
    return product


@pytest.mark.parametrize("nbytes", [0, 64, 4000])
def test_a_small_frames_parity_is_a_cauchy_codes_and_any_k_packets_do(nbytes):
    x = random_bytes(nbytes)
    (packets,) = packets_of(x)
    code, seed = struct.unpack_from(">2I", packets[0], 36)
    k, m, symbols = code >> 19, code >> 6 & 0x1FFF, [packet[44:] for packet in packets]
    assert (len(packets), code & 63, seed) == (k + m, 0, 0)
    for row in range(k, k + m):
        factors = [next(f for f in range(256) if times(f, row ^ j) == 1) for j in range(k)]
        terms = [[times(f, byte) for byte in symbols[j]] for j, f in enumerate(factors)]
        assert np.bitwise_xor.reduce(terms).tolist() == list(symbols[row])
    with Receiver() as rx:
        for some in itertools.combinations(packets, k):
            play(rx, some)
            assert np.array_equal(rx.receive(10), x)


@pytest.mark.parametrize("loss", [0.01, 0.05, 0.2, 0.5])
def test_small_frames_have_the_parity_that_the_binomial_law_asks_for(loss):
    frames = [random_bytes(nbytes) for nbytes in (1, 64, 1400, 4096, 20_000, 63_999)]
    with Receiver() as rx:
        for x, packets in zip(frames, packets_of(*frames, loss=loss), strict=True):
            k, n = int.from_bytes(packets[0][36:40]) >> 19, len(packets)
            assert sum(math.comb(n, j) * (1 - loss) ** j * loss ** (n - j) for j in range(k)) < 1e-3
            play(rx, packets[-k:])
            assert np.array_equal(rx.receive(10), x)


def test_small_frames_cost_little():
    tiny, small = packets_of(random_bytes(64), random_bytes(4096))
    assert len(tiny) <= 4
    assert sum(len(packet) + 28 for packet in small) <= 1.9 * 4096


@pytest.mark.parametrize(
    ("nbytes", "burst"), [(64, 10), (4000, 30), (4000, 400), (100_000, 50), (3_000_000, 1000)]
)
def test_a_frame_survives_its_burst_beside_random_loss(nbytes, burst):
    x, rng = random_bytes(nbytes), random.Random(0)
    (packets,) = packets_of(x, burst=burst)
    with Receiver() as rx:
        for start in np.linspace(0, len(packets) - burst, 5).astype(int):
            left = packets[:start] + packets[start + burst :]
            play(rx, [packet for packet in left if rng.random() > 0.05])
            assert np.array_equal(rx.receive(10), x)


def test_a_version_from_the_future_is_counted_and_the_next_frame_arrives():
    first, second = packets_of(b"a", b"b")
    with Receiver() as rx, plain_socket() as source:
        play(rx, [sealed(packet[:16] + b"\3" + packet[17:]) for packet in first] + second, source)
        assert [bytes(frame.array) for frame in all_frames(rx)] == [b"b"]
        assert rx.stats.rejected == len(first)


def test_a_flood_of_junk_keeps_within_the_memory_limit():
    """Each packet opens a large frame, or is a whole one whose meta swells when it is parsed."""
    rng, limit = random.Random(0), 8 << 20
    ((swelling, *_),) = packets_of(b"", send=lambda tx, x: tx.send(x, meta=[[]] * 400))
    opening = packets_of(random_bytes(1 << 20))[0][0]
    with Receiver(max_memory=limit, max_in_flight=10**6, max_queued=10**6) as rx:
        play(rx, [swelling, opening])
        tracemalloc.start()
        try:
            for packet in (opening, swelling):
                junk = (packet[:8] + rng.randbytes(4) + packet[12:] for _ in range(2000))
                play(rx, list(map(sealed, junk)))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert rx.stats.lost > 3000
    # The junk itself takes 3 MB.
    assert peak < limit + (5 << 20)


def test_a_frame_shows_its_meta_and_video_and_its_copies_keep_them():
    with Receiver() as rx, Sender(rx.address) as tx:
        tx.send(b"x", meta={"step": 7})
        frame = rx.receive_frame(10)
    with Receiver(raw=True) as rx, Sender(rx.address, raw=True) as tx:
        tx.send_video(np.zeros((2, 2, 3), "u1"))
        picture = rx.receive_frame(10)
    assert repr(frame).startswith("Frame(array=array([120], dtype=uint8), sequence=0, ")
    assert repr(frame).endswith(f"sender={frame.sender}, meta={{'step': 7}}, video=None)")
    assert repr(picture).endswith(f", meta=None, video={picture.video})")
    changed = frame._replace(sequence=5)
    assert (changed.sequence, changed.meta, frame.sequence) == (5, {"step": 7}, 0)
    assert picture._replace(sequence=5).video is picture.video
