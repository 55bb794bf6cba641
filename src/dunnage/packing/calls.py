"""Running a batch on real arrays, in order with the streams that they are used on."""

from collections.abc import Callable, Sequence
from functools import partial

from ..memory import (
    LEGACY_STREAM,
    Gpu,
    Library,
    StreamLike,
    View,
    begin_write,
    follow_demands,
    follow_libraries,
    is_pinned,
    stream_gpu,
    stream_handle,
    uninterrupted,
)
from .batch import Batch
from .entry import bound_entry
from .gpu_program import Place


def main_gpu(views: Sequence[View], stream: StreamLike) -> Gpu | None:
    """The GPU that a call's stream belongs to: the first array's, unless the stream knows."""
    gpus = [view.gpu for view in views if view.gpu is not None]
    if stream is None or len(set(gpus)) == 1:
        return gpus[0] if gpus else None
    return stream_gpu(stream, gpus)


def _place(view: View, gpu: Gpu) -> Place:
    pinned = view.gpu is None and is_pinned(*view.bounds(), gpu)
    return Place(view.gpu, pinned, view.address & 15)


class Call:
    """A batch with its addresses, for a call that involves a GPU. It keeps no array alive."""

    def __init__(self, batch: Batch, views: Sequence[View], gpu: Gpu, on_stream: bool) -> None:
        gpu.check_process()
        self.gpu = gpu
        self._addresses = [view.address for view in views]
        # Memory that a real GPU takes for pinned will do for a simulated one too.
        judge = next((v.gpu for v in views if v.gpu is not None and not v.gpu.simulated), gpu)
        places = tuple([_place(view, judge) for view in views])
        pinned = on_stream and any(place.pinned for place in places)
        self._route = route = batch.route(places, gpu if pinned else None)
        self._launches = {program.gpu: program.prepare(self._addresses) for program in route.direct}
        self.tables: object = route
        self.can_queue = not route.host and not route.pipelines and route.gpus <= {gpu}

    def run(
        self,
        keep: object,
        written: list[Library],
        read: list[Library],
        stream: StreamLike,
        wait: bool = False,
    ) -> None:
        """Run the batch. `keep` is what must stay alive while it is queued."""
        gpu, libraries = self.gpu, written + read
        if stream is None:
            handle = follow_libraries(libraries, gpu)
            begin_write(written)
            self._run_to_end(handle)
        else:
            handle = stream_handle(stream, gpu)
            follow_demands(libraries, gpu, handle)
            if self.can_queue and not wait:
                begin_write(written)
                self.queue(keep, libraries, handle)
            elif gpu.capturing(handle):
                raise ValueError(
                    "a graph cannot capture this move, which must wait for the stream: it uses "
                    "ordinary host memory or a second GPU, or checks ranges without a Plan"
                )
            else:
                begin_write(written)
                self._run_to_end(handle)

    def queue(self, keep: object, libraries: list[Library], stream: int) -> None:
        """Queue a call that `can_queue`, with no regard to the libraries' rules."""
        launches = self._launches.get(self.gpu, ())
        self.gpu.tickets.submit(launches, stream, self, keep, self.tables, libraries)

    def _run_to_end(self, stream: int) -> None:
        gpu, route = self.gpu, self._route
        streams = {**dict.fromkeys(route.gpus, LEGACY_STREAM), gpu: stream}
        if not self.can_queue:
            gpu.synchronize(stream)
        with uninterrupted():
            try:
                for owner, launches in self._launches.items():
                    owner.submit(launches, streams[owner])
                if route.host:
                    route.host.run(self._addresses)
                for pipeline in route.pipelines:
                    pipeline.run(self._addresses, streams)
            finally:
                for owner, handle in streams.items():
                    owner.synchronize(handle)
        gpu.tickets.collect()


class BlockingCall:
    """A batch that is bound to its addresses once, and run to its end many times."""

    def __init__(self, batch: Batch, views: Sequence[View]) -> None:
        self._views = views
        gpu = main_gpu(views, None)
        self._call = None if gpu is None else Call(batch, views, gpu, False)
        if gpu is None:
            self._on_host = bound_entry(batch.on_host, [view.address for view in views])

    def run(self, written: list[Library], stream: StreamLike) -> None:
        if self._call is not None:
            self._call.run(None, written, [], stream, wait=True)
        elif not written and stream is None:
            self._on_host()
        else:
            if stream is not None and (gpu := stream_gpu(stream, [])) is not None:
                gpu.synchronize(stream_handle(stream, gpu))
            _run_on_host(self._on_host, written, [])


def _run_on_host(work: Callable[[], object], written: list[Library], read: list[Library]) -> None:
    follow_libraries(written + read, None)
    begin_write(written)
    work()


def run(
    batch: Batch,
    views: Sequence[View],
    written: list[Library],
    read: list[Library],
    stream: StreamLike,
    wait: bool = False,
) -> None:
    """Run a batch with views[i] in slot i. With `wait`, finish it even on a stream.

    The libraries are those of the arrays written, and of the arrays read.
    """
    addresses = [view.address for view in views if view.gpu is None]
    if stream is not None or len(addresses) != len(views):
        gpu = main_gpu(views, stream)
        if gpu is not None:
            Call(batch, views, gpu, stream is not None).run(views, written, read, stream, wait)
            return
    if written or read:
        _run_on_host(partial(batch.on_host.run, addresses), written, read)
    else:
        batch.on_host.run(addresses)
