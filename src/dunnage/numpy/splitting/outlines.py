"""What all parts must know of a plan: who runs which indices of each loop, and where bases lie.

Rank 0 works it out once. It lists no messages, and its size does not depend on the arrays' sizes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...kernel import MOST_WORDS
from ...layout import Distribution
from ..forms import Ints
from ..fusion import (
    Access,
    FusedLoop,
    StorageView,
    TooLargeError,
    checked_jumps,
    item_size,
    overlap,
)
from .placements import BlockPlacement, Parts, bounds_of, dense_strides
from .reaches import reach_of
from .regions import is_separable

# The ways in which an access gets its elements. OWN: they are in the part's block. GHOSTS: some are
# in its margins. BUFFERED: they are copied into a buffer before the loop, or out of one afterwards.
# DIRECT: the loop is a plain copy, which the exchange does with no buffer or kernel.
OWN, GHOSTS, BUFFERED, DIRECT = range(4)
# A part may prefetch this many bytes into buffers, in an earlier exchange than necessary.
_EARLY_BYTES = 4 << 20


class Task(NamedTuple):
    """A loop, its share, and a way for each access. The `moved` bases are written to a new buffer.

    What it needs from other parts arrives in the exchange before the task numbered `fetched`.
    """

    loop: FusedLoop
    share: Distribution
    ways: Ints
    moved: Ints
    statement: int
    fetched: int = -1


class Outline(NamedTuple):
    """The `given` bases have blocks before the plan runs, and the `kept` ones after it."""

    parts: Parts
    tasks: Sequence[Task]
    placements: Sequence[BlockPlacement]
    given: Ints
    kept: Ints
    constants: int


def check_size(
    loop: FusedLoop, placements: Sequence[BlockPlacement], ways: Ints, parts: Parts
) -> None:
    """Raise TooLargeError if any part's piece of the loop could be too large for one kernel."""
    checked_jumps(loop)
    walks = {
        (a.strides, a.jumps, placements[a.base] if way < BUFFERED else a.code): 2 * len(a.jumps)
        for a, way in zip(loop.accesses, ways, strict=True)
    }
    words = 3 + (3 + len(walks)) * max(1, len(loop.shape)) + sum(walks.values()) + len(ways)
    bases = {a.base if way < BUFFERED else a for a, way in zip(loop.accesses, ways, strict=True)}
    if parts.has_gpu and words + len(bases) + len(loop.constants) > MOST_WORDS:
        raise TooLargeError


def _whole(base: int, placement: BlockPlacement) -> StorageView:
    nbytes = math.prod(placement.distribution.shape) * placement.itemsize
    return StorageView(base, 0, (nbytes,), (1,), "u1")


def _view(access: Access, shape: Ints, placement: BlockPlacement) -> StorageView:
    """A view that contains the access's elements, and perhaps more."""
    if not access.jumps:
        return StorageView(access.base, access.offset, shape, access.strides, access.code)
    if (reach := reach_of(access, shape, placement)) is None:
        return _whole(access.base, placement)
    strides = dense_strides((*placement.distribution.shape, placement.itemsize), 1)
    spans = [reach.span(axis, tuple(map(range, shape))) for axis in range(len(strides))]
    offset = sum(span.start * stride for span, stride in zip(spans, strides, strict=True))
    steps = tuple(span.step * stride for span, stride in zip(spans, strides, strict=True))
    return StorageView(access.base, offset, tuple(map(len, spans)), steps, access.code)


def _buffer_bytes(task: Task) -> int:
    _, starts, stops = bounds_of(task.share)
    longest = (stops - starts).max(axis=1).tolist()
    return sum(
        item_size(a.code) * math.prod(n for n, s in zip(longest, a.strides, strict=True) if s)
        for a, way in zip(task.loop.accesses[: task.loop.loads], task.ways, strict=False)
        if way == BUFFERED
    )


def _is_plain_copy(task: Task, placements: Sequence[BlockPlacement]) -> bool:
    loop = task.loop
    if task.ways != (BUFFERED, OWN) or task.moved or len(loop.nodes) > 1 or loop.sums:
        return False
    load, source = loop.accesses[0], placements[loop.accesses[0].base]
    return load.base != loop.accesses[1].base and is_separable(
        reach_of(load, loop.shape, source), source
    )


def with_exchanges(tasks: Sequence[Task], placements: Sequence[BlockPlacement]) -> Iterator[Task]:
    """Each task joins the latest exchange, unless what it fetches has been written since."""
    latest, early, written = -1, 0, dict[int, list[StorageView]]()
    for number, task in enumerate(tasks):
        loop = task.loop
        views = [_view(a, loop.shape, placements[a.base]) for a in loop.accesses]
        if fetched := [v for v, way in zip(views[: loop.loads], task.ways, strict=False) if way]:
            nbytes = _buffer_bytes(task) if BUFFERED in task.ways else 0
            stale = any(overlap(v, old) for v in fetched for old in written.get(v.base, ()))
            if latest < 0 or stale or (early := early + nbytes) > _EARLY_BYTES:
                latest, early, written = number, 0, {}
                if _is_plain_copy(task, placements):
                    task = task._replace(ways=(DIRECT, OWN))
            task = task._replace(fetched=latest)
        for view in views[loop.loads :]:
            own = written.setdefault(view.base, [])
            # With too many writes to compare one by one, the whole base counts as written.
            own[:] = [*own, view] if len(own) < 32 else [_whole(view.base, placements[view.base])]
        yield task


def copy_loop(placement: BlockPlacement, source: int, target: int) -> FusedLoop:
    """A loop that copies a whole base."""
    code = "c16" if placement.itemsize == 16 else f"u{placement.itemsize}"
    shape = placement.distribution.shape
    accesses = (
        Access(n, 0, dense_strides(shape, placement.itemsize), code) for n in (source, target)
    )
    loop = FusedLoop(shape, (False,) * len(shape), (("load", code, 0),), tuple(accesses), (0,))
    return loop.with_axes([axis for axis, length in enumerate(shape) if length > 1])
