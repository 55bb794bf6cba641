"""The profile, and its table."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Self

from ..kernel import BYTES_SENT, COMPILATIONS, EXCHANGES, GATHERS, KERNELS, counters
from .timing import before_counting, listen, stop_listening

# For a file, a line and a call's name: the seconds, the number of calls, and the counters.
Lines = dict[tuple[str, int, str], list[float]]

_COLUMNS = {
    "kernels": KERNELS,
    "compiled": COMPILATIONS,
    "exchanges": EXCHANGES,
    "bytes sent": BYTES_SENT,
    "gathers": GATHERS,
}
_MOST_LINES = 30


class Profile:
    """What this rank has done within a `with dunnage.profile()` block. Print it for a table.

    It counts the work of all threads. A call that only queues work on a GPU takes little time.
    """

    def __init__(self) -> None:
        self._lines: Lines = {}
        self._totals, self._seconds = [0] * len(counters), 0.0
        # While it is open: the counters and the time at its start.
        self._opened: tuple[Sequence[int], float] | None = None

    def __enter__(self) -> Self:
        if self._opened is not None:
            raise ValueError("this profile is open already")
        _run_deferred_work()
        listen(self._note)
        self._opened = counters[:], perf_counter()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            _run_deferred_work()
        finally:
            self._totals, self._seconds, self._opened = self._counts(), self.seconds, None
            stop_listening(self._note)

    def _note(self, place: tuple[str, int, str], seconds: float, added: list[int]) -> None:
        own = [seconds, 1, *added]
        self._lines[place] = list(map(operator.add, self._lines.get(place, [0] * len(own)), own))

    def _counts(self) -> list[int]:
        before = counters if self._opened is None else self._opened[0]
        return [
            sum_ + now - then
            for sum_, now, then in zip(self._totals, counters, before, strict=True)
        ]

    @property
    def seconds(self) -> float:
        """The time in the block, in Dunnage or not."""
        return self._seconds + (perf_counter() - self._opened[1] if self._opened else 0)

    @property
    def kernels(self) -> int:
        """The kernels that were launched. On the host, a batch of moves is one."""
        return self._counts()[KERNELS]

    @property
    def compilations(self) -> int:
        """The kernels that were compiled, and not found in the cache."""
        return self._counts()[COMPILATIONS]

    @property
    def exchanges(self) -> int:
        """The rounds of messages with other ranks, whether by shared memory or by the network."""
        return self._counts()[EXCHANGES]

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank gave to others, without the headers."""
        return self._counts()[BYTES_SENT]

    @property
    def gathers(self) -> int:
        """How often the parts of an array were joined into a whole."""
        return self._counts()[GATHERS]

    def __str__(self) -> str:
        return table(self._lines, self._counts(), self.seconds)

    def __repr__(self) -> str:
        return f"<Profile of {self.kernels:,} kernel(s) and {self.exchanges:,} exchange(s)>"


def _run_deferred_work() -> None:
    for run in before_counting:
        run()


def profile() -> Profile:
    """Count and time what Dunnage does within a `with` block. Outside one, this costs nothing.

    >>> with dn.profile() as p:
    ...     message = dn.pack(np.eye(3)[:, 0])
    >>> p.kernels, p.exchanges
    (1, 0)
    """
    return Profile()


def table(
    lines: Lines,
    totals: Sequence[int],
    seconds: float,
    ranks: Mapping[tuple[str, int, str], int] | None = None,
) -> str:
    """The profile as text. With `ranks`, each line names the rank whose figures it shows."""
    rows = [["line", "call", "calls", "seconds", *_COLUMNS, *["rank"] * bool(ranks)]]
    longest = sorted(lines.items(), key=lambda item: -item[1][0])
    for place, (taken, calls, *counts) in longest[:_MOST_LINES]:
        line = f"{os.path.basename(place[0])}:{place[1]}".removesuffix(":0")
        figures = [f"{calls:,}", f"{taken:.6f}", *(f"{counts[at]:,}" for at in _COLUMNS.values())]
        rows.append([line, place[2], *figures, *([str(ranks[place])] if ranks else [])])
    if len(longest) > _MOST_LINES:
        rows.append([f"{len(longest) - _MOST_LINES:,} shorter lines"])
    rows.append(
        ["in all", "", "", f"{seconds:.6f}", *(f"{totals[at]:,}" for at in _COLUMNS.values())]
    )
    widths = [max(len(row[n]) for row in rows if n < len(row)) for n in range(len(rows[0]))]
    cells = (
        [(str.ljust if n < 2 else str.rjust)(cell, widths[n]) for n, cell in enumerate(row)]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)
