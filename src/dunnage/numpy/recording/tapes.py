"""The statements that wait to run on one device, and running them."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from struct import pack
from typing import Any, NamedTuple

from ...memory import LEGACY_STREAM, Arena, Buffer, buffer_size, parse_device, uninterrupted
from ...profiling import before_counting, listeners, timed, users_line
from ..fusion import Call, Plan, Statement, plan_for
from .storage import Storage, over

# A loop that reads no value runs in batches of about half this many statements.
MOST_STATEMENTS = 1024
# Small arrays are copied when a statement takes them. Their copies may add up to this.
_MOST_COPIED_BYTES = 16 << 20
# In statements: what one plan costs beside them, how many may be planned in vain, and the pause.
_PLAN_COST, _MOST_REPLANNED, _PAUSE = 100, 2400, 20_000

# A statement, its constants, and the user's line if a profile is open.
_Entry = tuple[Statement, bytes, tuple[str, int, str] | None]


class _Job(NamedTuple):
    """`run` can be called again after Ctrl-C. The `changes` follow it: objects, names and
    values."""

    run: Callable[[], None]
    changes: tuple[list[Any], list[str], list[Any]]
    buffers: list[Buffer | None]


def _counts(things: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, things))


# The references to a thing that only its list holds.
_UNUSED = _counts([object()])[0]


def _states(storages: list[Storage]) -> tuple[Any, ...]:
    """What a plan must know of each: the fields of a Base."""
    states: list[Any] = []
    for storage, count in zip(storages, _counts(storages), strict=False):
        alive = count > _UNUSED
        if storage.memory is None:
            plain = not (alive or storage.anchor)
            states.append(storage.nbytes if plain else (storage.nbytes, 0, storage.anchor, alive))
            continue
        pinned = storage.loans is not None or _counts([storage.memory])[0] > _UNUSED + 1
        anchor = storage.anchor if storage.fixed or not alive else None
        states.append((storage.nbytes, storage.memory.size, anchor, alive, pinned))
    return tuple(states)


class Tape:
    """Statements name their storages by number. So one that the program has dropped is known by
    its reference count, and need never be stored."""

    def __init__(self, device: str) -> None:
        self.device, self.gpu = device, parse_device(device).gpu
        self.arena = Arena(self.gpu)
        self.lock = threading.RLock()
        self.entries: list[_Entry] = []
        self.storages: list[Storage] = []
        self.job: _Job | None = None
        # Bytes of small arrays' copies, and small assignments since the last large statement.
        self.copied = self.small_writes = 0
        # Whether other code has memory that a statement uses, so that it must run at its line.
        self.shared = False
        # A loop whose slices change their lengths needs a new plan for each pass, which takes
        # longer than NumPy does on arrays of middling size. So that many operations are then left
        # to NumPy.
        self.pause = self._replanned = 0

    def record(self, call: Call, arrays: Sequence[Any], constants: bytes) -> None:
        """`arrays` are the target and then the operands, which all lie on this device.

        A signal's handler may use the tape at any call or loop in here. Then this starts again.
        """
        with self.lock:
            if self.job is not None:
                self._finish()
            entries, storages = self.entries, self.storages
            statement: Statement = (call,)
            for array in arrays:
                storage = array._storage
                if storage.slot >= 0:
                    statement += (storage.slot, array._offset - storage.anchor)
                    continue
                if storage.loans is not None or storage.failure is not None:
                    self._take_back(storage)
                    self.shared |= bool(storage.loans)
                slot = len(storages)
                if storages is not self.storages or storages[slot:]:
                    return self.record(call, arrays, constants)
                storage.root, storage.anchor, storage.slot = None, array._offset, slot
                storages.append(storage)
                statement += (slot, 0)
            storage = arrays[0]._storage
            storage.written = True
            if 2 * call.target.nbytes > storage.nbytes:
                storage.fixed = True
            entry = (statement, constants, users_line(call.name) if listeners else None)
            if entries is not self.entries:
                return self.record(call, arrays, constants)
            entries.append(entry)
            if self.shared:
                self.wait()
            elif self.copied > _MOST_COPIED_BYTES:
                self.flush()
            elif len(entries) > MOST_STATEMENTS:
                self._run_some(MOST_STATEMENTS)

    def _take_back(self, storage: Storage) -> None:
        storage.check()
        if storage.loans is not None and self.gpu is not None:
            # Other code may have queued work on any stream.
            self.gpu.synchronize(None)
            self.gpu.tickets.collect()
        storage.loans = storage.loans or None

    def settle(self, storage: Storage, *, writing: bool = True) -> None:
        """Give it its memory and its values. On a GPU, they are only queued."""
        with self.lock:
            if storage.slot >= 0 and (writing or storage.written or storage.memory is None):
                self.flush()
            self._take_back(storage)
            if storage.memory is None:
                (storage.memory,) = self.arena.take([buffer_size(storage.nbytes)])
            if self.gpu is None and storage.slot < 0 and storage.root is None:
                storage.root = over(storage.bytes(), storage.form, -storage.form.low)

    def flush(self) -> list[Storage]:
        """Run all statements. Returns the storages for which there was no memory."""
        failed = []
        with self.lock:
            while self.storages or self.job is not None:
                failed += self._run_some(MOST_STATEMENTS + 1)
            self.copied = self.small_writes = 0
        return failed

    def wait(self) -> None:
        failed = self.flush()
        if self.gpu is not None:
            self.gpu.synchronize(LEGACY_STREAM)
        self.shared = False
        for storage in failed:
            storage.check()

    def _run_some(self, most: int) -> list[Storage]:
        while self.job is None:
            entries, count = self.entries, len(self.entries)
            statements, constants, lines = zip(*entries, strict=True) if count else ((), (), ())
            storages, states = self.storages, _states(self.storages)
            if entries is not self.entries or count != len(entries):
                continue
            plan = plan_for(statements, states, most, self.gpu)
            self._replanned = (
                0 if plan.repeated else self._replanned + plan.familiar * (plan.count + _PLAN_COST)
            )
            if self._replanned > _MOST_REPLANNED and self.gpu is None:
                self.pause, self._replanned = _PAUSE, 0
            try:
                fresh = self.arena.take(plan.sizes, repeated=plan.repeated)
            except MemoryError as error:
                if plan.count == 1:
                    return self._give_up(str(error))
                most = plan.count - 1
                continue
            job = self._job(plan, storages, states, constants, lines, fresh)
            if entries is self.entries and count == len(entries) and self.job is None:
                self.job = job
        self._finish()
        return []

    def _job(
        self,
        plan: Plan,
        storages: list[Storage],
        states: tuple[Any, ...],
        constants: Sequence[bytes],
        lines: Sequence[Any],
        fresh: list[Buffer],
    ) -> _Job:
        count = plan.count
        buffers = [storage.memory for storage in storages[: len(states)]]
        addresses = [0 if memory is None else memory.address for memory in buffers]
        changes: list[tuple[Any, str, Any]] = []
        for n in plan.alive:
            storage = storages[n]
            addresses[n] += storage.anchor if states[n][2] is None else 0
            changes += (
                (storage, "slot", -1),
                (storage, "written", False),
                (storage, "fixed", False),
            )
        for slot, (n, shift, written, fixed) in enumerate(plan.kept):
            storage = storages[n]
            changes += ((storage, "slot", slot), (storage, "anchor", storage.anchor + shift))
            changes += ((storage, "written", written), (storage, "fixed", fixed))
        buffers += fresh
        changes += ((storages[base], "memory", buffers[n]) for base, n in plan.moved)
        rest = list(zip(plan.rest, constants[count:], lines[count:], strict=True))
        kept = [storages[each[0]] for each in plan.kept]
        changes += ((self, "entries", rest), (self, "storages", kept), (self, "job", None))
        words = pack(f"{len(addresses)}q", *addresses) + b"".join(constants[:count])
        words += pack(f"{len(fresh)}q", *(buffer.address for buffer in fresh))
        run = self._profiled(plan, words, lines) if listeners else plan.program(words)
        return _Job(run, tuple(zip(*changes, strict=True)), buffers)

    def _profiled(self, plan: Plan, words: bytes, lines: Sequence[Any]) -> Callable[[], None]:
        """Each kernel counts for the last line whose result it stores."""
        started: dict[int, Callable[[], None]] = {}

        def run() -> None:
            for n, last in enumerate(plan.last_stored):
                with timed(lines[last] or ("(earlier)", 0, ""), inner=True):
                    started.setdefault(n, plan.part(n)(words))()
                    if self.gpu is not None:
                        self.gpu.synchronize(LEGACY_STREAM)

        return run

    def _finish(self) -> None:
        if (job := self.job) is None:
            return
        job.run()
        # One call that runs no Python, so that Ctrl-C finds all of these made, or none.
        changes = map(setattr, *job.changes)
        if self.job is job:
            deque(changes, 0)

    def _give_up(self, reason: str) -> list[Storage]:
        """Drop the first statement, and all that would take its results."""
        with uninterrupted():
            failed, entries = {self.entries[0][0][1]}, []
            for entry in self.entries:
                if failed.isdisjoint(entry[0][1::2]):
                    entries.append(entry)
                else:
                    failed.add(entry[0][1])
            for n in failed:
                self.storages[n].failure = reason
            self.entries = entries
            storages = [self.storages[n] for n in failed]
            # A later statement must not take them for sound.
            return storages + self.flush()


_tapes: list[Tape] = []


@cache
def tape_for(device: str) -> Tape:
    """`device` is a name as `parse_device` gives it."""
    _tapes.append(Tape(device))
    return _tapes[-1]


def synchronize() -> None:
    """Run all recorded statements, and wait for them. Call it before reading a clock.

    Raises:
        MemoryError: if there was no room for some array's values.

    >>> import dunnage.numpy as np
    >>> u = np.ones((1000, 1000)) * 2
    >>> np.synchronize()
    """
    for tape in _tapes:
        if tape.gpu is None or not tape.gpu.inherited:
            tape.wait()


def _flush_all() -> None:
    for tape in _tapes:
        tape.flush()


def _before_fork() -> None:
    for tape in _tapes:
        tape.lock.acquire()


def _after_fork(child: bool) -> None:
    for tape in _tapes:
        if child:
            tape.lock = threading.RLock()
        else:
            tape.lock.release()


before_counting.append(_flush_all)
os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(False),
    after_in_child=lambda: _after_fork(True),
)
