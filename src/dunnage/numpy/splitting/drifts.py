"""Keeping statements whose offsets change from step to step out of the others' plan.

An example is `history[t] = u`. A new offset may involve other ranks, and so needs a new plan.
"""

from typing import Any

from ...packing import Cache
from ..fusion import Statement

# The position of the anchor in a base's state.
_ANCHOR = 2
# Drifting statements within this distance of each other are planned together.
_NEAR = 8


class Drifts:
    def __init__(self) -> None:
        # For each sequence of statements: its bases' last states, and which anchors have moved.
        self._known = Cache(256)

    def steadied(
        self, statements: tuple[Statement, ...], states: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], int | None]:
        """The states to plan with, and how many statements to plan, if not all."""
        if len(statements) <= _NEAR:
            return states, None
        before, moving = self._known.recall(statements) or (None, frozenset())
        if states != before:
            pairs = enumerate(zip(states, before or states, strict=False))
            moving |= {n for n, (now, then) in pairs if _anchor(now) != _anchor(then)}
            self._known.remember(statements, (states, moving), nbytes=300 * len(statements))
        if not moving:
            return states, None
        numbers = [n for n, each in enumerate(statements) if not moving.isdisjoint(each[1::2])]
        if numbers and not numbers[0]:
            return states, 1 + max(n for n in numbers if n < _NEAR)
        steady = (
            (*state[:_ANCHOR], 0, *state[_ANCHOR + 1 :])
            if n in moving and type(state) is tuple
            else state
            for n, state in enumerate(states)
        )
        return tuple(steady), min(numbers, default=None)


def _anchor(state: Any) -> int:
    return state[_ANCHOR] if type(state) is tuple else 0
