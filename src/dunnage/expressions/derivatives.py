"""The derivatives of a traced graph, as more nodes of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from .graphs import Node
from .tracing import LEAVES, Graph, Scalar

# Maps a change in one operand to the change in the node. It multiplies by a scalar, so the same
# function serves forward and reverse mode.
Change = Callable[[Scalar], Scalar]

_CHOICES = ("where", "minimum", "maximum")
# The slope of each function at x, where its value is y.
_SLOPES: dict[str, Callable[[Graph, Any, Any], Any]] = {
    "sqrt": lambda graph, x, y: 0.5 / y,
    "rsqrt": lambda graph, x, y: -0.5 * (y * y * y),
    "exp": lambda graph, x, y: y,
    "log": lambda graph, x, y: 1 / x,
    "sin": lambda graph, x, y: graph.apply("cos", x),
    "cos": lambda graph, x, y: -graph.apply("sin", x),
    "abs": lambda graph, x, y: graph.number(x > 0) - (x < 0),
}


def _changes(graph: Graph, number: int) -> Iterator[tuple[int, Change]]:
    """Each operand in which the node is differentiable, with its partial derivative."""
    (name, *operands), y = graph.nodes[number], Scalar(graph, number, False)
    if name in LEAVES:
        return
    if name == "dot":
        for a, b, minus in operands:
            if a == b and graph.nodes[a][0] == "sqrt":
                yield graph.nodes[a][1], graph.negative if minus else graph.number
                continue
            for own, factor in ((a, b), (b, a)):
                times = _times_root if graph.nodes[own][0] == "sqrt" else Graph.product
                yield own, partial(times, graph, Scalar(graph, factor, minus))
        return
    if power := _power(graph, graph.nodes[number]):
        base, exponent = power
        yield base.node, lambda c: graph.where(exponent, exponent * base ** (exponent - 1) * c, 0)
        yield exponent.node, lambda c: graph.where(y != 0, y * graph.apply("log", base) * c, 0)
        return
    x, *more = (Scalar(graph, operand, False) for operand in operands)
    if name in ("+", "-", "%"):
        yield x.node, graph.number
    if name in ("+", "-", "neg"):
        yield operands[-1], graph.number if name == "+" else graph.negative
    elif name == "%":
        yield operands[1], lambda change: -(x // more[0]) * change
    elif name == "/":
        yield x.node, lambda change: change / more[0]
        yield operands[1], lambda change: -y * (change / more[0])
    elif name == "where":
        yield operands[1], lambda change: graph.where(x, change, 0)
        yield operands[2], lambda change: graph.where(x, 0, change)
    elif name in _CHOICES:
        for one, other in ((x, more[0]), (more[0], x)):
            chosen = one < other if name == "minimum" else one > other
            yield one.node, partial(_share, graph, chosen, one == other)
    elif name in _SLOPES:
        yield x.node, lambda change: _SLOPES[name](graph, x, y) * change


def _times_root(graph: Graph, factor: Scalar, change: Scalar) -> Scalar:
    """x ** 1.5 is x * sqrt(x), whose slope at 0 is 0 though the root's is infinite."""
    return graph.where(factor != 0, factor * change, 0)


def _power(graph: Graph, node: Node) -> tuple[Scalar, Scalar] | None:
    """x and y, if the node is x ** y or exp(y * log(x)).

    The second is differentiated as a power too, because that works where log(x) has no derivative.
    """
    if node[0] == "**":
        return Scalar(graph, node[1], False), Scalar(graph, node[2], False)
    node = graph.nodes[node[1]] if node[0] == "exp" else ("",)
    for a, b in (node[1][:2], node[1][1::-1]) if node[0] == "dot" and len(node) == 2 else ():
        if graph.nodes[a][0] == "log":
            return Scalar(graph, graph.nodes[a][1], False), Scalar(graph, b, False)
    return None


def _chain_rule(graph: Graph, number: int, change: Change, amount: Scalar) -> Scalar:
    """Apply the chain rule.

    Zero gives zero even if the derivative is NaN, as it may be in an unused branch or result.
    """
    if graph.nodes[number][0] in ("+", "-", "neg", *_CHOICES):
        return change(amount)
    return graph.where(amount != 0, change(amount), 0)


def _share(graph: Graph, chosen: Scalar, equal: Scalar, change: Scalar) -> Scalar:
    """As in PyTorch and JAX, tied operands of a minimum or maximum each get half the derivative."""
    return graph.where(chosen, change, graph.where(equal, change / 2, 0))


def _dependent_nodes(graph: Graph, inputs: Sequence[int], last: int) -> set[int]:
    """The inputs, and the nodes up to `last` that are differentiable functions of them."""
    moving = set(inputs)
    for number in range(last + 1):
        if any(operand in moving for operand, _ in _changes(graph, number)):
            moving.add(number)
    return moving


def tangents_of(graph: Graph, outputs: Sequence[Scalar], given: dict[int, Scalar]) -> list[Any]:
    """Forward-mode differentiation. `given` has the tangents of the input nodes."""
    tangents = dict(given)
    for number in range(max(output.node for output in outputs) + 1):
        changes = _changes(graph, number)
        terms = [
            _chain_rule(graph, number, change, tangents[n])
            for n, change in changes
            if n in tangents
        ]
        if terms:
            tangents[number] = sum(terms)  # type: ignore[assignment]
    return [-tangents.get(y.node, 0) if y.negated else tangents.get(y.node, 0) for y in outputs]


def gradients_of(
    graph: Graph, outputs: Sequence[Scalar], weights: Sequence[Scalar], inputs: Sequence[Scalar]
) -> list[Any]:
    """Reverse-mode differentiation, of the weighted sum of the outputs."""
    last, terms = max(y.node for y in outputs), defaultdict(list)
    moving = _dependent_nodes(graph, [x.node for x in inputs], last)
    for y, weight in zip(outputs, weights, strict=True):
        terms[y.node].append(-weight if y.negated else weight)
    for number in range(last, -1, -1):
        if number not in terms or graph.nodes[number][0] in LEAVES:
            continue
        total = graph.number(sum(terms[number]))
        for operand, change in _changes(graph, number):
            if operand in moving:
                terms[operand].append(_chain_rule(graph, number, change, total))
    return [sum(terms[x.node]) for x in inputs]


def rebuilt(graph: Graph, node: Node, values: Sequence[Scalar]) -> Scalar:
    """The node's operation on new operands, in canonical form so that equal nodes are shared."""
    name, *operands = node
    if name == "dot":
        lefts = [-values[a] if minus else values[a] for a, _, minus in operands]
        return graph.dot(lefts, [values[b] for _, b, _ in operands])
    given = [values[operand] for operand in operands]
    plain: dict[str, Callable[..., Scalar]] = {
        "+": graph.sum,
        "-": graph.difference,
        "/": graph.quotient,
        "neg": graph.negative,
        "count": graph.number,
        "where": graph.where,
        "images": graph.images,
        **{symbol: partial(graph.compare, symbol) for symbol in ("<", "<=", "==", "!=")},
        **{symbol: partial(graph.logical, symbol) for symbol in "&|^~"},
        **{symbol: partial(graph.extreme, symbol) for symbol in _CHOICES[1:]},
        **{symbol: partial(graph.binary, symbol) for symbol in ("//", "%", "**")},
    }
    return plain.get(name, partial(graph.apply, name))(*given)
