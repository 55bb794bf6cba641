"""The layout of a list of blocks, in a few moves however long the list is."""

from collections.abc import Iterator

import numpy as np

from .index import Integers, Step, step_of_list
from .layouts import Layout, repeat
from .moves import Level, Move
from .normal_form import enclose

# Up to this many blocks are placed one by one, which lets them become the fields of one record.
FEW_BLOCKS = 16
_DIGIT_BITS = 5


def place_blocks(
    element: Layout, extent: int, lengths: Integers, offsets: Integers, positions: Integers
) -> Iterator[Move]:
    """Moves for blocks of elements that lie at `offsets` in memory and `positions` in the message.

    No length may be 0.
    """
    if lengths.min() == lengths.max():
        yield from _equal_blocks(element, extent, int(lengths[0]), offsets, positions)
    elif len(lengths) <= FEW_BLOCKS:
        for n in range(len(lengths)):
            one = slice(n, n + 1)
            yield from _equal_blocks(element, extent, int(lengths[n]), offsets[one], positions[one])
    else:
        # Cut each block into one piece for each base-32 digit of its length. The pieces then
        # have few distinct lengths, and all pieces of one length share their moves.
        shift = 0
        while len(lengths):
            digits = (lengths & ((1 << _DIGIT_BITS) - 1)).astype(np.uint8)
            order = np.argsort(digits, kind="stable")
            ends = np.cumsum(np.bincount(digits))
            lengths = lengths >> _DIGIT_BITS
            for digit in range(1, len(ends)):
                chosen = order[ends[digit - 1] : ends[digit]]
                if len(chosen):
                    before = lengths[chosen] << (shift + _DIGIT_BITS)
                    places = (
                        offsets[chosen] + before * extent,
                        positions[chosen] + before * element.nbytes,
                    )
                    yield from _equal_blocks(element, extent, digit << shift, *places)
            longer = np.flatnonzero(lengths)
            lengths, offsets, positions = lengths[longer], offsets[longer], positions[longer]
            shift += _DIGIT_BITS


def _equal_blocks(
    element: Layout, extent: int, length: int, offsets: Integers, positions: Integers
) -> Iterator[Move]:
    block = repeat(element, length, Step(extent))
    level = Level(len(offsets), _step_through(offsets), _step_through(positions))
    if level.turns <= FEW_BLOCKS and not level.strided and not any(m.levels for m in block.moves):
        for offset, position in zip(offsets.tolist(), positions.tolist(), strict=True):
            yield from (move.shifted(offset, position) for move in block.moves)
    else:
        for move in block.moves:
            yield enclose(move, level).shifted(int(offsets[0]), int(positions[0]))


def _step_through(places: Integers) -> Step:
    """The step that visits `places`, relative to the first. Its stride shows their alignment."""
    if len(places) == 1:
        return Step(0)
    distances = places - places[0]
    bits = int(np.bitwise_or.reduce(distances))
    unit = bits & -bits or 1
    distances >>= unit.bit_length() - 1
    step = step_of_list(distances)[1]
    return Step(step.stride * unit, step.indices)
