"""`dunnage run -n`: starting the ranks, and ending with the script's status.

Each rank on this node keeps a socket to the launcher, called its lifeline. It passes the launcher's
standard streams to rank 0, and tells each side at once if the other is killed.
"""

import importlib.util
import os
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Self

from ..memory import job_rank

_VARIABLE = "DUNNAGE_LAUNCHER"
_NUMBERS = struct.Struct("=ii")
_FOR_THE_SCRIPT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_GRACE_SECONDS = 5
# Allow any number of ranks, also as root in a container. Unbound ranks can use several threads.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def _command(ranks: int) -> list[str]:
    """The command that starts Python on each rank. Python's own arguments follow it."""
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if importlib.util.find_spec("mpi4py") and (mpiexec := shutil.which("mpiexec", path=folders)):
        return [mpiexec, "-n", str(ranks), sys.executable]
    if importlib.util.find_spec("torch"):
        options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
        return [sys.executable, "-m", "torch.distributed.run", *options]
    raise SystemExit("dunnage: -n needs MPI or PyTorch; install Dunnage with its 'mpi' extra")


def launch(ranks: int, arguments: list[str]) -> int:
    command, threads = _command(ranks), max(1, len(os.sched_getaffinity(0)) // ranks)
    with (
        tempfile.TemporaryDirectory(prefix="dunnage-") as folder,
        socket.socket(socket.AF_UNIX) as server,
    ):
        name = os.path.join(folder, "launcher")
        # Binding fails if the path is too long. mpiexec or torchrun then handles streams and kills.
        with suppress(OSError):
            server.bind(name)
        server.listen(ranks)
        environment = {**_OPEN_MPI, "OMP_NUM_THREADS": str(threads), **os.environ, _VARIABLE: name}
        # In its own session, mpiexec or torchrun misses Ctrl-C, and does not kill the ranks.
        job = subprocess.Popen(
            command + arguments, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
        )
        return _Watch(job, server).until_end()


class _Watch:
    def __init__(self, job: "subprocess.Popen[bytes]", server: socket.socket) -> None:
        self._job, self._server, self._selector = job, server, selectors.DefaultSelector()
        self._selector.register(server, selectors.EVENT_READ)
        self._processes: dict[int, int] = {}
        self._statuses: dict[int, int] = {}
        self._signal = 0
        self._lost: list[int] = []
        for number in _FOR_THE_SCRIPT:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, frame: object) -> None:
        self._signal = number
        with suppress(ProcessLookupError):
            if 0 in self._processes:
                os.kill(self._processes[0], number)
            else:
                self._job.terminate()

    def until_end(self) -> int:
        try:
            while self._job.poll() is None and not self._lost:
                for key, _ in self._selector.select(0.05):
                    self._accept() if key.fileobj is self._server else self._hear(key)
            for key, _ in self._selector.select(0):
                if key.data is not None and not self._lost:
                    self._hear(key)
        finally:
            self._stop()
        if self._lost and 0 not in self._statuses:
            if self._signal and self._lost[0] == 0:
                return 128 + self._signal
            cause = "it was killed, ran out of memory, or crashed"
            print(f"dunnage: rank {self._lost[0]} ended early: {cause}", file=sys.stderr)
            return 1
        ended = self._job.returncode
        return self._statuses.get(0) or (
            128 + self._signal if self._signal and ended else abs(ended)
        )

    def _accept(self) -> None:
        line, _ = self._server.accept()
        with suppress(OSError, struct.error):
            rank, self._processes[rank] = _NUMBERS.unpack(line.recv(_NUMBERS.size))
            socket.send_fds(line, [b"."], [0, 1, 2] if rank == 0 else [])
            self._selector.register(line, selectors.EVENT_READ, rank)

    def _hear(self, key: selectors.SelectorKey) -> None:
        text = b""
        with suppress(OSError):
            text = os.read(key.fd, _NUMBERS.size)
        if text:
            self._statuses[key.data] = _NUMBERS.unpack(text)[1]
            return
        self._selector.unregister(key.fd)
        key.fileobj.close()  # type: ignore[union-attr]
        del self._processes[key.data]
        self._lost += [key.data] * (key.data not in self._statuses)

    def _stop(self) -> None:
        for process in self._processes.values():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        try:
            self._job.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._job.pid, signal.SIGKILL)
            self._job.wait()


class Lifeline:
    def __init__(self, name: str) -> None:
        self._line = socket.socket(socket.AF_UNIX)
        self._line.connect(name)
        self._line.sendall(_NUMBERS.pack(job_rank(), os.getpid()))
        for number, given in enumerate(socket.recv_fds(self._line, 1, 3)[1]):
            os.dup2(given, number)
            os.close(given)
            if number == 1:
                sys.stdout.reconfigure(line_buffering=os.isatty(1))  # type: ignore[union-attr]
        threading.Thread(None, self._end_with_launcher, "dunnage-lifeline", daemon=True).start()
        os.register_at_fork(after_in_child=self._line.close)

    @classmethod
    def of_launcher(cls) -> Self | None:
        """None unless `-n` has started this rank, on the launcher's node."""
        name = os.environ.pop(_VARIABLE, "")
        return cls(name) if os.path.exists(name) else None

    def _end_with_launcher(self) -> None:
        with suppress(OSError):
            if not self._line.recv(1):
                os._exit(1)

    def ended(self, status: int) -> int:
        """Send the launcher our status. Returns 0, since MPI and torchrun complain of any other."""
        self._line.sendall(_NUMBERS.pack(0, status & 0xFF))
        return 0
