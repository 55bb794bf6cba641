"""CPU kernels for runs and for items. Each moves the two innermost levels of a record."""

from collections.abc import Iterator
from typing import NamedTuple

from ..kernel import Kernel, Pointer, Value, i64
from ..layout import Item, Run
from .conversions import load_values, most_lanes, store_values
from .host_table import SIZE, read_level
from .items import move_item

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


def stream_runs(k: Kernel, record: Pointer, src: Pointer, dst: Pointer, *, run: Run) -> None:
    """Long runs that only copy or swap, written past the cache so that it need not read them."""
    width = run.src.size
    size = read_level(k, record, 0).turns * width
    for source, target in rows_of(k, record, src, dst):

        def step(
            at: Value, count: int, align: int, source: Pointer = source, target: Pointer = target
        ) -> None:
            value = load_values(run, source + at, count // width)
            (target + at).store(value, align, streaming=align > 1)

        for whole_values in k.cases(target.address & (width - 1) == 0):
            if not whole_values:
                for at in k.range(0, size - LINE, LINE):
                    step(at, LINE, 1)
                step(size - LINE, LINE, 1)
                continue
            start, first_line = -target.address & 15, -target.address & (LINE - 1)
            last_line = first_line + ((size - first_line) & -LINE)
            stop = start + ((size - start) & -16)
            with k.when(start != 0):
                step(k.constant(0), 16, 1)
            for at in k.range(start, first_line, 16):
                step(at, 16, 16)
            for at in k.range(first_line, last_line, LINE):
                step(at, LINE, LINE)
            for at in k.range(last_line, stop, 16):
                step(at, 16, 16)
            with k.when(stop != size):
                step(size - 16, 16, 1)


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
