"""CPU kernels for runs and for items. Each moves the two innermost levels of a record."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ...kernel import Kernel, Pointer, Value, i64
from ...layout import Item, Run
from ..conversions import load_values, most_lanes, store_values
from ..items import move_item
from .table import SIZE, read_level

LINE = 64
_UNROLL = 4
_ITEMS_AHEAD = 64

# Where a row starts in the source, and in the destination.
Row = tuple[Pointer, Pointer]


def rows_of(k: Kernel, record: Pointer, src: Pointer, dst: Pointer) -> Iterator[Row]:
    rows = read_level(k, record, 1)
    for row in k.range(0, rows.turns):
        yield src + rows.src.offset(row), dst + rows.dst.offset(row)


def copy_runs(k: Kernel, record: Pointer, src: Pointer, dst: Pointer, *, run: Run) -> None:
    """The inner level is a run of at least one vector."""
    length, lanes = read_level(k, record, 0).turns, most_lanes(run, k.vector_bytes)
    for source, target in rows_of(k, record, src, dst):

        def step(at: Value, count: int, source: Pointer = source, target: Pointer = target) -> None:
            starts = [at + n * lanes for n in range(count)]
            values = [load_values(run, source + start * run.src.size, lanes) for start in starts]
            for start, value in zip(starts, values, strict=True):
                store_values(k, run, target + start * run.dst.size, value)

        # The first and the last vector overlap their neighbours, so that the rest are aligned.
        step(k.constant(0), 1)
        skew = (target.address // run.dst.size) & (lanes - 1) if run.dst.size else k.constant(0)
        done = k.variable(lanes - skew)
        for at in k.range(done.value, length - _UNROLL * lanes, _UNROLL * lanes):
            step(at, _UNROLL)
            done.value = at + _UNROLL * lanes
        for at in k.range(done.value, length - lanes, lanes):
            step(at, 1)
        step(length - lanes, 1)


def write_bytes(
    k: Kernel, run: Run, src: Pointer, dst: Pointer, at: Value, count: int, streaming: bool = False
) -> None:
    """Fill `count` bytes of a run's destination from byte `at` on."""
    width, part = run.dst.size, min(count, k.vector_bytes)
    starts = [at + n for n in range(0, count, part)]
    places = [(n >> (width.bit_length() - 1)) * run.src.size if run.converts else n for n in starts]
    values = [load_values(run, src + place, part // width) for place in places]
    for start, value in zip(starts, values, strict=True):
        (dst + start).store(value, part if streaming else 1, streaming=streaming)


def write_cached(k: Kernel, run: Run, src: Pointer, dst: Pointer, size: Value) -> None:
    """Fill `size` bytes, which are 16 or more, with ordinary stores."""
    for at in k.range(0, size - LINE + 1, LINE):
        write_bytes(k, run, src, dst, at, LINE)
    for at in k.range(size & -LINE, size, 16):
        write_bytes(k, run, src, dst, at.minimum(size - 16), 16)


def write_part(k: Kernel, run: Run, src: Pointer, dst: Pointer, start: Value, stop: Value) -> None:
    """Fill the bytes [start, stop) with ordinary stores, and touch no line beside them."""
    middle = start + ((stop - start) & -16)
    for at in k.range(start, middle, 16):
        write_bytes(k, run, src, dst, at, 16)
    for at in k.range(middle, stop, run.dst.size):
        write_bytes(k, run, src, dst, at, run.dst.size)


def stream_runs(k: Kernel, record: Pointer, src: Pointer, dst: Pointer, *, run: Run) -> None:
    """Copy long runs with streaming stores, which do not read the destination into the cache."""
    size, rows = read_level(k, record, 0).turns * run.dst.size, read_level(k, record, 1)
    adjacent = (rows.dst.stride == size) & (rows.dst.width == 0)
    for source, target in rows_of(k, record, src, dst):
        step = partial(write_bytes, k, run, source, target)
        for whole_values in k.cases(target.address & (run.dst.size - 1) == 0):
            if not whole_values:
                write_cached(k, run, source, target, size)
                continue
            first_line = -target.address & (LINE - 1)
            last_line = first_line + ((size - first_line) & -LINE)
            # Stream part of a line only if the neighbouring row writes the rest of it.
            joined = adjacent & ((target.address | size) & 15 == 0)
            with k.when(~joined):
                for end in (0, size - 1):
                    (target + (rows.dst.stride + end)).prefetch()
            for side in k.range(0, 2):
                start, stop = (side == 0).select(0, last_line), (side == 0).select(first_line, size)
                for streaming in k.cases(joined):
                    if streaming:
                        for at in k.range(start, stop, 16):
                            step(at, 16, True)
                    else:
                        write_part(k, run, source, target, start, stop)
                for at in k.range(first_line, (side == 0).select(last_line, 0), LINE):
                    step(at, LINE, True)


class Walk(NamedTuple):
    """How one side of the inner level is walked: the structure that a kernel is built for."""

    # The bytes in an index entry, or 0 for a plain stride.
    width: int
    # The stride, if it is the item's size. A constant saves registers and multiplications.
    stride: int | None
    prefetch: bool


def copy_items(
    k: Kernel,
    record: Pointer,
    src: Pointer,
    dst: Pointer,
    *,
    item: Item,
    walks: tuple[Walk, Walk],
    twice: bool = False,
) -> None:
    """The inner level steps over items.

    With `twice`, a run of the record's SIZE is moved as the item at its start and again at its
    end, so that one kernel serves all sizes between two powers of two.
    """
    items = read_level(k, record, 0)
    sides = [
        side if walk.stride is None else side._replace(stride=k.constant(walk.stride))
        for side, walk in zip((items.src, items.dst), walks, strict=True)
    ]
    last = record.of(i64)[SIZE] - item[0].src_size
    unroll = 1 if len(item) > 1 or item[0].converts else 2 if twice else _UNROLL

    def step(rows: Row, turn: Value, look_ahead: bool) -> None:
        ends = []
        for row, side, walk in zip(rows, sides, walks, strict=True):
            if look_ahead and walk.prefetch:
                (row + side.offset(turn + _ITEMS_AHEAD, walk.width)).prefetch()
            ends.append(row + side.offset(turn, walk.width))
        move_item(k, item, ends[0], ends[1])
        if twice:
            move_item(k, item, ends[0] + last, ends[1] + last)

    # Looking ahead must stop short of an index's end.
    margin = _ITEMS_AHEAD if any(walk.prefetch and walk.width for walk in walks) else 0
    bulk = (items.turns - margin).maximum(0) & -unroll
    for rows in rows_of(k, record, src, dst):
        for turn in k.range(0, bulk, unroll):
            for n in range(unroll):
                step(rows, turn + n, True)
        if unroll > 1 or margin:
            for turn in k.range(bulk, items.turns):
                step(rows, turn, False)
