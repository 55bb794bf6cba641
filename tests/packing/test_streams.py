"""Ordering on streams. The simulated GPU runs nothing until it must, so every race shows."""

import gc
import weakref

import numpy as np
import pytest
from arrays import WIDE, download, expected_message, random_array, twin_of
from processes import output_of

import dunnage as dn
from dunnage.memory import parse_device, view_of


@pytest.fixture
def sim():
    return parse_device("sim:0").gpu


def pinned_zeros(count):
    array = dn.empty(count, np.uint8, "pinned")
    array[:] = 0
    return array


def test_a_planned_move_on_a_stream_does_not_block():
    host = random_array((8, 8))
    stream, out = dn.Stream("sim:0"), pinned_zeros(256)
    dn.Plan(twin_of(host, "sim:0")[::2]).pack(out, stream)
    assert not out.any()
    stream.synchronize()
    assert out.tobytes() == host[::2].tobytes()


def test_moves_on_one_stream_keep_their_order(gpu):
    host = random_array((300, 300))
    first, second, stream = twin_of(host, gpu), dn.empty((300, 300), "f8", gpu), dn.Stream(gpu)
    out = np.empty((300, 300))
    dn.unpack(dn.pack(first.T, stream=stream), second, stream=stream)
    dn.copy(out, second[::-1], stream)
    stream.synchronize()
    assert out.tobytes() == host.T[::-1].tobytes()


def test_a_call_without_a_stream_follows_what_was_queued_on_its_arrays(gpu):
    host = random_array((300, 300))
    message = dn.pack(twin_of(host, gpu).T, stream=dn.Stream(gpu))
    assert dn.asarray(message, "cpu").tobytes() == host.T.tobytes()


def test_another_gpus_queued_work_is_waited_for():
    host = random_array((50,))
    message = dn.pack(twin_of(host, "sim:1"), stream=dn.Stream("sim:1"))
    assert download(dn.asarray(message, "sim:0")) == host.tobytes()


def test_host_moves_are_ordered_on_their_stream(gpu):
    host, stream = random_array((32,)), dn.Stream(gpu)
    first, second, out = pinned_zeros(256), pinned_zeros(256), np.zeros(256, np.uint8)
    dn.pack(twin_of(host, gpu), out=first, stream=stream)
    dn.Plan(first[::-1]).pack(second, stream)
    dn.copy(out, second[::-1], stream)
    assert out.tobytes() == host.tobytes()


def test_queued_work_keeps_its_memory_from_being_reused(gpu):
    host, stream, out = random_array((1000,)), dn.Stream(gpu), pinned_zeros(4000)
    index = np.random.default_rng(0).permutation(1000)[:500]
    dn.Plan(dn.take(twin_of(host, gpu), index)).pack(out, stream)
    dn.packing.recent.clear()
    gc.collect()
    others = [twin_of(np.zeros(n, np.uint8), gpu) for n in (8000, 2000, 512, 512)]
    stream.synchronize()
    assert out.tobytes() == host[index].tobytes()
    assert not any(any(download(other)) for other in others)


def test_finished_work_lets_go_of_its_arrays(gpu):
    stream, array = dn.Stream(gpu), dn.empty(100, "f8", gpu)
    block = weakref.ref(view_of(array).keep)
    dn.pack(array, stream=stream)
    del array
    stream.synchronize()
    assert block() is None


def test_a_captured_move_outlives_its_plan(sim):
    host, stream, out = random_array((100,)), dn.Stream("sim:0"), pinned_zeros(24)
    array = twin_of(host, "sim:0")
    with sim.capture(stream.handle) as graph:
        dn.Plan(dn.take(array, [70, 3, 41])).pack(out, stream)
    dn.release_memory()
    assert not out.any()
    dn.copy(array, host[::-1])
    for work in graph:
        sim.enqueue(stream.handle, work)
    stream.synchronize()
    assert out.tobytes() == host[::-1][[70, 3, 41]].tobytes()


def test_a_move_that_must_block_refuses_to_be_captured(sim):
    stream = dn.Stream("sim:0")
    with sim.capture(stream.handle), pytest.raises(ValueError, match="cannot capture"):
        dn.pack(dn.empty(4, "f8", "sim:0"), out=np.empty(4), stream=stream)


class Foreign:
    """Another library's array, whose producer has work queued on a stream."""

    def __init__(self, array):
        self.array, self.stream = array, None
        self.interface = array.__cuda_array_interface__

    @property
    def __cuda_array_interface__(self):
        return {**self.interface, "stream": self.stream}


@pytest.mark.parametrize("own_stream", [False, True])
def test_the_interfaces_stream_is_asked_for_at_each_call(gpu, own_stream):
    foreign, out = Foreign(dn.empty(1000, "f8", gpu)), pinned_zeros(8000)
    plan, consumer = dn.Plan(foreign), dn.Stream(gpu)
    for seed in range(2):
        host, producer = random_array((1000,), seed=seed), dn.Stream(gpu)
        dn.copy(foreign.array, twin_of(host, gpu), producer)
        foreign.stream = producer.handle
        plan.pack(out, consumer if own_stream else None)
        consumer.synchronize()
        assert out.tobytes() == host.tobytes()


def test_a_dlpack_producer_orders_its_work_at_each_call(gpu):
    class Producer:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    array = dn.empty(1000, "f8", gpu)
    plan, host = dn.Plan(Producer(array)), random_array((1000,))
    dn.copy(array, twin_of(host, gpu), dn.Stream(gpu))
    assert plan.pack(np.empty(1000)).tobytes() == host.tobytes()


def test_every_spelling_of_a_stream(gpu):
    stream, host = dn.Stream(gpu), random_array((9,))

    class Protocol:
        def __cuda_stream__(self):
            return 0, stream.handle

    for spelling in (stream, stream.handle, Protocol()):
        out = pinned_zeros(72)
        dn.pack(twin_of(host, gpu), out=out, stream=spelling)
        stream.synchronize()
        assert out.tobytes() == host.tobytes()


@pytest.mark.parametrize(
    ("stream", "error"), [("s", TypeError), (True, TypeError), (-1, ValueError)]
)
def test_what_is_no_stream_is_refused(device, stream, error):
    with pytest.raises(error, match="stream"):
        dn.pack(dn.empty(4, "f8", device), stream=stream)


def test_a_stream_of_another_gpu_is_refused():
    with pytest.raises(ValueError, match="belongs to sim:1"):
        dn.pack(dn.empty(4, "f8", "sim:0"), stream=dn.Stream("sim:1"))


def test_a_graph_keeps_the_buffers_that_were_made_for_it(sim):
    there, stream = dn.asarray(np.arange(100, dtype="i4"), "sim:0"), dn.Stream("sim:0")
    with sim.capture(stream.handle) as graph:
        dn.CopyPlan((there[1:], there[:-1])).run(stream)
        dn.Plan(there[::-1]).unpack(dn.Plan(there).pack(stream=stream), stream)
    bystanders = [dn.asarray(np.zeros(100, "i4"), "sim:0") for _ in range(3)]
    for work in graph:
        sim.enqueue(stream.handle, work)
    assert np.frombuffer(download(there), "i4").tolist() == [*range(98, -1, -1), 0]
    assert not any(any(download(other)) for other in bystanders)


def test_a_stream_handle_never_leads_to_the_simulator():
    code = """
        import dunnage as dn
        a, b = dn.asarray([1, 2], "pinned"), dn.asarray([0, 0], "pinned")
        dn.copy(b, a, stream=0)
        print(b)
    """
    assert output_of(code, CUDA_VISIBLE_DEVICES="") == "[1 2]"


def test_take_waits_for_an_index_that_its_stream_is_writing(gpu):
    index, stream = dn.asarray([0, 0, 0], "pinned"), dn.Stream(gpu)
    dn.copy(index, dn.asarray([5, 1, 7], gpu), stream)
    assert dn.pack(dn.take(b"abcdefgh", index, stream=stream)).tobytes() == b"fbh"


def test_exporting_messages_does_not_make_a_plan_block(sim):
    plan, stream, ran = dn.Plan(dn.empty(4, "f8", "sim:0")), dn.Stream("sim:0"), []
    gc.collect()
    dn.release_memory()
    sim.enqueue(777, lambda: ran.append(True))
    for _ in range(100):
        plan.pack(stream=stream).__dlpack__(stream=-1)
        stream.synchronize()
    assert not ran


def test_a_relayed_copy_stays_on_its_stream():
    host, stream = random_array((9,), WIDE), dn.Stream("sim:1")
    there, other = dn.empty(9, WIDE, "sim:1"), dn.empty(9, WIDE, "sim:1")
    dn.copy(other, twin_of(host, "sim:0"), stream)
    pinned = dn.asarray(other, "pinned")
    with parse_device("sim:1").gpu.capture(stream.handle) as graph:
        dn.CopyPlan((there, pinned)).run(stream)
    for work in graph:
        work()
    assert download(dn.pack(there)) == expected_message(host)
