"""Selections, moves, plans and conversions."""

from .copies import CopyPlan
from .functions import asarray, copy, pack, take, unpack
from .plan import Plan
from .recent import release_memory
from .typed import absolute, address, typed

__all__ = [
    "CopyPlan",
    "Plan",
    "absolute",
    "address",
    "asarray",
    "copy",
    "pack",
    "release_memory",
    "take",
    "typed",
    "unpack",
]
