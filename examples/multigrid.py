"""Poisson's equation on a square, by multigrid V-cycles. This is plain NumPy but for the import.

python examples/multigrid.py --levels 12
dunnage run -n 4 examples/multigrid.py --levels 12
"""

import argparse

import dunnage.numpy as np


def residual(u, f):
    """`f` includes the square of the spacing."""
    around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    return f[1:-1, 1:-1] + around - 4 * u[1:-1, 1:-1]


def smooth(u, f):
    for _ in range(2):
        u[1:-1, 1:-1] += 0.2 * residual(u, f)


def cycle(u, f):
    if len(u) == 3:
        u[1, 1] = f[1, 1] / 4
        return
    smooth(u, f)
    r = residual(u, f)
    r = r[:-2:2] / 2 + r[1:-1:2] + r[2::2] / 2
    coarse = np.pad(r[:, :-2:2] / 2 + r[:, 1:-1:2] + r[:, 2::2] / 2, 1)
    cycle(error := np.zeros_like(coarse), coarse)
    between = (error[1:] + error[:-1]) / 2
    for rows, values in ((u[::2], error), (u[1::2], between)):
        rows[:, ::2] += values
        rows[:, 1::2] += (values[:, 1:] + values[:, :-1]) / 2
    smooth(u, f)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--levels", type=int, default=10, help="the grid has 2**levels cells a side")
cells = 2 ** parser.parse_args().levels

x = np.linspace(0, 1, cells + 1)
exact = np.outer(np.sin(np.pi * x), np.sin(2 * np.pi * x))
u, f, cycles = np.zeros_like(exact), 5 * (np.pi / cells) ** 2 * exact, 0
while np.linalg.norm(residual(u, f)) > 1e-8 * np.linalg.norm(f) and cycles < 30:
    cycle(u, f)
    cycles += 1
print("The V-cycles, and the largest error times the square of the cells a side:")
print("answer:", cycles, abs(u - exact).max() * cells**2)
