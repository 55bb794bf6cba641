"""Cutting moves into smaller ones: by message range, and by size."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from .index import Step
from .moves import Level, Move, Run


def message_part(move: Move, start: int, stop: int, *, split_values: bool) -> Iterator[Move]:
    """The part of a layout's move that fills the message bytes [start, stop)."""
    low, high = move.dst_bounds()
    if high <= start or stop <= low:
        return
    if start <= low and high <= stop:
        yield move
    elif move.levels:
        level = move.levels[0]
        low, high = move._replace(levels=move.levels[1:]).dst_bounds()
        turns = range(level.turns)
        first = bisect_left(turns, start - low, key=level.dst.offset)
        last = bisect_right(turns, stop - high, key=level.dst.offset)
        if first < last:
            yield move.cut(first, last)
        for turn in sorted({first - 1, last}):
            if turn in turns:
                yield from message_part(
                    move.cut(turn, turn + 1), start, stop, split_values=split_values
                )
    else:
        for run in move.item:
            yield from _run_within(move, run, start, stop, split_values)


def _run_within(move: Move, run: Run, start: int, stop: int, split_values: bool) -> Iterator[Move]:
    size, origin = run.dst.size, move.dst_offset + run.dst_offset
    start, stop = max(start - origin, 0), min(stop - origin, run.dst_size)
    if start >= stop:
        return
    first, last = -(-start // size), stop // size
    if first < last:
        yield move._replace(item=(run.cut(first, last),))
    for value in sorted({first - 1, last}):
        low, high = max(start - value * size, 0), min(stop - value * size, size)
        if low >= high:
            continue
        if not split_values or run.casts:
            begins = origin + value * size
            raise ValueError(
                f"external32 and casts cannot split a value, but this range splits the value "
                f"in message bytes [{begins:,}, {begins + size:,})"
            )
        # A native value can be split into bytes. If it is swapped, they are read backwards.
        whole = run.cut(value, value + 1)
        source, stride = (size - 1, -1) if run.src.swapped else (0, 1)
        byte = Run(whole.src_offset + source, whole.dst_offset, 1)
        levels = (Level(size, Step(stride), Step(1)),)
        yield move._replace(levels=levels, item=(byte,)).cut(low, high)


def cut_to_size(move: Move, limit: int) -> Iterator[Move]:
    """The move in pieces that each write about `limit` bytes at most."""
    if move.nbytes <= limit:
        yield move
    elif move.levels:
        turns = move.levels[0].turns
        size = max(1, limit // (move.nbytes // turns))
        for start in range(0, turns, size):
            yield from cut_to_size(move.cut(start, min(start + size, turns)), limit)
    else:
        for run in move.item:
            size = max(1, limit // run.dst.size)
            for start in range(0, run.length, size):
                yield move._replace(item=(run.cut(start, min(start + size, run.length)),))


def through_buffer(move: Move, slot: int, offset: int) -> tuple[Move, Move]:
    """Split a move into a gather and a scatter, through a buffer at `offset` of `slot`.

    The gather does any conversion.
    """
    inward, outward, size = [], [], 0
    for run in move.item:
        inward.append(run._replace(dst_offset=size))
        outward.append(Run(size, run.dst_offset, run.dst_size))
        size += run.dst_size
    gathers, scatters = [], []
    for level in reversed(move.levels):
        gathers.append(Level(level.turns, level.src, Step(size)))
        scatters.append(Level(level.turns, Step(size), level.dst))
        size *= level.turns
    return (
        Move(move.src_offset, offset, tuple(gathers[::-1]), tuple(inward), move.src_slot, slot),
        Move(offset, move.dst_offset, tuple(scatters[::-1]), tuple(outward), slot, move.dst_slot),
    )
