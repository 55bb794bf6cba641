"""A small CNN learns to clean an image that is split between ranks.

    torchrun --nproc-per-node 4 examples/cnn.py [--steps 100] [--device cuda] [--compile]

Each convolution takes its padding from the neighbours. All else is the one-process program.
"""

import argparse

import torch
from torch import nn

import dunnage as dn
import dunnage.torch as dt


class Network(nn.Module):
    def __init__(self, halo):
        super().__init__()
        self.halo = halo
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 3) for pair in [(1, 8), (8, 8), (8, 1)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(dt.pad(self.halo, x, "reflect", axis=2)).tanh()
        return x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="pixels along each axis")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    comm, n, device = dn.world(), options.size, torch.device(options.device)
    if device.type == "cuda" and device.index is None:
        torch.cuda.set_device(dn.empty(0, "u1", "cuda:local").device)

    torch.manual_seed(0)
    wave = torch.linspace(0, 9, n, dtype=torch.float64).sin()
    clean = torch.outer(wave, wave).expand(4, 1, n, n)
    noisy = clean + 0.3 * torch.randn_like(clean)

    halo = dn.Halo.split((n, n), 1, comm)
    clean, noisy = (halo.part(image, axis=2).to(device) for image in (clean, noisy))
    model = Network(halo).to(device, torch.float64)
    if options.compile:
        model.compile(fullgraph=True)
    if comm.size > 1:
        model = nn.parallel.DistributedDataParallel(model)

    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(options.steps):
        optimizer.zero_grad()
        # DistributedDataParallel averages the ranks' gradients, and the whole loss is their sum.
        loss = (model(noisy) - clean).square().sum() * comm.size / (4 * n * n)
        loss.backward()
        optimizer.step()

    if comm.rank == 0:
        print("Each layer's norm; the answer:", *(p.norm().item() for p in model.parameters()))


if __name__ == "__main__":
    main()
