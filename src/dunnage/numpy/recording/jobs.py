"""A plan, bound to the storages of a tape."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from struct import pack
from typing import Any

from ...memory import LEGACY_STREAM, Buffer
from ...profiling import listeners, timed
from ..fusion import Fusion, FusionPlan
from .storage import Storage

Line = tuple[str, int, str]
EARLIER = ("(earlier)", 0, "")


def _counts(things: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, things))


# The reference count of an object that only its list refers to.
_UNUSED = _counts([object()])[0]


def states_of(storages: list[Storage], *, floating: bool = True) -> tuple[Any, ...]:
    """What a plan must know of each storage: the fields of a Base, or just a temporary's size."""
    return tuple(
        [
            each.nbytes
            if n == _UNUSED and not (each.memory or each.anchor)
            else _state(each, n > _UNUSED, floating)
            for each, n in zip(storages, _counts(storages), strict=False)
        ]
    )


def _state(storage: Storage, alive: bool, floating: bool) -> tuple[Any, ...]:
    if storage.memory is None or not floating:
        return storage.nbytes, storage.nbytes * bool(storage.memory), storage.anchor, alive
    pinned = storage.loans is not None or _counts([storage.memory])[0] > _UNUSED + 1
    anchor = storage.anchor if storage.fixed or not alive else None
    return storage.nbytes, storage.memory.size, anchor, alive, pinned


def bound(tape: Any, plan: FusionPlan, storages: list[Storage], fresh: list[Buffer]) -> "Job":
    buffers: list[Any] = [storages[n].memory for n, _ in plan.given] + fresh
    addresses = [memory.address for memory in buffers]
    for at, (n, floating) in enumerate(plan.given):
        addresses[at] += storages[n].anchor * floating
    words = b"".join(tape.constants[: plan.count]) + pack(f"{len(addresses)}q", *addresses)
    run = _profiled(plan, words, tape.lines, tape.gpu) if listeners else plan.program(words)
    return Job(tape, plan, storages, run, buffers)


def _profiled(
    plan: FusionPlan, words: bytes, lines: dict[int, Line], gpu: Any
) -> Callable[[], None]:
    """In the profile, a kernel's time goes to the last line whose result it stores."""
    started: dict[int, Callable[[], None]] = {}

    def run() -> None:
        for n, last in enumerate(plan.last_stored):
            with timed(lines.get(last, EARLIER), inner=True):
                started.setdefault(n, plan.part(n)(words))()
                if gpu is not None:
                    gpu.synchronize(LEGACY_STREAM)

    return run


class Job:
    """One run of a plan. Nothing changes until `finish`, which can be called again after Ctrl-C.

    The plan's `moved` has indices into `memories`. The job keeps those alive for its kernels.
    """

    def __init__(
        self,
        tape: Any,
        plan: Fusion,
        storages: list[Storage],
        run: Callable[[], None],
        memories: Any,
    ) -> None:
        self._tape, self._run, self._memories, count = tape, run, memories, plan.count
        ended, kept = (list(map(storages.__getitem__, each)) for each in (plan.ended, plan.kept))
        moved = [storages[n] for n, _ in plan.moved]
        lines = {n - count: line for n, line in tape.lines.items() if n >= count}
        self._changes: list[tuple[Sequence[Any], str, Any]] = [
            (ended, "slot", repeat(-1)),
            (ended, "written", repeat(False)),
            (ended, "fixed", repeat(False)),
            (kept, "slot", range(len(kept))),
            (kept, "anchor", [x.anchor + by for x, by in zip(kept, plan.shifts, strict=True)]),
            (kept, "written", plan.written),
            (kept, "fixed", plan.fixed),
            (moved, "memory", [memories[n] for _, n in plan.moved]),
        ]
        self._left = {
            "statements": plan.rest[:],
            "constants": tape.constants[count:],
            "lines": lines,
            "storages": kept,
            "job": None,
        }

    def finish(self) -> None:
        self._run()
        tape = self._tape
        changes = [map(setattr, things, repeat(name), new) for things, name, new in self._changes]
        changes.append(map(setattr, repeat(tape), self._left, self._left.values()))
        every = chain.from_iterable(changes)
        if tape.job is self:
            # A single call that runs no Python, so Ctrl-C cannot leave the changes half made.
            deque(every, 0)
