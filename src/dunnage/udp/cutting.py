"""Choosing how a frame travels: its blocks, their code, and the bytes that a packet holds."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ..fec import (
    LDGM,
    LENGTH_BYTES,
    MOST_REED_SOLOMON_SYMBOLS,
    ULTRAGRID_ENTRIES,
    ULTRAGRID_LEAST,
    ULTRAGRID_SYMBOL_BYTES,
    Link,
    ReedSolomon,
    choose,
    for_four_passes,
    packet_slices,
    symbol_bytes,
)
from . import video
from .packets import MOST_BLOCKS

FAILURES = 1e-3
_LEAST_MARGIN = 0.05
# Larger blocks would need a little less parity, but much more time to solve.
_BLOCK_SOURCES = 2048
_LEAST_ROOM = 128
# What a packet costs beside its slice: its headers, and as much again for handling it.
_PACKET_COST, _MOST_HEADERS = 150, 80
_LEAST_SOURCES, _LEAST_PACKETS, _MOST_REPEATED = 128, 8, 64

_code = lru_cache(maxsize=64)(LDGM)


class FrameCut(NamedTuple):
    """How a frame is sent. Each block holds `share` bytes of it, and each packet `room` of a block.

    If `copies` is not 0, the sources are sent that many times, with no parity.
    """

    code: LDGM | ReedSolomon
    blocks: int
    share: int
    room: int
    copies: int = 0


def large_frame(nbytes: int, room: int, link: Link) -> FrameCut:
    most = _BLOCK_SOURCES * (room // 4 * 4) - LENGTH_BYTES
    if (count := math.ceil(nbytes / most)) > MOST_BLOCKS:
        raise ValueError(
            f"a frame of {nbytes:,} bytes is past the limit of {MOST_BLOCKS * most:,}, which grows "
            "with packet_bytes"
        )
    share = math.ceil(nbytes / count)
    return one_block(_rounded_up(share) if share < most // 8 else share, room, link, count)


def _rounded_up(number: int, digits: int = 5) -> int:
    """Round up to `digits` significant bits, so that similar sizes share one costly code search."""
    step = 1 << max(number.bit_length() - digits, 0)
    return -(-number // step) * step


def one_block(share: int, room: int, link: Link, blocks: int = 1) -> FrameCut:
    # A small frame in a few full packets would need many times its size in parity.
    room = min(room, _LEAST_ROOM * (1 + share // 1024), max(4, 8 * share // max(link.burst, 1)))
    return FrameCut(_code(*choose(link, share, (room,), FAILURES / blocks)), blocks, share, room)


def small_frame(nbytes: int, room: int, link: Link) -> FrameCut | None:
    """A Reed-Solomon code with one symbol in each packet, or None if that takes too many."""
    code = _cheapest(_rounded_up(nbytes), room, link) or _cheapest(nbytes, room, link)
    return code and FrameCut(code, 1, nbytes, code.symbol_bytes(nbytes))


@lru_cache(maxsize=1024)
def _cheapest(nbytes: int, room: int, link: Link) -> ReedSolomon | None:
    least = -(-(nbytes + LENGTH_BYTES) // (room // 4 * 4))
    codes = [ReedSolomon(k, m) for k in range(least, least + 4) if (m := _parity(k, link))]
    return min(
        codes,
        key=lambda code: code.block_bytes(nbytes) + _PACKET_COST * (code.k + code.m),
        default=None,
    )


@lru_cache(maxsize=1024)
def _parity(k: int, link: Link) -> int | None:
    m = 1
    while k + m <= MOST_REED_SOLOMON_SYMBOLS:
        if (worst := link.worst(k + m, 0.4 * FAILURES)) <= m:
            return m
        m = worst
    return None


def for_ultragrid(
    nbytes: int, room: int, link: Link, blocks: int = 1, seed: int = 1
) -> FrameCut | None:
    """The cheapest way that is within UltraGrid's limits and suits its decoder, if there is one.

    The code depends only on a rounded number of packets, so a new size rarely needs a new search.
    """
    failures, cuts = FAILURES / blocks, []
    size = symbol_bytes(nbytes, ULTRAGRID_LEAST)
    packets = -(-ULTRAGRID_LEAST // (room // size)) if size <= room else _MOST_REPEATED + 1
    if packets <= _MOST_REPEATED:
        copies = math.ceil(math.log(0.4 * failures / packets, link.loss)) if link.loss else 1
        copies = max(2, copies + -(-link.burst // packets) * (link.burst > 1))
        code = _code(ULTRAGRID_LEAST, ULTRAGRID_LEAST, 5, seed)
        cuts.append(FrameCut(code, blocks, nbytes, room, copies))
    for k, group, pieces in _layouts(nbytes, room) if packets > 1 else ():
        if found := for_four_passes(k, group, pieces, link, failures, seed):
            size = symbol_bytes(nbytes, k)
            cuts.append(FrameCut(_code(*found, seed), blocks, nbytes, min(group * size, room)))
    return min(cuts, key=_cost, default=None)


def picture(
    shape: tuple[int, ...], room: int, link: Link, code: LDGM | None, rate: float, tiling: bool
) -> FrameCut:
    """Cut a picture: in one piece if UltraGrid can take that, and else in tiles.

    Once UltraGrid has had tiles it expects them, which is what `tiling` says.
    """
    (height, width, depth), nbytes = shape, video.HEADER_BYTES + math.prod(shape)
    if code and (objections := code.ultragrid_objections(nbytes)):
        raise ValueError(f"UltraGrid cannot take this picture in {code}: {objections[0]}")
    whole = FrameCut(code, 1, nbytes, room) if code else None
    if not (code or tiling):
        whole = for_ultragrid(nbytes, room, link)
    if whole and _wire_bytes(whole) <= rate * video.MOST_SECONDS:
        return whole
    halves = not (height % 2 or width % (4 if depth == 2 else 2))
    share = video.HEADER_BYTES + math.prod(shape) // video.TILES
    tiled = None
    for worse in _worse_links(link) if halves and not code else ():
        tiled = for_ultragrid(share, room, worse, video.TILES, video.TILED_SEED)
        if tiled and _wire_bytes(tiled) <= rate * video.MOST_SECONDS:
            return tiled
    if cuts := [cut for cut in (whole, tiled) if cut]:
        raise ValueError(
            "UltraGrid waits only a second for a picture's packets, so this one needs a rate of "
            f"{math.ceil(min(map(_wire_bytes, cuts)) / video.MOST_SECONDS):,} bytes a second"
        )
    if tiling and not halves:
        raise ValueError(
            f"UltraGrid expects tiles once it has had some, and {shape} cannot be halved for them"
        )
    tiles = "nor does any for a quarter of it" if halves else "and it cannot be halved for tiles"
    raise ValueError(
        f"no code within UltraGrid's limits takes a picture of {shape} through a loss of "
        f"{link.loss:.1%} and bursts of {link.burst}, {tiles}"
    )


def _worse_links(link: Link) -> Iterator[Link]:
    """The link with less and less extra loss, from about twice the declared loss down to none.

    One tile that UltraGrid cannot repair stops it for good, so tiles get all the margin that the
    rate and its limits allow.
    """
    for margin in (1, 0.75, 0.5, 0.25):
        yield link._replace(loss=min(link.loss + margin * max(link.loss, _LEAST_MARGIN), 0.5))
    yield link


def _wire_bytes(cut: FrameCut) -> int:
    symbols = cut.code.k + cut.code.m * (not cut.copies)
    slices = packet_slices(symbols, cut.code.symbol_bytes(cut.share), cut.room)
    return cut.blocks * (cut.copies or 1) * (int(slices[-1]) + _MOST_HEADERS * len(slices))


def _cost(cut: FrameCut) -> float:
    symbols = cut.copies * cut.code.k or cut.code.k + cut.code.m
    return symbols * symbol_bytes(cut.share, cut.code.k) * (1 + _PACKET_COST / cut.room)


def _layouts(nbytes: int, room: int) -> Iterator[tuple[int, int, int]]:
    """The layouts to try, as (k, symbols in a packet, packets for a symbol)."""
    total, room = nbytes + LENGTH_BYTES, room // 4 * 4
    for c in (5, 4):
        most = ULTRAGRID_ENTRIES // c
        pieces = -(-total // (most * room))
        count = _rounded_up(max(-(-total // (pieces * room)), _LEAST_PACKETS), 3)
        while (group := -(-_LEAST_SOURCES // count)) * symbol_bytes(
            nbytes, count * group
        ) > pieces * room:
            count = _rounded_up(count + 1, 3)
        k = min(count * group, most)
        if symbol_bytes(nbytes, k) <= ULTRAGRID_SYMBOL_BYTES:
            yield k, group, pieces
        if pieces == 1:
            return
