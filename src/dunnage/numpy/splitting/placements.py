"""Where an array's blocks lie. A block's owner is a part: one device of one rank."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...layout import Distribution
from ...routes import even_edges, least_halo
from ..forms import Form, Ints, memory_order

Box = tuple[range, ...]

# Stands for the owner of a small operand that is replicated on every part.
EVERY_PART = -1
_MOST_SPLIT_AXES = 4


class Parts(NamedTuple):
    """Every rank has the `devices`, as the user wrote them, with these `weights`.

    One extra part, numbered `script`, stands for the plain NumPy arrays on rank 0. So `script` is
    also the number of real parts.
    """

    ranks: int
    devices: str
    weights: tuple[float, ...]
    has_gpu: bool

    @property
    def script(self) -> int:
        return self.ranks * len(self.weights)

    def rank_of(self, part: int) -> int:
        return part // len(self.weights) % self.ranks

    def of_rank(self, rank: int) -> range:
        return range(rank * len(self.weights), (rank + 1) * len(self.weights))


class BlockPlacement(NamedTuple):
    """How a storage is split into blocks. The axes are in memory order.

    Each block has `margins` for ghosts on both sides. A `chosen` distribution was explicitly asked
    for, as by an FFT, so other arrays are redistributed to match it.
    """

    distribution: Distribution
    itemsize: int
    margins: Ints
    chosen: bool = False

    def frame(self, part: int) -> Box | None:
        """A part's block together with its margins."""
        box = box_of(self.distribution, part)
        if box is None:
            return None
        return tuple(range(b.start - m, b.stop + m) for b, m in zip(box, self.margins, strict=True))

    def nbytes(self, part: int) -> int:
        frame = self.frame(part)
        return 0 if frame is None else self.itemsize * math.prod(map(len, frame))


def placement_of(form: Form, distribution: Distribution, *, chosen: bool = False) -> BlockPlacement:
    """The placement of a new array. `distribution` has the array's axis order, not memory order."""
    order = memory_order(form.strides)
    return BlockPlacement(
        permuted(distribution, order), form.dtype.itemsize, (0,) * len(order), chosen
    )


def dense_strides(shape: Sequence[int], itemsize: int) -> Ints:
    return tuple(accumulate(reversed(shape), int.__mul__, initial=itemsize))[-2::-1]


@lru_cache(maxsize=4096)
def _interned(distribution: Distribution) -> Distribution:
    return distribution


def cut_at(shape: Ints, edges: Mapping[int, Sequence[int]], owners: Sequence[int]) -> Distribution:
    """`edges` has the cuts along each split axis.

    `owners` is in C order over those axes, as listed.
    """
    cuts = {axis: each for axis, each in edges.items() if len(each) > 2}
    run = range(owners[0], owners[0] + len(owners))
    owners = run if owners[-1] == run[-1] else tuple(owners)
    return _interned(Distribution.cut_at(shape, tuple(cuts), list(cuts.values()), owners))


def edges_of(distribution: Distribution) -> dict[int, Sequence[int]]:
    return dict(zip(distribution.axes, distribution.edges, strict=True))


def whole(shape: Ints, part: int = 0) -> Distribution:
    return cut_at(shape, {}, [part])


@lru_cache(maxsize=4096)
def permuted(distribution: Distribution, order: Ints) -> Distribution:
    """The distribution with its axes reordered, as by `transpose`."""
    edges = {order.index(axis): each for axis, each in edges_of(distribution).items()}
    return cut_at(tuple(distribution.shape[n] for n in order), edges, distribution.owners)


def picked(distribution: Distribution, places: dict[int, Any]) -> list[int]:
    """The owners of the blocks at the given grid positions along some axes."""
    owners = np.reshape(distribution.owners, distribution.grid)
    for at, axis in enumerate(distribution.axes):
        if axis in places:
            owners = owners.take(np.atleast_1d(places[axis]), at)
    return owners.ravel().tolist()  # type: ignore[no-any-return]


def filled(distribution: Distribution, axis: int) -> list[int]:
    """The grid positions along an axis at which the blocks are not empty."""
    edges = edges_of(distribution).get(axis, (0, 1))
    return np.flatnonzero(np.diff(edges)).tolist()


def counted(distribution: Distribution, axes: Sequence[int]) -> Distribution:
    """The distribution of an array that has one point for each non-empty block along these axes."""
    edges, shape = edges_of(distribution), list(distribution.shape)
    for axis in axes:
        steps = np.diff(edges.get(axis, (0, 1))) > 0
        edges[axis] = tuple(accumulate(steps.astype(int).tolist(), initial=0))
        shape[axis] = edges[axis][-1]
    return cut_at(tuple(shape), edges, distribution.owners)


@lru_cache(maxsize=1024)
def spread(shape: Ints, parts: Parts, axes: Ints | None = None) -> Distribution:
    """A distribution over all parts whose blocks have little surface. Only `axes` may be cut."""
    # Rounded, so that an array and its interior are cut alike.
    lengths = [2 ** round(math.log2(n or 1)) for n in shape]
    longest = sorted(range(len(shape)) if axes is None else axes, key=lambda n: -lengths[n])
    cut, count = sorted(n for n in longest[:_MOST_SPLIT_AXES] if shape[n] > 1), parts.script
    if not cut or 0 in shape:
        return whole(shape)
    if len(set(parts.weights)) > 1:
        ends = list(accumulate(parts.weights * parts.ranks, initial=0.0))
        edges = [round(shape[longest[0]] * end / ends[-1]) for end in ends]
        return cut_at(shape, {longest[0]: edges}, range(count))
    grid = least_halo(count, [lengths[n] for n in cut], [1] * len(cut), corners=False)
    edges_along = {n: even_edges(shape[n], ways) for n, ways in zip(cut, grid, strict=True)}
    return cut_at(shape, edges_along, range(count))


@lru_cache(maxsize=4096)
def box_of(distribution: Distribution, part: int) -> Box | None:
    numbers = distribution.numbers(part) if distribution.owners[0] != EVERY_PART else range(1)
    return distribution.box(numbers[0]) if numbers else None


@lru_cache(maxsize=256)
def bounds_of(distribution: Distribution) -> tuple[Any, Any, Any]:
    """All blocks' owners, and for each axis where they start and where they stop."""
    owners, places = np.array(distribution.owners), np.indices(distribution.grid)
    starts = np.zeros((len(distribution.shape), len(owners)), np.int64)
    stops = starts + np.array(distribution.shape, np.int64)[:, None]
    for (axis, edges), place in zip(edges_of(distribution).items(), places, strict=True):
        starts[axis], stops[axis] = (np.array(edges)[place.ravel() + end] for end in (0, 1))
    return owners, starts, stops
