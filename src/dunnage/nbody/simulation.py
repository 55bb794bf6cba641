"""The Simulation."""

import math
import os
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..layout import integer
from ..memory import empty
from ..mpi import Courier
from ..packing import asarray
from ..sharded import ShardedArray, run_at_once
from .archives import read_checkpoint, write_checkpoint
from .bodies import Bodies, checked_bodies, real_number
from .forces import checked_ni, gravity
from .leapfrog import Leapfrog, Rules
from .newton import Units, explain, ordered

# Steps run in batches of about this many pairs, between which the state is checked and kept.
_BATCH_PAIRS, _MOST_STEPS = 1 << 32, 64


class Simulation:
    """Bodies under their own gravity, advanced by kick, drift and kick.

    With a communicator every rank passes the same bodies, and all calls are collective.
    """

    __module__ = "dunnage.nbody"

    def __init__(
        self,
        bodies: Any,
        eps: float = 0.02,
        dt: float = 0.01,
        G: float = 1.0,
        ni: int | None = None,
        devices: Any = None,
        dtype: DTypeLike = "float64",
        comm: Any = None,
    ) -> None:
        self._group = group = Courier.of(comm).group
        with group.together():
            given, self._dtype = checked_bodies(bodies), np.dtype(dtype)
            if self._dtype not in (np.float32, np.float64):
                raise ValueError(f"dtype must be float32 or float64, not {self._dtype}")
            eps, dt, g = real_number(eps, "eps", 0), real_number(dt, "dt"), real_number(G, "G")
            count, ni = len(given), checked_ni(ni, len(given))
            self._settings: dict[str, Any] = {
                "eps": eps,
                "dt": dt,
                "G": g,
                "ni": ni,
                "dtype": self._dtype.name,
            }
            self._mass, self._start_time = given.mass.copy(), given.time
            self._order, sources = ordered(given.mass, ni)
            extent, heavy = (
                float(np.abs(given.position).max(initial=eps)),
                given.mass[given.mass > 0],
            )
            masses = (float(heavy.min()), float(heavy.max())) if len(heavy) else (0.0, 0.0)
            self._units = units = Units.fitting(self._dtype, extent, *masses)
            # In the state's units a time step is about 1.
            drift, duration = math.frexp(dt)
            self._speed = units.length + duration
            position, velocity = (
                self._scaled(given.position, units.length),
                self._scaled(given.velocity, self._speed),
            )
            fingerprint = [
                zlib.crc32(array.tobytes()) for array in (self._mass, position, velocity)
            ]
        group.agree(**self._settings, **{"the bodies' checksum": fingerprint})
        # The shares are those of the bodies that cost work. Any that coast join the last shard.
        with ShardedArray.empty((ni, 0), devices=devices, comm=comm) as shares:
            sizes = [*shares.sizes[:-1], shares.sizes[-1] + count - ni]
        self._position, self._velocity = (
            ShardedArray.from_array(array, devices, sizes=sizes, comm=comm)
            for array in (position, velocity)
        )
        kick = units.factors(g * drift / 2, 2, self._speed + duration)
        rules = Rules(ni, sources, math.ldexp(eps, units.length), kick, drift)
        with group.together():
            mass, shards = (
                self._scaled(given.mass, units.mass),
                zip(self._position.shards, self._velocity.shards, strict=True),
            )
            self._parts = [Leapfrog(*pair, mass, rules) for pair in shards]
            on_gpu = any(part.processor.gpu for part in self._parts)
            self._everyone = (
                empty((count, 3), self._dtype, "pinned" if on_gpu else "cpu")
                if len(sizes) > 1
                else None
            )
        self._batch = min(
            _MOST_STEPS,
            1 + _BATCH_PAIRS // (1 + ni * len(sources) * (1 if any(group.gather(on_gpu)) else 64)),
        )
        # The steps done, and whether the state is that of a later one which was not finished.
        self._progress = (0, False)
        self.notes: dict[str, NDArray[Any]] = {}
        self._find_forces()
        self._check_forces(0)

    def _scaled(self, values: NDArray[Any], power: int) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            scaled: NDArray[Any] = np.ldexp(values[self._order], power).astype(self._dtype)
        if not np.isfinite(scaled).all():
            raise OverflowError(f"the bodies move too far in one step for {self._dtype}")
        return scaled

    def _unscaled(self, array: ShardedArray, power: int) -> NDArray[Any]:
        values = np.empty(array.shape)
        values[self._order] = np.ldexp(array.gather().astype(np.float64), -power)
        return values

    def _at_once(self, work: Callable[[Leapfrog], object]) -> None:
        with self._group.together():
            run_at_once(
                [partial(work, part) for part in self._parts], [part.device for part in self._parts]
            )

    def _find_forces(self, *, closing: bool = False) -> None:
        everyone = (
            self._parts[0].position
            if self._everyone is None
            else self._position.gather(out=self._everyone)
        )

        def work(part: Leapfrog) -> None:
            part.see(everyone)
            part.run(part.forces + part.closing * closing)

        self._at_once(work)

    def _check_forces(self, step: int) -> None:
        failures = self._group.gather([body for part in self._parts for body in part.failures()])
        if any(failures):
            bad = int(self._order[min(body for theirs in failures for body in theirs)])
            position, is_source = self._unscaled(self._position, self._units.length), self._mass > 0
            is_source[bad] = False
            when = f" at step {step}" if step else ""
            explain(f"body {bad}", position[bad], position, is_source, self.eps, self._dtype, when)

    def _settle(self) -> None:
        """Go back to the last whole batch, if an error or Ctrl-C has cut one short."""
        if not self._parts:
            raise ValueError("this simulation has been closed")
        if self._progress[1]:
            for part in self._parts:
                part.restore()
            self._find_forces()
            self._progress = (self.steps, False)

    def _try(self, count: int) -> bool:
        self._settle()
        for part in self._parts:
            part.back_up()
        self._progress = (self.steps, True)
        if self._everyone is None:
            (part,) = self._parts
            part.run((part.opening + part.forces + part.closing) * count)
            part.processor.wait()
        else:
            for _ in range(count):
                self._at_once(lambda part: part.run(part.opening))
                self._find_forces(closing=True)
        if any(self._group.gather(any(part.alarm[0] for part in self._parts))):
            return False
        self._progress = (self.steps + count, False)
        return True

    def step(self, count: int = 1) -> None:
        """Take some steps. After an error or Ctrl-C, the state is that of a whole earlier step."""
        with self._group.together():
            goal, batch = self.steps + integer(count, "the number of steps", 0), self._batch
        self._group.agree(**{"the last step": goal})
        while self.steps < goal:
            if not self._try(min(batch, goal - self.steps)):
                if batch == 1:
                    self._check_forces(self.steps + 1)
                batch = 1

    def __len__(self) -> int:
        return len(self._mass)

    @property
    def steps(self) -> int:
        """The steps taken so far."""
        return self._progress[0]

    @property
    def time(self) -> float:
        return self._start_time + self.steps * self.dt

    @property
    def eps(self) -> float:
        return float(self._settings["eps"])

    @property
    def dt(self) -> float:
        return float(self._settings["dt"])

    @property
    def G(self) -> float:
        return float(self._settings["G"])

    @property
    def ni(self) -> int:
        """How many bodies get forces."""
        return int(self._settings["ni"])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def bodies(self) -> Bodies:
        """A copy of the state, in float64 on the host."""
        self._settle()
        position = self._unscaled(self._position, self._units.length)
        return Bodies(
            self._mass.copy(), position, self._unscaled(self._velocity, self._speed), self.time
        )

    def _weighted(self, values: Callable[[Leapfrog], NDArray[Any]]) -> Any:
        """The sum over all bodies of their scaled masses times a row of values each."""
        self._settle()
        sums = []
        for part in self._parts:
            mass = np.ldexp(self._mass[self._order[part.start : part.stop]], self._units.mass)
            sums.append(np.multiply(values(part).T, mass, order="C").sum(-1))
        return sum(total for theirs in self._group.gather(sums) for total in theirs)

    def energy(self) -> tuple[float, float]:
        """The kinetic and the potential energy of all bodies, those that coast too."""
        squares = self._weighted(lambda part: (_wide(part.velocity) ** 2).sum(1))
        kinetic = _times(squares / 2, -self._units.mass - 2 * self._speed, "kinetic energy")
        if self.ni < len(self._mass):
            position = asarray(
                self._position.gather().astype(np.float64), self._parts[0].processor.device
            )
            mass = np.ldexp(self._mass[self._order], self._units.mass)
            potential = gravity(position, mass, math.ldexp(self.eps, self._units.length))[1]
            depth = -float(np.sum(mass * asarray(potential, "cpu")))
        else:
            depth = self._weighted(lambda part: _wide(part.totals.array()[3]))
        fraction, power = math.frexp(self.G)
        power += self._units.length - 2 * self._units.mass
        return float(kinetic), float(_times(-fraction * depth / 2, power, "potential energy")) + 0.0

    def momentum(self) -> NDArray[Any]:
        return _times(
            self._weighted(lambda part: _wide(part.velocity)),
            -self._units.mass - self._speed,
            "momentum",
        )

    def centre_of_mass(self) -> NDArray[Any]:
        """The origin, if nothing has mass."""
        total = np.ldexp(self._mass, self._units.mass).sum() or 1.0
        return _times(
            self._weighted(lambda part: _wide(part.position)) / total, -self._units.length, "centre"
        )

    def save(self, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint, with any numbers or arrays of yours as `notes`."""
        bodies, clock = self.bodies, {"start_time": self._start_time, "steps": self.steps}
        with self._group.together():
            if self._group.rank == 0:
                write_checkpoint(
                    path, bodies, self._settings | clock, self.notes if notes is None else notes
                )

    @classmethod
    def load(cls, path: str | os.PathLike[str], devices: Any = None, comm: Any = None) -> Self:
        """Go on from a checkpoint: bit for bit, on the same devices and ranks."""
        with Courier.of(comm).group.together():
            bodies, settings, notes = read_checkpoint(Path(path))
        start_time, steps = settings.pop("start_time"), settings.pop("steps")
        self = cls(bodies, **settings, devices=devices, comm=comm)
        self._start_time, self._progress, self.notes = start_time, (steps, False), notes
        return self

    def close(self) -> None:
        """Free the state."""
        self._parts, self._everyone = [], None
        self._position.close()
        self._velocity.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<Simulation of {len(self._mass):,} bodies in {self._dtype}, at step {self.steps:,}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Simulation cannot be pickled or copied; use save() and load()")


def _wide(array: Any) -> NDArray[Any]:
    values: NDArray[Any] = asarray(array, "cpu").astype(np.float64, copy=False)
    return values


def _times(value: Any, power: int, name: str) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        result: NDArray[Any] = np.ldexp(value, power)
    if not np.isfinite(result).all():
        raise OverflowError(f"the {name} is too large for a float64")
    return result
