"""Permutations and casts on the CPU, as shares of a plain copy's rate, beside the peers.

Usage: python benchmarks/permutations_cpu.py [TABLE ...]; --help lists the options.
"""

import argparse
import ctypes
import math
import statistics
from functools import partial

import ml_dtypes  # noqa: F401  NumPy learns of bfloat16 from it.
import numpy as np
from permutation_cases import CASTS, NARROW, ODD_ROWS, STANDARD, VARIED
from timing import header, medians, processor, row

import dunnage as dn

TABLES = {"standard": STANDARD, "narrow": NARROW, "rows": ODD_ROWS, "casts": CASTS, **VARIED}
NOISE = np.random.default_rng(0).integers(0, 100, 1_000_003)


def with_hptt(library, array, axes, out, threads):
    """HPTT's C interface, whose own planning is a small part of such a call."""
    numbers = [(ctypes.c_int * array.ndim)(*each) for each in (axes, array.shape)]
    ends = [ctypes.c_void_p(each.ctypes.data) for each in (array, out)]
    source = (ctypes.c_float(1), ends[0], numbers[1], None)
    target = (ctypes.c_float(0), ends[1], None)
    return partial(library.sTensorTranspose, numbers[0], array.ndim, *source, *target, threads, 1)


def with_compile(array, axes, out, threads):
    import torch

    torch.set_num_threads(threads)
    torch.compiler.reset()
    target = torch.from_numpy(out.reshape(-1).view(np.uint8)).view(getattr(torch, out.dtype.name))
    function = torch.compile(lambda dst, src: dst.copy_(src.permute(axes)), dynamic=False)
    return partial(function, target.view(out.shape), torch.from_numpy(array))


def array_of(case):
    count, dtype = math.prod(case.shape), np.dtype(case.dtype)
    array = np.empty(count * dtype.itemsize + case.skew, np.uint8)[case.skew :].view(dtype)
    array[...] = np.resize(NOISE.astype(dtype), count)
    return array.reshape(case.shape)


def shares(case, options):
    array = array_of(case)
    view = array.transpose(case.axes)
    expected = view.astype(case.cast or case.dtype, "C")
    out, plan = np.zeros_like(expected), dn.Plan(dn.cast(view, case.cast) if case.cast else view)
    message = out.reshape(-1).view(np.uint8)
    functions = {
        "pack": partial(plan.pack, message),
        "NumPy": partial(np.copyto, out, view, "unsafe"),
    }
    if options.no_numpy:
        del functions["NumPy"]
    if options.hptt and case.dtype == "float32" and not case.cast:
        functions["HPTT"] = with_hptt(options.hptt, array, case.axes, out, options.threads)
    if options.compile:
        functions["torch.compile"] = with_compile(array, case.axes, out, options.threads)
    for function in functions.values():
        message[...] = 0
        function()
        assert np.array_equal(message, expected.reshape(-1).view(np.uint8))
    array[...] = 0
    plan.unpack(message)
    assert np.array_equal(view, expected)
    functions["unpack"] = partial(plan.unpack, message)
    src, dst = np.ones((2, (array.nbytes + out.nbytes) // 2), np.uint8)
    # memcpy has one thread, so with more the plain copy is Dunnage's own.
    functions["copy"] = partial(np.copyto if options.threads == 1 else dn.copy, dst, src)
    times = medians(functions, seconds=0, rounds=options.rounds)
    return {name: times["copy"] / time for name, time in times.items() if name != "copy"}, (
        src.nbytes / times["copy"] / 1e3
    )


def table(title, options):
    names = ["pack", "unpack", "NumPy", "HPTT", "torch.compile"]
    header(title, *names, "copy, GB/s")
    rows = []
    for case in TABLES[title]:
        own, rate = shares(case, options)
        rows.append(own)
        row(case.name, *(f"{own[name]:.0%}" if name in own else None for name in names), rate)
    columns = [[own[name] for own in rows if name in own] for name in names]
    for name, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        row(name, *(f"{summary(column):.0%}" if column else None for column in columns), None)


def with_threads(threads, function, *arguments):
    dn.set_num_threads(threads)
    function(*arguments)


def scaling(most):
    """Every third standard case and a plain copy, as threads are added."""
    counts, rows = [1 << n for n in range(most.bit_length())], []
    for case in STANDARD[1::3]:
        array = array_of(case)
        plans = {"pack": dn.Plan(array.transpose(case.axes)), "copy": dn.Plan(array)}
        out = np.empty(array.nbytes, np.uint8)
        functions = {
            (name, n): partial(with_threads, n, plan.pack, out)
            for name, plan in plans.items()
            for n in counts
        }
        times = medians(functions, seconds=0, rounds=3)
        rows.append({key: array.nbytes / time / 1e3 for key, time in times.items()})
    header("GB/s, by threads", *counts)
    for name in ("pack", "copy"):
        row(name, *(statistics.geometric_mean(own[name, n] for own in rows) for n in counts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--hptt", type=ctypes.CDLL, help="HPTT's shared library")
    parser.add_argument("--compile", action="store_true", help="add torch.compile")
    parser.add_argument("--no-numpy", action="store_true", help="which takes most of the time")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scaling", action="store_true", help="only compare up to --threads")
    options = parser.parse_args()
    dn.set_num_threads(options.threads)
    print(f"{processor()}; {options.threads} thread(s); NumPy {np.__version__}")
    if options.scaling:
        scaling(options.threads)
    for title in [] if options.scaling else options.tables:
        table(title, options)
