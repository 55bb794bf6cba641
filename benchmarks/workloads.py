"""The DDTBench and TEMPI layouts, each spelled once for both Dunnage and MPI.

DDTBench is from Schneider, Gerstenberger and Hoefler, "Micro-Applications for Communication Data
Access Patterns and MPI Datatypes". The TEMPI layouts are from github.com/cwpearson/tempi.
A case is a list of parts: (bytes in an array, a datatype, its origin in that array).
"""

import numpy as np

from dunnage import types as t

rng = np.random.default_rng(0)


def nas_mg(axis):
    for a, b, c in [(34, 18, 18), (130, 66, 66), (258, 130, 130), (514, 258, 258)]:
        face, (i, j, k) = {
            "x": (t.hvector(c - 2, 1, 8 * a * b, t.vector(b - 2, 1, a, t.DOUBLE)), (a - 2, 1, 1)),
            "y": (t.vector(c - 2, a - 2, a * b, t.DOUBLE), (1, b - 2, 1)),
            "z": (t.vector(b - 2, a - 2, a, t.DOUBLE), (1, 1, 1)),
        }[axis]
        yield [(8 * a * b * c, face, 8 * (i + a * (j + b * k)))]


def nas_lu(axis):
    for n in (12, 33, 64, 102, 162, 408, 1020):
        size = 40 * (n + 2) ** 2
        if axis == "x":
            yield [(size, t.contiguous(5 * n, t.DOUBLE), 40 * (1 + (n + 2) * n))]
        else:
            yield [(size, t.vector(n, 1, n + 2, t.contiguous(5, t.DOUBLE)), 40 * (2 * n + 2))]


def milc():
    for x, y, z, time in [(16, 16, 16, 16), (8, 16, 16, 16), (8, 8, 8, 16), (8, 8, 8, 8)]:
        half = t.vector(time, x * y // 2, x * y * z // 2, t.contiguous(6, t.FLOAT))
        yield [(24 * x * y * z * time, t.hvector(2, 1, 12 * x * y * z * time, half), 0)]


WRF = {
    "y": [(32, 52, 23, 3, 5, 7), (27, 41, 19, 3, 4, 7), (24, 34, 16, 3, 4, 7)],
    "x": [(32, 52, 3, 44, 22, 4), (24, 34, 3, 26, 14, 4), (19, 24, 3, 16, 9, 4)],
}
WRF["y"] += [(22, 30, 14, 3, 4, 7), (19, 24, 11, 3, 4, 7)]


def wrf(axis, subarrays):
    for ni, nj, si, sj, i0, j0 in WRF[axis]:
        plane = 4 * ni * nj
        if subarrays:
            p = t.subarray([nj, ni], [sj, si], [j0, i0], t.FLOAT)
            q = t.subarray([nj, 65, ni], [sj, 65, si], [j0, 0, i0], t.FLOAT)
            r = t.subarray([2, nj, 65, ni], [1, sj, 65, si], [1, j0, 0, i0], t.FLOAT)
            origins = (0, 0, 0)
        else:
            p = t.vector(sj, si, ni, t.FLOAT)
            q = t.hvector(sj, 1, 4 * 65 * ni, t.vector(65, si, ni, t.FLOAT))
            r = t.hvector(1, 1, 65 * plane, q)
            corner = 4 * (i0 + 65 * ni * j0)
            origins = (4 * (i0 + ni * j0), corner, corner + 65 * plane)
        fields = list(zip((plane, 65 * plane, 130 * plane), (p, q, r), origins, strict=True))
        yield fields[:1] * 4 + fields[1:2] * 3 + fields[2:] * 2


def lammps(scalars, sizes, receiving):
    for k, n in sizes:
        ids = rng.permutation(n)[:k]
        yield [
            (8 * width * (n + k), t.contiguous(width * k, t.DOUBLE), 8 * width * n)
            if receiving
            else (8 * width * (n + k), t.indexed_block(width, width * ids, t.DOUBLE), 0)
            for width in [3] + [1] * scalars
        ]


def specfem(width, sizes):
    for arrays in sizes:
        yield [
            (4 * width * n, t.indexed_block(width, width * rng.permutation(n)[:k], t.FLOAT), 0)
            for k, n in arrays
        ]


def specfem_mt():
    for n in (7600, 6400, 5600, 6200):
        yield [(24 * n, t.vector(n, 1, 2, t.contiguous(3, t.FLOAT)), 0)]


def fft(receiving):
    z = t.contiguous(2, t.DOUBLE)
    for n in (256, 512, 768, 1024, 1536):
        m = n // 2
        send = t.resized(t.vector(m, m, n, z), 0, 16 * m)
        receive = t.contiguous(m, t.resized(t.vector(m, 1, n, z), 0, 16))
        yield [(16 * n * m, receive if receiving else send, 0)]


FULL = [(3062, 3534), (2243, 2597), (1662, 1907)]
ATOMIC = [(243, 4084), (145, 2157), (114, 1217)]
OUTER_CORE = [[(3225, 88881)], [(1897, 38585)], [(877, 12857)], [(493, 3697)]]
CRUST_MANTLE = [
    [(11797, 834917), (3009, 51153)],
    [(7125, 396849), (1729, 22477)],
    [(3801, 152001), (801, 7209)],
    [(1957, 39929), (245, 1225)],
]

DDTBENCH = {
    **{f"NAS_MG_{axis}": nas_mg(axis) for axis in "xyz"},
    **{f"NAS_LU_{axis}": nas_lu(axis) for axis in "xy"},
    "MILC_su3_zd": milc(),
    **{f"WRF_{axis}_{name}": wrf(axis, name == "sa") for axis in "xy" for name in ("vec", "sa")},
    "LAMMPS_full send": lammps(5, FULL, False),
    "LAMMPS_full receive": lammps(5, FULL, True),
    "LAMMPS_atomic send": lammps(3, ATOMIC, False),
    "LAMMPS_atomic receive": lammps(3, ATOMIC, True),
    "SPECFEM3D_oc": specfem(1, OUTER_CORE),
    "SPECFEM3D_cm": specfem(3, CRUST_MANTLE),
    "SPECFEM3D_mt": specfem_mt(),
    "FFT send": fft(False),
    "FFT receive": fft(True),
}


def tempi_halo(sides):
    """The 26 regions of eight quantities, given each side's length and start along an axis."""
    pitch = 4608
    regions = [
        t.subarray([z + nz, 518, pitch], [nz, ny, 8 * nx], [z, y, 8 * x], t.BYTE)
        for nz, z in sides
        for ny, y in sides
        for nx, x in sides
        if (nx, ny, nz) != (512, 512, 512)
    ]
    yield [(518 * 518 * pitch, t.struct([1] * 26, [0] * 26, regions), 0)] * 8


def tempi_rows(block):
    for total in (1 << 10, 1 << 20, 4 << 20):
        rows = t.vector(total // block, block, 512, t.BYTE)
        for count in (1, 2):
            yield [(count * rows.extent, t.contiguous(count, rows), 0)]


def tempi_boxes(boxes):
    for x, y, z in boxes:
        yield [(1 << 30, t.subarray([1024] * 3, [z, y, x], [0, 0, 0], t.BYTE), 0)]


POWERS = [1 << n for n in range(11)]
# The regions that a halo sends overlap at its edges, so they cannot be unpacked into.
ONLY_SENT = {"3-D halo, send"}
TEMPI = {
    "3-D halo, send": tempi_halo([(3, 3), (512, 3), (3, 512)]),
    "3-D halo, receive": tempi_halo([(3, 0), (512, 3), (3, 515)]),
    **{f"2-D, {b}-byte rows": tempi_rows(b) for b in (1, 2, 4, 8, 32, 64, 128, 256, 512)},
    "3-D boxes of 1 MiB": tempi_boxes((x, 1024, 1024 // x) for x in POWERS),
    "3-D planes": tempi_boxes((x, 1024, 1) for x in POWERS[:-1]),
    "3-D halos": tempi_boxes([(12, 512, 512), (512, 3, 512), (512, 512, 3)]),
}
