"""The Simulation."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..comm import Comm, Group, open_group
from ..layout import integer, real
from ..memory import Array, public
from ..pairs import BodiesLike
from ..sharded import Devices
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
        eta: the accuracy of Hermite's steps by Aarseth's criterion, above 0 and up to 1. Errors
            go as its square.

    Raises:
        TypeError, ValueError: on every rank, for bad bodies or settings, or two bodies at one
            point with no softening.
        OverflowError: for forces or masses that `dtype` cannot hold.

    >>> pair = dn.nbody.Bodies(np.ones(2), np.eye(2, 3), np.eye(2, 3, 1) / 2)
    >>> simulation = dn.nbody.Simulation(pair, eps=0.0, dt=1.0, integrator="hermite", eta=0.001)
    >>> before = sum(simulation.energy())
    >>> simulation.step(5)
    >>> abs(sum(simulation.energy()) - before) < 1e-5
    True
    """

    def __init__(
        self,
        bodies: BodiesLike,
        eps: Array | ArrayLike = 0.02,
        dt: float = 0.01,
        G: float = 1.0,
        ni: int | None = None,
        devices: Devices | None = None,
        dtype: DTypeLike = "float64",
        comm: Comm = None,
        *,
        integrator: str = "leapfrog",
        eta: float = 0.01,
    ) -> None:
        with open_group(comm, "Simulation") as ranks:
            self._start(bodies, (eps, dt, G, ni, dtype, integrator, eta), devices, ranks, {})

    def _start(
        self, bodies: Any, choices: Sequence[Any], devices: Any, comm: Group, carried: Carried
    ) -> None:
        self._group = group = comm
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
        # The number of steps done, and whether an unfinished batch has changed the state since.
        self._progress = (0, False)
        self._notes: dict[str, Any] = {}

    def _valid_state(self) -> Integrator:
        """The state, rolled back to the last whole batch if an error or Ctrl-C interrupted one."""
        if self._closed:
            raise ValueError("this simulation has been closed")
        if self._progress[1]:
            self._state.restore()
            self._progress = (self.steps, False)
        return self._state

    def _try_steps(self, steps: int) -> bool:
        self._valid_state().back_up()
        self._progress = (self.steps, True)
        if self._state.advance(steps):
            self._progress = (self.steps + steps, False)
        return not self._progress[1]

    def step(self, count: int = 1) -> None:
        """Take some steps. After an error or Ctrl-C, the state is that of a whole earlier step.

        On several ranks, Ctrl-C or a timeout makes all later calls raise.

        Args:
            count: the steps of `dt` to take, which may be 0.

        Raises:
            ValueError: naming two bodies that collide, or if the simulation has been closed.
            OverflowError: if a force or a position grows too large.

        >>> simulation = dn.nbody.Simulation(dn.nbody.plummer(4), dt=0.25)
        >>> simulation.step(2)
        >>> simulation.steps, simulation.time
        (2, 0.5)
        """
        with self._group:
            with self._group.together() as agreed:
                agreed["the last step"] = goal = self.steps + integer(
                    count, "the number of steps", 0
                )
            batch = self._state.batch
            while self.steps < goal:
                if self._try_steps(steps := min(batch, goal - self.steps)):
                    continue
                if steps == 1:
                    self._state.check(self.steps + 1)
                    self._rescale(self._state.extent())
                # Bisect to find the step that fails.
                batch = steps // 2 or self._state.batch

    def _rescale(self, extent: float) -> None:
        """Change to units that suit bodies which have spread out."""
        if extent > 1e300:
            raise OverflowError(f"the positions overflow at step {self.steps + 1}")
        old, kind = self._valid_state(), INTEGRATORS[self.integrator]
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
        """The time of the bodies that it started from, and `dt` for each step since."""
        return self._start_time + self.steps * self.dt

    @property
    def eps(self) -> float | NDArray[np.float64]:
        """The softening length, or a copy of those of all bodies."""
        eps = self._settings.eps
        return eps if isinstance(eps, float) else eps.copy()

    @property
    def integrator(self) -> str:
        """Either "leapfrog" or "hermite"."""
        return self._settings.integrator

    @property
    def eta(self) -> float:
        """The accuracy of Hermite's steps."""
        return self._settings.eta

    @property
    def dt(self) -> float:
        """How far a step advances all bodies."""
        return self._settings.dt

    @property
    def G(self) -> float:
        """The constant of gravity."""
        return self._settings.G

    @property
    def ni(self) -> int:
        """How many bodies get forces."""
        return self._settings.ni

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision of the sums."""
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
            state = self._valid_state()
            return Bodies(state.mass.copy(), state.position(), state.velocity(), self.time)

    def energy(self, *, coasting: bool = True) -> tuple[float, float]:
        """The kinetic and the potential energy.

        Args:
            coasting: False counts only the first `ni` bodies, which spares a sum over all pairs.

        Raises:
            ValueError: if the simulation has been closed.
            OverflowError: for an energy too large for a float64.

        >>> pair = dn.nbody.Bodies([1, 1], [[0, 0, 0], [2, 0, 0]], [[0, 0, 0], [0, 3, 0]])
        >>> np.round(dn.nbody.Simulation(pair, eps=0).energy(), 9).tolist()
        [4.5, -0.5]
        """
        with self._group:
            return self._valid_state().energy(coasting)

    def momentum(self) -> NDArray[np.float64]:
        """The total momentum, of shape (3,)."""
        with self._group:
            return self._valid_state().momentum()

    def centre_of_mass(self) -> NDArray[np.float64]:
        """The centre of mass, of shape (3,), or the origin if nothing has mass."""
        with self._group:
            return self._valid_state().centre_of_mass()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, with the settings and the `notes`. `read` takes it too.

        Args:
            path: an .npz file, under this very name. Only rank 0 writes it.

        Raises:
            TypeError: for a note that holds Python objects.
            OSError: if it cannot be written. An older file stays as it was.

        >>> dn.nbody.Simulation(dn.nbody.plummer(4)).save("run.npz")
        >>> len(dn.nbody.read("run.npz"))
        4
        """
        with self._group:
            bodies, clock = self.bodies, {"start_time": self._start_time, "steps": self.steps}
            settings = {**self._settings._asdict(), **clock, "dtype": self.dtype.name}
            with self._group.together():
                if self._group.rank == 0:
                    write_checkpoint(path, bodies, settings, self._state.carried(), self._notes)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], devices: Devices | None = None, comm: Comm = None
    ) -> Self:
        """Go on from a checkpoint: bit for bit, on the same devices and ranks.

        Args:
            path: what `save` wrote. Every rank reads it.
            devices, comm: as for the constructor. The checkpoint does not keep them.

        Raises:
            ValueError: if the file is no checkpoint, is damaged, or is from a later Dunnage.
            OSError: if it cannot be read.

        >>> simulation = dn.nbody.Simulation(dn.nbody.plummer(4))
        >>> simulation.step(3)
        >>> simulation.save("run.npz")
        >>> dn.nbody.Simulation.load("run.npz")
        <Simulation of 4 bodies in float64, at step 3>
        """
        ranks = open_group(comm, "Simulation")
        with ranks.together():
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
