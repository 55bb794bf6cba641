"""Fused kernels on the CPU.

Each graph is compiled once, as a loop over rows of consecutive elements. One driver serves them
all: it walks the other axes, and passes strided or short rows through small buffers.
"""

from typing import NamedTuple

from ...expressions import Accumulator, Evaluation, Node
from ...kernel import Kernel, Pointer, Value, i32, i64, u8, unsigned
from .elements import (
    Parts,
    as_computed,
    as_stored,
    constant,
    load_vector,
    store_vector,
    stored_type,
)

SCRATCH_BYTES, MOST_ACCESSES, MOST_CONSTANTS = 256 << 10, 1024, 1024
# An access's flags: it is read, is written, needs a buffer, or has one element for a whole row.
READ, WRITTEN, STRIDED, UNIFORM = 1, 2, 4, 8
# A loop's table starts with these. Then come each access's word, item size, flags and strides; the
# constants' words; and each task's lengths and offsets.
HEADER = ("body", "accesses", "axes", "constants", "lanes", "tile", "columns", "rows")


class HostBody(NamedTuple):
    """The structure of a CPU kernel.

    `uniform` says which loads have one element for a whole row, and `along` whether the sums run
    along the rows. With `streaming`, the first result bypasses the cache, which saves reading the
    lines that it overwrites.
    """

    nodes: tuple[Node, ...]
    uniform: tuple[bool, ...]
    results: tuple[int, ...]
    sums: tuple[tuple[Accumulator, int], ...]
    along: bool
    lanes: int
    streaming: bool = False


def fused(k: Kernel, frame: Pointer, *, body: HostBody) -> None:
    """`frame` has the row count and length, each access's address and stride, and constants."""
    frame, lanes, loads = frame.of(i64), body.lanes, len(body.uniform)
    accesses = loads + len(body.results) + len(body.sums)
    rows, count, words = frame[0], frame[1], frame + (2 + 2 * accesses)
    known = {n: constant(words + n[2], n[1], lanes) for n in body.nodes if n[0] == "constant"}
    last = (count - lanes).maximum(0)
    for row in k.range(0, rows):
        starts = [k.pointer(frame[2 + 2 * n] + row * frame[3 + 2 * n]) for n in range(accesses)]
        targets, totals = starts[loads:], starts[loads + len(body.results) :]
        for node in body.nodes:
            if node[0] == "load" and body.uniform[node[2]]:
                parts = as_computed(load_vector(starts[node[2]], *stored_type(node[1]), 1), node[1])
                known[node] = tuple(part.repeated(lanes) for part in parts)
        states = [
            list(map(k.variable, sum_.start(k, lanes))) for sum_, _ in body.sums if body.along
        ]
        progress = k.variable(0)
        with k.loop() as loop:
            loop.leave_if((done := progress.value) >= count)
            # The last vector overlaps the one before it, so that it ends with the row.
            at, end = done.minimum(last), done + lanes
            if body.streaming:
                # Cut the first vector short, so that the later stores are aligned.
                size = stored_type(body.nodes[body.results[0]][1])[0].size
                end -= (targets[0].address // size + done) & (lanes - 1)
            end = progress.value = end.minimum(count)
            full: Value = end - done == lanes
            if body.streaming:
                full &= (targets[0].address & (size - 1)) == 0

            def leaf(node: Node, at: Value = at, starts: list[Pointer] = starts) -> Parts:
                if node in known:
                    return known[node]
                type, parts = stored_type(node[1])
                place = starts[node[2]] + at * (type.size * parts)
                return as_computed(load_vector(place, type, parts, lanes), node[1])

            values = Evaluation(k, body.nodes, leaf)
            for whole in k.cases(full):
                lane = k.lane_numbers(lanes)
                fresh = (
                    None if whole else (lane >= (done - at).to(i32)) & (lane < (end - at).to(i32))
                )
                for n, result in enumerate(body.results):
                    streaming = body.streaming and whole and not n
                    _store(targets[n], at, as_stored(values[result]), fresh, streaming)
                for n, (sum_, term) in enumerate(body.sums):
                    if body.along:
                        old = tuple(variable.value for variable in states[n])
                        new = _blended(sum_.added(k, old, values[term]), old, fresh)
                        for variable, value in zip(states[n], new, strict=True):
                            variable.value = value
                    else:
                        old = load_vector(totals[n] + at * sum_.size, sum_.type, sum_.values, lanes)
                        _store(totals[n], at, sum_.added(k, old, values[term]), fresh)
        for (sum_, _), state, total in zip(body.sums, states, totals, strict=False):
            own = sum_.across_lanes(k, tuple(variable.value for variable in state))
            store_vector(total, sum_.merged(k, load_vector(total, sum_.type, sum_.values, 1), own))


def _blended(new: Parts, old: Parts, fresh: Value | None) -> Parts:
    return new if fresh is None else tuple(map(fresh.select, new, old))


def _store(
    start: Pointer, at: Value, parts: Parts, fresh: Value | None, streaming: bool = False
) -> None:
    type = parts[0].type
    place = start + at * (type.scalar.size * len(parts))
    if fresh is not None:
        parts = _blended(parts, load_vector(place, type.scalar, len(parts), type.lanes), fresh)
    store_vector(place, parts, streaming=streaming)


def _copy_tile(k: Kernel, size: Value, counts: list[Value], *sides: list[Value]) -> None:
    """Each side is an address and two strides. The first is the target."""
    # The inner loop takes the axis with the smaller strides: in a transposed array, the rows.
    far = [Value.__add__(*(side[n].maximum(-side[n]) for side in sides)) for n in (1, 2)]
    across = (far[0] < far[1]) & (counts[0] >= 8)
    slow, fast = across.select(*counts[::-1]), across.select(*counts)
    steps = [(across.select(side[2], side[1]), across.select(*side[1:])) for side in sides]
    for known in (1, 2, 4, 8, 16):
        type = unsigned(min(known, 8)).vector(max(1, known // 8))
        with k.when(size == known):
            for i in k.range(0, slow):
                to, from_ = (
                    k.pointer(s[0] + i * step[0]) for s, step in zip(sides, steps, strict=True)
                )
                for j in k.range(0, fast):
                    (to + j * steps[0][1]).store((from_ + j * steps[1][1]).load(type))


def drive(k: Kernel, table: Pointer, words: Pointer) -> None:
    """Each block does one box of a loop's indices."""
    table, words = table.of(i64), words.of(i64)
    body, accesses, axes, constants, lanes, tile, columns, most_rows = map(
        table.__getitem__, range(8)
    )
    entries = table + len(HEADER)
    listed = entries + accesses * (3 + axes)
    lengths = listed + constants + k.block.to(i64) * (axes + accesses)
    frame = k.stack(i64, 2 + 2 * MOST_ACCESSES + MOST_CONSTANTS)
    places, index, scratch = (
        k.stack(i64, MOST_ACCESSES),
        k.stack(i64, 64),
        k.shared(u8, SCRATCH_BYTES),
    )
    for n in k.range(0, constants):
        frame[2 + 2 * accesses + n] = words[listed[n]]
    rows, count, planes = lengths[axes - 2], lengths[axes - 1], k.variable(1)
    buffered = k.variable((count < lanes).select(STRIDED, 0))
    short = count < lanes
    for n in k.range(0, accesses):
        entry = entries + n * (3 + axes)
        places[n] = words[entry[0]] + lengths[axes + n]
        buffered.value |= entry[2] & STRIDED
    for axis in k.range(0, axes - 2):
        index[axis] = 0
        planes.value *= lengths[axis]
    # A long row is cut evenly, so that no piece of it is shorter than a vector.
    direct = buffered.value == 0
    pieces = direct.select(1, (count + columns - 1) // columns)
    room = ((count + pieces - 1) // pieces + lanes - 1) // lanes * lanes
    height = direct.select(rows, (tile // room).minimum(most_rows))
    for _ in k.range(0, planes.value):
        for top in k.range(0, rows, height):
            for piece in k.range(0, pieces):
                left = count * piece // pieces
                frame[0], frame[1] = (
                    (rows - top).minimum(height),
                    count * (piece + 1) // pieces - left,
                )
                for moving in (READ, WRITTEN):
                    free = k.variable(scratch.address)
                    for n in k.range(0, direct.select(accesses * (moving == READ), accesses)):
                        entry = entries + n * (3 + axes)
                        size, flags, down, along = (
                            entry[1],
                            entry[2],
                            entry[1 + axes],
                            entry[2 + axes],
                        )
                        own = [places[n] + top * down + left * along, down, along]
                        frame[2 + 2 * n], frame[3 + 2 * n] = own[:2]
                        with k.when(((flags & STRIDED) != 0) | (short & ((flags & UNIFORM) == 0))):
                            buffer = [free.value, room * size, size]
                            frame[2 + 2 * n], frame[3 + 2 * n] = buffer[:2]
                            free.value += tile * size
                            with k.when((flags & moving) != 0):
                                sides = (buffer, own) if moving == READ else (own, buffer)
                                _copy_tile(k, size, [frame[0], frame[1]], *sides)
                    if moving == READ:
                        k.call(body, frame)
        _next_plane(k, entries, accesses, axes, lengths, index, places)
    k.fence()


def _next_plane(
    k: Kernel,
    entries: Pointer,
    accesses: Value,
    axes: Value,
    lengths: Pointer,
    index: Pointer,
    places: Pointer,
) -> None:
    axis = k.variable(axes - 3)
    with k.loop() as loop:
        loop.leave_if(axis.value < 0)
        wraps = index[axis.value] + 1 == lengths[axis.value]
        step = wraps.select(-index[axis.value], 1)
        index[axis.value] += step
        for n in k.range(0, accesses):
            places[n] += step * entries[n * (3 + axes) + 3 + axis.value]
        loop.leave_if(~wraps)
        axis.value -= 1


def start_sums(k: Kernel, table: Pointer, words: Pointer, *, sum_: Accumulator) -> None:
    """Initialise the partial results.

    `table` holds the word with their address, how many each result has, and the number of results.
    """
    table, words = table.of(i64), words.of(i64)
    partials = k.pointer(words[table[0]])
    for n in k.parallel(table[1] * table[2]):
        store_vector(partials + n * sum_.size, sum_.start(k))


def finish_sums(k: Kernel, table: Pointer, words: Pointer, *, sum_: Accumulator) -> None:
    """Combine the partial results.

    `table` is that of `start_sums`. Its fourth entry is the word with the address of the results,
    which are contiguous.
    """
    table, words = table.of(i64), words.of(i64)
    partials, results = (k.pointer(words[table[n]]) for n in (0, 3))
    parts, count = table[1], table[2]
    for n in k.parallel(count):
        state = list(map(k.variable, sum_.start(k)))
        for part in k.range(0, parts):
            own = load_vector(partials + (part * count + n) * sum_.size, sum_.type, sum_.values, 1)
            new = sum_.merged(k, [variable.value for variable in state], own)
            for variable, value in zip(state, new, strict=True):
                variable.value = value
        _store(results, n, as_stored(sum_.result([variable.value for variable in state])), None)
