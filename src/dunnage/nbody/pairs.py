"""The `pairwise` decorator."""

import math
from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import Any

import numpy as np

from ..kernel import Processor
from ..memory import Dtype, StreamLike, public, view_of
from ..packing import asarray, in_place
from .bodies import Bodies
from .marshalling import check_real, move_in, moving_out
from .rows import WAITING, Rows, new_rows
from .summing import Summing
from .tracing import Fields, trace


class _Set:
    """Targets or sources: a mapping of arrays, or an array of records."""

    def __init__(self, given: Any, name: str) -> None:
        self._name = name
        if isinstance(given, Bodies):
            given = {name: getattr(given, name) for name in ("mass", "position", "velocity")}
        if isinstance(given, Mapping):
            self.arrays = {key: in_place(value) for key, value in given.items()}
        else:
            records = in_place(given)
            if not records.dtype.names or records.ndim != 1:
                raise TypeError(
                    f"{name} must be a mapping of arrays or a flat array of records, not a "
                    f"{type(given).__name__} of {records.dtype} and shape {records.shape}"
                )
            self.arrays = {key: records[key] for key in records.dtype.names}
        lengths = {
            key: array.shape[0] if array.ndim else None for key, array in self.arrays.items()
        }
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise ValueError(
                f"{name} must have fields of one length, but their lengths are {lengths}"
            )
        self.count = next(iter(self.arrays.values())).shape[0]
        flags = [key for key, array in self.arrays.items() if array.dtype == bool]
        self.fields = Fields(tuple(self.arrays), self._width, flags)

    def _width(self, key: str) -> int | None:
        array = self.arrays[key]
        check_real(array.dtype, f"the field {key!r} of {self._name}")
        if array.ndim > 2 or 0 in array.shape[1:]:
            raise TypeError(f"the field {key!r} has shape {array.shape}, and not (n,) or (n, c)")
        return array.shape[1] if array.ndim == 2 else None

    def used(self) -> list[Any]:
        return [self.arrays[key] for key in self.fields.used]

    def marshalled(self, processor: Processor, dtype: Dtype) -> Rows:
        for key in self.fields.used:
            array = self.arrays[key]
            if array.dtype.kind in "iu" and array.dtype.itemsize == 8 and array.size:
                values = asarray(array, "cpu", processor.stream)
                if max(int(values.max()), -int(values.min())) > 1 << 53:
                    raise OverflowError(f"the field {key!r} holds integers that a float64 cannot")
        rows = new_rows(processor, self.fields.rows, self.count, dtype)
        places = self.fields.used.items()
        move_in(
            processor,
            [(rows.band(row, width or 1), self.arrays[key]) for key, (row, width) in places],
        )
        return rows


@public
class PairFunction:
    """A sum over pairs. Call it with the targets, any sources, and the function's constants."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"pairwise decorates a function, not {function!r:.60}")
        update_wrapper(self, function)
        self._function = function

    def __call__(
        self, targets: Any, sources: Any = None, *, stream: StreamLike = None, **constants: Any
    ) -> Any:
        own = _Set(targets, "targets")
        other = None if sources is None else _Set(sources, "sources")
        # Anew at each call, since the function may read globals, or branch on its constants.
        traced = trace(self._function, own.fields, other.fields if other else None, constants)
        used = own.used() + (other.used() if other else [])
        dtype = _precision(used, traced.constants)
        views = [view_of(array) for array in used or own.arrays.values()]
        processor = Processor(next((view.gpu for view in views if view.gpu), None), views, stream)
        processor.refuse_capture(WAITING)
        summing, rows = Summing(processor, traced.constants), own.marshalled(processor, dtype)
        totals = new_rows(processor, len(traced.program.forward), own.count, np.float64)
        if other is None:
            summing.mutual(traced.program, rows, totals)
        else:
            summing.one_way(
                traced.program, rows, other.marshalled(processor, dtype), totals, fresh=True
            )
        (unheeded, alarm), results, steps, row = processor.mailbox(1), {}, summing.steps, 0
        for key, width in traced.results:
            results[key], step = moving_out(
                processor, totals.band(row, width or 1), bool(width), dtype, alarm
            )
            steps, row = [*steps, step], row + (width or 1)
        processor.run(steps, (summing, list(map(view_of, results.values())), unheeded))
        processor.wait()
        return (
            results
            if traced.container is dict
            else tuple(results.values())
            if traced.container
            else results[0]
        )


def _precision(arrays: list[Any], constants: list[float]) -> Dtype:
    dtypes = [array.dtype for array in arrays]
    floats = any(dtype.kind == "f" for dtype in dtypes)
    dtype = np.result_type(*dtypes, np.float32 if floats else np.float64)
    limits = np.finfo(dtype)
    for constant in constants if dtype == np.float32 else ():
        if (
            constant
            and math.isfinite(constant)
            and not float(limits.tiny) <= abs(constant) <= float(limits.max)
        ):
            raise OverflowError(f"the constant {constant} does not fit float32; use float64 fields")
    return dtype


def pairwise(function: Callable[..., Any]) -> PairFunction:
    """Make `function(target, source, **constants)` into a kernel that sums it over the sources."""
    return PairFunction(function)
