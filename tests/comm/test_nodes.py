"""Two nodes on one machine: network namespaces with their own host names, joined by a cable."""

import shutil
import subprocess
import sys

import pytest
from launching import mpiexec, run, script, torchrun

JOB = """
    import os
    import numpy as np, dunnage as dn
    from gravitation import close, mixed_bodies
    from launching import world
    from routing import KINDS, random_model

    def sent():
        return int(next(l for l in open("/proc/net/dev") if "cable" in l).split()[9])

    comm, rank, before = world.comm, world.rank, sent()
    hosts = world.gather(os.uname().nodename)
    assert sorted(hosts) == ["a", "a", "b", "b"]
    whole = np.pad(np.random.default_rng(0).random((400, 400, 50)), 1, "wrap")[..., 1:-1]
    wanted = whole[tuple(slice(200 * n, 200 * n + 202) for n in divmod(rank, 2))]
    for device, near in (("cpu", "shared"), ("sim:0", "ipc")):
        with dn.Halo.grid((200, 200), 1, comm, (2, 2), periodic=True) as halo:
            for _ in range(6):
                u = dn.asarray(np.pad(wanted[1:-1, 1:-1], [(1, 1), (1, 1), (0, 0)]), device)
                halo.exchange(u)
                assert np.array_equal(dn.asarray(u, "cpu"), wanted)
            for peer in set(range(4)) - {rank}:
                expected = near if hosts[peer] == hosts[rank] else world.library
                assert halo.transports[peer] == expected, halo.transports
            assert halo.plan(u).blocks
    assert sent() - before > 12 * 200 * 50 * 8

    for seed, kind in enumerate(KINDS * 3):
        model = random_model(kind, np.random.default_rng(seed), 4)
        xs = [np.random.default_rng(n).random(s) for n, s in enumerate(model.source_shapes)]
        assert np.array_equal(model.route(rank, comm).forward(xs[rank]), model.forward(xs)[rank])
    assert np.array_equal(dn.ShardedArray.from_array(whole, comm=comm).reshard(axis=1), whole)
    ranks = dn.Communicator(comm)
    assert ranks.allreduce(rank) == 6
    assert np.array_equal(ranks.allreduce(whole * (rank == 1)), whole)
    assert np.array_equal(ranks.gather(np.array_split(whole, 4)[rank]), whole)
    assert np.array_equal(ranks.broadcast(whole if rank == 3 else None, 3), whole)
    runs = [dn.nbody.Simulation(mixed_bodies(30), comm=each) for each in (comm, None)]
    for simulation in runs:
        simulation.step(3)
    close(*(simulation.bodies.position for simulation in runs), 1e-13)
    print("fine")
"""

# This runs as node a, in new namespaces. $ON_B runs a command on node b.
NODES = """
    set -e
    unshare --net --uts sleep 280 & b=$!
    trap 'kill $b' EXIT
    for try in $(seq 100); do
        [ "$(readlink /proc/$b/ns/uts)" = "$(readlink /proc/$$/ns/uts)" ] && sleep 0.05
    done
    export ON_B="nsenter -t $b --net --uts"
    hostname a; $ON_B hostname b
    printf '127.0.0.1 localhost\\n10.9.0.1 a\\n10.9.0.2 b\\n' > "$FOLDER/hosts"
    mount --bind "$FOLDER/hosts" /etc/hosts
    ip link add cable type veth peer name cable netns $b
    for side in "1 env" "2 $ON_B"; do
        ${side#* } ip address add 10.9.0.${side%% *}/24 dev cable
        ${side#* } ip link set cable up
        ${side#* } ip link set lo up
    done
    # MPICH would take the loopback, until the system has noticed that the cable is plugged in.
    for try in $(seq 100); do
        { ip -br link show cable; $ON_B ip -br link show cable; } | grep -qv ' UP ' && sleep 0.05
    done
"""
UNSHARE = ["unshare", "--map-root-user", "--net", "--uts", "--mount"]
NETWORK = {"MPICH_CH4_NETMOD": "ofi", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}


def on_two_nodes(folder, last_line, command, examples, **environment):
    if not shutil.which("ip") or not shutil.which("unshare"):
        pytest.skip("needs ip and unshare")
    if subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to make namespaces")
    nodes = [*UNSHARE, "bash", "-c", NODES + last_line, "bash", *command]
    assert run([*nodes, script(folder, JOB)], FOLDER=str(folder), **environment).count("fine") == 4
    programs = (
        "-m dunnage run -m pytest -q -p no:cacheprovider tests/numpy_api/test_random_programs.py"
    )
    environment |= {"DUNNAGE_TEST_DEVICES": "cpu", "DUNNAGE_TEST_EXAMPLES": examples}
    assert " passed" in run([*nodes, *programs.split()], FOLDER=str(folder), **environment)


def across_nodes(folder, ranks):
    """MPICH's launcher, for so many ranks on each node."""
    # In place of ssh, whose arguments are -x, the host and the command.
    (enter := folder / "enter").write_text('#!/bin/bash\nshift 2\nexec $ON_B bash -c "$*"\n')
    enter.chmod(0o755)
    options = ["-launcher", "ssh", "-launcher-exec", enter, "-iface", "cable"]
    return mpiexec(2 * ranks, *options, "-hosts", f"a:{ranks},b:{ranks}")


def test_under_mpi(tmp_path):
    mpiexec(4)
    vendor = run([sys.executable, "-c", "from mpi4py import MPI; print(MPI.get_vendor()[0])"])
    if "MPICH" not in vendor:
        pytest.skip("is written for MPICH's launcher")
    on_two_nodes(tmp_path, '"$@"', across_nodes(tmp_path, 2), "16", **NETWORK)


def test_under_torchrun(tmp_path):
    command = torchrun(2, "--nnodes", 2, "--master-addr", "10.9.0.1", "--master-port", 29500)
    both = '$ON_B env PET_NODE_RANK=1 "$@" & other=$!; PET_NODE_RANK=0 "$@"; wait $other'
    on_two_nodes(tmp_path, both, command, "4", GLOO_SOCKET_IFNAME="cable")
