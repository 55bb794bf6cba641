"""Hashes of the operations that made a split tensor, which its exchanges carry.

With them, one rank's `x.sum()` cannot meet the others' `y.sum()`. A compiled graph serves any
inputs, so their hashes enter it as data, in tensors of one number called stamps. While it is
traced, a history is a hash of the graph's operations, with the stamps of the inputs that they used.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..internals import PLAIN_TYPES, without_modes
from ..operations import library

Stamps = tuple[Tensor, ...]
HASH_BITS = (1 << 62) - 1


def mixed(history: int, stamps: Sequence[Tensor]) -> int:
    return hash((history, *map(Tensor.item, stamps))) & HASH_BITS if stamps else history


def _stamp(stamps: Sequence[Tensor], history: int) -> Tensor:
    return torch.tensor(mixed(history, stamps), device="cpu")


library.define("stamp(Tensor[] stamps, int history) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
library.impl("stamp", _stamp, "CompositeExplicitAutograd")
torch.library.register_fake(
    "dunnage::stamp", lambda stamps, _: torch.empty_like(stamps[0]), lib=library
)


def new_stamp(block: Tensor, history: int, stamps: Stamps) -> Tensor:
    """The stamp of a tensor with that block, which is traced if the block is."""
    if stamps:
        return torch.ops.dunnage.stamp.default(list(stamps), history)
    if type(block) not in PLAIN_TYPES:
        return block.new_full((), history, dtype=torch.int64, device="cpu")
    # It is kept, and a later graph may save it for its backward pass.
    with without_modes(), torch.inference_mode(False):
        return _stamp((), history)
