import errno
import os
import pickle
import signal
import threading
import time
import tracemalloc

import numpy as np
import pytest
from arrays import random_array

import dunnage as dn
from dunnage import ShardedArray
from dunnage.memory import named_dtype, parse_device

X = np.arange(60.0).reshape(12, 5)


@pytest.mark.parametrize(
    ("how", "sizes"),
    [
        ({"devices": ["cpu"] * 5}, [len(part) for part in np.array_split(X, 5)]),
        ({"devices": ["cpu", ["sim:0", "sim:1"]]}, [6, 3, 3]),
        ({"devices": "cpu, (sim:0, sim:1)"}, [6, 3, 3]),
        ({"devices": "['cpu', ['sim:0', 'sim:1']]"}, [6, 3, 3]),
        ({"devices": "cpu=1,[sim:0=2,sim:1]=3"}, [3, 6, 3]),
        ({"devices": "cpu=0,pinned=.5"}, [0, 12]),
        ({"devices": ["cpu", ["cpu", "cpu"]], "weights": [1, 2, 4]}, [2, 3, 7]),
        ({"devices": "cpu,cpu", "sizes": [12, 0]}, [12, 0]),
        ({"devices": "cpu,cpu", "axis": -1}, [3, 2]),
        ({}, [12]),
    ],
)
def test_shares(how, sizes):
    a = ShardedArray.from_array(X, **how)
    assert [shard.stop - shard.start for shard in a.shards] == sizes == list(a.sizes)
    np.testing.assert_array_equal(a, X)


def test_the_environment_names_the_default_devices(monkeypatch):
    monkeypatch.setenv("DUNNAGE_DEVICES", "cpu,sim:1=2")
    assert repr(ShardedArray.zeros(9, "i4")) == (
        "ShardedArray(shape=(9,), dtype=int32, axis=0: 0:3 on cpu, 3:9 on sim:1)"
    )
    monkeypatch.setenv("DUNNAGE_DEVICES", "gpu")
    with pytest.raises(ValueError, match="DUNNAGE_DEVICES: unknown device 'gpu'"):
        ShardedArray.zeros(9)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"devices": "cpu,tpu:0"}, "unknown device 'tpu:0'"),
        ({"devices": "cpu,(cpu"}, "a comma or '\\)' should stand where there is nothing"),
        ({"devices": "cpu=-1"}, "a weight"),
        ({"devices": "cpu cpu"}, "a comma"),
        ({"devices": ""}, "a device should"),
        ({"devices": "(" * 99}, "nested"),
        ({"devices": ["cpu", []]}, "empty"),
        ({"devices": "cpu,cpu", "sizes": [5, 5]}, "sizes add up to 10, but axis 0 has 12"),
        ({"devices": "cpu,cpu", "weights": [1]}, "1 entries, but there are 2"),
        ({"devices": "cpu,cpu", "weights": [0, 0]}, "add up to 0"),
        ({"devices": "cpu,cpu", "weights": [1, np.nan]}, "finite"),
        ({"weights": [1], "sizes": [12]}, "not both"),
        ({"axis": 2}, "no axis 2"),
        ({"halo": -1}, "at least 0"),
    ],
)
def test_a_bad_placement_is_refused(how, cause):
    with pytest.raises(ValueError, match=cause):
        ShardedArray.from_array(X, **how)


@pytest.mark.parametrize(
    ("key", "value", "error", "cause"),
    [
        (12, 0, IndexError, "index 12 is out of range for axis 0, of size 12"),
        ([0, -13], 0, IndexError, "index -13"),
        ((0, 0, 0), 0, IndexError, "too many"),
        ((..., [1]), 0, IndexError, "only on the split axis"),
        (X > 3, 0, IndexError, "mask of 2 axes"),
        ([True], 0, IndexError, "mask has 1 entries"),
        (1.5, 0, IndexError, "not supported"),
        (True, 0, IndexError, "not supported"),
        ([0.5], 0, IndexError, "integers"),
        ([1, 9, -11], 0, ValueError, "index 1 is repeated"),
        (..., np.ones(4), ValueError, "broadcast"),
        ((0, 0), np.ones(1), ValueError, "single element"),
        (..., "text", ValueError, "could not convert"),
        (..., np.ma.ones(5), TypeError, "mask"),
        (slice(2), ShardedArray.zeros((2, 5)), IndexError, "not supported"),
        (..., ShardedArray.zeros((12, 5), "f4"), TypeError, "never cast"),
    ],
)
def test_a_bad_write_changes_nothing(key, value, error, cause):
    a = ShardedArray.from_array(X, "cpu,sim:0")
    with pytest.raises(error, match=cause):
        a[key] = value
    np.testing.assert_array_equal(a, X)


def test_values_are_cast_as_numpy_casts_them(gpu):
    a, model = ShardedArray.zeros((40, 5), "i2", ["cpu", gpu]), np.zeros((40, 5), "i2")
    for key, value in [(..., 7.9), (3, [1, 2, 3, 4, 5]), (slice(15, 27), X), (0, X[None, :1])]:
        a[key] = model[key] = value
    a[20:32] = dn.asarray(X, gpu)
    model[20:32] = X
    np.testing.assert_array_equal(a, model)
    with pytest.raises(OverflowError):
        a[0] = 70_000
    with pytest.raises(ValueError, match="NaN"):
        a[0] = np.float64("nan")


def test_a_value_that_lies_in_the_array_is_read_first(device):
    a = ShardedArray.from_array(X, [device, device])
    a[3:9] = a.shards[0].array
    np.testing.assert_array_equal(a, np.concatenate([X[:3], X[:6], X[9:]]))


def test_an_access_is_one_launch_for_each_pair_of_devices():
    a, gpu = ShardedArray.from_array(X, ["sim:3"] * 4), parse_device("sim:3").gpu
    for access in (lambda: a[::2, 1:], lambda: a.reshard(sizes=[1, 2, 3, 6])):
        before = gpu.launches
        access()
        assert gpu.launches == before + 1


def test_a_reshard_keeps_the_proportions_and_needs_no_third_copy():
    a = ShardedArray.from_array(random_array((800, 1000)), "cpu,cpu", sizes=[200, 600])
    a.reshard(axis=1)
    tracemalloc.start()
    b = a.reshard(axis=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert b.sizes == (250, 750)
    assert a.nbytes <= peak < 1.05 * a.nbytes


def test_a_full_device_leaves_the_array_whole_and_leaks_nothing(monkeypatch):
    a, gpu = ShardedArray.from_array(np.arange(1 << 16)), parse_device("sim:4").gpu
    monkeypatch.setattr(gpu, "capacity", 300_000)
    with pytest.raises(dn.DeviceError, match="sim:4") as caught:
        a.reshard("sim:4,sim:4")
    assert caught.traceback
    assert gpu.pool.live_bytes == 0
    np.testing.assert_array_equal(a, np.arange(1 << 16))


def test_close_frees_the_shards_though_they_are_still_held():
    gpu = parse_device("sim:5").gpu
    with ShardedArray.empty(1000, "f8", "sim:5") as a:
        (shard,) = a.shards
        assert gpu.pool.live_bytes
    assert not gpu.pool.live_bytes
    for use in (lambda: a[0], lambda: shard.array, a.gather, a.reshard, a.exchange_halos):
        with pytest.raises(ValueError, match="closed"):
            use()
    a.close()


def test_nothing_gathers_the_array_unasked():
    a = ShardedArray.from_array(X)
    for use in (
        lambda: a == X,
        lambda: bool(a),
        lambda: X + a,
        lambda: np.sin(a),
        lambda: pickle.dumps(a),
        lambda: dn.pack(a),
    ):
        with pytest.raises(TypeError):
            use()


def test_gather_fills_out(device):
    a, out = ShardedArray.from_array(X, "cpu,sim:1"), dn.empty((5, 12), "f8", device).T
    assert a.gather(out=out) is out
    np.testing.assert_array_equal(dn.asarray(out, "cpu"), X)
    with pytest.raises(ValueError, match="out has shape"):
        a.gather(out=out.T)


def test_map_runs_all_shards_at_once_and_returns_in_order(gpu):
    a = ShardedArray.from_array(X, ["cpu", gpu, "pinned"])
    b, barrier = ShardedArray.zeros((12, 5), "f8", ["cpu", gpu, "pinned"]), threading.Barrier(3)

    def work(src, dst):
        barrier.wait(30)
        dn.copy(dst.array, src.array, stream=dn.Stream(gpu) if src.device == gpu else None)
        return src.start

    assert a.map(work, b) == [0, 4, 8]
    np.testing.assert_array_equal(b, X)
    with pytest.raises(ValueError, match="same devices and sizes"):
        a.map(work, b.reshard(weights=[1, 1, 2]))


def test_map_raises_only_once_all_have_ended():
    ended = []

    def work(shard):
        time.sleep(0.02 * bool(shard.start))
        ended.append(shard.start)
        return 1 / shard.start

    with pytest.raises(ZeroDivisionError):
        ShardedArray.from_array(X, "cpu,cpu").map(work)
    assert sorted(ended) == [0, 6]


def test_balanced_follows_the_measured_speeds(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr("dunnage.sharded.mapping.perf_counter", lambda: vars(clock).get("now", 0))

    def work(shard):
        clock.now = vars(clock).get("now", 0) + len(shard.array) * (
            4 if shard.device == "cpu" else 1
        )

    a = ShardedArray.from_array(X, "cpu,sim:0,pinned=0")
    with pytest.raises(ValueError, match="call map"):
        a.balanced()
    a.map(work)
    b = a.balanced()
    assert b.sizes == (2, 8, 2)
    np.testing.assert_array_equal(b, X)


def test_one_slow_call_moves_no_share(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr("dunnage.sharded.mapping.perf_counter", lambda: vars(clock).get("now", 0))

    def work(shard, delay):
        clock.now = vars(clock).get("now", 0) + (delay if shard.start == 0 else 1)

    a, sizes = ShardedArray.empty(1000, devices="cpu,cpu"), []
    for delay in (1, 124, 1, 1, 3, 3):
        a.map(lambda shard, delay=delay: work(shard, delay))
        sizes.append(a.balanced().sizes)
    assert sizes == [(500, 500)] * 5 + [(250, 750)]
    a.map(lambda shard: work(shard, 124))
    assert a.balanced().sizes == (250, 750)


def test_reshaping_a_shards_array_in_place_leaves_the_shard_alone():
    a, b = (ShardedArray.from_array(x, "cpu,cpu") for x in (X, 0 * X))
    a.shards[0].array.shape = (-1,)
    b[...] = a
    np.testing.assert_array_equal(b, X)
    np.testing.assert_array_equal(a, X)


def test_the_table_leads_to_every_element():
    a = ShardedArray.from_array(X, "pinned,sim:0,sim-managed:1,cpu=0", axis=1, halo=1)
    rebuilt = np.empty_like(X)
    for start, stop, address, *strides in dn.asarray(a.table("sim:0"), "cpu").tolist():
        view = dn.memory.View(None, address, (12, stop - start), tuple(strides), X.dtype)
        rebuilt[:, start:stop] = view.as_numpy()
    np.testing.assert_array_equal(rebuilt, X)
    for other in ("cpu", "sim:1"):
        with pytest.raises(ValueError, match=f"cannot address the shard on {other}"):
            a.reshard(["sim:0", other]).table("sim:0")


def test_types_that_numpy_lacks_survive_a_file(tmp_path):
    x = np.arange(6, dtype="u2").view(named_dtype("bfloat16"))
    ShardedArray.from_array(x, "cpu,sim:0").save(tmp_path / "a")
    again = ShardedArray.load(tmp_path / "a").gather()
    assert (again.dtype, again.tobytes()) == (x.dtype, x.tobytes())


def test_the_bits_of_a_type_that_numpy_lacks_are_never_cast(monkeypatch):
    bits = np.ones(4, [("bfloat16", "u2")])
    monkeypatch.setattr("dunnage.memory.arrays.dtypes.named_dtype", lambda name: bits.dtype)
    halves, singles = ShardedArray.from_array(bits), ShardedArray.zeros(4, "f4")
    halves[...] = bits
    for array, value in ((singles, bits), (halves, 1.5), (halves, np.ones(4))):
        with pytest.raises(TypeError, match="ml_dtypes"):
            array[...] = value


def test_ctrl_c_reaches_the_tasks_of_other_threads():
    def work(shard):
        if shard.start:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for _ in range(3000):
            time.sleep(0.01)
            dn.sharded.heed_interrupt()
        finished.append(shard)

    finished = []
    with pytest.raises(KeyboardInterrupt):
        ShardedArray.from_array(X, "cpu,cpu").map(lambda shard: (time.sleep(0.2), work(shard)))
    assert not finished


def test_a_file_of_many_slabs_and_one_in_fortran_order(tmp_path, monkeypatch):
    monkeypatch.setattr("dunnage.sharded.stores.npy._SLAB_BYTES", 24)
    np.save(tmp_path / "f.npy", np.asfortranarray(X))
    ShardedArray.load(tmp_path / "f.npy", "cpu,sim:0", axis=1).save(tmp_path / "f.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "f.npy"), X)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    np.save(tmp_path / "a.npy", X)
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OSError, match=r"No space.*a\.npy"):
        ShardedArray.zeros(7).save(tmp_path / "a.npy")
    with pytest.raises(FileNotFoundError, match=r"missing/a\.npy"):
        ShardedArray.zeros(7).save(tmp_path / "missing/a.npy")
    assert os.listdir(tmp_path) == ["a.npy"]
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), X)


def test_host_tensors_go_in_and_shards_come_out_without_a_copy():
    torch = pytest.importorskip("torch")
    a = ShardedArray.from_array(torch.tensor(X).T, "cpu,pinned")
    assert ShardedArray.zeros(3, torch.int16).dtype == "i2"
    a.map(lambda shard: torch.from_dlpack(shard.array).mul_(2))
    a[torch.tensor([4, 0])] = torch.ones(12)
    np.testing.assert_array_equal(a, np.vstack([np.ones(12), 2 * X.T[1:4], np.ones(12)]))


@pytest.mark.gpu
def test_cupy_and_pytorch_work_on_a_shard_in_place():
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    from cuda.bindings import driver

    def work(shard):
        assert driver.cuCtxGetDevice()[0] == driver.CUresult.CUDA_SUCCESS
        with cupy.cuda.Stream(non_blocking=True):
            cupy.asarray(shard.array)[...] += 1

    a = ShardedArray.from_array(cupy.asarray(X), "cuda:0,cuda:0", axis=1, halo=1)
    a.map(work)
    a.map(lambda shard: torch.from_dlpack(shard.array).mul_(2))
    np.testing.assert_array_equal(a, 2 * (X + 1))
