"""Plans: selections that are checked and compiled once."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from ..layout import Datarep, check_datarep
from ..memory import (
    Gpu,
    StreamLike,
    View,
    fix_in_place,
    is_pinned,
    pinned_view,
    view_of,
)
from .calls import Call, main_gpu
from .entry import host_entry
from .gpu_program import Place
from .messages import Message
from .selections import Selection
from .transfers import OVERFLOW, Transfer

_MOST_CALLS = 16

Entry = Callable[[object], object]


def _no_entry(message: object) -> bool:
    return False


class Plan:
    """Selections that are checked and compiled once, to be packed and unpacked many times.

    A plan keeps its arrays alive, and may be used from several threads at once.
    """

    __module__ = "dunnage"

    def __init__(self, *selections: object, datarep: str = "native") -> None:
        self._bind(selections, check_datarep(datarep), None)

    def _bind(self, selections: tuple[object, ...], datarep: Datarep, like: Message | None) -> None:
        self._transfer = transfer = Transfer(selections, datarep, like)
        self._nbytes = transfer.message.nbytes
        self._fixed = [fix_in_place(view) for view in transfer.views]
        self._gpu = main_gpu(transfer.views, None)
        self._calls: dict[object, list[Call]] = {}
        self._overflow: View | None = None
        self._pack_entry: Entry = _no_entry
        self._unpack_entry: Entry = _no_entry
        if self._gpu is None:
            self._pack_entry = self._entry(unpacking=False)
        else:
            self._compile_for(self._gpu)

    def _entry(self, *, unpacking: bool) -> Entry:
        transfer, message = self._transfer, self._transfer.message
        batch = message.unpacking if unpacking else message.packing
        program = batch.on_host
        if transfer.libraries or batch.range_check is not None:
            return _no_entry
        return host_entry(program, transfer.views, message.bounds, message.nbytes, unpacking)

    def _compile_for(self, gpu: Gpu) -> None:
        """Load the kernels for an aligned message now, since loading one may wait for the GPU."""
        transfer, message = self._transfer, self._transfer.message
        if all(view.gpu is gpu for view in transfer.views):
            places = (
                Place(gpu, False, 0),
                *(Place(gpu, False, v.address & 15) for v in transfer.views),
            )
            for batch in (message.packing, message.unpacking, message.packing.range_check):
                if batch is not None:
                    batch.route(places, None)

    @property
    def nbytes(self) -> int:
        """The size of the message."""
        return self._nbytes

    @property
    def datarep(self) -> str:
        return self._transfer.message.datarep

    def pack(self, out: Any = None, stream: StreamLike = None) -> Any:
        """Pack the selections into `out`, or into a new array, and return that."""
        if stream is None and out is not None and self._pack_entry(out):
            return out
        transfer = self._current()
        if out is None:
            out = transfer.new_buffer(self._nbytes)
            if stream is None and self._pack_entry(out):
                return out
        if (self._gpu is None and stream is None) or not self._launch(transfer, out, False, stream):
            transfer.pack(0, self._nbytes, out, stream)
        return out

    def unpack(self, message: Any, stream: StreamLike = None) -> None:
        """Write a message's values into the selections."""
        if stream is None and self._unpack_entry(message):
            return
        transfer = self._current()
        if (self._gpu is None and stream is None) or not self._launch(
            transfer, message, True, stream
        ):
            transfer.unpack(0, message, stream, whole=True)
            # The first write has now shown that the selections can be written.
            if self._unpack_entry is _no_entry and self._pack_entry is not _no_entry:
                self._unpack_entry = self._entry(unpacking=True)

    def pack_range(self, start: int, stop: int, out: Any = None, stream: StreamLike = None) -> Any:
        """Pack only the bytes [start, stop) of the message."""
        start, stop = operator.index(start), operator.index(stop)
        self._check_range(start, stop)
        transfer = self._current()
        if out is None:
            transfer.message.part(start, stop, False)
            out = transfer.new_buffer(stop - start)
        if stream is None or not self._launch(transfer, out, False, stream, (start, stop)):
            transfer.pack(start, stop, out, stream)
        return out

    def unpack_range(self, piece: Any, start: int, stream: StreamLike = None) -> None:
        """Write the values in `piece`, which holds the message's bytes from `start` on."""
        start = operator.index(start)
        self._check_range(start, start)
        self._current().unpack(start, piece, stream, whole=False)

    def rebind(self, *arrays: object) -> "Plan":
        """The same plan over other arrays of the same shapes and types, one for each selection."""
        transfer = self._transfer
        if len(arrays) != len(transfer.selections):
            raise ValueError(
                f"the plan has {len(transfer.selections)} selection(s), "
                f"but {len(arrays)} array(s) were given"
            )
        selections = tuple(
            old.over(array) if isinstance(old, Selection) else array
            for old, array in zip(transfer.selections, arrays, strict=True)
        )
        return self._like(selections, [view_of(array) for array in arrays])

    def check(self) -> None:
        """Raise OverflowError if a finished pack on a stream met a value too large for external32."""
        if self._overflow is not None and self._overflow.as_numpy()[0]:
            self._overflow.as_numpy()[0] = 0
            raise OverflowError(
                f"{OVERFLOW}; a message that this plan packed on a stream is invalid"
            )

    def __repr__(self) -> str:
        count = len(self._transfer.selections)
        return f"<Plan of {count} selection(s), {self._nbytes:,} bytes, {self.datarep}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan holds addresses, so it cannot be pickled or copied; make a new one")

    def _like(self, selections: tuple[object, ...], views: list[View]) -> "Plan":
        for number, (old, new) in enumerate(zip(self._transfer.views, views, strict=True)):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                error = ValueError if old.shape != new.shape else TypeError
                raise error(
                    f"array {number} has shape {new.shape} and type {new.dtype}, "
                    f"but the plan was made for shape {old.shape} and type {old.dtype}"
                )
        plan = object.__new__(Plan)
        plan._bind(selections, self._transfer.message.datarep, self._transfer.message)
        return plan

    def _current(self) -> Transfer:
        """The selections where they are now. PyTorch can move a tensor under a plan."""
        if self._overflow is not None:
            self.check()
        transfer = self._transfer
        for library in transfer.libraries:
            if library.moved():
                arrays = (s.array if isinstance(s, Selection) else s for s in transfer.selections)
                plan = self._like(tuple(transfer.selections), [view_of(array) for array in arrays])
                vars(self).update(vars(plan), _overflow=self._overflow)
                return plan._transfer
        return transfer

    def _check_range(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self._nbytes:
            raise ValueError(
                f"[{start:,}, {stop:,}) is not a range within the message's {self._nbytes:,} bytes"
            )

    def _launch(
        self,
        transfer: Transfer,
        message: Any,
        unpacking: bool,
        stream: StreamLike,
        span: tuple[int, int] | None = None,
    ) -> bool:
        """Run launches prepared for this very buffer, unless the general path is needed."""
        buffer = view_of(message)
        gpu = self._gpu or main_gpu([buffer], stream)
        if gpu is None:
            return False
        where = buffer.gpu or is_pinned(*buffer.bounds(), gpu)
        geometry = (buffer.address, buffer.shape, buffer.strides, buffer.dtype, buffer.readonly)
        key = (transfer, unpacking, span, stream is None, gpu, where, geometry)
        calls = self._calls.get(key)
        if calls is None:
            calls = self._prepare(transfer, buffer, unpacking, stream, span)
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            self._calls[key] = calls
        if not calls:
            return False
        own = [buffer.library([buffer])] if buffer.library else []
        written, read = (transfer.libraries, own) if unpacking else (own, transfer.libraries)
        for call in calls:
            call.run((transfer, buffer, self._overflow), written, read, stream)
        return True

    def _prepare(
        self,
        transfer: Transfer,
        buffer: View,
        unpacking: bool,
        stream: StreamLike,
        span: tuple[int, int] | None,
    ) -> list[Call]:
        start, stop = span or (0, self._nbytes)
        batch = transfer.message.part(start, stop, unpacking)
        transfer.check_buffer(buffer, stop - start, "the message" if unpacking else "out")
        if unpacking:
            transfer.check_writable()
        views = [buffer, *transfer.views]
        gpu = main_gpu(views, stream)
        gpus = {view.gpu for view in views}
        # Only the general path asks anew whether a host array may be written, or whose a stream is.
        if gpu is None or len(gpus - {None}) > 1 or transfer.meets(buffer, stop - start):
            return []
        if unpacking and any(view.gpu is None for view in transfer.views):
            return []
        call = Call(batch, views, gpu, stream is not None)
        if batch.range_check is None:
            return [call]
        if stream is None or not call.can_queue:
            return []
        if self._overflow is None:
            flag = pinned_view(1, views, gpu)
            flag.as_numpy()[0] = 0
            self._overflow = flag
        return [Call(batch.range_check, [self._overflow, *transfer.views], gpu, True), call]
