"""Reading and writing through index arrays, on routes that are kept while those are unchanged."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...forms import dense_form
from ...ranks.blocks import handle_of, new_split, on_blocks, split_as
from ...ranks.routes import IndexRoute
from ...recording.arrays import ndarray
from ...recording.transfers import readable
from ...splitting import counted, cut_at, edges_of
from .axes import mapped

_MOST_ROUTES = 4
# Gives the offsets in bytes of an array's places, or None if the key is wrong.
Offsets = Callable[[Any], Any]


def is_routable(array: ndarray) -> bool:
    """Whether each element lies within one of its storage's, at a multiple of its size."""
    size = array.itemsize
    steps = (array._storage.form.dtype.itemsize, array._offset, *array.strides)
    return bool(array.size) and not any(step % size for step in steps)


def route_for(array: Any, key: Sequence[Any], offsets: Offsets, written: Any = None) -> Any:
    """The route and the shape of its values. If those have no points, just the offsets."""
    tape, names = array._storage.tape, list[Any]()
    kept = tape.routes
    for part in reversed(key):
        if type(part) is not ndarray:
            names.append(repr(part))
        elif part._storage.tape is tape:
            handle = handle_of(part)
            names.append((handle.version, part._form, part._offset))
            kept = handle.routes
        else:
            values = readable(part)
            names.append((values.shape, values.dtype, hashlib.blake2b(values.tobytes()).digest()))
    lying = (handle_of(array).placement, array._form, array._offset)
    name = (*names, *lying, str(written), tape.leader.epoch)
    if name not in kept:
        if (places := offsets(array)) is None or not places.size:
            return places
        own = split_as(places if written is None else places.reshape(-1))
        while len(kept) >= _MOST_ROUTES:
            del kept[next(iter(kept))]
        kept[name] = IndexRoute(array, own, written), places.shape
    return kept[name]


def taken(array: Any, route: IndexRoute) -> Any:
    distribution = route.distribution
    form = dense_form(distribution.shape, array.dtype)
    route.run(array, result := new_split(array._storage.tape, form, distribution))
    return result.array


def _looked_up(offsets: Any, table: Any) -> Any:
    places = offsets // table.itemsize
    return np.take(table, places) if offsets.device == "cpu" else _on_device(table, places)


def _on_device(table: Any, places: Any) -> Any:
    return places.__array_namespace__().asarray(table, device=places.device)[places]


def taken_from_copies(table: Any, offsets: Any) -> Any:
    """For a small array, of which every part gets a copy. `table` is dense in C order."""
    form = dense_form(offsets.shape, table.dtype)
    return mapped(_looked_up, [split_as(offsets)], form, table.ravel())


def _add(box: Any, sums: Any, offsets: Any, values: Any) -> None:
    sums[...] = 0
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
    return sums.array.sum(0, values.dtype)
