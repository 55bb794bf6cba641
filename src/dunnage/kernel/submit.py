"""A launch and its event in one compiled call, which saves four trips through Python."""

import array
import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial

from .definition import Int
from .host import host_function
from .language import Kernel, Pointer
from .types import i32, i64
from .values import Value

# The driver's functions that a launch's words start with. Then come the words below.
FUNCTIONS = ("cuCtxGetCurrent", "cuLaunchKernel", "cuStreamIsCapturing", "cuEventRecord")
_CURRENT, _LAUNCH, _CAPTURING, _RECORD, _CONTEXT, _KERNEL, _BLOCKS, _THREADS, _PARAMETERS = range(9)


def submit(k: Kernel, words: Pointer, stream: Int, event: Int) -> Value:
    """Returns 0 if it did nothing, 1 if it launched, 2 if it also recorded, or minus an error."""
    words, zero, one = words.of(i64), k.constant(0), k.constant(1)
    context, capturing = k.stack(i64, 1), k.stack(i32, 1)
    k.leave_if(k.call(words[_CURRENT], context, result=i32) != 0)
    k.leave_if(context[0] != words[_CONTEXT])
    grid = (words[_BLOCKS], one, one, words[_THREADS], one, one)
    rest = (zero, stream, words[_PARAMETERS], zero)
    status = k.variable(k.call(words[_LAUNCH], words[_KERNEL], *grid, *rest, result=i32))
    done = k.variable(1)
    with k.when((status.value == 0) & (event != 0)):
        status.value = k.call(words[_CAPTURING], stream, capturing, result=i32)
        with k.when(status.value == 0), k.when(capturing[0] == 0):
            status.value = k.call(words[_RECORD], event, stream, result=i32)
            done.value = 2
    return (status.value == 0).select(done.value, -status.value.to(i64))


@cache
def _compiled() -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(host_function(submit))


def shortcut(words: Sequence[int]) -> Callable[[int, int], int]:
    """`submit` for one launch, as a function of the stream and the event."""
    own = array.array("Q", words)
    bound = partial(_compiled(), own.buffer_info()[0])
    vars(bound)["keep"] = own
    return bound
