import gc
import tracemalloc

import numpy as np
import pytest
from arrays import Twin, download, twin_of
from grids import random_blocks, random_field
from launching import fresh_communicator, world

import dunnage as dn
from dunnage.kernel import compiler
from dunnage.memory import SharedBytes, parse_device


def run_random_fields(rng, halo, blocks, comm, devices, op=None):
    fields = [
        random_field(rng, blocks, world.rank, world.size, op) for _ in range(rng.integers(1, 3))
    ]
    twins = [Twin(field[0], devices[rng.integers(len(devices))]) for field in fields]
    named = [dn.Field(twin.of(f[1]), f[2], f[3]) for twin, f in zip(twins, fields, strict=True)]
    blanks = [twin.base.copy() for twin in twins]
    for field in fields:
        field[4]()
    # The first turns agree on a transport, and the later ones use it.
    for _ in range(4):
        for twin, blank in zip(twins, blanks, strict=True):
            dn.copy(twin.copy, blank)
        halo.accumulate(*named, op=op) if op else halo.exchange(*named)
        for twin in twins:
            twin.check()


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_random_grids_against_numpy(comm, device, transport):
    for seed in range(12 if transport == "auto" else 4):
        rng = np.random.default_rng(seed)
        blocks = random_blocks(rng, world.size)
        with blocks.halo(comm, transport=transport) as halo:
            for op in (None, None, ["sum", "min", "max"][seed % 3]):
                run_random_fields(rng, halo, blocks, comm, [device], op)


def test_devices_may_differ_by_rank_by_field_and_by_call(comm, gpu):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        blocks = random_blocks(rng, world.size)
        with blocks.halo(comm) as halo:
            for turn, op in enumerate([None, None, None, "sum", None, "sum"]):
                devices = [[gpu, gpu], ["cpu", "cpu"], [gpu, "cpu"]][(turn + seed * world.rank) % 3]
                run_random_fields(rng, halo, blocks, comm, devices, op)


def ring(comm, **options):
    return dn.Halo.grid((3,), 1, comm, periodic=True, **options)


def values(comm, base):
    """A rank's cells in a ring, before and after an exchange."""
    cells = base + np.arange(3 * world.rank - 1, 3 * world.rank + 4) % (3 * world.size)
    return np.r_[-1, cells[1:-1], -1].astype("f8"), cells.astype("f8")


@pytest.mark.parametrize("transport", ["auto", "mpi", "shared"])
def test_the_arrays_named_are_the_arrays_sent(comm, device, transport):
    u, v = (dn.empty(5, "f8", device) for _ in range(2))
    with ring(comm, transport=transport) as halo:
        for step in range(9):
            before, after = values(comm, 100 * step)
            dn.copy(u, before)
            halo.exchange(u)
            assert download(u) == after.tobytes()
            u, v = (v, u) if step % 4 else (dn.empty(5, "f8", device), u)
        nearby = "shared" if device == "cpu" else "ipc"
        wanted = {"auto": nearby, "shared": "shared", "mpi": world.library}[transport]
        assert set(halo.transports.values()) <= {wanted}
        assert len(halo.transports) == min(world.size - 1, 2)


@pytest.mark.mpi
def test_device_pointers_go_to_an_mpi_that_can_use_them(comm):
    # Any MPI can read the simulated GPU's memory.
    with ring(comm, transport="gpu-aware") as halo:
        for step in range(3):
            before, after = values(comm, step)
            halo.exchange(u := twin_of(before, "sim:0"))
            assert download(u) == after.tobytes()
        assert set(halo.transports.values()) <= {"gpu-aware"}


@pytest.mark.parametrize("step", ["create", "open"])
def test_memory_that_cannot_be_shared_falls_back_to_mpi(comm, device, monkeypatch, step):
    def refuse(*arguments):
        raise OSError("not here")

    monkeypatch.setattr(SharedBytes, step, refuse)
    with fresh_communicator(comm) as own, ring(own) as halo:
        for turn in range(4):
            before, after = values(comm, turn)
            halo.exchange(u := twin_of(before, device))
            assert download(u) == after.tobytes()
        assert set(halo.transports.values()) <= {world.library}


def test_owned_values_may_change_between_start_and_wait(comm, device):
    with ring(comm) as halo:
        for step in range(4):
            before, after = values(comm, step)
            pending = halo.start(u := twin_of(before, device))
            dn.copy(u[1:-1], np.zeros(3))
            with pytest.raises(ValueError, match="under way"):
                halo.exchange(u)
            pending.wait()
            pending.wait()
            assert np.frombuffer(download(u)).tolist() == [after[0], 0, 0, 0, after[-1]]


@pytest.mark.parametrize("on_stream", [False, True])
def test_an_exchange_right_after_a_queued_write_sends_the_new_values(comm, gpu, on_stream):
    u, stream = dn.empty(5, "f8", gpu), dn.Stream(gpu)
    with ring(comm) as halo:
        for step in range(4):
            before, after = values(comm, 10 * step)
            dn.copy(u, twin_of(before, gpu), stream)
            halo.exchange(u, stream=stream if on_stream else None)
            assert download(u) == after.tobytes()


@pytest.mark.gpu
def test_cupy_and_pytorch_fields_behind_a_busy_stream(comm):
    cp, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    stream, array, tensor = (
        torch.cuda.Stream(),
        cp.zeros(5),
        torch.zeros(5, dtype=torch.double).cuda(),
    )
    with ring(comm) as halo, torch.cuda.stream(stream):
        for step in range(4):
            before, after = values(comm, 10 * step)
            array[:], source = cp.asarray(before), torch.from_numpy(before).cuda()
            torch.cuda._sleep(20_000_000)
            tensor.copy_(source)
            halo.exchange(array, tensor)
            assert array.tolist() == tensor.tolist() == after.tolist()
    if world.library == "mpi" and not dn.comm.is_gpu_aware():
        with (
            ring(comm, transport="gpu-aware") as halo,
            pytest.raises(ValueError, match="does not say"),
        ):
            halo.exchange(array)


def test_a_steady_exchange_is_two_launches_and_makes_nothing_new(comm):
    gpu = parse_device("sim:0").gpu
    for device in ("cpu", "sim:0"):
        fields = [dn.asarray(np.ones((24, 24, 24)), device) for _ in range(5)]
        with dn.Halo.grid((20, 20, 20), 2, comm, periodic=True) as halo:
            for _ in range(4):
                halo.exchange(*fields)
            gc.collect()
            before = (
                len(compiler._built),
                gpu.used,
                gpu.pool.live_bytes,
                gpu.pinned_pool.live_bytes,
            )
            launches = gpu.launches
            tracemalloc.start()
            for _ in range(4):
                halo.exchange(*fields)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 20_000
            assert before == (
                len(compiler._built),
                gpu.used,
                gpu.pool.live_bytes,
                gpu.pinned_pool.live_bytes,
            )
    assert gpu.launches - launches == 4 * min(world.size, 2)


@pytest.mark.mpi
def test_a_halo_does_not_meet_the_callers_own_messages(comm):
    note = np.zeros(1)
    request = comm.Irecv(note)
    with ring(comm) as halo:
        halo.exchange(values(comm, 0)[0])
    assert not request.Test()
    comm.Send(np.ones(1), world.rank)
    request.Wait()
    assert note[0] == 1


@pytest.mark.mpi
def test_a_cartesian_communicator_brings_its_grid_and_periods(comm):
    cart = comm.Create_cart([1, world.size], periods=[False, True])
    before, after = values(comm, 0)
    u = np.stack([before] * 3)
    with dn.Halo.grid((1, 3), 1, cart) as halo:
        halo.exchange(u)
    assert u.tolist() == [before.tolist(), after.tolist(), before.tolist()]
    for contradiction in ({"periodic": False}, {"ranks": (world.size + 1, 1)}):
        with pytest.raises(ValueError, match="contradict"):
            dn.Halo.grid((1, 3), 1, cart, **contradiction)
    cart.Free()


def test_dropped_halos_do_not_use_up_communicators(comm):
    gc.collect()  # What earlier tests dropped.
    for _ in range(5):
        ring(comm).exchange(values(comm, 0)[0])
    assert len(dn.comm.orphan_requests._later) <= 1


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_waiting_needs_only_that_the_neighbours_have_started(comm, device, transport):
    with ring(comm, transport=transport) as first, ring(comm, transport=transport) as second:
        for width in (1, 1, 1, 50_000, 50_000, 50_000):
            before, after = (np.repeat(v[:, None], width, 1) for v in values(comm, 0))
            fields = [twin_of(before, device) for _ in range(2)]
            pending = [first.start(fields[0]), second.start(fields[1])]
            # The ranks wait one after another, and in opposite orders.
            for rank in range(world.size):
                for exchange in pending[:: 1 if rank % 2 else -1] * (rank == world.rank):
                    exchange.wait()
                world.barrier()
            assert download(fields[0]) == download(fields[1]) == after.tobytes()


def test_a_host_field_does_not_rule_ipc_out_for_later(comm, gpu):
    with ring(comm) as halo:
        for turn in range(8):
            before, after = values(comm, turn)
            halo.exchange(u := twin_of(before, gpu if world.rank or turn > 2 else "cpu"))
            assert download(u) == after.tobytes()
        assert set(halo.transports.values()) <= {"ipc"}


def test_both_faces_of_many_rows(comm):
    whole = np.random.default_rng(0).random((world.size * 40, 50, 9))
    wanted = np.pad(whole, 2, "wrap")[40 * world.rank : 40 * world.rank + 44]
    u = np.pad(wanted[2:-2, 2:-2, 2:-2], 2)
    with dn.Halo.grid((40, 50, 9), 2, comm, (world.size, 1, 1), True) as halo:
        halo.exchange(u)
    assert np.array_equal(u, wanted)
