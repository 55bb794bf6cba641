import json
import os
from pathlib import Path

import numpy as np
import pytest
from gravitation import close, mixed_bodies, reference_gravity, reference_run

import dunnage as dn
from dunnage.nbody import Bodies, Simulation, gravity, plummer, read

SHARED = Path(__file__).parents[3] / "shared"
VECTORS = Path(os.environ.get("DUNNAGE_TEST_VECTORS", SHARED / "vectors"), "bodies.json")
FILES = Path(os.environ.get("DUNNAGE_TEST_BODIES", SHARED / "data/bodies"))


@pytest.mark.parametrize("name", ["pl1k", "input1k", "iau25.data"])
def test_the_reference_run(device, name):
    if not (VECTORS.exists() and (FILES / name).exists()):
        pytest.skip("needs bodies.json and its files")
    expected, bodies = json.loads(VECTORS.read_text())[name], read(FILES / name)
    assert (len(bodies), bodies.mass.sum()) == (
        expected["n"],
        pytest.approx(expected["total_mass"]),
    )
    for eps in (0, 0.02):
        start = expected[f"eps{eps}"]
        acceleration, potential = gravity(dn.asarray(bodies.position, device), bodies.mass, eps)
        close(acceleration[0], start["acc_first"], 1e-13)
        close(acceleration[-1], start["acc_last"], 1e-13)
        close(potential[0], start["pot_first"], 1e-13)
        simulation = Simulation(bodies, eps, devices=[device])
        close(simulation.energy(), (start["ke"], start["pe"]), 1e-13)
    np.testing.assert_allclose(simulation.centre_of_mass(), expected["com"], atol=1e-15)
    for step in (10, 90, 99):
        simulation.step(step - simulation.steps)
        state = expected[f"step{step}"]
        close(simulation.energy(), (state["ke"], state["pe"]), 1e-11)
        close(simulation.bodies.position[0], state["pos_first"], 1e-10)
        close(simulation.bodies.velocity[0], state["vel_first"], 1e-10)


@pytest.mark.parametrize("ni", [None, 40])
@pytest.mark.parametrize("devices", ["{}", "cpu,{}=2,sim:1=0,pinned"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 1e-6)])
def test_steps_agree_with_long_double(device, devices, ni, dtype, tolerance):
    bodies = mixed_bodies(131)
    with Simulation(bodies, ni=ni, devices=devices.format(device), dtype=dtype) as simulation:
        simulation.step(5)
        position, velocity, energies = reference_run(bodies, 5, ni)
        close(simulation.bodies.position, position, tolerance)
        close(simulation.bodies.velocity, velocity, tolerance)
        close(simulation.energy(), energies, tolerance)
        close(simulation.momentum(), bodies.mass @ velocity, 100 * tolerance)
        close(
            simulation.centre_of_mass(), bodies.mass @ position / bodies.mass.sum(), 100 * tolerance
        )
        assert simulation.bodies.time == 0.05


def test_a_kepler_orbit_converges_at_second_order(device):
    # An eccentricity of 0.5, from the far end; the period is 2 pi.
    start = np.array([[0, 0, 0], [1.5, 0, 0]])
    bodies = Bodies(np.array([1, 0]), start, np.array([[0, 0, 0], [0, 3**-0.5, 0]]))
    errors = []
    for steps in (200, 400, 800):
        simulation = Simulation(bodies, 0, 2 * np.pi / steps, devices=device)
        simulation.step(steps)
        errors.append(np.linalg.norm(simulation.bodies.position - start))
    assert np.divide(errors[:2], errors[1:]) == pytest.approx(4, rel=0.02)


def test_no_bodies_and_one(device):
    for n in (0, 1):
        simulation = Simulation(
            Bodies(np.ones(n), np.zeros((n, 3)), np.ones((n, 3))), 0, devices=device
        )
        simulation.step(50)
        close(simulation.bodies.position, np.full((n, 3), 0.5), 1e-14)
        assert simulation.energy() == (1.5 * n, 0)


def test_a_galaxy_in_cgs_units_runs_in_float32(device):
    length, mass, g = 3e22, 2e45, 6.674e-8
    speed, bodies = (g * mass / length) ** 0.5, plummer(60)
    scaled = Bodies(bodies.mass * mass, bodies.position * length, bodies.velocity * speed)
    simulation = Simulation(
        scaled, 0.02 * length, 0.01 * length / speed, g, devices=device, dtype="f4"
    )
    simulation.step(5)
    position, _, energies = reference_run(bodies, 5)
    close(simulation.bodies.position / length, position, 1e-6)
    close(np.divide(simulation.energy(), mass * speed**2), energies, 1e-6)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_restart_goes_on_bit_for_bit(device, dtype, tmp_path):
    bodies, devices = mixed_bodies(300), [device, "cpu"]
    bodies.velocity[0], bodies.time = 5000, 0.3
    whole, first = (Simulation(bodies, ni=250, devices=devices, dtype=dtype) for _ in range(2))
    whole.step(9)
    first.step(4)
    first.notes["mine"] = [1, 2]
    first.save(tmp_path / "c")
    second = Simulation.load(tmp_path / "c", devices)
    second.step(5)
    np.testing.assert_equal(vars(second.bodies), vars(whole.bodies))
    assert (second.energy(), second.steps, second.notes["mine"].tolist()) == (
        whole.energy(),
        9,
        [1, 2],
    )
    np.testing.assert_equal(vars(read(tmp_path / "c")), vars(first.bodies))


@pytest.mark.parametrize("devices", ["{}", "{},cpu"])
def test_a_collision_is_named_and_leaves_the_step_before(device, devices):
    x = np.array([[9.0, 9, 9], [-5, 0, 0], [5, 0, 0]])
    bodies = Bodies(np.array([0, 1e-30, 1e-30]), x, x * [[0], [-0.2], [-0.2]])
    simulation = Simulation(bodies, 0, 1, devices=devices.format(device))
    with pytest.raises(ValueError, match=r"body 1 and body 2 are both at .* at step 5"):
        simulation.step(20)
    assert (simulation.steps, simulation.bodies.position[:, 0].tolist()) == (4, [9, -1, 1])
    with pytest.raises(ValueError, match="body 0 and body 1"):
        Simulation(Bodies(np.ones(2), np.ones((2, 3)), np.ones((2, 3))), 0, devices=device)


def test_the_units_follow_bodies_that_spread_out(device):
    bodies = Bodies(np.array([2e30, 1]), np.zeros((2, 3)), np.array([[0, 0, 0], [1e5, 0, 0]]))
    simulation = Simulation(bodies, dt=1e5, G=6.674e-11, devices=device, dtype="f4")
    simulation.step(5)
    bodies.mass *= 6.674e-11
    close(simulation.bodies.velocity, reference_run(bodies, 5, dt=1e5)[1], 1e-5)


@pytest.mark.parametrize("ni", [0, 7])
def test_the_energy_with_and_without_coasting_bodies(ni):
    bodies = mixed_bodies(40)
    simulation = Simulation(bodies, ni=ni, devices="cpu,cpu,cpu")
    close(simulation.energy(), reference_run(bodies, 0)[2], 1e-13)
    depths = reference_gravity(bodies.position, bodies.mass, 0.02)[1]
    expected = bodies.mass[:ni] @ np.column_stack([(bodies.velocity**2).sum(1), depths])[:ni] / 2
    close(simulation.energy(coasting=False), expected, 1e-13)


@pytest.mark.parametrize("integrator", ["leapfrog", "hermite"])
def test_ctrl_c_within_a_step_leaves_a_whole_one(integrator, monkeypatch):
    def interrupt(processor):
        raise KeyboardInterrupt

    simulation, other = (Simulation(plummer(40), integrator=integrator) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr("dunnage.kernel.Processor.wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            simulation.step(3)
    for each in (simulation, other):
        each.step(3)
    np.testing.assert_equal(vars(simulation.bodies), vars(other.bodies))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda b: Simulation(b.position), TypeError, "must have a mass"),
        (lambda b: Simulation(Bodies(-b.mass, b.position, b.velocity)), ValueError, "negative"),
        (lambda b: Simulation(Bodies(b.mass, b.position, b.velocity.T)), ValueError, r"\(n, 3\)"),
        (lambda b: Simulation(b, dt=np.nan), ValueError, "dt must be finite"),
        (lambda b: Simulation(b, dtype="f2"), ValueError, "float32 or float64"),
        (lambda b: Simulation(b, devices="gpu"), ValueError, "unknown device"),
        (lambda b: Simulation(b).step(-1), ValueError, "at least 0"),
        (lambda b: Simulation(b, G=1e60, dtype="f4").step(), OverflowError, "overflows float32"),
        (lambda b: Simulation.load(__file__), ValueError, "no .npz file"),
    ],
)
def test_bad_input_is_refused(call, error, cause):
    with pytest.raises(error, match=cause):
        call(plummer(5))
