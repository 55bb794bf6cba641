"""Waiting for other ranks, within DUNNAGE_TIMEOUT and with an ear for Ctrl-C."""

import math
import os
from collections.abc import Callable, Iterable
from time import monotonic

# For this long a wait only spins.
_SPIN_SECONDS = 5e-5
_NAMED_RANKS = 8


def _setting() -> float:
    try:
        return float(os.environ.get("DUNNAGE_TIMEOUT", "").strip() or "inf")
    except ValueError:
        return math.nan


def timeout() -> float:
    """The longest wait for a peer, in seconds. A bad setting is refused elsewhere, on all ranks."""
    return seconds if (seconds := _setting()) > 0 else math.inf


def bad_timeout() -> str:
    """What is wrong with the setting, if anything."""
    if _setting() > 0:
        return ""
    text = os.environ["DUNNAGE_TIMEOUT"]
    return f"DUNNAGE_TIMEOUT must be a positive number of seconds, not {text!r}"


def named(ranks: Iterable[int]) -> str:
    listed = sorted(set(ranks))
    more = f" and {len(listed) - _NAMED_RANKS:,} more" * (len(listed) > _NAMED_RANKS)
    text = ", ".join(map(str, listed[:_NAMED_RANKS])) + more
    return f"rank{'s' * (len(listed) > 1)} {text}" if listed else "the other ranks"


def timed_out(ranks: Iterable[int], seconds: float) -> TimeoutError:
    return TimeoutError(f"waited for {named(ranks)} for over {seconds:g} s (DUNNAGE_TIMEOUT)")


def poll(
    done: Callable[[], object],
    late: Callable[[], Iterable[int]],
    check: Callable[[], object] = lambda: None,
    patience: float = math.inf,
) -> bool:
    """Wait until it is `done`, or give False after `patience`. `late` lists the ranks awaited."""
    start, limit = monotonic(), 0.0
    while not done():
        waited = monotonic() - start
        if waited > _SPIN_SECONDS:
            check()
            limit = limit or timeout()
            if waited > limit:
                raise timed_out(late(), limit)
            if waited > patience:
                return False
            # The peer may need this very core.
            os.sched_yield()
    return True
