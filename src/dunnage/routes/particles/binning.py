"""A stable sort into bins, in two passes, which any processor can run with no atomics.

Each worker takes a contiguous range of the entries, and has its own counter for each bin. The first
pass counts. Prefix sums over the workers then turn the counts into positions, which the second pass
fills.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernel import Int, Kernel, KernelFunction, Pointer, Processor, Value, i32, i64
from ...memory import Gpu, View, device_view, host_view, view_of

MOST_ENTRIES = (1 << 31) - 1

# A worker's bin counters are followed by two counters for `note`, and a maximum for `note_most`.
_NOTES = 3
_GROUP, _AHEAD = 128, 12
_MOST_COUNTERS = 1 << 20
_HOST_STRETCH, _GPU_STRETCH = 1 << 14, 8


class BinCounter:
    """Within a kernel, one worker's counters."""

    def __init__(self, k: Kernel, words: Pointer, worker: Value, placing: bool) -> None:
        count, stretch, self._bins, counters, groups, starts = (words[n] for n in range(1, 7))
        columns = self._bins + _NOTES
        self._k, self._row = k, k.pointer(counters, i64) + worker * columns
        self.start, self.stop = worker * stretch, ((worker + 1) * stretch).minimum(count)
        self._head, self._placing = self.start + worker, placing
        group = k.pointer(groups, i64) + worker // _GROUP * columns
        for n in k.range(0, self._bins if placing else columns):
            self._row[n] = self._row[n] + group[n] + k.pointer(starts, i64)[n] if placing else 0

    def entries(self) -> Iterator[Value]:
        return self._k.range(self.start, self.stop)

    def chosen(
        self, slots: Pointer, test: Callable[[Value], Value]
    ) -> Iterator[tuple[Value, Value]]:
        """Yield the few entries that pass a test, and their slots. The first pass fills `slots`.

        The list is built without a branch, since the test's result is unpredictable.
        """
        if not self._placing:
            end = self._k.variable(self._head + 1)
            for n in self.entries():
                slots[end.value] = n.to(i32)
                end.value += test(n).to(i64)
            slots[self._head] = (end.value - self._head).to(i32)
        for slot in self._k.range(self._head + 1, self._head + slots[self._head].to(i64)):
            yield slots[slot].to(i64), slot

    def ahead(self, slots: Pointer, slot: Value) -> Value:
        """A chosen entry some way ahead of this slot, to prefetch."""
        return slots[(slot + _AHEAD).minimum(self._head + slots[self._head].to(i64) - 1)].to(i64)

    def counter(self, number: Value) -> Pointer:
        return self._row + number

    def add(self, number: Value) -> Value:
        """Count an entry. In the second pass, this gives its place."""
        at = self._row[number]
        self._row[number] = at + 1
        return at

    def note(self, number: int, condition: Value) -> None:
        self._row[self._bins + number] += condition.to(i64)

    def note_most(self, value: Value) -> None:
        last = self._bins + (_NOTES - 1)
        self._row[last] = self._row[last].maximum(value)


def tallies(k: Kernel, words: Pointer, placing: bool) -> Iterator[BinCounter]:
    """Yield each worker's counters. `words` are `Binning`'s, and from OWN_WORDS the kernel's."""
    for worker in k.parallel(words[0]):
        yield BinCounter(k, words, worker, placing)


OWN_WORDS = 7


def add_up(k: Kernel, rows: Pointer, count: Int, columns: Int, size: Int, sums: Pointer) -> None:
    """In groups of `size` rows, replace each counter by the sum of those before it."""
    for n in k.parallel((count + size - 1) // size * columns):
        group, column, total = n // columns, n % columns, k.variable(0)
        for row in k.range(group * size, ((group + 1) * size).minimum(count)):
            counter = rows.of(i64) + (row * columns + column)
            own, counter[0] = counter[0], total.value
            total.value = (column == columns - 1).select(
                total.value.maximum(own), total.value + own
            )
        sums.of(i64)[n] = total.value


def new_buffer(nbytes: int, gpu: Gpu | None) -> View:
    return host_view(nbytes, []) if gpu is None else device_view(nbytes, gpu)


def table_on(values: NDArray[Any], gpu: Gpu | None) -> View:
    """A small contiguous array where a processor's kernels can read it."""
    if gpu is None:
        return view_of(values)
    table = device_view(values.nbytes, gpu)
    if values.size:
        gpu.upload(table.address, values.ctypes.data, values.nbytes)
    return table


class Binning:
    """One sort. Its kernel takes a Words parameter, and the keyword `placing` for the pass."""

    def __init__(
        self,
        processor: Processor,
        kernel: KernelFunction,
        count: int,
        bins: int,
        **structure: Hashable,
    ) -> None:
        self._processor, self._kernel, self._structure = processor, kernel, structure
        self._count, self._bins, gpu = count, bins, processor.gpu
        most = max(_MOST_COUNTERS // (bins + _NOTES), 1)
        self._stretch = max(_HOST_STRETCH if gpu is None else _GPU_STRETCH, -(-count // most))
        self._workers = max(-(-count // self._stretch), 1)
        # How many slots `BinCounter.chosen` needs.
        self.slots = count + self._workers
        self._groups = -(-self._workers // _GROUP)
        self._rows = [
            new_buffer(8 * n * (bins + _NOTES), gpu) for n in (self._workers, self._groups)
        ]

    def _task(self, placing: bool, starts: int, words: Sequence[int]) -> Any:
        shared = (self._workers, self._count, self._stretch, self._bins)
        words = (*shared, *(rows.address for rows in self._rows), starts, *words)
        work, structure = 8 * self._stretch, {"placing": placing, **self._structure}
        return self._processor.loop(
            self._kernel, self._workers, work=work, words=words, **structure
        )

    def count(self, words: Sequence[int], keep: object) -> tuple[NDArray[np.int64], list[int]]:
        """Run the first pass. Returns the number of entries in each bin, and the notes."""
        processor, columns = self._processor, self._bins + _NOTES
        (workers, groups), (totals, address) = self._rows, processor.mailbox(columns)
        sums = [
            (self._groups, workers.address, self._workers, columns, _GROUP, groups.address),
            (1, groups.address, self._groups, columns, self._groups, address),
        ]
        tasks = [processor.loop(add_up, turns * columns, *arguments) for turns, *arguments in sums]
        processor.run([self._task(False, 0, words), *tasks], (keep, self, totals))
        processor.wait()
        return totals[: self._bins].copy(), totals[self._bins :].tolist()

    def place(self, starts: NDArray[np.int64], words: Sequence[int], keep: object) -> None:
        """Queue the second pass, with the place of each bin's first entry."""
        table = table_on(starts, self._processor.gpu)
        self._processor.run([self._task(True, table.address, words)], (keep, self, table))


def list_at(k: Kernel, address: Value) -> Pointer:
    return k.pointer(address, i32)
