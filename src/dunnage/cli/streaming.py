"""The commands `send` and `receive`."""

import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .. import udp
from .frame_files import FrameFolder
from .messages import Select, selected
from .options import parse_loss, parse_rate
from .progress import byte_progress
from .signals import deferred_stop

KeyFile = Annotated[
    Path | None, Option(metavar="FILE", help="A file with a secret that both ends share.")
]
Raw = Annotated[bool, Option("--raw", help="Plain bytes in one block, as UltraGrid has them.")]
Loss = Annotated[
    str, Option(metavar="FRACTION", help="The fraction of packets that may be lost, or auto.")
]
Interface = Annotated[str | None, Option(help="For a multicast group, the network interface.")]
Rate = Annotated[str, Option(help="Bytes a second on the wire, as in 50MB, or bits, as in 2Gbit.")]


def read_key(path: Path | None) -> bytes | None:
    if path is None:
        return None
    with path.open("rb") as file:
        key = file.read(4097)
    if len(key) > 4096:
        raise ValueError(f"{path} is too long for a key, which has 4,096 bytes at most")
    # Ignore a byte order mark and a final newline, which depend on the editor.
    return key.removeprefix(b"\xef\xbb\xbf").strip()


def _interface(text: str | None) -> str | int | None:
    return int(text) if text and text.isdecimal() else text


def _pictures(fields: list[str], views: list[Any]) -> list[Any]:
    """The pictures in the arrays. All are checked before the first is sent."""
    pictures = []
    for field, view in zip(fields, views, strict=True):
        try:
            udp.check_picture(view.shape[view.ndim == 4 :], view.dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{field}: {error}") from None
        pictures += list(view) if view.ndim == 4 else [view]
    return pictures


def _described(content: Any) -> str:
    if isinstance(content, Mapping):
        return ", ".join(f"{name!r:.60} {_described(array)}" for name, array in content.items())
    return f"{content.dtype} {content.shape}"


def send(
    arguments: Annotated[
        list[str], Argument(metavar="FIELD.npy... HOST:PORT", help="What, and where to.")
    ],
    select: Select = "...",
    loss: Loss = "0.05",
    rate: Rate = "50MB",
    packet_bytes: Annotated[int, Option(help="The most that a UDP packet holds.")] = 1400,
    key_file: KeyFile = None,
    raw: Raw = False,
    video: Annotated[
        bool, Option("--video", help="Pictures, or stacks of them, as UltraGrid's video.")
    ] = False,
    fps: Annotated[float, Option(help="With --video, pictures a second.")] = 30,
    burst: Annotated[int, Option(help="The longest run of lost packets to survive.")] = 1,
    ttl: Annotated[int, Option(help="For a multicast group, the routers to pass, plus one.")] = 1,
    interface: Interface = None,
) -> None:
    """Send .npy arrays over UDP, each as one frame."""
    *fields, address = arguments
    if not fields:
        raise ValueError("send takes one or more .npy files, and then HOST:PORT")
    udp.parse_address(address)
    views, key = selected(map(Path, fields), select), read_key(key_file)
    views = _pictures(fields, views) if video else views
    with (
        udp.Sender(
            address,
            parse_loss(loss),
            parse_rate(rate),
            packet_bytes=packet_bytes,
            key=key,
            raw=raw or video,
            burst=burst,
            ttl=ttl,
            interface=_interface(interface),
        ) as sender,
        byte_progress("Sending", sum(view.nbytes for view in views)) as advance,
    ):
        due, late = 0.0, 0
        for view in views:
            if video:
                time.sleep(max(0.0, due - time.monotonic()))
                start = time.monotonic()
                sender.send_video(view, fps)
                due = max(due, start - 0.002) + 1 / fps
                late += time.monotonic() > start + 1.05 / fps
            else:
                sender.send(view)
            advance(view.nbytes)
    if late > max(1, len(views) // 2):
        print(
            f"Warning: the pictures went slower than --fps {fps:g}, which takes a --rate of about "
            f"{1.3e-6 * fps * views[-1].nbytes:.0f}MB, and a processor that keeps up",
            file=sys.stderr,
        )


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
    video: Annotated[
        bool, Option("--video", help="Write the pictures of UltraGrid's video.")
    ] = False,
    interface: Interface = None,
) -> None:
    """Receive frames over UDP into .npy and .npz files, until Ctrl-C."""
    limits = {"max_frame_bytes": max_frame_bytes, "max_memory": max(4 * max_frame_bytes, 1 << 30)}
    with udp.Receiver(
        address, key=read_key(key_file), raw=raw or video, interface=_interface(interface), **limits
    ) as receiver:
        folder, skipped = FrameFolder(output), 0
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
            while written != frames and written + skipped < last:
                if stopping() and last == math.inf:
                    last = receiver.stats.delivered
                try:
                    frame = receiver.receive_frame(0 if stopping() else 0.1)
                except TimeoutError:
                    if stopping() or (timeout is not None and time.monotonic() - idle > timeout):
                        break
                    continue
                idle = time.monotonic()
                if video and frame.video is None:
                    if not skipped:
                        print(
                            "Skipping frames that are not RGB, RGBA or UYVY video", file=sys.stderr
                        )
                    skipped += 1
                    continue
                content = frame.video.image if video and frame.video else frame.array
                path, written = folder.write(content, frame.meta), written + 1
                print(f"{path}: frame {frame.sequence}, {_described(content)}", flush=True)
    stats = receiver.stats
    print(
        f"{written:,} frame(s) written, {stats.repaired:,} repaired and {stats.lost:,} lost; "
        f"{stats.rejected:,} packet(s) rejected" + f"; {skipped:,} skipped" * bool(skipped),
        file=sys.stderr,
    )
    if frames is not None and written < frames:
        raise TimeoutError(f"only {written:,} of {frames:,} frames came")
