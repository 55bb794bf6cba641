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
    assert public.functions_page() == public.FUNCTIONS_PAGE.read_text()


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


def test_pickles_and_tracebacks_name_public_modules_alone():
    for module in public.MODULES:
        for thing in map(vars(module).get, module.__all__):
            if callable(thing):
                assert thing.__module__ == module.__name__, thing
                assert pickle.loads(pickle.dumps(thing)) is thing
    near = dn.nbody.pairwise(max).within(1.0, box=[3.0], skin=0.5)
    assert b"pairs" not in pickle.dumps(near)
    assert pickle.loads(pickle.dumps(near))._reach == near._reach


def test_stored_datatypes():
    column = dn.types.vector(4, 1, 6, dn.types.DOUBLE)
    particle = dn.types.resized(dn.types.struct([1, 3], [0, 8], [dn.types.INT, column]), 0, 999)
    listed = dn.types.indexed([2, 1], [5, 0], dn.types.FLOAT)
    stored = pickle.loads((SAMPLES / "datatypes.pickle").read_bytes())
    assert stored == [dn.types.DOUBLE, column, particle, listed]


@pytest.mark.parametrize("name", ["all-pairs", "within"])
def test_a_stored_graph_of_a_pair_sum_and_its_gradient(name):
    torch = pytest.importorskip("torch")
    pytest.importorskip("dunnage.torch")
    x = torch.linspace(0, 2.75, 12, dtype=torch.float64).reshape(4, 3).sin().requires_grad_()
    mass = torch.tensor([1.0, 2, 3, 4], dtype=torch.float64)
    found = torch.export.load(SAMPLES / f"{name}.pt2").module()(x, mass)
    r2 = (x[None] - x[:, None]).square().sum(2) + 0.01
    terms = mass * (r2.rsqrt() + r2**0.3 + 2 ** mass[:, None] * r2.sin()) * (1 - torch.eye(4))
    wanted = (terms * (r2 < 1.01 if name == "within" else 1)).sum(1)
    assert torch.allclose(found, wanted, rtol=1e-13)
    assert torch.allclose(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, wanted)))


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
