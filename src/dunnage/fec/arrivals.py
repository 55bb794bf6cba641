"""Which of a block's symbols are lost, from what a caller says has arrived."""

from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernel import Int, Kernel, Pointer, host_callable, i64
from ..layout import integers
from ..packing import in_place, on_host


def mark_arrived(k: Kernel, lost: Pointer, size: Int, intervals: Pointer, count: Int) -> None:
    """Clear `lost` for each symbol that the sorted (offset, length) intervals cover completely."""
    intervals, symbol, end = intervals.of(i64), k.variable(0), k.variable(0)
    for n in k.range(0, count):
        offset = intervals[2 * n]
        with k.when(offset > end.value):
            symbol.value = (offset + size - 1) // size
        end.value = end.value.maximum(offset + intervals[2 * n + 1])
        with k.loop() as covered:
            covered.leave_if((symbol.value + 1) * size > end.value)
            lost[symbol.value] = 0
            symbol.value += 1


def lost_symbols(received: Any, lost: Any, symbols: int, size: int) -> NDArray[np.bool_]:
    if (received is None) == (lost is None):
        raise TypeError("decode takes exactly one of received and lost")
    if lost is not None:
        mask = np.asarray(in_place(on_host(lost)))
        if mask.dtype != bool:
            raise TypeError(f"lost must be a mask of booleans, not of {mask.dtype}")
        if mask.shape != (symbols,):
            raise ValueError(f"lost has shape {mask.shape}, but k + m is {symbols:,}")
        return mask
    if isinstance(received, (Mapping, Set, Iterator)):
        received = list(received.items() if isinstance(received, Mapping) else received)
    try:
        intervals = integers(on_host(received), "received").astype(np.int64, order="C")
    except ValueError as error:
        raise ValueError(f"received must be a list of (offset, length) pairs: {error}") from None
    mask = np.ones(symbols, bool)
    if intervals.shape == (0,):
        return mask
    if intervals.shape[1:] != (2,):
        raise ValueError(
            f"received must list (offset, length) pairs, but has shape {intervals.shape}"
        )
    offsets, lengths = intervals.T
    outside = (offsets < 0) | (lengths < 0) | (lengths > symbols * size - offsets)
    if outside.any():
        raise ValueError(
            f"the interval {tuple(intervals[outside][0].tolist())} does not lie within the block's "
            f"{symbols * size:,} bytes"
        )
    intervals = intervals.take(offsets.argsort(), 0)
    host_callable(mark_arrived, brief=True)(
        mask.ctypes.data, size, intervals.ctypes.data, len(intervals)
    )
    return mask
