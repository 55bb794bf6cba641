import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from gravitation import close, reference_run

import dunnage as dn
from dunnage.cli import main
from dunnage.nbody import Simulation, plummer, read, write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("b.csv", plummer(30))


def status_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["nbody", *map(str, arguments)])
    return stop.value.code


def test_the_default_run_reports_every_tenth_step(capsys, device):
    assert status_of("b.csv", "--json", "--devices", device) == 0
    reports = json.loads(capsys.readouterr().out)["reports"]
    assert [report["step"] for report in reports] == [*range(0, 99, 10), 99]
    start, end = (reference_run(plummer(30), steps)[2] for steps in (0, 99))
    close([reports[-1]["kinetic"], reports[-1]["potential"]], end, 1e-10)
    close(reports[-1]["energy_change"], sum(end) / -sum(start) + 1, 1e-5)
    assert status_of("--plummer", 30) == 0
    last = capsys.readouterr().out.splitlines()[-1].split()
    close(list(map(float, last[:3])), [99, 0.99, sum(end)], 1e-10)


def test_a_ruined_energy_is_named_once_and_hermite_cures_it(capsys):
    Path("burrau").write_text("1 3 0 0 0 0 3\n-2 -1 0 0 0 0 4\n1 -1 0 0 0 0 5\n")
    options = ["burrau", "--columns", "x y z vx vy vz m", "--eps", 0, "--json", "--steps", 1000]
    assert status_of(*options) == 0
    (warning,) = capsys.readouterr().err.splitlines()
    assert all(word in warning for word in ("energy", "--integrator hermite", "--dt", "--eps"))
    assert status_of(*options, "--integrator", "hermite", "--eta", 1e-3, "--checkpoint", "c") == 0
    assert not capsys.readouterr().err
    assert status_of("--restart", "c", "--steps", 1500, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["integrator"], summary["eta"], summary["steps"]) == ("hermite", 1e-3, 1500)
    assert abs(summary["reports"][-1]["energy_change"]) < 1e-6
    for wrong in (
        ["burrau", "--eta", 0.1],
        ["--restart", "c", "--steps", 2000, "--integrator", "leapfrog"],
    ):
        assert status_of(*wrong) == 1


def test_snapshots_a_picture_and_a_stream_show_the_same_run():
    pytest.importorskip("matplotlib")
    with dn.udp.Receiver() as rx:
        options = ["--snapshots", "s", "--plot", "p.png", "--send", f"127.0.0.1:{rx.address[1]}"]
        assert status_of("b.csv", "--steps", 5, "--every", 4, "--ni", 9, "-o", "end", *options) == 0
        frames = [rx.receive(10) for _ in range(3)]
    assert sorted(os.listdir("s")) == ["step-000000.npz", "step-000004.npz", "step-000005.npz"]
    assert status_of("b.csv", "--snapshots", "s") == 1
    close(frames[1], reference_run(plummer(30), 4, 9)[0], 1e-13)
    assert (
        frames[2].tolist()
        == read("s/step-000005.npz").position.tolist()
        == read("end").position.tolist()
    )
    with open("p.png", "rb") as picture:
        assert picture.read(4) == b"\x89PNG"


def test_ctrl_c_writes_a_checkpoint_that_goes_on_bit_for_bit(monkeypatch, capsys):
    def step(self, count, original=Simulation.step):
        original(self, count)
        if self.steps == 20:
            signal.raise_signal(signal.SIGINT)

    options = ["--precision", "single", "--G", 2, "--devices", "cpu,sim:0", "--steps", 33, "--json"]
    assert status_of("b.csv", *options, "-o", "whole.npz") == 0
    whole = json.loads(capsys.readouterr().out)["reports"]
    write("checkpoint.npz", plummer(1))
    monkeypatch.setattr(Simulation, "step", step)
    assert status_of("b.csv", *options) == 130
    assert "dunnage nbody --restart checkpoint-2.npz --json\n" in capsys.readouterr().err
    assert status_of("--restart", "checkpoint-2.npz", "--G", 3) == 1
    assert status_of("--restart", "checkpoint-2.npz", "--json", "-o", "again.npz") == 0
    again = json.loads(capsys.readouterr().out)["reports"]
    np.testing.assert_equal(vars(read("again.npz")), vars(read("whole.npz")))
    assert [r["energy_change"] for r in again] == [r["energy_change"] for r in whole]
    assert len(read("checkpoint.npz")) == 1
    assert status_of("checkpoint-2.npz", "--steps", 0) == 0
    assert "G 2.0, ni 30, dtype float32) do not carry over" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "one of a FILE"),
        (["missing"], "missing: No such file"),
        (["b.csv", "--format", "stoa"], "b.csv, line 2"),
        (["b.csv", "--precision", "half"], "--precision"),
        (["b.csv", "--ni", 31], "only 30 bodies"),
        (["b.csv", "-o", "no/end"], "no/end: No such file"),
        (["b.csv", "-o", "a.npz", "--checkpoint", "a.npz"], "a file of their own"),
        (["b.csv", "--send", "nowhere"], "cannot read the address"),
        (["--plummer", 10**12], "at most"),
    ],
)
def test_a_mistake_gets_one_line_before_the_run(capsys, arguments, cause):
    assert status_of(*arguments) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n"), cause in output.err) == ("", 1, True)


def test_a_file_with_no_bodies_is_refused(capsys):
    Path("none.csv").write_text("m,x,y,z,vx,vy,vz\n")
    assert status_of("none.csv") == 1
    assert "holds no bodies" in capsys.readouterr().err
