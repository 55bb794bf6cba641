"""The examples that are plain NumPy give NumPy's answers, and those of the equations."""

import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def answer(large, capsys, monkeypatch):
    def run(line, module="dunnage.numpy"):
        name, *arguments = line.split()
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        source = (EXAMPLES / name).read_text().replace("dunnage.numpy", module)
        exec(compile(source, name, "exec"), {"__name__": "__main__"})
        return list(map(float, capsys.readouterr().out.split("answer:")[1].split()))

    return run


def test_the_shear_layer_keeps_its_mass_and_restarts(answer, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    line = (
        f"shear_layer.py --size 24 --steps 6 --every 4 --snapshots {tmp_path} --picture {tmp_path}/"
    )
    expected = answer(f"{line}plain.png", "numpy")
    assert answer(f"{line}ours.png") == pytest.approx(expected, rel=1e-12)
    assert expected[1] == pytest.approx(1.5, rel=1e-14)
    pictures = [image.imread(tmp_path / f"{name}.png") for name in ("plain", "ours")]
    np.testing.assert_allclose(*pictures, atol=0.02)
    restarted = answer(f"shear_layer.py --restart {tmp_path}/step-000004 --steps 2")
    assert restarted == pytest.approx(expected, rel=1e-12)


def test_multigrid_needs_few_cycles_and_is_of_second_order(answer):
    cycles, error = answer("multigrid.py --levels 6")
    assert [cycles, error] == pytest.approx(answer("multigrid.py --levels 6", "numpy"), rel=1e-8)
    assert cycles < 15
    # The five-point stencil's leading error, for these two wave numbers.
    assert error == pytest.approx(17 * np.pi**2 / 60, rel=0.01)


def test_vortices_keep_their_energy_without_viscosity(answer):
    line = "vortices.py --size 48 --steps 6 --viscosity 0"
    result = answer(line)
    assert result == pytest.approx(answer(line, "numpy"), rel=1e-11)
    assert result[0] == pytest.approx(1, rel=1e-3)
