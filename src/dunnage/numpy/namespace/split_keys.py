"""Choosing how a key reads or writes a split array: by slices, by a mask, or on a route."""

import math
from typing import Any

import numpy as np

from ..forms import dense_form
from ..recording.arrays import around, ndarray, new_array
from ..recording.settings import settings
from ..recording.transfers import readable
from .delegated import remote_among
from .keys import KeySelection, broadcast, is_mask, sole_mask, within_bounds
from .shapes import moved_to
from .split import masks, places

# Up to this many rows are taken as slices, which fuse with the statements around them.
_MOST_SLICES = 16
# A route takes about this many bytes for each index.
_ROUTE_BYTES = 64


def _slices(selection: KeySelection) -> tuple[tuple[int, ...], list[Any]] | None:
    """For a key of a few rows: the shape of its indices, and each row's view."""
    indices = selection.indices
    few = selection.rest and 0 < selection.most <= _MOST_SLICES and not any(map(is_mask, indices))
    if not few or not within_bounds(selection.view, indices):
        return None
    plain = np.broadcast(*(readable(x) if type(x) is ndarray else x for x in indices))
    return plain.shape, [selection.view[tuple(map(int, each))] for each in plain]


def _routed(selection: KeySelection, tape: Any) -> tuple[KeySelection, bool]:
    """The same selection on an array that suits a route, and whether the route moves whole rows."""
    view = moved_to(selection.view, tape)
    width = math.prod(selection.rest)
    if width > 1 and selection.most * width * _ROUTE_BYTES > view.nbytes:
        return selection._replace(view=places.in_rows(view, selection.indexed)), True
    return selection._replace(view=view if places.is_routable(view) else view.copy()), False


def read(array: Any, parts: list[Any], tape: Any) -> Any:
    """None for a wrong key."""
    mask = sole_mask(parts)
    if mask is not None and not masks.are_better_routed(array, mask):
        return masks.selected(moved_to(array, tape), moved_to(mask, tape))
    selection = KeySelection.of(array, parts)
    if not selection.view.size:
        offsets = selection.offsets(tape)
        return None if offsets is None else selection.result(offsets.astype(array.dtype))
    if (few := _slices(selection)) is not None:
        result = new_array(dense_form(few[0] + selection.rest, array.dtype), tape)
        for at, row in zip(np.ndindex(few[0]), few[1], strict=True):
            result[at] = row
    elif array.nbytes < settings.split_bytes and remote_among(parts):
        table = readable(selection.view).copy()
        offsets = selection._replace(view=around(table, shared=False)).offsets(tape, of_rows=True)
        if offsets is None:
            return None
        result = places.taken_from_copies(table.reshape(-1, *selection.rest), offsets)
    else:
        own, of_rows = _routed(selection, tape)
        if (route := places.route_for(own.view, own, of_rows)) is None:
            return None
        result = route.read(own.view)
    return selection.result(result)


def write(array: Any, parts: list[Any], value: Any, ufunc: np.ufunc | None) -> bool:
    """`value` is split too. Returns False, with nothing written, if it or the key is wrong."""
    tape, mask = array._storage.tape, sole_mask(parts)
    if mask is not None and ufunc is None and not masks.are_better_routed(array, mask):
        return masks.put(array, moved_to(mask, tape), lambda shape: broadcast(value, shape))
    selection = KeySelection.of(array, parts)
    view = selection.view
    if (few := _slices(selection)) is not None:
        if (values := selection.fitted(value, few[0] + selection.rest)) is None:
            return False
        for at, row in zip(np.ndindex(few[0]), few[1], strict=True):
            row[...] = values[at] if ufunc is None else ufunc(row, values[at])
        return True
    summed = ufunc is np.add and value.dtype == array.dtype
    if not view.size or (summed and view.size * tape.parts.script <= selection.most):
        dense = view.copy()
        offsets = selection._replace(view=dense).offsets(tape)
        if offsets is None or (values := selection.fitted(value, offsets.shape)) is None:
            return False
        if offsets.size:
            sums = places.sums_at(view.size, offsets, values).reshape(view.shape)
            view[...] = dense + sums
        return True
    own, of_rows = _routed(selection, tape)
    route = places.route_for(own.view, own, of_rows, value.dtype)
    if route is None or (values := selection.fitted(value, route.shape)) is None:
        return False
    route.write(own.view, values, ufunc)
    view[...] = own.view
    return True
