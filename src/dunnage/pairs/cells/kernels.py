"""The kernels that sum over neighbours.

The sorted bodies are stored as records, so that one load fetches several of a neighbour's numbers.
Each target is summed by one thread, which on the CPU takes a vector of neighbours at a time. All
additions therefore have a fixed order.
"""

from collections.abc import Sequence

from ...kernel import Float, Int, Kernel, Pointer, Type, Value, Words, i32, i64
from ..tracing.programs import Pair, Program
from .grid import GRID_WORDS, CellLayout, Cells
from .lists import GPU_AHEAD, list_of

_QUAD, _MOST_UNROLLED = 4, 100


def record_length(rows: int) -> int:
    return -(-rows // _QUAD) * _QUAD


def arrange(
    k: Kernel,
    rows: Pointer,
    pitch: Int,
    count: Int,
    order: Pointer,
    listed: Pointer,
    listed_pitch: Int,
    records: Pointer,
    leeway: Float,
    alarm: Pointer,
    words: Words,
    *,
    real: Type,
    numbers: int,
    layout: CellLayout,
) -> None:
    """Gather the bodies into records, in sorted order.

    `alarm` is set if a body has moved more than `leeway` since the lists were built. A negative
    `leeway` skips that check.
    """
    cells, length = Cells(k, words, layout), record_length(numbers)
    for at in k.parallel(count):
        body = rows.of(real) + order.of(i32)[at]
        values = [body[n * pitch] for n in range(numbers)]
        for first in range(0, length, _QUAD):
            quad = k.constant(0, real.vector(_QUAD))
            for lane, value in enumerate(values[first : first + _QUAD]):
                quad = quad.with_lane(lane, value)
            (records.of(real) + at * length + first).store(quad, 16)
        with k.when(leeway >= 0):
            squared = k.constant(0, real)
            for axis in range(len(layout.periodic)):
                d = cells.nearest(values[axis] - (listed.of(real) + axis * listed_pitch)[at], axis)
                squared = d.multiply_add(d, squared)
            with k.when(~(squared <= (leeway * leeway).to(real))):
                alarm.of(i64)[0] = 1


def _loaded(records: Sequence[Pointer], numbers: int) -> list[Value]:
    """Load some records and transpose them: one vector for each number, with a lane per record."""
    real, lanes, values = records[0].type, len(records), list[Value]()
    for first in range(0, numbers, _QUAD):
        parts = [(record + first).load(real.vector(_QUAD), 16) for record in records]
        if lanes == 1:
            values += map(parts[0].lane, range(_QUAD))
            continue
        while len(parts) > _QUAD:
            both = range(2 * parts[0].type.lanes)
            parts = [a.shuffle(both, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        for _ in range(2):
            pairs = list(zip(parts[::2], parts[1::2], strict=True))
            parts = [a.shuffle(range(odd, 2 * lanes, 2), b) for odd in (0, 1) for a, b in pairs]
        values += parts
    return values[:numbers]


def sum_neighbours(
    k: Kernel,
    records: Pointer,
    count: Int,
    targets: Int,
    order: Pointer,
    lists: Pointer,
    width: Int,
    counts: Pointer,
    limit: Int,
    starts: Pointer,
    tags: Pointer,
    listed: Pointer,
    listed_pitch: Int,
    words: Words,
    *,
    program: Program,
    type: Type,
    widths: tuple[int, ...],
    layout: CellLayout,
    crowded: bool,
) -> None:
    """Sum over each target's neighbours.

    `words` holds the grid, then the address of each result, then the constants. With `crowded`,
    some targets have too many neighbours for a list, and search the cells instead.
    """
    real, lanes, cells = type.scalar, type.lanes, Cells(k, words, layout)
    records, numbers = records.of(real), program.target_rows
    outs = [k.pointer(words[GRID_WORDS + n], real) for n in range(len(widths))]
    constants = program.constants(words + GRID_WORDS + len(widths), real)
    length = record_length(numbers)

    def loaded(sources: Sequence[Value]) -> list[Value]:
        return _loaded([records + number.to(i64) * length for number in sources], numbers)

    def add(source: list[Value], counted: Value) -> None:
        pair = Pair(k, program, type, constants, own, source)
        for total, term in zip(totals, program.forward, strict=True):
            total.value = pair.added(total.value, term, pair.counts(counted))

    def add_listed() -> None:
        entries, stride = list_of(k, lists, target, width)
        for at in k.range(0, found, lanes if lanes > 1 else GPU_AHEAD):
            first = entries + at * stride
            if lanes > 1:
                add(
                    loaded([first[n] for n in range(lanes)]),
                    first.load(i32.vector(lanes), 4) != itself,
                )
            elif program.cost > _MOST_UNROLLED:
                for n in k.range(0, GPU_AHEAD):
                    add(loaded([first[n]]), first[n] != itself)
            else:
                others = list(map(first.load(i32.vector(GPU_AHEAD), 16).lane, range(GPU_AHEAD)))
                # Issue all the loads first, so that their latencies overlap.
                for other, source in [(other, loaded([other])) for other in others]:
                    add(source, other != itself)

    def add_from_cells() -> None:
        place = [(listed.of(real) + n * listed_pitch)[target] for n in range(len(cells.lengths))]
        for run in cells.runs(starts.of(i32), place):
            for at in k.range(run.start, run.stop, lanes):
                near = k.lane_numbers(lanes) + at if lanes > 1 else at
                tagged = (tags.of(i32) + at).load(near.type, 4) == run.tag
                add(
                    loaded([at + n for n in range(lanes)]),
                    tagged & (near != itself) & (near < run.stop),
                )

    for target in k.parallel(count):
        body, itself = order.of(i32)[target].to(i64), target.to(i32)
        with k.when(body < targets):
            own, found = loaded([target]), counts.of(i32)[target]
            totals = [k.variable(0, type) for _ in program.forward]
            for has_list in k.cases(found <= limit.to(i32)) if crowded else [True]:
                add_listed() if has_list else add_from_cells()
            sums = (total.value.sum_lanes() for total in totals)
            for out, components in zip(outs, widths, strict=True):
                for n in range(components):
                    out[body * components + n] = next(sums)
