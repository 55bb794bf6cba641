"""A compiled way into a host plan, which checks the message and moves it without Python's help."""

import array
import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from ..kernel import Int, Kernel, Pointer, Value, builtin, i32, i64, thread_count, u8
from ..memory import NUMPY_FLAGS, NUMPY_WRITEABLE, View
from .host_program import THREAD_WORK, HostProgram

# The words of an entry's state.
(_KERNEL, _TABLE, _SLOTS, _NBYTES, _REQUEST, _SPANS, _SPAN_COUNT, _FLAGS, _FLAG_COUNT) = range(9)
_THREADS, _UNLOCK, _WORDS = 9, 10, 11

# Py_buffer's words, and what PyObject_GetBuffer is asked for.
_BUFFER_WORDS, _DATA, _LENGTH, _FORMAT = 10, 0, 2, 5
_CONTIGUOUS_WITH_FORMAT, _WRITABLE = 0x3C, 0x1

# Below this much work, handing the GIL over would cost more than it frees.
_UNLOCK_WORK = 1 << 18

_one = ctypes.c_int64(1)


def enter(k: Kernel, bound: Int, message: Int) -> Value:
    """Run the program and return True, or return False for the general path to look into it."""
    state = k.pointer(k.call("PyLong_AsVoidPtr", bound), i64)
    buffer, done = k.stack(i64, _BUFFER_WORDS), k.variable(0)
    failed = k.call("PyObject_GetBuffer", message, buffer, state[_REQUEST].to(i32), result=i32) != 0
    for fails in k.cases(failed):
        if fails:
            k.call("PyErr_Clear")
            continue
        with k.when(_all_is_well(k, state, buffer)):
            arguments = k.stack(i64, 3)
            arguments[0], arguments[1], arguments[2] = state[_TABLE], buffer[_DATA], state[_SLOTS]
            saved = k.variable(0)
            with k.when(state[_UNLOCK] != 0):
                saved.value = k.call("PyEval_SaveThread")
            k.call(state[_KERNEL], arguments, k.constant(0), k.constant(1))
            with k.when(state[_UNLOCK] != 0):
                k.call("PyEval_RestoreThread", saved.value)
            done.value = 1
        k.call("PyBuffer_Release", buffer)
    return k.call("PyBool_FromLong", done.value)


def _all_is_well(k: Kernel, state: Pointer, buffer: Pointer) -> Value:
    start, stop = buffer[_DATA], buffer[_DATA] + buffer[_LENGTH]
    well = k.variable(
        (buffer[_LENGTH] == state[_NBYTES]) & (k.pointer(state[_THREADS], i64)[0] == 1)
    )
    with k.when(buffer[_FORMAT] != 0):
        # Objects, and records that might hold them, are no message.
        code = k.pointer(buffer[_FORMAT], u8)[0]
        well.value &= (code != ord("O")) & (code != ord("T"))
    spans, flags = k.pointer(state[_SPANS], i64), k.pointer(state[_FLAGS], i64)
    for n in k.range(0, state[_SPAN_COUNT]):
        well.value &= (stop <= spans[2 * n]) | (spans[2 * n + 1] <= start)
    for n in k.range(0, state[_FLAG_COUNT]):
        well.value &= k.pointer(flags[n], i32)[0] & NUMPY_WRITEABLE != 0
    return well.value


class _State(int):
    """The address of an entry's state. The compiled function holds this, and so all it uses."""

    keep: object


def host_entry(
    program: HostProgram,
    views: Sequence[View],
    bounds: Sequence[tuple[int, int]],
    nbytes: int,
    unpacking: bool,
) -> Callable[[object], object]:
    """A function of the message that runs `program` on these views, if nothing is amiss."""
    slots = array.array("q", [*(view.address for view in views), 0])
    spans = array.array("q")
    for view, (low, high) in zip(views, bounds, strict=True):
        spans.extend((view.address + low, view.address + high))
    written = [view.array for view in views if unpacking and isinstance(view.array, np.ndarray)]
    flags = array.array("q", [id(target) + NUMPY_FLAGS for target in written])

    words = array.array("q", [0] * _WORDS)
    words[_KERNEL], words[_TABLE] = program.kernel.address, program.table_address
    words[_SLOTS], words[_NBYTES] = slots.buffer_info()[0], nbytes
    words[_REQUEST] = _CONTIGUOUS_WITH_FORMAT | (0 if unpacking else _WRITABLE)
    words[_SPANS], words[_SPAN_COUNT] = spans.buffer_info()[0], len(views)
    words[_FLAGS], words[_FLAG_COUNT] = flags.buffer_info()
    # Work that threads could share comes this way only while there is one thread.
    words[_THREADS] = ctypes.addressof(_one if program.work < THREAD_WORK else thread_count)
    words[_UNLOCK] = program.work >= _UNLOCK_WORK
    state = _State(words.buffer_info()[0])
    state.keep = (words, slots, spans, flags, program, views)
    return builtin(enter, state)
