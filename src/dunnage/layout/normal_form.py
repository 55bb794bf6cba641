"""Normalising: however a move was spelled, it comes out as the same few loops."""

from collections.abc import Iterable

from .index import Step
from .moves import Item, Level, Move, Run
from .scalars import Scalar


def normalise(move: Move) -> Move:
    """The same move with the fewest levels and the longest runs, writing in rising order.

    The order of the turns is not kept, so no two of them may write the same byte.
    """
    item = join_runs(untyped(run) for run in move.item)
    src = min(run.src_offset for run in item)
    dst = min(run.dst_offset for run in item)
    item = tuple(run.shifted(-src, -dst) for run in item)
    src, dst = src + move.src_offset, dst + move.dst_offset
    levels = []
    for level in move.levels:
        if level.dst.stride < 0 and level.strided:
            last = level.turns - 1
            src, dst = src + last * level.src.stride, dst + last * level.dst.stride
            level = Level(level.turns, Step(-level.src.stride), Step(-level.dst.stride))
        levels.append(level)
    levels.sort(key=lambda level: (level.dst.pace(), level.src.pace()))
    result = Move(src, dst, (), item, move.src_slot, move.dst_slot)
    for level in levels:
        result = enclose(result, level)
    return result


def enclose(move: Move, level: Level) -> Move:
    """Wrap `move` in one more loop. A loop that only continues the inner one is merged with it."""
    if level.turns == 1:
        return move.shifted(level.src.offset(0), level.dst.offset(0))
    strides = (level.src.stride, level.dst.stride)
    if level.strided and move.levels:
        top = move.levels[0]
        if top.strided and strides == (top.turns * top.src.stride, top.turns * top.dst.stride):
            folded = Level(top.turns * level.turns, top.src, top.dst)
            return move._replace(levels=(folded, *move.levels[1:]))
    elif level.strided and len(move.item) == 1:
        run = move.item[0]
        if strides == (run.src_size, run.dst_size):
            return move._replace(item=(run._replace(length=run.length * level.turns),))
    return move._replace(levels=(level, *move.levels))


def untyped(run: Run) -> Run:
    """Drop the types of a run that does not convert, leaving a byte copy or a byte swap."""
    if run.converts:
        return run
    size = run.src.size
    if run.src.swapped == run.dst.swapped or size == 1:
        return Run(run.src_offset, run.dst_offset, run.src_size)
    return run._replace(src=Scalar("bits", size, True), dst=Scalar("bits", size))


def join_runs(runs: Iterable[Run]) -> Item:
    """Merge each run into the one before it, if it carries on where that one ends."""
    joined: list[Run] = []
    for run in runs:
        if joined and continues(joined[-1], run):
            joined[-1] = joined[-1]._replace(length=joined[-1].length + run.length)
        else:
            joined.append(run)
    return tuple(joined)


def continues(first: Run, second: Run) -> bool:
    return (
        (first.src, first.dst) == (second.src, second.dst)
        and first.src_offset + first.src_size == second.src_offset
        and first.dst_offset + first.dst_size == second.dst_offset
    )
