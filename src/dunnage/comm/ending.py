"""How a rank ends: a failure aborts the job, and a normal exit is announced to waiting ranks.

Nothing here replaces `sys.excepthook`. How the program has ended is read when Python exits.
"""

import atexit
import builtins
import importlib
import os
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from ..memory import number_in
from . import notices, orphan_requests
from .channels import give_up_abandoned
from .launching import under_mpi_launcher
from .links import close_all, wait_until_sent
from .transports import mpi, torch_distributed
from .wires import all_wires, open_wires

# How long a rank that has failed gives the others to end by themselves, and to say why.
_FAILURE_SECONDS = 2.0
# How long a failed rank's threads and exit handlers may take.
_EXIT_SECONDS = 20
# How long a rank waits to hear that the others are ending too. MPI complains of unread messages.
_CROSSING_SECONDS = 0.1

_process = os.getpid()
_exit_status = 0
_ended = False


class _Exit(SystemExit):
    """Records its status when the interpreter reads it, which means that nothing has caught it."""

    def __getattribute__(self, name: str) -> Any:
        global _exit_status
        value = super().__getattribute__(name)
        # pytest's status says that a test has failed. The other ranks have yet to report theirs.
        if name == "code" and sys._getframe().f_back is None and type(value).__module__ != "pytest":
            _exit_status = _status_of(value)
        return value


def _status_of(code: object) -> int:
    return code if isinstance(code, int) else int(code is not None)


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


def _wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        orphan_requests.collect()
        time.sleep(seconds / 100)
    return True


def _fail_mpi_job(status: int) -> bool:
    """Abort the MPI job, unless all ranks end soon anyway. Returns whether it will be aborted.

    Ranks that end by themselves keep their output and their exit status.
    """
    world = mpi.running_world()
    if world is None and "mpi4py.MPI" not in sys.modules and under_mpi_launcher():
        # Open MPI's launcher hangs if it has to end the job while another rank is connecting.
        time.sleep(_FAILURE_SECONDS)
        _tell_hydra()
    if world is None or world.Get_size() == 1:
        return False
    mpi.publish_end()
    awaited = [rank for rank in range(world.Get_size()) if rank != world.Get_rank()]

    def all_have_ended() -> bool:
        while awaited and mpi.has_ended(awaited[-1]):
            awaited.pop()
        return not awaited

    if _wait_until(all_have_ended, _FAILURE_SECONDS):
        signal.alarm(0)
        return False
    # mpi4py then aborts in place of MPI_Finalize, when Python has flushed and closed its files.
    importlib.import_module("mpi4py.run").set_abort_status(status)
    return True


def _tell_hydra() -> None:
    """MPICH's launcher ends a job only for a rank that has greeted it, as MPI_Init does."""
    if (descriptor := number_in("PMI_FD")) is None:
        return
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as line:
        peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        # A rank's child inherits its environment, so check that the launcher is our parent.
        if struct.unpack("3i", peer)[0] == os.getppid():
            line.sendall(b"cmd=init pmi_version=1 pmi_subversion=1\n")
            line.recv(1024)


def _tell_end() -> None:
    told = [(wire, notices.tell_end(wire)) for wire in open_wires()]

    def all_are_ending() -> bool:
        for wire, _ in told:
            notices.read(wire)
        return all(peers <= wire.ended_ranks.keys() for wire, peers in told)

    _wait_until(all_are_ending, _CROSSING_SECONDS)


def _end_rank(status: int) -> None:
    """Tell the other ranks, and cancel open requests, which some libraries report at shutdown."""
    global _ended
    if os.getpid() != _process or _ended:
        return
    _ended = True
    # If the job is aborted, the others are not told, so that this rank's traceback stands out.
    if not (status and _fail_mpi_job(status)):
        if not status:
            wait_until_sent()
            torch_distributed.publish_end()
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


class _AfterExitHandlers:
    """Ends the rank after all exit handlers, any of which may still call Dunnage.

    Python releases the handlers once all have run, which triggers `__del__`.
    """

    _exiting = False

    def __call__(self) -> None:
        self._exiting = True

    def __del__(self) -> None:
        if self._exiting:
            _end_rank(failure_status())


def _before_finalize() -> None:
    """Runs if the program finalizes MPI itself. In a `finally`, an error may be propagating."""
    error = sys.exception()
    status = _status_of(error.code) if isinstance(error, SystemExit) else int(error is not None)
    if status and _fail_mpi_job(status):
        traceback.print_exception(error)
        abort_job(status)
    _end_rank(0)


def _limit_failed_exit() -> None:
    """Limit a failed rank's exit, since its threads and exit handlers may wait for other ranks."""
    world = mpi.running_world()
    if world and world.Get_size() > 1 and os.getpid() == _process and failure_status():
        # Python 3.12 cannot start a thread at this point, so use an alarm.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_SECONDS)


atexit.register(_AfterExitHandlers())
mpi.before_finalize.append(_before_finalize)
if under_mpi_launcher():
    # As concurrent.futures does: this runs before Python waits for the threads.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_limit_failed_exit)  # type: ignore[attr-defined]
    # Python tells no exit handler the status, and MPI_Finalize would wait for the other ranks.
    if getattr(sys.exit, "__module__", None) == "sys":
        sys.exit = _exit
        vars(builtins).update(exit=_exit, quit=_exit)
