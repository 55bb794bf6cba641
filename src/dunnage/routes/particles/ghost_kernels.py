"""Kernels that find the parts that each particle's images are near."""

import operator
import sys
from functools import reduce

from ...kernel import Int, Kernel, Pointer, Type, Value, Words, f64, i32, i64, u16, u32
from .binning import OWN_WORDS, list_at, tallies
from .kernels import (
    BAD,
    COUNT,
    DEEP_HIGH,
    DEEP_LOW,
    GROUP,
    OWN,
    OWN_HIGH,
    OWN_LOW,
    START,
    Particles,
)


def _passed(particles: Particles, x: Value, axis: list[Value], n: Value) -> list[Value]:
    """For the candidates from n on: whether the image is at or above their low and high ends."""
    group = particles.table + (axis[START].to(i64) + 3 * n)
    shifts, *ends = ((group + part * GROUP).load(f64.vector(GROUP), 8) for part in range(3))
    images = (shifts.to(particles.real) + x.to(particles.real)).to(f64)
    return [images >= limits for limits in ends]


def _candidates(k: Kernel, particles: Particles, x: Value, axis: list[Value]) -> list[Value]:
    """The first and last candidate that a particle is near. They are sorted, so counting works."""
    first, end, own = k.variable(0), k.variable(0), axis[OWN].to(i64)
    for n in k.range(0, axis[COUNT].to(i64), GROUP):
        for count, passed in zip((end, first), _passed(particles, x, axis, n), strict=True):
            count.value += passed.to(u32).sum_lanes().to(i64)
    return [first.value.minimum(own), (end.value - 1).maximum(own)]


def _finite(x: Value) -> Value:
    """Clamp infinity, since an outer part owns it although its high end is exclusive."""
    return (x > sys.float_info.max).select(sys.float_info.max, x)


def sort_images(k: Kernel, words: Words, *, placing: bool, real: Type, axes: int) -> None:
    """There is a bin for each part and shift. Each entry also gets the count of earlier images."""
    own = words + OWN_WORDS
    particles = Particles(k, own, real, axes)
    slots, order, earlier = (list_at(k, own[n]) for n in (4, 6, 7))
    counts, homes = ([axis[n].to(i64) for axis in particles.axes] for n in (COUNT, OWN))

    def is_near_a_face(n: Value) -> Value:
        return particles.outside(particles.read(n), DEEP_LOW, DEEP_HIGH)

    for tally in tallies(k, words, placing):
        for n, slot in tally.chosen(slots, is_near_a_face):
            kept = k.pointer(own[5], u16) + slot * (2 * axes)
            if not placing:
                xs = particles.read(n)
                tally.note(BAD, particles.outside(list(map(_finite, xs)), OWN_LOW, OWN_HIGH))
                for a, (x, axis) in enumerate(zip(xs, particles.axes, strict=True)):
                    kept[2 * a], kept[2 * a + 1] = (
                        end.to(u16) for end in _candidates(k, particles, x, axis)
                    )
            ends = [(kept[2 * a].to(i64), kept[2 * a + 1].to(i64)) for a in range(axes)]
            images = reduce(operator.mul, [last - first + 1 for first, last in ends]) - 1
            if not placing:
                tally.note_most(images)
            # An odometer, which starts from the particle itself.
            dials = list(map(k.variable, homes))
            for image in k.range(0, images):
                carry, number = k.constant(1), k.constant(0)
                for dial, (first, last), home, count in zip(
                    dials, ends, homes, counts, strict=True
                ):
                    dial.value = (dial.value + carry > last).select(first, dial.value + carry)
                    carry, number = (
                        (dial.value == home).select(carry, 0),
                        number * count + dial.value,
                    )
                at = tally.add(number)
                if placing:
                    order[at], earlier[at] = n.to(i32), image.to(i32)


def sort_images_by_box(
    k: Kernel, words: Words, *, placing: bool, real: Type, axes: int, once: bool
) -> None:
    """As `sort_images`, with a bin for each candidate. With `once`, a rank gets just one image."""
    own = words + OWN_WORDS
    particles = Particles(k, own, real, axes)
    slots, order, earlier = (list_at(k, own[n]) for n in (4, 6, 7))
    count, ranks = (
        particles.axes[0][COUNT].to(i64),
        particles.table + particles.axes[0][OWN].to(i64),
    )

    def is_near_a_face(n: Value) -> Value:
        return particles.outside(particles.read(n), DEEP_LOW, DEEP_HIGH)

    for tally in tallies(k, words, placing):
        for n, _ in tally.chosen(slots, is_near_a_face):
            xs, images, last = particles.read(n), k.variable(0), k.variable(-1.0, f64)
            for first in k.range(0, count, GROUP):
                ends = [
                    _passed(particles, x, a, first) for x, a in zip(xs, particles.axes, strict=True)
                ]
                near = reduce(operator.and_, [low & ~high for low, high in ends])
                with k.when(near.any()):
                    for lane in range(GROUP):
                        rank = ranks[first + lane]
                        with k.when(
                            near.lane(lane) & (rank != last.value) if once else near.lane(lane)
                        ):
                            at = tally.add(first + lane)
                            if placing:
                                order[at], earlier[at] = n.to(i32), images.value.to(i32)
                            images.value, last.value = images.value + 1, rank
            if not placing:
                tally.note(BAD, particles.outside(list(map(_finite, xs)), OWN_LOW, OWN_HIGH))
                tally.note_most(images.value)


def _segment(k: Kernel, ends: Pointer, count: Value, n: Value) -> Value:
    """Binary search: the index of the first of the sorted `ends` that is greater than n."""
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
