"""Converting our arrays for other libraries. What they get depends on who is calling.

A program's own `numpy.asarray(a)` gets a read-only copy. With that, these callers would fail or
give wrong results.
"""

import sys
import warnings
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...profiling import note_gather
from ..recording.arrays import ndarray
from ..recording.settings import HOST
from ..recording.storage import over
from ..recording.transfers import download_all
from .fallback import gathered, lent, move_to_host

# Their compiled code takes only plain arrays, and often asks for writable ones that it only reads.
_BORROWERS = ("scipy", "h5py", "sklearn", "skimage")
# When the program itself calls these, their results are views.
_VIEW_MAKERS = (
    ("numpy.lib._stride_tricks_impl", "as_strided"),
    ("numpy.ma.core", "__new__"),
    ("numpy.matrixlib.defmatrix", "__new__"),
)
# The most names in a dotted path that are followed, as in `scipy.linalg.blas.daxpy`.
_MOST_DOTS = 4
_READERS = ("numpy", "matplotlib", "pandas")
_PANDAS_CONSTRUCTORS = ("pandas.core.construction", "pandas.core.frame")

# NumPy's own `shuffle` would swap two views of our rows, and so lose one. By default it only warns.
warnings.filterwarnings("error", "you are shuffling a 'ndarray' object", UserWarning)


def _module(frame: FrameType | None) -> str:
    return frame.f_globals.get("__name__") or "" if frame else ""


def is_borrower(caller: FrameType) -> bool:
    return _module(caller).partition(".")[0] in _BORROWERS


def _calls_fortran(caller: FrameType) -> bool:
    """Whether the caller's code names an f2py routine. Those write even to read-only arrays."""
    names, scope = caller.f_code.co_names, caller.f_globals
    # Reading `f_locals` would keep the frame's arrays alive.
    found = [own[name] for own in (scope, sys.modules) for name in names if name in own]
    for _ in range(_MOST_DOTS):
        if any(type(each).__name__ == "fortran" for each in found):
            return True
        owners = {id(each): vars(each) for each in found if type(each).__dictoffset__}
        found = [own[name] for own in owners.values() for name in names if name in own]
    return False


def _makes_a_view(caller: FrameType) -> bool:
    known = (_module(caller), caller.f_code.co_name) in _VIEW_MAKERS
    return known and _module(caller.f_back).partition(".")[0] not in _READERS


def _with_our_strides(array: ndarray) -> NDArray[Any]:
    """Keep the layout, since a library passes `as_strided` the strides that it read from ours."""
    storage = array._storage
    if storage.tape is HOST:
        return lent(array)
    note_gather(storage.nbytes, storage.tape.device, "as_strided")
    download_all(storage, memory := np.empty(storage.nbytes, np.uint8))
    memory.flags.writeable = False
    return over(memory, array._form, array._offset)


def _pandas_would_copy(caller: FrameType) -> bool:
    """From version 3 on, pandas expects to get a copy of the array, and may write to it."""
    building = _module(caller) in _PANDAS_CONSTRUCTORS
    return building and int(sys.modules["pandas"].__version__.partition(".")[0]) >= 3


def plain_for(
    caller: FrameType, array: ndarray, dtype: Any = None, copy: bool | None = None
) -> NDArray[Any]:
    converts = dtype is not None and np.dtype(dtype) != array.dtype
    if not (copy or converts):
        if _makes_a_view(caller) or (not is_borrower(caller) and _calls_fortran(caller)):
            move_to_host(array._storage, caller.f_code.co_name)
            return lent(array)
        if (_module(caller), caller.f_code.co_name) == _VIEW_MAKERS[0]:
            return _with_our_strides(array)
        if array._storage.tape is HOST and is_borrower(caller):
            return lent(array)
    if copy is False:
        raise ValueError(
            "a plain NumPy array can only be a copy of this one; np.from_dlpack shares it"
        )
    plain = gathered(array, "converting to a plain NumPy array")
    if converts:
        return plain.astype(dtype)
    plain.flags.writeable = bool(copy) or _pandas_would_copy(caller)
    return plain


def as_numpy(array: ndarray, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    """A copy. Where NumPy would share the memory, it is read-only, so that no write is lost."""
    return plain_for(sys._getframe(1), array, dtype, copy)


def to_numpy(array: ndarray) -> NDArray[Any]:
    """A plain copy on the host. Without this, Matplotlib would take the rows for the columns."""
    return gathered(array, "converting to a plain NumPy array")


def pandas_tag(array: ndarray) -> str:
    """`_typ`. Without it, `frame[mask]` would take the mask's values for the labels 0 and 1."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _module(frame) == "pandas.core.dtypes.generic":
        frame = frame.f_back
    if array.dtype != bool or not frame or frame.f_code.co_name != "is_bool_indexer":
        raise AttributeError("_typ")
    return "extension"


def pillow_interface(array: ndarray) -> dict[str, Any]:
    """`__array_interface__`, with no address: given strides, Pillow calls `tobytes`."""
    if _module(sys._getframe(1)) != "PIL.Image":
        raise AttributeError("__array_interface__")
    return {
        "version": 3,
        "shape": array.shape,
        "typestr": array.dtype.str,
        "strides": array.strides,
    }
