"""Selections, moves, plans and conversions."""

from .batch import Batch
from .calls import BlockingCall
from .copies import Copies, CopyPlan, copy_familiar
from .functions import asarray, copy, in_place, is_array, on_host, pack, take, unpack
from .plan import Plan
from .recent import recall, release_memory, remember
from .selections import contents
from .transfers import Transfer, copy_bytes
from .typed import absolute, address, typed
from .watching import Watch

__all__ = [
    "Batch",
    "BlockingCall",
    "Copies",
    "CopyPlan",
    "Plan",
    "Transfer",
    "Watch",
    "absolute",
    "address",
    "asarray",
    "contents",
    "copy",
    "copy_bytes",
    "copy_familiar",
    "in_place",
    "is_array",
    "on_host",
    "pack",
    "recall",
    "release_memory",
    "remember",
    "take",
    "typed",
    "unpack",
]
