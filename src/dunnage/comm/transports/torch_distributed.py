"""torch.distributed: a wire over a process group, through a Gloo backend of its own.

Gloo cannot be asked whether a message has come, and its waits cannot be interrupted. So threads
do the waiting.
"""

import atexit
import importlib
import inspect
import os
import queue
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np

from ...memory import current_call, local_size, uninterrupted, view_of
from .. import orphan_requests
from ..waiting import library_wait
from ..wires import FORKED, NOTICE, NOTICE_BYTES, Buffer, Request, Wire

# Gloo's own timeout closes all connections, which would break other objects.
_NO_LIMIT = timedelta(days=3650)
_LARGEST_TAG = (1 << 31) - 1
_BRIEF_SECONDS, _IDLE_SECONDS = 0.02, 1.0
# A rank's last notice is this, followed by its rank.
_GOODBYE = b"goodbye"

_attachments: weakref.WeakKeyDictionary[Any, dict[object, Any]] = weakref.WeakKeyDictionary()
# A group may be made again under its old name, on a store that remembers the old addresses.
_generations: Counter[str] = Counter()
_idle: list[queue.SimpleQueue["_Request"]] = []
# A lock for each thread that is inside Gloo. The thread releases it once it holds no Gloo object.
_under_way: set[Any] = set()
_listeners: weakref.WeakSet["_Listener"] = weakref.WeakSet()
_forked = False


def world() -> Any:
    """The group of all ranks that torchrun has started."""
    distributed = importlib.import_module("torch.distributed")
    if not distributed.is_initialized():
        with library_wait("the other ranks to start"):
            distributed.init_process_group(_backend())
        atexit.register(distributed.destroy_process_group)
    return distributed.group.WORLD


def _backend() -> str:
    """Add NCCL if each rank has a GPU, so that DistributedDataParallel sums on the GPUs."""
    torch = sys.modules["torch"]
    enough = torch.distributed.is_nccl_available() and torch.cuda.device_count() >= local_size()
    return "cpu:gloo,cuda:nccl" if enough else "gloo"


def running_world() -> Any:
    """The default group, if the program has set one up. This loads no PyTorch."""
    distributed = sys.modules.get("torch.distributed")
    running = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if distributed and running else None


def _note_fork() -> None:
    global _forked
    _forked = running_world() is not None


os.register_at_fork(after_in_child=_note_fork)


def _launchers_store() -> Any:
    """torchrun's own key-value store, which outlives the ranks and their groups."""
    distributed, place = sys.modules.get("torch.distributed"), os.environ.get
    if distributed is None or place("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    address = place("MASTER_ADDR"), int(place("MASTER_PORT", "0"))
    store = distributed.TCPStore(*address, timeout=timedelta(seconds=2), wait_for_workers=False)
    return distributed.PrefixStore(f"dunnage/ended/{place('TORCHELASTIC_RESTART_COUNT')}", store)


def has_started() -> bool:
    """Whether a process group was ever set up. A destroyed one leaves its excepthook behind."""
    return bool(running_world() or "_distributed_excepthook" in repr(sys.excepthook))


def publish_end() -> None:
    """Tell ranks that are still connecting that this one has ended. Others see sockets close."""
    # A rank's child inherits its environment, but has no process group.
    if has_started() and "RANK" in os.environ:
        with suppress(RuntimeError):
            if store := _launchers_store():
                store.set(os.environ["RANK"], "")


def attachments(comm: Any) -> dict[object, Any] | None:
    """The objects attached to a process group, such as its wire. None for a single rank."""
    if comm.size() == 1:
        return None
    if _forked:
        raise ValueError(FORKED)
    if comm not in _attachments:
        _attachments[comm] = {Wire: TorchWire(comm)}
    return _attachments[comm]


def split(comm: Any, parts: list[list[int]]) -> tuple[Any, Callable[[], object]]:
    distributed = sys.modules["torch.distributed"]
    names = distributed.get_process_group_ranks(comm)
    # Only a group of the whole job can have every process take part, as PyTorch prefers.
    whole = len(names) == distributed.get_world_size()
    options = {
        "backend": distributed.get_backend_config(comm),
        "use_local_synchronization": not whole,
    }
    members = [[names[rank] for rank in part] for part in parts]
    if "sort_ranks" in inspect.signature(distributed.new_group).parameters:
        options["sort_ranks"] = False
    elif any(part != sorted(part) for part in members):
        raise ValueError("this PyTorch cannot reorder a group's ranks, so the keys must not either")
    own = None
    for part in members:
        if whole or names[comm.rank()] in part:
            group = distributed.new_group(part, **options)
            own = group if names[comm.rank()] in part else own
    return own, partial(distributed.destroy_process_group, own)


class _Request:
    """`begin` starts an operation, and returns a function that blocks until it is done."""

    def __init__(self, begin: Callable[[], Callable[[], object]], peer: int | None) -> None:
        self.begin, self.peer, self.done = begin, peer, True
        self.result: Any = None
        self.error: Exception | None = None

    def start(self) -> "_Request":
        # A message that is dropped half way would stall its connection for all objects.
        with uninterrupted():
            return self._start()

    def _start(self) -> "_Request":
        self.gate, self.done = threading.Lock(), False
        self.gate.acquire()
        try:
            self.wait = self.begin()
        except RuntimeError as error:
            self.error, self.done = error, True
            return self
        _under_way.add(self.gate)
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(None, _serve, "dunnage-gloo", (inbox,), daemon=True).start()
        inbox.put(self)
        return self


def _serve(inbox: "queue.SimpleQueue[_Request]") -> None:
    while True:
        try:
            request = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            # End this thread, unless a request has just taken it from the idle list.
            with suppress(ValueError):
                return _idle.remove(inbox)
            continue
        try:
            request.result = request.wait()
        except Exception as error:
            request.error = error.with_traceback(None)
        gate = request.gate
        del request.wait
        _idle.append(inbox)
        request.done = True
        del request
        _under_way.discard(gate)
        gate.release()


class TorchWire(Wire):
    name = "torch"

    def __init__(self, comm: Any) -> None:
        super().__init__(comm.rank(), comm.size(), _LARGEST_TAG)
        distributed, self._torch = sys.modules["torch.distributed"], sys.modules["torch"]
        _generations[comm.group_name] += 1
        prefix = f"dunnage/{_generations[comm.group_name]}"
        store = distributed.PrefixStore(prefix, comm.get_group_store().clone())
        join = partial(distributed.ProcessGroupGloo, store, self.rank, self.size, _NO_LIMIT)
        self._joining: _Request | None = _Request(lambda: join, None).start()
        self._gloo: Any = None
        self._heard: deque[bytes] = deque()
        self._successor = distributed.get_global_rank(comm, (self.rank + 1) % self.size)

    def ready(self) -> bool:
        if self._joining and self.finished([self._joining]):
            self._gloo, self._joining = self._joining.result, None
            listener = _Listener(self._gloo, self._heard, self.ended_ranks)
            weakref.finalize(self, listener.say_goodbye).atexit = False
            self.joined = True
        return self.joined

    def successor_has_ended(self) -> bool:
        with suppress(RuntimeError):
            return bool((store := _launchers_store()) and store.check([str(self._successor)]))
        return False

    def _tensor(self, buffer: Buffer) -> Any:
        # PyTorch has no read-only tensors, and Gloo does not write what it sends.
        return self._torch.from_numpy(view_of(buffer).bare().as_numpy())

    def prepare(self, buffer: Buffer, peer: int, tag: int, *, sending: bool) -> Request:
        post = partial(self._gloo.send if sending else self._gloo.recv, [self._tensor(buffer)])
        return _Request(lambda: post(peer, tag).wait, peer)

    def send(self, buffer: Buffer, peer: int, tag: int) -> Request:
        return self.prepare(buffer, peer, tag, sending=True).start()

    def receive(self, buffer: Buffer, peer: int, tag: int) -> Request:
        return self.prepare(buffer, peer, tag, sending=False).start()

    def start(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.start()

    def finished(self, requests: Sequence[Request]) -> bool:
        waiting = next((request for request in requests if not _ends_soon(request)), None)
        for request in requests:
            if request.error is not None:
                whom = "some rank" if request.peer is None else f"rank {request.peer}"
                raise ConnectionError(
                    f"rank {self.rank} waits in {current_call()} for {whom}, which has ended or "
                    "cannot be reached"
                ) from request.error
        return waiting is None

    def ended(self, request: Request) -> bool:
        return bool(request.done)

    def free(self, request: Request) -> None:
        pass

    def give_up(self, request: Request, receiving: bool) -> None:
        if not receiving and not request.done:
            _ends_soon(request)

    def noticed(self) -> bool:
        return bool(self._heard)

    def notices(self) -> Iterator[bytes]:
        with suppress(IndexError):
            while True:
                yield self._heard.popleft()


def _ends_soon(request: _Request) -> bool:
    return request.done or request.gate.acquire(True, _BRIEF_SECONDS)


class _Listener:
    """A thread that receives the notices. Only a message wakes it, and it keeps the backend alive.

    So each rank says goodbye as it drops its wire, and the thread ends when all others have.
    """

    def __init__(self, gloo: Any, heard: deque[bytes], ended: dict[int, dict[int, int]]) -> None:
        self._gloo, self._torch, self._closed = gloo, sys.modules["torch"], False
        self._peers = set(range(gloo.size())) - {gloo.rank()}
        _listeners.add(self)
        threading.Thread(None, self._listen, "dunnage-notices", (heard, ended), daemon=True).start()

    def _tensor(self, text: bytes) -> Any:
        return self._torch.from_numpy(np.frombuffer(bytearray(text), np.uint8))

    def _listen(self, heard: deque[bytes], ended: dict[int, dict[int, int]]) -> None:
        buffer, staying = self._tensor(bytes(NOTICE_BYTES)), set(self._peers)
        with suppress(RuntimeError):
            while staying and self._gloo.recv_anysource([buffer], NOTICE).wait():
                if not (text := buffer.numpy().tobytes()).startswith(_GOODBYE):
                    heard.append(text)
                    continue
                staying.remove(rank := int.from_bytes(text[len(_GOODBYE) :][:8]))
                ended.setdefault(rank, {})

    def say_goodbye(self) -> None:
        if not (self._closed or _forked):
            _Request(lambda: self._send_goodbyes, None).start()

    def _send_goodbyes(self) -> None:
        text = self._tensor(_GOODBYE + self._gloo.rank().to_bytes(8))
        for peer in self._peers:
            with suppress(RuntimeError):
                self._gloo.send([text], peer, NOTICE).wait()

    def disconnect(self) -> None:
        """A wait that times out makes Gloo close its connections, which ends the other waits."""
        self._closed = True
        for peer in self._peers:
            with suppress(RuntimeError):
                work = self._gloo.recv([self._tensor(bytes(1))], peer, _LARGEST_TAG)
                work.wait(timedelta(milliseconds=1))


def disconnect_all() -> None:
    """End Gloo's threads at exit. One that woke during shutdown would abort the process."""
    for listener in list(_listeners):
        orphan_requests.keep_for_good(listener)
        listener.disconnect()
    for gate in list(_under_way):
        gate.acquire(True, 10 * _BRIEF_SECONDS)
    # A listener that has heard all goodbyes may still be freeing its backend.
    for thread in threading.enumerate():
        if thread.name == "dunnage-notices":
            thread.join(_IDLE_SECONDS)
