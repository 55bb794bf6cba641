"""In JAX: which first state gives this wave, 100 steps later? Gradient descent finds it.

    mpiexec -n 4 python examples/wave_inversion.py [--size 128] [--steps 100] [--device cuda]
    torchrun --nproc-per-node 4 examples/wave_inversion.py

The solver is differentiated through all its steps. `dj.pad` takes the place of `jnp.pad`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import dunnage as dn
import dunnage.jax as dj


def solve(halo, first, steps):
    def step(state, _):
        u, before = state
        p = dj.pad(halo, u, "symmetric")
        laplacian = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u
        return (2 * u - before + 0.25 * laplacian, u), None

    return jax.lax.scan(step, (first, first), length=steps)[0][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128, help="cells along each axis")
    parser.add_argument("--steps", type=int, default=100, help="of the solver")
    parser.add_argument("--descents", type=int, default=50)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    options = parser.parse_args()
    comm, n = dn.world(), options.size
    jax.config.update("jax_enable_x64", True)
    platform, _, number = options.device.partition(":")
    if platform == "cuda":
        # This rank's own GPU, unless one is named. JAX would take memory on all that it can see.
        own = dn.empty(0, "u1", f"cuda:{number or 'local'}").device
        jax.config.update("jax_cuda_visible_devices", own.partition(":")[2])
    jax.config.update("jax_default_device", jax.devices(platform)[0])

    halo = dn.Halo.split((n, n), 1, comm)
    x, y = np.mgrid[halo.slices] / n
    truth = jnp.exp(-100 * ((x - 0.3) ** 2 + (y - 0.6) ** 2))
    seen = solve(halo, truth, options.steps)

    def misfit(guess):
        """This rank's share. The gradient is that of the sum over all ranks."""
        return jnp.square(solve(halo, guess, options.steps) - seen).sum() / 2

    descend, guess = jax.jit(lambda u: u - jax.grad(misfit)(u)), jnp.zeros_like(truth)
    for _ in range(options.descents):
        guess = descend(guess)

    norms = comm.allreduce(jnp.array([jnp.square(u).sum() for u in (guess, guess - truth)])) ** 0.5
    if comm.rank == 0:
        print("The norms of the state and its error; the answer:", *norms.tolist())


if __name__ == "__main__":
    main()
