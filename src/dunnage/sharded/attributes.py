"""The attributes of a ShardedArray, which need no communication."""

import math
import operator
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..memory import Dtype, public
from .placing.placement import Placement
from .shards import Shard, spelled
from .storage import ShardStorage

_SHOWN_SHARDS = 8


class Attributes:
    _storage: ShardStorage
    _placement: Placement

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis of the whole array."""
        return self._storage.shape

    @property
    def dtype(self) -> Dtype:
        """The type of its values."""
        return self._storage.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its values take."""
        return self.size * self.dtype.itemsize

    @property
    def axis(self) -> Any:
        """The split axis, or a tuple of them if that was given."""
        return self._placement.shown(self._storage.distribution.axes)

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of shards along each split axis. They are numbered row-major."""
        return self._storage.distribution.grid

    @property
    def sizes(self) -> Any:
        """The shards' lengths along the split axis, on all ranks. With several, those of each."""
        return self._placement.shown(self._storage.distribution.sizes)

    @property
    @public
    def shards(self) -> list[Shard]:
        """This process's shards."""
        self._storage.check_open()
        return list(self._storage.shards)

    def locate(self, index: int | Sequence[int]) -> tuple[int, tuple[int, ...]]:
        """The shard that holds an element, counted over all ranks, and the element's index there.

        Raises:
            IndexError: unless `index` has an integer within range for each axis.

        >>> ShardedArray.zeros((4, 6), devices=["cpu"] * 4, axis=(0, 1)).locate((3, 1))
        (2, (1, 1))
        """
        given: Any = index if np.iterable(index) else [index]
        try:
            local = list(map(operator.index, given))
        except TypeError:
            local = []
        if len(local) != self.ndim:
            raise IndexError(f"locate takes an integer for each of {self.ndim} axes, not {index!r}")
        for axis, size in enumerate(self.shape):
            if not -size <= local[axis] < size:
                raise IndexError(
                    f"index {local[axis]} is out of range for axis {axis}, of size {size}"
                )
            local[axis] %= size
        number, split = 0, self._storage.distribution
        for axis, edges in zip(split.axes, split.edges, strict=True):
            at = bisect_right(edges, local[axis]) - 1
            number, local[axis] = number * (len(edges) - 1) + at, local[axis] - edges[at]
        return number, tuple(local)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        split = self._storage.distribution
        places = [
            f"{spelled(split.ranges(n), self._placement.several)} on {device}"
            + f" of rank {split.owners[n]}" * (split.owners[-1] > 0)
            for n, device in enumerate(split.devices)
        ]
        if len(places) > _SHOWN_SHARDS:
            places[_SHOWN_SHARDS - 2 : -1] = [f"{len(places) - _SHOWN_SHARDS + 1} more"]
        where = "closed" if self._storage.closed else ", ".join(places)
        return f"ShardedArray(shape={self.shape}, dtype={self.dtype}, axis={self.axis}: {where})"
