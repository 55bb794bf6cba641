"""How many kernels a program takes, how much memory, and what faults leave behind."""

import gc
import re
import signal
import sys
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from like_numpy import assert_same

import dunnage as dn
import dunnage.numpy as dnp
from dunnage.kernel import ptx
from dunnage.kernel.language.definition import Definition
from dunnage.memory import Arena
from dunnage.numpy.fusion import gpu, host, plans
from dunnage.numpy.namespace import slabs

VALUES = np.random.default_rng(0).random((300, 200))


def jacobi(u):
    u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    return u


def diffused(u):
    return u + 0.1 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) - 3 * u)


def both(xp, step, times=1):
    """Checks the result, and gives the profile."""
    ours, theirs = xp.array(VALUES), VALUES.copy()
    with dn.profile() as profile:
        for _ in range(times):
            ours, theirs = step(ours), step(theirs)
    assert_same(ours, theirs)
    return profile


def test_statements_with_rolls_and_slices_are_one_kernel(xp):
    def step(u):
        flux = np.where(u > 0.5, u * u, -u)
        slope = np.roll(flux, 1, 1) - flux
        return np.diff(slope, axis=0) / 3 + np.sqrt(u[1:])

    assert both(xp, step).kernels == 1


def test_a_reduction_runs_in_the_kernel_that_computes_its_terms(xp):
    a = xp.array(VALUES)
    with dn.profile() as alone:
        a.max()
    with dn.profile() as fused:
        a *= 2
        assert abs(a - 1).max() == abs(VALUES * 2 - 1).max()
    assert fused.kernels == alone.kernels


def test_a_result_that_nothing_reads_is_never_computed(xp):
    assert both(xp, lambda u: [np.exp(u) + 1, u][1]).kernels == 0


def test_nested_shifts_are_stored_now_and_then(xp):
    assert 15 <= both(xp, diffused, 60).kernels <= 60


def test_a_graph_that_shares_its_nodes_is_not_walked_as_a_tree(xp):
    assert both(xp, lambda u: u * 0.25 + u * 0.75, 1500).kernels < 100


def test_later_passes_compile_and_plan_nothing_though_constants_and_offsets_change(xp, monkeypatch):
    u, history, expected = xp.array(VALUES), xp.zeros((30, *VALUES.shape)), VALUES.copy()
    for step in range(30):
        if step == 4:
            monkeypatch.setattr(plans, "FusionPlan", None)
        for field in (u, expected):
            jacobi(field)[0] += 0.1 * step
        history[step] = u
        assert u.max() == expected.max()
    monkeypatch.undo()
    assert_same(history[-1], expected)


def test_a_loop_that_reads_nothing_soon_plans_nothing(xp, monkeypatch):
    u = xp.ones((20, 20))
    for step in range(3000):
        if step == 1000:
            monkeypatch.setattr(plans, "FusionPlan", None)
        jacobi(u)[:, 0] = u[:, 1]
    monkeypatch.undo()
    assert u.sum() == 400


def test_slices_of_ever_new_lengths_are_left_to_numpy(monkeypatch):
    dnp.configure("cpu", 1024)
    v, planned, make = dnp.ones(1000), [], plans.FusionPlan
    monkeypatch.setattr(plans, "FusionPlan", lambda *given: planned.append(1) or make(*given))
    assert [(v[:n] * 2).sum() for n in range(200, 1000)] == list(range(400, 2000, 2))
    assert len(planned) < 50


def test_a_long_loop_holds_no_more_as_it_goes_on(xp):
    u, counts = xp.zeros(8), []
    for _ in range(4):
        for step in range(5000):
            u = u + step
        counts.append(sys.getallocatedblocks())
    assert counts[-1] - counts[1] < 20_000
    assert u[0] == 4 * sum(range(5000))


def peak_of(program, module):
    dn.release_memory()
    gc.collect()
    tracemalloc.start()
    try:
        program(module)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def many_fields(module):
    fields = [module.full(1 << 20, float(n)) for n in range(12)]
    module.sum(fields[0])
    for _ in range(3):
        for n in range(12):
            fields[n] = np.roll(fields[n], 1) + fields[n - 1]
    module.sum(fields[0])


def fresh_operands(module):
    total, generator = module.zeros(1 << 20), module.random.default_rng(0)
    for _ in range(30):
        total += generator.random(1 << 20)
    for _ in range(30):
        total += module.arange(1 << 20)
    for _ in range(30):
        total += (module.ones((1024, 2)) @ module.ones((2, 1024))).ravel()
    module.sum(total)


@pytest.mark.parametrize("program", [many_fields, fresh_operands])
def test_fusing_takes_no_more_arrays_than_numpy(program, monkeypatch):
    dnp.configure("cpu")
    monkeypatch.setattr(plans, "_ALLOWANCE", 0)
    program(dnp)
    assert peak_of(program, dnp) <= peak_of(program, np) + (35 << 20)


def test_a_loop_on_arrays_from_numpy_allocates_nothing_after_its_first_passes(monkeypatch):
    dnp.configure("cpu")
    dn.release_memory()
    monkeypatch.setattr("dunnage.memory.devices.arenas._ALLOWANCE", 0)
    allocated, allocate = [], dn.memory.Arena._allocated
    monkeypatch.setattr(
        dn.memory.Arena, "_allocated", lambda *a: allocated.append(a) or allocate(*a)
    )
    u = dnp.array(np.ones((800, 800)))
    for _ in range(5):
        allocated.clear()
        u[::2] = u[::-2] + u[1::2]
        dnp.synchronize()
    assert not allocated


def test_zeros_that_are_never_written_take_no_room():
    dnp.configure("cpu")
    with dn.profile() as profile:
        table = dnp.zeros(20_000_000)
        table[5] = 1
        assert table[:9].sum() == 1
    assert profile.kernels == 0


def test_many_different_rolls_make_few_boxes(monkeypatch):
    dnp.configure("cpu", 0)
    boxes, program = [], host.HostTarget.program
    monkeypatch.setattr(
        host.HostTarget,
        "program",
        lambda self, own: boxes.extend(x.blocks for x in own) or program(self, own),
    )
    cube = np.arange(27_000.0).reshape(30, 30, 30)
    ours, theirs = (
        sum(np.roll(a, n, (0, 1, 2)) for n in range(30)) for a in (dnp.array(cube), cube)
    )
    assert_same(ours, theirs)
    assert max(boxes) < 1000


def test_a_statement_of_very_many_slices_is_split_among_kernels(xp):
    def step(u):
        return sum(
            u[n : n + 90 * (n % 3 + 1) : n % 3 + 1, m : m + 90] * (n - m)
            for n in range(20)
            for m in range(20)
        )

    assert 1 < both(xp, step).kernels < 40


@pytest.mark.parametrize("order", ["C", "F"])
def test_ffts_and_rare_ufuncs_share_their_work_among_threads(monkeypatch, order):
    dnp.configure("cpu", 0)
    monkeypatch.setattr(slabs, "_LEAST_BYTES", 100)
    monkeypatch.setattr(slabs, "thread_count", SimpleNamespace(value=3))
    counts, run = [], slabs.run_at_once
    monkeypatch.setattr(
        slabs, "run_at_once", lambda tasks, on: counts.append(len(on)) or run(tasks, on)
    )
    cube = VALUES.reshape(2, 150, 200).copy(order)
    for work in (
        lambda a: np.fft.fftn(a[:, :30]),
        lambda a: np.fft.irfft2(np.fft.rfft2(a.astype("f4"), norm="ortho"), (70, 9), (1, 2)),
        lambda a: np.fft.ifft(a[0], 64, 0),
        lambda a: np.cbrt(a[::-1]),
        lambda a: np.logaddexp(a, a[0, 0]),
        lambda a: (a + 1j) ** 1.5,
    ):
        counts.clear()
        assert_same(work(dnp.array(cube)), work(cube), close=True)
        assert set(counts) == {3}


def test_threads_use_different_arrays_at_once(xp):
    def work(n):
        u = shared * n
        for step in range(40):
            u = diffused(u) if step % 7 else u / u.max()
        return u

    shared, results = xp.array(VALUES[:30]), {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: np.array(work(n))}))
        for n in (1, 2, 3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    shared = VALUES[:30]
    assert_same([results[n] for n in (1, 2, 3)], [work(n) for n in (1, 2, 3)])


@pytest.mark.parametrize("handler_reads", [False, True])
def test_a_signal_at_any_moment_leaves_every_array_right(xp, handler_reads):
    def handler(*_):
        if not handler_reads:
            raise KeyboardInterrupt
        seen.append(np.array(u))

    # Each statement adds 1 to every element, or nothing.
    u, done, seen = xp.zeros((60, 70)), 0, []
    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        for attempt in range(150):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3)
                for step in range(attempt % 7 * 20 + 20):
                    u[...] = np.roll(u, 1, 0) + 1
                    done += 1
                    step % 5 or u.max()
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            except KeyboardInterrupt:
                pass
            seen.append(np.array(u))
            assert done <= seen[-1][0, 0] <= done + 1
            done = seen[-1][0, 0]
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert all(values.min() == values.max() for values in seen)


def test_without_memory_an_array_raises_and_the_others_are_right(xp, monkeypatch):
    def allocated(arena, size, original=Arena._allocated):
        if size > VALUES.nbytes * 2:
            raise MemoryError("no room")
        return original(arena, size)

    a, spoiled = xp.array(VALUES), xp.array(VALUES)
    dn.release_memory()
    monkeypatch.setattr(Arena, "_allocated", allocated)
    before, huge = a + 1, a * xp.ones((20, 1, 1))
    spoiled += huge[3]
    a *= 2
    assert_same([before, a], [VALUES + 1, VALUES * 2])
    for use in (
        lambda: huge[0, 0, 0],
        lambda: spoiled + 1,
        lambda: repr(spoiled),
        lambda: huge.sum(),
    ):
        with pytest.raises(MemoryError, match="no room"):
            use()
    huge = [a * xp.ones((20, 1, 1)) for _ in range(60)]
    with pytest.raises(MemoryError, match="no room"):
        xp.synchronize()


def test_memory_that_the_garbage_collector_frees_gets_one_new_owner(xp):
    cycle = [xp.array(VALUES)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    a, other = xp.array(VALUES), dn.asarray(-VALUES, xp.ones(1).device)
    dn.release_memory()
    assert_same([a, dn.asarray(other, "cpu")], [VALUES, -VALUES])


def test_the_profile_gives_each_line_its_kernels_and_gathers(xp, device):
    a = xp.array(VALUES)
    with dn.profile() as profile:
        first = sys._getframe().f_lineno + 1
        b = a * 2 + 1
        c = b[1:] / b[:-1]
        xp.median(c)
    rows = {
        int(row[0].split(":")[1]) - first: row
        for row in map(str.split, str(profile).splitlines()[1:-1])
    }
    assert [(rows[n][1], rows[n][4], rows[n][-1]) for n in range(3)] == [
        ("add", "1", "0"),
        ("divide", "1", "0"),
        ("median", "0", str(int(device != "cpu"))),
    ]


def test_the_profile_names_no_line_of_numpys(xp):
    a = xp.array(VALUES)
    with dn.profile() as profile:
        xp.fft.fft2(xp.gradient(a)[0]).mean()
    assert {row.split(":")[0] for row in str(profile).splitlines()[1:-1]} == {"test_fusion.py"}


def test_gpu_code_rounds_each_product_and_sum(monkeypatch):
    launches = []
    program = gpu.GpuTarget.program
    monkeypatch.setattr(
        gpu.GpuTarget, "program", lambda self, own: launches.extend(own) or program(self, own)
    )
    dnp.configure("sim:0", 0)
    dn.release_memory()
    for dtype in ("f4", "f8"):
        a = dnp.array(VALUES, dtype)
        assert (dnp.sqrt(a * a + a) / 3 - dnp.roll(a, 1, 0)).sum() < 0
    for body, _, arguments, slots in launches:
        function, words = (
            gpu.reducing if body.sums else gpu.elementwise,
            len(arguments) + len(slots),
        )
        text = ptx(Definition(function, (("body", body),), gpu.THREADS, words), 90)[1].decode()
        assert "add.rn.f64" in text
        assert not re.search(r"fma\.|approx|ftz|\.local|(add|mul|sub)\.f\d", text)
    assert len(launches) >= 2
