"""Other libraries' arrays in files, and what a save that was killed leaves behind."""

import fcntl
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from processes import start

from dunnage import ShardedArray

X = np.arange(60.0).reshape(10, 6)


@pytest.mark.filterwarnings("ignore")
def test_netcdf_variables(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 3)
        plain, packed, holed = (
            file.createVariable(name, kind, "x")
            for name, kind in zip("abc", ("f4", "i2", "f8"), strict=True)
        )
        packed.scale_factor = 0.25
        plain[:] = packed[:] = values = [0.25, 1.5, 280.75]
        holed[0] = 1
        for variable in (plain, packed):
            array = ShardedArray.from_array(variable, "cpu,cpu")
            assert (array.gather().tolist(), array.dtype) == (values, variable[:].dtype)
        with pytest.raises(ValueError, match="2 of the values are masked"):
            ShardedArray.from_array(holed, "cpu,cpu")


def test_zarrs_rectilinear_chunks(tmp_path):
    zarr = pytest.importorskip("zarr")
    if not hasattr(zarr.Array, "write_chunk_sizes"):
        pytest.skip("this zarr has only regular chunks")
    with zarr.config.set({"array.rectilinear_chunks": True}):
        target = zarr.create_array(tmp_path, shape=X.shape, dtype="f8", chunks=[[1, 6, 3], [4, 2]])
        ShardedArray.from_array(X, "cpu,cpu,cpu").store(target)
        assert np.array_equal(target[...], X)
        assert np.array_equal(ShardedArray.from_array(target, "cpu,cpu", 1).gather(), X)


def test_compressed_hdf5_for_mpi_is_refused_before_any_write(tmp_path):
    h5py = pytest.importorskip("h5py")

    class Parallel(h5py.Dataset):
        file = SimpleNamespace(driver="mpio", filename="a.h5")

    with h5py.File(tmp_path / "a.h5", "w") as file:
        target = Parallel(file.create_dataset("x", X.shape, "f8", compression="gzip").id)
        with pytest.raises(ValueError, match="compressed HDF5"):
            ShardedArray.from_array(X).store(target)
        assert not file["x"].id.get_storage_size()


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    code = f"""
        import os, signal, dunnage as dn
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGTERM)
        dn.ShardedArray.zeros(9).save({str(tmp_path / "a.npy")!r})
    """
    with start(code) as process:
        assert process.wait(60) == -signal.SIGTERM
    assert len(list(tmp_path.iterdir())) == 1
    with (tmp_path / ".a.npy.0123abcd.partial").open("wb", 0) as live:
        live.write(b"another writer's")
        fcntl.flock(live, fcntl.LOCK_EX)
        ShardedArray.from_array(X).save(tmp_path / "a.npy")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".a.npy.0123abcd.partial", "a.npy"]
