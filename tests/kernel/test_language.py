import ctypes

import numpy as np
import pytest

from dunnage.kernel import (
    Float,
    Int,
    Pointer,
    TraceError,
    Words,
    bf16,
    f16,
    f32,
    f64,
    gpu_kernel,
    host_function,
    host_kernel,
    i32,
    i64,
    u8,
    u32,
    u64,
)
from dunnage.memory import LEGACY_STREAM, DeviceError, empty, parse_device


def run(function, device, blocks, *arguments, threads=64, words=0, **structure):
    """Run a kernel on NumPy arrays, which it may change."""
    gpu = parse_device(device).gpu
    if gpu is None:
        values = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]
        host_kernel(function, **structure).run(blocks, *values)
        return
    pinned = {id(a): empty(a.shape, a.dtype, "pinned") for a in arguments if hasattr(a, "shape")}
    for a in arguments:
        if id(a) in pinned:
            pinned[id(a)][...] = a
    values = [pinned[id(a)].ctypes.data if id(a) in pinned else a for a in arguments]
    kernel = gpu_kernel(function, gpu, threads, words, **structure)
    gpu.submit([kernel.prepare(blocks, *values)], LEGACY_STREAM)
    gpu.synchronize(LEGACY_STREAM)
    for a in arguments:
        if id(a) in pinned:
            a[...] = pinned[id(a)]


def gather(k, dst: Pointer, src: Pointer, index: Pointer, count: Int, *, word):
    for i in k.parallel(count):
        dst.of(word)[i] = src.of(word)[index.of(i32)[i]]


@pytest.mark.parametrize("blocks", [1, 7])
def test_one_kernel_runs_on_every_target(device, blocks):
    rng = np.random.default_rng(0)
    src, index, dst = rng.random(500), rng.integers(0, 500, 1001, np.int32), np.zeros(1001)
    run(gather, device, blocks, dst, src, index, 1001, word=f64)
    np.testing.assert_array_equal(dst, src[index])


def norms(k, out: Pointer, x: Pointer, scale: Float, count: Int):
    four = f32.vector(4)
    for i in k.parallel(count):
        v = x.of(four)[i]
        v = v.multiply_add(v, 1.0).sqrt() * scale.to(f32)
        out.of(four)[i] = (v > 2.5).select(-v, v / 2.0).shuffle([3, 2, 1, 0])


def test_vector_arithmetic_agrees_with_numpy(device):
    x, out = np.random.default_rng(1).random((50, 4), np.float32), np.zeros((50, 4), np.float32)
    run(norms, device, 2, out, x, 2.0, 50)
    v = np.sqrt(x * x + 1) * 2
    np.testing.assert_allclose(out, np.where(v > 2.5, -v, v / 2)[:, ::-1], rtol=1e-6)


def collatz(k, steps: Pointer, count: Int):
    for i in k.parallel(count):
        n, taken = k.variable(i + 1), k.variable(0)
        with k.loop() as loop:
            loop.leave_if(n.value == 1)
            for even in k.cases(n.value % 2 == 0):
                n.value = n.value // 2 if even else 3 * n.value + 1
            taken.value += 1
        steps.of(i64)[i] = taken.value


def test_loops_and_branches(device):
    steps = np.zeros(10, np.int64)
    run(collatz, device, 3, steps, 10)
    assert steps.tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19, 6]


def block_sums(k, out: Pointer, x: Pointer, *, wait):
    tile = k.shared(u64, k.threads)
    tile[k.thread] = x.of(u64)[k.block * k.threads + k.thread]
    half = k.variable(k.threads // 2, u32)
    with k.loop() as loop:
        if wait:
            k.barrier()
        loop.leave_if(half.value == 0)
        with k.when(k.thread < half.value):
            tile[k.thread] += tile[k.thread + half.value]
        half.value >>= 1
    with k.when(k.thread == 0):
        out.of(u64)[k.block] = tile[0]


def test_barriers_order_a_blocks_use_of_its_tile(gpu):
    x, out = np.arange(3 * 64, dtype=np.uint64), np.zeros(3, np.uint64)
    run(block_sums, gpu, 3, out, x, wait=True)
    np.testing.assert_array_equal(out, x.reshape(3, 64).sum(1))


def test_the_simulator_shows_a_missing_barrier():
    x, out = np.arange(3 * 64, dtype=np.uint64), np.zeros(3, np.uint64)
    run(block_sums, "sim:0", 3, out, x, wait=False)
    assert not np.any(out == x.reshape(3, 64).sum(1))


def pick(k, out: Pointer, words: Words):
    out.of(i64)[k.thread] = words[(k.thread * 7) % 5]


def test_words_travel_by_value(gpu):
    out = np.zeros(32, np.int64)
    run(pick, gpu, 1, out, 10, 11, 12, 13, -14, threads=32, words=8)
    assert out.tolist() == [[10, 11, 12, 13, -14][t * 7 % 5] for t in range(32)]


def odd_load(k, data: Pointer):
    data.of(u32)[0] = (data + 2).load(u32, 4)


def test_the_simulator_traps_a_misaligned_access():
    with pytest.raises(DeviceError, match="misaligned"):
        run(odd_load, "sim:0", 1, np.zeros(8, np.uint8))


def swap(k, data: Pointer, *, width):
    data.store(data.load(u8.vector(32)).swap_bytes(width))


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_swapping_bytes(device, width):
    data = np.arange(32, dtype=np.uint8)
    run(swap, device, 1, data, threads=1, width=width)
    np.testing.assert_array_equal(data, np.arange(32).reshape(-1, width)[:, ::-1].ravel())


def test_a_host_function_calls_c_and_returns():
    def length(k, text: Pointer):
        return k.call("strlen", text) * 2

    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(host_function(length))(b"abc") == 6


def python_branch(k, n: Int):
    return 1 if n > 0 else 2


def mixed_types(k, n: Int):
    return n + n.to(u32)


def integer_root(k, n: Int):
    return n.sqrt()


def broken_loop(k, n: Int):
    for _ in k.range(0, n):
        break


def unknown_function(k, n: Int):
    k.call("no_such_function_anywhere")


def untyped(k, n):
    pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (python_branch, "use k.when"),
        (mixed_types, "uint32 is used where int64 is needed"),
        (integer_root, "no operation sqrt"),
        (broken_loop, "cannot leave a traced loop"),
        (unknown_function, "no C function"),
        (untyped, "must be Pointer, Int or Float"),
    ],
)
def test_what_the_language_lacks_is_refused_while_tracing(function, message):
    with pytest.raises(TraceError, match=message):
        host_function(function)


def test_a_tile_larger_than_shared_memory_is_refused(gpu):
    def greedy(k):
        k.shared(u64, 10_000)

    with pytest.raises(TraceError, match="shared bytes"):
        gpu_kernel(greedy, parse_device(gpu).gpu, 32)


def in_halves(k, out: Pointer, a: Pointer, b: Pointer, count: Int, *, half):
    for n in k.parallel(count):
        x, y = a.of(half)[n], b.of(half)[n]
        out.of(half)[n] = (x < y).select(-x * y + 0.1, abs(x) / y)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_types_round_after_each_operation(name):
    pytest.importorskip("ml_dtypes")
    a, b = np.random.default_rng(0).normal(0, 9, (2, 1000)).astype(name)
    out, half = np.zeros_like(a), f16 if name == "float16" else bf16
    host_kernel(in_halves, half=half).run(1, *(each.ctypes.data for each in (out, a, b)), len(a))
    expected = np.where(a < b, -a * b + np.array(0.1, name), abs(a) / b)
    assert out.tobytes() == expected.tobytes()
