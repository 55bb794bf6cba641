"""Runs that read some arrays and write others, which are made if the caller gives none."""

import operator
from collections.abc import Callable
from typing import Any

from ...memory import (
    ArrayFactory,
    StreamLike,
    maker_like,
    pass_interrupt,
    refuse_tracked,
    view_of,
    wait_for,
)
from ...packing import fill_zeros, identify, put_bounded, structure_of
from ..boundaries import Boundary
from ..fields import Field, arrays_of, describe, unwrapped
from .engine import Loaded
from .runner import Runner
from .schedule import Operation

_MOST_MAKERS = 64

# From whether a run goes forward, and a field's stagger, to its result's shape along the mesh axes.
Shaper = Callable[[bool, tuple[int, ...]], tuple[int, ...]]


class Outputs:
    def __init__(self, runner: Runner, shaper: Shaper) -> None:
        self._runner, self._shaper = runner, shaper
        self._makers: dict[object, tuple[list[ArrayFactory], object]] = {}

    def repeat(self, x: Any, operation: Operation, axis: int, boundary: Boundary) -> Any:
        """The result for one familiar array, if nothing in the run is new or can fail here."""
        try:
            key = (operation.op is None, axis, None, type(x), identify((x,))[0])
            ((new, finish),), _ = self._makers[key]
            refuse_tracked((x,))
            target = new()
        except Exception as error:
            pass_interrupt(error)
            return None  # The general path tells the peers.
        if not self._runner.repeat(operation, (x, target), axis, boundary):
            return None
        return finish(target) if finish else target

    def run(
        self,
        fields: tuple[Any, ...],
        checked: Callable[[], Operation],
        axis: int,
        out: Any,
        stream: StreamLike,
        boundary: Boundary = None,
    ) -> Any:
        targets: list[Any] = []
        makers: list[ArrayFactory] = []

        def load() -> Loaded:
            operation = checked()
            refuse_tracked(arrays_of(fields))
            if out is None:
                makers.extend(self._makers_for(fields, axis, operation.op is None))
                targets.extend(maker.new() for maker in makers)
                for target in targets if operation.op and not operation.padding else ():
                    fill_zeros(target)
                if stream is not None:
                    # New memory may still be in use on its library's own stream.
                    wait_for(list(map(view_of, targets)), None)
            outs = outs_for(fields, tuple(targets) if out is None else out)
            return self._runner.binder.load(fields + outs, axis, operation, boundary)

        self._runner.run(load, stream)
        if out is None:
            pairs = zip(makers, targets, strict=True)
            results = tuple([finish(new) if finish else new for (_, finish), new in pairs])
        else:
            results = arrays_of(out if isinstance(out, (tuple, list)) else [out])
        return results[0] if len(results) == 1 else results

    def _makers_for(self, fields: tuple[Any, ...], axis: int, forward: bool) -> list[ArrayFactory]:
        arrays, settings = unwrapped(fields, None)
        name = (forward, operator.index(axis), settings, *map(type, arrays))
        if (known := self._makers.get((*name, identify(arrays)[0]))) is not None:
            return known[0]
        makers, views, axes = [], [], self._runner.binder.axes
        for number, (field, array) in enumerate(zip(fields, arrays_of(fields), strict=True)):
            view, form = describe(field, axis, axes, f"field {number}", False)
            own = self._shaper(forward, form.stagger)
            shape = (*form.shape[: form.axis], *own, *form.shape[form.axis + axes :])
            makers.append(maker_like(array, view, shape))
            views.append(view)
        if (structure := structure_of(arrays, views)) is not None:
            # The structure may name the types by their addresses.
            entry = (makers, [view.dtype for view in views])
            put_bounded(self._makers, (*name, structure), entry, _MOST_MAKERS)
        return makers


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
