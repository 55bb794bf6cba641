"""A small CNN learns to clean an image that is split between ranks.

    torchrun --nproc-per-node 4 examples/cnn.py [--steps 100] [--device cuda] [--compile]

It is the one-process program, but for the two marked lines.
"""

import argparse

import torch
from torch import nn

import dunnage as dn
import dunnage.torch as dt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=256, help="pixels along each axis")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--device", default="cpu", help="cpu or cuda")
parser.add_argument("--compile", action="store_true")
options = parser.parse_args()
n, device = options.size, options.device
if device == "cuda":
    torch.cuda.set_device(dn.empty(0, "u1", "cuda:local").device)

torch.manual_seed(0)
wave = torch.linspace(0, 9, n, dtype=torch.float64).sin()
clean = torch.outer(wave, wave).expand(4, 1, n, n)
clean, noisy = clean.to(device), (clean + 0.3 * torch.randn_like(clean)).to(device)

model = nn.Sequential()
for channels in [(1, 8), (8, 8), (8, 1)]:
    model.extend([nn.Conv2d(*channels, 3, padding=1, padding_mode="reflect"), nn.Tanh()])
model.to(device, torch.float64)

dt.replicate(model)  # Every rank gets rank 0's weights,
noisy = dt.split(noisy, dims=(2, 3))  # and keeps one block of the image.

if options.compile:
    model = torch.compile(model, fullgraph=True)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(options.steps):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(noisy), clean).backward()
    optimizer.step()

if dn.world().rank == 0:
    print("Each layer's norm; the answer:", *(p.norm().item() for p in model.parameters()))
