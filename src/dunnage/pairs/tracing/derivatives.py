"""A traced pair function's derivatives, which are pair functions too."""

from collections.abc import Callable, Sequence
from typing import Any

from ...expressions import Graph, Scalar, Signed, gradients_of, rebuilt, tangents_of
from .programs import Program
from .traces import MOST_NUMBERS

_MOST_NODES = 50_000


class _Writer:
    """Builds a new program that calls an old one inline."""

    def __init__(self, program: Program, constants: Sequence[float], rows: tuple[int, int]) -> None:
        if max(rows) > 2 * MOST_NUMBERS:
            raise TypeError(
                f"a pair function's fields and results have over {2 * MOST_NUMBERS} numbers"
            )
        self.graph, self._old, self._constants, self._rows = (
            Graph(_MOST_NODES),
            program,
            constants,
            rows,
        )
        self.target, self.source = (
            [self.graph.add(side, row) for row in range(count)]
            for side, count in zip(("target", "source"), rows, strict=True)
        )
        self._condition: Scalar | None = None

    def use(self, target: Sequence[Scalar], source: Sequence[Scalar]) -> list[Scalar]:
        """Inline the old program, and return its results. The first use sets the cutoff test."""
        graph, values = self.graph, list[Scalar]()
        given = {
            "constant": list(map(graph.scalar, self._constants)),
            "target": target,
            "source": source,
        }
        for node in self._old.nodes:
            values.append(
                given[node[0]][node[1]] if node[0] in given else rebuilt(graph, node, values)
            )
        if self._old.condition is not None and self._condition is None:
            self._condition = values[self._old.condition]
        return [-values[n] if negated else values[n] for n, negated in self._old.forward]

    def program(
        self, terms: Callable[[Any, Any], list[Any]], mutual: bool
    ) -> tuple[Program, list[float]]:
        sides = [(self.target, self.source), (self.source, self.target)][: 1 + mutual]
        found = [tuple(self.graph.number(t).signed for t in terms(*side)) for side in sides]
        backward: tuple[Signed, ...] = found[1] if mutual else ()
        condition = None if self._condition is None else self._condition.node
        made = Program(
            tuple(self.graph.nodes), found[0], backward, *self._rows, condition, self._old.axes
        )
        return made, self.graph.constants


def tangent_program(
    program: Program, constants: Sequence[float], rows: int
) -> tuple[Program, list[float]]:
    """The forward derivative, for bodies whose `rows` numbers are followed by their tangents."""
    writer = _Writer(program, constants, (2 * rows, 2 * rows))

    def terms(*bodies: list[Scalar]) -> list[Any]:
        given = {body[n].node: body[rows + n] for body in bodies for n in range(rows)}
        return tangents_of(writer.graph, writer.use(*bodies), given)

    return writer.program(terms, bool(program.backward))


def gradient_program(
    program: Program, constants: Sequence[float], rows: int, roles: tuple[bool, bool], marked: bool
) -> tuple[Program, list[float]]:
    """The gradient with respect to each body's `rows` numbers.

    `roles` says whether the body acts as a target, and whether as a source. A target's numbers are
    followed by the weights of its results. If `marked`, every body has one more number, which says
    whether it is a target.
    """
    weighted = rows + len(program.forward)
    writer = _Writer(
        program,
        constants,
        (weighted + marked if roles[0] else rows, weighted + marked if roles[1] else rows),
    )

    def terms(own: list[Scalar], other: list[Scalar]) -> list[Any]:
        parts = []
        for has_role, (target, source) in zip(roles, ((own, other), (other, own)), strict=True):
            if has_role:
                part = gradients_of(
                    writer.graph, writer.use(target, source), target[rows:weighted], own[:rows]
                )
                parts.append(
                    [writer.graph.where(target[-1], t, 0) for t in part] if marked else part
                )
        return [sum(column) for column in zip(*parts, strict=True)]

    return writer.program(terms, bool(program.backward))
