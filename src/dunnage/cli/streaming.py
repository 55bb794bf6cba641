"""The commands `send` and `receive`."""

import math
import os
import re
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import udp
from ..files import write_anew, write_npy
from ..memory import to_stored
from .messages import selected
from .options import parse_rate
from .progress import byte_progress
from .stopping import deferred_stop

KeyFile = Annotated[
    Path | None, Option(metavar="FILE", help="A file with a secret that both ends share.")
]
Raw = Annotated[bool, Option("--raw", help="Plain bytes in one block, as UltraGrid has them.")]
Loss = Annotated[float, Option(help="The fraction of packets that may be lost.")]
Rate = Annotated[str, Option(help="Bytes a second on the wire, as in 50MB, or bits, as in 2Gbit.")]

_FRAME_FILE = re.compile(r"frame-([0-9]{6,18})\.npy")


def read_key(path: Path | None) -> bytes | None:
    if path is None:
        return None
    with path.open("rb") as file:
        key = file.read(4097)
    if len(key) > 4096:
        raise ValueError(f"{path} is too long for a key, which has 4,096 bytes at most")
    # Editors differ in how they start and end a line.
    return key.removeprefix(b"\xef\xbb\xbf").strip()


def _free_paths(folder: Path) -> Iterator[Path]:
    matches = filter(None, map(_FRAME_FILE.fullmatch, os.listdir(folder)))
    first = max((int(match[1]) + 1 for match in matches), default=0)
    return (folder / f"frame-{number:06}.npy" for number in count(first))


def send(
    arguments: Annotated[
        list[str], Argument(metavar="FIELD.npy... HOST:PORT", help="What, and where to.")
    ],
    select: Annotated[str, Option(help="The part of each array, as in ':, 2:4'.")] = "...",
    loss: Loss = 0.05,
    rate: Rate = "50MB",
    packet_bytes: Annotated[int, Option(help="The most that a UDP packet holds.")] = 1400,
    key_file: KeyFile = None,
    raw: Raw = False,
) -> None:
    """Send .npy arrays over UDP, each as one frame."""
    *fields, address = arguments
    if not fields:
        raise ValueError("send takes one or more .npy files, and then HOST:PORT")
    udp.parse_address(address)
    views, key = selected(map(Path, fields), select), read_key(key_file)
    with (
        udp.Sender(
            address, loss, parse_rate(rate), packet_bytes=packet_bytes, key=key, raw=raw
        ) as sender,
        byte_progress("Sending", sum(view.nbytes for view in views)) as advance,
    ):
        for view in views:
            sender.send(view)
            advance(view.nbytes)


def receive(
    address: Annotated[str, Argument(metavar="[HOST:]PORT", help="By default on 127.0.0.1.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="Where the frames go.")
    ],
    frames: Annotated[
        int | None, Option("--count", min=1, help="Stop after this many frames.")
    ] = None,
    timeout: Annotated[
        float | None, Option(min=0, help="Stop after this many idle seconds.")
    ] = None,
    max_frame_bytes: Annotated[int, Option(min=0, help="Larger frames are dropped.")] = 256 << 20,
    key_file: KeyFile = None,
    raw: Raw = False,
) -> None:
    """Receive frames over UDP into .npy files, until Ctrl-C."""
    limits = {"max_frame_bytes": max_frame_bytes, "max_memory": max(4 * max_frame_bytes, 1 << 30)}
    with udp.Receiver(address, key=read_key(key_file), raw=raw, **limits) as receiver:
        output.mkdir(parents=True, exist_ok=True)
        paths = _free_paths(output)
        host, port = receiver.address
        print(
            f"Listening on {f'[{host}]' if ':' in host else host}:{port}",
            file=sys.stderr,
            flush=True,
        )
        written, idle = 0, time.monotonic()
        # After Ctrl-C the frames that have arrived are still written.
        with deferred_stop() as stopping:
            last = math.inf
            while written != frames and written < last:
                if stopping() and last == math.inf:
                    last = receiver.stats.delivered
                try:
                    frame = receiver.receive_frame(0 if stopping() else 0.1)
                except TimeoutError:
                    if stopping() or (timeout is not None and time.monotonic() - idle > timeout):
                        break
                    continue
                array = frame.array
                path = write_anew(
                    output, paths, partial(write_npy, array=array, stored=to_stored(array.dtype))
                )
                written, idle = written + 1, time.monotonic()
                print(f"{path}: frame {frame.sequence}, {array.dtype} {array.shape}", flush=True)
    stats = receiver.stats
    print(
        f"{written:,} frame(s) written, {stats.repaired:,} repaired and {stats.lost:,} lost; "
        f"{stats.rejected:,} packet(s) rejected",
        file=sys.stderr,
    )
    if frames is not None and written < frames:
        raise TimeoutError(f"only {written:,} of {frames:,} frames came")
