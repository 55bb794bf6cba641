"""Reading and writing through index arrays. Routes are cached until the indices change."""

import hashlib
from typing import Any

import numpy as np

from ...forms import dense_form
from ...ranks.blocks import distribution_of, handle_of, new_split, on_blocks, split_as
from ...ranks.routes import IndexRoute
from ...recording.arrays import ndarray, new_array, placed
from ...recording.storage import Storage
from ...recording.transfers import readable
from ...splitting import counted, cut_at, edges_of, placement_of, spread
from .axes import mapped

_MOST_ROUTES = 4


def is_routable(array: ndarray) -> bool:
    """Whether each element is aligned to its size, and lies within one of its storage's."""
    steps = (array._storage.form.dtype.itemsize, array._offset, *array.strides)
    return not any(step % array.itemsize for step in steps)


def in_rows(array: Any, count: int) -> Any:
    """The array or a dense copy of it, which is split only along its first `count` axes."""
    storage, form = array._storage, dense_form(array.shape, array.dtype)
    own = distribution_of(array) if array._form is storage.form is form else None
    if own is not None and all(axis < count for axis in own.axes):
        return array
    rows = placement_of(form, spread(form.shape, storage.tape.parts, tuple(range(count))))
    return storage.tape.copy(placed(Storage(storage.tape, form), form), array, rows)


def route_for(array: Any, selection: Any, of_rows: bool, written: Any = None) -> IndexRoute | None:
    """A route for writing values of the type `written`, or else for reading.

    None for a wrong key.
    """
    tape, names = array._storage.tape, list[Any]()
    kept = tape.routes
    for index in reversed(selection.indices):
        if type(index) is not ndarray:
            names.append(int(index))
        elif index._storage.tape is tape:
            handle = handle_of(index)
            names.append((handle.version, index._form, index._offset))
            kept = handle.routes
        else:
            values = readable(index)
            names.append((values.shape, values.dtype, hashlib.blake2b(values.tobytes()).digest()))
    key = (*names, array._form, array._offset, of_rows, str(written), tape.leader.epoch)
    route: IndexRoute | None = kept.get((key, handle_of(array).placement))
    if route is None:
        if (offsets := selection.offsets(tape, of_rows=of_rows)) is None:
            return None
        route = IndexRoute(array, offsets, selection.rest if of_rows else (), written)
        while len(kept) >= _MOST_ROUTES:
            del kept[next(iter(kept))]
        kept[key, route.placement] = route
    return route


def _looked_up(offsets: Any, table: Any) -> Any:
    rows = offsets // table[0].nbytes
    return rows.__array_namespace__().asarray(table, device=rows.device).take(rows, 0)


def taken_from_copies(table: Any, offsets: Any) -> Any:
    """Rows of a small plain array, of which every part gets a copy."""
    form = dense_form(offsets.shape + table.shape[1:], table.dtype)
    if not form.size:
        return new_array(form, offsets._storage.tape)
    return mapped(_looked_up, [split_as(offsets)], form, table)


def _minus_zero(dtype: Any) -> Any:
    return complex(-0.0, -0.0) if dtype.kind == "c" else -0.0


def _add(box: Any, sums: Any, offsets: Any, values: Any) -> None:
    # Adding to -0.0 changes no value, not even the sign of a zero.
    sums[...] = _minus_zero(sums.dtype)
    np.add.at(sums[0], offsets // sums.itemsize, values)


def sums_at(size: int, offsets: Any, values: Any) -> Any:
    """For each of a few places, the sum of its values. Each part adds up its own first."""
    places = split_as(offsets.reshape(-1))
    blocks = counted(places.distribution, [0])
    distribution = cut_at((*blocks.shape, size), edges_of(blocks), blocks.owners)
    sums = new_split(
        offsets._storage.tape, dense_form(distribution.shape, values.dtype), distribution
    )
    own = split_as(values.reshape(-1), places.distribution)
    on_blocks(_add, [sums, places, own], written=1)
    total = sums.array.sum(0, values.dtype)
    # A sum starts from 0.0, so restore the sign where every term was -0.0.
    for part in {"f": ["real"], "c": ["real", "imag"]}.get(values.dtype.kind, []):
        terms = getattr(sums.array, part)
        getattr(total, part)[((terms == 0) & np.signbit(terms)).all(0)] = -0.0
    return total
