"""The command `info`."""

import platform
from importlib import metadata

from .. import __version__
from ..kernel import cache_folder, get_num_threads, host_machine, vector_bytes
from ..memory import DeviceError, describe_gpus
from .peers import describe_ranks


def info() -> None:
    """Show the processors, transports and cache that Dunnage would use."""
    machine, folder = host_machine(), cache_folder()
    rows = [
        ("dunnage", __version__),
        ("python", platform.python_version()),
        *((name, _version(name)) for name in ("numpy", "llvmlite", "cuda-bindings", "mpi4py")),
        ("cpu", f"{machine.cpu}, {8 * vector_bytes()}-bit vectors, {get_num_threads()} thread(s)"),
    ]
    try:
        rows += [(f"cuda:{n}", text) for n, text in enumerate(describe_gpus())]
    except DeviceError as error:
        rows.append(("gpu", f"none: {error}"))
    first, about_ranks = describe_ranks()
    rows += about_ranks
    rows.append(("kernel cache", str(folder or "off, or its folder is not this user's alone")))
    for name, value in rows if first else ():
        print(f"{name:14} {value}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
