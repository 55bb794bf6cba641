"""Split tensors with the rest of a training script, and with mistakes in it."""

import copy
import gc
import os
import time
import weakref
from contextlib import nullcontext, suppress
from functools import partial

import pytest
from launching import fresh_communicator, world

import dunnage as dn

torch = pytest.importorskip("torch")
from like_one_process import assert_close, compare, random, split, whole  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import dunnage.torch as dt  # noqa: E402
from dunnage.torch.splitting import gradients  # noqa: E402

BACKEND = os.environ.get("DUNNAGE_TEST_COMPILER", "aot_eager")
several = pytest.mark.skipif(world.size == 1, reason="needs ranks that can differ")


def network(platform, dtype=torch.float64):
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)]
    layers += [
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(8, 8, 3, 2, 1),
        nn.GroupNorm(2, 8),
        nn.Tanh(),
    ]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)]
    return dt.replicate(nn.Sequential(*layers, *head).to(platform, dtype), world.comm)


def plain(model, x):
    model(x).square().sum().backward()


def accumulated(model, x):
    for scale in (1, 2):
        plain(model, x * scale)
    return nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def hooked(model, x):
    seen = []
    model[0].weight.register_hook(lambda gradient: seen.append(gradient.norm()) or gradient * 2)
    model[5].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    plain(model, x)
    return seen


def used_twice(model, x):
    (model(x).square().sum() + model(x.flip(2)).sum() + model[0].weight.square().sum()).backward()


def asked_for(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


def penalised(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model[0](x).tanh().sum(), x, create_graph=True)
    slope.square().sum().backward()


def checkpointed(model, x):
    plain(lambda x: checkpoint(model, x, use_reentrant=False), x)


def reentrant(model, x):
    plain(lambda x: checkpoint(model[4:], model[:4](x), use_reentrant=True), x)


def compiled(model, x):
    torch.compiler.reset()
    if isinstance(x, dt.SplitTensor):
        model = torch.compile(model, fullgraph=True, backend=BACKEND)
    for _ in range(2):
        plain(model, x)


def compiled_around_a_checkpoint(model, x):
    torch.compiler.reset()
    step = lambda x: checkpoint(model[4:], model[:4](x), use_reentrant=False)  # noqa: E731
    plain(torch.compile(step, backend="aot_eager") if isinstance(x, dt.SplitTensor) else step, x)


def partly_compiled(model, x):
    """Older compilers skip a Sequential's own code, and look at whatever that calls."""
    if isinstance(x, dt.SplitTensor):
        torch.compiler.reset()
        model.compile(backend="aot_eager")
    plain(model, x)


def inferred(model, x):
    with torch.inference_mode():
        return model.eval()(x)


def outcome(train, model, x):
    extra = train(model, x)
    assert all(p.grad is None or type(p.grad) is torch.Tensor for p in model.parameters())
    return extra, [p.grad for p in model.parameters()], list(model.buffers())


@pytest.mark.parametrize(
    "train",
    [
        plain,
        accumulated,
        hooked,
        used_twice,
        asked_for,
        penalised,
        checkpointed,
        reentrant,
        compiled,
        compiled_around_a_checkpoint,
        partly_compiled,
        inferred,
    ],
)
def test_a_step_is_that_of_one_process(train, platform, monkeypatch):
    monkeypatch.setattr(gradients, "BUCKET_BYTES", 100)
    model, x = network(platform), random(2, 3, 19, 10, device=platform)
    theirs = outcome(train, copy.deepcopy(model), x)
    assert_close(outcome(train, model, split(x, 2)), theirs)


@pytest.mark.parametrize("keep", [lambda g: g, torch.clone])
def test_one_rank_alone_may_keep_a_gradient(keep, platform):
    """Autograd copies a gradient that something else holds, and takes over the others."""

    def train(model, x):
        kept = []
        for p in model[5].parameters():
            p.register_hook(lambda g: None if world.rank else kept.append(keep(g)))
        plain(model, x)
        return kept

    model, x = network(platform), random(2, 3, 19, 10, device=platform)
    theirs = outcome(train, copy.deepcopy(model), x)
    assert_close(outcome(train, model, split(x, 2)), theirs)


def test_a_hook_may_write_its_gradient_from_a_clone(platform):
    def swap(gradient):
        before = gradient.clone()
        gradient[0].copy_(before[1]), gradient[1].copy_(before[0])

    def train(model, x):
        model[5].weight.register_hook(swap)
        plain(model, x)

    model, x = network(platform), random(2, 3, 19, 10, device=platform)
    theirs = outcome(train, copy.deepcopy(model), x)
    assert_close(outcome(train, model, split(x, 2)), theirs)


def test_one_rank_alone_may_keep_a_gradient_that_is_summed_in_a_wider_type(platform):
    x, w = torch.arange(24.0, device=platform).view(8, 3), random(2, 3, device=platform)
    narrow, kept = w.requires_grad_().float(), []
    narrow.register_hook(lambda g: None if world.rank else kept.extend((g, g.clone())))
    nn.functional.linear(split(x, 0), narrow).sum().backward()
    assert_close(w.grad.float(), x.sum(0).expand(2, 3))
    w.grad.zero_()
    for gradient in kept:
        assert_close(gradient + 0, x.sum(0).expand(2, 3))


def test_autocast(platform):
    def train(model, x):
        with torch.autocast(platform, torch.bfloat16):
            y = model(x)
        y.float().square().sum().backward()
        return y

    model, x = (
        network(platform, torch.float32),
        random(2, 3, 19, 10, dtype=torch.float32, device=platform),
    )
    theirs = outcome(train, copy.deepcopy(model), x)
    assert_close(outcome(train, model, split(x, 2)), theirs, {"rtol": 0.05, "atol": 0.02})


def one_exchange(x):
    """On a GPU, the hosts' header counts too."""
    x.full_tensor()
    with dn.profile() as profile:
        x.full_tensor()
    return profile.exchanges


def test_a_norm_is_stable_in_bfloat16_and_takes_one_exchange_each_way(platform):
    x = (random(2, 4, 90, 50, device=platform) * 4 + 200).bfloat16()
    for norm in (nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)):
        norm = norm.to(platform).requires_grad_(False)
        ours, wanted = split(x, 2).requires_grad_(), copy.deepcopy(norm).double()(x.double())
        norm = norm.bfloat16() if isinstance(norm, nn.GroupNorm) else norm
        norm(ours).backward(ours.detach())
        with dn.profile() as profile:
            (y := norm(ours)).backward(ours.detach())
        assert profile.exchanges <= 2 * one_exchange(ours)
        assert_close(y.double(), wanted, {"rtol": 0.01, "atol": 0.01})


@several
def test_gradients_share_a_bucket(platform):
    def exchanges(layers):
        model = dt.replicate(
            nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(layers))).to(platform), world.comm
        )
        loss = model(split(random(1, 3, 9, 4, dtype=torch.float32, device=platform), 2)).sum()
        with dn.profile() as profile:
            loss.backward()
        return profile.exchanges

    exchanges(1), exchanges(9)
    assert exchanges(9) == exchanges(1) > 0


@several
def test_a_long_wait_keeps_nothing_of_its_callers():
    def total():
        x = split(random(9), 0)
        time.sleep(1.3 * (world.rank == 1))
        x.sum()
        return weakref.ref(x)

    gc.disable()
    try:
        assert total()() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("bucket", [100, gradients.BUCKET_BYTES])
def test_a_cuda_graph_replays_a_training_step(bucket, monkeypatch):
    def step(model, x):
        plain(model, x)
        (optimizer := torch.optim.SGD(model.parameters(), 0.1)).step()
        optimizer.zero_grad()

    monkeypatch.setattr(gradients, "BUCKET_BYTES", bucket)
    model, x = network("cuda"), random(2, 3, 19, 10, device="cuda")
    theirs, ours, graph = copy.deepcopy(model), split(x, 2), torch.cuda.CUDAGraph()
    step(theirs, x), step(model, ours)
    with torch.cuda.graph(graph):
        step(model, ours)
    for _ in range(3):
        ours.copy_(split(x.cos_(), 2))
        step(theirs, x), graph.replay()
        assert_close(*(list(each.state_dict().values()) for each in (model, theirs)))


def test_no_padded_copy_is_saved(platform):
    def saved(x):
        blocks = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: blocks.append(x) or x, lambda x: x):
            network(platform)(x)
        return sum(getattr(x, "_block", x).nbytes for x in blocks)

    x = random(2, 3, 96, 32, device=platform)
    assert saved(split(x, 2)) < 1.03 * saved(x) / world.size


@pytest.mark.skipif(world.library != "torch" or world.size % 2, reason="needs torchrun, and pairs")
@pytest.mark.parametrize("size", [1, 2])
def test_beside_distributed_data_parallel(size, platform):
    groups = dn.world().split(world.rank // size), dn.world().split(world.rank % size)
    across = [torch.distributed.new_group(list(range(n, world.size, size))) for n in range(size)]
    model, samples = network(platform), random(groups[1].size, 2, 3, 19, 10, device=platform)
    theirs = copy.deepcopy(model)
    parallel = nn.parallel.DistributedDataParallel(model, process_group=across[world.rank % size])
    for _ in range(3):
        for each in (model, theirs):
            each.zero_grad()
        for x in samples:
            (theirs(x).square().sum() / len(samples)).backward()
        plain(parallel, dt.split(samples[groups[1].rank], 2, groups[0]))
        assert_close(*([p.grad for p in each.parameters()] for each in (model, theirs)))


@several
def test_copies_do_not_drift_with_kernels_that_vary(platform):
    model = network(platform)
    model[-1].weight.register_hook(lambda gradient: gradient + 1e-9 * world.rank)
    plain(model, split(random(2, 3, 19, 10, device=platform), 2))
    assert len(set(map(str, world.gather([p.grad.tolist() for p in model.parameters()])))) == 1


@several
def test_ranks_that_differ_are_refused(platform):
    x, last = random(2, 3, 9, 4, device=platform), world.rank == world.size - 1
    with pytest.raises(ValueError, match=r"tensor to split differs.*dt\.replicate"):
        split(x + last, 2)
    layer, ours = nn.Conv2d(3, 3, 1).to(platform, x.dtype), split(x, 2)
    layer.bias.data[1] += last
    with pytest.raises(ValueError, match=r"weight of shape \(3,\) differs.*dt\.replicate"):
        layer(ours)
    torch.manual_seed(last)
    with pytest.raises(ValueError, match=r"random state differs.*dt\.replicate"):
        split(x, 2)
    assert_close(dt.replicate(layer, world.comm)(split(x, 2)), layer(x))


@pytest.mark.parametrize("wrapped", [lambda f: f, partial(torch.compile, backend="aot_eager")])
def test_targets_that_differ_are_refused_but_not_for_their_rounding(wrapped, platform):
    x, last = random(2, 3, 9, device=platform), world.rank == world.size - 1
    ours, labels = split(x, 2), x.argmax(1)
    loss, entropy = wrapped(nn.functional.mse_loss), wrapped(nn.functional.cross_entropy)
    assert_close(loss(ours, x.sin() * (1 + 1e-15 * last)), loss(x, x.sin()))
    with pytest.raises(ValueError, match=r"such as a target, differs.*dt\.replicate"):
        loss(split(x, 2), x.roll(int(last), 2))
    assert_close(entropy(ours, labels), entropy(x, labels))
    labels[0, 0] = (labels[0, 0] + last) % 3
    with pytest.raises(ValueError, match=r"such as a target, differs"):
        entropy(split(x, 2), labels)


def test_a_target_from_rank_0_and_an_operand_that_is_not_read_pass(platform):
    x, target = random(2, 9, 9, device=platform), torch.zeros(2, 9, 9).double().to(platform)
    for step in range(3):
        # As after a broadcast, only rank 0 knows of the write.
        (target if world.rank == 0 else target.data).fill_(step)
        assert_close((split(x, 1) - target).sum(), (x - step).sum())
    assert_close(torch.baddbmm(x + world.rank, split(x, 1), x, beta=0), x @ x)


def test_forward_mode(platform):
    x, tangent, factor = random(3, 5, 9, device=platform)
    with forward_ad.dual_level():
        ours, theirs = (
            forward_ad.unpack_dual(
                (forward_ad.make_dual(f(x), f(tangent)) * factor).roll(1, 1).sum(1)
            )
            for f in (partial(split, dims=1), torch.clone)
        )
        assert_close(ours.tangent, theirs.tangent)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: split(x * 2, 0) * 3,
        lambda x: dt.SplitTensor.from_local(x * 2, 0, world.comm).to_local() * 3,
        lambda x: split(x, 0).full_tensor() * 6,
        lambda x: 7 * x - x.new_tensor(split(x, 0).tolist()) + (x.detach() - x),
        lambda x: (y := split(x, 0)) * 6 * bool(repr(y)) + (copy.deepcopy(y) - y).detach(),
    ],
)
def test_a_compiled_function_may_split_and_join(program, platform):
    torch.compiler.reset()
    x = random(7, 3, device=platform).requires_grad_()
    y = whole(torch.compile(program, backend="aot_eager")(x))
    assert_close((y, *torch.autograd.grad(y.square().sum(), x)), (6 * x, 72 * x))


def test_a_wait_inside_compiled_autograd_is_no_error():
    def step(x):
        loss = (x * weight).sin().sum()
        torch.compiler.disable(time.sleep)(1.3 * (world.rank == 1))
        loss.backward()

    torch.compiler.reset()
    x, weight = random(7, 3), random(3).requires_grad_()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(step, backend="aot_eager")(split(x, 0))
    assert_close(weight.grad, (x * (x * weight).cos()).sum(0))


def test_one_rank_may_break_its_graph_where_the_others_do_not(platform):
    def function(x, w, split):
        y = (x * w).roll(1, 0)
        if split and world.rank == 0:
            torch._dynamo.graph_break()
        return (y * x).roll(2, 0).tanh() + y

    x, w = random(12, 3, device=platform), random(3, device=platform).requires_grad_()
    found = torch.compile(function, backend="aot_eager")(split(x, 0), w, True).sum()
    wanted = function(x, w, False).sum()
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(each, w) for each in (found, wanted)))


def on_either(function, then=lambda x: x, backend="aot_eager"):
    """One compiled function, given the first tensor or the second."""
    function = torch.compile(function, fullgraph=True, backend=backend)
    return lambda x, y: then(function(x)), lambda x, y: then(function(y))


compiled_add = torch.compile(lambda total, x: total.add_(x), fullgraph=True, backend="aot_eager")


def written_from_either(write):
    def total(start, x):
        write(start := torch.zeros_like(start), x)
        return start.sum()

    return lambda x, y: total(x, x), lambda x, y: total(x, y)


@pytest.mark.parametrize(
    ("first", "others"),
    [
        (lambda x, y: x.sum(), lambda x, y: y.sum()),
        (lambda x, y: x.sum(), lambda x, y: x.amax()),
        (lambda x, y: x.square().mean(), lambda x, y: x.abs().mean()),
        (lambda x, y: x.full_tensor(), lambda x, y: y.full_tensor()),
        [
            torch.compile(f, backend="aot_eager")
            for f in (lambda x, y: x.sum(), lambda x, y: x.amax())
        ],
        (lambda x, y: x.roll(1), lambda x, y: y.roll(1)),
        on_either(torch.sum),
        on_either(lambda x: x.square().roll(1)),
        on_either(torch.square, then=torch.sum, backend=BACKEND),
        on_either(lambda x: x[torch.arange(11, -1, -1, device=x.device)]),
        on_either(lambda x: x.new_zeros(12).add_(x), then=torch.sum),
        written_from_either(torch.compile(lambda a, b: a.add_(b), fullgraph=True, backend=BACKEND)),
        written_from_either(lambda total, x: compiled_add(total[2:], x[2:])),
        written_from_either(lambda total, x: total[2:].copy_(x[2:])),
        written_from_either(lambda total, x: torch._foreach_add_([total], [x])),
        [lambda x, y, n=n: x[:, None].expand(12, 2).unbind(1)[n].sum() for n in (0, 1)],
    ],
)
def test_one_ranks_own_operation_never_meets_another_of_the_others(first, others, platform):
    comm = fresh_communicator(world.comm)
    x, y = (dt.split(each, 0, comm) for each in random(2, 12, device=platform))
    first(x, y), others(x, y)
    if world.rank == 0:
        with pytest.raises(ValueError, match="All ranks must make the same operations"):
            first(x, y)
    else:
        with suppress(ValueError):
            others(x, y)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: split(x, 4), ValueError, "dims must name"),
        (lambda x: split(x, (2, 2)), ValueError, "twice"),
        (lambda x: dt.split(x, 2, world.comm, [7]), ValueError, "does not fit"),
        (lambda x: split(split(x, 2), 2), TypeError, "plain, dense"),
        (lambda x: split(x, 2) + x[..., :3], RuntimeError, "broadcast"),
        (lambda x: split(x, 2)[:, :, torch.tensor([9])], IndexError, "out of bounds"),
        (lambda x: split(x, 2).as_strided((2,), (1,)), NotImplementedError, "full_tensor"),
        (lambda x: split(x, 2).diagonal(0, 2, 3).zero_(), RuntimeError, "would be lost"),
        (lambda x: split(x, 2).numpy(), TypeError, "full_tensor"),
        (lambda x: torch.from_dlpack(split(x, 2)), TypeError, "full_tensor"),
        (lambda x: setattr(x, "data", split(x, 2)), RuntimeError, "incompatible tensor type"),
        (lambda x: split(x.to("meta"), 2), TypeError, "on meta"),
        (lambda x: dt.replicate(x), TypeError, "Module"),
        (lambda x: dt.register_rule(torch.ops.aten.sin, "i-j"), ValueError, "signature"),
    ],
)
def test_a_mistake_raises_on_every_rank(call, error, text):
    with pytest.raises(error, match=text):
        call(random(2, 3, 9, 4))


def test_blocks_draw_their_own_numbers_and_the_states_stay_equal(platform):
    x = split(torch.ones(12 * world.size, 500, device=platform), 0)
    for drawn in (nn.functional.dropout(x), torch.randn_like(x) + 1, torch.rand_like(x) * 2):
        assert len(whole(drawn).unique(dim=0)) == len(x)
        assert abs(drawn.mean() - 1) < 0.06
    split(whole(x), 0)


def test_an_operation_with_no_rule_gathers_and_says_so():
    x = random(1100, 2000)
    with pytest.warns(dn.GatherWarning, match="aten.trace") if world.size > 1 else nullcontext():
        assert_close(split(x, 0).trace(), x.trace())


def test_a_users_rule(platform):
    @torch.library.custom_op(f"tests::weighted_{platform}", mutates_args=())
    def weighted(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (x.sort(-1).values * weights[:, None]).sum(-2)

    weighted.register_fake(lambda x, weights: x.new_empty((*x.shape[:-2], x.shape[-1])))
    dt.register_rule(weighted, "...hW,h->...W")
    inputs = [random(*shape, device=platform) for shape in ((5, 9, 4), (9,))]
    for dims in (0, 1, 2, -2):
        compare(torch.no_grad()(weighted), inputs, [dims])


def test_opt_einsum_takes_it_for_a_tensor():
    contract = pytest.importorskip("opt_einsum").contract
    compare(lambda *both: contract("ij,jk->ik", *both), [random(7, 3), random(3, 2)], [0])


def test_assignments_to_data_and_to_one_point_hold():
    def change(x):
        x = x.detach().clone()
        x.data = x.data + 1
        x[2, -1] = 7
        y = x * 1
        x.data = torch.ones(5, 3, dtype=x.dtype)
        return x, y

    compare(change, [random(5, 3)], [0])
    assert f"{split(torch.arange(5.0), 0)[3]:.1f}" == "3.0"


def test_a_hook_may_replace_a_gradients_data():
    def train(model, x):
        model[0].weight.register_hook(lambda g: setattr(g, "data", copy.deepcopy(g) * 2) or g)
        plain(model, x)

    model, x = network("cpu"), random(2, 3, 19, 10)
    theirs = outcome(train, copy.deepcopy(model), x)
    assert_close(outcome(train, model, split(x, 2)), theirs)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("view", [torch.diagonal, lambda x: x[1, 2]])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, lambda x: x[1:]])
def test_a_copied_view_is_never_stale(mode, view, alias):
    with mode():
        x = split(torch.zeros(5, 5), 1)
        copied = view(x)
        alias(x).add_(1)
        with pytest.raises(RuntimeError, match="written since"):
            copied + 0


@several
def test_a_compiled_functions_copied_view_cannot_be_written():
    function = torch.compile(lambda x: (y := x + 1, y[1, 2]), fullgraph=True, backend="aot_eager")
    y, point = function(split(random(3, 5), 1))
    assert_close(point, whole(y)[1, 2])
    with pytest.raises(RuntimeError, match="would be lost"):
        point.add_(1)


@several
def test_a_gradient_that_would_not_be_summed_is_refused():
    x = split(random(7, 3), 0).requires_grad_()
    layer = dt.replicate(nn.Linear(3, 3).double(), world.comm)
    for block in (layer(x.to_local()), x.to_local() / x.sum(), layer.weight):
        with pytest.raises(ValueError, match="would not be summed"):
            dt.SplitTensor.from_local(block, 0, world.comm)


@several
def test_a_model_that_one_rank_has_changed_is_refused():
    model, x = network("cpu"), random(2, 3, 19, 10)
    model(split(x, 2))
    if world.rank == 0:
        model.load_state_dict(model.state_dict())
    split(x, 2)
    if world.rank == 0:
        model(x)
    with pytest.raises(ValueError, match=r"running_mean differs.*dt\.replicate"):
        split(x, 2)
    dt.replicate(model, world.comm)
    split(x, 2)


def test_a_failed_backward_pass_keeps_nothing():
    model, x = network("cpu"), split(random(2, 3, 19, 10), 2)
    model[0].weight.register_hook(lambda gradient: 1 / 0)
    for _ in range(5):
        with pytest.raises(ZeroDivisionError):
            plain(model, x)
        model.zero_grad()
    gc.collect()
    assert len(gradients._passes) <= 2


def test_rules_follow_the_default_type():
    x = split(torch.arange(5), 0)
    assert (x / 3).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(x / 3, torch.arange(5) / 3)
    finally:
        torch.set_default_dtype(torch.float32)


def test_local_and_full_tensors_are_differentiable(platform):
    def doubled(x):
        if not isinstance(x, dt.SplitTensor):
            return x.sin() * 2
        return dt.SplitTensor.from_local(x.to_local().sin(), 1, world.comm).full_tensor() * 2

    compare(doubled, [random(3, 7, device=platform)], [1])
