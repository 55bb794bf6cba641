"""Decaying turbulence in two dimensions, by a spectral method. This is plain NumPy but for the
import.

python examples/vortices.py --size 1024 --steps 500
dunnage run -n 4 examples/vortices.py --size 1024 --steps 500
"""

import argparse

import dunnage.numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=512)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--viscosity", type=float, default=1e-4)
options = parser.parse_args()
n, dt = options.size, 0.5 / options.size

kx, ky = np.fft.fftfreq(n, 1 / n)[:, None], np.fft.rfftfreq(n, 1 / n)
k2 = kx**2 + ky**2
inverse = 1 / np.maximum(k2, 1)
# Products of the modes that are kept alias only onto modes that are dropped.
kept = (abs(kx) < n / 3) & (ky < n / 3)


def field(modes):
    return np.fft.irfft2(modes, (n, n))


def velocity(vorticity):
    return field(1j * ky * inverse * vorticity), field(-1j * kx * inverse * vorticity)


def rate(vorticity):
    u, v = velocity(vorticity)
    advection = u * field(1j * kx * vorticity) + v * field(1j * ky * vorticity)
    return -np.fft.rfft2(advection) * kept - options.viscosity * k2 * vorticity


def energy(vorticity):
    return sum((part**2).mean() for part in velocity(vorticity)) / 2


w = np.fft.rfft2(np.random.default_rng(0).normal(size=(n, n))) * k2 * np.exp(-k2 / 40) * kept
w /= np.sqrt(energy(w))
for _ in range(options.steps):
    # The third-order method of Shu and Osher.
    first = w + dt * rate(w)
    second = 0.75 * w + 0.25 * (first + dt * rate(first))
    w = (w + 2 * (second + dt * rate(second))) / 3
print("The energy, which began at 1, and the largest vorticity:")
print("answer:", energy(w), abs(field(w)).max())
