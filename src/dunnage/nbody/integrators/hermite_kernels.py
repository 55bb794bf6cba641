"""One block step of the fourth-order Hermite scheme (Makino and Aarseth 1992), as four kernels.

Times and steps are fractions of dt. The clock is kept on the device, so that many block steps can
be queued at once: those past the end of dt do nothing. Times are compared as integers, since
positive floats sort as their bits do.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from ...kernel import Float, Int, Kernel, Pointer, Type, Value, f64, i32, i64
from ...pairs import Fields, Pair, Program, dot, rsqrt, trace

# The rows of a body's state, in float64 and the user's units: four vectors, its time and its step.
POSITION, VELOCITY, ACCELERATION, JERK, TIME, STEP, STATE = 0, 3, 6, 9, 12, 13, 14
# The predicted state has the sums' type and units, and these rows after the position and velocity.
# In float32, REST holds the position's rounding error. Without it, a close binary far from the
# origin would lose its separation.
SOFTENING, MASS, REST = 6, 7, 8
PREDICTED = {4: 11, 8: 8}
# The acceleration, the jerk, and the sums of m / r^2 and m / r^3.
TOTALS = 8
NOW, NEXT, ACTIVE, HALTED, FAULT, CLOCK = range(6)
# A fault is coded as 4 * body + cause, and the clock keeps the lowest.
NOT_FINITE, TOO_CLOSE, TOO_FAR, NO_FAULT = 0, 1, 2, 1 << 62
SHORTEST_STEP = 2.0**-52
_EXPONENT = 0x7FF << 52


def _pull(target: Any, source: Any, rest: bool) -> tuple[Any, ...]:
    d, v = source.position - target.position, source.velocity - target.velocity
    d = d + (source.rest - target.rest) if rest else d
    inverse = rsqrt(dot(d, d) + (target.softening + source.softening))
    square = inverse * inverse
    strength = source.mass * square
    weight, rate = strength * inverse, dot(d, v) * square
    return weight * d, weight * (v - (rate + rate + rate) * d), strength, weight


@cache
def _program(rest: bool) -> Program:
    widths = {"position": 3, "velocity": 3, "softening": None, "mass": None}
    widths |= {"rest": 3} if rest else {}
    fields = Fields(tuple(widths), widths.get)
    for name in widths:
        fields.place(name)
    return trace(partial(_pull, rest=rest), fields, fields, {}).program


def _bits(k: Kernel, number: float) -> Value:
    return k.constant(number, f64).bits_as(i64)


def begin(k: Kernel, clock: Pointer, *, starting: bool) -> None:
    """Reset the clock. If `starting`, a block step of length 0 gives all bodies their forces."""
    clock = clock.of(i64)
    clock[NOW], clock[ACTIVE], clock[HALTED], clock[FAULT] = 0, 0, 0, NO_FAULT
    if starting:
        clock[NEXT] = 0


def tick(k: Kernel, clock: Pointer) -> None:
    clock = clock.of(i64)
    for over in k.cases((clock[NOW] == _bits(k, 1)) | (clock[FAULT] != NO_FAULT)):
        if over:
            clock[HALTED] = 1
        else:
            clock[NOW], clock[NEXT] = clock[NEXT], _bits(k, 1)
    clock[ACTIVE] = 0


def _atomic_min(k: Kernel, word: Pointer, value: Value) -> None:
    # Most threads then need no atomic operation.
    with k.when(value < word[0]):
        word.relaxed("min", value)


def predict(
    k: Kernel,
    clock: Pointer,
    state: Pointer,
    pitch: Int,
    count: Int,
    predicted: Pointer,
    predicted_pitch: Int,
    active: Pointer,
    start: Int,
    stop: Int,
    pulled: Int,
    dt: Float,
    length: Float,
    speed: Float,
    farthest: Float,
    *,
    real: Type,
) -> None:
    """Bring all bodies to the present, and list those from `start` to `stop` whose step ends."""
    clock, lanes = clock.of(i64), k.vector_bytes // 8 if k.threads == 1 else 1
    k.leave_if(clock[HALTED] != 0)
    now, wide = clock[NOW].bits_as(f64), f64.vector(lanes)
    soonest = k.variable(1.0, wide)
    for group in k.parallel((count + lanes - 1) // lanes):
        at = group * lanes
        rows = [(state.of(f64) + n * pitch + at).load(wide, 8) for n in range(STATE)]
        numbers = (k.lane_numbers(lanes).to(i64) if lanes > 1 else k.constant(0)) + at
        h, end, places = (now.repeated(lanes) - rows[TIME]) * dt, rows[TIME] + rows[STEP], []
        for axis in range(3):
            x, v, a, j = rows[axis:TIME:3]
            places.append(
                h.multiply_add((h * (1 / 2)).multiply_add((h * (1 / 3)).multiply_add(j, a), v), x)
            )
            moving = h.multiply_add((h * (1 / 2)).multiply_add(j, a), v)
            seen = {POSITION: places[-1] * length, VELOCITY: moving * speed}
            if real.size == 4:
                seen[REST] = seen[POSITION] - seen[POSITION].to(real).to(f64)
            for row, value in seen.items():
                (predicted.of(real) + (row + axis) * predicted_pitch + at).store(
                    value.to(real), real.size
                )
        ends, exists = end == now, numbers < count
        far = ~(abs(places[0]).maximum(abs(places[1])).maximum(abs(places[2])) * length < farthest)
        soonest.value = (exists & ~ends).select(end.minimum(soonest.value), soonest.value)
        with k.when((exists & (ends | far)).any()):
            for lane in range(lanes):
                body = at + lane
                with k.when((exists & far).lane(lane)):
                    _atomic_min(k, clock + FAULT, 4 * body + TOO_FAR)
                with k.when(ends.lane(lane) & (body >= start) & (body < stop)):
                    active.of(i32)[(clock + ACTIVE).relaxed("add", 1)] = body.to(i32)
                with k.when((exists & ends).lane(lane) & (body >= pulled)):
                    for axis, x in enumerate(places):
                        (state.of(f64) + axis * pitch)[body] = x.lane(lane)
    least = soonest.value.lane(0)
    for lane in range(1, lanes):
        least = least.minimum(soonest.value.lane(lane))
    _atomic_min(k, clock + NEXT, least.bits_as(i64))


def pull(
    k: Kernel,
    clock: Pointer,
    predicted: Pointer,
    pitch: Int,
    active: Pointer,
    first: Int,
    last: Int,
    start: Int,
    stop: Int,
    layers: Int,
    sums: Pointer,
    sum_pitch: Int,
    *,
    type: Type,
    held: int,
) -> None:
    """Sum the forces on the active bodies from `first` to `last`.

    The sources are cut into `layers`. A block takes `held` targets and one layer, whose sources are
    shared among its threads.
    """
    real, program, step = type.scalar, _program(type.scalar.size == 4), k.threads * type.lanes
    last = last.minimum(clock.of(i64)[ACTIVE])  # type: ignore[assignment]
    groups, span = (last - first + held - 1) // held, (stop - start + layers - 1) // layers
    tile = k.shared(f64, held * TOTALS * (k.threads + 1))

    def body(at: Value, type: Type) -> list[Value]:
        return [
            (predicted.of(real) + n * pitch + at).load(type, real.size)
            for n in range(PREDICTED[real.size])
        ]

    for item in k.range(k.block.to(i64), groups * layers, k.blocks.to(i64)):
        layer, entry = item // groups, first + item % groups * held
        numbers = [active.of(i32)[(entry + n).minimum(last - 1)] for n in range(held)]
        targets = [body(number.to(i64), real) for number in numbers]
        totals = [[k.variable(0, type) for _ in range(TOTALS)] for _ in numbers]
        low = start + layer * span
        high = (low + span).minimum(stop).to(i32)
        for at in k.range(low.to(i32) + k.thread.to(i32) * type.lanes, high, step):
            source = body(at.to(i64), type)
            others = k.lane_numbers(type.lanes) + at if type.lanes > 1 else at
            for number, target, row in zip(numbers, targets, totals, strict=True):
                pair, counts = (
                    Pair(k, program, type, (), target, source),
                    (others != number) & (others < high),
                )
                for total, term in zip(row, program.forward, strict=True):
                    total.value = pair.added(total.value, term, counts)
        k.barrier()
        for n, total in enumerate(total for row in totals for total in row):
            tile[k.thread + n * (k.threads + 1)] = total.value.sum_lanes().to(f64)
        k.barrier()
        for which in k.range(k.thread.to(i64), held * TOTALS, k.threads):
            whole = k.variable(tile[which * (k.threads + 1)])
            for thread in k.range(1, k.threads):
                whole.value += tile[which * (k.threads + 1) + thread]
            place = (layer * TOTALS + which % TOTALS) * sum_pitch + entry + which // TOTALS
            with k.when(entry + which // TOTALS < last):
                sums.of(f64)[place] = whole.value


def _norm(vector: Sequence[Value]) -> Value:
    return (vector[0] * vector[0] + vector[1] * vector[1] + vector[2] * vector[2]).sqrt()


def _step_factor(
    old: list[Value], new: list[Value], h: Value, scale: Value, noise: Value, eta: Value
) -> Value:
    """Aarseth's criterion, as a multiple of the last step, from accelerations and jerks.

    The rounding `noise` is subtracted from the higher derivatives, since it would otherwise shorten
    the steps without end.
    """
    change, j0, j1 = (
        [(a - b) * scale for a, b in zip(old[:3], new[:3], strict=True)],
        *([j * h * scale for j in each[3:]] for each in (old, new)),
    )
    third = _norm([d * 12 + (a + b) * 6 for d, a, b in zip(change, j0, j1, strict=True)])
    second = _norm([6 * d + 2 * a + 4 * b for d, a, b in zip(change, j0, j1, strict=True)])
    third, second, first = (third - noise).maximum(0.0), (second - noise).maximum(0.0), _norm(j1)
    above = _norm([a * scale for a in new[:3]]).multiply_add(second, first * first)
    below = first.multiply_add(third, second * second)
    return (below > 0.0).select((eta * above / below).sqrt(), 2.0)


def correct(
    k: Kernel,
    clock: Pointer,
    state: Pointer,
    pitch: Int,
    active: Pointer,
    sums: Pointer,
    sum_pitch: Int,
    layers: Int,
    dt: Float,
    eta: Float,
    length: Float,
    pull_a: Float,
    pull_b: Float,
    jerk_a: Float,
    jerk_b: Float,
    *,
    real: Type,
    starting: bool,
) -> None:
    """Correct the active bodies, and choose their next steps.

    The accelerations and the jerks are each scaled by two factors, as `Units.factors` gives them.
    """
    clock = clock.of(i64)
    now = clock[NOW].bits_as(f64)
    for entry in k.parallel(clock[ACTIVE]):
        body, totals = active.of(i32)[entry].to(i64), [k.variable(0, f64) for _ in range(TOTALS)]
        for layer in k.range(0, layers):
            for n, total in enumerate(totals):
                total.value += (sums.of(f64) + (layer * TOTALS + n) * sum_pitch)[entry]
        *raw, strength, weight = (total.value for total in totals)
        new = [a * pull_a * pull_b for a in raw[:3]] + [j * jerk_a * jerk_b for j in raw[3:]]
        own = state.of(f64) + body
        rows = [own[n * pitch] for n in range(STATE)]
        h, old, typical = rows[STEP] * dt, rows[ACCELERATION:TIME], abs(strength * pull_a * pull_b)
        if starting:
            # The free-fall time, and the time in which the acceleration changes.
            fall = 1.0 / abs(weight * length * pull_a * pull_b).sqrt()
            turn = 1.0 / _norm([j / typical for j in new[3:]])
            wanted = (typical > 0.0).select(eta / 4 * fall.minimum(turn) / abs(dt), 1.0)
            wanted = wanted.maximum(SHORTEST_STEP)
        else:
            for axis in range(3):
                x, v, a, j = rows[axis:TIME:3]
                rows[VELOCITY + axis] = end = v + h / 2 * (
                    a + new[axis] + h / 6 * (j - new[3 + axis])
                )
                rows[axis] = x + h / 2 * (v + end + h / 6 * (a - new[axis]))
            size = abs(rows[0]).maximum(abs(rows[1])).maximum(abs(rows[2])) * length
            of_sums, of_places = (2.0**-16, 2.0**-43) if real.size == 4 else (2.0**-48, 2.0**-48)
            noise = of_sums + 3 * size * weight / strength * of_places
            stretch = (typical > 0.0).select(
                _step_factor(old, new, h, 1.0 / typical, noise, eta), 2.0
            )
            # A step starts at a multiple of its length.
            doubles = (now / (2 * rows[STEP])).floor() * (2 * rows[STEP]) == now
            wanted = rows[STEP] * stretch.minimum(doubles.to(f64) + 1)
        step = (wanted.minimum(1.0).bits_as(i64) & _EXPONENT).bits_as(f64)
        time, sound = (now == 1.0).select(0.0, now), k.constant(0.0, f64)
        for n, value in enumerate([*rows[:ACCELERATION], *new, time, step]):
            own[n * pitch], sound = value, sound + (value - value)
        _atomic_min(k, clock + NEXT, (time + step).bits_as(i64))
        with k.when((sound != 0.0) | (step < SHORTEST_STEP)):
            _atomic_min(k, clock + FAULT, 4 * body + (sound != 0.0).select(NOT_FINITE, TOO_CLOSE))


def write_mailbox(
    k: Kernel,
    clock: Pointer,
    state: Pointer,
    pitch: Int,
    active: Pointer,
    mailbox: Pointer,
    *,
    bodies: bool,
) -> None:
    """Copy the clock for the host, and with `bodies` each active body's state and index."""
    for n in k.parallel(CLOCK):
        mailbox.of(i64)[n] = clock.of(i64)[n]
    for entry in k.parallel(clock.of(i64)[ACTIVE] if bodies else 0):
        body, record = active.of(i32)[entry], mailbox.of(f64) + CLOCK + entry * (STATE + 1)
        record[STATE] = body.to(f64)
        for row in range(STATE):
            record[row] = (state.of(f64) + row * pitch)[body]


def read_mailbox(
    k: Kernel, clock: Pointer, state: Pointer, pitch: Int, mailbox: Pointer, count: Int
) -> None:
    """Update the bodies from records that `write_mailbox` wrote, on any device."""
    for entry in k.parallel(count):
        record = mailbox.of(f64) + CLOCK + entry * (STATE + 1)
        for n in range(STATE):
            (state.of(f64) + n * pitch)[record[STATE].to(i64)] = record[n]
        _atomic_min(k, clock.of(i64) + NEXT, (record[TIME] + record[STEP]).bits_as(i64))
