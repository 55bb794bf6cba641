"""The law of gravity, the units in which it is summed, and what it means if a sum is not finite."""

import math
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..kernel import Processor
from ..layout import real
from ..memory import Dtype
from ..packing import asarray, in_place
from ..pairs import Fields, Program, Rows, Summing, check_real, trace
from .bodies import check_values
from .math import dot

# A body's rows are x, y, z and its mass. If each has its own eps, a fifth holds half its square.
# Its totals are the acceleration's three components and the depth, which is minus the potential.
ROWS = TOTALS = 4

# One eps, or one for each body.
Softening = float | NDArray[np.float64]

# By the size of a float: the power of two that the largest coordinate is scaled to.
_REACH = {4: 20, 8: 160}


def checked_eps(eps: Any, count: int) -> Softening:
    if not isinstance(eps, (list, tuple)) and not getattr(eps, "ndim", 0):
        return real(eps, "eps", 0)
    array = in_place(eps)
    check_real(array.dtype, "eps")
    if array.shape != (count,):
        raise ValueError(f"eps has the shape {array.shape}, but must be a number or ({count},)")
    values: NDArray[Any] = asarray(array, "cpu").astype(np.float64)
    check_values(eps=values)
    return values


def half_squares(eps: Softening, units: "Units") -> Any:
    """Half of each eps squared. A pair's eps squared is the sum of this for its two bodies."""
    return np.square(np.ldexp(eps, units.length)) / 2


def attraction(target: Any, source: Any, *, softening: float | None) -> tuple[Any, Any]:
    d = source.position - target.position
    square = dot(d, d) + (softening or target.softening + source.softening)
    # quick_rsqrt is safe: the units keep distances in range, and non-finite sums are reported.
    inverse = square.graph.apply("quick_rsqrt", square)
    return source.mass * inverse**3 * d, source.mass * inverse


@cache
def _program(mutual: bool, shared: bool = True) -> Program:
    def fields() -> Fields:
        made = Fields(("position", "mass", "softening"), {"position": 3}.get)
        made.place("position")
        made.place("mass")
        return made

    constants = {"softening": 0.5 if shared else None}
    return trace(attraction, fields(), None if mutual else fields(), constants).program


def summing_of(
    processor: Processor, rows: Rows, targets: range, sources: range, totals: Rows, eps: float
) -> Summing:
    """The pull of the `sources` on the `targets`, which are ranges of bodies that may overlap.

    `eps` is used unless `rows` has a softening for each body.
    """
    shared = rows.rows == ROWS
    summing, one_way = Summing(processor, [eps * eps] * shared), _program(False, shared)
    low = min(max(sources.start, targets.start), targets.stop)
    high = max(min(sources.stop, targets.stop), low)

    def pull(start: int, stop: int, by: Rows, fresh: bool) -> None:
        own = totals.cut(start - targets.start, stop - targets.start)
        summing.one_way(one_way, rows.cut(start, stop), by, own, fresh=fresh)

    pull(targets.start, low, rows.cut(sources.start, sources.stop), True)
    pull(high, targets.stop, rows.cut(sources.start, sources.stop), True)
    if low < high:
        summing.mutual(
            _program(True, shared),
            rows.cut(low, high),
            totals.cut(low - targets.start, high - targets.start),
        )
        pull(low, high, rows.cut(sources.start, low), False)
        pull(low, high, rows.cut(high, sources.stop), False)
    return summing


def ordered(mass: NDArray[Any], ni: int) -> tuple[NDArray[Any], range]:
    """An order that makes the bodies with mass contiguous, and their range in it.

    The first `ni` bodies stay first.
    """
    heavy, later = mass > 0, np.arange(len(mass)) >= ni
    order = np.argsort((2 * later + (heavy != later)).astype(np.uint8), kind="stable")
    first = ni - int(np.count_nonzero(heavy[:ni]))
    return order, range(first, first + int(np.count_nonzero(heavy)))


class Units(NamedTuple):
    """The powers of two by which lengths and masses are multiplied. They change no result."""

    length: int
    mass: int

    @classmethod
    def fitting(cls, dtype: Dtype, extent: float, lightest: float, heaviest: float) -> "Units":
        """Units that keep mass over distance cubed farthest from overflow and underflow."""
        reach = _REACH[dtype.itemsize]
        low, high = math.frexp(lightest)[1], math.frexp(heaviest)[1]
        if high - low > 6 * reach:
            raise OverflowError(
                f"masses from {lightest:.3g} to {heaviest:.3g} lie too far apart for {dtype}; "
                "set those that do not matter to 0"
            )
        powers = (reach - math.frexp(extent)[1], (reach - low - high) // 2)
        return cls(*(min(max(power, -1000), 1000) for power in powers))

    @staticmethod
    def farthest(dtype: Dtype) -> float:
        """Beyond this coordinate, the weakest pull in such units might underflow."""
        return 2.0 ** (_REACH[dtype.itemsize] + 3)

    def factors(self, g: float, lengths: int, more: int = 0) -> tuple[float, float]:
        """Two factors that scale a total of mass / length**lengths to the user's units.

        They include G and 2**more. A single factor could overflow or underflow.
        """
        fraction, power = math.frexp(g)
        power = min(max(power + lengths * self.length - self.mass + more, -2040), 2040)
        return math.ldexp(fraction, power // 2), math.ldexp(1.0, power - power // 2)


def explain(
    name: str,
    point: NDArray[Any],
    position: NDArray[Any],
    is_source: NDArray[Any],
    eps: float,
    dtype: Dtype,
    when: str = "",
) -> NoReturn:
    """Raise the error for a body or a target at `point`, whose force is not finite."""
    sources = np.flatnonzero(is_source)
    with np.errstate(all="ignore"):
        gaps = np.abs(position[sources].astype(float) - point).max(1)
    if len(gaps) and not gaps.min() and not eps:
        raise ValueError(
            f"{name} and body {sources[gaps.argmin()]} are both at {tuple(point.tolist())}{when}, "
            "where their force is infinite; use a softening eps above 0"
        )
    nearest = (
        f"; the nearest body is {sources[gaps.argmin()]}, {gaps.min():.3g} away"
        if len(gaps)
        else ""
    )
    raise OverflowError(f"the force on {name} or its motion overflows {dtype}{when}{nearest}")
