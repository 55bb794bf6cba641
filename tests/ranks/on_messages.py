import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import Twin, download, random_array, twin_of
from mpi4py import MPI

import dunnage as dn


@pytest.fixture
def sides(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


@pytest.mark.parametrize("chunk", [1 << 30, 100])
def test_selections_go_round_a_ring(comm, sides, device, monkeypatch, chunk):
    monkeypatch.setattr(dn.comm.transports.mpi, "CHUNK_BYTES", chunk)
    (right, left), there = sides, twin_of(random_array((30, 40), seed=comm.rank), device)
    sent = random_array((30, 40), seed=left)
    for datarep in ("native", "external32"):
        twin = Twin(host := random_array((40, 9), seed=9), device)
        targets = (twin.of(host[:, :3]), dn.take(twin.of(host[:, 5:].T), [3, 0]))
        receiving = dn.mpi.irecv(comm, left, *targets, tag=4, datarep=datarep)
        dn.mpi.send(comm, right, there[2:5].T, dn.take(there, [9, 1]), tag=4, datarep=datarep)
        assert receiving.wait().source == left
        assert receiving.test()
        host[:, :3], host[:, [8, 5]] = sent[2:5].T, sent[[9, 1]].T
        twin.check()

    sending = dn.mpi.isend(comm, right, there)
    dn.copy(there, np.zeros((30, 40)))
    assert dn.mpi.recv(comm, MPI.ANY_SOURCE, there, tag=MPI.ANY_TAG).source == left
    sending.wait()
    assert download(there) == sent.tobytes()
    comm.Barrier()


def test_the_other_side_may_be_ordinary_mpi(comm, sides, device):
    (right, left), host = sides, np.arange(12.0).reshape(3, 4)
    request = comm.Irecv(plain := np.empty((4, 3)), left)
    dn.mpi.send(comm, right, twin_of(host, device).T)
    request.Wait()
    assert np.array_equal(plain, host.T)
    request = comm.Isend(plain, right)
    dn.mpi.recv(comm, left, (there := dn.empty((3, 4), "f8", device)).T)
    request.Wait()
    assert download(there) == host.tobytes()


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_a_message_of_another_size_writes_nothing(comm, sides, device, dtype):
    (right, left), there = sides, twin_of(np.zeros(8), device)
    for receive in (dn.mpi.recv, lambda *arguments: dn.mpi.irecv(*arguments).wait()):
        request = dn.mpi.isend(comm, right, np.ones(8, dtype))
        with pytest.raises(ValueError, match=r"the message holds .* take"):
            receive(comm, left, there)
        request.wait()
        assert not any(download(there))


def test_a_receive_lands_after_the_zeros_that_are_still_queued(comm, sides, gpu):
    there, stream = dn.empty(100, "f8", gpu), dn.Stream(gpu)
    for given in (None, stream):
        dn.copy(there, twin_of(np.zeros(100), gpu), stream)
        request = dn.mpi.isend(comm, sides[0], np.ones(100), stream=given)
        dn.mpi.recv(comm, sides[1], there, stream=given)
        request.wait()
        assert download(there) == np.ones(100).tobytes()


def test_nobody_is_a_valid_peer(comm):
    host = np.ones(3)
    dn.mpi.send(comm, MPI.PROC_NULL, host)
    dn.mpi.recv(comm, MPI.PROC_NULL, host)
    dn.mpi.irecv(comm, MPI.PROC_NULL, host).wait()
    assert host.tolist() == [1, 1, 1]


def test_bad_arguments_raise_before_anything_is_sent_or_taken(comm):
    for call, error, cause in [
        (lambda: dn.mpi.send(comm, comm.size, b"x"), ValueError, "dest .* is not one of"),
        (lambda: dn.mpi.send(comm, 0, b"x", tag=-5), ValueError, "tag must be"),
        (lambda: dn.mpi.send(None, 0, b"x"), TypeError, "communicator"),
        (lambda: dn.mpi.recv(comm, 0, b"x"), ValueError, "read-only"),
        (lambda: dn.mpi.irecv(comm, 0, dn.take(np.ones(3), [1, 1])), ValueError, "twice"),
    ]:
        with pytest.raises(error, match=cause):
            call()


@pytest.mark.skipif(MPI.COMM_WORLD.size != 2, reason="once is enough")
def test_a_message_over_2_gib(comm):
    size = (1 << 31) + 12345
    array = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    places = [0, (1 << 30) - 1, 1 << 31, size - 1]
    if comm.rank:
        dn.mpi.recv(comm, 0, array)
    else:
        array[places] = 1, 2, 3, 4
        dn.mpi.send(comm, 1, array)
    assert array[places].tolist() == [1, 2, 3, 4]


def test_values_travel_in_another_type(comm, sides, device):
    (right, left), values = sides, np.arange(90.0).reshape(9, 10) / 7
    landed = twin_of(np.zeros((10, 9), "f4"), device)
    receiving = dn.mpi.irecv(comm, left, dn.cast(landed, "f2"), tag=8)
    dn.mpi.send(comm, right, dn.cast(twin_of(values + comm.rank, device).T, "f2"), tag=8)
    assert receiving.wait().Get_count(MPI.BYTE) == 180
    assert download(landed) == (values + left).T.astype("f2").astype("f4").tobytes()


def test_a_ring_shifts_in_place_with_sendrecv(comm, sides, device):
    u = twin_of(np.full((300, 400), comm.rank), device)
    status = dn.mpi.sendrecv(comm, sides[0], (u[::2], u[1::2]), sides[1], u, tag=5)
    assert (status.source, status.tag) == (sides[1], 5)
    assert download(u) == np.full((300, 400), sides[1]).tobytes()
    with pytest.raises(ValueError, match="read-only"):
        dn.mpi.sendrecv(comm, sides[0], u, sides[1], b"x")
    with pytest.raises(ValueError, match="the message holds"):
        dn.mpi.sendrecv(comm, sides[0], u, sides[1], u[0])
    assert dn.mpi.sendrecv(comm, MPI.PROC_NULL, u, MPI.PROC_NULL, u).source == MPI.PROC_NULL


@pytest.mark.parametrize("length", [0, 1, 1 << 16])
@pytest.mark.parametrize("excess", [1, 2, 3, 1 << 26])
def test_a_message_that_is_far_too_long_harms_no_memory(comm, length, excess):
    if comm.rank == 1:
        comm.Send(np.ones(length + excess, "u1"), 0, 6)
    elif comm.rank == 0 < comm.size - 1:
        with pytest.raises(ValueError, match="holds more than"):
            dn.mpi.irecv(comm, 1, np.zeros(length, "u1"), tag=6).wait()


def test_a_wait_times_out_and_can_be_taken_up_again(comm, sides, monkeypatch):
    request = dn.mpi.irecv(comm, sides[1], u := np.zeros(3), tag=7)
    monkeypatch.setenv("DUNNAGE_TIMEOUT", "0.05")
    for call in (request.wait, lambda: dn.mpi.recv(comm, sides[1], u, tag=9)):
        with pytest.raises(TimeoutError, match=f"rank {sides[1]} "):
            call()
    monkeypatch.delenv("DUNNAGE_TIMEOUT")
    comm.Barrier()
    dn.mpi.send(comm, sides[0], np.ones(3), tag=7)
    request.wait()
    assert u.all()


def test_threads_that_each_have_a_halo(comm, sides):
    def work(halo):
        for width in range(1, 6000, 150):
            halo.exchange(u := np.full((3, width), comm.rank))
            assert u[:, -1].tolist() == [sides[1], comm.rank, sides[0]]

    halos = [dn.Halo.grid((1,), 1, comm, periodic=True) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, halos))


def test_a_send_that_has_timed_out_does_not_read_its_array_later(comm, sides, monkeypatch):
    u = np.ones(1 << 21)
    monkeypatch.setenv("DUNNAGE_TIMEOUT", "0.05")
    with pytest.raises(TimeoutError):
        dn.mpi.send(comm, sides[0], u, tag=11)
    monkeypatch.delenv("DUNNAGE_TIMEOUT")
    u[:] = 2
    comm.Barrier()
    comm.Recv(arrived := np.zeros_like(u), sides[1], 11)
    comm.Barrier()
    assert set(arrived) == {1}
    for request in list(dn.mpi.messages._unfinished):
        request.wait()
