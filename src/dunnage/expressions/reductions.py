"""Running sums, products and extremes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..kernel import Kernel, Type, Value
from .complex_operations import product
from .graphs import Parts, component_type
from .real_operations import real_operation

# The `dtype.kind` letters that each reduction accepts.
REDUCTIONS = {
    "add": "biufc",
    "multiply": "biufc",
    "minimum": "biuf",
    "maximum": "biuf",
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor"), "b"),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), "biu"),
}


class Accumulator(NamedTuple):
    """How values of the type `code` are reduced. Its state is a few values of one type.

    A `compensated` sum also keeps its rounding errors, so its error does not grow with the number
    of terms. In any order, it is then as accurate as NumPy's pairwise sum.
    """

    name: str
    code: str
    compensated: bool = False
    # The result's type, if it differs from `code`.
    wanted: str | None = None

    @classmethod
    def of(cls, name: str, code: str, *, carefully: bool) -> "Accumulator":
        return cls(name, code, carefully and name == "add" and code in ("f8", "c16"))

    @property
    def in_order(self) -> bool:
        """Whether the order matters: in another, a partial product could overflow or underflow."""
        return self.name == "multiply" and self.code[0] in "fc"

    @property
    def type(self) -> Type:
        type = component_type(self.code)
        if type.kind == "float" and (self.name == "add" or type.is_half):
            return Type("float", 64 if self.name == "add" else 32)
        return Type("uint", 8) if type.kind == "bool" else type

    @property
    def values(self) -> int:
        return (1 + (self.code[0] == "c")) * (1 + self.compensated)

    @property
    def size(self) -> int:
        return self.values * self.type.size

    @property
    def partial_code(self) -> str:
        """The type in which a partial result loses nothing."""
        size = self.type.size * (1 + (self.code[0] == "c"))
        return f"{self.code[0]}{size}"

    @property
    def _operation(self) -> str:
        # Booleans are kept as the bytes 0 and 1.
        for_bytes = {"add": "bitwise_or", "multiply": "bitwise_and"} if self.code == "b1" else {}
        return for_bytes.get(self.name, self.name.replace("logical", "bitwise"))

    def start(self, k: Kernel, lanes: int = 1) -> Parts:
        type = self.type
        ends: tuple[float, float] = (-math.inf, math.inf)
        if type.kind != "float":
            low = -(type.kind == "int") << (type.bits - 1)
            ends = low, 1 if self.code == "b1" else low + (1 << type.bits) - 1
        neutral = {"multiply": 1, "minimum": ends[1], "maximum": ends[0], "bitwise_and": -1}
        first = k.constant(neutral.get(self._operation, 0), type.vector(lanes))
        return first, *[first.like(0)] * (self.values - 1)

    def added(self, k: Kernel, state: Sequence[Value], parts: Parts) -> Parts:
        terms = [part.to(self.type) for part in parts]
        if self.name == "multiply" and self.code[0] == "c":
            return product((state[0], state[1]), (terms[0], terms[1]))
        totals = [
            real_operation(k, self._operation, *two) for two in zip(state, terms, strict=False)
        ]
        if not self.compensated:
            return tuple(totals)
        errors = []
        for old, term, total, error in zip(state, terms, totals, state[len(terms) :], strict=False):
            taken = total - old
            errors.append(error + ((old - (total - taken)) + (term - taken)))
        return (*totals, *errors)

    def merged(self, k: Kernel, state: Sequence[Value], other: Sequence[Value]) -> Parts:
        half = self.values // (1 + self.compensated)
        result = self.added(k, state, tuple(other[:half]))
        return (*result[:half], *map(Value.__add__, result[half:], other[half:]))

    def across_lanes(self, k: Kernel, state: Parts) -> Parts:
        while half := state[0].type.lanes // 2:
            halves = (
                [x.shuffle(range(at, at + half)) if half > 1 else x.lane(at) for x in state]
                for at in (0, half)
            )
            state = self.merged(k, *halves)
        return state

    def result(self, state: Sequence[Value]) -> Parts:
        if self.compensated:
            half = self.values // 2
            # The error of an infinite sum is NaN.
            pairs = zip(state[:half], state[half:], strict=True)
            state = [(abs(error) < math.inf).select(total + error, total) for total, error in pairs]
        return tuple(x.to(component_type(self.wanted or self.code)) for x in state)
