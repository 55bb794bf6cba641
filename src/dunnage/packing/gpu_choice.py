"""Choosing a GPU kernel for each move of a batch, so that they need few launches."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ..kernel import KernelFunction
from ..layout import Level, Move, Run, Step
from .gpu_kernels import THREADS, copy_records, copy_words, transpose_tiles
from .gpu_table import MOST_TURNS, Entry, Pattern
from .items import alignment

# Below this many words, moving narrower ones costs less than a launch of their own.
_OWN_LAUNCH_WORDS = 1 << 19
_LARGE_LAUNCH = 16 << 20
_LONG_RUN = 1 << 16
_TILED_ITEMS = 1 << 12
_SHARED_BYTES = 32 << 10


class Kind(NamedTuple):
    """Moves of one kind share a launch. `indexed` is their pattern, up to the last index."""

    function: KernelFunction
    indexed: Pattern
    structure: tuple[tuple[str, Hashable], ...]


def choose(moves: Sequence[Move], low_bits: Sequence[int]) -> dict[Kind, list[Entry]]:
    """The launches for normalised moves, given the low four bits of each slot's address."""
    kinds: dict[Kind, list[Entry]] = {}
    plain: list[tuple[Move, int]] = []
    for move in (part for whole in moves for part in _parts(whole)):
        run = move.item[0]
        if len(move.item) > 1 or run.converts:
            chosen = _records(move, low_bits)
        elif not (chosen := _tiles(move, low_bits)):
            widest = alignment(run.src_size, _aligns(move, low_bits)[1])
            plain.append((move, max(widest, run.src.size)))
        for kind, entry in chosen:
            kinds.setdefault(kind, []).append(entry)

    # Small moves of the same conversion settle for the narrowest word that any of them needs.
    small = [(m, size) for m, size in plain if m.nbytes // size < _OWN_LAUNCH_WORDS]
    narrowest: dict[Hashable, int] = {}
    for move, size in small:
        narrowest[move.item[0].src] = min(size, narrowest.get(move.item[0].src, size))
    sized = []
    for move, size in plain:
        common = narrowest.get(move.item[0].src, size)
        size = min(size, common) if move.nbytes // common < _OWN_LAUNCH_WORDS else size
        sized.append((move, move.item[0]._replace(length=size // move.item[0].src.size)))
    aligns: dict[Run, tuple[int, int]] = {}
    for move, word in sized:
        src, dst = aligns.get(word, (word.src_size, word.src_size))
        own = _aligns(move, low_bits)
        aligns[word] = (min(src, own[0]), min(dst, own[1]))
    # Deep unrolling suits a large gather, but makes scattered stores and small launches slower.
    large = sum(move.nbytes for move, _ in sized) >= _LARGE_LAUNCH
    gathering = large and all(_is_run(move.reversed()) for move, _ in sized)
    for move, word in sized:
        unroll = 8 if gathering or word.src_size < 16 else 2
        for kind, entry in _words(move, word, aligns[word], unroll):
            kinds.setdefault(kind, []).append(entry)
    return kinds


def _parts(move: Move) -> Iterator[Move]:
    run = move.item[0]
    if len(move.item) > 1 and not move.levels:
        yield from move.runs()
    elif (
        len(move.item) == 1 and not run.converts and run.src_size > _LONG_RUN and run.src_size % 16
    ):
        # A few odd bytes at the end should not make the whole run go in narrow words.
        body = run.src_size // 16 * 16 // run.src.size
        yield move._replace(item=(run.cut(0, body),))
        yield from move._replace(item=(run.cut(body, run.length),)).runs()
    else:
        yield move


def _aligns(move: Move, low_bits: Sequence[int]) -> tuple[int, int]:
    src = [low_bits[move.src_slot] + move.src_offset, *(level.src.stride for level in move.levels)]
    dst = [low_bits[move.dst_slot] + move.dst_offset, *(level.dst.stride for level in move.levels)]
    return alignment(*src), alignment(*dst)


def _pattern(move: Move) -> Pattern:
    widths = [(level.src.width, level.dst.width) for level in reversed(move.levels)]
    while widths and widths[-1] == (0, 0):
        widths.pop()
    return tuple(widths)


def _in_units(move: Move, unit: Run) -> Move:
    """A move of one run, as one whose innermost level steps over parts of that run."""
    inner = Level(move.item[0].length // unit.length, Step(unit.src_size), Step(unit.dst_size))
    levels = (*move.levels, inner) if inner.turns > 1 else move.levels
    return move._replace(levels=levels, item=(unit,))


def _countable(move: Move) -> Iterator[Move]:
    """The move in parts whose items a kernel can count."""
    if move.items <= MOST_TURNS:
        yield move
        return
    turns = move.levels[0].turns
    size = max(1, MOST_TURNS // (move.items // turns))
    for start in range(0, turns, size):
        yield from _countable(move.cut(start, min(start + size, turns)))


def _words(move: Move, word: Run, aligns: tuple[int, int], most: int) -> list[tuple[Kind, Entry]]:
    chosen = []
    for part in _countable(_in_units(move, word)):
        unroll = 1 if len(part.levels) > 4 else most
        structure = (("word", word), ("aligns", aligns), ("unroll", unroll))
        entry = Entry(part, -(-part.items // (unroll * THREADS)))
        chosen.append((Kind(copy_words, _pattern(part), structure), entry))
    return chosen


def _records(move: Move, low_bits: Sequence[int]) -> list[tuple[Kind, Entry]]:
    if len(move.item) == 1:
        move = _in_units(move, move.item[0]._replace(length=1))
    chosen = []
    for part in _countable(move):
        # A dense side is moved from its start in whole tiles, so only the start's alignment counts.
        dense = (_is_dense(part), _is_dense(part.reversed()) and not part.item[0].combines)
        starts = _aligns(part._replace(levels=()), low_bits)
        aligns = tuple(
            start if d else whole
            for start, whole, d in zip(starts, _aligns(part, low_bits), dense, strict=True)
        )
        sizes = (sum(run.src_size for run in part.item), sum(run.dst_size for run in part.item))
        if sum(sizes) * THREADS > _SHARED_BYTES and all(dense):
            dense, aligns = (False, True), (_aligns(part, low_bits)[0], starts[1])
        unroll = max(1, min(8, 64 // max(sizes)))
        structure = (("item", part.item), ("aligns", aligns), ("dense", dense), ("unroll", unroll))
        entry = Entry(part, -(-part.items // (unroll * THREADS)))
        chosen.append((Kind(copy_records, _pattern(part), structure), entry))
    return chosen


def _is_dense(move: Move) -> bool:
    """Whether the move reads one run of bytes, item after item, that fits shared memory."""
    size = sum(run.src_size for run in move.item)
    return 0 < size * THREADS <= _SHARED_BYTES and _is_run(move)


def _is_run(move: Move) -> bool:
    size = 0
    for run in sorted(move.item):
        if run.src_offset != size:
            return False
        size += run.src_size
    for level in reversed(move.levels):
        if level.src != Step(size):
            return False
        size *= level.turns
    return True


def _tiles(move: Move, low_bits: Sequence[int]) -> list[tuple[Kind, Entry]]:
    """The move as a tiled transpose, if its ends lie close together along different levels."""
    word, size = move.item[0], move.item[0].src_size
    if (
        len(move.levels) < 2
        or move.items < _TILED_ITEMS
        or size != alignment(size, *_aligns(move, low_bits))
    ):
        return []
    *outer, across = move.levels
    along = min(outer, key=lambda level: level.src.pace() or float("inf"))
    if not (along.strided and across.strided and 0 < along.src.pace() < min(across.src.pace(), 32)):
        return []
    outer.remove(along)
    shape = _tile_shape(across.turns, along.turns, size)
    if 4 * min(shape[0], across.turns) * min(shape[1], along.turns) < shape[0] * shape[1]:
        return []
    counts = [
        Level(-(-level.turns // edge), Step(level.src.stride * edge), Step(level.dst.stride * edge))
        for level, edge in ((along, shape[1]), (across, shape[0]))
    ]
    tiles = move._replace(levels=(*outer, *counts))
    if tiles.items > MOST_TURNS:
        return []
    strides = (across.src.stride, along.src.stride, across.dst.stride, along.dst.stride)
    kind = Kind(transpose_tiles, _pattern(tiles), (("word", word), ("shape", shape)))
    return [(kind, Entry(tiles, tiles.items, (across.turns, along.turns, *strides)))]


def _tile_shape(across: int, along: int, size: int) -> tuple[int, int]:
    items = 1024 if size == 16 else 2048 if size == 8 else 4096
    short = min(across, along)
    if short > 16:
        return (items // 64, 64) if size <= 4 else (items // 32, 32)
    edge = short if short <= 8 else 16
    # Whole rounds of the block's threads must fill a tile.
    long = max(THREADS, items // edge // THREADS * THREADS) if edge <= 8 else items // edge
    return (edge, long) if across < along else (long, edge)
