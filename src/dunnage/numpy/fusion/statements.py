"""What is recorded. It holds no addresses and no constants, so a loop's passes look the same."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..forms import Form, Ints
from .maps import Map


class Operand(NamedTuple):
    """The type that the operation computes in, and for an array its own type and its strides."""

    code: str
    stored_as: str | None = None
    strides: Ints = ()

    @property
    def words(self) -> int:
        """The 64-bit words that a constant takes."""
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
    # For each operand that is a constant, what turns it into words.
    packers: tuple[Any, ...] = ()


# A call, and then a base's number and an offset from its anchor: the target's, and each array's.
Statement = tuple[Any, ...]


class Base(NamedTuple):
    """The memory under an array and its views, as a plan finds it.

    `capacity` is 0 if it has no buffer yet. The `anchor` is where its offsets count from. With
    None, the plan serves any anchor, as in a loop over rows. It is `alive` if the program can still
    reach it, and `pinned` if something knows its address.
    """

    nbytes: int
    capacity: int = 0
    anchor: int | None = 0
    alive: bool = False
    pinned: bool = False
