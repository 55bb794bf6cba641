"""Files and stores, a slab at a time. Ranks that can open a file read or write their own parts."""

import os
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from ...files import whole_file
from ...sharded import Sliced, sliced_slabs
from ..forms import CODES, dense_form
from ..recording.arrays import ndarray, new_array
from ..recording.settings import HOST, settings
from ..recording.transfers import readable
from .conversions import asarray
from .split import sources
from .split.stores import written_by_all
from .split_calls import is_split


def store(a: ArrayLike, target: Sliced) -> None:
    """Write an array into an h5py or zarr array of the same shape, a slab at a time.

    `np.array(target)` reads it back.

    Raises:
        ValueError: if the shapes differ.
        TypeError: if the target's type is of another kind, such as integers for floats.

    >>> import dunnage.numpy, numpy
    >>> target = numpy.zeros(3)
    >>> dunnage.numpy.store(dunnage.numpy.arange(3), target)
    >>> target
    array([0., 1., 2.])
    """
    _store(asarray(a), target)


def _store(a: Any, target: Any) -> None:
    if tuple(target.shape) != a.shape:
        raise ValueError(f"the array has the shape {a.shape}, but the target {tuple(target.shape)}")
    if not np.can_cast(a.dtype, target.dtype, "same_kind"):
        raise TypeError(
            f"{a.dtype} does not fit a target of {target.dtype}; convert it with astype"
        )
    if is_split(a) and written_by_all(a, target):
        return
    for key in sliced_slabs(target, a.shape, a.dtype) if a.shape else [...]:
        part = a[key]
        target[key] = readable(part) if type(part) is ndarray else part


def save(file: Any, arr: Any, allow_pickle: bool = True) -> Any:
    if type(arr) is not ndarray or arr._storage.tape is HOST or not arr.ndim:
        return NotImplemented
    header, tape = npy.header_data_from_array_1_0(arr._form.stand_in()), arr._storage.tape
    rows, named = arr.T if header["fortran_order"] else arr, not hasattr(file, "write")
    if named:
        name = os.fsdecode(file)
        file = whole_file(name if name.endswith(".npy") else f"{name}.npy")
    with file if named else nullcontext(file) as output:
        npy.write_array_header_1_0(output, header)
        # The ranks can only write to a temporary file of ours, not to a pipe or a descriptor.
        own = named and str(output.name).endswith(".partial") and tape.split and arr.size
        if own and sources.all_can_open(tape, output.name):
            output.flush()
            sources.write_blocks(rows, output.name, output.tell())
            return None
        for key in sliced_slabs(None, rows.shape, rows.dtype):
            output.write(readable(rows[key]).tobytes())
    return None


_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def load(file: Any, mmap_mode: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Load a large .npy file. Any other file is left to NumPy, which also reports the errors."""
    named, tape = isinstance(file, (str, os.PathLike)), settings.tape
    seekable = os.path.isfile(file) if named else getattr(file, "seekable", bool)()
    usual = mmap_mode is None and len(args) < 2 and kwargs.keys() <= {"allow_pickle"}
    if not (usual and tape.remote and seekable):
        return NotImplemented
    with open(file, "rb") if named else nullcontext(file) as source:
        before = source.tell()
        try:
            shape, fortran, dtype = _HEADERS[npy.read_magic(source)](source)
            start, form = source.tell(), dense_form(shape[:: -1 if fortran else 1], dtype)
            large = dtype in CODES and shape and form.nbytes >= max(settings.split_bytes, 1)
            large = large and source.seek(0, os.SEEK_END) >= start + form.nbytes
        except (KeyError, ValueError):
            large = False
        source.seek(start if large else before)
        if not large:
            return NotImplemented
        name = os.path.abspath(file) if named and tape.split else ""
        if name and sources.all_can_open(tape, name, sources.identity_of(name)):
            rows = sources.made_by(sources.from_npy, tape, form, name, start, form.shape, dtype)
        else:
            rows = new_array(form, tape)
            for key in sliced_slabs(None, form.shape, dtype):
                part = rows[key]
                part[...] = np.frombuffer(source.read(part.nbytes), dtype).reshape(part.shape)
    rows._form = rows.T._form if fortran else form
    return rows
