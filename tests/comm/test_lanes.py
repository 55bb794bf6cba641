"""Shared memory between more ranks than cores: what it costs in Python, and under random delays."""

from launching import mpiexec, run, script

BUDGETS = """
    import gc, sys
    import numpy as np, dunnage as dn

    def calls_in(function):
        count = depth = 0

        def note(frame, event, argument):
            # A rank that is early waits in Python.
            nonlocal count, depth
            if frame.f_code.co_name in ("finish_step", "_finish"):
                depth += {"call": 1, "return": -1}.get(event, 0)
            count += event == "call" and not depth

        counts = []
        for _ in range(10):
            count = 0
            sys.setprofile(note)
            function()
            sys.setprofile(None)
            counts.append(count)
        return min(counts)

    def counts_on(comm):
        halo = dn.Halo.grid((4, 4, 4), 1, comm, periodic=True)
        a = dn.ShardedArray.zeros((16, 16), comm=comm)
        b, u, plan = a.reshard(axis=1), np.zeros((6, 6, 6)), halo.plan(np.zeros((6, 6, 6)))
        domain, rng = dn.Domain([1, 1, 1], comm, periodic=True), np.random.default_rng(comm.rank)

        def particles():
            x = rng.random((300, 3))
            x = domain.migrate(x).forward(x, x[:, 0].copy())[0]
            route, shift = domain.ghosts(x, 0.1)
            return route.forward(x) + shift

        steps = {
            "exchange": lambda: halo.exchange(u),
            "plan": plan.run,
            "allreduce": lambda: comm.allreduce(u),
            "assign": lambda: b.__setitem__(..., a),
            "reshard": lambda: a.reshard(axis=1),
            "particles": particles,
        }
        return {name: calls_in(step) for name, step in steps.items()}

    world = dn.world()
    gc.disable()
    few, many = counts_on(world.split(world.rank // 2)), counts_on(world)
    most = dict(exchange=10, plan=10, allreduce=10, assign=25, reshard=220, particles=750)
    for name, budget in most.items():
        assert many[name] <= min(few[name] + 4, budget), (name, few, many)
    print("fine")
"""

DELAYS = """
    import random, time
    import numpy as np, dunnage as dn

    comm = dn.world()
    rank, size, shared, own = comm.rank, comm.size, random.Random(0), random.Random(comm.rank)
    ring = lambda: dn.Halo.grid((1,), 1, comm, periodic=True)
    halos, pending = [ring() for _ in range(3)], {}
    for step in range(600):
        if own.random() < 0.2:
            time.sleep(own.random() * 0.002)
        kind, n, width = shared.randrange(6), shared.randrange(3), 4 ** shared.randrange(9)
        u = np.full((3, width), float(step * size + rank))
        wanted = step * size + (rank + np.arange(-1, 2)[:, None]) % size
        if n in pending:
            started, before, theirs = pending.pop(n)
            started.wait()
            assert (before == theirs).all()
        if kind == 0:
            halos[n].exchange(u)
            assert (u == wanted).all()
        elif kind == 1:
            pending[n] = halos[n].start(u), u, wanted
        elif kind == 2:
            # Its lanes and its blocks go to later objects, while slow ranks may still read them.
            halos[n] = ring()
        elif kind == 3:
            assert (comm.allreduce(u) == step * size * size + sum(range(size))).all()
        elif kind == 4:
            route = dn.Route.to_ranks([(rank + step) % size] * 3, comm=comm)
            assert (route.forward(u) == step * size + (rank - step) % size).all()
        else:
            a = dn.ShardedArray.from_shards(np.full((1, width), step + rank), comm=comm)
            assert (a.reshard(axis=1).shards[0].array == step + np.arange(size)[:, None]).all()
    for started, _, _ in pending.values():
        started.wait()
    print("fine")
"""


def test_python_calls_do_not_grow_with_the_peers_on_a_node(tmp_path):
    assert run([*mpiexec(8), script(tmp_path, BUDGETS)]).count("fine") == 8


def test_ranks_with_random_delays_never_see_another_steps_values(tmp_path):
    assert run([*mpiexec(7), script(tmp_path, DELAYS)]).count("fine") == 7


def test_objects_beyond_the_last_lane_use_messages_until_lanes_are_free(tmp_path):
    code = """
        import numpy as np, dunnage as dn
        dn.comm.nodes.LANES = 9
        comm = dn.world()

        def transport_of(halo):
            for _ in range(3):
                assert halo.pad(np.array([comm.rank]))[0] == 1 - comm.rank
            return halo.transports[1 - comm.rank]

        halos = [dn.Halo.split(2, 1, comm, periodic=True) for _ in range(4)]
        assert list(map(transport_of, halos)) == ["shared", "shared", "mpi", "mpi"]
        del halos
        assert transport_of(dn.Halo.split(2, 1, comm, periodic=True)) == "shared"
        print("fine")
    """
    assert run([*mpiexec(2), script(tmp_path, code)]).count("fine") == 2


def test_a_closed_objects_shared_memory_goes_back_to_the_system(tmp_path):
    code = """
        import os
        import numpy as np, dunnage as dn
        comm = dn.world()
        file = comm._group.node.files[comm.rank]._descriptor
        with dn.Halo.split(2, 1, comm, periodic=True) as halo:
            halo.exchange(np.ones((3, 1 << 22)))
            assert os.fstat(file).st_blocks * 512 > 128 << 20
        dn.Halo.split(2, 1, comm)
        assert os.fstat(file).st_blocks * 512 < 8 << 20
        print("fine")
    """
    assert run([*mpiexec(2), script(tmp_path, code)]).count("fine") == 2
