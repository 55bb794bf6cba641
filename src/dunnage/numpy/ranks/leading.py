"""Rank 0's side: it gives each command to all ranks, itself included."""

import itertools
import os
import pickle
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable
from typing import Any

from ...comm import Group
from ...memory import uninterrupted
from ..forms import ORIGIN
from ..recording.storage import Storage
from ..splitting import BlockPlacement
from .workers import Failure, Worker

# Rank 0 runs at most this many commands ahead, so that the other ranks' queues stay bounded.
_MOST_AHEAD = 128

_numbers = itertools.count()
_dropped: deque["_HandleRef"] = deque()
_handle_refs: set["_HandleRef"] = set()


class _HandleRef(weakref.ref["RemoteHandle"]):
    __slots__ = ("number",)
    number: int


class RemoteHandle:
    """Names an object on each rank, which is freed by the first command after this is dropped.

    For a storage, it also has the `placement` of the blocks, and a `version` of their values.
    """

    __slots__ = ("__weakref__", "number", "placement", "routes", "version")
    address, size = ORIGIN, 1

    def __init__(self, placement: Any = None) -> None:
        self.number = self.version = next(_numbers)
        self.placement: BlockPlacement = placement
        # The cached routes that use this array as an index array.
        self.routes: dict[Any, Any] = {}
        # The callback runs no Python code, so it cannot swallow a KeyboardInterrupt.
        reference = _HandleRef(self, _dropped.append)
        reference.number = self.number
        _handle_refs.add(reference)

    def changed(self) -> None:
        self.version, self.routes = next(_numbers), {}


class Leader:
    """If a command fails, all storages `written` since the ranks last reported success are lost.

    Each such failure starts a new `epoch`, in which no earlier plan can be used.
    """

    def __init__(self, control: Group) -> None:
        self.worker, self.ranks, self.lock = Worker(control), control.size, threading.RLock()
        self.written: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.epoch = self._ahead = 0
        self.closed, self._process = "", os.getpid()

    def turn(self) -> uninterrupted:
        """Defer signal handlers, which could send commands between ones that belong together."""
        return uninterrupted(impatient=True, deferring=True)

    def _send(self, name: str, *arguments: Any) -> Any:
        if self.closed or (self.ranks > 1 and os.getpid() != self._process):
            raise RuntimeError(
                self.closed
                or "this process was forked from the script, and cannot reach its split arrays; "
                "pass it numpy.array(a)"
            )
        references = [_dropped.popleft() for _ in range(len(_dropped))]
        _handle_refs.difference_update(references)
        command: Any = (
            name,
            array("q", [each.number for each in references]).tobytes(),
            *arguments,
        )
        text = pickle.dumps(command, pickle.HIGHEST_PROTOCOL) if self.ranks > 1 else b""
        try:
            self.worker.commands.send(text)
            return self.worker.carry_out(*command)
        except BaseException as error:
            self.closed = f"the ranks are out of step after this error: {error!r}"
            raise

    def tell(self, name: str, *arguments: Any) -> Any:
        """Call this method on every rank's worker.

        The caller holds the lock, and is within `turn`.
        """
        result = self._send(name, *arguments)
        if self.worker.failure is not None:
            error = self._send("recover").error(self.ranks)
            for storage in self.written:
                storage.failure, storage.memory = (type(error), str(error)), None
            self.written.clear()
            self.epoch, self._ahead = self.epoch + 1, 0
            raise error
        self._ahead += 1
        return result

    def keep_pace(self) -> None:
        if self._ahead >= _MOST_AHEAD:
            self.ask(Worker.nothing)

    def ask(self, function: Callable[..., dict[int, Any]], *arguments: Any) -> dict[int, Any]:
        """All ranks' answers to function(worker, ...). An error on any rank is raised here."""
        with self.lock, self.turn():
            answers: dict[int, Any] = self.tell("ask", function, *arguments)
            self.written.clear()
            self._ahead = 0
        if failed := [key for key in answers if key < 0]:
            failure: Failure = answers[max(failed)]
            raise failure.error(self.ranks)
        return answers

    def dismiss(self) -> None:
        """Let the other ranks end."""
        with self.lock, self.turn():
            if not self.closed and os.getpid() == self._process:
                self.closed = "the other ranks have ended, and their blocks with them"
                self.worker.commands.send(b"")
