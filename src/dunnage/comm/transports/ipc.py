"""CUDA IPC for a stream: payloads in GPU memory that two ranks of a node have both mapped."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from ...memory import DeviceError, Flag, Gpu, SharedBytes, View, bytes_in
from .. import orphan_requests
from ..groups import Group
from ..tallies import FAREWELL
from .interface import CAPTURED, SPOILT, TURNS, Awaited, Queued, StreamTransport

# A peer's flags: whether each turn's inbox is full, and whether its own captured one is empty.
_EMPTY, _FLAG_BYTES, _PEER_BYTES = TURNS, 32, 256


class StreamIpc(StreamTransport):
    """A rank packs into its peers' memory and sets their flags. Its stream waits for its own.

    Flags take constant values, and their reader resets them, so that a graph can be replayed. Even
    and odd runs need no further handshake, since a peer fills one inbox only after it has emptied
    the other. A graph has only one inbox, and so waits until that is empty.
    """

    name = "ipc"

    def __init__(
        self,
        group: Group,
        gpu: Gpu,
        sent: Mapping[int, int],
        received: Mapping[int, int],
    ) -> None:
        """Collective among the peers. It serves a peer if both can map each other's memory."""
        assert group.wire is not None
        self._gpu, self._spoilt = gpu, False
        near = [peer for peer in sent if peer in group.wire.near]
        self._group, self._near = group, near
        rooms = [-(-received[peer] // _PEER_BYTES) * _PEER_BYTES for peer in near]
        *starts, size = accumulate(
            (TURNS * room for room in rooms), initial=_PEER_BYTES * len(near)
        )
        self._initial = np.zeros((len(near), _PEER_BYTES // _FLAG_BYTES, _FLAG_BYTES // 4), "u4")
        self._initial[:, _EMPTY, 0] = 1
        self._memory = self._create(size) if near else None
        handle = self._memory and self._memory.handle
        places = {
            peer: (n * _PEER_BYTES, start, room)
            for n, (peer, start, room) in enumerate(zip(near, starts, rooms, strict=True))
        }
        theirs = group.swap(b"offer", {peer: (handle, places[peer]) for peer in near}, near)
        self._theirs = {
            peer: memory
            for peer, (other, _) in zip(near, theirs, strict=True)
            if handle and other and (memory := self._open(other))
        }
        answers = group.swap(b"answer", {peer: peer in self._theirs for peer in near}, near)
        self.outboxes, self.inboxes = {}, {}
        # The addresses of each peer's flags: here, and there.
        self._flags: dict[int, tuple[int, int]] = {}
        for peer, (_, place), mapped in zip(near, theirs, answers, strict=True):
            if mapped and peer in self._theirs and self._memory:
                here, self.inboxes[peer] = _parts(self._memory, places[peer], received[peer])
                there, self.outboxes[peer] = _parts(self._theirs[peer], place, sent[peer])
                self._flags[peer] = (here, there)
        if self._memory:
            self._memory.close()

    def _create(self, size: int) -> SharedBytes | None:
        try:
            memory = SharedBytes.create(size, self._gpu)
        except (OSError, DeviceError):
            return None
        self._gpu.upload(memory.view.address, self._initial.ctypes.data, self._initial.nbytes)
        return memory

    def _open(self, handle: bytes) -> SharedBytes | None:
        try:
            return SharedBytes.open(handle, self._gpu)
        except (OSError, DeviceError):
            return None

    def _take(self, flag: int) -> Queued:
        work: Queued = []
        for peer, (here, _) in self._flags.items():
            address = here + flag * _FLAG_BYTES
            work += [Awaited([peer], Flag(address, 1, awaited=True)), Flag(address, 0)]
        return work

    def _give(self, flag: int) -> Queued:
        return [Flag(there + flag * _FLAG_BYTES, 1) for _, there in self._flags.values()]

    def before_packing(self, turn: int) -> Queued:
        return self._take(_EMPTY) if turn == CAPTURED else []

    def after_packing(self, turn: int) -> Queued:
        return self._give(turn)

    def before_unpacking(self, turn: int) -> Queued:
        return self._take(turn)

    def after_unpacking(self, turn: int) -> Queued:
        return self._give(_EMPTY) if turn == CAPTURED else []

    def release(self) -> None:
        for boxes in () if self._spoilt else self.inboxes.values():
            junk = np.full(boxes[0].shape[0], SPOILT, np.uint8)
            for box in boxes if junk.size else ():
                self._gpu.upload(box.address, junk.ctypes.data, junk.size)
        self._spoilt = True
        if self._memory:
            ones = np.ones_like(self._initial)
            self._gpu.upload(self._memory.view.address, ones.ctypes.data, ones.nbytes)

    def close(self) -> None:
        group, near, self._near = self._group, self._near, []
        if group.wire is None or group.fault is not None:
            return
        while self._theirs:
            self._theirs.popitem()[1].close()
        for peer in near:
            wire, tag = group.wire, group.tag + FAREWELL
            orphan_requests.adopt(wire, wire.send(note := bytearray(1), peer, tag), note)
            request = wire.receive(note := bytearray(1), peer, tag)
            orphan_requests.adopt(wire, request, (note, self), receiving=True)


def _parts(memory: SharedBytes, place: tuple[int, int, int], nbytes: int) -> tuple[int, list[View]]:
    flags, start, room = place
    boxes = [bytes_in(memory.view, start + turn * room, nbytes) for turn in range(TURNS)]
    return memory.view.address + flags, boxes
