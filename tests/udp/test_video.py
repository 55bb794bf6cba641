import base64
import hashlib
import json
import os
import random
import struct
import subprocess
import time
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import ultragrid
from arrays import download, twin_of
from relay import all_frames, packets_of, plain_socket, play, relay, spoiled

import dunnage as dn
from dunnage.fec import LDGM
from dunnage.udp import Receiver, Sender

VECTORS = Path(os.environ.get("DUNNAGE_TEST_VECTORS", Path(__file__).parents[3] / "shared/vectors"))
SIZES = [(720, 1280), (1080, 1920), (2160, 3840)]
FOURCCS = {2: b"UYVY", 3: b"RGB2", 4: b"RGBA"}


def picture(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, "u1")


def video_packets(image, fps=30, **options):
    send = lambda sender, frame: sender.send_video(frame, fps)  # noqa: E731
    return packets_of(image, send=send, raw=True, rate=50e6, **options)[0]


@pytest.mark.parametrize(
    "shape",
    [(1, 2, 2), (48, 64, 4), (240, 320, 3), *((*size, 2) for size in SIZES), (2160, 3840, 3)],
)
def test_four_passes_repair_a_picture(shape):
    image, rng = picture(*shape), random.Random(0)
    packets = video_packets(image)
    assert image.nbytes < 100_000 or sum(len(p) + 28 for p in packets) < 2.2 * image.nbytes
    for _ in range(max(2, min(20, 20_000 // len(packets)))):
        left = [packet for packet in packets if rng.random() > 0.05]
        name, rate, found = ultragrid.shown(left)
        assert (name, rate) == (FOURCCS[shape[2]], 30 << 19 | 1 << 15)
        assert np.array_equal(found, image)
    with Receiver(raw=True) as rx:
        play(rx, left)
        assert np.array_equal(rx.receive_frame(10).video.image, image)


def test_the_model_fails_where_only_a_full_decoder_succeeds():
    image, rng = picture(720, 1280, 2), random.Random(0)
    packets = video_packets(image, code=LDGM(1400, 130, 5))
    left = [packet for packet in packets if rng.random() > 0.05]
    assert ultragrid.shown(left) is None
    with Receiver(raw=True) as rx:
        play(rx, left)
        assert np.array_equal(rx.receive_frame(10).video.image, image)


def test_a_picture_too_large_for_one_code_goes_in_tiles(device):
    image = picture(2160, 3840, 4)
    packets = video_packets(twin_of(image, device), loss=0.1)
    assert len(ultragrid.payloads(packets)) == 4
    left = [packet for n, packet in enumerate(packets) if n % 17]
    assert np.array_equal(ultragrid.shown(left)[2], image)
    with Receiver(raw=True) as rx:
        play(rx, left)
        assert np.array_equal(rx.receive_frame(10).video.image, image)


def test_tiles_survive_far_more_than_the_declared_loss():
    image, rng = picture(2160, 3840, 4), random.Random(0)
    _, packets = packets_of(
        b"",
        image,
        send=lambda tx, x: tx.send_video(x) if len(x) else tx.send(x),
        raw=True,
        loss=0.1,
        rate=60e6,
    )
    for _ in range(3):
        left = [packet for packet in packets if rng.random() > 0.16]
        assert np.array_equal(ultragrid.shown(left)[2], image)


def test_a_sender_that_has_sent_tiles_keeps_to_them():
    def send(sender, image):
        sender.send_video(image)
        with pytest.raises(ValueError, match="expects tiles"):
            sender.send_video(picture(3, 4, 3))

    images = picture(2160, 3840, 4), picture(48, 64, 3)
    _, packets = packets_of(*images, send=send, raw=True, rate=50e6)
    assert len(ultragrid.payloads(packets)) == 4
    assert np.array_equal(ultragrid.shown(packets)[2], images[1])


def test_raw_bytes_of_any_size_suit_four_passes():
    rng = random.Random(1)
    frames = [rng.randbytes(int(1.9**power)) for power in range(1, 20)]
    for frame, packets in zip(frames, packets_of(*frames, raw=True, burst=4), strict=True):
        start = rng.randrange(len(packets))
        left = [packet for packet in packets[:start] + packets[start + 4 :] if rng.random() > 0.05]
        assert ultragrid.payloads(left) == [frame]


def test_pictures_go_from_any_device_to_any_other(device):
    image = picture(3, 80, 60)
    with Receiver(raw=True) as rx, Sender(rx.address, raw=True) as tx:
        for fps in (29.97, 0.5, 12.5):
            tx.send_video(twin_of(image, device).T, fps)
        tx.send(b"no picture, though it is as long as the header of one")
        out = dn.empty((60, 80, 3), "u1", device)
        frames = [
            rx.receive_frame(10, device=device),
            rx.receive_frame(10, out),
            rx.receive_frame(10),
        ]
        assert rx.receive_frame(10).video is None
    for video, fps in zip((frame.video for frame in frames), (30 / 1.001, 0.5, 12.5), strict=True):
        assert (video.codec, video.fps, video.image.shape) == ("RGB", fps, (60, 80, 3))
        assert download(video.image) == image.T.tobytes()


@pytest.mark.parametrize(
    ("image", "fps", "options", "cause"),
    [
        (np.zeros((4, 4, 3)), 30, {}, "uint8"),
        (np.zeros((4, 4), "u1"), 30, {}, "RGB"),
        (np.zeros((4, 3, 2), "u1"), 30, {}, "pairs"),
        (np.zeros((1, 70_000, 3), "u1"), 30, {}, "65,535"),
        (np.zeros((4, 4, 3), "u1"), 2000, {}, "fps"),
        (np.zeros((4, 4, 3), "u1"), 30, {"raw": False}, "raw=True"),
        (np.zeros((4, 4, 3), "u1"), 30, {"code": LDGM(8000, 800, 5)}, "UltraGrid cannot"),
        (np.zeros((720, 1280, 2), "u1"), 30, {"rate": 2e6}, "needs a rate of 2,"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 4)), 30, {}, "UltraGrid's limits"),
    ],
)
def test_what_ultragrid_cannot_take_is_refused(image, fps, options, cause):
    with (
        plain_socket() as listener,
        Sender(listener.getsockname(), **{"raw": True, **options}) as tx,
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            tx.send_video(image, fps)
        with pytest.raises(TimeoutError):
            listener.recv(1)


def plain_packets(image, number):
    height, width, depth = image.shape
    data, words = image.tobytes(), (width, height, FOURCCS[depth], 25 << 19 | 1 << 15)
    return [
        struct.pack(">BBHII3I2H4sI", 0x80, 20, 0, 0, 7, number, start, len(data), *words)
        + data[start:][:1000]
        for start in range(0, len(data), 1000)
    ]


def test_video_without_a_code_is_whole_or_lost():
    image = picture(48, 64, 4)
    with Receiver(raw=True) as rx:
        play(rx, plain_packets(image, 1)[1:] + plain_packets(image, 2)[::-1])
        (frame,) = all_frames(rx)
    assert (frame.sequence, frame.video.codec, frame.video.fps, rx.stats.lost) == (2, "RGBA", 25, 1)
    assert np.array_equal(frame.video.image, image)


def test_fuzzed_video_does_no_harm():
    image, rng = picture(6, 8, 3), random.Random(0)
    seeds = [plain_packets(image, n)[0] for n in range(1500)]
    coded = video_packets(image)[0]
    # The seed that announces tiles, and each tile's number.
    seeds += [
        coded[:12] + (n % 4 << 22 | 2000 + n // 4).to_bytes(4) + coded[16:28] + b"DNT4" + coded[32:]
        for n in range(1500)
    ]
    with Receiver(raw=True, max_memory=20 << 20, max_queued=4000) as rx:
        play(rx, [spoiled(rng, p, 60) if rng.random() < 0.4 else p for p in seeds])
        videos = [frame.video for frame in all_frames(rx) if frame.video]
    assert {video.image.shape for video in videos} >= {(6, 8, 3), (12, 16, 3)}
    assert rx.stats.rejected > 100


def test_frames_recorded_from_ultragrid():
    if not (VECTORS / "ultragrid.jsonl").exists():
        pytest.skip("UltraGrid's recorded frames are not here")
    for case in map(json.loads, (VECTORS / "ultragrid.jsonl").read_text().splitlines()):
        packets = list(map(base64.b64decode, case["packets"]))
        with Receiver(raw=True) as rx:
            play(rx, packets)
            video = rx.receive_frame(10).video
        assert (video.codec, *video.image.shape[:2]) == (
            case["codec"],
            case["height"],
            case["width"],
        )
        assert video.fps == pytest.approx(case["fps"], 1e-4)
        expected = hashlib.shake_128(case["name"].encode()).digest(video.image.nbytes)
        assert video.image.tobytes() == expected
        assert packets[0][1] & 0x7F == 20 or ultragrid.shown(packets)[2].tobytes() == expected


@contextmanager
def running_ultragrid(folder, *arguments):
    program = os.environ.get("DUNNAGE_TEST_ULTRAGRID") or pytest.skip(
        "DUNNAGE_TEST_ULTRAGRID does not name UltraGrid's program"
    )
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [program, *arguments, "127.0.0.1"],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        try:
            yield
            assert process.poll() is None, (folder / "log").read_text()
        finally:
            process.kill()


def free_port():
    """RTP takes an even one, and the next."""
    with plain_socket() as opened:
        return opened.getsockname()[1] // 2 * 2


@pytest.mark.parametrize("code", ["LDGM:512:384:5", "none"])
@pytest.mark.parametrize(("height", "width"), SIZES)
def test_pictures_from_a_running_ultragrid(tmp_path, height, width, code):
    (image := picture(height, width, 2)).tofile(tmp_path / "picture")
    card = f"testcard:size={width}x{height}:codec=UYVY:fps=6:file=picture:still"
    with Receiver(free_port(), raw=True) as rx:
        ports = f"{free_port()}:{rx.address[1]}"
        with running_ultragrid(tmp_path, "-t", card, "-f", code, "-P", ports):
            for _ in range(3):
                video = rx.receive_frame(30).video
                assert (video.codec, video.fps) == ("UYVY", 6)
                assert np.array_equal(video.image, image)


@pytest.mark.parametrize(
    ("shape", "loss"), [*(((*size, 2), 0.05) for size in SIZES), ((2160, 3840, 4), 0.1)]
)
def test_a_running_ultragrid_shows_pictures_through_loss(tmp_path, shape, loss):
    image, rng, port, count = picture(*shape), random.Random(0), free_port(), 50
    lose = lambda packet: [packet] if packet and rng.random() > loss else []  # noqa: E731
    seen = set()

    def collect():
        """It writes a file for each tile."""
        paths = sorted((tmp_path / "shown").glob("0*"))
        for files in [list(group) for _, group in groupby(paths, lambda path: path.name[:8])][:-1]:
            parts = [np.fromfile(path, "u1") for path in files]
            if len(parts) == 4:
                tiles = np.reshape(parts, (2, 2, shape[0] // 2, -1))
                parts = [tiles.transpose(0, 2, 1, 3).ravel()]
            assert np.array_equal(parts[0][1:], image.ravel()[1:])
            seen.add(int(parts[0][0]))
            for path in files:
                path.unlink()

    with (
        running_ultragrid(tmp_path, "-d", "dump:shown", "-P", f"{port}:{free_port()}"),
        relay(("127.0.0.1", port), lose) as address,
        Sender(address, loss, 60e6, raw=True) as tx,
    ):
        # It sets itself up on the first frames, and shows a frame once later ones come.
        for number in range(count + 10):
            image[0, 0, 0] = number
            tx.send_video(image, 5)
            time.sleep(0.3 if number < 6 else 0.05)
            collect()
    print(f"{shape}: {len(seen & set(range(6, 6 + count)))} of {count} shown")
    assert len(seen & set(range(6, 6 + count))) >= 0.98 * count
