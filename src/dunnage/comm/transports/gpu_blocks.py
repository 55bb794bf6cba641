"""CUDA IPC for exchanges that wait on the host: blocks of GPU memory that a node's ranks map.

Each block has a card in its owner's shared memory, with its handle and each rank's answer. Payloads
for a rank go there only once it has answered that it has mapped the block.
"""

import ctypes
from collections import defaultdict
from itertools import count
from weakref import WeakKeyDictionary

from ...memory import DeviceError, Gpu, SharedBytes, View
from ..nodes import Node

UNANSWERED, MAPPED, REFUSED = range(3)
_HANDLE_BYTES = 128
# Making and mapping a block takes milliseconds, so one up to this size serves group after group.
_LEAST_BYTES, _LASTING_BYTES = 2 << 20, 64 << 20
_serials = count(1)
_idle: WeakKeyDictionary[Node, defaultdict[object, list["GpuBlock"]]] = WeakKeyDictionary()
_mapped: WeakKeyDictionary[Node, dict[tuple[int, int], SharedBytes]] = WeakKeyDictionary()


class GpuBlock:
    def __init__(self, node: Node, size: int, gpu: Gpu) -> None:
        self.memory, self.serial = SharedBytes.create(size, gpu), next(_serials)
        self.card = node.take_block(_HANDLE_BYTES + len(node.ranks))
        card = _card(node, node.own, self.card[0])
        card[:] = self.memory.handle.ljust(len(card), b"\0")
        self.answers = card[_HANDLE_BYTES:]


def _card(node: Node, member: int, start: int) -> memoryview:
    size = _HANDLE_BYTES + len(node.ranks)
    address = node.map_up_to(member, start + size) + start
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def take_block(node: Node, lane: int, nbytes: int, gpu: Gpu) -> GpuBlock:
    """It is the lane's until that is free. Raises OSError or DeviceError if there is none."""
    size = max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)
    size = size if size <= _LASTING_BYTES else -(-nbytes // _LEAST_BYTES) * _LEAST_BYTES
    with node.lock:
        idle = _idle.setdefault(node, defaultdict(list))[gpu, size]
        block = idle.pop() if idle else GpuBlock(node, size, gpu)
    node.when_free[lane].append(
        lambda node: idle.append(block) if size <= _LASTING_BYTES else node.free_block(*block.card)
    )
    return block


def mapped_block(
    node: Node, lane: int, member: int, start: int, serial: int, gpu: Gpu | None
) -> View | None:
    """A peer's block. The first time that there is a `gpu` to map it on, this answers its card."""
    with node.lock:
        mapped, card = _mapped.setdefault(node, {}), _card(node, member, start)
        if gpu is not None and card[_HANDLE_BYTES + node.own] == UNANSWERED:
            try:
                mapped[member, serial] = memory = SharedBytes.open(card.tobytes(), gpu)
                if memory.size > _LASTING_BYTES:
                    # The driver wants the owner to keep it until then.
                    node.when_left[lane].append(lambda: mapped.pop((member, serial)).close())
            except (OSError, DeviceError):
                pass
            card[_HANDLE_BYTES + node.own] = MAPPED if (member, serial) in mapped else REFUSED
        return mapped[member, serial].view if (member, serial) in mapped else None
