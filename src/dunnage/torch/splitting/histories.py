"""Hashes of the operations that made a split tensor, which its exchanges carry.

With them, one rank's `x.sum()` cannot meet the others' `y.sum()`. A compiled graph serves any
inputs, so their hashes enter it as data, in tensors of one number called stamps. The hash is linear
modulo a prime, so while a graph is traced it is a constant plus multiples of the inputs' stamps. It
then comes out the same wherever a rank's graphs break.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..internals import PLAIN_TYPES, without_modes
from ..operations import library

# Stamps, each with its multiple.
Stamps = tuple[tuple[Tensor, int], ...]
SCHEMA = "int history, Tensor[] stamps, int[] multiples"
_PRIME, _LARGE = (1 << 61) - 1, 1 << 40


def history_after(name: int, operands: Sequence[Any]) -> int:
    """The history of an operation's result, apart from any stamps."""
    history = name
    for x in operands:
        history = (history + x._history) * (name + _LARGE) % _PRIME
    return history


def stamps_after(name: int, operands: Sequence[Any]) -> Stamps:
    terms: dict[int, tuple[Tensor, int]] = {}
    for n, x in enumerate(reversed(operands), 1):
        for stamp, multiple in x._stamps:
            before = terms.get(id(stamp), (stamp, 0))[1]
            terms[id(stamp)] = stamp, (before + multiple * pow(name + _LARGE, n, _PRIME)) % _PRIME
    return tuple(terms.values())


def as_arguments(history: int, stamps: Stamps) -> tuple[int, list[Tensor], list[int]]:
    return history, [stamp for stamp, _ in stamps], [multiple for _, multiple in stamps]


def evaluated(history: int, stamps: Sequence[Tensor], multiples: Sequence[int]) -> int:
    for stamp, multiple in zip(stamps, multiples, strict=True):
        history = (history + int(stamp) * multiple) % _PRIME
    return history


def _stamp(history: int, stamps: Sequence[Tensor], multiples: Sequence[int]) -> Tensor:
    return torch.tensor(evaluated(history, stamps, multiples), device="cpu")


library.define(f"stamp({SCHEMA}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
library.impl("stamp", _stamp, "CompositeExplicitAutograd")
torch.library.register_fake(
    "dunnage::stamp", lambda history, stamps, multiples: torch.empty_like(stamps[0]), lib=library
)


def new_stamp(block: Tensor, history: int, stamps: Stamps) -> Tensor:
    """The stamp of a tensor with that block, which is traced if the block is."""
    if stamps:
        return torch.ops.dunnage.stamp.default(*as_arguments(history, stamps))
    if type(block) not in PLAIN_TYPES:
        return block.new_full((), history, dtype=torch.int64, device="cpu")
    # It is kept, and a later graph may save it for its backward pass.
    with without_modes(), torch.inference_mode(False):
        return _stamp(history, (), ())
