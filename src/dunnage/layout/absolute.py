"""Splitting a type of absolute addresses among the buffers that it lies in."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from .constructors import hindexed, struct
from .datatype import Datatype, Recipe, Span, data_span, define
from .index import Integers
from .typemaps import Blocks, Loops

# A buffer's number, a type, a count, and the address of the type's displacement 0.
Part = tuple[int, Datatype, int, int]

_MOST_TURNS = 4096


def split_among(
    buffers: Sequence[Span], datatype: Datatype, count: int, origin: int
) -> Iterator[Part]:
    """Split `count` elements into parts that each lie in one buffer, keeping their order."""
    span = data_span(datatype, count, origin)
    if span is None:
        return
    for number, (low, high) in enumerate(buffers):
        if low <= span[0] and span[1] <= high:
            yield number, datatype, count, origin
            return
    form = datatype._map if count == 1 else Loops(datatype, [(count, datatype.extent)])
    ends_inside = all(
        any(low <= byte < high for low, high in buffers) for byte in (span[0], span[1] - 1)
    )
    if ends_inside and isinstance(form, Blocks):
        yield from _split_blocks(buffers, form, origin)
    elif ends_inside and isinstance(form, Loops) and not form.loops:
        yield from split_among(buffers, form.element, 1, origin + form.offset)
    elif ends_inside and isinstance(form, Loops) and form.loops[0][0] <= _MOST_TURNS:
        (turns, stride), *inner = form.loops
        element = define(Recipe("a turn"), Loops(form.element, inner)) if inner else form.element
        for turn in range(turns):
            yield from split_among(buffers, element, 1, origin + form.offset + turn * stride)
    else:
        raise ValueError(
            f"the type names addresses from {span[0]:#x} to {span[1]:#x} that do not all lie in "
            "the arrays given"
        )


def _split_blocks(buffers: Sequence[Span], blocks: Blocks, origin: int) -> Iterator[Part]:
    kinds = np.zeros(len(blocks.lengths), np.int64) if blocks.kinds is None else blocks.kinds
    lows, sizes, extents = np.array([(t.true_lb, t.true_extent, t.extent) for t in blocks.types])[
        kinds
    ].T
    reaches, lows = (blocks.lengths - 1) * extents, lows + blocks.offsets + origin
    lows, highs = lows + np.minimum(reaches, 0), lows + sizes + np.maximum(reaches, 0)
    owners: Integers = np.full(len(lows), -1)
    for number, (low, high) in reversed(list(enumerate(buffers))):
        owners[(low <= lows) & (highs <= high)] = number
    # Neighbouring blocks in one buffer stay together.
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(owners)]):
        lengths, offsets = blocks.lengths[start:stop], blocks.offsets[start:stop]
        if owners[start] < 0 or stop - start == 1:
            for length, offset, kind in zip(lengths, offsets, kinds[start:stop], strict=True):
                yield from split_among(
                    buffers, blocks.types[kind], int(length), origin + int(offset)
                )
        elif blocks.kinds is None:
            yield from split_among(buffers, hindexed(lengths, offsets, blocks.types[0]), 1, origin)
        else:
            members = [blocks.types[kind] for kind in kinds[start:stop]]
            yield from split_among(buffers, struct(lengths, offsets, members), 1, origin)
