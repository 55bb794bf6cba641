"""Ctrl-C, or any signal whose handler raises, at any moment leaves each object whole or raising."""

import gc
import signal
import sys
import threading

import numpy as np
import pytest
from arrays import random_array

import dunnage as dn

POINTS = 120

# Python reports, and drops, a KeyboardInterrupt that lands in a finalizer.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class AlarmError(Exception):
    pass


def alarm(number, frame):
    raise AlarmError


@pytest.fixture(autouse=True)
def raising_handler():
    before = signal.signal(signal.SIGTERM, alarm)
    yield
    assert signal.signal(signal.SIGTERM, before) is alarm


def run(call, point, signals=(signal.SIGINT, signal.SIGTERM)):
    """Send SIGINT or SIGTERM at one of the places where Python looks for signals. Counts those."""
    seen = 0

    def count(frame, event, argument):
        nonlocal seen
        if event in ("call", "c_return"):
            seen += 1
            if seen == point:
                signal.raise_signal(signals[point % len(signals)])

    try:
        sys.setprofile(count)
        call()
    except (KeyboardInterrupt, AlarmError):
        return None
    finally:
        sys.setprofile(None)
    return seen


def interrupt_everywhere(scene):
    """`scene()` gives a call, and a check to make after that call has been interrupted."""
    for _ in range(2):
        call, check = scene()
        total = run(call, 0)
        check()
    points = np.random.default_rng(0).permutation(total)[:POINTS] + 1
    stopped = 0
    for point in points.tolist():
        call, check = scene()
        stopped += run(call, point) is None
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        # On another thread, so that a lock which this one still holds would show.
        errors = []
        threading.excepthook, before = errors.append, threading.excepthook
        thread = threading.Thread(target=check, daemon=True)
        thread.start()
        thread.join(60)
        threading.excepthook = before
        assert not thread.is_alive(), f"a deadlock after point {point}"
        if errors:
            raise AssertionError(f"after point {point} of {total}") from errors[0].exc_value
    assert stopped > 0.7 * len(points)


def host(array):
    return dn.asarray(array, "cpu")


def is_one_of(array, *wholes):
    assert any(np.array_equal(array, whole) for whole in wholes)


X = np.arange(48.0).reshape(6, 8)


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu", "cpu,{}"])
def test_a_simulation_stays_on_its_trajectory(gpu, devices):
    bodies, devices = dn.nbody.plummer(12), devices.format(gpu)
    with dn.nbody.Simulation(bodies, devices=devices) as reference:
        states = [reference.bodies.position]
        for _ in range(3):
            reference.step()
            states.append(reference.bodies.position)

    def scene():
        simulation = dn.nbody.Simulation(bodies, devices=devices)

        def check():
            assert np.array_equal(simulation.bodies.position, states[simulation.steps])
            simulation.step(3 - simulation.steps)
            assert np.array_equal(simulation.bodies.position, states[3])

        return lambda: simulation.step(2), check

    interrupt_everywhere(scene)


@pytest.mark.parametrize("on_stream", [False, True])
def test_a_plan_and_the_pools_go_on(gpu, on_stream):
    stream = dn.Stream(gpu) if on_stream else None

    def scene():
        a = dn.asarray(X, gpu)
        plan = dn.Plan(a[:, ::2])

        def call():
            plan.unpack(plan.pack(stream=stream), stream)
            dn.copy(a, a[::-1], stream)
            host(dn.asarray(X[::2].T, gpu))

        def check():
            # A block that is handed out twice, or while work is queued on it, would show here.
            fresh = [dn.asarray(X[:3] + n, gpu) for n in range(6)]
            if stream:
                stream.synchronize()
            is_one_of(host(a), X, X[::-1])
            assert host(plan.pack()).tobytes() == host(a)[:, ::2].tobytes()
            assert all(np.array_equal(host(each), X[:3] + n) for n, each in enumerate(fresh))

        return call, check

    interrupt_everywhere(scene)


def test_exported_blocks_are_never_handed_out_twice(gpu):
    def scene():
        dn.release_memory()
        for array in [dn.empty(8, "u1", gpu) for _ in range(64)]:
            array.__dlpack__()
        del array

        def check():
            arrays = [dn.empty(8, "u1", gpu) for _ in range(130)]
            assert len(set(map(dn.address, arrays))) == 130

        return lambda: dn.empty(8, "u1", gpu), check

    interrupt_everywhere(scene)


def test_a_sharded_array_has_the_old_values_or_the_new(gpu):
    def scene():
        a = dn.ShardedArray.from_array(X, ["cpu", gpu, "pinned"], halo=1, periodic=True)
        b = dn.ShardedArray.from_array(2 * X, [gpu, "cpu"], axis=1)

        def call():
            a[...] = b
            a[...] = 3 * X
            a.map(lambda shard: None)
            a.exchange_halos()
            b.reshard(axis=0).close()

        def check():
            is_one_of(a.gather(), X, 2 * X, 3 * X)
            a[...] = b
            a.exchange_halos()
            assert np.array_equal(a.shards[0].padded, 2 * X[[-1, 0, 1, 2]])

        return call, check

    interrupt_everywhere(scene)


def test_a_halo_works_or_raises(device):
    start, summed = np.arange(8.0), np.array([0, 1, 2, 3 + 1 + 5 + 7, 4 + 0 + 2 + 6, 5, 6, 7.0])

    def scene():
        halo, u = dn.Halo.grid((2,), 3, periodic=True), dn.asarray(start.copy(), device)
        pending = []

        def call():
            halo.accumulate(u)
            pending.append(halo.start(u))
            pending[0].wait()

        def check():
            values = host(u)
            is_one_of(values[3:5], start[3:5], summed[3:5])
            try:
                pending[0].wait() if pending else halo.exchange(u)
            except ValueError as error:
                refusal = str(error)
            else:
                refusal = None
                assert np.array_equal(host(u), np.pad(values[3:5], 3, "wrap"))
            assert refusal is None or "interrupted" in refusal or "under way" in refusal

        return call, check

    interrupt_everywhere(scene)


def test_a_code_and_gravity_go_on(device):
    code, frame = dn.fec.LDGM(16, 16, 3), random_array(500, "u1")
    lost, bodies = np.arange(32) % 8 == 1, dn.nbody.plummer(9)
    position, mass = (dn.asarray(array, device) for array in (bodies.position, bodies.mass))
    pulls = host(dn.nbody.gravity(position, mass)[0])

    def scene():
        damaged = code.encode(frame).copy()
        damaged.reshape(32, -1)[lost] = 0
        block = dn.asarray(damaged, device)

        def call():
            code.decode(block, lost=lost)
            dn.nbody.gravity(position, mass)

        def check():
            assert np.array_equal(host(code.decode(block, lost=lost)), frame)
            assert np.array_equal(host(dn.nbody.gravity(position, mass)[0]), pulls)

        return call, check

    interrupt_everywhere(scene)


def test_a_receiver_and_a_sender_go_on():
    with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address) as tx:

        def scene():
            def call():
                tx.send(X)
                rx.receive(10)
                assert rx.stats.delivered

            def check():
                tx.send(-X)
                # The interrupted frame may still be queued, or may arrive late.
                frames = [rx.receive(10)]
                while frames[-1][0, 1] > 0:
                    frames.append(rx.receive(10))
                assert all(np.array_equal(abs(frame), X) for frame in frames)

            return call, check

        interrupt_everywhere(scene)


def test_a_file_is_old_or_new_and_leaves_no_part_behind(tmp_path):
    path, old, new = tmp_path / "a.npy", dn.ShardedArray.from_array(X), dn.ShardedArray.zeros(3)

    def scene():
        old.save(path)

        def check():
            gc.collect(0)
            is_one_of(np.load(path), X, np.zeros(3))
            assert list(tmp_path.iterdir()) == [path]

        return lambda: new.save(path), check

    interrupt_everywhere(scene)


def test_a_handler_that_does_not_raise_stops_nothing():
    came, simulation = [], dn.nbody.Simulation(dn.nbody.plummer(12), devices="cpu,cpu")
    before = signal.signal(signal.SIGINT, lambda *_: came.append(1))
    try:
        for point in range(1, 400, 20):
            assert run(lambda: simulation.step(2), point, [signal.SIGINT])
    finally:
        signal.signal(signal.SIGINT, before)
    assert (len(came), simulation.steps) == (20, 40)
