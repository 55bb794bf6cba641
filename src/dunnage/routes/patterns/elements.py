"""A mesh's elements, however they are spelled, as rows of one width that are padded with -1."""

from collections.abc import Mapping, Sized, ValuesView
from itertools import chain
from typing import Any

import numpy as np

from ...layout import Integers, integer, integers
from ...packing import is_array, on_host

PADDING = -1


def padded_elements(elements: Any, *, in_block: bool = False) -> Integers:
    """From an array, a masked one, ragged rows, or blocks of rows."""
    elements = _rows_of(elements.values() if isinstance(elements, Mapping) else elements)
    of_rows = isinstance(elements, np.ndarray) and elements.dtype == object and elements.ndim == 1
    if not (of_rows or isinstance(elements, (list, tuple, ValuesView))):
        return _block(elements)
    entries = list(map(_rows_of, elements))
    if not all(isinstance(entry, Sized) for entry in entries):
        return _block(entries)
    first = next((entry for entry in entries if len(entry)), None)
    if first is None or (np.iterable(first[0]) and not in_block):
        blocks = [padded_elements(entry, in_block=True) for entry in entries if len(entry)]
        width = max((block.shape[1] for block in blocks), default=2)
        return np.concatenate([np.empty((0, width), int), *(widened(x, width) for x in blocks)])
    if np.iterable(first[0]):
        raise ValueError("a block of elements needs a flat row of ids for each element")
    if isinstance(first, np.ma.MaskedArray):
        entries = [_block(np.ma.atleast_2d(entry))[0] for entry in entries]
    lengths = np.fromiter(map(len, entries), int, len(entries))
    rows = np.full((len(entries), lengths.max()), PADDING)
    ids = _ids(list(chain.from_iterable(map(on_host, entries) if is_array(first) else entries)))
    if ids.ndim != 1:
        raise ValueError("elements must be all rows, or all blocks of rows")
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = ids
    return rows


def _rows_of(block: Any) -> Any:
    """meshio has the kind of a block's elements beside its rows. A polyhedron lists its faces."""
    if type(block) is tuple and len(block) == 2 and isinstance(block[0], str):
        kind, rows = block
    elif isinstance(kind := getattr(block, "type", None), str):
        rows = block.data
    else:
        return block
    if kind.startswith("polyhedron"):
        return [np.unique(np.concatenate(faces)) for faces in rows]
    return rows


def _ids(values: Any) -> Integers:
    ids = integers(values, "elements")
    integer(ids.max(initial=0), "an id in elements")
    return ids.astype(np.int64, copy=False) if ids.dtype.kind == "u" else ids


def _block(values: Any) -> Integers:
    if isinstance(values, np.ma.MaskedArray):
        # What lies under the mask may be anything, such as a file's fill value.
        rows = np.where(np.ma.getmaskarray(values), PADDING, _ids(values.filled(0)))
    else:
        rows = _ids(on_host(values))
    if rows.shape == (0,):
        return rows.reshape(0, 2)
    if rows.ndim != 2:
        raise ValueError(
            f"elements needs a row of ids for each element, but has shape {rows.shape}"
        )
    return rows


def widened(rows: Integers, width: int) -> Integers:
    if not len(rows):
        return rows.reshape(0, width)
    more = width - rows.shape[1]
    return np.pad(rows, [(0, 0), (0, more)], constant_values=PADDING) if more else rows
