"""A field's boundary, staggering and wire type as one short text, which a graph can hold.

The text has only our own words and numbers, since compilers copy it into the code that they write.
"""

import numbers
import pickle
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...memory import DtypeLike, dtype_name, pass_interrupt, value_dtype
from ...packing import recall, remember, scalar_of
from ..boundaries import MIRRORS, Boundary, checked_rule, pairs_of
from ..fields import Field, staggered

_NONE = "none"


class OperatorSettings(NamedTuple):
    boundary: Boundary
    stagger: tuple[int, ...]
    wire: str | None

    def field(self, array: object, axis: int) -> Field[Any]:
        return Field(array, axis, self.stagger, boundary=self.boundary, dtype=self.wire)


def settings_text(boundary: Boundary, stagger: Any, wire: DtypeLike | None, axes: int) -> str:
    try:
        # Unlike hashing, pickling accepts lists, and tells 0.0 from -0.0.
        key = pickle.dumps((boundary, stagger, wire, axes))
    except Exception as error:
        pass_interrupt(error)
        return _text(boundary, stagger, wire, axes)
    return recall((_text, key)) or remember((_text, key), _text(boundary, stagger, wire, axes))


def _text(boundary: Boundary, stagger: Any, wire: DtypeLike | None, axes: int) -> str:
    rules = ";".join(",".join(map(_word, pair)) for pair in pairs_of(boundary, axes))
    faces = ",".join(map(str, staggered(stagger, axes)))
    if wire is not None:
        scalar_of(value_dtype(wire))
    return f"{rules}|{faces}|{'' if wire is None else dtype_name(value_dtype(wire))}"


@lru_cache(maxsize=256)
def read_settings(text: str) -> OperatorSettings:
    rules, faces, wire = text.split("|")
    boundary = [tuple(map(_rule, pair)) for pair in _pairs(rules)]
    return OperatorSettings(boundary, tuple(map(int, filter(None, faces.split(",")))), wire or None)


@lru_cache(maxsize=256)
def linear_part(text: str) -> str:
    """The settings of the derivative, in which each number is zero."""
    rules, _, rest = text.partition("|")
    pairs = ([w if w in (*MIRRORS, _NONE) else "0" for w in pair] for pair in _pairs(rules))
    return f"{';'.join(map(','.join, pairs))}|{rest}"


def _pairs(rules: str) -> Iterator[list[str]]:
    return (pair.split(",") for pair in rules.split(";") if pair)


def _word(given: object) -> str:
    rule = checked_rule(given)
    if rule is None or isinstance(rule, str):
        return rule or _NONE
    if isinstance(rule, (numbers.Integral, np.bool_)):
        return str(int(rule))
    return repr(float(rule) if isinstance(rule, numbers.Real) else complex(rule))


def _rule(word: str) -> complex | str | None:
    if word in (*MIRRORS, _NONE):
        return None if word == _NONE else word
    return int(word) if word.lstrip("-").isdigit() else (complex if "j" in word else float)(word)
