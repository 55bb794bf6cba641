"""The rules, with one file for each family of operations. Importing a file registers its own."""

from typing import Any

from ...internals import decompositions
from ..calls import RULES, composed, named
from . import (  # noqa: F401
    convolutions,
    indexing,
    losses,
    norms,
    pointwise,
    pooling,
    products,
    random,
    reductions,
    resampling,
    shifts,
    views,
)

# PyTorch itself writes these with operations that have rules.
for _each in named(
    "pixel_shuffle.default pixel_unshuffle.default _fused_rms_norm_backward.default"
):
    if _each in decompositions:
        composed(_each)(decompositions[_each])


def rule_for(operation: Any) -> Any:
    found = RULES.get(operation)
    # A packet's rule is not for the overloads that take an `out`.
    if found is None and not any(each.is_out for each in operation._schema.arguments):
        found = RULES.get(operation.overloadpacket) or pointwise.rule_by_tags(operation)
    return found or pointwise.rule_by_functional(operation, rule_for)
