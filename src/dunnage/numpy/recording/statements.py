"""Recording one operation. Each function gives None where NumPy must do it instead."""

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

# So many small assignments in a row may wait behind a large statement, as a grid's walls do.
_MOST_SMALL_WRITES = 32
# A constant that does not fit its type raises one of these.
_UNFIT = (OverflowError, ValueError, TypeError, struct.error)
# During a tape's pause, arrays of up to this many times the usual size are left to NumPy.
_PAUSED_SIZE = 16

# `np.geterr` would take as long as all the rest of recording.
error_state = _extobj_contextvar.get


@lru_cache(maxsize=16)
def _is_strict(state: object) -> bool:
    return not {"raise", "call", "log"}.isdisjoint(np.geterr().values())


def must_report() -> bool:
    """Whether the program wants to hear of floating-point errors, which kernels do not report."""
    state = error_state(None)
    return state is not None and _is_strict(state)


_remoteness = operator.attrgetter("split", "remote")


def tape_of(operands: Sequence[Any]) -> Tape:
    """A result lies with its operands: off the host if one does. Plain arrays have no say."""
    tapes = [x._storage for x in operands if type(x) is ndarray and x._storage is not WHOLE]
    own = [storage.tape for storage in tapes if storage.tape.remote or not storage.loans]
    return max(own, key=_remoteness) if own else settings.tape


def _taken(x: Any) -> Any:
    """A scalar, an array with a form, a plain array, or None for anything else."""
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


def _brought(x: Any, tape: Tape) -> Any:
    """An operand on that device. The program may change a plain one, so it is read now."""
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


def is_slight(tape: Tape, nbytes: int) -> bool:
    """Whether NumPy had better do an operation on so many bytes."""
    if tape.remote or nbytes < settings.split_bytes:
        return not tape.remote
    if tape.pause and nbytes < _PAUSED_SIZE * settings.split_bytes:
        tape.pause = max(0, tape.pause - 1)
        return True
    return False


def all_slight(operands: Sequence[Any]) -> bool:
    """Without making their forms, which for slices of ever new lengths would take long."""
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
    return is_slight(HOST, nbytes)


def record(
    call: ElementCall, tape: Tape, operands: Sequence[Any], out: ndarray | None
) -> ndarray | None:
    """The operands are scalars, and arrays of that device with the forms that the call was for."""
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
                # As if the operand were copied first. Fusion drops the copy where it is not needed.
                return _record_apart(call, tape, arrays, constants, out)
    tape.record(call, [out, *arrays], constants)
    return out


def record_new(
    call: ElementCall, tape: Tape, x: ndarray, other: Any, reflected: bool
) -> ndarray | None:
    """`record` with no `out`, for an array and perhaps one more operand, which may come first."""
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


def _record_apart(
    call: ElementCall, tape: Tape, arrays: Sequence[ndarray], constants: bytes, out: ndarray
) -> ndarray:
    """The result goes to a new array, and from there to `out`."""
    apart = calls.retargeted(call)
    result = new_array(apart.target, tape)
    tape.record(apart, [result, *arrays], constants)
    tape.record(calls.assignment(out._form, apart.target), [out, result], b"")
    return out


def compute(
    function: Any, operands: Sequence[Any], out: Any = None, options: tuple[Any, ...] = ()
) -> ndarray | None:
    """`function` is a ufunc with one result, or `np.where`."""
    if must_report() or all_slight([*operands, out]):
        return None
    target = None
    if out is not None:
        if type(out) is not ndarray or out._storage is WHOLE:
            return None
        target = with_form(out)
    taken = list(map(_taken, operands))
    if any(x is None for x in taken):
        return None
    form: Form | None = None if target is None else target._form
    call = calls.elementwise(function, form, options, *map(_kind, taken))
    if call is None:
        return None
    tape = tape_of(taken) if target is None else target._storage.tape
    brought = [_brought(x, tape) for x in taken]
    if not all(map(operator.is_, taken, brought)):
        # The result keeps the layout that the operands' own would give it.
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
    if is_slight(tape, out._form.nbytes):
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
    value = _taken(value)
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
    value = _brought(value, tape)
    return record(calls.assignment(out._form, _kind(value)), tape, [value], out) is not None
