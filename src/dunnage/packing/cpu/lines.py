"""The CPU's quickest permutation: whole lines go from the registers to memory, with no buffer.

All columns of a tile must be aligned alike. If a column starts within a cache line, the line is
completed with the last rows of the previous tile or the previous column, if either ends there.
"""

from functools import partial

from ...kernel import Kernel, Pointer, Value, i64, u8
from ...layout import Run
from ..conversions import converted, word
from . import tiles
from .kernels import LINE, write_bytes
from .shuffles import LANE, concatenated, covering, items_type, transposed

MOST_ROWS = 512


def fill_lines(
    k: Kernel,
    plan: Pointer,
    src: Pointer,
    dst: Pointer,
    progress: Pointer,
    *,
    run: Run,
    size: int,
    staged: bool,
    streams: bool,
) -> None:
    """Transpose a tile in bands of rows, reading a cache line of each row at a time.

    `size` is the bytes in a source item. A kernel that `streams` prefetches its source, and uses
    streaming stores.
    """
    plan, progress = plan.of(i64), progress.of(i64)
    out, width = size // run.src.size * run.dst.size, LANE // size
    height = LINE // out
    rows, count, length = (
        k.pointer(plan[tiles.ROWS], i64),
        plan[tiles.ROW_COUNT],
        plan[tiles.COLUMN_COUNT],
    )
    # For each column and one more, whether it starts where the one before ends.
    columns, joined = k.pointer(plan[tiles.COLUMNS], i64), k.pointer(plan[tiles.JOINED], i64)
    before, after = progress[tiles.BEFORE_THIS], progress[tiles.AFTER_THIS]
    continued, continuing = ((step >= LINE) & (step <= count * out) for step in (before, after))
    skew, wraps = (dst.address & (LINE - 1)) // out, joined[1] != 0

    starts = k.stack(i64, LINE + 3 * MOST_ROWS) + LINE
    origin = continued.select(progress[tiles.LAST_SOURCE], src.address - size)
    for n in k.range(-skew, 0):
        starts[n] = origin + rows[continued.select(before // out, count) + n]
    for n in k.range(0, count):
        starts[n] = src.address + rows[n]
        starts[count + n] = starts[2 * count + n] = progress[tiles.NEXT_SOURCE] + rows[n]
    first = (continued | wraps).select(-skew, -skew & (height - 1))
    last = first + ((count - first) & -height)

    def edge(start: Value, stop: Value, neighbour: int) -> None:
        """Write the partial line at one end of each column, unless a neighbour completes it."""
        for column in k.range(0, (start < stop).select(length, 0)):
            with k.when(joined[column + neighbour] == 0):
                later = columns[(column + tiles.RUNS_AHEAD).minimum(length - 1)]
                (dst + (later + start * out)).prefetch()
                for row in k.range(start, stop):
                    value = k.pointer(starts[row] + column * size).load(word(size))
                    (dst + (columns[column] + row * out)).store(converted(run, value))

    edge(k.constant(0), continued.select(0, -skew & (height - 1)), 0)
    stage, band = k.shared(word(32), 2 * height).of(u8), plan[tiles.BAND]
    aligned = dst.address & (out - 1) == 0
    for top in k.range(first, last, band):
        # A row that is not aligned has one more line, which comes first.
        for n in k.range(top + band, top + 2 * band) if streams else []:
            k.pointer(starts[n.minimum(3 * count - 1)]).prefetch()
        for group in covering(k, length, LINE // size):
            # The prefetches go through the next band, in step with this one.
            later, ahead = starts + band.minimum(last - top), group * size + (LINE - 1)
            for row in k.range(top, (top + band).minimum(last), height):
                strip, target, whole = starts + row, dst + row * out, continued | (row >= 0)
                for n in k.range(0, height) if staged else []:
                    (stage + n * LINE).store(k.pointer(strip[n] + group * size).load(word(LINE)))
                for quarter in k.range(0, 4):
                    for m in range(height // 4 if streams else 0):
                        k.pointer(later[row + quarter * (height // 4) + m] + ahead).prefetch()
                    column = group + quarter * width
                    places = [
                        stage + (quarter * LANE + n * LINE)
                        if staged
                        else k.pointer(strip[n] + column * size)
                        for n in range(height)
                    ]
                    lines = _lines_of(
                        k, run, [p.load(items_type(size, width)) for p in places], size
                    )
                    for usual in k.cases(aligned & whole) if streams else [False]:
                        for m, parts in enumerate(lines):
                            line = target + columns[column + m]
                            if usual:
                                _store(line, parts, True)
                                continue
                            with k.when(whole | (joined[column + m] != 0)):
                                for streaming in k.cases(aligned) if streams else [False]:
                                    _store(line, parts, streaming)
    edge(last, continuing.select(last, count), 1)


def fill_runs(
    k: Kernel, plan: Pointer, src: Pointer, dst: Pointer, progress: Pointer, *, run: Run
) -> None:
    """Items of whole lanes need no shuffling. Each column but its ends is streamed in order."""
    plan, later = plan.of(i64), k.pointer(progress.of(i64)[tiles.NEXT_SOURCE])
    rows, columns = (k.pointer(plan[table], i64) for table in (tiles.ROWS, tiles.COLUMNS))
    size, count, length = (plan[n] for n in (tiles.ITEM_BYTES, tiles.ROW_COUNT, tiles.COLUMN_COUNT))
    for column in k.range(0, length):
        start, following = dst + columns[column], dst + columns[(column + 2).minimum(length - 1)]
        low = (start.address & (LANE - 1) == 0).select(-start.address & (LINE - 1), count * size)
        high = count * size - ((start.address + count * size) & (LINE - 1))
        with k.when(low != 0):
            following.prefetch()
            (following + (count * size - 1)).prefetch()
        for row in k.range(0, count):
            offset, done = rows[row] + column * size, row * size
            write = partial(write_bytes, k, run, src + offset, start + done)
            for inside in k.cases((done >= low) & (done + size <= high)):
                for at in k.range(0, size, LINE):
                    (later + (offset + at + (LINE - 1))).prefetch()
                    for lane in k.range(at, (at + LINE).minimum(size), LANE):
                        whole = (done + lane >= low) & (done + lane < high)
                        for streaming in [True] if inside else k.cases(whole):
                            write(lane, LANE, streaming)


def _lines_of(k: Kernel, run: Run, rows: list[Value], size: int) -> list[list[Value]]:
    """For each column of some rows, the vectors that make up its line."""
    block = min(len(rows), min(k.vector_bytes, 2 * LANE) // size)
    blocks = [transposed(rows[n : n + block], size) for n in range(0, len(rows), block)]
    # This many blocks fill a whole vector, even after a cast has narrowed them.
    count = max(1, k.vector_bytes * len(blocks) // LINE)
    whole = word(count * block * size)
    return [
        [
            converted(run, concatenated(list(parts[n : n + count])).bits_as(whole))
            for n in range(0, len(parts), count)
        ]
        for parts in zip(*blocks, strict=True)
    ]


def _store(line: Pointer, parts: list[Value], streaming: bool) -> None:
    size = parts[0].type.size
    for n, part in enumerate(parts):
        (line + n * size).store(part, size if streaming else 1, streaming=streaming)
