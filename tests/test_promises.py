"""What users rely on from release to release. The files in samples/ must never be made anew."""

import json
import pickle
from pathlib import Path

import numpy as np
import public
import pytest
from arrays import expected_message
from gravitation import BURRAU, close, reference_run
from relay import packets_of, play

import dunnage as dn
from dunnage.cli import main

SAMPLES = Path(__file__).parent / "samples"
RECORDS = np.array(
    [(1, (0.5, -2.0), True), (-7, (1e300, 3.25), False)],
    np.dtype([("id", "i4"), ("x", "f8", 2), ("flag", "?")], align=True),
)


def test_the_public_names_and_signatures_are_those_of_the_reference():
    assert public.page() == public.PAGE.read_text()


@pytest.mark.parametrize("datarep", ["native", "external32"])
def test_a_stored_message(datarep):
    stored, back = (SAMPLES / f"message.{datarep}").read_bytes(), np.zeros_like(RECORDS)
    dn.unpack(stored, back, datarep=datarep)
    assert np.array_equal(back, RECORDS)
    assert (
        dn.pack(RECORDS, datarep=datarep).tobytes()
        == stored
        == expected_message(RECORDS, datarep=datarep)
    )


def stored_packets(name):
    data, packets = (SAMPLES / f"{name}.packets").read_bytes(), []
    while data:
        end = 2 + int.from_bytes(data[:2])
        packets, data = [*packets, data[2:end]], data[end:]
    return packets


@pytest.mark.parametrize(
    ("name", "options"),
    [("frame", {}), ("signed-frame", {"key": b"a sample key"}), ("raw-frame", {"raw": True})],
)
def test_a_stored_frame_is_repaired_and_a_large_new_one_is_laid_out_alike(name, options):
    packets = stored_packets(name)
    with dn.udp.Receiver(**options) as rx:
        play(rx, packets[1:])
        array = rx.receive(5)
    assert expected_message(array) == expected_message(RECORDS)
    assert array.dtype == ("u1" if "raw" in options else RECORDS.dtype)
    new = packets_of(np.zeros(64_000, "u1"), **options)[0][0]
    assert new[12:20] == packets[0][12:20]
    assert "raw" in options or new[48:53] == packets[0][48:53] == b"DNFR\1"


def test_a_stored_frame_of_version_2():
    with dn.udp.Receiver(key=b"a sample key") as rx:
        play(rx, stored_packets("frame-2")[1:])
        frame = rx.receive_frame(5)
    assert (list(frame.array), frame.meta, rx.stats.repaired) == (["records", "u"], {"step": 7}, 1)
    assert expected_message(frame.array["records"]) == expected_message(RECORDS)
    assert frame.array["u"].tolist() == list(range(500))


def test_the_released_homes_of_public_names():
    for module, name in [
        ("pairs", "pairwise"),
        ("pairs", "PairFunction"),
        ("reading", "read"),
        ("writing", "write"),
    ]:
        assert pickle.loads(f"cdunnage.nbody.{module}\n{name}\n.".encode()) is getattr(
            dn.nbody, name
        )


def test_a_stored_checkpoint_goes_on(tmp_path, capsys):
    start = dn.nbody.Bodies(2 * np.array([1, 0.5, 0]), np.eye(3), np.eye(3)[::-1] / 4)
    options = ["--steps", "5", "--json", "-o", str(tmp_path / "end.npz")]
    with pytest.raises(SystemExit) as stop:
        main(["nbody", "--restart", str(SAMPLES / "checkpoint.npz"), *options])
    reports, end = (
        json.loads(capsys.readouterr().out)["reports"],
        dn.nbody.read(tmp_path / "end.npz"),
    )
    assert (stop.value.code, [report["step"] for report in reports], end.time) == (
        0,
        [0, 3, 5],
        1.75,
    )
    close(end.position, reference_run(start, 5, 2, 0.125, 0.25)[0], 1e-14)


def test_a_stored_checkpoint_of_version_2_goes_on():
    eps = np.array([0, 0.1, 0.2])
    stored = dn.nbody.Simulation.load(SAMPLES / "checkpoint-2.npz")
    fresh = dn.nbody.Simulation(BURRAU, eps, 0.25, integrator="hermite", eta=0.02)
    assert (stored.steps, stored.integrator, stored.eta, *stored.eps) == (4, "hermite", 0.02, *eps)
    stored.step(2)
    fresh.step(6)
    close(stored.bodies.position, fresh.bodies.position, 1e-12)


def test_a_stored_array_of_a_type_that_numpy_lacks():
    array = dn.ShardedArray.load(SAMPLES / "bfloat16.npy").gather()
    assert (dn.memory.dtype_name(array.dtype), array.view("u2").tolist()) == (
        "bfloat16",
        [*range(6)],
    )
