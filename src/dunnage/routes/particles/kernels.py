"""Kernels that wrap particles, find their owners, and see how far they have moved."""

import sys
from collections.abc import Sequence

from ...kernel import Float, Int, Kernel, Pointer, Type, Value, Words, f64, i32, i64
from .binning import OWN_WORDS, BinCounter, list_at, tallies

# What the kernels note: positions that they cannot use, and those that must be wrapped.
BAD, OUTSIDE = range(2)
_WRAPS = 1 << 30
_LANES = 8
# A candidate is a part, with a periodic shift, that an image may be near. They are stored in groups
# of this many: first their shifts, then their low ends, then their high ends.
GROUP = 4

# A table of float64 starts with these numbers for each axis. LOW and HIGH bound the box, and FIRST
# is the least position in it that the particles' type can hold. OWN_* bound this rank's part, and
# DEEP_* the particles that are too far inside it to be ghosts. The axis has COUNT edges or
# candidates, from index START on. OWN is the number of this rank's candidate, or if the candidates
# are boxes, the index of their list of ranks.
LOW, HIGH, FIRST, OWN_LOW, OWN_HIGH, DEEP_LOW, DEEP_HIGH, START, COUNT, OWN, AXIS_WORDS = range(11)

# Each iteration of the loop in `wrapped` shrinks the remainder by 50 bits or more.
_MOST_TURNS = 48


class Particles:
    """Within a kernel, the particles. `words` has their address, two strides, and the table."""

    def __init__(self, k: Kernel, words: Pointer, real: Type, axes: int) -> None:
        self._k, self.real, self._start = k, real, k.pointer(words[0])
        self._strides, self.table = (words[1], words[2]), k.pointer(words[3], f64)
        self.axes = [
            [self.table[AXIS_WORDS * a + n] for n in range(AXIS_WORDS)] for a in range(axes)
        ]

    def _at(self, n: Value, axis: int) -> Pointer:
        return self._start + (n * self._strides[0] + axis * self._strides[1])

    def read(self, n: Value) -> list[Value]:
        align = 1 if self._k.threads == 1 else self.real.size
        return [self._at(n, a).load(self.real, align).to(f64) for a in range(len(self.axes))]

    def outside(self, xs: Sequence[Value], low: int, high: int) -> Value:
        """Whether any coordinate is NaN, or outside the bounds at these indices of the table."""
        x, lows, highs = map(_vector, (xs, *([a[end] for a in self.axes] for end in (low, high))))
        return (~((x >= lows) & (x < highs))).any()

    def prefetch(self, n: Value) -> None:
        if self._k.threads == 1:
            self._at(n, 0).prefetch()

    def wrapped(self, x: Value, axis: list[Value]) -> Value:
        """Wrap a coordinate into the box, however far outside it lies."""
        k, length = self._k, axis[HIGH] - axis[LOW]
        rest, turns = k.variable(x - axis[LOW]), k.variable(0)
        with k.loop() as loop:
            loop.leave_if(
                ((rest.value >= 0.0) & (rest.value < length)) | (turns.value == _MOST_TURNS)
            )
            rest.value = (-(rest.value / length).floor()).multiply_add(length, rest.value)
            turns.value += 1
        result = (axis[LOW] + rest.value).to(self.real).to(f64)
        # Rounding may have brought it to the high edge, which is the low one.
        return ((result >= axis[LOW]) & (result < axis[HIGH])).select(result, axis[FIRST])

    def in_box(
        self, xs: list[Value], periodic: tuple[bool, ...]
    ) -> tuple[list[Value], Value, Value]:
        """The wrapped position, whether it is invalid, and whether it needed wrapping."""
        k, inside = self._k, []
        bad = outside = k.constant(0) != 0
        for x, axis, wraps in zip(xs, self.axes, periodic, strict=True):
            own = k.variable(x)
            bad |= ~_is_finite(x) if wraps else x != x
            if wraps:
                outside |= (beyond := (x < axis[LOW]) | (x >= axis[HIGH]))
                with k.when(beyond):
                    own.value = self.wrapped(x, axis)
            inside.append(own.value)
        return inside, bad, outside

    def descend(self, xs: list[Value], levels: Value) -> tuple[Value, Value]:
        """Walk down a bisection's tree. Gives the leaf's index in its level, and its first rank."""
        k, tree = self._k, self.table + self.axes[0][START].to(i64)
        leaf, first, ranks = k.variable(0), k.variable(0), k.variable(self.axes[0][COUNT].to(i64))
        for level in k.range(0, levels):
            node, x, half = tree + 2 * ((1 << level) - 1 + leaf.value), xs[0], ranks.value >> 1
            for axis, other in enumerate(xs[1:], 1):
                x = (node[0] == axis).select(other, x)
            upper = x >= node[1]
            leaf.value, first.value = (
                2 * leaf.value + upper.to(i64),
                first.value + upper.select(half, 0),
            )
            ranks.value = upper.select(ranks.value - half, half)
        return leaf.value, first.value

    def wrap(self, n: Value, periodic: tuple[bool, ...]) -> None:
        align = 1 if self._k.threads == 1 else self.real.size
        for a, (x, axis) in enumerate(zip(self.read(n), self.axes, strict=True)):
            if periodic[a]:
                with self._k.when(((x < axis[LOW]) | (x >= axis[HIGH])) & _is_finite(x)):
                    self._at(n, a).store(self.wrapped(x, axis).to(self.real), align)


def _vector(values: Sequence[Value]) -> Value:
    vector = values[0].repeated(1 << (len(values) - 1).bit_length())
    for lane, value in enumerate(values[1:], 1):
        vector = vector.with_lane(lane, value)
    return vector


def _is_finite(x: Value) -> Value:
    return abs(x) <= sys.float_info.max


def interval_of(k: Kernel, x: Value, edges: Pointer, last: Value) -> Value:
    """The interval that holds x, among nearly even edges. The outer two are unbounded."""
    guess = (x - edges[0]) / (edges[last + 1] - edges[0]) * (last + 1).to(f64)
    part = k.variable(guess.maximum(0.0).minimum(last.to(f64)).to(i64))
    with k.loop() as loop:
        down = (part.value > 0) & (x < edges[part.value])
        loop.leave_if(~(down | ((part.value < last) & (x >= edges[part.value + 1]))))
        part.value += down.select(-1, 1)
    return part.value


def sort_by_owner(
    k: Kernel,
    words: Words,
    *,
    placing: bool,
    real: Type,
    periodic: tuple[bool, ...],
    levels: int | None,
) -> None:
    """The bins are the ranks. The second pass also wraps the positions."""
    own = words + OWN_WORDS
    particles, rank = Particles(k, own, real, len(periodic)), own[4]
    slots, keys, order = (list_at(k, own[n]) for n in (5, 6, 7))

    def owner(xs: list[Value]) -> tuple[Value, Value, Value]:
        xs, bad, outside = particles.in_box(xs, periodic)
        if levels is not None:
            return particles.descend(xs, k.constant(levels))[1], bad, outside
        found = k.constant(0)
        for x, axis in zip(xs, particles.axes, strict=True):
            edges, parts = particles.table + axis[START].to(i64), axis[COUNT].to(i64) - 1
            found = found * parts + interval_of(k, x, edges, parts - 1)
        return found, bad, outside

    def strays(n: Value) -> Value:
        return particles.outside(particles.read(n), OWN_LOW, OWN_HIGH)

    def keep(tally: BinCounter, start: Value, stop: Value) -> None:
        at = tally.counter(rank)[0]
        tally.counter(rank)[0] = at + (stop - start)
        for n in k.range(start, stop, _LANES) if placing else ():
            for whole in k.cases(n + _LANES <= stop):
                if whole:
                    (order + (at + n - start)).store(k.lane_numbers(_LANES) + n.to(i32), 4)
                else:
                    for m in k.range(n, stop):
                        order[at + m - start] = m.to(i32)

    for tally in tallies(k, words, placing):
        done = k.variable(tally.start)
        for n, slot in tally.chosen(slots, strays):
            keep(tally, done.value, n)
            done.value = n + 1
            if placing:
                particles.prefetch(tally.ahead(slots, slot))
            if not placing:
                found, *notes = owner(particles.read(n))
                keys[slot] = (found + notes[OUTSIDE].select(_WRAPS, 0)).to(i32)
                for number, noted in enumerate(notes):
                    tally.note(number, noted)
            at = tally.add(keys[slot].to(i64) & (_WRAPS - 1))
            if placing:
                order[at] = n.to(i32)
                with k.when(keys[slot] >= _WRAPS):
                    particles.wrap(n, periodic)
        keep(tally, done.value, tally.stop)


def wrap_all(
    k: Kernel, count: Int, words: Words, *, real: Type, periodic: tuple[bool, ...]
) -> None:
    particles = Particles(k, words, real, len(periodic))
    for n in k.parallel(count):
        particles.wrap(n, periodic)


def note_places(
    k: Kernel, places: Pointer, count: Int, words: Words, *, real: Type, axes: int
) -> None:
    particles = Particles(k, words, real, axes)
    for n in k.parallel(count):
        for axis, x in enumerate(particles.read(n)):
            places.of(real)[n * axes + axis] = x.to(real)


def find_moved(
    k: Kernel,
    places: Pointer,
    count: Int,
    leeway: Float,
    alarm: Pointer,
    words: Words,
    *,
    real: Type,
    periodic: tuple[bool, ...],
) -> None:
    """Set `alarm` unless each particle has an image within `leeway` of its saved place."""
    particles = Particles(k, words, real, len(periodic))
    lengths = [axis[HIGH] - axis[LOW] for axis in particles.axes]
    inverses = [1.0 / length for length in lengths]
    for n in k.parallel(count):
        squared = k.constant(0.0, f64)
        for axis, x in enumerate(particles.read(n)):
            d = x - places.of(real)[n * len(periodic) + axis].to(f64)
            if periodic[axis]:
                d = (-(d * inverses[axis]).rint()).multiply_add(lengths[axis], d)
            squared = d.multiply_add(d, squared)
        with k.when(~(squared <= leeway * leeway)):
            alarm.of(i64)[0] = 1
