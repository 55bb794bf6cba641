"""Reading and writing h5py and zarr arrays in parallel, where every rank can open them by name."""

import os
import sys
from bisect import bisect_left
from importlib import import_module
from typing import Any

from ....sharded import chunk_slabs, chunks_of, is_a
from ...forms import Form
from ...ranks.blocks import on_blocks, split_as
from ...recording.arrays import ndarray
from ...recording.transfers import readable
from ...splitting import Box, cut_at, edges_of
from .sources import all_can_open, identity_of, made_by

# A library, a file or a folder, and the array's name within that.
Place = tuple[str, str, str]


def _place(x: Any, tape: Any, *, writing: bool) -> Place | None:
    """Where the other ranks can open `x`, or None if they cannot.

    HDF5 lets several processes share a file only if none has it open for writing.
    """
    if is_a(x, "h5py", "Dataset") and x.file.driver == "sec2" and x.file.mode == "r" and x.name:
        place = ("h5py", name := os.path.abspath(x.file.filename), x.name)
        # The program may have changed its folder, or the file may have been replaced.
        if writing or not os.path.exists(name):
            return None
        if not os.path.samestat(os.fstat(x.file.id.get_vfd_handle()), os.stat(name)):
            return None
    elif is_a(x, "zarr", "Array") and type(x.store) is getattr(
        sys.modules["zarr"].storage, "LocalStore", None
    ):
        place = ("zarr", os.path.abspath(x.store.root), x.path)
        name = os.path.join(*place[1:], "zarr.json" if x.metadata.zarr_format > 2 else ".zarray")
        if writing and x.read_only:
            return None
    else:
        return None
    return place if tape.parts.ranks > 1 and all_can_open(tape, name, identity_of(name)) else None


def _key(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def _read(box: Box, place: Place) -> Any:
    library, name, path = place
    if library == "zarr":
        return import_module(library).open_array(name, path=path, mode="r")[_key(box)]
    with import_module(library).File(name, "r") as file:
        return file[path][_key(box)]


def read_by_all(source: Any, tape: Any, form: Form) -> Any:
    """None if only rank 0 can read it."""
    place = _place(source, tape, writing=False)
    return place and made_by(_read, tape, form, place)


def _write(box: Box, block: Any, place: Place) -> None:
    target = import_module(place[0]).open_array(place[1], path=place[2], mode="r+")
    for slab in chunk_slabs(box, block.dtype, chunks_of(target, len(box))):
        own = tuple(
            range(s.start - b.start, s.stop - b.start) for s, b in zip(slab, box, strict=True)
        )
        target[_key(slab)] = readable(block[_key(own)])


def written_by_all(array: ndarray, target: Any) -> bool:
    """False if only rank 0 can write it."""
    tape = array._storage.tape
    place = _place(target, tape, writing=True)
    if place is None or (chunks := chunks_of(target, array.ndim)) is None:
        return False
    # No two ranks may write to one chunk.
    usual = tape.usual_distribution(array.shape)
    edges = {
        axis: [min(chunks[axis][bisect_left(chunks[axis], at)], own[-1]) for at in own]
        for axis, own in edges_of(usual).items()
    }
    on_blocks(_write, [split_as(array, cut_at(array.shape, edges, usual.owners))], place)
    return True
