"""A plan's arrays as they are now, and their bindings for each kind of message buffer."""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Hashable
from functools import partial
from itertools import accumulate
from sys import byteorder
from typing import Any

import numpy as np

from ..layout import lazy
from ..memory import (
    NumpyStruct,
    PooledLibrary,
    StreamLike,
    View,
    forbid_resize,
    refuse_tracing,
    stream_handle,
    view_of,
)
from .calls.binding import Binding, main_gpu, structure_of
from .calls.cache import Cache
from .calls.call import QueuedCall
from .calls.host_entry import host_entry
from .calls.structure import Identified, identify
from .calls.watching import Watch
from .gpu.program import Place
from .overflow import PLACEHOLDER_FLAG, OverflowFlag
from .transfers import Transfer

Span = tuple[int, int]


def _is_same_tensor(found: Identified, asked: bool, tensor: object) -> bool:
    """`asked` says that the plan's watch has already called `refuse_tracing`."""
    if not asked:
        refuse_tracing()
    return identify((tensor,)) == found


class BoundTransfer:
    """A plan's fast paths. A call that they decline goes to its `Transfer`, with all the checks."""

    def __init__(self, transfer: Transfer, overflow: OverflowFlag) -> None:
        self.transfer, self.watch, self._overflow = transfer, Watch(transfer.views), overflow
        self._fixed = [forbid_resize(view) for view in transfer.views]
        # For each kind of buffer, the move and any range check before it.
        self._bindings = Cache()
        # For each message, its last call on a stream, and a test that the message is unchanged.
        self._queued = Cache()
        message, self._gpu = transfer.message, main_gpu(transfer.views, None)
        one_gpu = self._gpu is not None and all(view.gpu is self._gpu for view in transfer.views)
        self._repeats = one_gpu and not any(library.demanding for library in transfer.libraries)
        if self._gpu is not None and one_gpu:
            # Load the kernels for an aligned message now, since loading may wait for the GPU.
            low_bits = (0, *(view.address & 15 for view in transfer.views))
            places = tuple(Place(self._gpu, False, bits) for bits in low_bits)
            for batch in message.batches():
                batch.on_gpu(places, self._gpu, False)

    @lazy
    def _spans(self) -> tuple[list[int], list[int]]:
        """The arrays' start addresses, sorted, and for each n the highest end of the first n."""
        views = zip(self.transfer.views, self.transfer.message.bounds, strict=True)
        spans = sorted((view.address + low, view.address + high) for view, (low, high) in views)
        return [low for low, _ in spans], [*accumulate((high for _, high in spans), max, initial=0)]

    def entry(self, *, unpacking: bool) -> Callable[[object], object] | None:
        """A compiled function of the message, if all arrays are on the host and have no Library."""
        transfer, message = self.transfer, self.transfer.message
        if self._gpu is not None or not message.keeps_imaginary(unpacking):
            return None
        if unpacking and len(transfer.rounds()) > 1:
            return None
        batch = message.unpacking if unpacking else message.packing
        # Compile the kernels now, even if no entry can be made for them.
        program = batch.on_host.program
        if transfer.libraries or batch.range_check is not None or not NumpyStruct.known:
            return None
        views, bounds = transfer.views, message.bounds
        return host_entry(program, views, self.watch, bounds, message.nbytes, unpacking)

    def move(self, message: Any, unpacking: bool, stream: StreamLike, span: Span) -> bool:
        """Move a span of the message. False means that nothing was done."""
        arrays = (message,)
        if stream is not None and (repeat := self._queued.recall((id(message), unpacking, span))):
            # A live QueuedCall holds the message, so no other object can have taken its id.
            queued = repeat[0]()
            if queued is not None and repeat[1](message):
                queued.on(stream_handle(stream, queued.gpu))
                return True
        found = identify(arrays)
        if found[0] is None:
            found = identify(arrays := (view_of(message),))
        known = self._bindings.recall((found[0], unpacking, span))
        if known is None:
            buffer = view_of(arrays[0])
            known = self._bind(buffer, unpacking, span)
            key = (structure_of(arrays, [buffer]), unpacking, span)
            self._bindings.remember(key, known)
        address, nbytes = int.from_bytes(found[1], byteorder), span[1] - span[0]
        lows, reach = self._spans
        near = reach[bisect_left(lows, address + nbytes)] > address
        if near and self.transfer.meets(view_of(arrays[0]), nbytes):
            return False
        binding, check = known
        if check is not None:
            if stream is None or not (call := binding.call([view_of(arrays[0])], stream)).can_queue:
                return False
            # The check cannot be waited for, so it leaves a flag for a later call to find.
            check.run_on([self._overflow.get(self.transfer.views, call.gpu)], stream)
        queued = binding.run(arrays, found, stream)
        if queued is not None and check is None and arrays[0] is message and self._repeats:
            self._remember(message, found, (id(message), unpacking, span), queued)
        return True

    def _remember(
        self, message: Any, found: Identified, name: Hashable, queued: QueuedCall
    ) -> None:
        """Cache the call for queueing again, if changes to the message are cheap to detect."""
        library = found[2] and found[2][0].library
        if found[2] is None and not isinstance(message, np.ndarray):
            asked = refuse_tracing in self.watch.questions
            unchanged: Callable[[Any], object] = partial(_is_same_tensor, found, asked)
        elif library and library.idle_on_stream:
            unchanged = id  # Always true: its library has no rules to apply on a stream.
        elif library is PooledLibrary:
            unchanged = view_of  # This raises if it has been closed.
        else:
            return
        self._queued.remember(name, (weakref.ref(queued), unchanged))

    def _bind(self, buffer: View, unpacking: bool, span: Span) -> tuple[Binding, Binding | None]:
        transfer = self.transfer
        batch = transfer.message.part(*span, unpacking)
        transfer.check_buffer(buffer, span[1] - span[0], "the message" if unpacking else "out")
        if unpacking:
            transfer.check_writable()
        written = range(1, 1 + len(transfer.views)) if unpacking else [0]
        check = (
            Binding(checks, [PLACEHOLDER_FLAG], [], transfer.views)
            if (checks := batch.range_check)
            else None
        )
        batch = transfer.in_order(batch, 1) if unpacking else batch
        return Binding(batch, [buffer], written, transfer.views), check
