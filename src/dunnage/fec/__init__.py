"""The LDGM code, byte for byte as UltraGrid writes it."""

from ..memory import publish
from .blocks import new_block as new_block
from .choosing import checked_loss as checked_loss, choose as choose, packet_slices as packet_slices
from .code import LDGM
from .matrix import generated as generated
from .solver import Unrecoverable, solve as solve
from .xor import LENGTH_BYTES as LENGTH_BYTES, run_on_host as run_on_host

# Only these are public. The other names are for the packages above.
__all__ = ["LDGM", "Unrecoverable"]

publish(__name__)
