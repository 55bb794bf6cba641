"""A group's collectives: on a board within each node, and in messages between the nodes.

Every call starts with one round of fixed size, which carries its signature and any short payload.
So ranks with different arguments find that out, and stay in step.
"""

from collections.abc import Sequence

import numpy as np

from ..boards import ADDRESSES, Collective
from ..groups import Group
from ..logs import log
from . import messages
from .messages import Bytes, bytes_at

# No call has this signature, so a rank that passes it makes the first round fail on all ranks.
DIFFERING = 0
# The signature of a call's later steps, once its first round has shown that all ranks agree.
_AGREED = 1
# Between nodes, a payload up to this size travels with the signature.
_SHORT_BYTES = 768


class Team:
    """Making one is collective, as are all its calls."""

    def __init__(self, group: Group) -> None:
        self._group, self._board = group, group.board
        self._leaders = [n for n, index in enumerate(group.gather(self._board.index)) if not index]
        self._one_node = len(self._leaders) == 1
        self._verdict = np.zeros(8 + _SHORT_BYTES, np.uint8)
        self._tell_verdict = self._from_leader(len(self._verdict))
        if group.size > 1:
            log.info(
                "rank %d: collectives use shared memory among %d rank(s), and messages between %d "
                "such group(s)",
                *(group.rank, self._board.size, len(self._leaders)),
            )

    def _from_leader(self, nbytes: int) -> Collective:
        return self._board.gathering(self._group, _AGREED, [nbytes] + [0] * (self._board.size - 1))

    def reduction(self, signature: int, nbytes: int, combiner: int) -> Collective:
        """Prepare a sum. This is not collective. The result may be the values' own memory."""
        board, group = self._board, self._group
        whole = board.reduction(group, signature, nbytes, combiner)
        if self._one_node:
            return whole
        short = nbytes <= _SHORT_BYTES
        first = whole if short else board.reduction(group, signature, 0, combiner)
        spread = None if short else self._from_leader(nbytes)

        def run(addresses: bytes) -> bool:
            address = ADDRESSES.unpack(addresses)[1]
            result = bytes_at(address, nbytes)
            own = signature if first(addresses) else DIFFERING
            if not self._first_round(own, result[: nbytes * short], combiner):
                return False
            if spread is not None:
                whole(addresses)
                if not board.index:
                    messages.reduce(group, self._leaders, result, combiner)
                spread(ADDRESSES.pack(address, address * (board.index > 0)))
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
        self._tell_verdict(ADDRESSES.pack(address, address))
        if verdict[0]:
            values[:] = verdict[8 : 8 + len(values)]
        return bool(verdict[0])

    def gathering(self, signature: int, counts: Sequence[int]) -> Collective | None:
        """Prepare a gather that is its own first round, or return None if it would span nodes."""
        return self._board.gathering(self._group, signature, counts) if self._one_node else None

    def gather(
        self, own: Bytes, whole: Bytes | None, counts: Sequence[int], root: int | None
    ) -> None:
        """After a first round: join the ranks' bytes in `whole`, which only the root need have."""
        if not self._one_node:
            return messages.gather(self._group, own, whole, counts, root)
        addresses = ADDRESSES.pack(own.ctypes.data, 0 if whole is None else whole.ctypes.data)
        self._board.gathering(self._group, _AGREED, counts)(addresses)
        return None
