"""The memory that an array and its views share."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...memory import Buffer
from ..forms import Form, array_at

_BYTE = np.dtype(np.uint8)


class Loan:
    """While this lives, other code may use a storage's memory."""

    __slots__ = ("__weakref__", "memory", "storage")

    def __init__(self, storage: "Storage") -> None:
        self.storage, self.memory = storage, storage.memory
        if storage.loans is None:
            storage.loans = set()
        storage.loans.add(weakref.ref(self, storage.loans.discard))


class Storage:
    """The memory of an array of `form` and of its views. `memory` is allocated when first needed.

    On the host, while no statement about it is pending, `root` may hold that array as a NumPy
    array. While one is pending, `slot` is the storage's number on the `tape`, and the statements'
    offsets count from `anchor`. It is `written` if a pending statement changes it, and `fixed` if
    one changes more than half of it.

    `loans` tracks the other code that shares the memory. It is None if there has been none, and
    empty if all loans have ended.
    """

    __slots__ = (
        "__weakref__",
        "anchor",
        "failure",
        "fixed",
        "form",
        "loans",
        "memory",
        "nbytes",
        "root",
        "slot",
        "tape",
        "written",
    )

    def __init__(self, tape: Any, form: Form, memory: Buffer | None = None) -> None:
        self.tape, self.form, self.memory, self.nbytes = tape, form, memory, form.high - form.low
        self.root: NDArray[Any] | None = None
        self.loans: set[object] | None = None
        self.failure: tuple[type[Exception], str] | None = None
        self.slot, self.anchor, self.written, self.fixed = -1, 0, False, False

    def check(self) -> None:
        if self.failure is not None:
            kind, cause = self.failure
            raise kind(f"this array's values could not be computed: {cause}")

    def bytes(self, keep: object = None) -> NDArray[np.uint8]:
        """All of its memory. The memory cannot move while this array or a view of it is alive."""
        memory = self.memory
        assert memory is not None
        return array_at(memory.address, (self.nbytes,), (1,), _BYTE, True, keep or memory)


def over(memory: NDArray[np.uint8], form: Form, offset: int) -> NDArray[Any]:
    array = np.ndarray(form.shape, form.dtype, memory, offset if form.size else 0, form.strides)
    if not form.writeable:
        array.flags.writeable = False
    return array
