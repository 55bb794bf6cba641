"""One compiled call that launches several kernels, and then records an event or waits."""

import array
import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from ...memory import WAIT, Launch
from .. import counting
from ..counting import COUNTERS_ADDRESS, KERNELS
from ..language.definition import Int
from ..language.kernels import Kernel, Pointer
from ..language.types import i32, i64
from ..language.values import Value
from ..targets.host import host_function

# Every GPU accepts at least 4 KiB of kernel arguments.
MOST_WORDS = 512

# The words for `submit` start with these functions of the driver. Then come the context, the
# counters' address, the number of launches, and the launches.
FUNCTIONS = (
    "cuCtxGetCurrent",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuLaunchKernel",
    "cuStreamIsCapturing",
    "cuEventRecord",
    "cuThreadExchangeStreamCaptureMode",
    "cuStreamSynchronize",
)
_CURRENT, _PUSH, _POP, _LAUNCH, _CAPTURING, _RECORD, _EXCHANGE, _SYNCHRONIZE = range(8)
_CONTEXT, _COUNTERS, _COUNT, _LAUNCHES = range(8, 12)
# A launch is these words, then its arguments, then the slots whose addresses follow those.
_KERNEL, _BLOCKS, _THREADS, _ARGUMENTS, _SLOTS, _HEADER = range(6)
_RELAXED = 2


def submit(k: Kernel, words: Pointer, addresses: Pointer, stream: Int, event: Int) -> Value:
    """Returns 1 if it recorded the event or waited, 0 if it only launched, or minus an error."""
    words, scratch = words.of(i64), k.stack(i64, 1)
    status, done = k.variable(k.call(words[_CURRENT], scratch, result=i32)), k.variable(0)
    pushed = (status.value == 0) & (scratch[0] != words[_CONTEXT])
    with k.when(pushed):
        status.value = k.call(words[_PUSH], words[_CONTEXT], result=i32)
    pushed &= status.value == 0
    at = k.variable(_LAUNCHES)
    counting.count(k, words[_COUNTERS], KERNELS, words[_COUNT])
    for _ in k.range(0, words[_COUNT]):
        launch = words + at.value
        with k.when(status.value == 0):
            status.value = _launch(k, words[_LAUNCH], launch, addresses.of(i64), stream)
        at.value += _HEADER + launch[_ARGUMENTS] + launch[_SLOTS]
    for waiting in k.cases(event == WAIT):
        if waiting:
            # Wait even after an error, since earlier launches may be using the arrays. Relaxed
            # capture mode keeps the wait from invalidating a graph capture on another stream.
            scratch[0] = _RELAXED
            k.call(words[_EXCHANGE], scratch, result=i32)
            ended = k.call(words[_SYNCHRONIZE], stream, result=i32)
            k.call(words[_EXCHANGE], scratch, result=i32)
            status.value, done.value = (status.value == 0).select(ended, status.value), 1
            continue
        with k.when((status.value == 0) & (event != 0)):
            status.value = k.call(words[_CAPTURING], stream, scratch, result=i32)
            with k.when(status.value == 0), k.when(scratch.of(i32)[0] == 0):
                status.value, done.value = k.call(words[_RECORD], event, stream, result=i32), 1
    with k.when(pushed):
        k.call(words[_POP], scratch, result=i32)
    return (status.value == 0).select(done.value, -status.value.to(i64))


def _launch(
    k: Kernel, function: Value, launch: Pointer, addresses: Pointer, stream: Value
) -> Value:
    arguments, parameters, count = k.stack(i64, MOST_WORDS), k.stack(i64, 1), launch[_ARGUMENTS]
    for n in k.range(0, count):
        arguments[n] = launch[_HEADER + n]
    for n in k.range(count, count + launch[_SLOTS]):
        arguments[n] = addresses[launch[_HEADER + n]]
    parameters[0], zero, one = arguments.address, k.constant(0), k.constant(1)
    grid = (launch[_BLOCKS], one, one, launch[_THREADS], one, one)
    return k.call(function, launch[_KERNEL], *grid, zero, stream, parameters, zero, result=i32)


@cache
def _compiled() -> Callable[..., int]:
    text, word = ctypes.c_char_p, ctypes.c_int64
    return ctypes.CFUNCTYPE(word, text, text, word, word)(host_function(submit))


def launch_words(
    kernel: int, blocks: int, threads: int, packed: bytes, slots: Sequence[int]
) -> bytes:
    header = array.array("q", (kernel, blocks, threads, len(packed) // 8, len(slots)))
    return header.tobytes() + packed + array.array("q", slots).tobytes()


def submitter(driver: Iterable[int], launches: Sequence[bytes]) -> Callable[[bytes], Launch]:
    """A function from the slots' addresses to a Launch. `driver` has FUNCTIONS and the context."""
    words = array.array("Q", (*driver, COUNTERS_ADDRESS, len(launches))).tobytes() + b"".join(
        launches
    )
    return partial(partial, _compiled(), words)
