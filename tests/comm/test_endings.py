"""No job hangs: not after an error, an early end, or calls that differ. A slow rank is no error.

These run under the launchers as users type them, with no `-m mpi4py`.
"""

import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from launching import finish, plain_mpiexec, run, script, start, torchrun

LAUNCHERS = {"mpi": plain_mpiexec, "torch": torchrun}
HEAD = """
import atexit, os, sys, threading, time
import numpy as np, dunnage as dn

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

rank = int(next(os.environ[n] for n in ("RANK", "PMI_RANK", "PMIX_RANK") if n in os.environ))
"""
RING = """
comm = dn.world()
halo, other = (dn.Halo.split(12, 1, comm, periodic=True) for _ in range(2))
u = np.ones(halo.shape)
"""


@pytest.fixture(params=LAUNCHERS)
def library(request):
    return request.param


@pytest.fixture
def job(tmp_path):
    """Gives a job's status and output."""

    def launch(library, ranks, *parts, **environment):
        path = script(tmp_path, "".join(map(textwrap.dedent, (HEAD, *parts))))
        process = start([*LAUNCHERS[library](ranks), path], **environment)
        output = finish(process, None, seconds=90)
        return process.returncode, output

    return launch


def test_an_error_on_one_rank_ends_the_job_and_keeps_the_users_hook_and_files(
    job, library, tmp_path
):
    code = f"""
        sys.excepthook = lambda *error: (say("own hook"), sys.__excepthook__(*error))
        if rank == 1:
            log = open({str(tmp_path / "log")!r}, "w")
            log.write("kept")
            typo
        halo.pad(u)
    """
    status, output = job(library, 3, RING, code)
    assert status
    assert "own hook" in output
    assert "NameError: name 'typo'" in output
    assert (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize(
    ("ending", "others"),
    [
        ("sys.exit(1)", "halo.pad(u)"),
        ("sys.exit('bad input')", "comm.native.Barrier()"),
        ("raise SystemExit(1)", "comm.allreduce(1)"),
        ("typo", "time.sleep(999)"),
        ("exit(1)", "comm.native.Barrier()"),
        ("threading.Timer(999, print).start(); typo", "comm.allreduce(1)"),
        ("try: typo\n    finally: sys.modules['mpi4py.MPI'].Finalize()", "comm.native.Barrier()"),
    ],
)
def test_every_way_to_fail_ends_an_mpi_job(job, ending, others):
    assert job("mpi", 2, RING, f"if rank:\n    {ending}\n{others}\n")[0]


@pytest.mark.parametrize("first", ["", "from mpi4py import MPI\n"])
def test_an_error_before_the_first_call_ends_the_job(job, first):
    status, output = job("mpi", 2, first, "if rank:\n    typo\ndn.world()\n")
    assert status
    assert "NameError" in output


def test_ranks_that_all_exit_keep_their_status_and_their_output(job):
    code = "time.sleep(0.3 * (not rank))\nsay('usage', rank)\nsys.exit(7)\n"
    status, output = job("mpi", 3, RING, code)
    assert (status, output.count("usage")) == (7, 3)
    assert "MPI_Abort" not in output.replace("MPI_ABORT", "MPI_Abort")


def test_an_exit_that_is_caught_or_a_test_that_fails_stops_no_rank(job, tmp_path):
    (tmp_path / "test_one.py").write_text("def test_one():\n    assert False\n")
    code = f"""
        import pytest
        if rank:
            try:
                sys.exit(3)
            except SystemExit as stop:
                assert stop.code == 3
            pytest.main(["-q", "-p", "no:cacheprovider", {str(tmp_path / "test_one.py")!r}])
        else:
            time.sleep(6)
            say("undisturbed")
    """
    status, output = job("mpi", 2, RING, code)
    assert (status, "1 failed" in output, "undisturbed" in output) == (0, True, True)


def test_an_exit_handler_from_before_the_import_may_wait_for_a_slow_rank(tmp_path):
    code = """
        import atexit, time

        @atexit.register
        def report():
            time.sleep(5 * comm.rank)
            print("total", comm.allreduce(1), flush=True)

        import dunnage as dn
        comm = dn.world()
    """
    assert run([*plain_mpiexec(2), script(tmp_path, code)]).count("2") == 2


def test_spawned_processes_that_end_are_no_ranks_that_have_ended(job):
    code = """
        from mpi4py import MPI
        child = "import dunnage; from mpi4py import MPI; MPI.Comm.Get_parent().Disconnect()"
        MPI.COMM_WORLD.Spawn(sys.executable, ["-c", child], 2).Disconnect()
        time.sleep(7 * rank)
        say("total", dn.world().allreduce(1))
    """
    status, output = job("mpi", 2, code)
    assert (status, output.count("total 2")) == (0, 2), output


def test_one_process_is_left_as_it_is():
    code = """if True:
        import sys
        before = sys.exit, sys.excepthook
        import dunnage as dn
        dn.world().allreduce(1)
        assert before == (sys.exit, sys.excepthook) and "mpi4py" not in sys.modules
    """
    run([sys.executable, "-c", code])


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("halo.pad(u)", "Halo.pad"),
        ("halo.gather(u, root=0)", "Halo.gather"),
        ("dn.Halo.split(9, 1, comm)", "Halo.split"),
    ],
)
def test_a_wait_for_a_rank_that_has_ended_raises(job, library, call, name):
    status, output = job(library, 2, RING, f"if not rank:\n    {call}\n")
    assert status
    assert re.search(rf"ConnectionError: rank 0 waits in Dunnage's {name} .* rank 1, which", output)


@pytest.mark.parametrize(
    "code",
    [
        "from mpi4py import MPI\nrank or dn.Halo.split(9, 1, MPI.COMM_WORLD)",
        "from mpi4py import MPI\nrank or dn.mpi.recv(MPI.COMM_WORLD, 1, np.ones(3))",
        "from mpi4py import MPI\nrank or dn.mpi.send(MPI.COMM_WORLD, 1, np.ones(1 << 20))",
        RING + "from mpi4py import MPI\nMPI.Finalize() if rank else halo.pad(u)",
        RING + "plan = halo.plan(dn.asarray(halo.pad(u), 'sim:0'))\nrank or plan.run()",
        RING + "plan = halo.plan(dn.asarray(halo.pad(u), 'sim:0'))\n"
        "if not rank:\n    plan.run(stream := dn.Stream('sim:0'))\n    stream.synchronize()",
    ],
    ids=["first constructor", "recv", "send", "finalize", "plan", "stream"],
)
def test_other_waits_for_an_mpi_rank_that_has_ended(job, code):
    status, output = job("mpi", 2, code)
    assert status
    assert "rank 1, which has ended" in output


def test_the_first_constructor_hears_of_a_torch_rank_that_has_ended(job):
    code = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        rank or dn.Halo.split(9, 1, dist.group.WORLD)
        dist.destroy_process_group()
    """
    status, output = job("torch", 2, code)
    assert status
    assert "rank 1, which has ended" in output


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_in_different_calls_raise_and_name_the_calls(job, library, ranks):
    code = """
        def objects():
            own = dn.Communicator(dn.world())
            halo, other = (dn.Halo.split(12, 1, own, periodic=True) for _ in range(2))
            array = dn.ShardedArray.zeros(12, comm=own)
            u = np.ones(halo.shape)
            for _ in range(4):
                halo.pad(u)
            return locals()

        for first, rest in [
            ("halo.gather(u, root=0)", "halo.pad(u)"),
            ("halo.pad(u)", "own.allreduce(1.0)"),
            ("halo.pad(u), other.pad(u)", "other.fold(np.pad(u, 1)), halo.pad(u)"),
            ("array.gather()", "dn.Halo.split(9, 1, own)"),
        ]:
            try:
                eval(rest if rank else first, globals() | objects())
            except dn.OutOfStepError as error:
                say("raised", error)
        say("total", dn.world().allreduce(1))
    """
    status, output = job(library, ranks, code)
    assert (status, output.count(f"total {ranks}")) == (0, ranks), output
    errors = [line for line in output.splitlines() if line.startswith("raised")]
    for first, rest in [
        ("Halo.gather", "Halo.pad"),
        ("Halo.pad", "Communicator.allreduce"),
        ("Halo.pad", "Halo.fold"),
        ("ShardedArray.gather", "Halo.split"),
    ]:
        calls = rf"rank 0 waits for rank \d in Dunnage's {first} .*; rank \d waits .*'s {rest} "
        assert sum(bool(re.search(calls, error)) for error in errors) == ranks, output


def test_a_cycle_through_two_communicators(job):
    code = """
        second = dn.Communicator(comm.native.Dup())
        (second if rank else comm).allreduce(1)
    """
    status, output = job("mpi", 2, RING, code)
    assert status
    assert "the ranks wait for each other in different calls" in output


def test_a_slow_rank_is_waited_for_and_named_once_after_a_minute(tmp_path):
    code = """
        time.sleep(66 * (rank == 2))
        halo.pad(u)
        say("total", comm.allreduce(1))
    """
    path = script(tmp_path, HEAD + RING + textwrap.dedent(code))
    commands = [[*launcher(3), path] for launcher in LAUNCHERS.values()]
    with ThreadPoolExecutor() as at_once:
        outputs = list(at_once.map(run, commands))
    for output in outputs:
        assert output.count("total 3") == 3
        for rank in (0, 1):
            said = f"rank {rank} has waited 60 s for rank 2 in Dunnage's Halo.pad"
            assert output.count(said) == 1


def test_a_slow_thread_or_a_started_exchange_is_no_deadlock(job, library):
    code = """
        if rank:
            timer = threading.Timer(4, halo.pad, [u])
            timer.daemon = True
            timer.start()
            other.pad(u)
            timer.join()
        else:
            halo.pad(u), other.pad(u)
        pending = halo.start(np.pad(u, 1))
        time.sleep(3 * (rank == 2))
        if rank:
            comm.allreduce(1), pending.wait()
        else:
            pending.wait(), comm.allreduce(1)
    """
    status, output = job(library, 3, RING, code)
    assert status == 0, output


def test_a_forked_child_raises_and_leaves_its_parent_unharmed(job, library):
    code = """
        import multiprocessing
        array = dn.ShardedArray.zeros(12, comm=comm)
        for _ in range(5):
            halo.pad(u)

        def child():
            calls = [lambda: halo.pad(-u), lambda: comm.allreduce(1), array.gather]
            for call in [*calls, lambda: dn.Halo.split(9, 1, comm)]:
                try:
                    call()
                except ValueError as error:
                    say(error)
            halo.close()
            say("alone", dn.Halo.split(2, 1).pad(np.ones(2)).sum(), dn.world().rank == rank)

        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
        for step in range(3):
            assert halo.pad(u * rank + step)[0] == 1 - rank + step
    """
    status, output = job(library, 2, RING, code)
    assert (status, output.count("was forked"), output.count("alone 2.0 True")) == (0, 8, 2), output


def test_process_groups_that_are_destroyed_leave_no_files_and_no_threads(job):
    code = """
        import torch.distributed as dist
        dist.init_process_group("gloo")

        def used():
            dist.barrier()
            time.sleep(2)
            return np.array([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])

        def once():
            group = dist.new_group()
            halo, comm = dn.Halo.split(12, 1, group, periodic=True), dn.Communicator(group)
            for _ in range(5):
                halo.pad(np.ones(6)), comm.allreduce(np.ones(3))
            dn.ShardedArray.zeros(12, comm=comm).gather()
            dist.destroy_process_group(group)

        once()
        before = used()
        for _ in range(10):
            once()
        say("more", *np.maximum(used() - before, 0))
        dist.destroy_process_group()
    """
    status, output = job("torch", 2, code)
    assert (status, output.count("more 0 0")) == (0, 2), output


def test_mpichs_launcher_with_a_port(tmp_path):
    command = plain_mpiexec(2, "-pmi-port")
    if "HYDRA" not in run([command[0], "--version"]):
        pytest.skip("is about MPICH's launcher")
    code = "import dunnage as dn; print('size', dn.world().size, flush=True)"
    assert run([*command, script(tmp_path, code)]).count("2") == 2


@pytest.mark.parametrize(
    "setting", ["SLURM_STEP_NUM_TASKS=4", "MV2_COMM_WORLD_SIZE=2", "FLUX_JOB_SIZE=3"]
)
@pytest.mark.parametrize("call", ["dn.world()", "dn.Halo.split(9, 1, MPI.COMM_WORLD)"])
def test_a_launcher_that_mpi_does_not_understand_is_refused(setting, call):
    pytest.importorskip("mpi4py")
    name, value = setting.split("=")
    code = f"import os, dunnage as dn; from mpi4py import MPI; os.environ[{name!r}] = {value!r}; "
    output = finish(start([sys.executable, "-c", code + call]), 1)
    assert f"several ranks ({setting}), but MPI_COMM_WORLD has one" in output


@pytest.mark.parametrize(
    ("settings", "last_line"),
    [
        ({"PMIX_RANK": "0"}, "1"),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "1"}, "1"),
        ({"OMPI_COMM_WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "4"}, "1"),
        ({"PMIX_RANK": "1"}, "ImportError"),
    ],
)
def test_one_task_needs_no_mpi(settings, last_line):
    code = "import sys; sys.modules['mpi4py'] = None; import dunnage as dn; print(dn.world().size)"
    output = finish(start([sys.executable, "-c", code], **settings), None)
    assert output.splitlines()[-1].startswith(last_line)
