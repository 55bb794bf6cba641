"""An operator: `pad` or `forward` and its transpose, from one address to another."""

import secrets
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ...memory import LEGACY_STREAM, Dtype, View, c_strides
from ...packing import Cache
from ..patterns.regions import Pattern
from ..running.prepared import (
    PreparedExchange,
    cached_schedule,
    describe_all,
    headers_only,
    load,
)
from ..running.queued import QueuedExchange
from ..running.runner import Runner, fail_with
from ..running.schedule import EARLY, Operation
from .settings import read_settings

# How many signatures may have buffers on a GPU at once.
_MOST_QUEUED = 64
_operators: weakref.WeakValueDictionary[int, "Operator"] = weakref.WeakValueDictionary()


class OperatorRequest(NamedTuple):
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
        pattern: Pattern,
        padding: bool,
        shapes: tuple[tuple[int, ...], ...],
        faces: tuple[tuple[int, ...], ...],
    ) -> None:
        self.runner, self._pattern, self.shapes, self.faces = runner, pattern, shapes, faces
        # A saved graph stores this number. It is random, so it matches nothing in another process.
        self.number = secrets.randbits(63)
        self._operations = (
            Operation(None, False, EARLY, padding),
            Operation("sum", False, EARLY, padding, zeroing=not padding),
        )
        self._known = Cache(256)
        # By signature. All ranks meet those in the same order, and so evict the same ones. None
        # means that the transport has to block.
        self._queued: dict[int, QueuedExchange | None] = {}
        # A framework's thread may be in a call while another thread closes the operator.
        self._lock = threading.RLock()
        _operators[self.number] = runner.plans[0] = self

    def check(self, transposed: bool, x: View, axis: int, settings: str) -> tuple[int, ...]:
        """Raise what a run on such an array would raise here, or give the result's shape."""
        self.runner.check_open()
        axes, stagger = self._pattern.axes, read_settings(settings).stagger
        own = self.shape(not transposed, stagger)
        start = axis + len(x.shape) if axis < 0 else axis
        shape = (*x.shape[:start], *own, *x.shape[start + axes :])
        request = OperatorRequest(transposed, x, dense_view(0, shape, x.dtype), axis, settings)
        *_, operation = arguments = self._arguments(request)
        cached_schedule(self._pattern, describe_all(*arguments, None)[1], operation)
        return shape

    def shape(self, target: bool, stagger: tuple[int, ...]) -> tuple[int, ...]:
        more, shape = self.faces[int(target)], self.shapes[int(target)]
        return tuple([n + more[a] * (a in stagger) for a, n in enumerate(shape)])

    def run(
        self,
        key: Hashable,
        addresses: bytes,
        stream: int | None,
        request: Callable[[], OperatorRequest],
    ) -> None:
        """Run from the first of two addresses to the second. On a GPU, this only queues the work.

        Calls with one `key` differ in nothing but their addresses.
        """
        runner = self.runner
        with self._lock, runner.group:
            runner.check_idle()
            known = self._known.recall(key) or self._learn(key, request)
            prepared, headers, work = known
            if prepared.gpu is None:
                runner.exchange(tuple, [(prepared, (), (None, addresses, None))], None)
                return
            queued = self._queued.get(prepared.signature)
            if queued is not None or prepared.signature not in self._queued:
                # After an error here, the streams of other peers would wait for this rank's values.
                with runner.group.abandoning():
                    # The hosts first exchange headers, so that a peer's mistake cannot hang a
                    # stream.
                    if runner.peers:
                        runner.exchange(tuple, [headers], None)
                    if (queued := queued or self._open(prepared)) and work is None:
                        if queued.gpu is not prepared.gpu:
                            raise ValueError(
                                f"this {runner.noun} has run such arrays on {queued.gpu.name}"
                            )
                        work = known[2] = queued.bind(prepared)
                        self._known.remember(key, known)
            if queued is None:
                runner.exchange(lambda: load(*self._arguments(request())), (), stream)
            else:
                queued.queue(work, addresses, stream or LEGACY_STREAM)

    def _learn(self, key: Hashable, request: Callable[[], OperatorRequest]) -> list[Any]:
        """Cache the prepared exchange, an exchange of headers only, and a slot for its `Work`."""
        if (wire := self.runner.group.wire) is not None:
            wire.check_thread()
        try:
            prepared = load(*self._arguments(request()))[0]
        except Exception as error:
            self.runner.exchange(fail_with, [error], None)
        headers = headers_only(len(self.runner.peers), f"GPU's {prepared.schedule.description}")
        return self._known.remember(key, [prepared, headers, None])

    def _open(self, prepared: PreparedExchange) -> QueuedExchange | None:
        if len(self._queued) >= _MOST_QUEUED:
            self._known.clear()
            if oldest := self._queued.pop(next(iter(self._queued))):
                oldest.close()
        queued = self._queued[prepared.signature] = QueuedExchange.open(self.runner, prepared)
        return queued

    def _arguments(
        self, request: OperatorRequest
    ) -> tuple[Pattern, tuple[Any, ...], int, Operation]:
        settings, axis = read_settings(request.settings), request.axis
        fields = (settings.field(request.argument, axis), request.result)
        return self._pattern, fields, axis, self._operations[request.transposed]

    def _close(self, wait_for_peers: bool) -> None:
        with self._lock:
            self._known.clear()
            queues, self._queued = self._queued, {}
            if wait_for_peers and self.runner.group.fault is None:
                with self.runner.group:
                    for queued in filter(None, queues.values()):
                        queued.close()


def dense_view(address: int, shape: tuple[int, ...], dtype: Dtype, gpu: Any = None) -> View:
    return View(None, address, shape, c_strides(shape, dtype.itemsize), dtype, gpu=gpu)


def operator_numbered(number: int) -> Operator:
    try:
        return _operators[number]
    except KeyError:
        raise ValueError(
            "the halo or the route of this operation no longer exists, or is another process's"
        ) from None
