"""Selections, moves, plans and conversions."""

from .calls.batch import Batch, Rounds
from .calls.binding import Binding, structure_of
from .calls.recent import recall, release_memory, remember
from .calls.structure import Found, addresses_of, identify
from .calls.watching import Watch
from .copies import Copies, CopyPlan, copy_parts
from .functions import asarray, cast, clear, copy, in_place, is_array, on_host, pack, take, unpack
from .plan import Plan
from .resident import resident_list
from .selections.base import Selectable, Selection, contents
from .selections.casts import scalar_of
from .selections.typed import absolute, address, typed
from .transfers import Transfer, copy_bytes

__all__ = [
    "Batch",
    "Binding",
    "Copies",
    "CopyPlan",
    "Found",
    "Plan",
    "Rounds",
    "Selectable",
    "Selection",
    "Transfer",
    "Watch",
    "absolute",
    "address",
    "addresses_of",
    "asarray",
    "cast",
    "clear",
    "contents",
    "copy",
    "copy_bytes",
    "copy_parts",
    "identify",
    "in_place",
    "is_array",
    "on_host",
    "pack",
    "recall",
    "release_memory",
    "remember",
    "resident_list",
    "scalar_of",
    "structure_of",
    "take",
    "typed",
    "unpack",
]
