"""Copying arrays' values between NumPy and a device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...memory import LEGACY_STREAM, buffer_size
from ..forms import address_of, form_like, form_of
from . import calls
from .arrays import around, is_supported, ndarray, new_array, on_host, placed, small
from .settings import HOST, settings
from .storage import Storage, over
from .tapes import Tape

# Up to this size, an upload is asynchronous, from a copy. For a larger one, the host waits.
_SMALL_BYTES = 1 << 20


def uploaded(plain: NDArray[Any], tape: Any, *, as_operand: bool = False) -> ndarray:
    """A copy on a device, with the same axis order in memory. `as_operand` promises no writes."""
    if tape.split:
        dense = plain if form_like(plain).is_dense and plain.flags.aligned else plain.copy("K")
        return tape.upload(dense, as_operand=as_operand)  # type: ignore[no-any-return]
    gpu, brief = tape.gpu, plain.nbytes <= _SMALL_BYTES
    if gpu is None or brief or not form_like(plain).is_dense:
        plain = plain.copy("K")
    if gpu is None:
        return around(plain, shared=False)
    form = form_of(plain.shape, plain.strides, plain.dtype, True)
    (memory,) = tape.arena.take([buffer_size(form.nbytes)])
    copy = [gpu.prepare_copy(memory.address, address_of(plain), form.nbytes)] * bool(form.size)
    if brief:
        gpu.tickets.submit(copy, LEGACY_STREAM, object(), plain, None, ())
    else:
        gpu.finish(copy, LEGACY_STREAM)
    return placed(Storage(tape, form, memory), form)


def adopted(plain: Any, tape: Tape | None = None, *, shared: bool = False) -> Any:
    """Our array for a NumPy result. Unless it is `shared`, nothing else refers to its memory."""
    if not is_supported(plain):
        return plain
    if plain.nbytes < settings.split_bytes:
        return small(plain)
    tape = tape or settings.tape
    if shared:
        return around(plain, shared=True)
    tape.before_allocating()
    tape.adopted += plain.nbytes
    if tape.remote:
        return uploaded(plain, tape)
    tape.arena.make_room(plain.nbytes)
    return around(plain, shared=False)


def downloaded(array: ndarray) -> NDArray[Any]:
    """A new NumPy array with the same values."""
    tape, form = array._storage.tape, array._form
    if tape is HOST:
        return on_host(array).copy("K")
    if not form.size:
        return np.empty(form.shape, form.dtype)
    result: NDArray[Any] = np.empty_like(form.stand_in(), subok=False)
    if tape.split:
        tape.download(array, result)
        return result
    if not form.is_dense:
        call = calls.conversion(form, form.dtype, "K")
        dense = new_array(form := call.target, tape)
        tape.record(call, (dense, array), b"")
        array = dense
    copy_out(array._storage, array._offset, form.nbytes, address_of(result))
    return result


def download_all(storage: Storage, memory: NDArray[np.uint8]) -> None:
    if not storage.tape.split:
        copy_out(storage, 0, storage.nbytes, address_of(memory))
    elif storage.nbytes:
        storage.tape.download(placed(storage, storage.form), over(memory, storage.form, 0))


def copy_out(storage: Storage, offset: int, nbytes: int, address: int) -> None:
    """From a GPU to the host."""
    tape = storage.tape
    tape.settle(storage, writing=False)
    memory = storage.memory
    assert memory is not None
    gpu, copy = tape.gpu, [tape.gpu.prepare_copy(address, memory.address + offset, nbytes)]
    # `gpu.finish` would hold signals back, which takes longer than reading one value.
    try:
        gpu.submit(copy, LEGACY_STREAM)
    finally:
        gpu.synchronize(LEGACY_STREAM)
    gpu.tickets.collect()


def readable(array: ndarray) -> NDArray[Any]:
    """Its values as a NumPy array, which is only valid for immediate reading."""
    return on_host(array) if array._storage.tape is HOST else downloaded(array)


def element(array: ndarray) -> Any:
    """The one value of an array, as a NumPy scalar."""
    storage, form = array._storage, array._form
    if storage.tape is HOST:
        return on_host(array).ravel()[0]
    if storage.tape.split:
        return storage.tape.element(array)
    result = np.empty(1, form.dtype)
    copy_out(storage, array._offset, form.nbytes, address_of(result))
    return result[0]


def in_memory(array: ndarray) -> NDArray[Any]:
    """NumPy's view of an array that the host can address: its own, or a simulated GPU's."""
    return over(array._storage.bytes(), array._form, array._offset)
