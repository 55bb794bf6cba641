"""Plans on streams, over each transport that a GPU can drive."""

import gc
import time

import numpy as np
import pytest
from arrays import Twin, download, twin_of
from graphs import capture
from grids import random_blocks, random_field
from launching import world
from routing import KINDS, random_model

import dunnage as dn
from dunnage.comm import orphan_requests
from dunnage.memory import SharedBytes, parse_device


def ring(comm, cells=3, **options):
    return dn.Halo.grid((cells,), 1, comm, periodic=True, **options)


def test_random_grids_on_a_stream(comm, gpu, driven):
    stream = dn.Stream(gpu)
    for seed in range(6 if driven == "ipc" else 3):
        rng = np.random.default_rng(seed)
        blocks, op = random_blocks(rng, world.size), [None, "sum", None, "max"][seed % 4]
        fields = [random_field(rng, blocks, world.rank, world.size, op) for _ in range(2)]
        twins = [Twin(field[0], gpu) for field in fields]
        blanks = [dn.asarray(twin.base.copy(), gpu) for twin in twins]
        named = [dn.Field(twin.of(f[1]), f[2], f[3]) for twin, f in zip(twins, fields, strict=True)]
        for field in fields:
            field[4]()
        with blocks.halo(comm, transport=driven) as halo:
            plan = halo.plan(*named, op=op)
            assert not plan.blocks
            assert set(plan.transports.values()) <= {driven}
            for turn in range(4):
                for twin, blank in zip(twins, blanks, strict=True):
                    dn.copy(twin.copy, blank, stream)
                given = stream if turn else None
                plan.start(given).wait() if turn % 2 else plan.run(given)
                for twin in twins:
                    twin.check()


@pytest.mark.parametrize("kind", KINDS)
def test_random_routes_on_a_stream(comm, gpu, driven, kind):
    stream = dn.Stream(gpu)
    for seed in range(3 if driven == "ipc" else 1):
        rng = np.random.default_rng(seed)
        model = random_model(kind, rng, world.size)
        xs = [rng.integers(-9, 9, shape).astype("f4") for shape in model.source_shapes]
        x = twin_of(xs[world.rank].copy(), gpu)
        y = dn.empty(model.target_shapes[world.rank], "f4", gpu)
        with model.route(world.rank, comm, transport=driven) as route:
            plans = [route.plan(x, out=y), route.plan(y, out=x, op="sum")]
            for plan in plans * 3:
                assert not plan.blocks
                plan.run(stream)
        for _ in range(3):
            xs = model.reverse(ys := model.forward(xs), xs, "sum")
        assert download(x) + download(y) == xs[world.rank].tobytes() + ys[world.rank].tobytes()


def test_replays_and_queued_runs_equal_the_blocking_run(comm, gpu, driven):
    """Each step moves all values on by a cell, so one stale ghost shows for good."""
    cells, stream = 3, dn.Stream(gpu)
    steps = 1000 if gpu.startswith("cuda") else 40
    start = np.arange(world.size * cells * 500.0).reshape(-1, 500)
    mine = slice(world.rank * cells, (world.rank + 1) * cells)
    u, v = (dn.asarray(np.pad(start[mine], ((1, 1), (0, 0))), gpu) for _ in range(2))
    spare = dn.empty((cells, 500), "f8", gpu)
    inner, edge, back = (
        dn.CopyPlan(pair) for pair in [(spare[1:], u[1:-2]), (spare[0], u[0]), (u[1:-1], spare)]
    )
    with ring(comm, transport=driven) as halo:
        plan = halo.plan(u)

        def step():
            pending = plan.start(stream)
            inner.run(stream)
            pending.wait()
            edge.run(stream)
            back.run(stream)

        step()
        with capture(stream) as replay:
            step()
        for n in range(2 * steps):
            step() if n % 10 < 5 else replay()
            if n % 17 == world.rank:
                time.sleep(0.002)
        stream.synchronize()
        for _ in range(2 * steps + 1):
            halo.exchange(v)
            dn.copy(v[1:-1], v[:-2])
        assert set(halo.transports.values()) <= {driven}
    expected = np.roll(start, 2 * steps + 1, 0)[mine].tobytes()
    assert download(u[1:-1]) == download(v[1:-1]) == expected


def test_the_host_never_waits_for_a_peer_or_for_the_stream(comm, gpu, driven, monkeypatch):
    u, stream = dn.asarray(np.array([0, world.rank, 0]), gpu), dn.Stream(gpu)
    with ring(comm, 1, transport=driven) as halo:
        plan = halo.plan(u)
        with monkeypatch.context() as patch:
            for name in ("synchronize", "wait"):
                patch.setattr(parse_device(gpu).gpu, name, None)
            # Each rank queues all its runs before the next has begun.
            for rank in range(world.size):
                for _ in range(5 * (rank == world.rank)):
                    plan.run(stream)
                    plan.start(stream).wait()
                world.barrier()
        stream.synchronize()
    assert dn.asarray(u, "cpu").tolist() == [(world.rank + n) % world.size for n in (-1, 0, 1)]


@pytest.mark.gpu
def test_cupy_and_pytorch_under_load(comm, driven_for_real):
    cp, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    stream, load = torch.cuda.Stream(), torch.rand(2048, 2048, device="cuda")
    tensor, other = (torch.zeros(3, 1 << 18, device="cuda") for _ in range(2))
    wrong, left = torch.zeros((), device="cuda"), (world.rank - 1) % world.size
    torch.cuda.synchronize()
    with ring(comm, 1, transport=driven_for_real) as halo, torch.cuda.stream(stream):
        plan = halo.plan(tensor, cp.asarray(other))
        tensor[1] = other[1] = world.rank

        def step():
            tensor[1] += 4
            other[1] -= 4
            pending = plan.start(stream)
            load.sin_()
            pending.wait()
            for each in (tensor, other):
                wrong.add_((each[0] - each[1] != left - world.rank).sum())

        for n in range(100):
            step()
            if n % 3 == world.rank:
                load @ load
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            step()
        for _ in range(100):
            graph.replay()
        assert (wrong.item(), tensor[0, 0].item()) == (0, left + 800)


def test_a_plan_blocks_on_all_ranks_if_it_must_on_one(comm, gpu, monkeypatch):
    stream, wanted = dn.Stream(gpu), [(world.rank + n) % world.size for n in (-1, 0, 1)]

    def blocks(device, **options):
        u = dn.asarray(np.array([0, world.rank, 0]), device)
        with ring(comm, 1, **options) as halo, halo.plan(u) as plan:
            plan.run(stream if device == gpu else None)
            plan.start().wait()
            assert dn.asarray(u, "cpu").tolist() == wanted
            return plan.blocks

    def refuse(*arguments):
        raise OSError("not here")

    assert blocks("cpu")
    assert blocks(gpu if world.rank else "cpu")
    assert blocks(gpu, transport="mpi") == (world.size > 1)
    monkeypatch.setattr(SharedBytes, "open", SharedBytes.open if world.rank else refuse)
    assert blocks(gpu) == (world.size > 1)


def test_a_bad_plan_raises_on_all_ranks(comm, device):
    with ring(comm) as halo:
        with pytest.raises(ValueError, match="with their ghosts make"):
            halo.plan(dn.empty(5 + (world.rank == 0), "f8", device))
        with pytest.raises(ValueError, match="op must be"):
            halo.plan(dn.empty(5, "f8", device), op=None if world.rank else "mean")
        if world.size > 1:
            with pytest.raises(ValueError, match="differs"):
                halo.plan(dn.empty(5, "f8" if world.rank else "i8", device))
        plan = halo.plan(dn.empty(5, "f8", device))
        plan.start()
        with pytest.raises(ValueError, match="under way"):
            plan.run()
    with pytest.raises(ValueError, match="closed"):
        plan.run()


@pytest.mark.skipif(world.size < 2, reason="needs a peer")
def test_a_plan_dropped_after_its_start_keeps_the_buffers_that_are_still_written(comm, gpu, driven):
    halo, stream = ring(comm, transport=driven), dn.Stream(gpu)
    plan = halo.plan(dn.asarray(np.full(5, 7.0), gpu))
    if world.rank:
        world.barrier()
    plan.start(stream)
    del plan
    fresh = []
    if not world.rank:
        for _ in range(2):
            stream.synchronize()
            gc.collect()
        orphan_requests.collect()
        fresh = [dn.asarray(np.zeros(64), gpu) for _ in range(8)]
        world.barrier()
    parse_device(gpu).gpu.synchronize(None)
    world.barrier()
    assert not any(dn.asarray(array, "cpu").any() for array in fresh)
