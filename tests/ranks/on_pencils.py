"""Sharded arrays on several axes: repeated assignments, the user's own shards, and stores."""

import time

import numpy as np
import pytest
from launching import world
from sharding import same

import dunnage as dn
from dunnage import ShardedArray
from dunnage.comm import Meeting
from dunnage.routes.running import prepared

X = np.arange(11 * 9 * 7.0).reshape(11, 9, 7)


def test_repeating_an_assignment_sets_nothing_up_and_takes_no_collective_step(
    comm, device, monkeypatch
):
    x = np.random.default_rng(0).random((41, 50, 63))
    a = ShardedArray.from_array(x, [device], (0, 1), comm=comm)
    b, c = a.reshard(axis=(0, 2)), a.reshard(axis=(2, 1))
    assert a.grid == b.grid == {4: (2, 2)}.get(world.size, (world.size, 1))
    for step in range(7):
        (shard,) = a.shards
        dn.copy(shard.array, x[shard.slices] + step)
        with monkeypatch.context() as patch:
            for owner, name in [(Meeting, "_step"), (prepared, "describe_all")] * (step > 1):
                patch.setattr(owner, name, None)
            b[...] = a
            c[...] = b
            a[...] = c
            a[...] = b
        for (shard,) in (a.shards, c.shards):
            same(dn.asarray(shard.array, "cpu"), x[shard.slices] + step)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_rank_that_does_not_repeat_an_assignment_raises_on_all(comm, axis):
    if world.size == 1:
        pytest.skip("one rank has no peers")
    a, other = (ShardedArray.from_array(x, comm=comm) for x in (X, -X))
    b, last = a.reshard(axis=axis), world.rank == world.size - 1
    b[...] = other
    b[...] = a
    for key, value, words in [
        (..., a, "differs on rank"),
        (..., 5, "differs"),
        (99, 5, "index 99"),
    ]:
        with pytest.raises((ValueError, IndexError), match=words if last else "differs on rank"):
            b[key if last else ...] = value if last else other
        same(b, X)
    b[...] = other
    same(b, -X)


def test_shards_that_do_not_fit_raise_on_all(comm):
    last, square = world.rank == world.size - 1, [np.zeros((2, 2))] * 2
    for arrays, grid, words in [
        (square, (3, world.size), "but there are"),
        ([square[0], np.zeros((3, 2))] if last else square, (world.size, 2), "leave room for"),
        ([square[0], np.zeros(2)] if last else square, None, "leave room for"),
        ([square[0], np.zeros((2, 2), "f4")] if last else square, None, "one type"),
        ([] if last else square, None, "an empty array"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            ShardedArray.from_shards(arrays, (0, 1), grid, comm)
    with pytest.raises(ValueError, match="but there are"):
        ShardedArray.zeros((4, 4), axis=(0, 1), grid=(2, world.size), comm=comm)


@pytest.mark.parametrize("side", [1, 400])
def test_arrays_that_share_memory_copy_rightly_or_refuse(comm, monkeypatch, side):
    monkeypatch.setattr("dunnage.sharded.copying.slabs._MOST_BYTES", 64 << 10)
    whole = np.random.default_rng(0).random((side * world.size,) * 2)
    u = np.zeros_like(whole)
    u[:, :side] = np.hsplit(whole, world.size)[world.rank]
    rows, columns = (
        ShardedArray.from_shards(v, n, comm=comm) for n, v in enumerate([u[:side], u[:, :side]])
    )
    if side > 1 and world.size > 1:
        with pytest.raises(ValueError, match="share memory"):
            rows[...] = columns
    else:
        rows[...] = columns
        same(rows, whole)


class Files:
    """A slow store with a file for each chunk. It loses values if two ranks write one at once."""

    shape, dtype, size = X.shape, X.dtype, (4, 4, 7)

    def __init__(self, folder, chunks):
        self.folder, self.touched = folder, np.zeros(X.shape, int)
        if chunks:
            self.chunks = self.size

    def _chunk(self, place):
        path = self.folder / str(place)
        return path, np.fromfile(path).reshape(X.shape) if path.exists() else 0 * X

    def __getitem__(self, key):
        self.touched[key] += 1
        return sum(self._chunk(place)[1] for place in np.ndindex(3, 3))[key]

    def __setitem__(self, key, values):
        self.touched[key] += 1
        whole, chunks = 0 * X, np.indices(X.shape)[:2] // 4
        whole[key] = values
        for place in np.ndindex(3, 3):
            if (written := (chunks[0] == place[0]) & (chunks[1] == place[1]) & (whole != 0)).any():
                path, old = self._chunk(place)
                time.sleep(0.002)
                np.where(written, whole, old).tofile(path)


@pytest.mark.parametrize("chunks", [True, False])
def test_ranks_touch_only_their_own_parts_and_take_turns_at_a_chunk(comm, folder, chunks, device):
    a, files = ShardedArray.from_array(X, [device], (1, 0), comm=comm), Files(folder, chunks)
    a.store(files)
    b = ShardedArray.from_array(files, [device], (1, 0), comm=comm)
    assert (files.touched[a.shards[0].slices] == 2).all()
    assert files.touched.sum() == 2 * a.shards[0].array.size
    same(b, X)


def test_zarr_and_hdf5(comm, folder, monkeypatch):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    monkeypatch.setattr("dunnage.sharded.stores.sliced._SLAB_BYTES", 2000)
    a, path = ShardedArray.from_array(X, ["cpu", "sim:0"], (0, 2), comm=comm), folder / "a.h5"
    if world.rank == 0:
        zarr.create_array(
            folder / "z", shape=X.shape, dtype="f8", chunks=(2, 9, 2), shards=(4, 9, 4)
        )
        with h5py.File(path, "w") as file:
            file.create_dataset("shared", data=0 * X, chunks=(4, 4, 4))
            file.create_dataset("growing", X.shape, "f8")
    world.barrier()
    a.store(store := zarr.open_array(folder / "z"))
    same(store[...], X)
    same(ShardedArray.from_array(store, axis=1, comm=comm), X)

    with h5py.File(path, "r+", locking=False) as file:
        with pytest.raises(ValueError, match="target has shape"):
            a.store(np.zeros(3) if world.rank == 0 else file["shared"])
        if world.size > 1:
            with pytest.raises(ValueError, match="corrupt"):
                a.store(file["growing"])
        a.store(file["shared"])
    world.barrier()
    if world.rank == world.size - 1:
        with h5py.File(path, "r+") as file:
            a.store(file.create_dataset("alone", X.shape, "f4"))
    else:
        a.store(None)
    world.barrier()
    with h5py.File(path) as file:
        same(ShardedArray.from_array(file["shared"], axis=(1, 2), comm=comm), X)
        same(ShardedArray.from_array(file["alone"], comm=comm), X.astype("f4"))
