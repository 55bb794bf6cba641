"""Files of other programs that could pass for ours, or that would give a puzzling error."""

import re
from pathlib import Path

_AS_TABLE = "and write the columns mass, x, y, z, vx, vy and vz as a table"

# How such a file starts, what it is, and how to convert it.
_FOREIGN = [
    (
        rb"\A\s*REBOUND Binary File",
        "a REBOUND archive; load it with rebound.Simulation(path), and write each particle's m, x, "
        "y, z, vx, vy and vz as a row of text",
    ),
    (
        rb"\A(?:\x92[\x09\x0b]|[\x09\x0b]\x92)",
        "one of NEMO's structured files; convert it with NEMO's stoa",
    ),
    (
        rb"^\s*set SnapShot\s*$",
        "NEMO's text listing of a snapshot; convert the snapshot itself with NEMO's stoa",
    ),
    (
        rb"\A\s*\(Particle[\r\n]",
        "in Starlab's format; convert it with Starlab's dumbp, and name its columns",
    ),
    (
        rb"\A(?:\0\x01\0\0|\0\0\x01\0|\x08\0\0\0HEAD|\0\0\0\x08HEAD)",
        "in one of Gadget's old binary formats; have Gadget write it with SnapFormat 3, as HDF5",
    ),
    (
        rb"^[ \t]*(?:\S+[ \t]+\S+[ \t]+xlo[ \t]+xhi|[0-9]+[ \t]+atom types"
        rb"|Atoms[ \t]*(?:#.*)?\r?\n\r?\n(?=\s*[0-9]+[ \t]+[0-9]+[ \t]))",
        f"a LAMMPS data file; load it with ASE or OVITO, {_AS_TABLE}",
    ),
    (
        rb"^ITEM: (?:TIMESTEP|NUMBER OF|ATOMS)",
        f"a LAMMPS dump; load it with ASE or OVITO, {_AS_TABLE}",
    ),
    (
        rb"\A\s*[0-9]+\s*\n[^\n]*\b(?:Lattice|Properties)=",
        f"an extended XYZ file; load it with ASE, {_AS_TABLE}",
    ),
    (
        rb"\A\s*[0-9]+[ \t\r]*\n[^\n]*\n[ \t]*[A-Z][a-z]?(?:[ \t]+[-+.0-9eE]+){3}"
        rb"(?:(?:[ \t]+[-+.0-9eE]+){3})?[ \t\r]*$",
        f"an XYZ file, which has no masses; load it with ASE, {_AS_TABLE}",
    ),
    (rb"\Aply\r?\nformat ", f"a PLY file; load it with meshio, {_AS_TABLE}"),
    (rb"\A# vtk DataFile", f"a VTK file; load it with meshio, {_AS_TABLE}"),
]


def refuse_foreign(path: Path, start: bytes) -> None:
    for pattern, advice in _FOREIGN:
        if re.search(pattern, start.removeprefix(b"\xef\xbb\xbf"), re.MULTILINE):
            raise ValueError(f"{path} is {advice}")
