"""Split tensors beside one process, and beside ShardTensor and DistConv if they are installed.

torchrun --nproc-per-node 3 benchmarks/split_tensors.py [--device cuda] [table ...]
"""

import argparse
import copy
import statistics
import time
from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import torch
from timing import header, row
from torch import nn

import dunnage as dn
import dunnage.torch as dt
from dunnage.routes import Operator


def times(contenders, rounds=9, repeats=1, on=max):
    """The median microseconds of each function, on the slowest rank."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds + 2):
        for name, function in contenders.items():
            comm.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                function()
            if device == "cuda":
                torch.cuda.synchronize()
            samples[name].append(on(comm.gather(time.perf_counter() - start)) / repeats)
    return {name: 1e6 * statistics.median(own[2:]) for name, own in samples.items()}


def alone(function):
    """On a rank with two neighbours, if there is one, while the others rest."""
    return function if comm.rank == comm.size // 2 else lambda: None


def replayed(function):
    """From a CUDA graph, which leaves out Python's time."""
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    # The graph does not keep the function's tensors alive.
    return lambda kept=function: graph.replay()


def _nothing(*args):
    pass


def report(*values, print_=row):
    if comm.rank == 0:
        print_(*values)


class UNet(nn.Module):
    def __init__(self, inputs=1, widths=(8, 16, 32)):
        super().__init__()
        width, *deeper = widths

        def block(channels):
            return nn.Sequential(
                nn.Conv3d(channels, width, 3, padding=1), nn.InstanceNorm3d(width), nn.ReLU()
            )

        self.first, self.inner = block(inputs), None
        if deeper:
            up = nn.ConvTranspose3d(deeper[0], width, 2, 2)
            self.inner, self.last = (
                nn.Sequential(nn.MaxPool3d(2), UNet(width, deeper), up),
                block(2 * width),
            )

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.inner(x)], 1)) if self.inner else x


def training(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def unet():
    def saved(model, x):
        storages = {}

        def note(x):
            storage = getattr(x, "_block", x).untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            model(x)
        return max(comm.gather(sum(storages.values())))

    model, x = UNet().to(device), torch.randn(1, 1, 96, 96, 96, device=device)
    whole, ours = copy.deepcopy(model), dt.split(x, 2)
    torch.testing.assert_close(dt.replicate(model)(ours).full_tensor(), whole(x), atol=0.02, rtol=0)
    found = times({"one": alone(training(whole, x)), "split": training(model, ours)}, 5)
    report("U-Net, 96³", "one process, ms", "split, ms", "speed-up", "saved, %", print_=header)
    share = 100 * saved(model, ours) / saved(whole, x)
    report(
        f"{comm.size} ranks",
        found["one"] / 1e3,
        found["split"] / 1e3,
        found["one"] / found["split"],
        share,
    )


def convolutions():
    """One rank's own work is timed with the exchanges left out, since the ranks may share a GPU."""
    report(
        "us, with the gradient",
        "a block alone",
        "with its edges",
        "ratio",
        "the whole, unsplit",
        "all ranks",
        "ratio",
        "ratio in CUDA graphs",
        print_=header,
    )
    for block in [(1, 64, 128, 128, 128), (1, 64, 2048, 2048), (1, 256, 128, 128)]:
        layer = getattr(nn, f"Conv{len(block) - 2}d")(block[1], block[1], 3, padding=1).to(device)
        form = torch.channels_last_3d if len(block) == 5 else torch.channels_last
        x = torch.randn(block, device=device).contiguous(memory_format=form)
        layer.to(memory_format=form)

        def step(x, layer=layer):
            x, gradient = x.detach().requires_grad_(), x.clone()

            def run():
                x.grad = layer.weight.grad = layer.bias.grad = None
                layer(x).backward(gradient)

            return run

        whole = torch.cat([x] * comm.size, 2)
        ours = dt.split(whole, 2)
        torch.testing.assert_close(layer(ours).full_tensor(), layer(whole), atol=0.02, rtol=0)
        shared = times({"whole": alone(step(whole)), "split": step(ours)}, repeats=5)
        with mock.patch.object(Operator, "run", _nothing) if device == "cuda" else nullcontext():
            own = times(
                {
                    "block": alone(step(x)),
                    "edges": (alone if device == "cuda" else lambda f: f)(step(ours)),
                },
                repeats=5,
            )
        graphs = None
        if device == "cuda":
            steps = {"whole": alone(replayed(step(whole))), "split": replayed(step(ours))}
            graphs = times(steps, repeats=5)
        report(
            " x ".join(map(str, block[1:])),
            *own.values(),
            own["edges"] / own["block"],
            *shared.values(),
            shared["split"] / shared["whole"],
            graphs and graphs["split"] / graphs["whole"],
        )


def overheads():
    x, layer = (
        torch.randn(1, 4, 8 * comm.size, 8, device=device),
        nn.Conv2d(4, 4, 3, padding=1).to(device),
    )
    ours = dt.split(x, 2)
    block = ours.to_local()
    report("us a call", "a block alone", "split", "added", print_=header)
    for name, function in {"x * x": lambda x: x * x, "a convolution": layer}.items():
        found = times(
            {"alone": lambda f=function: f(block), "split": lambda f=function: f(ours)}, repeats=200
        )
        report(name, *found.values(), found["split"] - found["alone"])


def with_distconv(model, x):
    from distconv import DCTensor, DistConvDDP, ParallelStrategy

    strategy = ParallelStrategy(comm.size, shard_dim=2, device_type=device)
    return DistConvDDP(model, parallel_strategy=strategy), DCTensor.distribute(x, strategy)


def with_shard_tensor(model, x):
    from physicsnemo.domain_parallel import ShardTensor, register_custom_ops
    from torch.distributed import init_device_mesh, tensor

    register_custom_ops()
    mesh = init_device_mesh(device, (comm.size,))
    block = x.chunk(comm.size, 2)[comm.rank].contiguous()
    return tensor.distribute_module(model, mesh), ShardTensor.from_local(
        block, mesh, [tensor.Shard(2)]
    )


def peers():
    def stack(model, x):
        def step():
            model.zero_grad()
            (y := model(x)).backward(y.detach())

        return step

    model = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(4))).to(device)
    x = torch.randn(1, 32, 128 * comm.size, 256, device=device)
    ways = {
        "one process": lambda *both: both,
        "Dunnage": lambda model, x: (dt.replicate(model), dt.split(x, 2)),
    }
    for name, package, way in [
        ("DistConv", "distconv", with_distconv),
        ("ShardTensor", "physicsnemo", with_shard_tensor),
    ]:
        ways |= {name: way} if find_spec(package) else {}
    wanted, steps = model(x).chunk(comm.size, 2)[comm.rank], {}
    for name, way in ways.items():
        own, given = way(copy.deepcopy(model), x)
        y = own(given)
        if name != "one process":
            block = y.to_local() if hasattr(y, "to_local") else y._tensor
            torch.testing.assert_close(block, wanted, atol=0.01, rtol=0)
        steps[name] = alone(stack(own, given)) if name == "one process" else stack(own, given)
    report("four convolutions and their gradients", *steps, print_=header)
    report("ms", *(each / 1e3 for each in times(steps).values()))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "tables", nargs="*", default=["unet", "overheads", "peers"], help="or convolutions"
)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()
comm, device = dn.world(), options.device
torch.set_num_threads(1)
if device == "cuda":
    torch.cuda.set_device(dn.empty(0, "u1", "cuda:local").device)
for table in options.tables:
    torch.manual_seed(0)
    {each.__name__: each for each in (unet, convolutions, overheads, peers)}[table]()
