"""The tape for a list of devices, and this process's role in a job."""

import atexit
import operator
import os
import signal
import warnings
from collections.abc import Sequence
from functools import cache

from ...comm import Group, hide_other_ranks, launched_comm, open_group, unused_ranks
from ...memory import job_rank, parse_device
from ..recording.settings import HOST, block_tape, settings
from ..recording.tapes import Tape
from ..splitting import Parts
from .leading import Leader
from .parts import weighted_devices
from .tapes import SplitTape
from .workers import Worker

# Under `dunnage run`, the leader of all ranks.
_leader: Leader | None = None


def tape_on(devices: object) -> Tape:
    if isinstance(devices, (list, tuple)):
        devices = ",".join(
            each if isinstance(each, str) else parse_device(each).name for each in devices
        )
    if not isinstance(devices, str) or devices == "cuda":
        devices = parse_device(devices).name
    return _tape("".join(devices.split()), None if block_tape.get(None) else _leader)


@cache
def _tape(text: str, leader: Leader | None) -> Tape:
    tapes, weights = zip(*weighted_devices(text), strict=True)
    if leader is None and len(tapes) == 1:
        return tapes[0]  # type: ignore[no-any-return]
    leader = leader or _own_leader()
    parts = Parts(leader.ranks, text, weights, any(tape.gpu for tape in tapes))
    return SplitTape(leader, parts)


@cache
def _own_leader() -> Leader:
    return Leader(Group(None))


def configure(devices: str | Sequence[str] | None = None, split_bytes: int | None = None) -> None:
    """Choose where the arrays made from now on lie. None keeps a setting.

    Args:
        devices: "cpu", a GPU such as "cuda:0", or several with weights, as in "cpu=1,cuda:0=20".
            Under `dunnage run`, each rank has these. The default is DUNNAGE_DEVICES, or else "cpu".
        split_bytes: a smaller array stays on the host, and NumPy itself computes with it. The
            default is DUNNAGE_SPLIT_BYTES, or else 256 KiB.

    Raises:
        ValueError: for an unknown device, or a negative size.
        DeviceError: if a GPU is missing.

    >>> import dunnage.numpy as np
    >>> np.configure(devices="cpu")
    """
    tape, size = settings.default if devices is None else tape_on(devices), settings.split_bytes
    if split_bytes is not None and (size := operator.index(split_bytes)) < 0:
        raise ValueError(f"split_bytes must be 0 or more, not {size}")
    settings.default, settings.split_bytes, HOST.pause = tape, size, 0


def configure_from_environment() -> None:
    size = os.environ.get("DUNNAGE_SPLIT_BYTES", "").strip()
    if size and not size.isdecimal():
        raise ValueError(f"DUNNAGE_SPLIT_BYTES must be a number of bytes, not {size!r}")
    try:
        configure(
            os.environ.get("DUNNAGE_DEVICES", "").strip() or "cpu", int(size) if size else None
        )
    except ValueError as error:
        raise ValueError(f"DUNNAGE_DEVICES: {error}") from None


def take_role() -> Worker | None:
    """Returns this rank's worker, or None on the rank that runs the script."""
    global _leader
    comm = launched_comm()
    if comm is None or (control := open_group(comm, "dunnage run")).size == 1:
        return None
    if control.rank:
        # Some launchers send these to all ranks. The script may catch them and carry on, so the
        # workers must survive.
        for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        return Worker(control)
    _leader = Leader(control)
    atexit.register(_leader.dismiss)
    os.register_at_fork(after_in_child=_go_alone)
    hide_other_ranks()
    return None


def finish_script() -> None:
    """Raise any rank's error that has not yet reached the script."""
    if _leader is not None and not _leader.closed:
        _leader.ask(Worker.nothing)


def is_out_of_step() -> bool:
    return _leader is not None and bool(_leader.closed)


@atexit.register
def _warn_of_unused_ranks() -> None:
    """Without `dunnage run`, each rank has solved the whole problem by itself."""
    if settings.default.has_worked and not job_rank() and unused_ranks():
        warnings.warn(
            "every rank ran this whole program on arrays of its own. To split the arrays over "
            "the ranks, start it with `dunnage run` in place of `python`",
            RuntimeWarning,
            stacklevel=1,
        )


def _go_alone() -> None:
    global _leader
    _leader, settings.default = None, HOST
