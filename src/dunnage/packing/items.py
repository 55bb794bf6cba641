"""Kernel code that moves one item, for every target."""

from collections.abc import Iterator

from ..kernel import Kernel, Pointer
from ..layout import Item, Run
from .conversions import load_values, most_lanes, store_values


def alignment(*numbers: int) -> int:
    """The greatest power of two, up to 16, that divides all the numbers."""
    bits = 16
    for number in numbers:
        bits |= number
    return bits & -bits


def _steps(run: Run, widest: int, overlap: bool) -> Iterator[Run]:
    """A run in parts whose lengths are powers of two."""
    done = 0
    while done < run.length:
        left = run.length - done
        lanes = min(widest, 1 << (left.bit_length() - 1))
        if overlap and lanes < left < 2 * lanes <= min(widest, done):
            # One step that overlaps the previous one replaces several small ones.
            lanes, done = 2 * lanes, run.length - 2 * lanes
        yield run.cut(done, done + lanes)
        done += lanes


def move_item(
    k: Kernel, item: Item, src: Pointer, dst: Pointer, aligns: tuple[int, int] | None = None
) -> None:
    """Move an item. `aligns` is for targets that must know how both ends are aligned."""
    src_align, dst_align = aligns or (1, 1)
    steps = [
        step
        for run in item
        for step in _steps(
            run, most_lanes(run, k.vector_bytes), overlap=aligns is None and not run.combines
        )
    ]
    # All loads come first, since the compiler cannot know that the stores leave them alone.
    values = [
        load_values(step, src + step.src_offset, step.length, alignment(src_align, step.src_offset))
        for step in steps
    ]
    for step, value in zip(steps, values, strict=True):
        store_values(k, step, dst + step.dst_offset, value, alignment(dst_align, step.dst_offset))
