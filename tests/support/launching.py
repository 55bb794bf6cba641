"""Starting jobs of several ranks, and the ranks of the job that this process is in."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from functools import cached_property
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# These let jobs run as root, and with more ranks than cores. The copy is from before MPI starts.
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(
        [str(ROOT / "tests/support"), *filter(None, [os.getenv("PYTHONPATH")])]
    ),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "MPIR_CVAR_POLLS_BEFORE_YIELD": "1",
}


def plain_mpiexec(ranks, *options):
    """The start of a command, with the launcher that lies beside this Python if there is one."""
    pytest.importorskip("mpi4py")
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=search) or pytest.skip("needs mpiexec")
    return [launcher, *options, "-n", ranks, sys.executable]


def mpiexec(ranks, *options):
    return [*plain_mpiexec(ranks, *options), "-m", "mpi4py"]


def torchrun(ranks, *options):
    pytest.importorskip("torch")
    options = options or ("--standalone", "--local-addr", "127.0.0.1")
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *options]


LAUNCHERS = {"mpi": mpiexec, "torch": torchrun}


def start(command, **environment):
    return subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=ENVIRONMENT | environment,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(job, status=0, seconds=270):
    """A job's output. A hang fails at the time limit."""
    with job:
        try:
            output = job.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            try:
                pytest.fail(f"the job hung:\n{job.communicate(timeout=20)[0]}")
            finally:
                job.kill()
    assert status in (None, job.returncode), output
    return output


def run(command, **environment):
    return finish(start(command, **environment))


def script(folder, code):
    (path := folder / "job.py").write_text(textwrap.dedent(code))
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class World:
    """What tests need of the ranks, through their library's own calls."""

    library = "torch" if "MASTER_ADDR" in os.environ else "mpi"

    @cached_property
    def comm(self):
        if self.library == "mpi":
            from mpi4py import MPI

            return MPI.COMM_WORLD
        import atexit

        import torch.distributed

        # Nothing here may need MPI.
        sys.modules["mpi4py"] = None
        self._torch = torch.distributed
        self._torch.init_process_group("gloo")
        atexit.register(self._torch.destroy_process_group)
        backend = os.environ.get("DUNNAGE_TEST_BACKEND")
        return self._torch.new_group(backend=backend) if backend else self._torch.group.WORLD

    @cached_property
    def rank(self):
        return self.comm.rank if self.library == "mpi" else self.comm.rank()

    @cached_property
    def size(self):
        return self.comm.size if self.library == "mpi" else self.comm.size()

    def gather(self, value):
        if self.library == "mpi":
            return self.comm.allgather(value)
        values = [None] * self.size
        self._torch.all_gather_object(values, value)
        return values

    def barrier(self):
        self.gather(None)

    def half(self):
        """The ranks that are odd or even, as this one is."""
        if self.library == "mpi":
            return self.comm.Split(self.rank % 2)
        halves = [range(n, self.size, 2) for n in range(min(self.size, 2))]
        return [self._torch.new_group(list(half)) for half in halves][self.rank % 2]

    def abort(self):
        if self.library == "mpi":
            self.comm.Abort(1)
        os._exit(1)


world = World()


def fresh_communicator(comm):
    """The same ranks, which have yet to find out how they can reach each other."""
    import dunnage as dn

    with dn.Communicator(comm) as ranks:
        return ranks.split(0)
