"""DUNNAGE_PROFILE: one table for the whole run and all ranks, on stderr as the program ends."""

import atexit
import os
import sys
from contextlib import suppress
from typing import NamedTuple

from ..comm import failure_status, last_group, open_wires
from ..kernel import WAITED_NANOSECONDS
from .profiles import Lines, Profile, table


class _Run(NamedTuple):
    rank: int
    lines: Lines
    totals: list[int]
    seconds: float

    @property
    def waited(self) -> float:
        return self.totals[WAITED_NANOSECONDS] / 1e9


def profile_whole_run() -> None:
    if os.environ.get("DUNNAGE_PROFILE", "").strip() not in ("", "0"):
        atexit.register(_report, Profile().__enter__(), os.getpid())


def forget_whole_run() -> None:
    """Print no table. This is for a process that only launches the ranks."""
    atexit.unregister(_report)


def _report(profile: Profile, process: int) -> None:
    if os.getpid() != process:
        return
    profile.__exit__()
    wire = max(open_wires(), key=lambda wire: wire.size, default=None)
    runs = [
        own := _Run(wire.rank if wire else 0, profile._lines, profile._counts(), profile.seconds)
    ]
    # If the others have failed or ended, each rank prints its own.
    if wire is not None and not failure_status():
        with suppress(ValueError, OSError):
            runs = last_group(wire).gather(own)
    if runs[0].rank == own.rank:
        print(_text(runs), file=sys.stderr, flush=True)


def _text(runs: list[_Run]) -> str:
    if len(runs) == 1:
        return f"Dunnage's calls on rank {runs[0].rank}:\n{table(*runs[0][1:])}"
    # The slowest rank is the one that has waited least.
    slowest, quickest = (pick(runs, key=lambda run: run.waited) for pick in (min, max))
    longest = {
        place: max((run for run in runs if place in run.lines), key=lambda r: r.lines[place][0])
        for place in {place for run in runs for place in run.lines}
    }
    lines = {place: run.lines[place] for place, run in longest.items()}
    ranks = {place: run.rank for place, run in longest.items()}
    return (
        f"Dunnage's calls on {len(runs)} ranks, each line on the rank where it took longest:\n"
        f"{table(lines, slowest.totals, slowest.seconds, ranks)}\n"
        f"The slowest is rank {slowest.rank}, whose totals those are. It waited "
        f"{slowest.waited:.3f} s for the others, and rank {quickest.rank} waited "
        f"{quickest.waited:.3f} s."
    )
