"""A compiled entry point to a plan's host program, which saves short calls Python's overhead."""

import array
import ctypes
import mmap
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ...kernel import (
    Int,
    Kernel,
    Pointer,
    State,
    Type,
    Value,
    boolean,
    builtin,
    i32,
    i64,
    thread_count,
    u8,
)
from ...memory import NumpyStruct, View
from ..cpu.program import THREAD_WORK, HostProgram, run_alone
from .watching import Watch, words_differ

# The words of an entry's state.
_PROGRAM, _SLOTS, _NBYTES, _SPANS, _SPAN_COUNT, _WATCHED, _THREADS = range(7)
_TYPES, _ARRAY_TYPE, _BYTE_TYPE, _REQUEST, _ARRAY_FLAGS = range(7, 12)

# Py_buffer's words, and what PyObject_GetBuffer is asked for.
_BUFFER_WORDS, _DATA, _LENGTH, _FORMAT = 10, 0, 2, 5
_CONTIGUOUS_WITH_FORMAT, _WRITABLE = 0x3C, 0x1

_PLAIN_TYPES = (np.ndarray, bytes, bytearray, memoryview, mmap.mmap, array.array)
_NUMBER_CODES = b"Bbc?hHiIlLqQefdg"

_plain_types = array.array("q", map(id, _PLAIN_TYPES))
_one = ctypes.c_int64(1)
_KINDS = (_plain_types.buffer_info()[0], id(np.ndarray), id(np.dtype(np.uint8)))
# The last words, for packing and for unpacking.
_CONSTANTS = (
    (*_KINDS, _CONTIGUOUS_WITH_FORMAT | _WRITABLE, NumpyStruct.CONTIGUOUS | NumpyStruct.WRITEABLE),
    (*_KINDS, _CONTIGUOUS_WITH_FORMAT, NumpyStruct.CONTIGUOUS),
)


def enter(k: Kernel, bound: Int, message: Pointer) -> Value:
    """Run the program and return True, or return False to leave the call to the general path."""
    state = k.pointer(k.call("PyLong_AsVoidPtr", bound), i64)
    buffer, exported = k.stack(i64, _BUFFER_WORDS), k.variable(0, boolean)
    usable = k.variable(_read_bytes_array(k, state, message, buffer))
    # A subclass may mean more than its bytes, as a masked array does.
    kind, types = message.of(i64)[NumpyStruct.TYPE // 8], k.pointer(state[_TYPES], i64)
    plain = reduce(operator.or_, (kind == types[n] for n in range(len(_PLAIN_TYPES))))
    with k.when(~usable.value & plain):
        status = k.call("PyObject_GetBuffer", message, buffer, state[_REQUEST].to(i32), result=i32)
        exported.value = usable.value = status == 0
        with k.when(status != 0):
            k.call("PyErr_Clear")
        with k.when(status == 0), k.when(buffer[_FORMAT] != 0):
            text = k.pointer(buffer[_FORMAT], u8)
            text += (text[0] == ord("Z")).to(i64)
            usable.value = reduce(operator.or_, (text[0] == code for code in _NUMBER_CODES))
            with k.when(usable.value):
                usable.value = text[1] == 0
    with k.when(usable.value):
        usable.value = _may_run(k, state, buffer)
    with k.when(usable.value):
        run_alone(k, k.pointer(state[_PROGRAM], i64), buffer[_DATA], state[_SLOTS])
    with k.when(exported.value):
        k.call("PyBuffer_Release", buffer)
    return k.call("PyBool_FromLong", usable.value.to(i64))


def _read_bytes_array(k: Kernel, state: Pointer, message: Pointer, buffer: Pointer) -> Value:
    """Fill `buffer` for a flat NumPy array of bytes, in half the buffer protocol's time."""
    found = k.variable(0, boolean)

    def field(offset: int, type: Type = i64) -> Value:
        return (message + offset).of(type)[0]

    with k.when(field(NumpyStruct.TYPE) == state[_ARRAY_TYPE]):
        flags = field(NumpyStruct.FLAGS, i32).to(i64) & state[_ARRAY_FLAGS]
        flat = (field(NumpyStruct.NDIM, i32) == 1) & (flags == state[_ARRAY_FLAGS])
        with k.when(flat & (field(NumpyStruct.DTYPE) == state[_BYTE_TYPE])):
            buffer[_DATA] = field(NumpyStruct.DATA)
            buffer[_LENGTH] = k.pointer(field(NumpyStruct.SHAPE), i64)[0]
            found.value = 1
    return found.value


def _may_run(k: Kernel, state: Pointer, buffer: Pointer) -> Value:
    """Whether the fast path applies.

    The message must have the right size and overlap no array, no array may have moved, and one
    thread must be enough.
    """
    start, stop = buffer[_DATA], buffer[_DATA] + buffer[_LENGTH]
    alone = k.pointer(state[_THREADS], i64)[0] == 1
    allowed = k.variable((buffer[_LENGTH] == state[_NBYTES]) & alone)
    spans = k.pointer(state[_SPANS], i64)
    for n in k.range(0, state[_SPAN_COUNT]):
        allowed.value &= (stop <= spans[2 * n]) | (spans[2 * n + 1] <= start)
    return allowed.value & ~words_differ(k, k.pointer(state[_WATCHED], i64))


def host_entry(
    program: HostProgram,
    views: Sequence[View],
    watch: Watch,
    bounds: Sequence[tuple[int, int]],
    nbytes: int,
    unpacking: bool,
) -> Callable[[object], object]:
    """A function of the message that runs `program` on these views, if nothing is amiss."""
    slots, spans = array.array("q", [view.address for view in views] + [0]), array.array("q")
    for view, (low, high) in zip(views, bounds, strict=True):
        spans.extend((view.address + low, view.address + high))
    # Work that is large enough for threads takes this path only while the thread count is 1.
    threads = ctypes.addressof(_one if program.work < THREAD_WORK else thread_count)
    own = (program.state, slots.buffer_info()[0], nbytes, spans.buffer_info()[0], len(views))
    words = array.array("q", (*own, watch.words, threads, *_CONSTANTS[unpacking]))
    state = State(words.buffer_info()[0])
    state.keep = (words, slots, spans, watch, program, views)
    return builtin(enter, state)
