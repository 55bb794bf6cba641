"""Work along one axis: scans, and FFTs and sorts on pencils, in which that axis is not split."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....layout import Distribution
from ...forms import Form, Ints, enlarged
from ...ranks.blocks import Split, distribution_of, new_split, on_blocks, split_as
from ...recording.arrays import ndarray
from ...splitting import counted, cut_at, edges_of, spread

# Slabs take fewer exchanges than pencils, so they may be this much larger than a fair share.
_UNEVENNESS = 1.3


def _like(array: ndarray, dtype: Any, shape: Ints) -> Form:
    return enlarged(np.empty_like(array._form.miniature(), dtype), shape)


def resized(distribution: Distribution, shape: Ints) -> Distribution:
    """The same cuts for another shape, which differs only along axes that are not split."""
    return cut_at(shape, edges_of(distribution), distribution.owners)


def _is_whole(distribution: Distribution | None, axis: int) -> bool:
    return distribution is not None and axis not in distribution.axes


def _pencils(
    array: ndarray, axis: int, later: Sequence[int] = (), *, chosen: bool = False
) -> Split:
    """The array, distributed so that `axis` is not split, nor if possible the `later` axes."""
    if _is_whole(distribution := distribution_of(array), axis):
        return split_as(array, distribution)
    parts, shape = array._storage.tape.parts, array.shape
    others = [n for n in range(len(shape)) if n != axis and n not in later]
    others += (n for n in reversed(later) if n != axis)
    fair = math.prod(shape) * max(parts.weights) / parts.ranks
    for count in range(len(others) + 1):
        distribution = spread(shape, parts, tuple(others[:count]))
        if distribution.largest <= _UNEVENNESS * fair:
            break
    return split_as(array, distribution, chosen=chosen)


def can_have_whole(array: ndarray, axis: int) -> bool:
    """Whether the axis can be left unsplit without gathering the whole array onto one part."""
    return array.size > array.shape[axis] or _is_whole(distribution_of(array), axis)


def _in_place(box: Any, block: Any, function: Any, n: int, axis: int, norm: Any) -> None:
    _into(box, block, block, function, n, axis, norm)


def _into(box: Any, out: Any, block: Any, function: Any, n: int, axis: int, norm: Any) -> None:
    # NumPy's `hfft` ignores its `out`.
    out[...] = function(block, n, axis, norm, out=out)


def transformed(array: Any, steps: list[tuple[Any, Any, int]], norm: Any) -> Any:
    """Each step is one of NumPy's FFTs along one axis, its `n`, and that axis.

    Neighbouring steps with the same function may be done in any order.
    """
    given = array._storage
    while steps:
        same = next((n for n, step in enumerate(steps) if step[0] is not steps[0][0]), len(steps))
        distribution = distribution_of(array)
        ready = (n for n in range(same) if _is_whole(distribution, steps[n][2]))
        function, n, axis = steps.pop(next(ready, 0))
        sample = function(np.empty((0, array.shape[axis]), array.dtype), n, -1, norm)
        shape = (*array.shape[:axis], sample.shape[1], *array.shape[axis + 1 :])
        source = _pencils(array, axis, [step[2] for step in steps], chosen=True)
        array, arguments = source.array, (function, n, axis, norm)
        if array._storage is not given and (shape, sample.dtype) == (array.shape, array.dtype):
            on_blocks(_in_place, [source], *arguments, written=1)
            continue
        form, distribution = _like(array, sample.dtype, shape), resized(source.distribution, shape)
        result = new_split(array._storage.tape, form, distribution, chosen=bool(distribution.axes))
        on_blocks(_into, [result, source], *arguments, written=1)
        array = result.array
    return array


def _assigned(box: Any, out: Any, *rest: Any) -> None:
    *blocks, function, arguments, options = rest
    out[...] = function(*blocks, *arguments, **options)


def mapped(
    function: Callable[..., Any],
    sources: Sequence[Split],
    form: Form,
    *arguments: Any,
    **options: Any,
) -> Any:
    """A new array whose blocks are function(*blocks, ...). It is distributed like the sources."""
    tape, distribution = sources[0].array._storage.tape, sources[0].distribution
    result = new_split(tape, form, resized(distribution, form.shape))
    on_blocks(_assigned, [result, *sources], function, arguments, options, written=1)
    return result.array


def sorted_along(function: Any, array: ndarray, axis: int, **options: Any) -> Any:
    """`sort` or `argsort`."""
    form = enlarged(function(array._form.miniature(), axis, **options), array.shape)
    return mapped(function, [_pencils(array, axis)], form, axis, **options)


def _scan(box: Any, out: Any, totals: Any, block: Any, ufunc: Any, axis: int) -> None:
    ufunc.accumulate(block, axis, out.dtype, out)
    totals[...] = out[(*[slice(None)] * axis, slice(-1, None))]


def _carry(box: Any, out: Any, before: Any, ufunc: Any, axis: int) -> None:
    if box[axis].start:
        ufunc(before, out, out=out)


def scanned(ufunc: np.ufunc, array: ndarray, axis: int, dtype: Any) -> Any:
    """Each part scans its block, and then takes in the totals of the blocks before it."""
    tape, source = array._storage.tape, split_as(array)
    sample = ufunc.accumulate(array._form.miniature(), axis, dtype)
    result = new_split(tape, enlarged(sample, array.shape), source.distribution)
    blocks = counted(source.distribution, [axis])
    totals = new_split(tape, enlarged(sample, blocks.shape), blocks)
    on_blocks(_scan, [result, totals, source], ufunc, axis, written=2)
    if blocks.shape[axis] > 1:
        others = tuple(n for n in range(array.ndim) if n != axis)
        lines = split_as(totals.array, spread(blocks.shape, tape.parts, others))
        running = mapped(_accumulated, [lines], totals.array._form, ufunc, axis)
        before = split_as(np.roll(running, 1, axis), blocks)
        on_blocks(_carry, [result, before], ufunc, axis, written=1)
    return result.array


def _accumulated(block: Any, ufunc: np.ufunc, axis: int) -> Any:
    return ufunc.accumulate(block, axis, block.dtype)
