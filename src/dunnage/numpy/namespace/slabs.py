"""NumPy's own FFTs and rare ufuncs on every core, a slab of the array for each."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...kernel import get_num_threads, thread_count
from ...profiling import profiled
from ...sharded import run_at_once
from ..forms import Form, enlarged, form_like, memory_order
from ..recording.arrays import WHOLE, is_supported, ndarray, new_array, on_host
from ..recording.calls import SCALARS, is_numpys_own
from ..recording.settings import HOST
from ..recording.statements import must_report, tape_of

# A thread needs this many bytes to be worth starting. Slabs are cut at multiples of `_LINES`, so
# that NumPy's SIMD vectors stay whole.
_LEAST_BYTES, _LINES = 512 << 10, 8


def threads_for(operands: Sequence[Any]) -> int:
    """The number of threads: 1 unless all are scalars or host arrays, and some are large."""
    arrays = [x for x in operands if type(x) not in SCALARS]
    if not all(type(x) is ndarray and x._storage.tape is HOST for x in arrays) or must_report():
        return 1
    large = [x.nbytes for x in arrays if x._storage is not WHOLE]
    if not large or tape_of(arrays) is not HOST:
        return 1
    return max(1, min(thread_count.value or get_num_threads(), max(large) // _LEAST_BYTES))


def _new(form: Form) -> ndarray:
    HOST.before_allocating()
    HOST.adopted += form.nbytes
    return new_array(form, HOST)


def _fill(
    result: ndarray, function: Any, operands: Sequence[Any], axis: int, threads: int
) -> ndarray:
    lines = -(-result.shape[axis] // _LINES)
    out, tasks = on_host(result, writing=True), list[Callable[[], Any]]()
    for n in range(threads := min(threads, lines)):
        part = slice(*(lines * edge // threads * _LINES for edge in (n, n + 1)))
        key = (*[slice(None)] * axis, part)
        own = (x if type(x) in SCALARS else x[key] for x in operands)
        tasks.append(partial(function, *own, out=out[key]))
    run_at_once(tasks, ["cpu"] * len(tasks))
    return result


def ufunc_in_slabs(ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
    """None if the call is better left to one thread, which then also raises any error."""
    # A ufunc on Python objects may have side effects, and would hold the GIL.
    of_objects = not is_numpys_own(ufunc) and "O" in "".join(ufunc.types)
    if of_objects or ufunc.nout > 1 or (threads := threads_for(inputs)) == 1:
        return None
    with profiled(ufunc.__name__):
        plain = [on_host(x) if type(x) is ndarray else x for x in inputs]
        try:
            with np.errstate(all="ignore"):
                tiny = ufunc(
                    *(x if type(x) in SCALARS else form_like(x).miniature() for x in plain)
                )
            shape = np.broadcast_shapes(*map(np.shape, plain))
        except (TypeError, ValueError, OverflowError):
            return None
        if not is_supported(tiny) or 0 in shape:
            return None
        form = enlarged(tiny, shape)
        whole = [x if type(x) in SCALARS else np.broadcast_to(x, shape) for x in plain]
        axis = max(memory_order(form.strides), key=lambda n: min(shape[n], threads * _LINES))
        return _fill(_new(form), ufunc, whole, axis, threads)


def fft_in_slabs(
    function: Any, a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None
) -> Any:
    """For a transform along one axis. None where one thread should do it."""
    apart = type(out) is ndarray and out._storage.tape is HOST and not np.may_share_memory(a, out)
    if not (out is None or out is a or apart) or (threads := threads_for([a])) == 1 or a.ndim < 2:
        return None
    with profiled(function.__name__):
        plain, axis = on_host(a, writing=out is a), normalize_axis_index(axis, a.ndim)
        transform = partial(function, n=n, axis=axis, norm=norm)
        sample = transform(
            plain[tuple(slice(None if each == axis else 2) for each in range(a.ndim))]
        )
        shape = (*a.shape[:axis], sample.shape[axis], *a.shape[axis + 1 :])
        if out is not None and (shape, sample.dtype) != (out.shape, out.dtype):
            return None
        others = (each for each in memory_order(a.strides) if each != axis)
        cut = max(others, key=lambda each: min(shape[each], threads * _LINES))
        return _fill(
            _new(enlarged(sample, shape)) if out is None else out, transform, [plain], cut, threads
        )
