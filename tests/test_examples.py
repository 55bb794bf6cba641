"""The examples that take a device give one answer, wherever they run."""

import functools
import re
import sys

import pytest
from launching import LAUNCHERS, ROOT, run
from melting import LAMMPS_MELT

SOLVERS = ["heat", "shallow_water", "tracers", "balanced_stencil", "edge_solver"]
# One job runs them all, since starting ranks takes longer than they do.
JOB = """
import runpy, sys
for line in sys.argv[1:]:
    sys.argv = line.split()
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.stdout.flush()
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    pytest.importorskip("scipy")
    (job := tmp_path_factory.mktemp("examples") / "job.py").write_text(JOB)

    @functools.cache
    def answers(library, ranks, *lines):
        launcher = LAUNCHERS[library](ranks) if library else [sys.executable]
        output = run([*launcher, job, *(f"{ROOT}/examples/{line}" for line in lines)])
        found = [list(map(float, each.split())) for each in re.findall("answer:(.*)", output)]
        assert len(found) == len(lines), output
        assert all(len(each) >= 2 and all(each) for each in found), output
        return found

    return answers


def compare(answers, library, ranks, devices):
    lines = [f"{name}.py --size 13 --steps 9" for name in SOLVERS]
    wanted = answers(None, 1, *lines) * len(devices)
    found = answers(library, ranks, *(f"{line} --device {on}" for on in devices for line in lines))
    for name, ours, theirs in zip(SOLVERS * len(devices), found, wanted, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-12), name


@pytest.mark.parametrize(
    ("library", "ranks"), [("mpi", 1), ("mpi", 2), ("mpi", 3), ("mpi", 4), ("torch", 2)]
)
def test_on_the_host_and_the_simulated_gpu(answers, library, ranks):
    compare(answers, library, ranks, ["cpu", "sim:0"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "ranks"), [("mpi", 1), ("mpi", 2), ("mpi", 3), ("mpi", 4), ("torch", 2)]
)
def test_on_a_gpu(answers, library, ranks):
    compare(answers, library, ranks, ["cuda:0"])


@pytest.mark.parametrize(
    ("ranks", "device"), [(3, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)]
)
def test_the_frameworks_examples(answers, ranks, device):
    pytest.importorskip("jax")
    names = ["cnn.py --steps 9", "graph_network.py --steps 9", "wave_inversion.py --descents 9"]
    found = answers("torch", ranks, *(f"{name} --size 13 --device {device}" for name in names))
    wanted = answers(None, 1, *(f"{name} --size 13" for name in names))
    for name, ours, theirs in zip(names, found, wanted, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-9), name


@pytest.mark.parametrize(("library", "ranks"), [(None, 1), ("mpi", 2), ("mpi", 3), ("mpi", 4)])
def test_the_melt_follows_lammps(answers, library, ranks, gpu):
    lines = [
        f"lennard_jones.py --size 5 --steps 40 --balance 25 --device {on}" for on in ("cpu", gpu)
    ]
    for found in answers(library, ranks, *lines):
        assert found == pytest.approx(LAMMPS_MELT[40], rel=1e-11)


def test_shallow_water_restarts_on_another_number_of_ranks(answers, gpu, tmp_path):
    pytest.importorskip("h5py")
    water, path = "shallow_water.py --size 13", tmp_path / "basin.h5"
    answers("mpi", 4, f"{water} --steps 30 --device {gpu} --save {path}")
    restarted = answers("mpi", 3, f"{water} --steps 20 --restart {path}")
    assert restarted[0] == pytest.approx(answers(None, 1, f"{water} --steps 50")[0], rel=1e-13)
