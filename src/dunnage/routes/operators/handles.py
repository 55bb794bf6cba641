"""Handles: how a framework's graph names an operator, and keeps it alive."""

import struct
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from .operator import Operator


class _Number(bytearray):
    operator: Operator


class Handle:
    """`tensor` holds the operator's number, and its memory keeps the operator alive.

    It cannot be made during a compiler's trace, so every handle gets one as soon as a framework has
    called `make_tensors_by`.
    """

    _all: ClassVar[weakref.WeakSet["Handle"]] = weakref.WeakSet()
    _makers: ClassVar[list[Callable[[bytearray], Any]]] = []

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self._all.add(self)
        self._make_tensor()

    def _make_tensor(self) -> None:
        for make in self._makers:
            number = _Number(struct.pack("q", self.operator.number))
            number.operator = self.operator
            self.tensor = make(number)

    @classmethod
    def make_tensors_by(cls, make: Callable[[bytearray], Any]) -> None:
        cls._makers[:] = [make]
        for handle in list(cls._all):
            handle._make_tensor()
