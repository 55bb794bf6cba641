"""CuPy, PyTorch and JAX arrays on a real GPU, and the races between their streams and ours."""

import gc
import os

import numpy as np
import pytest
from arrays import download, random_array

import dunnage as dn

pytestmark = pytest.mark.gpu

CYCLES = 100_000_000


@pytest.fixture
def cp():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def keep_busy(torch, stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr) if stream.ptr else None):
        torch.cuda._sleep(CYCLES)


def test_views_of_every_library(cp, torch):
    jnp = pytest.importorskip("jax.numpy")
    host = np.random.default_rng(0).random((30, 40, 5), np.float32)
    selections = (
        cp.asarray(host)[::-1, 2:9].T,
        torch.from_numpy(host).cuda()[:, 2:4].permute(2, 0, 1),
        jnp.asarray(host),
        dn.take(jnp.asarray(host), torch.tensor([7, -1, 3], device="cuda", dtype=torch.int16), 1),
        dn.take(cp.asarray(host), cp.array([4, 0, 1], "u8"), 2),
        cp.empty((0, 3)),
    )
    wanted = [host[::-1, 2:9].T, host[:, 2:4].transpose(2, 0, 1), host, host[:, [7, -1, 3]]]
    wanted.append(host[..., [4, 0, 1]])
    message = dn.pack(*selections)
    assert message.device == "cuda:0"
    assert download(message) == b"".join(array.tobytes() for array in wanted)
    with pytest.raises(ValueError, match="read-only"):
        dn.unpack(host, jnp.asarray(host))


def test_device_arrays_go_to_every_library_without_a_copy(cp, torch):
    jnp = pytest.importorskip("jax.numpy")
    host = np.arange(24, dtype=np.float32).reshape(4, 6)
    array = dn.asarray(host, "cuda:0")
    assert np.array_equal(jnp.from_dlpack(array), host)
    cp.asarray(array[1:, ::2])[:] += 100
    cp.from_dlpack(array.T)[0] += 1000
    torch.from_dlpack(array[2]).neg_()
    torch.as_tensor(array, device="cuda")[0, 1] = 7
    host[1:, ::2] += 100
    host[:, 0] += 1000
    host[2] *= -1
    host[0, 1] = 7
    assert np.array_equal(dn.asarray(array, "cpu"), host)


def test_a_big_endian_array_arrives_as_its_values(cp):
    host = np.arange(9, dtype=">f4")
    assert cp.asarray(dn.asarray(host, "cuda:0")).tolist() == host.tolist()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_types_that_numpy_lacks_come_back_as_they_were(torch, name):
    tensor = torch.randn(6, 5, device="cuda").to(getattr(torch, name))
    back = torch.from_dlpack(dn.asarray(tensor.T, "cuda:0"))
    assert back.dtype == tensor.dtype
    assert torch.equal(back.float(), tensor.T.float())


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_call_follows_the_librarys_current_stream(cp, torch, library):
    array = cp.zeros(1000) if library == "cupy" else torch.zeros(1000, dtype=torch.double).cuda()
    plan, out = dn.Plan(array[::2]), dn.empty(500, "f8", "pinned")
    for value in (1.0, 2.0, 3.0):
        stream = cp.cuda.Stream(non_blocking=True)
        external = torch.cuda.ExternalStream(stream.ptr)
        with stream if library == "cupy" else torch.cuda.stream(external):
            keep_busy(torch, stream)
            array[:] = value
            assert np.all(plan.pack(out) == value)
            keep_busy(torch, stream)
            array[:] = 0
            plan.unpack(out)
        stream.synchronize()
        assert array[::2].tolist() == [value] * 500


def test_two_libraries_on_two_streams(cp, torch):
    ours, theirs = cp.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    array, tensor = cp.zeros(10, "f4"), torch.zeros(10, device="cuda")
    for value in (1, 2):
        with ours, torch.cuda.stream(theirs):
            torch.cuda._sleep(CYCLES)
            tensor += 1
            array += 1
            assert dn.pack(array, tensor, out=np.empty(20, "f4")).tolist() == [value] * 20


def test_a_pinned_tensor_waits_for_its_non_blocking_copy(torch):
    pinned, ones = torch.zeros(1000).pin_memory(), torch.ones(1000, device="cuda")
    plan = dn.Plan(pinned)
    torch.cuda._sleep(CYCLES)
    pinned.copy_(ones, non_blocking=True)
    assert np.all(plan.pack().view("f4") == 1)


def test_planned_moves_on_a_stream_do_not_block(cp, torch):
    stream = cp.cuda.Stream(non_blocking=True)
    array, pinned = cp.zeros((2000, 200)), torch.zeros(2000, 100, dtype=torch.double).pin_memory()
    array += 1
    cp.cuda.Device().synchronize()
    plan = dn.Plan(array[:, :100])
    with stream:
        keep_busy(torch, stream)
        keep_busy(torch, stream)
    plan.unpack(plan.pack(stream=stream), stream)
    plan.pack(pinned, stream)
    assert not stream.done
    stream.synchronize()
    assert bool((pinned == 1).all())


def test_a_temporary_outlives_the_move_queued_on_it(cp, torch):
    stream, out = cp.cuda.Stream(non_blocking=True), cp.zeros(1000)
    dn.pack(cp.ones(1000), out=out)
    temporary = cp.full(1000, 5.0)
    cp.cuda.Device().synchronize()
    keep_busy(torch, stream)
    dn.pack(temporary, out=out, stream=stream)
    del temporary
    other = cp.full(1000, 9.0)
    stream.synchronize()
    assert out.tolist() == [5.0] * 1000
    assert other.tolist() == [9.0] * 1000


def test_a_block_that_cupy_still_uses_is_not_reused(cp, torch):
    stream, out = cp.cuda.Stream(non_blocking=True), cp.zeros(1000)
    shared = cp.asarray(dn.asarray(np.ones(1000), "cuda:0"))
    cp.add(shared, 0, out=out)
    keep_busy(torch, stream)
    with stream:
        cp.add(shared, 1, out=out)
    del shared
    dn.asarray(np.full(1000, 7.0), "cuda:0")
    stream.synchronize()
    assert out.tolist() == [2.0] * 1000


def test_a_graph_replays_a_plan_that_is_gone(torch):
    field, ghosts = torch.zeros(50, 40, device="cuda"), torch.zeros(3, 40, device="cuda")
    pinned, graph = torch.zeros(120).pin_memory(), torch.cuda.CUDAGraph()
    message = torch.zeros(481, dtype=torch.uint8, device="cuda")[1:]
    gather, scatter = dn.Plan(dn.take(field, [9, 2, 30])), dn.Plan(ghosts)
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream()
        scatter.unpack(gather.pack(message, stream), stream)
        scatter.pack(pinned, stream)
    del gather, scatter
    gc.collect()
    dn.release_memory()
    litter = [dn.asarray(np.full(64, -1), "cuda:0") for _ in range(50)]
    for _ in range(2):
        field.normal_()
        graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(ghosts, field[[9, 2, 30]])
        assert torch.equal(pinned, ghosts.cpu().ravel())
    assert len(litter) == 50


def test_the_per_thread_default_stream(cp):
    array = cp.arange(100.0)
    cp.cuda.Device().synchronize()
    message = dn.pack(array[::-1], stream=cp.cuda.Stream.ptds)
    assert dn.asarray(message, "cpu").view("f8").tolist() == list(range(100))[::-1]


def test_a_full_gpu_says_so_and_still_works():
    with pytest.raises(dn.DeviceError, match="could not allocate"):
        dn.empty(1 << 44, "u1", "cuda:0")
    with pytest.raises(dn.DeviceError, match="bytes free"):
        dn.empty(1 << 44, "u1", "managed:0")
    assert download(dn.asarray(b"abc", "cuda:0")) == b"abc"


def test_a_move_of_more_than_2_to_the_31_words(torch):
    source = torch.randint(256, (3, 1 << 30, 2), dtype=torch.uint8, device="cuda")[..., 1]
    assert torch.equal(torch.from_dlpack(dn.pack(source)).view(3, -1), source)


@pytest.mark.skipif(not os.environ.get("DUNNAGE_TEST_MANAGED"), reason="opt-in: it can hang a GPU")
def test_managed_memory():
    host = random_array((40, 30))
    assert download(dn.pack(dn.asarray(host, "managed:0").T)) == host.T.tobytes()


def test_jax_takes_a_misaligned_slice_and_is_told_of_gaps():
    jnp = pytest.importorskip("jax.numpy")
    a = dn.asarray(np.arange(12, dtype="f4"), "cuda:0")
    for start in (0, 1, 4):
        assert jnp.from_dlpack(a[start:]).tolist() == list(range(start, 12))
    assert jnp.from_dlpack(a.reshape(3, 4).T)[1].tolist() == [1, 5, 9]
    with pytest.raises(BufferError, match="contiguous copy"):
        jnp.from_dlpack(a[::2])


def test_a_blocking_write_comes_after_the_work_that_jax_has_queued():
    jax = pytest.importorskip("jax")
    a, twos = (dn.asarray(np.full(1024, n, "f4"), "cuda:0") for n in (1, 2))
    square = jax.numpy.zeros((8192, 8192))

    @jax.jit
    def late(x, square):
        for _ in range(8):
            square = square @ square
        return x + square[0, :1024]

    late(x := jax.numpy.from_dlpack(a), square).block_until_ready()
    dn.copy(twos, twos[::-1])
    dn.copy(dn.empty(1024, "f4", "cuda:0"), twos)
    result = late(x, square)
    dn.copy(a, twos)
    assert result.tolist() == [1] * 1024


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "cupy"])
def test_a_managed_array_is_exported_as_each_library_takes_it(library):
    # Ordinary device memory under the name of managed memory shows what consumers are told.
    ordinary = dn.asarray(np.arange(4, dtype="f4"), "cuda:0")
    managed = dn.memory.wrap(dn.memory.view_of(ordinary), "managed:0")
    assert pytest.importorskip(library).from_dlpack(managed).tolist() == [0, 1, 2, 3]
    assert np.from_dlpack(managed).ctypes.data == dn.address(ordinary)


def test_an_urgent_stream_has_the_highest_priority():
    driver, gpu = pytest.importorskip("cuda.bindings.driver"), dn.memory.open_gpu(0)
    streams = [gpu.new_stream(urgent=urgent) for urgent in (False, True)]
    priorities = [driver.cuStreamGetPriority(stream)[1] for stream in streams]
    assert priorities == list(driver.cuCtxGetStreamPriorityRange()[1:])
    for stream in streams:
        gpu.free_stream(stream)
