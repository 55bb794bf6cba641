"""Handing arrays to other libraries, taking theirs, and printing."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...memory import Buffer, DeviceArray, View, view_of, wait_for, wrap
from ..forms import CODES, form_of
from ..recording.arrays import ndarray, placed
from ..recording.settings import HOST
from ..recording.storage import Loan, Storage
from ..recording.tapes import tape_for
from ..recording.transfers import readable
from .fallback import in_numpy, lent, move_to_host
from .shapes import lies_on, to_device

_DLPACK_HOST, _PRINTED_BYTES = 1, 256 << 20


def lent_view(array: ndarray) -> View:
    """A view for Dunnage's own moves. While it lives, statements about the array run at once."""
    storage, form = array._storage, array._form
    if storage.tape.split:
        move_to_host(storage, "sharing its memory")
    if (tape := storage.tape) is HOST:
        return view_of(lent(array))
    with tape.lock:
        tape.settle(storage)
        tape.wait()
        address = storage.memory.address + array._offset  # type: ignore[union-attr]
        geometry = (address, form.shape, form.strides, form.dtype, not form.writeable)
        return View(None, *geometry, tape.gpu, keep=Loan(storage))


def _exported(array: ndarray) -> NDArray[Any] | DeviceArray:
    return wrap(view, array.device) if (view := lent_view(array)).gpu else lent(array)


def dlpack(
    array: ndarray,
    /,
    *,
    stream: Any = None,
    max_version: Any = None,
    dl_device: Any = None,
    copy: bool | None = None,
) -> object:
    """While the consumer has the memory, statements about the array run at once."""
    return _exported(array).__dlpack__(
        stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
    )


def dlpack_device(array: ndarray) -> tuple[int, int]:
    gpu = array._storage.tape.gpu
    if gpu is None:
        return _DLPACK_HOST, 0
    return wrap(View(None, 0, (0,), (1,), np.dtype("u1"), gpu=gpu), gpu.name).__dlpack_device__()


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    if type(x) is ndarray:
        result = x[...]
    elif x.__dlpack_device__()[0] == _DLPACK_HOST:
        result = in_numpy(np.from_dlpack, (x,), {"copy": None if copy else copy})
    else:
        wait_for([view := view_of(x)], None)
        if view.gpu is None or view.dtype not in CODES:
            return NotImplemented
        form = form_of(view.shape, view.strides, view.dtype, not view.readonly)
        memory = Buffer(view.address + form.low, form.high - form.low, view)
        storage = Storage(tape_for(view.gpu.name), form, memory)
        storage.loans = {view}
        result = placed(storage, form, -form.low)
    if device is not None and not lies_on(result, device):
        if copy is False:
            raise BufferError(f"an array on {result.device} must be copied to get to {device}")
        return to_device(result, device)
    return result.copy("K") if copy else result


def printed(function: Callable[..., str]) -> Callable[..., Any]:
    """Of a large array that is split or on a GPU, only the printed corners come to the host."""

    def text(array: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if type(array) is not ndarray:
            return NotImplemented
        options = np.get_printoptions()
        edge = options["edgeitems"]
        usual = not args and kwargs.keys().isdisjoint(("threshold", "edgeitems")) and edge > 0
        if array._storage.tape is HOST or array.size <= options["threshold"] or not usual:
            return function(readable(array), *args, **kwargs)
        # In a huge array, one point of each long axis stands for all that are not printed.
        huge = array.nbytes > _PRINTED_BYTES
        plain = np.empty([min(n, 2 * edge + 1) if huge else n for n in array.shape], array.dtype)
        ends = (
            (slice(edge), slice(-edge, None)) if n > 2 * edge else (slice(None),)
            for n in array.shape
        )
        for corner in product(*ends):
            plain[corner] = readable(array[corner])
        with np.printoptions(threshold=0):
            return function(plain, **kwargs).replace(f"={plain.shape}", f"={array.shape}")

    return text
