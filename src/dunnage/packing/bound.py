"""A plan's arrays as they are now, and their bindings for each kind of message buffer."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from itertools import accumulate
from sys import byteorder
from typing import Any

import numpy as np

from ..memory import (
    Gpu,
    NumpyStruct,
    PooledLibrary,
    StreamLike,
    View,
    fix_in_place,
    host_view,
    view_of,
)
from .calls.binding import Binding, main_gpu, structure_of
from .calls.entry import host_entry
from .calls.structure import identify
from .calls.watching import Watch
from .gpu.program import Place
from .transfers import OVERFLOW, Transfer

_MOST_BINDINGS = 64

# What a range check's flag is like.
_FLAG = View(None, 0, (1,), (1,), np.dtype(np.uint8), library=PooledLibrary)

Span = tuple[int, int]


class Overflow:
    """The flag that queued range checks set."""

    view: View | None = None

    def flag(self, views: list[View], gpu: Gpu | None) -> View:
        if self.view is None:
            fresh = host_view(1, views, gpu)
            fresh.as_numpy()[0] = 0
            # With the pool's rules, a graph that sets the flag keeps it for good.
            fresh.library = PooledLibrary
            vars(self).setdefault("view", fresh)
        assert self.view is not None
        return self.view

    def check(self) -> None:
        if self.view is not None and self.view.as_numpy()[0]:
            error = OverflowError(
                f"{OVERFLOW}; a message packed on a stream by this plan is invalid"
            )
            self.view.as_numpy()[0] = 0
            raise error


class Bound:
    """Runs a transfer wherever the general path would have nothing to add."""

    def __init__(self, transfer: Transfer, overflow: Overflow) -> None:
        self.transfer, self.watch, self._overflow = transfer, Watch(transfer.views), overflow
        self._fixed = [fix_in_place(view) for view in transfer.views]
        # For each kind of buffer, the move and any range check before it.
        self._bindings: dict[Hashable, tuple[Binding, Binding | None]] = {}
        message, self._gpu = transfer.message, main_gpu(transfer.views, None)
        spans = sorted(
            (view.address + low, view.address + high)
            for view, (low, high) in zip(transfer.views, message.bounds, strict=True)
        )
        self._lows = [low for low, _ in spans]
        self._reach = list(accumulate((high for _, high in spans), max, initial=0))
        if self._gpu is not None and all(view.gpu is self._gpu for view in transfer.views):
            # Load the kernels for an aligned message now, since loading may wait for the GPU.
            low_bits = (0, *(view.address & 15 for view in transfer.views))
            places = tuple(Place(self._gpu, False, bits) for bits in low_bits)
            for batch in message.batches():
                batch.on_gpu(places, self._gpu, False)

    def entry(self, *, unpacking: bool) -> Callable[[object], object] | None:
        """A compiled function of the message, where all is on the host and needs no rules."""
        transfer, message = self.transfer, self.transfer.message
        if self._gpu is not None or not message.can(unpacking):
            return None
        batch = message.unpacking if unpacking else message.packing
        program = batch.on_host.program
        if transfer.libraries or batch.range_check is not None or not NumpyStruct.known:
            return None
        views, bounds = transfer.views, message.bounds
        return host_entry(program, views, self.watch, bounds, message.nbytes, unpacking)

    def move(self, message: Any, unpacking: bool, stream: StreamLike, span: Span) -> bool:
        """Move a span of the message. False means that nothing was done."""
        arrays = (message,)
        found = identify(arrays)
        if found[0] is None:
            found = identify(arrays := (view_of(message),))
        known = self._bindings.get((found[0], unpacking, span))
        if known is None:
            buffer = view_of(arrays[0])
            known = self._bind(buffer, unpacking, span)
            if len(self._bindings) >= _MOST_BINDINGS:
                self._bindings.clear()
            self._bindings[structure_of(arrays, [buffer]), unpacking, span] = known
        address, nbytes = int.from_bytes(found[1], byteorder), span[1] - span[0]
        near = self._reach[bisect_left(self._lows, address + nbytes)] > address
        if near and self.transfer.meets(view_of(arrays[0]), nbytes):
            return False
        binding, check = known
        if check is not None:
            if stream is None or not (call := binding.call([view_of(arrays[0])], stream)).can_queue:
                return False
            # The check cannot be waited for, so it leaves a flag for a later call to find.
            check.run_on([self._overflow.flag(self.transfer.views, call.gpu)], stream)
        binding.run(arrays, found, stream)
        return True

    def _bind(self, buffer: View, unpacking: bool, span: Span) -> tuple[Binding, Binding | None]:
        transfer = self.transfer
        batch = transfer.message.part(*span, unpacking)
        transfer.check_buffer(buffer, span[1] - span[0], "the message" if unpacking else "out")
        if unpacking:
            transfer.check_writable()
        written = range(1, 1 + len(transfer.views)) if unpacking else [0]
        check = (
            Binding(checks, [_FLAG], [], transfer.views) if (checks := batch.range_check) else None
        )
        return Binding(batch, [buffer], written, transfer.views), check
