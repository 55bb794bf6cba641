"""UltraGrid's receiver, modelled in NumPy from the format alone."""

import functools
import struct

import numpy as np
from ldgm import reference_rows


@functools.cache
def checks_of(k, m, c, seed):
    assert 64 <= k <= 8191
    assert 64 <= m <= 8191
    assert 2 <= c <= 63
    assert c * k <= 24_576
    rows = reference_rows(k, m, c, seed)
    rows = [[*row, *range(max(k, k + n - 1), k + n + 1)] for n, row in enumerate(rows)]
    assert max(map(len, rows)) <= 128
    return rows


def payloads(packets):
    """What its four passes make of one frame's packets, tile by tile. None if one stays broken."""
    tiles = {}
    for packet in packets:
        assert packet[1] & 0x7F == 22
        assert len(packet) <= 9000
        number, offset, nbytes, *recipe = struct.unpack_from(">5I", packet, 12)
        if number >> 22 not in tiles:
            tiles[number >> 22] = np.zeros(nbytes, "u1"), np.zeros(nbytes, bool), recipe
        data, came, _ = tiles[number >> 22]
        data[offset:][: len(packet) - 32] = np.frombuffer(packet, "u1", offset=32)
        came[offset:][: len(packet) - 32] = True
    found = [decoded(*tiles[tile]) for tile in sorted(tiles)]
    return None if None in found or not found else found


def decoded(data, came, recipe):
    k, m, c = recipe[0] >> 19, recipe[0] >> 6 & 0x1FFF, recipe[0] & 63
    symbols, checks = data.reshape(k + m, -1), checks_of(k, m, c, recipe[1])
    assert symbols.shape[1] <= 65_535
    lost = set(np.flatnonzero(~came.reshape(k + m, -1).all(1)).tolist())
    for _ in range(4):
        for row in checks:
            if len(unknown := lost.intersection(row)) == 1:
                symbols[[*unknown]] = 0
                symbols[[*unknown]] = np.bitwise_xor.reduce(symbols[row])
                lost -= unknown
    if min(lost, default=k) < k:
        return None
    return data[4:][: int.from_bytes(data[:4], "little")].tobytes()


def shown(packets):
    """The FourCC, the rate's word and the picture, whose four tiles go row by row."""
    if (found := payloads(packets)) is None:
        return None
    pictures = []
    for tile, payload in enumerate(found):
        number, _, length, width, height, name, rate = struct.unpack_from(">3I2H4sI", payload)
        assert (number >> 22, length) == (tile, len(payload) - 24)
        pictures.append(np.frombuffer(payload, "u1", offset=24).reshape(height, width, -1))
    if len(pictures) == 4:
        pictures = [np.vstack([np.hstack(pictures[:2]), np.hstack(pictures[2:])])]
    return name, rate, *pictures
