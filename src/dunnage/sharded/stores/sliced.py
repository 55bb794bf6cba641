"""Arrays that are reached only by slicing, such as h5py's and zarr's: their chunks, and reading."""

import math
import operator
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ...memory import Dtype
from ...packing import is_array
from ..copying.keys import Key
from ..copying.parts import Box, copy_within, slabs
from ..storage import ShardStorage

_SLAB_BYTES = 16 << 20
# A larger chunk is read in parts, though its library may then decode it for each.
_CHUNK_BYTES = 64 << 20

# For each axis, where its chunks start, and where the last one ends.
Chunks = tuple[Sequence[int], ...]


def is_sliced(x: Any) -> bool:
    """Whether `x` is best read part by part."""
    if is_array(x) or not all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__")):
        return False
    whole_only = hasattr(type(x), "__array__") and not isinstance(x.dtype, np.dtype)
    return not (whole_only or hasattr(type(x), "__array_interface__"))


def is_a(x: Any, module: str, name: str) -> bool:
    """`isinstance`, for a library that may not be loaded."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_in_memory(x: Any) -> bool:
    """Whether it is one of zarr's or h5py's arrays that lies in this process's own memory."""
    if is_a(x, "h5py", "Dataset"):
        return bool(x.file.driver == "core")
    return is_a(x, "zarr", "Array") and "Memory" in type(x.store).__name__


def slice_type(x: Any) -> Dtype:
    """The type of its slices, which for a packed netCDF variable differs from its `dtype`."""
    packed = any(hasattr(x, name) for name in ("scale_factor", "add_offset", "_Unsigned"))
    sample = x[key_of(tuple(range(min(n, 1) * packed) for n in x.shape))] if x.shape else None
    dtype = getattr(sample, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else x.dtype


def chunks_of(x: Any, ndim: int) -> Chunks | None:
    """The edges of an array's chunks, if it has any. For a sharded zarr array, of its shards."""
    for name in ("shards", "chunks"):
        try:
            sizes: Any = getattr(x, name, None)
        except NotImplementedError:
            # zarr's rectilinear chunks.
            return tuple(tuple(accumulate(each, initial=0)) for each in x.write_chunk_sizes)
        listed = isinstance(sizes, (tuple, list)) and len(sizes) == ndim
        if listed and all(isinstance(n, (int, np.integer)) and n > 0 for n in sizes):
            return tuple(map(even_edges, x.shape, sizes)) if hasattr(x, "shape") else None
    return None


def even_edges(length: int, size: int) -> range:
    return range(0, max(length, 1) + size, size)


def chunk_slabs(box: Box, dtype: Dtype, chunks: Chunks | None) -> Iterator[Box]:
    """Parts of a box that cut no chunk. They are bounded, unless one chunk is larger."""
    if not all(box):
        return
    if chunks is None:
        yield from slabs(box, dtype.itemsize, _SLAB_BYTES)
        return
    numbers = tuple(
        range(bisect_right(edges, b.start) - 1, bisect_left(edges, b.stop))
        for b, edges in zip(box, chunks, strict=True)
    )
    longest = (e.step if isinstance(e, range) else int(np.diff(e).max()) for e in chunks)
    for part in slabs(numbers, dtype.itemsize * math.prod(longest), _SLAB_BYTES):
        yield tuple(
            range(max(edges[p.start], b.start), min(edges[p.stop], b.stop))
            for p, edges, b in zip(part, chunks, box, strict=True)
        )


def key_of(box: Box) -> Any:
    slices = tuple(slice(points.start, points.stop) for points in box)
    return slices[0] if len(slices) == 1 else slices


def sliced_slabs(x: Any, shape: tuple[int, ...], dtype: Dtype) -> Iterator[Any]:
    """Keys for bounded parts of an array, which cut none of the chunks of `x`."""
    return map(key_of, chunk_slabs(tuple(map(range, shape)), dtype, chunks_of(x, len(shape))))


def read_own(storage: ShardStorage, x: Any) -> None:
    """Fill this rank's shards. This is collective, but each rank reads its own alone."""
    chunks, masked = chunks_of(x, len(storage.shape)), 0
    with storage.group.together():
        for number in storage.numbers:
            for whole in chunk_slabs(storage.distribution.box(number), storage.dtype, chunks):
                for box in slabs(whole, storage.dtype.itemsize, _CHUNK_BYTES):
                    masked += _read(storage, x, box)
    if masked := storage.group.reduce(masked, operator.add):
        raise ValueError(
            f"{masked:,} of the values are masked, and a ShardedArray has no mask; give them a "
            "value, or for netCDF4 call set_auto_mask(False)"
        )


def _read(storage: ShardStorage, x: Any, box: Box) -> int:
    """Read one box into the shards, and return how many of its values were masked."""
    values, masked = x[key_of(box)], 0
    if isinstance(values, np.ma.MaskedArray):
        values, masked = values.data, int(np.count_nonzero(np.ma.getmask(values)))
    values = values if is_array(values) else np.asarray(values)
    if tuple(values.shape) != tuple(map(len, box)):
        raise ValueError(f"x[{key_of(box)}] has the shape {values.shape}, unlike that part")
    if isinstance(values, np.ndarray) and values.dtype != storage.dtype:
        given, values = values, values.astype(storage.dtype)
        if (
            not np.can_cast(given.dtype, storage.dtype)
            and ((given != values) & (given == given)).any()
        ):
            raise TypeError(
                f"x[{key_of(box)}] holds {given.dtype}, which does not fit {storage.dtype}"
            )
    pairs = storage.own_pairs(Key.box(box), lambda _, part: part._replace(array=values))
    copy_within(pairs)
    return masked
