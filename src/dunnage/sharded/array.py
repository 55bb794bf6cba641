"""The ShardedArray."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NoReturn, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..kernel import GATHERS, counters
from ..layout import integer
from ..memory import (
    Array,
    ArrayT,
    DeviceArray,
    Dtype,
    Index,
    empty_for,
    parse_device,
)
from ..routes import Width
from .arguments import Devices, Shares, Sliced
from .constructors import Constructors
from .copying.keys import parse_key
from .copying.values import as_array, checked_out
from .mapping import run_at_once
from .placing.placement import Placement
from .placing.shares import marginals
from .shards import address_table
from .stores import npy, storing
from .writes import write

T = TypeVar("T")


class ShardedArray(Constructors):
    """One array, split along some axes over devices and ranks. Make one with a class method.

    With a communicator, everything but the attributes, `locate` and `table` is collective.
    """

    # NumPy would gather the whole array for arithmetic, without being asked to.
    __array_ufunc__ = None

    def __init__(self) -> None:
        raise TypeError(
            "a ShardedArray comes from ShardedArray.from_array, from_shards, empty, zeros or load"
        )

    def __getitem__(self, key: Index) -> Any:
        """A NumPy copy of what the key selects, on every rank. Each rank may have its own key.

        Raises:
            IndexError: on every rank, for a key that NumPy would refuse, or several index arrays.

        >>> dn.ShardedArray.from_array(np.arange(6), "cpu,sim:0")[::2].tolist()
        [0, 2, 4]
        """
        with self._storage.group:
            storage = self._storage
            with storage.group.together():
                self._storage.check_open()
                parsed = parse_key(key, self.shape, storage.distribution.axes)
                out = np.empty(parsed.shape, self.dtype)
            storage.read(parsed, out)
            return out[()] if parsed.scalar else out

    def __setitem__(self, key: Index, value: Array | ArrayLike | ShardedArray) -> None:
        """Assign as NumPy does. `b[...] = a` copies a ShardedArray that is split in any way."""
        with self._storage.group:
            write(self._storage, key, value._storage if isinstance(value, ShardedArray) else value)

    def _refuse(self, *other: object) -> NoReturn:
        raise TypeError("a ShardedArray has no comparisons and no truth; gather it, or use map")

    __eq__ = __ne__ = __bool__ = _refuse
    __hash__ = object.__hash__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a ShardedArray becomes a NumPy array only as a copy")
        return np.asarray(
            as_array(self.gather(), None if dtype is None else np.dtype(dtype)), dtype
        )

    @overload
    def gather(
        self, device: Literal["cpu", "pinned"] = ..., *, root: None = ..., out: None = ...
    ) -> NDArray[Any]: ...
    @overload
    def gather(self, device: str = ..., *, root: None = ..., out: ArrayT) -> ArrayT: ...
    @overload
    def gather(
        self, device: str = ..., *, root: int | None = ..., out: Array | None = ...
    ) -> Any: ...
    def gather(
        self, device: str = "cpu", *, root: int | None = None, out: Array | None = None
    ) -> Any:
        """The whole array, new on `device` or in `out`. With `root`, other ranks get None.

        Collective. `out` has the whole shape, and may lie on any device.

        >>> dn.ShardedArray.from_array(np.arange(3), "cpu,sim:0").gather(root=0).tolist()
        [0, 1, 2]
        """
        with self._storage.group:
            storage = self._storage
            with storage.group.together() as agreed:
                self._storage.check_open()
                if root is not None and not 0 <= integer(root, "root") < storage.group.size:
                    raise ValueError(f"root {root} is not one of the {storage.group.size} rank(s)")
                parse_device(device)
                wanted, target = root in (None, storage.group.rank), None
                if wanted:
                    out = empty_for(self.shape, self.dtype, device) if out is None else out
                    target = checked_out(out, self.shape, self.dtype)
                agreed["root"] = root
            storage.read(storage.whole() if wanted else None, target)
            counters[GATHERS] += 1
            return out if wanted else None

    def reshard(
        self,
        devices: Devices | None = None,
        axis: int | Sequence[int] | None = None,
        weights: Shares | None = None,
        sizes: Shares | None = None,
        *,
        halo: Width | None = None,
        periodic: bool | Sequence[bool] | None = None,
        grid: int | Sequence[int] | None = None,
    ) -> Self:
        """A new array of the same values. What is not given stays as it is here.

        It has the arguments and errors of `empty`. New devices with no weights get even shares.

        >>> dn.ShardedArray.zeros((4, 6), devices="cpu,cpu").reshard(axis=1).sizes
        (3, 3)
        """
        storage, changes = self._storage, (devices, axis, weights, sizes, halo, periodic, grid)

        def ask() -> tuple[tuple[int, ...], Dtype, Placement]:
            storage.check_open()
            return storage.shape, storage.dtype, self._placement.changed(storage.shape, *changes)

        with storage.group as group:
            other, meeting = self._new(group, ask, apart=True)
            with other._filling():
                other._storage.fill_from(storage, meeting)
            return other

    def map(self, function: Callable[..., T], *others: ShardedArray) -> list[T]:
        """`function(shard, *other_shards)` for all of this process's shards at once.

        Args:
            function: runs on a thread for each shard, with that shard's GPU current.
            others: arrays of the same devices and sizes.

        Raises:
            ValueError: if they are split otherwise.

        >>> dn.ShardedArray.zeros(5, devices="cpu,cpu").map(lambda shard: len(shard.array))
        [3, 2]
        """
        storage = self._storage
        with storage.group.together():
            self._storage.check_open()
            for other in others:
                if not isinstance(other, ShardedArray):
                    raise TypeError(f"map takes ShardedArrays, not {type(other).__name__}")
                other._storage.check_open()
                if any(
                    getattr(other._storage.distribution, n) != getattr(storage.distribution, n)
                    for n in ("blocks", "devices")
                ):
                    raise ValueError(
                        f"map needs arrays with the same devices and sizes, but has {self} and "
                        f"{other}; reshard one with the other's sizes"
                    )
            rows = zip(storage.shards, *(other._storage.shards for other in others), strict=True)
            tasks = [partial(function, *row) for row in rows]
            outcomes = run_at_once(
                tasks, [shard.device for shard in storage.shards], impatient=True
            )
        speeds = [
            math.prod(map(len, storage.distribution.ranges(number))) / max(seconds, 1e-9) or None
            for number, (_, seconds) in zip(storage.numbers, outcomes, strict=True)
        ]
        self._speeds = self._speeds.after(function, speeds)
        return [result for result, _ in outcomes]

    def balanced(self) -> Self:
        """A new array, with shares in proportion to the speeds that `map` has lately measured.

        Raises:
            ValueError: if `map` has not been called on this array.

        >>> a = dn.ShardedArray.zeros(100, devices="cpu,cpu")
        >>> totals = a.map(lambda shard: shard.array.sum())
        >>> sum(a.balanced().sizes)
        100
        """
        with self._storage.group as group:
            with group.together():
                own = self._speeds.usual(len(self.shards))
            speeds = [speed for theirs in group.gather(own) for speed in theirs]
            if not any(speeds) and all(self.shape[axis] for axis in self._placement.axes):
                raise ValueError("no speeds have been measured; call map on this array first")
            # A shard that has always been empty has no speed, so it counts as the slowest.
            slowest = min(filter(None, speeds), default=1.0)
            weights = marginals([speed or slowest for speed in speeds], self.grid)
            other = self.reshard(weights=self._placement.shown(tuple(weights)))
            other._speeds = self._speeds
            return other

    def table(self, device: str) -> DeviceArray:
        """A row of int64 for each shard, on a GPU: its starts and stops, address, and strides.

        Raises:
            ValueError: with several ranks, or if that GPU cannot address a shard.

        >>> dn.ShardedArray.zeros(4, devices="sim:0,pinned").table("sim:0").shape
        (2, 4)
        """
        storage, gpu = self._storage, parse_device(device).gpu
        storage.check_open()
        if gpu is None:
            raise ValueError(f"the table is for a GPU's kernels, and {device!r} is no GPU")
        if storage.group.size > 1:
            raise ValueError("a GPU cannot address the shards of other ranks")
        table = address_table(storage.shards, self.ndim, device, gpu)
        storage.told.add(gpu)
        return table

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .npy file, of exactly that name. It replaces an old one whole or not at all.

        Raises:
            OSError: on every rank, if it cannot be written. All ranks must see the same folder.

        >>> dn.ShardedArray.from_array(np.arange(3), "cpu,cpu").save("a.npy")
        >>> np.load("a.npy").tolist()
        [0, 1, 2]
        """
        with self._storage.group:
            npy.save(self._storage, path)

    def store(self, target: Sliced | None) -> None:
        """Write the values into an array of this shape, by slice assignment, in bounded slabs.

        Ranks that have opened one file share the writing. A target in a rank's own memory, or a
        file of its own, gets the whole array.

        Args:
            target: h5py's or zarr's array, or any other. If it is None on some ranks, the first
                rank that has one writes all, which suits an HDF5 file that is not opened for MPI.

        Raises:
            TypeError, ValueError: on every rank, if the target is of another shape.

        >>> dn.ShardedArray.zeros(2).store(target := np.ones(2))
        >>> target.tolist()
        [0.0, 0.0]
        """
        with self._storage.group:
            storing.store(self._storage, target)

    def close(self) -> None:
        """Free the shards."""
        self._close(True)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ShardedArray cannot be pickled or copied; use save() or reshard()")
