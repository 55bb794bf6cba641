"""Packing and unpacking on one CPU thread, beside NumPy, MPI and memcpy.

Usage: python benchmarks/packing_cpu.py [part of a case's name ...]
"""

import statistics
import sys
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from timing import header, medians, mpi_library, processor, row

import dunnage as dn

rng = np.random.default_rng(0)


class Case(NamedTuple):
    """Selections, with NumPy's and MPI's best spelling of them."""

    selections: list
    numpy_pack: Any
    numpy_unpack: Any
    mpi_buffer: Any
    mpi_type: Any
    datarep: str = "native"


def view_case(view, base, mpi_type, datarep="native", dtype=None):
    dtype = np.dtype(dtype or view.dtype.newbyteorder(">" if datarep != "native" else "="))

    def numpy_pack(message):
        shaped = message.view(dtype).reshape(view.shape)
        return lambda: np.copyto(shaped, view)

    def numpy_unpack(message):
        shaped = message.view(dtype).reshape(view.shape)
        return lambda: np.copyto(view, shaped)

    return Case([view], numpy_pack, numpy_unpack, base, mpi_type, datarep)


def box(edge, sizes, datarep="native"):
    base = rng.random((edge,) * 3)
    mpi_type = MPI.DOUBLE.Create_subarray(base.shape, sizes, (0, 0, 0))
    return view_case(base[tuple(map(slice, sizes))], base, mpi_type, datarep)


def transposed(rows, columns):
    base = rng.random((rows, columns))
    column = MPI.DOUBLE.Create_vector(rows, 1, columns)
    return view_case(base.T, base, column.Create_hvector(columns, 1, 8))


def gather(fields, row_shape):
    index = np.sort(rng.choice(200_000, 20_000, replace=False))
    base = rng.random((fields, 200_000, *row_shape))
    width = int(np.prod(row_shape))
    # As opaque items, rows scatter much faster in NumPy.
    items = base.reshape(fields, 200_000, width).view(f"V{8 * width}" if row_shape else "f8")[
        ..., 0
    ]

    def numpy_pack(message):
        pairs = list(zip(base, message.view("f8").reshape(fields, -1, *row_shape), strict=True))
        return lambda: [field.take(index, 0, part, "clip") for field, part in pairs]

    def numpy_unpack(message):
        pairs = list(zip(items, message.view(items.dtype).reshape(fields, -1), strict=True))
        return lambda: [field.__setitem__(index, part) for field, part in pairs]

    one = MPI.DOUBLE.Create_indexed_block(width, (index * width).tolist())
    mpi_type = one.Create_hvector(fields, 1, base.strides[0])
    return Case([dn.take(field, index) for field in base], numpy_pack, numpy_unpack, base, mpi_type)


def records():
    fields = [("id", "i4"), ("x", "f8", 3), ("flag", "u1")]
    base = rng.integers(0, 256, 50_000 * 40, np.uint8)
    one = MPI.Datatype.Create_struct([1, 3, 1], [0, 8, 32], [MPI.INT, MPI.DOUBLE, MPI.UINT8_T])
    mpi_type = one.Create_resized(0, 40).Create_contiguous(50_000)
    return view_case(base.view(np.dtype(fields, align=True)), base, mpi_type, dtype=fields)


def swapped():
    base = rng.random(1 << 17)
    return view_case(base, base, MPI.DOUBLE.Create_contiguous(base.size), "external32")


CASES = {
    "thin face": lambda: box(132, (128, 128, 2)),
    "wide face": lambda: box(132, (128, 2, 128)),
    "interior": lambda: box(260, (256, 256, 256)),
    "transpose": lambda: transposed(2048, 2048),
    "AoS to SoA": lambda: transposed(100_000, 3),
    "gather": lambda: gather(5, ()),
    "gather rows": lambda: gather(1, (3,)),
    "records": records,
    "external32": swapped,
    "external32 face": lambda: box(132, (128, 128, 2), "external32"),
}


def contenders(case):
    """Each library's pack and unpack, once all have been seen to move the same bytes."""
    plan = dn.Plan(*case.selections, datarep=case.datarep)
    message, spare = np.empty(plan.nbytes, np.uint8), rng.integers(0, 256, plan.nbytes, np.uint8)
    mpi_type, comm = case.mpi_type.Commit(), MPI.COMM_SELF
    # mpi4py works the count out from the buffer's size, so it gets exactly one extent.
    memory = case.mpi_buffer.reshape(-1).view(np.uint8)[: mpi_type.extent]
    if case.datarep == "native":
        mpi = (
            lambda: mpi_type.Pack(memory, message, 0, comm),
            lambda: mpi_type.Unpack(message, 0, memory, comm),
        )
    else:
        mpi = (
            lambda: mpi_type.Pack_external("external32", memory, message, 0),
            lambda: mpi_type.Unpack_external("external32", message, 0, memory),
        )
    packs = {
        "Dunnage": lambda: plan.pack(message),
        "NumPy": case.numpy_pack(message),
        "MPI": mpi[0],
    }
    unpacks = {
        "Dunnage": lambda: plan.unpack(message),
        "NumPy": case.numpy_unpack(message),
        "MPI": mpi[1],
    }
    for writer, unpack in unpacks.items():
        message[:] = wanted = rng.random(plan.nbytes // 8 + 1).view(np.uint8)[: plan.nbytes]
        unpack()
        for reader, pack in packs.items():
            message[:] = 0
            pack()
            assert np.array_equal(message, wanted), f"{reader} misreads what {writer} wrote"
    packs["memcpy"] = lambda: np.copyto(message, spare)
    unpacks["memcpy"] = lambda: np.copyto(spare, message)
    return packs, unpacks


def main(wanted):
    dn.set_num_threads(1)
    print(f"{processor()}; NumPy {np.__version__}; {mpi_library()}; one thread; microseconds")
    header("case", "direction", "Dunnage", "NumPy", "MPI", "memcpy", "fastest peer / Dunnage")
    ratios = {"pack": [], "unpack": []}
    for name, make in CASES.items():
        if not wanted or any(part in name for part in wanted):
            for direction, functions in zip(ratios, contenders(make()), strict=True):
                times = medians(functions)
                ratios[direction].append(min(times["NumPy"], times["MPI"]) / times["Dunnage"])
                row(name, direction, *times.values(), ratios[direction][-1])
    for direction, values in ratios.items():
        row("geometric mean", direction, *[None] * 4, statistics.geometric_mean(values))


if __name__ == "__main__":
    main(sys.argv[1:])
