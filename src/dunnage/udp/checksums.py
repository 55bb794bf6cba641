"""A packet's checksums: a CRC-32 against damage, and with a key an HMAC against forgery."""

import hashlib
import hmac
import zlib
from typing import Any

import numpy as np

from ..kernel import Kernel, Pointer, Value, u32, u64

TAG_BYTES = 16

_LEAST_KEY_BYTES = 16
_STRIDE = 16

# Table n holds what a byte adds to the remainder when n more bytes follow it.
CRC_TABLES = np.array(
    [
        [~zlib.crc32(bytes([byte]) + bytes(n), 0xFFFFFFFF) & 0xFFFFFFFF for byte in range(256)]
        for n in range(_STRIDE)
    ],
    np.uint32,
)


def crc32(k: Kernel, tables: Pointer, data: Pointer, length: Value) -> Value:
    """zlib's checksum. Calling zlib for each packet would take the GIL."""
    tables, crc, bulk = tables.of(u32), k.variable(0xFFFFFFFF, u32), length & -_STRIDE
    for at in k.range(0, bulk, _STRIDE):
        words = [(data + at).load(u64) ^ crc.value.to(u64), (data + at + 8).load(u64)]
        total = k.constant(0, u32)
        # Look up last the bytes that depend on the previous remainder, to shorten the chain.
        for n in reversed(range(_STRIDE)):
            total ^= (tables + 256 * (_STRIDE - 1 - n))[(words[n // 8] >> 8 * (n % 8)) & 255]
        crc.value = total
    for at in k.range(bulk, length):
        crc.value = tables[(crc.value ^ data[at].to(u32)) & 255] ^ (crc.value >> 8)
    return ~crc.value


class Signer:
    def __init__(self, key: Any) -> None:
        if not isinstance(key, (str, bytes, bytearray)):
            raise TypeError(f"key must be bytes or text, not {type(key).__name__}")
        key = key.encode() if isinstance(key, str) else bytes(key)
        if not key:
            raise ValueError(
                f"the key is empty; {_LEAST_KEY_BYTES} random bytes or more make a good one"
            )
        self._keyed = hmac.new(key, digestmod=hashlib.sha256)

    def tag(self, packet: memoryview) -> bytes:
        mac = self._keyed.copy()
        mac.update(packet)
        return mac.digest()[:TAG_BYTES]

    def accepts(self, packet: memoryview) -> bool:
        return hmac.compare_digest(self.tag(packet[:-TAG_BYTES]), packet[-TAG_BYTES:])


def signer_for(key: Any, raw: bool) -> Signer | None:
    if key is not None and raw:
        raise ValueError("raw packets have no room for a key's signature")
    return None if key is None else Signer(key)
