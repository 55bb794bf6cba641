"""The statements that wait to run on one device, and running them."""

import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from ...memory import LEGACY_STREAM, Arena, Gpu, buffer_size, parse_device, uninterrupted
from ...profiling import before_counting, listeners, users_line
from ..fusion import ElementCall, FusionPlan, Statement, plan_for
from .jobs import Job, Line, bound, states_of
from .storage import Storage, over

# A loop that never reads a value runs in batches of about half this many statements.
MOST_STATEMENTS = 1024
# A larger array may not fit on the device, so it is checked at the line that creates it.
SURELY_FITS = 1 << 30
blank = object.__new__
# The most memory that pending statements may hold in copies of operands, or in NumPy's results.
MOST_HELD_BYTES = 16 << 20
# An operand of up to this size is sent to all ranks along with the commands.
REPLICATED_BYTES = 256 << 10
# All counted in statements: the fixed cost of making a plan, how much replanning starts a pause,
# and how long the pause lasts.
_PLAN_COST, _MOST_REPLANNED, _PAUSE = 100, 2400, 20_000


class Tape:
    """The pending statements of one device.

    They refer to storages by number. So a storage's reference count shows whether the program has
    dropped it, and its values then need not be stored.
    """

    def __init__(self, device: str, gpu: Gpu | None, *, split: bool = False) -> None:
        self.device, self.gpu, self.split = device, gpu, split
        # Whether its arrays' memory is out of NumPy's reach.
        self.remote = split or gpu is not None
        self.arena = Arena(self.gpu)
        self.lock = threading.RLock()
        self.statements: list[Statement] = []
        self.constants: list[bytes] = []
        # While a profile is open: the user's line for each statement, by its number.
        self.lines: dict[int, Line] = {}
        self.storages: list[Storage] = []
        self.job: Job | None = None
        # The bytes of operands' copies, and the small assignments since the last large statement.
        self.copied = self.small_writes = 0
        # Bytes of NumPy's results, which waiting statements may hold after the program drops them.
        self.adopted = 0
        # Whether a statement uses memory that other code shares, and so must run at once.
        self.shared = False
        # A loop whose slices change length needs a new plan on every pass. For medium-sized arrays
        # that is slower than NumPy, so the next `pause` operations on them are left to NumPy.
        self.pause = self._replanned = 0
        self.has_worked = False
        _tapes.append(self)

    def room(self) -> int:
        """An upper bound on the size of an array that fits, in bytes."""
        if self.gpu is not None:
            return self.gpu.free_bytes()
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")

    def record(self, call: ElementCall, arrays: Sequence[Any], constants: bytes) -> None:
        """`arrays` are the target and then the operands, which are all on this device.

        A signal handler may use the tape at any call or loop in here. If one does, this starts
        again.
        """
        with self.lock:
            if self.job is not None:
                self.job.finish()
            statements, storages = self.statements, self.storages
            statement: Statement = (call,)
            self.has_worked = True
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
            if listeners:
                self.lines[len(statements)] = users_line(call.name)
            if statements is not self.statements:
                return self.record(call, arrays, constants)
            self.constants += (constants,)
            statements.append(statement)
            if self.shared:
                self.wait()
            elif self.copied > MOST_HELD_BYTES:
                self.flush()
            elif len(statements) > MOST_STATEMENTS and self._run_some(MOST_STATEMENTS):
                # Flush the rest, so that later statements see which storages have failed.
                self.flush()

    def produce(self, call: ElementCall, x: Any, y: Any, constants: bytes) -> Storage | None:
        """The fast path of `record`: into a new storage, from one or two operands that are already
        on the tape. Returns None if it does not apply."""
        first, target = x._storage, call.target
        second = first if y is None else y._storage
        if first.slot < 0 or second.slot < 0 or listeners or target.nbytes > SURELY_FITS:
            return None
        new = blank(Storage)
        new.tape, new.form, new.nbytes, new.anchor = self, target, target.nbytes, 0
        new.memory = new.root = new.loans = new.failure = None
        new.written = new.fixed = True
        with self.lock:
            storages = self.storages
            count, slot = len(self.statements), len(storages)
            # No signal handler can run between here and the end of the block.
            usual = first.slot >= 0 and second.slot >= 0 and self.job is None
            if (
                not usual
                or count >= MOST_STATEMENTS
                or storages is not self.storages
                or storages[slot:]
            ):
                return None
            statement: Statement = (call, slot, 0, first.slot, x._offset - first.anchor)
            if y is not None:
                statement += (second.slot, y._offset - second.anchor)
            new.slot, self.small_writes = slot, 0
            storages += (new,)
            self.constants += (constants,)
            self.statements.append(statement)
        return new

    def _take_back(self, storage: Storage) -> None:
        storage.check()
        if storage.loans is not None and self.gpu is not None:
            # Other code may have queued work on any stream.
            self.gpu.synchronize(None)
            self.gpu.tickets.collect()
        storage.loans = storage.loans or None

    def settle(self, storage: Storage, *, writing: bool = True) -> None:
        """Allocate the storage and compute its values. On a GPU, the work is only queued."""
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
        failed: list[Storage] = []
        with self.lock:
            while self.storages or self.job is not None:
                failed += self._run_some(1 if failed else MOST_STATEMENTS + 1)
            self.copied = self.adopted = self.small_writes = 0
        return failed

    def before_allocating(self) -> None:
        """Release the arrays that the program has dropped, before another library allocates one."""
        if self.adopted > MOST_HELD_BYTES:
            self.flush()

    def wait(self) -> None:
        failed = self.flush()
        if self.gpu is not None:
            self.gpu.synchronize(LEGACY_STREAM)
        self.shared = False
        for storage in failed:
            storage.check()

    def _run_some(self, most: int) -> list[Storage]:
        while (job := self.job) is None:
            waiting, storages = self.statements, self.storages
            statements, states = tuple(waiting), states_of(storages)
            if waiting is not self.statements or len(statements) != len(waiting):
                continue
            plan = plan_for(statements, states, most, FusionPlan, self.gpu)
            self._note_planning(plan)
            try:
                fresh = self.arena.take(plan.sizes, repeated=plan.repeated)
            except MemoryError as error:
                if plan.count == 1:
                    return self._give_up({self.statements[0][1]}, error)
                most = plan.count - 1
                continue
            job = bound(self, plan, storages, fresh)
            if len(statements) == len(waiting) and waiting is self.statements and self.job is None:
                self.job = job
        job.finish()
        return []

    def _note_planning(self, plan: FusionPlan) -> None:
        if plan.repeated:
            self._replanned = 0
        elif plan.seen_before and self.gpu is None:
            self._replanned += plan.count + _PLAN_COST
            if self._replanned > _MOST_REPLANNED:
                self.pause, self._replanned = _PAUSE, 0

    def _give_up(self, failed: set[int], error: Exception) -> list[Storage]:
        """Drop the statements that use these storages, and all that depend on their results."""
        with uninterrupted():
            kept = []
            for n, statement in enumerate(self.statements):
                if failed.isdisjoint(statement[1::2]):
                    kept.append(n)
                else:
                    failed.add(statement[1])
            for n in failed:
                self.storages[n].failure = (type(error), str(error))
            self.statements, self.constants = (
                [self.statements[n] for n in kept],
                [self.constants[n] for n in kept],
            )
            self.lines = {}
            return [self.storages[n] for n in failed]


_tapes: list[Tape] = []


@cache
def tape_for(device: str) -> Tape:
    """`device` is a name as `parse_device` gives it."""
    return Tape(device, parse_device(device).gpu)


def synchronize() -> None:
    """Run all recorded statements, and wait for them. Call it before reading a clock.

    Raises:
        MemoryError: if there was no room for some array's values.

    >>> import dunnage.numpy as np
    >>> u = np.ones((1000, 1000)) * 2
    >>> np.synchronize()
    """
    for tape in _tapes[:]:
        if tape.gpu is None or not tape.gpu.inherited:
            tape.wait()


def _flush_all() -> None:
    for tape in _tapes:
        tape.flush()


_locked: list[Tape] = []


def _before_fork() -> None:
    # A split tape takes its devices' locks while it holds its own.
    for tape in sorted(_tapes, key=lambda tape: not tape.split):
        tape.lock.acquire()
        _locked.append(tape)


def _after_fork(child: bool) -> None:
    while _locked:
        tape = _locked.pop()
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
