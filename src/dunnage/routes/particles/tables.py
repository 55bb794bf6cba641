"""The tables that describe a domain's parts to the kernels."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...memory import Dtype
from .kernels import AXIS_WORDS, COUNT, DEEP_HIGH, DEEP_LOW, GROUP, OWN, START
from .parts import MOST_IMAGES, Cuts, DomainParts

Table = NDArray[np.float64]


def _header(parts: DomainParts, dtype: Dtype, lists: list[Any], counts: list[int]) -> Table:
    """A table of AXIS_WORDS numbers for each axis, followed by each axis's list."""
    header, start = np.zeros((len(parts.cuts), AXIS_WORDS)), len(parts.cuts) * AXIS_WORDS
    for row, axis, span, own, count in zip(
        header, parts.cuts, parts.own, lists, counts, strict=True
    ):
        low, high = axis.edges[0], axis.edges[-1]
        with np.errstate(over="ignore"):
            first = dtype.type(low)
            first = first if float(first) >= low else np.nextafter(first, dtype.type(np.inf))
        if axis.periodic and not float(first) < high:
            raise ValueError(f"no {dtype} lies in the box from {low} to {high}")
        row[:DEEP_LOW] = (low, high, first, *span)
        row[[START, COUNT]] = start, count
        start += len(own)
    return np.concatenate([header.ravel(), *lists])


def owners_table(parts: DomainParts, dtype: Dtype) -> Table:
    """A grid's lists are its edges. A bisection has its tree in the first axis's place."""
    edges: list[Any] = [axis.edges for axis in parts.cuts]
    if parts.levels is None:
        return _header(parts, dtype, edges, list(map(len, edges)))
    lists = [np.ravel(parts.tree), *[()] * (len(edges) - 1)]
    return _header(parts, dtype, lists, [parts.size] * len(edges))


class Images(NamedTuple):
    """The table for finding ghosts, and its bins in the order of their ranks.

    In that order, `rows` has a row for each bin, with room for a count and then the bin's shift.
    `peers` has each rank, with the start and the stop of its rows.
    """

    table: Table
    order: NDArray[np.int64]
    rows: Table
    peers: list[tuple[int, int, int]]


def _grouped(rows: Sequence[Any]) -> Table:
    """Candidates in groups, for a kernel. An end that nothing may reach, even inf, becomes NaN."""
    table = np.array([*rows, *[(0, np.nan, np.nan)] * (-len(rows) % GROUP)])
    table[table == np.inf] = np.nan
    return table.reshape(-1, GROUP, 3).transpose(0, 2, 1).ravel()


def _widened(parts: DomainParts, reaches: Sequence[float], dtype: Dtype) -> list[float]:
    """The reaches with a margin, since adding a shift rounds and may bring an image nearer."""
    sizes = np.abs(
        np.hstack([parts.bounds, [axis.edges[:: len(axis.edges) - 1] for axis in parts.cuts]])
    )
    return list(reaches + 16 * float(np.finfo(dtype).eps) * (sizes.max(1) + reaches))


def _check_images(count: float) -> None:
    if count > MOST_IMAGES:
        raise ValueError(f"a reach may span {MOST_IMAGES:,} parts or their images at most")


def _images(
    parts: DomainParts, table: Table, wide: Sequence[float], ranks: NDArray[Any], shifts: Table
) -> Images:
    for n, (span, margin) in enumerate(zip(parts.own, wide, strict=True)):
        table[[n * AXIS_WORDS + DEEP_LOW, n * AXIS_WORDS + DEEP_HIGH]] = np.add(
            span, (margin, -margin)
        )
    order = np.argsort(ranks, kind="stable")
    peers, starts, counts = np.unique(ranks[order], return_index=True, return_counts=True)
    rows = np.column_stack([np.zeros(len(ranks)), shifts])[order]
    return Images(table, order, rows, np.column_stack([peers, starts, starts + counts]).tolist())


def images_by_axis(parts: DomainParts, reaches: Sequence[float], dtype: Dtype) -> Images:
    """For a grid. Each axis has its own candidates, and each combination of them is a bin."""
    cuts, wide = parts.cuts, _widened(parts, reaches, dtype)
    nears = list(map(Cuts.near, cuts, wide))
    _check_images(math.prod(map(len, nears)))
    rows = [
        [(wraps * axis.length, *np.add(axis.span(part), (-reach, reach))) for part, wraps in near]
        for axis, reach, near in zip(cuts, reaches, nears, strict=True)
    ]
    table = _header(parts, dtype, list(map(_grouped, rows)), list(map(len, rows)))
    for n, axis in enumerate(cuts):
        table[n * AXIS_WORDS + OWN] = nears[n].index((axis.place, 0))
    places = np.meshgrid(*([part for part, _ in near] for near in nears), indexing="ij")
    shifts = np.array(list(product(*([row[0] for row in own] for own in rows))))
    return _images(parts, table, wide, np.ravel_multi_index(places, parts.ranks).ravel(), shifts)


def images_by_box(parts: DomainParts, reaches: Sequence[float], dtype: Dtype, once: bool) -> Images:
    """For any parts. Each candidate is a part with a shift, and their ranks follow the lists.

    If particles go only `once` to each other rank, rounding must not keep any from going.
    """
    wide = _widened(parts, reaches, dtype)
    margins = np.outer(wide, (-1, 1))
    spans, lengths = parts.spans + margins, np.array([axis.length for axis in parts.cuts])
    periodic = [axis.periodic for axis in parts.cuts]
    # By how many lengths this part may be shifted, and still touch each of the others.
    gaps = spans - parts.own[:, ::-1]
    least = np.where(periodic, np.ceil(gaps[..., 0] / lengths), gaps[..., 0] > 0)
    most = np.where(periodic, np.floor(gaps[..., 1] / lengths), -1.0 * (gaps[..., 1] < 0))
    counts = np.maximum(most - least + 1, 0).prod(1)
    _check_images(counts.sum())
    found = [
        (rank, *wraps)
        for rank in np.flatnonzero(counts).tolist()
        for wraps in product(*map(range, map(int, least[rank]), map(int, most[rank] + 1)))
        if rank != parts.rank or (any(wraps) and not once)
    ]
    listed = np.array(found, np.int64).reshape(-1, 1 + len(lengths))
    ranks, shifts = listed[:, 0], listed[:, 1:] * lengths
    ends = (spans if once else parts.spans + np.outer(reaches, (-1, 1)))[ranks]
    lists = [
        _grouped(list(np.column_stack([shifts[:, n], ends[:, n]]))) for n in range(len(lengths))
    ]
    table = _header(parts, dtype, lists, [len(ranks)] * len(lists))
    table[OWN] = len(table)
    return _images(parts, np.concatenate([table, ranks, np.zeros(GROUP)]), wide, ranks, shifts)
