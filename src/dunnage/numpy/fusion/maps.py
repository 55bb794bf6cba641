"""Index maps: which element of one statement is needed at each index of another."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..forms import ORIGIN, Ints, array_at

_MOST_OVERLAP_WORK = 10_000


class Line(NamedTuple):
    """start + step * i, where i is the index along `axis`. If `axis` is -1, it is just `start`.

    Each of the `jumps` is a pair (at, by), which adds `by` wherever i >= at.
    """

    axis: int
    start: int
    step: int = 0
    jumps: tuple[tuple[int, int], ...] = ()

    def at(self, index: int) -> int:
        return self.start + self.step * index + sum(by for at, by in self.jumps if index >= at)


Map = tuple[Line, ...]


class StorageView(NamedTuple):
    """Elements of a base. Along an axis of one element, the stride is 0."""

    base: int
    offset: int
    shape: Ints
    strides: Ints
    code: str


class Access(NamedTuple):
    """The byte offset in a base for each index of a loop.

    A jump (axis, at, by) adds `by` bytes wherever the index along that axis is `at` or more.
    """

    base: int
    offset: int
    strides: Ints
    code: str
    jumps: tuple[tuple[int, int, int], ...] = ()


def item_size(code: str) -> int:
    return int(code[1:])


@lru_cache(maxsize=256)
def identity(shape: Ints) -> Map:
    return tuple(Line(axis, 0, 1) if n > 1 else Line(-1, 0) for axis, n in enumerate(shape))


def rolled(shape: Ints, shifts: Ints) -> Map:
    return tuple(
        line._replace(start=-shift % n, jumps=((shift % n, -n),)) if shift % n else line
        for line, n, shift in zip(identity(shape), shape, shifts, strict=True)
    )


@lru_cache(maxsize=4096)
def composed(first: Map, then: Map, shape: Ints) -> Map:
    """The map that applies `first` and then `then`.

    `shape` bounds the indices that `first` takes.
    """
    return tuple(line if line.axis < 0 else _after(first[line.axis], line, shape) for line in then)


def _after(first: Line, then: Line, shape: Ints) -> Line:
    start, step = then.at(first.start), first.step * then.step
    if first.axis < 0:
        return Line(-1, start)
    places = {at for at, _ in first.jumps}
    for low, high in pairwise([0, *sorted(places), shape[first.axis]]) if then.jumps else ():
        for at, _ in then.jumps:
            gap = at - first.at(low)
            crossing = low + (-(-gap // first.step) if first.step > 0 else gap // first.step + 1)
            places |= {crossing} if low < crossing < high else set()
    sizes = (
        (at, then.at(first.at(at)) - then.at(first.at(at - 1)) - step) for at in sorted(places)
    )
    return Line(first.axis, start, step, tuple(jump for jump in sizes if jump[1]))


def access_of(view: StorageView, map: Map, axes: int) -> Access:
    offset, strides, jumps = view.offset, [0] * axes, list[tuple[int, int, int]]()
    for stride, (axis, start, step, own) in zip(view.strides, map, strict=True):
        offset += stride * start
        if axis >= 0 and stride:
            strides[axis] += stride * step
            jumps += [(axis, at, by * stride) for at, by in own]
    return Access(view.base, offset, tuple(strides), view.code, tuple(sorted(jumps)))


def cut(view: StorageView, box: Sequence[range]) -> StorageView:
    offset = view.offset + sum(span.start * s for span, s in zip(box, view.strides, strict=True))
    strides = tuple(s * (len(span) > 1) for span, s in zip(box, view.strides, strict=True))
    return StorageView(view.base, offset, tuple(map(len, box)), strides, view.code)


def located(part: StorageView, whole: StorageView) -> Map | None:
    """The map from `part`'s indices to the same elements in `whole`. None if it is not simple."""
    if part.code != whole.code:
        return None
    return _located(
        part.offset - whole.offset, part.shape, part.strides, whole.shape, whole.strides
    )


@lru_cache(maxsize=4096)
def _located(rest: int, shape: Ints, strides: Ints, sizes: Ints, steps: Ints) -> Map | None:
    axes = sorted((n for n, size in enumerate(sizes) if size > 1), key=lambda n: -abs(steps[n]))
    rest -= sum(min(steps[n], 0) * (sizes[n] - 1) for n in axes)
    lines = [Line(-1, 0)] * len(sizes)
    for n in axes:
        index, rest = divmod(rest, abs(steps[n]))
        if not 0 <= index < sizes[n]:
            return None
        lines[n] = Line(-1, index if steps[n] > 0 else sizes[n] - 1 - index)
    for axis, stride in enumerate(strides):
        for n in axes if stride else ():
            step, start = stride // steps[n], lines[n].start
            fits = not stride % steps[n] and 0 <= start + step * (shape[axis] - 1) < sizes[n]
            if fits and lines[n].axis < 0:
                lines[n] = Line(axis, start, step)
                break
        else:
            if stride:
                return None
    return None if rest else tuple(lines)


def overlap(a: StorageView, b: StorageView) -> bool:
    """Whether two views of one base may share a byte."""
    return _overlap(a.offset - b.offset, a[2:], b[2:])


@lru_cache(maxsize=8192)
def _overlap(distance: int, a: tuple[Ints, Ints, str], b: tuple[Ints, Ints, str]) -> bool:
    first, second = (
        array_at(ORIGIN + offset, shape, strides, np.dtype(code), False)
        for offset, (shape, strides, code) in ((distance, a), (0, b))
    )
    return bool(np.may_share_memory(first, second, _MOST_OVERLAP_WORK))  # type: ignore[arg-type]
