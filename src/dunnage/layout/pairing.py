"""Pairing two layouts of the same values into moves that skip the message between them."""

import math
from collections.abc import Iterator

from .casts import paired_cast
from .index import Step
from .layouts import Layout
from .moves import Item, Level, Move, Run
from .scalars import Scalar


def pair_layouts(src: Layout, dst: Layout) -> list[Move] | None:
    """Moves from one native layout to another, or None if their loops do not line up."""
    if dst.dense:
        return [move.shifted(0, dst.bounds[0]) for move in src.moves]
    if src.dense:
        return [move.shifted(0, src.bounds[0]).reversed() for move in dst.moves]
    if len(src.moves) != 1 or len(dst.moves) != 1:
        return None
    size = math.gcd(*(sum(run.dst_size for run in side.moves[0].item) for side in (src, dst)))
    reader, writer = _with_item_size(src.moves[0], size), _with_item_size(dst.moves[0], size)
    if reader is None or writer is None:
        return None
    levels = _pair_levels(list(reader.levels), list(writer.levels))
    if levels is None:
        return None
    item = tuple(_pair_runs(reader.item, writer.item))
    if reader.item[0].casts or writer.item[0].casts:
        if len(reader.item + writer.item) > 2:
            return None
        item = (paired_cast(reader.item[0], writer.item[0]),)
    return [Move(reader.src_offset, writer.src_offset, levels, item)]


def _with_item_size(move: Move, size: int) -> Move | None:
    total = sum(run.dst_size for run in move.item)
    if total == size:
        return move
    run = move.item[0]
    if len(move.item) > 1 or size % run.dst.size:
        return None
    level = Level(total // size, Step(size // run.dst.size * run.src.size), Step(size))
    return move._replace(levels=(*move.levels, level), item=(run.cut(0, size // run.dst.size),))


def _pair_levels(reads: list[Level], writes: list[Level]) -> tuple[Level, ...] | None:
    paired = []
    while reads:
        turns = min(reads[-1].turns, writes[-1].turns)
        steps = []
        for levels in (reads, writes):
            level = levels.pop()
            if level.turns != turns:
                if level.turns % turns or not level.strided:
                    return None
                outer = Step(level.src.stride * turns), Step(level.dst.stride * turns)
                levels.append(Level(level.turns // turns, *outer))
            steps.append(level.src)
        paired.append(Level(turns, *steps))
    return tuple(reversed(paired))


def _pair_runs(reads: Item, writes: Item) -> Iterator[Run]:
    for read in reads:
        for write in writes:
            start = max(read.dst_offset, write.dst_offset)
            stop = min(read.dst_offset + read.dst_size, write.dst_offset + write.dst_size)
            if start < stop:
                # Native runs are bytes unless they are swapped, so the wider side gives the width.
                size = max(read.src.size, write.src.size)
                yield Run(
                    read.src_offset + start - read.dst_offset,
                    write.src_offset + start - write.dst_offset,
                    (stop - start) // size,
                    Scalar("bits", size, read.src.swapped),
                    Scalar("bits", size, write.src.swapped),
                )
