"""NumPy's and PyTorch's own structs. Reading them takes a tenth of the time of asking in Python.

Each layout is checked against real arrays first. Where it is unknown, callers ask in Python.
"""

import ctypes
import sys
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..torch_internals import outside_modes

# The address space as an array of words, from address 8 on. Indexing it is faster than ctypes.
all_words = memoryview((ctypes.c_int64 * (sys.maxsize >> 3)).from_address(0x8)).cast("B").cast("q")


def word_at(address: int) -> int:
    """The word at an address that is a multiple of 8."""
    return all_words[(address >> 3) - 1]


class NumpyStruct:
    """Offsets and flags that are part of NumPy's binary interface."""

    TYPE, DATA, NDIM, SHAPE, STRIDES, DTYPE, FLAGS = (
        object.__basicsize__ + 8 * n for n in (-1, 0, 1, 2, 3, 5, 6)
    )
    # In a dtype.
    ITEM_SIZE, HASH = object.__basicsize__ + 24, object.__basicsize__ + 48
    CONTIGUOUS, WRITEABLE = 0x1, 0x400
    known = False


def _numpy_is_known() -> bool:
    probe, struct = np.empty(3), NumpyStruct
    found = [word_at(id(probe) + offset) for offset in (struct.TYPE, struct.DATA, struct.DTYPE)]
    found += (ctypes.c_int.from_address(id(probe) + at).value for at in (struct.NDIM, struct.FLAGS))
    found.append(word_at(id(text := np.dtype("S77")) + struct.ITEM_SIZE) - text.itemsize)
    found.append(hash(text) - word_at(id(text) + struct.HASH))
    return found == [id(np.ndarray), probe.ctypes.data, id(probe.dtype), 1, probe.flags.num, 0, 0]


NumpyStruct.known = _numpy_is_known()
_GEOMETRY = attrgetter("DATA", "FLAGS", "DTYPE", "NDIM", "SHAPE", "STRIDES")(NumpyStruct)


def numpy_words(array: NDArray[Any]) -> list[int] | None:
    """The addresses of the words that hold an array's geometry.

    A word is safe to read only if those before it in the list are unchanged.
    """
    start, length = id(array), 8 * array.ndim
    if not NumpyStruct.known:
        return None
    words = [start + field for field in _GEOMETRY]
    shape, strides = word_at(words[-2]), word_at(words[-1])
    return [*words, *range(shape, shape + length, 8), *range(strides, strides + length, 8)]


# A TensorImpl has room for the sizes and the strides of this many axes, and points to any more.
INLINE_AXES = 5


class TorchStruct(NamedTuple):
    """Offsets in a tensor's PyObject, in its TensorImpl, and in its StorageImpl."""

    impl: int
    storage: int
    ndim: int
    data: int
    nbytes: int

    @property
    def sizes(self) -> int:
        return self.ndim + 8

    @property
    def strides(self) -> int:
        return self.sizes + 8 * INLINE_AXES

    @property
    def offset(self) -> int:
        return self.strides + 8 * INLINE_AXES

    @property
    def kind(self) -> tuple[int, int]:
        """The word with the type and the device, and the one with the dispatch keys."""
        return self.offset + 16, self.offset + 24


@cache
def torch_struct() -> TorchStruct | None:
    """The layout is no part of PyTorch's interface, so it is found by looking at some tensors."""
    try:
        return _found_struct()
    except AttributeError:
        return None


def _found_struct() -> TorchStruct | None:
    torch = sys.modules["torch"]
    with outside_modes():
        whole = torch.empty((7, 11, 13), dtype=torch.complex64, device="cpu")
        probe, storage = whole[1:, 2:, 3:], whole.untyped_storage()
        others = (probe.view(torch.float64), probe.conj(), torch.empty(1, device="meta"))

    def find(start: int, count: int, value: int) -> int:
        return next((at for at in range(8, 8 * count, 8) if word_at(start + at) == value), 0)

    impl = probe._cdata
    struct = TorchStruct(
        find(id(probe), 4, impl),
        find(impl, 4, storage._cdata),
        find(impl, 12, probe.ndim),
        find(storage._cdata, 4, storage.data_ptr()),
        find(storage._cdata, 8, storage.nbytes()),
    )
    if not all(struct):
        return None
    places = [start + 8 * n for start in (struct.sizes, struct.strides) for n in range(3)]
    found = [word_at(impl + at) for at in (*places, struct.offset, struct.offset + 8)]
    if found != [*probe.shape, *probe.stride(), probe.storage_offset(), probe.numel()]:
        return None
    kind, keys = struct.kind
    # The type is in the lowest byte, and the device's kind (0 for the host) in the third.
    differ = (word_at(others[0]._cdata + kind) ^ word_at(impl + kind)) & 0xFF
    differ = differ and word_at(others[1]._cdata + keys) != word_at(impl + keys)
    differ = (
        differ
        and not word_at(impl + kind) & 0xFF_0000
        and word_at(others[2]._cdata + kind) & 0xFF_0000
    )
    return struct if differ else None


def torch_words(tensor: Any, storage: Any) -> list[int] | None:
    """As `numpy_words`, for a tensor and its storage."""
    if (struct := torch_struct()) is None:
        return None
    impl, ndim = tensor._cdata, tensor.ndim
    if ndim > INLINE_AXES or word_at(impl + struct.storage) != storage._cdata:
        return None
    fields = [struct.storage, struct.ndim, struct.offset, *struct.kind]
    fields += (start + 8 * n for start in (struct.sizes, struct.strides) for n in range(ndim))
    # After the data comes its deleter, which changes where memory becomes copied on write.
    held = (storage._cdata + field for field in (struct.data, struct.data + 8, struct.nbytes))
    return [id(tensor) + struct.impl, *(impl + field for field in fields), *held]
