"""Choosing a code for a packet loss: by a model that is tried out, or from UltraGrid's table."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..layout import real
from .matrix import MOST_CHECKS_A_SYMBOL, MOST_SYMBOLS, generated
from .solver import Unrecoverable, solve
from .xor import LENGTH_BYTES, symbol_bytes

MOST_LOSS = 0.5

# With fewer source symbols, the few spare ones that decoding needs would cost whole packets.
_LEAST_SOURCES, _LEAST_CHECKS = 256, 64
# UltraGrid refuses rows of more than 128 entries.
_LONGEST_ROW = 120
_TRIALS = 200


class Parameters(NamedTuple):
    k: int
    m: int
    c: int


def checked_loss(loss: Any) -> float:
    return real(loss, "loss, a fraction of packets,", 0, MOST_LOSS)


def packet_slices(symbols: int, size: int, room: int) -> NDArray[np.int64]:
    """Where each packet's slice of a block starts, and after those the block's end."""
    if size <= room:
        starts = np.arange(0, symbols, room // size) * size
    else:
        starts = (np.arange(symbols)[:, None] * size + np.arange(0, size, room)).ravel()
    return np.append(starts, symbols * size)


def _most_lost(count: int, loss: float, risk: float) -> int:
    """The number of losses among `count` that is exceeded with no more than this probability."""
    if not loss:
        return 0
    turns = np.arange(1, count + 1)
    ratios = np.log((count - turns + 1) / turns) + math.log(loss) - math.log1p(-loss)
    chances = np.exp(count * math.log1p(-loss) + np.cumsum(ratios))
    return int(np.count_nonzero(np.cumsum(chances[::-1]) > risk))


def _candidates(k: int, group: int, loss: float, risk: float) -> Iterator[Parameters]:
    """Codes with more and more parity, for symbols that are lost in groups of this many."""
    m = max(_LEAST_CHECKS, math.ceil(5 * k / _LONGEST_ROW), int(k * loss))
    while m <= MOST_SYMBOLS:
        worst = group * _most_lost(-(-(k + m) // group), loss, risk)
        # Measured: decoding needs up to this many symbols beyond the k of a perfect code.
        needed = worst + 10 + m // 25
        if needed <= m:
            # Checks with under four or five sources leave small sets of symbols undetermined.
            yield Parameters(k, m, min(max(5, math.ceil(4.5 * m / k)), MOST_CHECKS_A_SYMBOL))
        m = max(needed, m + 1) if needed > m else m + max(group // 4, m // 25) | 1


def _survives(code: Parameters, group: int, loss: float, risk: float) -> bool:
    """Whether seeded trials at the worst loss that the code is meant for all decode."""
    symbols, matrix = code.k + code.m, generated(*code, 1)
    packets = -(-symbols // group)
    worst, random = _most_lost(packets, loss, risk), np.random.RandomState(0)
    patterns = random.random_sample((_TRIALS, packets)).argsort(1) < worst
    try:
        for pattern in np.unique(patterns, axis=0):
            with solve(matrix, pattern.repeat(group)[:symbols]):
                pass
    except Unrecoverable:
        return False
    return True


@lru_cache(maxsize=256)
def choose(loss: float, frame_bytes: int, rooms: tuple[int, ...], failures: float) -> Parameters:
    """A code that loses at most `failures` of its frames, whichever room a packet has for them."""
    # The rest of the allowance is for patterns that fail though few symbols are lost.
    risk, total, room = failures / 5, frame_bytes + LENGTH_BYTES, min(rooms)
    pieces = -(-total // (MOST_SYMBOLS * (room // 4 * 4)))
    sharing = max(1, -(-_LEAST_SOURCES * room // total))
    k = max(_LEAST_SOURCES, -(-total // max(4, pieces * room // sharing // 4 * 4)))
    size = symbol_bytes(frame_bytes, k)
    groups = {max(1, each // size) for each in rooms}
    symbol_loss = 1 - (1 - loss) ** -(-size // room)
    for code in _candidates(k, max(groups), symbol_loss, risk) if symbol_loss < 0.9 else ():
        # Where symbols share packets there are few patterns, and a single bad one would matter.
        if all(group == 1 or _survives(code, group, loss, risk) for group in groups):
            return code
    advice = "use smaller packets" if sharing > 1 else "cut the frame into several blocks"
    raise ValueError(
        f"no one block of {frame_bytes:,} bytes survives a loss of {loss:.1%} of packets of "
        f"{max(rooms):,} bytes; {advice}, as dunnage.udp.Sender does"
    )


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
