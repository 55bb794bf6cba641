"""Kick, drift and kick, with the bodies as sharded arrays in units that suit the precision."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ...comm import Comm, Group
from ...memory import empty
from ...packing import asarray
from ...sharded import ShardedArray, run_at_once
from ..bodies import Bodies
from ..newton import Units, explain, half_squares, ordered
from .interface import Carried, Integrator, Settings
from .leapfrog_shards import LeapfrogShard, StepConstants

# Steps run in batches of about this many pairs, and of at most so many launches.
_CPU_PAIRS, _GPU_PAIRS, _COMPILED_STEPS, _LAUNCHED_STEPS = 1 << 26, 1 << 32, 1 << 16, 64


class Leapfrog(Integrator):
    def __init__(
        self,
        bodies: Bodies,
        settings: Settings,
        devices: Any,
        comm: Group,
        carried: Carried,
        extent: float = 0,
    ) -> None:
        self._group = group = comm
        self._settings, self.mass, count = settings, bodies.mass, len(bodies)
        eps, dt, g, ni, dtype, *_ = settings
        self._order, self.sources = ordered(bodies.mass, ni)
        self._units = units = settings.units(bodies, extent)
        # In these units a time step is about 1.
        drift, duration = math.frexp(dt)
        self._speed = units.length + duration
        arrays = (
            self._scaled(bodies.position, units.length),
            self._scaled(bodies.velocity, self._speed),
        )
        # Only the bodies that get forces are shared out. Those that coast join the last shard.
        with ShardedArray.empty((ni, 0), devices=devices, comm=cast(Comm, comm)) as shares:
            sizes = [*shares.sizes[:-1], shares.sizes[-1] + count - ni]
        self._position, self._velocity = (
            ShardedArray.from_array(array, devices, sizes=sizes, comm=cast(Comm, comm))
            for array in arrays
        )
        kick = units.factors(g * drift / 2, 2, self._speed + duration)
        self._constants = StepConstants(
            ni,
            self.sources,
            math.ldexp(eps, units.length) if isinstance(eps, float) else 0,
            kick,
            drift,
            Units.farthest(dtype),
        )
        with group.together():
            fixed = [self._scaled(bodies.mass, units.mass)]
            if not isinstance(eps, float):
                fixed.append(self._scaled(half_squares(eps, units), 0))
            shards = zip(self._position.shards, self._velocity.shards, strict=True)
            self._parts = [
                LeapfrogShard(*pair, np.stack(fixed), self._constants) for pair in shards
            ]
            on_gpu = any(part.processor.gpu for part in self._parts)
            self._everyone = (
                empty((count, 3), dtype, "pinned" if on_gpu else "cpu") if len(sizes) > 1 else None
            )
        on_gpu = any(group.gather(on_gpu))
        most = _LAUNCHED_STEPS if on_gpu or len(sizes) > 1 else _COMPILED_STEPS
        pairs = _GPU_PAIRS if on_gpu else _CPU_PAIRS
        self.batch = min(most, 1 + pairs // (1 + ni * len(self.sources) + 16 * count))
        self._find_forces()

    def _scaled(self, values: NDArray[Any], power: int) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            scaled: NDArray[Any] = np.ldexp(values[self._order], power).astype(self._settings.dtype)
        if not np.isfinite(scaled).all():
            raise OverflowError(f"the bodies move too far in one step for {self._settings.dtype}")
        return scaled

    def _unscaled(self, array: ShardedArray, power: int) -> NDArray[Any]:
        values = np.empty(array.shape)
        with np.errstate(over="ignore"):
            values[self._order] = np.ldexp(_host_float64(array.gather()), -power)
        return values

    def position(self) -> NDArray[Any]:
        return self._unscaled(self._position, self._units.length)

    def velocity(self) -> NDArray[Any]:
        return self._unscaled(self._velocity, self._speed)

    def _at_once(self, work: Callable[[LeapfrogShard], Any]) -> list[Any]:
        with self._group.together():
            tasks = [partial(work, part) for part in self._parts]
            outcomes = run_at_once(tasks, [part.device for part in self._parts])
        return [result for result, _ in outcomes]

    def _find_forces(self, *, closing: bool = False) -> None:
        alone = self._everyone is None
        everyone = self._parts[0].position if alone else self._position.gather(out=self._everyone)

        def work(part: LeapfrogShard) -> None:
            part.see(everyone)
            part.run(part.forces + part.closing * closing)

        self._at_once(work)

    def check(self, step: int) -> None:
        failures = self._group.gather([body for part in self._parts for body in part.failures()])
        if any(failures):
            bad = int(self._order[min(body for theirs in failures for body in theirs)])
            position, is_source = self.position(), self.mass > 0
            is_source[bad], when = False, f" at step {step}" if step else ""
            eps, dtype = self._settings.eps_of(bad), self._settings.dtype
            explain(f"body {bad}", position[bad], position, is_source, eps, dtype, when)

    def extent(self) -> float:
        return float(np.abs(self.position()).max())

    def back_up(self) -> None:
        for part in self._parts:
            part.back_up()

    def restore(self) -> None:
        for part in self._parts:
            part.restore()
        self._find_forces()

    def advance(self, steps: int) -> bool:
        if self._everyone is None:
            (part,) = self._parts
            part.repeat(steps)
            part.processor.wait()
        else:
            for _ in range(steps):
                self._at_once(lambda part: part.run(part.opening))
                self._find_forces(closing=True)
        return not any(self._group.gather(any(part.alarm[0] for part in self._parts)))

    def _total(self, rows: list[tuple[int, NDArray[Any]]], stop: int | None = None) -> Any:
        """The sum of scaled masses times values, over all ranks.

        Each of `rows` is a body's index, and the values of the bodies from there on.
        """
        sums = []
        for start, values in rows:
            mass = np.ldexp(self.mass[self._order[:stop][start:][: len(values)]], self._units.mass)
            sums.append(np.multiply(values[: len(mass)].T, mass, order="C").sum(-1))
        return sum(total for theirs in self._group.gather(sums) for total in theirs)

    def energy(self, coasting: bool) -> tuple[float, float]:
        ni, units = self._settings.ni, self._units
        squares = [(part.start, (_host_float64(part.velocity) ** 2).sum(1)) for part in self._parts]
        depths = [(part.start, _host_float64(part.totals.array()[3])) for part in self._parts]
        if coasting and self.sources.stop > ni:
            depths += self._at_once(self._coasting_depths)
        kinetic = self._total(squares, None if coasting else ni) / 2
        fraction, power = math.frexp(self._settings.G)
        potential = -fraction * self._total(depths) / 2
        return (
            float(_checked_ldexp(kinetic, -units.mass - 2 * self._speed, "kinetic energy")),
            float(
                _checked_ldexp(potential, power + units.length - 2 * units.mass, "potential energy")
            )
            + 0.0,
        )

    def _coasting_depths(self, part: LeapfrogShard) -> tuple[int, NDArray[Any]]:
        """The depths of the potential at this shard's share of the coasting bodies.

        The share is in proportion to its share of the bodies that get forces.
        """
        ni, count = self._settings.ni, self.sources.stop - self._settings.ni
        ends = (min(part.start, ni), min(part.stop, ni)) if ni else (part.start, min(part.stop, 1))
        start, stop = (ni + count * end // (ni or 1) for end in ends)
        return start, _host_float64(part.depths(range(start, stop)))

    def momentum(self) -> NDArray[Any]:
        total = self._total([(part.start, _host_float64(part.velocity)) for part in self._parts])
        return _checked_ldexp(total, -self._units.mass - self._speed, "momentum")

    def centre_of_mass(self) -> NDArray[Any]:
        total = self._total([(part.start, _host_float64(part.position)) for part in self._parts])
        mass = np.ldexp(self.mass, self._units.mass).sum() or 1.0
        return _checked_ldexp(total / mass, -self._units.length, "centre of mass")

    def close(self) -> None:
        self._parts, self._everyone = [], None
        self._position.close()
        self._velocity.close()


def _host_float64(array: Any) -> NDArray[Any]:
    values: NDArray[Any] = asarray(array, "cpu").astype(np.float64, copy=False)
    return values


def _checked_ldexp(value: Any, power: int, name: str) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        result: NDArray[Any] = np.ldexp(value, power)
    if not np.isfinite(result).all():
        raise OverflowError(f"the {name} is too large for a float64")
    return result
