"""Planning a permutation for a GPU: its tile, its words, and the tables that its kernel reads."""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...kernel import i32, i64
from ...layout import DST, SRC, Integers, Level, Run, Step, Tile, grow_tile, one_item_tile
from ..items import alignment
from . import tiles
from .kernels import SECTOR, THREADS
from .table import MOST_TURNS, divider

# A warp writes a line at once.
_LINE = 128


class GpuTilePlan(NamedTuple):
    """The kernel's structure and grid, and its tables, which start where the move does."""

    structure: tuple[tuple[str, Hashable], ...]
    threads: int
    blocks: int
    tables: bytes
    # The bytes at their start that all threads read alike.
    head: int


class _Load(NamedTuple):
    """The bytes of a source word, the source's alignment, and whether it is loose."""

    size: int
    aligned: int
    loose: bool


@lru_cache(maxsize=64)
def plan_tiles(levels: tuple[Level, ...], run: Run, starts: tuple[int, int]) -> GpuTilePlan | None:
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
    item, budget = one_item_tile(levels, (unit.src_size, unit.dst_size)), tiles.TILE_BYTES
    while True:
        most = budget // unit.src_size
        tile = min(
            grow_tile(item, most, (1, 1), SECTOR),
            grow_tile(item, most, (1, 1), _LINE, True),
            key=_cost,
        )
        if _destination_word(tile, starts[DST])[1]:
            # Each loose run ends in two partial sectors, which are slow to write.
            tile = grow_tile(item, most, (1, 3), SECTOR)
        load, (lanes, loose) = _source_word(tile, starts[SRC]), _destination_word(tile, starts[DST])
        read = len(tile.run_starts(SRC)) * _slot(tile, load)
        # Reading a loose tile's last word may go some way past its end.
        staged = (tile.items * unit.dst_size + 3 * SECTOR) * loose
        if max(read * (33 if load.loose else 36) // 32, staged) <= tiles.shared_bytes(load.loose):
            break
        budget = budget * 3 // 4
    if tile.tiles > MOST_TURNS:
        return None
    reach = max(sum(a.extent * abs(a.strides[side]) for a in tile.axes) for side in (SRC, DST))
    offset = i32 if reach < 1 << 31 else i64
    structure = {"unit": unit, "load": tuple(load), "lanes": lanes, "offset": offset}
    # Fetching whole lines wastes bandwidth on a short run, unless it is exactly one aligned line.
    structure["lines"] = tile.run_bytes(SRC) >= 2 * _LINE or (
        tile.run_bytes(SRC) == _LINE == _run_alignment(tile, SRC)
    )
    tables = _tables(tile, unit, load, lanes, loose, np.dtype(repr(offset)))
    head = 16 * (tiles.HEADER_GROUPS + tiles.AXIS_GROUPS * sum(a.tiles > 1 for a in tile.axes))
    # Tables with an entry for every unit are large. Fewer, larger blocks leave them more of L1.
    threads = THREADS * (2 if load.size == unit.src_size in (4, 8) else 1)
    structure["held"] = -(-tile.items // (lanes * threads)) * loose
    structure["ends"] = SECTOR * (2 if tile.run_bytes(DST) % SECTOR else 1) * loose
    return GpuTilePlan(tuple(structure.items()), threads, tile.tiles, tables, head)


def _cost(tile: Tile) -> float:
    """A tile's rough time relative to a copy. Short runs add to it, more so if they cut lines."""
    ends = sum((8 + (_LINE - _run_alignment(tile, n)) / 8) / tile.run_bytes(n) for n in (SRC, DST))
    return tile.overlap * (1 + ends + 1024 / (tile.items * tile.sizes[SRC]))


def _run_alignment(tile: Tile, side: int) -> int:
    """The alignment, up to a line's, of the distances between runs."""
    steps = [axis.extent * axis.strides[side] for axis in tile.axes if axis.tiles > 1]
    return math.gcd(_LINE, int(np.gcd.reduce(tile.run_starts(side))), *steps)


def _destination_word(tile: Tile, start: int) -> tuple[int, bool]:
    """The units in a word of the destination, and whether it is loose: aligned only at run time."""
    aligned, (unit, width) = _aligned(tile, DST, start), tile.sizes
    loose = aligned < 4 and tile.run_bytes(DST) >= 16
    return min((16 if loose else aligned) // width, 64 // unit), loose


def _aligned(tile: Tile, side: int, start: int) -> int:
    """The alignment, up to 16, of both ends of every run in every tile."""
    cut = [axis for axis in tile.axes if axis.tiles > 1]
    steps = [n * axis.strides[side] for axis in cut for n in (axis.extent, axis.turns)]
    ends = int(np.bitwise_or.reduce(start + tile.run_starts(side)))
    return alignment(ends, tile.run_bytes(side), *steps)


def _source_word(tile: Tile, start: int) -> _Load:
    aligned, unit = _aligned(tile, SRC, start), tile.sizes[SRC]
    # A loose run takes two more words of shared memory, so its words must be short beside it.
    size = max(aligned, min(16, 1 << max(tile.run_bytes(SRC).bit_length() - 3, 0)))
    if aligned < unit or (aligned < 4 and size >= max(4, 2 * aligned)):
        return _Load(size, aligned, True)
    return _Load(aligned, aligned, False)


def _slot(tile: Tile, load: _Load) -> int:
    """A source run's bytes in shared memory. The tile's start and the run's may each shift it."""
    return (tile.run_bytes(SRC) + (1 + 2 * load.loose) * (load.size - 1)) & -load.size


def _tables(
    tile: Tile, unit: Run, load: _Load, lanes: int, loose: bool, offset: np.dtype[Any]
) -> bytes:
    runs, units = [tile.run_starts(side) for side in (SRC, DST)], tile.length(tile.chain(DST))
    size, length, writes = load.size, tile.run_bytes(SRC), np.arange(0, units, lanes)
    # A byte of each word that a source run touches.
    reads = np.minimum(np.arange(0, length + size - load.aligned, size), length - load.aligned)

    # For each unit in the destination's order: its source run, and its place in that run.
    chain, order = tile.chain(SRC), tile.chain(DST) + tile.others(DST, tile.chain(DST))
    counts, step = [0] * len(tile.axes), 1
    for number in tile.others(SRC, chain):
        counts[number], step = step, step * tile.axes[number].extent
    within = tile.offsets(order, [s * (n in chain) for n, s in enumerate(tile.strides(SRC))])
    run, slots = tile.offsets(order, counts), np.arange(len(runs[SRC])) * _slot(tile, load)
    slots += runs[SRC] % size * load.loose
    cells = slots[run] + within - within.min()
    # Padding goes between words, or between a loose source's runs.
    pieces = run if load.loose else cells // size

    targets = np.add.outer(runs[DST], writes * unit.dst_size).ravel()
    if loose:
        # The words go back to shared memory, with no gaps between the runs.
        targets = np.arange(0, tile.items, lanes) * unit.dst_size
    cells, pieces = (np.resize(each, (len(targets), lanes)) for each in (cells, pieces))
    if lanes > 1:
        group, row = _LINE // (lanes * unit.dst_size), len(cells if units % lanes else writes)
        turns = _neighbours_together(cells[:, 0], row, group)
        targets, cells, pieces = targets[turns], cells[turns], pieces[turns]
    fewest = -(-32 * size // _slot(tile, load)) if load.loose else 8
    pad = _padding(cells[:, 0], pieces[:, 0], size, unit.src_size, fewest)
    cells += (pieces >> pad) * size
    slots += (np.arange(len(slots)) >> pad) * size

    cut = [axis for axis in tile.axes if axis.tiles > 1]
    cut.sort(key=lambda axis: axis.extent * abs(axis.strides[DST]))
    axes = b"".join(
        np.array(
            [a.tiles, *divider(a.tiles), a.extent, a.turns - a.extent, 0, 0, 0], "u4"
        ).tobytes()
        + np.array(a.strides, "i8").tobytes()
        for a in cut
    )
    sources = np.add.outer(runs[SRC], reads)
    tables = [
        axes,
        sources.astype(offset).tobytes(),
        targets.astype(offset).tobytes(),
        runs[DST].astype(offset).tobytes() * loose,
        cells.astype("u2").tobytes(),
        np.add.outer(slots, reads).astype("u2").tobytes() * load.loose,
    ]
    tables = [table + bytes(-len(table) % 16) for table in tables]
    *places, last = 16 * tiles.HEADER_GROUPS + np.cumsum(list(map(len, tables[:-1])))
    header = [sources.size, targets.size, last if load.loose else pad, len(cut), *places]
    header += [len(runs[DST]), tile.run_bytes(DST)]
    header += divider(max(1, tile.run_bytes(DST) // tiles.LOOSE_WORD))
    return b"".join([np.array(header, "u4").tobytes(), *tables])


def _neighbours_together(places: Integers, length: int, group: int) -> Integers:
    """An order for the words of all runs, of which `places` has each one's first unit.

    Each `group` of words stays together, and is followed by the group that lies next in the source.
    Such groups read the same words of shared memory. A long run's would cause bank conflicts.
    """
    numbers = np.arange(len(places))
    return np.argsort(places[numbers - numbers % length % group], kind="stable")


def _padding(cells: Integers, pieces: Integers, size: int, unit: int, fewest: int) -> int:
    """The pad with fewest bank conflicts in the first warps.

    A spare word follows each 2**pad pieces, which are at least `fewest`.
    """
    bank = max(unit, 4)
    banks = 128 // bank
    pads = np.array([31, *range(10, (fewest - 1).bit_length() - 1, -1)])[:, None, None]
    cells, pieces = (
        each[: min(len(each) // banks, 16) * banks].reshape(-1, banks) for each in (cells, pieces)
    )
    cells = np.sort((cells + (pieces >> pads) * size) // bank, axis=-1)
    # Threads that read one word do not conflict.
    distinct = np.diff(cells, axis=-1, prepend=-1) != 0
    hits = ((cells % banks)[..., None] == np.arange(banks)) & distinct[..., None]
    return int(pads.flat[hits.sum(axis=2).max(axis=2, initial=0).sum(axis=1).argmin()])
