"""The end of a rank: a failure ends the whole job, and any other end is told to those who wait.

Nothing here replaces `sys.excepthook`. How the program has ended is read when Python exits.
"""

import atexit
import importlib
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from ..memory import number_in
from . import notices, orphan_requests
from .channels import give_up_abandoned
from .connections import close_all, wait_until_sent
from .launching import under_mpi_launcher
from .transports import mpi, torch_distributed
from .wires import all_wires, open_wires

# How long a rank that has failed gives the others to end by themselves, and to say why.
_FAILURE_SECONDS = 2.0
# How long a rank waits to hear that the others are ending too. MPI complains of unread messages.
_CROSSING_SECONDS = 0.1

_process = os.getpid()
_exit_status = 0
_ended = False


class _Exit(SystemExit):
    """Notes its status when Python itself reads it, which means that nothing has caught it."""

    def __getattribute__(self, name: str) -> Any:
        global _exit_status
        value = super().__getattribute__(name)
        # pytest's status says that a test has failed. The other ranks have yet to report theirs.
        if name == "code" and sys._getframe().f_back is None and type(value).__module__ != "pytest":
            _exit_status = value if isinstance(value, int) else int(value is not None)
        return value


def _exit(status: Any = None, /) -> NoReturn:
    """Exit the interpreter by raising SystemExit(status)."""
    kind = _Exit if threading.current_thread() is threading.main_thread() else SystemExit
    raise kind() if status is None else kind(status)


def failure_status() -> int:
    """At exit: the status of a script that has failed, or 0."""
    if hasattr(sys, "ps1") or sys.flags.inspect:
        return 0
    # pytest and debuggers leave an error here too, but not one that has left the outermost frame.
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back is not None:
        return _exit_status
    if trace.tb_frame.f_globals.get("__name__") not in ("__main__", "runpy"):
        return _exit_status
    return 130 if isinstance(sys.last_value, KeyboardInterrupt) else 1


def abort_job(status: int) -> NoReturn:
    """End this process at once, in such a way that the launcher ends the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    if world := mpi.running_world():
        world.Abort(status)
    os._exit(status)


def _soon(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        orphan_requests.collect()
        time.sleep(seconds / 100)
    return True


def _fail_mpi_job(status: int) -> bool:
    """Whether the job is aborted. If all ranks end anyway, each keeps its output and its status."""
    world = mpi.running_world()
    if world is None:
        _tell_hydra()
    if world is None or world.Get_size() == 1:
        return False
    mpi.publish_end()
    others = (rank for rank in range(world.Get_size()) if rank != world.Get_rank())
    awaited = [next(others)]

    def all_have_ended() -> bool:
        while awaited and mpi.has_ended(awaited[0]):
            awaited[:] = [rank for rank in [next(others, None)] if rank is not None]
        return not awaited

    if _soon(all_have_ended, _FAILURE_SECONDS):
        return False
    # mpi4py then aborts in place of MPI_Finalize, when Python has flushed and closed its files.
    importlib.import_module("mpi4py.run").set_abort_status(status)
    return True


def _tell_hydra() -> None:
    """MPICH's launcher ends a job only for a rank that has greeted it, as MPI_Init does."""
    descriptor = number_in("PMI_FD")
    if descriptor is None or "mpi4py.MPI" in sys.modules or not under_mpi_launcher():
        return
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as line:
        peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        # A process that a rank has started has the rank's variables too.
        if struct.unpack("3i", peer)[0] == os.getppid():
            time.sleep(_FAILURE_SECONDS)
            line.sendall(b"cmd=init pmi_version=1 pmi_subversion=1\n")
            line.recv(1024)


def _tell_end() -> None:
    told = [(wire, notices.tell_end(wire)) for wire in open_wires()]

    def all_are_ending() -> bool:
        for wire, _ in told:
            notices.read(wire)
        return all(peers <= wire.ended_ranks.keys() for wire, peers in told)

    _soon(all_are_ending, _CROSSING_SECONDS)


def _end_rank() -> None:
    """Some libraries complain of every request that is left when they shut down."""
    global _ended
    if os.getpid() != _process:
        return
    status, first, _ended = failure_status(), not _ended, True
    # After a failure the others are stopped in silence, so that its own traceback stands out.
    if not (status and first and _fail_mpi_job(status)):
        if not status:
            wait_until_sent()
            torch_distributed.publish_end()
        if not status and first:
            mpi.publish_end()
        if not status or mpi.running_world():
            _tell_end()
    close_all()
    give_up_abandoned()
    orphan_requests.give_up()
    with notices.reading:
        for wire in all_wires():
            wire.closed = True
    torch_distributed.disconnect_all()


atexit.register(_end_rank)
mpi.before_finalize.append(_end_rank)
# Python tells no exit handler the status, and MPI_Finalize would wait for the other ranks.
if under_mpi_launcher() and getattr(sys.exit, "__module__", None) == "sys":
    sys.exit = _exit
