"""Running a batch on real arrays, in order with the streams that they are used on."""

from collections.abc import Sequence

from ..memory import (
    LEGACY_STREAM,
    Gpu,
    Library,
    StreamLike,
    View,
    follow_demands,
    follow_libraries,
    is_pinned,
    stream_gpu,
    stream_handle,
)
from .batch import Batch
from .gpu_program import Place


def main_gpu(views: Sequence[View], stream: StreamLike) -> Gpu | None:
    """The GPU that a call's stream belongs to: the first array's, unless the stream knows."""
    gpus = [view.gpu for view in views if view.gpu is not None]
    if stream is None or len(set(gpus)) == 1:
        return gpus[0] if gpus else None
    return stream_gpu(stream, gpus)


def place_of(view: View, gpu: Gpu) -> Place:
    pinned = view.gpu is None and is_pinned(*view.bounds(), gpu)
    return Place(view.gpu, pinned, view.address & 15)


class Call:
    """A batch with its addresses, for a call that involves a GPU. It keeps no array alive."""

    def __init__(self, batch: Batch, views: Sequence[View], gpu: Gpu, on_stream: bool) -> None:
        gpu.check_process()
        self._gpu = gpu
        self._addresses = [view.address for view in views]
        # Memory that a real GPU takes for pinned will do for a simulated one too.
        judge = next((v.gpu for v in views if v.gpu is not None and not v.gpu.simulated), gpu)
        places = tuple([place_of(view, judge) for view in views])
        pinned = any(place.pinned for place in places)
        self._route = route = batch.route(places, gpu if on_stream and pinned else None)
        self._launches = [program.prepare(self._addresses) for program in route.direct]
        self.can_queue = not route.host and not route.pipelines and route.gpus <= {gpu}

    def run(
        self, keep: object, libraries: Sequence[Library], stream: StreamLike, wait: bool = False
    ) -> None:
        """Run the batch. `keep` is what must stay alive while it is queued."""
        gpu = self._gpu
        if stream is None:
            self._run_to_end(follow_libraries(libraries, gpu))
            return
        handle = stream_handle(stream, gpu)
        follow_demands(libraries, gpu, handle)
        capturing = gpu.capturing(handle)
        if wait or not self.can_queue:
            if capturing:
                raise ValueError(
                    "a graph cannot capture this move, which must wait for the stream: it uses "
                    "ordinary host memory or a second GPU, or checks ranges without a Plan"
                )
            self._run_to_end(handle)
            return
        try:
            for launches in self._launches:
                for launch in launches:
                    launch(handle)
        finally:
            if capturing:
                gpu.tickets.hold_for_graph(self._route.direct)
            else:
                blocks = (block for library in libraries for block in library.blocks())
                gpu.tickets.hold(handle, self, keep, blocks)

    def _run_to_end(self, stream: int) -> None:
        gpu, route = self._gpu, self._route
        if self.can_queue:
            try:
                for launches in self._launches:
                    for launch in launches:
                        launch(stream)
            finally:
                gpu.synchronize(stream)
        else:
            gpu.synchronize(stream)
            self._run_everywhere({**dict.fromkeys(route.gpus, LEGACY_STREAM), gpu: stream})
        gpu.tickets.collect()

    def _run_everywhere(self, streams: dict[Gpu, int]) -> None:
        route = self._route
        try:
            for program, launches in zip(route.direct, self._launches, strict=True):
                for launch in launches:
                    launch(streams[program.gpu])
            if route.host:
                route.host.run(self._addresses)
            for pipeline in route.pipelines:
                pipeline.run(self._addresses, streams)
        finally:
            for program in route.direct:
                program.gpu.synchronize(streams[program.gpu])


def run(
    batch: Batch,
    views: Sequence[View],
    libraries: Sequence[Library],
    stream: StreamLike,
    *,
    wait: bool = False,
) -> None:
    """Run a batch with views[i] in slot i. With `wait`, finish it even on a stream."""
    for view in views:
        if view.gpu is not None or stream is not None:
            gpu = main_gpu(views, stream)
            if gpu is not None:
                Call(batch, views, gpu, stream is not None).run(views, libraries, stream, wait)
                return
            break
    if libraries:
        follow_libraries(libraries, None)
    batch.on_host.run([view.address for view in views])
