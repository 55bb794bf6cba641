"""Hermite's scheme with block steps. Each device has all bodies, and advances its share of them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ...comm import Comm, Group
from ...kernel import Processor, Task, vector_bytes, words_of
from ...memory import parse_device
from ...packing import CopyPlan, asarray, copy
from ...pairs import new_rows, real_type
from ...sharded import ShardedArray, run_at_once
from ..bodies import Bodies
from ..forces import gravity
from ..newton import Units, explain, half_squares, ordered
from . import hermite_kernels as kernels
from .hermite_kernels import ACTIVE, CLOCK, FAULT, HALTED, NEXT, NO_FAULT, STATE, STEP, TIME, TOTALS
from .interface import Carried, Integrator, Settings

# Ctrl-C is only noticed between launches and between batches of block steps, so keep both short.
_LAUNCH_PAIRS, _BATCH_PAIRS = 1 << 29, 1 << 27
_CPU_BLOCKS, _GPU_BLOCKS, _GPU_THREADS, _GPU_HELD = 16, 1056, 128, 4
_MOST_LAYERS, _LEAST_SPAN, _MOST_AT_ONCE = 16, 512, {True: 64, False: 1 << 14}


class _Part:
    """One device's copy of all bodies. It advances those in `own`."""

    def __init__(
        self,
        device: str,
        own: range,
        sources: range,
        state: NDArray[Any],
        fixed: NDArray[Any],
        settings: Settings,
        units: Units,
        alone: bool,
    ) -> None:
        self.processor = processor = Processor(parse_device(device).gpu)
        self.device, count, on_gpu = device, state.shape[1], processor.gpu is not None
        layers = max(1, min(len(sources) // _LEAST_SPAN, _MOST_LAYERS)) if on_gpu else 1
        self._state, self._clock = (
            new_rows(processor, STATE, count, "f8"),
            new_rows(processor, 1, CLOCK, "i8"),
        )
        predicted = new_rows(
            processor, kernels.PREDICTED[settings.dtype.itemsize], count, settings.dtype
        )
        active, sums = (
            new_rows(processor, 1, len(own), "i4"),
            new_rows(processor, layers * TOTALS, len(own), "f8"),
        )
        copy(predicted.band(kernels.SOFTENING, 2).array(), fixed)
        self.load(state)
        self.mailbox, self._mailbox_address = processor.mailbox(
            CLOCK + (not alone) * count * (STATE + 1)
        )
        self._keep = (self._state, self._clock, predicted, active, sums, self.mailbox)

        clock, real, duration = (
            self._clock.address,
            real_type(settings.dtype),
            math.frexp(settings.dt)[1],
        )
        self._bodies = bodies = (clock, self._state.address, self._state.pitch)
        seen, summed = (
            (predicted.address, predicted.pitch, active.address),
            (sums.address, sums.pitch),
        )
        scales = [
            math.ldexp(1, min(max(p, -1000), 1000)) for p in (units.length, units.length + duration)
        ]
        duration = math.frexp(scales[1])[1] - 1 - units.length
        alone_task = partial(processor.tasks, tasks=1, threads=1, work=0, arguments=(clock,))
        predicting = (
            own.start,
            own.stop,
            settings.ni,
            settings.dt,
            *scales,
            Units.farthest(settings.dtype),
        )
        window = max(1, len(own) if on_gpu else _LAUNCH_PAIRS // max(len(sources), 1))
        work = len(own) * len(sources)
        steps: list[Task] = [
            alone_task(kernels.tick),
            processor.loop(kernels.predict, count, *bodies, count, *seen, *predicting, real=real),
            *(
                processor.tasks(
                    kernels.pull,
                    min(_GPU_BLOCKS, 1 + layers * len(own) // _GPU_HELD)
                    if on_gpu
                    else _CPU_BLOCKS
                    if len(own) > 256
                    else 1,
                    _GPU_THREADS,
                    work,
                    (
                        clock,
                        *seen,
                        first,
                        first + window,
                        sources.start,
                        sources.stop,
                        layers,
                        *summed,
                    ),
                    type=real if on_gpu else real.vector(vector_bytes() // real.size),
                    held=_GPU_HELD if on_gpu else 1,
                )
                for first in range(0, len(own), window)
            ),
        ]
        factors = (*units.factors(settings.G, 2), *units.factors(settings.G, 2, -duration))
        correcting = (
            *bodies,
            active.address,
            *summed,
            layers,
            settings.dt,
            settings.eta,
            scales[0],
            *factors,
        )
        # Both lists are indexed by `starting`: first for a run under way, then for its start.
        self._beginning = [alone_task(kernels.begin, starting=flag) for flag in (False, True)]
        self._steps = [
            [
                *steps,
                processor.loop(kernels.correct, len(own), *correcting, real=real, starting=flag),
            ]
            for flag in (False, True)
        ]
        mailed = 0 if alone else len(own)
        self._mailing = processor.loop(
            kernels.write_mailbox,
            mailed,
            *bodies,
            active.address,
            self._mailbox_address,
            bodies=not alone,
        )
        self.most_at_once = min(
            _MOST_AT_ONCE[on_gpu], 1 + (_BATCH_PAIRS << 10 * on_gpu) // (1 + work + count)
        )
        copies = [
            (new_rows(processor, r.rows, r.count, r.dtype).array(), r.array())
            for r in (self._state, self._clock)
        ]
        self.back_up, self.restore = CopyPlan(*copies), CopyPlan(*(pair[::-1] for pair in copies))

    def load(self, state: NDArray[Any]) -> None:
        clock = np.zeros((1, CLOCK), np.int64)
        clock[0, NEXT] = words_of(state[STEP].min(initial=1))[0]
        copy(self._state.array(), state)
        copy(self._clock.array(), clock)

    def state(self) -> NDArray[Any]:
        values: NDArray[Any] = asarray(self._state.array(), "cpu", self.processor.stream)
        return values

    def begin(self, starting: bool) -> None:
        self.processor.run([self._beginning[starting]], self._keep)

    def run(self, starting: bool, times: int) -> None:
        """Take up to `times` block steps. Afterwards, `mailbox` holds the clock."""
        self.processor.repeat(
            self._steps[starting], times, self._keep, self._clock.address + 8 * HALTED
        )
        self.processor.run([self._mailing], self._keep)
        self.processor.wait()

    def records(self, count: int) -> NDArray[Any]:
        records: NDArray[Any] = self.mailbox[CLOCK:][: count * (STATE + 1)].reshape(
            count, STATE + 1
        )
        return records

    def take_over(self, records: NDArray[Any]) -> None:
        self.records(count := len(records))[...] = records
        self.processor.run(
            [
                self.processor.loop(
                    kernels.read_mailbox, count, *self._bodies, self._mailbox_address, count
                )
            ],
            self._keep,
        )


class Hermite(Integrator):
    def __init__(
        self,
        bodies: Bodies,
        settings: Settings,
        devices: Any,
        comm: Group,
        carried: Carried,
        extent: float = 0,
    ) -> None:
        self._group, self._settings, self.mass = comm, settings, bodies.mass
        self._order, sources = order, _ = ordered(bodies.mass, settings.ni)
        self._units = units = settings.units(bodies, extent)
        state, self._fault, self._at_once = np.zeros((STATE, len(bodies))), NO_FAULT, 4
        state[:6], state[STEP, settings.ni :] = (
            np.hstack([bodies.position, bodies.velocity])[order].T,
            1,
        )
        if carried:
            state[6:TIME] = np.hstack([carried["acceleration"], carried["jerk"]])[order].T
            state[STEP] = carried["step"][order]
        softening = np.broadcast_to(half_squares(settings.eps, units), len(bodies))
        fixed = np.stack([softening, np.ldexp(bodies.mass, units.mass)])[:, order].astype(
            settings.dtype
        )
        with ShardedArray.empty((settings.ni, 0), devices=devices, comm=cast(Comm, comm)) as shares:
            self._alone = len(shares.sizes) == 1
            places = [(shard.device, range(shard.start, shard.stop)) for shard in shares.shards]
        with self._group.together():
            self._parts = [
                _Part(*place, sources, state, fixed, settings, units, self._alone)
                for place in places
            ]
        if not carried:
            self._each(lambda part: part.begin(True))
            self._block_steps(True)

    def _each(self, work: Callable[[_Part], object]) -> None:
        with self._group.together():
            run_at_once(
                [partial(work, part) for part in self._parts], [part.device for part in self._parts]
            )

    def _block_steps(self, starting: bool, times: int = 1) -> bool:
        """Take some block steps. Returns whether they reached the end of dt, or a fault."""
        if self._alone and self._parts:
            self._parts[0].run(starting, times)
        else:
            self._each(lambda part: part.run(starting, 1))
        own = [
            (p.mailbox[:CLOCK].tolist(), p.records(0 if self._alone else p.mailbox[ACTIVE]))
            for p in self._parts
        ]
        clocks, records = zip(
            *(each for theirs in self._group.gather(own) for each in theirs), strict=True
        )
        if not self._alone:
            changed = np.concatenate(records)
            self._each(lambda part: part.take_over(changed))
        self._fault = min(clock[FAULT] for clock in clocks)
        return self._fault != NO_FAULT or bool(clocks[0][HALTED])

    def advance(self, steps: int) -> bool:
        for _ in range(steps):
            for part in self._parts:
                part.begin(False)
            times, most = self._at_once, self._parts[0].most_at_once
            while not self._block_steps(False, min(times, most)):
                times = min(2 * times, most)
            if self._fault != NO_FAULT:
                return False
        return True

    def check(self, step: int) -> None:
        place, cause = divmod(self._fault, 4)
        if self._fault == NO_FAULT or cause == kernels.TOO_FAR:
            return
        bad, position, is_source = int(self._order[place]), self.position(), self.mass > 0
        is_source[bad], when = False, f" at step {step}" if step else ""
        if cause == kernels.TOO_CLOSE:
            gaps = np.where(is_source, np.abs(position - position[bad]).max(1), np.inf)
            raise ValueError(
                f"body {bad} all but collides with body {gaps.argmin()}{when}, and would need "
                "steps shorter than dt / 2**52; use a softening eps above 0, or a smaller dt"
            )
        eps, dtype = self._settings.eps_of(bad), self._settings.dtype
        explain(f"body {bad}", position[bad], position, is_source, eps, dtype, when)

    def extent(self) -> float:
        reach = np.abs(self.position()).max() + np.abs(self.velocity()).max() * abs(
            self._settings.dt
        )
        return float(
            max(reach, np.ldexp(Units.farthest(self._settings.dtype), -self._units.length))
        )

    def back_up(self) -> None:
        for part in self._parts:
            part.back_up.run(part.processor.stream)

    def restore(self) -> None:
        for part in self._parts:
            part.restore.run(part.processor.stream)
            part.processor.wait()

    def _rows(self, first: int, count: int = 3) -> NDArray[Any]:
        values = np.empty((len(self.mass), count))
        values[self._order] = self._parts[0].state()[first : first + count].T
        return values

    def position(self) -> NDArray[Any]:
        return self._rows(kernels.POSITION)

    def velocity(self) -> NDArray[Any]:
        return self._rows(kernels.VELOCITY)

    def carried(self) -> Carried:
        vectors = {"acceleration": kernels.ACCELERATION, "jerk": kernels.JERK}
        return {name: self._rows(row) for name, row in vectors.items()} | {
            "step": self._rows(STEP, 1)[:, 0]
        }

    def energy(self, coasting: bool) -> tuple[float, float]:
        settings, mass = self._settings, self.mass if coasting else self.mass[: self._settings.ni]
        with self._group.together():
            potential = 0.0
            if not self._group.rank:
                position = asarray(self.position(), self._parts[0].device)
                depths = gravity(position, self.mass, settings.eps, settings.G, len(mass))[1]
                potential = float((mass * asarray(depths, "cpu")).sum() / 2)
        kinetic = (mass * np.square(self.velocity()[: len(mass)]).sum(1)).sum() / 2
        return float(kinetic), self._group.gather(potential)[0]

    def momentum(self) -> NDArray[Any]:
        total: NDArray[Any] = (self.mass[:, None] * self.velocity()).sum(0)
        return total

    def centre_of_mass(self) -> NDArray[Any]:
        total: NDArray[Any] = (self.mass[:, None] / (self.mass.sum() or 1) * self.position()).sum(0)
        return total

    def close(self) -> None:
        self._parts = []
