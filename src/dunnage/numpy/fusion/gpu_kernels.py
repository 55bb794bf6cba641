"""Fused kernels on a GPU. Neighbouring threads take neighbouring indices, a few at a time."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from ...expressions import Accumulator, Evaluation, Node
from ...kernel import Kernel, Pointer, Value, Words, i32, i64, u32, u64
from .elements import Parts, as_computed, as_stored, constant, stored_type

THREADS = 256


class GpuBody(NamedTuple):
    """The structure of a GPU kernel. The first `kept` axes are kept, and the rest are reduced.

    Accesses with equal strides and jumps share one offset calculation, called a walk. It lists the
    axes with a stride, and the axes of the jumps. `places` has each access's walk and base. `width`
    threads of a block work on each result. They are neighbours if the sums run `along` memory.
    """

    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    sums: tuple[tuple[Accumulator, int], ...]
    axes: int
    kept: int
    walks: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
    places: tuple[tuple[int, int], ...]
    narrow: bool
    lanes: int
    width: int = 1
    along: bool = False


class _Arguments:
    """In order: three counts; each axis's length, reciprocal and shift; each walk's strides and
    jumps; each access's offset; then the bases' addresses, and the constants."""

    def __init__(self, k: Kernel, words: Pointer, body: GpuBody) -> None:
        self.k, self.body, self.type = k, body, i32 if body.narrow else i64
        taken = count()

        def some(number: int) -> list[Value]:
            return [words[next(taken)].to(self.type) for _ in range(number)]

        self.kept, self.reduced, self.parts = some(3)
        self._lengths = [some(3) for _ in range(body.axes)]
        self._walks = [(some(len(axes)), [some(2) for _ in jumps]) for axes, jumps in body.walks]
        offsets = [words[next(taken)] for _ in body.places]
        bases = [words[next(taken)] for _ in {base for _, base in body.places}]
        self._starts = [bases[n] + at for (_, n), at in zip(body.places, offsets, strict=True)]
        self._constants = words + next(taken)

    def indices(self, flat: Value, axes: range) -> list[Value]:
        found = []
        for axis in reversed(axes[1:]):
            length, reciprocal, shift = self._lengths[axis]
            if self.body.narrow:
                product = flat.to(u32).to(u64) * reciprocal.to(u32).to(u64)
                slower = (product >> shift.to(u32).to(u64)).to(i32)
            else:
                slower = flat // length
            found.append(flat - slower * length)
            flat = slower
        return [flat, *reversed(found)] if axes else []

    def offset(self, walk: int, indices: list[Value], like: Value) -> Value:
        (axes, jumps), (strides, sizes) = self.body.walks[walk], self._walks[walk]
        total = like.like(0)
        for axis, stride in zip(axes, strides, strict=True):
            total += total.like(indices[axis]) * stride
        for axis, (at, by) in zip(jumps, sizes, strict=True):
            total += (total.like(indices[axis]) >= at).select(total.like(by), 0)
        return total

    def pointer(self, access: int, offset: Value) -> Pointer:
        return self.k.pointer(self._starts[access]) + offset

    def run(self, indices: list[Value], inside: Value) -> Evaluation:
        """Evaluate the graph for a vector of indices, and store the lanes that are `inside`."""
        body, like = self.body, indices[-1]
        offsets = [self.offset(walk, indices, like) for walk in range(len(body.walks))]
        lanes = [[offset.lane(lane) for lane in range(body.lanes)] for offset in offsets]

        def leaf(node: Node) -> Parts:
            if node[0] == "constant":
                return constant(self._constants + node[2], node[1], body.lanes)
            type, parts = stored_type(node[1])
            places = [self.pointer(node[2], at).of(type) for at in lanes[body.places[node[2]][0]]]
            return as_computed(
                [_joined(place[n] for place in places) for n in range(parts)], node[1]
            )

        values = Evaluation(self.k, body.nodes, leaf)
        first = len(body.places) - len(body.sums) - len(body.results)
        results = [as_stored(values[node]) for node in body.results]
        for lane in range(body.lanes if results else 0):
            with self.k.when(inside.lane(lane)):
                for access, parts in enumerate(results, first):
                    place = self.pointer(access, lanes[body.places[access][0]][lane])
                    _store(place, tuple(part.lane(lane) for part in parts))
        return values


def _joined(scalars: Iterator[Value]) -> Value:
    first, *others = scalars
    vector = first.repeated(1 + len(others))
    for lane, value in enumerate(others, 1):
        vector = vector.with_lane(lane, value)
    return vector


def _store(place: Pointer, parts: Parts) -> None:
    for n, part in enumerate(parts):
        place.of(part.type)[n] = part


def _spread(first: Value, step: Value | int, lanes: int) -> Value:
    return _joined(first + lane * step for lane in range(lanes))


def elementwise(k: Kernel, words: Words, *, body: GpuBody) -> None:
    given = _Arguments(k, words, body)
    first = k.block.to(given.type) * (THREADS * body.lanes) + k.thread.to(given.type)
    flat = _spread(first, THREADS, body.lanes)
    # Past the end, a lane repeats the last index, and stores nothing.
    given.run(given.indices(flat.minimum(given.kept - 1), range(body.axes)), flat < given.kept)


def reducing(k: Kernel, words: Words, *, body: GpuBody) -> None:
    """Each sum is stored in `parts` partial results, which lie `kept` elements apart."""
    given, width, height = _Arguments(k, words, body), body.width, THREADS // body.width
    thread, block = k.thread.to(given.type), k.block.to(given.type)
    term, row = (
        (thread % width, thread // width) if body.along else (thread // height, thread % height)
    )
    part, result = block % given.parts, block // given.parts * height + row
    outer = given.indices(result.minimum(given.kept - 1), range(body.kept))
    states = [list(map(k.variable, sum_.start(k))) for sum_, _ in body.sums]
    step = given.parts * width
    for first in k.range(part * width + term, given.reduced, step * body.lanes):
        flat = _spread(first, step, body.lanes)
        inner = given.indices(flat.minimum(given.reduced - 1), range(body.kept, body.axes))
        inside = (flat < given.reduced) & (result < given.kept)
        values = given.run(outer + inner, inside)
        for (sum_, node), variables in zip(body.sums, states, strict=True):
            state = tuple(variable.value for variable in variables)
            for lane in range(body.lanes):
                new = sum_.added(k, state, tuple(value.lane(lane) for value in values[node]))
                state = tuple(map(inside.lane(lane).select, new, state))
            for variable, value in zip(variables, state, strict=True):
                variable.value = value
    tile = k.shared(u64, 4 * THREADS) if width > 1 else None
    for access, ((sum_, _), variables) in enumerate(
        zip(body.sums, states, strict=True), -len(states)
    ):
        state = tuple(variable.value for variable in variables)
        if tile is not None:
            state = _across_threads(k, sum_, state, tile, term, 1 if body.along else height, width)
        with k.when((term == 0) & (result < given.kept)):
            parts = as_stored(sum_.result(state))
            offset = given.offset(body.places[access][0], outer, result).to(i64)
            size = parts[0].type.size * len(parts)
            _store(given.pointer(access, offset + part.to(i64) * given.kept.to(i64) * size), parts)


def _across_threads(
    k: Kernel, sum_: Accumulator, state: Parts, tile: Pointer, term: Value, apart: int, width: int
) -> Parts:
    """A tree reduction in a fixed order. The thread whose `term` is 0 gets the total."""
    own = tile.of(sum_.type) + k.thread
    while width := width // 2:
        for n, value in enumerate(state):
            own[n * THREADS] = value
        k.barrier()
        other = own + (term < width).select(width * apart, 0)
        state = sum_.merged(k, state, [other[n * THREADS] for n in range(len(state))])
        k.barrier()
    return state
