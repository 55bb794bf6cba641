"""The function `gravity`."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..kernel import Processor, Task
from ..layout import integer, real
from ..memory import Array, Dtype, Gpu, StreamLike, empty, view_of
from ..packing import Copies, asarray, in_place, recall, remember, take
from ..pairs import WAITING, check_real, converting, move_in, moving_out, new_rows
from .bodies import check_values
from .input_ranges import RangeFinder
from .newton import (
    ROWS,
    TOTALS,
    Softening,
    Units,
    checked_eps,
    explain,
    half_squares,
    ordered,
    summing_of,
)

# Up to this many bodies, a call leaves its workspace for the next one.
_KEPT_BODIES = 1 << 18


class _Workspace:
    """The memory and the steps for one size of problem. Any targets come first, then the bodies."""

    def __init__(
        self, processor: Processor, size: tuple[Dtype, Dtype, int, int, int, bool]
    ) -> None:
        dtype, mass_dtype, start, count, ni, softened = self.size = size
        self._start, self._wanted = start, start + ni
        self._rows = rows = new_rows(processor, ROWS + softened, start + count, dtype)
        # Masses keep their own precision until they have been scaled.
        masses = new_rows(processor, 1, start + count, mass_dtype)
        self._places, self._masses = rows.band(0, 3), masses.cut(start, start + count)
        self.landings = [
            self._places.cut(start, start + count),
            self._masses,
            self._places.cut(0, start),
        ]
        self.ranges = RangeFinder(processor, rows, masses, start)
        self.totals = new_rows(processor, TOTALS, start + ni, np.float64)
        self.alarm, self.alarm_address = processor.mailbox(1)
        self._summed: tuple[object, list[Task], object] = (None, [], None)

    def soften(self, processor: Processor, halves: NDArray[Any]) -> None:
        """Store each body's half of eps squared. Separate targets use each source's whole eps."""
        row = np.concatenate([np.zeros(self._start), halves * (2 if self._start else 1)])
        move_in(processor, [(self._rows.band(ROWS, 1), row.astype(self._rows.dtype))])

    def sum(self, processor: Processor, sources: range, units: Units, eps: float) -> None:
        if self._summed[0] != (sources, units, eps):
            self._summed = (None, [], None)
            rows, shifted = (
                self._rows,
                range(self._start + sources.start, self._start + sources.stop),
            )
            summing = summing_of(
                processor,
                rows,
                range(self._wanted),
                shifted,
                self.totals,
                math.ldexp(eps, units.length),
            )
            scaling = [
                converting(processor, self._places, self._places, 2.0**units.length),
                converting(
                    processor,
                    rows.band(3, 1).cut(self._start, rows.count),
                    self._masses,
                    2.0**units.mass,
                ),
            ]
            self._summed = ((sources, units, eps), scaling + summing.steps, summing)
        self.alarm[0] = 0
        processor.run(self._summed[1], (self, self._summed))


def _idle_workspaces(gpu: Gpu | None) -> list[_Workspace]:
    idle: list[_Workspace] | None = recall((_Workspace, gpu))
    return remember((_Workspace, gpu), [], ()) if idle is None else idle


def _points(value: Any, name: str) -> Any:
    array = in_place(value)
    array = array.reshape(0, 3) if array.shape == (0,) else array
    check_real(array.dtype, name)
    if array.ndim != 2 or array.shape[1] != 3:
        raise ValueError(f"{name} must have the shape (n, 3), not {array.shape}")
    return array


def _precision(array: Any) -> Dtype:
    single = array.dtype.kind == "f" and array.dtype.itemsize == 4
    return np.dtype(np.float32 if single else np.float64)


def checked_ni(ni: Any, count: int) -> int:
    if ni is not None and integer(ni, "ni", 0) > count:
        raise ValueError(f"ni is {ni:,}, but there are only {count:,} bodies")
    return count if ni is None else int(ni)


@overload
def gravity(
    position: NDArray[Any],
    mass: Array | ArrayLike,
    eps: Array | ArrayLike = ...,
    G: float = ...,
    ni: int | None = ...,
    targets: Array | ArrayLike | None = ...,
    stream: StreamLike = ...,
) -> tuple[NDArray[Any], NDArray[Any]]: ...
@overload
def gravity(
    position: Array | ArrayLike,
    mass: Array | ArrayLike,
    eps: Array | ArrayLike = ...,
    G: float = ...,
    ni: int | None = ...,
    targets: Array | ArrayLike | None = ...,
    stream: StreamLike = ...,
) -> tuple[Any, Any]: ...
def gravity(
    position: Array | ArrayLike,
    mass: Array | ArrayLike,
    eps: Array | ArrayLike = 0.0,
    G: float = 1.0,
    ni: int | None = None,
    targets: Array | ArrayLike | None = None,
    stream: StreamLike = None,
) -> tuple[Any, Any]:
    """The acceleration and the potential of each body, of the first `ni`, or at other `targets`.

    They have the shapes (n, 3) and (n,), and are NumPy arrays, or on a GPU DeviceArrays.

    Args:
        position: (n, 3). Its device and precision are those of the sums and the results.
        mass: (n,), and not negative.
        eps: Plummer's softening length, or one for each body. A pair then takes the mean of its
            two squares.
        G: the constant of gravity.
        ni: how many bodies get results.
        targets: (t, 3) points at which to take the field instead.
        stream: orders the work on a GPU. The call waits for it.

    Raises:
        TypeError, ValueError: for a bad type or shape, or both `ni` and `targets`; or naming a
            NaN, a negative mass, or two bodies at one point with no softening.
        OverflowError: for a result too large for the precision.

    >>> pull, potential = dn.nbody.gravity(np.array([[0.0, 0, 0], [2, 0, 0]]), np.ones(2))
    >>> pull[0].round(9).tolist(), potential.round(9).tolist()
    ([0.25, 0.0, 0.0], [-0.5, -0.5])
    """
    places, masses = _points(position, "position"), in_place(mass)
    eps, g, count = checked_eps(eps, len(places)), real(G, "G"), len(places)
    check_real(masses.dtype, "mass")
    if masses.shape != (count,):
        raise ValueError(f"mass has the shape {masses.shape}, but there are {count:,} positions")
    if targets is not None and ni is not None:
        raise ValueError("give ni or targets, not both")
    points = np.empty((0, 3)) if targets is None else _points(targets, "targets")
    ni, start = checked_ni(ni, count) if targets is None else 0, len(points)
    dtype = _precision(places)
    size = (dtype, _precision(masses), start, count, ni, not isinstance(eps, float))
    views = [view_of(array) for array in (places, masses, points)]
    processor = Processor(views[0].gpu, views, stream)
    processor.refuse_capture(WAITING)

    idle, work = _idle_workspaces(processor.gpu), None
    with suppress(IndexError):
        work = idle.pop()
    if work is None or work.size != size:
        work = _Workspace(processor, size)
    fields = list(zip(work.landings, (places, masses, points), strict=True))
    move_in(processor, fields if start else fields[:2])
    extent, lightest, heaviest, massless = work.ranges.run(processor)
    if not math.isfinite(extent) or not math.isfinite(heaviest):
        given = {"mass": masses, "position": places, "targets": points}
        check_values(**{name: asarray(array, "cpu") for name, array in given.items()})
        raise OverflowError(f"targets holds coordinates that are too large for {dtype}")
    order, sources = None, range(count)
    if massless:
        order, sources = ordered(asarray(masses, "cpu"), ni)
        move_in(processor, fields[:2], order)
    units = Units.fitting(dtype, float(np.max(eps, initial=extent)), lightest, heaviest)
    if not isinstance(eps, float):
        work.soften(processor, half_squares(eps if order is None else eps[order], units))
    work.sum(processor, sources, units, eps if isinstance(eps, float) else 0)

    # On a GPU, this preparation overlaps the sum.
    pulls, depths, alarm = work.totals.band(0, 3), work.totals.band(3, 1), work.alarm_address
    acceleration, first = moving_out(processor, pulls, True, dtype, alarm, units.factors(g, 2))
    potential, second = moving_out(processor, depths, False, dtype, alarm, units.factors(-g, 1))
    results = [acceleration, potential]
    processor.run([first, second], (work, list(map(view_of, results))))
    processor.wait()
    failed = bool(work.alarm[0])
    idle[:] = [work] * (start + count <= _KEPT_BODIES)
    if order is not None and ni:
        unordered = [empty(result.shape, dtype, processor.device) for result in results]
        Copies([take(array, order[:ni]) for array in unordered], results).run(None)
        results = unordered
    if failed:
        _raise_not_finite(results, places, masses, None if targets is None else points, eps)
    return results[0], results[1]


def _raise_not_finite(
    results: list[Any], position: Any, mass: Any, points: Any, eps: Softening
) -> None:
    acceleration, potential, position, mass = (
        asarray(a, "cpu") for a in (*results, position, mass)
    )
    bad, is_source = (
        int(np.argmin(np.isfinite(acceleration).all(1) & np.isfinite(potential))),
        mass > 0,
    )
    eps = eps if isinstance(eps, float) else float(eps[bad] if points is None else eps.min())
    if points is None:
        is_source[bad] = False
        explain(f"body {bad}", position[bad], position, is_source, eps, potential.dtype)
    point = asarray(points, "cpu")[bad].astype(potential.dtype)
    explain(f"target {bad}", point, position, is_source, eps, potential.dtype)
