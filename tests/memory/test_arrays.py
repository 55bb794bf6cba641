"""dn.empty, dn.asarray, DeviceArray, and the pools under them."""

import numpy as np
import pytest
from arrays import PADDED, download, random_array, twin_of
from processes import output_of

import dunnage as dn
from dunnage.memory import parse_device, view_of


@pytest.mark.parametrize(
    "derive",
    [
        lambda a: a[1],
        lambda a: a[1, 2, 3, ...],
        lambda a: a[::-1, None, ..., 1:4:2].T,
        lambda a: a[5:2],
        lambda a: a.reshape(-1, 3)[:, 1],
        lambda a: a[:, :2].reshape((4, 12)),
        lambda a: a.view("u2")[..., 3:],
    ],
)
def test_views_are_numpys(gpu, derive):
    host = random_array((4, 5, 6))
    there, wanted = derive(twin_of(host, gpu)), derive(host)
    assert (there.shape, there.dtype, there.device) == (wanted.shape, wanted.dtype, gpu)
    assert dn.asarray(there, "cpu").tobytes() == wanted.tobytes()


def test_what_a_device_array_does_not_do(gpu):
    there = dn.empty((4, 6), "f8", gpu)
    with pytest.raises(TypeError, match="asarray"):
        np.asarray(there)
    with pytest.raises((RuntimeError, BufferError), match="evice"):
        np.from_dlpack(there)
    with pytest.raises(TypeError, match=r"dunnage\.take"):
        there[[0, 1]]
    with pytest.raises(IndexError):
        there[4]
    with pytest.raises(ValueError, match="copy"):
        there.T.reshape(24)
    with pytest.raises(TypeError, match="Python objects"):
        there.view(object)
    with pytest.raises(TypeError, match="native byte order"):
        _ = there.view(">f8").__cuda_array_interface__


def test_closing_frees_the_memory_and_ends_its_views(gpu):
    pool = parse_device(gpu).gpu.pool
    with dn.empty(1 << 20, "u1", gpu) as there:
        part, before = there[5:], pool.live_bytes
    assert pool.live_bytes <= before - (1 << 20)
    with pytest.raises(ValueError, match="closed"):
        dn.pack(part)


def test_a_plan_outlives_close(gpu):
    there = dn.asarray(np.arange(64.0), gpu)
    plan = dn.Plan(there)
    there.close()
    other = dn.asarray(np.zeros(64), gpu)
    assert download(plan.pack()) == np.arange(64.0).tobytes()
    assert not any(download(other))


def test_asarray_copies_only_if_it_must(gpu):
    host = random_array((4, 6), PADDED)
    assert dn.asarray(host, "cpu") is host
    pinned, there = dn.asarray(host, "pinned"), dn.asarray(host, gpu)
    assert not np.shares_memory(pinned, host)
    assert dn.asarray(pinned, "pinned") is pinned
    assert dn.asarray(there, gpu) is there
    assert dn.asarray(there.T, gpu).strides == (160, 40)
    assert dn.asarray(dn.take(there, [[3], [0]], 1), "cpu").shape == (4, 2, 1)
    assert np.array_equal(dn.asarray(dn.asarray(there, "sim:1"), "cpu")["id"], host["id"])
    assert dn.asarray([[1, 2]], gpu).shape == (1, 2)


@pytest.mark.parametrize("dtype", [">f4", [("x", ">f4", 2)]])
def test_a_gpu_gets_native_byte_order(gpu, dtype):
    there = dn.asarray(np.arange(6, dtype=">f4").view(dtype), gpu)
    assert download(there) == np.arange(6, dtype="f4").tobytes()


@pytest.mark.parametrize("kind", "SU")
@pytest.mark.parametrize("place", ["cpu", "pinned", "sim:0"])
def test_no_array_is_made_of_text_with_no_length(place, kind):
    nothing = np.zeros(4, [("a", f"{kind}0"), ("b", "f4")])["a"]
    with pytest.raises(TypeError, match="lacks a length"):
        dn.asarray(nothing, place)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((3, "f8", "gpu"), ValueError, "unknown device 'gpu'"),
        ((3, "f8", "cuda:-1"), ValueError, "unknown device"),
        ((3, "f8", 0), TypeError, "a device is a name"),
        ((-3, "f8", "sim:0"), ValueError, "negative"),
        ((2.5, "f8", "sim:0"), TypeError, "integer"),
        ((3, object, "sim:0"), TypeError, "Python objects"),
        (((1 << 40, 1 << 40), "f8", "sim:0"), ValueError, "larger than any memory"),
        ((1 << 50, "u1", "sim:0"), dn.DeviceError, "could not allocate"),
    ],
)
def test_bad_arguments_to_empty(arguments, error, cause):
    with pytest.raises(error, match=cause):
        dn.empty(*arguments)


@pytest.mark.parametrize(
    ("hidden", "cause"), [("sys.modules['cuda'] = None", "'cuda' extra"), ("pass", "GPU")]
)
def test_a_machine_without_a_gpu_says_what_is_missing(hidden, cause):
    code = f"""
        import sys
        {hidden}
        import dunnage as dn
        dn.empty(3, "f8", "pinned")[:] = 1
        try:
            dn.empty(3, "f8", "cuda:0")
        except dn.DeviceError as error:
            print(error)
    """
    assert cause in output_of(code, CUDA_VISIBLE_DEVICES="")


def test_managed_memory_is_refused_beyond_what_is_free():
    parse_device("sim:7").gpu.capacity = 1 << 20
    there = dn.asarray(np.arange(1000.0), "sim-managed:7")
    assert download(dn.pack(there[::-1])) == np.arange(1000.0)[::-1].tobytes()
    with pytest.raises(dn.DeviceError, match="bytes free, and 1,048,576 were asked for"):
        dn.empty(1 << 20, "u1", "sim-managed:7")


def test_a_pool_reuses_blocks_and_stays_within_its_limit():
    gpu = parse_device("sim:8").gpu
    gpu.pool.limit = 100_000
    first = view_of(dn.empty(5000, "u1", "sim:8")).address
    assert view_of(dn.empty(4999, "u1", "sim:8")).address == first
    for size in range(1000, 200_000, 3000):
        dn.empty(size, "u1", "sim:8")
        assert gpu.used <= 100_000
    dn.release_memory()
    assert gpu.used == 0


def test_a_full_gpu_first_gives_up_its_idle_blocks():
    gpu = parse_device("sim:9").gpu
    gpu.capacity = 1 << 20
    dn.empty(600_000, "u1", "sim:9")
    assert dn.empty(900_000, "u1", "sim:9").nbytes == 900_000
    assert gpu.used < 1 << 20


def test_an_exported_block_is_reused_only_after_the_gpu_has_been_idle():
    gpu, finished = parse_device("sim:10").gpu, []
    there = dn.empty(512, "u1", "sim:10")
    address = there.__cuda_array_interface__["data"][0]
    gpu.enqueue(12345, lambda: finished.append(True))
    del there
    while not finished:
        other = dn.empty(512, "u1", "sim:10")
        assert finished or other.__cuda_array_interface__["data"][0] != address
    assert gpu.used <= 512 * 70
