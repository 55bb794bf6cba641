"""A shard, and the table that tells a GPU kernel where shards lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..layout import Distribution
from ..memory import (
    DeviceArray,
    Dtype,
    Gpu,
    View,
    empty_for,
    exported_view,
    is_native,
    is_pinned,
    libraries_of,
    parse_device,
    public,
    view_of,
)
from ..packing import asarray, fill_zeros, in_place, recall, remember


class Shard:
    """One box of a ShardedArray, on one device."""

    def __init__(self) -> None:
        raise TypeError("a Shard comes from a ShardedArray's shards")

    _place: "ShardPlace"
    _arrays: tuple[Any, Any] | None
    # The user's own array, if the shard is one.
    _given: Any = None

    @property
    def device(self) -> str:
        """Where it lies, such as "cpu" or "cuda:0"."""
        return self._place.device

    @property
    def start(self) -> Any:
        """Where it starts along the split axis, or a tuple with that of each."""
        starts = tuple(points.start for points in self._place.ranges)
        return starts if self._place.several else starts[0]

    @property
    def stop(self) -> Any:
        """Where it ends along the split axis, or a tuple with that of each."""
        stops = tuple(points.stop for points in self._place.ranges)
        return stops if self._place.several else stops[0]

    @property
    def slices(self) -> tuple[slice, ...]:
        """Its part of the whole array, along every axis."""
        return tuple(slice(points.start, points.stop) for points in self._place.box)

    @property
    @public
    def array(self) -> Any:
        """The owned values: NumPy's on the host and a DeviceArray on a GPU, or your own array."""
        return self._handed_out(self._live()[0])

    @property
    @public
    def padded(self) -> Any:
        """The same memory, with the halo on both sides of each split axis."""
        return self._handed_out(self._live()[1])

    def _handed_out(self, array: Any) -> Any:
        if self._given is not None:
            return self._given
        # A view of its own, so that reshaping it in place does not reshape the shard.
        return array[...] if isinstance(array, np.ndarray) else array

    def _live(self) -> tuple[Any, Any]:
        if self._arrays is None:
            raise ValueError("this shard's ShardedArray has been closed")
        return self._arrays

    def __repr__(self) -> str:
        return f"<Shard {spelled(self._place.ranges, self._place.several)} on {self.device}>"


class ShardPlace(NamedTuple):
    device: str
    box: tuple[range, ...]
    # The box's ranges along the split axes.
    ranges: list[range]
    several: bool


def places_of(whole: Distribution, rank: int, several: bool) -> list[ShardPlace]:
    """The places of one rank's shards."""
    return recall(key := (ShardPlace, whole, rank, several)) or remember(
        key,
        [
            ShardPlace(whole.devices[n], whole.box(n), whole.ranges(n), several)
            for n in whole.numbers(rank)
        ],
    )


def spelled(ranges: Sequence[range], several: bool) -> str:
    text = ", ".join(f"{points.start}:{points.stop}" for points in ranges)
    return f"[{text}]" if several else text


def new_shard(place: ShardPlace, dtype: Dtype, halo: Sequence[tuple[int, int]]) -> Shard:
    """A shard whose halo, which is given for every axis, holds zeros."""
    shard = object.__new__(Shard)
    shard._place = place
    if not any(map(any, halo)):
        shard._arrays = (empty_for(tuple(map(len, place.box)), dtype, place.device),) * 2
        return shard
    owned = tuple(slice(low, low + len(p)) for p, (low, _) in zip(place.box, halo, strict=True))
    shape = tuple(part.stop + high for part, (_, high) in zip(owned, halo, strict=True))
    padded = empty_for(shape, dtype, place.device)
    shard._arrays = (padded[owned], padded)
    for axis, (part, widths) in enumerate(zip(owned, halo, strict=True)):
        for side, width in zip((slice(part.start), slice(part.stop, None)), widths, strict=True):
            if width:
                fill_zeros(padded[(*owned[:axis], side)])
    return shard


def adopted_shard(place: ShardPlace, array: Any) -> tuple[Shard, View]:
    view = view_of(array)
    if view.gpu is None:
        for library in libraries_of([view]):
            library.lend()
    own = view.as_numpy() if view.gpu is None else in_place(array)
    shard = object.__new__(Shard)
    shard._place, shard._arrays, shard._given = place, (own, own), array
    return shard, view


def owned_values(shard: Shard) -> Any:
    """NumPy's array or a DeviceArray."""
    return shard._live()[0]


def padded_values(shard: Shard) -> Any:
    return shard._live()[1]


def whole_views(shards: Sequence[Shard]) -> list[View]:
    return [view_of(shard._live()[1]) for shard in shards]


def free_shard(shard: Shard) -> None:
    arrays, given, shard._arrays, shard._given = shard._arrays, shard._given, None, None
    if arrays is not None and given is None and isinstance(arrays[1], DeviceArray):
        arrays[1].close()


def address_table(shards: Sequence[Shard], ndim: int, device: str, gpu: Gpu) -> DeviceArray:
    rows = np.zeros((len(shards), 2 * len(shards[0]._place.ranges) + 1 + ndim), np.int64)
    for row, shard in zip(rows, shards, strict=True):
        view, place = exported_view(owned_values(shard)), parse_device(shard.device)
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
        ends = (end for points in shard._place.ranges for end in (points.start, points.stop))
        row[:] = (*ends, view.address, *view.strides)
    table: DeviceArray = asarray(rows, device)
    return table
