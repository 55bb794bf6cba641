import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import output_of

import dunnage as dn
from dunnage.kernel import Pointer, host_kernel, i32, i64
from dunnage.kernel.launching import cores


def count_visits(k, visits: Pointer):
    (visits.of(i64) + k.block).atomic_add(1)


def test_every_block_runs_once_whoever_else_uses_the_pool():
    kernel = host_kernel(count_visits)

    def launches(blocks):
        visits = np.zeros(blocks, np.int64)
        for done in range(1, 1000):
            kernel.run(blocks, visits.ctypes.data, threads=1 + done % 4)
            assert np.all(visits == done)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(launches, [2, 7, 64]))


def meet(k, arrived: Pointer):
    """Wait, for some seconds at most, until three parties have arrived."""
    arrived = arrived.of(i64)
    arrived.atomic_add(1)
    for _ in k.range(0, 20_000):
        with k.when(arrived.atomic_load() < 3):
            k.call("usleep", k.constant(1000, i32), result=i32)
    (arrived + 1).atomic_add((arrived.atomic_load() == 3).to(i64))


def test_blocks_run_side_by_side_with_the_gil_released():
    words = np.zeros(2, np.int64)

    def arrive_last():
        while words[0] < 2 and not words[1]:
            pass
        words[0] += 1

    python = threading.Thread(target=arrive_last, daemon=True)
    python.start()
    host_kernel(meet).run(2, words.ctypes.data, threads=2)
    assert words[1] == 2


@pytest.mark.parametrize(
    ("name", "value", "share"),
    [
        ("UNRELATED", "4", 12),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "4", 4),
        ("MPI_LOCALNRANKS", "32", 1),
        ("SLURM_STEP_TASKS_PER_NODE", "2(x3),1", 8),
    ],
)
def test_ranks_share_a_nodes_cores(monkeypatch, name, value, share):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    monkeypatch.setattr(cores, "_container_cores", lambda: 64)
    monkeypatch.setattr(os, "environ", {name: value})
    assert cores.share_of_cores() == share


def test_the_environment_sets_the_thread_count():
    assert (
        output_of("import dunnage; print(dunnage.get_num_threads())", DUNNAGE_NUM_THREADS=5) == "5"
    )


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (1.5, TypeError), (10**6, ValueError)])
def test_a_bad_thread_count_is_refused(n, error):
    with pytest.raises(error, match="number of threads"):
        dn.set_num_threads(n)


@pytest.mark.parametrize(
    ("groups", "files", "cores_allowed"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a/b", {"cpu.max": "800000 100000", "a/b/cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/job\n2:memory:/", {"cpu,cpuacct/job/quota": "400000"}, 4),
        ("3:cpuacct,cpu:/docker/1f", {"cpu/quota": "100000"}, 1),
        ("3:cpu:/", {"cpu/quota": "-1"}, cores.MOST_THREADS),
    ],
)
def test_a_quota_is_found_in_any_control_group(tmp_path, groups, files, cores_allowed):
    contents = {"proc/self/cgroup": groups}
    for name, text in files.items():
        contents[f"sys/fs/cgroup/{name}".replace("quota", "cpu.cfs_period_us")] = "100000"
        contents[f"sys/fs/cgroup/{name}".replace("quota", "cpu.cfs_quota_us")] = text
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores._container_cores(tmp_path) == cores_allowed
