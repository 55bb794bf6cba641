"""Python functions of addresses, as custom calls through XLA's foreign function interface.

The offsets are those of xla/ffi/api/c_api.h, whose structs only ever grow at their ends.
"""

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo

from ..kernel import Kernel, Pointer, Value, host_function, i32, i64, name_function
from .internals import abstract_token

# Takes the addresses of the arguments and results, the stream (None on the host), and the GPU's
# ordinal.
Function = Callable[[list[int], int | None, int], object]

_VERSION, _METADATA, _TOKEN, _FAILED_PRECONDITION = (0, 1), 1, 17, 9
_MOST_BUFFERS = 256
# A call's outcome is _UNKNOWN, _DONE or the address of an error message. _INTERRUPTED is passed in
# place of a function's number after Ctrl-C.
_UNKNOWN, _DONE, _INTERRUPTED = 0, 1, -1
# Word offsets in XLA_FFI_CallFrame, its lists, XLA_FFI_Buffer and XLA_FFI_Api, a line for each.
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 1, 2, 3, 5, 10, 15
_COUNT, _ITEMS, _ATTRIBUTE_VALUES = 2, 4, 5
_TYPE, _DATA = 2, 3
_NEW_ERROR, _STREAM, _ORDINAL = 6, 10, 23

_numbers = itertools.count()
_functions: dict[int, Function] = {}
# The functions whose executables are gone, though a last run may not have ended.
_retired: list[int] = []
_threads = threading.local()
# The platforms with calls that carry no token, and so cannot be waited for through one.
unordered_platforms: set[str] = set()
on_failure: list[Callable[[str], object]] = []


def _call_xla(
    k: Kernel, function: Value, first: Value, second: Value | int, size: int
) -> tuple[Value, Value]:
    """Call XLA with a struct of two members. Gives the error, and the second member."""
    struct = k.stack(i64, 4)
    struct[0], struct[1], struct[2], struct[3] = size, 0, first, second
    return k.call(function, struct), struct[3]


def _fill_metadata(k: Kernel, metadata: Pointer) -> None:
    """Report our API version, and no traits, since a command buffer must not record the call."""
    metadata[1], metadata[2], metadata[3] = 24, 0, _VERSION[0] | _VERSION[1] << 32
    (metadata + 4).of(i32)[0] = 0


def handle(k: Kernel, frame: Pointer, *, on_gpu: bool) -> Value:
    frame = frame.of(i64)
    error = k.variable(0)
    extension = k.pointer(frame[_EXTENSION], i64)
    with k.when(frame[_EXTENSION] != 0), k.when(extension[1].to(i32) == _METADATA):
        _fill_metadata(k, k.pointer(extension[3], i64))
        k.leave_if(k.constant(0) == 0)
    api, addresses, count = k.pointer(frame[_API], i64), k.stack(i64, _MOST_BUFFERS), k.variable(0)
    for listed in (frame + _ARGUMENTS, frame + _RESULTS):
        for n in k.range(0, listed[_COUNT]):
            buffer = k.pointer(k.pointer(listed[_ITEMS], i64)[n], i64)
            addresses[count.value] = buffer[_DATA]
            count.value += (buffer[_TYPE].to(i32) != _TOKEN).to(i64)
    # The one attribute is the function's number.
    scalar = k.pointer(k.pointer(frame[_ATTRIBUTES + _ATTRIBUTE_VALUES], i64)[0], i64)
    stream, ordinal = k.constant(0), k.constant(-1)
    if on_gpu:
        failure, stream = _call_xla(k, api[_STREAM], frame[_CONTEXT], 0, 32)
        error.value, ordinal = _call_xla(k, api[_ORDINAL], frame[_CONTEXT], 0, 28)
        error.value = (failure != 0).select(failure, error.value)
    with k.when(error.value == 0):
        number, outcome = k.variable(k.pointer(scalar[1], i64)[0]), k.stack(i64, 1)
        outcome[0] = _UNKNOWN
        # Ctrl-C may strike where the callback cannot catch it.
        with k.loop() as loop:
            k.call(_CALLBACK, number.value, addresses, count.value, stream, ordinal, outcome)
            loop.leave_if(outcome[0] != _UNKNOWN)
            number.value = _INTERRUPTED
        with k.when(number.value == _INTERRUPTED):
            k.call("PyErr_SetInterrupt")
        with k.when(outcome[0] != _DONE):
            error.value, _ = _call_xla(k, api[_NEW_ERROR], outcome[0], _FAILED_PRECONDITION, 28)
    return error.value


_WORD, _WORDS = ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)


@ctypes.CFUNCTYPE(_WORD, _WORD, _WORDS, _WORD, _WORD, _WORD, _WORDS)
def _call(number: int, addresses: Any, count: int, stream: int, ordinal: int, outcome: Any) -> int:
    own = vars(_threads)
    try:
        if not own:
            # Python would otherwise make and free this thread's state at every call.
            own["state"] = ctypes.pythonapi.PyGILState_Ensure()
        if number == _INTERRUPTED:
            raise InterruptedError("Ctrl-C")
        _functions[number](addresses[:count], None if ordinal < 0 else stream, ordinal)
    except KeyboardInterrupt:
        return 0
    except BaseException as error:
        text = f"{type(error).__name__}: {error}"
        for action in on_failure:
            action(text)
        own["message"] = ctypes.create_string_buffer(text.encode(errors="replace"))
        outcome[0] = ctypes.addressof(own["message"])
    else:
        outcome[0] = _DONE
    return 0


_CALLBACK = name_function("dunnage_xla_callback", _call)


@cache
def _target(platform: str) -> str:
    if platform not in ("cpu", "cuda"):
        raise ValueError(f"Dunnage runs on JAX's platforms 'cpu' and 'cuda', not {platform!r}")
    handler = ctypes.c_void_p(host_function(handle, on_gpu=platform == "cuda"))
    name = "CUDA" if platform == "cuda" else platform
    jax.ffi.register_ffi_target("dunnage", jax.ffi.pycapsule(handler), name)
    return "dunnage"


class _Keepalive:
    """Lives as long as the executable that holds it, and stops that from being pickled."""

    def __reduce__(self) -> NoReturn:
        # In another process, its numbers would name other functions.
        raise TypeError("a compiled function that calls Dunnage cannot leave its process")


def forget_retired(wait: Callable[[], object]) -> None:
    """Drop the functions of freed executables. `wait` blocks until all dispatched calls end."""
    if numbers := [_retired.pop() for _ in range(len(_retired))]:
        wait()
        for number in numbers:
            del _functions[number]


def custom_call(
    context: Any, function: Function, operands: Sequence[Any], token: Any = None
) -> tuple[Sequence[Any], Any]:
    """Lower a call of `function` on arrays in C order. Gives the results, and the next token."""
    if len(context.avals_in) + len(context.avals_out) + 2 > _MOST_BUFFERS:
        raise ValueError(f"a call takes and gives at most {_MOST_BUFFERS - 2} arrays")
    (name,) = {_target(platform) for platform in context.module_context.platforms}
    _functions[number := next(_numbers)] = function
    context.module_context.add_keepalive(mark := _Keepalive())
    # Only a token can tell that the last run has ended, so a function without one stays.
    if token is not None:
        weakref.finalize(mark, _retired.append, number).atexit = False
    else:
        unordered_platforms.update(context.module_context.platforms)
    tokens = [] if token is None else [token]
    avals = [abstract_token] * len(tokens)
    inner = context.replace(
        avals_in=[*context.avals_in, *avals], avals_out=[*context.avals_out, *avals]
    )
    lower = jax.ffi.ffi_lowering(name, has_side_effect=bool(tokens))
    # On a GPU, XLA would fuse neighbouring slices into the call, and then abort at its token.
    apart = _behind_barrier if "cuda" in context.module_context.platforms else list
    results = list(lower(inner, *apart(operands), *tokens, function=np.int64(number)))
    return apart(results[: len(context.avals_out)]), results[-1] if tokens else None


def _behind_barrier(values: Sequence[Any]) -> list[Any]:
    return list(stablehlo.OptimizationBarrierOp(list(values)).results)
