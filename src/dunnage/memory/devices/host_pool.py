"""Large host arrays whose memory is used again, since fresh pages cost more than filling them."""

import math
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .pools import size_class

LEAST_BYTES = 1 << 20
_MOST_IDLE_BYTES, _MOST_IDLE_BLOCKS = 256 << 20, 64
_LINE = 64

# Each change is one atomic deque call, so no lock is needed against threads or finalizers.
_idle: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_IDLE_BLOCKS)


class _Lease:
    """The base of an array and of its views. When they have all gone, the block is idle."""

    def __init__(self, block: NDArray[np.uint8], nbytes: int) -> None:
        self._block, start = block, block.ctypes.data
        data = (start + -start % _LINE, False)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": data,
        }

    def __del__(self, idle: Any = _idle, most: int = _MOST_IDLE_BYTES) -> None:
        idle.append(self._block)
        try:
            while sum([block.size for block in idle.copy()]) > most:
                idle.popleft()
        except IndexError:
            pass


def new_host_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`np.empty`, but a large one does not own its memory."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not LEAST_BYTES <= nbytes <= _MOST_IDLE_BYTES // 2:
        return np.empty(shape, dtype)
    return (
        np.asarray(_Lease(_take_block(size_class(nbytes) + _LINE), nbytes))
        .view(dtype)
        .reshape(shape)
    )


def _take_block(size: int) -> NDArray[np.uint8]:
    """The latest block of that size, which is the likeliest to be cached."""
    others = []
    try:
        while (block := _idle.pop()).size != size:
            others.append(block)
    except IndexError:
        block = np.empty(size, np.uint8)
    _idle.extend(reversed(others))
    return block


def clear_host_pool() -> None:
    _idle.clear()
