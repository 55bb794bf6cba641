"""Maximum-likelihood decoding on the indices alone, which gives a schedule of XORs.

Peeling solves one symbol from each check that lacks only that one. Where it stalls, a symbol is
made inactive: it is carried along as an unknown, and the checks left over form a small dense
system for those. The schedule then runs in place, in the lost symbols' own bytes:

1. the peeled symbols, as if the inactive ones were zero;
2. elimination and back-substitution, in the inactive symbols' places;
3. the peeled symbols that depend on inactive ones, again.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernel import (
    Arrays,
    Bundle,
    Int,
    Kernel,
    Pointer,
    Value,
    host_callable,
    i32,
    i64,
    u8,
    u16,
    u64,
)
from .matrix import MOST_SYMBOLS, Matrix

_KNOWN, _UNKNOWN, _PEELED, _INACTIVE = range(4)
_PEELS, _INACTIVES, _CHECKS, _STEPS = range(4)
# A set of inactive symbols is a row of bits, worked on in whole vectors.
_BITS = u64.vector(8)

_WORK = Bundle(
    row_starts=i32, rows=u16, column_starts=i32, columns=u16,
    # By symbol. `number` is its place among the peeled ones, or among the inactive ones.
    lost=u8, state=u8, number=i32, live=u8, written=i32, read=i32,
    # By check: how many unknowns it has, or -1 once used, and the XOR of their numbers.
    degree=i32, unknowns=i32,
    counts=i64, queue=i32, peeled=i32, used=i32, inactive=i32, pivots=i32, bits=u64,
    # A step's span of items is the symbol that it writes, then those that it reads.
    spans=i32, items=u16, levels=i32,
)  # fmt: skip


class Unrecoverable(RuntimeError):
    """The symbols that arrived do not determine the frame. At least `missing` more are needed.

    >>> code = dn.fec.LDGM(8, 8, 3)
    >>> try:
    ...     code.decode(code.encode(b"abc"), lost=np.arange(16) < 10)
    ... except dn.fec.Unrecoverable as error:
    ...     error.missing
    2
    """

    missing = 1


def _entries(k: Kernel, starts: Pointer, entries: Pointer, at: Value) -> Iterator[Value]:
    for place in k.range(starts[at], starts[at + 1]):
        yield entries[place].to(i32)


def peel(k: Kernel, table: Pointer, sources: Int, m: Int, most_inactive: Int) -> Value:
    """Peel and inactivate. Returns 0, or a lower bound on the symbols missing."""
    t, checks, unknown, wanted = _WORK.open(k, table), k.variable(m), k.variable(0), k.variable(0)
    # Checks beyond the last parity symbol that arrived say nothing about the sources.
    with k.loop() as trimming:
        trimming.leave_if((checks.value == 0) | (t.lost[sources + checks.value - 1] == 0))
        checks.value -= 1
    for check in k.range(0, m):
        t.degree[check], t.unknowns[check] = 0, 0
    for symbol in k.range(0, sources + checks.value):
        t.state[symbol] = (t.lost[symbol] != 0).to(u8)
        with k.when(t.lost[symbol] != 0):
            unknown.value += 1
            wanted.value += (symbol < sources).to(i64)
            for check in _entries(k, t.column_starts, t.columns, symbol):
                t.degree[check] += 1
                t.unknowns[check] ^= symbol.to(i32)
    head, tail, peels, inactives = (k.variable(0) for _ in range(4))
    for check in k.range(0, checks.value):
        t.queue[tail.value] = check.to(i32)
        tail.value += (t.degree[check] == 1).to(i64)

    def settle(symbol: Value, state: int, number: Value) -> None:
        t.state[symbol], t.number[symbol] = state, number.to(i32)
        unknown.value -= 1
        wanted.value -= (symbol.to(i64) < sources).to(i64)
        for check in _entries(k, t.column_starts, t.columns, symbol):
            t.degree[check] -= 1
            t.unknowns[check] ^= symbol
            t.queue[tail.value] = check
            tail.value += ((t.degree[check] == 1) & (check.to(i64) < checks.value)).to(i64)

    missing = k.variable((unknown.value - checks.value).maximum(0))
    with k.loop() as loop:
        loop.leave_if(missing.value > 0)
        loop.leave_if((unknown.value == 0) | ((wanted.value == 0) & (inactives.value == 0)))
        for ready in k.cases(head.value < tail.value):
            if ready:
                check = t.queue[head.value]
                head.value += 1
                with k.when(t.degree[check] == 1):
                    t.peeled[peels.value], t.used[peels.value] = t.unknowns[check], check
                    settle(t.unknowns[check], _PEELED, peels.value)
                    t.degree[check] = -1
                    peels.value += 1
                continue
            symbol = _to_inactivate(k, t, checks.value)
            missing.value = ((symbol < 0) | (inactives.value >= most_inactive)).to(i64)
            loop.leave_if(missing.value > 0)
            t.inactive[inactives.value] = symbol
            settle(symbol, _INACTIVE, inactives.value)
            inactives.value += 1
    t.counts[_PEELS], t.counts[_INACTIVES] = peels.value, inactives.value
    t.counts[_CHECKS] = checks.value
    return missing.value


def _to_inactivate(k: Kernel, t: Any, checks: Value) -> Value:
    """An unknown of the check that has the fewest unknowns, or -1 if no check has any."""
    best, fewest, check = k.variable(0), k.variable(1 << 30, i32), k.variable(0)
    with k.loop() as search:
        search.leave_if((check.value == checks) | (fewest.value == 2))
        degree = t.degree[check.value]
        with k.when((degree > 0) & (degree < fewest.value)):
            best.value, fewest.value = check.value, degree
        check.value += 1
    # The lowest is a source symbol if any is, and those are in more checks than parity symbols.
    lowest = k.variable(-1, i32)
    with k.when(fewest.value < 1 << 30):
        for symbol in _entries(k, t.row_starts, t.rows, best.value):
            with k.when(
                (t.state[symbol] == _UNKNOWN) & ((lowest.value < 0) | (symbol < lowest.value))
            ):
                lowest.value = symbol
    return lowest.value


class _Steps:
    """Writes the schedule, and does the arithmetic on rows of bits."""

    def __init__(self, k: Kernel, t: Any, words: Value) -> None:
        self.k, self.t, self.words = k, t, words
        self.count, self.first, self.end = (k.variable(0) for _ in range(3))

    def begin(self) -> None:
        self.end.value = self.first.value + 1

    def read(self, symbol: Value, only_if: Value | None = None) -> None:
        self.t.items[self.end.value] = symbol.to(u16)
        self.end.value += 1 if only_if is None else only_if.to(i64)

    def write(self, symbol: Value) -> None:
        t, at = self.t, 2 * self.count.value
        t.items[self.first.value] = symbol.to(u16)
        t.spans[at], t.spans[at + 1] = self.first.value.to(i32), self.end.value.to(i32)
        self.first.value = self.end.value
        self.count.value += 1

    def row(self, number: Value) -> Pointer:
        bits: Pointer = self.t.bits + number.to(i64) * self.words
        return bits

    def add(self, row: Pointer, other: Pointer) -> None:
        for at in self.k.range(0, self.words, _BITS.lanes):
            (row + at).store((row + at).load(_BITS) ^ (other + at).load(_BITS))

    def lowest_bit(self, row: Pointer) -> Value:
        """The index of the lowest bit that is set, or -1 in a row of zeros."""
        found = self.k.variable(-1)
        for at in self.k.range(0, self.words):
            with self.k.when((found.value < 0) & (row[at] != 0)):
                found.value = 64 * at + ((row[at] & -row[at]) - 1).count_ones().to(i64)
        return found.value

    def has(self, row: Pointer, bit: Value) -> Value:
        return ((row[bit >> 6] >> (bit & 63).to(u64)) & 1) != 0

    def expand(self, check: Value, but: Value, row: Pointer) -> None:
        """Begin a step that reads a check's symbols, except for `but` and the inactive ones.

        `row` is set to the inactive symbols that the result still depends on.
        """
        k, t = self.k, self.t
        self.begin()
        for at in k.range(0, self.words, _BITS.lanes):
            (row + at).store(k.constant(0, _BITS))
        for symbol in _entries(k, t.row_starts, t.rows, check):
            state = t.state[symbol]
            self.read(symbol, (symbol != but) & (state != _INACTIVE))
            with k.when((self.words > 0) & (state != _KNOWN) & (symbol != but)):
                number = t.number[symbol]
                for peeled in k.cases(state == _PEELED):
                    if peeled:
                        self.add(row, self.row(number))
                    else:
                        row[number >> 6] ^= 1 << (number & 63).to(u64)


def eliminate(k: Kernel, table: Pointer, words: Int) -> Value:
    """Write the schedule. Returns 0, or a lower bound on the symbols missing."""
    t, rank = _WORK.open(k, table), k.variable(0)
    steps, peels = _Steps(k, t, words), t.counts[_PEELS]
    inactives: Value = t.counts[_INACTIVES]
    for number in k.range(0, peels):
        steps.expand(t.used[number], t.peeled[number], steps.row(number))
        steps.write(t.peeled[number])
    for check in k.range(0, (inactives > 0).select(t.counts[_CHECKS], 0)):
        with k.when((t.degree[check] == 0) & (rank.value < inactives)):
            row = steps.row(peels + rank.value)
            steps.expand(check, k.constant(-1, i32), row)
            for earlier in k.range(0, rank.value):
                with k.when(steps.has(row, t.pivots[earlier])):
                    steps.add(row, steps.row(peels + earlier))
                    steps.read(t.inactive[t.pivots[earlier]])
            pivot = steps.lowest_bit(row)
            with k.when(pivot >= 0):
                t.pivots[rank.value] = pivot.to(i32)
                steps.write(t.inactive[pivot])
                rank.value += 1
    with k.when((rank.value == inactives) & (inactives > 0)):
        for turn in k.range(1, inactives):
            number = inactives - 1 - turn
            steps.begin()
            for later in k.range(number, inactives):
                pivot = t.pivots[later]
                steps.read(t.inactive[pivot], steps.has(steps.row(peels + number), pivot))
            with k.when(steps.end.value - steps.first.value > 2):
                steps.write(t.inactive[t.pivots[number]])
        for number in k.range(0, peels):
            with k.when(steps.lowest_bit(steps.row(number)) >= 0):
                steps.begin()
                for symbol in _entries(k, t.row_starts, t.rows, t.used[number]):
                    steps.read(symbol, symbol != t.peeled[number])
                steps.write(t.peeled[number])
    t.counts[_STEPS] = steps.count.value
    return inactives - rank.value


def prune(k: Kernel, table: Pointer, sources: Int, m: Int) -> Value:
    """Drop the steps that no source symbol needs.

    The rest move to the end of the list, and the index of the first is returned.
    """
    t = _WORK.open(k, table)
    for symbol in k.range(0, sources + m):
        t.live[symbol] = ((symbol < sources) & (t.lost[symbol] != 0)).to(u8)
    kept = k.variable(t.counts[_STEPS])
    for turn in k.range(0, t.counts[_STEPS]):
        span = t.spans + 2 * (t.counts[_STEPS] - 1 - turn)
        first, end = span[0], span[1]
        with k.when(t.live[t.items[first]] != 0):
            t.live[t.items[first]] = 0
            for place in k.range(first + 1, end):
                t.live[t.items[place]] = 1
            kept.value -= 1
            t.spans[2 * kept.value], t.spans[2 * kept.value + 1] = first, end
    return kept.value


def stack(k: Kernel, table: Pointer, start: Int, symbols: Int) -> None:
    """Give each step the lowest level that puts it after all steps that it must follow."""
    t = _WORK.open(k, table)
    for symbol in k.range(0, symbols):
        t.written[symbol], t.read[symbol] = 0, 0
    for step in k.range(start, t.counts[_STEPS]):
        first, end = t.spans[2 * step], t.spans[2 * step + 1]
        level = k.variable(t.read[t.items[first]])
        for place in k.range(first, end):
            level.value = level.value.maximum(t.written[t.items[place]])
        t.levels[step] = level.value
        for place in k.range(first + 1, end):
            t.read[t.items[place]] = t.read[t.items[place]].maximum(level.value + 1)
        t.written[t.items[first]] = level.value + 1


class XorSchedule:
    """The XORs that restore the lost source symbols. It is only valid inside its `with` block."""

    def __init__(self, matrix: Matrix, work: Arrays, start: int) -> None:
        self._matrix, self._work, self._start = matrix, work, start
        self.spans = work.spans[2 * start : 2 * work.counts[_STEPS]]
        self.items = work.items

    def inputs(self) -> NDArray[Any]:
        """The symbols that arrived, and that the steps read."""
        return np.flatnonzero(self._work.live)

    def in_levels(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The spans sorted into levels of independent steps, and where each level starts."""
        work = self._work
        host_callable(stack)(work.address, self._start, len(work.lost))
        levels = work.levels[self._start : work.counts[_STEPS]]
        starts = np.cumsum(np.bincount(levels + 1, minlength=1), dtype=np.int32)
        return self.spans.reshape(-1, 2)[np.argsort(levels)], starts

    def __enter__(self) -> "XorSchedule":
        return self

    def __exit__(self, *error: object) -> None:
        self._matrix.idle_workspaces.append(self._work)


def _workspace(matrix: Matrix) -> Arrays:
    try:
        return matrix.idle_workspaces.pop()
    except IndexError:
        # A step for each symbol peeled or inactive, twice at most, and one spare place.
        contents: dict[str, Any] = dict.fromkeys(_WORK.types, matrix.k + matrix.m)
        contents.update(spans=4 * matrix.m, levels=2 * matrix.m, counts=4, bits=0, items=0)
        for name in ("row_starts", "rows", "column_starts", "columns"):
            contents[name] = getattr(matrix, name)
        return Arrays(_WORK, **contents)


def solve(matrix: Matrix, lost: NDArray[Any], most_inactive: int = MOST_SYMBOLS) -> XorSchedule:
    """The schedule that restores the lost sources.

    Raises Unrecoverable if the other symbols do not determine them, or if that takes more than
    `most_inactive` inactive symbols.
    """
    work = _workspace(matrix)
    work.lost[:] = lost
    missing = host_callable(peel, brief=True)(work.address, matrix.k, matrix.m, most_inactive)
    if not missing:
        peels, inactives = work.counts[:2].tolist()
        words = -(-inactives // (8 * _BITS.size)) * _BITS.lanes
        needs = {
            "bits": words * (peels + inactives),
            "items": 2 * len(matrix.rows) + inactives * (inactives + 4) + 2,
        }
        for name, size in needs.items():
            if len(getattr(work, name)) < size:
                work.put(name, size + size // 2)
        missing = host_callable(eliminate, brief=inactives < 256)(work.address, words)
    if missing:
        matrix.idle_workspaces.append(work)
        error = Unrecoverable(
            f"{np.count_nonzero(lost):,} of the block's {len(lost):,} symbols are lost, and the "
            f"rest do not determine the frame: at least {missing:,} more must arrive"
        )
        error.missing = missing
        raise error
    start = host_callable(prune, brief=True)(work.address, matrix.k, matrix.m)
    return XorSchedule(matrix, work, start)
