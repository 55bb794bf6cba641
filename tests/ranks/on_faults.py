"""After a timeout or Ctrl-C an object raises on every rank, and the others work on."""

import os
import signal
import threading
import time
import warnings
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from gravitation import mixed_bodies
from launching import world

import dunnage as dn

X = np.arange(24_000.0).reshape(12, -1)
# Enough for news of a fault to reach all ranks.
NEWS_SECONDS = 0.3


@pytest.fixture(autouse=True)
def several_ranks():
    if world.size == 1:
        pytest.skip("one rank waits for no other")


@contextmanager
def ctrl_c_after(seconds):
    entered, caught = threading.Event(), threading.Event()

    def press():
        entered.wait()
        # Python drops a KeyboardInterrupt that meets a finalizer, so it may take a second one.
        for pause in (seconds, 5):
            if not caught.wait(pause):
                os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Thread(target=press).start()
        entered.set()
        yield
        time.sleep(10)
    caught.set()


@pytest.fixture(params=["timeout", "ctrl-c"])
def cut_short(request, monkeypatch):
    """Rank 0 makes a call that no other rank joins."""

    def cut(call):
        world.barrier()
        if world.rank == 0 and request.param == "ctrl-c":
            with ctrl_c_after(0.2):
                call()
        elif world.rank == 0:
            monkeypatch.setenv("DUNNAGE_TIMEOUT", "0.2")
            with pytest.raises(TimeoutError, match=r"waited for ranks? [1-3].* for over 0.2 s"):
                call()
            monkeypatch.delenv("DUNNAGE_TIMEOUT")
        world.barrier()
        time.sleep(NEWS_SECONDS)

    return cut


def ring(comm, **options):
    return dn.Halo.grid((1,), 1, comm, periodic=True, **options)


def check_works(halo, value=0):
    halo.exchange(u := np.array([0, value + world.rank, 0]))
    assert (u - value).tolist() == [(world.rank + n) % world.size for n in (-1, 0, 1)]


def broken():
    return pytest.raises((ValueError, TimeoutError), match="out of step")


@pytest.mark.parametrize("earlier", [0, 5])
def test_a_halo_gives_no_stale_ghosts(comm, cut_short, earlier):
    halo, other = ring(comm), ring(comm)
    for _ in range(earlier):
        check_works(halo)
    cut_short(lambda: check_works(halo, 100))
    for _ in range(2):
        u = np.array([-1, 0, -1])
        with broken():
            halo.exchange(u)
        assert u.tolist() == [-1, 0, -1]
    halo.close()
    check_works(other)
    check_works(ring(comm))


def test_a_constructor_that_was_left_never_began(comm, cut_short):
    other = ring(comm)
    cut_short(lambda: ring(comm))
    check_works(ring(comm))
    check_works(other)


@pytest.mark.parametrize("call", ["gather", "reshard"])
def test_a_sharded_array_breaks_alone(comm, cut_short, call):
    a, b = (dn.ShardedArray.from_array(x, halo=1, comm=comm) for x in (X, -X))
    cut_short(getattr(a, call))
    assert np.array_equal(b.reshard(axis=1).gather(), -X)
    with broken():
        a.gather()
    a.close()


def test_a_simulation_breaks_alone(comm, cut_short):
    first, second = (dn.nbody.Simulation(mixed_bodies(20), comm=comm) for _ in range(2))
    cut_short(first.step)
    second.step(2)
    with broken():
        first.step()
    assert len(set(world.gather(second.energy()))) == 1


def test_ctrl_c_at_any_moment_of_a_loop(comm):
    for turn in range(8):
        a, b = (dn.ShardedArray.from_array(x, halo=1, comm=comm) for x in (X, -X))
        halo = ring(comm)
        world.barrier()
        # Ranks that hear of another's Ctrl-C before their own get an error.
        with ctrl_c_after(0.01 + 0.0013 * turn * (1 + world.rank)), suppress(ValueError):
            for n in range(10**6):
                check_works(halo, 10 * n) if turn % 2 else a.reshard(axis=1).gather()
        world.barrier()
        assert np.array_equal(b.gather(), -X)
        check_works(ring(comm))


def test_an_ordinary_error_from_a_signal_handler_breaks_an_object_as_ctrl_c_does(comm, monkeypatch):
    def alarm(*arguments):
        raise LookupError("time is up")

    def signalled(*arguments):
        signal.raise_signal(signal.SIGUSR1)

    a, before = dn.ShardedArray.from_array(X, comm=comm), signal.signal(signal.SIGUSR1, alarm)
    if world.rank == 0:
        # Between two collective steps, where an error of its own cannot arise.
        monkeypatch.setattr(type(a._storage), "read", signalled)
    with pytest.raises(LookupError) if world.rank == 0 else broken():
        a.gather()
    signal.signal(signal.SIGUSR1, before)
    with broken():
        a.gather()


def test_a_stream_that_waits_too_long_goes_on_with_nan(comm, gpu, driven, monkeypatch):
    u, stream = dn.asarray(np.ones(3), gpu), dn.Stream(gpu)
    with ring(comm, transport=driven) as halo:
        halo.plan(u).run()
        world.barrier()
        monkeypatch.setenv("DUNNAGE_TIMEOUT", "30" if world.rank else "4")
        plan = halo.plan(u)
        plan.run(stream)
        stream.synchronize()
        world.barrier()
        if world.rank == 0:
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                for _ in range(3):
                    plan.run(stream)
                stream.synchronize()
            assert "results are void" in str(warned[0].message)
            assert np.isnan(dn.asarray(u, "cpu")[[0, 2]]).all()
        world.barrier()
        time.sleep(NEWS_SECONDS)
        for call in (plan.check, lambda: plan.run(stream)):
            with broken():
                call()
    monkeypatch.delenv("DUNNAGE_TIMEOUT")
    check_works(ring(comm))


def test_a_plan_that_the_host_waits_for_leaves_no_stream_waiting(comm, gpu, driven, cut_short):
    with ring(comm, transport=driven) as halo:
        plan = halo.plan(dn.asarray(np.ones(3), gpu))
        cut_short(plan.run)
        with broken():
            plan.run()
    dn.release_memory()


def test_a_bad_timeout_is_refused_on_all_ranks(comm, monkeypatch):
    world.barrier()
    monkeypatch.setenv("DUNNAGE_TIMEOUT", "soon" if world.rank == 1 else "")
    with pytest.raises(ValueError, match="DUNNAGE_TIMEOUT must be a positive number"):
        ring(comm)


def test_a_sender_has_finished_when_its_exchange_returns(comm):
    send, recv = ({1: range(1 << 21)}, {}) if world.rank == 0 else ({}, {0: range(1 << 21)})
    with dn.Halo.from_lists(
        *((send, recv) if world.rank < 2 else ({}, {})), comm, transport="mpi"
    ) as halo:
        halo.exchange(np.ones(1 << 21))
        assert not dn.comm.links._unsent


def test_a_queued_run_that_fails_on_one_rank_never_meets_another_run(comm, gpu):
    with ring(comm) as halo:
        plan = halo.plan(dn.asarray(np.ones(3), gpu))
        world.barrier()
        if world.rank == 0:
            with pytest.raises(TypeError, match="stream must be"):
                plan.run("none")
        world.barrier()
        with broken():
            plan.run()


@pytest.mark.parametrize("make", [ring, dn.Communicator])
def test_a_constructor_that_has_returned_on_one_rank_returns_on_all(comm, monkeypatch, make):
    step = dn.comm.Meeting._step

    def slow_step(*arguments):
        values = step(*arguments)
        time.sleep(0.05)
        return values

    def call():
        return made.exchange(np.ones(3)) if make is ring else made.allreduce(1)

    if world.rank == 1:
        monkeypatch.setattr(dn.comm.Meeting, "_step", slow_step)
    made = make(comm)
    if world.rank == 0:
        monkeypatch.setenv("DUNNAGE_TIMEOUT", "0.001")
        with pytest.raises(TimeoutError):
            call()
    world.barrier()
    time.sleep(NEWS_SECONDS)
    with broken():
        call()


def test_a_communicator_outlives_a_constructor_that_was_left(comm, cut_short):
    with dn.Communicator(comm) as ranks:
        cut_short(lambda: ring(comm))
        assert ranks.allreduce(1) == world.size


@pytest.mark.parametrize("ghosts", [False, True])
def test_a_route_outlives_a_fault_of_its_domain(comm, cut_short, ghosts):
    domain = dn.Domain([world.size], comm, periodic=True)
    x = np.array([[world.rank + 0.25]])
    route = domain.ghosts(x, 0.5)[0] if ghosts else domain.migrate(x - 1)
    cut_short(lambda: domain.migrate(x))
    assert route.forward(np.array([world.rank])).tolist() == [(world.rank + 1) % world.size]
    with broken():
        domain.migrate(x)


@pytest.mark.parametrize("count", [1, 100_000])
def test_a_sum_that_was_cut_short_gives_no_rank_a_stale_total(comm, cut_short, count):
    with dn.Communicator(comm) as ranks, dn.Communicator(comm) as other:
        ranks.allreduce(np.ones(count))
        cut_short(lambda: ranks.allreduce(np.ones(count)))
        with broken():
            ranks.allreduce(np.ones(count))
        assert other.allreduce(1) == world.size


def test_ranks_fall_back_with_one_warning_if_nccl_does_not_start(comm, monkeypatch):
    def fail(group, gpu):
        with group.together():
            if group.rank == 1:
                raise dn.DeviceError("no socket")

    monkeypatch.setattr("dunnage.comm.transports.nccl.NcclCommunicator", fail)
    monkeypatch.setattr("dunnage.comm.transports.nccl.why_unusable", lambda gpu: None)
    with dn.Communicator(comm).split(0) as own, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(2):
            # Each rank has a GPU of its own, so that NCCL is the first choice.
            u = dn.asarray(np.array([0.0, world.rank, 0]), f"sim:{world.rank}")
            with ring(own) as halo:
                halo.plan(u).run()
            assert dn.asarray(u, "cpu")[2] == (world.rank + 1) % world.size
    assert ["no socket" in str(each.message) for each in warned] == [True] * (world.rank == 0)
