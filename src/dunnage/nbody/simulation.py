"""The Simulation."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..comm import Comm
from ..layout import integer, real
from ..memory import public
from ..sharded import Ranks
from .bodies import Bodies, checked_bodies
from .forces import checked_ni
from .formats.archives import read_checkpoint, write_checkpoint
from .integrators.hermite import Hermite
from .integrators.interface import Carried, Integrator, Settings
from .integrators.leapfrog import Leapfrog
from .newton import checked_eps

INTEGRATORS = {"leapfrog": Leapfrog, "hermite": Hermite}


class Simulation:
    """Bodies under their own gravity.

    With a communicator every rank passes the same bodies, and all calls are collective.

    Args:
        bodies: anything with a `mass`, a `position` and a `velocity`, and perhaps a `time`.
        eps: Plummer's softening length, or one for each body.
        dt: how far `step` advances all bodies.
        G: the constant of gravity.
        ni: only so many bodies get forces. The others coast, and still attract.
        devices: where to compute, as for a ShardedArray.
        dtype: the precision of the sums, float32 or float64.
        comm: an mpi4py communicator, a torch.distributed process group, or None.
        integrator: "leapfrog", or "hermite", in which each body takes steps of its own length.
        eta: the accuracy of Hermite's steps, by Aarseth's criterion. Errors go as its square.

    Raises:
        TypeError, ValueError: on every rank, for bad bodies or settings.

    >>> pair = Bodies(np.ones(2), np.eye(2, 3), np.eye(2, 3, 1) / 2)
    >>> simulation = Simulation(pair, eps=0.0, dt=1.0, integrator="hermite", eta=0.001)
    >>> before = sum(simulation.energy())
    >>> simulation.step(5)
    >>> abs(sum(simulation.energy()) - before) < 1e-5
    True
    """

    __module__ = "dunnage.nbody"

    def __init__(
        self,
        bodies: Any,
        eps: ArrayLike = 0.02,
        dt: float = 0.01,
        G: float = 1.0,
        ni: int | None = None,
        devices: Any = None,
        dtype: DTypeLike = "float64",
        comm: Comm = None,
        *,
        integrator: str = "leapfrog",
        eta: float = 0.01,
    ) -> None:
        with Ranks.of(comm, "Simulation") as ranks:
            self._start(bodies, (eps, dt, G, ni, dtype, integrator, eta), devices, ranks, {})

    def _start(
        self, bodies: Any, choices: Sequence[Any], devices: Any, comm: Ranks, carried: Carried
    ) -> None:
        self._group = group = comm.group
        with group.together():
            given = checked_bodies(bodies)
            self._settings = settings = _checked(len(given), *choices)
        if group.size > 1:
            values = np.column_stack([given.mass, given.position, given.velocity]).tobytes()
            eps = (
                settings.eps
                if isinstance(settings.eps, float)
                else _checksum(settings.eps.tobytes())
            )
            group.agree(
                **settings._asdict() | {"eps": eps, "the bodies' checksum": _checksum(values)}
            )
        given.mass, self._start_time, self._places = given.mass.copy(), given.time, (devices, comm)
        self._state: Integrator = INTEGRATORS[settings.integrator](
            given, settings, devices, comm, carried
        )
        self._closed = False
        self._state.check(0)
        # The steps done, and whether the state is that of a later one which was not finished.
        self._progress = (0, False)
        self._notes: dict[str, Any] = {}

    def _settled(self) -> Integrator:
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
            batch = self._state.batch
            while self.steps < goal:
                if self._try(steps := min(batch, goal - self.steps)):
                    continue
                if steps == 1:
                    self._state.check(self.steps + 1)
                    self._make_room(self._state.extent())
                # Halving finds the step that fails.
                batch = steps // 2 or self._state.batch

    def _make_room(self, extent: float) -> None:
        """Change to units that suit bodies which have spread out."""
        if extent > 1e300:
            raise OverflowError(f"the positions overflow at step {self.steps + 1}")
        old, kind = self._settled(), INTEGRATORS[self.integrator]
        self._state = kind(self.bodies, self._settings, *self._places, old.carried(), extent)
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
    def eps(self) -> float | NDArray[Any]:
        eps = self._settings.eps
        return eps if isinstance(eps, float) else eps.copy()

    @property
    def integrator(self) -> str:
        return self._settings.integrator

    @property
    def eta(self) -> float:
        return self._settings.eta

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
                    write_checkpoint(path, bodies, settings, self._state.carried(), self._notes)

    @classmethod
    def load(cls, path: str | os.PathLike[str], devices: Any = None, comm: Comm = None) -> Self:
        """Go on from a checkpoint: bit for bit, on the same devices and ranks."""
        ranks = Ranks.of(comm, "Simulation")
        with ranks.group.together():
            bodies, settings, carried, notes = read_checkpoint(Path(path))
        start_time, steps = settings.pop("start_time"), settings.pop("steps")
        self = object.__new__(cls)
        with ranks:
            self._start(
                bodies, [settings[name] for name in Settings._fields], devices, ranks, carried
            )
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


def _checked(
    count: int, eps: Any, dt: Any, g: Any, ni: Any, dtype: Any, integrator: Any, eta: Any
) -> Settings:
    if (precision := np.dtype(dtype)) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {precision}")
    if not isinstance(integrator, str) or integrator not in INTEGRATORS:
        raise ValueError(f"integrator must be 'leapfrog' or 'hermite', not {integrator!r:.60}")
    if not 0 < (eta := real(eta, "eta")) <= 1:
        raise ValueError(f"eta must be above 0 and at most 1, not {eta}")
    numbers = checked_eps(eps, count), real(dt, "dt"), real(g, "G")
    return Settings(*numbers, checked_ni(ni, count), precision, integrator, eta)


def _checksum(values: bytes) -> str:
    return hashlib.sha256(values).hexdigest()[:16]
