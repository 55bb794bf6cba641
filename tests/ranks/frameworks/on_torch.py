import copy
import os

import pytest
from launching import world
from spmd import COLUMNS, POINTS, ROWS, assert_close, graph_route, image_halo, random, total

import dunnage as dn

torch = pytest.importorskip("torch")
dt = pytest.importorskip("dunnage.torch")
F, checkpoint = torch.nn.functional, pytest.importorskip("torch.utils.checkpoint").checkpoint

# Inductor takes a long time on the host, so one job asks for it.
BACKEND = os.environ.get("DUNNAGE_TEST_COMPILER", "aot_eager")
MODES = {"constant": 1.5, "replicate": "edge", "reflect": "reflect", "circular": 0}


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=BACKEND)


def leaf(values, platform):
    return torch.tensor(values, device=platform, requires_grad=True)


def host(tensor):
    return tensor.detach().cpu().double().numpy()


def smooth(padded, weight):
    return torch.tanh(padded[..., 2:, 1:-1] * weight[0] + padded[..., :-2, :-2] * weight[1])


def layers(pad, x, weight, wrap=lambda layer: layer):
    """Two calls on the same values, which a compiler would like to merge, and one after them."""

    def layer(x):
        return smooth(pad(x), weight) * smooth(pad(x), weight.flip(0))

    return smooth(pad(wrap(layer)(x)), weight).square().sum()


def checkpointed(layer):
    return lambda x: checkpoint(layer, x, use_reentrant=False)


def reentrant(layer):
    return lambda x: checkpoint(layer, x, use_reentrant=True)


@pytest.mark.parametrize(
    ("mode", "way"),
    [
        *((mode, "eager") for mode in MODES),
        ("reflect", "compiled"),
        ("constant", "checkpointed"),
        ("constant", "reentrant"),
        ("circular", "compiled checkpointed"),
    ],
)
def test_an_images_loss_and_gradients_are_one_processs(comm, platform, mode, way):
    whole, weight = leaf(random(2, 2, ROWS, COLUMNS), platform), leaf(random(2, seed=1), platform)
    value = 1.5 if mode == "constant" else None
    wanted = layers(lambda x: F.pad(x, (1, 1, 1, 1), mode, value), whole, weight)
    gradients = torch.autograd.grad(wanted, (whole, weight))
    wraps = [checkpointed] * ("checkpointed" in way) + [reentrant] * (way == "reentrant")
    with image_halo(comm, mode == "circular") as halo:

        def loss_of(x, weight):
            return layers(lambda x: dt.pad(halo, x, MODES[mode], 2), x, weight, *wraps)

        loss_of = compiled(loss_of) if "compiled" in way else loss_of
        for _ in range(4):
            x, weight.grad = leaf(host(whole[..., *halo.slices]), platform), None
            (loss := loss_of(x, weight)).backward()
            assert_close(total(host(loss)), host(wanted))
            assert_close(host(x.grad), host(gradients[0][..., *halo.slices]))
            assert_close(total(host(weight.grad)), host(gradients[1]))


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_graphs_loss_and_gradients_are_one_processs(comm, platform, prepare):
    route, points, edges, ends = graph_route(comm)
    whole, scales = leaf(random(POINTS, 3), platform), leaf(random(POINTS, 1, seed=2), platform)
    index = torch.tensor(ends, device=platform)
    sums = torch.zeros_like(whole).index_add(0, index, torch.sin(whole[index] * scales))
    (wanted := (sums * whole).sum()).backward()

    @prepare
    def loss_of(x, scales):
        return (dt.reverse(route, torch.sin(dt.forward(route, x) * scales)) * x).sum()

    with route:
        x, own = leaf(host(whole)[points], platform), leaf(host(scales)[edges], platform)
        (loss := loss_of(x, own)).backward()
    assert_close(total(host(loss)), host(wanted))
    assert_close(host(x.grad), host(whole.grad)[points])
    assert_close(host(own.grad), host(scales.grad)[edges])


def test_second_derivatives_tangents_and_batches(comm, platform):
    whole, tangent = (
        torch.tensor(random(3, ROWS, COLUMNS, seed=n), device=platform) for n in (0, 1)
    )
    weight, func = torch.tensor([0.3, -0.7], device=platform), torch.func

    def results(pad, x, tangent):
        gradient = func.vmap(func.grad(lambda x: layers(pad, x, weight)), 2, 2)
        both = func.jvp(gradient, (x.permute(1, 2, 0),), (tangent.permute(1, 2, 0),))
        x = x[0].clone().requires_grad_()
        (first,) = torch.autograd.grad(layers(pad, x, weight), x, create_graph=True)
        return *both, *torch.autograd.grad(first.square().sum(), x)

    wanted = results(lambda x: F.pad(x, (1, 1, 1, 1), value=2.0), whole, tangent)
    with image_halo(comm) as halo:
        own = (each[:, *halo.slices] for each in (whole, tangent))
        for ours, theirs in zip(results(lambda x: dt.pad(halo, x, 2.0), *own), wanted, strict=True):
            assert_close(host(ours), host(theirs[halo.slices]))


def test_a_rank_that_ignores_results_still_makes_the_calls_in_order(comm, platform):
    whole, last = torch.tensor(random(ROWS, COLUMNS), device=platform), world.rank == world.size - 1
    with image_halo(comm) as halo:

        @compiled
        def step(x):
            first, second = dt.pad(halo, x), dt.pad(halo, 2 * x)
            third = dt.pad(halo, 3 * x)
            return third if last else third - second + 10 * first

        found = step(whole[halo.slices].clone())
        assert_close(host(found), host(halo.pad(whole[halo.slices]) * (3 if last else 11)))


def test_a_checkpoint_repeats_a_call_that_only_one_rank_uses(comm, platform):
    with dn.Halo.split(12, 1, comm, periodic=True) as halo:

        def layer(x):
            y, mask = dt.pad(halo, x).square(), dt.pad(halo, x.detach())
            return y.sum(), y * mask if world.rank == 0 else None

        x = torch.ones(halo.shape, device=platform, requires_grad=True)
        checkpoint(layer, x, use_reentrant=False)[0].backward()
        assert torch.equal(x.grad, halo.fold(2 * halo.pad(x.detach())))


def test_gradcheck_between_ranks(comm, platform):
    """Each rank has the whole image and gets the whole result, through routes."""
    boxes = (slice(0, ROWS), slice(0, COLUMNS))
    with image_halo(comm) as halo, dn.Route.from_boxes(halo.slices, boxes, comm) as gather:

        def function(x):
            padded = dt.pad(halo, dt.reverse(gather, x) / world.size, "antisymmetric")
            return dt.forward(gather, dt.fold(halo, padded.sin(), "edge"))

        x = leaf(random(ROWS, COLUMNS), platform)
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
        torch.manual_seed(0)
        assert torch.autograd.gradgradcheck(function, x)


def test_one_ranks_mistake_raises_on_its_neighbours(comm, platform):
    with dn.Halo.split(12, 1, comm, periodic=True) as halo:
        x = torch.ones(halo.shape, device=platform)
        with pytest.raises(ValueError, match="has the shape"):
            dt.pad(halo, x[1:])
        assert dt.pad(halo, x).sum() == len(x) + 2
        if world.size in (2, 3):
            with pytest.raises(
                ValueError, match=r"a boundary rule is|failed on rank 0|out of step"
            ):
                dt.pad(halo, x, "edge" if world.rank else "egde")
            if x.is_cuda:
                with pytest.raises(ValueError, match="out of step"):
                    dt.pad(halo, x)
            else:
                assert dt.pad(halo, x).sum() == len(x) + 2


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Conv2d(2, 4, 3), torch.nn.Conv2d(4, 1, 3)

    def forward(self, x, pad):
        return self.second(pad(self.first(pad(x)).relu()))


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_beside_ddp_on_the_same_group_with_autocast_and_channels_last(comm, platform, prepare):
    if world.library != "torch" or os.environ.get("DUNNAGE_TEST_BACKEND"):
        pytest.skip("is about DistributedDataParallel on Gloo")
    torch.manual_seed(0)
    alone = Network().to(platform, memory_format=torch.channels_last)
    whole = torch.randn(2, 2, 12, 8).to(platform, memory_format=torch.channels_last)
    with torch.autocast(platform, torch.bfloat16):
        wanted = alone(whole, lambda x: F.pad(x, (1, 1, 1, 1)))
    split = copy.deepcopy(alone)
    wanted.float().square().sum().backward()
    split.forward = prepare(split.forward)
    model = torch.nn.parallel.DistributedDataParallel(split, process_group=comm)
    with dn.Halo.split((12, 8), 1, comm) as halo:
        for _ in range(3):
            model.zero_grad()
            with torch.autocast(platform, torch.bfloat16):
                found = model(whole[..., *halo.slices], lambda x: dt.pad(halo, x, axis=2))
            (found.float().square().sum() * world.size).backward()
    assert found.dtype == torch.bfloat16
    assert_close(host(found), host(wanted[..., *halo.slices]), 0.02)
    for ours, theirs in zip(split.parameters(), alone.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.03 * theirs.grad.norm()


@pytest.mark.gpu
def test_gpu_values_stay_on_the_gpu_and_on_the_current_stream(comm):
    halo, stream = dn.Halo.split((64, 64), 1, comm, periodic=True), torch.cuda.Stream()
    x = torch.ones(halo.shape, device="cuda", requires_grad=True)
    wanted = halo.fold(halo.pad(2 * x.detach())) * 4
    torch.cuda.synchronize()

    def step():
        torch.cuda._sleep(1 << 29)
        return torch.autograd.grad(dt.pad(halo, 2 * x).square().sum(), x)[0]

    with halo, torch.cuda.stream(stream):
        step()
        stream.synchronize()
        world.barrier()
        with torch.profiler.profile() as profile:
            found = step()
            assert not stream.query()
            stream.synchronize()
    assert torch.equal(found, wanted)
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert any("copy_words" in name for name in names), names
    assert not [name for name in names if "DtoH" in name or "HtoD" in name]


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_calls(comm):
    with dn.Halo.split((8, 8), 1, comm, periodic=True) as halo:
        x, graph = torch.zeros(halo.shape, device="cuda"), torch.cuda.CUDAGraph()
        dt.fold(halo, dt.pad(halo, x))
        with torch.cuda.graph(graph):
            y = dt.fold(halo, dt.pad(halo, x))
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert torch.equal(y, halo.fold(halo.pad(x)))


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_normalised_images_gradient_is_one_processs(comm, platform, way, monkeypatch):
    def loss(x, total):
        mean = total(x.sum((1, 2))) / (ROWS * COLUMNS)
        return (x / total((x - mean[:, None, None]).square().sum()).sqrt()).sin().sum()

    monkeypatch.setattr("dunnage.routes.communicator.FAN_IN", 2)
    whole = leaf(random(2, ROWS, COLUMNS), platform)
    (wanted,) = torch.autograd.grad(loss(whole, lambda x: x), whole)
    with image_halo(comm) as halo, dn.Communicator(comm) as ranks:

        def split(x):
            return loss(x, lambda x: dt.allreduce(ranks, x))

        x = leaf(host(halo.part(whole, 1)), platform)
        (found,) = torch.autograd.grad((compiled(split) if way == "compiled" else split)(x), x)
        assert_close(host(halo.gather(found, 1)), host(wanted))
        assert_close(host(ranks.allreduce(found.sum())), host(wanted.sum()))
        with pytest.raises(ValueError, match=r"dunnage\.torch"):
            ranks.allreduce(x)


@pytest.mark.skipif(world.size < 2, reason="needs a peer")
def test_a_sum_of_unequal_shapes_raises_on_every_rank(comm):
    with dn.Communicator(comm) as ranks, pytest.raises(ValueError, match=r"differs|out of step"):
        dt.allreduce(ranks, torch.ones(2 + (world.rank == world.size - 1)))


def test_a_sum_of_integers_never_wraps_around(comm):
    ranks, x = dn.Communicator(comm), torch.tensor([1, 1_500_000_000], dtype=torch.int32)
    total = torch.compile(lambda x: dt.allreduce(ranks, x), backend="aot_eager", fullgraph=True)
    for call in (total, lambda x: dt.allreduce(ranks, x)):
        assert call(x // 10).tolist() == [0, 150_000_000 * world.size]
        if world.size > 1:
            with pytest.raises(OverflowError, match="does not fit int32"):
                call(x)
