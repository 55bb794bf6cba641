"""The array object, and the ways to make one. Its methods come from the namespace's tables."""

from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...memory import Buffer
from ..forms import CODES, ORIGIN, Form, address_of, form_like, form_of
from .settings import HOST, settings
from .storage import Storage, over
from .tapes import SURELY_FITS, Tape, blank as blank


def _view_of_subclass(array: Any, *args: Any, **kwargs: Any) -> Any:
    given = (np.ndarray if x is ndarray else x for x in args)
    return np.ndarray.view(
        array, *given, **{k: np.ndarray if v is ndarray else v for k, v in kwargs.items()}
    )


class _ArrayType(type):
    """NumPy's arrays count as instances of ours, and a user's subclass derives from NumPy's."""

    def __new__(
        cls, name: str, bases: tuple[type, ...], members: dict[str, Any], **more: Any
    ) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, members)
        bases = tuple(np.ndarray if isinstance(base, cls) else base for base in bases)
        return type(name, bases, {"view": _view_of_subclass, **members}, **more)

    def __instancecheck__(cls, thing: object) -> bool:
        return type(thing) is cls or isinstance(thing, np.ndarray)

    def __subclasscheck__(cls, kind: type) -> bool:
        return kind is cls or issubclass(kind, np.ndarray)


class ndarray(metaclass=_ArrayType):
    """NumPy's array, whose arithmetic is recorded, fused, and run on every core or on a GPU.

    `blocks` says where it lies.

    >>> import dunnage.numpy as np
    >>> np.ones((1000, 1000)).blocks
    (Block(rank=0, device='cpu', slices=(slice(0, 1000, None), slice(0, 1000, None))),)
    """

    # A small host array wraps a NumPy array in `_plain`, and has no `_form`. Its storage is WHOLE,
    # unless it is a view of a large one. Any other has a `_form` at an `_offset` in its storage.
    __slots__ = ("__weakref__", "_base", "_form", "_offset", "_plain", "_storage")

    _plain: Any
    _form: Any
    _offset: int
    _storage: Storage
    _base: "ndarray | None"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __len__(self) -> int: ...


# The placeholder storage of small arrays. No statement is ever recorded about them.
WHOLE = Storage(HOST, form_of((), (), np.dtype(np.uint8), True))
WHOLE.root = np.empty(())


def small(plain: NDArray[Any], storage: Storage = WHOLE, base: ndarray | None = None) -> ndarray:
    array = blank(ndarray)
    array._plain, array._form, array._storage, array._base = plain, None, storage, base
    return array


def placed(storage: Storage, form: Form, offset: int = 0, base: ndarray | None = None) -> ndarray:
    array = blank(ndarray)
    array._plain, array._form, array._storage, array._base = None, form, storage, base
    array._offset = offset
    return array


def new_array(form: Form, tape: Tape) -> ndarray:
    """An uninitialised array. Its memory is usually allocated when it is first needed."""
    array = blank(ndarray)
    array._storage, array._form, array._offset = Storage(tape, form), form, 0
    array._plain = array._base = None
    if form.nbytes > SURELY_FITS and form.nbytes > _memory_of(tape):
        # Allocate now, so that a MemoryError comes from the same line as it would in NumPy.
        tape.settle(array._storage)
    return array


_memory_of = cache(methodcaller("room"))


def around(plain: NDArray[Any], *, shared: bool, base: ndarray | None = None) -> ndarray:
    """A host array over a NumPy array's memory.

    `shared` means that other code can reach that too.
    """
    form = form_like(plain)
    memory = Buffer(address_of(plain) + form.low, form.high - form.low, plain)
    storage = Storage(HOST, form, memory)
    if not shared:
        HOST.arena.count_in(memory)
    storage.loans = {plain.__class__} if shared else None
    return placed(storage, form, -form.low, base)


def is_supported(plain: Any) -> bool:
    return type(plain) is np.ndarray and plain.dtype in CODES


def root_of(array: ndarray) -> ndarray:
    return array if array._base is None else array._base


def with_form(array: ndarray) -> ndarray:
    """The same view of a large array, but with a form and an offset, as statements need."""
    if array._form is not None:
        return array
    storage = array._storage
    assert storage.memory is not None
    offset = address_of(array._plain) - storage.memory.address
    return placed(storage, form_like(array._plain), offset, array._base)


def plain_view(array: ndarray, view: NDArray[Any]) -> ndarray:
    """Wrap `view`, a NumPy view into the memory of a host array that has no pending statements."""
    storage, base = array._storage, root_of(array)
    if view.nbytes < settings.split_bytes or not view.size:
        return small(view, storage, base)
    if storage is WHOLE:
        return around(view, shared=True, base=base)
    return with_form(small(view, storage, base))


def viewed(array: ndarray, function: Callable[[NDArray[Any]], NDArray[Any]]) -> ndarray | None:
    """The view that `function` makes, which must read no value. None if kernels cannot use it."""
    if array._form is None:
        view = function(array._plain)
        return plain_view(array, view) if is_supported(view) and view.flags.aligned else None
    try:
        stand_in = function(array._form.stand_in())
    except BaseException as error:
        # Drop the frames that hold the stand-in: a debugger would crash on printing it.
        raise error.with_traceback(None) from None
    offset = array._offset + address_of(stand_in) - ORIGIN
    return view_at(array, stand_in, offset)


def view_at(array: ndarray, like: NDArray[Any], offset: int) -> ndarray | None:
    """The view with the form of `like`, if that lies within the storage and kernels can use it."""
    if not is_supported(like):
        return None
    form, storage = form_like(like), array._storage
    if not form.size:
        return placed(storage, form, 0, root_of(array))
    aligned = not any(n % form.dtype.alignment for n in (offset, *form.strides))
    inside = offset + form.low >= 0 and offset + form.high <= storage.nbytes
    return placed(storage, form, offset, root_of(array)) if aligned and inside else None


def on_host(array: ndarray, *, writing: bool = False) -> NDArray[Any]:
    """A NumPy view of a host array. It is only valid for immediate use."""
    storage = array._storage
    root: Any = storage.root
    if root is not None:
        memory = root.base
    else:
        # Until NumPy has a view of it, another thread's statements could move the storage.
        with HOST.lock:
            HOST.settle(storage, writing=writing)
            memory = storage.bytes() if (root := storage.root) is None else root.base
    if array._form is None:
        return array._plain  # type: ignore[no-any-return]
    if root is not None and array._form is storage.form:
        return root  # type: ignore[no-any-return]
    return over(memory, array._form, array._offset)
