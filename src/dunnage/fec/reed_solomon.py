"""A Reed-Solomon code for few symbols, any k of which give the rest.

A block has the same layout as an LDGM block. Parity symbol i is the sum over j of source j / ((k +
i) xor j), in GF(256) modulo 0x11D.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernel import Int, Kernel, Pointer, Type, Value, host_callable, i64, signed
from .xor import LENGTH_BYTES, symbol_bytes

MOST_REED_SOLOMON_SYMBOLS = 256
_MODULUS = 0x11D


@cache
def _tables() -> tuple[NDArray[Any], NDArray[Any]]:
    """The multiplication table of GF(256), and each element's inverse."""
    products, multiple = np.zeros((256, 256), int), np.arange(256)
    for bit in range(8):
        products ^= np.outer(np.arange(256) >> bit & 1, multiple)
        multiple = multiple << 1 ^ (multiple >> 7) * _MODULUS
    return products.astype(np.uint8), (products == 1).argmax(1).astype(np.uint8)


def combine(
    k: Kernel,
    block: Pointer,
    size: Int,
    numbers: Pointer,
    inputs: Int,
    outputs: Int,
    factors: Pointer,
) -> None:
    """Write linear combinations of symbols. `numbers` lists the inputs, and then the outputs."""

    def run(output: Value, at: Value, word: Type) -> None:
        total = k.variable(0, word)
        # Horner's rule on the factors' bits needs no table, so it works on whole vectors.
        for bit in k.range(0, 8):
            total.value = (total.value + total.value) ^ ((total.value >> 7) & (_MODULUS & 255))
            for n in k.range(0, inputs):
                mask = (factors.of(word.scalar)[output * inputs + n] << bit.to(word.scalar)) >> 7
                total.value ^= (block + numbers.of(i64)[n] * size + at).load(word) & mask
        (block + numbers.of(i64)[inputs + output] * size + at).store(total.value)

    wide = signed(1).vector(2 * k.vector_bytes)
    for output in k.range(0, outputs):
        for long in k.cases(size >= wide.size):
            word = wide if long else signed(1).vector(4)
            for at in k.range(0, size, word.size):
                run(output, at.minimum(size - word.size), word)


def _combine(address: int, size: int, inputs: Any, outputs: Any, factors: NDArray[Any]) -> None:
    numbers, factors = np.concatenate([inputs, outputs]), np.ascontiguousarray(factors)
    host_callable(combine)(
        address, size, numbers.ctypes.data, len(inputs), len(outputs), factors.ctypes.data
    )


class ReedSolomon(NamedTuple):
    """The code's parameters. In a packet, a `c` of 0 distinguishes it from an LDGM code."""

    k: int
    m: int
    c: int = 0
    seed: int = 0

    def symbol_bytes(self, frame_bytes: int) -> int:
        return symbol_bytes(frame_bytes, self.k)

    def block_bytes(self, frame_bytes: int) -> int:
        return (self.k + self.m) * self.symbol_bytes(frame_bytes)

    def _factors(self, parity: NDArray[Any]) -> NDArray[Any]:
        factors: NDArray[Any] = _tables()[1][parity[:, None] ^ np.arange(self.k)]
        return factors

    def encode(self, payload: NDArray[np.uint8], block: NDArray[np.uint8]) -> None:
        """Complete a block whose payload is already in place."""
        size, address = self.symbol_bytes(len(payload)), block.ctypes.data
        ctypes.c_int32.from_address(address).value = len(payload)
        block[LENGTH_BYTES + len(payload) : self.k * size] = 0
        parity = np.arange(self.k, self.k + self.m)
        _combine(address, size, np.arange(self.k), parity, self._factors(parity))

    def repair(self, address: int, size: int, lost: NDArray[np.bool_]) -> None:
        """No more than m symbols may be lost."""
        (products, inverses), missing = _tables(), np.flatnonzero(lost[: self.k])
        known = np.flatnonzero(~lost)[: self.k]
        sources, parity = np.split(known, [self.k - len(missing)])
        factors = self._factors(parity)
        system = np.hstack(
            [factors[:, missing], factors[:, sources], np.eye(len(missing), dtype=np.uint8)]
        )
        # No square part of a Cauchy matrix is singular, so no pivot is 0.
        for n in range(len(missing)):
            row = products[inverses[system[n, n]], system[n]]
            system ^= products[system[:, n, None], row]
            system[n] = row
        _combine(address, size, known, missing, system[:, len(missing) :])
