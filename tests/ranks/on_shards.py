import gc
import os
import random
import tracemalloc

import numpy as np
import pytest
from arrays import random_array
from launching import world
from sharding import Model, same

import dunnage as dn
from dunnage import ShardedArray
from dunnage.memory import parse_device
from dunnage.sharded.copying import slabs

X = np.arange(60.0).reshape(12, 5)


def test_it_behaves_as_a_numpy_array(comm, gpu, folder):
    for seed in range({1: 1, 2: 16, 3: 8}.get(world.size, 2)):
        rng = random.Random(seed)
        model = Model(rng, ["cpu", "pinned", gpu, "sim:1"], comm)
        actions = [model.read, model.write] * 2 + [model.reshard, model.assign_to_another]
        actions += [model.gather, model.exchange, model.adopt]
        for action in rng.sample(actions, len(actions)):
            action(rng)
            model.check_shards()
        model.restart(rng, folder / f"{seed}.npy")
        model.check_shards()
        model.array.close()


def test_slabs_go_through_mapped_memory_in_bounded_buffers(comm, device, monkeypatch):
    monkeypatch.setattr("dunnage.sharded.copying.slabs._MOST_BYTES", 64 << 10)
    x = random_array((4, 300, 400))
    a = ShardedArray.from_array(x, [device], axis=1, comm=comm)
    a.reshard(axis=2)
    tracemalloc.start()
    b = a.reshard(axis=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / world.size + 400_000
    same(b.reshard(["cpu" if world.rank % 2 else device], axis=0), x)
    same(a[:, np.arange(300) ** 2 % 300], x[:, np.arange(300) ** 2 % 300])


def test_a_halo_settles_on_the_transports_of_any_halo(comm, device):
    a = ShardedArray.zeros(
        (8 * world.size, 50), "i8", [device] * 2, halo=1, periodic=True, comm=comm
    )
    with a:
        for turn in range(6):
            a[...] = turn + np.arange(len(a))[:, None]
            a.exchange_halos()
            for shard in a.shards:
                rows = np.arange(shard.start - 1, shard.stop + 1) % len(a)
                same(dn.asarray(shard.padded, "cpu")[:, 7], turn + rows)
        assert set(a._storage.halo.transports().values()) <= {
            "shared" if device == "cpu" else "ipc"
        }


def test_ranks_give_their_own_weights_or_everyones(comm):
    own = ShardedArray.from_array(X, weights=[world.rank + 1], comm=comm)
    everyones = ShardedArray.from_array(X, weights=range(1, world.size + 1), comm=comm)
    assert own.sizes == everyones.sizes == tuple(sorted(own.sizes))
    assert own.map(lambda shard: shard.start) == [sum(own.sizes[: world.rank])]
    same(own.balanced(), X)


def test_a_rank_casts_only_its_own_part(comm):
    x, a = np.arange(1 << 18, dtype="f4"), ShardedArray.zeros(1 << 18, comm=comm)
    a[::-1] = -x
    tracemalloc.start()
    a[::-1] = x
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / world.size + 200_000
    same(a, x[::-1].astype(float))


def test_a_file_restarts_on_another_number_of_ranks(comm, folder):
    ShardedArray.from_array(X, axis=1, comm=comm).save(folder / "a.npy")
    half = world.half()
    a = ShardedArray.load(folder / "a.npy", comm=half)
    half.Free() if world.library == "mpi" else None
    same(a, X)


def test_one_ranks_mistake_raises_on_all_and_changes_nothing(comm, folder, monkeypatch):
    a, last = ShardedArray.from_array(X, comm=comm), world.rank == world.size - 1
    a.save(folder / "a.npy")

    def fail(*arguments, **options):
        raise OSError("broken")

    with pytest.raises(IndexError, match="index 12"):
        a[12 if last else 0] = 5
    with pytest.raises(ValueError, match="unknown device"):
        a.reshard(["tpu" if last else "cpu"])
    with pytest.raises(ZeroDivisionError if last else RuntimeError):
        a.map(lambda shard: 1 / (not last))
    with monkeypatch.context() as patch:
        gpu = parse_device("sim:6").gpu
        patch.setattr(gpu, "capacity", 0 if last else 1 << 20)
        with pytest.raises(dn.DeviceError, match="sim:6"):
            a.reshard("sim:6")
        assert not gpu.pool.live_bytes
        patch.setattr(os, "pwrite", fail if last else os.pwrite)
        with pytest.raises(OSError, match=r"a\.npy"):
            ShardedArray.zeros((12, 12), axis=1, comm=comm).save(folder / "a.npy")
        if world.size > 1:
            patch.setattr(slabs, "load", fail if last else slabs.load)
            with pytest.raises(OSError, match="broken"):
                a.reshard(axis=1)
    if world.size > 1:
        with pytest.raises(ValueError, match="index written"):
            a[world.rank] = 5
        with pytest.raises(ValueError, match="array assigned"):
            a[...] = [a, a.reshard()][last]
        with pytest.raises(ValueError, match="root is"):
            a.gather(root=world.rank)
        closed = a.reshard()
        if last:
            closed.close()
        with pytest.raises(ValueError, match="closed"):
            closed[0]
        with pytest.raises(ValueError, match="shape is"):
            ShardedArray.zeros(world.rank, comm=comm)
    same(a, X)
    same(np.load(folder / "a.npy"), X)
    assert os.listdir(folder) == ["a.npy"]


def test_arrays_that_reshard_has_replaced_leave_no_buffers(comm):
    a = ShardedArray.from_array(X, halo=1, comm=comm)
    gc.collect()
    node = a._storage.group.node
    before = node and node.taken_lanes().bit_count()
    for _ in range(20):
        a = a.reshard()
    assert not node or node.taken_lanes().bit_count() <= before + 4
