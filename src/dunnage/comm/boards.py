"""A board: the shared-memory lane on which a node's ranks run a group's collectives.

A short sum takes one step, after which each rank combines all blocks. A long one takes two for each
slab: each rank combines its own share of the blocks, and then collects the others' shares.
"""

import array
import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from ..kernel import (
    BYTES_SENT,
    EXCHANGES,
    KERNELS,
    Int,
    Kernel,
    Pointer,
    Value,
    builtin,
    count,
    i64,
)
from ..layout import lazy
from .channels import Channel
from .lanes import COUNTERS, FREE, NBYTES, OWN, READY, Lane, TracedLane

# A prepared collective. It takes the packed addresses of the values and of the result, and returns
# False, with nothing written, if the ranks' signatures differ.
Collective = Callable[[bytes], bool]
ADDRESSES = struct.Struct("2q")

_SLAB_BYTES = 128 << 10
# Up to this size, reading all blocks is quicker than a second step.
_SHORT_BYTES = 1024
_UNLOCK_BYTES = 64 << 10
# The lane's words for the current call. _SOURCES points to scratch space for the addresses of the
# members' blocks.
_SOURCE, _RESULT, _DONE, _STAGE, _SOURCES = range(FREE, FREE + 5)
# The words that describe a call. One with no combiner is a gather, and has each rank's byte count
# and offset from _PARTS on.
_SIGNATURE, _NBYTES, _COMBINER, _PARTS = range(4)
_IDLE, _POSTED, _REDUCED = range(3)


class _Steps:
    """Emits the parts of `advance`."""

    def __init__(self, lane: TracedLane, call: Pointer) -> None:
        self.lane, self.k, self.call, self.state = lane, lane.k, call, lane.state
        self.rank, self.size, self.gathers = self.state[OWN], lane.count, call[_COMBINER] == 0

    def slab(self, nbytes: Value) -> Value:
        return (nbytes - self.state[_DONE]).maximum(0).minimum(_SLAB_BYTES)

    def share(self, rank: Value) -> tuple[Value, Value]:
        """Where a rank's share of a slab starts, and its size."""
        nbytes = self.slab(self.call[_NBYTES])
        each = (nbytes // self.size + 64) & -64
        start = (rank * each).minimum(nbytes)
        return start, each.minimum(nbytes - start)

    def post(self, stage: int, nbytes: Value) -> None:
        self.state[_STAGE] = stage
        _post(self.lane, self.call[_SIGNATURE], nbytes)

    def post_source(self) -> None:
        k, own = self.k, self.k.variable(self.call[_NBYTES])
        with k.when(self.gathers):
            own.value = self.call[_PARTS + 2 * self.rank]
        nbytes, source = self.slab(own.value), self.state[_SOURCE] + self.state[_DONE]
        k.call("memcpy", self.lane.next_block(nbytes), source, nbytes)
        self.post(_POSTED, nbytes)

    def combine(self, out: Pointer, start: Value | int, nbytes: Value) -> None:
        k, sources = self.k, self.k.pointer(self.state[_SOURCES], i64)
        for rank in k.range(0, self.size):
            sources[rank] = (self.lane.block(rank) + start).address
        with k.when(nbytes > 0):
            k.call(self.call[_COMBINER], out, sources, self.size, nbytes)
            count(k, self.state[COUNTERS], KERNELS)

    def read(self) -> None:
        """Gather or combine the blocks, once all ranks have posted theirs."""
        k, call, state, lane = self.k, self.call, self.state, self.lane
        result, stage = k.pointer(state[_RESULT] + state[_DONE]), state[_STAGE]
        direct = (call[_NBYTES] <= _SHORT_BYTES) | (self.size <= 2)
        state[_STAGE] = _IDLE
        with k.when(self.gathers & (state[_RESULT] != 0)):
            for rank in k.range(0, self.size):
                part = call + _PARTS + 2 * rank
                k.call("memcpy", result + part[1], lane.block(rank), self.slab(part[0]))
        with k.when(~self.gathers & direct):
            self.combine(result, 0, self.slab(call[_NBYTES]))
        with k.when(~self.gathers & ~direct & (stage == _POSTED)):
            start, nbytes = self.share(self.rank)
            self.combine(lane.next_block(nbytes), start, nbytes)
            self.post(_REDUCED, nbytes)
        with k.when(stage == _REDUCED):
            for rank in k.range(0, self.size):
                start, nbytes = self.share(rank)
                k.call("memcpy", result + start, lane.block(rank), nbytes)


def _post(lane: TracedLane, signature: Value, nbytes: Value) -> None:
    lane.post(signature, nbytes)
    count(lane.k, lane.state[COUNTERS], EXCHANGES)
    count(lane.k, lane.state[COUNTERS], BYTES_SENT, nbytes)


def advance(k: Kernel, bound: Int, argument: Int) -> Value:
    """Run a collective until it is done or has to wait, and return the outcome.

    The argument holds the address of the call's words. To start a call, rather than resume it, the
    addresses of the values and of the result follow.
    """
    words = k.pointer(k.call("PyBytes_AsString", argument), i64)
    steps = _Steps(TracedLane(k, bound), k.pointer(words[0], i64))
    state, nbytes = steps.state, steps.call[_NBYTES]
    with k.when(k.call("PyBytes_Size", argument) > 8):
        state[_SOURCE], state[_RESULT], state[_DONE], state[_STAGE] = words[1], words[2], 0, _IDLE
    saved, outcome = k.variable(0), k.variable(READY)
    with k.when(nbytes >= _UNLOCK_BYTES):
        saved.value = k.call("PyEval_SaveThread")
    with k.loop() as loop:
        with k.when(state[_STAGE] == _IDLE):
            steps.post_source()
        outcome.value = steps.lane.wait(steps.call[_SIGNATURE])
        loop.leave_if(outcome.value != READY)
        steps.read()
        with k.when(state[_STAGE] == _IDLE):
            state[_DONE] += _SLAB_BYTES
        loop.leave_if((state[_STAGE] == _IDLE) & (state[_DONE] >= nbytes))
    with k.when(saved.value != 0):
        k.call("PyEval_RestoreThread", saved.value)
    return k.call("PyLong_FromLong", outcome.value)


def trade_texts(k: Kernel, bound: Int, argument: Int) -> Value:
    """All-gather byte strings. Returns them as a list, or else WAITING or DIFFERING.

    The argument holds a signature. To start the step, rather than resume it, this rank's bytes
    follow.
    """
    lane, words = TracedLane(k, bound), k.pointer(k.call("PyBytes_AsString", argument), i64)
    nbytes = k.call("PyBytes_Size", argument) - 8
    with k.when(nbytes > 0):
        k.call("memcpy", lane.next_block(nbytes), words + 1, nbytes)
        _post(lane, words[0], nbytes)
    outcome, result = lane.wait(words[0]), k.variable(0)
    for ready in k.cases(outcome == READY):
        result.value = k.call(
            *("PyList_New", lane.count) if ready else ("PyLong_FromLong", outcome)
        )
        for rank in k.range(0, (result.value != 0).select(lane.count, 0)) if ready else ():
            text = k.call("PyBytes_FromStringAndSize", lane.block(rank), lane.header(rank)[NBYTES])
            k.leave_if(text == 0)
            k.call("PyList_SetItem", result.value, rank, text)
    return result.value


class Board:
    """Its methods take its channel as an argument, since a reference would keep that alive."""

    def __init__(self, lane: Lane) -> None:
        self.lane, node = lane, lane.node
        # This rank's number among those of the board, and how many they are.
        self.index, self.size = 0, 1
        if node is not None and lane.number is not None and len(node.ranks) > 1:
            self.index, self.size = node.own, len(node.ranks)
            lane.connect(node.ranks)

    @lazy
    def _advance(self) -> Callable[[bytes], Any]:
        self._sources = array.array("q", bytes(8 * self.size))
        self.lane.words[_SOURCES] = self._sources.buffer_info()[0]
        return builtin(advance, self.lane.state)

    @lazy
    def _trade(self) -> Callable[[bytes], Any]:
        return builtin(trade_texts, self.lane.state)

    def trade(self, channel: Channel, signature: bytes, text: bytes) -> list[bytes] | None:
        """All members' bytes, or None if their 8-byte signatures differ."""
        self.lane.reserve(len(text))
        outcome = channel.finish_step(
            self.lane, self._trade, signature, self._trade(signature + text)
        )
        return outcome if isinstance(outcome, list) else None

    def reduction(self, channel: Channel, signature: int, nbytes: int, combiner: int) -> Collective:
        return self._prepared(channel, nbytes, (signature, nbytes, combiner))

    def gathering(self, channel: Channel, signature: int, counts: Sequence[int]) -> Collective:
        """Prepare a gather of `counts[n]` bytes from each member n.

        A member that does not want the result passes 0 as its address.
        """
        parts = (
            n for part in zip(counts, accumulate(counts, initial=0), strict=False) for n in part
        )
        return self._prepared(channel, counts[self.index], (signature, max(counts), 0, *parts))

    def _prepared(self, channel: Channel, own: int, call: Sequence[int]) -> Collective:
        if self.size == 1:
            return partial(_alone, call[_SIGNATURE] != 0, own)
        self.lane.reserve(min(own, _SLAB_BYTES))
        words, step, lane = array.array("q", call), self._advance, self.lane
        name = struct.pack("q", words.buffer_info()[0])

        def run(addresses: bytes, keep: object = words) -> bool:
            outcome: int = step(name + addresses)
            if outcome != READY:
                outcome = channel.finish_step(lane, step, name, outcome)
            return outcome == READY

        return run


def _alone(valid: bool, nbytes: int, addresses: bytes) -> bool:
    source, result = ADDRESSES.unpack(addresses)
    if result:
        ctypes.memmove(result, source, nbytes)
    return valid
