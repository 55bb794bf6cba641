"""Codes for UltraGrid: those of its own table, and those that its decoder's four passes solve."""

import math
from functools import lru_cache

from ..kernel import Int, Kernel, Pointer, Value, host_callable, i32, i64, u16
from .choosing import LONGEST_ROW, Link, Parameters
from .matrix import MOST_SYMBOLS, generated

ULTRAGRID_LEAST, ULTRAGRID_ENTRIES, ULTRAGRID_SYMBOL_BYTES = 64, 24_576, 65_532
_PASSES, _TRIALS, _MOST_PARITY = 4, 300, 6


def four_passes(
    k: Kernel, starts: Pointer, rows: Pointer, checks: Int, lost: Pointer, sources: Int
) -> Value:
    """Peel in four passes, as UltraGrid does. Returns how many sources stay lost."""
    for _ in k.range(0, _PASSES):
        for check in k.range(0, checks):
            unknown, which = k.variable(0), k.variable(0)
            for at in k.range(starts.of(i32)[check], starts.of(i32)[check + 1]):
                symbol = rows.of(u16)[at].to(i64)
                unknown.value += lost[symbol].to(i64)
                which.value += lost[symbol].to(i64) * symbol
            with k.when(unknown.value == 1):
                lost[which.value] = 0
    left = k.variable(0)
    for source in k.range(0, sources):
        left.value += lost[source].to(i64)
    return left.value


def _survives(code: Parameters, group: int, link: Link, risk: float, seed: int) -> bool:
    matrix, decode = generated(*code, seed), host_callable(four_passes, brief=True)
    for lost in link.worst_patterns(code.k + code.m, group, risk, _TRIALS):
        if decode(*matrix.row_addresses, code.m, lost.ctypes.data, code.k):
            return False
    return True


@lru_cache(maxsize=1024)
def for_four_passes(
    k: int, group: int, pieces: int, link: Link, failures: float, seed: int
) -> Parameters | None:
    """The code with the least parity that passes seeded trials at the worst loss, if any does.

    Either a packet holds `group` symbols, or a symbol takes `pieces` packets.
    """
    c, risk = min(5, ULTRAGRID_ENTRIES // k), failures / 5
    if pieces > 1:
        link = Link(
            1 - (1 - link.loss) ** pieces,
            link.burst // pieces + 2 if link.burst > 1 else link.burst,
        )
    m = max(ULTRAGRID_LEAST, math.ceil(c * k / LONGEST_ROW))
    while m <= min(MOST_SYMBOLS, _MOST_PARITY * k) and link.loss < 0.9:
        # Peeling needs at least a quarter more than a perfect code.
        enough = 1.25 * group * link.worst(-(-(k + m) // group), risk) <= m
        code = Parameters(k, m, c)
        enough = enough and link.unchecked(code, group) <= 2 * risk
        if enough and _survives(code, group, link, risk, seed):
            return code
        m = -(-(m + max(m // 25, 1)) // group) * group
    return None


# By nominal frame size: the codes for a loss of up to 2, 5 and 10%.
_STANDARD = {
    144_000: ((750, 120, 5), (1500, 450, 6), (1000, 500, 7)),
    177_000: ((1500, 240, 5), (1250, 375, 6), (1500, 750, 8)),
    217_000: ((1500, 240, 6), (1500, 450, 6), (1500, 750, 8)),
    4_147_200: ((1500, 250, 5), (1500, 650, 6), (1500, 1500, 8)),
}
_JUMBO = {4_147_200: ((1500, 180, 5), (1000, 300, 6), (1000, 500, 7))}
_JUMBO_PACKET, _LEAST_JUMBO_FRAME = 5250, 2_000_000


def ultragrid_choice(loss: float, frame_bytes: int, packet_bytes: int) -> tuple[Parameters, int]:
    """The code in UltraGrid's table, and the frame size that it is meant for."""
    if not 0 < loss <= 0.1:
        raise ValueError(f"UltraGrid's table covers losses above 0 and up to 0.1, not {loss}")
    jumbo = packet_bytes >= _JUMBO_PACKET
    if jumbo and frame_bytes < _LEAST_JUMBO_FRAME:
        raise ValueError(
            f"with packets of {_JUMBO_PACKET:,} bytes or more, UltraGrid's table needs frames of "
            f"{_LEAST_JUMBO_FRAME:,} bytes, not {frame_bytes:,}"
        )
    table = _JUMBO if jumbo else _STANDARD
    nominal = min(table, key=lambda size: abs(size - frame_bytes))
    if abs(nominal - frame_bytes) > 0.5 * frame_bytes:
        raise ValueError(
            f"UltraGrid's table has nothing near frames of {frame_bytes:,} bytes; the nearest size "
            f"is {nominal:,}"
        )
    return Parameters(*table[nominal][(loss > 0.02) + (loss > 0.05)]), nominal
