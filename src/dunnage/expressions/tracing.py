"""What a pair function computes, as a graph in which equal expressions are one node.

Signs are kept outside the nodes. So a - b and b - a are one node, and so is everything computed
from them. The two directions of a pair then share their work.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..kernel import TraceError
from .graphs import Node

MOST_NODES = 4000
# The nodes whose operand is a slot or a row.
LEAVES = ("constant", "target", "source")

_EVEN, _ODD = ("abs", "cos"), ("sin", "rint")
_CONDITIONS = frozenset(("<", "<=", "==", "!=", "&", "|", "^", "~"))
# Up to this constant exponent, a few products are faster than the general power, and as accurate.
_LARGEST_POWER = 16


class Signed(NamedTuple):
    node: int
    negated: bool = False


class Graph:
    """Constants' values are passed at run time, so changing them needs no new kernel."""

    def __init__(self, most_nodes: int = MOST_NODES) -> None:
        self._most_nodes = most_nodes
        self.nodes: list[Node] = []
        self.constants: list[float] = []
        self._numbers: dict[object, int] = {}

    def copy(self) -> "Graph":
        graph = Graph(self._most_nodes)
        graph.nodes, graph.constants, graph._numbers = (
            self.nodes[:],
            self.constants[:],
            {**self._numbers},
        )
        return graph

    def add(self, *node: Any, negated: bool = False) -> "Scalar":
        number = self._numbers.setdefault(node, count := len(self.nodes))
        if number == count:
            if count >= self._most_nodes:
                raise TraceError(f"a pair function may have {count:,} operations at most")
            self.nodes.append(node)
        return Scalar(self, number, negated)

    def scalar(self, value: Any) -> "Scalar":
        if isinstance(value, Scalar):
            if value.graph is not self:
                raise TraceError("this value was kept from another call of a pair function")
            return value
        if not isinstance(value, (float, int, numbers.Real, np.bool_)):
            raise TraceError(f"{value!r:.60} is not a real number")
        slot = self._numbers.setdefault(float(value).hex(), len(self.constants))
        if slot == len(self.constants):
            self.constants.append(float(value))
        return self.add("constant", slot)

    def number(self, value: Any) -> "Scalar":
        """A scalar, in which a condition counts as 1 or 0."""
        own = type(value) is Scalar and value.graph is self
        scalar: Scalar = value if own else self.scalar(value)
        counted = self.nodes[scalar.node][0] in _CONDITIONS
        return self.add("count", scalar.node) if counted else scalar

    def _in_order(self, x: Any, y: Any) -> tuple["Scalar", "Scalar"]:
        a, b = self.number(x), self.number(y)
        return (a, b) if (a.node, a.negated) <= (b.node, b.negated) else (b, a)

    def plain(self, value: Any) -> int:
        """The node for a value, with any negation made into a node of its own."""
        scalar = self.number(value)
        return self.add("neg", scalar.node).node if scalar.negated else scalar.node

    def condition(self, value: Any) -> int:
        scalar = self.scalar(value)
        return scalar.node if scalar.is_condition else self.compare("!=", scalar, 0).node

    def sum(self, x: Any, y: Any) -> "Scalar":
        if type(x) is int and not x:  # As Python's sum starts.
            return self.number(y)
        a, b = self._in_order(x, y)
        return self.add("+" if a.negated == b.negated else "-", a.node, b.node, negated=a.negated)

    def difference(self, x: Any, y: Any) -> "Scalar":
        return self.sum(x, self.negative(y))

    def negative(self, x: Any) -> "Scalar":
        scalar = self.number(x)
        return Scalar(self, scalar.node, not scalar.negated)

    def product(self, x: Any, y: Any) -> "Scalar":
        a, b = self._in_order(x, y)
        return self.add("dot", (a.node, b.node, False), negated=a.negated != b.negated)

    def dot(self, xs: Sequence[Any], ys: Sequence[Any]) -> "Scalar":
        pairs = list(map(self._in_order, xs, ys))
        first = pairs[0][0].negated != pairs[0][1].negated
        terms = ((a.node, b.node, (a.negated != b.negated) != first) for a, b in pairs)
        return self.add("dot", *terms, negated=first)

    def quotient(self, x: Any, y: Any) -> "Scalar":
        if isinstance(y, (int, float)) and abs(math.frexp(y)[0]) == 0.5 and 1e-30 < abs(y) < 1e30:
            return self.product(x, 1 / y)
        # The divisor keeps its sign, which matters where it is 0.
        a = self.number(x)
        return self.add("/", a.node, self.plain(y), negated=a.negated)

    def binary(self, symbol: str, x: Any, y: Any) -> "Scalar":
        return self.add(symbol, self.plain(x), self.plain(y))

    def images(self, difference: Any, per_length: Any) -> "Scalar":
        """The number of box lengths between a body and its nearest periodic image."""
        a = self.number(difference)
        return self.add("images", a.node, self.plain(per_length), negated=a.negated)

    def power(self, x: Any, y: Any) -> "Scalar":
        if isinstance(y, Scalar) or not abs(y) <= _LARGEST_POWER or (2 * y) % 1:
            return self.binary("**", x, y)
        if y % 1 and y != 0.5:
            # Follow pow, which unlike sqrt gives no negative zero, and accepts minus infinity.
            x = self.where(self.compare("==", x, -math.inf), math.inf, x)
            return self.apply("abs", self._by_products(x, y))
        return self._by_products(x, y)

    def _by_products(self, x: Any, y: float) -> "Scalar":
        if y < 0:
            return self.quotient(1, self._by_products(x, -y))
        if y % 1:
            root = self.apply("sqrt", x)
            return root if y < 1 else self.product(self._by_products(x, y - 0.5), root)
        if y < 2:
            return self.number(x if y else 1)
        half = self._by_products(x, y // 2)
        return self.product(self.product(half, half), x) if y % 2 else self.product(half, half)

    def apply(self, function: str, x: Any) -> "Scalar":
        if function not in _EVEN + _ODD:
            return self.add(function, self.plain(x))
        scalar = self.number(x)
        return self.add(function, scalar.node, negated=scalar.negated and function in _ODD)

    def compare(self, symbol: str, x: Any, y: Any) -> "Scalar":
        nodes = (self.plain(x), self.plain(y))
        return self.add(symbol, *(sorted(nodes) if symbol in ("==", "!=") else nodes))

    def logical(self, symbol: str, *operands: Any) -> "Scalar":
        for x in operands:
            if not (isinstance(x, (bool, np.bool_)) or self.scalar(x).is_condition):
                raise TraceError(f"{symbol} takes conditions, each in brackets: (a < b) & (c < d)")
        return self.add(symbol, *sorted(map(self.condition, operands)))

    def extreme(self, name: str, x: Any, y: Any) -> "Scalar":
        return self.add(name, *sorted((self.plain(x), self.plain(y))))

    def where(self, condition: Any, x: Any, y: Any) -> "Scalar":
        if all(isinstance(v, Scalar) and v.is_condition for v in (x, y)):
            chosen = Scalar(self, self.condition(condition), False)
            either = (self.logical("&", chosen, x), self.logical("&", self.logical("~", chosen), y))
            return self.logical("|", *either)
        negated = all(v.negated if isinstance(v, Scalar) else v == 0 for v in (x, y))
        choices = (self.negative(v) if negated and isinstance(v, Scalar) else v for v in (x, y))
        return self.add(
            "where", self.condition(condition), *map(self.plain, choices), negated=negated
        )


def components(value: Any) -> Sequence[Any] | None:
    """The components of a vector, or None for a scalar."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if type(value) is Vector and len(value):
        return value._parts
    if not isinstance(value, (Vector, list, tuple)):
        return None
    if not len(value) or any(isinstance(each, (Vector, list, tuple)) for each in value):
        raise TraceError("a vector has one or more components, and each is a number")
    return list(value)


def graph_of(*operands: Any) -> Graph | None:
    for operand in operands:
        parts = operand if isinstance(operand, (Vector, list, tuple)) else [operand]
        for part in parts:
            if isinstance(part, Scalar):
                return part.graph
    return None


def each(function: Callable[..., "Scalar"], *operands: Any) -> Any:
    """function(graph, ...) on scalars, or on the components of vectors."""
    graph, vectors = graph_of(*operands), list(map(components, operands))
    operands = tuple(x.item() if isinstance(x, np.ndarray) and not x.ndim else x for x in operands)
    lengths = {len(vector) for vector in vectors if vector is not None}
    if not lengths:
        return function(graph, *operands)
    if len(lengths) > 1:
        raise TraceError(f"vectors of {min(lengths)} and {max(lengths)} components do not match")
    rows = [v or [x] * max(lengths) for x, v in zip(operands, vectors, strict=True)]
    return Vector([function(graph, *column) for column in zip(*rows, strict=True)])


def _named(
    method: Callable[..., "Scalar"], name: str, swap: bool = False
) -> Callable[..., "Scalar"]:
    return lambda graph, *operands: method(graph, name, *(operands[::-1] if swap else operands))


# By the names of NumPy's functions.
OPERATIONS: dict[str, Callable[..., "Scalar"]] = {
    "add": Graph.sum,
    "subtract": Graph.difference,
    "multiply": Graph.product,
    "divide": Graph.quotient,
    "floor_divide": _named(Graph.binary, "//"),
    "remainder": _named(Graph.binary, "%"),
    "power": Graph.power,
    "negative": Graph.negative,
    "positive": Graph.number,
    "square": lambda graph, x: graph.product(x, x),
    "absolute": _named(Graph.apply, "abs"),
    "less": _named(Graph.compare, "<"),
    "less_equal": _named(Graph.compare, "<="),
    "greater": _named(Graph.compare, "<", swap=True),
    "greater_equal": _named(Graph.compare, "<=", swap=True),
    "equal": _named(Graph.compare, "=="),
    "not_equal": _named(Graph.compare, "!="),
    "bitwise_and": _named(Graph.logical, "&"),
    "bitwise_or": _named(Graph.logical, "|"),
    "bitwise_xor": _named(Graph.logical, "^"),
    "invert": _named(Graph.logical, "~"),
    "where": Graph.where,
    **{name: _named(Graph.extreme, name) for name in ("minimum", "maximum")},
    **{
        name: _named(Graph.apply, name)
        for name in ("sqrt", "rsqrt", "exp", "log", "sin", "cos", "floor", "rint")
    },
}


def dot(x: Any, y: Any) -> "Scalar":
    graph, xs, ys = graph_of(x, y), components(x) or [x], components(y) or [y]
    if len(xs) != len(ys):
        raise TraceError(f"vectors of {len(xs)} and {len(ys)} components have no dot product")
    assert graph is not None
    return graph.dot(xs, ys)


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        operands = operands[::-1] if reflected else operands
        first, last = operands[0], operands[-1]
        if type(first) in _PLAIN and type(last) in _PLAIN:
            return OPERATIONS[name](operands[-reflected].graph, *operands)
        return each(OPERATIONS[name], *operands)

    return apply


class Traced:
    """A value that differs from pair to pair, and so is unknown while the function is traced."""

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", True)
    __mod__, __rmod__ = _method("remainder"), _method("remainder", True)
    __pow__, __rpow__ = _method("power"), _method("power", True)
    __neg__, __pos__, __abs__ = _method("negative"), _method("positive"), _method("absolute")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")
    __and__ = __rand__ = _method("bitwise_and")
    __or__ = __ror__ = _method("bitwise_or")
    __xor__ = __rxor__ = _method("bitwise_xor")
    __invert__ = _method("invert")
    __matmul__ = __rmatmul__ = dot

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc is np.matmul:
            return dot(*operands)
        if ufunc.__name__ not in OPERATIONS or method != "__call__" or options:
            self.__array_function__(ufunc)
        return each(OPERATIONS[ufunc.__name__], *operands)

    def __array_function__(self, function: Any, *rest: Any) -> NoReturn:
        raise TraceError(f"np.{function.__name__} cannot be traced; see dunnage.nbody.math")

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "if, and, or, min and max cannot decide on a value that differs from pair to pair; use "
            "where, minimum and maximum of dunnage.nbody.math, and & and |"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a value that differs from pair to pair is no Python number; use dunnage.nbody.math "
            "in place of math"
        )

    __index__ = __float__


class Scalar(Traced):
    def __init__(self, graph: Graph, node: int, negated: bool) -> None:
        self.graph, self.node, self.negated = graph, node, negated

    @property
    def signed(self) -> Signed:
        return Signed(self.node, self.negated)

    @property
    def is_condition(self) -> bool:
        return self.graph.nodes[self.node][0] in _CONDITIONS


class Vector(Traced):
    def __init__(self, parts: Sequence[Scalar]) -> None:
        self._parts = tuple(parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Scalar]:
        return iter(self._parts)

    def __getitem__(self, key: Any) -> Any:
        return (
            Vector(self._parts[key]) if isinstance(key, slice) else self._parts[operator.index(key)]
        )


# These operands skip the checks for vectors. That pays, since a function is traced on every call.
_PLAIN = (Scalar, float, int)
