"""Device names, and the GPUs that this process has opened."""

import os
import re
import sys
import threading
from functools import cache
from typing import NamedTuple

from . import cuda, sim
from .arenas import clear_arenas
from .errors import DeviceError
from .gpu import Gpu
from .host_pool import clear_host_pool
from .launchers import local_rank

_NAME = re.compile(r"(cpu|pinned)|(cuda|managed|sim|sim-managed)(?::([0-9]{1,4}|local))?")

_lock = threading.Lock()
_gpus: dict[tuple[bool, int], Gpu] = {}


class Device(NamedTuple):
    """A parsed device name: a kind of memory ("cpu", "pinned", "device", "managed") and its GPU."""

    name: str
    kind: str
    gpu: Gpu | None


def parse_device(device: object) -> Device:
    """The device of that name, opened. PyTorch's device objects count as names."""
    name = str(device) if type(device).__module__ == "torch" else device
    if not isinstance(name, str):
        raise TypeError(f"a device is a name such as 'cpu' or 'cuda:0', not {device!r}")
    if name in ("cuda", "managed"):
        name = f"{name}:{_current_ordinal()}"
    return _parsed(name)


def _current_ordinal() -> int:
    """As in PyTorch and CuPy. PyTorch may put off telling the driver of its choice."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return cuda.context_ordinal() or 0


@cache
def _parsed(name: str) -> Device:
    match = _NAME.fullmatch(name)
    if match is None:
        raise ValueError(
            f"unknown device {name!r}; the devices are 'cpu', 'pinned', 'cuda:N', 'managed:N' "
            "and 'sim:N'"
        )
    if match[1]:
        return Device(name, name, None)
    simulated = match[2].startswith("sim")
    if match[3] == "local":
        ordinal = local_rank() if simulated else cuda.local_ordinal()
    else:
        ordinal = int(match[3] or 0)
    gpu = open_gpu(ordinal, simulated=simulated)
    return Device(f"{match[2]}:{ordinal}", "managed" if "managed" in name else "device", gpu)


def open_gpu(ordinal: int, *, simulated: bool = False) -> Gpu:
    gpu = _gpus.get((simulated, ordinal))
    if gpu is None:
        with _lock:
            gpu = _gpus.get((simulated, ordinal))
            if gpu is None:
                gpu = sim.SimGpu(ordinal) if simulated else cuda.CudaGpu(ordinal)
                _gpus[simulated, ordinal] = gpu
    return gpu


def open_gpus() -> list[Gpu]:
    """The GPUs in use."""
    return [gpu for gpu in list(_gpus.values()) if not gpu.inherited]


def real_gpus() -> list[Gpu]:
    """All of this machine's GPUs. Raises DeviceError, with the reason, if there is none."""
    return [open_gpu(ordinal) for ordinal in range(cuda.gpu_count())]


def describe_gpus() -> list[str]:
    """Describe this machine's GPUs, in order. It opens none, since that would take their memory."""
    return list(map(cuda.describe, range(cuda.gpu_count())))


def current_gpu() -> Gpu:
    """This thread's current GPU, or else this rank's own. Raises DeviceError if there is none."""
    return open_gpu(cuda.current_ordinal())


def pinning_gpu() -> Gpu:
    """The GPU that allocates pinned memory. Without a real one, that is ordinary memory."""
    for gpu in open_gpus():
        if not gpu.simulated:
            return gpu
    try:
        # A rank that works on GPU 3 should not get a context on GPU 0 just to pin memory.
        gpu = current_gpu()
        gpu.check_process()
    except DeviceError:
        return open_gpu(0, simulated=True)
    return gpu


def clear_pools() -> None:
    """Wait for the GPUs, and hand the pools' idle memory back to the driver."""
    clear_host_pool()
    clear_arenas()
    for gpu in open_gpus():
        gpu.synchronize(None)
        gpu.tickets.collect()
        gpu.pool.clear()
        gpu.pinned_pool.clear()


def gpu_at(address: int) -> Gpu | None:
    """The GPU that can use the memory at an address, which some library says is on a GPU."""
    found = sim.locate(address)
    if found is not None:
        return found[1]
    ordinal = cuda.ordinal_at(address)
    return None if ordinal is None else open_gpu(ordinal)


def is_pinned(low: int, high: int, gpu: Gpu) -> bool:
    """Whether kernels on `gpu` can use the host bytes [low, high)."""
    if gpu.simulated:
        found = sim.locate(low)
        if found is not None:
            return found[0] == "pinned"
        if all(other.simulated for other in open_gpus()):
            return False
    return cuda.pinned_until(low) >= high


def _disown_gpus() -> None:
    global _lock
    _lock = threading.Lock()
    _parsed.cache_clear()
    for key, gpu in list(_gpus.items()):
        gpu.inherited = True
        if gpu.simulated:
            del _gpus[key]


os.register_at_fork(after_in_child=_disown_gpus)
