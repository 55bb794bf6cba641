"""NumPy's array struct. Reading it takes a tenth of the time of any way through Python."""

import ctypes

import numpy as np


class NumpyStruct:
    """Offsets and flags that are part of NumPy's binary interface."""

    TYPE, DATA, NDIM, SHAPE, DTYPE, FLAGS = (
        object.__basicsize__ + 8 * n for n in (-1, 0, 1, 2, 5, 6)
    )
    CONTIGUOUS, WRITEABLE = 0x1, 0x400


def _check() -> None:
    probe = np.empty(3)

    def word(offset: int) -> int:
        return ctypes.c_size_t.from_address(id(probe) + offset).value

    def number(offset: int) -> int:
        return ctypes.c_int.from_address(id(probe) + offset).value

    found = [*map(word, (NumpyStruct.TYPE, NumpyStruct.DATA, NumpyStruct.DTYPE))]
    found += map(number, (NumpyStruct.NDIM, NumpyStruct.FLAGS))
    if found != [id(np.ndarray), probe.ctypes.data, id(probe.dtype), 1, probe.flags.num]:
        raise ImportError(f"Dunnage does not know the array struct of NumPy {np.__version__} here")


_check()
