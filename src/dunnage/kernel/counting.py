"""What this process has done so far. Counting costs nanoseconds, so it is never switched off."""

import array

from .language.kernels import Kernel
from .language.types import i64
from .language.values import Operand, Value

KERNELS, COMPILATIONS, EXCHANGES, BYTES_SENT, GATHERS, WAITED_NANOSECONDS = range(6)

counters = array.array("q", [0] * 6)
COUNTERS_ADDRESS = counters.buffer_info()[0]


def count(k: Kernel, address: Value, counter: int, amount: Operand = 1) -> None:
    """Add to a counter from compiled code, which is given COUNTERS_ADDRESS at run time."""
    # An atomic add would take longer than a short move, so racing threads may lose a count.
    k.pointer(address, i64)[counter] += amount
