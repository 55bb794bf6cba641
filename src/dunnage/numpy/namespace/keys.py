"""What a key with masks and index arrays selects."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from ..forms import form_like
from ..recording.arrays import ndarray
from ..recording.transfers import uploaded
from .conversions import asarray
from .shapes import moved_to

_INTEGERS = frozenset((int, *(np.dtype(char).type for char in "bBhHiIlLqQ")))
BASIC = _INTEGERS | {slice, type(None), type(...)}


def is_mask(part: Any) -> bool:
    return type(part) is ndarray and part.dtype.kind == "b"


def _axes(array: ndarray, parts: list[Any]) -> list[range]:
    """The axes of the array that each part of the key indexes."""
    counts = [p.ndim if is_mask(p) else int(p is not None and p is not ...) for p in parts]
    left, axes = array.ndim - sum(counts), [range(0)]
    for part, count in zip(parts, counts, strict=True):
        axes.append(range(axes[-1].stop, axes[-1].stop + (max(left, 0) if part is ... else count)))
    return axes[1:]


def parts_of(array: ndarray, key: Any) -> list[Any] | None:
    """A key's parts, with its index arrays as ours.

    None for a wrong or unusual key, which is left to NumPy.
    """
    parts = []
    for given in key if type(key) is tuple else (key,):
        if type(part := given) not in BASIC:
            part = (
                asarray(part) if type(part) in (ndarray, np.ndarray, list, tuple, range) else None
            )
            if type(part) is ndarray and not part.size and type(given) in (list, tuple, range):
                part = part.astype(np.intp)
            if type(part) is not ndarray or part.dtype.kind not in "biu":
                return None
            if not part.ndim and part.dtype.kind != "b":
                part = operator.index(part)
            elif not part.ndim:
                return None
        parts.append(part)
    for part, axes in zip(parts, _axes(array, parts), strict=True):
        shape = array.shape[axes.start : axes.stop]
        if axes.stop > array.ndim or (is_mask(part) and part.shape != shape):
            return None
    return parts if sum(part is ... for part in parts) < 2 else None


def within_bounds(array: ndarray, parts: list[Any]) -> bool:
    for part, axes in zip(parts, _axes(array, parts), strict=True):
        if type(part) in _INTEGERS or (type(part) is ndarray and part.size and not is_mask(part)):
            low, high = (part.min(), part.max()) if type(part) is ndarray else (part, part)
            if int(low) < -array.shape[axes.start] or int(high) >= array.shape[axes.start]:
                return False
    return True


def sole_mask(parts: list[Any]) -> Any:
    """The mask, if the key has nothing else."""
    rest = all(part is ... or (type(part) is slice and part == slice(None)) for part in parts[1:])
    return parts[0] if parts and is_mask(parts[0]) and rest else None


class KeySelection(NamedTuple):
    """An array and a key. The `view` has the axes that `indices` index, then the sliced ones.

    In the result, `before` of the sliced axes come ahead of the index arrays' axes.
    """

    view: Any
    indices: list[Any]
    before: int

    @classmethod
    def of(cls, array: Any, parts: list[Any]) -> "KeySelection":
        key, indices, axes, numbers, at = list[Any](), [], list[int](), [], 0
        for number, (part, own) in enumerate(zip(parts, _axes(array, parts), strict=True)):
            if type(part) is ndarray or type(part) in _INTEGERS:
                indices.append(part)
                numbers.append(number)
                axes += range(at, at + len(own))
                key += [slice(None)] * len(own)
            else:
                key.append(part)
            at += len(own) + (part is None)
        view = array[tuple(key)]
        view = view.transpose(*axes, *(axis for axis in range(view.ndim) if axis not in axes))
        # The index arrays' axes come first, unless those arrays stand side by side.
        return cls(view, indices, axes[0] if numbers[-1] - numbers[0] < len(numbers) else 0)

    @property
    def indexed(self) -> int:
        return sum(index.ndim if is_mask(index) else 1 for index in self.indices)

    @property
    def rest(self) -> tuple[int, ...]:
        return self.view.shape[self.indexed :]  # type: ignore[no-any-return]

    @property
    def most(self) -> int:
        """A rough upper bound on the number of positions that the indices select."""
        lists = [index.shape for index in self.indices if np.ndim(index) and not is_mask(index)]
        try:
            count = math.prod(np.broadcast_shapes(*lists))
        except ValueError:
            count = 0
        return max([count, *(index.size for index in self.indices if is_mask(index))])

    def offsets(self, tape: Any, *, of_rows: bool = False) -> Any:
        """The byte offsets from the view's start, of all selected elements or of each row's first.

        None for a wrong key.
        """
        view, listed = self.view, list[Any]()
        if not within_bounds(view, self.indices):
            return None
        for index in self.indices:
            listed += index.nonzero() if is_mask(index) else [index]
        try:
            np.broadcast_shapes(*map(np.shape, listed))
        except ValueError:
            return None
        total: Any = uploaded(np.zeros(1, np.int64), tape, as_operand=True)
        for index, length, stride in zip(listed, view.shape, view.strides, strict=False):
            index = index.astype(np.int64, copy=False) if type(index) is ndarray else int(index)
            total = total + (index + (index < 0) * length) * stride
        for axis in () if of_rows else range(len(listed), view.ndim):
            total = total[..., None] + np.arange(view.shape[axis]) * view.strides[axis]
        return moved_to(total, tape)

    def _order(self, ndim: int) -> list[int]:
        first = ndim - len(self.rest)
        return [
            *range(first, first + self.before),
            *range(first),
            *range(first + self.before, ndim),
        ]

    def result(self, values: Any) -> Any:
        """Put values that have the index arrays' axes first into the result's axis order."""
        return values.transpose(self._order(values.ndim)) if self.before else values

    def fitted(self, value: Any, shape: tuple[int, ...]) -> Any:
        """A value to be written, with the index arrays' axes first. None if it does not fit."""
        order = self._order(len(shape))
        value = broadcast(value, tuple(shape[axis] for axis in order))
        return value if value is None else value.transpose(np.argsort(order).tolist())


def broadcast(value: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast a value as an assignment does. None if it does not fit."""
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0, ...]
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        return None


def in_writing_order(array: ndarray, parts: list[Any], value: Any) -> tuple[list[Any], Any]:
    """The same assignment, transposed so that C order is the order in which NumPy would write.

    That decides which value wins at a repeated index. When the key selects single elements, NumPy
    follows the memory order of the index arrays and the values.
    """
    lists = [part for part in parts if type(part) is ndarray]
    if any(map(is_mask, lists)) or all(part.ndim < 2 for part in lists):
        return parts, value
    selection = KeySelection.of(array, parts)
    try:
        shape = np.broadcast_shapes(*(part.shape for part in lists))
    except ValueError:
        return parts, value
    ones = (1,) * len(selection.rest)
    if selection.rest != ones or (spread := selection.fitted(value, shape + ones)) is None:
        return parts, value
    spread = spread[(..., *[0] * len(ones))]
    views: list[Any] = [np.broadcast_to(x, shape) for x in (*lists, spread)]
    operands = [(view._form or form_like(view._plain)).miniature() for view in views]
    strides = (
        np.nditer([*operands, None], ["zerosize_ok"], op_dtypes=[None] * len(operands) + ["u1"])
        .operands[-1]
        .strides
    )
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    parts = [np.broadcast_to(x, shape).transpose(order) if type(x) is ndarray else x for x in parts]
    return parts, selection.result(spread.transpose(order)[(..., *[None] * len(ones))])
