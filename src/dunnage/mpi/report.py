"""What `dunnage info` says about MPI."""

from .connections import chosen_transport
from .library import is_gpu_aware, mpi

_ROUTES = {
    "auto": ("shared memory", "CUDA IPC between ranks on one GPU, else MPI through pinned memory"),
    "ipc": ("shared memory", "CUDA IPC within a node, else MPI through pinned memory"),
    "shared": ("shared memory", "MPI through pinned memory"),
    "mpi": ("MPI", "MPI through pinned memory"),
    "gpu-aware": ("shared memory", "device pointers handed to MPI"),
}


def describe_mpi() -> list[tuple[str, str]]:
    """The MPI library, and the transports that a halo would use. This starts MPI."""
    try:
        vendor, version = mpi().get_vendor()
    except (ImportError, RuntimeError) as error:
        return [("mpi", f"none: {str(error).splitlines()[0]}")]
    name = chosen_transport(None)
    host, gpu = _ROUTES[name]
    aware = "GPU-aware" if is_gpu_aware() else "not GPU-aware"
    return [
        ("mpi", f"{vendor} {'.'.join(map(str, version))}, {aware}"),
        ("host halos", f"{host} within a node, MPI between nodes (transport {name!r})"),
        ("gpu halos", gpu),
    ]
