"""Kick, drift and kick, for the bodies of one shard on its own processor."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...kernel import Float, Int, Kernel, Pointer, Processor, Task, Type, f64, i64
from ...memory import empty, parse_device, view_of
from ...packing import CopyPlan, asarray, copy
from ...pairs import Rows, Summing, new_rows, real_type
from ...sharded import Shard
from ..newton import TOTALS, summing_of


def advance(
    k: Kernel,
    position: Pointer,
    velocity: Pointer,
    count: Int,
    totals: Pointer,
    total_pitch: Int,
    pulled: Int,
    rows: Pointer,
    pitch: Int,
    kick: Float,
    more: Float,
    drift: Float,
    farthest: Float,
    alarm: Pointer,
    *,
    real: Type,
    drifts: bool,
) -> None:
    """Give the first `pulled` bodies half a kick. With `drifts`, then move all, also in `rows`."""
    position, velocity = position.of(real), velocity.of(real)
    for at in k.parallel(count):
        for axis in range(3):
            place = 3 * at + axis
            with k.when(at < pulled):
                change = (totals.of(f64) + axis * total_pitch)[at] * kick * more
                velocity[place] = (velocity[place].to(f64) + change).to(real)
            if drifts:
                moved = position[place].to(f64) + velocity[place].to(f64) * drift
                position[place] = moved.to(real)
                (rows.of(real) + axis * pitch)[at] = position[place]
            near = abs(position[place]).to(f64) < farthest
            with k.when(~near | (velocity[place] - velocity[place] != 0)):
                alarm.of(i64)[0] = 1


class StepConstants(NamedTuple):
    """What all shards share, in the units of the state."""

    ni: int
    sources: range
    eps: float
    kick: tuple[float, float]
    drift: float
    farthest: float


class LeapfrogShard:
    """One shard's bodies, and rows of all bodies' positions followed by the `fixed` rows.

    Those are the masses, and the softening if each body has its own.
    """

    def __init__(
        self, position: Shard, velocity: Shard, fixed: Any, constants: StepConstants
    ) -> None:
        self.device, self.start, self.stop = position.device, position.start, position.stop
        self.position, self.velocity = state = position.array, velocity.array
        self.processor = processor = Processor(parse_device(self.device).gpu)
        self._constants, self._rows = (
            constants,
            new_rows(processor, 3 + len(fixed), fixed.shape[1], fixed.dtype),
        )
        copy(self._rows.band(3, len(fixed)).array(), fixed)
        pulled = range(min(self.start, constants.ni), min(self.stop, constants.ni))
        self.totals, summing = self._summing(pulled)
        self.alarm, alarm = processor.mailbox(1)
        views, own = list(map(view_of, state)), self._rows.cut(self.start, self.stop)
        arguments = [views[0].address, views[1].address, own.count]
        arguments += [self.totals.address, self.totals.pitch, len(pulled), own.address, own.pitch]
        numbers = (*constants.kick, constants.drift, constants.farthest, alarm)
        advancing = partial(processor.loop, advance, own.count, *arguments, *numbers, work=32)
        self.opening = [advancing(real=real_type(fixed.dtype), drifts=True)]
        self.forces = summing.steps
        self.closing = [advancing(real=real_type(fixed.dtype), drifts=False)]
        self._keep = (views, self._rows, summing, self.alarm)
        copies = [(empty(array.shape, array.dtype, processor.device), array) for array in state]
        self._back_up, self._restore = CopyPlan(*copies), CopyPlan(*(pair[::-1] for pair in copies))

    def _summing(self, targets: range) -> tuple[Rows, Summing]:
        totals, constants = (
            new_rows(self.processor, TOTALS, len(targets), np.float64),
            self._constants,
        )
        return totals, summing_of(
            self.processor, self._rows, targets, constants.sources, totals, constants.eps
        )

    def depths(self, targets: range) -> Any:
        """The depth of the potential at some bodies, at the positions of the last force sum."""
        totals, summing = self._summing(targets)
        self.processor.run(summing.steps, summing)
        return totals.array()[3]

    def run(self, steps: list[Task]) -> None:
        self.processor.run(steps, self._keep)

    def repeat(self, steps: int) -> None:
        self.processor.repeat(self.opening + self.forces + self.closing, steps, self._keep)

    def see(self, everyone: Any) -> None:
        """Take the positions of all bodies."""
        copy(self._rows.band(0, 3).array(), everyone.T, self.processor.stream)

    def back_up(self) -> None:
        self._back_up.run(self.processor.stream)

    def restore(self) -> None:
        self._restore.run(self.processor.stream)
        self.processor.wait()
        self.alarm[0] = 0

    def failures(self) -> list[int]:
        """The first body whose force or state is not finite, if there is one."""
        sound = np.isfinite(
            np.hstack([asarray(a, "cpu") for a in (self.position, self.velocity)])
        ).all(1)
        sound[: self.totals.count] &= np.isfinite(asarray(self.totals.array(), "cpu")).all(0)
        return [] if sound.all() else [self.start + int(sound.argmin())]
