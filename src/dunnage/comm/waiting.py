"""Waiting for other ranks, in a way that respects DUNNAGE_TIMEOUT and Ctrl-C."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep

from ..kernel import WAITED_NANOSECONDS, counters
from ..memory import current_call, job_rank

# For this long a wait only spins.
_SPIN_SECONDS = 5e-5
# Then it yields its core, and later naps: much sooner on a node with more ranks than cores.
_NAP_AFTER, _NAP_SECONDS = {False: 5.0, True: 1e-3}, 2e-4
_NAMED_RANKS = 8
# After how many seconds a wait first checks whether it can ever end, and how often it does so.
_FIRST_LOOK, _LOOK_SECONDS = 1.0, 0.05
# For this many of those checks, the last messages of a rank that has ended may still be in flight.
GRACE_LOOKS = 40
# After this long, a wait prints what it is waiting for.
LONG_SECONDS = 60.0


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


def ended_error(rank: int, ended: Iterable[int]) -> ConnectionError:
    ended = set(ended)
    return ConnectionError(
        f"rank {rank} waits in {current_call()} for {named(ended)}, which "
        f"{'have' if len(ended) > 1 else 'has'} ended; all ranks must make the same calls"
    )


def _say_waiting(call: str, awaited: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(
            f"dunnage: rank {job_rank()} has waited {LONG_SECONDS:g} s for {awaited} in {call}, "
            "and goes on waiting\n"
        )
        sys.stderr.flush()


@contextmanager
def library_wait(awaited: str) -> Iterator[None]:
    """Report a long wait in another library's blocking call, which cannot be polled."""
    timer = threading.Timer(LONG_SECONDS, _say_waiting, (current_call(), awaited))
    timer.name, timer.daemon = "dunnage-timer", True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def watch_for_end(rank: int, ended: Callable[[], list[int]]) -> Callable[[float], None]:
    """A `look` for `poll`, which raises if the ranks that it needs have `ended`."""
    looks, gone = 0, list[int]()

    def look(waited: float) -> None:
        nonlocal looks, gone
        # Ask rarely, since each query goes to the launcher, which serves all ranks.
        if not looks % GRACE_LOOKS:
            if gone:
                raise ended_error(rank, gone)
            gone = ended()
        looks += 1

    return look


def poll(
    done: Callable[[], object],
    late: Callable[[], Iterable[int]],
    check: Callable[[], object] = lambda: None,
    patience: float = math.inf,
    look: Callable[[float], object] = lambda waited: None,
    crowded: bool = False,
) -> bool:
    """Wait until it is `done`, or give False after `patience`. `late` lists the ranks awaited.

    `check` is called on every iteration after the first moment. In a long wait, `look` is called
    now and then with the seconds waited.
    """
    start, limit, next_look, said = monotonic(), 0.0, _FIRST_LOOK, False
    before = counters[WAITED_NANOSECONDS]
    while not done():
        waited = monotonic() - start
        counters[WAITED_NANOSECONDS] = before + int(waited * 1e9)
        if waited > _SPIN_SECONDS:
            check()
            limit = limit or timeout()
            if waited > limit:
                raise timed_out(late(), limit)
            if waited > patience:
                return False
            if waited > next_look:
                next_look = waited + _LOOK_SECONDS
                look(waited)
                if waited > LONG_SECONDS and not said:
                    _say_waiting(current_call(), named(late()))
                    said = True
            # The peer may need this very core.
            os.sched_yield() if waited < _NAP_AFTER[crowded] else sleep(_NAP_SECONDS)
    return True
