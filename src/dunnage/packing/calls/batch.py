"""Batches of moves."""

from collections.abc import Container, Iterable, Sequence

from ...layout import Level, Move, Run, Scalar, Step, lazy, normalise
from ...memory import Gpu
from ..cpu.program import HostProgram
from ..gpu.program import Place
from ..gpu.sums import GatheredSums, can_gather
from .cache import Cache
from .call import GpuCall, GpuRounds, HostCall, HostRounds


class Batch:
    """Moves that run together, on whatever arrays are put in their slots.

    The arrays read must not overlap the arrays written. The CPU uses streaming stores for long
    runs into the `streamed` slots, which suits bytes that another core will read.
    """

    def __init__(self, moves: Iterable[Move], streamed: Container[int] = ()) -> None:
        self._streamed = streamed
        self.moves = [normalise(move) for move in moves]
        self._calls = Cache(16)

    @lazy
    def on_host(self) -> HostCall:
        return HostCall(HostProgram(self.moves, streamed=self._streamed))

    def on_gpu(self, places: tuple[Place, ...], gpu: Gpu, on_stream: bool) -> GpuCall:
        """On a stream, the GPU also runs the moves that lie within pinned memory."""
        pinned = [place.pinned for place in places]
        pinning = on_stream and any(pinned[m.src_slot] and pinned[m.dst_slot] for m in self.moves)
        calls, key = self._calls, (places, gpu, pinning)
        return calls.recall(key) or calls.remember(key, GpuCall(self.moves, places, gpu, pinning))

    @lazy
    def range_check(self) -> "Batch | None":
        """Moves that set the destination's first byte if an integer is too large to be narrowed."""
        checks = []
        for move in self.moves:
            levels = tuple(Level(level.turns, level.src, Step(0)) for level in move.levels)
            item = tuple(
                Run(run.src_offset, 0, run.length, run.src, Scalar(f"overflow{run.dst.size}", 0))
                for run in move.item
                if run.src.kind in ("int", "uint") and run.dst.size < run.src.size
            )
            if item:
                checks.append(move._replace(dst_offset=0, levels=levels, item=item))
        return Batch(checks) if checks else None


class Rounds(Batch):
    """Batches that follow one another."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches, self.moves = batches, [move for batch in batches for move in batch.moves]
        self._calls = Cache(16)

    @lazy
    def on_host(self) -> HostCall:
        return HostCall(HostRounds([batch.on_host.program for batch in self._batches]))

    def on_gpu(self, places: tuple[Place, ...], gpu: Gpu, on_stream: bool) -> GpuCall:
        key = (places, gpu, on_stream)
        return self._calls.recall(key) or self._calls.remember(key, self._on_gpu(*key))

    def _on_gpu(self, places: tuple[Place, ...], gpu: Gpu, on_stream: bool) -> GpuCall:
        """The last rounds, which only combine, become one launch where they can."""
        batches, gathered = list(self._batches), list[Move]()
        while batches and all(
            m.item[0].combines and m.src_slot != m.dst_slot for m in batches[-1].moves
        ):
            gathered[:0] = batches.pop().moves
        if len(batches) > len(self._batches) - 2 or not can_gather(gathered, gpu, places):
            return GpuRounds([batch.on_gpu(places, gpu, on_stream) for batch in self._batches])
        last = GpuCall([], places, gpu, False)
        last.programs[gpu] = GatheredSums(gathered, gpu, len(places))
        return GpuRounds([*(batch.on_gpu(places, gpu, on_stream) for batch in batches), last])
