"""Each rank has a simulated GPU of its own, and takes the ways that real ones would."""

from pathlib import Path

import numpy as np
import pytest
import simulated_nccl
from launching import world

import dunnage as dn
from dunnage.comm.transports import nccl

GPU = f"sim:{world.rank}"
WANTED = [(world.rank + n) % world.size for n in (-1, 0, 1)]


@pytest.fixture(autouse=True)
def with_nccl(folder, monkeypatch):
    if world.size == 1:
        pytest.skip("one rank has no peers")
    simulated_nccl.install(monkeypatch, folder)


def ring(comm):
    return dn.Halo.grid((1,), 1, comm, periodic=True)


def field():
    return dn.asarray(np.array([-1.0, world.rank, -1]), GPU)


def test_a_blocking_exchange_between_the_gpus_of_a_node_uses_ipc(comm):
    with ring(comm) as halo:
        for _ in range(4):
            halo.exchange(u := field())
            assert dn.asarray(u, "cpu").tolist() == WANTED
        assert set(halo.transports.values()) == {"ipc"}


def test_a_halo_that_serves_two_gpus_in_turn_keeps_one_block_on_each(comm, monkeypatch):
    fields = [dn.asarray(np.ones(3), f"sim:{n}") for n in range(2)]
    with ring(comm) as halo:
        for turn in range(8):
            halo.exchange(fields[turn % 2])
            if turn == 1:
                monkeypatch.setattr("dunnage.comm.transports.gpu_blocks.take_block", None)
        assert set(halo.transports.values()) == {"ipc"}


def test_gpu_blocks_that_do_not_last_are_unmapped_and_freed(comm, monkeypatch):
    monkeypatch.setattr("dunnage.comm.transports.gpu_blocks._ALL_LASTING_BYTES", 0)

    def mappings():
        with ring(comm) as halo:
            for _ in range(3):
                halo.exchange(dn.empty((3, 700_001), "f8", GPU))
        ring(comm)
        return Path("/proc/self/maps").read_text().count("dunnage-")

    assert max(mappings(), mappings()) >= max(mappings(), mappings())


def test_all_objects_share_one_nccl_communicator(comm, monkeypatch):
    started, start = [], nccl.NcclCommunicator
    monkeypatch.setattr(nccl, "NcclCommunicator", lambda *both: started.append(1) or start(*both))
    for _ in range(4):
        with ring(comm) as halo:
            (plan := halo.plan(u := field())).run()
            assert set(plan.transports.values()) == {"nccl"}
        assert dn.asarray(u, "cpu").tolist() == WANTED
    assert len(started) == 1


def test_plans_that_share_nccl_and_run_in_different_orders_raise(comm):
    plans = [ring(comm).plan(field()) for _ in range(2)]
    with pytest.raises(dn.OutOfStepError, match=r"different orders|NCCL was stopped|failed"):
        list(map(dn.ExchangePlan.run, plans[:: -1 if world.rank else 1]))
    world.barrier()
    with ring(comm) as halo:
        halo.plan(u := field()).run()
    assert dn.asarray(u, "cpu").tolist() == WANTED
