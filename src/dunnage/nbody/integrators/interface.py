"""What a Simulation needs of an integrator, and what it tells one."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...memory import Dtype
from ..bodies import Bodies
from ..newton import Softening, Units

# The arrays, with a row for each body, that an integrator needs to resume exactly.
Carried = dict[str, NDArray[Any]]


class Settings(NamedTuple):
    eps: Softening
    dt: float
    G: float
    ni: int
    dtype: Dtype
    integrator: str
    eta: float

    def eps_of(self, body: int) -> float:
        return self.eps if isinstance(self.eps, float) else float(self.eps[body])

    def units(self, bodies: Bodies, extent: float) -> Units:
        """Units that suit these bodies, and also coordinates as large as `extent`."""
        extent = max(np.abs(bodies.position).max(initial=extent), np.max(self.eps, initial=0))
        heavy = bodies.mass[bodies.mass > 0]
        masses = (float(heavy.min()), float(heavy.max())) if len(heavy) else (0.0, 0.0)
        return Units.fitting(self.dtype, float(extent), *masses)


class Integrator(ABC):
    """Bodies on their devices. All methods are collective."""

    mass: NDArray[Any]
    # How many steps to take between checks and backups.
    batch = 1

    @abstractmethod
    def advance(self, steps: int) -> bool:
        """Take some steps. Returns whether all values stayed finite and in the units' range."""

    @abstractmethod
    def check(self, step: int) -> None:
        """Raise the error for the first body whose force or motion has failed, if any has."""

    @abstractmethod
    def extent(self) -> float:
        """After a step out of the units' range: the largest coordinate that new ones must fit."""

    @abstractmethod
    def back_up(self) -> None: ...

    @abstractmethod
    def restore(self) -> None: ...

    @abstractmethod
    def position(self) -> NDArray[Any]: ...

    @abstractmethod
    def velocity(self) -> NDArray[Any]: ...

    def carried(self) -> Carried:
        return {}

    @abstractmethod
    def energy(self, coasting: bool) -> tuple[float, float]: ...

    @abstractmethod
    def momentum(self) -> NDArray[Any]: ...

    @abstractmethod
    def centre_of_mass(self) -> NDArray[Any]: ...

    @abstractmethod
    def close(self) -> None: ...
