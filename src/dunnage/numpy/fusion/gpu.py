"""A loop on a GPU: its grid, its arguments, and the second pass of a long reduction."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from ...expressions import Accumulator
from ...kernel import MOST_WORDS, Grid, bind_grids, gpu_kernel
from ...memory import LEGACY_STREAM, Gpu, uninterrupted
from .gpu_kernels import THREADS, GpuBody, elementwise, reducing
from .loops import FusedLoop, TooLargeError
from .maps import Access, item_size

# The blocks that fill any GPU, and the fewest terms per thread in a sum that is split over blocks.
_ENOUGH_BLOCKS, _LEAST_TERMS = 1024, 8
# Below this bound, indices and offsets fit in 32 bits, even for the lanes past the end.
_NARROW_REACH = (1 << 31) - 16 * _ENOUGH_BLOCKS * THREADS
# Cost limits, with the indices per thread. Cheap loops take more, to keep more loads in flight.
_LANES = ((120, 4), (300, 2), (math.inf, 1))


class _Launch(NamedTuple):
    body: GpuBody
    blocks: int
    table: tuple[int, ...]
    slots: tuple[int, ...]


class GpuTarget:
    # For a smaller array, copying its edges to a new buffer takes longer than using a temporary.
    least_moved = 8 << 20

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def lowered(
        self, loop: FusedLoop, scratch: Callable[[int], int], whole: bool = False
    ) -> list[Any]:
        """The launches for a loop.

        With `whole`, no sum is split over blocks, so one pass is enough.
        """
        axes, along = range(len(loop.shape)), loop.reduced[-1]
        loop = loop.with_axes(sorted(axes, key=loop.reduced.__getitem__))
        outer = loop.reduced.count(False)
        kept, reduced = math.prod(loop.shape[:outer]), math.prod(loop.shape[outer:])
        lanes = next(lanes for cost, lanes in _LANES if loop.cost <= cost)
        if not loop.sums:
            lanes = lanes if kept >= _ENOUGH_BLOCKS * THREADS else 1
            blocks = -(-kept // (THREADS * lanes))
            return [_launch(loop, outer, blocks, (kept, 1, 1), lanes=lanes, sums=())]

        if along:
            width = (
                THREADS
                if reduced > 2048 or (reduced > 64 and kept < 256)
                else 32
                if reduced > 32
                else 1
            )
        else:
            width = THREADS if kept < 16 else 8 if kept < _ENOUGH_BLOCKS * THREADS else 1
        if any(Accumulator(name, loop.nodes[n][1]).in_order for name, n in loop.sums):
            width, whole = 1, True
        rows = -(-kept // (THREADS // width))
        parts = (
            1 if whole else max(1, min(_ENOUGH_BLOCKS // rows, reduced // (width * _LEAST_TERMS)))
        )
        sums = tuple(
            (Accumulator.of(name, loop.nodes[n][1], carefully=True), n) for name, n in loop.sums
        )
        second = []
        if parts > 1:
            accesses = list(loop.accesses)
            for n, (sum_, _) in enumerate(sums, len(accesses) - len(sums)):
                target, code = accesses[n], sum_.partial_code
                size, old = item_size(code), item_size(target.code)
                strides = tuple(stride // old * size for stride in target.strides)
                accesses[n] = Access(scratch(parts * kept * size), 0, strides, code)
                pair = (
                    Access(accesses[n].base, 0, (kept * size, size), code),
                    target._replace(strides=(0, old)),
                )
                again = FusedLoop(
                    (parts, kept), (True, False), (("load", code, 0),), pair, (), ((sum_.name, 0),)
                )
                second += self.lowered(again, scratch, whole=True)
            loop = loop._replace(accesses=tuple(accesses))
        results = [access.code for access in loop.accesses[-len(sums) :]]
        sums = tuple(
            (sum_._replace(wanted=code), n) for (sum_, n), code in zip(sums, results, strict=True)
        )
        counts, fields = (kept, reduced, parts), {"width": width, "along": along}
        return [
            _launch(loop, outer, rows * parts, counts, lanes=lanes, sums=sums, **fields),
            *second,
        ]

    def program(self, launches: Sequence[_Launch]) -> Callable[[bytes], Callable[[], None]]:
        gpu, grids = self._gpu, []
        for body, blocks, arguments, slots in launches:
            function, words = reducing if body.sums else elementwise, len(arguments) + len(slots)
            grids.append(
                Grid(gpu_kernel(function, gpu, THREADS, words, body=body), blocks, arguments, slots)
            )
        bound = bind_grids(gpu, grids)

        def start(words: bytes) -> Callable[[], None]:
            # `next` takes the one item and launches in a single call, which Ctrl-C cannot split.
            once = map(bound(words), [LEGACY_STREAM], [0])

            def run() -> None:
                with uninterrupted() if gpu.simulated else nullcontext():
                    if gpu.simulated:
                        # The simulator's queue is unbounded, whereas a real driver would block.
                        gpu.synchronize(LEGACY_STREAM)
                    gpu.submit([lambda stream, event: next(once, 0)], LEGACY_STREAM)

            return run

        return start


def _launch(
    loop: FusedLoop, kept: int, blocks: int, counts: tuple[int, int, int], **fields: Any
) -> _Launch:
    walks: dict[Any, int] = {}
    bases: dict[int, int] = {}
    places = tuple(
        (walks.setdefault((a.strides, a.jumps), len(walks)), bases.setdefault(a.base, len(bases)))
        for a in loop.accesses
    )
    arguments, shapes, reach = list(counts), [], math.prod(loop.shape)
    for length in loop.shape:
        # For any index below 2**31, a multiplication and a shift replace the division.
        shift = 31 + (length - 1).bit_length()
        arguments += (length, -(-(1 << shift) // length), shift)
    for strides, jumps in walks:
        arguments += [*filter(None, strides), *(number for jump in jumps for number in jump[1:])]
        moving = tuple(axis for axis, stride in enumerate(strides) if stride)
        shapes.append((moving, tuple(jump[0] for jump in jumps)))
        span = sum(abs(stride) * (n - 1) for stride, n in zip(strides, loop.shape, strict=True))
        reach = max(reach, span + sum(abs(jump[2]) for jump in jumps))
    arguments += (access.offset for access in loop.accesses)
    if len(arguments) + len(bases) + len(loop.constants) > MOST_WORDS:
        raise TooLargeError
    narrow = reach < _NARROW_REACH
    geometry = {"axes": len(loop.shape), "kept": kept, "walks": tuple(shapes), "places": places}
    body = GpuBody(loop.nodes, loop.results, **geometry, narrow=narrow, **fields)  # type: ignore[arg-type]
    return _Launch(body, blocks, tuple(arguments), (*bases, *loop.constants))
