"""The Simulation."""

import hashlib
import os
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..comm import Comm
from ..layout import integer, real
from ..memory import public
from ..sharded import Ranks
from .archives import read_checkpoint, write_checkpoint
from .bodies import Bodies, checked_bodies
from .forces import checked_ni
from .state import Settings, State

# Steps run in batches of about this many pairs, between which the state is checked and kept.
_CPU_PAIRS, _GPU_PAIRS, _MOST_STEPS = 1 << 26, 1 << 32, 64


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
        comm: Comm = None,
    ) -> None:
        with Ranks.of(comm, "Simulation") as ranks:
            self._start(bodies, (eps, dt, G), ni, devices, dtype, ranks)

    def _start(
        self,
        bodies: Any,
        constants: tuple[float, float, float],
        ni: int | None,
        devices: Any,
        dtype: DTypeLike,
        comm: Ranks,
    ) -> None:
        self._group, group, (eps, dt, G) = comm.group, comm.group, constants
        with group.together():
            given, precision = checked_bodies(bodies), np.dtype(dtype)
            if precision not in (np.float32, np.float64):
                raise ValueError(f"dtype must be float32 or float64, not {precision}")
            numbers = real(eps, "eps", 0), real(dt, "dt"), real(G, "G")
            self._settings = Settings(*numbers, checked_ni(ni, len(given)), precision)
        if group.size > 1:
            values = np.column_stack([given.mass, given.position, given.velocity]).tobytes()
            checksum = {"the bodies' checksum": hashlib.sha256(values).hexdigest()[:16]}
            group.agree(**self._settings._asdict(), **checksum)
        given.mass, self._start_time, self._places = given.mass.copy(), given.time, (devices, comm)
        self._state, self._closed = State(given, self._settings, devices, comm), False
        self._state.check(0)
        # The steps done, and whether the state is that of a later one which was not finished.
        self._progress = (0, False)
        self._notes: dict[str, Any] = {}

    def _settled(self) -> State:
        """The state, taken back to the last whole batch if an error or Ctrl-C has cut one short."""
        if self._closed:
            raise ValueError("this simulation has been closed")
        if self._progress[1]:
            self._state.restore()
            self._progress = (self.steps, False)
        return self._state

    def _try(self, steps: int) -> bool:
        self._settled().back_up()
        self._progress = (self.steps, True)
        if self._state.advance(steps):
            self._progress = (self.steps + steps, False)
        return not self._progress[1]

    def step(self, count: int = 1) -> None:
        """Take some steps. After an error or Ctrl-C, the state is that of a whole earlier step.

        On several ranks, Ctrl-C or a timeout makes all later calls raise.
        """
        with self._group:
            with self._group.together() as agreed:
                agreed["the last step"] = goal = self.steps + integer(
                    count, "the number of steps", 0
                )
            pairs = _GPU_PAIRS if self._state.on_gpu else _CPU_PAIRS
            batch = usual = min(_MOST_STEPS, 1 + pairs // (1 + self.ni * len(self._state.sources)))
            while self.steps < goal:
                if self._try(min(batch, goal - self.steps)):
                    continue
                if batch == 1:
                    self._state.check(self.steps + 1)
                    self._make_room(float(np.abs(self._state.position()).max()))
                batch = usual if batch == 1 else 1

    def _make_room(self, extent: float) -> None:
        """Change to units that suit bodies which have spread out."""
        if extent > 1e300:
            raise OverflowError(f"the positions overflow at step {self.steps + 1}")
        old, self._state = self._state, State(self.bodies, self._settings, *self._places, extent)
        old.close()

    def __len__(self) -> int:
        return len(self._state.mass)

    @property
    def steps(self) -> int:
        """The steps taken so far."""
        return self._progress[0]

    @property
    def time(self) -> float:
        return self._start_time + self.steps * self.dt

    @property
    def eps(self) -> float:
        return self._settings.eps

    @property
    def dt(self) -> float:
        return self._settings.dt

    @property
    def G(self) -> float:
        return self._settings.G

    @property
    def ni(self) -> int:
        """How many bodies get forces."""
        return self._settings.ni

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._settings.dtype

    @property
    def notes(self) -> dict[str, Any]:
        """Numbers, text and arrays of yours, which a checkpoint keeps and gives back as arrays."""
        return self._notes

    @property
    @public
    def bodies(self) -> Bodies:
        """A copy of the state, in float64 on the host."""
        with self._group:
            state = self._settled()
            return Bodies(state.mass.copy(), state.position(), state.velocity(), self.time)

    def energy(self, *, coasting: bool = True) -> tuple[float, float]:
        """The kinetic and the potential energy. Without `coasting`, of the first `ni` only."""
        with self._group:
            return self._settled().energy(coasting)

    def momentum(self) -> NDArray[Any]:
        """The total momentum."""
        with self._group:
            return self._settled().momentum()

    def centre_of_mass(self) -> NDArray[Any]:
        """The centre of mass, or the origin if nothing has mass."""
        with self._group:
            return self._settled().centre_of_mass()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint."""
        with self._group:
            bodies, clock = self.bodies, {"start_time": self._start_time, "steps": self.steps}
            settings = {**self._settings._asdict(), **clock, "dtype": self.dtype.name}
            with self._group.together():
                if self._group.rank == 0:
                    write_checkpoint(path, bodies, settings, self._notes)

    @classmethod
    def load(cls, path: str | os.PathLike[str], devices: Any = None, comm: Comm = None) -> Self:
        """Go on from a checkpoint: bit for bit, on the same devices and ranks."""
        comm = Ranks.of(comm, "Simulation")
        with comm.group.together():
            bodies, settings, notes = read_checkpoint(Path(path))
        start_time, steps = settings.pop("start_time"), settings.pop("steps")
        self = cls(bodies, **settings, devices=devices, comm=comm)
        self._start_time, self._progress, self._notes = start_time, (steps, False), notes
        return self

    def close(self) -> None:
        """Free the state."""
        self._closed = True
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Simulation of {len(self):,} bodies in {self.dtype}, at step {self.steps:,}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Simulation cannot be pickled or copied; use save() and load()")
