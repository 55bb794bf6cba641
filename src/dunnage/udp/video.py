"""UltraGrid's uncompressed video: the header before a picture, and pictures in four tiles."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..layout import real

# The tile, a word that UltraGrid ignores, the length, the width, the height, the codec, the rate.
_HEADER = struct.Struct(">IIIHH4sI")
HEADER_BYTES = _HEADER.size
# Packets whose matrix has this seed hold the quarters of one picture, row by row.
TILED_SEED, TILES = 0x444E_5434, 4
MOST_PACKET_BYTES = 9000
# UltraGrid gives up on a picture a second after its first packet.
MOST_SECONDS = 0.95

# By the bytes of a pixel.
_CODECS = {3: ("RGB", b"RGB2"), 4: ("RGBA", b"RGBA"), 2: ("UYVY", b"UYVY")}
_MOST_FRAMES, _MOST_DIVISOR, _NTSC = 1023, 15, 1.001


class Video(NamedTuple):
    """A received picture, as a raw frame's `video`.

    Args:
        image: uint8 of shape (h, w, c), on the frame's device.
        codec: "RGB", "RGBA" or "UYVY", for a `c` of 3, 4 or 2.
        fps: the rate that its header states.
        tile: its number, if it is one of several that UltraGrid has sent side by side.

    >>> with dn.udp.Receiver(raw=True) as rx, dn.udp.Sender(rx.address, raw=True) as tx:
    ...     _ = tx.send_video(np.zeros((2, 6, 4), "u1"), fps=25)
    ...     video = rx.receive_frame(10).video
    >>> video.image.shape, video.codec, video.fps
    ((2, 6, 4), 'RGBA', 25.0)
    """

    image: Any
    codec: str
    fps: float
    tile: int = 0


def check_picture(shape: tuple[int, ...], dtype: object) -> None:
    if dtype != np.uint8:
        raise TypeError(f"a picture holds uint8, not {dtype}")
    if len(shape) != 3 or shape[2] not in _CODECS:
        raise ValueError(
            f"a picture is (h, w, 3) RGB, (h, w, 4) RGBA or (h, w, 2) UYVY, not {shape}"
        )
    if not 0 < min(shape[:2]) <= max(shape[:2]) <= 0xFFFF:
        raise ValueError(
            f"UltraGrid takes pictures of 1 to 65,535 rows and columns, not {shape[:2]}"
        )
    if shape[2] == 2 and shape[1] % 2:
        raise ValueError(f"UYVY has pixels in pairs, so its width cannot be {shape[1]}")


def rate_word(fps: float) -> int:
    fps = real(fps, "fps", 1e-3, _MOST_FRAMES)
    for inverted, rate in enumerate((fps, 1 / fps)):
        for seconds in range(1, _MOST_DIVISOR + 1):
            for slowed, factor in enumerate((1, _NTSC)):
                frames = round(exact := rate * seconds * factor)
                if frames <= _MOST_FRAMES and abs(frames - exact) < 2e-4 * exact:
                    return frames << 19 | seconds << 15 | slowed << 14 | inverted << 13
    raise ValueError(f"UltraGrid's header cannot say {fps:g} frames a second; try a rounder rate")


def write_video_header(shape: Sequence[int], rate: int, tile: int = 0) -> bytes:
    height, width, depth = shape
    return _HEADER.pack(
        tile << 22, 0, height * width * depth, width, height, _CODECS[depth][1], rate
    )


def read_video_header(start: bytes, nbytes: int) -> tuple[tuple[int, int, int], Video] | None:
    """The shape and the Video of a picture of `nbytes` with this start, or None if it is none."""
    if len(start) < HEADER_BYTES:
        return None
    number, _, length, width, height, name, rate = _HEADER.unpack_from(start)
    depth = next((depth for depth, (_, known) in _CODECS.items() if known == name), 0)
    if not 0 < length == height * width * depth == nbytes - HEADER_BYTES:
        return None
    fps = (
        (rate >> 19 & _MOST_FRAMES) / (rate >> 15 & _MOST_DIVISOR or 1) / _NTSC ** (rate >> 14 & 1)
    )
    fps = 1 / fps if fps and rate >> 13 & 1 else fps
    return (height, width, depth), Video(None, _CODECS[depth][0], fps, number >> 22)


def tiles_of(image: Any) -> list[Any]:
    height, width = image.shape[0] // 2, image.shape[1] // 2
    return [image[y : y + height, x : x + width] for y in (0, height) for x in (0, width)]


def joined(tiles: Sequence[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
    """The header and the bytes of the picture that these payloads are the quarters of."""
    found = [read_video_header(tile[:HEADER_BYTES].tobytes(), len(tile)) for tile in tiles]
    if found[0] is None or any(each is None or each[0] != found[0][0] for each in found):
        raise ValueError("the tiles are not of one picture")
    height, width, depth = shape = found[0][0]
    check_picture(whole := (2 * height, 2 * width, depth), np.uint8)
    image, rate = np.empty(whole, np.uint8), _HEADER.unpack_from(tiles[0].data)[-1]
    for part, tile in zip(tiles_of(image), tiles, strict=True):
        part[...] = tile[HEADER_BYTES:].reshape(shape)
    if image.size >= 1 << 32:
        raise ValueError("the picture is too large")
    return [np.frombuffer(write_video_header(whole, rate), np.uint8), image.reshape(-1)]
