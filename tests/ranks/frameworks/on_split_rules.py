"""Each rule of split tensors gives one process's results and gradients, and gathers nothing."""

import os
from random import Random

import pytest
from launching import world

torch = pytest.importorskip("torch")
from like_one_process import compare, random  # noqa: E402

from dunnage.torch.splitting.dispatch import known_calls  # noqa: E402
from dunnage.torch.splitting.rules import convolutions  # noqa: E402

F = torch.nn.functional
attend = F.scaled_dot_product_attention
DRAWS = int(os.environ.get("DUNNAGE_TEST_EXAMPLES", "100")) // 5
SHAPE = (2, 4, 11, 7)
# The last is uneven, with an empty block.
CUTS = [2, (2, 3), 1, -2]


def ints(high, *shape, like):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(1)).to(like.device)


def like(x, *shape):
    return random(*shape, seed=5, device=x.device)


def written(change):
    def function(x, y):
        change(x := x * 1, y)
        return x

    return function


def norm(kind, *args, **options):
    def function(x, y):
        layer = kind(*args, **options).to(x.device, x.dtype)
        weights = {"weight": y.flatten()[:4], "bias": y.flatten()[4:8]}
        result = torch.func.functional_call(layer, weights, x * 3 + 10)
        return result, *layer.buffers(), torch.func.functional_call(layer.eval(), weights, x)

    return function


# x is split, and y is plain.
CASES = """
x * y + x.sin() / 3 - y[0, :, :1]
torch.where(x > 0, x, y).clamp(-1, 1)
F.gelu(x) + F.silu(x) + F.leaky_relu(x) + F.softplus(x) + F.logsigmoid(x) + F.hardswish(x)
F.prelu(x, y[0, :, 0, 0])
x.float().double() * 0 + x.masked_fill(y > 0, 2)
x * x.transpose(0, 1).contiguous().transpose(0, 1)
x.sum(), x.sum(2), x.sum((1, 3), True), x.sum((2, 3)), (x > 0).sum()
x.mean(), x.mean(2), torch.mean(x, (2, 3), True), x.mean(0)
x.amax(), x.amin(2), x.amax((2, 3)), x.max(), x.min(3), x.max(2, True)
x.argmax(), x.argmin(2), (x > 2).any(), (x > -2).all(2)
x.var(), x.std(2), torch.var_mean(x, (1, 2, 3), correction=0), x.prod(2)
x.norm(), torch.linalg.vector_norm(x, 1, (2, 3)), x.logsumexp(2), F.normalize(x, dim=2)
x.softmax(1), x.softmax(2), x.log_softmax(2), x.log_softmax(3)
x.cumsum(2), x.sort(3), x.topk(2, 2), x.tril()
F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y, reduction="sum")
F.huber_loss(x, y, "none"), F.binary_cross_entropy_with_logits(x, y.sigmoid())
F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()), F.cross_entropy(x, y.softmax(1))
F.cross_entropy(x, ints(4, 2, 11, 7, like=x), label_smoothing=0.1)
F.cross_entropy(x, ints(4, 2, 11, 7, like=x), like(x, 4).abs(), ignore_index=1)
x.permute(0, 2, 3, 1), x.transpose(1, 2), x[None], x[:, :1].squeeze(1), x[:1].expand(3, 4, 11, 7)
x.flatten(2).transpose(1, 2) * 2, x.reshape(8, 77), x.view(2, 2, 2, 11, 7), x.flatten()
(x.flatten(2) * 2).view(2, 4, 11, 7), (x.reshape(-1, 7) + 1).view(2, 4, 11, 7)
x[:, :, 3:9], x[:, 1:, ::2, 1::3], x[:, :, 5], x[0, 1, 2, 3], x[..., -1], x[:, :, 4:4]
x.chunk(2, 1), x.split([3, 8], 2), x.unbind(0)
torch.cat([x, y, x], 1), torch.cat([x, x[:, :, 2:5], y], 2), torch.stack([x, y], 2)
F.pad(x, (1, 2, 3, 4), value=1.5), F.pad(x, (-1, 0, -3, 2)), F.pad(x, (0, 0, 0, 0, 1, 1))
[F.pad(x, (1, 2, 5, 4), mode) for mode in ("reflect", "replicate", "circular")]
x.roll(3, 2), x.roll((-5, 2), (2, 3)), x.flip(2), x.flip(1, 3), x.repeat(1, 2, 2, 1)
written(lambda x, y: x[:, :, 2:9].mul_(y[:, :, :7]))(x, y)
written(lambda x, y: x.__setitem__((..., slice(0, 4), slice(None)), x[..., 6:10, :] * 2))(x, y)
written(lambda x, y: x.__setitem__(x > 0.5, 3.0))(x, y)
written(lambda x, y: x[1, :, 7].zero_())(x, y)
x @ y.transpose(2, 3), x.transpose(2, 3) @ x, torch.einsum("bchw,dc->bdhw", x, y[:, :, 0, 0])
F.linear(x.permute(0, 2, 3, 1), y[0, :, :5, 0].T, y[1, 0, :5, 0])
attend(x, x * 2, x + 1), attend(x, x, y, is_causal=True), attend(x, y, x, like(x, 11, 11))
F.embedding((x.detach() > 0).long(), y[0, 0])
norm(torch.nn.BatchNorm2d, 4)(x, y)
norm(torch.nn.InstanceNorm2d, 4, affine=True)(x, y)
norm(torch.nn.GroupNorm, 2, 4)(x, y)
F.layer_norm(x, (7,), y[0, 0, 0], y[0, 0, 1]), F.layer_norm(x, (11, 7), y[0, 0], y[1, 1])
torch.fft.rfft2(x), torch.fft.fft(x, dim=2), torch.fft.irfft2(torch.fft.rfft2(x)[..., :3], (11, 7))
torch.fft.ifftn(torch.fft.fftn(x)).real, F.rms_norm(x, (11, 7))
x.index_select(2, ints(11, 20, like=x)), x[:, :, ints(11, 3, 2, like=x)]
x[:, ints(4, 5, like=x), :, ints(7, 5, like=x)], x.gather(2, ints(11, 2, 4, 5, 7, like=x))
x.index_add(2, ints(11, 11, like=x), x * y), y.scatter_add(2, ints(11, 2, 4, 11, 7, like=x), x)
x.scatter_reduce(2, ints(11, 11, 1, like=x).expand(2, 4, 11, 7), x * y, "amax", include_self=False)
x.scatter(2, y.detach().argsort(2), x * 2)
F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (4, 3)), F.pixel_shuffle(x, 2)
""".strip().splitlines()


@pytest.mark.parametrize("case", CASES)
def test_an_operation(case, platform):
    x, y = (random(*SHAPE, seed=seed, device=platform) for seed in (0, 1))
    for dims in CUTS:
        compare(eval(f"lambda x, y: ({case})"), [x, y], [dims])


def test_some_cuts_need_a_gather(platform):
    def function(x, y):
        return (
            x.roll(9),
            x.gather(3, ints(7, 1, 2, 11, 3, like=x)),
            F.linear(x, y[0, 0], y[1, 0, :, 0]),
        )

    x, y = (random(*SHAPE, seed=seed, device=platform) for seed in (0, 1))
    for dims in CUTS:
        compare(function, [x, y], [dims], gathers=x.nbytes)


def image(draw, platform, least=1):
    """With its number of spatial dimensions, and some to cut."""
    count = draw.randint(least, 3)
    x = random(
        2, 4, *(draw.randint(7, 20 if count < 3 else 10) for _ in range(count)), device=platform
    )
    if count > 1 and draw.random() < 0.3:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x, count, draw.choice([2, 2, -1, -count, 0, (2, count + 1) if count > 1 else 1])


def settings(draw, count, low, high):
    return [draw.randint(low, high) for _ in range(count)]


@pytest.mark.parametrize("seed", range(2 * DRAWS))
def test_convolutions(seed, platform, monkeypatch):
    draw = Random(seed)
    monkeypatch.setattr(convolutions, "LARGE_BYTES", draw.choice([0, 1 << 30]))
    known_calls.clear()
    x, count, dims = image(draw, platform)
    sizes, groups = settings(draw, count, 1, 4), draw.choice([1, 1, 2, 4])
    options = {"stride": settings(draw, count, 1, 3), "dilation": settings(draw, count, 1, 2)}
    options |= {"padding": settings(draw, count, 0, 3), "groups": groups}
    if seed % 3:
        kind, options["padding_mode"] = (
            "Conv",
            draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"]),
        )
    else:
        kind, options["output_padding"] = (
            "ConvTranspose",
            [draw.randrange(s) for s in options["stride"]],
        )
    layer = getattr(torch.nn, f"{kind}{count}d")(4, 8, sizes, **options)
    weights = [random(*p.shape, device=platform) for p in layer.parameters()]
    compare(
        lambda x, w, b: torch.func.functional_call(layer, {"weight": w, "bias": b}, x),
        [x, *weights],
        [dims],
    )


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (4, 2, 1), (3, 1, 2)]
)
def test_a_large_block_is_convolved_as_it_is(size, stride, dilation, platform, monkeypatch):
    monkeypatch.setattr(convolutions, "LARGE_BYTES", 0)
    sent, ghosts = [], convolutions._Edges.ghosts
    monkeypatch.setattr(convolutions._Edges, "ghosts", lambda *x: sent.append(x) or ghosts(*x))
    known_calls.clear()
    inputs = [
        random(*shape, device=platform) for shape in ((2, 3, 48, 6), (4, 3, size, size), (4,))
    ]
    compare(lambda *args: F.conv2d(*args, stride, dilation, dilation), inputs, [2])
    assert len(sent) == 2 * (world.size > 1)


@pytest.mark.parametrize("seed", range(DRAWS))
def test_pooling(seed, platform):
    draw = Random(seed)
    x, count, dims = image(draw, platform)
    sizes = settings(draw, count, 1, 4)
    args = sizes, settings(draw, count, 1, 3), [draw.randint(0, n // 2) for n in sizes]
    up, dilations, with_padding = (
        draw.random() < 0.5,
        settings(draw, count, 1, 2),
        draw.random() < 0.5,
    )
    compare(lambda x: getattr(F, f"max_pool{count}d")(x, *args, dilations, up, True), [x], [dims])
    # PyTorch's own gradient of this is wrong on a GPU, with padding and channels last.
    x = x.contiguous() if x.is_cuda else x
    compare(lambda x: getattr(F, f"avg_pool{count}d")(x, *args, up, with_padding), [x], [dims])


@pytest.mark.parametrize("seed", range(DRAWS))
def test_interpolation(seed, platform):
    draw = Random(seed)
    x, count, dims = image(draw, platform)
    linear = ["linear", draw.choice(["bilinear", "bicubic"]), "trilinear"][count - 1]
    options = {"mode": draw.choice(["nearest", "nearest-exact", "area", linear, linear])}
    if options["mode"] == linear:
        options |= {
            "align_corners": draw.random() < 0.5,
            "antialias": count == 2 and draw.random() < 0.3,
        }
    options |= draw.choice(
        [{"size": settings(draw, count, 2, 25)}, {"scale_factor": draw.choice([2, 2, 3, 0.5, 1.7])}]
    )
    compare(lambda x: F.interpolate(x, **options), [x], [dims])
