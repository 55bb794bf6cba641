"""Typed graphs of scalar operations, with NumPy's rules for each type."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..kernel import Kernel, Type, Value, boolean, i32, i64
from . import complex_operations, real_operations
from .real_operations import real_operation

# An operation, its result's type code (such as "f8"), and its operands as the numbers of earlier
# nodes. A "load" or a "constant" ends with an index instead, which the graph's user interprets.
Node = tuple[Any, ...]
# One value, or the two parts of a complex one.
Parts = tuple[Value, ...]

_FOR_ALL_TYPES = ("cast", "where", "load", "constant")
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "float"}


@cache
def component_type(code: str) -> Type:
    """The kernel's type for a NumPy type, or for each part of a complex one."""
    bits = np.dtype(code).itemsize * (4 if code[0] == "c" else 8)
    return boolean if code[0] == "b" else Type(_KINDS[code[0]], bits)


def has_operation(name: str, kind: str) -> bool:
    if kind == "c":
        return name in complex_operations.OPERATIONS or name in _FOR_ALL_TYPES
    return (name, kind) in real_operations.OPERATIONS or name in _FOR_ALL_TYPES


def cost_of(name: str, kind: str) -> int:
    """The rough number of instructions, for operands of this kind."""
    if name in _FOR_ALL_TYPES:
        return int(name != "cast")
    if kind == "c":
        return complex_operations.OPERATIONS[name][1]
    return real_operations.OPERATIONS[name, kind].cost


class TypedGraph:
    """A graph in which equal expressions are one node.

    Constants' values are passed at run time, so changing them needs no new kernel.
    """

    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}
        self.nodes: list[Node] = []

    def add(self, *node: Any) -> int:
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
        return number

    def cast(self, node: int, code: str) -> int:
        return node if self.nodes[node][1] == code else self.add("cast", code, node)


def _cast_real(x: Value, type: Type) -> Value:
    if x.type.kind == "bool" and type.is_half:
        x = x.to(i32)
    if x.type.kind != "float" or type.kind not in ("int", "uint"):
        return x.to(type)
    # Through a wider integer, so that a negative number wraps as it does in NumPy.
    if type == Type("uint", 64):
        return (x < 0.0).select(x.to(i64).to(type), x.to(type))
    return x.to(i32 if type.bits < 32 or type == i32 else i64).to(type)


def _cast(parts: Parts, code: str) -> Parts:
    type = component_type(code)
    if code[0] == "b" and len(parts) == 2:
        return ((parts[0] != 0) | (parts[1] != 0),)
    first = _cast_real(parts[0], type)
    if code[0] != "c":
        return (first,)
    return first, parts[1].to(type) if len(parts) == 2 else first.like(0.0)


class Evaluation:
    """Emits the code for a graph's nodes.

    It takes them in order, so a long chain cannot reach Python's recursion limit.
    """

    def __init__(self, k: Kernel, nodes: Sequence[Node], leaf: Callable[[Node], Parts]) -> None:
        self._values: list[Parts] = []
        for node in nodes:
            self._values.append(
                leaf(node) if node[0] in ("load", "constant") else self._of(k, *node)
            )

    def _of(self, k: Kernel, name: str, code: str, *numbers: int) -> Parts:
        operands = [self._values[number] for number in numbers]
        if name == "cast":
            return _cast(operands[0], code)
        if name == "where":
            return tuple(map(operands[0][0].select, *operands[1:]))
        if len(operands[0]) == 1:
            return (real_operation(k, name, *(parts[0] for parts in operands)),)
        result = complex_operations.OPERATIONS[name][0](k, *operands)
        return result if isinstance(result, tuple) else (result,)

    def __getitem__(self, node: int) -> Parts:
        return self._values[node]
