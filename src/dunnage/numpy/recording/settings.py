"""Where new arrays lie, and from what size on."""

import operator
import os
from collections.abc import Sequence

from ...memory import parse_device
from .tapes import Tape, tape_for

HOST = tape_for("cpu")


class _Settings:
    __slots__ = ("split_bytes", "tape")

    def __init__(self) -> None:
        self.tape, self.split_bytes = HOST, 256 << 10


settings = _Settings()


def tape_on(device: object) -> Tape:
    place = parse_device(device)
    if place.kind not in ("cpu", "device"):
        raise ValueError(f"arrays lie on 'cpu' or on a GPU such as 'cuda:0', not on {device!r}")
    return tape_for(place.name)


def configure(devices: str | Sequence[str] | None = None, split_bytes: int | None = None) -> None:
    """Choose where the arrays made from now on lie. None keeps a setting.

    Args:
        devices: "cpu", or a GPU such as "cuda:0". The default is DUNNAGE_DEVICES, or else "cpu".
        split_bytes: a smaller array stays on the host, and NumPy itself computes with it. The
            default is DUNNAGE_SPLIT_BYTES, or else 256 KiB.

    Raises:
        ValueError: for an unknown device, several devices, or a negative size.
        DeviceError: if the GPU is missing.

    >>> import dunnage.numpy as np
    >>> np.configure(devices="cpu")
    """
    tape, size = settings.tape, settings.split_bytes
    if devices is not None:
        names = devices.split(",") if isinstance(devices, str) else list(devices)
        if len(names) != 1:
            raise ValueError(f"an array lies on one device, but {devices!r} names {len(names)}")
        tape = tape_on(names[0].strip() if isinstance(names[0], str) else names[0])
    if split_bytes is not None and (size := operator.index(split_bytes)) < 0:
        raise ValueError(f"split_bytes must be 0 or more, not {size}")
    settings.tape, settings.split_bytes, HOST.pause = tape, size, 0


def _from_environment() -> None:
    size = os.environ.get("DUNNAGE_SPLIT_BYTES", "").strip()
    if size and not size.isdecimal():
        raise ValueError(f"DUNNAGE_SPLIT_BYTES must be a number of bytes, not {size!r}")
    try:
        configure(
            os.environ.get("DUNNAGE_DEVICES", "").strip() or None, int(size) if size else None
        )
    except ValueError as error:
        raise ValueError(f"DUNNAGE_DEVICES: {error}") from None


_from_environment()
