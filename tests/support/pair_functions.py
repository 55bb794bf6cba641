"""Pair functions that between them use every operation, and bodies for them."""

import numpy as np

from dunnage.nbody import math as m, pairwise


@pairwise
def everything(target, source, *, depth, tilt, power=1.5):
    d = source.position - target.position
    r = m.sqrt(m.dot(d, d))
    # The branch that is not taken is NaN, and so are its slopes.
    inner = m.where(r < 0.8, m.sqrt(0.81 - r * r) / r, m.exp(-r) * m.log(r))
    rough = (
        m.minimum(r, source.q)
        - m.maximum(target.q, 0.5) * abs(d[0])
        + (3 * r) % source.q
        + r // 0.3
    )
    waves = m.sin(m.dot(tilt, target.position)) * m.cos(source.position[1]) * m.rsqrt(r + 1)
    return {
        "force": depth * inner * d * source.kind,
        "energy": rough * m.floor(r + 1) - waves + r**power + target.q**depth,
    }


KERNELS = {
    "all pairs": (everything, False),
    "sources": (everything, True),
    "within": (everything.within(1.2, [2.5, None], 0.2), False),
    "ghosts": (everything.within(1.2, [2.5, None]), True),
}


def inputs():
    """Two sets' positions and charges, and the two constants."""
    rng = np.random.default_rng(5)
    sets = [[rng.uniform(-1, 2, (n, 2)), rng.uniform(0.2, 1.5, n)] for n in (7, 4)]
    return [*sets[0], *sets[1], np.array(0.7), np.array([0.3, -0.6])]


def applied(kernel, two_sets, x, q, y, p, depth, tilt):
    sets = [{"position": a, "q": b, "kind": np.arange(len(a)) % 3} for a, b in ((x, q), (y, p))]
    sums = kernel(*sets[: 1 + two_sets], depth=depth, tilt=tilt)
    return sums["force"], sums["energy"]
