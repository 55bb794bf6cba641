"""Working out the distribution of arrays that the user has already split."""

from itertools import accumulate
from typing import Any

import numpy as np

from ...comm import Meeting
from ...layout import Distribution, value_type
from ...memory import DeviceArray, Dtype, value_dtype, view_of
from ...packing import is_array
from .device_lists import device_tree
from .placement import Placement, checked_grid, split_axes
from .shares import fitting_grid


def adopted(
    meeting: Meeting, arrays: Any, axis: Any, grid: Any
) -> tuple[list[Any], Dtype, Placement, Distribution]:
    """This rank's arrays, and the type and the cuts of the whole."""
    with meeting:
        arrays = [arrays] if is_array(arrays) else arrays
        if not isinstance(arrays, (list, tuple)) or not arrays or not all(map(is_array, arrays)):
            raise TypeError(
                "arrays must be an array, or a list of this rank's arrays; a rank that holds "
                "nothing passes an empty array"
            )
        views = list(map(view_of, arrays))
        devices = [
            array.device if isinstance(array, DeviceArray) else view.gpu.name if view.gpu else "cpu"
            for array, view in zip(arrays, views, strict=True)
        ]
        tree, dtype = device_tree(devices), value_dtype(views[0].dtype)
        for view in views:
            if value_type(view.dtype) != value_type(dtype):
                raise TypeError(f"shards must hold one type, but hold {dtype} and {view.dtype}")
        axes, several = split_axes(views[0].shape, axis)
        grid = checked_grid(grid, len(axes))
        meeting.agreed.update(dtype=value_type(dtype), axis=axes if several else axes[0], grid=grid)
        meeting.offer = (dtype, [view.shape for view in views], devices)
    everyones = meeting.offers
    shapes = [shape for _, theirs, _ in everyones for shape in theirs]
    grid = fitting_grid(grid, len(shapes), (None,) * len(axes))
    sizes = _sizes(shapes, axes, grid)
    edges = tuple(tuple(accumulate(own, initial=0)) for own in sizes)
    owners = tuple(rank for rank, (_, theirs, _) in enumerate(everyones) for _ in theirs)
    names = tuple(name for *_, theirs in everyones for name in theirs)
    lengths = dict(zip(axes, map(sum, sizes), strict=True))
    shape = tuple(lengths.get(a, n) for a, n in enumerate(shapes[0]))
    unsaid = (((0, 0),) * len(axes), (False,) * len(axes), tree, (None,) * len(axes))
    placement = Placement(axes, several, grid, *unsaid, sizes)
    return (
        list(arrays),
        everyones[0][0],
        placement,
        Distribution.cut_at(shape, axes, edges, owners, names),
    )


def _sizes(
    shapes: list[tuple[int, ...]], axes: tuple[int, ...], grid: tuple[int, ...]
) -> tuple[tuple[int, ...], ...]:
    """The shards' lengths along each split axis. Raises if the shapes do not form a grid."""
    sizes: list[dict[int, int]] = [{} for _ in axes]
    for number, (shape, place) in enumerate(zip(shapes, np.ndindex(grid), strict=True)):
        wanted = list(shapes[0])
        for axis, at, known in zip(axes, place, sizes, strict=True):
            if len(shape) == len(wanted):
                wanted[axis] = known.setdefault(at, shape[axis])
        if shape != tuple(wanted):
            raise ValueError(
                f"shard {number} has the shape {shape}, but in a grid of {grid} along the axes "
                f"{axes}, the shards before it leave room for {tuple(wanted)}"
            )
    return tuple(tuple(known.values()) for known in sizes)
