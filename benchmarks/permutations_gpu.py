"""Permutations and casts on a GPU, as shares of a plain copy's rate, beside the compilers.

Usage: python benchmarks/permutations_gpu.py [TABLE ...] [alone]
"""

import math
import statistics
import sys

import torch
from gpu_peers import STREAM, compiled, graphed, jitted, same_bytes, waited
from permutation_cases import CASTS, NARROW, ODD_ROWS, STANDARD, VARIED
from timing import header, medians, row

import dunnage as dn
from dunnage.memory import real_gpus

# `alone` leaves the compilers out, which take most of the time.
PEERS = () if "alone" in sys.argv else ("torch.compile", "jax.jit")


def array_of(case):
    dtype = getattr(torch, case.dtype)
    nbytes = math.prod(case.shape) * dtype.itemsize
    whole = torch.empty(nbytes + case.skew, dtype=torch.uint8, device="cuda")
    array = whole[case.skew :].view(dtype).view(case.shape)
    return (
        array.uniform_(-99, 99) if dtype.is_floating_point or dtype.is_complex else array.random_()
    )


def shares(case):
    """Dunnage's pack and unpack, eager PyTorch and the peers. All but JAX replay a graph."""
    array = array_of(case)
    view = array.permute(case.axes)
    out = torch.zeros(view.shape, dtype=getattr(torch, case.cast or case.dtype), device="cuda")
    plan = dn.Plan(dn.cast(view, case.cast) if case.cast else view)
    plan.pack(out, STREAM)
    assert same_bytes(out, view.to(out.dtype))
    array.zero_()
    plan.unpack(out, STREAM)
    assert same_bytes(out.to(view.dtype), view)
    src = torch.randint(256, ((array.nbytes + out.nbytes) // 2,), dtype=torch.uint8, device="cuda")
    dst = torch.empty_like(src)
    functions = {
        "pack": graphed(lambda: plan.pack(out, STREAM)),
        "unpack": graphed(lambda: plan.unpack(out, STREAM)),
        "eager": graphed(lambda: out.copy_(view)),
        "copy": lambda: dst.copy_(src),
    }
    if PEERS:
        order = torch.contiguous_format
        functions["torch.compile"] = compiled(
            lambda a: a.permute(case.axes).to(out.dtype, memory_format=order, copy=True),
            [array],
            out,
        )
    functions = {name: waited(function) for name, function in functions.items()}
    if PEERS:
        functions["jax.jit"] = jitted(
            lambda a: a.transpose(case.axes).astype(case.cast or case.dtype).copy(), [array], out
        )
    times = medians(functions, seconds=0.02, rounds=11)
    return [times["copy"] / times[name] for name in ("pack", "unpack", "eager", *PEERS)]


def table(title, cases):
    header(title, "pack", "unpack", "eager PyTorch", *PEERS)
    rows = []
    for case in cases:
        rows.append(shares(case))
        row(case.name, *(f"{share:.0%}" for share in rows[-1]))
    for name, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        row(name, *(f"{summary(column):.0%}" for column in zip(*rows, strict=True)))
    for number, peer in enumerate(PEERS, 3):
        ratios = [own[0] / own[number] for own in rows]
        print(
            f"Over 5% behind {peer}: {sum(r < 0.95 for r in ratios)}; at worst {min(ratios):.2f}x"
        )


if __name__ == "__main__":
    print(f"{real_gpus()[0].describe()}; PyTorch {torch.__version__}")
    tables = {"standard": STANDARD, "narrow": NARROW, "rows": ODD_ROWS, "casts": CASTS, **VARIED}
    with torch.cuda.stream(STREAM):
        for title in [name for name in tables if name in sys.argv] or tables:
            table(title, tables[title])
