"""A graph network learns the Laplacian on a mesh that is split between ranks.

    torchrun --nproc-per-node 4 examples/graph_network.py [--size 100] [--steps 100] [--device cuda]

Each rank has some points, and the edges that start at them. A route takes the place of indexing:
`forward` gathers the values at each edge's two ends, and `reverse` adds messages up there.
"""

import argparse

import numpy as np
import torch
from torch import nn

import dunnage as dn
import dunnage.torch as dt


class Network(nn.Module):
    def __init__(self, ends, width=16):
        super().__init__()
        self.ends, self.encode, self.decode = ends, nn.Linear(1, width), nn.Linear(width, 1)
        self.rounds = nn.ModuleList(nn.Linear(2 * width, 2 * width) for _ in range(2))

    def forward(self, u):
        h = self.encode(u)
        for layer in self.rounds:
            pairs = dt.forward(self.ends, h).reshape(-1, layer.in_features)
            h = h + dt.reverse(self.ends, layer(pairs).tanh().reshape(-1, h.shape[1]))
        return self.decode(h)


def triangles(size):
    """The edges of a square of triangles."""
    ids = np.arange(size * size).reshape(size, size)
    pairs = [(ids[1:], ids[:-1]), (ids[:, 1:], ids[:, :-1]), (ids[1:, 1:], ids[:-1, :-1])]
    return np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100, help="points along the mesh's side")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    options = parser.parse_args()
    comm, count, device = dn.world(), options.size**2, torch.device(options.device)
    if device.type == "cuda" and device.index is None:
        torch.cuda.set_device(dn.empty(0, "u1", "cuda:local").device)

    torch.manual_seed(0)
    edges, u = triangles(options.size), torch.randn(count, 1, dtype=torch.float64)

    points = np.array_split(np.arange(count), comm.size)[comm.rank]  # Or any partitioner's.
    ends = dn.Route.from_ids(points, edges[np.isin(edges[:, 0], points)].ravel(), comm)
    u = u[points].to(device)
    pairs = ends.forward(u).reshape(-1, 2)
    laplacian = ends.reverse((pairs.flip(1) - pairs).reshape(-1, 1))

    model = Network(ends).to(device, torch.float64)
    if comm.size > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(options.steps):
        optimizer.zero_grad()
        # DistributedDataParallel averages the ranks' gradients, and the whole loss is their sum.
        loss = (model(u) - laplacian).square().sum() * comm.size / count
        loss.backward()
        optimizer.step()

    if comm.rank == 0:
        print("Each layer's norm; the answer:", *(p.norm().item() for p in model.parameters()))


if __name__ == "__main__":
    main()
