"""Writing NumPy's .npy and .npz formats."""

import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

# Maps a type to one of the same layout that NumPy knows, which is what the file's header names.
_Stored = Callable[[np.dtype[Any]], np.dtype[Any]]


def npy_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype`, repacked if its fields overlap or are out of order, which .npy cannot describe."""
    try:
        dtype.descr  # noqa: B018
    except ValueError:
        return np.dtype([(n, npy_dtype(dtype[n].base), dtype[n].shape) for n in dtype.names or ()])
    return dtype


def write_npy(file: IO[bytes], array: NDArray[Any], stored: _Stored) -> None:
    file.write(npy_header(array.shape, npy_dtype(stored(array.dtype))))
    array = array.astype(npy_dtype(array.dtype), "C", copy=False)
    if array.nbytes:
        file.write(array.reshape(-1).view(np.uint8).data)


def write_archive(file: IO[bytes], arrays: Mapping[str, NDArray[Any]], stored: _Stored) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, array, stored)


def npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """The start of a .npy file. NumPy's own public writers refuse non-Latin field names."""
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    text = ascii(fields).encode()
    version, width = (1, 2) if len(text) < 60_000 else (2, 4)
    text += b" " * (-(len(text) + 9 + width) % 64) + b"\n"
    return np.lib.format.magic(version, 0) + len(text).to_bytes(width, "little") + text
