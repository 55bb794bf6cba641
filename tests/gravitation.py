"""Gravity and its integration in plain NumPy, in long double."""

import numpy as np

import dunnage as dn


def reference_gravity(position, mass, eps=0.0, targets=None):
    x = position.astype(np.longdouble)
    d = x[None] - (x if targets is None else targets.astype(np.longdouble))[:, None]
    squares = (d * d).sum(2) + np.longdouble(eps) ** 2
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
