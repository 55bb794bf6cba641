"""Datatypes and the normal form. Nothing here touches hardware."""

from .arrays import array_layout, axes_layout, dtype_layout, value_type
from .cutting import pieces, through, within
from .index import Index, IndexTable, Integers, Step, listed
from .layouts import Layout
from .lazy import lazy
from .moves import Item, Level, Move, Run
from .normal import enclose, normalise
from .overlap import repeats_a_byte, share_a_byte
from .pairing import pair
from .scalars import BYTE, Datarep, Scalar, check_datarep

__all__ = [
    "BYTE",
    "Datarep",
    "Index",
    "IndexTable",
    "Integers",
    "Item",
    "Layout",
    "Level",
    "Move",
    "Run",
    "Scalar",
    "Step",
    "array_layout",
    "axes_layout",
    "check_datarep",
    "dtype_layout",
    "enclose",
    "lazy",
    "listed",
    "normalise",
    "pair",
    "pieces",
    "repeats_a_byte",
    "share_a_byte",
    "through",
    "value_type",
    "within",
]
