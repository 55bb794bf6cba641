"""Selections, moves, plans and conversions."""

from .calls.batch import Batch, Rounds
from .calls.binding import Binding, structure_of
from .calls.cache import Cache, recall, recent, release_memory, remember
from .calls.structure import Identified, addresses_of, identify
from .calls.watching import Watch
from .copies import Copies, CopyPlan
from .cpu.program import THREAD_WORK, run_alone
from .functions import (
    asarray,
    cast,
    copy,
    fill_zeros,
    in_place,
    is_array,
    on_host,
    pack,
    take,
    unpack,
)
from .plan import Plan
from .resident_lists import resident_list
from .rows import RowBatch, RowLists
from .selections.base import Selectable, Selection, contents
from .selections.casts import scalar_of
from .selections.typed import absolute, address, typed
from .transfers import Transfer, copy_bytes

__all__ = [
    "THREAD_WORK",
    "Batch",
    "Binding",
    "Cache",
    "Copies",
    "CopyPlan",
    "Identified",
    "Plan",
    "Rounds",
    "RowBatch",
    "RowLists",
    "Selectable",
    "Selection",
    "Transfer",
    "Watch",
    "absolute",
    "address",
    "addresses_of",
    "asarray",
    "cast",
    "contents",
    "copy",
    "copy_bytes",
    "fill_zeros",
    "identify",
    "in_place",
    "is_array",
    "on_host",
    "pack",
    "recall",
    "recent",
    "release_memory",
    "remember",
    "resident_list",
    "run_alone",
    "scalar_of",
    "structure_of",
    "take",
    "typed",
    "unpack",
]
