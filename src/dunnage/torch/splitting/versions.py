"""Noticing writes to a split tensor, which autograd counts apart from those to its block."""

from typing import Any

from torch import Tensor

from ..internals import PLAIN_TYPES, is_recording, sharing_version
from .histories import History


def can_share_version(x: Tensor, block: Tensor) -> bool:
    real = type(block) in PLAIN_TYPES and not is_recording()
    return real and not (x.is_inference() or block.is_inference())


def lent_block(x: Any) -> Tensor:
    """The block, for code that may save or write it. From now on both have one version.

    So autograd refuses a gradient for which one was saved before the other was written.
    """
    if x._lent is not x._block and can_share_version(x, x._block):
        x._block = x._lent = sharing_version(x._block, x)
    return x._block


def version_of(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def writes_to(block: Tensor, more: int = 0) -> object:
    """Add `more` to a block's write count, and return the count with PyTorch's version.

    The version counter alone misses writes in inference mode and through `data`.
    """
    counts = vars(block.untyped_storage())
    counts["_dunnage_writes"] = counts.get("_dunnage_writes", 0) + more
    return counts["_dunnage_writes"], version_of(block)


def check_current(x: Any) -> None:
    if x._copied is None:
        return
    base, before = x._copied
    if (base.value if type(base) is History else writes_to(base)) != before:
        raise RuntimeError(
            "this view of a split tensor had to be a copy, since its values lie on other ranks, "
            "and the tensor has been written since; take the view again"
        )
