"""Measuring a sender's packet loss, reporting it back, and following the reports."""

import socket
import struct
import time
from collections import deque

import numpy as np

from ..kernel import Int, Kernel, Pointer, host_callable, i64, signed
from .checksums import TAG_BYTES, Signer
from .packets import PACKET_COLUMNS, SEQUENCE, SLICE_BYTES

WINDOW, REPORT_SECONDS, _LEAST_REPORTED = 2048, 0.2, 256
# The losses that "auto" prepares for. It starts at the first, and the last is its cap.
LEVELS = (0.03, 0.05, 0.08, 0.12, 0.16, 0.2, 0.25, 0.3)

# The magic, the version, the loss in 65,535ths, the sender's RTP source, and one of its frames.
_REPORT = struct.Struct(">4sBHII")
_MAGIC, _VERSION = b"DNRR", 1
# A report counts for at least this long, and for this many frames.
_HOLD_SECONDS, _HOLD_FRAMES = 2.0, 4
_MOST_READ, _MOST_BEHIND = 256, 1 << 16
_HIGHEST, _SPAN, _WORDS = range(3)


def note_packets(k: Kernel, state: Pointer, rows: Pointer, count: Int) -> None:
    """Mark packets as seen. `state` has _WORDS words, then a flag for each recent RTP number."""
    words, seen = state.of(i64), state + 8 * _WORDS
    for n in k.range(0, count):
        row = rows.of(i64) + n * PACKET_COLUMNS
        with k.when(row[SLICE_BYTES] != 0):
            ahead = (row[SEQUENCE] - words[_HIGHEST]).to(signed(2)).to(i64)
            # A number far behind may have wrapped during a long silence, so start again from it.
            with k.when((words[_SPAN] == 0) | (ahead <= -WINDOW)):
                words[_HIGHEST], words[_SPAN] = row[SEQUENCE], 1
                k.call("memset", seen, k.constant(0), k.constant(WINDOW))
            ahead = (row[SEQUENCE] - words[_HIGHEST]).to(signed(2)).to(i64)
            for step in k.range(1, ahead.minimum(WINDOW) + 1):
                seen[(words[_HIGHEST] + step) & (WINDOW - 1)] = 0
            words[_HIGHEST] += ahead.maximum(0)
            words[_SPAN] = (words[_SPAN] + ahead.maximum(0)).maximum(1 - ahead).minimum(WINDOW)
            seen[row[SEQUENCE] & (WINDOW - 1)] = 1


class LossMeter:
    """Which of one sender's latest packets have come."""

    def __init__(self) -> None:
        self._state = np.zeros(_WORDS + WINDOW // 8, np.int64)
        self._address: int = self._state.ctypes.data
        # The receiver's packet count when it last heard this sender, and the last report's time.
        self.heard, self.reported = 0, -REPORT_SECONDS
        # The highest number at each of the last second's reports.
        self._marks: deque[int] = deque(maxlen=6)

    def note(self, rows: int, first: int, end: int) -> None:
        host_callable(note_packets, brief=True)(
            self._address, rows + 8 * PACKET_COLUMNS * first, end - first
        )

    def counts(self, most: int = WINDOW) -> tuple[int, int]:
        """How many of the latest packets were lost, and out of how many."""
        state = self._state.copy()
        span = min(int(state[_SPAN]), most)
        seen = state[_WORDS:].view(np.uint8)[(state[_HIGHEST] - np.arange(span)) % WINDOW]
        return span - int(np.count_nonzero(seen)), span

    def report(self, source: int, frame: int, signer: Signer | None) -> bytes:
        """The report to send back, which is shorter than any packet that can ask for it.

        It covers about the last second, since the whole window of a slow stream would be out of
        date.
        """
        self._marks.append(int(self._state[_HIGHEST]))
        lost, span = self.counts(max(self._marks[-1] - self._marks[0], _LEAST_REPORTED))
        text = _REPORT.pack(_MAGIC, _VERSION, 0xFFFF * lost // max(span, 1), source, frame)
        return text + (signer.tag(memoryview(text)) if signer else b"")


class LossFollower:
    """Tracks the loss to prepare for: that of the worst recent report from any receiver."""

    def __init__(self, opened: socket.socket, source: int, signer: Signer | None) -> None:
        self._socket, self._source, self._signer = opened, source, signer
        # For each level, the time and the frame at which a report last called for it.
        self._called: dict[float, tuple[float, int]] = {}
        self.loss = LEVELS[0]

    def update(self, sequence: int, numbers: int) -> None:
        """Read the reports before frame `sequence`. They count frames modulo `numbers`."""
        now = time.monotonic()
        for _ in range(_MOST_READ):
            try:
                report = self._read(self._socket.recv(128, socket.MSG_DONTWAIT))
            except OSError:
                break
            if report is not None and (sequence - report[1]) % numbers <= min(
                sequence, _MOST_BEHIND
            ):
                # Add a margin, since both the loss and its measurement vary from frame to frame.
                level = next(
                    (each for each in LEVELS if each >= 1.15 * report[0] + 0.015), LEVELS[-1]
                )
                self._called[level] = (now, sequence)
        held = (
            level
            for level, (then, frame) in self._called.items()
            if now - then < _HOLD_SECONDS or sequence - frame < _HOLD_FRAMES
        )
        self.loss = max(held, default=LEVELS[0])

    def _read(self, data: bytes) -> tuple[float, int] | None:
        if len(data) != _REPORT.size + TAG_BYTES * bool(self._signer):
            return None
        magic, version, loss, source, frame = _REPORT.unpack_from(data)
        if (magic, version, source) != (_MAGIC, _VERSION, self._source):
            return None
        return (
            None
            if self._signer and not self._signer.accepts(memoryview(data))
            else (loss / 0xFFFF, frame)
        )
