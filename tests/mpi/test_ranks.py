"""Runs the tests in ranks/ under a real mpiexec. A hang fails at the time limit."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# These let jobs run as root, and with more ranks than cores. The copy is from before MPI starts.
ENVIRONMENT = {
    **os.environ,
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "MPIR_CVAR_POLLS_BEFORE_YIELD": "1",
}


def mpiexec(ranks, *arguments):
    """The output of a job, with the launcher that lies beside this Python if there is one."""
    pytest.importorskip("mpi4py")
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=search) or pytest.skip("needs mpiexec")
    command = [launcher, "-n", str(ranks), sys.executable, "-m", "mpi4py", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        command, cwd=ROOT, env=ENVIRONMENT, start_new_session=True, **options
    ) as job:
        try:
            output = job.communicate(timeout=240)[0]
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            pytest.fail(f"the job hung:\n{job.communicate(timeout=20)[0]}")
    assert job.returncode == 0, output
    return output


def suite(ranks, marks):
    files = sorted(Path(__file__).parent.glob("ranks/on_*.py"))
    options = ["-x", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks]
    assert mpiexec(ranks, "-m", "pytest", *options, *files).count(" passed") == ranks


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_on_the_host_and_the_simulated_gpu(ranks):
    suite(ranks, "not gpu")


@pytest.mark.gpu
def test_two_ranks_on_one_gpu():
    suite(2, "gpu")


@pytest.mark.parametrize("example", ["heat.py", "edge_solver.py", "balanced_stencil.py"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_an_example_gives_one_answer_on_any_number_of_ranks(example, device):
    def answer(ranks, on):
        output = mpiexec(
            ranks, ROOT / "examples" / example, "--size", 13, "--steps", 9, "--device", on
        )
        return [float(word) for word in output.rpartition("answer:")[2].split()]

    first = answer(1, "cpu")
    assert len(first) >= 2
    for ranks in (2, 3, 4) if device == "cpu" else (1, 2, 3, 4):
        assert answer(ranks, device) == pytest.approx(first, rel=1e-13)


def test_the_nbody_command_gives_one_report_on_any_number_of_ranks():
    arguments = ["-m", "dunnage", "nbody", "--plummer", 50, "--steps", 5, "--json"]
    one, three = (json.loads(mpiexec(ranks, *arguments))["reports"][-1] for ranks in (1, 3))
    assert three["energy"] == pytest.approx(one["energy"], rel=1e-13)
