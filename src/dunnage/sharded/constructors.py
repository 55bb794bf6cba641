"""Making a ShardedArray, filling its halos, and freeing it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from ..comm import Comm, Group, Meeting, meet
from ..files import map_array
from ..layout import Distribution
from ..memory import (
    Array,
    DeviceError,
    Dtype,
    DtypeLike,
    checked_shape,
    from_stored,
    part_of,
    pass_interrupt,
)
from ..packing import fill_zeros
from ..routes import Closing, Width
from .arguments import Devices, Shares, Sliced
from .attributes import Attributes
from .copying.checksums import check_same
from .copying.values import as_array
from .placing.adopting import adopted
from .placing.placement import Placement
from .placing.shares import distribute, request_of
from .placing.speeds import Speeds
from .shards import Shard, adopted_shard, free_shard, new_shard, owned_values, places_of
from .storage import ShardStorage
from .stores import sliced


@part_of("ShardedArray")
class Constructors(Attributes, Closing):
    _speeds = Speeds()

    @classmethod
    def empty(
        cls,
        shape: int | Iterable[int],
        dtype: DtypeLike = float,
        devices: Devices | None = None,
        axis: int | Sequence[int] = 0,
        weights: Shares | None = None,
        sizes: Shares | None = None,
        halo: Width = 0,
        periodic: bool | Sequence[bool] = False,
        comm: Comm = None,
        *,
        grid: int | Sequence[int] | None = None,
    ) -> Self:
        """An array whose values are not set.

        Args:
            shape, dtype: those of the whole array.
            devices: this rank's, as a list or as text such as "cpu=1,cuda:0=3".
            axis: the axis to split, or a tuple of them.
            weights, sizes: the shards' proportions, or their exact lengths. By default they are
                even.
            halo: the layers, or a (low, high) pair, that `Shard.padded` has along a split axis.
            periodic: whether those go round the ends.
            comm: an mpi4py communicator, a process group, or None for one process.
            grid: with several axes, the number of shards along each.

        Raises:
            TypeError, ValueError: on every rank, for a bad argument on any.

        >>> dn.ShardedArray.empty((8, 3), "f4", ["cpu", "sim:0"], weights=[1, 3]).sizes
        (2, 6)
        """
        asked = (devices, axis, weights, sizes, halo, periodic, grid)
        return cls._new(comm, partial(_checked, shape, dtype, *asked))[0]

    @classmethod
    def zeros(
        cls,
        shape: int | Iterable[int],
        dtype: DtypeLike = float,
        devices: Devices | None = None,
        axis: int | Sequence[int] = 0,
        weights: Shares | None = None,
        sizes: Shares | None = None,
        halo: Width = 0,
        periodic: bool | Sequence[bool] = False,
        comm: Comm = None,
        *,
        grid: int | Sequence[int] | None = None,
    ) -> Self:
        """An array of zeros.

        It has the arguments and errors of `empty`.

        >>> dn.ShardedArray.zeros(3, int, "cpu,cpu").gather().tolist()
        [0, 0, 0]
        """
        asked = (devices, axis, weights, sizes, halo, periodic, grid)
        return cls._new(comm, partial(_checked, shape, dtype, *asked), zeros=True)[0]

    @classmethod
    def from_array(
        cls,
        x: Array | Sliced | ArrayLike,
        devices: Devices | None = None,
        axis: int | Sequence[int] = 0,
        weights: Shares | None = None,
        sizes: Shares | None = None,
        halo: Width = 0,
        periodic: bool | Sequence[bool] = False,
        comm: Comm = None,
        *,
        grid: int | Sequence[int] | None = None,
    ) -> Self:
        """A copy of `x`. Every rank passes the whole of it, and keeps its own part.

        `x` is an array of any library, or anything with a shape, a dtype and slicing, such as
        h5py's and zarr's arrays. Those are read in bounded slabs. An array in memory must be the
        same on all ranks, which is checked.

        The other arguments, and the errors, are those of `empty`.

        >>> dn.ShardedArray.from_array(np.arange(4), "cpu,cpu").shards[1].array.tolist()
        [2, 3]
        """
        with meet(comm, "ShardedArray.from_array") as meeting:
            if isinstance(x, Constructors):
                raise TypeError("x is a ShardedArray already; its reshard() makes another")
            if x is None:
                raise TypeError("x is None, but every rank must pass the whole array")
            x = np.asarray(x) if meeting.group.size > 1 and sliced.is_in_memory(x) else x
            in_parts = sliced.is_sliced(x)
            whole: Any = x if in_parts else as_array(x)
            dtype = sliced.slice_type(x) if in_parts else whole.dtype
        group = comm if isinstance(comm, Group) else meeting.open()
        check_same(group, None if in_parts else whole, "x")
        asked = (devices, axis, weights, sizes, halo, periodic, grid)
        self = cls._new(group, partial(_checked, whole.shape, dtype, *asked))[0]
        with self._filling():
            (sliced.read_own if in_parts else ShardStorage.write_own)(self._storage, whole)
        return self

    @classmethod
    def from_shards(
        cls,
        arrays: Array | Sequence[Array],
        axis: int | Sequence[int] = 0,
        grid: int | Sequence[int] | None = None,
        comm: Comm = None,
    ) -> Self:
        """Your own arrays as one, with no copy. Closing it leaves them alone.

        Args:
            arrays: this rank's shard, or a list of them, of any library, device and strides.
            axis: the split axis, or a tuple of them.
            grid: the number of shards along each, which go row-major and in rank order.
            comm: an mpi4py communicator, a torch.distributed process group, or None.

        Raises:
            TypeError, ValueError: on every rank, if the shards differ in type or do not fit.

        >>> ShardedArray.from_shards([np.zeros((2, 3)), np.ones((1, 3))])[:, 0].tolist()
        [0.0, 0.0, 1.0]
        """
        meeting = meet(comm, "ShardedArray.from_shards")
        given, dtype, placement, whole = adopted(meeting, arrays, axis, grid)
        with (group := meeting.open()).abandoning():
            places = places_of(whole, group.rank, placement.several)
            shards, views = zip(*map(adopted_shard, places, given), strict=True)
            return cls._of(ShardStorage(group, dtype, whole, list(shards), views), placement)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        devices: Devices | None = None,
        axis: int | Sequence[int] = 0,
        weights: Shares | None = None,
        sizes: Shares | None = None,
        halo: Width = 0,
        periodic: bool | Sequence[bool] = False,
        comm: Comm = None,
        *,
        grid: int | Sequence[int] | None = None,
    ) -> Self:
        """The array in a .npy file, of which each rank reads its own part.

        The other arguments are those of `empty`. All ranks must see the same folder.

        >>> dn.ShardedArray.zeros(4).save("a.npy")
        >>> dn.ShardedArray.load("a.npy", "cpu,cpu").sizes
        (2, 2)
        """
        with meet(comm, "ShardedArray.load") as meeting:
            x = map_array(Path(path))
            x, meeting.agreed["path"] = x.view(from_stored(x.dtype)), os.fsdecode(path)
        shared = cast(Comm, meeting.open())
        return cls.from_array(x, devices, axis, weights, sizes, halo, periodic, shared, grid=grid)

    @classmethod
    def _new(
        cls,
        comm: Comm | Group,
        ask: Callable[[], tuple[tuple[int, ...], Dtype, Placement]],
        zeros: bool = False,
        apart: bool = False,
    ) -> tuple[Self, Meeting]:
        """Make an array. If `comm` is a group, the array shares it, unless `apart` is set.

        Each rank allocates its shards on the guess that all ranks ask for the same devices and
        shares. If they do, one collective step is enough.
        """
        shards: list[Shard] = []

        def make(whole: Distribution) -> None:
            while shards:
                free_shard(shards.pop())
            widths = dict(zip(asked.axes, asked.halo, strict=True))
            halo = [widths.get(axis, (0, 0)) for axis in range(len(shape))]
            for place in places_of(whole, meeting.group.rank, asked.several):
                shards.append(new_shard(place, dtype, halo))
                if zeros:
                    fill_zeros(owned_values(shards[-1]))

        try:
            with meet(comm, "ShardedArray") as meeting:
                shape, dtype, asked = ask()
                meeting.agreed.update(shape=shape, dtype=dtype, **asked.agreed())
                meeting.offer = (request := request_of(asked), None)
                try:
                    make(guess := distribute([request] * meeting.group.size, shape, asked)[0])
                    meeting.offer = (request, hash(guess.blocks))
                except (ValueError, MemoryError, DeviceError) as error:
                    pass_interrupt(error)
            requests, guesses = zip(*meeting.offers, strict=True)
            with comm if isinstance(comm, Group) and not apart else meeting.open() as group:
                whole, placement = distribute(requests, shape, asked)
                if set(guesses) != {hash(whole.blocks)}:
                    with group.together():
                        make(whole)
                storage = ShardStorage(group, dtype, whole, shards)
                if any(map(any, asked.halo)):
                    storage.open_halo(meeting, placement)
        except BaseException:
            while shards:
                free_shard(shards.pop())
            raise
        return cls._of(storage, placement), meeting

    @classmethod
    def _of(cls, storage: ShardStorage, placement: Placement) -> Self:
        self = object.__new__(cls)
        self._storage, self._placement = storage, placement
        return self

    @contextmanager
    def _filling(self) -> Iterator[None]:
        try:
            with self._storage.group:
                yield
                self._storage.exchange_halos()
        except BaseException:
            self._close(False)
            raise

    def exchange_halos(self) -> None:
        """Fill each shard's halo from the owners. Beyond a non-periodic edge it is left alone.

        >>> a = dn.ShardedArray.from_array(np.arange(4), "cpu,cpu", halo=1)
        >>> a.shards[1].array[0] = 9
        >>> a.exchange_halos()
        >>> a.shards[0].padded.tolist()
        [0, 0, 1, 9]
        """
        with self._storage.group:
            self._storage.check_open()
            self._storage.exchange_halos()

    def _close(self, wait_for_peers: bool) -> None:
        self._storage.close(wait_for_peers)


def _checked(shape: Any, dtype: Any, *asked: Any) -> tuple[tuple[int, ...], Dtype, Placement]:
    shape, dtype = checked_shape(shape, dtype)
    return shape, dtype, Placement.checked(shape, *asked)
