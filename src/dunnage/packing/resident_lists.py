"""Index lists that a kernel has made, and that stay in its processor's memory."""

import numpy as np

from ..layout import Index, IndexTable, Integers, Step, lazy
from ..memory import View, bytes_in, view_of
from .transfers import copy_bytes

_WIDTH = 4


class _ResidentTable(IndexTable):
    def __init__(self, view: View, bound: int) -> None:
        self.count, self.width, self.low, self.high = view.shape[0] // _WIDTH, _WIDTH, 0, bound - 1
        self._view = view
        self.home = None if view.gpu is None else (view.gpu, view.address, view.keep)

    @lazy
    def values(self) -> Integers:
        """These are fetched from a GPU only if the host has to run the list."""
        if self._view.gpu is None:
            return self._view.as_numpy().view(np.int32)
        values = np.empty(self.count, np.int32)
        copy_bytes(view_of(values.view(np.uint8)), self._view, None)
        return values


def resident_list(buffer: View, start: int, count: int, bound: int) -> Step:
    """Some 32-bit entries of a buffer, which lie in [0, bound) and never change again."""
    table = _ResidentTable(bytes_in(buffer, _WIDTH * start, _WIDTH * count), bound)
    return Step(1, Index(table, 0, count))
