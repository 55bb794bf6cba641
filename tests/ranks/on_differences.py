"""Where the ranks' arguments do not add up to one whole, each gets the whole or an error."""

import numpy as np
import pytest
from launching import world

import dunnage as dn
from dunnage import ShardedArray

X = np.arange(1.0, 25).reshape(6, 4)


def several():
    if world.size == 1:
        pytest.skip("one rank differs from no other")


def test_a_rank_that_lacks_elements_of_its_points(comm):
    several()
    edges = np.array([(n, n + 1) for n in range(2 * world.size - 1)])
    own = (edges // 2 == world.rank).any(axis=1)
    with pytest.raises(ValueError, match=r"rank 1 lacks elements .* \(1, 2\), which rank 0 has"):
        dn.Halo.from_graph(edges[: len(edges) * (world.rank == 0)], 2 * world.size, comm)
    # Rank 0 alone has the last edge, which is within the last rank.
    given = edges if world.rank == 0 else edges[:-1][own[:-1]]
    with pytest.raises(ValueError, match=f"rank {world.size - 1} lacks elements"):
        dn.Halo.from_graph(given, 2 * world.size, comm)
    halo = dn.Halo.from_graph(edges[own, :: 1 if world.rank % 2 else -1], 2 * world.size, comm)
    degrees = np.bincount(halo.elements.ravel())[halo.owned]
    assert halo.gather(degrees).tolist() == np.bincount(edges.ravel()).tolist()
    with pytest.raises(ValueError, match="owner"):
        dn.Halo.from_graph(edges, np.arange(2 * world.size) * world.rank % world.size, comm)


def test_values_that_differ_between_ranks_are_refused(comm, device):
    several()
    other = X.copy()
    other[0, 0] = -world.rank // (world.size - 1) * (world.rank == world.size - 1)
    with pytest.raises(ValueError, match=f"x has other values on rank {world.size - 1} than on"):
        ShardedArray.from_array(dn.asarray(other, device), comm=comm)
    a = ShardedArray.from_array(np.asfortranarray(X) if world.rank else X.copy(), comm=comm)
    for value in (world.rank, X if world.rank else 0, dn.asarray(other, device)):
        with pytest.raises(ValueError, match="the value assigned has other values"):
            a[...] = value
    for x in (
        np.broadcast_to(1.0, 4) if world.rank else np.zeros(4),
        pytest.importorskip("zarr").array(other),
    ):
        with pytest.raises(ValueError, match="x has other values"):
            ShardedArray.from_array(x, comm=comm)
    assert np.array_equal(a.gather(), X)
    a[...] = np.broadcast_to(X[0], X.shape) if world.rank else np.tile(X[0], (6, 1))
    assert (a.gather() == X[0]).all()


@pytest.mark.parametrize(
    "kind", ["numpy", "zarr", "hdf5", "own zarr", "own hdf5", "own map", "map"]
)
def test_a_target_of_a_ranks_own_gets_the_whole(comm, folder, kind):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    path, form = folder / str(world.rank), {"shape": X.shape, "dtype": "f8"}
    if world.rank == 0:
        np.save(folder / "all.npy", 0 * X)
    world.barrier()
    with h5py.File(f"{path}.h5", "w", **{"driver": "core"} if kind == "hdf5" else {}) as file:
        target = {
            "numpy": lambda: 0 * X,
            "zarr": lambda: zarr.create_array({}, chunks=(2, 2), **form),
            "own zarr": lambda: zarr.create_array(path, chunks=(2, 2), **form),
            "own map": lambda: np.memmap(path, mode="w+", **form),
            "map": lambda: np.load(folder / "all.npy", "r+"),
        }.get(kind, lambda: file.create_dataset("x", **form))()
        ShardedArray.from_array(X, comm=comm).store(target)
        assert np.array_equal(target[...], X)


@pytest.mark.parametrize("diskless", [False, True])
def test_a_netcdf_file_of_a_ranks_own_gets_the_whole(comm, folder, diskless):
    name = folder / f"{world.rank * (not diskless)}.nc"
    with pytest.importorskip("netCDF4").Dataset(name, "w", diskless=diskless) as file:
        target = file.createVariable("x", "f8", [file.createDimension("n", 6)])
        ShardedArray.from_array(X[:, 0], comm=comm).store(target)
        assert target[:].tolist() == X[:, 0].tolist()


def test_each_shard_of_a_zarr_array_is_written_once(comm, folder, monkeypatch):
    zarr, written = pytest.importorskip("zarr"), []
    for name in ("_SLAB_BYTES", "_CHUNK_BYTES"):
        monkeypatch.setattr(f"dunnage.sharded.stores.sliced.{name}", 16)
    store = zarr.storage.LocalStore.set
    for name, shards in (("one", X.shape), ("two", (4, 4))):
        if world.rank == 0:
            zarr.create_array(
                folder / name, shape=X.shape, dtype="f8", chunks=(2, 2), shards=shards
            )
    world.barrier()
    monkeypatch.setattr(
        zarr.storage.LocalStore, "set", lambda *a: written.append(a[1]) or store(*a)
    )
    for name in ("one", "two"):
        target = zarr.open_array(folder / name)
        ShardedArray.from_array(X, "cpu,cpu", comm=comm).store(target)
        assert np.array_equal(target[...], X)
    assert sum(world.gather(len(written))) == 3


def test_a_sum_of_integers_never_wraps_around(comm):
    ranks, large = dn.Communicator(comm), np.int32(1_500_000_000)
    total = ranks.allreduce(np.int8(3))
    assert (total, type(total)) == (3 * world.size, np.int8)
    several()
    for x in (large, np.array([1, large], "i4"), np.array(-large), np.uint64(2**63)):
        with pytest.raises(OverflowError, match="does not fit"):
            ranks.allreduce(x)
    own = np.array([world.rank == 0, world.rank == 1], "i4") * large
    assert ranks.allreduce(own).tolist() == [large, large]
    assert ranks.allreduce(large, "max") == large


def test_at_finds_the_same_cells_with_and_without_ghosts(comm):
    halo = dn.Halo.split((6, 4), [(2, 1), 1], comm)
    for index in [(-1,), (slice(1, None, 2), 2), ()]:
        whole, u = np.zeros((2, 6, 4)), np.zeros((2, *halo.shape))
        padded = halo.pad(u, axis=1)
        whole[:, *index] = 1
        for field in (u, padded):
            field[halo.at(*index, axis=1, of=field)] = 1
        assert np.array_equal(halo.gather(u, axis=1), whole)
        assert np.array_equal(padded, np.pad(u, [(0, 0), (2, 1), (1, 1)]))
    with pytest.raises(ValueError, match="of has the shape"):
        halo.at(0, of=np.zeros((99, 4)))
