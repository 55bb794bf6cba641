"""Commands from rank 0 to all others, down a tree. Waiting for one has no timeout."""

import os
import struct
from time import monotonic, sleep

from ..memory import view_of
from .groups import Group
from .tallies import BOARD, FAREWELL, PAYLOAD
from .waiting import ended_error

_BRANCHES = 4
# A command's length comes first. MPI libraries send this much without waiting for the receiver.
_LENGTH, _EAGER_BYTES = struct.Struct("=Q"), 3584
# An idle rank spins for a moment. Then it sleeps, each time for a fraction of its wait so far.
_SPIN_SECONDS, _NAP_SHARE, _LONGEST_NAP = 2e-3, 1 / 16, 0.02


class Commands:
    """One rank's place in the tree. An empty command ends the sequence."""

    def __init__(self, group: Group) -> None:
        self._group, self._parent = group, (group.rank - 1) // _BRANCHES
        self._children = range(group.size)[_BRANCHES * group.rank + 1 :][:_BRANCHES]
        self._inbox = bytearray(_EAGER_BYTES)
        if group.rank:
            self._expect()

    def _expect(self) -> None:
        group = self._group
        assert group.wire is not None
        self._request = group.wire.receive(self._inbox, self._parent, group.tag + FAREWELL)

    def send(self, text: bytes) -> None:
        """Pass a command to this rank's children, without waiting for them to carry it out."""
        if not self._children:
            return
        group, whole = self._group, _LENGTH.pack(len(text)) + text
        parts = [(bytearray(whole[:_EAGER_BYTES]), FAREWELL)]
        if len(whole) > _EAGER_BYTES:
            parts.append((view_of(bytearray(whole[_EAGER_BYTES:])), PAYLOAD))  # type: ignore[arg-type]
        with group:
            requests = [
                group.post(part, n, tag, True) for n in self._children for part, tag in parts
            ]
            group.wait(requests, [child for child in self._children for _ in parts])

    def receive(self) -> bytes:
        group = self._group
        self._idle()
        (length,) = _LENGTH.unpack_from(self._inbox)
        text = bytes(self._inbox[_LENGTH.size : _LENGTH.size + length])
        if len(text) < length:
            rest = bytearray(length - len(text))
            group.wait([group.post(view_of(rest), self._parent, PAYLOAD, False)], [self._parent])
            text += rest
        if text:
            self._expect()
        self.send(text)
        return text

    def _idle(self) -> None:
        group, parent, start, looked = self._group, self._parent, monotonic(), 0
        assert group.wire is not None
        while not group.wire.finished([self._request]):
            if (waited := monotonic() - start) < _SPIN_SECONDS:
                os.sched_yield()
                continue
            sleep(min(waited * _NAP_SHARE, _LONGEST_NAP))
            if int(waited) > looked:
                looked = int(waited)
                group.check()
                killed = parent in group.wire.near and group.lane(BOARD).is_dead(parent)
                if killed or parent in group.wire.ended_ranks:
                    raise ended_error(group.rank, [parent])
