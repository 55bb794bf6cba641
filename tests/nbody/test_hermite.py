import _thread
import threading

import numpy as np
import pytest
from gravitation import BURRAU, close, mixed_bodies, reference_gravity, reference_run

import dunnage as dn
from dunnage.nbody import Bodies, Simulation, gravity, plummer


def hermite(bodies, eps=0.0, dt=0.125, **more):
    return Simulation(bodies, eps, dt, integrator="hermite", **more)


def energy_error(simulation, steps):
    before = sum(simulation.energy())
    simulation.step(steps)
    return abs(sum(simulation.energy()) / before - 1)


def solved(bodies, eps, time, ni=None):
    """By SciPy's eighth-order Runge-Kutta."""

    def rates(_, state):
        x, v = state.reshape(2, -1, 3)
        a = reference_gravity(x, bodies.mass, eps)[0].astype(float)
        a[len(a) if ni is None else ni :] = 0
        return np.ravel([v, a])

    start, solve = (
        np.ravel([bodies.position, bodies.velocity]),
        pytest.importorskip("scipy.integrate").solve_ivp,
    )
    return (
        solve(rates, (0, time), start, "DOP853", rtol=1e-12, atol=1e-12).y[:, -1].reshape(2, -1, 3)
    )


@pytest.mark.parametrize("devices", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_burraus_problem_ejects_the_lightest_body(devices):
    simulation = hermite(BURRAU, eta=1e-4, devices=devices)
    assert energy_error(simulation, 560) < 1e-6
    x = simulation.bodies.position
    assert np.linalg.norm(x[1] - x[2]) < 2 < 20 < np.linalg.norm(x[0] - x[1])
    # Szebehely and Peters (1967): it leaves through the first quadrant.
    assert (x[0, :2] > 0).all()


def test_a_hard_binary_in_a_cluster_survives():
    bodies, gap = plummer(64, 3), 1e-3
    speed = (2 / 64 / gap) ** 0.5
    bodies.position[1], bodies.velocity[1] = (
        bodies.position[0] + [gap, 0, 0],
        bodies.velocity[0] + [0, speed, 0],
    )
    simulation = hermite(bodies, eta=0.002)
    assert energy_error(simulation, 8) < 1e-4
    d, v = (a[1] - a[0] for a in (simulation.bodies.position, simulation.bodies.velocity))
    assert 1 / (2 / np.linalg.norm(d) - v @ v * 32) == pytest.approx(gap, rel=1e-3)


@pytest.mark.parametrize(("ni", "dt"), [(None, 0.1), (9, -0.1)])
@pytest.mark.parametrize("devices", ["{}", "cpu,{}=2,sim:1=0"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 3e-7), ("float32", 1e-5)])
def test_orbits_agree_with_scipys(device, devices, ni, dt, dtype, tolerance):
    bodies, eps = mixed_bodies(21), np.linspace(0, 0.1, 21)
    with hermite(
        bodies, eps, dt, ni=ni, devices=devices.format(device), dtype=dtype, eta=1e-3
    ) as simulation:
        simulation.step(3)
        found = simulation.bodies
        close([found.position, found.velocity], solved(bodies, eps, 3 * dt, ni), tolerance)
        close(simulation.energy(), reference_run(found, 0, eps=eps)[2], 1e-13)
        close(simulation.momentum(), bodies.mass @ found.velocity, 1e-13)
        close(simulation.centre_of_mass(), bodies.mass @ found.position / bodies.mass.sum(), 1e-13)


def test_a_kepler_orbit_converges_at_fourth_order():
    start = np.array([[0, 0, 0], [1.5, 0, 0]])
    bodies, errors = Bodies(np.array([1, 0]), start, np.array([[0, 0, 0], [0, 3**-0.5, 0]])), []
    for eta in (1e-3, 1e-3 / 4, 1e-3 / 16):
        simulation = hermite(bodies, dt=2 * np.pi, eta=eta)
        simulation.step()
        errors.append(np.linalg.norm(simulation.bodies.position - start))
    assert np.divide(errors[:2], errors[1:]) == pytest.approx(16, rel=0.2)


def test_many_bodies_on_layers_and_windows(device, monkeypatch):
    bodies = plummer(300)
    whole = hermite(bodies, 0.01, 1 / 64)
    monkeypatch.setattr("dunnage.nbody.integrators.hermite._LEAST_SPAN", 70)
    monkeypatch.setattr("dunnage.nbody.integrators.hermite._LAUNCH_PAIRS", 20_000)
    cut = hermite(bodies, 0.01, 1 / 64, devices=device)
    assert max(energy_error(each, 1) for each in (whole, cut)) < 1e-8
    close(cut.bodies.velocity, whole.bodies.velocity, 1e-13)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("devices", ["{}", "{},cpu"])
def test_a_restart_goes_on_bit_for_bit(device, devices, dtype, tmp_path):
    bodies, devices = mixed_bodies(30), devices.format(device)
    bodies.velocity[0] = 900
    whole, first = (
        hermite(bodies, np.full(30, 0.01), 0.03, devices=devices, dtype=dtype) for _ in range(2)
    )
    whole.step(5)
    first.step(2)
    first.save(tmp_path / "c")
    second = Simulation.load(tmp_path / "c", devices)
    second.step(3)
    np.testing.assert_equal(vars(second.bodies), vars(whole.bodies))
    assert (second.integrator, second.eta, second.energy()) == ("hermite", 0.01, whole.energy())


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_body_whose_pulls_cancel_and_units_far_from_1(dtype):
    angles = np.arange(3) * 2 * np.pi / 3
    ring = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    length, mass, g = 3e22, 2e45, 6.674e-8
    speed = (g * mass / length) ** 0.5
    velocity = np.cross([0, 0, 1], ring) * (1 + 3**-0.5) ** 0.5
    bodies = Bodies(
        np.full(4, mass),
        np.vstack([ring, [0, 0, 0]]) * length + length,
        np.vstack([velocity, [0, 0, 0]]) * speed,
    )
    simulation = hermite(bodies, dt=length / speed / 4, G=g, dtype=dtype)
    assert energy_error(simulation, 4) < 1e-5


def test_float32_keeps_a_tight_binary_far_from_the_origin(device):
    position, speed = [[100, 0, 0], [100 + 1e-5, 0, 0]], 0.5e5**0.5
    binary = Bodies([1, 1], position, [[0, speed, 0], [0, -speed, 0]])
    sim = Simulation(binary, 0.0, 2.0**-21, devices=device, dtype="float32", integrator="hermite")
    sim.step()
    assert np.linalg.norm(np.subtract(*sim.bodies.position)) == pytest.approx(1e-5, 1e-3)


def test_float32s_noise_does_not_shorten_the_steps_without_end(device):
    sim = Simulation(BURRAU, 0.0, 0.125, devices=device, dtype="f4", integrator="hermite", eta=1e-4)
    before = sum(sim.energy())
    sim.step(40)
    assert sum(sim.energy()) == pytest.approx(before, 1e-2)


def test_no_bodies_and_one(device):
    for n in (0, 1):
        simulation = hermite(Bodies(np.ones(n), np.zeros((n, 3)), np.ones((n, 3))), devices=device)
        simulation.step(400)
        close(simulation.bodies.position, np.full((n, 3), 50), 1e-14)


def test_a_collision_is_named_and_leaves_the_step_before():
    simulation = hermite(Bodies(np.ones(2), np.eye(2, 3), np.zeros((2, 3))))
    with pytest.raises(
        ValueError, match=r"body 0 all but collides with body 1 at step 11.*softening"
    ):
        simulation.step(20)
    assert simulation.steps == 10
    assert sum(simulation.energy()) == pytest.approx(-(0.5**0.5), rel=1e-4)
    with pytest.raises(ValueError, match="body 0 and body 1 are both at"):
        hermite(Bodies(np.ones(2), np.ones((2, 3)), np.ones((2, 3))))


@pytest.mark.parametrize(
    ("integrator", "dt", "steps"), [("leapfrog", 0.01, 10**13), ("hermite", 1e11, 1)]
)
def test_ctrl_c_stops_the_compiled_loop(integrator, dt, steps):
    pair = Bodies(
        np.ones(2), np.array([[1.0, 0, 0], [-1, 0, 0]]), np.array([[0, 0.5, 0], [0, -0.5, 0]])
    )
    simulation = Simulation(pair, 0, dt, integrator=integrator)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        simulation.step(steps)
    assert sum(simulation.energy()) == pytest.approx(-0.25, rel=1e-3)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_each_body_may_have_its_own_softening(device, dtype):
    bodies, points = mixed_bodies(70), plummer(5, 1).position
    eps, x = (
        np.random.default_rng(0).uniform(0, 0.5, 70),
        dn.asarray(bodies.position.astype(dtype), device),
    )
    tolerance = 1e-13 if dtype == "float64" else 2e-6
    for found, wanted in [
        (
            gravity(x, bodies.mass, dn.asarray(eps, device)),
            reference_gravity(bodies.position, bodies.mass, eps),
        ),
        (
            gravity(x, bodies.mass, eps.tolist(), targets=points),
            reference_gravity(bodies.position, bodies.mass, eps, points),
        ),
    ]:
        for pair in zip(found, wanted, strict=True):
            close(*pair, tolerance)
    simulation = Simulation(bodies, eps, ni=50, devices=[device, "cpu"], dtype=dtype)
    simulation.step(4)
    position, _, energies = reference_run(bodies, 4, 50, eps)
    close(simulation.bodies.position, position, tolerance)
    close(simulation.energy(), energies, tolerance)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"integrator": "rk4"}, "'leapfrog' or 'hermite'"),
        ({"eta": 0}, "eta must be above 0"),
        ({"eps": [1, 2]}, r"eps has the shape \(2,\)"),
        ({"eps": [1, -2, 3]}, r"eps\[1\] is -2.0, which is negative"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Simulation(BURRAU, **settings)


@pytest.mark.parametrize("damage", [{"step": np.full(3, 0.3)}, {"jerk": np.zeros(3)}])
def test_a_damaged_checkpoint_is_refused(tmp_path, damage):
    hermite(BURRAU).save(path := tmp_path / "c.npz")
    np.savez(path, **dict(np.load(path)) | damage)
    with pytest.raises(ValueError, match=f"no sound '{next(iter(damage))}'"):
        Simulation.load(path)
