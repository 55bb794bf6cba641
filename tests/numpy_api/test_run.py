"""`dunnage run`: one script on several ranks, and each way in which that can end."""

import os
import signal
import subprocess
import sys
import time

import pytest
from launching import ENVIRONMENT, LAUNCHERS, ROOT, finish, plain_mpiexec, run, script, start

RUN = ["-m", "dunnage", "run"]
TESTS = [
    "-m",
    "pytest",
    "-q",
    "-x",
    "-p",
    "no:cacheprovider",
    "tests/numpy_api/test_random_programs.py",
]
START = """
    import os, sys, time
    import dunnage as dn, dunnage.numpy as np
    from dunnage.numpy.recording.settings import settings
    from on_workers import limit_memory, process_of

    leader, u = settings.default.leader, np.zeros((300, 300))
    print("ranks", *leader.ask(process_of).values(), flush=True)

    def step():
        u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4 + 1
"""


def command(ranks, *arguments):
    plain_mpiexec(ranks)
    return [sys.executable, *RUN, "-n", ranks, *arguments]


def next_line(job):
    """With no buffer, in which the lines after it would be lost."""
    line = b""
    while not line.endswith(b"\n"):
        line += os.read(job.stdout.fileno(), 1) or pytest.fail("the job has ended")
    return line


def started(folder, code, ranks=2, launcher=None):
    """The job, and its ranks' processes."""
    path = script(folder, START + code)
    job = start(command(ranks, path) if launcher is None else [*launcher(ranks), *RUN, path])
    while not (line := next_line(job)).startswith(b"ranks"):
        pass
    return job, list(map(int, line.split()[1:]))


def assert_all_end(processes):
    for _ in range(200):
        if not any(os.path.exists(f"/proc/{each}/exe") for each in processes):
            return
        time.sleep(0.05)
    pytest.fail("a rank is still running")


@pytest.mark.parametrize(("library", "ranks"), [("mpi", 3), ("mpi", 4), ("torch", 2)])
def test_random_programs_and_split_arrays(library, ranks):
    launcher = plain_mpiexec(ranks) if library == "mpi" else LAUNCHERS[library](ranks)
    more = ["tests/numpy_api/test_split.py"] * (ranks == 4)
    settings = {"DUNNAGE_TEST_DEVICES": "cpu", "DUNNAGE_TEST_EXAMPLES": "24"}
    assert " passed" in run([*launcher, *RUN, *TESTS, *more], **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("library", LAUNCHERS)
def test_two_ranks_share_a_gpu(library):
    launcher = plain_mpiexec(2) if library == "mpi" else LAUNCHERS[library](2)
    tests = [*TESTS, "tests/numpy_api/test_split.py"]
    settings = {"DUNNAGE_TEST_DEVICES": "cuda:local", "DUNNAGE_TEST_EXAMPLES": "40"}
    assert " passed" in run([*launcher, *RUN, *tests], **settings)


def test_the_script_runs_once_as_under_python(tmp_path):
    code = """
    from mpi4py import MPI
    import atexit, pickle

    class Own:
        pass

    atexit.register(lambda: pickle.dumps(Own()) and print("at exit", u.sum()))
    step()
    print(__name__, sys.argv[1:], sys.path[0], input(), dn.world().size, MPI.COMM_WORLD.size)
    before = leader.ask(process_of, time.process_time)
    time.sleep(1.5)
    after = leader.ask(process_of, time.process_time)
    assert after[1] - before[1] < 0.15, "an idle rank spins"
    sys.exit(7)
    """
    arguments = command("2", script(tmp_path, START + code), "-n", "3", "--help")
    environment = ENVIRONMENT | {"DUNNAGE_TIMEOUT": "1"}
    job = subprocess.run(
        arguments, input="typed\n", capture_output=True, text=True, env=environment
    )
    assert (job.returncode, job.stderr) == (7, "")
    expected = [f"__main__ ['-n', '3', '--help'] {tmp_path} typed 1 1", f"at exit {298.0**2}"]
    assert job.stdout.splitlines()[1:] == expected


@pytest.mark.parametrize("launcher", [None, plain_mpiexec])
def test_an_exception_gives_the_scripts_own_traceback(tmp_path, launcher):
    job, processes = started(tmp_path, "    step(); u[300]", launcher=launcher)
    output = finish(job, 1)
    assert output.count("Traceback") == output.count("IndexError: index 300") == 1
    assert "runpy" not in output
    assert_all_end(processes)


def test_ctrl_c_reaches_the_script_which_can_still_use_its_arrays(tmp_path):
    code = """
    try:
        while True:
            step()
            print("going", u.max() > 0, flush=True)
    finally:
        print("symmetric", np.array_equal(u, u[::-1]), flush=True)
    """
    job, processes = started(tmp_path, code)
    next_line(job)
    os.killpg(job.pid, signal.SIGINT)
    output = finish(job, 130)
    assert "symmetric True" in output
    assert output.count("KeyboardInterrupt") == 1
    assert_all_end(processes)


@pytest.mark.parametrize("victim", [0, 1, "launcher"])
def test_a_killed_process_ends_the_job(tmp_path, victim):
    job, processes = started(tmp_path, "    while True: step()")
    os.kill(job.pid if victim == "launcher" else processes[victim], signal.SIGKILL)
    output = finish(job, -9 if victim == "launcher" else 1)
    assert victim == "launcher" or f"dunnage: rank {victim} ended early" in output
    assert_all_end(processes)


def test_a_full_device_on_one_rank_is_an_error_in_the_script(tmp_path):
    code = """
    np.synchronize()
    leader.ask(limit_memory, 100 << 20, [1])
    try:
        np.ones((6000, 6000)).cumsum(0)
    except MemoryError as error:
        print(error)
    step()
    print(u.max())
    late = np.ones((6000, 6000)) + 1
    np.synchronize()
    """
    job, processes = started(tmp_path, code)
    first, second, *_, last = finish(job, 1).splitlines()
    assert first.startswith("on rank 1: Unable to allocate")
    assert (second, last) == ("1.0", f"MemoryError: {first}")
    assert_all_end(processes)


def test_an_array_that_no_rank_could_hold_is_made_stepped_reduced_and_saved(tmp_path):
    code = f"""
    step(); np.synchronize()
    leader.ask(limit_memory, 250 << 20, range(4))
    u = np.random.default_rng(0).random((6400, 6400))
    assert u.nbytes > 300 << 20
    corner = np.array(u[3198:3203, 3198:3203])
    step()
    np.save("{tmp_path}/u", u)
    mean, value = u.mean(), u[3200, 3200]
    assert "..." in repr(u)
    u = corner
    step()
    assert value == u[2, 2] and abs(mean - 1.5) < 1e-3
    assert np.load("{tmp_path}/u.npy").mean() == mean
    """
    finish(started(tmp_path, code, 4)[0])


def test_memory_stays_flat_in_a_long_loop(tmp_path):
    code = """
    from on_workers import objects
    def run(steps):
        for n in range(steps):
            u[0] = np.roll(u[1], 1) * n + np.arange(300)
            step()
            n % 3 or u.max()
        return leader.ask(process_of, objects)

    run(30)
    before, after = run(30), run(600)
    assert all(after[n] - before[n] < 100 for n in after), (before, after)
    """
    finish(started(tmp_path, code)[0])


def test_a_program_that_every_rank_runs_alone_is_told_of_dunnage_run(tmp_path):
    path = script(tmp_path, "import dunnage.numpy as np; print(np.ones((300, 300)).sum())")
    output = run([*plain_mpiexec(2), path])
    assert (output.count("90000.0"), output.count("`dunnage run`")) == (2, 1)


def test_a_flow_restarts_on_another_number_of_ranks(tmp_path):
    flow, small = ROOT / "examples/shear_layer.py", {"DUNNAGE_SPLIT_BYTES": "0"}
    options = ["--size", 24, "--steps", 4, "--every", 2, "--snapshots", tmp_path]
    whole = run(command(2, flow, *options), **small)
    rest = run(command(3, flow, "--restart", tmp_path / "step-000002", "--steps", 2), **small)
    answers = [list(map(float, text.split("answer:")[1].split())) for text in (whole, rest)]
    assert answers[0] == pytest.approx(answers[1], rel=1e-13)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["none.py"], "none.py: no such script"), (["--devices", "gpu", __file__], "unknown device")],
)
def test_a_wrong_command_is_refused_once(arguments, message):
    assert finish(start(command(2, *arguments)), 1).count(message) == 1
