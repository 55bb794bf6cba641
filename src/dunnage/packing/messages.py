"""The batches between some layouts and their message, which is in slot 0."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from ..layout import Datarep, Layout, Move, drops_imaginary, lazy, message_part, repeats_a_byte
from .calls.batch import Batch
from .calls.cache import recall, remember

# The size of every type that can be cast divides this.
_WIDEST_CAST = 16


class Message:
    """The message of some layouts. It knows no addresses, so calls on other arrays share it."""

    def __init__(self, layouts: tuple[Layout, ...], datarep: Datarep) -> None:
        self.layouts = layouts
        self.datarep = datarep
        self._starts = list(accumulate((layout.nbytes for layout in layouts), initial=0))
        self.nbytes = self._starts[-1]
        if self.nbytes >= 1 << 63:
            raise ValueError(f"a message of {self.nbytes:,} bytes is past the limit of 2**63 - 1")
        self.bounds = [layout.bounds for layout in layouts]
        self.moves = [move for number in range(len(layouts)) for move in self._moves_of(number)]

    def _moves_of(self, number: int) -> list[Move]:
        start = self._starts[number]
        return [
            move.shifted(0, start).between(number + 1, 0) for move in self.layouts[number].moves
        ]

    @lazy
    def casts(self) -> bool:
        return any(run.casts for move in self.moves for run in move.item)

    def keeps_imaginary(self, unpacking: bool) -> bool:
        """Whether no cast would drop an imaginary part in this direction."""
        runs = (run for move in self.moves for run in move.item) if self.casts else ()
        return not any(drops_imaginary(run.reversed() if unpacking else run) for run in runs)

    def check(self, *, unpacking: bool) -> None:
        if not self.keeps_imaginary(unpacking):
            raise TypeError(
                "a cast from a complex type to a real one would drop the imaginary part; select "
                "the array's real part instead"
            )

    def batches(self) -> list[Batch]:
        """The batches that a plan may run on the whole message."""
        whole = [
            self.part(0, self.nbytes, way) for way in (False, True) if self.keeps_imaginary(way)
        ]
        return whole + [batch.range_check for batch in whole if batch.range_check]

    @lazy
    def packing(self) -> Batch:
        self.check(unpacking=False)
        return Batch(self.moves)

    @lazy
    def unpacking(self) -> Batch:
        self.check(unpacking=True)
        return Batch(move.reversed() for move in self.moves)

    @lazy
    def first_repeating(self) -> int | None:
        """The number of the first selection that names a byte twice."""
        bad = {layout for layout in set(self.layouts) if repeats_a_byte(layout)}
        return next((n for n, layout in enumerate(self.layouts) if layout in bad), None)

    def spans(self, limit: int, *, whole_casts: bool) -> Iterator[tuple[int, int]]:
        """The message in ranges of up to `limit` bytes. With `whole_casts`, none splits a cast."""
        start = 0
        while start < self.nbytes:
            stop = min(start + limit, self.nbytes)
            if whole_casts:
                stop -= (stop - self._starts[bisect_right(self._starts, stop) - 1]) % _WIDEST_CAST
            yield start, stop
            start = stop

    def part(self, start: int, stop: int, unpacking: bool) -> Batch:
        """The batch for the bytes [start, stop), which are all that slot 0 holds."""
        if stop - start == self.nbytes:
            return self.unpacking if unpacking else self.packing
        key = (self, start, stop, unpacking)
        batch: Batch | None = recall(key)
        if batch is None:
            self.check(unpacking=unpacking)
            moves = []
            split_values = self.datarep == "native"
            for number in range(bisect_right(self._starts, start) - 1, len(self.layouts)):
                if self._starts[number] >= stop:
                    break
                for move in self._moves_of(number):
                    for part in message_part(move, start, stop, split_values=split_values):
                        part = part.shifted(0, -start)
                        moves.append(part.reversed() if unpacking else part)
            batch = remember(key, Batch(moves), self.moves)
        return batch


def message_of(layouts: tuple[Layout, ...], datarep: Datarep) -> Message:
    message: Message | None = recall((layouts, datarep))
    if message is None:
        message = Message(layouts, datarep)
        remember((layouts, datarep), message, message.moves)
    return message
