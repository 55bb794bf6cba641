"""A mesh's elements, however they are spelled, as rows of one width that are padded with -1."""

from collections.abc import Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np

from ...layout import Integers, integer, integers
from ...packing import is_array, on_host

PADDING = -1


def padded_elements(elements: Any) -> Integers:
    """From an array, a masked one, ragged rows, or blocks of rows."""
    if isinstance(elements, Mapping):
        elements = list(elements.values())
    if isinstance(elements, np.ndarray) and elements.dtype == object and elements.ndim == 1:
        elements = list(elements)
    if not isinstance(elements, (list, tuple)):
        return _block(elements)
    # meshio's blocks keep their rows as `data`.
    entries = [x.data if hasattr(x, "type") and not is_array(x) else x for x in elements]
    if not all(isinstance(entry, Sized) for entry in entries):
        return _block(entries)
    first = next((entry for entry in entries if len(entry)), None)
    if first is None or np.ndim(first[0]):
        blocks = [padded_elements(entry) for entry in entries if len(entry)]
        width = max((block.shape[1] for block in blocks), default=2)
        return np.concatenate([np.empty((0, width), int), *(widened(x, width) for x in blocks)])
    if isinstance(first, np.ma.MaskedArray):
        entries = [np.ma.filled(entry, PADDING) for entry in entries]
    lengths = np.fromiter(map(len, entries), int, len(entries))
    rows = np.full((len(entries), lengths.max()), PADDING)
    ids = _ids(list(chain.from_iterable(map(on_host, entries) if is_array(first) else entries)))
    if ids.ndim != 1:
        raise ValueError("elements must be all rows, or all blocks of rows")
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = ids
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
