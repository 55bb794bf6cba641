"""A traced pair function, and its translation into the kernel language."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...expressions import LEAVES, Node, Signed, real_operation
from ...kernel import Kernel, Pointer, Type, Value, elementary, f64

# Stored graphs spell some operations with signs. The others have NumPy's names.
_NAMES = {
    "/": "divide",
    "//": "floor_divide",
    "%": "remainder",
    "**": "power",
    "<": "less",
    "<=": "less_equal",
    "==": "equal",
    "!=": "not_equal",
    "&": "bitwise_and",
    "|": "bitwise_or",
    "^": "bitwise_xor",
    "~": "invert",
    "abs": "absolute",
}
_OWN: dict[str, Callable[..., Value]] = {
    # Not -x: a - b may be stored as the negation of b - a, and must be +0 where the two are equal.
    "neg": lambda x: 0 - x,
    "images": elementary.rounded_product,
    "where": Value.select,
}
_COSTS = {"**": 200, **dict.fromkeys(("exp", "log", "sin", "cos", "//", "%"), 25)}


class Program(NamedTuple):
    """A traced pair function.

    `forward` lists the nodes to add to the target's sums. For a sum within one set, `backward`
    lists those to add to the source's.
    """

    nodes: tuple[Node, ...]
    forward: tuple[Signed, ...]
    backward: tuple[Signed, ...]
    # How many numbers a target has, and how many a source has.
    target_rows: int
    source_rows: int
    # For a sum within a cutoff: the node that tests the distance, and the number of dimensions.
    condition: int | None = None
    axes: int = 0

    def constants(self, words: Pointer, real: Type) -> list[Value]:
        count = sum(node[0] == "constant" for node in self.nodes)
        return [words[n].bits_as(f64).to(real) for n in range(count)]

    @property
    def cost(self) -> int:
        """Roughly, the instructions for one pair."""
        return sum(_COSTS.get(node[0], len(node) // 2) for node in self.nodes)

    def fusable(self) -> set[int]:
        """The products that are used only once, and so may become fused multiply-adds.

        A product with several uses would be rounded differently in each.
        """
        uses = Counter[int]()
        for name, *operands in self.nodes:
            if name == "dot":
                uses.update(factor for term in operands for factor in term[:2])
            elif name not in LEAVES:
                uses.update(operands)
        return {n for n, node in enumerate(self.nodes) if node[0] == "dot" and uses[n] == 1}


class Pair:
    """Emits the code for one pair, or for a vector of pairs."""

    def __init__(
        self,
        k: Kernel,
        program: Program,
        type: Type,
        constants: Sequence[Value],
        target: Sequence[Value],
        source: Sequence[Value],
    ) -> None:
        self._k, self._nodes, self._type = k, program.nodes, type
        self._given = {"constant": constants, "target": target, "source": source}
        self._fusable, self._condition = program.fusable(), program.condition
        # A loop, since recursion could overflow Python's stack. LLVM drops the unused values.
        self._values: list[Value] = []
        for node in program.nodes:
            self._values.append(self._value(*node))

    def _value(self, name: str, *operands: int) -> Value:
        k, values = self._k, self._values
        if name in self._given:
            return k.constant(self._given[name][operands[0]], self._type)
        if name == "dot":
            return self._products(None, self._nodes[len(values)], False)
        if name in ("+", "-"):
            a, b = operands
            if b in self._fusable:
                return self.added(values[a], Signed(b, name == "-"))
            if a in self._fusable:
                return self.added(-values[b] if name == "-" else values[b], Signed(a))
            return values[a] - values[b] if name == "-" else values[a] + values[b]
        if name == "count":
            return values[operands[0]].to(self._type.scalar)
        given = [values[operand] for operand in operands]
        return (
            _OWN[name](*given)
            if name in _OWN
            else real_operation(k, _NAMES.get(name, name), *given)
        )

    def _products(self, total: Value | None, node: Node, negated: bool) -> Value:
        for a, b, minus in node[1:]:
            x, y = -self._values[a] if minus != negated else self._values[a], self._values[b]
            total = x * y if total is None else x.multiply_add(y, total)
        assert total is not None
        return total

    def counts(self, only_if: Value) -> Value:
        return only_if if self._condition is None else only_if & self._values[self._condition]

    def added(self, total: Value, term: Signed, only_if: Value | None = None) -> Value:
        """total + term, with products fused into the sum."""
        node, value = self._nodes[term.node], self._values[term.node]
        if node[0] == "dot":
            result = self._products(total, node, term.negated)
        else:
            result = total - value if term.negated else total + value
        return result if only_if is None else only_if.select(result, total)
