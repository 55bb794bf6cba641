"""Lennard-Jones forces with a cut-off, in a periodic box.

python examples/lennard_jones.py [cuda:0]
"""

import sys

import numpy as np

import dunnage as dn
from dunnage.nbody import math


@dn.nbody.pairwise
def lennard_jones(target, source, *, box, cutoff, sigma=1.0, depth=1.0):
    d = target.position - source.position
    d = d - box * math.rint(d * (1 / box))  # The nearest image.
    squared = math.dot(d, d)
    inverse = 1 / squared
    sixth, near = (sigma**2 * inverse) ** 3, squared < cutoff**2
    return {
        "force": math.where(near, 24 * depth * sixth * (2 * sixth - 1) * inverse, 0) * d,
        # Each atom gets half of each pair's energy.
        "energy": math.where(near, 2 * depth * sixth * (sixth - 1), 0),
    }


def largest_error(atoms, device):
    side = round(atoms ** (1 / 3))
    x = 1.1 * np.indices([side] * 3).reshape(3, -1).T
    x, box = x + np.random.default_rng(0).normal(0, 0.05, x.shape), 1.1 * side
    sums = lennard_jones({"position": dn.asarray(x, device)}, box=box, cutoff=2.5)

    d = (x[:, None] - x + box / 2) % box - box / 2
    r = np.linalg.norm(d, axis=2)
    r[(r == 0) | (r >= 2.5)] = np.inf
    expected = {
        "force": ((48 * r**-14 - 24 * r**-8)[..., None] * d).sum(1),
        "energy": (2 * (r**-12 - r**-6)).sum(1),
    }
    return max(
        abs(dn.asarray(sums[k], "cpu") - v).max() / abs(v).max() for k, v in expected.items()
    )


if __name__ == "__main__":
    print(f"Largest difference from NumPy: {largest_error(1000, (*sys.argv, 'cpu')[1]):.1e}")
