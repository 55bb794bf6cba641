"""Cutting an axis into shares, over the devices of all ranks."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ..comm import Group
from ..layout import integer, real
from .spelling import Tree, leaves


class Wish(NamedTuple):
    """What one rank asks for."""

    tree: Tree
    weights: tuple[Fraction, ...] | None = None
    sizes: tuple[int, ...] | None = None

    @classmethod
    def checked(cls, tree: Tree, weights: Any, sizes: Any) -> "Wish":
        if weights is not None and sizes is not None:
            raise ValueError("give weights or sizes, not both")
        if weights is not None:
            weights = tuple(map(_weight, _listed(weights, "weights")))
        if sizes is not None:
            sizes = tuple(integer(size, "each of sizes", 0) for size in _listed(sizes, "sizes"))
        return cls(tree, weights, sizes)

    def for_another_axis(self) -> "Wish":
        if self.sizes is None:
            return self
        return Wish(self.tree, tuple(map(Fraction, self.sizes)) if any(self.sizes) else None)


class Split(NamedTuple):
    """Shard n has [edges[n], edges[n + 1]) along `axis`, on devices[n] of the rank owners[n]."""

    axis: int
    edges: tuple[int, ...]
    owners: tuple[int, ...]
    devices: tuple[str, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in pairwise(self.edges))

    def numbers(self, rank: int) -> range:
        """The shards of one rank."""
        first = self.owners.index(rank)
        return range(first, first + self.owners.count(rank))


def _listed(values: Any, name: str) -> list[Any]:
    if not isinstance(values, (list, tuple, range, np.ndarray)) or not np.iterable(values):
        raise TypeError(f"{name} must be a flat list with one entry for each shard, not {values!r}")
    return list(values)


def _weight(value: Any) -> Fraction:
    return Fraction(real(value, "each of weights", 0))


def split(group: Group, length: int, axis: int, wish: Wish) -> tuple[Split, Wish]:
    """The split that all ranks' wishes make, and this rank's wish with the others' entries."""
    result, weights, sizes = _split(tuple(group.gather(wish)), length, axis)
    return result, Wish(wish.tree, weights, sizes)


@lru_cache(maxsize=32)
def _split(wishes: tuple[Wish, ...], length: int, axis: int) -> tuple[Split, Any, Any]:
    devices = [list(leaves(theirs.tree)) for theirs in wishes]
    counts = list(map(len, devices))
    weights = _joined([theirs.weights for theirs in wishes], counts, "weights")
    sizes = _joined([theirs.sizes for theirs in wishes], counts, "sizes")
    if sizes is not None:
        if sum(sizes) != length:
            raise ValueError(f"sizes add up to {sum(sizes):,}, but axis {axis} has {length:,}")
        shares = list(sizes)
    elif weights is not None:
        shares = _by_weight(length, weights)
    else:
        shares = _by_tree(length, tuple(branch for theirs in wishes for branch in theirs.tree))
    owners = tuple(rank for rank, count in enumerate(counts) for _ in range(count))
    names = tuple(name for theirs in devices for name in theirs)
    edges = tuple(accumulate(shares, initial=0))
    return Split(axis, edges, owners, names), weights, sizes


def _joined(given: list[Any], counts: list[int], name: str) -> tuple[Any, ...] | None:
    """One entry for each shard, whether the ranks name their own shards' or everyone's."""
    if all(theirs is None for theirs in given):
        return None
    if None in given:
        raise ValueError(f"rank {given.index(None)} gives no {name}, though another rank does")
    lengths = list(map(len, given))
    if lengths == counts:
        return tuple(entry for theirs in given for entry in theirs)
    if len(given) == 1:
        raise ValueError(f"{name} has {lengths[0]} entries, but there are {counts[0]} shard(s)")
    if set(lengths) != {sum(counts)}:
        raise ValueError(
            f"{name} has {lengths} entries on the ranks, which hold {counts} shards; each rank "
            f"gives those of its own shards, or each gives all {sum(counts)}"
        )
    if len(set(given)) > 1:
        raise ValueError(f"the ranks give {name} for all shards, but not the same ones")
    return tuple(given[0])


def _by_weight(length: int, weights: Sequence[Fraction]) -> list[int]:
    total = sum(weights)
    if not total:
        raise ValueError("the weights add up to 0; at least one must be positive")
    edges = [round(length * part / total) for part in accumulate(weights, initial=Fraction(0))]
    return [stop - start for start, stop in pairwise(edges)]


def _by_tree(length: int, tree: Tree) -> list[int]:
    if all(weight is None for _, weight in tree):
        shares = [length // len(tree) + (n < length % len(tree)) for n in range(len(tree))]
    else:
        shares = _by_weight(length, [Fraction(1) if w is None else w for _, w in tree])
    return [
        size
        for (content, _), share in zip(tree, shares, strict=True)
        for size in ([share] if isinstance(content, str) else _by_tree(share, content))
    ]
