"""Products. The larger operand stays in place, and each part gets what it needs of the other."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ....layout import Distribution
from ...forms import Ints, dense_form
from ...ranks.blocks import new_split, on_blocks, split_as
from ...splitting import counted, cut_at, edges_of

# As in `einsum`: a label for each axis of the operands and of the result.
Labels = Sequence[Hashable]


def labels_of(function: Any, first: int, second: int, text: str = "") -> tuple[Labels, ...] | None:
    """The labels for operands with `first` and `second` axes. None for an unsupported `einsum`."""
    if function is np.einsum:
        operands, arrow, result = text.replace(" ", "").partition("->")
        a, _, b = operands.partition(",")
        result = result if arrow else "".join(sorted(set(a) ^ set(b)))
        plain = all(len(set(each)) == len(each) for each in (a, b)) and (a + b).isalpha()
        return (a, b, result) if plain and (len(a), len(b)) == (first, second) else None
    if function is np.matmul:
        batches = [list(range(2 - count, 0)) for count in (first, second)]
        rows, columns = ["row"] * (first > 1), ["column"] * (second > 1)
        result_ = [*max(batches, key=len), *rows, *columns]
        return [*batches[0], *rows, "sum"], [*batches[1], "sum", *columns], result_
    own, other = list(range(first - 1)), list(range(first, first + second - 1))
    at = max(0, second - 2) if function is np.dot else second - 1
    return [*own, "sum"], [*other[:at], "sum", *other[at:]], own + other


def _cut_like(larger: Distribution, own: Labels, labels: Labels, shape: Ints) -> Distribution:
    """A distribution like `larger`, whose labels are `own`, for an array with these `labels`.

    For each split axis that the array lacks, it gains a leading axis with one point per block.
    """
    edges = edges_of(larger)
    has = [
        n
        for n in larger.axes
        if own[n] in labels and shape[labels.index(own[n])] == larger.shape[n]
    ]
    lacking = [n for n in larger.axes if n not in has]
    blocks = counted(larger, lacking)
    cuts = {
        len(lacking) + labels.index(own[n]) if n in has else lacking.index(n): edges_of(blocks)[n]
        for n in edges
    }
    return cut_at((*(blocks.shape[n] for n in lacking), *shape), cuts, larger.owners)


def _multiply(box: Any, out: Any, *rest: Any) -> None:
    larger, smaller, ndim, swapped, function, before = rest
    pair = larger, smaller[(*[0] * (smaller.ndim - ndim), ...)]
    out[...] = function(*before, *(pair[::-1] if swapped else pair))


def product(function: Any, a: Any, b: Any, labels: Sequence[Labels], *before: Any) -> Any:
    """function(*before, a, b), for split arrays that are not empty. None if their shapes clash."""
    lengths: dict[Hashable, int] = {}
    for label, length in zip((*labels[0], *labels[1]), a.shape + b.shape, strict=True):
        old = lengths.setdefault(label, length)
        if old != length and (label not in labels[2] or 1 not in (old, length)):
            return None
        lengths[label] = max(old, length)
    dtype = function(*before, a._form.miniature(), b._form.miniature()).dtype
    shape, swapped = tuple(lengths[label] for label in labels[2]), b.size > a.size
    (a, own), (b, other) = [(a, labels[0]), (b, labels[1])][:: -1 if swapped else 1]
    larger = split_as(a)
    if any(a.shape[n] < lengths[own[n]] for n in larger.distribution.axes):
        larger = split_as(a, a._storage.tape.usual_distribution(a.shape))
    needed = _cut_like(larger.distribution, own, other, b.shape)
    smaller = split_as(np.broadcast_to(b, needed.shape), needed)  # type: ignore[arg-type]
    distribution = _cut_like(larger.distribution, own, labels[2], shape)
    partial = tuple(range(len(distribution.shape) - len(shape)))
    # In float16, each part's partial sum would be rounded.
    wide = np.dtype(np.float32) if partial and dtype == np.float16 else dtype
    if wide != dtype:
        return product(
            function, *[x.astype(wide) for x in ((b, a) if swapped else (a, b))], labels, *before
        ).astype(dtype)
    result = new_split(a._storage.tape, dense_form(distribution.shape, dtype), distribution)
    on_blocks(_multiply, [result, larger, smaller], b.ndim, swapped, function, before, written=1)
    return (
        result.array.sum(partial, dtype) if partial else result.array if shape else result.array[()]
    )
