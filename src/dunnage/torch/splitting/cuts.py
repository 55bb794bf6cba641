"""How a tensor is cut among the ranks. There is one cut for each axis of their grid."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ...routes import even_edges, least_halo

Ints = tuple[int, ...]


class NoRuleError(Exception):
    """No rule handles these arguments, so the operation must gather them."""


class Cut(NamedTuple):
    """Along `dim`, place p of the grid has the points whose index modulo `period` is in spans[p].

    The period is the dimension's length, unless a reshape has merged it with an outer one. With a
    period of 1, one place holds everything. In a cut that describes what the ranks want, spans may
    overlap or reach beyond the tensor. With no `dim`, every place wants everything.
    """

    dim: Any
    period: int
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def at(cls, dim: int, edges: Sequence[int]) -> "Cut":
        return cls(dim, edges[-1], tuple(pairwise(edges)))

    @property
    def edges(self) -> Ints:
        return (*(start for start, _ in self.spans), self.period)

    def dropped(self) -> "Cut":
        return everywhere(len(self.spans))

    def has_one_owner(self) -> bool:
        return (0, self.period) in self.spans

    def of_one_owner(self, dim: int, index: int = 0) -> "Cut":
        """A cut of period 1 along `dim`, which gives everything to the owner of `index`."""
        return Cut.at(dim, [int(edge > index % self.period) for edge in self.edges])


Cuts = tuple[Cut, ...]


def everywhere(count: int) -> Cut:
    return Cut(None, 1, ((0, 1),) * count)


def own_spans(cuts: Cuts, rank: int) -> list[tuple[int, int]]:
    """The ranks fill the grid row by row."""
    spans = []
    for cut in reversed(cuts):
        rank, place = divmod(rank, len(cut.spans))
        spans.append(cut.spans[place])
    return spans[::-1]


def local_shape(shape: Sequence[int], cuts: Cuts, rank: int) -> Ints:
    sizes, periods = list(shape), [1] * len(shape)
    for cut, (start, stop) in zip(cuts, own_spans(cuts, rank), strict=True):
        if cut.dim is not None:
            sizes[cut.dim] *= stop - start
            periods[cut.dim] *= cut.period
    return tuple(size // period for size, period in zip(sizes, periods, strict=True))


def even_cuts(
    shape: Sequence[int], dims: Sequence[int], grid: Sequence[int], old: Cuts = ()
) -> Cuts:
    """Even cuts. They keep each period of an `old` cut whole, so one exchange leads to them."""
    cuts = []
    for dim, count in zip(dims, grid, strict=True):
        turn = max((c.period for c in old if c.dim == dim and c.period < shape[dim]), default=1)
        cuts.append(Cut.at(dim, [edge * turn for edge in even_edges(shape[dim] // turn, count)]))
    return tuple(cuts)


def cut_alike(shape: Sequence[int], cuts: Cuts) -> Cuts:
    """Even blocks of another shape, with as many along each dimension."""
    grid: dict[Any, int] = {}
    for cut in cuts:
        grid[cut.dim] = grid.get(cut.dim, 1) * len(cut.spans)
    return even_cuts(shape, list(grid), list(grid.values()))


def best_grid(shape: Sequence[int], dims: Sequence[int], ranks: int) -> Ints:
    return least_halo(ranks, [shape[dim] for dim in dims], [1] * len(dims), corners=False)


def recut(shape: Sequence[int], allowed: Collection[int], ranks: int, first: Cuts = ()) -> Cuts:
    """Even cuts along some of the allowed dimensions, preferably those that `first` cuts."""
    long = sorted((dim for dim in allowed if shape[dim] > 1), key=lambda dim: -shape[dim])
    before = [dim for dim in long if dim in [cut.dim for cut in first]]
    if not long:
        raise NoRuleError
    for dims in (before, long[:1], long[:3]):
        if math.prod(shape[dim] for dim in dims) >= 2 * ranks:
            break
    return even_cuts(shape, dims := sorted(dims), best_grid(shape, dims, ranks), first)


def are_simple(shape: Sequence[int], cuts: Cuts) -> bool:
    """Whether each rank has one box."""
    dims = [cut.dim for cut in cuts]
    return len(set(dims)) == len(dims) and all(c.period == shape[c.dim] for c in cuts)


def simple_cuts(shape: Sequence[int], cuts: Cuts, allowed: Collection[int], ranks: int) -> Cuts:
    """Cuts that give each rank one box and cut only allowed dimensions: `cuts`, if they do."""
    fine = cuts and are_simple(shape, cuts) and all(cut.dim in allowed for cut in cuts)
    return cuts if fine else recut(shape, allowed, ranks, cuts)


def memory_order(strides: Sequence[int]) -> Ints:
    """The dimensions, from the slowest to the fastest."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Ints:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)
