"""Stock models give one process's output, gradients and optimiser step, with no line changed."""

import copy

import pytest
from launching import world

torch = pytest.importorskip("torch")
from like_one_process import assert_close, gathering_at_most, random  # noqa: E402

import dunnage.torch as dt  # noqa: E402


def unet():
    nets = pytest.importorskip("monai.networks.nets")
    return nets.UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=2), (1, 1, 20, 12, 12), 2


def segresnet():
    nets = pytest.importorskip("monai.networks.nets")
    return nets.SegResNet(3, 8, 1, 2), (1, 1, 40, 8, 8), 2


def resnet_50():
    models = pytest.importorskip("transformers")
    widths = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 64]}
    return (
        models.ResNetForImageClassification(models.ResNetConfig(**widths)),
        (2, 3, 97, 67),
        (2, 3),
    )


def convnext():
    models = pytest.importorskip("transformers")
    config = models.ConvNextConfig(
        hidden_sizes=[8, 16, 24, 32], depths=[1, 1, 2, 1], layer_scale_init_value=0.5
    )
    return models.ConvNextForImageClassification(config), (2, 3, 101, 67), 2


def vae():
    blocks = {
        f"{way}_block_types": [name] * 2
        for way, name in (("down", "DownEncoderBlock2D"), ("up", "UpDecoderBlock2D"))
    }
    model = pytest.importorskip("diffusers").AutoencoderKL(
        block_out_channels=(8, 16), norm_num_groups=4, **blocks
    )
    return model, (2, 3, 22, 14), 2


def graph(name, **options):
    def make():
        return (
            getattr(pytest.importorskip("torch_geometric.nn"), name)(5, 8, 2, 3, **options),
            (53, 5),
            0,
        )

    make.__name__ = name
    return make


def fno():
    return pytest.importorskip("neuralop.models").FNO((4, 4), 2, 1, 8, 2), (2, 2, 19, 14), 2


def swin():
    block = pytest.importorskip("monai.networks.nets.swin_unetr").SwinTransformerBlock
    return block(8, 2, (4, 4), (2, 2)), (2, 14, 11, 8), 1


def step(model, x, *more):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    y = model(x, *more)
    y = y if isinstance(y, torch.Tensor) else y[0]
    torch.nn.functional.mse_loss(y, random(*y.shape, dtype=y.dtype, device=y.device)).backward()
    gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
    optimizer.step()
    return y, gradients, [x for x in model.state_dict().values() if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize(
    "make",
    [
        unet,
        segresnet,
        resnet_50,
        convnext,
        vae,
        graph("GCN"),
        graph("GraphSAGE"),
        graph("GAT", heads=2),
        fno,
        swin,
    ],
)
def test_a_stock_model(make, platform):
    torch.manual_seed(world.rank)
    model, shape, dims = make()
    # The FNO's weights are complex, and it keeps to single precision.
    dtype, tolerance = (
        (torch.float32, {"rtol": 1e-3, "atol": 1e-4})
        if make is fno
        else (torch.float64, {"rtol": 1e-7, "atol": 1e-8})
    )
    model = dt.replicate((model if make is fno else model.double()).to(platform), world.comm)
    x, more = random(*shape, dtype=dtype, device=platform), []
    if len(shape) == 2:
        more = [torch.randint(len(x), (2, 300)).to(platform)]
    elif make is swin:
        more = [None]
    theirs = step(copy.deepcopy(model), x, *more)
    with gathering_at_most(x.nbytes * 99 if make in (fno, swin) else 0):
        ours = step(model, dt.split(x, dims, world.comm), *more)
    assert_close(ours, theirs, tolerance)
