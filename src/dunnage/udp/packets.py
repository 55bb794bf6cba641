"""The packet, and the compiled code that writes and reads it. docs/formats.md has the format."""

import struct
from collections.abc import Sequence

from ..fec import MOST_REED_SOLOMON_SYMBOLS
from ..kernel import Int, Kernel, Pointer, Value, i64, u8, u16, u32, u64
from .checksums import crc32

RAW_HEADER, HEADER = 32, 44
MOST_BLOCKS = 1 << 10
NUMBERS = 1 << 22
# Ticks a second.
RTP_CLOCK = 90_000
# This limits the work that an untrusted header can cause.
MOST_ENTRIES = 1 << 16
# One source symbol, and no parity.
PLAIN_CODE = 1 << 19

_PAYLOAD_TYPE, _PLAIN_VIDEO, _MARKER = 22, 20, 0x80
_RTP, _PADDED, _EXTENDED = 0x80, 0x20, 0x10
_PROFILE = 0x444E_0002
# Version 1 has only the first flag, and only LDGM codes.
SIGNED, ASKING = 1, 2
_CHECKSUM, _WORDS = 20, 20

# What `read_packet` finds: a packet's own columns, and those that a block's packets share.
ADDRESS, LENGTH, SLICE, SLICE_BYTES, OFFSET, SEQUENCE, PACKET_COLUMNS = range(7)
SHARED_COLUMNS = 8


def header(
    stamp: int,
    source: int,
    place: tuple[int, int],
    nbytes: int,
    code: Sequence[int],
    framing: tuple[int, int] | None,
) -> bytes:
    """What all packets of a block start with.

    `place` is (block, frame), `code` is (k, m, c, seed), and `framing` is (blocks, flags).
    """
    k, m, c, seed = code
    text = struct.pack(">BBHII", _RTP | _EXTENDED * bool(framing), _PAYLOAD_TYPE, 0, stamp, source)
    if framing:
        version = 1 if c and framing[1] <= SIGNED else 2
        text += struct.pack(">IBBHI", _PROFILE, version, framing[1], framing[0], 0)
    number = place[0] * NUMBERS + place[1] % NUMBERS
    return text + struct.pack(">5I", number, 0, nbytes, k << 19 | m << 6 | c, seed)


def write_packets(
    k: Kernel,
    out: Pointer,
    start: Pointer,
    start_bytes: Int,
    spare: Int,
    block: Pointer,
    slices: Pointer,
    count: Int,
    sequence: Int,
    marked: Int,
    tables: Pointer,
) -> None:
    """Write the packets for `count` slices one after another, with `spare` bytes after each."""
    slices, at = slices.of(i64), k.variable(0)
    for n in k.range(0, count):
        packet, offset, length = out + at.value, slices[n], slices[n + 1] - slices[n]
        k.call("memcpy", packet, start, start_bytes)
        k.call("memcpy", packet + start_bytes, block + offset, length)
        packet[1] |= (n == marked).select(_MARKER, 0).to(u8)
        (packet + 2).store((sequence + n).to(u16).swap_bytes(2))
        (packet + start_bytes + (4 - _WORDS)).store(offset.to(u32).swap_bytes(4))
        with k.when(start_bytes == HEADER):
            (packet + _CHECKSUM).store(crc32(k, tables, packet, HEADER + length).swap_bytes(4))
        at.value += start_bytes + length + spare


def read_packet(
    k: Kernel,
    packet: Pointer,
    length: Value,
    raw: Value,
    tag_bytes: Value,
    tables: Pointer,
    own: Pointer,
    shared: Pointer,
) -> Value:
    """Whether a packet is valid. If so, its columns are filled in."""

    def word(at: Value | int) -> Value:
        return (packet + at).load(u32).swap_bytes(4).to(i64)

    sound, start, end, blocks = k.variable(0), k.variable(0), k.variable(0), k.variable(0)
    with k.loop() as checks:
        end.value = length - tag_bytes
        checks.leave_if(end.value <= RAW_HEADER)
        flags = packet[0].to(i64)
        plain, asking = ((packet[1] & 0x7F) == _PLAIN_VIDEO) & (raw != 0), k.variable(0)
        checks.leave_if(((flags & 0xC0) != _RTP) | (((packet[1] & 0x7F) != _PAYLOAD_TYPE) & ~plain))
        later = (raw == 0) & (packet[16] == 2)
        ours = (flags == _RTP | _EXTENDED) & (word(12) == _PROFILE)
        checks.leave_if(ours == (raw != 0))
        for framed in k.cases(ours):
            if framed:
                asking.value = later.select(packet[17].to(i64) & ASKING, 0)
                checks.leave_if((packet[16] != 1) & ~later)
                checks.leave_if(packet[17].to(i64) - asking.value != (tag_bytes > 0).to(i64))
                stated = (packet + _CHECKSUM).load(u32)
                (packet + _CHECKSUM).store(k.constant(0, u32))
                found = crc32(k, tables, packet, end.value).swap_bytes(4)
                (packet + _CHECKSUM).store(stated)
                checks.leave_if(found != stated)
                start.value, blocks.value = HEADER, word(16) & 0xFFFF
                checks.leave_if(
                    (word(HEADER - _WORDS) >> 22 >= blocks.value) | (blocks.value > MOST_BLOCKS)
                )
                continue
            # Other senders may use any of RTP's optional parts.
            start.value = RAW_HEADER + 4 * (flags & 15)
            checks.leave_if(start.value >= end.value)
            with k.when((flags & _EXTENDED) != 0):
                start.value += 4 + 4 * (word(start.value - _WORDS) & 0xFFFF)
            with k.when((flags & _PADDED) != 0):
                end.value -= packet[end.value - 1].to(i64)
        checks.leave_if(start.value + 4 * plain.to(i64) >= end.value)
        number, offset, nbytes, code, seed = (word(start.value + 4 * n - _WORDS) for n in range(5))
        sources, m, c = code >> 19, (code >> 6) & 0x1FFF, code & 63
        ldgm = (sources >= 2) & (c >= 2) & (c <= m) & (c * sources <= MOST_ENTRIES)
        ldgm &= (seed != 0) & (seed < (1 << 31) - 1)
        few = (sources >= 1) & (sources + m <= MOST_REED_SOLOMON_SYMBOLS)
        checks.leave_if(
            ~(plain | ldgm | (later & few & (c == 0) & (seed == 0))) | (nbytes >= 1 << 31)
        )
        checks.leave_if(~plain & (nbytes % (4 * (sources + m)).maximum(1) != 0))
        # Video without a code is one symbol. Its code and seed hold the rest of its header.
        seed = plain.select(code << 32 | seed, seed)
        code = plain.select(word(start.value - 4 * (~plain).to(i64)) << 32 | PLAIN_CODE, code)
        start.value += 4 * plain.to(i64)
        checks.leave_if(offset + end.value - start.value > nbytes)
        own[ADDRESS], own[LENGTH], own[OFFSET] = packet.address, length, offset
        own[SLICE], own[SLICE_BYTES] = packet.address + start.value, end.value - start.value
        own[SEQUENCE], frame = word(0) & 0xFFFF, (word(8), number, word(4), blocks.value)
        for n, value in enumerate((*frame, nbytes, code, seed, asking.value)):
            shared[n] = value
        sound.value = 1
        checks.leave_if(sound.value != 0)
    return sound.value != 0


def deposit(
    k: Kernel,
    block: Pointer,
    size: Int,
    sources: Int,
    lost: Pointer,
    counts: Pointer,
    bits: Pointer,
    rows: Pointer,
    count: Int,
) -> None:
    """Copy packets' slices into a block, and clear `lost` for the symbols that are then complete.

    `counts` holds the number of complete symbols, the number of sources among them, and then each
    symbol's bytes so far. For symbols that arrive in pieces, `bits` marks the bytes that have come.
    """
    counts, bits = counts.of(u32), bits.of(u64)
    for n in k.range(0, count):
        row = rows.of(i64) + n * PACKET_COLUMNS
        start, stop = row[OFFSET], row[OFFSET] + row[SLICE_BYTES]
        for symbol in k.range(start // size, (stop + size - 1) // size):
            low, high = start.maximum(symbol * size), stop.minimum((symbol + 1) * size)
            with k.when((lost[symbol] != 0) & (low < high)):
                k.call("memcpy", block + low, row[SLICE] + low - start, high - low)
                with k.when(high - low < size):
                    for at in k.range(low >> 6, (high + 63) >> 6):
                        below, above = (low - 64 * at).maximum(0), (64 * at + 64 - high).maximum(0)
                        ones = k.constant(-1, u64)
                        mask = (ones << below.to(u64)) & (ones >> above.to(u64))
                        counts[2 + symbol] += (mask & ~bits[at]).count_ones().to(u32)
                        bits[at] |= mask
                with k.when((high - low == size) | (counts[2 + symbol] == size.to(u32))):
                    lost[symbol] = 0
                    counts[0] += 1
                    counts[1] += (symbol < sources).to(u32)
