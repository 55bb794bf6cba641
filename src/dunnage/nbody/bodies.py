"""Bodies, their checks, and a Plummer sphere of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..layout import integer, real
from ..memory import Array
from ..packing import asarray, in_place
from ..pairs import BODY_FIELDS

MOST_BODIES = (1 << 31) - 1


@dataclass(eq=False)
class Bodies:
    """Masses, positions and velocities at one time. Those that Dunnage makes are NumPy's float64.

    It holds what it is given as it is. The calls that take it check the shapes and the values.

    Args:
        mass: (n,), and not negative.
        position, velocity: (n, 3).
        time: in the same units as those.

    >>> len(dn.nbody.Bodies(np.ones(2), np.eye(2, 3), np.zeros((2, 3))))
    2
    """

    mass: NDArray[np.float64]
    position: NDArray[np.float64]
    velocity: NDArray[np.float64]
    time: float = 0.0

    # Written by hand, since it accepts more types than the fields above declare.
    def __init__(
        self,
        mass: Array | ArrayLike,
        position: Array | ArrayLike,
        velocity: Array | ArrayLike,
        time: float = 0.0,
    ) -> None:
        self.mass, self.position, self.velocity = mass, position, velocity  # type: ignore[assignment]
        self.time = time

    def __len__(self) -> int:
        return len(self.mass)


def check_values(**arrays: NDArray[Any]) -> None:
    for name, array in arrays.items():
        sound = np.isfinite(array) & ((array >= 0) if name in ("mass", "eps") else True)
        if not sound.all():
            at = int(np.argwhere(~sound)[0][0])
            fault = "negative" if np.isfinite(array[at]).all() else "not finite"
            raise ValueError(f"{name}[{at}] is {array[at].tolist()}, which is {fault}")


def checked_bodies(bodies: Any) -> Bodies:
    """Validated bodies in float64 on the host, from anything with the attributes of Bodies."""
    arrays = {}
    for name in BODY_FIELDS:
        if not hasattr(bodies, name):
            raise TypeError(f"bodies must have a {name}, which a {type(bodies).__name__} lacks")
        array = in_place(getattr(bodies, name))
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
        array = asarray(array, "cpu").astype(np.float64, copy=False)
        arrays[name] = array.reshape(0, 3) if name != "mass" and array.shape == (0,) else array
    shapes = [array.shape for array in arrays.values()]
    if len(shapes[0]) != 1 or not shapes[1] == shapes[2] == (*shapes[0], 3):
        raise ValueError(
            f"mass, position and velocity must be (n,), (n, 3) and (n, 3), not {shapes}"
        )
    check_values(**arrays)
    return Bodies(**arrays, time=real(getattr(bodies, "time", 0.0), "time"))


def bodies_in_file(bodies: Any, path: object) -> Bodies:
    try:
        # A signalling NaN should raise the same error as any other NaN, with no warning.
        with np.errstate(invalid="ignore"):
            return checked_bodies(bodies)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def plummer(n: int, seed: int = 0) -> Bodies:
    """A Plummer sphere of equal masses at rest as a whole, with G = 1, M = 1 and E near -1/4.

    Args:
        n: the number of bodies.
        seed: not negative. The same seed gives the same bodies.

    Raises:
        TypeError, ValueError: for what is negative or no integer, or an `n` of 2**31 or more.

    >>> dn.nbody.plummer(4, seed=1).mass.tolist()
    [0.25, 0.25, 0.25, 0.25]
    """
    if integer(n, "n", 0) > MOST_BODIES:
        raise ValueError(f"n may be {MOST_BODIES:,} at most, not {n:,}")
    random = np.random.default_rng(integer(seed, "seed", 0))

    def directions() -> NDArray[Any]:
        z, angle = random.uniform(-1, 1, n), random.uniform(0, 2 * math.pi, n)
        return np.stack(
            [np.sqrt(1 - z * z) * np.cos(angle), np.sqrt(1 - z * z) * np.sin(angle), z], 1
        )

    # The outermost thousandth of the mass is left out, since it reaches to infinity.
    inside = np.cbrt(random.uniform(0, 0.999, n))
    radius = inside / np.sqrt(1 - inside**2)
    # The square of the speed over the escape speed follows a beta distribution.
    speed = np.sqrt(2 * random.beta(1.5, 4.5, n)) * (1 + radius**2) ** -0.25
    scale = 3 * math.pi / 16
    position, velocity = (
        directions() * radius[:, None] * scale,
        directions() * speed[:, None] / math.sqrt(scale),
    )
    mass = np.full(n, 1 / max(n, 1))
    return Bodies(
        mass, position - position.sum(0) / max(n, 1), velocity - velocity.sum(0) / max(n, 1)
    )
