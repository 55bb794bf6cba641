import struct
import sys

import numpy as np
import pytest

from dunnage.cli import main
from dunnage.nbody import read

ROWS = np.random.default_rng(0).random((9, 7)).astype("f4")


def rows_of(bodies):
    return np.column_stack([bodies.mass, bodies.position, bodies.velocity])


def tipsy(order=">", padding=4, counts=(2, 3, 4), claimed=None):
    claimed = claimed or counts
    data = struct.pack(f"{order}d5i", 2.5, sum(claimed), 3, *claimed) + bytes(padding)
    for rows, values in zip(np.split(ROWS, np.cumsum(counts)), (12, 9, 11), strict=False):
        data += (
            np.pad(rows, [(0, 0), (0, values - 7)], constant_values=9)
            .astype(f"{order}f4")
            .tobytes()
        )
    return data


@pytest.fixture
def reading(tmp_path):
    def read_bytes(data, *format, **options):
        (tmp_path / "bodies").write_bytes(data)
        return read(tmp_path / "bodies", *format, **options)

    return read_bytes


@pytest.mark.parametrize("counts", [(2, 3, 4), (0, 9, 0), (0, 0, 0)])
@pytest.mark.parametrize("padding", [4, 0])
@pytest.mark.parametrize("order", "><")
def test_tipsy(reading, order, padding, counts):
    for format in (None, "tipsy"):
        bodies = reading(tipsy(order, padding, counts), format)
        assert (rows_of(bodies).tolist(), bodies.time) == (ROWS[: sum(counts)].tolist(), 2.5)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tipsy()[:-9], "the 9 bodies of its TIPSY header take 412; it is cut off"),
        (tipsy()[:-4], "it is cut off"),
        (tipsy() + bytes(36), "not float32, or the count is wrong"),
        (tipsy(claimed=(0, 2**31 - 1, 0)), "2,147,483,647 bodies"),
        (tipsy().replace(b"\0\0\0\x09", b"\0\0\0\x08", 1), "not the sum"),
        (tipsy()[:32] + b"\xff" * 380, r"mass\[0\] is nan"),
        (b"REBOUND Binary File. Version: 4.4\0", "a REBOUND archive; load it"),
        (b"\x92\x09c\0History", "NEMO's structured files; convert"),
        (b"\x0b\x92c\0History", "NEMO's"),
        (b"\n(Particle\n  N = 3\n", "Starlab's format; convert"),
        (b"\0\1\0\0" + bytes(260), "Gadget's old binary"),
    ],
)
def test_a_refusal_names_the_cause(reading, data, cause):
    with pytest.raises(ValueError, match=cause):
        reading(data)


@pytest.mark.parametrize("count", [2, 50])
@pytest.mark.parametrize("potential", [0, -1])
def test_tipsy_without_padding_is_told_from_a_padded_file_that_is_cut(reading, count, potential):
    rows = np.random.default_rng(0).random((count, 9)).astype(">f4")
    rows[:, 7], rows[:, 8], rows[0, 0] = 0.01, potential * rows[:, 8], 0
    header = struct.pack(">d5i", 0, count, 3, 0, count, 0)
    assert rows_of(reading(header + rows.tobytes())).tolist() == rows[:, :7].tolist()
    for padding in (b"\0\0\0\1", struct.pack(">f", 1.5), bytes(4)):
        with pytest.raises(ValueError, match="cut off"):
            reading(header + padding + rows.tobytes()[:-4])


def gadget(path, own, totals, files=1, **options):
    """`own` has the rows of each type. Type 1 has its mass in the table."""
    with pytest.importorskip("h5py").File(path, "w") as file:
        counts = [len(own.get(kind, ())) for kind in range(6)]
        file.create_group("Header").attrs.update(
            Time=[0.5],
            MassTable=[0, 0.25, 0, 0, 0, 0],
            NumPart_ThisFile=counts,
            NumPart_Total=totals,
            NumFilesPerSnapshot=files,
        )
        for kind, rows in own.items():
            parts = {"Coordinates": rows[:, 1:4], "Velocities": rows[:, 4:], "Masses": rows[:, 0]}
            for name, values in list(parts.items())[: 3 - (kind == 1)]:
                file.create_dataset(f"PartType{kind}/{name}", data=values, **options)
    return path


TOTALS = [2, 3, 0, 0, 4, 0]
TYPES = {0: ROWS[:2], 1: ROWS[2:5], 4: ROWS[5:]}
WANTED = np.column_stack([np.where(np.isin(range(9), [2, 3, 4]), 0.25, ROWS[:, 0]), ROWS[:, 1:]])


def split(folder):
    parts = [{0: ROWS[:1], 4: ROWS[5:8]}, {}, {0: ROWS[1:2], 1: ROWS[2:5], 4: ROWS[8:]}]
    return [gadget(folder / f"snap_7.{n}.hdf5", own, TOTALS, 3) for n, own in enumerate(parts)]


@pytest.mark.parametrize(
    "lacking", ["Time", "MassTable", "NumPart_ThisFile", "NumPart_Total", "NumFilesPerSnapshot"]
)
def test_initial_conditions_with_a_short_header_and_their_own_masses(tmp_path, lacking):
    path = gadget(tmp_path / "start", TYPES, TOTALS)
    with pytest.importorskip("h5py").File(path, "r+") as file:
        header, file["PartType1/Masses"] = file["Header"].attrs, ROWS[2:5, 0]
        header["NumPart_ThisFile"] = header["NumPart_Total"] = np.array(TOTALS, float)
        del header[lacking]
    assert (rows_of(read(path)).tolist(), read(path).time) == (
        ROWS.tolist(),
        0.5 * (lacking != "Time"),
    )


@pytest.mark.parametrize(
    ("group", "attributes", "comoving"),
    [
        ("Header", {"Redshift": 1.0}, True),
        ("Header", {"Redshift": 0.0, "Omega0": 0.3, "BoxSize": 9.0}, False),
        ("Cosmology", {"Cosmological run": [1]}, True),
        ("Parameters", {"ComovingIntegrationOn": 0}, False),
    ],
)
def test_the_command_runs_no_cosmological_snapshot(tmp_path, capsys, group, attributes, comoving):
    path = gadget(tmp_path / "snap", TYPES, TOTALS)
    with pytest.importorskip("h5py").File(path, "r+") as file:
        file.require_group(group).attrs.update(attributes)
    assert rows_of(read(path)).tolist() == WANTED.tolist()
    with pytest.raises(SystemExit) as stop:
        main(["nbody", str(path), "--steps", "1"])
    assert (stop.value.code, "scale factor" in capsys.readouterr().err) == (comoving, comoving)


def test_gadget_in_one_file_and_in_several(tmp_path):
    whole = gadget(tmp_path / "whole", TYPES, TOTALS, compression="gzip", dtype=">f8")
    for path in (whole, *split(tmp_path)):
        bodies = read(path)
        assert (rows_of(bodies).tolist(), bodies.time) == (WANTED.tolist(), 0.5)


def test_black_holes_tracers_and_bodies_that_the_header_leaves_out(tmp_path):
    gadget(path := tmp_path / "s.hdf5", {3: ROWS[:2], 5: ROWS[2:]}, [0, 0, 0, 2, 0, 7])
    with pytest.importorskip("h5py").File(path, "a") as file:
        file.move("PartType5/Masses", "PartType5/DynamicalMasses")
        file.move("PartType3/Coordinates", "PartType3/TracerID")
    assert rows_of(read(path)).tolist() == ROWS[2:].tolist()
    with pytest.importorskip("h5py").File(path, "a") as file:
        file.copy("PartType5", "PartType4")
    with pytest.raises(ValueError, match=r"PartType4/Coordinates.*shape \(0, 3\)"):
        read(path)


def test_a_snapshot_that_lacks_a_file_or_has_a_strangers(tmp_path):
    first, second, _ = split(tmp_path)
    gadget(second, {}, [9] * 6, 3)
    with pytest.raises(ValueError, match=r"snap_7\.1\.hdf5 is of another snapshot"):
        read(first)
    second.unlink()
    with pytest.raises(ValueError, match=r"one of 3 files, but snap_7\.1\.hdf5 is missing"):
        read(first)


def claim_too_much(file, **options):
    file["Header"].attrs["NumPart_ThisFile"] = [10**11] + [0] * 5
    del file["PartType0/Coordinates"]
    file.create_dataset("PartType0/Coordinates", (10**11, 3), "f4", **options)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.pop("PartType4/Masses"), "lacks PartType4/Masses"),
        (lambda file: file.pop("PartType1"), "lacks PartType1/Coordinates"),
        (lambda file: file.pop("Header"), "lacks the Header of Gadget's layout.*AMUSE"),
        (lambda file: file["Header"].attrs.update(Time="noon"), "no sound Time"),
        (lambda file: file["Header"].attrs.update(NumPart_Total=[3] * 6), "has 2 bodies of type 0"),
        (
            lambda file: file["Header"].attrs.update(NumPart_ThisFile=[10**15]),
            "calls for numbers of",
        ),
        (
            lambda file: file["Header"].attrs.update(NumFilesPerSnapshot=10**12),
            "1,000,000,000,000 files",
        ),
        (claim_too_much, "claims 100,000,000,000 bodies"),
        (lambda file: claim_too_much(file, chunks=(4, 3)), "holds only 0 bytes"),
    ],
)
def test_a_damaged_snapshot_is_refused(tmp_path, damage, cause):
    path = gadget(tmp_path / "snap.0.hdf5", TYPES, TOTALS)
    with pytest.importorskip("h5py").File(path, "r+") as file:
        damage(file)
    with pytest.raises(ValueError, match=cause):
        read(path)


def test_hdf5_that_is_cut_off_or_has_no_library(tmp_path, reading, monkeypatch):
    data = gadget(tmp_path / "snap", TYPES, TOTALS).read_bytes()
    with pytest.raises(ValueError, match="cut off or damaged"):
        reading(data[:-20])
    with pytest.raises(ValueError, match="columns are for a table"):
        reading(data, columns="m x y z vx vy vz")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="'hdf5' extra"):
        reading(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["tipsy", "gadget-hdf5"])
def test_fuzzed_files_give_sound_bodies_or_a_value_error(tmp_path, reading, format):
    whole = tipsy() if format == "tipsy" else gadget(tmp_path / "snap", TYPES, TOTALS).read_bytes()
    rng, refused = np.random.default_rng(0), 0
    used = np.flatnonzero(np.frombuffer(whole, "u1"))
    for turn in range(600):
        data = np.frombuffer(whole, "u1").copy()
        places = rng.choice(used[: rng.choice([12, len(used)])], 3) + rng.integers(-3, 1, 3)
        data[places] = rng.choice([0, 1, 127, 128, 255, rng.integers(256)], 3)
        try:
            bodies = reading(
                data[: rng.integers(len(data)) if turn % 9 == 0 else None].tobytes(),
                format if turn % 2 else None,
            )
        except ValueError as error:
            refused += str(tmp_path) in str(error)
            assert str(tmp_path) in str(error)  # noqa: PT017
        else:
            assert len(bodies) == 9
            assert np.isfinite(rows_of(bodies)).all()
    assert 100 < refused < 600
