"""Fingerprints of sequences of scalars, which compare 10**12 of them as quickly as two."""

import hashlib
from typing import NamedTuple

_PRIME = (1 << 127) - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F


class Signature(NamedTuple):
    """A polynomial hash of a sequence, modulo a prime. `shift` is base ** length."""

    length: int = 0
    value: int = 0
    shift: int = 1

    def then(self, other: "Signature") -> "Signature":
        value = (self.value * other.shift + other.value) % _PRIME
        return Signature(self.length + other.length, value, self.shift * other.shift % _PRIME)

    def times(self, count: int) -> "Signature":
        result, power = Signature(), self
        while count:
            if count & 1:
                result = result.then(power)
            power, count = power.then(power), count >> 1
        return result


def scalar_signature(code: str) -> Signature:
    return Signature(1, int.from_bytes(hashlib.sha256(code.encode()).digest()) % _PRIME, _BASE)
