"""Runs that read some arrays and write others, which are made if the caller gives none."""

import operator
from collections.abc import Callable
from typing import Any

from ...memory import (
    ArrayFactory,
    StreamLike,
    maker_like,
    refuse_tracked,
    view_of,
    wait_for,
)
from ...packing import fill_zeros, identify, structure_of
from ..boundaries import Boundary
from ..fields import Field, arrays_of, describe, unwrapped
from ..patterns.regions import Pattern
from .prepared import Loaded, load
from .rows import FORWARD, load_rows
from .runner import Runner
from .schedule import Operation

# Gives a result's shape along the mesh axes, from whether the run is forward and the stagger.
Shaper = Callable[[bool, tuple[int, ...]], tuple[int, ...]]


class Outputs:
    def __init__(self, runner: Runner, pattern: Pattern, shaper: Shaper) -> None:
        self._runner, self._pattern, self._shaper = runner, pattern, shaper

    def run(
        self,
        fields: tuple[Any, ...],
        operation: Operation | Callable[[], Operation],
        axis: int,
        out: Any,
        stream: StreamLike,
        boundary: Boundary = None,
    ) -> Any:
        made: list[Any] = []
        self._runner.run(
            self._load, fields, operation, axis, out, stream, boundary, made, stream=stream
        )
        if len(made) == 1:
            new, finish = made[0]
            return finish(new) if finish else new
        if out is None:
            results = tuple([finish(new) if finish else new for new, finish in made])
        else:
            results = arrays_of(out if isinstance(out, (tuple, list)) else [out])
        return results[0] if len(results) == 1 else results

    def _load(
        self,
        fields: tuple[Any, ...],
        operation: Any,
        axis: int,
        out: Any,
        stream: StreamLike,
        boundary: Boundary,
        made: list[Any],
    ) -> Loaded:
        operation = operation if type(operation) is Operation else operation()
        arrays, settings, structure = fields, None, identify(fields)[0]
        if structure is None:
            arrays, settings = unwrapped(fields, None)
            structure = identify(arrays)[0]
        refuse_tracked(arrays)
        if out is not None:
            return load(self._pattern, fields + outs_for(fields, out), axis, operation, boundary)
        pattern, forward, targets = self._pattern, operation.op is None, []
        sorted_rows = pattern.rows and operation == FORWARD and settings is None and stream is None
        if (
            sorted_rows
            and operator.index(axis) == 0
            and (loaded := load_rows(pattern, arrays, made))
        ):
            return loaded
        name = (pattern.key, forward, operator.index(axis), settings, *map(type, arrays))
        known = pattern.cache.recall((name, structure))
        for new, finish in (known or self._makers(name, fields, axis, forward))[0]:
            targets.append(target := new())
            made.append((target, finish))
            if not (forward or operation.padding):
                fill_zeros(target)
        if stream is not None:
            # New memory may still be in use on its library's own stream.
            wait_for(list(map(view_of, targets)), None)
        outs = tuple(targets) if settings is None else outs_for(fields, targets)
        return load(pattern, fields + outs, axis, operation, boundary)

    def _makers(
        self, name: object, fields: tuple[Any, ...], axis: int, forward: bool
    ) -> tuple[list[ArrayFactory], object]:
        makers, views, axes, arrays = [], [], self._pattern.axes, arrays_of(fields)
        for number, (field, array) in enumerate(zip(fields, arrays, strict=True)):
            view, form = describe(field, axis, axes, f"field {number}", False)
            own = self._shaper(forward, form.stagger)
            shape = (*form.shape[: form.axis], *own, *form.shape[form.axis + axes :])
            makers.append(maker_like(array, view, shape))
            views.append(view)
        # The key may identify the dtypes by address, so the entry keeps them alive.
        entry = (makers, [view.dtype for view in views])
        structure = structure_of(arrays, views)
        return (
            entry if structure is None else self._pattern.cache.remember((name, structure), entry)
        )


def outs_for(fields: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
    """One array to write for each field. It has that field's own axis, unless it names another."""
    outs = out if isinstance(out, (tuple, list)) else [out]
    if len(outs) != len(fields):
        raise ValueError(f"there are {len(fields)} field(s), but out has {len(outs)} array(s)")
    return tuple(
        Field(each, field.axis)
        if isinstance(field, Field) and not isinstance(each, Field)
        else each
        for field, each in zip(fields, outs, strict=True)
    )
