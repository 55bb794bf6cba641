"""Global indices, read as NumPy reads them."""

import hashlib
import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...layout import Integers, integers
from ...packing import on_host


def as_slice(points: range) -> slice:
    if not points:
        return slice(0, 0)
    return slice(points.start, points.stop if points.stop >= 0 else None, points.step)


class Key(NamedTuple):
    """A parsed index: the points chosen along each axis. Their counts are the "plain shape".

    `shape` is that of NumPy's result, which drops, adds and reorders axes. `order` lists the plain
    axes as they come in that result.
    """

    points: tuple[range | Integers, ...]
    shape: tuple[int, ...]
    order: tuple[int, ...]
    scalar: bool = False

    @classmethod
    def box(cls, points: Sequence[range]) -> "Key":
        return cls(tuple(points), tuple(map(len, points)), tuple(range(len(points))))

    def plain(self, array: NDArray[Any]) -> NDArray[Any]:
        """View an array of `shape` in the plain shape."""
        counts = [len(self.points[axis]) for axis in self.order]
        return array.reshape(counts, copy=False).transpose(np.argsort(self.order))

    def is_box(self) -> bool:
        return all(isinstance(points, range) for points in self.points)

    def digest(self) -> object:
        """Something small that two ranks can compare."""
        listed = (
            p if isinstance(p, range) else hashlib.sha256(p.data).hexdigest()[:32]
            for p in self.points
        )
        return (*listed, self.shape, self.order)

    def shares(self, axis: int, edges: Sequence[int]) -> Iterator[tuple[int, Any, Any]]:
        """For each shard that is touched: its number, the points in it, and their places here."""
        points = self.points[axis]
        if isinstance(points, range):
            low, high = sorted((points[0], points[-1])) if points else (0, -1)
            for number in range(bisect_right(edges, low) - 1, bisect_right(edges, high)):
                start, stop = edges[number : number + 2]
                step, ends = (
                    points.step,
                    (start, stop) if points.step > 0 else (stop - 1, start - 1),
                )
                first, last = (len(range(points.start, end, step)) for end in ends)
                if inside := points[first:last]:
                    local = range(inside.start - start, inside.stop - start, step)
                    yield number, local, range(first, first + len(inside))
            return
        owners = np.searchsorted(edges, points, side="right") - 1
        # NumPy sorts narrow integers in linear time.
        order = np.argsort(owners.astype(np.min_scalar_type(len(edges))), kind="stable")
        counts = np.bincount(owners)
        for number, end in enumerate(np.cumsum(counts).tolist()):
            if counts[number]:
                places = order[end - counts[number] : end]
                yield number, points[places] - edges[number], places

    def check_no_repeats(self) -> None:
        for points in (points for points in self.points if not isinstance(points, range)):
            ordered = np.sort(points)
            if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
                raise ValueError(f"index {repeats[0]} is repeated, so it cannot be written through")


def parse_key(key: Any, shape: tuple[int, ...], split_axes: tuple[int, ...]) -> Key:
    parts = [_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    used = sum(part is not None and part is not Ellipsis for part in parts)
    if used > len(shape):
        raise IndexError(f"too many indices: the array has {len(shape)} axes, and {used} are given")
    if sum(part is Ellipsis for part in parts) > 1:
        raise IndexError("an index can have only one Ellipsis")
    if sum(isinstance(part, np.ndarray) for part in parts) > 1 and len(split_axes) > 1:
        raise IndexError("only one index array or mask is supported; index the result again")
    scalar = len(parts) == len(shape) and all(isinstance(part, int) for part in parts)
    # Beside an index array, NumPy counts integers as arrays too. Unless all stand together,
    # their axes come first.
    advanced = [n for n, part in enumerate(parts) if isinstance(part, (int, np.ndarray))]
    apart = bool(advanced) and advanced[-1] - advanced[0] >= len(advanced)
    at = next((n for n, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[at : at + 1] = [slice(None)] * (len(shape) - used)

    points: list[range | Integers] = []
    sizes: list[int] = []
    order = list(range(len(shape)))
    for part in parts:
        axis = len(points)
        if part is None:
            sizes.append(1)
        elif isinstance(part, slice):
            chosen = range(*part.indices(shape[axis]))
            points.append(
                chosen if len(chosen) > 1 else range(chosen.start, chosen.start + len(chosen))
            )
            sizes.append(len(chosen))
        elif isinstance(part, int):
            _check_range(part, part, shape[axis], axis)
            points.append(range(part % shape[axis], part % shape[axis] + 1))
        else:
            index = _index(part, shape[axis], axis, split_axes)
            points.append(index.ravel())
            sizes = [*index.shape, *sizes] if apart else [*sizes, *index.shape]
            if apart:
                order.insert(0, order.pop(axis))
    return Key(tuple(points), tuple(sizes), tuple(order), scalar)


def _part(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    part = on_host(part)
    if isinstance(part, (np.ndarray, list, tuple, range)):
        array = part if isinstance(part, np.ndarray) else np.asarray(part)
        if array.dtype == bool and not isinstance(array, np.ma.MaskedArray):
            if array.ndim != 1:
                raise IndexError(
                    f"a mask of {array.ndim} axes is not supported; a ShardedArray takes a mask "
                    "of one, on its split axis"
                )
            return array
        try:
            array = integers(part, "an index", IndexError)
        except TypeError as error:
            raise IndexError(str(error)) from None
        return array if array.ndim else int(array)
    if hasattr(part, "__index__") and not isinstance(part, (bool, np.bool_)):
        return operator.index(part)
    raise IndexError(
        f"{part!r:.80} is not supported as an index; a ShardedArray takes integers, slices, "
        "Ellipsis, None, and an index array or a mask on its split axis"
    )


def _check_range(low: int, high: int, length: int, axis: int) -> None:
    if low < -length or high >= length:
        bad = high if high >= length else low
        raise IndexError(f"index {bad} is out of range for axis {axis}, of size {length}")


def _index(part: NDArray[Any], length: int, axis: int, split_axes: tuple[int, ...]) -> Integers:
    if axis not in split_axes:
        named = " or ".join(map(str, split_axes))
        raise IndexError(
            f"an index array or a mask is supported only on the split axis, {named}, and "
            f"this one is on axis {axis}; index the result, or reshard first"
        )
    if part.dtype == bool:
        if len(part) != length:
            raise IndexError(f"the mask has {len(part):,} entries, but axis {axis} has {length:,}")
        return np.flatnonzero(part)
    if part.size:
        _check_range(int(part.min()), int(part.max()), length, axis)
    index = part.astype(np.int64, order="C")
    index[index < 0] += length
    return index
