"""The kernels that sum over all pairs.

A set of bodies is stored as rows, one for each component of a field. Partial sums go into buffers
called layers. Only one task at a time writes to a part of a layer, so all additions have a fixed
order and need no atomics.

Within one set the bodies are cut into tiles, and in round r tile n is paired with tile n + r. Each
round of a launch has two layers, one for each tile of a pair.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...kernel import Int, Kernel, Pointer, Type, Value, Variable, Words, f64, i32, i64
from ..tracing.programs import Pair, Program

WARP, CPU_TILE = 32, 512


class _Rows(NamedTuple):
    """Rows of numbers, `pitch` apart."""

    start: Pointer
    pitch: Value
    rows: int

    def load(self, at: Value, type: Type) -> list[Value]:
        return [
            (self.start + row * self.pitch + at).load(type, type.bits // 8)
            for row in range(self.rows)
        ]

    def store(self, at: Value, values: list[Value]) -> None:
        for row, value in enumerate(values):
            (self.start + row * self.pitch + at).store(value, value.type.bits // 8)

    def add(self, at: Value, values: list[Value], fresh: Value | None = None) -> None:
        """Add to what is there, or where `fresh` holds, replace it."""
        before = self.load(at, values[0].type)
        if fresh is not None:
            before = [fresh.select(0, value) for value in before]
        self.store(at, [a + b for a, b in zip(before, values, strict=True)])


def _zeros(k: Kernel, count: int, type: Type) -> list[Variable]:
    return [k.variable(0, type) for _ in range(count)]


def _layer(sums: Pointer, number: Value, pitch: Value, program: Program) -> _Rows:
    return _Rows(sums + number * len(program.forward) * pitch, pitch, len(program.forward))


def _each_source(
    k: Kernel, rows: _Rows, start: Value, stop: Value, real: Type
) -> Iterator[list[Value]]:
    """A loop over sources. A warp fetches them together, a tile at a time."""
    if k.threads == 1:
        for at in k.range(start, stop):
            yield rows.load(at, real)
        return
    ring = _WarpBuffer(k, real, rows.rows)
    for first in k.range(start, stop, WARP):
        k.barrier()
        ring.store(k.thread, rows.load((first + k.thread.to(i64)).minimum(stop - 1), real))
        k.barrier()
        for slot in k.range(0, (stop - first).minimum(WARP).to(i32)):
            yield ring.load(slot)


def one_way(
    k: Kernel,
    targets: Pointer,
    target_pitch: Int,
    count: Int,
    sources: Pointer,
    source_pitch: Int,
    start: Int,
    stop: Int,
    span: Int,
    sums: Pointer,
    pitch: Int,
    tiles: Int,
    tile: Int,
    words: Words,
    *,
    program: Program,
    type: Type,
    held: int,
) -> None:
    """Each thread keeps `held` targets, or vectors of them, and loops over a span of sources."""
    real, layer = type.scalar, k.block.to(i64) // tiles
    own = _Rows(targets.of(real), target_pitch, program.target_rows)
    others = _Rows(sources.of(real), source_pitch, program.source_rows)
    constants, out = program.constants(words, real), _layer(sums.of(real), layer, pitch, program)
    low, first, step = start + layer * span, k.block.to(i64) % tiles * tile, k.threads * type.lanes
    for group in k.range(first, (first + tile).minimum(count), held * step):
        places = [group + k.thread.to(i64) + n * step for n in range(held)]
        mine = [own.load(place.minimum(count - 1), type) for place in places]
        totals = [_zeros(k, out.rows, type) for _ in places]
        for source in _each_source(k, others, low, (low + span).minimum(stop), real):
            for target, row in zip(mine, totals, strict=True):
                pair = Pair(k, program, type, constants, target, source)
                for total, term in zip(row, program.forward, strict=True):
                    total.value = pair.added(total.value, term)
        for place, row in zip(places, totals, strict=True):
            out.add(place, [total.value for total in row], start == 0)


class _TilePair:
    """The two tiles of one task, called near and far, and the layers for their sums."""

    def __init__(
        self,
        k: Kernel,
        count: Value,
        sums: Pointer,
        pitch: Value,
        tiles: Value,
        tile: Value,
        first_round: Value,
        program: Program,
    ) -> None:
        layer, number = k.block.to(i64) // tiles, k.block.to(i64) % tiles
        turn = first_round + layer
        self.near, self.far = number * tile, (number + turn) % tiles * tile
        self.near_sums, self.far_sums = (
            _layer(sums, 2 * layer + n, pitch, program) for n in (0, 1)
        )
        self.diagonal, self.fresh = turn == 0, first_round == 0
        # In the round that goes half way round, each pair of tiles comes up twice. Do it once.
        self.happens = (2 * turn < tiles) | ((2 * turn == tiles) & (number < turn))
        self.ragged = self.diagonal | (self.near.maximum(self.far) + tile > count)


def _add_pair(
    pair: Pair, program: Program, near: list[Variable], far: list[Variable], only_if: Value | None
) -> None:
    for total, term in zip(near + far, program.forward + program.backward, strict=True):
        total.value = pair.added(total.value, term, only_if)


def mutual_on_cpu(
    k: Kernel,
    bodies: Pointer,
    body_pitch: Int,
    count: Int,
    sums: Pointer,
    pitch: Int,
    tiles: Int,
    tile: Int,
    first_round: Int,
    words: Words,
    *,
    program: Program,
    type: Type,
    held: int,
) -> None:
    """Take a few bodies of the near tile at a time, and loop over the far tile in vectors."""
    real = type.scalar
    rows, constants = (
        _Rows(bodies.of(real), body_pitch, program.target_rows),
        program.constants(words, real),
    )
    m = _TilePair(k, count, sums.of(real), pitch, tiles, tile, first_round, program)
    with k.when(m.fresh):
        for at in k.range(0, tile, type.lanes):
            for layer, start in ((m.near_sums, m.near), (m.far_sums, m.far)):
                layer.store(start + at, [k.constant(0, type)] * layer.rows)
    k.leave_if(~m.happens)
    far_count = (count - m.far).minimum(tile)
    # Sum into a private copy. In the shared layer, the prefetcher would take cache lines from the
    # core that works on the next tile.
    span = CPU_TILE + type.lanes
    private = _Rows(k.shared(real, m.far_sums.rows * span), k.constant(span), m.far_sums.rows)
    for at in k.range(0, tile, type.lanes):
        private.store(at, m.far_sums.load(m.far + at, type))
    for ragged in k.cases(m.ragged):
        for group in k.range(0, (count - m.near).minimum(tile), held):
            near = [rows.load(m.near + group + n, real) for n in range(held)]
            totals = [_zeros(k, m.near_sums.rows, type) for _ in near]
            for at in k.range(m.diagonal.select(group & -type.lanes, 0), far_count, type.lanes):
                far, numbers = rows.load(m.far + at, type), k.lane_numbers(type.lanes) + at.to(i32)
                theirs = [k.variable(value) for value in private.load(at, type)]
                for n, (target, row) in enumerate(zip(near, totals, strict=True)):
                    after = (m.near + group + n < count).select(
                        m.diagonal.select(group + n, -1), tile
                    )
                    counts = (numbers > after.to(i32)) & (numbers < far_count.to(i32))
                    pair = Pair(k, program, type, constants, target, far)
                    _add_pair(pair, program, row, theirs, counts if ragged else None)
                private.store(at, [total.value for total in theirs])
            for n, row in enumerate(totals):
                m.near_sums.add(m.near + group + n, [total.value.sum_lanes() for total in row])
    for at in k.range(0, tile, type.lanes):
        m.far_sums.store(m.far + at, private.load(at, type))


class _WarpBuffer:
    """Some numbers for each lane of a warp in shared memory, moved 16 bytes at a time."""

    def __init__(self, k: Kernel, real: Type, rows: int) -> None:
        self._k, self._word, self._rows = k, real.vector(16 // real.size), rows
        self._words = -(-rows // self._word.lanes)
        self._tile = k.shared(self._word, WARP * max(self._words, 1))

    def load(self, lane: Value) -> list[Value]:
        words = [(self._tile + n * WARP)[lane] for n in range(self._words)]
        return [word.lane(n) for word in words for n in range(self._word.lanes)][: self._rows]

    def store(self, lane: Value, values: list[Value]) -> None:
        for n in range(self._words):
            word = self._k.constant(0, self._word)
            for at, value in enumerate(values[n * word.type.lanes :][: word.type.lanes]):
                word = word.with_lane(at, value)
            (self._tile + n * WARP)[lane] = word


def mutual_on_gpu(
    k: Kernel,
    bodies: Pointer,
    body_pitch: Int,
    count: Int,
    sums: Pointer,
    pitch: Int,
    tiles: Int,
    tile: Int,
    first_round: Int,
    words: Words,
    *,
    program: Program,
    type: Type,
    held: int,
) -> None:
    """A warp holds the near tile in registers. The far tile's bodies and sums visit each lane."""
    rows, constants = (
        _Rows(bodies.of(type), body_pitch, program.target_rows),
        program.constants(words, type),
    )
    m = _TilePair(k, count, sums.of(type), pitch, tiles, tile, first_round, program)
    k.leave_if(~m.happens & ~m.fresh)
    lane, outputs = k.thread.to(i32), m.near_sums.rows
    near_count, far_count = ((count - start).minimum(tile).to(i32) for start in (m.near, m.far))
    places = [m.near + (lane + n * WARP).to(i64) for n in range(held)]
    near = [rows.load(place.minimum(count - 1), type) for place in places]
    totals = [_zeros(k, outputs, type) for _ in places]
    far_ring, sum_ring = _WarpBuffer(k, type, rows.rows), _WarpBuffer(k, type, outputs)
    for chunk in k.range(k.constant(0, i32), held * WARP, WARP):
        place = m.far + (chunk + lane).to(i64)
        far_ring.store(lane, rows.load(place.minimum(count - 1), type))
        sum_ring.store(lane, [k.constant(0, type)] * outputs)
        k.barrier()
        steps = (m.happens & (chunk < far_count)).select(lane.like(WARP), 0)
        for ragged in k.cases(m.ragged):
            for step in k.range(0, steps):
                slot = lane ^ step
                far, theirs = far_ring.load(slot), list(map(k.variable, sum_ring.load(slot)))
                for n, (target, row) in enumerate(zip(near, totals, strict=True)):
                    if not ragged:
                        _add_pair(
                            Pair(k, program, type, constants, target, far),
                            program,
                            row,
                            theirs,
                            None,
                        )
                        continue
                    with k.when(~m.diagonal | (chunk >= n * WARP)):
                        mine, other = lane + n * WARP, chunk + slot
                        counts = (
                            (mine < near_count)
                            & (other < far_count)
                            & (~m.diagonal | (mine < other))
                        )
                        _add_pair(
                            Pair(k, program, type, constants, target, far),
                            program,
                            row,
                            theirs,
                            counts,
                        )
                sum_ring.store(slot, [total.value for total in theirs])
                k.barrier()
        m.far_sums.add(place, sum_ring.load(lane), m.fresh)
    for place, row in zip(places, totals, strict=True):
        m.near_sums.add(place, [total.value for total in row], m.fresh)


def collect(
    k: Kernel,
    totals: Pointer,
    total_pitch: Int,
    count: Int,
    sums: Pointer,
    pitch: Int,
    layers: Int,
    fresh: Int,
    *,
    type: Type,
    outputs: int,
) -> None:
    """Sum the layers in float64, and add that to the totals. With `fresh`, overwrite them."""
    wide, ahead = f64.vector(type.lanes), 8 if type.lanes == 1 else 1
    vectors = (count + type.lanes - 1) // type.lanes
    for n in k.parallel(outputs * vectors):
        row, at, total = n // vectors, n % vectors * type.lanes, k.variable(0, wide)
        for layer in k.range(0, layers, ahead):
            for more in range(ahead):
                place = ((layer + more).minimum(layers - 1) * outputs + row) * pitch + at
                term = (sums.of(type.scalar) + place).load(type, type.bits // 8).to(f64)
                total.value += (layer + more < layers).select(term, 0)
        out = totals.of(f64) + row * total_pitch + at
        for lane in range(type.lanes):
            with k.when(at + lane < count):
                out[lane] = (fresh != 0).select(0, out[lane]) + total.value.lane(lane)
