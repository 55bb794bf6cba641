"""Planning a permutation for a GPU: its tile, its words, and the tables that its kernel reads."""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...kernel import i32, i64
from ...layout import DST, SRC, Integers, Level, Run, Step, Tile, grown, one_item
from ..items import alignment
from . import tiles
from .kernels import THREADS
from .table import MOST_TURNS, divider

TILE_BYTES = 16 << 10
WANTED = (1, 1)
ORDER = 1
LOOSE = 4
GRAIN = 32
MOST_ROUNDS = 16
TILES_A_BLOCK = 4
LEAST_BLOCKS = 2048
_BANKS = 32


class TilePlan(NamedTuple):
    """The kernel's structure, its blocks, and its tables, which start where the move does."""

    structure: tuple[tuple[str, Hashable], ...]
    blocks: int
    tables: bytes


@lru_cache(maxsize=64)
def plan_tiles(levels: tuple[Level, ...], run: Run, starts: tuple[int, int]) -> TilePlan | None:
    """For strided levels over one run, whose ends start at addresses with these low bits."""
    aligned = alignment(starts[DST], *(level.dst.stride for level in levels))
    length = math.gcd(run.length, 16 // run.src.size, aligned // run.dst.size)
    if aligned < run.dst.size:
        return None
    unit = run._replace(length=1 if run.casts else length)
    inner = Level(run.length // unit.length, Step(unit.src_size), Step(unit.dst_size))
    levels = (*levels, inner) if inner.turns > 1 else levels
    if max(level.turns for level in levels) > MOST_TURNS:
        return None
    item, budget = one_item(levels, (unit.src_size, unit.dst_size)), TILE_BYTES
    while True:
        tile = grown(item, budget // unit.src_size, WANTED, GRAIN)
        load, (lanes, loose) = _load(tile, starts[SRC]), _store(tile, starts[DST])
        reads = len(tile.run_starts(SRC)) * -(-tile.run_bytes(SRC) // load[0])
        # What a thread reads and writes must fit its registers.
        most = [
            min(MOST_ROUNDS, TILE_BYTES // THREADS // n) for n in (load[0], lanes * unit.src_size)
        ]
        if reads <= most[0] * THREADS and (loose or tile.items <= most[1] * THREADS * lanes):
            break
        budget = (
            min(budget * 7 // 8, 1 << (budget - 1).bit_length() - 1)
            if budget > 4096
            else budget * 3 // 4
        )
    if tile.tiles > MOST_TURNS:
        return None
    counts = (reads, 0 if loose else tile.items // lanes)
    rounds = tuple(
        n // 2 if n > 1 and 2 * count <= n * THREADS else n
        for n, count in zip(most, counts, strict=True)
    )
    reach = max(sum(a.extent * abs(a.strides[side]) for a in tile.axes) for side in (SRC, DST))
    offset = i32 if reach < 1 << 31 else i64
    structure = {
        "unit": unit,
        "load": load,
        "lanes": lanes,
        "rounds": rounds,
        "loose": loose,
        "offset": offset,
    }
    blocks = -(-tile.tiles // min(max(tile.tiles // LEAST_BLOCKS, 1), TILES_A_BLOCK))
    tables = _tables(tile, unit, load[0], lanes, loose, np.dtype(repr(offset)), blocks)
    return TilePlan(tuple(structure.items()), blocks, tables)


def _store(tile: Tile, start: int) -> tuple[int, bool]:
    """The units in a word of the destination, and whether it is loose: aligned only at run time."""
    aligned, (unit, width) = _aligned(tile, DST, start), tile.sizes
    loose = aligned < LOOSE and tile.run_bytes(DST) >= 16
    return min((4 if loose else aligned) // width, 64 // unit), loose


def _aligned(tile: Tile, side: int, start: int) -> int:
    """What both ends of all runs of all tiles are multiples of."""
    cut = [axis for axis in tile.axes if axis.tiles > 1]
    steps = [n * axis.strides[side] for axis in cut for n in (axis.extent, axis.turns)]
    ends = int(np.bitwise_or.reduce(start + tile.run_starts(side)))
    return alignment(ends, tile.run_bytes(side), *steps)


def _load(tile: Tile, start: int) -> tuple[int, int]:
    """The bytes of a source word, and its alignment. Odd ones come from aligned words."""
    aligned, unit = _aligned(tile, SRC, start), tile.sizes[SRC]
    if aligned >= max(4, unit):
        return aligned, aligned
    size = max(unit, min(16, 1 << max(tile.run_bytes(SRC).bit_length() - 3, 0)))
    return (size, aligned) if size >= 4 else (max(unit, aligned), aligned)


def _tables(
    tile: Tile, unit: Run, size: int, lanes: int, loose: bool, offset: np.dtype[Any], blocks: int
) -> bytes:
    runs, units = [tile.run_starts(side) for side in (SRC, DST)], tile.length(tile.chain(DST))
    last_word, piece = tile.run_bytes(SRC) - size, tiles.piece_bytes(unit, size)
    words = np.minimum(np.arange(0, tile.run_bytes(SRC), size), last_word)
    reads, writes = len(words), np.arange(0, units + (lanes - 1) * loose, lanes)

    # For each unit in the destination's order: its source run, and its place in that run.
    chain, order = tile.chain(SRC), tile.chain(DST) + tile.others(DST, tile.chain(DST))
    counts, step = [0] * len(tile.axes), 1
    for number in tile.others(SRC, chain):
        counts[number], step = step, step * tile.axes[number].extent
    within = tile.offsets(order, [s * (n in chain) for n, s in enumerate(tile.strides(SRC))])
    within -= within.min()
    word = within // size
    byte = within - np.minimum(word * size, last_word)
    word += tile.offsets(order, counts) * reads
    pad, pitch = _padding(word, byte // piece, len(runs[SRC]) * reads, piece, lanes)
    cells = (word + (word >> pad) + pitch * (byte // piece)) * piece + byte % piece

    cut = [axis for axis in tile.axes if axis.tiles > 1]
    cut.sort(
        key=lambda a: (
            a.extent
            * (min(abs(a.strides[0]), a.strides[1]) if ORDER == 2 else abs(a.strides[ORDER]))
        )
    )
    axes = b"".join(
        np.array(
            [a.tiles, *divider(a.tiles), a.extent, a.turns - a.extent, 0, 0, 0], "u4"
        ).tobytes()
        + np.array(a.strides, "i8").tobytes()
        for a in cut
    )
    sources, targets = (
        np.add.outer(runs[SRC], words),
        np.add.outer(runs[DST], writes * unit.dst_size),
    )
    firsts = np.add.outer(np.arange(len(runs[DST])) * units, writes) | writes << 16
    tables = [
        axes,
        sources.astype(offset).tobytes(),
        targets.astype(offset).tobytes(),
        # A loose word may look up a few cells before the first, and after the last.
        firsts.astype("u4").tobytes() * loose + bytes(32),
        cells.astype("u2").tobytes() + bytes(32),
    ]
    tables = [table + bytes(-len(table) % 16) for table in tables]
    places = 16 * tiles.HEADER_GROUPS + np.cumsum(list(map(len, tables[:-1])))
    header = [sources.size, targets.size, tile.tiles, blocks, pad, pitch, units, len(cut), *places]
    return b"".join([np.array(header, "u4").tobytes(), *tables])


def _padding(
    words: Integers, pieces: Integers, count: int, size: int, lanes: int
) -> tuple[int, int]:
    """The padding of shared memory with which the first warps meet the fewest bank conflicts.

    One spare piece follows every 2**pad, and the arrays of pieces are `pitch` apart.
    """
    banks = _BANKS * 4 // max(size, 4)
    firsts = slice(0, min(len(words) // (banks * lanes), 8) * banks * lanes, lanes)
    words, pieces = (each[firsts].reshape(-1, banks) for each in (words, pieces))
    pads = np.array([31, 5, 6, 7, 8, 9, 10]).repeat(7)
    least = -(-(count + (count >> pads)) // banks) * banks
    pitches = least + np.tile([0, 1, 2, 4, 8, 16, 11], 7) % banks
    cells = words + (words >> pads[:, None, None]) + pitches[:, None, None] * pieces
    cells = np.sort(cells * size // max(size, 4), axis=-1)
    # Threads that read one word do not conflict.
    distinct = np.diff(cells, axis=-1, prepend=-1) != 0
    hits = ((cells % banks)[..., None] == np.arange(banks)) & distinct[..., None]
    best = int(hits.sum(axis=2).max(axis=2, initial=0).sum(axis=1).argmin())
    return int(pads[best]), int(pitches[best])
