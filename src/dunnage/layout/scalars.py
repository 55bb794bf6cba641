"""How one value is stored, in memory and in a message."""

import sys
from typing import Literal, NamedTuple

import numpy as np

Datarep = Literal["native", "external32"]

BIG_ENDIAN_IS_SWAPPED = sys.byteorder == "little"


class Scalar(NamedTuple):
    """A way to store one value. Two scalars of one kind and size differ by a byte swap at most.

    The kinds are:

    - "bits", which is never interpreted, and "int" and "uint".
    - "bool", where any non-zero value is true, and "truth", which is 0 or 1.
    - "x87", "quad" and "double", the formats of a long double.
    - "overflow2" and "overflow4", of size 0: a flag, set if a value does not fit that many bytes.
    - "sum float" and the like, which combine each value with the one at the destination.
    - The keys of NUMBERS, in casts.
    """

    kind: str
    size: int
    swapped: bool = False
    # In a cast, a kind that the value is rounded to on its way.
    via: str = ""
    # In a cast, whether the sign changes as the value is read.
    negated: bool = False


# The kinds that a cast converts between, and their sizes.
NUMBERS = {
    "boolean": 1,
    **{f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)},
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}

BYTE = Scalar("bits", 1)


class Basic(NamedTuple):
    """A type's scalar in memory, and the one that external32 gives it."""

    stored: Scalar
    portable: Scalar

    def conversion(self, datarep: Datarep) -> tuple[Scalar, Scalar]:
        """The scalars on the memory side and the message side of a move."""
        if datarep == "external32":
            return self.stored, self.portable
        size = self.stored.size
        return Scalar("bits", size, self.stored.swapped), Scalar("bits", size)

    def swapped(self) -> "Basic":
        """The same type, held in the other byte order."""
        return Basic(self.stored._replace(swapped=self.stored.size > 1), self.portable)


def _portable(kind: str, size: int) -> Scalar:
    return Scalar(kind, size, BIG_ENDIAN_IS_SWAPPED and size > 1)


def plain(size: int) -> Basic:
    """A type that external32 only puts in big-endian order."""
    return Basic(Scalar("bits", size), _portable("bits", size))


def boolean(size: int) -> Basic:
    """A type whose every non-zero value is true."""
    return Basic(Scalar("bool", size), _portable("truth", size))


def narrowed(size: int, portable_size: int, *, signed: bool) -> Basic:
    """An integer type that may be wider here than in external32."""
    kind = "int" if signed else "uint"
    return Basic(Scalar(kind, size), _portable(kind, portable_size))


def long_double() -> Basic:
    """This machine's long double. Its external32 form is IEEE binary128."""
    kinds = {52: "double", 63: "x87", 112: "quad"}
    kind = kinds.get(np.finfo(np.longdouble).nmant, "unknown")
    return Basic(Scalar(kind, np.dtype(np.longdouble).itemsize), _portable("quad", 16))


def check_datarep(datarep: object) -> Datarep:
    """Return `datarep`, if it names a data representation."""
    if isinstance(datarep, str):
        if datarep == "native":
            return "native"
        if datarep == "external32":
            return "external32"
    raise ValueError(f"datarep must be 'native' or 'external32', not {datarep!r}")
