"""Choosing a GPU kernel for each move of a batch, so that they need few launches."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ...kernel import KernelFunction
from ...layout import Level, Move, Run, Step, item_sizes
from ..items import alignment
from .kernels import THREADS, copy_records, copy_words
from .table import MOST_TURNS, Entry, Pattern
from .tile_plans import plan_tiles
from .tiles import permute_tiles

# Below this many words, moving narrower ones costs less than a launch of their own.
_OWN_LAUNCH_WORDS = 1 << 19
_LARGE_LAUNCH = 16 << 20
_LONG_RUN = 1 << 16
_TILED_VALUES = 1 << 12
_LONGEST_TILED_ITEM = 1024
_SHARED_BYTES = 32 << 10


class LaunchKind(NamedTuple):
    """Moves of one kind share a launch. `indexed` is their pattern, up to the last index."""

    function: KernelFunction
    indexed: Pattern
    structure: tuple[tuple[str, Hashable], ...]
    threads: int = THREADS


def choose(moves: Sequence[Move], low_bits: Sequence[int]) -> dict[LaunchKind, list[Entry]]:
    """The launches for normalised moves, given the low four bits of each slot's address."""
    kinds: dict[LaunchKind, list[Entry]] = {}
    plain: list[tuple[Move, int]] = []
    much = sum(move.nbytes for move in moves) >= _LARGE_LAUNCH
    for move in (part for whole in moves for part in _parts(whole, low_bits)):
        run = move.item[0]
        if len(move.item) > 1 or (run.converts and not run.casts):
            chosen = _records(move, low_bits, much)
        elif run.casts:
            chosen = _tiles(move, low_bits) or _casts(move, low_bits, much, len(moves) == 1)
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
    sharing = Counter(word for _, word in sized)
    for move, word in sized:
        unroll = 8 if gathering or word.src_size < 16 else 2
        if sharing[word] == 1:
            # With no table to look up, 16 bytes per thread give the highest bandwidth.
            unroll = min(8, 16 // word.src_size)
        for kind, entry in _words(move, word, aligns[word], unroll, large and not gathering):
            kinds.setdefault(kind, []).append(entry)
    return kinds if large else _merged(kinds)


def _merged(kinds: dict[LaunchKind, list[Entry]]) -> dict[LaunchKind, list[Entry]]:
    """Merge kinds that differ only in which levels have an index. Kernels test that at run time."""
    families: dict[LaunchKind, list[LaunchKind]] = {}
    for kind in kinds:
        families.setdefault(kind._replace(indexed=()), []).append(kind)
    merged: dict[LaunchKind, list[Entry]] = {}
    for family, members in families.items():
        levels = zip_longest(*(kind.indexed for kind in members), fillvalue=(0, 0))
        widths = [[set(side) for side in zip(*level, strict=True)] for level in levels]
        if any(len(side - {0}) > 1 for level in widths for side in level):
            merged |= {kind: kinds[kind] for kind in members}
            continue
        src, dst = ([max(w[n]) * (-1 if 0 in w[n] else 1) for w in widths] for n in (0, 1))
        either = family._replace(indexed=tuple(zip(src, dst, strict=True)))
        merged[either] = [entry for kind in members for entry in kinds[kind]]
    return merged


def _parts(move: Move, low_bits: Sequence[int]) -> Iterator[Move]:
    run = move.item[0]
    if len(move.item) > 1 and not move.levels:
        yield from move.runs()
    elif len(move.item) == 1 and (run.casts or not run.converts) and run.src_size > _LONG_RUN:
        # A few odd bytes at either end should not make the whole run go in narrow words.
        head = -(low_bits[move.dst_slot] + move.dst_offset) % 16
        alike = alignment(*(level.dst.stride for level in move.levels)) == 16
        first = head // run.dst.size if alike and not head % run.dst.size else 0
        first *= move.nbytes >= _OWN_LAUNCH_WORDS * (head & -head)
        last = run.length - (run.length - first) % max(1, 16 // run.dst.size)
        for start, stop in ((first, last), (0, first), (last, run.length)):
            if start < stop:
                yield from move._replace(item=(run.cut(start, stop),)).runs()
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
    """Rewrite a move of one run so that its innermost level steps over the run in `unit`s."""
    inner = Level(move.item[0].length // unit.length, Step(unit.src_size), Step(unit.dst_size))
    levels = (*move.levels, inner) if inner.turns > 1 else move.levels
    return move._replace(levels=levels, item=(unit,))


def _cut_to_most_turns(move: Move) -> Iterator[Move]:
    """Cut the move into parts whose items a kernel can count in 32 bits."""
    if move.items <= MOST_TURNS:
        yield move
        return
    turns = move.levels[0].turns
    size = max(1, MOST_TURNS // (move.items // turns))
    for start in range(0, turns, size):
        yield from _cut_to_most_turns(move.cut(start, min(start + size, turns)))


def _words(
    move: Move, word: Run, aligns: tuple[int, int], most: int, gaps: bool = False
) -> list[tuple[LaunchKind, Entry]]:
    chosen = []
    for part in _cut_to_most_turns(_in_units(move, word)):
        unroll = min(most, 4) if len(part.levels) > 4 else most
        structure = (("word", word), ("aligns", aligns), ("unroll", unroll), ("gaps", gaps))
        entry = Entry(part, -(-part.items // (unroll * THREADS)))
        chosen.append((LaunchKind(copy_words, _pattern(part), structure), entry))
    return chosen


def _records(move: Move, low_bits: Sequence[int], large: bool) -> list[tuple[LaunchKind, Entry]]:
    if len(move.item) == 1:
        move = _in_units(move, move.item[0]._replace(length=1))
    chosen = []
    for part in _cut_to_most_turns(move):
        # A dense side is moved from its start in whole tiles, so only the start's alignment counts.
        dense = (_is_dense(part), _is_dense(part.reversed()) and not part.item[0].combines)
        starts = _aligns(part._replace(levels=()), low_bits)
        aligns = tuple(
            start if d else whole
            for start, whole, d in zip(starts, _aligns(part, low_bits), dense, strict=True)
        )
        sizes = item_sizes(part.item)
        if sum(sizes) * THREADS > _SHARED_BYTES and all(dense):
            dense, aligns = (False, True), (_aligns(part, low_bits)[0], starts[1])
        # A thread moves its items one after another, so a small launch gives each thread just one.
        unroll = max(1, min(8, 64 // max(sizes))) if large else 1
        structure = (("item", part.item), ("aligns", aligns), ("dense", dense), ("unroll", unroll))
        entry = Entry(part, -(-part.items // (unroll * THREADS)))
        chosen.append((LaunchKind(copy_records, _pattern(part), structure), entry))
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


def _tiles(move: Move, low_bits: Sequence[int]) -> list[tuple[LaunchKind, Entry]]:
    """A tiled launch, if the move is a permutation or its destination is poorly aligned."""
    run, levels = move.item[0], move.levels
    values = move.items * max(1, run.src_size // 16)
    if not levels or values < _TILED_VALUES or not all(level.strided for level in levels):
        return []
    closest = min(levels, key=lambda level: level.src.pace() or math.inf)
    permuted = closest is not levels[-1] and levels[-1].src.stride != 0
    permuted &= run.src_size <= _LONGEST_TILED_ITEM and closest.src.pace() <= max(run.src_size, 31)
    narrow = alignment(run.dst_size, _aligns(move, low_bits)[1]) < 4
    narrow &= move.nbytes >= _OWN_LAUNCH_WORDS and (
        run.dst_size >= 16
        or (levels[-1].dst.stride == run.dst_size and levels[-1].src.pace() <= 16)
    )
    starts = (low_bits[move.src_slot] + move.src_offset, low_bits[move.dst_slot] + move.dst_offset)
    plan = plan_tiles(levels, run, (starts[0] & 15, starts[1] & 15)) if permuted or narrow else None
    if plan is None:
        return []
    entry = Entry(move._replace(levels=()), plan.blocks, plan.tables, plan.head)
    return [(LaunchKind(permute_tiles, (), plan.structure, plan.threads), entry)]


def _casts(
    move: Move, low_bits: Sequence[int], large: bool, lone: bool
) -> list[tuple[LaunchKind, Entry]]:
    run, (src, dst) = move.item[0], _aligns(move, low_bits)
    if dst < run.dst.size:
        return _records(move, low_bits, large)
    lanes = math.gcd(run.length, 16 // max(run.src.size, run.dst.size), dst // run.dst.size)
    word = run._replace(length=lanes)
    gaps = large and not _is_run(move.reversed())
    return _words(move, word, (min(src, word.src_size), word.dst_size), 2 if lone else 4, gaps)
