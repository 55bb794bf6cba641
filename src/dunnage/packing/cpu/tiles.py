"""The CPU's kernels for permutations, which go tile by tile.

A fill reorders a tile, straight into its destination or into a buffer that stays in the cache.
If the move is larger than the cache, memory must be kept busy with both reads and writes. So the
tiles are software-pipelined: between its own steps, a fill runs line operations. Each prefetches a
cache line of the source, and writes a line of the previous tile with a streaming store.
"""

from collections.abc import Iterator

from ...kernel import Int, Kernel, Pointer, Value, i64, u8, u64
from ...layout import Run
from ..conversions import word
from .kernels import LINE, write_bytes, write_cached, write_part
from .table import FIRST, PLAN, read_level

BUFFER_BYTES = 384 << 10
MOST_AXES = 64
# Part of a line must be read before it is written, so it is prefetched this many runs before.
RUNS_AHEAD = 8

# A tile's plan is these words. The fill has some planes of rows by columns: the columns of a row
# are next to each other in the source, and the rows of a column in the buffer.
FILL, DRAIN, AXES, AXIS_COUNT, ITEM_BYTES, CARRY, BUFFER = range(7)
ROWS, ROW_COUNT, COLUMNS, COLUMN_SOURCES, COLUMN_COUNT, PLANES, PLANE_COUNT = range(7, 14)
RUNS, RUN_COUNT, RUN_BYTES, PITCH, JOINED, BAND = range(14, 20)
# The line operations: the start and the end of their table, the first that prefetches from the next
# tile, and the bytes of the table to run in each step, with PACE_BITS fractional bits.
LINE_OPS, LINE_OPS_END, LINE_OPS_ONWARD, LINE_OP_PACE, PLAN_WORDS = range(20, 25)
# An axis is its number of tiles, its extent, its last start, and its two strides.
AXIS_WORDS = 5

# A line operation is two words, and each is (high << LOW_BITS) | low. The first has the offsets in
# the source and in the buffer. The second has those in the destination and within the run.
LOW_BITS, PACE_BITS = 20, 12

# The walk's state, which a fill and a drain get: the neighbouring tiles' addresses, the next line
# operation, and the steps in the destination to the previous tile, to this one and to the next.
NEXT_SOURCE, LAST_SOURCE, _DONE_BUFFER, _DONE_TARGET, _LINE_OP = range(5)
_BEFORE, BEFORE_THIS, AFTER_THIS, _PROGRESS_WORDS = range(5, 9)


def walk_tiles(k: Kernel, record: Pointer, src: Pointer, dst: Pointer) -> None:
    """The inner level counts tiles."""
    plan, first = k.pointer(record.of(i64)[PLAN], i64), record.of(i64)[FIRST]
    axes, buffers = k.pointer(plan[AXES], i64), k.shared(u8, BUFFER_BYTES)
    turns, rest, progress = (
        k.stack(i64, MOST_AXES),
        k.variable(first),
        k.stack(i64, _PROGRESS_WORDS),
    )
    for n in k.range(0, plan[AXIS_COUNT]):
        turns[n] = rest.value % axes[n * AXIS_WORDS]
        rest.value //= axes[n * AXIS_WORDS]

    def locate(advance: bool) -> list[Value]:
        ends, carry = [k.variable(src.address), k.variable(dst.address)], k.variable(int(advance))
        for n in k.range(0, plan[AXIS_COUNT]):
            axis, turn = axes + n * AXIS_WORDS, turns[n] + carry.value
            carry.value = (turn == axis[0]).to(i64)
            turns[n] = turn = (turn == axis[0]).select(0, turn)
            for side, end in enumerate(ends):
                end.value += (turn * axis[1]).minimum(axis[2]) * axis[3 + side]
        return [end.value for end in ends]

    source, target = map(k.variable, locate(False))
    count = read_level(k, record, 0).turns
    for place in range(_PROGRESS_WORDS):
        progress[place] = 0
    for tile in k.range(0, count + 1):
        following, buffer = locate(True), buffers + (plan[CARRY] + (tile & 1) * plan[BUFFER])
        progress[NEXT_SOURCE], progress[_LINE_OP] = following[0], plan[LINE_OPS]
        progress[AFTER_THIS] = (tile + 1 < count).select(following[1] - target.value, 0)
        with k.when(tile < count):
            out = (plan[DRAIN] == 0).select(target.value, buffer.address)
            k.call(plan[FILL], plan, source.value, out, progress)
        with k.when((plan[DRAIN] != 0) & (tile > 0)):
            k.call(plan[DRAIN], plan, buffer, progress)
        progress[_DONE_BUFFER], progress[_DONE_TARGET], progress[_BEFORE] = (
            buffer.address,
            target.value,
            progress[BEFORE_THIS],
        )
        progress[BEFORE_THIS], progress[LAST_SOURCE] = progress[AFTER_THIS], source.value
        source.value, target.value = following


def carry_bytes(run: Run) -> int:
    """The room before each run in the buffer, for the values that make up a line."""
    return max(LINE, LINE * run.src.size // run.dst.size)


class _LineOps:
    """Runs a tile's line operations. They stream only whole lines: a partial one costs far more.

    If the next tile continues the runs, each run's last partial line is carried over to it.
    """

    def __init__(self, k: Kernel, plan: Pointer, src: Value, progress: Pointer, run: Run) -> None:
        self._k, self._run, self._sources = k, run, (src, progress[NEXT_SOURCE])
        self.buffer, self.target = (
            k.pointer(progress[_DONE_BUFFER]),
            k.pointer(progress[_DONE_TARGET]),
        )
        self.size, self.cursor, self._onward = (
            plan[RUN_BYTES],
            k.variable(progress[_LINE_OP]),
            plan[LINE_OPS_ONWARD],
        )
        self.continued, self.continuing = (
            (progress[step] >= LINE) & (progress[step] <= self.size)
            for step in (_BEFORE, BEFORE_THIS)
        )
        # Lines that would cut a value in two cannot be streamed.
        self.streams = (progress[_DONE_TARGET] & (run.dst.size - 1) == 0) & (
            progress[_DONE_BUFFER] != 0
        )
        self._lowest = self.continued.select(1 - LINE, 0)
        self._starts = self.streams.select(self.size - LINE + 1 - self._lowest, 0).to(u64)

    def run_until(self, end: Value) -> None:
        k, low, run = self._k, (1 << LOW_BITS) - 1, self._run
        source = k.pointer((self.cursor.value < self._onward).select(*self._sources))
        with k.loop() as loop:
            loop.leave_if(self.cursor.value >= end)
            line_op = k.pointer(self.cursor.value, i64)
            self.cursor.value += 16
            first, second = line_op[0], line_op[1]
            (source + (first >> LOW_BITS)).prefetch()
            target = self.target + (second >> LOW_BITS)
            back = target.address & (LINE - 1)
            with k.when(((second & low) - back - self._lowest).to(u64) < self._starts):
                write_bytes(k, run, self.buffer + (first & low), target, -back, LINE, True)


class Fill:
    """What all fill kernels share. Given a run that it `streams`, `step` runs line operations."""

    def __init__(
        self,
        k: Kernel,
        plan: Pointer,
        src: Pointer,
        out: Pointer,
        progress: Pointer,
        streams: Run | None,
    ) -> None:
        self._k, self._src, self._out, self._progress = k, src, out, progress.of(i64)
        self.plan = plan = plan.of(i64)
        self.rows, self.columns = k.pointer(plan[ROWS], i64), k.pointer(plan[COLUMNS], i64)
        self.row_count, self.column_count = plan[ROW_COUNT], plan[COLUMN_COUNT]
        self._line_ops = streams and _LineOps(k, plan, src.address, self._progress, streams)
        self._due, self._pace = k.variable(plan[LINE_OPS] << PACE_BITS), plan[LINE_OP_PACE]

    def planes(self) -> Iterator[tuple[Pointer, Pointer]]:
        planes = self._k.pointer(self.plan[PLANES], i64)
        for n in self._k.range(0, self.plan[PLANE_COUNT]):
            yield self._src + planes[2 * n], self._out + planes[2 * n + 1]
        if self._line_ops:
            self._progress[_LINE_OP] = self._line_ops.cursor.value

    def step(self) -> None:
        if self._line_ops:
            self._due.value += self._pace
            self._line_ops.run_until(self._due.value >> PACE_BITS)


def items_per_step(width: int) -> int:
    """The columns that `fill_items` moves in one step. Its plan paces line operations by this."""
    return 2 * LINE // width if width < 32 else 1


def fill_items(
    k: Kernel,
    plan: Pointer,
    src: Pointer,
    out: Pointer,
    progress: Pointer,
    *,
    width: int,
    exact: bool,
    streams: Run | None,
) -> None:
    """Item by item, in words of `width` bytes. The columns need not be next to each other."""
    fill = Fill(k, plan, src, out, progress, streams)
    sources = k.pointer(fill.plan[COLUMN_SOURCES], i64)
    size = k.constant(width) if exact else fill.plan[ITEM_BYTES]
    group = items_per_step(width)
    for source, target in fill.planes():
        for first in k.range(0, fill.row_count, 4):
            for start in k.range(0, fill.column_count, group):
                for row in k.range(first, (first + 4).minimum(fill.row_count)):
                    fill.step()
                    origin, end = source + fill.rows[row], target + row * size
                    for column in k.range(start, (start + group).minimum(fill.column_count)):
                        here, there = origin + sources[column], end + fill.columns[column]
                        for at in [] if exact else k.range(0, size - width, width):
                            (there + at).store((here + at).load(word(width)))
                        (there + (size - width)).store((here + (size - width)).load(word(width)))


def drain_cached(k: Kernel, plan: Pointer, filled: Int, progress: Pointer, *, run: Run) -> None:
    """Write out the previous tile, with ordinary stores."""
    plan, progress = plan.of(i64), progress.of(i64)
    runs, size, pitch = k.pointer(plan[RUNS], i64), plan[RUN_BYTES], plan[PITCH]
    buffer, target = k.pointer(progress[_DONE_BUFFER]), k.pointer(progress[_DONE_TARGET])
    for n in k.range(0, plan[RUN_COUNT]):
        write_cached(k, run, buffer + n * pitch, target + runs[n], size)


def drain_rest(k: Kernel, plan: Pointer, filled: Pointer, progress: Pointer, *, run: Run) -> None:
    """Write what the line operations left of the previous tile: mostly the ends of its runs."""
    plan, progress = plan.of(i64), progress.of(i64)
    line_ops = _LineOps(k, plan, progress[NEXT_SOURCE], progress, run)
    line_ops.run_until(plan[LINE_OPS_END])
    runs, size, pitch = k.pointer(plan[RUNS], i64), line_ops.size, plan[PITCH]
    count, carried = plan[RUN_COUNT], range(-carry_bytes(run), 0, 32)
    with k.when(line_ops.continuing):
        ends = line_ops.buffer + progress[BEFORE_THIS] // run.dst.size * run.src.size
        for n in k.range(0, count * pitch, pitch):
            for at in carried:
                (filled + (n + at)).store((ends + (n + at)).load(word(32)))
    k.leave_if(line_ops.streams & line_ops.continued & line_ops.continuing)
    for n in k.range(0, count):
        target, later = line_ops.target + runs[n], line_ops.target + runs[n + RUNS_AHEAD]
        head = line_ops.streams.select(
            line_ops.continued.select(0, -target.address & (LINE - 1)), size
        )
        tail = (line_ops.streams & ~line_ops.continuing).select(
            (target.address + size) & (LINE - 1), 0
        )
        for side in k.range(0, 2):
            start, stop = (side == 0).select(0, size - tail), (side == 0).select(head, size)
            with k.when(start < stop):
                (later + start).prefetch()
            write_part(k, run, line_ops.buffer + n * pitch, target, start, stop)
