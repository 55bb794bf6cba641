"""A board: memory that the ranks of a node share, on which they take collective steps.

In each step a rank fills its slot, sets the slot's step number, and waits for all others' numbers.
It has two slots, used in turn. One is filled again only after the step in between, which no rank
enters before it has finished reading. The numbers are atomic, so this holds on any processor.

A short sum takes one step, after which each rank combines all slots. A long one takes two for each
slab: each rank combines its own share of the slots, and then collects the others' shares.
"""

import array
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...kernel import (
    BYTES_SENT,
    COUNTERS_ADDRESS,
    EXCHANGES,
    KERNELS,
    Int,
    Kernel,
    Pointer,
    State,
    Value,
    builtin,
    count,
    i64,
    u8,
)
from ...memory import View
from ..groups import Group
from ..tallies import BOARD, Need

# Starts a call, from the addresses of its source and its result, or with None goes on with it. It
# gives True when it is done, False while it has to wait, and None if the signatures differ.
Call = Callable[[bytes | None], Any]

# The board starts with a word that is set after a fault. A slot starts with its step and signature.
_FRONT, _LINE, _HEADER = 128, 64, 16
_SLAB_BYTES, _LEAST_SLAB_BYTES, _BOARD_BYTES = 128 << 10, 16 << 10, 16 << 20
# Up to this size, reading all slots is quicker than a second step.
_SHORT_BYTES = 1024
_UNLOCK_BYTES, _SPINS = 64 << 10, 8192

# A rank's own words: the board, and the call under way.
_BASE, _PITCH, _SLAB, _RANK, _SIZE, _COUNTERS, _NONE, _STEP = range(8)
_SOURCE, _RESULT, _DONE, _STAGE, _WORDS = range(8, 13)
# A call's words. Without a combiner it gathers, and each rank's count and start follow.
_STATE, _SIGNATURE, _NBYTES, _COMBINER, _PARTS = range(5)
_IDLE, _POSTED, _REDUCED = range(3)
_WAITING, _FINISHED, _DIFFERING, _RUNNING = range(4)


class _Steps:
    """The code of one call."""

    def __init__(self, k: Kernel, call: Pointer) -> None:
        self.k, self.call, self.state = k, call, k.pointer(call[_STATE], i64)
        self.rank, self.size = self.state[_RANK], self.state[_SIZE]
        self.gathers = call[_COMBINER] == 0

    def slot(self, rank: Value, ahead: int = 0) -> Pointer:
        state = self.state
        number = 2 * rank + ((state[_STEP] + ahead) & 1)
        return self.k.pointer(state[_BASE] + _FRONT + number * state[_PITCH], i64)

    def values(self, rank: Value, ahead: int = 0) -> Pointer:
        """A few values share the cache line of their step's number."""
        short = self.call[_NBYTES] <= _LINE - _HEADER
        return self.slot(rank, ahead).of(u8) + short.select(_HEADER, _LINE)

    def slab(self, nbytes: Value) -> Value:
        return (nbytes - self.state[_DONE]).maximum(0).minimum(self.state[_SLAB])

    def share(self, rank: Value) -> tuple[Value, Value]:
        """Where a rank's share of a slab starts, and its size."""
        nbytes = self.slab(self.call[_NBYTES])
        each = (nbytes // self.size + _LINE) & -_LINE
        start = (rank * each).minimum(nbytes)
        return start, each.minimum(nbytes - start)

    def post(self, stage: int, nbytes: Value) -> None:
        slot, state = self.slot(self.rank, 1), self.state
        slot[1], state[_STAGE] = self.call[_SIGNATURE], stage
        state[_STEP] += 1
        slot.atomic_swap(state[_STEP])
        with self.k.when(self.size > 1):
            count(self.k, state[_COUNTERS], EXCHANGES)
            count(self.k, state[_COUNTERS], BYTES_SENT, nbytes)

    def post_source(self) -> None:
        k, own = self.k, self.k.variable(self.call[_NBYTES])
        with k.when(self.gathers):
            own.value = self.call[_PARTS + 2 * self.rank]
        nbytes, source = self.slab(own.value), self.state[_SOURCE] + self.state[_DONE]
        k.call("memcpy", self.values(self.rank, 1), source, nbytes)
        self.post(_POSTED, nbytes)

    def wait(self) -> Value:
        """For a few microseconds. Gives _RUNNING once all have posted the same call."""
        k, state = self.k, self.state
        rank, spins, alike = (
            k.variable(0),
            k.variable(_SPINS),
            k.variable(self.call[_SIGNATURE] != 0),
        )
        with k.loop() as loop:
            loop.leave_if((rank.value == self.size) | (spins.value == 0))
            slot = self.slot(rank.value)
            for posted in k.cases(slot.atomic_load() == state[_STEP]):
                if posted:
                    alike.value &= slot[1] == self.call[_SIGNATURE]
                    rank.value += 1
                else:
                    spins.value -= 1
        sound = (rank.value == self.size) & (k.pointer(state[_BASE], i64).atomic_load() == 0)
        return sound.select(alike.value.select(_RUNNING, _DIFFERING), _WAITING)

    def combine(self, out: Pointer, start: Value | int, nbytes: Value) -> None:
        first, state = self.values(self.k.constant(0)) + start, self.state
        with self.k.when(nbytes > 0):
            self.k.call(self.call[_COMBINER], out, first, 2 * state[_PITCH], self.size, nbytes)
            count(self.k, state[_COUNTERS], KERNELS)

    def read(self) -> None:
        """Use the slots of the step that all have posted."""
        k, call, state = self.k, self.call, self.state
        result, stage = k.pointer(state[_RESULT] + state[_DONE]), state[_STAGE]
        direct = (call[_NBYTES] <= _SHORT_BYTES) | (self.size <= 2)
        state[_STAGE] = _IDLE
        with k.when(self.gathers & (state[_RESULT] != 0)):
            for rank in k.range(0, self.size):
                part = call + _PARTS + 2 * rank
                k.call("memcpy", result + part[1], self.values(rank), self.slab(part[0]))
        with k.when(~self.gathers & direct):
            self.combine(result, 0, self.slab(call[_NBYTES]))
        with k.when(~self.gathers & ~direct & (stage == _POSTED)):
            start, nbytes = self.share(self.rank)
            self.combine(self.values(self.rank, 1), start, nbytes)
            self.post(_REDUCED, nbytes)
        with k.when(stage == _REDUCED):
            for rank in k.range(0, self.size):
                start, nbytes = self.share(rank)
                k.call("memcpy", result + start, self.values(rank), nbytes)


def advance(k: Kernel, bound: Int, addresses: Int) -> Value:
    steps = _Steps(k, k.pointer(k.call("PyLong_AsVoidPtr", bound), i64))
    state, nbytes = steps.state, steps.call[_NBYTES]
    with k.when(addresses != state[_NONE]):
        words = k.pointer(k.call("PyBytes_AsString", addresses), i64)
        state[_SOURCE], state[_RESULT], state[_DONE], state[_STAGE] = words[0], words[1], 0, _IDLE
    saved, outcome = k.variable(0), k.variable(_RUNNING)
    with k.when(nbytes >= _UNLOCK_BYTES):
        saved.value = k.call("PyEval_SaveThread")
    with k.loop() as loop:
        with k.when(state[_STAGE] == _IDLE):
            steps.post_source()
        outcome.value = steps.wait()
        loop.leave_if(outcome.value != _RUNNING)
        steps.read()
        with k.when(state[_STAGE] == _IDLE):
            state[_DONE] += state[_SLAB]
        outcome.value = _FINISHED
        loop.leave_if((state[_STAGE] == _IDLE) & (state[_DONE] >= nbytes))
    with k.when(saved.value != 0):
        k.call("PyEval_RestoreThread", saved.value)
    answer = k.variable(state[_NONE])
    for differing in k.cases(outcome.value == _DIFFERING):
        if differing:
            k.call("Py_IncRef", answer.value)
        else:
            answer.value = k.call("PyBool_FromLong", outcome.value)
    return answer.value


def _slab_bytes(ranks: int) -> int:
    return max(_LEAST_SLAB_BYTES, min(_SLAB_BYTES, _BOARD_BYTES // (2 * ranks) & -4096))


def _pitch(ranks: int) -> int:
    # An odd number of line pairs keeps the slots in different sets of the cache.
    return _slab_bytes(ranks) + 6 * _LINE


def board_bytes(ranks: int) -> int:
    return _FRONT + 2 * ranks * _pitch(ranks)


class Board:
    """`members` has the process id of each rank that uses this memory, in rising order of rank."""

    def __init__(self, group: Group, members: dict[int, int], memory: View) -> None:
        self._group, self._members, size = group, members, len(members)
        self.size, self.index = size, list(members).index(group.rank)
        own = (memory.address, _pitch(size), _slab_bytes(size), self.index, size)
        self._state = array.array("q", (*own, COUNTERS_ADDRESS, id(None), *[0] * (_WORDS - _STEP)))
        self._memory, self._words = memory, memory.as_numpy().view(np.int64)
        group.tally.board_steps = memoryview(self._state)[_STEP : _STEP + 1]
        group.tally.board_peers = set(members)
        group.on_fault.append(partial(self._words.__setitem__, 0, 1))

    def reduction(self, signature: int, nbytes: int, combiner: int) -> Call:
        return self._call(signature, nbytes, combiner, ())

    def gathering(self, signature: int, counts: Sequence[int]) -> Call:
        """Joins so many bytes of each member's. A member that wants nothing has no result."""
        parts = np.column_stack([counts, np.cumsum(counts) - counts])
        return self._call(signature, max(counts), 0, parts.ravel().tolist())

    def _call(self, signature: int, nbytes: int, combiner: int, parts: Sequence[int]) -> Call:
        words = array.array(
            "q", (self._state.buffer_info()[0], signature, nbytes, combiner, *parts)
        )
        state = State(words.buffer_info()[0])
        state.keep = (words, self._state, self._memory)
        return builtin(advance, state)

    def run(self, call: Call, addresses: bytes) -> bool:
        """False means that the ranks' signatures differ, and that nothing was written."""
        outcome = call(addresses)
        while outcome is False:
            outcome = self._wait(call)
        return outcome is True

    def _wait(self, call: Call) -> Any:
        """For one step, so that a long call is not taken for a long wait."""
        outcome, step = False, self._state[_STEP]

        def moved() -> bool:
            nonlocal outcome
            outcome = call(None)
            return outcome is not False or self._state[_STEP] != step

        self._group.poll(moved, self._late, needs=self._needs)
        return outcome

    def _late(self) -> list[int]:
        step, pitch = self._state[_STEP], self._state[_PITCH]
        posted = self._words[(_FRONT + (step & 1) * pitch) // 8 :: 2 * pitch // 8]
        return [rank for rank, theirs in zip(self._members, posted, strict=False) if theirs != step]

    def _needs(self) -> list[Need]:
        late, wire = self._late(), self._group.wire
        assert wire is not None
        for rank in late:
            # One that was killed has told nobody.
            if not os.path.exists(f"/proc/{self._members[rank]}/exe"):
                wire.ended_ranks.setdefault(rank, {})
        return [Need(rank, BOARD, False, self._state[_STEP]) for rank in late]
