"""PyTorch and JAX: mpiexec -n 2 python benchmarks/frameworks.py [torch] [jax] [--device cuda]

Each rank has a periodic block of 64^3 float32, with a halo one wide. The peers concatenate slices,
and trade the two that cross ranks. What a call adds is measured on 4^3, beside `halo.pad`.
"""

import argparse
import importlib.util
import os
import socket
from functools import partial

import numpy as np
from mpi4py import MPI
from timing import header, mpi_library, processor, row, slowest_rank

import dunnage as dn

comm, STEPS, LAYERS = MPI.COMM_WORLD, 20, 8
BELOW, ABOVE = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def halo_and_block(n, group):
    halo = dn.Halo.split((comm.size * n, n, n), 1, group, (comm.size, 1, 1), True)
    return halo, np.random.default_rng(comm.rank).random((n, n, n), np.float32)


def by_hand(concatenate, trade, x):
    low, high = trade(x[:1], x[-1:]) if trade else (x[-1:], x[:1])
    x = concatenate([low, x, high], 0)
    x = concatenate([x[:, -1:], x, x[:, :1]], 1)
    return concatenate([x[:, :, -1:], x, x[:, :, :1]], 2)


def report(title, times):
    """Microseconds, which are compared with the first."""
    if comm.rank == 0:
        header(title, "microseconds", "time / Dunnage's")
        for name, time in times.items():
            row(name, time, time / next(iter(times.values())))


def timed(contenders, steps):
    times = slowest_rank(comm, contenders, 31)
    return {name: 1e3 * time / steps for name, time in zip(contenders, times, strict=True)}


def torch_group(torch, device):
    """NCCL takes two ranks on one GPU only if it believes them to be on two nodes."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if device == "cuda" and torch.cuda.device_count() < comm.size:
        os.environ["NCCL_HOSTID"] = f"rank{comm.rank}"
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = comm.bcast(server.getsockname()[1])
    backend, address = "nccl" if device == "cuda" else "gloo", f"tcp://127.0.0.1:{port}"
    torch.distributed.init_process_group(backend, address, rank=comm.rank, world_size=comm.size)
    return torch.distributed.group.WORLD


def pytorch(device):
    import torch
    import torch.distributed as dist

    import dunnage.torch as dt

    torch.set_num_threads(1)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    if device == "cuda":
        torch.cuda.set_device(comm.rank % torch.cuda.device_count())

    class Trade(torch.autograd.Function):
        @staticmethod
        def forward(context, first, last):
            first, last = first.contiguous(), last.contiguous()
            low, high = torch.empty_like(last), torch.empty_like(first)
            work = [(dist.isend, first, BELOW), (dist.isend, last, ABOVE)]
            work += [(dist.irecv, high, ABOVE), (dist.irecv, low, BELOW)]
            for request in dist.batch_isend_irecv([dist.P2POp(*each) for each in work]):
                request.wait()
            return low, high

        @staticmethod
        def backward(context, low, high):
            return Trade.apply(low, high)

    def repeated(function, steps):
        return lambda: ([function() and None for _ in range(steps)], wait())

    group = torch_group(torch, device) if comm.size > 1 else None
    halo, block = halo_and_block(64, comm)
    trade = torch.compiler.disable(Trade.apply) if group else None
    pads = {"dunnage.torch.pad": partial(dt.pad, halo)}
    if group:
        pads["the same, on the process group"] = partial(dt.pad, halo_and_block(64, group)[0])
    pads["cat"] = partial(by_hand, torch.cat, trade)
    pads["cat, compiled"] = torch.compile(pads["cat"])
    xs = [torch.tensor(block, device=device, requires_grad=True) for _ in range(LAYERS)]
    weights = torch.randn(66, 66, 66, device=device)

    def both_ways(pad):
        """As in a network, one backward pass serves several calls."""
        return torch.autograd.grad(list(map(pad, xs)), xs, [weights] * LAYERS)

    steps = {name: partial(both_ways, pad) for name, pad in pads.items()}
    for name, pad in pads.items():
        assert torch.equal(pad(xs[0]), halo.pad(xs[0].detach()))
        torch.testing.assert_close(steps[name]()[0], halo.fold(weights))
    for name in list(pads) if device == "cuda" and not group else ():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            steps[name]()
        steps[f"{name}, in a CUDA graph"] = graph.replay
    times = timed({name: repeated(step, 4) for name, step in steps.items()}, 4 * LAYERS)
    report("PyTorch, forward and backward", times)

    small, block = halo_and_block(4, comm)
    x, tracked = (torch.tensor(block, device=device, requires_grad=on) for on in (False, True))
    calls = {
        "halo.pad": lambda: [small.pad(x)],
        "dunnage.torch.pad": lambda: [dt.pad(small, x)],
        "the same, tracked": lambda: [dt.pad(small, tracked)],
    }
    report("PyTorch, a call", timed({n: repeated(f, 200) for n, f in calls.items()}, 200))
    if group:
        dist.destroy_process_group()


def in_jax(device):
    import jax
    import jax.numpy as jnp
    from jax.experimental import io_callback

    import dunnage.jax as dj

    # A core for each rank, since XLA would otherwise share its loops among all.
    cores = sorted(os.sched_getaffinity(0))
    if device == "cpu":
        os.sched_setaffinity(0, {cores[comm.rank % len(cores)]})
    jax.config.update("jax_default_device", jax.devices(device)[0])

    def on_host(first, last):
        low, high = np.empty(last.shape, "f4"), np.empty(first.shape, "f4")
        comm.Sendrecv(np.asarray(first), BELOW, recvbuf=high, source=ABOVE)
        comm.Sendrecv(np.asarray(last), ABOVE, recvbuf=low, source=BELOW)
        return low, high

    def called_back(*faces):
        # Without these, XLA aborts on a GPU as it fuses the slices into the call.
        apart = jax.lax.optimization_barrier
        return apart(io_callback(on_host, faces, *apart(faces), ordered=True))

    def through_mpi4jax(first, last):
        import mpi4jax

        high = mpi4jax.sendrecv(first, first, ABOVE, BELOW)
        return mpi4jax.sendrecv(last, last, BELOW, ABOVE), high

    def with_gradient(trade):
        """A trade is its own transpose. JAX takes no effect in a custom rule, so this does both."""

        def both(x, weights):
            def local(x, low, high):
                return by_hand(jnp.concatenate, lambda *_: (low, high), x)

            padded, back = jax.vjp(local, x, *trade(x[:1], x[-1:]))
            gradient, *ghosts = back(weights(padded))
            first, last = trade(*ghosts)
            return gradient.at[:1].add(first).at[-1:].add(last)

        return both

    def differentiated(pad):
        def both(x, weights):
            padded, back = jax.vjp(pad, x)
            return back(weights(padded))[0]

        return both

    def looped(step, x, steps):
        function = jax.jit(lambda x: jax.lax.fori_loop(0, steps, lambda _, x: step(x), x))
        return lambda: function(x).block_until_ready()

    halo, block = halo_and_block(64, comm)
    ways = {"dunnage.jax.pad": differentiated(partial(dj.pad, halo))}
    ways["concatenate, io_callback"] = with_gradient(called_back)
    if importlib.util.find_spec("mpi4jax"):
        ways["concatenate, mpi4jax"] = with_gradient(through_mpi4jax)
    if comm.size == 1:
        ways["concatenate alone"] = differentiated(partial(by_hand, jnp.concatenate, None))
    loops = {
        name: looped(lambda x, way=way: way(x, lambda padded: padded / 2), jnp.array(block), STEPS)
        for name, way in ways.items()
    }
    wanted = block
    for _ in range(STEPS):
        wanted = halo.fold(halo.pad(wanted) / 2)
    for loop in loops.values():
        np.testing.assert_allclose(loop(), wanted, 1e-4)
    report("JAX, forward and backward", timed(loops, STEPS))

    small, block = halo_and_block(4, comm)
    plain, own = (
        halo_and_block(4, comm)[0],
        dn.asarray(block, "cuda:0" if device == "cuda" else "cpu"),
    )
    calls = {
        "halo.pad": lambda: [plain.pad(own) is None for _ in range(200)],
        "dunnage.jax.pad": looped(lambda x: dj.pad(small, x)[:4, :4, :4], jnp.array(block), 200),
    }
    report("JAX, a call under jit", timed(calls, 200))


def main():
    parts = {"torch": pytorch, "jax": in_jax}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, both")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    dn.set_num_threads(1)
    if comm.rank == 0:
        print(f"{processor()}; {options.device}; {mpi_library()}; {comm.size} rank(s)")
    for name in options.parts or parts:
        parts[name](options.device)


if __name__ == "__main__":
    main()
