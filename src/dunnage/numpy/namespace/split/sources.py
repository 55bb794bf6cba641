"""Arrays that each part fills itself, a slab at a time: ranges, random numbers and files."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ....sharded import slabs
from ...forms import Form, Ints, dense_form
from ...ranks.blocks import new_split, on_blocks, split_as
from ...recording.arrays import ndarray
from ...recording.transfers import readable
from ...splitting import Box, dense_strides

_SLAB_BYTES = 8 << 20


def _slabs(box: Box, block: Any) -> Iterator[tuple[Box, Any]]:
    for slab in slabs(box, block.itemsize, _SLAB_BYTES):
        key = (slice(s.start - b.start, s.stop - b.start) for s, b in zip(slab, box, strict=True))
        yield slab, block[tuple(key)]


def _fill(box: Box, block: Any, function: Callable[..., Any], *arguments: Any) -> None:
    for slab, part in _slabs(box, block):
        part[...] = function(slab, *arguments)


def made_by(function: Callable[..., Any], tape: Any, form: Form, *arguments: Any) -> Any:
    """A new split array. function(box, ...) returns each box's values as a plain array."""
    result = new_split(tape, form, tape.usual_distribution(form.shape))
    on_blocks(_fill, [result], function, *arguments, written=1)
    return result.array


def _runs(box: Box, shape: Ints, values: Any) -> Iterator[tuple[int, Any]]:
    """Each contiguous run of a box: its flat index in the whole array, and its part of `values`."""
    last = max((n for n, span in enumerate(box) if len(span) < shape[n]), default=0)
    spans = (*box[:last], box[last][:1])
    starts = sum(
        np.ix_(*(np.array(s) * n for s, n in zip(spans, dense_strides(shape, 1), strict=False)))
    )
    return zip(np.ravel(starts).tolist(), values.reshape(np.size(starts), -1), strict=True)


def evenly_spaced(box: Box, head: Any) -> Any:
    """A box of `arange`, computed from the first two values as NumPy does."""
    (span,) = box
    values = head[0] + np.arange(span.start, span.stop).astype(head.dtype) * (head[1] - head[0])
    values[: len(head[span.start :])] = head[span.start : span.stop]
    return values


def counting(tape: Any, length: int) -> Any:
    return made_by(evenly_spaced, tape, dense_form((length,), np.dtype(np.intp)), np.arange(2))


def uniform(box: Box, shape: Ints, bits: Any, state: Any, bounds: Any) -> Any:
    """Uniform numbers for a box, from a generator that takes one step each and can skip ahead."""
    generator, values, at = np.random.Generator(bits(0)), np.empty(list(map(len, box))), 0
    generator.bit_generator.state = state
    for start, run in _runs(box, shape, values):
        generator.bit_generator.advance(start - at)  # type: ignore[attr-defined]
        run[...] = (
            generator.uniform(bounds[0], bounds[1], len(run))
            if bounds
            else generator.random(len(run))
        )
        at = start + len(run)
    return values


def identity_of(name: str) -> tuple[int, int]:
    """Its size and time, since another node may have a different file under the same name."""
    status = os.stat(name)
    return status.st_size, status.st_mtime_ns


def _has(worker: Any, name: str, identity: object) -> dict[int, Any]:
    try:
        return {} if identity in (None, identity_of(name)) else {worker.rank: False}
    except OSError:
        return {worker.rank: False}


def all_can_open(tape: Any, name: str, identity: object = None) -> bool:
    return not tape.leader.ask(_has, name, identity)


def from_npy(box: Box, name: str, start: int, shape: Ints, dtype: Any) -> Any:
    values = np.empty(list(map(len, box)), dtype)
    with open(name, "rb") as file:
        for first, run in _runs(box, shape, values):
            file.seek(start + first * dtype.itemsize)
            if file.readinto(run.view(np.uint8)) != run.nbytes:
                raise OSError(f"{name} was cut short while it was being read")
    return values


def _write(box: Box, block: Any, name: str, start: int, shape: Ints) -> None:
    with open(name, "r+b") as file:
        for slab, part in _slabs(box, block):
            for first, run in _runs(slab, shape, np.ascontiguousarray(readable(part))):
                file.seek(start + first * block.itemsize)
                file.write(run.view(np.uint8))
        file.flush()
        os.fsync(file.fileno())


def write_blocks(array: ndarray, name: str, start: int) -> None:
    """Write the array into a file in C order, from the byte offset `start`."""
    on_blocks(_write, [split_as(array)], name, start, array.shape)
