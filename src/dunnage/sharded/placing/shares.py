"""Cutting axes into shares, over the devices of all ranks."""

import math
import pickle
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ...layout import Distribution
from ...packing import recall, remember
from ...routes import even_edges, squarest
from .device_lists import Tree, leaves
from .placement import Placement


def request_of(own: Placement) -> bytes:
    """What other ranks must know of a placement, as bytes, which are quick to send and compare."""
    return pickle.dumps((own.tree, own.weights, own.sizes))


def distribute(
    requests: Sequence[bytes], shape: tuple[int, ...], own: Placement
) -> tuple[Distribution, Placement]:
    """The distribution for all ranks' requests, and `own` with its grid and shares filled in."""
    key = (distribute, shape, own.axes, own.grid, *requests)
    result, weights, sizes = recall(key) or remember(
        key, _distribute(list(map(pickle.loads, requests)), shape, own.axes, own.grid)
    )
    return result, own._replace(grid=result.grid, weights=weights, sizes=sizes)


def _distribute(
    asked: list[Any], shape: tuple[int, ...], axes: tuple[int, ...], grid: Any
) -> tuple[Distribution, Any, Any]:
    lengths = [shape[axis] for axis in axes]
    trees, *shares = zip(*asked, strict=True)
    devices = [list(leaves(tree)) for tree in trees]
    counts, tree = list(map(len, devices)), tuple(branch for each in trees for branch in each)
    weights, sizes = (
        (_joined([each[0] for each in given], counts, name),)
        if len(axes) == 1
        else _same_on_all_ranks(given, name)
        for given, name in zip(shares, ("weights", "sizes"), strict=True)
    )
    said = [w if s is None else s for w, s in zip(weights, sizes, strict=True)]
    grid = fitting_grid(grid, sum(counts), [None if s is None else len(s) for s in said])
    edges = []
    for n, (axis, length) in enumerate(zip(axes, lengths, strict=True)):
        own = sizes[n]
        if own is not None and sum(own) != length:
            raise ValueError(f"sizes add up to {sum(own):,}, but axis {axis} has {length:,}")
        if own is None and (given := weights[n]) is not None:
            own = _by_weight(length, given)
        elif own is None and grid[n] == sum(counts):
            own = _by_tree(length, tree)
        elif own is None:
            along = marginals(list(leaf_weights(tree, Fraction(1))), grid)[n]
            even = len(set(along)) == 1
            own = (
                np.diff(even_edges(length, grid[n])).tolist() if even else _by_weight(length, along)
            )
        edges.append(tuple(accumulate(own, initial=0)))
    owners = tuple(rank for rank, count in enumerate(counts) for _ in range(count))
    names = tuple(name for theirs in devices for name in theirs)
    return Distribution.cut_at(shape, axes, edges, owners, names), weights, sizes


def fitting_grid(grid: Any, count: int, lengths: Sequence[int | None]) -> tuple[int, ...]:
    """The grid of `count` shards. `lengths` are those of the weights or sizes that were given."""
    if grid is None:
        free, known = lengths.count(None), math.prod(n for n in lengths if n is not None)
        rest = iter(squarest(max(count // max(known, 1), 1), free) if free else ())
        grid = tuple(next(rest) if n is None else n for n in lengths)
    if math.prod(grid) != count:
        raise ValueError(f"a grid of {grid} has {math.prod(grid)} shards, but there are {count}")
    if any(n not in (None, size) for n, size in zip(lengths, grid, strict=True)):
        raise ValueError(f"the weights or sizes have {tuple(lengths)} entries, but grid is {grid}")
    return tuple(grid)


def marginals(values: Sequence[Any], grid: tuple[int, ...]) -> list[list[Any]]:
    """From a value for each shard, the sums at each place along each axis."""
    table = np.array(values, object).reshape(grid)
    return [
        np.moveaxis(table, n, 0).reshape(size, -1).sum(1).tolist() for n, size in enumerate(grid)
    ]


def leaf_weights(tree: Tree, share: Fraction) -> Iterator[Fraction]:
    weights = [Fraction(1) if weight is None else weight for _, weight in tree]
    for (content, _), weight in zip(tree, weights, strict=True):
        own = share * weight / (sum(weights) or 1)
        yield from [own] if isinstance(content, str) else leaf_weights(content, own)


def _same_on_all_ranks(given: Sequence[Any], name: str) -> Any:
    if len(set(given)) > 1:
        raise ValueError(f"with several split axes, all ranks must give the same {name}")
    return given[0]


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
        shares = [stop - start for start, stop in pairwise(even_edges(length, len(tree)))]
    else:
        shares = _by_weight(length, [Fraction(1) if w is None else w for _, w in tree])
    return [
        size
        for (content, _), share in zip(tree, shares, strict=True)
        for size in ([share] if isinstance(content, str) else _by_tree(share, content))
    ]
