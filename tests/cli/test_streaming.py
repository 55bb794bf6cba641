import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from dunnage.cli import main
from dunnage.cli.options import parse_rate
from dunnage.udp import Receiver, Sender


@contextmanager
def receiving(folder, *options):
    command = [sys.executable, "-m", "dunnage", "receive", "0", "-o", folder, *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process, process.stderr.readline().split()[-1]
        finally:
            process.kill()


def status_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def test_files_arrive_beside_those_of_an_earlier_run(tmp_path):
    x, out = np.arange(60, dtype=">i2").reshape(6, 10), tmp_path / "out"
    np.save(tmp_path / "x.npy", x)
    out.mkdir()
    (out / "frame-000004.npy").write_text("old")
    (tmp_path / "unix").write_bytes(b"secret\n")
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    with receiving(out, "--key-file", tmp_path / "unix") as (process, address):
        assert address.startswith("127.0.0.1:")
        (out / "frame-000005.npy").write_text("another receiver's")
        options = ["--select", ":, 2:4", "--key-file", tmp_path / "windows", "--rate", "1Gbit"]
        assert status_of("send", *[tmp_path / "x.npy"] * 2, address, *options) == 0
        assert "frame 1" in process.stdout.readline() + process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
        assert "2 frame(s) written, 0 repaired and 0 lost" in process.stderr.read()
    assert (out / "frame-000004.npy").read_text() == "old"
    for name in ("frame-000006.npy", "frame-000007.npy"):
        np.testing.assert_array_equal(np.load(out / name), x[:, 2:4], strict=True)


def test_mistakes_get_one_line(tmp_path, capsys):
    for arguments, cause in [
        (["send", "x.npy"], "and then HOST:PORT"),
        (["send", "x.npy", "y.npy"], "cannot read the address"),
        (["send", "x.npy", "127.0.0.1:9"], "x.npy: No such file"),
        (["receive", "0", "-o", tmp_path, "--count", 1, "--timeout", 0], "only 0 of 1"),
    ]:
        assert status_of(*arguments) == 1
        assert cause in capsys.readouterr().err.splitlines()[-1]


def test_rates():
    rates = ["5e7", "50MB", "50 MB/s", "400Mbit", "0.4Gbps", "50000k"]
    assert {parse_rate(text) for text in rates} == {50e6}
    assert parse_rate("1MiB") == 2**20
    with pytest.raises(ValueError, match="--rate"):
        parse_rate("50Mb")


def test_names_and_meta_are_written_and_no_name_is_a_path(tmp_path):
    names = {
        "u": "u",
        "../a": "..%2Fa",
        "a\0\ud800": "a%00%ED%A0%80",
        "u.npy": "u%2Enpy",
        "é 1": "é 1",
    }
    with receiving(tmp_path, "--count", "2") as (process, address), Sender(address) as tx:
        tx.send({name: np.arange(n) for n, name in enumerate(names)}, meta=["\x1b", None])
        assert "\x1b" not in process.stdout.readline()
        options = ["--steps", 0, "--send", address, "--loss", "auto"]
        assert status_of("nbody", "--plummer", 5, *options) == 0
        assert process.wait(30) == 0
    with np.load(tmp_path / "frame-000000.npz") as arrays:
        assert {name: len(arrays[name]) for name in arrays} == {
            name: n for n, name in enumerate(names.values())
        }
    metas = [json.loads((tmp_path / f"frame-00000{n}.json").read_text()) for n in range(2)]
    assert metas == [["\x1b", None], {"step": 0, "time": 0}]
    assert np.load(tmp_path / "frame-000001.npy").shape == (5, 3)


def test_video_that_falls_behind_says_so(tmp_path, capsys):
    np.save(tmp_path / "film.npy", np.zeros((3, 200, 200, 3), "u1"))
    with Receiver(raw=True) as rx:
        options = ["--video", "--fps", 500, "--rate", "5MB"]
        assert status_of("send", tmp_path / "film.npy", rx.address[1], *options) == 0
    assert "--rate of about 78MB" in capsys.readouterr().err


def test_video(tmp_path, capsys):
    film, out = np.random.default_rng(0).integers(0, 256, (3, 40, 60, 3), "u1"), tmp_path / "out"
    np.save(tmp_path / "film.npy", film)
    np.save(tmp_path / "bad.npy", film[0, :, :, 0])
    with receiving(out, "--video", "--count", "3") as (process, address):
        assert (
            status_of("send", tmp_path / "film.npy", tmp_path / "bad.npy", address, "--video") == 1
        )
        assert "bad.npy: a picture is" in capsys.readouterr().err
        assert status_of("send", tmp_path / "bad.npy", address, "--raw") == 0
        assert status_of("send", tmp_path / "film.npy", address, "--video", "--burst", 3) == 0
        assert process.wait(30) == 0
        assert "1 skipped" in process.stderr.read()
    assert np.array_equal([np.load(path) for path in sorted(out.iterdir())], film)
