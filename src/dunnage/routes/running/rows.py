"""Forward runs of sorted routes. They are prepared once for each kind of row, whatever the counts.

A route of particles is usually new at every step, and so are its fields' lengths.
"""

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...layout import Move
from ...memory import View, maker_like, view_of
from ...packing import RowBatch, addresses_of, recall, remember
from ..fields import describe
from ..patterns.regions import Pattern
from .prepared import Loaded, PreparedExchange, cached_schedule, describe_all
from .schedule import ALIGNMENT, LATE, Operation, Schedule
from .scheduling import description_of

FORWARD = Operation(None, False, LATE)
_MOST_FIELDS = 16


def load_rows(
    pattern: Pattern, fields: Sequence[Any], made: list[tuple[Any, Callable[..., Any] | None]]
) -> Loaded | None:
    """Adds new targets to `made`. None means that some field is not of dense rows."""
    views = list(map(view_of, fields))
    kinds = tuple([(view.dtype, view.shape[1:]) for view in views])
    dense = [
        v.shape[:1] == pattern.source_shape and v.contiguous_bytes() is not None for v in views
    ]
    if not all(dense) or not 0 < len(views) <= _MOST_FIELDS:
        return None
    rows, description = recall((load_rows, kinds)) or remember((load_rows, kinds), _rows(views))
    if not all(rows):
        return None
    for field, view in zip(fields, views[:], strict=True):
        new, finish = maker_like(field, view, pattern.target_shape + view.shape[1:])
        made.append((target := new(), finish))
        views.append(view_of(target))
    key = (load_rows, kinds, *[(view.gpu, view.address & 15, view.library) for view in views])
    prepared = pattern.cache.recall(key) or pattern.cache.remember(
        key, _prepare(pattern, views, rows, description)
    )
    return prepared, views, (None, addresses_of(views), views)


def _prepare(
    pattern: Pattern, views: list[View], rows: tuple[int, ...], description: str
) -> PreparedExchange:
    lists = pattern.rows
    assert lists is not None
    counts = np.array([lists.parts[1:-4:4], lists.parts[3:-4:4]], np.int64)
    sent, received = (counts[..., None] * rows + (ALIGNMENT - 1) & -ALIGNMENT).sum(2).tolist()
    # The pattern's cache holds the result, which must keep neither it nor the fields alive.
    bare: list[View] = []
    moves = partial(_moves, weakref.proxy(pattern), bare)
    pack, unpack = [RowBatch(lists, rows, side, partial(moves, side)) for side in (True, False)]
    schedule = Schedule(pack, [unpack], sent, received, 0, description)
    prepared = PreparedExchange(schedule, views, range(len(rows), len(views)))
    bare += prepared.views
    return prepared


def _rows(views: Sequence[View]) -> tuple[tuple[int, ...], str]:
    forms = [describe(view, 0, 1, "a field", False)[1] for view in views]
    plain = (
        view.dtype.isnative and not (view.dtype.names or view.dtype.hasobject) for view in views
    )
    sizes = (math.prod(view.shape[1:]) * view.dtype.itemsize for view in views)
    return tuple(map(operator.mul, sizes, plain)), description_of(FORWARD, forms)


def _moves(pattern: Pattern, views: Sequence[View], packing: bool) -> list[Move]:
    """The same messages as plain moves, for fields on another device than the route's lists."""
    forms = describe_all(pattern, tuple(views), 0, FORWARD, None)[1]
    pack, unpack, *_ = cached_schedule(pattern, forms, FORWARD)
    return [move for batch in ([pack] if packing else unpack) for move in batch.moves]
