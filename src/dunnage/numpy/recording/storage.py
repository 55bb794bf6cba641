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
    """It was made for an array of `form`, and gets `memory` when a kernel first needs that.

    `root` is that array as NumPy's, if it is on the host and no statement about it waits. Otherwise
    `slot` may be its number on the `tape`, where its offsets count from `anchor`. It is `written`
    if such a statement changes it, and `fixed` if one changes most of it. `loans` is None if other
    code has not had its memory, and empty if none has it now.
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
        """All of its memory. While NumPy has this or a view of it, that memory stays in place."""
        memory = self.memory
        assert memory is not None
        return array_at(memory.address, (self.nbytes,), (1,), _BYTE, True, keep or memory)


def over(memory: NDArray[np.uint8], form: Form, offset: int) -> NDArray[Any]:
    array = np.ndarray(form.shape, form.dtype, memory, offset if form.size else 0, form.strides)
    if not form.writeable:
        array.flags.writeable = False
    return array
