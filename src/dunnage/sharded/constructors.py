"""The ways to make a ShardedArray, the halos that those fill, and freeing it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..comm import Comm
from ..files import map_array
from ..memory import (
    Array,
    Dtype,
    DtypeLike,
    checked_shape,
    from_stored,
    part_of,
)
from ..packing import fill_zeros
from ..routes import Axis, Closing, Halo, Width, block_halo
from .arguments import Devices, Shares, Sliced
from .attributes import Attributes
from .copying.checksums import check_same
from .copying.values import as_array
from .placing.adopting import adopted
from .placing.placement import Placement
from .placing.shares import Split, split
from .placing.speeds import Speeds
from .storage import ArrayGroup, ShardStorage
from .stores import sliced


@part_of("ShardedArray")
class Constructors(Attributes, Closing):
    _halo: Halo | None
    _speeds: Speeds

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
        with ArrayGroup.of(comm) as ranks:
            with ranks.group.together() as agreed:
                shape, dtype = checked_shape(shape, dtype)
                asked = Placement.checked(
                    shape, devices, axis, weights, sizes, halo, periodic, grid
                )
                agreed.update(shape=shape, dtype=dtype, **asked.agreed())
            return cls._new(ranks, shape, dtype, *split(ranks.group, shape, asked))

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
        self = cls.empty(
            shape, dtype, devices, axis, weights, sizes, halo, periodic, comm, grid=grid
        )
        with self._filling(), self._storage.group.together():
            for shard in self.shards:
                fill_zeros(shard.array)
        return self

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
        ranks = ArrayGroup.of(comm)
        with ranks.group.together():
            if isinstance(x, Constructors):
                raise TypeError("x is a ShardedArray already; its reshard() makes another")
            if x is None:
                raise TypeError("x is None, but every rank must pass the whole array")
            x = np.asarray(x) if ranks.group.size > 1 and sliced.is_in_memory(x) else x
            in_parts = sliced.is_sliced(x)
            whole: Any = x if in_parts else as_array(x)
            dtype = sliced.slice_type(x) if in_parts else whole.dtype
        check_same(ranks.group, None if in_parts else whole, "x")
        self = cls.empty(
            whole.shape,
            dtype,
            devices,
            axis,
            weights,
            sizes,
            halo,
            periodic,
            ranks.comm,
            grid=grid,
        )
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
        with ArrayGroup.of(comm) as ranks:
            arrays, shape, dtype, placement, cut = adopted(ranks.group, arrays, axis, grid)
            return cls._new(ranks, shape, dtype, cut, placement, arrays)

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
        with ArrayGroup.of(comm) as ranks:
            with ranks.group.together():
                x = map_array(Path(path))
            ranks.group.agree(path=os.fsdecode(path))
            x = x.view(from_stored(x.dtype))
            return cls.from_array(
                x, devices, axis, weights, sizes, halo, periodic, ranks.comm, grid=grid
            )

    @classmethod
    def _new(
        cls,
        ranks: ArrayGroup,
        shape: tuple[int, ...],
        dtype: Dtype,
        cut: Split,
        placement: Placement,
        arrays: Sequence[Any] = (),
    ) -> Self:
        self = object.__new__(cls)
        self._placement, self._halo, self._speeds = placement, None, Speeds()
        if any(map(any, placement.halo)):
            axes = dict(
                zip(cut.axes, map(Axis, cut.edges, placement.halo, placement.periodic), strict=True)
            )
            self._halo = block_halo(ranks.group, shape, axes, cut.owners)
        self._storage = ShardStorage(ranks, shape, dtype, cut, placement, arrays)
        return self

    @contextmanager
    def _filling(self) -> Iterator[None]:
        try:
            with self._storage.group:
                yield
                self.exchange_halos()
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
            shards = self.shards
            if self._halo is not None:
                self._halo.exchange(*[shard.padded for shard in shards])

    def _close(self, politely: bool) -> None:
        if not self._storage.closed:
            try:
                self._storage.wait_for_kernels()
                if self._halo is not None:
                    self._halo._close(politely)
            finally:
                self._halo = None
                self._storage.close(politely)
