"""CUDA IPC for exchanges that wait on the host: blocks of GPU memory that a node's ranks map.

Each block has a card: a record in its owner's shared memory with its IPC handle and an answer from
each rank. A rank's payloads go into the block only once it has answered that it has mapped it.
"""

import ctypes
from collections import defaultdict
from itertools import count
from weakref import WeakKeyDictionary

from ...memory import DeviceError, Gpu, SharedBytes, View
from ..nodes import Node

UNANSWERED, MAPPED, REFUSED = range(3)
_HANDLE_BYTES = 128
# Making and mapping a block takes milliseconds, so small ones are "lasting": they are kept for
# later groups to reuse.
_LEAST_BYTES, _LASTING_BYTES, _ALL_LASTING_BYTES = 2 << 20, 64 << 20, 256 << 20
_serials = count(1)


class _Blocks:
    """This rank's idle blocks, by GPU and size, and its peers' blocks, by member and serial."""

    def __init__(self) -> None:
        self.idle: defaultdict[object, list[GpuBlock]] = defaultdict(list)
        self.mapped: dict[tuple[int, int], SharedBytes] = {}
        self.lasting_bytes = 0


_blocks: WeakKeyDictionary[Node, _Blocks] = WeakKeyDictionary()


class GpuBlock:
    def __init__(self, node: Node, size: int, gpu: Gpu, lasting: bool) -> None:
        # A positive serial tells the peers that the block is a lasting one.
        self.memory, self.serial = SharedBytes.create(size, gpu), next(_serials) * (2 * lasting - 1)
        self.card = node.take_block(_HANDLE_BYTES + len(node.ranks))
        card = _card(node, node.own, self.card[0])
        card[:] = self.memory.handle.ljust(len(card), b"\0")
        self.answers = card[_HANDLE_BYTES:]


def _card(node: Node, member: int, start: int) -> memoryview:
    size = _HANDLE_BYTES + len(node.ranks)
    address = node.map_up_to(member, start + size) + start
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def take_block(node: Node, lane: int, nbytes: int, gpu: Gpu) -> GpuBlock:
    """A block that the lane keeps until it is free. Raises OSError or DeviceError on failure."""
    size = max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)
    size = size if size <= _LASTING_BYTES else -(-nbytes // _LEAST_BYTES) * _LEAST_BYTES
    with node.lock:
        blocks = _blocks.setdefault(node, _Blocks())
        if idle := blocks.idle[gpu, size]:
            block = idle.pop()
        else:
            lasting = size <= min(_LASTING_BYTES, _ALL_LASTING_BYTES - blocks.lasting_bytes)
            block = GpuBlock(node, size, gpu, lasting)
            blocks.lasting_bytes += size * lasting
    node.when_free[lane].append(
        lambda node: idle.append(block) if block.serial > 0 else node.free_block(*block.card)
    )
    return block


def mapped_block(
    node: Node, lane: int, member: int, start: int, serial: int, gpu: Gpu | None
) -> View | None:
    """A peer's block, if it is mapped. The first call with a `gpu` maps it and answers its card."""
    with node.lock:
        mapped, card = _blocks.setdefault(node, _Blocks()).mapped, _card(node, member, start)
        if gpu is not None and card[_HANDLE_BYTES + node.own] == UNANSWERED:
            try:
                mapped[member, serial] = SharedBytes.open(card.tobytes(), gpu)
                if serial < 0:
                    # The driver requires that peers unmap a block before its owner frees it.
                    node.when_left[lane].append(lambda: mapped.pop((member, serial)).close())
            except (OSError, DeviceError):
                pass
            card[_HANDLE_BYTES + node.own] = MAPPED if (member, serial) in mapped else REFUSED
        return mapped[member, serial].view if (member, serial) in mapped else None
