"""Views and copies of a large array. Each returns NotImplemented if NumPy must do the work."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...sharded import sliced_slabs
from ..forms import CODES, array_at, memory_order
from ..ranks.devices import tape_on
from ..recording import calls
from ..recording.arrays import WHOLE, ndarray, new_array, on_host, viewed, with_form
from ..recording.settings import HOST
from ..recording.statements import assign, must_report, record_new, suits_numpy, tape_of
from ..recording.tapes import Tape
from ..recording.transfers import adopted, readable, uploaded
from .fallback import gathered


def view_by(function: Callable[..., NDArray[Any]]) -> Callable[..., Any]:
    """For a function of NumPy's that only makes a view of its first argument."""

    def view(array: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if type(array) is not ndarray:
            return NotImplemented
        result = viewed(array, lambda plain: function(plain, *args, **kwargs))
        return NotImplemented if result is None else result

    return view


def is_contiguous(array: ndarray, order: Any) -> bool:
    if (letter := (order or "K").upper()) == "K":
        return True
    flags = (array._plain if array._form is None else array._form.stand_in()).flags
    if letter not in ("C", "F", "A"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    return {"C": flags.c_contiguous, "F": flags.f_contiguous, "A": flags.forc}[letter]  # type: ignore[no-any-return]


def astype(
    array: Any,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: Any = True,
    copy: Any = True,
) -> Any:
    dtype, own = np.dtype(dtype), array.dtype
    if not copy and dtype == own and is_contiguous(array, order):
        return array
    if dtype not in CODES or casting == "same_value" or not np.can_cast(own, dtype, casting):
        return NotImplemented
    tape = array._storage.tape
    if array._storage is WHOLE or suits_numpy(tape, array.nbytes):
        return NotImplemented
    if dtype != own and must_report():
        return NotImplemented
    if own.kind == "c" and dtype.kind not in "cb":
        text = "Casting complex values to real discards the imaginary part"
        warnings.warn(text, np.exceptions.ComplexWarning, stacklevel=4)
        array = array.real
    array = with_form(array)
    call = calls.conversion(array._form, dtype, order or "K")
    if call is not None and (home := tape_of([array])) is not tape:
        result = new_array(call.target, home)
        return result if assign(result, array) else NotImplemented
    return NotImplemented if call is None else record_new(call, tape, array, None, False)


def copy(array: Any, order: Any = "C") -> Any:
    return astype(array, array.dtype, order or "C")


def _order_of(array: ndarray, order: Any) -> Any:
    if order in ("A", "a"):
        return "F" if is_contiguous(array, "F") and not is_contiguous(array, "C") else "C"
    return order or "C"


def reshape(array: Any, *shape: Any, order: Any = "C", copy: Any = None) -> Any:
    order = _order_of(array, order)
    # Raises for a wrong size or order.
    np.broadcast_to(np.empty((), "V0"), array.shape).reshape(*shape, order=order)
    if not copy:
        try:
            return viewed(array, lambda plain: plain.reshape(*shape, order=order, copy=False))
        except ValueError:
            if copy is not None:
                raise
    return array.copy(order).reshape(*shape, order=order)


def ravel(array: Any, order: Any = "C") -> Any:
    order = _order_of(array, order)
    if order in ("K", "k"):
        if 0 in array.strides:
            return NotImplemented
        array, order = array.transpose(memory_order(array.strides)), "C"
    return (array if is_contiguous(array, order) else array.copy(order)).reshape(-1, order=order)


def flatten(array: Any, order: Any = "C") -> Any:
    flat = array.ravel(order)
    return flat.copy() if flat._storage is array._storage else flat


def view(array: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(x, type) and issubclass(x, np.ndarray) for x in (*args, *kwargs.values())):
        return NotImplemented
    return view_by(np.ndarray.view)(array, *args, **kwargs)


def real(array: ndarray) -> Any:
    return viewed(array, operator.attrgetter("real")) if array.dtype.kind == "c" else array


def imag(array: ndarray) -> Any:
    if array.dtype.kind == "c":
        return viewed(array, operator.attrgetter("imag"))
    zeros = np.zeros_like(array)
    zeros.flags.writeable = False
    return zeros


def lies_on(array: ndarray, device: Any) -> bool:
    return bool(tape_on(device).device == array._storage.tape.device)


def to_device(array: ndarray, device: Any, /, *, stream: Any = None) -> Any:
    """The array itself if it lies on that device, and else a copy there."""
    if stream is not None:
        raise ValueError("The stream argument in to_device() is not supported")
    return array if lies_on(array, device) else moved_to(array, tape_on(device))


def moved_to(array: ndarray, tape: Tape) -> Any:
    own = array._storage.tape
    if tape is own:
        return array
    if tape is HOST:
        return adopted(gathered(array, "to_device"), HOST)
    if not (own.split and tape.split and array.ndim):
        return uploaded(readable(array), tape)
    result = new_array(calls.conversion(array._form, array.dtype, "K").target, tape)
    for key in sliced_slabs(None, array.shape, array.dtype):
        result[key] = uploaded(readable(array[key]), tape)
        tape.flush()
    return result


def sharing_test(function: Callable[..., Any]) -> Callable[..., Any]:
    """`shares_memory` and `may_share_memory`, which need only the addresses."""

    def placed(array: Any) -> Any:
        if type(array) is not ndarray:
            return array
        if array._storage.tape is HOST:
            return on_host(array)
        storage, form = array._storage, array._form
        storage.tape.settle(storage)
        address = storage.memory.address + array._offset  # type: ignore[union-attr]
        return array_at(address, form.shape, form.strides, form.dtype, False)

    def test(a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Any:
        for each in (a, b):
            if type(each) is ndarray:
                each._storage.tape.flush()
        storages = [each._storage if type(each) is ndarray else None for each in (a, b)]
        if storages[0] is not storages[1] and any(each and each.tape.split for each in storages):
            return False
        return function(placed(a), placed(b), *args, **kwargs)

    return test
