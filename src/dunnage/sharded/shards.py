"""A shard, and the table that tells a GPU kernel where shards lie."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..memory import (
    DeviceArray,
    Dtype,
    Gpu,
    View,
    empty_for,
    exported_view,
    is_native,
    is_pinned,
    parse_device,
    public,
    view_of,
)
from ..packing import asarray, clear
from .keys import along


class Shard:
    """The part [start, stop) of a ShardedArray's split axis, on one device."""

    __module__ = "dunnage"

    def __init__(self) -> None:
        raise TypeError("a Shard comes from a ShardedArray's shards")

    _place: tuple[str, int, int]
    _arrays: tuple[Any, Any] | None

    @property
    def device(self) -> str:
        return self._place[0]

    @property
    def start(self) -> int:
        return self._place[1]

    @property
    def stop(self) -> int:
        return self._place[2]

    @property
    @public
    def array(self) -> Any:
        """The owned values: a NumPy array on the host, and a DeviceArray on a GPU."""
        return _handed_out(self._live()[0])

    @property
    @public
    def padded(self) -> Any:
        """The same memory, with the halo on both sides of the split axis."""
        return _handed_out(self._live()[1])

    def _live(self) -> tuple[Any, Any]:
        if self._arrays is None:
            raise ValueError("this shard's ShardedArray has been closed")
        return self._arrays

    def __repr__(self) -> str:
        return f"<Shard {self.start}:{self.stop} on {self.device}>"


def _handed_out(array: Any) -> Any:
    """A view of its own, so that reshaping it in place does not reshape the shard."""
    return array[...] if isinstance(array, np.ndarray) else array


def new_shard(
    device: str,
    start: int,
    stop: int,
    shape: tuple[int, ...],
    dtype: Dtype,
    axis: int,
    halo: tuple[int, int],
) -> Shard:
    """A shard whose halo holds zeros."""
    low, high = halo[0], halo[0] + stop - start
    padded = empty_for((*shape[:axis], high + halo[1], *shape[axis + 1 :]), dtype, device)
    shard = object.__new__(Shard)
    shard._place = (device, start, stop)
    shard._arrays = (padded[along(axis, slice(low, high))] if any(halo) else padded, padded)
    for side, width in zip((slice(0, low), slice(high, None)), halo, strict=True):
        if width:
            clear(padded[along(axis, side)])
    return shard


def whole_views(shards: Sequence[Shard]) -> list[View]:
    return [view_of(shard._live()[1]) for shard in shards]


def free_shard(shard: Shard) -> None:
    arrays, shard._arrays = shard._arrays, None
    if arrays is not None and isinstance(arrays[1], DeviceArray):
        arrays[1].close()


def address_table(shards: Sequence[Shard], ndim: int, device: str, gpu: Gpu) -> DeviceArray:
    rows = np.zeros((len(shards), 3 + ndim), np.int64)
    for row, shard in zip(rows, shards, strict=True):
        view, place = exported_view(shard.array), parse_device(shard.device)
        if place.gpu is None:
            reached = place.kind == "pinned" and is_pinned(*view.bounds(), gpu)
        else:
            alike = place.gpu.simulated == gpu.simulated
            reached = place.gpu is gpu or (place.kind == "managed" and alike)
        if 0 not in view.shape and not reached:
            raise ValueError(
                f"{gpu.name} cannot address the shard on {shard.device}; reshard to its own "
                "memory, 'pinned' or 'managed'"
            )
        if not is_native(view.dtype):
            raise TypeError(f"a GPU would misread {view.dtype}, which is not in native byte order")
        row[:] = (shard.start, shard.stop, view.address, *view.strides)
    table: DeviceArray = asarray(rows, device)
    return table
