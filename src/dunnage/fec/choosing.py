"""Choosing a code for a packet loss. A model proposes codes, and simulated losses check them."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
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
LONGEST_ROW = 120
_TRIALS, _MOST_ENTRIES = 200, 1 << 15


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


class Link(NamedTuple):
    """A loss model: the fraction of packets lost at random, and one burst lost on top of that.

    A burst of one packet counts as one of the random losses.
    """

    loss: float
    burst: int = 0

    def _random(self, count: int, risk: float) -> int:
        if not self.loss:
            return 0
        turns = np.arange(1, count + 1)
        ratios = np.log((count - turns + 1) / turns) + math.log(self.loss) - math.log1p(-self.loss)
        chances = np.exp(count * math.log1p(-self.loss) + np.cumsum(ratios))
        return int(np.count_nonzero(np.cumsum(chances[::-1]) > risk))

    def worst(self, count: int, risk: float) -> int:
        """The number of losses among `count` that is exceeded with probability `risk` at most."""
        run = self.burst * (self.burst > 1)
        return max(run + self._random(max(count - run, 0), risk), self.burst)

    def unchecked(self, code: Parameters, group: int) -> float:
        """The chance that a burst takes all checks of a lost source, which the trials may miss."""
        run = self.burst * group * (self.burst > 1)
        return (code.k * self.loss + run / code.c) * min(run / code.m, 1.0) ** code.c

    def worst_patterns(
        self, symbols: int, group: int, risk: float, trials: int
    ) -> Iterator[NDArray[np.bool_]]:
        """Seeded masks of lost symbols, at the worst loss. Each packet holds `group` symbols."""
        packets, random = -(-symbols // group), np.random.default_rng(0)
        worst, run = min(self.worst(packets, risk), packets), min(self.burst, packets)
        for trial in range(trials):
            others = np.zeros(packets - run, bool)
            others[random.choice(len(others), worst - run, replace=False, shuffle=False)] = True
            start = random.integers(len(others) + 1)
            # Every eighth burst is at the start, where it may take all sources and leave only
            # checks of even length.
            start *= run < 2 or trial % 8 > 0
            lost = np.concatenate([others[:start], np.ones(run, bool), others[start:]])
            yield lost.repeat(group)[:symbols]


def _candidates(k: int, group: int, link: Link, risk: float) -> Iterator[Parameters]:
    """Codes with more and more parity, for symbols that are lost in groups of this many."""
    m = max(_LEAST_CHECKS, math.ceil(5 * k / LONGEST_ROW), int(k * link.loss))
    while m <= MOST_SYMBOLS:
        worst = group * link.worst(-(-(k + m) // group), risk)
        # Measured: decoding needs up to this many symbols beyond the k of a perfect code.
        needed = worst + 10 + m // 25
        if needed <= m:
            # Checks with under four or five sources leave small sets of symbols undetermined.
            least = min(max(5, math.ceil(4.5 * m / k)), MOST_CHECKS_A_SYMBOL)
            most = max(least, min(MOST_CHECKS_A_SYMBOL, _MOST_ENTRIES // k))
            codes = (Parameters(k, m, c) for c in range(least, most + 1))
            yield from islice((code for code in codes if link.unchecked(code, group) <= risk), 1)
        m = max(needed, m + 1) if needed > m else m + max(group // 4, m // 25) | 1


def _survives(code: Parameters, group: int, link: Link, risk: float) -> bool:
    """Whether seeded trials at the worst loss that the code is meant for all decode."""
    matrix = generated(*code, 1)
    try:
        for lost in link.worst_patterns(code.k + code.m, group, risk, _TRIALS):
            with solve(matrix, lost):
                pass
    except Unrecoverable:
        return False
    return True


@lru_cache(maxsize=256)
def choose(link: Link, frame_bytes: int, rooms: tuple[int, ...], failures: float) -> Parameters:
    """A code that loses at most `failures` of its frames, at each payload size in `rooms`."""
    # The rest of the allowance is for patterns that fail though few symbols are lost.
    risk, total, room = failures / 5, frame_bytes + LENGTH_BYTES, min(rooms)
    pieces = -(-total // (MOST_SYMBOLS * (room // 4 * 4)))
    sharing = max(1, -(-_LEAST_SOURCES * room // total))
    k = max(_LEAST_SOURCES, -(-total // max(4, pieces * room // sharing // 4 * 4)))
    size = symbol_bytes(frame_bytes, k)
    groups = {max(1, each // size) for each in rooms}
    symbols = link._replace(loss=1 - (1 - link.loss) ** -(-size // room))
    for code in _candidates(k, max(groups), symbols, risk) if symbols.loss < 0.9 else ():
        # Where symbols share packets there are few patterns, and a single bad one would matter.
        tried = [group for group in groups if group > 1 or link.burst > 1]
        if all(_survives(code, group, link if group > 1 else symbols, risk) for group in tried):
            return code
    advice = "use smaller packets" if sharing > 1 else "cut the frame into several blocks"
    raise ValueError(
        f"no one block of {frame_bytes:,} bytes survives a loss of {link.loss:.1%} of packets of "
        f"{max(rooms):,} bytes; {advice}, as dunnage.udp.Sender does"
    )
