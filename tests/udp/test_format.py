"""The bytes on the wire, written and read here in plain Python, and spoiled at random."""

import hmac
import json
import random
import struct

import numpy as np
import pytest
from arrays import NESTED, random_bytes
from ldgm import reference_block, reference_rows
from relay import all_frames, packets_of, plain_socket, play, sealed, spoiled

from dunnage.fec import LDGM
from dunnage.udp import Receiver
from dunnage.udp.frames import read_header, write_header

ROWS = reference_rows(8, 8, 3, 1)


def raw_packet(block, start, stop, number=0, first=0x80, optional=b"", padding=b""):
    words = struct.pack(">5I", number, start, len(block), 8 << 19 | 8 << 6 | 3, 1)
    return (
        struct.pack(">BBHII", first, 22, 0, 0, 7) + optional + words + block[start:stop] + padding
    )


def framed_packet(payload, number=0):
    block = reference_block(ROWS, 8, payload)
    return sealed(raw_packet(block, 0, None, number, 0x90, b"DN\0\2\1\0\0\1" + bytes(4)))


def frame_bytes(fields, values=b"", order=b"<"):
    text = json.dumps(fields).encode()
    return struct.pack(">4sBcHQd", b"DNFR", 1, order, len(text), 9, 1.5) + text + values


@pytest.mark.parametrize(
    ("nbytes", "slices"), [(3000, [1128] * 5 + [376]), (16_000, [1368, 636] * 16)]
)
def test_raw_packets_are_ultragrids(nbytes, slices):
    x = bytes(random_bytes(nbytes))
    _, packets = packets_of(b"", x, raw=True, code=LDGM(8, 8, 3))
    block, starts = reference_block(ROWS, 8, x), np.cumsum([0, *slices]).tolist()
    expected = [raw_packet(block, a, b, 1) for a, b in zip(starts, starts[1:], strict=False)]  # noqa: RUF007
    assert [p[12:] for p in packets] == [p[12:] for p in expected]
    assert [p[:2] for p in packets] == [b"\x80\x16"] * (len(slices) - 1) + [b"\x80\x96"]
    assert set(np.diff([int.from_bytes(p[2:4]) for p in packets]) % 65536) == {1}


def test_a_raw_receiver_takes_any_slices_and_rtps_optional_parts():
    x, rng = bytes(random_bytes(5000)), random.Random(1)
    block = reference_block(ROWS, 8, x)
    options = [(0x80, b"", b""), (0xB1, bytes(4) + b"ab\0\1wxyz", b"\0\0\3")]
    packets = [
        raw_packet(block, start, start + rng.randint(101, 300), 5, *rng.choice(options))
        for start in range(700, len(block), 101)
    ]
    with Receiver(raw=True) as rx:
        play(rx, rng.sample(packets, len(packets)))
        frame = rx.receive_frame(5)
    assert (bytes(frame.array), frame.sequence, rx.stats.repaired) == (x, 5, 1)


def test_raw_numbers_may_be_damaged_very_late_or_far_ahead():
    block = reference_block(ROWS, 8, b"x")
    numbers = [2000, 900_000, 2001, 5, 2001, 4000, 4000, 4001]
    with Receiver(raw=True, frame_timeout=0) as rx, plain_socket() as source:
        for number in numbers:
            play(rx, [raw_packet(block, 0, None, number)], source)
        assert [frame.sequence for frame in all_frames(rx)] == [2000, 2001, 4000, 4001]
    assert rx.stats.lost == 1998


@pytest.mark.parametrize(
    ("nbytes", "loss", "version"),
    [(64_000, 0.05, b"\1\1"), (5001, 0.05, b"\2\1"), (64_000, "auto", b"\2\3")],
)
def test_packets_carry_zlibs_checksum_and_an_hmac(nbytes, loss, version):
    (packets,) = packets_of(random_bytes(nbytes), key=b"k", loss=loss)
    for packet in packets:
        assert packet[12:20] == b"DN\0\2" + version + b"\0\1"
        assert packet == sealed(packet[:-16]) + hmac.digest(b"k", packet[:-16], "sha256")[:16]


def test_a_frame_from_a_big_endian_machine():
    values = np.arange(6, dtype=">i4")
    packet = framed_packet(frame_bytes({"dtype": ">i4", "shape": [2, 3]}, values.tobytes(), b">"))
    with Receiver() as rx:
        play(rx, [packet])
        play(rx, [packet])
        frame, out = rx.receive_frame(5), np.zeros((2, 3), "i4")
        rx.receive_frame(5, out)
    assert frame.array.tolist() == out.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (frame.array.dtype, frame.sequence, frame.timestamp) == (">i4", 9, 1.5)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "|O8", "shape": [1]},
        {"dtype": "<f8", "shape": [10**12]},
        {"dtype": "<f8", "shape": [0, 2**61]},
        {"dtype": "<f8", "shape": [-1]},
        {"dtype": "<f8", "shape": [100]},
        {"dtype": "__import__('os')", "shape": []},
        {"dtype": {"fields": [["a", "|u1", [], 0]], "size": 2**30}, "shape": [1]},
        {"dtype": {"fields": [["a", "|u1", [], -8]], "size": 1}, "shape": [1]},
        [],
    ],
)
def test_an_unsound_frame_is_lost_and_the_next_arrives(fields):
    good = frame_bytes({"dtype": "|u1", "shape": []}, b"\7")
    with Receiver() as rx:
        play(rx, [framed_packet(frame_bytes(fields, bytes(8))), framed_packet(good, 1)])
        assert (rx.receive(5), rx.stats.lost) == (7, 1)


@pytest.mark.parametrize("raw", [False, True])
def test_fuzzed_packets_do_no_harm(raw):
    x, rng = random_bytes(4000), random.Random(raw)
    seeds, good = packets_of(x, x, raw=raw)
    packets = [spoiled(rng, rng.choice(seeds), rng.choice([48, 150])) for _ in range(4000)]
    with Receiver(raw=raw, max_memory=20 << 20) as rx, plain_socket() as other:
        play(rx, packets)
        assert raw or all(np.array_equal(frame.array, x) for frame in all_frames(rx))
        # With their checksums made right, they get past the first check.
        play(rx, [] if raw else list(map(sealed, packets)))
        all_frames(rx)
        play(rx, good, other)
        assert any(np.array_equal(frame.array, x) for frame in all_frames(rx))
        assert rx.stats.rejected > 1000


def test_fuzzed_headers_are_read_or_refused():
    rng, sound = (
        random.Random(0),
        write_header(1, 2.0, [((3, 4), NESTED)] * 2, ["a", "b"], {"step": [7, 1.5]}),
    )
    header = read_header(sound)
    assert (*header[:2], *header.items[1][:2], *header[4:]) == (
        1,
        2.0,
        (3, 4),
        NESTED,
        ["a", "b"],
        '{"step": [7, 1.5]}',
    )
    read = 0
    for _ in range(20_000):
        try:
            header = read_header(spoiled(rng, sound, len(sound)))
        except ValueError:
            continue
        read += 1
        for item in header.items:
            assert not item.dtype.hasobject
            assert np.empty(0, item.packed).astype(item.dtype).dtype == item.dtype
    assert 100 < read < 10_000
