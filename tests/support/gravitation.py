"""Gravity and its integration in plain NumPy, in long double."""

import numpy as np

import dunnage as dn

BURRAU = dn.nbody.Bodies(
    np.array([3.0, 4, 5]), np.array([[1.0, 3, 0], [-2, -1, 0], [1, -1, 0]]), np.zeros((3, 3))
)


def reference_gravity(position, mass, eps=0.0, targets=None):
    x = position.astype(np.longdouble)
    d = x[None] - (x if targets is None else targets.astype(np.longdouble))[:, None]
    softening = np.broadcast_to(np.longdouble(eps) ** 2, len(x))
    squares = (
        (d * d).sum(2) + (softening + softening[:, None]) / 2
        if targets is None
        else (d * d).sum(2) + softening
    )
    squares[:, mass == 0] = np.inf
    if targets is None:
        np.fill_diagonal(squares, np.inf)
    depth = mass / np.sqrt(squares)
    return (d * (depth / squares)[..., None]).sum(1), -depth.sum(1)


def reference_run(bodies, steps, ni=None, eps=0.02, dt=0.01):
    x, v = bodies.position.astype(np.longdouble), bodies.velocity.astype(np.longdouble)
    for _ in range(steps):
        v[:ni] += dt / 2 * reference_gravity(x, bodies.mass, eps)[0][:ni]
        x += dt * v
        v[:ni] += dt / 2 * reference_gravity(x, bodies.mass, eps)[0][:ni]
    potential = bodies.mass @ reference_gravity(x, bodies.mass, eps)[1] / 2
    return x, v, (bodies.mass @ (v * v).sum(1) / 2, potential)


def close(actual, expected, tolerance):
    actual = dn.asarray(actual, "cpu") if isinstance(actual, dn.DeviceArray) else np.asarray(actual)
    expected = np.asarray(expected, np.longdouble)
    assert actual.shape == expected.shape
    assert np.sqrt(((actual - expected) ** 2).sum()) <= tolerance * np.sqrt((expected**2).sum())


def mixed_bodies(n, seed=0):
    """Unequal masses, a third of which are 0."""
    bodies, rng = dn.nbody.plummer(n, seed), np.random.default_rng(seed)
    bodies.mass *= rng.random(n) * rng.choice([0, 1, 2], n)
    return bodies
