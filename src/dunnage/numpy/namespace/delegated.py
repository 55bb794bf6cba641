"""Functions that a library does on a block: NumPy on the host, and CuPy on a GPU."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from ...memory import LEGACY_STREAM, Buffer, pass_interrupt
from ...profiling import profiled
from ..forms import CODES, form_of
from ..recording.arrays import is_supported, ndarray, placed
from ..recording.statements import must_report, tape_of
from ..recording.storage import Storage
from ..recording.tapes import Tape
from ..recording.transfers import in_memory, readable, uploaded
from .fallback import arrays_in, in_numpy, replaced


@cache
def _library(tape: Tape) -> Any:
    assert tape.gpu is not None
    try:
        return np if tape.gpu.simulated else importlib.import_module("cupy")
    except ImportError:
        return None


def remote_among(things: Any, kwargs: Mapping[str, Any] = {}) -> Any:
    """The tape for their result, if one of the arrays is split or on a GPU. Otherwise None."""
    arrays = [x for x in arrays_in(things, kwargs) if x._storage.tape.remote]
    return tape_of(arrays) if arrays else None


def into(out: Any, result: Any) -> Any:
    """The result, copied into `out` if that is given.

    None if there is no result, or if `out` has another shape or type, which is left to NumPy.
    """
    if result is None or out is None:
        return result
    if not isinstance(out, ndarray) or (out.shape, out.dtype) != (result.shape, result.dtype):
        return None
    out[...] = result
    return out


def widened(x: Any) -> Any:
    """Convert a GPU array to double precision, since CuPy flushes float32 subnormals to zero."""
    single = type(x) is ndarray and x.dtype.char in "fF" and x._storage.tape.gpu
    return x.astype(np.result_type(x.dtype, np.float64)) if single else x


def on_gpu(tape: Tape, work: Callable[..., Any], args: Sequence[Any]) -> Any:
    """work(library, *args), or NotImplemented if the library is missing or raises.

    `work` gets the library's arrays in place of ours and NumPy's.
    """
    library, gpu, held = _library(tape), tape.gpu, []
    if library is None or gpu is None or must_report():
        return NotImplemented

    def theirs(array: Any) -> Any:
        if type(array) is not ndarray or array._storage.tape is not tape:
            array = uploaded(readable(array) if type(array) is ndarray else array, tape)
        tape.settle(array._storage)
        held.append(array._storage)
        return in_memory(array) if gpu.simulated else _as_cupy(library, array)

    with tape.lock, ExitStack() as stack:
        # A later flush could move the operands, and pending statements keep dropped arrays alive.
        tape.flush()
        if not gpu.simulated:
            stack.enter_context(library.cuda.Device(gpu.ordinal))
            stack.enter_context(library.cuda.Stream.null)
            stack.enter_context(importlib.import_module("cupyx").errstate(linalg="raise"))
        given = [theirs(x) if is_supported(x) else replaced(x, theirs) for x in args]
        if gpu.simulated:
            gpu.synchronize(LEGACY_STREAM)
        try:
            result = _with_room(tape, lambda: work(library, *given))
        except Exception as error:
            pass_interrupt(error)
            if isinstance(error, MemoryError):
                raise
            return NotImplemented
        if any(storage.loans for storage in held):
            gpu.synchronize(LEGACY_STREAM)
        plain = isinstance(result, np.ndarray) and not is_supported(result)
        return NotImplemented if plain else _ours(library, tape, result)


def _with_room(tape: Tape, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except MemoryError:
        assert tape.gpu is not None
        tape.arena.clear()
        tape.gpu.pool.clear()
        return work()


def _as_cupy(cupy: Any, array: ndarray) -> Any:
    memory, form, ordinal = array._storage.memory, array._form, array._storage.tape.gpu.ordinal
    assert memory is not None
    whole = cupy.cuda.UnownedMemory(memory.address, memory.size, memory, ordinal)
    if not form.size:
        return cupy.empty(form.shape, form.dtype)
    return cupy.ndarray(
        form.shape, form.dtype, cupy.cuda.MemoryPointer(whole, array._offset), form.strides
    )


def _ours(library: Any, tape: Tape, result: Any) -> Any:
    if isinstance(result, (tuple, list)):
        return getattr(result, "_make", type(result))(
            [_ours(library, tape, each) for each in result]
        )
    if not isinstance(result, library.ndarray):
        return result
    if library is np:
        return uploaded(result, tape) if result.ndim else result[()]
    if not result.ndim:
        return result.get()[()]
    dtype = np.dtype(CODES[result.dtype])
    borrowed = isinstance(result.data.mem, library.cuda.UnownedMemory)
    if borrowed or not form_of(result.shape, result.strides, dtype, True).is_dense:
        result = result.copy("K")
    form = form_of(result.shape, result.strides, dtype, True)
    tape.arena.make_room(form.nbytes)
    return placed(Storage(tape, form, Buffer(result.data.ptr, form.nbytes, result)), form)


def delegate(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] = {},
    work: Callable[..., Any] | str | None = None,
) -> Any:
    """Call one of NumPy's functions that changes nothing but `out`.

    On a GPU, `work` runs instead. It is a function that takes the library first, or the name of one
    of the library's functions. By default, that is `function`'s own name.
    """
    tape, out = remote_among(args, kwargs), kwargs.get("out")
    options = {name: value for name, value in kwargs.items() if name != "out"}
    if tape and tape.gpu and (out is None or type(out) is ndarray) and all(map(_is_ordinary, args)):

        def named(library: Any, args: Any, values: Any) -> Any:
            own = [library.asarray(x) if is_supported(x) else x for x in args]
            run = (
                partial(work, library)
                if callable(work)
                else attrgetter(work or function.__name__)(library)
            )
            return run(*own, **dict(zip(options, values, strict=True)))

        with profiled(function.__name__):
            result = on_gpu(tape, named, (list(args), list(options.values())))
        if result is not NotImplemented and (result := into(out, result)) is not None:
            return result
    return in_numpy(function, args, kwargs, pure=out is None)


def _is_ordinary(x: Any) -> bool:
    """False for masked arrays, arrays with units and the like, which a GPU cannot represent."""
    return (
        type(x) is ndarray
        or is_supported(x)
        or isinstance(x, np.generic)
        or not hasattr(x, "__array__")
    )
