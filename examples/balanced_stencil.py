"""Heat diffusion on the CPU and a GPU together. The array moves to whichever is faster.

python examples/balanced_stencil.py --device cuda:0 [--size 4096] [--steps 200]

It also runs under mpiexec or torchrun. A GPU needs CuPy; without one, both shards lie on the CPU.
"""

import argparse
import time

import dunnage as dn

RATE = 0.2


def update(old, new):
    """One step on one shard. The first and last columns are a wall that stays cold."""
    xp = dn.array_module(old.device)
    u, v = xp.asarray(old.padded), xp.asarray(new.array)
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    v[:, 1:-1] = u[1:-1, 1:-1] + RATE * (around - 4 * u[1:-1, 1:-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="cells along each axis")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cpu", help="the device beside the CPU")
    options = parser.parse_args()

    n, devices = options.size, ["cpu", options.device]
    u = dn.ShardedArray.zeros((n, n), "f8", devices, halo=1, periodic=True, comm=dn.world())
    say = print if u.shards[0].start == 0 else lambda *words: None
    u[: n // 3, n // 4 : n // 2] = 100.0
    v = u.reshard()
    for step in range(1, options.steps + 1):
        start = time.perf_counter()
        u.exchange_halos()
        u.map(update, v)
        # Often at first, while the shares are far from right.
        if step in (3, 6, 12) or step % 50 == 0:
            say(f"step {step}: {1e3 * (time.perf_counter() - start):.1f} ms on rows {u.sizes}")
            with u as measured, v as newer:
                u = measured.balanced()
                v = newer.reshard(sizes=u.sizes)
        u, v = v, u
    with u, v:
        say("Heat in a row and in a column; the answer:", u[n // 3].sum(), u[:, n // 4].sum())


if __name__ == "__main__":
    main()
