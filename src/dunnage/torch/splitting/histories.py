"""Hashes of the operations that made a split tensor, which its exchanges carry.

With them, one rank's `x.sum()` cannot meet the others' `y.sum()`. A compiled graph serves any
inputs, so their hashes enter it as data, in tensors of one number called stamps. The hash is linear
modulo a prime, so while a graph is traced it is a constant plus multiples of the inputs' stamps. It
then comes out the same wherever a rank's graphs break.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

# Stamps, each with its multiple.
Stamps = tuple[tuple[Tensor, int], ...]
SCHEMA = "int history, Tensor[] stamps, int[] multiples"
PRIME, _LARGE = (1 << 61) - 1, 1 << 40


class History:
    """A tensor and its views share one, so all see a write. Each view adds its own `_shift`."""

    value = 0
    stamps: Stamps = ()
    # In a trace: the stamp that stands for it outside the graph.
    stamp: Tensor | None = None
    # Whether it is that of a graph's input.
    of_input = False


def history_of(x: Any) -> tuple[int, Stamps]:
    return (x._history.value + x._shift) % PRIME, x._history.stamps


def history_after(name: int, operands: Sequence[Any]) -> int:
    """The history of an operation's result, apart from any stamps. The name 0 gives their sum."""
    history, factor = name, name + _LARGE if name else 1
    for x in operands:
        history = (history + x._history.value + x._shift) * factor % PRIME
    return history


def stamps_after(name: int, operands: Sequence[Any]) -> Stamps:
    terms: dict[int, tuple[Tensor, int]] = {}
    factor = name + _LARGE if name else 1
    for n, x in enumerate(reversed(operands), 1):
        for stamp, multiple in x._history.stamps:
            before = terms.get(id(stamp), (stamp, 0))[1]
            terms[id(stamp)] = stamp, (before + multiple * pow(factor, n, PRIME)) % PRIME
    return tuple(terms.values())


def as_arguments(history: int, stamps: Stamps) -> tuple[int, list[Tensor], list[int]]:
    return history, [stamp for stamp, _ in stamps], [multiple for _, multiple in stamps]


def evaluated(history: int, stamps: Sequence[Tensor], multiples: Sequence[int]) -> int:
    for stamp, multiple in zip(stamps, multiples, strict=True):
        history = (history + int(stamp) * multiple) % PRIME
    return history
