"""Calling a function on each part's blocks of some split arrays.

The function gets the blocks as arrays of their own devices, so one code serves hosts and GPUs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...layout import Distribution
from ...memory import Buffer
from ...profiling import profiled
from ..forms import CODES, Form, broadcast_strides, dense_form, form_of
from ..fusion import Access
from ..recording import calls
from ..recording.arrays import ndarray, placed
from ..recording.settings import block_tape
from ..recording.storage import Storage
from ..recording.tapes import Tape
from ..recording.transfers import element
from ..splitting import (
    BlockPlacement,
    Box,
    Footprint,
    Parts,
    box_of,
    localised,
    located,
    margins_for,
    placement_of,
    reach_of,
    share_for,
)
from .leading import RemoteHandle
from .parts import tapes_of
from .workers import Worker

_BYTE = np.dtype(np.uint8)


class Split(NamedTuple):
    """An array, and a distribution in which each part's points are already on that part."""

    array: ndarray
    distribution: Distribution


class _Named(NamedTuple):
    number: int
    placement: BlockPlacement
    reach: Footprint
    distribution: Distribution


def handle_of(array: ndarray) -> RemoteHandle:
    """The handle of the array's blocks, after running any pending statements about it."""
    storage: Any = array._storage
    storage.tape.settle(storage)
    return storage.memory  # type: ignore[no-any-return]


def placement_under(array: ndarray) -> BlockPlacement:
    return handle_of(array).placement


def _reach(array: ndarray, placement: BlockPlacement) -> Footprint | None:
    form = array._form
    access = Access(0, array._offset, broadcast_strides(form, form.shape), CODES[form.dtype])
    return reach_of(access, form.shape, placement)


def _lies_in(array: ndarray, distribution: Distribution) -> bool:
    placement = placement_under(array)
    reach = _reach(array, placement)
    needed = reach and margins_for(reach, distribution, placement.distribution)
    return needed is not None and not any(needed)


def distribution_of(array: ndarray) -> Distribution | None:
    """None for a view whose points in a block do not form a box, or come in reverse order."""
    placement = placement_under(array)
    reach = _reach(array, placement) if array._form.size else None
    share = reach and share_for(reach, array._form.shape, placement.distribution)
    return share if share and share.owners[0] >= 0 and _lies_in(array, share) else None


def new_split(tape: Any, form: Form, distribution: Distribution, *, chosen: bool = False) -> Split:
    """A new array with no memory yet. Pass it to `on_blocks` first, which allocates it."""
    handle: Any = RemoteHandle(placement_of(form, distribution, chosen=chosen))
    return Split(placed(Storage(tape, form, handle), form), distribution)


def split_as(
    array: ndarray, distribution: Distribution | None = None, *, chosen: bool = False
) -> Split:
    """The non-empty array in that distribution, copied if necessary.

    By default it stays in place.
    """
    tape, form = array._storage.tape, array._form
    if distribution is None:
        distribution = distribution_of(array) or tape.usual_distribution(form.shape)
    if _lies_in(array, distribution):
        return Split(array, distribution)
    form = calls.conversion(form, form.dtype, "K").target
    wanted = placement_of(form, distribution, chosen=chosen)
    return Split(tape.copy(placed(Storage(tape, form), form), array, wanted), distribution)


def on_blocks(
    function: Callable[..., Any], arrays: list[Split], *arguments: Any, written: int = 0
) -> dict[int, Any]:
    """Call function(box, *blocks, *arguments), and return the results that are not None, by part.

    It is called wherever the first array has a non-empty block, whose points are `box`. An empty
    block of another array is passed as None. The function may write to the first `written` arrays.
    """
    tape = arrays[0].array._storage.tape
    with tape.lock, tape.leader.turn(), profiled("work on blocks"):
        named = named_blocks(arrays, written)
        return tape.leader.ask(_call, tape.parts, function, named, arguments)  # type: ignore[no-any-return]


def named_blocks(arrays: list[Split], written: int = 0) -> list[_Named]:
    """Describe the arrays for a command that calls `own_blocks`.

    `arrays` may be updated with copies, so keep it alive until the command has been sent.
    """
    arrays[0].array._storage.tape.flush()
    named = []
    for number, (array, distribution) in enumerate(arrays):
        # Statements that have run in the meantime may have moved it to a `chosen` distribution.
        if not _lies_in(array, distribution):
            if number < written:
                raise RuntimeError("another thread has used this array while it was being written")
            arrays[number] = split_as(array, distribution)
            array = arrays[number].array
        placement, handle = placement_under(array), handle_of(array)
        reach = _reach(array, placement)
        assert reach is not None
        named.append(_Named(handle.number, placement, reach, distribution))
        if number < written:
            handle.changed()
    return named


def bytes_under(buffer: Buffer, nbytes: int, tape: Tape) -> Storage:
    return Storage(tape, dense_form((nbytes,), _BYTE), buffer)


def own_blocks(
    worker: Worker, parts: Parts, named: list[_Named]
) -> Iterator[tuple[int, Tape, Box, list[Any]]]:
    """Each local part that has points of the first array, with its tape, box and blocks."""
    for each in named:
        if each.number not in worker.objects:
            worker.allocate(each.number, each.placement, parts)
    for part, tape in tapes_of(parts, worker.rank).items():
        boxes = [box_of(each.distribution, part) for each in named]
        if boxes[0] is None or not all(boxes[0]):
            continue
        storages: dict[int, Storage] = {}
        blocks: list[ndarray | None] = []
        for (number, placement, reach, _), box in zip(named, boxes, strict=True):
            if box is None or not all(box):
                blocks.append(None)
                continue
            if number not in storages:
                buffer = worker.objects[number][part]
                storages[number] = bytes_under(buffer, placement.nbytes(part), tape)
            access, _ = localised(reach, box, placement, part)
            form = form_of(tuple(map(len, box)), access.strides, np.dtype(access.code), True)
            blocks.append(placed(storages[number], form, access.offset))
        yield part, tape, boxes[0], blocks


def _call(
    worker: Worker, parts: Parts, function: Any, named: list[_Named], arguments: Sequence[Any]
) -> dict[int, Any]:
    answers = {}
    for part, tape, box, blocks in own_blocks(worker, parts, named):
        with on_device(tape):
            if (answer := function(box, *blocks, *arguments)) is not None:
                answers[part] = answer
    return answers


@contextmanager
def on_device(tape: Tape) -> Iterator[None]:
    """Make new arrays on this tape's device, and flush the tape on leaving."""
    token = block_tape.set(tape)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        block_tape.reset(token)
        for storage in tape.flush():
            storage.check()


def element_of(array: ndarray) -> Any:
    storage = array._storage
    tape, leader = storage.tape, storage.tape.leader
    with tape.lock:
        tape.settle(storage, writing=False)
        handle: Any = storage.memory
        placement, dtype = handle.placement, array._form.dtype
        if array._offset % placement.itemsize + dtype.itemsize > placement.itemsize:
            tape.download(array, plain := np.empty(array._form.shape, dtype))
            return plain.flat[0]
        part, offset = placement.distribution.owners[0], array._offset
        if placement.distribution.axes:
            part, offset = (int(each[0]) for each in located(np.array([offset]), placement))
        place = (tape.parts, handle.number, part, offset, dtype)
        own = tape.parts.rank_of(part) == 0
        return (_element(leader.worker, *place) if own else leader.ask(_element, *place))[part]


def _element(
    worker: Worker, parts: Parts, number: int, part: int, offset: int, dtype: Any
) -> dict[int, Any]:
    if (tape := tapes_of(parts, worker.rank).get(part)) is None:
        return {}
    storage = bytes_under(worker.objects[number][part], offset + dtype.itemsize, tape)
    return {part: element(placed(storage, dense_form((), dtype), offset))}
