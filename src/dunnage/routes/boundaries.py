"""Boundary rules: what the ghosts beyond a grid's edges hold."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..memory import Dtype, dtype_name
from ..packing import cast, pack

MIRRORS = ("edge", "symmetric", "reflect", "antisymmetric")
# What to suggest when a rule is given by another library's name for it.
_HINTS = {
    **dict.fromkeys(("wrap", "periodic", "circular"), "pass periodic=True to the halo instead"),
    **dict.fromkeys(("replicate", "nearest"), "here that is 'edge'"),
    **dict.fromkeys(("constant", "zeros"), "give the number itself"),
}

_Rule: TypeAlias = complex | str | None
# One rule, or for each axis a rule or a (low, high) pair.
Boundary: TypeAlias = _Rule | Sequence[_Rule | Sequence[_Rule]]


class Constant(NamedTuple):
    """The bytes of a number and of its negative, as in a message. Empty bytes stand for zero."""

    value: bytes = b""
    negative: bytes = b""


Rule = Constant | str | None
# The low and the high rule of each axis, or nothing if all are None.
Rules = tuple[tuple[Rule, Rule], ...]


def pairs_of(boundary: Any, axes: int) -> list[list[Any]]:
    """The low and the high rule of each axis, as they were given."""
    entries = list(boundary) if _is_sequence(boundary) else [boundary] * axes
    if len(entries) != axes:
        raise ValueError(
            f"boundary has {len(entries)} entries for {axes} axes; a sequence has a rule or a "
            "(low, high) pair for each axis"
        )
    pairs = [list(entry) if _is_sequence(entry) else [entry, entry] for entry in entries]
    for pair in pairs:
        if len(pair) != 2:
            raise ValueError(f"an axis has one boundary rule or a (low, high) pair, not {pair!r}")
    return pairs


def rules_of(boundary: Any, axes: int, dtype: Dtype) -> Rules:
    pairs = pairs_of(boundary, axes)
    signed = any(isinstance(rule, str) and rule == "antisymmetric" for p in pairs for rule in p)
    rules = tuple((_rule(low, dtype, signed), _rule(high, dtype, signed)) for low, high in pairs)
    if signed and dtype.kind not in "iufc" and dtype_name(dtype) != "bfloat16":
        raise TypeError(f"an antisymmetric boundary changes signs, which {dtype} does not have")
    return rules if any(rule is not None for pair in rules for rule in pair) else ()


def spelled(rules: Rules) -> tuple[object, ...]:
    """The rules as neighbours must agree on them. Constants are not sent, so they may differ."""
    return tuple(tuple("a number" if isinstance(r, Constant) else r for r in p) for p in rules)


def _is_sequence(value: object) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def checked_rule(rule: Any) -> Any:
    rule = rule[()] if isinstance(rule, np.ndarray) and not rule.ndim else rule
    if rule is None or (isinstance(rule, str) and rule in MIRRORS):
        return rule and str(rule)
    if not isinstance(rule, (numbers.Complex, np.bool_)):
        hint = f"; {_HINTS[rule]}" if isinstance(rule, str) and rule in _HINTS else ""
        raise (ValueError if isinstance(rule, str) else TypeError)(
            f"a boundary rule is None, a number, or one of {list(MIRRORS)}, not {rule!r:.60}{hint}"
        )
    return rule


def _rule(given: Any, dtype: Dtype, signed: bool) -> Rule:
    rule = checked_rule(given)
    if rule is None or isinstance(rule, str):
        return rule
    if dtype_name(dtype) == "bfloat16":
        pair = [pack(cast(np.array(sign * float(rule)), dtype)) for sign in (1, -1)]
    elif dtype.kind in "biufc":
        one = np.empty(1, dtype.newbyteorder("="))
        try:
            # NumPy checks the range of Python's numbers only.
            one[0] = rule.item() if isinstance(rule, np.generic) else rule
        except (ValueError, OverflowError, TypeError):
            raise ValueError(f"{dtype} cannot hold the boundary value {rule!r}") from None
        pair = [one, -one if signed and dtype.kind != "b" else one]
    elif rule == 0:
        return Constant()
    else:
        raise TypeError(f"the only number that a boundary of {dtype} can hold is 0, not {rule!r}")
    return Constant(pair[0].tobytes(), pair[1].tobytes())
