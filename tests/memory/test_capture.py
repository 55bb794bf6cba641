"""While a graph is captured, a call works, or says what to pass. The capture lives on."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from arrays import download

import dunnage as dn
from dunnage.memory import parse_device

X = np.arange(8.0)


@pytest.fixture(
    params=["sim", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("torch", "cupy", "blocking"))]
)
def graph(request):
    """A device, a stream, a context that captures it, and a replay that waits for its end."""
    if request.param == "sim":
        gpu, stream, work = parse_device("sim:0").gpu, dn.Stream("sim:0"), []

        @contextlib.contextmanager
        def capture():
            with gpu.capture(stream.handle) as captured:
                yield
            work[:] = captured

        def replay():
            for step in work:
                step()

        return SimpleNamespace(device="sim:0", stream=stream, capture=capture, replay=replay)
    if request.param == "torch":
        torch = pytest.importorskip("torch")
        stream, made = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        return SimpleNamespace(
            device="cuda:0",
            stream=stream,
            capture=lambda: torch.cuda.graph(made, stream=stream),
            replay=lambda: (made.replay(), torch.cuda.synchronize()),
        )
    cupy = pytest.importorskip("cupy")
    stream, made = cupy.cuda.Stream(non_blocking=request.param == "cupy"), []

    @contextlib.contextmanager
    def capture():
        with stream:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                yield
            finally:
                made.append(stream.end_capture())

    return SimpleNamespace(
        device="cuda:0",
        stream=stream,
        capture=capture,
        replay=lambda: (made[0].launch(stream), stream.synchronize()),
    )


def test_allocating_works_and_waiting_is_refused(graph):
    a, out = dn.asarray(X, graph.device), dn.asarray(0 * X, graph.device)
    plan, halo = dn.Plan(a), dn.Halo.grid((6,), 1, periodic=True)
    shards = dn.ShardedArray.from_array(X, graph.device)
    for exported in [dn.empty(3, "u1", graph.device) for _ in range(70)]:
        exported.__dlpack__()
    del exported
    waiting = {
        "Plan.pack": lambda: plan.pack(out),
        "copy": lambda: dn.copy(out, a),
        "asarray": lambda: dn.asarray(a, "cpu"),
        "Halo.exchange": lambda: halo.exchange(a),
        "ShardedArray.map": lambda: shards.map(print),
        "release_memory": dn.release_memory,
    }
    with graph.capture():
        for size in (3, 12345, 3 << 29):
            assert dn.empty(size, "u1", graph.device).shape == (size,)
        assert dn.empty(54321, "u1", "pinned").shape == (54321,)
        for name, call in waiting.items():
            with pytest.raises(ValueError, match=f"{name} .*pass the capturing stream"):
                call()
        plan.pack(out, graph.stream)
    assert download(out) == (0 * X).tobytes()
    graph.replay()
    assert download(out) == download(a) == X.tobytes()


def test_an_array_that_names_its_own_stream_is_captured_after_its_work(graph):
    a, out = (dn.asarray(0 * X, graph.device) for _ in range(2))
    own, source = dn.Stream(graph.device), dn.asarray(X, graph.device)
    interface = {**a.__cuda_array_interface__, "stream": own.handle}
    plan = dn.Plan(SimpleNamespace(__cuda_array_interface__=interface))
    dn.copy(a, source, own)
    with graph.capture():
        plan.pack(out, graph.stream)
    graph.replay()
    assert download(out) == X.tobytes()


@pytest.mark.gpu
def test_an_array_can_be_lent_during_a_capture():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    a, made = dn.asarray(X, "cuda:0"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(made):
        torch.from_dlpack(a).mul_(2)
        torch.from_dlpack(a).add_(1)
        assert cupy.asarray(a).shape == X.shape
    made.replay()
    assert download(a) == (2 * X + 1).tobytes()
