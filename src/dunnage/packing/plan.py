"""Plans: selections that are checked and compiled once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..layout import Datarep, check_datarep
from ..memory import Gpu, NumpyStruct, StreamLike, fix_in_place, view_of
from .entry import host_entry
from .gpu_program import Place
from .launcher import Launcher, Overflow
from .messages import Message
from .selections import Selection
from .transfers import Transfer
from .typed import Typed

Entry = Callable[[object], object]


def _no_entry(message: object) -> bool:
    return False


class Plan:
    """Selections that are checked and compiled once, to be packed and unpacked many times.

    A plan keeps its arrays alive, and may be used from several threads at once.
    """

    __module__ = "dunnage"

    def __init__(self, *selections: object, datarep: str = "native") -> None:
        self._overflow = Overflow()
        self._bind(selections, check_datarep(datarep), None)

    def _bind(self, selections: Sequence[object], datarep: Datarep, like: Message | None) -> None:
        self._transfer = transfer = Transfer(selections, datarep, like)
        self._nbytes = transfer.message.nbytes
        self._fixed = [fix_in_place(view) for view in transfer.views]
        self._launcher = Launcher(transfer, self._overflow)
        self._pack_entry: Entry = _no_entry
        self._unpack_entry: Entry = _no_entry
        if self._launcher.gpu is None:
            self._pack_entry = self._entry(unpacking=False)
        else:
            self._compile_for(self._launcher.gpu)

    def _entry(self, *, unpacking: bool) -> Entry:
        transfer, message = self._transfer, self._transfer.message
        batch = message.unpacking if unpacking else message.packing
        program = batch.on_host
        watch = self._launcher.watch
        if transfer.libraries or batch.range_check is not None or not NumpyStruct.known:
            return _no_entry
        return host_entry(program, transfer.views, watch, message.bounds, message.nbytes, unpacking)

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
        launcher = self._current()
        if out is None:
            out = launcher.transfer.new_buffer(self._nbytes, stream)
            if stream is None and self._pack_entry(out):
                return out
        if not launcher.launch(out, False, stream, None):
            launcher.transfer.pack(0, self._nbytes, out, stream)
        return out

    def unpack(self, message: Any, stream: StreamLike = None) -> None:
        """Write a message's values into the selections."""
        if stream is None and self._unpack_entry(message):
            return
        launcher = self._current()
        if not launcher.launch(message, True, stream, None):
            launcher.transfer.unpack(0, message, stream, whole=True)
            # The first write has now shown that the selections can be written.
            if self._unpack_entry is _no_entry and self._pack_entry is not _no_entry:
                self._unpack_entry = self._entry(unpacking=True)

    def pack_range(self, start: int, stop: int, out: Any = None, stream: StreamLike = None) -> Any:
        """Pack only the bytes [start, stop) of the message."""
        start, stop = operator.index(start), operator.index(stop)
        self._check_range(start, stop)
        launcher = self._current()
        if out is None:
            out = launcher.transfer.new_buffer(stop - start, stream)
        if not launcher.launch(out, False, stream, (start, stop)):
            launcher.transfer.pack(start, stop, out, stream)
        return out

    def unpack_range(self, piece: Any, start: int, stream: StreamLike = None) -> None:
        """Write the values in `piece`, which holds the message's bytes from `start` on."""
        start = operator.index(start)
        self._check_range(start, start)
        self._current().transfer.unpack(start, piece, stream, whole=False)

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
        self._check_alike(selections)
        return self._like(selections, Overflow())

    def check(self) -> None:
        """Raise OverflowError if a finished pack on a stream met a value too large to pack."""
        self._overflow.check()

    def __repr__(self) -> str:
        count = len(self._transfer.selections)
        return f"<Plan of {count} selection(s), {self._nbytes:,} bytes, {self.datarep}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan holds addresses, so it cannot be pickled or copied; make a new one")

    def _check_alike(self, selections: Sequence[object]) -> None:
        for number, (old, selection) in enumerate(
            zip(self._transfer.views, selections, strict=True)
        ):
            new = view_of(selection.array if isinstance(selection, Selection) else selection)
            # To a datatype, any buffer that is long enough is the same.
            if not isinstance(selection, Typed) and (old.shape, old.dtype) != (
                new.shape,
                new.dtype,
            ):
                error = ValueError if old.shape != new.shape else TypeError
                raise error(
                    f"array {number} has shape {new.shape} and type {new.dtype}, "
                    f"but the plan was made for shape {old.shape} and type {old.dtype}"
                )

    def _like(self, selections: Sequence[object], overflow: Overflow) -> "Plan":
        plan = object.__new__(Plan)
        plan._overflow = overflow
        plan._bind(selections, self._transfer.message.datarep, self._transfer.message)
        return plan

    def _current(self) -> Launcher:
        """The launcher for the arrays as they are now. They can be moved or reshaped in place."""
        if self._overflow.view is not None:
            self.check()
        launcher = self._launcher
        if not launcher.watch.changed():
            return launcher
        selections, message = launcher.transfer.selections, launcher.transfer.message
        # Another shape for the same bytes in the same order is no change to a plan.
        if Transfer(selections, message.datarep, message).message is not message:
            self._check_alike(selections)
        plan = self._like(selections, self._overflow)
        vars(self).update(vars(plan))
        return plan._launcher

    def _check_range(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self._nbytes:
            raise ValueError(
                f"[{start:,}, {stop:,}) is not a range within the message's {self._nbytes:,} bytes"
            )
