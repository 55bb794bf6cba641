"""Writing NumPy's .npy format."""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


def npy_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype`, with its fields put in order if they are not, which a .npy file cannot say."""
    try:
        dtype.descr  # noqa: B018
    except ValueError:
        return np.dtype([(n, npy_dtype(dtype[n].base), dtype[n].shape) for n in dtype.names or ()])
    return dtype


def write_npy(file: IO[bytes], array: NDArray[Any], stored: np.dtype[Any]) -> None:
    """Write an array, under the name of a type of the same layout that NumPy has."""
    array = array.astype(npy_dtype(array.dtype), "C", copy=False)
    file.write(npy_header(array.shape, npy_dtype(stored)))
    if array.nbytes:
        file.write(array.reshape(-1).view(np.uint8).data)


def npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """The start of a .npy file. NumPy's own public writers refuse non-Latin field names."""
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    text = ascii(fields).encode()
    version, width = (1, 2) if len(text) < 60_000 else (2, 4)
    text += b" " * (-(len(text) + 9 + width) % 64) + b"\n"
    return np.lib.format.magic(version, 0) + len(text).to_bytes(width, "little") + text
