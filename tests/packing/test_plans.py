import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import PADDED, WIDE, Twin, assign_values, download, random_array, twin_of
from processes import output_of

import dunnage as dn
from dunnage.kernel import compiler
from dunnage.packing import copies


def test_pack_returns_out_or_a_new_array_where_the_data_is():
    host, out = np.arange(3.0), bytearray(24)
    assert dn.Plan(host).pack(out) is out
    assert out == host.tobytes()
    for pack in (dn.pack, lambda *selections: dn.Plan(*selections).pack()):
        message = pack(host)
        assert (type(message), message.shape, message.dtype) == (np.ndarray, (24,), np.uint8)
        message = pack(host, twin_of(host, "sim:1"))
        assert (message.device, message.shape, message.dtype) == ("sim:1", (48,), np.uint8)
        assert download(message) == 2 * host.tobytes()
        assert pack().shape == (0,)


def test_a_plan_keeps_its_arrays_alive_and_in_place():
    array = np.arange(10.0)
    plan, watch = dn.Plan(array[::2]), weakref.ref(array)
    del array
    assert plan.pack().view("f8").tolist() == [0, 2, 4, 6, 8]
    del plan
    assert watch() is None

    array, growing = np.arange(10.0), bytearray(4)
    plan = dn.Plan(array, growing)
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(10**6, refcheck=False)
    with pytest.raises(BufferError):
        growing.extend(bytes(10**6))
    assert plan.pack().tobytes() == array.tobytes() + bytes(4)


def test_rebind_keeps_the_index_and_leaves_the_first_plan_alone(device):
    u, v = random_array((9, 4)), random_array((4, 9), seed=1).T
    plan = dn.Plan(dn.take(u, [8, 1, 2]), u[::2])
    other = plan.rebind(twin_of(v.T, device).T, v[::2])
    assert download(other.pack()) == v[[8, 1, 2]].tobytes() + v[::2].tobytes()
    assert plan.pack().tobytes() == u[[8, 1, 2]].tobytes() + u[::2].tobytes()
    with pytest.raises(ValueError, match="2 selection"):
        plan.rebind(u)
    with pytest.raises(ValueError, match=r"array 0 has shape \(8, 4\)"):
        plan.rebind(u[1:], u[::2])
    with pytest.raises(TypeError, match="type int64"):
        plan.rebind(u, u[::2].view("i8"))


def test_a_message_may_overlap_its_selections(device):
    twin = Twin(base := random_array((500,)), device)
    plan, message = dn.Plan(twin.of(base[::-2])), twin.of(base[100:350])
    for _ in range(2):
        plan.pack(message)
        base[100:350] = base[::-2].copy()
        twin.check()
        plan.unpack(message)
        base[::-2] = base[100:350].copy()
        twin.check()


def test_interleaved_selections_need_no_temporary():
    grid, index = np.zeros((1000, 1000)), np.random.default_rng(0).permutation(1000)
    for dst, src in [
        (grid[:, :500], grid[:, 500:]),
        (grid[::2], grid[1::2]),
        (dn.take(grid, index[:500]), dn.take(grid, index[500:])),
    ]:
        dn.copy(dst, src)
        tracemalloc.start()
        dn.copy(dst, src)
        assert tracemalloc.get_traced_memory()[1] < grid.nbytes // 20
        tracemalloc.stop()


def test_a_copy_plan_reads_all_its_sources_first(device):
    twin = Twin(base := random_array((12, 12)), device)
    u = twin.of(base)
    periodic = dn.CopyPlan((u[:1], u[-2:-1]), (u[-1:], u[1:2]))
    swap = dn.CopyPlan((u[:, 2], u[:, 3]), (u[:, 3], u[:, 2]))
    assert periodic.nbytes == 192
    for _ in range(2):
        periodic.run()
        base[[0, -1]] = base[[-2, 1]]
        swap.run()
        base[:, [2, 3]] = base[:, [3, 2]]
        twin.check()


def test_records_that_do_not_line_up_are_relayed(monkeypatch, device):
    monkeypatch.setattr(copies, "_HOST_RELAY", 1001)
    monkeypatch.setattr(copies, "_GPU_RELAY", 1001)
    src, dst = random_array((30,), WIDE), random_array((30,), WIDE.newbyteorder(), seed=1)
    twin = Twin(dst, device)
    dn.copy(twin.of(dst), twin_of(src, device)[::-1])
    assign_values(dst, src[::-1])
    twin.check()


@pytest.mark.parametrize("casting", ["source", "target"])
def test_a_relay_never_ends_within_a_cast_value(monkeypatch, device, casting):
    monkeypatch.setattr(copies, "_HOST_RELAY", 1024)
    monkeypatch.setattr(copies, "_GPU_RELAY", 1024)
    index = np.random.default_rng(0).permutation(400).reshape(20, 20)
    values, rows = np.arange(400, dtype="f4"), np.zeros((20, 21), "f8")
    twin = Twin(rows, device)
    dst, src = twin.of(rows[:, :20]), dn.take(twin_of(values, device), index)
    pair = (dst, dn.cast(src, "f8")) if casting == "source" else (dn.cast(dst, "f4"), src)
    # Three bytes before them put the values off any multiple of their size.
    dn.CopyPlan((dn.empty(3, "u1", device), dn.empty(3, "u1", device)), pair).run()
    rows[:, :20] = values[index]
    twin.check()


def test_one_plan_from_many_threads(device):
    host = random_array((400, 700) if device == "cpu" else (40, 70))
    plan = dn.Plan(twin_of(host, device).T, dn.take(twin_of(host, device), [3, 9, 4]))
    wanted = host.T.tobytes() + host[[3, 9, 4]].tobytes()

    def packs(number):
        stream = dn.Stream(device) if number % 2 and device != "cpu" else None
        for turn in range(20):
            assert dn.asarray(plan.pack(stream=stream), "cpu").tobytes() == wanted
            assert (
                plan.pack_range(turn, 999, np.empty(999 - turn, "u1")).tobytes() == wanted[turn:999]
            )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(packs, range(6)))


def test_after_a_fork_host_plans_work_and_gpu_plans_say_why_not(gpu):
    code = f"""
        import os, signal, threading, numpy as np, dunnage as dn
        dn.set_num_threads(3)
        big = np.random.default_rng(0).random((1000, 1000))
        host, on_gpu = dn.Plan(big.T), dn.Plan(dn.asarray(big[0], "{gpu}"))
        on_gpu.pack()

        def keep_busy():
            for size in range(1, 10**9):
                host.pack()
                dn.pack(np.zeros(9, [("a", "u1", size % 99 + 1), ("b", ">u2")]))

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            if not os.fork():
                signal.alarm(60)
                assert host.pack().tobytes() == big.T.tobytes()
                assert dn.pack(big.view("u2")[:, ::3]).tobytes() == big.view("u2")[:, ::3].tobytes()
                try:
                    on_gpu.pack()
                except dn.DeviceError as error:
                    print("fork" in str(error), flush=True)
                os._exit(0)
            os.wait()
        assert dn.asarray(on_gpu.pack(), "cpu").tobytes() == big[0].tobytes()
        os._exit(0)
    """
    assert output_of(code).split() == ["True"] * 5


def test_new_shapes_compile_nothing(device):
    def pack_slices(scale):
        array = dn.empty((8 * scale, 9 * scale, 200 * scale), "f8", device)
        dn.pack(array[1:, 1:, 2:], array[::2, 1:, :2], dn.take(array, [3, 0, 1]))
        dn.pack(dn.empty(100 * scale, PADDED, device))

    dn.pack(bytes(1 << 23))  # The thread pool has code of its own.
    pack_slices(2)
    before = len(compiler._built)
    pack_slices(3)
    assert len(compiler._built) == before


def test_calls_on_changing_arrays_leave_no_objects_behind(device):
    def calls(count):
        for n in range(count):
            array = dn.empty((5, 3 + n % 4), "f4", device)
            dn.Plan(dn.take(array, [n % 5, 0, 3]), array[:, 1:]).pack()
        gc.collect()
        return len(gc.get_objects())

    dn.release_memory()
    before = calls(100)
    assert calls(1000) - before < 100


def test_import_loads_neither_cuda_nor_mpi():
    code = """
        import sys, numpy as np, dunnage as dn
        dn.Plan(np.ones(3)).pack()
        print(sorted({"cuda", "mpi4py", "cupy", "torch", "typer"} & set(sys.modules)))
    """
    assert output_of(code) == "[]"


@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3"])
def test_narrower_vectors_give_the_same_bytes(level):
    if (
        level == "x86-64-v3" and dn.kernel.vector_bytes() < 32
    ) or "x86" not in dn.kernel.host_machine().triple:
        pytest.skip(f"this processor does not run {level}")
    code = """
        import numpy as np, dunnage as dn
        dn.packing.cpu.program.cache_bytes = lambda: 100_000
        for dtype in ("u1", "f4", "f8", "c16"):
            a = np.random.default_rng(0).integers(0, 99, (176, 208)).astype(dtype)
            for view in (a.T, a[1:, 3:].T, a[:, 1:], a.reshape(-1, 4).T, a[:3].T, a[:, ::-2]):
                message = dn.pack(view, datarep="external32")
                assert message.tobytes() == view.astype(a.dtype.newbyteorder(">")).tobytes()
        print(dn.kernel.vector_bytes())
    """
    assert output_of(code, DUNNAGE_CPU=level) == {"x86-64-v2": "16", "x86-64-v3": "32"}[level]
