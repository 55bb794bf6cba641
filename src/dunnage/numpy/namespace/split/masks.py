"""Masks. Each part takes whole rows, so that its values follow those of the part before it."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from ....layout import Distribution
from ...forms import dense_form
from ...ranks.blocks import Split, distribution_of, new_split, on_blocks, split_as
from ...recording.arrays import new_array
from ...recording.settings import settings
from ...splitting import cut_at, spread
from .axes import resized

# With fewer rows than this for each part, splitting by rows would be too uneven.
_LEAST_ROWS = 8


def _count(box: Any, mask: Any) -> int:
    return int(np.count_nonzero(mask))


def are_better_routed(array: Any, mask: Any) -> bool:
    """Whether so few values are selected that routing them beats redistributing by rows."""
    own = distribution_of(array) if array._storage.tape.split else None
    return own is not None and own.axes not in ((), (0,)) and 4 * np.count_nonzero(mask) < mask.size


def _by_rows(array: Any, mask: Any) -> tuple[Split, Split, Distribution]:
    """The array and the mask split by rows, and the distribution of the selected values."""
    parts, rest = array._storage.tape.parts, array.shape[mask.ndim :]
    if mask.ndim > 1 and len(mask) < _LEAST_ROWS * parts.script:
        array, mask = array.reshape(-1, *rest), mask.reshape(-1)
    rows = distribution_of(array)
    if rows is None or rows.axes not in ((), (0,)):
        rows = spread(array.shape, parts, (0,))
    masks = split_as(mask, resized(rows, mask.shape))
    counts = on_blocks(_count, [masks])
    edges = list(accumulate((counts.get(part, 0) for part in rows.owners), initial=0))
    return split_as(array, rows), masks, cut_at((edges[-1], *rest), {0: edges}, rows.owners)


def _filled(tape: Any, dtype: Any, chosen: Distribution, function: Any, *sources: Split) -> Any:
    form = dense_form(chosen.shape, dtype)
    if not form.size:
        return new_array(form, tape)
    result = new_split(tape, form, chosen)
    on_blocks(_assigned, [result, *sources], function, written=1)
    return result.array.copy() if form.nbytes < settings.split_bytes else result.array


def _assigned(box: Any, out: Any, *rest: Any) -> None:
    out[...] = rest[-1](*rest[:-1])


def _selected(block: Any, mask: Any) -> Any:
    return block[mask]


def selected(array: Any, mask: Any) -> Any:
    """`array[mask]`, for a mask of its first axes."""
    rows, masks, chosen = _by_rows(array, mask)
    return _filled(array._storage.tape, array.dtype, chosen, _selected, rows, masks)


def _put(box: Any, values: Any, block: Any, mask: Any) -> None:
    block[mask] = values


def put(array: Any, mask: Any, values_for: Callable[[Any], Any]) -> bool:
    """`array[mask] = values_for(shape)`. Returns False if that gives None.

    The values must not share the array's storage.
    """
    rows, masks, chosen = _by_rows(array, mask)
    if (values := values_for(chosen.shape)) is None:
        return False
    if values.size:
        # Act as if the mask were copied first.
        masks = (
            split_as(masks.array.copy(), masks.distribution)
            if mask._storage is array._storage
            else masks
        )
        on_blocks(_put, [split_as(values, chosen), rows, masks], written=2)
        if rows.array._storage is not array._storage:
            array[...] = rows.array.reshape(array.shape)
    return True


def _places(box: Any, mask: Any, out: Any) -> None:
    if out is not None:
        out[...] = np.flatnonzero(mask) + box[0].start * math.prod(mask.shape[1:])


def nonzero(array: Any) -> tuple[Any, ...]:
    mask = array.astype(bool, copy=False)
    _, masks, chosen = _by_rows(mask, mask)
    tape, form = array._storage.tape, dense_form(chosen.shape, np.dtype(np.intp))
    if not form.size:
        return tuple(new_array(form, tape) for _ in array.shape)
    flat: Any = new_split(tape, form, chosen)
    on_blocks(_places, [masks, flat])
    flat, indices = flat.array, []
    for length in array.shape[:0:-1]:
        indices.append(flat % length)
        flat = flat // length
    return flat, *reversed(indices)
