"""Running any NumPy function on our arrays: in place on the host, and otherwise on copies."""

import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...memory import Buffer
from ...profiling import note_gather, profiled
from ..forms import address_of, array_at, form_of
from ..recording.arrays import WHOLE, is_supported, ndarray, on_host, plain_view, view_at, with_form
from ..recording.settings import HOST, settings
from ..recording.statements import assign
from ..recording.storage import Loan, Storage, over
from ..recording.tapes import Tape
from ..recording.transfers import adopted, download_all, downloaded

CONTAINERS = frozenset((list, tuple))
_MAY_HOLD_ARRAYS = CONTAINERS | {ndarray}
_MOST_DEPTH = 64
_MIRRORED_BYTES = 256 << 20


def replaced(
    thing: Any, function: Callable[[ndarray], Any], lists: list[Any] | None = None, depth: int = 0
) -> Any:
    """`thing` with each of our arrays replaced, also within lists and tuples.

    For each list that is rebuilt, `lists` gets the original, the new list and the new list's items.
    """
    kind = type(thing)
    if kind is ndarray:
        return function(thing)
    if kind not in CONTAINERS or depth > _MOST_DEPTH or not may_hold_arrays(thing):
        return thing
    items = [replaced(item, function, lists, depth + 1) for item in thing]
    if all(map(operator.is_, items, thing)):
        return thing
    new = kind(items)
    if kind is list and lists is not None:
        lists.append((thing, new, items))
    return new


def arrays_in(thing: Any, kwargs: Mapping[str, Any] = {}) -> list[ndarray]:
    found: list[ndarray] = []
    for each in (thing, *kwargs.values()):
        replaced(each, found.append)
    return found


def lent(array: ndarray) -> NDArray[Any]:
    """NumPy's view of a host array, which other code may keep."""
    if array._storage is WHOLE:
        return array._plain  # type: ignore[no-any-return]
    storage = array._storage
    with HOST.lock:
        HOST.settle(storage)
        array = with_form(array)
        return over(storage.bytes(Loan(storage)), array._form, array._offset)


def _source(tape: Any) -> str:
    return f"{tape.parts.ranks} ranks" if tape.split and tape.parts.ranks > 1 else tape.device


def gathered(array: ndarray, purpose: str) -> NDArray[Any]:
    """A copy on the host."""
    tape = array._storage.tape
    if tape is HOST or not array.size:
        return downloaded(array)
    with profiled(purpose):
        note_gather(array.nbytes, _source(tape), purpose)
        return downloaded(array)


def move_to_host(storage: Storage, purpose: str, memory: NDArray[np.uint8] | None = None) -> None:
    """Move a storage to the host permanently, so that NumPy can keep a view of it."""
    tape = storage.tape
    if tape is HOST:
        return
    with tape.lock:
        tape.settle(storage)
        if storage.loans:
            raise ValueError(f"{purpose} needs the array on the host, but other code has it")
        note_gather(storage.nbytes, _source(tape), purpose)
        memory = np.empty(storage.nbytes, np.uint8) if memory is None else memory
        download_all(storage, memory)
        storage.tape, storage.memory = HOST, Buffer(address_of(memory), storage.nbytes, memory)


class _Mirror:
    """Host memory laid out like a GPU's or a split storage.

    Only the pages that are filled take room.
    """

    def __init__(self, storage: Storage) -> None:
        self.memory = np.empty(storage.nbytes, np.uint8)
        self.address = address_of(self.memory)
        owner = Buffer(self.address, storage.nbytes, self.memory)
        self.bytes: Any = array_at(
            self.address, (storage.nbytes,), (1,), self.memory.dtype, True, owner
        )
        self.in_use = weakref.ref(self.bytes)


class _Borrowing:
    """Lends our arrays to NumPy for one call. A `pure` function neither changes nor keeps them."""

    def __init__(self, name: str, pure: bool) -> None:
        self.name, self.pure = name, pure
        self.tape: Tape | None = None
        self.views: list[tuple[ndarray, NDArray[Any]]] = []
        self._lists: list[Any] = []
        self._mirrors: dict[Storage, _Mirror] = {}
        self._before: list[tuple[ndarray, NDArray[Any]]] = []
        self._copies: list[tuple[ndarray, NDArray[Any], NDArray[Any] | None]] = []

    def taken(self, argument: Any) -> Any:
        return replaced(argument, self._take, self._lists)

    def _take(self, array: ndarray) -> NDArray[Any]:
        storage = array._storage
        if storage.tape.split and storage.nbytes > max(_MIRRORED_BYTES, 16 * array.nbytes):
            view, self.tape = self._copied(array), storage.tape
        elif storage.tape is not HOST:
            view, self.tape = self._mirrored(array), storage.tape
        else:
            view = on_host(array) if self.pure else lent(array)
            if self.tape is None and storage is not WHOLE and not (self.pure and storage.loans):
                self.tape = HOST
        self.views.append((array, view))
        return view

    def _copied(self, array: ndarray) -> NDArray[Any]:
        """Copy a small view of an array that may be too large for this rank even to map."""
        values = gathered(array, self.name)
        values.flags.writeable = array._form.writeable
        self._copies.append((array, values, None if self.pure else values.copy("K")))
        return values

    def _mirrored(self, array: ndarray) -> NDArray[Any]:
        storage, form = array._storage, array._form
        if storage not in self._mirrors:
            self._mirrors[storage] = _Mirror(storage)
        memory, values = self._mirrors[storage].bytes, gathered(array, self.name)
        over(memory, form_of(form.shape, form.strides, form.dtype, True), array._offset)[...] = (
            values
        )
        if form.writeable and not self.pure:
            self._before.append((array, values))
        return over(memory, form, array._offset)

    def write_back(self) -> None:
        for original, new, items in self._lists:
            if len(new) != len(items) or not all(map(operator.is_, new, items)):
                own = dict(zip(map(id, items), original, strict=False))
                original[:] = [own.get(id(item), item) for item in new]
        self._lists.clear()
        mirrored = [
            (array, over(self._mirrors[array._storage].memory, array._form, array._offset), before)
            for array, before in self._before
        ]
        for array, now, before in mirrored + self._copies:
            if before is not None and now.tobytes() != before.tobytes() and not assign(array, now):
                raise ValueError(f"{self.name} changed an array whose elements share memory")

    def converted(self, box: list[Any]) -> Any:
        """Convert a result to our arrays.

        It comes in a list, so that the caller holds no reference.
        """
        result = box.pop()
        if type(result) is not np.ndarray:
            kind = type(result)
            listed = kind is list or kind is tuple or hasattr(kind, "_make")
            if not listed or not {np.ndarray, tuple, list} & set(map(type, result)):
                return result
            boxes = [[item] for item in result]
            del result
            return getattr(kind, "_make", kind)(list(map(self.converted, boxes)))
        for array, view in self.views:
            if result is view:
                return array
        if result.base is not None and (found := self._view(result)) is not None:
            return found if type(found) is ndarray else result
        if not result.flags.aligned:
            return result
        # It is ours alone if nothing else refers to it, or to the array that owns its memory.
        probe, owner = object(), result.base
        shared = sys.getrefcount(result) > sys.getrefcount(probe)
        if owner is None:
            shared |= not result.flags.owndata
        else:
            shared |= type(owner) is not np.ndarray or not owner.flags.owndata
            shared |= sys.getrefcount(owner) > sys.getrefcount(probe) + 1
        return adopted(result, self.tape, shared=shared)

    def _view(self, result: NDArray[Any]) -> Any:
        """Our view, if `result` lies in an argument's memory. False if we cannot express it."""
        address = address_of(result)
        for array, view in self.views:
            storage = array._storage
            if storage is WHOLE:
                if np.may_share_memory(result, view):
                    return (
                        is_supported(result) and result.flags.aligned and plain_view(array, result)
                    )
                continue
            if storage.tape.split and storage not in self._mirrors:
                continue
            offset = address - (self._mirrors.get(storage) or storage.memory).address  # type: ignore[union-attr]
            if 0 <= offset < storage.nbytes:
                own = view_at(array, result, offset)
                if own is None and self.pure:
                    raise TypeError(f"{self.name} cannot give this view of the array")
                return own if own is not None else False
        return None

    def keep_shared(self) -> None:
        """If the function kept a view of a mirror, move its storage to the host to share it."""
        self.views.clear()
        copies, self._copies = [weakref.ref(values) for _, values, _ in self._copies], []
        if any(each() is not None for each in copies):
            raise ValueError(
                f"{self.name} would keep a view of an array that is too large to gather; "
                "give it a copy of that part"
            )
        for storage, mirror in self._mirrors.items():
            mirror.bytes = None
            if (memory := mirror.in_use()) is None or self.pure:
                continue
            move_to_host(storage, self.name, mirror.memory)
            memory.base.keep = Loan(storage)  # type: ignore[union-attr]


def converted(box: list[Any], arrays: Sequence[ndarray] = ()) -> Any:
    """Convert the result in `box`, from a function that was given only these small `arrays`."""
    borrowing = _Borrowing("", False)
    borrowing.views = [(array, array._plain) for array in arrays]
    return borrowing.converted(box)


def in_numpy(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] = {},
    *,
    pure: bool = False,
    name: str = "",
    tape: Tape | None = None,
) -> Any:
    """Call a NumPy function on our arrays.

    Changes in place are written back, and a result that is a view of an argument stays a view.
    """
    borrowing = _Borrowing(name or getattr(function, "__name__", "this call"), pure)
    with profiled(borrowing.name):
        given = borrowing.taken(tuple(args)), {k: borrowing.taken(v) for k, v in kwargs.items()}
        borrowing.tape = tape or borrowing.tape
        (borrowing.tape or settings.tape).before_allocating()
        try:
            box = [function(*given[0], **given[1])]
        finally:
            borrowing.write_back()
        del given
        plain_out = box[0] is kwargs.get("out")
        result = box.pop() if plain_out else borrowing.converted(box)
        borrowing.keep_shared()
    return result


def may_hold_arrays(items: Any) -> bool:
    return not _MAY_HOLD_ARRAYS.isdisjoint(map(type, items))
