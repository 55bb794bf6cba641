"""The structure of a call's arrays: all that its checks and kernels depend on, except addresses.

Arrays of one structure pass the same checks and take the same moves. If two arrays' address ranges
overlap, their distance is part of the structure too. Compiled code reads it from NumPy's and
PyTorch's structs.
"""

import array
import struct
import sys
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...kernel import Int, Kernel, Pointer, Value, Variable, builtin, i32, i64
from ...layout import clusters
from ...memory import INLINE_AXES, NumpyStruct, View, torch_struct, view_readers, word_at

# The structure, or None if it is unknown; the addresses as 64-bit words; and any views made.
Identified = tuple[Hashable | None, bytes, list[View] | None]

_MOST_ARRAYS, _MOST_AXES, _MOST_TYPES = 32, 8, 256
_KEY_WORDS = _MOST_ARRAYS * (6 + 2 * _MOST_AXES + _MOST_ARRAYS)

# The compiled code's state: the addresses of ndarray, Tensor and None, the offsets in PyTorch's
# structs, and the item size of each tensor type.
_ARRAY, _TENSOR, _NONE, _IMPL, _STORAGE, _NDIM, _DATA, _NBYTES, _SIZES = range(9)
_state = array.array(
    "q", [id(np.ndarray) * NumpyStruct.known, 0, id(None)] + [0] * (5 + _MOST_TYPES)
)

_UNKNOWN: Identified = (None, b"", None)
_pack_word = struct.Struct("q").pack


class _Key(NamedTuple):
    words: Pointer
    length: Variable

    def add(self, *words: Value) -> None:
        for word in words:
            self.words[self.length.value] = word
            self.length.value += 1


def _field(k: Kernel, base: Value, offset: Value | int) -> Value:
    return k.pointer(base + offset, i64)[0]


def _add_axes(
    k: Kernel, key: _Key, ndim: Value, shape: Value, strides: Value, unit: Value | int
) -> tuple[Value, Value]:
    """Returns the offsets of the lowest item and of the highest."""
    low, high = k.variable(0), k.variable(0)
    key.add(ndim)
    for axis in k.range(0, ndim):
        count, stride = _field(k, shape, 8 * axis), _field(k, strides, 8 * axis)
        key.add(count, stride)
        reach = (count - 1).maximum(0) * stride * unit
        low.value += reach.minimum(0)
        high.value += reach.maximum(0)
    return low.value, high.value


def _read_array(k: Kernel, key: _Key, item: Value, place: Pointer) -> Value:
    """Set `place` to the address and the bounds. Returns whether the array could be read."""
    ndim = _field(k, item, NumpyStruct.NDIM).to(i32).to(i64)
    dtype, address = _field(k, item, NumpyStruct.DTYPE), _field(k, item, NumpyStruct.DATA)
    # Renaming a record's fields in place resets the type's hash.
    writable = _field(k, item, NumpyStruct.FLAGS) & NumpyStruct.WRITEABLE
    key.add(dtype, _field(k, dtype, NumpyStruct.HASH), writable)
    axes = (_field(k, item, offset) for offset in (NumpyStruct.SHAPE, NumpyStruct.STRIDES))
    low, high = _add_axes(k, key, ndim.minimum(_MOST_AXES), next(axes), next(axes), 1)
    size = _field(k, dtype, NumpyStruct.ITEM_SIZE)
    place[0], place[1], place[2] = address, address + low, address + high + size
    return ndim <= _MOST_AXES


def _read_tensor(k: Kernel, key: _Key, item: Value, place: Pointer, state: Pointer) -> Value:
    impl, readable = _field(k, item, state[_IMPL]), k.variable(k.constant(0) != 0)
    storage, sizes = _field(k, impl, state[_STORAGE]), impl + state[_NDIM] + 8
    ndim, rest = _field(k, sizes, -8), sizes + 16 * INLINE_AXES
    # The type and the device, with the flags above them left out.
    kind = _field(k, rest, 16) & 0xFFFF_FFFF
    size = state[_SIZES + (kind & (_MOST_TYPES - 1))]
    with k.when((storage != 0) & (ndim <= INLINE_AXES) & (size != 0)):
        start = _field(k, storage, state[_DATA])
        address = start + _field(k, rest, 0) * size
        # The deleter marks copy-on-write memory. On a GPU, the word size depends on alignment.
        on_gpu = (kind >> 16) & 0xFF != 0
        deleter, keys = _field(k, storage, state[_DATA] + 8), _field(k, rest, 24)
        key.add(kind, keys, deleter, on_gpu.select(address & 15, 0))
        _, high = _add_axes(k, key, ndim, sizes, sizes + 8 * INLINE_AXES, size)
        place[0], place[1], place[2] = address, address, address + high + size
        readable.value = (start != 0) & (place[2] <= start + _field(k, storage, state[_NBYTES]))
    return readable.value


def read_structure(k: Kernel, bound: Int, arrays: Int) -> Value:
    """Returns an Identified for a tuple of arrays, or None if any of them cannot be read here."""
    state = k.pointer(k.call("PyLong_AsVoidPtr", bound), i64)
    count, key = k.call("PyTuple_Size", arrays), _Key(k.stack(i64, _KEY_WORDS), k.variable(0))
    places, addresses = k.stack(i64, 3 * _MOST_ARRAYS), k.stack(i64, _MOST_ARRAYS)
    readable = k.variable(count <= _MOST_ARRAYS)
    for n in k.range(0, count):
        item, place = k.call("PyTuple_GetItem", arrays, n), places + 3 * n
        kind = _field(k, item, NumpyStruct.TYPE)
        readable.value &= (kind == state[_ARRAY]) | (kind == state[_TENSOR])
        with k.when(readable.value):
            for is_array in k.cases(kind == state[_ARRAY]):
                readable.value = (
                    _read_array(k, key, item, place)
                    if is_array
                    else _read_tensor(k, key, item, place, state)
                )
            addresses[n] = place[0]
            for m in k.range(0, n):
                other = places + 3 * m
                with k.when((other[1] < place[2]) & (place[1] < other[2])):
                    key.add(-1 - m, place[0] - other[0])
    result, none = k.variable(0), state[_NONE]
    for known in k.cases(readable.value):
        if not known:
            k.call("Py_IncRef", none)
            result.value = none
            continue
        parts = [
            k.call("PyBytes_FromStringAndSize", words, 8 * length)
            for words, length in ((key.words, key.length.value), (addresses, count))
        ]
        with k.when((parts[0] != 0) & (parts[1] != 0)):
            result.value = k.call("PyTuple_New", k.constant(3))
        with k.when(result.value != 0):
            k.call("Py_IncRef", none)
            for at, part in enumerate((*parts, none)):
                k.call("PyTuple_SetItem", result.value, k.constant(at), part)
    return result.value


def _read_structure(arrays: object) -> Any:
    """The first call puts the compiled function in this one's place."""
    globals()["_read_structure"] = builtin(read_structure, _state.buffer_info()[0])
    return _read_structure(arrays)


def identify(arrays: tuple[object, ...]) -> Identified:
    """The structure and the addresses of some arrays, or of views. It is unknown for selections."""
    found: Identified | None = _read_structure(arrays)
    if found is not None:
        return found
    views = []
    for each in arrays:
        reader = view_readers.get(type(each))
        if reader is None:
            return _UNKNOWN
        views.append(reader(each))
    if len(views) == 1:
        return _view_structure(views[0]), _pack_word(views[0].address), views
    bounds, distances = [view.bounds() for view in views], []
    for (_, high), (low, _) in pairwise(sorted(bounds)):
        if low < high:
            distances = sorted(
                (n, group[0], views[n].address - views[group[0]].address)
                for group in clusters(range(len(views)), bounds.__getitem__)
                for n in group[1:]
            )
            break
    return (*map(_view_structure, views), *distances), addresses_of(views), views


def _view_structure(view: View) -> tuple[Any, ...]:
    place = view.gpu and (view.gpu, view.address & 15)
    return view.shape, view.strides, view.dtype, view.readonly, view.library, place


def addresses_of(views: Sequence[View]) -> bytes:
    return array.array("q", [view.address for view in views]).tobytes()


def register_tensor_type(tensor: Any) -> None:
    """Let the compiled code read tensors of this type, which Python has found to be sound."""
    layout = torch_struct()
    if layout is not None:
        _state[_IMPL:_SIZES] = array.array("q", layout)
        kind = word_at(tensor._cdata + layout.kind[0]) & (_MOST_TYPES - 1)
        _state[_SIZES + kind] = tensor.element_size()
        _state[_TENSOR] = id(sys.modules["torch"].Tensor)
