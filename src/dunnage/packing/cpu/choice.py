"""Choosing a CPU kernel for each move."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...kernel import host_function, vector_bytes
from ...layout import Level, Move, Run, Step, item_sizes
from ..conversions import most_lanes
from .kernels import LINE, Walk, copy_items, copy_runs, stream_runs
from .shuffles import MOST_FIELDS, sieve_group, sieve_items
from .table import ONCE
from .tile_plans import TilePlan, plan_tiles
from .tiles import walk_tiles

_LONGEST_ITEM = 128
_STREAMED_RUN = 512
_CACHED_SPAN = 4 << 20
# Prefetching pays off above this many items read, or written. The store buffer hides write misses.
_CACHED_ITEMS = (1 << 13, 1 << 17)
_SHUFFLED_ITEMS = 1024


class Choice(NamedTuple):
    """A move with its kernel. Threads may cut its two inner levels at multiples of `grains`."""

    move: Move
    kernel: int
    grains: tuple[int, int] = (1, 1)
    streams: bool = False
    tiles: TilePlan | None = None


def fused_rows(moves: Sequence[Move]) -> list[Move]:
    """Fuse pairs of short copies within the same rows of an array, to sweep the rows only once."""
    groups: dict[object, list[Move]] = {}
    for number, move in enumerate(moves):
        run = move.item[0]
        short = len(move.item) == 1 and not run.converts and run.src_size <= LINE
        alike: object = number
        if short and move.src_slot == move.dst_slot and move.items >= _SHUFFLED_ITEMS:
            alike = (move.src_slot, move.levels)
        groups.setdefault(alike, []).append(move)
    fused = []
    for group in groups.values():
        first = group[0]
        shifts = [(m.src_offset - first.src_offset, m.dst_offset - first.dst_offset) for m in group]
        if len(group) == 2 and max(map(abs, shifts[1])) < first.levels[-1].src.pace():
            item = tuple(m.item[0].shifted(*shift) for m, shift in zip(group, shifts, strict=True))
            group = [first._replace(item=item)]
        fused += group
    return fused


def choose(move: Move, streaming: bool) -> Iterator[Choice]:
    run = move.item[0]
    if len(move.item) > 1 and not move.levels:
        # A record that is moved once is not worth a kernel of its own.
        for part in move.runs():
            yield from choose(part, streaming)
    elif run.combines and run.src_size > LINE:
        # The kernels for long runs go over some values twice, which a sum would count twice.
        yield from map(_items, _in_lines(move))
    elif (plan := plan_tiles(move, streaming)) is not None:
        yield Choice(plan.move, host_function(walk_tiles), streams=streaming, tiles=plan)
    elif len(move.item) == 1 and not run.combines and _is_long(run):
        yield _long_runs(move, streaming)
    elif (source_level := _source_level(move)) is None:
        yield _sieve(move) or _items(move)
    else:
        *outer, across = move.levels
        along = outer.pop(source_level)
        yield from map(_items, _in_panels(move, outer, along, across))


def _in_lines(move: Move) -> Iterator[Move]:
    run, length = move.item[0], LINE // move.item[0].src.size
    lines = Level(run.length // length, Step(LINE), Step(LINE))
    yield move._replace(levels=(*move.levels, lines), item=(run.cut(0, length),))
    if run.length % length:
        yield from move._replace(item=(run.cut(lines.turns * length, run.length),)).runs()


def _is_long(run: Run) -> bool:
    if run.converts:
        return run.length >= max(2, most_lanes(run, vector_bytes()))
    return run.src_size > _LONGEST_ITEM


def _long_runs(move: Move, streaming: bool) -> Choice:
    run = move.item[0]
    one = run._replace(length=1)
    inner = Level(run.length, Step(run.src.size), Step(run.dst.size))
    streams = streaming and (run.casts or not run.converts) and run.dst_size >= _STREAMED_RUN
    kernel = host_function(stream_runs if streams else copy_runs, run=one)
    grain = min(run.length, 4096)
    return Choice(
        move._replace(levels=(*move.levels, inner), item=(one,)), kernel, (grain, 1), streams
    )


def _items(move: Move) -> Choice:
    item, run = move.item, move.item[0]
    size = run.src_size
    # Whole words get a kernel for their size. Odd sizes are many, and share kernels.
    exact = (
        len(item) > 1 or run.converts or size.bit_count() == 1 or (size % 4 == 0 and size < LINE)
    )
    if not exact:
        item = (run._replace(length=1 << (run.length.bit_length() - 1)),)
    inner = move.levels[-1] if move.levels else ONCE
    sizes = item_sizes(item)
    walks = tuple(
        Walk(
            step.width,
            size if exact and step.stride == size else None,
            _should_prefetch(step, move, cached),
        )
        for step, size, cached in zip((inner.src, inner.dst), sizes, _CACHED_ITEMS, strict=True)
    )
    return Choice(move, host_function(copy_items, item=item, walks=walks, twice=not exact))


def _should_prefetch(step: Step, move: Move, cached_items: int) -> bool:
    """The hardware prefetcher follows neither an index nor a stride of many lines.

    Prefetching pays off only where the items are unlikely to be in the nearer caches already.
    """
    if step.indices is not None:
        return step.pace() * move.levels[-1].turns > _CACHED_SPAN
    return step.pace() > 2 * LINE and move.items >= cached_items and move.levels[-1].turns >= 64


def _sieve(move: Move) -> Choice | None:
    """Items so close together that it pays to load whole vectors, and shuffle the gaps out."""
    if (
        len(move.item) > 1
        or move.item[0].converts
        or not move.levels
        or move.items < _SHUFFLED_ITEMS
    ):
        return None
    inner, run = move.levels[-1], move.item[0]
    size, stride = run.src_size, inner.src.stride
    if not inner.strided or inner.dst.stride != size or size > 16 or not size <= abs(stride) <= 32:
        return None
    lane = math.gcd(size, stride, 8)
    group = sieve_group(size, vector_bytes())
    if abs(stride) > MOST_FIELDS * lane or inner.turns < 2 * group:
        return None
    return Choice(move, host_function(sieve_items, run=run, stride=stride), (2 * group, 1))


def _source_level(move: Move) -> int | None:
    """The level along which the source lies closer together than along the innermost, if any."""
    if len(move.levels) < 2 or move.items < _SHUFFLED_ITEMS:
        return None
    paces = [level.src.pace() or float("inf") for level in move.levels]
    closest = paces.index(min(paces))
    return closest if paces[closest] < min(paces[-1], LINE) and move.levels[-1].src.stride else None


def _in_panels(move: Move, outer: list[Level], along: Level, across: Level) -> Iterator[Move]:
    """Cut the innermost level, so that the source's lines are still cached when they are reused."""
    panel = 32 if across.src.pace() > LINE else 256
    panels = across.turns // panel
    if panels < 2 or not across.strided:
        yield move._replace(levels=(*outer, along, across))
        return
    steps = Level(panels, Step(across.src.stride * panel), Step(across.dst.stride * panel))
    yield move._replace(levels=(*outer, steps, along, across._replace(turns=panel)))
    if across.turns % panel:
        whole = move._replace(levels=(*outer, along, across))
        yield whole.cut(panels * panel, across.turns, axis=len(outer) + 1)
