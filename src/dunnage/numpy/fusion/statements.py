"""Recorded statements. They hold no addresses or constants, so a loop's passes look the same."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..forms import Form, Ints
from .maps import Map


class Operand(NamedTuple):
    """The type that the operation computes in.

    For an array, also its stored type and its strides.
    """

    code: str
    stored_as: str | None = None
    strides: Ints = ()

    @property
    def words(self) -> int:
        """The number of 64-bit words that it takes as a constant, or 0 for an array."""
        return 0 if self.stored_as else 1 + (self.code == "c16")


@dataclass(eq=False, slots=True)
class ElementCall:
    """An operation on every index of `shape`. Its results, of the type `code`, go to `target`.

    A reduction's `strides` are 0 along the axes that are `reduced`. With `turn`, the operands are
    read at other indices, as `roll` does.
    """

    name: str
    code: str
    shape: Ints
    operands: tuple[Operand, ...]
    target: Form
    strides: Ints
    reduced: Ints = ()
    turn: Map | None = None
    # For each constant operand, the function that packs it into words.
    packers: tuple[Any, ...] = ()


# A call, then a base's number and an offset from its anchor for the target and each array operand.
Statement = tuple[Any, ...]


class Base(NamedTuple):
    """The memory under an array and its views, as a plan sees it.

    `capacity` is 0 if it has no buffer yet. Offsets count from `anchor`. If that is None, the plan
    works for any anchor, as a loop over rows needs. It is `alive` if the program can still reach
    it, and `pinned` if other code knows its address.
    """

    nbytes: int
    capacity: int = 0
    anchor: int | None = 0
    alive: bool = False
    pinned: bool = False
