"""Batches of moves, and their routes: which processor runs each move."""

from collections.abc import Container, Iterable, Sequence

from ..layout import Level, Move, Run, Scalar, Step, lazy, normalise
from ..memory import Gpu
from .gpu_program import GpuProgram, Place
from .host_program import HostProgram
from .staging import Pipeline

_MOST_ROUTES = 16


class Route:
    """A batch's programs for arrays in given places.

    Moves within pinned memory go to `pinned_gpu`, if there is one, and else to the CPU.
    """

    def __init__(
        self, moves: Sequence[Move], places: Sequence[Place], pinned_gpu: Gpu | None
    ) -> None:
        groups: dict[tuple[Gpu | None, Gpu | None], list[Move]] = {}
        for move in moves:
            src, dst = places[move.src_slot], places[move.dst_slot]
            # Kernels read and write pinned memory in place.
            reader = src.gpu or ((dst.gpu or pinned_gpu) if src.pinned else None)
            writer = dst.gpu or ((src.gpu or pinned_gpu) if dst.pinned else None)
            if not (src.gpu or dst.gpu or reader is writer):
                reader = writer = None
            groups.setdefault((reader, writer), []).append(move)
        self.host: HostProgram | None = None
        self.direct: list[GpuProgram] = []
        self.pipelines: list[Pipeline] = []
        for (reader, writer), group in groups.items():
            if reader is not writer:
                self.pipelines.append(Pipeline(group, reader, writer, places))
            elif reader is not None:
                self.direct.append(GpuProgram(group, reader, places))
            else:
                self.host = HostProgram(group)
        self.gpus = {gpu for ends in groups for gpu in ends if gpu is not None}


class Batch:
    """Moves that run together, on whatever arrays are put in their slots.

    The arrays read must not overlap the arrays written. The CPU writes long runs into the
    `streamed` slots past its cache, which suits bytes that another core will read.
    """

    def __init__(self, moves: Iterable[Move], streamed: Container[int] = ()) -> None:
        self._streamed = streamed
        self.moves = [normalise(move) for move in moves]
        self._routes: dict[object, Route] = {}

    @lazy
    def on_host(self) -> HostProgram:
        return HostProgram(self.moves, streamed=self._streamed)

    def route(self, places: tuple[Place, ...], pinned_gpu: Gpu | None) -> Route:
        route = self._routes.get((places, pinned_gpu))
        if route is None:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            route = self._routes[places, pinned_gpu] = Route(self.moves, places, pinned_gpu)
        return route

    @lazy
    def range_check(self) -> "Batch | None":
        """Moves that write only the first byte of a slot, and only if a value would not fit it."""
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
