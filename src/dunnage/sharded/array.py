"""The ShardedArray."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..comm import Comm
from ..files import map_array
from ..layout import integer, value_type
from ..memory import DeviceArray, Dtype, checked_shape, empty_for, from_stored, parse_device, public
from ..packing import clear
from ..routes import Halo, as_flag, block_halo, low_and_high
from . import storing
from .keys import parse_key
from .mapping import run_at_once
from .moving import copy_within
from .shards import Shard, address_table
from .shares import Wish, split
from .speeds import Speeds
from .spelling import device_tree
from .spread import Ranks, Spread
from .values import Assigned, as_array, checked_out

_SHOWN_SHARDS = 8


class ShardedArray:
    """One array, split along one axis over devices and ranks. Make one with a class method.

    With a communicator, everything but the attributes is collective.
    """

    __module__ = "dunnage"
    # NumPy would gather the whole array for arithmetic, without being asked to.
    __array_ufunc__ = None

    _spread: Spread
    _wish: Wish
    _periodic: bool
    _halo: Halo | None
    _closed: bool
    _speeds: Speeds

    def __init__(self) -> None:
        raise TypeError("a ShardedArray comes from ShardedArray.from_array, empty, zeros or load")

    @classmethod
    def empty(
        cls,
        shape: int | Iterable[int],
        dtype: DTypeLike = float,
        devices: Any = None,
        axis: int = 0,
        weights: Any = None,
        sizes: Any = None,
        halo: Any = 0,
        periodic: bool = False,
        comm: Comm = None,
    ) -> Self:
        """An array whose values are not set."""
        with Ranks.of(comm) as ranks:
            with ranks.group.together():
                shape, dtype = checked_shape(shape, dtype)
                wish = Wish.checked(device_tree(devices), weights, sizes)
            return cls._new(ranks, shape, dtype, wish, axis, halo, periodic)

    @classmethod
    def zeros(
        cls,
        shape: int | Iterable[int],
        dtype: DTypeLike = float,
        devices: Any = None,
        axis: int = 0,
        weights: Any = None,
        sizes: Any = None,
        halo: Any = 0,
        periodic: bool = False,
        comm: Comm = None,
    ) -> Self:
        """An array of zeros."""
        self = cls.empty(shape, dtype, devices, axis, weights, sizes, halo, periodic, comm)
        with self._filling(), self._spread.group.together():
            for shard in self.shards:
                clear(shard.array)
        return self

    @classmethod
    def from_array(
        cls,
        x: Any,
        devices: Any = None,
        axis: int = 0,
        weights: Any = None,
        sizes: Any = None,
        halo: Any = 0,
        periodic: bool = False,
        comm: Comm = None,
    ) -> Self:
        """A copy of `x`. Every rank passes the whole of it, and reads only its own part."""
        comm = Ranks.of(comm)
        with comm.group.together():
            if isinstance(x, ShardedArray):
                raise TypeError("x is a ShardedArray already; its reshard() makes another")
            if x is None:
                raise TypeError("x is None, but every rank must pass the whole array")
            x = as_array(x)
        self = cls.empty(x.shape, x.dtype, devices, axis, weights, sizes, halo, periodic, comm)
        with self._filling(), self._spread.group.together():
            self._spread.write_own(x)
        return self

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        devices: Any = None,
        axis: int = 0,
        weights: Any = None,
        sizes: Any = None,
        halo: Any = 0,
        periodic: bool = False,
        comm: Comm = None,
    ) -> Self:
        """The array in a .npy file, of which each rank reads its own part."""
        with Ranks.of(comm) as ranks:
            with ranks.group.together():
                x = map_array(Path(path))
            ranks.group.agree(path=os.fsdecode(path))
            x = x.view(from_stored(x.dtype))
            return cls.from_array(x, devices, axis, weights, sizes, halo, periodic, ranks)

    @classmethod
    def _new(
        cls,
        ranks: Ranks,
        shape: tuple[int, ...],
        dtype: Dtype,
        wish: Wish,
        axis: int,
        halo: Any,
        periodic: bool,
    ) -> Self:
        group = ranks.group
        with group.together() as agreed:
            if not -len(shape) <= integer(axis, "axis") < len(shape):
                raise ValueError(f"an array of shape {shape} has no axis {axis} to be split along")
            axis, halo = int(axis) % len(shape), low_and_high(halo)
            periodic = as_flag(periodic, "periodic")
            agreed.update(shape=shape, dtype=dtype, axis=axis, halo=halo, periodic=periodic)
        self = object.__new__(cls)
        cut, self._wish = split(group, shape[axis], axis, wish)
        self._periodic, self._closed, self._halo = periodic, False, None
        if any(halo):
            self._halo = block_halo(group, cut.edges, cut.owners, halo, periodic)
        self._spread = Spread(ranks, shape, dtype, cut, halo)
        self._speeds = Speeds()
        return self

    @contextmanager
    def _filling(self) -> Iterator[None]:
        try:
            with self._spread.group:
                yield
                self.exchange_halos()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def _shared(self) -> Spread:
        """`_live`, at the start of a collective call."""
        with self._spread.group.together():
            return self._live()

    def _live(self) -> Spread:
        if self._closed:
            raise ValueError("this ShardedArray has been closed")
        for gpu in self._spread.told:
            # A kernel that has the table may be using any shard, on any stream.
            gpu.synchronize(None)
        return self._spread

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spread.shape

    @property
    def dtype(self) -> Dtype:
        return self._spread.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def axis(self) -> int:
        """The split axis."""
        return self._spread.split.axis

    @property
    def sizes(self) -> tuple[int, ...]:
        """The length of each shard along the split axis, on all ranks."""
        return self._spread.split.sizes

    @property
    @public
    def shards(self) -> list[Shard]:
        """This process's shards."""
        return list(self._live().shards)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        with self._spread.group:
            spread = self._spread
            with spread.group.together():
                self._live()
                parsed = parse_key(key, self.shape, self.axis)
                out = np.empty(parsed.shape, self.dtype)
            spread.read(parsed, out)
            return out[()] if parsed.scalar else out

    def __setitem__(self, key: Any, value: Any) -> None:
        with self._spread.group:
            spread, sharded = self._spread, isinstance(value, ShardedArray)
            with spread.group.together() as agreed:
                self._live()
                if sharded:
                    self._check_copy(value, key)
                else:
                    parsed = parse_key(key, self.shape, self.axis)
                    parsed.check_no_repeats(self.axis)
                    assigned = Assigned(value, parsed, self.dtype, spread.group.size)
                    pairs = spread.own_pairs(parsed, assigned.part)
                if spread.group.size > 1:
                    source = (value._spread.split, value is self) if sharded else parsed.digest()
                    agreed["the index written, or the array assigned,"] = source
            if not sharded:
                with spread.group.together():
                    copy_within(pairs, spread.group.rank)
            elif value is not self:
                spread.fill_from(value._spread)

    def _check_copy(self, other: "ShardedArray", key: Any) -> None:
        whole = self._spread.whole
        if key is not ... and parse_key(key, self.shape, self.axis).digest() != whole().digest():
            raise IndexError(
                "assigning a ShardedArray to part of another is not supported; a[...] = b is, "
                "and a[key] = b[...] gathers b first"
            )
        if other._spread.group.fault is not None:
            raise ValueError("a call on the array assigned was interrupted or timed out")
        if other._live().ranks.slabs is not self._spread.ranks.slabs:
            raise ValueError("the two arrays belong to different communicators")
        if other.shape != self.shape:
            raise ValueError(f"cannot copy shape {other.shape} to shape {self.shape}")
        if value_type(other.dtype) != value_type(self.dtype):
            raise TypeError(f"cannot copy {other.dtype} to {self.dtype}: shards are never cast")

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

    def gather(self, device: str = "cpu", *, root: int | None = None, out: Any = None) -> Any:
        """The whole array, new on `device` or in `out`. With `root`, other ranks get None."""
        with self._spread.group:
            spread = self._spread
            with spread.group.together() as agreed:
                self._live()
                if root is not None and not 0 <= integer(root, "root") < spread.group.size:
                    raise ValueError(f"root {root} is not one of the {spread.group.size} rank(s)")
                parse_device(device)
                wanted, target = root in (None, spread.group.rank), None
                if wanted:
                    out = empty_for(self.shape, self.dtype, device) if out is None else out
                    target = checked_out(out, self.shape, self.dtype)
                agreed["root"] = root
            spread.read(spread.whole() if wanted else None, target)
            return out if wanted else None

    def reshard(
        self,
        devices: Any = None,
        axis: int | None = None,
        weights: Any = None,
        sizes: Any = None,
        *,
        halo: Any = None,
        periodic: bool | None = None,
    ) -> Self:
        """A new array of the same values. What is not given stays as it is here."""
        with self._spread.group:
            spread = self._spread
            with spread.group.together():
                self._live()
                axis = self.axis if axis is None else integer(axis, "axis")
                wish = (
                    self._wish if axis % self.ndim == self.axis else self._wish.for_another_axis()
                )
                if not (devices is None and weights is None and sizes is None):
                    tree = wish.tree if devices is None else device_tree(devices)
                    wish = Wish.checked(tree, weights, sizes)
            halo = spread.halo if halo is None else halo
            periodic = self._periodic if periodic is None else periodic
            with Ranks(spread.group.child("ShardedArray"), spread.ranks.slabs) as ranks:
                other = self._new(ranks, self.shape, self.dtype, wish, axis, halo, periodic)
                with other._filling():
                    other._spread.fill_from(spread)
            return other

    def exchange_halos(self) -> None:
        """Fill each shard's halo from the owners. Beyond a non-periodic edge it is left alone."""
        with self._spread.group:
            spread = self._live()
            if self._halo is not None:
                self._halo.exchange(*[shard.padded for shard in spread.shards], axis=self.axis)

    def map(self, function: Callable[..., Any], *others: "ShardedArray") -> list[Any]:
        """`function(shard, *other_shards)` for all of this process's shards at once."""
        spread = self._spread
        with spread.group.together():
            self._live()
            for other in others:
                if not isinstance(other, ShardedArray):
                    raise TypeError(f"map takes ShardedArrays, not {type(other).__name__}")
                if other._live().split[1:] != spread.split[1:]:
                    raise ValueError(
                        f"map needs arrays with the same devices and sizes, but has {self} and "
                        f"{other}; reshard one with the other's sizes"
                    )
            rows = zip(spread.shards, *(other._spread.shards for other in others), strict=True)
            tasks = [partial(function, *row) for row in rows]
            outcomes = run_at_once(tasks, [shard.device for shard in spread.shards], impatient=True)
        speeds = [
            (shard.stop - shard.start) / max(seconds, 1e-9) or None
            for shard, (_, seconds) in zip(spread.shards, outcomes, strict=True)
        ]
        self._speeds = self._speeds.after(function, speeds)
        return [result for result, _ in outcomes]

    def balanced(self) -> Self:
        """A new array, with shares in proportion to the speeds that `map` has lately measured."""
        with self._spread.group:
            own = self._speeds.usual(len(self._spread.shards))
            speeds = [speed for theirs in self._shared().group.gather(own) for speed in theirs]
            if not any(speeds) and self.shape[self.axis]:
                raise ValueError("no speeds have been measured; call map on this array first")
            # A shard that has always been empty gets its chance.
            slowest = min(filter(None, speeds), default=1.0)
            other = self.reshard(weights=[speed or slowest for speed in speeds])
            other._speeds = self._speeds
            return other

    def table(self, device: str) -> DeviceArray:
        """A row of int64 for each shard, on a GPU: start, stop, address, and strides in bytes."""
        spread, gpu = self._live(), parse_device(device).gpu
        if gpu is None:
            raise ValueError(f"the table is for a GPU's kernels, and {device!r} is no GPU")
        if spread.group.size > 1:
            raise ValueError("a GPU cannot address the shards of other ranks")
        table = address_table(spread.shards, self.ndim, device, gpu)
        spread.told.add(gpu)
        return table

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .npy file, of exactly that name. It replaces an old one whole or not at all."""
        with self._spread.group:
            storing.save(self._shared(), path)

    def close(self) -> None:
        """Free the shards."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._closed:
            try:
                self._live()
                if self._halo is not None:
                    self._halo.__exit__(kind, error, traceback)
            finally:
                self._closed, self._halo = True, None
                self._spread.free()

    def __repr__(self) -> str:
        _, edges, owners, devices = self._spread.split
        places = [
            f"{edges[n]}:{edges[n + 1]} on {device}" + f" of rank {owners[n]}" * (owners[-1] > 0)
            for n, device in enumerate(devices)
        ]
        if len(places) > _SHOWN_SHARDS:
            places[_SHOWN_SHARDS - 2 : -1] = [f"{len(places) - _SHOWN_SHARDS + 1} more"]
        where = "closed" if self._closed else ", ".join(places)
        return f"ShardedArray(shape={self.shape}, dtype={self.dtype}, axis={self.axis}: {where})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ShardedArray cannot be pickled or copied; use save() or reshard()")
