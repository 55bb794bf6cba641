"""Payloads in the sender's memory, which a receiver on the same node has mapped.

There are two halves, used in turn. A half is written again only after the receiver's next header
has come, which it sends once it has finished reading. Memory is used once the receiver has
answered its offer.
"""

import weakref
from collections.abc import Callable

import numpy as np

from ...memory import DeviceError, Gpu, SharedBytes, View, bytes_in, view_of
from .. import orphan_requests
from ..tallies import ANSWER
from ..wires import this_node
from .interface import Header, Offer, Outbox, Peer, Transport

NEVER, MAPPED, NO_GPU_YET = range(3)
_PAGE = 4096
# Until it is answered, each offer holds a file open.
_MOST_UNANSWERED = 128


class Offered:
    def __init__(self, memory: SharedBytes, replaced: SharedBytes | None) -> None:
        # The peer may be reading the replaced memory until it answers.
        self.memory, self.replaced = memory, replaced
        self.answer, self.answered = np.zeros(1, np.uint8), False

    def hear(self) -> None:
        self.memory.close()
        self.answered = True
        _unanswered.discard(self)


_unanswered: weakref.WeakSet[Offered] = weakref.WeakSet()


class SharedMemory(Transport):
    name, reason = "shared", "it is on this node, and has mapped the memory"

    def __init__(self, peer: Peer) -> None:
        super().__init__(peer)
        self._mine: SharedBytes | None = None
        self._theirs: SharedBytes | None = None
        self._offered: Offered | None = None
        self._answer = MAPPED

    @property
    def refusal(self) -> str:
        peer = self.peer
        if peer.wire.nodes.get(peer.rank, this_node()) != this_node():
            return "it is on another node"
        if self._answer == NO_GPU_YET and not peer.has_gpu:
            return "its values are on the host"
        return "it cannot map this memory, or uses another GPU" * (self._answer == NEVER)

    def outbox(self, nbytes: int, gpu: Gpu | None, parity: int) -> Outbox | None:
        if self._offered is not None and self._offered.answered:
            offered, self._offered = self._offered, None
            self._answer = int(offered.answer[0])
            self._mine = offered.memory if self._answer == MAPPED else None
        mine = self._mine
        if mine is None or mine.view.gpu is not gpu or 2 * nbytes > mine.size:
            return None
        place = parity * mine.size // 2
        return Outbox(bytes_in(mine.view, place, nbytes), place)

    def offer(self, nbytes: int, gpu: Gpu | None) -> Offer | None:
        peer = self.peer
        if (
            self._offered
            or peer.rank not in peer.wire.nodes
            or len(_unanswered) >= _MOST_UNANSWERED
        ):
            return None
        try:
            offered = Offered(SharedBytes.create(2 * -(-nbytes // _PAGE) * _PAGE, gpu), self._mine)
        except (OSError, DeviceError):
            self._answer = NEVER
            return None
        _unanswered.add(offered)
        return Offer(offered.memory.handle, lambda: self._await(offered))

    def _await(self, offered: Offered) -> None:
        peer, self._offered, self._mine = self.peer, offered, None
        request = peer.wire.receive(view_of(offered.answer), peer.rank, self._answer_tag)
        orphan_requests.adopt(peer.wire, request, offered, receiving=True, then=offered.hear)
        peer.changes += 1

    @property
    def _answer_tag(self) -> int:
        return self.peer.group.tag + ANSWER

    def accept(self, handle: bytes) -> None:
        peer = self.peer
        self._unmap()
        try:
            answer = self._map(handle)
        except (OSError, DeviceError):
            answer = NEVER
        note = view_of(np.array([answer], np.uint8))
        orphan_requests.adopt(peer.wire, peer.wire.send(note, peer.rank, self._answer_tag), note)

    def _map(self, handle: bytes) -> int:
        self._theirs = SharedBytes.open(handle, None, False)
        return MAPPED

    def _unmap(self) -> None:
        if self._theirs is not None:
            self._theirs.close()
            self._theirs = None
            self.peer.changes += 1

    def inbox(self, header: Header, gpu: Gpu | None) -> View:
        assert self._theirs is not None
        return bytes_in(self._theirs.view, header.place, header.nbytes)

    def close(self) -> Callable[[], bool]:
        self._unmap()
        if self._offered is not None:
            # The peer still has its mapping, or can do without.
            self._offered.memory.close()
            _unanswered.discard(self._offered)
        self._mine = self._offered = None
        return super().close()
