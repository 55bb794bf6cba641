"""One exchange between the ranks of a node, as one call of compiled code.

A rank's block starts with a directory, which has an entry for each rank of the node: where its
payload lies, and how long it is. Payloads follow, unless an entry names another way.
"""

import array
import struct
from collections.abc import Sequence
from itertools import accumulate

from ..kernel import BYTES_SENT, EXCHANGES, Int, Kernel, Value, count, i64
from ..packing import run_alone
from .lanes import COUNTERS, DIFFERING, FREE, OWN, READY, SIGNATURE, TracedLane

# How a payload travels: in the sender's block, in its GPU's memory, behind its header in a message,
# in a second message from the host or from a GPU, or by NCCL. FAILED means that there is none.
SHARED, IPC, INLINE, FOLLOWS, GPU_AWARE, NCCL, FAILED = range(7)
# A directory entry. PROMPT says whether the sender's call blocks until the exchange is over. CARD
# and SERIAL identify its block of GPU memory.
OFFSET, NBYTES, WAY, PROMPT, CARD, SERIAL, ENTRY_WORDS = range(7)
# What a call is to do.
START, WAIT, _UNPACK = 1, 2, 4
STEPS = [struct.pack("q", steps) for steps in range(8)]
# To start an exchange, to finish it, and to do both.
STEPS_OF_A_CALL = STEPS[START], STEPS[WAIT | _UNPACK], STEPS[START | WAIT | _UNPACK]
# The lane's words: the address of the table of arrivals, a buffer for what stays on this rank, a
# salt that is XORed into each signature, and the size of a directory.
ARRIVED, LOCAL, SALT, DIRECTORY = range(FREE, FREE + 4)
# What has arrived from a peer: an entry, the address of its block, and its signature.
BLOCK, THEIR_SIGNATURE, ARRIVED_WORDS = range(ENTRY_WORDS, ENTRY_WORDS + 3)
MOST_SLOTS = 4096
_SIGNATURE, _ROOM, _COUNTED, _SENT, _CONSTANTS, _PACK, _UNPACKS, _PROGRAMS = range(8)
_ALIGNMENT = 64


def directory_bytes(members: int) -> int:
    """A directory is too long to fit beside a lane's header, so it always lies in the block."""
    return 8 * ENTRY_WORDS * members + 127 & -_ALIGNMENT


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """The offset of each payload behind the directory, and lastly the total size."""
    return [*accumulate([size + _ALIGNMENT - 1 & -_ALIGNMENT for size in sizes], initial=0)]


class ExchangeCall:
    """The words that describe an exchange to `advance`.

    For each peer, `entries` has a directory entry and then the number of bytes expected from it.
    The programs' slots are the fields, the peers' payloads, the local buffer and the constants.
    """

    def __init__(
        self,
        signature: int,
        entries: Sequence[int],
        room: int,
        sent: int | None,
        programs: Sequence[int] = (0,),
        constants: int = 0,
    ) -> None:
        own = (signature, room, sent is not None, sent or 0, constants, programs[0])
        self._words = array.array("q", (*own, len(programs) - 1, *programs[1:], *entries))
        self.name, self.room = struct.pack("q", self._words.buffer_info()[0]), room


def advance(k: Kernel, bound: Int, argument: Int) -> Value:
    """Run some steps of an exchange, and return the outcome.

    The argument holds the steps, an `ExchangeCall.name`, and the fields' addresses.

    DIFFERING means that nothing was written, and that Python must look at the entries.
    """
    lane, words = TracedLane(k, bound), k.pointer(k.call("PyBytes_AsString", argument), i64)
    state, steps, call = lane.state, words[0], k.pointer(words[1], i64)
    fields, slots = k.call("PyBytes_Size", argument) // 8 - 2, k.stack(i64, MOST_SLOTS)
    signature, payloads = call[_SIGNATURE] ^ state[SALT], slots + fields
    entries = call + (_PROGRAMS + call[_UNPACKS])
    k.call("memcpy", slots, words + 2, 8 * fields)
    payloads[lane.count], payloads[lane.count + 1] = state[LOCAL], call[_CONSTANTS]

    def run(program: Value) -> None:
        with k.when(program != 0):
            run_alone(k, k.pointer(program, i64), slots[0], (slots + 1).address)

    with k.when(steps & START != 0):
        directory = state[DIRECTORY]
        own_block = k.variable(0)
        with k.when(lane.count > 0):
            own_block.value = lane.next_block(directory + call[_ROOM]).address
        for n in k.range(0, lane.count):
            own = entries + n * (ENTRY_WORDS + 1)
            entry = k.pointer(own_block.value, i64) + lane.peers[n] * ENTRY_WORDS
            payloads[n] = own_block.value + directory + own[OFFSET]
            for word in range(ENTRY_WORDS):
                value = own[word] | (steps & WAIT != 0).to(i64) if word == PROMPT else own[word]
                # Skipping an unchanged word leaves the cache line valid in its readers' caches.
                with k.when(entry[word] != value):
                    entry[word] = value
        run(call[_PACK])
        lane.post(signature, directory + call[_ROOM])
        count(k, state[COUNTERS], EXCHANGES, call[_COUNTED])
        count(k, state[COUNTERS], BYTES_SENT, call[_SENT])
    outcome = k.variable(READY)
    with k.when(steps & WAIT != 0):
        outcome.value = lane.wait(signature)
        for n in k.range(
            0, ((outcome.value == READY) | (outcome.value == DIFFERING)).select(lane.count, 0)
        ):
            block, arrived = (
                lane.block(lane.peers[n]),
                k.pointer(state[ARRIVED], i64) + n * ARRIVED_WORDS,
            )
            entry = block.of(i64) + state[OWN] * ENTRY_WORDS
            for word in range(ENTRY_WORDS):
                arrived[word] = entry[word]
            arrived[BLOCK] = block.address + state[DIRECTORY]
            arrived[THEIR_SIGNATURE] = lane.header(lane.peers[n])[SIGNATURE]
            payloads[n] = arrived[BLOCK] + entry[OFFSET]
            expected = entries[n * (ENTRY_WORDS + 1) + ENTRY_WORDS]
            with k.when((entry[WAY] != SHARED) | (entry[NBYTES] != expected)):
                outcome.value = DIFFERING
    with k.when((steps & _UNPACK != 0) & (outcome.value == READY)):
        for n in k.range(0, call[_UNPACKS]):
            run(call[_PROGRAMS + n])
    return k.call("PyLong_FromLong", outcome.value)
