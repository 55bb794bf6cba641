"""Permutations of any axes, items and alignment, through every kind of tile."""

import math
import platform

import numpy as np
import pytest
from arrays import Twin, assign_values, download, guarded, random_array, random_bytes, upload
from hypothesis import given, strategies as st
from processes import output_of

import dunnage as dn
from dunnage.packing.calls import cache
from dunnage.packing.cpu import line_plans, program, tile_plans

LENGTHS = [2, 3, 4, 5, 7, 8, 15, 16, 17, 32, 48, 64, 67, 96, 128, 130, 256, 320]
TYPES = ["u1", "i2", "f4", "f8", "c16", ">f4", ">i2", "V3", "V12", "V48", "V64", "V176", "V200"]


@st.composite
def permuted(draw, types=TYPES, most_bytes=600_000):
    """Random bytes, and a permuted view of them that is mostly dense, as users' are."""
    dtype = np.dtype(draw(st.sampled_from(types)))
    shape = draw(st.lists(st.sampled_from(LENGTHS), min_size=2, max_size=6))
    while math.prod(shape) * dtype.itemsize > most_bytes:
        shape.pop(0) if len(shape) > 2 else shape.__setitem__(0, shape[0] // 2 or 1)
        if len(shape) == 2 and shape[0] == 1:
            shape = [shape[1] // 2, 8]
    skew = draw(st.sampled_from([0, 0, 16, 48, dtype.itemsize, 1]))
    memory = random_bytes(math.prod(shape) * dtype.itemsize + 192)
    base = memory[-memory.ctypes.data % 64 :][:-64]
    view = base[skew % 64 :][: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
    cuts = [slice(None)] * 9 + [slice(None, None, -1), slice(1, None), slice(None, None, 2)]
    view = view[tuple(draw(st.sampled_from(cuts)) for _ in shape)]
    return base, view.transpose(draw(st.permutations(range(len(shape)))))


def native(view):
    return np.ascontiguousarray(view, view.dtype.newbyteorder("="))


def check(base, view, device, skew):
    twin = Twin(base, device)
    plan = dn.Plan(twin.of(view))
    whole = upload(bytes(plan.nbytes + 192), device)
    start = -dn.address(whole) % 64 + skew
    message = whole[start:][: plan.nbytes]
    plan.pack(message)
    assert download(whole) == bytes(start) + native(view).tobytes() + bytes(192 - start)
    fresh = random_array(view.shape, native(view).dtype, 5)
    dn.unpack(fresh, message)
    plan.unpack(message)
    assign_values(view, fresh)
    twin.check()


skews = st.sampled_from([0, 0, 16, 32, 8, 4, 2, 1])


@given(pair=permuted(), skew=skews)
def test_a_permutation_equals_numpys(device, pair, skew):
    check(*pair, device, skew)


# Whatever this processor is, both run.
TUNINGS = {1: line_plans._WIDE_ZEN, 3: line_plans._OTHERS}


@pytest.fixture(params=[1, 3], ids=["one thread", "three threads"])
def past_the_cache(request, monkeypatch):
    """Small moves are planned as if they outgrew the cache."""
    monkeypatch.setattr(program, "cache_bytes", lambda: 0)
    for name in ("THREAD_WORK", "_WORK_PER_THREAD", "_SHARED_WORK"):
        monkeypatch.setattr(program, name, 500)
    monkeypatch.setattr(line_plans, "_MOST_COST", 6)
    monkeypatch.setattr(line_plans, "_ROW_BYTES", 256)
    before = dn.get_num_threads()
    dn.set_num_threads(request.param)
    monkeypatch.setattr(line_plans, "_memory_tuning", lambda: TUNINGS[request.param])
    cache.recent.clear()
    yield
    cache.recent.clear()
    dn.set_num_threads(before)


@pytest.mark.usefixtures("past_the_cache")
@given(pair=permuted(), skew=skews)
def test_a_streamed_permutation_equals_numpys(pair, skew):
    check(*pair, "cpu", skew)


STREAMED = {
    "lines": ((448, 330), (1, 0), "plan_lines"),
    "lines over several axes": ((5, 64, 3, 5, 64), (4, 2, 3, 0, 1), "plan_lines"),
    "lines that two columns share": ((7, 64, 192), (0, 2, 1), "plan_lines"),
    "runs": ((40, 30, 64), (1, 0, 2), "plan_runs"),
    "odd lengths": ((301, 333), (1, 0), "plan_buffers"),
    "short axes": ((9, 7, 5, 6, 9, 8), (0, 5, 3, 1, 4, 2), "plan_buffers"),
    "records to planes": ((9001, 3), (1, 0), "plan_buffers"),
}


@pytest.mark.usefixtures("past_the_cache")
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
@pytest.mark.parametrize("case", STREAMED)
def test_each_kind_of_tile_stays_between_unreadable_pages(monkeypatch, case, dtype):
    (shape, axes, kind), planned = STREAMED[case], []
    plan = getattr(tile_plans, kind)
    monkeypatch.setattr(tile_plans, kind, lambda *a: planned.append(plan(*a)) or planned[-1])
    values = random_array(shape, dtype)
    expected = values.transpose(axes).tobytes()
    for at_end in (False, True):
        array = guarded(values.view("u1").ravel(), at_end).view(dtype).reshape(shape)
        for skew in (0, 16, 1):
            room = guarded(np.zeros(len(expected) + skew, "u1"), at_end)
            message = room[: len(expected)] if at_end else room[skew:]
            assert dn.pack(array.transpose(axes), out=message).tobytes() == expected
            array[...] = 0
            dn.unpack(message, array.transpose(axes))
            assert array.tobytes() == values.tobytes()
    assert any(planned)


@pytest.mark.usefixtures("past_the_cache")
@pytest.mark.parametrize(
    ("stored", "seen"), [("f8", "f4"), ("f4", "f2"), ("u1", "f4"), ("f8", "u1"), ("i2", "c16")]
)
def test_a_streamed_cast_equals_numpys(stored, seen):
    for shape, axes in [((77777,), (0,)), *(case[:2] for case in STREAMED.values())]:
        view = np.random.default_rng(0).uniform(0, 255, shape).astype(stored).transpose(axes)
        for skew in (0, 16, 3):
            out = np.zeros(view.size * np.dtype(seen).itemsize + skew, "u1")[skew:]
            assert dn.pack(dn.cast(view, seen), out=out).tobytes() == view.astype(seen).tobytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")
def test_no_type_costs_a_kernel_its_streaming_stores(tmp_path):
    code = """if True:
        import llvmlite.binding as llvm, numpy as np, dunnage as dn
        from dunnage.packing.cpu import program

        def emit(target, module, emit=llvm.TargetMachine.emit_object):
            if "nontemporal" in str(module):
                print("movnt" in target.emit_assembly(module.clone()))
            return emit(target, module)

        llvm.TargetMachine.emit_object, program.cache_bytes = emit, lambda: 0
        for stored, seen in [("f4", "f2"), ("f8", "f2"), ("f2", "f4"), ("f4", "u1")]:
            dn.pack(dn.cast(np.ones((448, 448), stored).T, seen))
    """
    answers = output_of(code, DUNNAGE_CACHE_DIR=str(tmp_path)).split()
    assert len(answers) >= 4
    assert set(answers) == {"True"}


def test_a_permutation_under_an_index(device):
    base, index = random_array((9, 70, 80), "f4"), [7, 0, 3, 8]
    view = Twin(base, device).of(base).T.T
    selection = dn.take(dn.memory.rearranged(view, lambda a: a.transpose(0, 2, 1)), index)
    assert download(dn.pack(selection)) == base.transpose(0, 2, 1)[index].tobytes()


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_narrow_items_in_odd_rows_and_at_odd_addresses(device, dtype):
    base = random_array((1031, 1033), dtype)
    for view in (base[:, 1:-1], base.ravel()[1:], base.ravel()[::2], base[:, ::-1]):
        for skew in (0, 2, 3):
            check(base, view, device, skew)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "c16"])
@pytest.mark.parametrize("shape", [(131, 259), (132, 266), (3, 45, 301), (17, 1001)])
def test_odd_rows_are_transposed_from_and_to_any_address(device, dtype, shape):
    base = random_bytes(math.prod(shape) * np.dtype(dtype).itemsize + 16)
    for start, skew in [(0, 0), (1, 7), (14, 2), (15, 15)]:
        array = base[start : start - 16].view(dtype).reshape(shape)
        for view in (array, array[..., ::-1]):
            check(base, view.swapaxes(-1, -2), device, skew)
