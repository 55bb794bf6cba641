"""Recording one operation. Each function returns None if NumPy must do it instead."""

import math
import operator
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy._core.umath import _extobj_contextvar
from numpy.typing import NDArray

from ..forms import Form, form_like, form_of
from ..fusion import ElementCall
from . import calls
from .arrays import WHOLE, around, blank, is_supported, ndarray, new_array, placed, with_form
from .calls import SCALARS
from .settings import HOST, settings
from .tapes import REPLICATED_BYTES, Tape
from .transfers import readable, uploaded

# Up to this many small assignments in a row, such as a grid's boundary values, are recorded after a
# large statement. NumPy would need the tape to be flushed first.
_MOST_SMALL_WRITES = 32
# A constant that does not fit its type raises one of these.
_UNFIT = (OverflowError, ValueError, TypeError, struct.error)
# While a tape is paused, arrays of up to this many times `split_bytes` are left to NumPy.
_PAUSED_SIZE = 16

# `np.geterr` would take as long as all the rest of recording.
error_state = _extobj_contextvar.get


@lru_cache(maxsize=16)
def _is_strict(state: object) -> bool:
    return not {"raise", "call", "log"}.isdisjoint(np.geterr().values())


def must_report() -> bool:
    """Whether the error state asks for floating-point errors, which kernels cannot report."""
    state = error_state(None)
    return state is not None and _is_strict(state)


_remoteness = operator.attrgetter("split", "remote")


def tape_of(operands: Sequence[Any]) -> Tape:
    """The tape for a result: that of its operands, preferring split tapes, then GPUs.

    Plain arrays, small arrays and host arrays that are shared with other code do not count.
    """
    tapes = [x._storage for x in operands if type(x) is ndarray and x._storage is not WHOLE]
    own = [storage.tape for storage in tapes if storage.tape.remote or not storage.loans]
    return max(own, key=_remoteness) if own else settings.tape


def _as_operand(x: Any) -> Any:
    """`x` as a scalar, an array with a form, or a plain array. None if it is none of those."""
    if type(x) is ndarray:
        x = x._plain if x._storage is WHOLE else with_form(x)
    elif type(x) in (list, tuple, range):
        try:
            x = np.asarray(x)
        except ValueError:
            return None
    if type(x) is ndarray or type(x) in SCALARS:
        return x
    return None if not is_supported(x) else x if x.ndim else x[()]


def _kind(x: Any) -> Any:
    return x._form if type(x) is ndarray else form_like(x) if type(x) is np.ndarray else type(x)


def _on_tape_device(x: Any, tape: Tape) -> Any:
    """The operand on the tape's device.

    A plain array may change later, so it is copied now, or else shared, which makes the statement
    run at once.
    """
    if type(x) is ndarray:
        return x if x._storage.tape is tape else _copied(readable(x), tape)
    if type(x) is not np.ndarray:
        return x
    large = tape is HOST and x.nbytes >= max(settings.split_bytes, 1 << 16)
    return around(x, shared=True) if large else _copied(x, tape)


def _copied(plain: NDArray[Any], tape: Tape) -> ndarray:
    copy = uploaded(
        plain[(*(slice(None if s else 1) for s in plain.strides), ...)], tape, as_operand=True
    )
    tape.copied += copy._form.nbytes
    strides = tuple(s and own for s, own in zip(plain.strides, copy._form.strides, strict=True))
    return placed(copy._storage, form_of(plain.shape, strides, plain.dtype, False))


def suits_numpy(tape: Tape, nbytes: int) -> bool:
    """Whether an operation on this many bytes is better left to NumPy."""
    if tape.remote or nbytes < settings.split_bytes:
        return not tape.remote
    if tape.pause and nbytes < _PAUSED_SIZE * settings.split_bytes:
        tape.pause = max(0, tape.pause - 1)
        return True
    return False


def all_suit_numpy(operands: Sequence[Any]) -> bool:
    """`suits_numpy` for several operands.

    It avoids making their forms, which is slow when slices keep changing length.
    """
    shapes, nbytes, width = set(), 0, 1
    for x in operands:
        if type(x) is ndarray:
            if x._storage.tape is not HOST:
                return False
            x = x._plain if x._form is None else x._form
        elif type(x) is not np.ndarray:
            continue
        shapes.add(x.shape)
        nbytes, width = max(nbytes, x.nbytes), max(width, x.dtype.itemsize)
    if len(shapes) > 1:
        sizes = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        nbytes = math.prod(map(max, sizes)) * width
    return suits_numpy(HOST, nbytes)


def record(
    call: ElementCall, tape: Tape, operands: Sequence[Any], out: ndarray | None
) -> ndarray | None:
    """Each operand is a scalar, or an array on this tape with the form that `call` expects."""
    arrays, constants = operands, b""
    if call.packers:
        arrays, packers = [], iter(call.packers)
        try:
            for x in operands:
                if type(x) is ndarray:
                    arrays.append(x)
                else:
                    constants += next(packers)(x)
        except _UNFIT:
            return None
    if out is None:
        out = new_array(call.target, tape)
    else:
        for x in arrays:
            if x._storage is out._storage:
                clashes = x._form is not out._form or x._offset != out._offset
            else:
                clashes = bool(x._storage.loans and out._storage.loans)
            if clashes:
                # Act as if the operand were copied first. Fusion removes the copy if it can.
                return _record_via_temporary(call, tape, arrays, constants, out)
    tape.record(call, [out, *arrays], constants)
    return out


def record_new(
    call: ElementCall, tape: Tape, x: ndarray, other: Any, reflected: bool
) -> ndarray | None:
    """A faster `record` into a new array, for `x` and at most one `other` operand.

    If `reflected`, the other operand comes first.
    """
    if type(other) is ndarray:
        storage = (
            tape.produce(call, other, x, b"") if reflected else tape.produce(call, x, other, b"")
        )
    else:
        try:
            constants = b"" if other is None else call.packers[0](other)
        except _UNFIT:
            return None
        storage = tape.produce(call, x, None, constants)
    if storage is None:
        operands = (x,) if other is None else (other, x) if reflected else (x, other)
        return record(call, tape, operands, None)
    result = blank(ndarray)
    result._storage, result._form, result._offset = storage, call.target, 0
    result._plain = result._base = None
    return result


def _record_via_temporary(
    call: ElementCall, tape: Tape, arrays: Sequence[ndarray], constants: bytes, out: ndarray
) -> ndarray:
    """Compute the result into a new array, and copy that to `out`."""
    apart = calls.retargeted(call)
    result = new_array(apart.target, tape)
    tape.record(apart, [result, *arrays], constants)
    tape.record(calls.assignment(out._form, apart.target), [out, result], b"")
    return out


def compute(
    function: Any, operands: Sequence[Any], out: Any = None, options: tuple[Any, ...] = ()
) -> ndarray | None:
    """`function` is a ufunc with one result, or `np.where`."""
    if must_report() or all_suit_numpy([*operands, out]):
        return None
    target = None
    if out is not None:
        if type(out) is not ndarray or out._storage is WHOLE:
            return None
        target = with_form(out)
    taken = list(map(_as_operand, operands))
    if any(x is None for x in taken):
        return None
    form: Form | None = None if target is None else target._form
    call = calls.elementwise(function, form, options, *map(_kind, taken))
    if call is None:
        return None
    tape = tape_of(taken) if target is None else target._storage.tape
    brought = [_on_tape_device(x, tape) for x in taken]
    if not all(map(operator.is_, taken, brought)):
        # Keep the layout that the original operands would have given the result.
        call = calls.elementwise(function, call.target, options, *map(_kind, brought))
    tape.small_writes = 0
    result = record(call, tape, brought, target)
    return result if result is None or out is None else out


def assign(out: ndarray, value: Any) -> bool:
    """`out[...] = value`, for a view of a large array. Returns whether that was recorded."""
    storage = out._storage
    tape = storage.tape
    itself = type(value) is ndarray and value._storage is storage and value._form is out._form
    if itself and value._offset == out._offset and out._form.writeable:
        return True
    if suits_numpy(tape, out._form.nbytes):
        tape.small_writes += 1
        waiting = storage.slot >= 0 or (type(value) is ndarray and value._storage.written)
        if not waiting or tape.small_writes > _MOST_SMALL_WRITES:
            return False
    else:
        tape.small_writes = 0
    form = out._form
    if type(value) is ndarray and value._form is not None and value._storage.tape is tape:
        call = calls.assignment(form, value._form)
        if call is None or (value._form.dtype != form.dtype and must_report()):
            return False
        return record(call, tape, (value,), out) is not None
    if type(value) in SCALARS or type(value) in (list, tuple):
        # NumPy checks Python's numbers against the type, and a sequence's depth against the shape.
        depth = 0 if type(value) in SCALARS else len(form.shape)
        converted = np.empty(np.shape(value)[-depth:] if depth else (), form.dtype)
        converted[...] = value
        if not depth and (call := calls.assignment(form, form.dtype.type)) is not None:
            return record(call, tape, (converted[()],), out) is not None
        value = converted
    value = _as_operand(value)
    if value is None or (must_report() and value.dtype != out.dtype):
        return False
    if calls.assignment(out._form, _kind(value)) is None:
        return False
    if type(value) is not ndarray and value.size == 1:
        value = np.asarray(value).astype(out.dtype).ravel()[0]
    large = tape.split and type(value) is np.ndarray and value.nbytes > REPLICATED_BYTES
    if large and (value.shape, value.dtype) == (form.shape, form.dtype) and value.flags.forc:
        tape.write(out, np.require(value, requirements="A"))
        return True
    value = _on_tape_device(value, tape)
    return record(calls.assignment(out._form, _kind(value)), tape, [value], out) is not None
