"""Runs the tests in ranks/, and some programs, under mpiexec and torchrun."""

import json
import re
import sys
from pathlib import Path

import pytest
from launching import LAUNCHERS, ROOT, finish, free_port, mpiexec, run, script, start, torchrun


def suite(library, ranks, marks, **environment):
    files = sorted(ROOT.glob("tests/ranks/on_*.py"))
    files = [file for file in files if library == "mpi" or file.stem != "on_messages"]
    options = ["-x", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks]
    command = [*LAUNCHERS[library](ranks), "-m", "pytest", *options, *files]
    assert finish(start(command, **environment), seconds=570).count(" passed") == ranks


# With more ranks than cores, and beside other tests, this takes minutes.
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("library", "ranks"), [("mpi", 1), ("mpi", 2), ("mpi", 3), ("mpi", 4), ("torch", 3)]
)
def test_on_the_host_and_the_simulated_gpu(library, ranks):
    # The simulated GPU's cases double the time, so of the larger jobs only one has them.
    host_only = library == "mpi" and ranks > 2
    suite(library, ranks, "not gpu", PYTEST_ADDOPTS="-k 'not sim:0'" * host_only)


@pytest.mark.gpu
@pytest.mark.parametrize("library", LAUNCHERS)
def test_two_ranks_on_one_gpu(library):
    suite(library, 2, "gpu", DUNNAGE_TEST_BACKEND="nccl")


@pytest.mark.parametrize("library", LAUNCHERS)
def test_the_commands_find_their_ranks(library):
    arguments = ["-m", "dunnage", "nbody", "--plummer", 50, "--steps", 5, "--json"]
    outputs = [
        run([*launcher, *arguments]) for launcher in ([sys.executable], LAUNCHERS[library](3))
    ]
    one, three = (json.loads(text[text.index("{") :])["reports"][-1] for text in outputs)
    assert three["energy"] == pytest.approx(one["energy"], rel=1e-13)
    output = run([*LAUNCHERS[library](3), "-m", "dunnage", "info"])
    assert output.count("3 rank(s) of") == 1
    assert re.search("from cpu +shared to ranks 1 to 2", output)


def test_27_ranks_with_many_halos_stay_within_their_limits(tmp_path):
    code = """
        import os, resource
        import numpy as np, dunnage as dn
        from mpi4py.MPI import COMM_WORLD as comm

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        whole = np.pad(np.arange(12.0**3).reshape(12, 12, 12), 1, "wrap")
        wanted = whole[tuple(slice(4 * n, 4 * n + 6) for n in np.unravel_index(comm.rank, [3] * 3))]

        def exchanged(halo):
            halo.exchange(u := np.pad(wanted[1:-1, 1:-1, 1:-1], 1))
            assert np.array_equal(u, wanted)
            return halo

        first = dn.Halo.grid((4, 4, 4), 1, comm, periodic=True)
        for _ in range(5):
            exchanged(first)
        assert list(first.transports.values()) == ["shared"] * 26
        files, memory = len(os.listdir("/proc/self/fd")), resident()
        halos = [exchanged(dn.Halo.grid((4, 4, 4), 1, comm, periodic=True)) for _ in range(45)]
        assert len(os.listdir("/proc/self/fd")) < files + 130
        assert resident() - memory < len(halos) << 20
        print("fine")
    """
    assert run([*mpiexec(27), script(tmp_path, code)]).count("fine") == 27


def test_a_rank_that_dies_leaves_an_error_and_no_shared_memory(tmp_path):
    """With no launcher, which would end the other ranks first."""
    torchrun(3)
    code = """
        import os, signal
        import numpy as np, dunnage as dn
        from launching import world

        halo = dn.Halo.grid((4, 9999), 1, world.comm, (3, 1), periodic=True)
        try:
            for step in range(99):
                halo.exchange(np.zeros((6, 10001)))
                if (step, world.rank) == (9, 2):
                    assert set(halo.transports.values()) == {"shared"}
                    os.kill(os.getpid(), signal.SIGKILL)
        except (ConnectionError, TimeoutError, ValueError) as error:
            print("raised:", error)
    """
    path, names = script(tmp_path, code), set(Path("/dev/shm").iterdir())
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    jobs = [
        start([sys.executable, path], RANK=str(n), DUNNAGE_TIMEOUT="60", **place) for n in range(3)
    ]
    outputs = [finish(job, status) for job, status in zip(jobs, (0, 0, -9), strict=True)]
    assert all("raised:" in output for output in outputs[:2])
    assert "rank 2" in outputs[0] + outputs[1]
    assert not [name for name in set(Path("/dev/shm").iterdir()) - names if "dunnage" in name.name]


@pytest.mark.parametrize("library", LAUNCHERS)
def test_a_rank_may_end_before_its_peer_has_taken_its_values_or_heard_of_its_timeout(
    tmp_path, library
):
    code = """
        import contextlib, os, time
        import numpy as np, dunnage as dn
        from launching import world

        points, u = {1 - world.rank: range(1 << 22)}, np.full(1 << 22, world.rank + 1.0)
        lists = ({}, points) if world.rank else (points, {})
        first, second = (dn.Halo.from_lists(*lists, world.comm) for _ in range(2))
        pending = first.start(u)
        time.sleep(world.rank)
        pending.wait()
        assert u.min() == u.max() == 1
        os.environ["DUNNAGE_TIMEOUT"] = "9" if world.rank else "0.1"
        with contextlib.suppress(TimeoutError, ValueError, ConnectionError):
            time.sleep(world.rank)
            second.exchange(u)
        print("ended")
        del os.environ["DUNNAGE_TIMEOUT"]
    """
    assert run([*LAUNCHERS[library](2), script(tmp_path, code)]).count("ended") == 2


def test_over_tcp_a_sender_that_goes_on_computing_holds_nobody_up(tmp_path):
    code = f"""
        import pathlib, time
        import numpy as np, dunnage as dn
        from mpi4py.MPI import COMM_WORLD as comm

        points, done = {{1 - comm.rank: range(1 << 22)}}, pathlib.Path({str(tmp_path / "done")!r})
        lists = ({{}}, points) if comm.rank else (points, {{}})
        halo = dn.Halo.from_lists(*lists, comm, transport="mpi")
        halo.exchange(np.ones(1 << 22))
        if comm.rank:
            done.touch()
        assert any(done.exists() or time.sleep(0.05) for _ in range(1200))
    """
    tcp = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    run([*mpiexec(2), script(tmp_path, code)], **tcp)


def test_a_communicator_from_a_session_needs_no_world(tmp_path):
    code = """
        import mpi4py
        mpi4py.rc.initialize = False
        import numpy as np, dunnage as dn
        from mpi4py import MPI

        if MPI.Get_version() < (4, 0) and MPI.get_vendor() < ("Open MPI", (5,)):
            raise SystemExit(print("fine"))
        session = MPI.Session.Init()
        ranks = MPI.Group.Create_from_session_pset(session, "mpi://WORLD")
        comm, u = MPI.Intracomm.Create_from_group(ranks, "a test"), np.zeros(3)
        u[1] = comm.rank + 1
        dn.mpi.sendrecv(comm, 1 - comm.rank, u[1:2], 1 - comm.rank, u[:1], tag=30_000)
        assert u[0] == 2 - comm.rank
        with dn.Halo.grid((1,), 1, comm, (2,), periodic=True) as halo:
            for _ in range(4):
                halo.exchange(u)
        assert u[2] == 2 - comm.rank
        comm.Free()
        ranks.Free()
        session.Finalize()
        print("fine")
    """
    assert run([*mpiexec(2), script(tmp_path, code)]).count("fine") == 2


def test_a_notice_on_a_freed_communicator_never_reaches_a_new_one(tmp_path):
    code = """
        import contextlib, gc, os
        import numpy as np, dunnage as dn
        from mpi4py.MPI import COMM_WORLD as world

        pairs, comm = [world.Split(world.rank > 0) for _ in range(2)], world.Dup()
        halo = dn.Halo.split(12, 1, comm, periodic=True, transport="mpi")
        halo.pad(np.ones(4))
        world.Barrier()
        if not world.rank:
            os.environ["DUNNAGE_TIMEOUT"] = "0.1"
            with contextlib.suppress(TimeoutError):
                halo.pad(np.ones(4))
        world.Barrier()
        halo.close()
        comm.Free()
        del halo
        for pair in pairs if world.rank else ():
            gc.collect()
            ring = dn.Halo.split(2, 1, pair, periodic=True, transport="mpi")
            assert ring.pad(np.array([pair.rank]))[0] == 1 - pair.rank
        print("fine")
    """
    assert run([*mpiexec(3), script(tmp_path, code)]).count("fine") == 3


def test_a_backward_pass_on_a_thread_that_mpi_forbids_is_refused(tmp_path):
    pytest.importorskip("torch")
    code = """
        import mpi4py
        mpi4py.rc.thread_level = "funneled"
        from concurrent.futures import ThreadPoolExecutor
        import torch, dunnage as dn, dunnage.torch as dt
        from mpi4py import MPI

        loss = dt.pad(dn.Halo.split(4, 1, dn.world()), torch.ones(2, requires_grad=True)).sum()
        error = ThreadPoolExecutor().submit(loss.backward).exception()
        print((MPI.Query_thread() > MPI.THREAD_FUNNELED) != ("THREAD_SERIALIZED" in str(error)))
    """
    assert run([*mpiexec(2), script(tmp_path, code)]).count("True") == 2


@pytest.mark.parametrize(("gpus", "backend"), [(1, "gloo"), (2, "cpu:gloo,cuda:nccl")])
def test_the_default_process_group_has_nccl_if_each_rank_has_a_gpu(tmp_path, gpus, backend):
    code = f"""
        import torch, dunnage as dn

        real = torch.distributed.init_process_group
        torch.distributed.init_process_group = lambda name: print(f"<{{name}}>") or real("gloo")
        torch.distributed.is_nccl_available, torch.cuda.device_count = lambda: True, lambda: {gpus}
        assert dn.world().allreduce(1) == 2
    """
    assert run([*torchrun(2), script(tmp_path, code)]).count(f"<{backend}>") == 2


@pytest.mark.gpu
def test_the_default_process_group_sums_on_the_gpu(tmp_path):
    code = """
        import os, torch, dunnage as dn
        # NCCL takes two ranks on one GPU only if it believes them to be on two nodes.
        os.environ["NCCL_HOSTID"] = os.environ["RANK"]
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        x, count, torch.cuda.device_count = torch.ones(3).cuda(), torch.cuda.device_count, lambda: 2
        comm, torch.cuda.device_count = dn.world(), count
        torch.distributed.all_reduce(x)
        with comm.split(0) as part:
            assert part.allreduce(x).tolist() == [4, 4, 4]
        print(torch.distributed.get_backend_config())
    """
    assert "cuda:nccl" in run([*torchrun(2), script(tmp_path, code)])
