import tempfile
from pathlib import Path

import pytest
import simulated_nccl
from launching import world


@pytest.fixture
def comm():
    return world.comm


def pytest_collection_modifyitems(config, items):
    if world.library != "mpi":
        items[:] = [item for item in items if not item.get_closest_marker("mpi")]


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    # The other ranks would wait for this one for ever.
    if report.failed:
        print(f"\nrank {world.rank}: {report.nodeid}\n{report.longreprtext}", flush=True)
        world.abort()


@pytest.fixture
def folder(comm):
    with tempfile.TemporaryDirectory() as own:
        yield Path(world.gather(own)[0])
        world.barrier()


@pytest.fixture(params=["ipc", "nccl"])
def driven_for_real(request, comm, monkeypatch):
    # NCCL takes two ranks on one GPU only if it believes them to be on two nodes.
    monkeypatch.setenv("NCCL_HOSTID", f"rank{world.rank}")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    return request.param


@pytest.fixture
def driven(driven_for_real, gpu, folder, monkeypatch):
    """A transport that the GPU drives."""
    if driven_for_real == "nccl" and gpu.startswith("sim"):
        simulated_nccl.install(monkeypatch, folder)
    return driven_for_real
