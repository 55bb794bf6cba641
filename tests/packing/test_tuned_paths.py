"""Shapes chosen to reach each tuned kernel, and the edges of its tiles and vectors."""

import ctypes
import mmap

import numpy as np
import pytest
from arrays import (
    PADDED,
    WIDE,
    Twin,
    assign,
    download,
    expected_message,
    random_array,
    random_bytes,
    twin_of,
    upload,
)

import dunnage as dn
from dunnage.memory import parse_device
from dunnage.packing.calls import cache, staging
from dunnage.packing.cpu import program as host_program
from dunnage.packing.gpu import choice as gpu_choice


def round_trip(base, view, device, datarep="native", skew=0, message_on=None):
    twin = Twin(base, device)
    plan = dn.Plan(twin.of(view), datarep=datarep)
    message = upload(bytes(skew + plan.nbytes + 9), message_on or device)
    plan.pack(message[skew:-9])
    assert download(message) == bytes(skew) + expected_message(view, datarep=datarep) + bytes(9)
    fresh = random_bytes(plan.nbytes, 11).tobytes()
    plan.unpack(upload(bytes(skew) + fresh, message_on or device)[skew:])
    assign(view, fresh, datarep)
    twin.check()


@pytest.fixture
def replanned():
    """For tests that change how moves are planned."""
    cache.recent.clear()
    yield
    cache.recent.clear()


@pytest.fixture
def threads():
    before = dn.get_num_threads()
    dn.set_num_threads(3)
    yield
    dn.set_num_threads(before)


def test_runs_of_every_length(device):
    for length in [*range(1, 140), 255, 256, 257, 511, 1000]:
        base = random_array((5, length + 3), "u1")
        round_trip(base, base[:, 1 : 1 + length], device)


@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
def test_swapped_runs_of_every_length(device, dtype):
    for length in [*range(1, 40), 63, 64, 65, 129, 700]:
        base = random_array((3, length + 1), dtype)
        round_trip(base, base[:, :length], device, "external32", skew=length % 3)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8", "c16", "V24", "V3", PADDED], ids=str)
@pytest.mark.parametrize("shape", [(64, 64), (67, 131), (300, 17), (3, 45, 70)], ids=str)
def test_transposes(device, dtype, shape):
    base = random_array(shape, dtype)
    round_trip(base, base.swapaxes(-1, -2), device)
    round_trip(base, base.T[::-1], device, "external32")


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8", "c16"])
@pytest.mark.parametrize("fields", [2, 3, 5, 7, 12])
def test_records_to_planes_and_back(device, dtype, fields):
    base = random_array((2503, fields), dtype)
    round_trip(base, base.T, device, "external32" if fields == 3 else "native")


@pytest.mark.parametrize("skew", [0, 1, 8])
def test_many_records(device, skew):
    base = random_array((3001,), PADDED)
    round_trip(base, base, device, skew=skew)
    round_trip(base, base[::-2], device, "external32", skew=skew)


def test_a_long_run_of_odd_length(device):
    base = random_bytes(200_003)
    round_trip(base, base[:-2], device)


def test_many_axes(device):
    base = random_array((3,) * 9, "u2")
    round_trip(base, base[(slice(None, None, 2),) * 9].T, device)


@pytest.mark.usefixtures("replanned")
@pytest.mark.parametrize("skew", [0, 1, 8, 16, 40])
@pytest.mark.parametrize("datarep", ["native", "external32"])
def test_stores_that_bypass_the_cache(monkeypatch, skew, datarep):
    monkeypatch.setattr(host_program, "cache_bytes", lambda: 0)
    for base, cut in [
        (random_array((9, 333)), lambda a: a[:, 1:-1]),
        (random_array((9, 777), "u1"), lambda a: a[:, 2:]),
        (random_array((96, 88)), np.transpose),
        (random_array((80, 112), "f4"), np.transpose),
        (random_array((75, 131)), np.transpose),
    ]:
        round_trip(base, cut(base), "cpu", datarep, skew)


@pytest.mark.usefixtures("replanned", "threads")
def test_threads_share_every_kind_of_move(monkeypatch):
    monkeypatch.setattr(host_program, "THREAD_WORK", 1000)
    monkeypatch.setattr(host_program, "_WORK_PER_THREAD", 500)
    monkeypatch.setattr(host_program, "_SHARED_WORK", 5000)
    bases = [
        random_array(s) for s in [(40_001,), (7, 11, 301), (203, 157), (9001, 3), (9, 4), (999, 9)]
    ]
    views = [
        bases[0],
        bases[1][:, 1:, 2:],
        bases[2].T,
        bases[3].T,
        bases[4][:, :1],
        bases[5][::2, ::2],
    ]
    for base, view in zip(bases, views, strict=True):
        round_trip(base, view, "cpu")
    index = np.random.default_rng(0).permutation(9001)
    message = dn.pack(*views, dn.take(bases[3], index))
    assert message.tobytes() == expected_message(*views, bases[3][index])


@pytest.mark.usefixtures("replanned")
@pytest.mark.parametrize("message_on", ["cpu", "sim:1"])
def test_a_pipeline_of_many_chunks(monkeypatch, gpu, message_on):
    monkeypatch.setattr(staging, "_MOST_CHUNK", 4096)
    base = random_array((13, 40, 50))
    for view in (base, base[1:, 2:, 3:], base.T, base.view(PADDED)[::2]):
        round_trip(base, view, gpu, "external32", message_on=message_on)
        round_trip(base, view, "cpu", message_on=gpu)


@pytest.mark.usefixtures("replanned")
def test_a_move_too_long_to_count_is_cut(monkeypatch, gpu):
    monkeypatch.setattr(gpu_choice, "MOST_TURNS", 100)
    base = random_array((3, 500, 5))
    round_trip(base, base[:, :, 1:4], gpu)
    round_trip(base, base.view(PADDED), gpu)


@pytest.mark.usefixtures("replanned")
@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
def test_rows_that_end_within_sectors(monkeypatch, gpu, dtype):
    monkeypatch.setattr(gpu_choice, "_LARGE_LAUNCH", 1)
    base = random_array((6, 7, 136), dtype)
    for width in (1, 2, 4):
        round_trip(base, base[1:, 1:, width:-width], gpu)


def test_a_lone_move_needs_no_table(gpu):
    base = random_array((3, 5, 7, 11, 13))
    twin, pool = twin_of(base, gpu), parse_device(gpu).gpu.pool
    message = dn.empty(base[..., 1:].nbytes, "u1", gpu)
    before = pool.live_bytes
    dn.Plan(twin[..., 1:]).pack(message)
    assert pool.live_bytes <= before
    assert download(message) == expected_message(base[..., 1:])


@pytest.mark.parametrize("message_on", ["pinned", "cpu"])
def test_large_moves_to_and_from_the_host(gpu, message_on):
    base = random_array((700, 1000))
    round_trip(base, base, gpu, message_on=message_on)
    round_trip(base, base[:, 3:], gpu, message_on=message_on)


def test_more_arrays_than_a_launch_has_room_for(device):
    arrays = [random_array((n % 7 + 1, 3), seed=n) for n in range(700)]
    plan = dn.Plan(*(twin_of(array, device)[:, 1:] for array in arrays))
    assert download(plan.pack()) == expected_message(*(array[:, 1:] for array in arrays))


@pytest.mark.parametrize("width", [1, 2, 3])
def test_a_halo_of_five_fields_is_one_launch(width):
    cuts = [slice(width, 2 * width), slice(width, -width), slice(-2 * width, -width)]
    regions = [(x, y, z) for x in cuts for y in cuts for z in cuts if not x == y == z == cuts[1]]
    fields = [random_array((20, 20, 20), seed=n) for n in range(5)]
    twins = [twin_of(field, "sim:0") for field in fields]
    gpu = parse_device("sim:0").gpu
    before = gpu.launches
    message = dn.pack(*(twin[region] for region in regions for twin in twins))
    assert gpu.launches == before + 1
    assert download(message) == expected_message(*(f[r] for r in regions for f in fields))


def test_offsets_past_4_gib(device):
    size = (1 << 32) + (1 << 20)
    if device == "cpu":
        big = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    else:
        big = dn.empty(size, np.uint8, device)
    index = np.array([size - 1, 5, 1 << 31, (1 << 32) + 7, 1 << 32])
    values = random_bytes(5 + 3)
    dn.unpack(values, dn.take(big, index), big[9 :: (1 << 31) + 1][:2], big[-9:-8])
    places = [*index, 9, (1 << 31) + 10, size - 9]
    assert b"".join(download(big[n : n + 1]) for n in places) == values.tobytes()
    assert download(dn.pack(dn.take(big, index[::-1]))) == values[4::-1].tobytes()


def between_unreadable_pages(size):
    """Random bytes that start at a page and end at one, where any access further out is fatal."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, size + page):
        guard = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(page), 0) == 0
    memory[page:-page] = random_bytes(size)
    return memory[page:-page]


@pytest.mark.parametrize(
    ("dtype", "fields", "width"),
    [
        ("u1", 2, 1),
        ("u1", 4, 3),
        ("u2", 1, 1),
        ("f4", 6, 3),
        ("f8", 3, 1),
        ("f8", 1, 1),
        ("f8", 4, 2),
    ],
)
@pytest.mark.parametrize("datarep", ["native", "external32"])
def test_close_items_are_sieved_without_reading_past_the_ends(dtype, fields, width, datarep):
    base = between_unreadable_pages(3 << 16)
    rows = base.view(dtype).reshape(-1, fields)
    for view in (rows[:, :width], rows[5:, -width:], rows[::-1, :width], rows[:2:-1, -width:]):
        assert dn.pack(view, datarep=datarep).tobytes() == expected_message(view, datarep=datarep)


def test_no_kernel_touches_a_byte_beyond_its_arrays():
    base, room = between_unreadable_pages(3 << 16), between_unreadable_pages(3 << 16)
    doubles = base.view("f8")
    views = [base[1:], base.reshape(-1, 192)[:, 21:], base.reshape(-1, 48)[:, 11:]]
    views += [doubles.reshape(-1, 3).T, doubles.reshape(3, -1).T, doubles.reshape(-1, 96)[3:, 5:].T]
    views += [base[8:].view(PADDED)]
    for view in views:
        wanted = expected_message(view)
        for message in (room[: len(wanted)], room[-len(wanted) :]):
            assert dn.pack(view, out=message).tobytes() == wanted
            dn.unpack(message, view)


@pytest.mark.usefixtures("replanned")
def test_moves_that_interleave_run_in_rounds(monkeypatch):
    monkeypatch.setattr(host_program, "_ROUND_WORK", 20_000)
    base = random_array((2000,), WIDE)
    assert dn.Plan(base)._transfer.message.packing.on_host.program.rounds > 10
    round_trip(base, base, "cpu")
    round_trip(base, base[::-1], "cpu", "external32")
    assert dn.pack(base).tobytes() == expected_message(base)
