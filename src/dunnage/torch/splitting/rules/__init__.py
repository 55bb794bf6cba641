"""The rules, with one file for each family of operations. Importing a file registers its own."""

from typing import Any

from ..calls import RULES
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


def rule_for(operation: Any) -> Any:
    found = RULES.get(operation)
    # A packet's rule is not for the overloads that take an `out`.
    if found is None and not any(each.is_out for each in operation._schema.arguments):
        found = RULES.get(operation.overloadpacket) or pointwise.rule_by_tags(operation)
    return found or pointwise.rule_by_functional(operation, rule_for)
