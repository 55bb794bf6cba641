"""Acceleration and its rate of change, as a Hermite integrator needs them.

python examples/jerk.py [cuda:0]
"""

import sys

import dunnage as dn
from dunnage.nbody import math


@dn.nbody.pairwise
def acceleration_and_jerk(target, source, *, eps):
    d, v = source.position - target.position, source.velocity - target.velocity
    inverse = math.rsqrt(math.dot(d, d) + eps**2)
    weight = source.mass * inverse**3
    return {"acceleration": weight * d, "jerk": weight * (v - 3 * math.dot(d, v) * inverse**2 * d)}


def largest_error(n, device):
    bodies = dn.nbody.plummer(n)
    names = ("mass", "position", "velocity")
    sums = acceleration_and_jerk(
        {k: dn.asarray(getattr(bodies, k), device) for k in names}, eps=0.02
    )

    # A tiny imaginary step in time gives the derivative with no rounding error.
    x = bodies.position + 1e-30j * bodies.velocity
    d = x - x[:, None]
    pull = (bodies.mass[:, None] * d * ((d * d).sum(2, keepdims=True) + 0.02**2) ** -1.5).sum(1)
    expected = {"acceleration": pull.real, "jerk": pull.imag * 1e30}
    return max(
        abs(dn.asarray(sums[k], "cpu") - v).max() / abs(v).max() for k, v in expected.items()
    )


if __name__ == "__main__":
    print(f"Largest difference from NumPy: {largest_error(1000, (*sys.argv, 'cpu')[1]):.1e}")
