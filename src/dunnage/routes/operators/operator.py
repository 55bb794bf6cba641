"""An operator: `pad` or `forward` and its transpose, from one address to another."""

import secrets
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from ...memory import Dtype, View, c_strides
from ...packing import identify, put_bounded
from ..running.binding import BoundSchedule
from ..running.engine import Loaded
from ..running.runner import Runner
from ..running.schedule import EARLY, Operation
from .settings import read_settings
from .stream_buffers import HeadersOnly, StreamBinding, StreamBufferSets

_MOST_REMEMBERED = 64
_operators: weakref.WeakValueDictionary[int, "Operator"] = weakref.WeakValueDictionary()


class Request(NamedTuple):
    """`result` is new memory, and `settings` come from `settings_text`."""

    transposed: bool
    argument: View
    result: View
    axis: int
    settings: str


class Operator:
    """`shapes` are those of the source and of the target along the mesh axes, if it has any.

    `faces` has, for each of the two, the points that an axis gains where it is staggered.
    """

    def __init__(
        self,
        runner: Runner,
        padding: bool,
        shapes: tuple[tuple[int, ...], ...],
        faces: tuple[tuple[int, ...], ...],
    ) -> None:
        self.runner, self.shapes, self.faces = runner, shapes, faces
        # A stored graph keeps this, and must not find another process's operator by it.
        self.number = secrets.randbits(63)
        self._operations = (
            Operation(None, False, EARLY, padding),
            Operation("sum", False, EARLY, padding, zeroing=not padding),
        )
        self._bound: dict[Hashable, tuple[BoundSchedule, StreamBinding | None]] = {}
        self._sets = StreamBufferSets(runner)
        # A framework's thread may be in a call as another closes.
        self._lock = threading.RLock()
        _operators[self.number] = runner.plans[0] = self

    def check(self, transposed: bool, x: View, axis: int, settings: str) -> tuple[int, ...]:
        """Raise what a run on such an array would raise here, or give the result's shape."""
        self.runner.check_open()
        axes, stagger = self.runner.binder.axes, read_settings(settings).stagger
        own = self.shape(not transposed, stagger)
        start = axis + len(x.shape) if axis < 0 else axis
        shape = (*x.shape[:start], *own, *x.shape[start + axes :])
        request = Request(transposed, x, dense_view(0, shape, x.dtype), axis, settings)
        self.runner.binder.check(*self._arguments(request))
        return shape

    def shape(self, target: bool, stagger: tuple[int, ...]) -> tuple[int, ...]:
        more, shape = self.faces[int(target)], self.shapes[int(target)]
        return tuple([n + more[a] * (a in stagger) for a, n in enumerate(shape)])

    def run(
        self, key: Hashable, addresses: bytes, stream: int | None, request: Callable[[], Request]
    ) -> None:
        """Run from the first of two addresses to the second. On a GPU, this only queues the work.

        Calls with one `key` differ in nothing but their addresses.
        """
        runner = self.runner
        with self._lock, runner.group:
            runner.check_idle()
            binding, queued = self._bound.get(key) or (None, None)
            if queued is not None and not queued.buffers.closed:
                if runner.peers:
                    self._sets.trade_headers(queued.buffers.headers)
                return queued.run(addresses, stream)
            steady = binding is not None and binding.gpu is None
            if not (steady and runner.engine.repeat(binding, (), (None, addresses, None))):  # type: ignore[arg-type]
                self._run_anew(key, addresses, stream, request)
        return None

    def _run_anew(
        self, key: Hashable, addresses: bytes, stream: int | None, request: Callable[[], Request]
    ) -> None:
        engine, buffer_sets, loaded = self.runner.engine, self._sets, list[Any]()
        if (wire := self.runner.group.wire) is not None:
            wire.check_thread()

        def load() -> Loaded:
            binding, views = self.runner.binder.bind(*self._arguments(request()))
            loaded.extend((binding, views, identify(views)))
            if binding.gpu is None or buffer_sets.blocks(binding):
                return binding, views, loaded[2]
            return HeadersOnly(binding), (), (None, b"", None)

        exchange = engine.start(load, stream, True)
        binding, queued = loaded[0], None
        if exchange.cargo is binding:
            engine.finish(exchange)
        else:
            with buffer_sets.in_step():
                engine.finish(exchange)
                queued = buffer_sets.bind(binding)
            if queued is None:
                engine.finish(engine.start(partial(tuple, loaded), stream, True))
            else:
                queued.run(addresses, stream)
        put_bounded(self._bound, key, (binding, queued), _MOST_REMEMBERED)

    def refuse(self, error: Exception) -> None:
        """In place of a run: raise this error here, and tell the peers."""

        def load() -> Loaded:
            raise error

        self.runner.run(load, None)

    def _arguments(self, request: Request) -> tuple[tuple[Any, ...], int, Operation]:
        settings, axis = read_settings(request.settings), request.axis
        fields = (settings.field(request.argument, axis), request.result)
        return fields, axis, self._operations[request.transposed]

    def close(self, politely: bool) -> None:
        with self._lock:
            self._bound.clear()
            self._sets.close(politely)


def dense_view(address: int, shape: tuple[int, ...], dtype: Dtype, gpu: Any = None) -> View:
    return View(None, address, shape, c_strides(shape, dtype.itemsize), dtype, gpu=gpu)


def operator_numbered(number: int) -> Operator:
    try:
        return _operators[number]
    except KeyError:
        raise ValueError(
            "the halo or the route of this operation no longer exists, or is another process's"
        ) from None
