"""Sorting packets into frames within limits, and accounting for every frame."""

import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from .addresses import from_sockaddr
from .packets import NUMBERS
from .partial_frames import FrameCoding, PartialFrame, SpareBlocks, WholeFrame
from .reports import REPORT_SECONDS, WINDOW, LossMeter

MOST_SENDERS = 256

# A frame may be this many frames late.
_WINDOW = 1024
# For this many retired senders, keep the last frame number, so that no frame is delivered twice.
_MOST_RETIRED = 1 << 16
_NO_ADDRESS = (0, 0, 0, 0)


@dataclass
class Stats:
    """A Receiver's counts so far, as its `stats`.

    Args:
        delivered: the frames that were queued, and have not been pushed out again.
        repaired: the frames that needed parity.
        lost: the frames given up on, skipped in a sender's numbering, or pushed out of the queue.
        received: the packets that were sound.
        rejected: the packets that were damaged, unsigned, of an unknown version or past a limit.
        packet_loss: the fraction that was lost of about the last 2,000 packets. `==` ignores it.
        dropped: the packets that came faster than this process took them. `==` ignores it too.

    >>> with dn.udp.Receiver() as rx, dn.udp.Sender(rx.address) as tx:
    ...     _ = tx.send(b"ab"), rx.receive(10)
    >>> rx.stats.delivered, rx.stats.lost
    (1, 0)
    """

    delivered: int = 0
    repaired: int = 0
    lost: int = 0
    received: int = 0
    rejected: int = 0
    packet_loss: float = field(default=0.0, compare=False)
    dropped: int = field(default=0, compare=False)


class Limits(NamedTuple):
    frame_bytes: int
    in_flight: int
    queued: int
    memory: int
    seconds: float


# Sends a meter's report, for a source and one of its frames, to an address.
Answer = Callable[[LossMeter, int, int, tuple[str, int]], object]


@lru_cache(MOST_SENDERS)
def _address(sender: tuple[int, ...]) -> tuple[str, int]:
    return from_sockaddr(struct.pack("4q", *sender[:4]))


class _Stream:
    """One sender's frame numbers. Those from `low` to `high` have been seen or skipped."""

    def __init__(self, number: int) -> None:
        self.low, self.high = number, number - 1
        self.stray = -NUMBERS
        # The highest full sequence number that was delivered.
        self.sequence = 0
        # For each skipped frame that may still come, the time at which it was skipped.
        self.awaited: dict[int, float] = {}


class Assembly:
    """One thread calls `take` and `expire`. `changed` guards the queue and the counts."""

    def __init__(self, limits: Limits, answer: Answer, signed: bool) -> None:
        self._answer, self._heard, self._signed = answer, 0, signed
        self._retired: dict[tuple[int, ...], tuple[int, int]] = {}
        self._addresses: dict[tuple[tuple[int, ...], int], tuple[int, ...]] = {}
        # The frames that were lost to one of the limits.
        self.crowded_out = 0
        self._meters: dict[tuple[int, ...], LossMeter] = {}
        self.limits, self.stats = limits, Stats()
        self.spares = SpareBlocks()
        self.queue: deque[WholeFrame] = deque()
        self._queued = 0
        self.changed = threading.Condition()
        self._streams: dict[tuple[int, ...], _Stream] = {}
        # Ordered by the time of each frame's latest packet, oldest first.
        self._frames: dict[tuple[tuple[int, ...], int], PartialFrame] = {}

    def take(self, runs: list[list[int]], rows: int) -> None:
        now = time.monotonic()
        for *sender, word, stamp, blocks, nbytes, code, seed, asking, first, end, count in runs:
            if not count:
                continue
            coding, (block, number) = FrameCoding(blocks, nbytes, code, seed), divmod(word, NUMBERS)
            self._measure(tuple(sender), (rows, first, end), number if asking else None, now)
            # Raw packets number tiles where ours number blocks, and each tile may be a frame.
            tile, block = (block, 0) if not blocks and coding.count == 1 else (0, block)
            # Anyone can replay a signed packet from another address, so the address is ignored.
            name = ((*(_NO_ADDRESS if self._signed else sender[:4]), *sender[4:], tile), number)
            frame = self._frames.get(name)
            sound = (
                self._fits(coding)
                if frame is None
                else frame.coding == coding and (not blocks or frame.stamp == stamp)
            )
            if block >= coding.count:
                self.stats.rejected += count
                continue
            if frame is None and self._is_new_frame(*name, now, count, raw=not blocks):
                if sound:
                    self._make_room(coding.memory())
                    frame = PartialFrame(coding, number, stamp, tile, self.spares)
                    self._addresses[name] = tuple(sender)
                else:
                    self.stats.lost += 1
                    self.crowded_out += 1
            self.stats.received += count * sound
            self.stats.rejected += count * (not sound)
            if frame is not None and sound:
                self._frames.pop(name, None)
                self._frames[name], frame.heard = frame, now
                frame.deposit(block, rows, first, end)
                if frame.is_whole():
                    self._settle(name)

    def _measure(
        self, sender: tuple[int, ...], packets: tuple[int, int, int], frame: int | None, now: float
    ) -> None:
        """Record packets in their sender's loss meter. If they ask for a report, `frame` is set."""
        with self.changed:
            self._meters[sender] = meter = self._meters.pop(sender, None) or LossMeter()
            if len(self._meters) > MOST_SENDERS:
                del self._meters[next(iter(self._meters))]
            meter.note(*packets)
            meter.heard = self._heard = self._heard + packets[2] - packets[1]
        if frame is not None and now - meter.reported >= REPORT_SECONDS:
            meter.reported = now
            self._answer(meter, sender[4], frame, _address(sender))

    def packet_loss(self) -> float:
        counts = [m.counts() for m in self._meters.values() if m.heard > self._heard - WINDOW]
        return sum(lost for lost, _ in counts) / max(sum(span for _, span in counts), 1)

    def _fits(self, coding: FrameCoding) -> bool:
        return (
            coding.least_bytes() <= self.limits.frame_bytes
            and coding.memory() <= self.limits.memory
        )

    def _is_new_frame(
        self, sender: tuple[int, ...], number: int, now: float, count: int, *, raw: bool
    ) -> bool:
        """Whether this is the first packet of a frame. Any frames that it skips become awaited."""
        stream = self._streams.pop(sender, None) or self._new_stream(sender, number)
        ahead = (number - stream.high + NUMBERS // 2) % NUMBERS - NUMBERS // 2
        self._streams[sender] = stream
        if raw and abs(ahead) > _WINDOW:
            # Raw packets have no checksum, so the number may be damaged: wait for a second packet.
            # A jump back needs a second frame, since the first may just be very late.
            step, stream.stray = number - stream.stray, number
            if not (step == 1 or (ahead > 0 and (step == 0 or count > 1))):
                return False
            if ahead < 0:
                self.stats.lost += len(stream.awaited) + 1
                self._streams[sender] = stream = _Stream(number)
                ahead = 1
        number = stream.high + ahead
        if len(self._streams) > MOST_SENDERS:
            self._retire(next(iter(self._streams)))
        if ahead > 0:
            skipped, stream.high = range(stream.high + 1, number), number
        elif ahead > -_WINDOW and number < stream.low:
            skipped, stream.low = range(number + 1, stream.low), number
        else:
            return stream.awaited.pop(number, None) is not None
        room = skipped[max(0, len(skipped) + len(stream.awaited) - _WINDOW) :]
        stream.awaited.update(dict.fromkeys(room, now))
        self.stats.lost += len(skipped) - len(room)
        return True

    def _new_stream(self, sender: tuple[int, ...], number: int) -> _Stream:
        stream = _Stream(number)
        if sender in self._retired:
            stream.high, stream.sequence = self._retired.pop(sender)
            stream.low = stream.high - _WINDOW
        return stream

    def _retire(self, sender: tuple[int, ...]) -> None:
        stream = self._streams.pop(sender)
        self.stats.lost += len(stream.awaited)
        self._retired[sender] = stream.high, stream.sequence
        if len(self._retired) > _MOST_RETIRED:
            del self._retired[next(iter(self._retired))]

    def _is_replayed(self, sender: tuple[int, ...], whole: WholeFrame) -> bool:
        """A packet has only 22 bits of its frame's number, so a very old one looks new."""
        if not self._signed or (stream := self._streams.get(sender)) is None:
            return False
        stream.sequence = max(stream.sequence, whole.header.sequence)
        return whole.header.sequence < stream.sequence - NUMBERS // 4

    def _make_room(self, memory: int) -> None:
        if len(self._frames) >= self.limits.in_flight:
            self._settle(next(iter(self._frames)))
        while True:
            with self.changed:
                queued = self._queued
                arriving = sum(frame.coding.memory() for frame in self._frames.values())
                if queued + arriving + memory <= self.limits.memory:
                    self.spares.shrink(
                        min(self.limits.memory - queued - arriving - memory, 2 * memory)
                    )
                    return
                if queued > arriving:
                    self._drop_oldest()
                    continue
            self._settle(next(iter(self._frames)))

    def pop(self) -> WholeFrame:
        whole = self.queue.popleft()
        self._queued -= whole.memory
        return whole

    def put_back(self, whole: WholeFrame) -> None:
        self.queue.appendleft(whole)
        self._queued += whole.memory
        self.changed.notify()

    def _drop_oldest(self) -> None:
        self.spares.give(self.pop().blocks)
        self.crowded_out += 1
        self.stats.delivered -= 1
        self.stats.lost += 1

    def _settle(self, name: tuple[tuple[int, ...], int]) -> None:
        """Deliver a frame, or count it as lost."""
        frame, whole = self._frames.pop(name), None
        address = _address(self._addresses.pop(name))
        if frame.is_whole(last_chance=True):
            with suppress(ValueError):
                whole = frame.opened(address, self.limits.frame_bytes)
        with self.changed:
            if whole is None or self._is_replayed(name[0], whole):
                self.stats.lost += 1
                self.spares.give(frame.blocks())
                return
            self.queue.append(whole)
            self._queued += whole.memory
            self.stats.delivered += 1
            self.stats.repaired += frame.repaired
            while len(self.queue) > (
                self.limits.queued if self._queued <= self.limits.memory else 1
            ):
                self._drop_oldest()
            self.changed.notify()

    def expire(self, now: float) -> None:
        """Give up on the frames that have had no packet for too long."""
        deadline = now - self.limits.seconds
        for name, frame in list(self._frames.items()):
            if frame.heard < deadline or frame.is_whole():
                self._settle(name)
        for stream in self._streams.values():
            while stream.awaited and next(iter(stream.awaited.values())) < deadline:
                del stream.awaited[next(iter(stream.awaited))]
                self.stats.lost += 1
