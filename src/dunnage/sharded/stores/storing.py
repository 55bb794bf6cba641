"""Writing shards into an array by slice assignment, and which ranks do that."""

import math
import os
import re
import sys
from bisect import bisect_left
from collections.abc import MutableSequence, Sequence
from itertools import count, pairwise, product
from typing import Any

import numpy as np

from ...packing import copy, is_array
from ..copying.keys import Key
from ..copying.parts import Box
from ..copying.values import checked_out
from ..storage import ShardStorage
from .sliced import Chunks, chunk_slabs, chunks_of, even_edges, is_a, key_of


def store(storage: ShardStorage, target: Any) -> None:
    group, shape = storage.group, storage.shape
    with group.together():
        storage.check_open()
        if target is not None:
            target = _checked(target, storage)
        own = (
            None if target is None else _target_identity(target, group.rank),
            _write_units(target, shape),
        )
    places, grains = zip(*group.gather(own), strict=True)
    if not any(places):
        raise TypeError("the target is None on every rank")
    if group.size > 1 and len(set(places)) == 1 and not _serial_file(target):
        # Ranks that differ in their chunks have targets of their own.
        grain = grains[0] if len(set(grains)) == 1 else None
        if not _is_zarr(target):
            return _store_own(storage, target, grain)
        if grain is not None:
            return _store_boxes(storage, target, _own_chunks(storage, grain))
    # Each file, and each rank's memory, is written whole by the first rank that has it.
    writes = target is not None and places.index(places[group.rank]) == group.rank
    with group.together():
        shared = writes and places.count(places[group.rank]) > 1
        if shared and (name := _serial_file(target)) and _may_grow(target):
            raise ValueError(
                f"several ranks have opened {name} for writing, which would corrupt it; "
                "open it on one rank and pass None on the others, or use driver='mpio'"
            )
    whole = tuple(map(range, shape))
    chunks = chunks_of(target, len(shape))
    _store_boxes(storage, target, [*chunk_slabs(whole, storage.dtype, chunks)] if writes else [])
    with group.together():
        if writes and _serial_file(target):
            target.file.flush()
    return None


def _checked(target: Any, storage: ShardStorage) -> Any:
    if not hasattr(target, "__setitem__"):
        raise TypeError(f"a {type(target).__name__} has no slice assignment to store with")
    if tuple(getattr(target, "shape", storage.shape)) != storage.shape:
        raise ValueError(f"the target has shape {target.shape}, but the array has {storage.shape}")
    if _is_hdf5(target) and target.file.driver == "mpio" and _has_filters(target):
        raise ValueError(
            "ranks cannot write a compressed HDF5 dataset independently; create it without "
            "compression, or open the file on one rank and pass None on the others"
        )
    if is_array(target) and not isinstance(target, np.ndarray):
        return checked_out(target, storage.shape, storage.dtype)
    return target


def _target_identity(target: Any, rank: int) -> str:
    """A name that the targets of two ranks share if they are one and the same."""
    private = f"the memory of rank {rank}"
    if _is_hdf5(target):
        in_memory = target.file.driver in ("core", "fileobj")
        return private if in_memory else os.path.realpath(target.file.filename)
    if _is_zarr(target):
        # A wrapper, such as a cache or a logger, has the store itself inside.
        store = target.store
        while hasattr(store, "_store"):
            store = store._store
        if hasattr(store, "root") and not isinstance(store, dict):
            return f"{os.path.realpath(store.root)}:{target.path}"
        remote = "://" in str(store) and not re.search("memory|zip", f"{type(store)}{store}", re.I)
        return f"{store}:{target.path}" if remote else private
    if is_a(target, "netCDF4", "Variable"):
        path = os.path.realpath(target.group().filepath())
        return f"{path}:{target.name}" if os.path.exists(path) else private
    base = target
    while isinstance(base, np.ndarray) and isinstance(base.base, np.ndarray):
        base = base.base
    if isinstance(base, np.memmap) and base.filename and base.mode != "c":
        start = base.offset + target.ctypes.data - base.ctypes.data
        return f"{os.path.realpath(base.filename)}:{start}:{target.strides}"
    # xarray and pandas keep a NumPy array inside.
    inside = getattr(target, "values", None) if hasattr(target, "__array_ufunc__") else None
    in_memory = is_array(target) or is_array(inside) or isinstance(target, MutableSequence)
    return private if in_memory else "a store of another kind"


def _is_zarr(target: Any) -> bool:
    return is_a(target, "zarr", "Array")


def _own_chunks(storage: ShardStorage, chunks: Chunks) -> list[Box]:
    """In slabs, the chunks that start in this rank's shards."""
    boxes = (
        tuple(
            range(*(min(edges[bisect_left(edges, end)], n) for end in (own.start, own.stop)))
            for own, edges, n in zip(
                storage.distribution.box(number), chunks, storage.shape, strict=True
            )
        )
        for number in storage.numbers
    )
    return [slab for box in boxes for slab in chunk_slabs(box, storage.dtype, chunks)]


def _store_boxes(storage: ShardStorage, target: Any, boxes: Sequence[Box]) -> None:
    """Each rank fetches its boxes from whichever ranks have the values, and writes them."""
    group = storage.group
    for turn in range(group.reduce(len(boxes), max)):
        box = boxes[turn] if turn < len(boxes) else None
        with group.together():
            slab = None if box is None else np.empty(list(map(len, box)), storage.dtype)
        storage.read(None if box is None else Key.box(box), slab)
        with group.together():
            if box is not None:
                _put(target, box, slab)


def _is_hdf5(target: Any) -> bool:
    return is_a(target, "h5py", "Dataset")


def _serial_file(target: Any) -> str | None:
    """The name of an HDF5 file that only one process may write: each caches its own metadata."""
    serial = _is_hdf5(target) and target.file.driver not in ("mpio", "core", "fileobj")
    return os.path.realpath(target.file.filename) if serial else None


def _may_grow(dataset: Any) -> bool:
    """Whether writing may grow the file, which another process would truncate on closing it."""
    allocated = dataset.id.get_space_status() == sys.modules["h5py"].h5d.SPACE_STATUS_ALLOCATED
    return not allocated or _has_filters(dataset)


def _has_filters(dataset: Any) -> bool:
    return bool(dataset.id.get_create_plist().get_nfilters())


def _write_units(target: Any, shape: tuple[int, ...]) -> Chunks | None:
    """The smallest parts that two ranks must not write at once, or None if they are unknown."""
    single = is_array(target) or _is_hdf5(target)
    points = tuple(even_edges(n, 1) for n in shape)
    return chunks_of(target, len(shape)) or (points if single else None)


def _put(target: Any, box: Box, slab: Any) -> None:
    if is_array(target) and not isinstance(target, np.ndarray):
        copy(target[key_of(box)], slab)
    else:
        target[key_of(box)] = slab


def _store_own(storage: ShardStorage, target: Any, chunks: Chunks | None) -> None:
    """All ranks write their whole chunks at once, and take turns at those that they share."""
    split, shape = storage.distribution, storage.shape
    grain = [edges[1] for edges in chunks] if chunks else [max(n, 1) for n in shape]
    colours = [_colours(e, grain[axis]) for axis, e in zip(split.axes, split.edges, strict=True)]
    counts = [max(own) + 1 for own in colours]
    turns: dict[int, list[Box]] = {}
    for number in storage.numbers:
        colour = [own[at] for own, at in zip(colours, split.place(number), strict=True)]
        turn = int(np.ravel_multi_index(colour, counts))
        cuts = map(_split_at_chunks, storage.distribution.box(number), grain, shape)
        for parts in product(*cuts):
            box, shared = zip(*parts, strict=True)
            turns.setdefault(turn * any(shared), []).append(box)
    for turn in range(math.prod(counts)):
        with storage.group.together():
            for whole in turns.get(turn, ()):
                for box in chunk_slabs(whole, storage.dtype, chunks):
                    slab = np.empty([len(points) for points in box], storage.dtype)
                    storage.read_own(Key.box(box), slab)
                    _put(target, box, slab)


def _split_at_chunks(points: range, chunk: int, length: int) -> list[tuple[range, bool]]:
    """Split a shard's range into whole chunks and partial ones, which are flagged as shared."""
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
