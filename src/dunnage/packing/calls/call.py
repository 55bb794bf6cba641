"""A batch for arrays in given places: which processor runs each move, and in what order."""

from collections.abc import Callable, Sequence

from ...layout import Move
from ...memory import (
    LEGACY_STREAM,
    Gpu,
    Launch,
    Library,
    StreamLike,
    begin_write,
    follow_demands,
    follow_libraries,
    stream_handle,
    uninterrupted,
)
from ..cpu.program import HostProgram
from ..gpu.program import GpuProgram, Place, in_sequence
from .staging import Pipeline


class HostRounds(HostProgram):
    """Programs that run one after another."""

    def __init__(self, programs: Sequence[HostProgram]) -> None:
        def run(addresses: bytes) -> None:
            with uninterrupted():
                for program in programs:
                    program.run(addresses)

        vars(self)["run"] = run


class HostCall:
    """Moves that involve no GPU."""

    gpu, can_queue = None, False

    def __init__(self, program: HostProgram) -> None:
        self.program = program

    def run(
        self,
        addresses: bytes,
        written: list[Library],
        read: list[Library],
        stream: StreamLike,
        keep: object,
        wait: bool,
    ) -> None:
        follow_libraries(written + read, None)
        begin_write(written)
        self.program.run(addresses)


class GpuCall:
    """Moves ordered on a stream of `gpu`. With `pinning`, it runs pinned-to-pinned moves too."""

    def __init__(
        self, moves: Sequence[Move], places: Sequence[Place], gpu: Gpu, pinning: bool
    ) -> None:
        groups: dict[tuple[Gpu | None, Gpu | None], list[Move]] = {}
        pinned_gpu = gpu if pinning else None
        for move in moves:
            src, dst = places[move.src_slot], places[move.dst_slot]
            # Kernels read and write pinned memory in place.
            reader = src.gpu or ((dst.gpu or pinned_gpu) if src.pinned else None)
            writer = dst.gpu or ((src.gpu or pinned_gpu) if dst.pinned else None)
            if not (src.gpu or dst.gpu or reader is writer):
                reader = writer = None
            groups.setdefault((reader, writer), []).append(move)
        self.gpu, self._host = gpu, None
        self.programs: dict[Gpu, GpuProgram] = {}
        self._pipelines: list[Pipeline] = []
        for (reader, writer), group in groups.items():
            if reader is not writer:
                self._pipelines.append(Pipeline(group, reader, writer, places))
            elif reader is not None:
                self.programs[reader] = GpuProgram(group, reader, places)
            else:
                self._host = HostProgram(group)
        self._gpus = {each for ends in groups for each in ends if each is not None}
        self.can_queue = not self._host and not self._pipelines and self._gpus <= {gpu}
        own = self.programs.get(gpu)
        self.launches_at: Callable[[bytes], list[Launch]] = (
            _no_launches if own is None else own.launches_at
        )

    def run(
        self,
        addresses: bytes,
        written: list[Library],
        read: list[Library],
        stream: StreamLike,
        keep: object,
        wait: bool,
    ) -> "QueuedCall | None":
        """Run with slot i at the i-th of `addresses`. `keep` must stay alive while it is queued."""
        gpu, libraries = self.gpu, written + read
        if stream is None:
            handle = follow_libraries(libraries, gpu)
        else:
            handle = stream_handle(stream, gpu)
            for library in libraries:
                if library.demanding:
                    follow_demands([library], gpu, handle)
            if self.can_queue and not wait:
                queued = QueuedCall(
                    self, addresses, self.launches_at(addresses), written, libraries, keep
                )
                queued.on(handle)
                return queued
            if gpu.capturing(handle):
                raise ValueError(
                    "a graph cannot capture this move, which must wait for the stream: it uses "
                    "ordinary host memory or a second GPU, or checks ranges without a Plan"
                )
        begin_write(written)
        if self.can_queue:
            gpu.finish(self.launches_at(addresses), handle)
        else:
            self._run_in_steps(addresses, handle)
        gpu.tickets.collect()
        return None

    def _run_in_steps(self, addresses: bytes, stream: int) -> None:
        streams = {**dict.fromkeys(self._gpus, LEGACY_STREAM), self.gpu: stream}
        self.gpu.synchronize(stream)
        with uninterrupted():
            try:
                for owner, program in self.programs.items():
                    owner.submit(program.launches_at(addresses), streams[owner])
                if self._host:
                    self._host.run(addresses)
                for pipeline in self._pipelines:
                    pipeline.run(memoryview(addresses).cast("q"), streams)
            finally:
                for owner, handle in streams.items():
                    owner.synchronize(handle)


class QueuedCall:
    """A call at its addresses. It lives until the work that it has queued is known to be done."""

    __slots__ = (
        "__weakref__",
        "_call",
        "_keep",
        "_key",
        "_launches",
        "_libraries",
        "_written",
        "gpu",
    )

    def __init__(
        self,
        call: GpuCall,
        addresses: bytes,
        launches: list[Launch],
        written: list[Library],
        libraries: list[Library],
        keep: object,
    ) -> None:
        self.gpu, self._call, self._key, self._launches = (
            call.gpu,
            call,
            (call, addresses),
            launches,
        )
        self._written, self._libraries, self._keep = written, libraries, keep

    def on(self, stream: int) -> None:
        """Queue it, or queue it again while its arrays are unchanged and demand no other stream."""
        if self._written:
            begin_write(self._written)
        self.gpu.tickets.submit(
            self._launches, stream, self._key, self, self._call, self._libraries
        )


class GpuRounds(GpuCall):
    """Calls that run one after another, with one wait for all if they can be queued."""

    def __init__(self, calls: Sequence[GpuCall]) -> None:
        self.gpu, self._calls = calls[0].gpu, calls
        self.can_queue = all(call.can_queue for call in calls)
        own = [call.programs[self.gpu] for call in calls if self.gpu in call.programs]
        self.launches_at = in_sequence(self.gpu, own)

    def _run_in_steps(self, addresses: bytes, stream: int) -> None:
        with uninterrupted():
            for call in self._calls:
                call._run_in_steps(addresses, stream)


def _no_launches(addresses: bytes) -> list[Launch]:
    return []


Call = HostCall | GpuCall
