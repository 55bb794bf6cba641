"""Writing an array a slab at a time."""

import os
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...files import whole_file
from ...sharded import Sliced, sliced_slabs
from ..recording.arrays import ndarray
from ..recording.settings import HOST
from ..recording.transfers import readable
from .conversions import asarray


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
    for key in sliced_slabs(target, a.shape, a.dtype) if a.shape else [...]:
        part = a[key]
        target[key] = readable(part) if type(part) is ndarray else part


def save(file: Any, arr: Any, allow_pickle: bool = True) -> Any:
    if type(arr) is not ndarray or arr._storage.tape is HOST or not arr.ndim:
        return NotImplemented
    header = np.lib.format.header_data_from_array_1_0(arr._form.stand_in())
    rows = arr.T if header["fortran_order"] else arr
    if not hasattr(file, "write"):
        name = os.fspath(file)
        file = whole_file(name if name.endswith(".npy") else f"{name}.npy")
    else:
        file = nullcontext(file)
    with file as output:
        np.lib.format.write_array_header_1_0(output, header)
        for key in sliced_slabs(None, rows.shape, rows.dtype):
            output.write(readable(rows[key]).tobytes())
    return None
