"""A graph network learns the Laplacian on a mesh that is split between ranks.

    torchrun --nproc-per-node 4 examples/graph_network.py [--size 100] [--steps 100] [--device cuda]

It is the one-process program, but for the two marked lines.
"""

import argparse

import torch
from torch import nn

import dunnage as dn
import dunnage.torch as dt


class Network(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.encode, self.decode = nn.Linear(1, width), nn.Linear(width, 1)
        self.rounds = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(2))

    def forward(self, u, sources, targets):
        h = self.encode(u)
        for layer in self.rounds:
            messages = layer(torch.cat([h[sources], h[targets]], 1)).tanh()
            h = h.index_add(0, targets, messages)
        return self.decode(h)


def triangles(size):
    """The edges of a square of triangles, in both directions, in the order of their sources."""
    ids = torch.arange(size * size).view(size, size)
    pairs = [(ids[1:], ids[:-1]), (ids[:, 1:], ids[:, :-1]), (ids[1:, 1:], ids[:-1, :-1])]
    edges = torch.cat([torch.stack(pair).flatten(1) for pair in pairs], 1)
    return torch.cat([edges, edges.flip(0)], 1).unique(dim=1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=100, help="points along the mesh's side")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--device", default="cpu", help="cpu or cuda")
options = parser.parse_args()
if options.device == "cuda":
    torch.cuda.set_device(dn.empty(0, "u1", "cuda:local").device)

torch.manual_seed(0)
sources, targets = triangles(options.size).to(options.device)
u = torch.randn(options.size**2, 1, dtype=torch.float64).to(options.device)
laplacian = torch.zeros_like(u).index_add(0, targets, u[sources] - u[targets])
model = Network().to(options.device, torch.float64)

dt.replicate(model)  # Every rank gets rank 0's weights,
u = dt.split(u, dims=0)  # and keeps some of the points.

optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(options.steps):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(u, sources, targets), laplacian).backward()
    optimizer.step()

if dn.world().rank == 0:
    print("Each layer's norm; the answer:", *(p.norm().item() for p in model.parameters()))
