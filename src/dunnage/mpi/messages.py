"""Selections as messages between ranks. The bytes on the wire are the plain message."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from ..comm import (
    bad_timeout,
    check_comm,
    has_ended,
    keep_for_good,
    largest_tag,
    mpi,
    poll,
    timeout,
    watch_for_end,
    with_bytes,
    world_ranks,
)
from ..kernel import BYTES_SENT, EXCHANGES, counters
from ..layout import check_datarep, integer
from ..memory import StreamLike, View, host_view, is_interrupt, stream_handle, uninterrupted
from ..packing import Selectable, Transfer

if TYPE_CHECKING:
    from mpi4py import MPI

# MPI may still use the buffer of a request that its caller has dropped.
_unfinished: set[Request] = set()
keep_for_good(_unfinished)


class Request:
    """A send or a receive that is under way."""

    def __init__(
        self,
        request: Any,
        buffer: View,
        finish: Callable[[int | None], None] | None,
        comm: Any,
        peer: int,
    ) -> None:
        self._request, self._finish, self._comm, self._peer = request, finish, comm, peer
        self._buffer: View | None = buffer
        self._status: MPI.Status = mpi().Status()
        _unfinished.add(self)

    def wait(self) -> MPI.Status:
        """Block until it is done, and any values have been unpacked. Returns mpi4py's Status."""
        _wait(self._complete, self._comm, self._peer)
        return self._status

    def test(self) -> bool:
        """Whether it is done. This does not wait for the other rank."""
        return self._complete()

    def _complete(self) -> bool:
        library = mpi()
        if self._buffer is None:
            if self._finish is not None:
                raise ValueError("this receive was interrupted, and its message is lost")
            return True
        try:
            if not self._request.Test(self._status):
                return False
            size = self._status.Get_elements(library.BYTE) if self._finish else 0
        except library.Exception as error:
            if error.Get_error_class() != library.ERR_TRUNCATE:
                raise
            size = None
        finish, self._buffer = self._finish, None
        _unfinished.discard(self)
        if finish is not None:
            try:
                finish(size)
            except Exception as error:
                self._finish = self._finish if is_interrupt(error) else None
                raise
            self._finish = None
        return True


def _wait(done: Callable[[], object], comm: Any, peer: int) -> None:
    """Wait until `done`, and raise if the peer has ended. A negative peer stands for any rank."""

    def ended() -> list[int]:
        if not comm or (peer < 0 and comm.Is_inter()):
            return []
        peers = [peer] if peer >= 0 else [n for n in range(comm.size) if n != comm.rank]
        return peers if all(map(has_ended, world_ranks(comm, peers))) else []

    if not done():
        look = watch_for_end(comm.rank if comm else 0, ended)
        poll(done, lambda: [peer] * (peer >= 0), look=look)


def _check_peer(comm: Any, rank: int, tag: int, *, receiving: bool) -> tuple[int, int]:
    check_comm(comm)
    if problem := bad_timeout():
        raise ValueError(problem)
    library, name = mpi(), "source" if receiving else "dest"
    rank, tag = integer(rank, name), integer(tag, "tag")
    size = comm.Get_remote_size() if comm.Is_inter() else comm.Get_size()
    if not (
        0 <= rank < size or rank == library.PROC_NULL or (receiving and rank == library.ANY_SOURCE)
    ):
        raise ValueError(f"{name} {rank} is not one of the communicator's {size} rank(s)")
    largest = largest_tag(comm)
    if not (0 <= tag <= largest or (receiving and tag == library.ANY_TAG)):
        raise ValueError(f"tag must be from 0 to {largest:,}, not {tag}")
    return rank, tag


def _in_place(transfer: Transfer, stream: StreamLike) -> View | None:
    """The one selection's own memory, if that is the message and MPI can use it.

    MPI would go on using it after a wait that was cut short, so it is only for blocking calls.
    """
    views, message = transfer.views, transfer.message
    plain = len(views) == 1 and views[0].gpu is None and not transfer.libraries and stream is None
    if not plain or not message.layouts[0].dense or timeout() < math.inf:
        return None
    address = views[0].address + message.bounds[0][0]
    return View(None, address, (message.nbytes,), (1,), np.dtype(np.uint8), keep=views[0])


def _count(message: View) -> None:
    counters[EXCHANGES] += 1
    counters[BYTES_SENT] += message.shape[0]


def _packed(transfer: Transfer, stream: StreamLike) -> View:
    # A GPU packs straight into pinned memory, so packing and the copy to the host are one.
    buffer = host_view(transfer.message.nbytes, transfer.views)
    transfer.pack(0, transfer.message.nbytes, buffer.as_numpy(), stream, wait=True)
    return buffer


def send(
    comm: MPI.Comm,
    dest: int,
    *selections: Selectable,
    tag: int = 0,
    datarep: str = "native",
    stream: StreamLike = None,
) -> None:
    """Send the selections' values as one message of bytes, which any MPI program can receive.

    Args:
        comm: an mpi4py communicator.
        dest: a rank, or MPI.PROC_NULL.
        selections: as for `dunnage.pack`, on any device. The MPI need not be GPU-aware.
        tag: from 0 to the MPI's largest.
        datarep, stream: as for `dunnage.pack`.

    Raises:
        TypeError, ValueError: for a bad argument. Nothing has been sent.
        TimeoutError: after DUNNAGE_TIMEOUT seconds.

    >>> from mpi4py import MPI
    >>> receiving = MPI.COMM_SELF.Irecv(u := bytearray(2))
    >>> dn.mpi.send(MPI.COMM_SELF, 0, dn.take(b"abc", [2, 0]))
    >>> receiving.Wait(), u
    (True, bytearray(b'ca'))
    """
    peer = _check_peer(comm, dest, tag, receiving=False)
    transfer = Transfer(selections, check_datarep(datarep))
    in_place = _in_place(transfer, stream)
    buffer = in_place or _packed(transfer, stream)
    _count(buffer)
    # MPI reads the program's own array until the message has left.
    with uninterrupted(impatient=True) if in_place else nullcontext():
        if not (request := with_bytes(comm.Isend, buffer, *peer)).Test():
            Request(request, buffer, None, comm, peer[0]).wait()


def isend(
    comm: MPI.Comm,
    dest: int,
    *selections: Selectable,
    tag: int = 0,
    datarep: str = "native",
    stream: StreamLike = None,
) -> Request:
    """Start a send. The values are packed before this returns, so the arrays may then change.

    It has the arguments and errors of `send`.

    >>> from mpi4py import MPI
    >>> sending = dn.mpi.isend(MPI.COMM_SELF, 0, b"a", b"b")
    >>> MPI.COMM_SELF.Recv(u := bytearray(2))
    >>> u, sending.test()
    (bytearray(b'ab'), True)
    """
    peer = _check_peer(comm, dest, tag, receiving=False)
    buffer = _packed(Transfer(selections, check_datarep(datarep)), stream)
    _count(buffer)
    return Request(with_bytes(comm.Isend, buffer, *peer), buffer, None, comm, peer[0])


def _receiver(selections: tuple[object, ...], datarep: str, stream: StreamLike) -> Transfer:
    """Check the selections first, so that no message is taken that could not be delivered."""
    transfer = Transfer(selections, check_datarep(datarep))
    transfer.check_writable()
    if stream is not None:
        stream_handle(stream)
    return transfer


def recv(
    comm: MPI.Comm,
    source: int,
    *selections: Selectable,
    tag: int = 0,
    datarep: str = "native",
    stream: StreamLike = None,
) -> MPI.Status:
    """Receive one message into the selections.

    Args:
        comm: an mpi4py communicator.
        source: a rank, MPI.ANY_SOURCE or MPI.PROC_NULL.
        selections: where the values go, as for `dunnage.unpack`.
        tag: the message's, or MPI.ANY_TAG.
        datarep, stream: as for `dunnage.unpack`.

    Raises:
        ValueError: for a bad argument, before a message is taken; or for a message of another
            size, of which nothing is written.
        TimeoutError: after DUNNAGE_TIMEOUT seconds.

    >>> from mpi4py import MPI
    >>> sending, u = dn.mpi.isend(MPI.COMM_SELF, 0, b"ab"), bytearray(2)
    >>> dn.mpi.recv(MPI.COMM_SELF, 0, u).source, u, sending.test()
    (0, bytearray(b'ab'), True)
    """
    peer = _check_peer(comm, source, tag, receiving=True)
    transfer, library = _receiver(selections, datarep, stream), mpi()
    status: MPI.Status = library.Status()
    nbytes = transfer.message.nbytes
    in_place = _in_place(transfer, stream)
    buffer = in_place or host_view(nbytes, transfer.views)
    # Probe first, so that the message's size is known before any byte is written.
    matches: list[Any] = [None]

    def matched() -> bool:
        matches[0] = comm.Improbe(*peer, status)
        return matches[0] is not None

    _wait(matched, comm, peer[0])
    size, message = status.Get_elements(library.BYTE), matches[0]
    if peer[0] == library.PROC_NULL:
        return status
    buffer = buffer if size == nbytes else host_view(size, [])
    if buffer is in_place:
        with_bytes(message.Recv, buffer)
    elif not (request := with_bytes(message.Irecv, buffer)).Test():
        Request(request, buffer, None, comm, status.source).wait()
    if size != nbytes:
        raise ValueError(transfer.wrong_size("the message", size, nbytes))
    if in_place is None:
        Transfer(selections, transfer.message.datarep).unpack(
            0, buffer.as_numpy(), stream, whole=True
        )
    return status


def irecv(
    comm: MPI.Comm,
    source: int,
    *selections: Selectable,
    tag: int = 0,
    datarep: str = "native",
    stream: StreamLike = None,
) -> Request:
    """Start a receive. The selections are written when the request is waited for.

    It has the arguments of `recv`. A message of another size raises in `wait` or `test`.

    >>> from mpi4py import MPI
    >>> receiving = dn.mpi.irecv(MPI.COMM_SELF, 0, u := bytearray(2))
    >>> MPI.COMM_SELF.Send(b"ab", 0)
    >>> receiving.wait().source, u
    (0, bytearray(b'ab'))
    """
    peer = _check_peer(comm, source, tag, receiving=True)
    transfer = _receiver(selections, datarep, stream)
    nbytes = transfer.message.nbytes
    # Open MPI writes a message that is too long past the end of its buffer, unless that has a gap.
    gap = mpi().get_vendor()[0] == "Open MPI"
    buffer = host_view(nbytes + 3 * gap, transfer.views)

    def finish(size: int | None) -> None:
        if size is None or size > nbytes:
            raise ValueError(
                f"the message holds more than the {nbytes:,} bytes that these selections take"
            )
        if size != nbytes:
            raise ValueError(transfer.wrong_size("the message", size, nbytes))
        # The arrays are looked at anew, since a tensor may have moved.
        Transfer(selections, transfer.message.datarep).unpack(
            0, buffer.as_numpy()[:nbytes], stream, whole=True
        )

    request = with_bytes(comm.Irecv, buffer, *peer, gap=gap)
    return Request(request, buffer, None if peer[0] == mpi().PROC_NULL else finish, comm, peer[0])


def sendrecv(
    comm: MPI.Comm,
    dest: int,
    send: Selectable | Sequence[Selectable],
    source: int,
    recv: Selectable | Sequence[Selectable],
    *,
    tag: int = 0,
    recvtag: int | None = None,
    datarep: str = "native",
    stream: StreamLike = None,
) -> MPI.Status:
    """Send one message and receive another, in such a way that a ring of ranks cannot deadlock.

    The values that leave are read first, so the two sides may overlap.

    Args:
        comm: an mpi4py communicator.
        dest, send: a rank, and the selection that goes to it, or a tuple of several.
        source, recv: a rank, and the selection that its message fills, or a tuple of several.
        tag: the tag of both messages, unless `recvtag` has the second's.
        datarep, stream: as for `send` and `recv`.

    Returns:
        mpi4py's Status of the message received.

    Raises:
        ValueError: for a bad argument, before anything is sent; or for a message of another size,
            of which nothing is written.

    >>> from mpi4py import MPI
    >>> u = np.arange(4)
    >>> dn.mpi.sendrecv(MPI.COMM_SELF, 0, u[:3], 0, u[1:]).source, u.tolist()
    (0, [0, 0, 1, 2])
    """
    sent, filled = (tuple(s) if isinstance(s, (tuple, list)) else (s,) for s in (send, recv))
    recvtag = tag if recvtag is None else recvtag
    _check_peer(comm, source, recvtag, receiving=True)
    _receiver(filled, datarep, stream)
    sending = isend(comm, dest, *sent, tag=tag, datarep=datarep, stream=stream)
    try:
        status = _receive(comm, source, *filled, tag=recvtag, datarep=datarep, stream=stream)
    except ValueError:
        sending.wait()
        raise
    sending.wait()
    return status


# Within `sendrecv`, an argument shadows the name `recv`.
_receive = recv
