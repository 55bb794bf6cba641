"""What `dunnage info` says about the ranks that a launcher has started."""

from itertools import groupby

from ..comm import Comm, is_gpu_aware, is_mpi, launched_comm, mpi, nccl_version, open_group
from ..memory import DeviceError, empty, parse_device
from ..routes import Halo

Rows = list[tuple[str, str]]

# After this many exchanges, the ranks have settled on their transports.
_EXCHANGES = 5


def describe_ranks() -> tuple[bool, Rows]:
    """Whether this is rank 0, and rows about the libraries, the group and the transports."""
    comm = launched_comm()
    group = open_group(comm, "dunnage info")
    if comm is None:
        return True, [
            _mpi(),
            _nccl(),
            ("group", "one process; start several with mpiexec or torchrun"),
        ]
    library = "mpi4py" if is_mpi(comm) else "torch.distributed"
    rows = [_mpi()] if is_mpi(comm) else []
    rows += [_nccl(), ("group", f"{group.size} rank(s) of {library}; this is rank {group.rank}")]
    try:
        gpus = [parse_device("cuda:local").name]
    except DeviceError:
        gpus = []
    for device in ["cpu", *gpus * all(group.gather(gpus))]:
        rows += _transports(comm, group.rank, group.size, device)
    return group.rank == 0, rows


def _mpi() -> tuple[str, str]:
    try:
        vendor, version = mpi().get_vendor()
    except (ImportError, RuntimeError) as error:
        return "mpi", f"none: {str(error).splitlines()[0]}"
    aware = "GPU-aware" if is_gpu_aware() else "not GPU-aware"
    return "mpi", f"{vendor} {'.'.join(map(str, version))}, {aware}"


def _nccl() -> tuple[str, str]:
    try:
        return "nccl", nccl_version()
    except DeviceError as error:
        return "nccl", f"none: {error}"


def _transports(comm: Comm, rank: int, size: int, device: str) -> Rows:
    """The transports from this rank, found by running a halo between rank 0 and all others."""
    peers = [0] if rank else range(1, size)
    lists = {peer: [0] for peer in peers}, {peer: [1 + n] for n, peer in enumerate(peers)}
    with Halo.from_lists(*lists, comm) as halo:
        field = empty(1 + len(peers), "u1", device)
        for _ in range(_EXCHANGES):
            halo.exchange(field)
        rows = [(f"from {device}", _by_runs(halo.transports))]
        if device != "cpu":
            plan = halo.plan(field)
            rows.append(("on a stream", "blocks" if plan.blocks else _by_runs(plan.transports)))
    return rows


def _by_runs(transports: dict[int, str]) -> str:
    runs = [(name, list(peers)) for name, peers in groupby(transports, transports.get)]
    return "; ".join(
        f"{name} to rank {peers[0]}"
        if len(peers) == 1
        else f"{name} to ranks {peers[0]} to {peers[-1]}"
        for name, peers in runs
    )
