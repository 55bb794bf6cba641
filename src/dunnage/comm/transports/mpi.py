"""MPI: a wire over an mpi4py communicator."""

import ctypes
import importlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from ...memory import Gpu, View
from ..wires import FORKED, NOTICE, Buffer, Fault, Request, Wire

# MPI 3 counts in 32 bits, so a longer message is one element of a type made of such chunks.
CHUNK_BYTES = 1 << 30
# The least that the standard allows.
_LARGEST_TAG = 32767
# Seconds by which the ranks' starts and their nodes' clocks may differ.
_CLOCK_SLACK = 5.0

# The communicators of dropped wires. The garbage collector may run on any thread, so it only lists
# them, and the next new wire frees them.
_unused: list[tuple[Any, dict[int, Fault]]] = []
# Each is called if the program ends MPI itself.
before_finalize: list[Callable[[], object]] = []
_STARTED = time.time()
_forked = _published = False
_hidden_world: Any = None


@cache
def mpi() -> Any:
    """The module mpi4py.MPI."""
    try:
        return importlib.import_module("mpi4py.MPI")
    except ImportError as error:
        raise ImportError(
            "this needs mpi4py and an MPI library; install Dunnage with its 'mpi' extra"
        ) from error


def is_mpi(comm: object) -> bool:
    """This loads no MPI."""
    return isinstance(comm, getattr(sys.modules.get("mpi4py.MPI"), "Comm", ()))


def check_comm(comm: Any) -> None:
    if not isinstance(comm, mpi().Comm):
        hint = "; pass its .native" * is_mpi(getattr(comm, "native", None))
        raise TypeError(f"comm must be an mpi4py communicator, not {comm!r}{hint}")
    if not comm:
        raise ValueError("comm is COMM_NULL: it was freed, or this rank is not part of it")
    if _forked and comm.Get_size() > 1:
        raise ValueError(FORKED)


def largest_tag(comm: Any) -> int:
    library = mpi()
    largest = comm.Get_attr(library.TAG_UB)
    # A communicator from a session has no world behind it.
    if largest is None and library.Is_initialized():
        largest = library.COMM_WORLD.Get_attr(library.TAG_UB)
    return int(largest or _LARGEST_TAG)


def with_bytes(function: Any, bytes_: View, *arguments: object, gap: bool = False) -> Any:
    """Call an MPI function on a buffer of any size. A `gap` leaves out its last byte but one."""
    library, nbytes = mpi(), bytes_.shape[0]
    buffer = library.buffer.fromaddress(bytes_.address, nbytes)
    if nbytes <= CHUNK_BYTES and not gap:
        return function([buffer, nbytes, library.BYTE], *arguments)
    chunks, rest = divmod(nbytes - 2 * gap, CHUNK_BYTES)
    chunk = library.BYTE.Create_contiguous(CHUNK_BYTES)
    whole = library.Datatype.Create_struct(
        [chunks, rest, gap], [0, chunks * CHUNK_BYTES, nbytes - 1], [chunk, *[library.BYTE] * 2]
    )
    try:
        return function([buffer, 1, whole.Commit()], *arguments)
    finally:
        # MPI keeps a freed type for as long as a request needs it.
        whole.Free()
        chunk.Free()


@cache
def is_gpu_aware() -> bool:
    """Whether the library says that it takes pointers to an NVIDIA GPU's memory."""
    if os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1" and "CRAY" in mpi().Get_library_version():
        return True
    query = getattr(ctypes.CDLL(mpi().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and bool(query() == 1)


def check_gpu_aware(wire: Wire, gpu: Gpu) -> None:
    if wire.name != "mpi":
        raise ValueError("the transport 'gpu-aware' needs an mpi4py communicator")
    if not (gpu.simulated or is_gpu_aware()):
        raise ValueError("the transport is 'gpu-aware', but this MPI does not say that it is")
    # MPI needs a current CUDA context in every call that may progress a GPU's transfer.
    gpu.claim_thread()


@cache
def _keyval() -> int:
    library = mpi()
    if library.Is_initialized():
        # MPI_Finalize deletes COMM_SELF's attributes before it waits for the other ranks.
        last = library.Comm.Create_keyval(None, lambda *_: [each() for each in before_finalize])
        library.COMM_SELF.Set_attr(last, True)
    return int(library.Comm.Create_keyval())


def running_world() -> Any:
    """COMM_WORLD, if this process has started MPI and not yet ended it. This loads no MPI."""
    library = sys.modules.get("mpi4py.MPI")
    running = library and library.Is_initialized() and not library.Is_finalized()
    return _hidden_world or library.COMM_WORLD if library and running else None


def hide_world() -> None:
    """Replace COMM_WORLD by COMM_SELF, since the other ranks will not run the program."""
    global _hidden_world
    if _hidden_world := running_world():
        mpi().COMM_WORLD = mpi().COMM_SELF


def _note_fork() -> None:
    global _forked
    _forked = running_world() is not None


os.register_at_fork(after_in_child=_note_fork)


def _end_name(rank: int) -> str | None:
    """The name that a rank publishes as it ends, or None if jobs might share the name service.

    The name services of MPICH's and Open MPI's own launchers end with the job.
    """
    if os.environ.get("PMIX_NAMESPACE", "").startswith("prte"):
        return f"dunnage-{os.environ['PMIX_NAMESPACE']}-{rank}"
    # The worlds that MPI_Comm_spawn makes have the same name service, and the same ranks.
    own = "MPI_LOCALRANKID" in os.environ and os.environ.get("PMI_SPAWNED", "0") == "0"
    return f"dunnage-{rank}" if own else None


def publish_end() -> None:
    """Publish this rank's end, for ranks that share no wire with it.

    This uses the name service, since a message could match one of the program's own receives.
    """
    global _published
    world = running_world()
    if world and world.Get_size() > 1 and not _published and (name := _end_name(world.Get_rank())):
        _published = True
        with suppress(mpi().Exception):
            mpi().Publish_name(name, repr(time.time()))


def has_ended(world_rank: int) -> bool:
    if world_rank >= 0 and (name := _end_name(world_rank)):
        with suppress(mpi().Exception, ValueError):
            # Some builds keep the names in files, where an earlier job's may remain.
            return float(mpi().Lookup_name(name)) > _STARTED - _CLOCK_SLACK
    return False


def world_ranks(comm: Any, ranks: Sequence[int]) -> list[int]:
    """Translate ranks to COMM_WORLD. Those that are not in it come out negative."""
    if not (world := running_world()):
        return [-1] * len(ranks)
    groups = comm.Get_remote_group() if comm.Is_inter() else comm.Get_group(), world.Get_group()
    try:
        return list(groups[0].Translate_ranks(list(ranks), groups[1]))
    finally:
        for group in groups:
            group.Free()


def attachments(comm: Any) -> dict[object, Any] | None:
    """The objects attached to a communicator, such as its wire. None for a single rank."""
    if comm.Is_inter():
        raise ValueError("comm must be an intracommunicator")
    if comm.Get_size() == 1:
        return None
    attached: dict[object, Any] | None = comm.Get_attr(_keyval())
    if attached is None:
        comm.Set_attr(_keyval(), attached := {Wire: MpiWire(comm)})
    return attached


def split(comm: Any, parts: list[list[int]]) -> tuple[Any, Callable[[], object]]:
    rank = comm.Get_rank()
    places = [(color, part.index(rank)) for color, part in enumerate(parts) if rank in part]
    own = comm.Split(*places[0] if places else (mpi().UNDEFINED, 0))
    return own, own.free


class MpiWire(Wire):
    """It uses a duplicate of the communicator, so it still works after the original is freed."""

    name, spins = "mpi", 32

    def __init__(self, comm: Any) -> None:
        super().__init__(comm.Get_rank(), comm.Get_size(), largest_tag(comm))
        library = mpi()
        while _unused:
            old, abandoned = _unused.pop()
            # A new communicator may reuse its context, and would get any message that is left.
            if not (abandoned or old.Iprobe() or old.Iprobe()):
                old.Free()
        self.threaded = (
            library.Is_initialized() and library.Query_thread() == library.THREAD_MULTIPLE
        )
        self._successor = world_ranks(comm, [(self.rank + 1) % self.size])[0]
        self._comm, self._joining = comm.Idup()
        self._any = library.ANY_SOURCE
        # Call mpi4py directly, since a Python frame would be a noticeable part of an exchange.
        vars(self).update(start=library.Prequest.Startall, finished=library.Request.Testall)
        vars(self).update(noticed=partial(self._comm.Iprobe, self._any, NOTICE))

    def ready(self) -> bool:
        if self._joining and self._joining.Test():
            weakref.finalize(self, _unused.append, (self._comm, self.abandoned)).atexit = False
            self.joined = True
        return self.joined

    def successor_has_ended(self) -> bool:
        return has_ended(self._successor)

    def check_thread(self) -> None:
        library = mpi()
        if self.threaded or not library.Is_initialized() or library.Is_thread_main():
            return
        if library.Query_thread() < library.THREAD_SERIALIZED:
            raise ValueError(
                "this call comes from another thread than MPI's, as a GPU's backward pass does, "
                "so MPI needs MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE"
            )

    def send(self, buffer: Buffer, peer: int, tag: int) -> Request:
        if isinstance(buffer, bytearray):
            return self._comm.Isend(buffer, peer, tag)
        return with_bytes(self._comm.Isend, buffer, peer, tag)

    def receive(self, buffer: Buffer, peer: int, tag: int) -> Request:
        if isinstance(buffer, bytearray):
            return self._comm.Irecv(buffer, peer, tag)
        return with_bytes(self._comm.Irecv, buffer, peer, tag)

    def prepare(self, buffer: View, peer: int, tag: int, *, sending: bool) -> Request:
        function = self._comm.Send_init if sending else self._comm.Recv_init
        return with_bytes(function, buffer, peer, tag)

    def start(self, requests: Sequence[Request]) -> None:
        mpi().Prequest.Startall(requests)

    def finished(self, requests: Sequence[Request]) -> bool:
        return bool(mpi().Request.Testall(requests))

    def free(self, request: Request) -> None:
        if not mpi().Is_finalized():
            request.Free()

    def ended(self, request: Request) -> bool:
        return bool(mpi().Is_finalized() or request.Test())

    def give_up(self, request: Request, receiving: bool) -> None:
        if receiving and not self.ended(request):
            request.Cancel()
            request.Test()
        if request:
            self.free(request)

    def noticed(self) -> bool:
        return bool(self._comm.Iprobe(self._any, NOTICE))

    def notices(self) -> Iterator[bytearray]:
        library = mpi()
        while message := self._comm.Improbe(self._any, NOTICE, status := library.Status()):
            message.Recv([notice := bytearray(status.Get_count(library.BYTE)), library.BYTE])
            yield notice
