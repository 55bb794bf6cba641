"""The parity-check matrix: generated from a seed, or read from UltraGrid's file."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..kernel import Arrays, Bundle, Int, Kernel, Pointer, Value, host_callable, i32, i64, u16
from ..layout import Integers, integer
from ..memory import Gpu, PoolBlock

MOST_SYMBOLS = 8191
MOST_CHECKS_A_SYMBOL = 63

_MODULUS, _MULTIPLIER = (1 << 31) - 1, 16807
_HEADER = re.compile(rb"([0-9]{1,9}) ([0-9]{1,9}) ([0-9]{1,9})\n")
# Well above what any (k, m, c) gives.
_MOST_ENTRIES = 1 << 21


class Matrix:
    """The symbols of each check, and the checks of each symbol. Parity symbol i is number k + i."""

    def __init__(self, k: int, m: int, checks: Integers, sources: Integers) -> None:
        self.k, self.m = k, m
        stairs = np.arange(m)
        # A row has its own parity symbol, then its sources, and then the parity symbol before.
        checks = np.concatenate([stairs, checks, stairs[1:]]).astype(np.uint16)
        symbols = np.concatenate([k + stairs, sources, k + stairs[:-1]]).astype(np.uint16)
        self.row_starts, self.rows = _grouped(checks, symbols, m)
        self.column_starts, self.columns = _grouped(symbols, checks, k + m)
        self.width = int(np.diff(self.row_starts[1:]).max(initial=self.row_starts[1] + 1))
        self.row_addresses = (self.row_starts.ctypes.data, self.rows.ctypes.data)
        self.uploaded: dict[Gpu, PoolBlock] = {}
        self.idle_workspaces: list[Arrays] = []

    def table(self) -> Integers:
        """The rows of UltraGrid's file."""
        lengths, unused = np.diff(self.row_starts), 1 << 30
        table = np.full((self.m, self.width), unused, "<i4")
        table[np.arange(self.width) < lengths[:, None]] = self.rows
        table.sort()
        later = np.arange(1, self.m)
        table[later, lengths[1:] - 2] += 1
        table[later, lengths[1:] - 1] -= 1
        table[table == unused] = -1
        return table

    def file_bytes(self) -> bytes:
        return f"{self.k} {self.m} {self.width}\n".encode() + self.table().tobytes()


def _grouped(keys: Integers, values: Integers, count: int) -> tuple[Integers, Integers]:
    starts = np.zeros(count + 1, np.int32)
    np.cumsum(np.bincount(keys, minlength=count), out=starts[1:])
    return starts, values[np.argsort(keys, kind="stable")]


def checked_parameters(k: Any, m: Any, c: Any, seed: Any) -> tuple[int, int, int, int]:
    most = {"k": MOST_SYMBOLS, "m": MOST_SYMBOLS, "c": MOST_CHECKS_A_SYMBOL, "seed": _MODULUS - 1}
    k, m, c, seed = numbers = [integer(*pair) for pair in zip((k, m, c, seed), most, strict=True)]
    for number, (name, high) in zip(numbers, most.items(), strict=True):
        low = 1 if name == "seed" else 2
        if not low <= number <= high:
            raise ValueError(f"{name} must be from {low} to {high:,}, not {number:,}")
    if c > m:
        raise ValueError(f"each source symbol joins c = {c} different checks, but m is only {m}")
    return k, m, c, seed


# Each source draws its checks from a deck, like cards. For each check, `held` is the last source
# that drew it, and `left` is how many of its cards are still in the deck.
_DEAL = Bundle(deck=i32, left=i32, held=i32, sizes=i32, checks=u16, sources=u16)


def deal(k: Kernel, table: Pointer, count: Int, m: Int, c: Int, seed: Int) -> Value:
    """Write the matrix's (check, source) pairs, and return how many there are."""
    t, x, pairs, front = _DEAL.open(k, table), k.variable(seed), k.variable(0), k.variable(0)

    def draw(bound: Value) -> Value:
        x.value = x.value * _MULTIPLIER % _MODULUS
        return bound * x.value // _MODULUS

    def join(check: Value, source: Value) -> None:
        t.checks[pairs.value], t.sources[pairs.value] = check.to(u16), source.to(u16)
        t.held[check] = source.to(i32)
        t.sizes[check] += 1
        pairs.value += 1

    for source in k.range(0, count):
        useless, check = k.variable(0), k.variable(0, i32)
        for _ in k.range(0, c):
            cards = c * count - front.value
            for from_deck in k.cases(cards > useless.value):
                with k.loop() as drawing:
                    place = front.value + draw(cards) if from_deck else draw(m)
                    check.value = t.deck[place] if from_deck else place.to(i32)
                    drawing.leave_if(t.held[check.value] != source.to(i32))
                if from_deck:
                    t.deck[place] = t.deck[front.value]
                    t.left[check.value] -= 1
                    front.value += 1
            useless.value += t.left[check.value].to(i64)
            join(check.value, source)
    for short in k.range(0, m):
        with k.loop() as topping_up:
            topping_up.leave_if(t.sizes[short] >= 2)
            source = draw(count)
            with k.when(t.held[short] != source.to(i32)):
                join(short, source)
    return pairs.value


@lru_cache(maxsize=8)
def generated(k: int, m: int, c: int, seed: int) -> Matrix:
    """The matrix for parameters that have been checked."""
    deck = np.arange(c * k, dtype=np.int32) % np.int32(m)
    left, room = np.bincount(deck, minlength=m).astype(np.int32), c * k + 2 * m
    held = np.full(m, -1, np.int32)
    t = Arrays(_DEAL, deck=deck, left=left, held=held, sizes=m, checks=room, sources=room)
    pairs = host_callable(deal)(t.address, k, m, c, seed)
    return Matrix(k, m, t.checks[:pairs], t.sources[:pairs])


def read_matrix(path: Path) -> Matrix:
    with path.open("rb") as file:
        header = _HEADER.fullmatch(file.readline(32))
        if header is None:
            raise ValueError(f"{path} is no LDGM matrix file: its first line is not 'k m w'")
        k, m, width = map(int, header.groups())
        if not (2 <= k <= MOST_SYMBOLS and 2 <= m <= MOST_SYMBOLS and 2 <= width <= k + 2):
            raise ValueError(
                f"{path} has k = {k}, m = {m} and w = {width}, but k and m must be from 2 to "
                f"{MOST_SYMBOLS:,}, and w from 2 to k + 2"
            )
        if m * width > _MOST_ENTRIES:
            raise ValueError(
                f"{path} has {m * width:,} entries, and {_MOST_ENTRIES:,} is the limit"
            )
        data = file.read(4 * m * width + 1)
    if len(data) != 4 * m * width:
        fault = "is cut off" if len(data) < 4 * m * width else "goes on past its end"
        raise ValueError(f"{path} {fault}: {m} rows of {width} take {4 * m * width:,} bytes")
    table = np.frombuffer(data, "<i4").reshape(m, width)
    if k not in table[0] and k in table[0].byteswap():
        table = table.byteswap()
    checks, places = np.nonzero((table >= 0) & (table < k))
    pairs = np.unique(checks * k + table[checks, places])
    matrix = Matrix(k, m, pairs // k, pairs % k)
    expected = np.full((m, max(width, matrix.width)), -1)
    expected[:, : matrix.width] = matrix.table()
    wrong = (expected[:, :width] != table).any(1) | (expected[:, width:] != -1).any(1)
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(
            f"{path} is damaged: row {row} should hold source symbols in rising order, its parity "
            f"symbols and then -1, but holds {table[row].tolist()!s:.200}"
        )
    return matrix
