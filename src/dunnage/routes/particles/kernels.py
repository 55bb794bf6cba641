"""Kernels that find each particle's owner, and the parts that its images are near."""

import sys
from collections.abc import Iterator, Sequence

from ...kernel import Int, Kernel, Pointer, Type, Value, Words, f64, i32, i64
from .binning import OWN_WORDS, list_at, tallies

# What the kernels note: positions that they cannot use, and those that must be wrapped.
BAD, OUTSIDE = range(2)
_WRAPS = 1 << 30

# A table of float64 starts with these numbers for each axis. FIRST is the least position in the
# box that the particles' type has. The axis's edges, or its candidates, are COUNT from START on.
LOW, HIGH, FIRST, OWN_LOW, OWN_HIGH, DEEP_LOW, DEEP_HIGH, START, COUNT, AXIS_WORDS = range(10)

# Each turn of a remainder's loop takes off 50 bits or more.
_MOST_TURNS = 48


class _Particles:
    """From the words: the positions' address and their two strides, and the table."""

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

    def within(self, xs: Sequence[Value], low: int, high: int) -> Value:
        inside = self._k.constant(0) == 0
        for x, axis in zip(xs, self.axes, strict=True):
            inside &= (x >= axis[low]) & (x < axis[high])
        return inside

    def wrapped(self, x: Value, axis: list[Value]) -> Value:
        """A position that lies outside the box, however far, as one within."""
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

    def wrap(self, n: Value, periodic: tuple[bool, ...]) -> None:
        align = 1 if self._k.threads == 1 else self.real.size
        for a, (x, axis) in enumerate(zip(self.read(n), self.axes, strict=True)):
            if periodic[a]:
                with self._k.when(((x < axis[LOW]) | (x >= axis[HIGH])) & _is_finite(x)):
                    self._at(n, a).store(self.wrapped(x, axis).to(self.real), align)


def _is_finite(x: Value) -> Value:
    return abs(x) <= sys.float_info.max


def _part_of(k: Kernel, x: Value, axis: list[Value], table: Pointer) -> Value:
    edges, last = table + axis[START].to(i64), axis[COUNT].to(i64) - 2
    guess = (x - axis[LOW]) / (axis[HIGH] - axis[LOW]) * (axis[COUNT] - 1.0)
    part = k.variable(guess.maximum(0.0).minimum(last.to(f64)).to(i64))
    with k.loop() as loop:
        down = (part.value > 0) & (x < edges[part.value])
        loop.leave_if(~(down | ((part.value < last) & (x >= edges[part.value + 1]))))
        part.value += down.select(-1, 1)
    return part.value


def sort_by_owner(
    k: Kernel, words: Words, *, placing: bool, real: Type, periodic: tuple[bool, ...]
) -> None:
    """The bins are the ranks. The second pass also wraps the positions."""
    own = words + OWN_WORDS
    particles, rank = _Particles(k, own, real, len(periodic)), own[4]
    keys, order = list_at(k, own[5]), list_at(k, own[6])

    def owner(xs: list[Value]) -> tuple[Value, Value, Value]:
        found, bad, outside = k.constant(0), k.constant(0) != 0, k.constant(0) != 0
        for x, axis, wraps in zip(xs, particles.axes, periodic, strict=True):
            inside = k.variable(x)
            bad |= ~_is_finite(x) if wraps else x != x
            if wraps:
                outside |= (beyond := (x < axis[LOW]) | (x >= axis[HIGH]))
                with k.when(beyond):
                    inside.value = particles.wrapped(x, axis)
            part = _part_of(k, inside.value, axis, particles.table)
            found = found * (axis[COUNT].to(i64) - 1) + part
        return found, bad, outside

    for tally in tallies(k, words, placing):
        # Most particles stay, so their counter is kept in a register.
        staying = k.variable(tally.counter(rank)[0])
        for n in tally.entries():
            key = k.variable(keys[n].to(i64) if placing else rank)
            if placing:
                with k.when(key.value >= _WRAPS):
                    particles.wrap(n, periodic)
            else:
                with k.when(~particles.within(xs := particles.read(n), OWN_LOW, OWN_HIGH)):
                    found, *notes = owner(xs)
                    key.value = found + notes[OUTSIDE].select(_WRAPS, 0)
                    for number, noted in enumerate(notes):
                        with k.when(noted):
                            tally.note(number)
                keys[n] = key.value.to(i32)
            for stays in k.cases(key.value & (_WRAPS - 1) == rank):
                at = staying.value if stays else tally.add(key.value & (_WRAPS - 1))
                if stays:
                    staying.value = at + 1
                if placing:
                    order[at] = n.to(i32)
        tally.counter(rank)[0] = staying.value


def wrap_all(
    k: Kernel, count: Int, words: Words, *, real: Type, periodic: tuple[bool, ...]
) -> None:
    particles = _Particles(k, words, real, len(periodic))
    for n in k.parallel(count):
        particles.wrap(n, periodic)


def _images(
    k: Kernel, particles: _Particles, xs: list[Value], axis: int, outer: Value
) -> Iterator[Value]:
    """The bin of each candidate that a particle is near. One has a shift, a low end and a high."""
    if axis == len(xs):
        yield outer
        return
    start, count = (particles.axes[axis][n].to(i64) for n in (START, COUNT))
    for n in k.range(0, count):
        candidate = particles.table + (start + 3 * n)
        image = (xs[axis].to(particles.real) + candidate[0].to(particles.real)).to(f64)
        with k.when((image >= candidate[1]) & (_finite(image) < candidate[2])):
            yield from _images(k, particles, xs, axis + 1, outer * count + n)


def _finite(x: Value) -> Value:
    """An outer part ends at infinity, and holds that too."""
    return (x > sys.float_info.max).select(sys.float_info.max, x)


def sort_images(k: Kernel, words: Words, *, placing: bool, real: Type, axes: int) -> None:
    """There is a bin for each part and shift. Each entry also gets the count of earlier images."""
    own = words + OWN_WORDS
    particles = _Particles(k, own, real, axes)
    near, order, earlier = k.pointer(own[4]), list_at(k, own[5]), list_at(k, own[6])
    for tally in tallies(k, words, placing):
        for n in tally.entries():
            if not placing:
                near[n] = (~particles.within(particles.read(n), DEEP_LOW, DEEP_HIGH)).to(near.type)
            with k.when(near[n] != 0):
                xs, images = particles.read(n), k.variable(0)
                for number in _images(k, particles, xs, 0, k.constant(0)):
                    with k.when(number != 0):
                        at = tally.add(number)
                        if placing:
                            order[at], earlier[at] = n.to(i32), images.value.to(i32)
                        images.value += 1
                if not placing:
                    tally.note_most(images.value)
                    with k.when(~particles.within(list(map(_finite, xs)), OWN_LOW, OWN_HIGH)):
                        tally.note(BAD)


def _segment(k: Kernel, ends: Pointer, count: Value, n: Value) -> Value:
    """The first of some rising ends that lies beyond n."""
    low, high = k.variable(0), k.variable(count - 1)
    with k.loop() as loop:
        loop.leave_if(low.value >= high.value)
        middle = (low.value + high.value) >> 1
        beyond = ends[middle] > n
        low.value, high.value = (
            beyond.select(low.value, middle + 1),
            beyond.select(middle, high.value),
        )
    return low.value


def sort_by_round(k: Kernel, words: Words, *, placing: bool) -> None:
    """Bin the entries of some peers' lists by peer, and by their particles' earlier images."""
    own = words + OWN_WORDS
    ends, peers, rounds = k.pointer(own[0], i64), own[1], own[2]
    order, earlier, places, points = (list_at(k, own[n]) for n in range(3, 7))
    for tally in tallies(k, words, placing):
        for n in tally.entries():
            at = tally.add(_segment(k, ends, peers, n) * rounds + earlier[n].to(i64))
            if placing:
                places[at], points[at] = n.to(i32), order[n]


def spread_shifts(
    k: Kernel, out: Pointer, count: Int, table: Pointer, segments: Int, *, real: Type, axes: int
) -> None:
    """The table has where each segment of the ghosts ends, and then each one's shift."""
    shifts = table.of(f64) + segments
    for n in k.parallel(count):
        segment = _segment(k, table.of(i64), segments, n)
        for axis in range(axes):
            out.of(real)[n * axes + axis] = shifts[segment * axes + axis].to(real)
