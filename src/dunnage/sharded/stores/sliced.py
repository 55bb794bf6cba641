"""Arrays that are reached only by slicing, such as h5py's and zarr's."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import count, pairwise, product
from typing import Any

import numpy as np

from ...memory import Dtype
from ...packing import copy, is_array
from ..copying.keys import Key
from ..copying.parts import Box, copy_within, slabs
from ..copying.values import checked_out
from ..storage import ShardStorage

_SLAB_BYTES = 16 << 20
# A larger chunk is read or written in parts, though its library may then decode it for each.
_CHUNK_BYTES = 64 << 20

Chunks = tuple[int, ...]


def is_sliced(x: Any) -> bool:
    """Whether `x` is best read part by part."""
    if is_array(x) or not all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__")):
        return False
    whole_only = hasattr(type(x), "__array__") and not isinstance(x.dtype, np.dtype)
    return not (whole_only or hasattr(type(x), "__array_interface__"))


def _chunks_of(x: Any, ndim: int) -> Chunks | None:
    """The parts that are stored as one. For a sharded zarr array those are its shards."""
    for name in ("shards", "chunks"):
        sizes: Any = getattr(x, name, None)
        listed = isinstance(sizes, (tuple, list)) and len(sizes) == ndim
        if listed and all(isinstance(n, (int, np.integer)) and n > 0 for n in sizes):
            return tuple(map(int, sizes))
    return None


def _slabs(box: Box, dtype: Dtype, chunks: Chunks | None) -> Iterator[Box]:
    """Bounded parts of a box, which cut as few chunks as they can."""
    chunks = chunks or (1,) * len(box)
    numbers = tuple(range(b.start // n, -(-b.stop // n)) for b, n in zip(box, chunks, strict=True))
    for part in slabs(numbers, dtype.itemsize * math.prod(chunks), _SLAB_BYTES) if all(box) else ():
        inside = (
            range(max(p.start * n, b.start), min(p.stop * n, b.stop))
            for p, n, b in zip(part, chunks, box, strict=True)
        )
        yield from slabs(tuple(inside), dtype.itemsize, _CHUNK_BYTES)


def _key(box: Box) -> Any:
    slices = tuple(slice(points.start, points.stop) for points in box)
    return slices[0] if len(slices) == 1 else slices


def read_own(storage: ShardStorage, x: Any) -> None:
    """Fill this rank's shards. This is not collective."""
    chunks = _chunks_of(x, len(storage.shape))
    for number in storage.numbers:
        for box in _slabs(storage.box(number), storage.dtype, chunks):
            values = x[_key(box)]
            values = values if is_array(values) else np.asarray(values)
            if tuple(values.shape) != tuple(map(len, box)):
                raise ValueError(f"x[{_key(box)}] has the shape {values.shape}, unlike that part")
            if isinstance(values, np.ndarray):
                values = values.astype(storage.dtype, copy=False)
            pairs = storage.own_pairs(Key.box(box), lambda _, p, v=values: p._replace(array=v))  # type: ignore[misc]
            copy_within(pairs, storage.group.rank)


def store(storage: ShardStorage, target: Any) -> None:
    group, shape = storage.group, storage.shape
    with group.together():
        storage.check_open()
        if target is not None:
            if not hasattr(target, "__setitem__"):
                raise TypeError(f"a {type(target).__name__} has no slice assignment to store with")
            if tuple(getattr(target, "shape", shape)) != shape:
                raise ValueError(f"the target has shape {target.shape}, but the array has {shape}")
            if is_array(target) and not isinstance(target, np.ndarray):
                target = checked_out(target, shape, storage.dtype)
        own = (target is not None, _serial_file(target), _grain(target, shape))
    given, files, grains = zip(*group.gather(own), strict=True)
    if not any(given):
        raise TypeError("the target is None on every rank")
    named = list(filter(None, files))
    if all(given) and len(set(named)) == len(named):
        # Ranks that differ in their chunks have targets of their own.
        _store_own(storage, target, grains[0] if len(set(grains)) == 1 else shape)
        return
    writer = given.index(True)
    with group.together():
        if group.rank == writer and named.count(files[writer]) > 1 and _may_grow(target):
            raise ValueError(
                f"several ranks have opened {files[writer]} for writing, which would corrupt it; "
                "open it on one rank and pass None on the others, or use driver='mpio'"
            )
    for box in _slabs(tuple(map(range, shape)), storage.dtype, _chunked(grains[writer], shape)):
        with group.together():
            slab = np.empty([len(p) for p in box], storage.dtype) if group.rank == writer else None
        storage.read(None if slab is None else Key.box(box), slab)
        with group.together():
            if slab is not None:
                _put(target, box, slab)
    with group.together():
        if group.rank == writer and files[writer]:
            target.file.flush()


def _is_hdf5(target: Any) -> bool:
    return isinstance(target, getattr(sys.modules.get("h5py"), "Dataset", ()))


def _serial_file(target: Any) -> str | None:
    """The name of an HDF5 file that only one process may write: each caches its own metadata."""
    serial = _is_hdf5(target) and target.file.driver not in ("mpio", "core", "fileobj")
    return os.path.realpath(target.file.filename) if serial else None


def _may_grow(dataset: Any) -> bool:
    """If the file grows, another process that closes it cuts it back to the length that it knew."""
    allocated = dataset.id.get_space_status() == sys.modules["h5py"].h5d.SPACE_STATUS_ALLOCATED
    return not allocated or bool(dataset.id.get_create_plist().get_nfilters())


def _grain(target: Any, shape: tuple[int, ...]) -> Chunks:
    """The parts that two ranks must not write at once. If nothing is known, that is the whole."""
    single = is_array(target) or _is_hdf5(target)
    return _chunks_of(target, len(shape)) or ((1,) * len(shape) if single else shape)


def _chunked(grain: Chunks, shape: tuple[int, ...]) -> Chunks | None:
    return None if grain == shape else grain


def _put(target: Any, box: Box, slab: Any) -> None:
    if is_array(target) and not isinstance(target, np.ndarray):
        copy(target[_key(box)], slab)
    else:
        target[_key(box)] = slab


def _store_own(storage: ShardStorage, target: Any, grain: Chunks) -> None:
    """All ranks write their whole chunks at once, and take turns at those that they share."""
    split, shape = storage.split, storage.shape
    grain = tuple(max(n, 1) for n in grain)
    colours = [_colours(e, grain[axis]) for axis, e in zip(split.axes, split.edges, strict=True)]
    counts = [max(own) + 1 for own in colours]
    turns: dict[int, list[Box]] = {}
    for number in storage.numbers:
        colour = [own[at] for own, at in zip(colours, split.place(number), strict=True)]
        turn = int(np.ravel_multi_index(colour, counts)) if storage.group.size > 1 else 0
        cuts = map(_rims, storage.box(number), grain, shape)
        for parts in product(*cuts):
            box, shared = zip(*parts, strict=True)
            turns.setdefault(turn * any(shared), []).append(box)
    for turn in range(math.prod(counts) if storage.group.size > 1 else 1):
        with storage.group.together():
            for whole in turns.get(turn, ()):
                for box in _slabs(whole, storage.dtype, _chunked(grain, shape)):
                    slab = np.empty([len(points) for points in box], storage.dtype)
                    storage.read_own(Key.box(box), slab)
                    _put(target, box, slab)


def _rims(points: range, chunk: int, length: int) -> list[tuple[range, bool]]:
    """A shard's points along one axis, in parts, each with whether its chunk is shared."""
    start = min(-(-points.start // chunk) * chunk, points.stop)
    stop = max(points.stop if points.stop == length else points.stop // chunk * chunk, start)
    parts = [(points.start, start, True), (start, stop, False), (stop, points.stop, True)]
    return [(range(low, high), shared) for low, high, shared in parts if low < high]


def _colours(edges: Sequence[int], chunk: int) -> list[int]:
    """For the shards along one axis, small numbers that differ where two share a chunk."""
    colours, last, taken = [], -1, set[int]()
    for start, stop in pairwise(edges):
        colour = 0
        if start < stop:
            taken = taken if start // chunk == last else set()
            colour = next(n for n in count() if n not in taken)
            last = (stop - 1) // chunk
            taken = {colour} | (taken if start // chunk == last else set())
        colours.append(colour)
    return colours
