"""A group's collectives: on a board within each node, and in messages between the nodes.

Every call starts with one round of fixed size, which carries its signature and any short payload.
So ranks that differ find out, and stay in step, whatever their arguments are.
"""

import os
import pickle
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ...memory import SharedBytes, view_of
from ..groups import Group
from ..logs import log
from ..wires import this_node
from . import messages
from .boards import Board, board_bytes
from .messages import Bytes, bytes_at

# Takes the addresses of the values and of the result. False means that the signatures differ.
Reduction = Callable[[bytes], bool]

ADDRESSES = struct.Struct("2q")
# No call has this signature, so with it all ranks find that they differ.
DIFFERING = 0
# That of the later steps of a call whose first round has shown that all ranks agree.
_AGREED = 1
# The payload that travels with the signature between nodes, and the room for a rank's object.
_SHORT_BYTES, _OBJECT_BYTES = 768, 512


def _board_of(group: Group, shares_memory: bool) -> tuple[Board, list[int]]:
    """This rank's board, and the first rank of each board. Collective."""
    places = group.gather((this_node() if shares_memory else -1 - group.rank, os.getpid()))
    members = {n: pid for n, (node, pid) in enumerate(places) if node == places[group.rank][0]}
    first, memory = min(members), None
    if group.rank == first and len(members) > 1:
        with suppress(OSError):
            memory = SharedBytes.create(board_bytes(len(members)), None)
    handle = group.gather(memory and memory.handle)[first]
    if handle and group.rank != first:
        with suppress(OSError):
            memory = SharedBytes.open(handle, None, False)
    firsts = group.gather(first if memory else group.rank)
    if memory:
        memory.close()
    members = {n: pid for n, pid in members.items() if firsts[n] == firsts[group.rank]}
    view = memory.view if memory else view_of(np.zeros(board_bytes(1), np.uint8))
    return Board(group, members, view), sorted(set(firsts))


class Team:
    """Making one is collective, as are all its calls."""

    def __init__(self, group: Group, shares_memory: bool) -> None:
        self._group = group
        self._board, self._leaders = _board_of(group, shares_memory)
        self._one_node = len(self._leaders) == 1
        self._verdict = np.zeros(8 + _SHORT_BYTES, np.uint8)
        self._tell_verdict = self._from_leader(len(self._verdict))
        self._all_objects = self._board.gathering(_AGREED, [_OBJECT_BYTES] * self._board.size)
        if group.size > 1:
            log.info(
                "rank %d: collectives use shared memory among %d rank(s), and messages between %d "
                "such group(s)",
                *(group.rank, self._board.size, len(self._leaders)),
            )

    def _from_leader(self, nbytes: int) -> Any:
        return self._board.gathering(_AGREED, [nbytes] + [0] * (self._board.size - 1))

    def reduction(self, signature: int, nbytes: int, combiner: int) -> Reduction:
        """Prepare a sum. This is not collective. The result may be the values' own memory."""
        board = self._board
        whole = board.reduction(signature, nbytes, combiner)
        if self._one_node:
            return partial(board.run, whole)
        short = nbytes <= _SHORT_BYTES
        first = whole if short else board.reduction(signature, 0, combiner)
        spread = None if short else self._from_leader(nbytes)

        def run(addresses: bytes) -> bool:
            address = ADDRESSES.unpack(addresses)[1]
            result = bytes_at(address, nbytes)
            own = signature if board.run(first, addresses) else DIFFERING
            if not self._first_round(own, result[: nbytes * short], combiner):
                return False
            if spread is not None:
                board.run(whole, addresses)
                if not board.index:
                    messages.reduce(self._group, self._leaders, result, combiner)
                board.run(spread, ADDRESSES.pack(address, address * (board.index > 0)))
            return True

        return run

    def _first_round(self, signature: int, values: Bytes, combiner: int) -> bool:
        def combined(first: tuple[int, bytes], second: tuple[int, bytes]) -> tuple[int, bytes]:
            if first[0] != second[0] or first[0] == DIFFERING:
                return DIFFERING, b""
            total, other = (np.frombuffer(bytearray(text), np.uint8) for _, text in (first, second))
            messages.combine_into(combiner, total, total, other)
            return first[0], total.tobytes()

        verdict, address = self._verdict, self._verdict.ctypes.data
        if not self._board.index:
            own = (signature, values.tobytes())
            signature, text = self._group.reduce_among(self._leaders, own, combined, b"collective")
            verdict[0], verdict.data[8 : 8 + len(text)] = signature != DIFFERING, text
        self._board.run(self._tell_verdict, ADDRESSES.pack(address, address))
        if verdict[0]:
            values[:] = verdict[8 : 8 + len(values)]
        return bool(verdict[0])

    def gather(
        self, own: Bytes, whole: Bytes | None, counts: Sequence[int], root: int | None
    ) -> None:
        """After a first round: join the ranks' bytes in `whole`, which only the root need have."""
        if not self._one_node:
            return messages.gather(self._group, own, whole, counts, root)
        addresses = ADDRESSES.pack(own.ctypes.data, 0 if whole is None else whole.ctypes.data)
        self._board.run(self._board.gathering(_AGREED, counts), addresses)
        return None

    def objects(self, own: object) -> list[Any]:
        """After a first round: every rank's small object."""
        if self._one_node:
            text = pickle.dumps(own, pickle.HIGHEST_PROTOCOL)
            texts = np.zeros((self._group.size, _OBJECT_BYTES), np.uint8)
            if len(text) <= _OBJECT_BYTES:
                texts[0].data[: len(text)] = text
            self._board.run(self._all_objects, ADDRESSES.pack(*[texts.ctypes.data] * 2))
            if texts[:, 0].all():
                return list(map(pickle.loads, texts))  # type: ignore[arg-type]
        return self._group.gather(own)
