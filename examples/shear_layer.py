"""A Kelvin-Helmholtz instability by finite volumes, with a picture, snapshots and a restart.

    python examples/shear_layer.py --size 1024 --steps 3000 --picture layer.png --snapshots run
    dunnage run -n 4 examples/shear_layer.py --restart run/step-001000 --steps 500

This is plain NumPy but for the import.
"""

import argparse
import json
from pathlib import Path

import dunnage.numpy as np

GAMMA = 1.4
FIELDS = ("density", "momentum-x", "momentum-y", "energy")


def initial_state(n):
    """Density, the two momenta and energy: a dense band that slides through a light gas."""
    x, y = np.meshgrid(*[(np.arange(n) + 0.5) / n] * 2, indexing="ij")
    band = abs(y - 0.5) < 0.25
    density, vx = 1.0 + band, band - 0.5
    vy = 0.05 * np.sin(4 * np.pi * x) * np.exp(-(((abs(y - 0.5) - 0.25) / 0.05) ** 2))
    return [density, density * vx, density * vy, 2.5 / (GAMMA - 1) + density * (vx**2 + vy**2) / 2]


def flux_and_speed(state, axis):
    density, energy, velocity = state[0], state[3], state[1 + axis] / state[0]
    pressure = (GAMMA - 1) * (energy - (state[1] ** 2 + state[2] ** 2) / (2 * density))
    flux = [field * velocity for field in state]
    flux[1 + axis] += pressure
    flux[3] += pressure * velocity
    return flux, abs(velocity) + np.sqrt(GAMMA * pressure / density)


def slope(field, axis):
    """Van Leer's limiter."""
    ahead, behind = np.roll(field, -1, axis) - field, field - np.roll(field, 1, axis)
    return (ahead * abs(behind) + abs(ahead) * behind) / (abs(ahead) + abs(behind) + 1e-30)


def advanced(state, ratio):
    """One Euler step with Rusanov's flux. `ratio` is the time step over the cell's width."""
    result = state
    for axis in (0, 1):
        slopes = [slope(field, axis) / 2 for field in state]
        left = [f + s for f, s in zip(state, slopes, strict=True)]
        right = [np.roll(f - s, -1, axis) for f, s in zip(state, slopes, strict=True)]
        (out, out_speed), (back, back_speed) = (
            flux_and_speed(side, axis) for side in (left, right)
        )
        speed = np.maximum(out_speed, back_speed)
        fluxes = [(out[k] + back[k] - speed * (right[k] - left[k])) / 2 for k in range(4)]
        result = [
            f - ratio * (q - np.roll(q, 1, axis)) for f, q in zip(result, fluxes, strict=True)
        ]
    return result


def step(state):
    """Heun's method."""
    ratio = 0.35 / np.maximum(*(flux_and_speed(state, axis)[1] for axis in (0, 1))).max()
    twice = advanced(advanced(state, ratio), ratio)
    return [(a + b) / 2 for a, b in zip(state, twice, strict=True)], ratio / len(state[0])


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--size", type=int, default=512)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--picture", help="a file for a picture of the density")
parser.add_argument("--snapshots", type=Path, help="a folder for them")
parser.add_argument("--every", type=int, default=500, help="steps between snapshots")
parser.add_argument("--restart", type=Path, help="a snapshot to go on from")
options = parser.parse_args()

if options.restart:
    done, time = json.loads((options.restart / "clock.json").read_text())
    state = [np.load(options.restart / f"{name}.npy") for name in FIELDS]
else:
    state, done, time = initial_state(options.size), 0, 0.0
for number in range(done + 1, done + options.steps + 1):
    state, dt = step(state)
    time += dt
    if options.snapshots and number % options.every == 0:
        (folder := options.snapshots / f"step-{number:06}").mkdir(parents=True, exist_ok=True)
        for name, field in zip(FIELDS, state, strict=True):
            np.save(folder / name, field)
        # Last, so that a snapshot which was cut short has none.
        (folder / "clock.json").write_text(json.dumps([number, time]))

if options.picture:
    import matplotlib.image

    matplotlib.image.imsave(options.picture, state[0].T, vmin=0.8, vmax=2.2, origin="lower")
print("The time, the mass, the energy, and the energy of the motion across the band:")
print("answer:", time, state[0].mean(), state[3].mean(), (state[2] ** 2 / state[0]).mean() / 2)
