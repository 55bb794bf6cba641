"""The LDGM code, byte for byte as UltraGrid writes it."""

from .blocks import new_block
from .choosing import Parameters, checked_loss, choose, packet_slices
from .code import LDGM
from .matrix import Matrix, checked_parameters, generated
from .solver import Schedule, Unrecoverable, solve
from .xor import LENGTH_BYTES, run_on_host, symbol_bytes

__all__ = [
    "LDGM",
    "LENGTH_BYTES",
    "Matrix",
    "Parameters",
    "Schedule",
    "Unrecoverable",
    "checked_loss",
    "checked_parameters",
    "choose",
    "generated",
    "new_block",
    "packet_slices",
    "run_on_host",
    "solve",
    "symbol_bytes",
]
