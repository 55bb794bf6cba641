"""How many threads this process may use, and how much cache they have."""

import contextlib
import ctypes
import math
import operator
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ...memory import local_size

MOST_THREADS = 1024

# Compiled entry points read the count here. 0 means that it has not been worked out.
thread_count = ctypes.c_int64(0)


def set_num_threads(n: int) -> None:
    """Use at most `n` threads for large moves on the host.

    Raises:
        ValueError: unless `n` is from 1 to 1,024.

    >>> dn.set_num_threads(dn.get_num_threads())
    """
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an integer, not {n!r}")
    if not 1 <= operator.index(n) <= MOST_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MOST_THREADS}, not {n}")
    thread_count.value = operator.index(n)


def get_num_threads() -> int:
    """The most threads that a move on the host uses."""
    if not thread_count.value:
        chosen = os.environ.get("DUNNAGE_NUM_THREADS", "").strip()
        if chosen and not (chosen.isdecimal() and 1 <= int(chosen) <= MOST_THREADS):
            raise ValueError(
                f"DUNNAGE_NUM_THREADS must be a number from 1 to {MOST_THREADS}, not {chosen!r}"
            )
        thread_count.value = int(chosen) if chosen else share_of_cores()
    return thread_count.value


def share_of_cores() -> int:
    """The cores that this process may run on, and no more than its share among a node's ranks."""
    machine = min(os.cpu_count() or 1, _container_cores())
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return max(1, min(allowed, machine // local_size()))


def _container_cores(root: Path = Path("/")) -> int:
    """The least CPU quota of this process's control groups and of those above them."""
    quotas = [MOST_THREADS]
    for folder in _control_groups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # No quota is "max" in version 2, and -1 in version 1.
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quota for quota in quotas if quota > 0)


def _control_groups(root: Path) -> Iterator[Path]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        lines = ["0::/"]
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # A container may see only its own group, mounted as the top one.
            for mount in {controllers, controllers and "cpu"}:
                for part in (Path(group), *Path(group).parents):
                    yield root / "sys/fs/cgroup" / mount / part.relative_to("/")


@cache
def cache_bytes() -> int:
    """The size of the last level of cache."""
    for level in (3, 2):
        with contextlib.suppress(OSError, ValueError):
            size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").read_text()
            return int(size.strip().removesuffix("K")) << 10
    return 32 << 20
