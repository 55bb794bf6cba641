"""The Receiver."""

from __future__ import annotations

import dataclasses
import math
import os
import threading
import time
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from ..kernel import host_callable
from ..layout import integer, real
from ..memory import StreamLike, parse_device, public, uninterrupted
from ..packing import Selectable
from .addresses import LOOPBACK, Address, parse_address
from .assembly import Assembly, Limits, Stats
from .checksums import signer_for
from .delivery import Frame, frame_of
from .packets import deposit
from .partial_frames import WholeFrame
from .reports import note_packets
from .socket_reader import SocketReader
from .sockets import listening_socket

_TICK_SECONDS, _BUSY_TICK_SECONDS = 0.05, 30


class _Worker(threading.Thread):
    """Assembles frames in the background. It does not keep its Receiver alive."""

    def __init__(self, reader: SocketReader, assembly: Assembly) -> None:
        super().__init__(name="dunnage-receiver", daemon=True)
        self.reader, self.assembly, self.process = reader, assembly, os.getpid()
        self.failure: BaseException | None = None
        self.ended = False
        self._stopping = threading.Lock()
        self._stopping.acquire()

    def run(self) -> None:
        reader, assembly, ticked = self.reader, self.assembly, time.monotonic()
        try:
            while not reader.stopped:
                now = time.monotonic()
                assembly.take(reader.take(_TICK_SECONDS), reader.rows)
                # While we are behind, a frame that seems silent may have packets in the backlog.
                if now > ticked + (_BUSY_TICK_SECONDS if reader.behind else _TICK_SECONDS):
                    assembly.expire(ticked := now)
            assembly.expire(math.inf)
        except Exception as error:
            self.failure = error
        with assembly.changed:
            self.ended = True
            assembly.changed.notify_all()
        with self._stopping:
            reader.close()

    def stop(self) -> None:
        if os.getpid() == self.process:
            self.reader.interrupt()
            self._stopping.release()


class Receiver:
    """Listens in the background, and queues the frames that arrive whole or can be repaired.

    Args:
        address: as for a Sender. Port 0 takes a free one, and a multicast group is joined.
        key: the secret with which all packets must be signed.
        raw: take plain bytes and video, in UltraGrid's packets.
        max_frame_bytes: larger frames are lost.
        max_in_flight: beyond so many unfinished frames, the one silent longest is lost.
        max_queued: beyond so many frames that wait to be received, the oldest is lost.
        max_memory: beyond so many bytes of unfinished and waiting frames, older ones are lost.
        frame_timeout: the seconds after which a frame of which nothing more is heard is lost.
        interface: for a group, the name, the index or the IPv4 address of the one to listen on.

    Raises:
        TypeError, ValueError: for a bad argument.
        OSError: if the address is taken, or is not this machine's.

    >>> with dn.udp.Receiver("127.0.0.1:0") as rx, dn.udp.Sender(rx.address) as tx:
    ...     _ = tx.send(np.eye(2))
    ...     rx.receive(timeout=10).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    def __init__(
        self,
        address: Address = (LOOPBACK, 0),
        *,
        key: bytes | str | None = None,
        raw: bool = False,
        max_frame_bytes: int = 256 << 20,
        max_in_flight: int = 64,
        max_queued: int = 1024,
        max_memory: int = 1 << 30,
        frame_timeout: float = 2.0,
        interface: str | int | None = None,
    ) -> None:
        signer = signer_for(key, raw)
        limits = Limits(
            integer(max_frame_bytes, "max_frame_bytes", 0),
            integer(max_in_flight, "max_in_flight", 1),
            integer(max_queued, "max_queued", 1),
            integer(max_memory, "max_memory", 1),
            real(frame_timeout, "frame_timeout", 0, math.inf),
        )
        for function in (deposit, note_packets):
            host_callable(function, brief=True)
        self._raw, self._warned = bool(raw), False
        with uninterrupted():
            opened = listening_socket(address, interface)
            self._address = parse_address(opened.getsockname())
            reader = SocketReader(opened, self._raw, signer)
            self._worker = _Worker(reader, Assembly(limits, reader.answer, signer is not None))
            self._worker.start()
            self._stop = weakref.finalize(self, self._worker.stop)

    @property
    def address(self) -> tuple[str, int]:
        """The host and the port on which it listens."""
        return self._address

    @property
    @public
    def stats(self) -> Stats:
        """The counts so far."""
        self._warn_of_own_loss()
        with uninterrupted(), self._worker.assembly.changed:
            assembly = self._worker.assembly
            rejected = assembly.stats.rejected + self._worker.reader.rejected
            return dataclasses.replace(
                assembly.stats,
                rejected=rejected,
                packet_loss=assembly.packet_loss(),
                dropped=self._worker.reader.dropped,
            )

    def _warn_of_own_loss(self) -> None:
        """Warn once, on the user's thread, of data that the receiver itself has dropped."""
        worker = self._worker
        if self._warned or not (worker.assembly.crowded_out or worker.reader.dropped):
            return
        self._warned = True
        cause = (
            "a frame was past max_queued, max_memory or max_frame_bytes; raise that limit, or "
            "call receive sooner"
            if worker.assembly.crowded_out
            else "packets came faster than it could take them; lower the sender's rate, or keep "
            "this process from holding the GIL for long"
        )
        warnings.warn(f"the receiver itself has lost data: {cause}", RuntimeWarning, stacklevel=3)

    def receive(
        self, timeout: float | None = None, device: str = "cpu", stream: StreamLike = None
    ) -> Any:
        """The next frame's array, with the shape and the type that were sent, or its dict of them.

        Args:
            timeout: in seconds. None waits for good.
            device: "cpu" or "pinned" for NumPy arrays, or a GPU such as "cuda:0" for DeviceArrays.
            stream: orders the writing of a GPU's array.

        Raises:
            TimeoutError: if no frame comes in time.
            ValueError: if the receiver has been closed.

        >>> with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address) as tx:
        ...     _ = tx.send({"ids": np.arange(3, dtype="i2")})
        ...     rx.receive(10)
        {'ids': array([0, 1, 2], dtype=int16)}
        """
        return self.receive_frame(timeout, device=device, stream=stream).array

    def receive_frame(
        self,
        timeout: float | None = None,
        out: Selectable | Mapping[str, Selectable] | None = None,
        *,
        device: str = "cpu",
        stream: StreamLike = None,
    ) -> Frame:
        """The next frame, in `out` or in a new array. One that does not fit `out` stays queued.

        Args:
            timeout: in seconds. None waits for good.
            out: a selection of the frame's shape and type, or for named arrays a dict of them.
            device: where a new array goes: "cpu", "pinned", or a GPU such as "cuda:0".
            stream: orders the writing of a GPU's array.

        Raises:
            TimeoutError: if no frame comes in time.
            TypeError, ValueError: if `out` does not fit, and then nothing has been written; or if
                the receiver has been closed.

        >>> with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address) as tx:
        ...     tx.send(b"ab") == rx.receive_frame(10, out := np.zeros(2, "u1")).sequence
        True
        >>> out.tobytes()
        b'ab'
        """
        device, worker = parse_device(device).name, self._worker
        seconds = math.inf if timeout is None else real(timeout, "timeout", 0, math.inf)
        if os.getpid() != worker.process:
            raise ValueError("a Receiver does not survive a fork; make one in this process")
        assembly, deadline = worker.assembly, time.monotonic() + seconds
        while True:
            self._warn_of_own_loss()
            # Ctrl-C must neither leave the lock held, nor take a frame away with it.
            with uninterrupted() as interrupts:
                whole = self._next(min(deadline - time.monotonic(), _TICK_SECONDS))
                if whole is not None:
                    frame = None
                    try:
                        made = frame_of(whole, self._raw, out, device, stream)
                        if interrupts.held is None:
                            frame = made
                            assembly.spares.give(whole.blocks)
                            return frame
                    finally:
                        if frame is None:
                            with assembly.changed:
                                assembly.put_back(whole)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"no frame came in {timeout} seconds")

    def _next(self, seconds: float) -> WholeFrame | None:
        worker = self._worker
        queue, changed = worker.assembly.queue, worker.assembly.changed
        with changed:
            changed.wait_for(lambda: queue or worker.ended, seconds)
            if not self._stop.alive:
                raise ValueError("this receiver has been closed")
            if not queue and worker.failure is not None:
                raise worker.failure
            return worker.assembly.pop() if queue else None

    def close(self) -> None:
        """Stop listening. The frames that were still arriving count as lost."""
        with uninterrupted():
            self._stop()
            if os.getpid() == self._worker.process:
                self._worker.join()
                with self._worker.assembly.changed:
                    self._worker.assembly.queue.clear()
                    self._worker.assembly.spares.shrink(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Receiver holds a socket, so it cannot be pickled or copied")
