"""A lane: steps between some ranks of a node, in shared memory and in compiled code.

In each step a rank fills a block, writes a header that points to it, and waits for its peers'
headers. Blocks and headers are double-buffered. One is reused only after the step in between, which
no peer enters before it has finished reading. A header's stamp is atomic, and is written last and
read first, so this holds under any processor's memory ordering.
"""

import array
import ctypes
import os
from collections.abc import Sequence
from functools import partial

from ..kernel import COUNTERS_ADDRESS, Kernel, Pointer, State, Value, i32, i64
from .nodes import LANE_BYTES, Node

# A header. A short payload follows it in the same two cache lines. Behind the two headers lies a
# word that any rank sets when it gives the group up.
_STAMP, SIGNATURE, _PLACE, NBYTES, _HEADER_WORDS = range(5)
_HEADER_BYTES, _SHORT_BYTES = 128, 96
# A rank's private state for a lane. The words from FREE on belong to the code that uses the lane.
STEP, _FIRST_STAMP, _OFFSET, _BLOCK, _HALF, _WINDOWS, OWN, PEERS, COUNT = range(9)
_GROUP_STEPS, _PERIOD, _UNMAPPED, COUNTERS, FREE = range(9, 14)
_ZEROS = array.array("q", [0] * (FREE + 6))
READY, WAITING, DIFFERING = range(3)
# A wait calls sched_yield every _SPINS spins, or on a crowded node after each one. After _YIELDS of
# those calls it returns to Python.
_SPINS, _YIELDS = 4096, 16
# Multiples of this lie far apart, so a group never matches a stamp that an earlier group left.
_GOLDEN = 0x9E3779B97F4A7C15


class Lane:
    """With no `number` or no `peers`, it only counts steps."""

    def __init__(self, node: Node | None, number: int | None, group: int, tag: int) -> None:
        self.node, self.number = node, number
        self.words = words = _ZEROS[:]
        words[COUNTERS] = COUNTERS_ADDRESS
        self.tag, self.peers = tag, list[int]()
        # The most bytes that a step may have.
        self.room = _SHORT_BYTES
        self._members = array.array("q")
        self.state = State(words.buffer_info()[0])
        self.state.keep = (words, node, self._members)
        if node is not None and number is not None:
            first = ((group + 4096) * _GOLDEN + (1 << 63)) % (1 << 64) - (1 << 63)
            words[_FIRST_STAMP], words[_OFFSET], words[OWN] = first, number * LANE_BYTES, node.own
            words[_WINDOWS], words[_PERIOD] = (
                node.windows.buffer_info()[0],
                1 if node.crowded else _SPINS,
            )

    def connect(self, peers: Sequence[int]) -> None:
        """Set the peers. They must be on this node, and each must name this rank too."""
        if peers and self.node is not None:
            self.peers = list(peers)
            self._members.extend(map(self.node.members.__getitem__, peers))
            self.words[PEERS], self.words[COUNT] = self._members.buffer_info()

    def reserve(self, nbytes: int) -> None:
        """Make room for a step. A peer may still be reading the old block, so that stays."""
        if nbytes > self.room:
            assert self.node is not None
            assert self.number is not None
            start, size = self.node.take_block(2 * max(nbytes + 63 & -64, self.room * 3 // 2))
            self.node.when_free[self.number].append(
                partial(Node.free_block, start=start, size=size)
            )
            self.words[_BLOCK], self.words[_HALF], self.room = start, size // 2, size // 2

    def next_block(self) -> int:
        """The address for the next step's bytes, unless they fit beside the header."""
        words, node = self.words, self.node
        assert node is not None
        return node.windows[2 * node.own] + words[_BLOCK] + (~words[STEP] & 1) * words[_HALF]

    def _word(self, member: int, offset: int) -> ctypes.c_int64:
        assert self.node is not None
        return ctypes.c_int64.from_address(
            self.node.windows[2 * member] + self.words[_OFFSET] + offset
        )

    def map_more(self) -> None:
        """A peer's block may lie beyond what this rank has mapped of its file."""
        if (member := self.words[_UNMAPPED] - 1) >= 0 and self.node is not None:
            self.words[_UNMAPPED] = 0
            self.node.map_up_to(member, 2 * self.node.files[member].size)

    def late(self) -> list[int]:
        step = self.words[STEP]
        stamp = ctypes.c_int64(self.words[_FIRST_STAMP] + step).value
        stamps = (self._word(member, (step & 1) * _HEADER_BYTES).value for member in self._members)
        return [rank for rank, theirs in zip(self.peers, stamps, strict=True) if theirs != stamp]

    def is_dead(self, rank: int) -> bool:
        """Whether the rank's process is gone. One that was killed has sent no notice."""
        return self.node is not None and not os.path.exists(f"/proc/{self.node.pids[rank]}/exe")

    def note_group_steps(self, steps: int) -> None:
        self.words[_GROUP_STEPS] = steps

    def give_up(self, steps: int) -> None:
        """Mark the lane on all ranks, so that its waits fail once `steps` group steps are done."""
        for member in range(len(self.node.files)) if self.node and self.number is not None else ():
            word = self._word(member, 2 * _HEADER_BYTES)
            word.value = min(word.value or steps + 1, steps + 1)


class TracedLane:
    """A lane as seen from a kernel, whose first argument holds the lane's `state`."""

    def __init__(self, k: Kernel, bound: Value) -> None:
        self.k, self.state = k, k.pointer(k.call("PyLong_AsVoidPtr", bound), i64)
        self.count, self.peers = self.state[COUNT], k.pointer(self.state[PEERS], i64)

    def _window(self, member: Value) -> Pointer:
        return self.k.pointer(self.state[_WINDOWS], i64) + 2 * member

    def header(self, member: Value, ahead: int = 0) -> Pointer:
        offset = self.state[_OFFSET] + ((self.state[STEP] + ahead) & 1) * _HEADER_BYTES
        return self.k.pointer(self._window(member)[0] + offset, i64)

    def block(self, member: Value) -> Pointer:
        """What a member has posted in this step."""
        return self.k.pointer(self._window(member)[0] + self.header(member)[_PLACE])

    def next_block(self, nbytes: Value) -> Pointer:
        state, own = self.state, self.state[OWN]
        short = (self.header(own, 1) + _HEADER_WORDS).address
        long = self._window(own)[0] + state[_BLOCK] + (~state[STEP] & 1) * state[_HALF]
        return self.k.pointer((nbytes <= _SHORT_BYTES).select(short, long))

    def post(self, signature: Value, nbytes: Value) -> None:
        """Publish what has been written to `next_block(nbytes)`."""
        state = self.state
        with self.k.when(self.count > 0):
            header = self.header(state[OWN], 1)
            header[_PLACE] = self.next_block(nbytes).address - self._window(state[OWN])[0]
            header[SIGNATURE], header[NBYTES] = signature, nbytes
            (header + _STAMP).atomic_swap(state[_FIRST_STAMP] + state[STEP] + 1)
        state[STEP] += 1

    def wait(self, signature: Value) -> Value:
        """READY or DIFFERING once all peers have posted, or else WAITING after a short spin.

        The signature 0 always gives DIFFERING.
        """
        k, state = self.k, self.state
        done, alike = k.variable(0), k.variable(signature != 0)
        spins = k.variable(state[_PERIOD] * _YIELDS)
        for n in k.range(0, self.count):
            self.header(self.peers[n]).prefetch()
        with k.loop() as loop:
            loop.leave_if((done.value == self.count) | (spins.value == 0))
            header = self.header(member := self.peers[done.value])
            for posted in k.cases(
                (header + _STAMP).atomic_load() == state[_FIRST_STAMP] + state[STEP]
            ):
                if posted:
                    mapped = (
                        header[_PLACE] + header[NBYTES] <= (self._window(member) + 1).atomic_load()
                    )
                    alike.value &= header[SIGNATURE] == signature
                    self.block(member).prefetch()
                    done.value += mapped.to(i64)
                    with k.when(~mapped):
                        state[_UNMAPPED], spins.value = member + 1, 0
                else:
                    spins.value -= 1
                    with k.when(spins.value & state[_PERIOD] - 1 == 0):
                        k.call("sched_yield", result=i32)
        sound = k.variable(done.value == self.count)
        with k.when(self.count > 0):
            place = self._window(state[OWN])[0] + state[_OFFSET] + 2 * _HEADER_BYTES
            fault = k.pointer(place, i64).atomic_load()
            sound.value &= (fault == 0) | (fault > state[_GROUP_STEPS] + 1)
        return sound.value.select(alike.value.select(k.constant(READY), DIFFERING), WAITING)
