"""Shallow water in a square basin, after a drop has fallen into it. This is plain NumPy."""

import numpy as np

CELLS, STEPS = 1500, 60
GRAVITY, VISCOSITY, DX, DT = 9.81, 1e-5, 1 / CELLS, 0.1 / CELLS


def laplacian(f):
    return (f[2:, 1:-1] + f[:-2, 1:-1] + f[1:-1, 2:] + f[1:-1, :-2] - 4 * f[1:-1, 1:-1]) / DX**2


x = (np.arange(CELLS) + 0.5) * DX
distance = (x[:, None] - 0.4) ** 2 + (x - 0.3) ** 2
height = 1 + 0.1 * np.maximum(0, 1 - distance / 0.01) ** 2
u, v = np.zeros((CELLS, CELLS)), np.zeros((CELLS, CELLS))

for _ in range(STEPS):
    slope_x = (height[2:, 1:-1] - height[:-2, 1:-1]) / (2 * DX)
    slope_y = (height[1:-1, 2:] - height[1:-1, :-2]) / (2 * DX)
    u[1:-1, 1:-1] += DT * (VISCOSITY * laplacian(u) - GRAVITY * slope_x)
    v[1:-1, 1:-1] += DT * (VISCOSITY * laplacian(v) - GRAVITY * slope_y)
    flow_x, flow_y = height * u, height * v
    outflow = flow_x[2:, 1:-1] - flow_x[:-2, 1:-1] + flow_y[1:-1, 2:] - flow_y[1:-1, :-2]
    height[1:-1, 1:-1] -= DT / (2 * DX) * outflow
    height[0], height[-1] = height[1], height[-2]
    height[:, 0], height[:, -1] = height[:, 1], height[:, -2]

print(f"After {STEPS} steps, the highest crest is {height.max():.12f}")
