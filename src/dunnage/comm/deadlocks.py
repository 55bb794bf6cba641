"""Finding waits that can never end: for a rank that has ended, or in a cycle of waiting ranks.

A rank that has waited for a second sends a probe to each rank that it waits for, which names the
message that it lacks. A rank passes the probe on only if it is waiting too, and has not posted that
message. So a probe that comes back proves a deadlock, however slow the ranks or the network are.
This is Chandy, Misra and Haas's edge chasing.
"""

import secrets
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from ..memory import current_call
from . import notices
from .tallies import STREAM, Need
from .waiting import GRACE_LOOKS, ended_error
from .wires import Fault, Wire, open_wires

_LONGEST_PAUSE = 30.0
_MOST_NAMED, _LONGEST_NAME = 6, 300

# A thread whose innermost frame is one of these cannot call Dunnage before the waiting thread
# returns.
_IDLE_FRAMES = {
    ("concurrent.futures.thread", "_worker"),
    ("torch.autograd.graph", "_engine_run_backward"),
    ("jax._src.array", "_value"),
    ("jax._src.api", "try_to_block"),
    ("jax._src.api", "block_until_ready"),
    ("dunnage.jax.internals", "catch_up"),
}
# Threads whose names start with these never call Dunnage.
_HARMLESS_THREADS = ("dunnage-", "tqdm_monitor", "pytest_timeout", "zarr_io")

# Each says whether a framework has calls that were dispatched, but have not yet run.
dispatched_calls: list[Callable[[], bool]] = []


class OutOfStepError(ValueError):
    """The ranks of an object are out of step for good. Close it, and make a new one."""


class _Probe(NamedTuple):
    # The id of the wait that started it, and its number among that wait's probes.
    origin: tuple[int, int]
    # The number of the sender's group, and its count of collective steps. `need.peer` is the
    # sender.
    number: int
    steps: int
    need: Need
    # For the error message: what some of the ranks that it has passed are waiting for.
    path: tuple[str, ...]


class Wait:
    """One long wait on a group."""

    def __init__(
        self, wire: Wire, number: int, steps: int, needs: Callable[[], list[Need]]
    ) -> None:
        self._wire, self._number, self._steps, self._needs = wire, number, steps, needs
        self._id, self._probes, self._next_probe = secrets.randbits(63), 0, 0.0
        self._passed: set[tuple[int, int]] = set()
        self._looks_at_ended = 0
        # The groups in which other ranks wait for this one, with their counts of steps.
        self._behind: dict[tuple[Wire, int], int] = {}

    def look(self, waited: float) -> None:
        """Raise if this wait can never end."""
        needs = self._needs()
        self._check_ended(needs)
        for wire in open_wires():
            notices.read(wire)
        if not needs or _others_may_call():
            return
        for wire in open_wires():
            while wire.probes:
                self._answer(wire, wire.probes.popleft(), needs)
        if waited > self._next_probe:
            self._next_probe = waited + min(waited, _LONGEST_PAUSE)
            self._probes += 1
            self._pass_on((self._id, self._probes), (), needs)

    def _check_ended(self, needs: list[Need]) -> None:
        gone = [need.peer for need in needs if is_lost(self._wire, self._number, need)]
        self._looks_at_ended = (self._looks_at_ended + 1) * bool(gone)
        if self._looks_at_ended > GRACE_LOOKS:
            raise _stuck(ended_error(self._wire.rank, gone))

    def _answer(self, wire: Wire, probe: _Probe, needs: list[Need]) -> None:
        tally, need = wire.tallies.get(probe.number), probe.need
        if tally is None or tally.posted(need.peer, need.tag, not need.sending) >= need.count:
            return
        self._behind[wire, probe.number] = probe.steps
        if probe.origin[0] == self._id:
            calls = "; ".join(sorted(probe.path))
            raise _stuck(
                OutOfStepError(f"the ranks wait for each other in different calls: {calls}")
            )
        # One probe is enough to find a cycle, so only that of the wait with the highest id goes all
        # the way round.
        if probe.origin[0] > self._id and probe.origin not in self._passed:
            self._passed.add(probe.origin)
            self._pass_on(probe.origin, probe.path, needs)

    def _pass_on(self, origin: tuple[int, int], path: tuple[str, ...], needs: list[Need]) -> None:
        wire, call = self._wire, current_call()[:_LONGEST_NAME]
        for need in needs:
            own = f"rank {wire.rank} waits for rank {need.peer} in {call}"
            # In a long cycle, name only calls that are not yet in the path.
            known = len(path) >= _MOST_NAMED // 2 and any(each.endswith(call) for each in path)
            whole = path if known or len(path) >= _MOST_NAMED else (*path, own)
            probe = _Probe(origin, self._number, self._steps, need._replace(peer=wire.rank), whole)
            if need.peer not in wire.ended_ranks:
                notices.send(wire, need.peer, probe)

    def release_others(self, cause: str) -> None:
        """Tell the ranks that wait for this one that it is stuck, so that they raise too."""
        for (wire, number), steps in self._behind.items():
            if number not in wire.abandoned:
                notices.tell_fault(wire, number, Fault(wire.rank, steps, cause))


def is_lost(wire: Wire, number: int, need: Need) -> bool:
    """Whether the peer has ended, so that only a message already in flight could meet the need."""
    runs = wire.ended_ranks.get(need.peer)
    if runs is None:
        return False
    # If the peer queued enough runs before it ended, the stream may just be busy with other work.
    return need.tag != STREAM or runs.get(number, need.count) < need.count


def _stuck(error: Exception) -> Exception:
    """Mark an error so that the other ranks get its message, in place of a generic one."""
    vars(error)["stuck"] = str(error)
    return error


def _others_may_call() -> bool:
    """Whether another thread could yet post what other ranks are waiting for."""
    frames = sys._current_frames()
    # This frame would be in a cycle, and keep all its callers' arrays until the collector runs.
    del frames[threading.get_ident()]
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        harmless = thread.name.startswith(_HARMLESS_THREADS)
        if not (harmless or frame is None or _place(frame) in _IDLE_FRAMES):
            return True
    return any(pending() for pending in dispatched_calls)


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name
