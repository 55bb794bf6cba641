"""The LDGM code, byte for byte as UltraGrid writes it."""

from ..memory import publish
from .blocks import new_block as new_block
from .choosing import (
    Link as Link,
    checked_loss as checked_loss,
    choose as choose,
    packet_slices as packet_slices,
)
from .code import LDGM
from .matrix import generated as generated
from .reed_solomon import (
    MOST_REED_SOLOMON_SYMBOLS as MOST_REED_SOLOMON_SYMBOLS,
    ReedSolomon as ReedSolomon,
)
from .solver import Unrecoverable, solve as solve
from .ultragrid import (
    ULTRAGRID_ENTRIES as ULTRAGRID_ENTRIES,
    ULTRAGRID_LEAST as ULTRAGRID_LEAST,
    ULTRAGRID_SYMBOL_BYTES as ULTRAGRID_SYMBOL_BYTES,
    for_four_passes as for_four_passes,
)
from .xor import (
    LENGTH_BYTES as LENGTH_BYTES,
    run_on_host as run_on_host,
    symbol_bytes as symbol_bytes,
)

# Only these are public. The other names are for the packages above.
__all__ = ["LDGM", "Unrecoverable"]

publish(__name__)
