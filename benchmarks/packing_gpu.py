"""Packing on a GPU, beside CuPy, PyTorch and JAX. Times are wall time, with the wait included.

Usage: python benchmarks/packing_gpu.py [kernels] [links] [launches]
"""

import itertools
import statistics
import sys
import time
from functools import partial

import cupy as cp
import jax.numpy as jnp
import numpy as np
import torch
from cuda.bindings import driver
from gpu_peers import CUPY_STREAM, STREAM, compiled, graphed, jitted, waited
from timing import header, medians, row

import dunnage as dn
from dunnage.memory import real_gpus

OWNED = {-1: slice(2, 4), 0: slice(2, -2), 1: slice(-4, -2)}
GHOSTS = {1: slice(0, 2), 0: slice(2, -2), -1: slice(-2, None)}


def random(*shape, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype, device="cuda")


def parts_of(message, like):
    """A message as one tensor for each selection."""
    flat = message.view(like[0].dtype).split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(flat, like, strict=True)]


def copies(pairs):
    """CuPy's and PyTorch's way to run these (destination, source) copies."""
    cupy_pairs = [(cp.asarray(dst), cp.asarray(src)) for dst, src in pairs]
    return (
        lambda: [cp.copyto(dst, src) for dst, src in cupy_pairs],
        lambda: [dst.copy_(src) for dst, src in pairs],
    )


def peers(eager, with_compile, with_jax):
    return {
        "CuPy": eager[0],
        "PyTorch": eager[1],
        "graph": graphed(eager[1]),
        "torch.compile": with_compile,
        "jax.jit": with_jax,
    }


def report(name, nbytes, ours, theirs):
    src, dst = (torch.randint(256, (nbytes,), dtype=torch.uint8, device="cuda") for _ in range(2))
    functions = {"Dunnage": ours, **theirs, "copy": lambda: dst.copy_(src)}
    t = medians({key: f if key == "jax.jit" else waited(f) for key, f in functions.items()}, 0.1)
    fastest = min(t[key] for key in theirs)
    row(name, *t.values(), fastest / t["Dunnage"], f"{t['copy'] / t['Dunnage']:.0%}")


def gathering(select, arrays, expected):
    """The compilers' way to make one message of the parts that `select(*arrays)` lists."""

    def with_torch(*arrays):
        return torch.cat([part.reshape(-1) for part in select(*arrays)])

    def with_jax(*arrays):
        return jnp.concatenate([part.reshape(-1) for part in select(*arrays)])

    return compiled(with_torch, arrays, expected), jitted(with_jax, arrays, expected)


def views_case(name, arrays, select, put=None):
    """Time packing, and unpacking if JAX has a way to `put` the values. Plans get CuPy arrays."""
    views = select(*arrays)
    plan = dn.Plan(*map(cp.asarray, views))
    message = torch.zeros(plan.nbytes, dtype=torch.uint8, device="cuda")
    buffer, parts = cp.asarray(message), parts_of(message, views)
    plan.pack(buffer, STREAM)
    assert all(map(torch.equal, parts, views))
    pairs = list(zip(parts, views, strict=True))
    theirs = peers(copies(pairs), *gathering(select, arrays, message.view(views[0].dtype)))
    report(name, plan.nbytes, lambda: plan.pack(buffer, STREAM), theirs)
    if put:
        parts[0].uniform_()
        plan.unpack(buffer, STREAM)
        assert all(map(torch.equal, parts, views))
        back = peers(
            copies([(view, part) for part, view in pairs]),
            compiled(
                lambda array, part: (select(array)[0].copy_(part), None)[1], [*arrays, *parts]
            ),
            jitted(put, [*arrays, *parts], arrays[0], in_place=True),
        )
        report(f"{name}, unpack", plan.nbytes, lambda: plan.unpack(buffer, STREAM), back)
    return theirs


def halo_regions(*fields, cuts=OWNED):
    directions = [d for d in itertools.product((-1, 0, 1), repeat=3) if any(d)]
    return [field[tuple(cuts[side] for side in d)] for d in directions for field in fields]


def wrap_tensors(fields):
    # One axis after another, which takes 30 copies where the regions would take 130.
    for field, axis in itertools.product(fields, range(3)):
        field.narrow(axis, 0, 2).copy_(field.narrow(axis, 256, 2))
        field.narrow(axis, 258, 2).copy_(field.narrow(axis, 2, 2))


def wrap_arrays(fields):
    def wrapped(field):
        for before in ((slice(None),) * axis for axis in range(3)):
            for side in (-1, 1):
                field = field.at[(*before, GHOSTS[side])].set(field[(*before, OWNED[side])])
        return field

    return list(map(wrapped, fields))


def halos():
    fields = [random(260, 260, 260) for _ in range(5)]
    owned, ghosts = halo_regions(*fields), halo_regions(*fields, cuts=GHOSTS)
    theirs = views_case("halo pack", fields, halo_regions)

    plan = dn.Plan(*owned)
    message = plan.pack()
    assert all(map(torch.equal, parts_of(torch.from_dlpack(message), owned), owned))
    report("halo pack, from tensors", plan.nbytes, lambda: plan.pack(message, STREAM), theirs)

    pairs = list(zip(ghosts, owned, strict=True))
    periodic = dn.CopyPlan(*((cp.asarray(dst), cp.asarray(src)) for dst, src in pairs))
    periodic.run(STREAM)
    assert all(map(torch.equal, ghosts, owned))
    tensors = partial(wrap_tensors, fields)
    theirs = peers(
        (copies(pairs)[0], tensors),
        compiled(wrap_tensors, [fields]),
        jitted(wrap_arrays, [fields], fields, in_place=True),
    )
    report("periodic halo, in place", plan.nbytes, lambda: periodic.run(STREAM), theirs)


def gather():
    fields = [random(4_000_000) for _ in range(5)]
    indices = [torch.randperm(4_000_000, device="cuda")[:20_000].sort().values for _ in range(8)]
    work = list(itertools.product(indices, fields))
    plan = dn.Plan(*(dn.take(cp.asarray(field), index) for index, field in work))
    message = torch.zeros(plan.nbytes, dtype=torch.uint8, device="cuda")
    buffer, parts = cp.asarray(message), message.view(torch.float64).split(20_000)
    plan.pack(buffer, STREAM)
    assert torch.equal(torch.cat(parts), torch.cat([field[index] for index, field in work]))
    tensors = [(field, index, part) for (index, field), part in zip(work, parts, strict=True)]
    arrays = [tuple(map(cp.asarray, three)) for three in tensors]
    eager = (
        lambda: [cp.take(field, index, out=part) for field, index, part in arrays],
        lambda: [torch.index_select(field, 0, index, out=part) for field, index, part in tensors],
    )
    compilers = gathering(
        lambda indices, fields: [field[index] for index in indices for field in fields],
        [indices, fields],
        message.view(torch.float64),
    )
    report("gather", plan.nbytes, lambda: plan.pack(buffer, STREAM), peers(eager, *compilers))


def bytes_case(name, selection, datarep, source, arrange, functions):
    """A case that the peers spell as moves of bytes, which `arrange(message, source)` pairs up."""
    plan = dn.Plan(selection, datarep=datarep)
    message, theirs = (torch.zeros(plan.nbytes, dtype=torch.uint8, device="cuda") for _ in range(2))
    buffer, eager = cp.asarray(message), arrange(theirs, source)
    plan.pack(buffer, STREAM)
    for peer in eager:
        theirs.zero_()
        peer()
        assert torch.equal(message, theirs)
    expected = message.view(source.dtype)
    compilers = (
        compiled(functions[0], [source], expected),
        jitted(functions[1], [source], expected),
    )
    report(name, plan.nbytes, lambda: plan.pack(buffer, STREAM), peers(eager, *compilers))


def swap():
    def arrange(message, source):
        src, dst = source.view(torch.uint8).view(-1, 8), message.view(-1, 8)
        cupy_src, cupy_dst = cp.asarray(src)[:, ::-1], cp.asarray(dst)
        return lambda: cp.copyto(cupy_dst, cupy_src), lambda: torch.ops.aten.flip.out(
            src, [1], out=dst
        )

    def shifted(words):
        return sum(((words >> 8 * n) & 255) << 8 * (7 - n) for n in range(8))

    values = random(1 << 26)
    words = values.view(torch.int64)
    bytes_case("byte swap", cp.asarray(values), "external32", words, arrange, (shifted, shifted))


def records():
    def arrange(message, source):
        rows = message.view(-1, 29)
        return copies([(rows[:, :4], source[:, :4]), (rows[:, 4:], source[:, 8:33])])

    raw = torch.randint(256, (8_000_000, 40), dtype=torch.uint8, device="cuda")
    dtype = np.dtype([("id", "i4"), ("x", "f8", 3), ("flag", "u1")], align=True)
    functions = [
        lambda rows, join=join: join([rows[:, :4], rows[:, 8:33]], 1).reshape(-1)
        for join in (torch.cat, jnp.concatenate)
    ]
    bytes_case("records", dn.asarray(raw, "cuda:0").view(dtype), "native", raw, arrange, functions)


def kernels():
    names = ("CuPy", "PyTorch", "PyTorch graph", "torch.compile", "jax.jit", "device copy")
    header("case", "Dunnage", *names, "fastest peer / Dunnage", "of copy rate")
    halos()
    gather()
    inside = (slice(4, -4),) * 3
    views_case("transpose", [random(8192, 8192)], lambda a: [a.T], lambda a, b: b.T)
    cube = random(512, 512, 512, dtype=torch.float32)
    views_case("interior", [cube], lambda a: [a[inside]], lambda a, b: a.at[inside].set(b))
    views_case("AoS to SoA", [random(1 << 24, 3)], lambda a: [a.T], lambda a, b: b.T)
    swap()
    records()


def links():
    header("256 MiB, GB/s", "Dunnage", "the driver's contiguous copy", "ratio")
    whole = cp.asarray(random(260, 260, 516))
    shape, nbytes = (256, 256, 512), 1 << 28
    dense = cp.asarray(random(*shape))
    hosts = {"pinned": dn.empty(shape, "f8", "pinned"), "pageable": np.ones(shape)}
    ends = {"contiguous": dense, "strided": whole[2:-2, 2:-2, 2:-2]}
    for (memory, host), (layout, device) in itertools.product(hosts.items(), ends.items()):
        plan = dn.Plan(device)
        assert np.array_equal(plan.pack(host), device.get())
        host += 1
        plan.unpack(host)
        assert np.array_equal(host, device.get())
        addresses = (host.ctypes.data, dense.data.ptr)
        for way, ours, order in (("to", plan.pack, 1), ("from", plan.unpack, -1)):
            arguments = (*addresses[::order], nbytes, STREAM.cuda_stream)
            t = medians(
                {
                    "Dunnage": lambda f=ours, h=host: f(h),
                    "driver": waited(lambda a=arguments: driver.cuMemcpyAsync(*a)),
                },
                rounds=7,
            )
            rates = (nbytes / 1e3 / t["Dunnage"], nbytes / 1e3 / t["driver"])
            row(f"{layout}, {way} {memory} memory", *rates, rates[0] / rates[1])


def host_time(function):
    """The median microseconds until a call returns, with the stream's queue far from full."""
    samples = []
    for _ in range(31):
        STREAM.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            function()
        samples.append(1e4 * (time.perf_counter() - start))
    return statistics.median(samples)


def launches():
    header("host time of a call on a stream", "microseconds")
    tensor = random(64, 64)[:, :2]
    array, out = cp.asarray(tensor), torch.empty(1024, dtype=torch.uint8, device="cuda")
    cupy_out, own_out = cp.asarray(out), dn.empty(1024, "u1", "cuda:0")
    from_cupy, from_torch, shaped = (
        dn.Plan(array),
        dn.Plan(tensor),
        out.view(torch.float64).view(64, 2),
    )
    for name, function in {
        "Plan.pack, CuPy arrays": lambda: from_cupy.pack(cupy_out, CUPY_STREAM),
        "Plan.unpack, CuPy arrays": lambda: from_cupy.unpack(cupy_out, CUPY_STREAM),
        "Plan.pack, into a DeviceArray": lambda: from_cupy.pack(own_out, CUPY_STREAM),
        "Plan.pack, PyTorch tensors": lambda: from_torch.pack(out, STREAM),
        "Plan.unpack, PyTorch tensors": lambda: from_torch.unpack(out, STREAM),
        "dn.pack, unplanned": lambda: dn.pack(array, out=cupy_out, stream=CUPY_STREAM),
        "PyTorch's copy_": lambda: shaped.copy_(tensor),
    }.items():
        row(name, host_time(function))

    header("the halo pack, as a blocking call", "microseconds")
    owned = halo_regions(*(random(260, 260, 260) for _ in range(5)))
    plans = {"CuPy arrays": dn.Plan(*map(cp.asarray, owned)), "PyTorch tensors": dn.Plan(*owned)}
    out = torch.empty(plans["CuPy arrays"].nbytes, dtype=torch.uint8, device="cuda")
    pairs = zip(plans.items(), (cp.asarray(out), out), strict=True)
    for name, elapsed in medians({name: partial(p.pack, o) for (name, p), o in pairs}).items():
        row(name, elapsed)


if __name__ == "__main__":
    print(f"{real_gpus()[0].describe()}; CuPy {cp.__version__}; PyTorch {torch.__version__}")
    print(f"{dn.get_num_threads()} host threads; microseconds")
    with torch.cuda.stream(STREAM), CUPY_STREAM:
        for part in (kernels, links, launches):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
