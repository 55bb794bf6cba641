"""The one way to run a batch: bind it to the structure of its arrays, and give it addresses."""

from collections.abc import Container, Hashable, Sequence
from typing import Any

from ...layout import records_in
from ...memory import (
    Gpu,
    Launch,
    Library,
    StreamLike,
    TorchLibrary,
    View,
    begin_write,
    follow_libraries,
    is_pinned,
    libraries_of,
    stream_gpu,
    torch_parts,
    use_tensors,
    view_of,
)
from ..gpu.program import Place
from .batch import Batch
from .cache import Cache, recall, remember
from .call import Call, GpuCall, QueuedCall
from .structure import Identified, addresses_of, identify, register_tensor_type


def main_gpu(views: Sequence[View], stream: StreamLike) -> Gpu | None:
    """The GPU that a call runs on: its arrays'. With none or several, the stream may choose."""
    gpus = [view.gpu for view in views if view.gpu is not None]
    if stream is None or len(set(gpus)) == 1:
        return gpus[0] if gpus else None
    return stream_gpu(stream, gpus)


class Binding:
    """A batch for any arrays like `views` in its first slots, and for the `fixed` ones after them.

    It keeps only the fixed ones alive. The caller has checked that the batch suits such arrays,
    and names the slots that are `written`.
    """

    def __init__(
        self,
        batch: Batch,
        views: Sequence[View],
        written: Container[int],
        fixed: Sequence[View] = (),
    ) -> None:
        self._batch, self._fixed, self._fixed_addresses = batch, fixed, addresses_of(fixed)
        # A structure may hold these dtypes' addresses. Keep them alive, so that none is reused.
        self._dtypes = [view.dtype for view in views]
        self._all_gpus = list(dict.fromkeys(v.gpu for v in (*views, *fixed) if v.gpu is not None))
        self._tensor_gpus = {view.gpu for view in views if view.library is TorchLibrary}
        self._calls = Cache(16)
        # The slots that have a Library, and the fixed arrays' libraries. Each is (written, read).
        self._library_slots: tuple[list[int], list[int]] = ([], [])
        own: tuple[list[View], list[View]] = ([], [])
        for slot, view in enumerate((*views, *fixed)):
            if view.library is not None and slot < len(views):
                self._library_slots[slot not in written].append(slot)
            elif view.library is not None:
                own[slot not in written].append(view)
        self._fixed_libraries = (libraries_of(own[0]), libraries_of(own[1]))
        self._idle_on_stream = all(
            view.library is None or view.library.idle_on_stream for view in (*views, *fixed)
        )
        # Where a host array meets a GPU, whether it is pinned must be asked each time.
        self._usual_call: Call | None = None
        self._always_usual = len(self._all_gpus) == 1 and all(view.gpu for view in views)
        if self._always_usual and not all(view.gpu for view in fixed):
            # The stream decides whether the CPU or the GPU runs a move within host memory.
            ends = [view.gpu for view in (*views, *fixed)]
            self._always_usual = all(ends[m.src_slot] or ends[m.dst_slot] for m in batch.moves)
        if self._always_usual or not self._all_gpus:
            self._usual_call = self.call(views, None)
        plain = not self._all_gpus and not any(self._library_slots + self._fixed_libraries)
        # If all arrays are on the host and have no Library, this runs the batch at any addresses.
        self.plain = batch.on_host.program.run if plain else None
        self._on_tensors = (
            None if self._all_gpus or any(self._fixed_libraries) else batch.on_host.program.run
        )

    def call(self, views: Sequence[View], stream: StreamLike) -> Call:
        """The batch for the places of these arrays."""
        gpus = self._all_gpus
        gpu = (gpus[0] if gpus else None) if stream is None or len(gpus) == 1 else None
        if gpu is None and (stream is None or (gpu := stream_gpu(stream, gpus)) is None):
            return self._batch.on_host
        gpu.check_process()
        # Memory that is pinned for a real GPU counts as pinned for a simulated one too.
        judge = next((other for other in gpus if not other.simulated), gpu)
        places = tuple([_place(view, judge) for view in views])
        key = (gpu, stream is None, places)
        call: Call | None = self._calls.recall(key)
        if call is None:
            places += tuple([_place(view, judge) for view in self._fixed])
            call = self._calls.remember(key, self._batch.on_gpu(places, gpu, stream is not None))
        return call

    def run(
        self, arrays: Sequence[Any], found: Identified, stream: StreamLike, wait: bool = False
    ) -> QueuedCall | None:
        """Run on arrays that `identify` has found to be of the structure that was bound."""
        _, addresses, views = found
        if stream is None and self.plain:
            self.plain(addresses + self._fixed_addresses)
            return None
        # Until PyTorch initialises CUDA, host tensors have no streams to wait for.
        if (
            views is None
            and stream is None
            and self._on_tensors
            and not torch_parts().cuda._initialized
        ):
            use_tensors([arrays[slot] for slot in self._library_slots[0]])
            self._on_tensors(addresses + self._fixed_addresses)
            return None
        call = self._usual_call
        if call is None or not (stream is None or self._always_usual):
            views = views or list(map(view_of, arrays))
            call = self.call(views, stream)
        written, read = self._fixed_libraries
        if self._idle_on_stream and stream is not None and call.can_queue:
            written = read = []
        else:
            if self._library_slots[0]:
                written = self._libraries(self._library_slots[0], arrays, views) + written
            if self._library_slots[1]:
                read = self._libraries(self._library_slots[1], arrays, views) + read
        return call.run(
            addresses + self._fixed_addresses, written, read, stream, (self, arrays, views), wait
        )

    def admit(self, arrays: Sequence[Any], found: Identified) -> None:
        """Apply the libraries' rules to host arrays, for a caller that runs the moves itself."""
        written, read = self._library_slots
        if found[2] is None and not torch_parts().cuda._initialized:
            return use_tensors([arrays[slot] for slot in written])
        libraries = [
            self._libraries(each, arrays, found[2]) if each else [] for each in (written, read)
        ]
        follow_libraries(libraries[0] + libraries[1], None)
        return begin_write(libraries[0])

    def _libraries(
        self, slots: list[int], arrays: Sequence[Any], views: list[View] | None
    ) -> list[Library]:
        if views is None:
            return [TorchLibrary.of_tensors([arrays[slot] for slot in slots], self._tensor_gpus)]
        return libraries_of([views[slot] for slot in slots])

    def launches(self, addresses: bytes) -> list[Launch]:
        """What to queue, if all slots are on one GPU. The binding must outlive the work."""
        call = self._usual_call
        assert isinstance(call, GpuCall)
        return call.launches_at(addresses + self._fixed_addresses)

    def run_on(self, views: list[View], stream: StreamLike, wait: bool = False) -> None:
        self.run(views, (None, addresses_of(views), views), stream, wait)


def _place(view: View, gpu: Gpu) -> Place:
    pinned = view.gpu is None and is_pinned(*view.bounds(), gpu)
    return Place(view.gpu, pinned, view.address & 15)


def run_cached(name: Hashable, arrays: tuple[object, ...], stream: StreamLike) -> bool:
    """Run the binding cached for `name` and these arrays' structure. False if there is none."""
    found = identify(arrays)
    binding: Binding | None = recall((name, found[0]))
    if binding is None:
        return False
    binding.run(arrays, found, stream)
    return True


def structure_of(arrays: tuple[object, ...], views: Sequence[View]) -> Hashable | None:
    """The cache key for arrays that have passed their checks, or None if they cannot be cached."""
    for view in views:
        # A structure has the type's hash, which does not change when an inner record is renamed.
        hash(view.dtype)
        if view.dtype.names and len(records_in(view.dtype)) > 1:
            return None
        if view.library is TorchLibrary:
            register_tensor_type(view.array)
    return identify(arrays)[0]


def run_batch(
    batch: Batch,
    views: list[View],
    written: Container[int],
    stream: StreamLike,
    wait: bool = False,
    cache_as: tuple[Hashable, tuple[object, ...]] | None = None,
) -> None:
    """Bind and run. `cache_as` has the name and the arrays by which `run_cached` will find it."""
    binding = Binding(batch, views, written)
    binding.run_on(views, stream, wait)
    if cache_as is not None and (structure := structure_of(cache_as[1], views)) is not None:
        remember((cache_as[0], structure), binding, batch.moves)
