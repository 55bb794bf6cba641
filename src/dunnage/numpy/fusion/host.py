"""A loop on the CPU: its vectors, its tiles, and the boxes that the threads share."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...expressions import Accumulator, component_type
from ...kernel import (
    HostSteps,
    KernelFunction,
    cache_bytes,
    host_function,
    host_kernel,
    vector_bytes,
)
from .host_kernels import (
    READ,
    SCRATCH_BYTES,
    STRIDED,
    UNIFORM,
    WRITTEN,
    HostBody,
    drive,
    finish_sums,
    fused,
    start_sums,
)
from .loops import FusedLoop, TooLargeError
from .maps import item_size

# The boxes do not depend on the number of threads, so neither do the bits of a sum.
_TASK_WORK, _MOST_TASKS, _LEAST_PIECE = 1 << 17, 128, 1024
# Each jump cuts a loop into more boxes, which limits how many different rolls one loop can take.
_MOST_PIECES = 400
# A body of up to this many instructions handles two vectors per iteration.
_SHORT_BODY = 100
_TILE_BYTES, _STREAMED_ROW = 24 << 10, 8 << 10


class _Launch(NamedTuple):
    function: KernelFunction
    structure: dict[str, Hashable]
    table: Sequence[int]
    blocks: int
    work: int
    # If there is a body, its address is put at the start of the table.
    body: HostBody | None = None


class HostTarget:
    least_moved = 1 << 16

    def lowered(self, loop: FusedLoop, scratch: Callable[[int], int]) -> list[Any]:
        widest = max(component_type(node[1]).size for node in loop.nodes) or 1
        lanes = min(vector_bytes() // widest * (1 + (loop.cost <= _SHORT_BODY)), 64)
        loop = _arranged(loop, lanes)
        along, stores = loop.reduced[-1], loop.loads + len(loop.results)
        sums = [Accumulator.of(name, loop.nodes[n][1], carefully=along) for name, n in loop.sums]
        kept = math.prod(
            n for n, reduced in zip(loop.shape, loop.reduced, strict=True) if not reduced
        )
        edges = _edges(loop, kept)
        boxes = np.indices([len(each) - 1 for each in edges]).reshape(len(edges), -1)
        starts, stops = (
            np.array([e[n + end] for e, n in zip(edges, boxes, strict=True)]) for end in (0, 1)
        )
        # Boxes that differ along a reduced axis have separate partial results.
        part, parts = np.zeros_like(boxes[0]), 1
        for axis in np.flatnonzero(loop.reduced):
            part, parts = part + boxes[axis] * parts, parts * (len(edges[axis]) - 1)

        entries, offsets, before, after = [], [], [], []
        for n, access in enumerate(loop.accesses):
            word, size, strides = access.base, item_size(access.code), access.strides
            flags, offset = READ if n < loop.loads else WRITTEN, access.offset + 0 * part
            if n >= stores:
                sum_ = sums[n - stores]
                word, flags = scratch(parts * kept * sum_.size), READ | WRITTEN
                size, strides = sum_.size, tuple(stride // size * sum_.size for stride in strides)
                offset, table = part * (kept * size), [word, parts, kept, access.base]
                own = partial(_Launch, structure={"sum_": sum_}, table=table, work=parts * kept)
                blocks = min(1 + 16 * parts * kept // _TASK_WORK, _MOST_TASKS, kept)
                before.append(own(start_sums, blocks=blocks))
                wanted: dict[str, Hashable] = {"sum_": sum_._replace(wanted=access.code)}
                after.append(own(finish_sums, structure=wanted, blocks=blocks))
            uniform = strides[-1] == 0 and (n < loop.loads or (n >= stores and along))
            flags |= UNIFORM if uniform else 0 if strides[-1] == size else STRIDED
            entries.append([word, size, flags, *strides])
            jumps = sum((starts[axis] >= at) * by for axis, at, by in access.jumps)
            offsets.append(offset + np.array(strides) @ starts + jumps)

        uniforms = tuple(bool(entry[2] & UNIFORM) for entry in entries[: loop.loads])
        terms = tuple(zip(sums, (n for _, n in loop.sums), strict=True))
        table = [len(entries), len(loop.shape), len(loop.constants), lanes]
        table += _tile(entries, loop.shape, lanes, bool(sums) and not along)
        table += [word for entry in entries for word in entry] + list(loop.constants)
        words = array("q", table)
        words.frombytes(np.concatenate([stops - starts, offsets]).T.astype("q").tobytes())
        body = HostBody(
            loop.nodes, uniforms, loop.results, terms, along, lanes, _streams(loop, entries)
        )
        work = math.prod(loop.shape) * loop.cost
        return [*before, _Launch(drive, {}, words, len(part), work, body), *after]

    def program(self, launches: Sequence[_Launch]) -> Callable[[bytes], Callable[[], None]]:
        steps = []
        for function, structure, table, blocks, work, body in launches:
            words = array("q", [] if body is None else [host_function(fused, body=body)])
            words.extend(table)
            steps.append((host_kernel(function, **structure), words, blocks, work))
        return HostSteps(steps).start


def _streams(loop: FusedLoop, entries: list[list[int]]) -> bool:
    """Whether to use streaming stores: its one result outgrows the cache, and is not read here."""

    if len(loop.results) != 1 or loop.sums:
        return False
    word, size, flags = entries[-1][:3]
    plain = loop.accesses[-1].code in ("f4", "f8", "i4", "i8") and not flags & STRIDED
    unread = all(entry[0] != word for entry in entries[:-1])
    long = loop.shape[-1] * size >= _STREAMED_ROW and math.prod(loop.shape) * size > cache_bytes()
    return plain and unread and long


def _arranged(loop: FusedLoop, lanes: int) -> FusedLoop:
    """Reorder the loop's axes, and make sure that there are at least two.

    The last axis should be long. If an operand is transposed, its fastest axis comes just before.
    """
    axes = list(range(len(loop.shape)))
    if loop.shape[-1] < max(lanes, 12):
        longer = [axis for axis in axes if loop.shape[axis] >= 4 * lanes]
        axes.append(axes.pop(max(longer or [max(axes[::-1], key=loop.shape.__getitem__)])))
    for access in loop.accesses[: loop.loads + len(loop.results)]:
        near = min(axes, key=lambda axis: abs(access.strides[axis]) or math.inf)
        if near != axes[-1] and access.strides[axes[-1]]:
            axes.remove(near)
            axes.insert(-1, near)
            break
    return loop.with_axes([-1] * (len(axes) == 1) + axes)


def _edges(loop: FusedLoop, kept: int) -> list[Any]:
    """Where each axis is cut: for the threads, and wherever an access jumps."""
    volume, last = math.prod(loop.shape), len(loop.shape) - 1
    wanted = min(max(1, volume * loop.cost // _TASK_WORK), _MOST_TASKS)
    edges = [{0, length} for length in loop.shape]
    most_parts = max(1, volume // kept // 64)
    for axis, length in enumerate(loop.shape):
        # A short axis next to a long one is not cut, since its elements may share cache lines.
        whole = axis == last - 1 and length < 32 and loop.shape[last] >= wanted * _LEAST_PIECE // 4
        pieces = (
            1 if whole else min(wanted, length // _LEAST_PIECE if axis == last else length) or 1
        )
        if loop.reduced[axis]:
            pieces = min(pieces, most_parts)
            most_parts //= pieces
        edges[axis] |= {length * n // pieces for n in range(pieces)}
        wanted = -(-wanted // pieces)
    for axis, at in checked_jumps(loop):
        edges[axis].add(at)
    return [np.array(sorted(each)) for each in edges]


def checked_jumps(loop: FusedLoop) -> set[tuple[int, int]]:
    jumps = {jump[:2] for access in loop.accesses for jump in access.jumps}
    counts = Counter(axis for axis, _ in jumps)
    if math.prod(1 + count for count in counts.values()) > max(_MOST_PIECES, 2 ** len(counts)):
        raise TooLargeError
    return jumps


def _tile(entries: list[list[int]], shape: Sequence[int], lanes: int, one_row: bool) -> list[int]:
    """The number of elements in a tile's buffer, and the most columns and rows that a tile has."""
    sizes = [entry[1] for entry in entries if not entry[2] & UNIFORM]
    strided = [entry for entry in entries if entry[2] & STRIDED]
    tile = max(128, min(2048, _TILE_BYTES // max(1, sum(entry[1] for entry in strided))))
    tile = min(tile, SCRATCH_BYTES // max(1, sum(sizes))) // lanes * lanes
    transposed = not one_row and any(0 < abs(entry[-2]) < abs(entry[-1]) for entry in strided)
    columns = tile // min(shape[-2], 16) // lanes * lanes if transposed else tile
    return [tile, max(columns, 2 * lanes), 1 if one_row else tile]
