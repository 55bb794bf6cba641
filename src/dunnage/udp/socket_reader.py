"""Emptying a socket into a ring, on a thread that never needs the GIL, and parsing the ring."""

import os
import select
import socket
import struct
import threading
from contextlib import suppress

import numpy as np

from ..kernel import Arrays, Bundle, Int, Kernel, Pointer, Value, host_callable, i32, i64, u8, u32
from .checksums import CRC_TABLES, TAG_BYTES, Signer
from .packets import ADDRESS, LENGTH, PACKET_COLUMNS, SHARED_COLUMNS, SLICE_BYTES, read_packet
from .reports import LossMeter

RING_BYTES = 64 << 20
# While parsing keeps up, only this much of the ring is used.
_WARM_BYTES = 4 << 20

# A record in the ring has these words, then the data of one call: a packet, or several of one size.
_NAME_WORDS = 4
_DATA_BYTES, _SEGMENT, _RECORD_WORDS = range(_NAME_WORDS, _NAME_WORDS + 3)
_MOST_DATA = 1 << 16
_LARGEST_RECORD = 8 * _RECORD_WORDS + _MOST_DATA

# The counts of bytes written and read have a cache line each.
_HEAD, _TAIL, _JUMP, _STOP, _REJECTED, _DROPPED, _STATE_WORDS = range(0, 56, 8)
_UDP_GRO, _SO_RCVBUFFORCE, _SO_MEMINFO = 104, 33, 55
# What SO_MEMINFO gives. The last number counts drops.
_MEMINFO = struct.Struct("9I")

# A run is consecutive packets of one block. Its columns are the sender's address, the values that
# the packets share, and their first and end rows in the table of packets.
_ALIKE = _NAME_WORDS + SHARED_COLUMNS
_RUN_COLUMNS = _ALIKE + 2
_MOST_PACKETS, _MOST_SEGMENTS = 8192, 256

_RING = Bundle(ring=u8, state=i64, packets=i64, runs=i64, tables=u32)


def _next_record(place: Value, nbytes: Value) -> Value:
    """Where the next record starts. A record never wraps around the ring's end."""
    end = place + 8 * _RECORD_WORDS + ((nbytes + 7) & -8)
    left = RING_BYTES - end % RING_BYTES
    return (left < _LARGEST_RECORD).select(end + left, end)


def _past_jump(state: Pointer, place: Value) -> Value:
    """`place`, or the ring's next start if the writer jumped there when the ring was empty."""
    jumped = (place > 0) & (place == (state + _JUMP).atomic_load())
    return jumped.select(place + RING_BYTES - place % RING_BYTES, place)


def read_socket(k: Kernel, table: Pointer, source: Int, bell: Int, stop: Int) -> None:
    """Receive until `stop` is readable. A byte is written to `bell` to announce new records.

    While the ring is full, each record overwrites the one before. The last is kept, since its
    frame's number shows how many frames were lost.
    """
    t, rung, held = _RING.open(k, table), k.variable(0), k.variable(0)

    def is_full(tail: Value) -> Value:
        room = _past_jump(t.state, tail) + RING_BYTES - t.state[_HEAD]
        full: Value = room < 3 * _LARGEST_RECORD
        return full

    message, vector, control, polled, name = (k.stack(i64, 8) for _ in range(5))
    polled[0], polled[1] = source | (select.POLLIN << 32), stop | (select.POLLIN << 32)
    with k.loop() as loop:
        loop.leave_if((t.state + _STOP).atomic_load() != 0)
        tail = (t.state + _TAIL).atomic_load()
        with k.when((held.value != 0) & ~is_full(tail)):
            last = (t.ring + t.state[_HEAD] % RING_BYTES).of(i64)
            (t.state + _HEAD).atomic_swap(_next_record(t.state[_HEAD], last[_DATA_BYTES]))
            held.value = 0
        with k.when((tail == t.state[_HEAD]) & (tail % RING_BYTES > _WARM_BYTES)):
            (t.state + _JUMP).atomic_swap(tail)
            (t.state + _HEAD).atomic_swap(_past_jump(t.state, tail))
        head, nbytes = t.state[_HEAD], k.variable(-1)
        record = (t.ring + head % RING_BYTES).of(i64)
        vector[0], vector[1] = (record + _RECORD_WORDS).address, _MOST_DATA
        for n in range(_NAME_WORDS):
            name[n] = 0
        words: list[Value | int] = [name.address, 8 * _NAME_WORDS, vector.address, 1]
        for n, word in enumerate([*words, control.address, 64, 0]):
            message[n] = word
        nbytes.value = k.call("recvmsg", source, message, k.constant(socket.MSG_DONTWAIT))
        with k.when(nbytes.value >= 0):
            for n in range(_NAME_WORDS):
                record[n] = name[n]
            # The only control message that we ask for gives the size of packets that were joined.
            segment = (message[5] > 0).select(control.of(i32)[4].to(i64), nbytes.value)
            record[_DATA_BYTES], record[_SEGMENT] = nbytes.value, segment
            for full in k.cases(is_full(tail)):
                if full:
                    (t.state + _DROPPED).atomic_add(held.value)
                    held.value = ((nbytes.value - 1) // segment.maximum(1) + 1).maximum(1)
                else:
                    (t.state + _HEAD).atomic_swap(_next_record(head, nbytes.value))
        waiting = t.state[_HEAD] - rung.value
        with k.when(waiting > (nbytes.value < 0).select(0, _WARM_BYTES // 32)):
            k.call("write", bell, control, k.constant(1))
            rung.value = t.state[_HEAD]
        with k.when(nbytes.value < 0):
            k.call("poll", polled, k.constant(2), (held.value != 0).select(1, -1), result=i32)


def release(k: Kernel, table: Pointer, end: Int) -> Value:
    """Free the ring up to `end`, which must no longer be read. Returns whether more is waiting."""
    state = _RING.open(k, table).state
    (state + _TAIL).atomic_swap(end)
    waiting: Value = (state + _HEAD).atomic_load() != end
    return waiting.to(i64)


def halt(k: Kernel, table: Pointer) -> None:
    (_RING.open(k, table).state + _STOP).atomic_swap(1)


def parse(k: Kernel, table: Pointer, raw: Int, tag_bytes: Int, end: Pointer) -> Value:
    """List the sound packets of some records, and return their number of runs."""
    t, runs, count = _RING.open(k, table), k.variable(0), k.variable(0)
    place, head = k.variable(t.state[_TAIL]), (t.state + _HEAD).atomic_load()
    with k.when(place.value != head):
        place.value = _past_jump(t.state, place.value)
    with k.loop() as loop:
        loop.leave_if((place.value == head) | (count.value > _MOST_PACKETS - _MOST_SEGMENTS))
        record = (t.ring + place.value % RING_BYTES).of(i64)
        nbytes = record[_DATA_BYTES]
        segment = record[_SEGMENT].maximum(nbytes // _MOST_SEGMENTS + 1)
        for at in k.range(0, nbytes.maximum(1), segment):
            run = t.runs + runs.value * _RUN_COLUMNS
            packet = ((record + _RECORD_WORDS).of(u8) + at, segment.minimum(nbytes - at))
            rows = (t.packets + count.value * PACKET_COLUMNS, run + _NAME_WORDS)
            for sound in k.cases(read_packet(k, *packet, raw, tag_bytes, t.tables, *rows)):
                if not sound:
                    t.state[_REJECTED] += 1
                    continue
                for n in range(_NAME_WORDS):
                    run[n] = record[n]
                new, last = runs.value == 0, run + (runs.value == 0).select(0, -_RUN_COLUMNS)
                for n in range(_ALIKE):
                    new |= run[n] != last[n]
                run[_ALIKE] = count.value
                count.value += 1
                runs.value += new.to(i64)
                t.runs[runs.value * _RUN_COLUMNS - 1] = count.value
        place.value = _next_record(place.value, nbytes)
    end.of(i64)[0] = place.value
    return runs.value


class SocketReader:
    """Takes over a socket. Only `interrupt` may be called from a second thread."""

    def __init__(self, opened: socket.socket, raw: bool, signer: Signer | None) -> None:
        self._socket, self._raw, self._signer = opened, raw, signer
        for option in (socket.SO_RCVBUF, _SO_RCVBUFFORCE):
            with suppress(OSError):
                opened.setsockopt(socket.SOL_SOCKET, option, 4 << 20)
        with suppress(OSError):
            opened.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, 1)
        self._arrays = Arrays(
            _RING,
            ring=RING_BYTES,
            state=_STATE_WORDS,
            packets=np.zeros((_MOST_PACKETS + 1, PACKET_COLUMNS), np.int64),
            runs=np.zeros((_MOST_PACKETS + 1, _RUN_COLUMNS), np.int64),
            tables=CRC_TABLES,
        )
        self._end, self._parse, receive = (
            np.zeros(1, np.int64),
            host_callable(parse),
            host_callable(read_socket),
        )
        self._release, self._halt = (host_callable(f, brief=True) for f in (release, halt))
        # Only atomics may write this, since some processors reorder plain stores.
        self._arrays.state.flags.writeable = False
        self._forged = self._socket_drops = 0
        self.rows: int = self._arrays.packets.ctypes.data
        self._bell, self._stop = (os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC) for _ in range(2))
        self._poll = select.poll()
        for descriptor in (self._bell[0], self._stop[0]):
            self._poll.register(descriptor, select.POLLIN)
        arguments = (self._arrays.address, opened.fileno(), self._bell[1], self._stop[0])
        self._thread = threading.Thread(None, receive, "dunnage-reader", arguments, daemon=True)
        self._thread.start()

    @property
    def stopped(self) -> bool:
        return bool(self._arrays.state[_STOP])

    @property
    def rejected(self) -> int:
        return int(self._arrays.state[_REJECTED]) + self._forged

    @property
    def dropped(self) -> int:
        """The packets that found the socket or the ring full. Linux counts a GRO batch as one."""
        with suppress(OSError, struct.error):
            info = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)
            self._socket_drops = _MEMINFO.unpack(info)[-1]
        return int(self._arrays.state[_DROPPED]) + self._socket_drops

    @property
    def behind(self) -> bool:
        """Whether packets are waiting beyond those of the last `take`."""
        return bool(self._arrays.state[_HEAD] != self._end[0])

    def take(self, seconds: float) -> list[list[int]]:
        """The next runs, each with its count of valid packets. They last until the next call."""
        arrays = self._arrays
        waiting = self._release(arrays.address, int(self._end[0]))
        if not waiting and self._poll.poll(1000 * seconds):
            with suppress(BlockingIOError):
                os.read(self._bell[0], 1 << 16)
        tag_bytes = TAG_BYTES * bool(self._signer)
        count = self._parse(arrays.address, self._raw, tag_bytes, self._end.ctypes.data)
        runs: list[list[int]] = arrays.runs[:count].tolist()
        for run in runs:
            run.append(run[-1] - run[-2] - self._void_forgeries(*run[-2:]))
        return runs

    def _void_forgeries(self, first: int, end: int) -> int:
        if self._signer is None:
            return 0
        rows, forged = self._arrays.packets, 0
        ring, base = self._arrays.ring.data, self._arrays.ring.ctypes.data
        for n, (address, length) in enumerate(rows[first:end, [ADDRESS, LENGTH]].tolist(), first):
            if not self._signer.accepts(ring[address - base : address - base + length]):
                rows[n, SLICE_BYTES], forged = 0, forged + 1
        self._forged += forged
        return forged

    def answer(self, meter: LossMeter, source: int, frame: int, address: tuple[str, int]) -> None:
        with suppress(OSError):
            found = socket.getaddrinfo(*address, self._socket.family, flags=socket.AI_NUMERICHOST)
            report = meter.report(source, frame, self._signer)
            self._socket.sendto(report, socket.MSG_DONTWAIT, found[0][4])

    def interrupt(self) -> None:
        self._halt(self._arrays.address)
        os.write(self._stop[1], b"!")

    def close(self) -> None:
        """Call this after `interrupt`, once no thread calls `take` any more."""
        self._thread.join()
        self.dropped  # noqa: B018
        self._socket.close()
        for descriptor in (*self._bell, *self._stop):
            os.close(descriptor)
