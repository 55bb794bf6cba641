"""Layouts, and the three ways to build one: from scalars, by repeating, and by concatenating."""

from collections.abc import Iterable

from .index import Step
from .lazy import lazy
from .moves import Level, Move, Run
from .normal_form import enclose, join_runs, untyped
from .scalars import BYTE, Basic, Datarep

# An item of several runs is compiled as straight-line code, so items are kept small and few.
_ITEM_RUNS = 16
_ITEM_BYTES = 128
_ITEM_SPAN = 1024
_RECORD_KERNELS = 4


class Layout:
    """Where a selection's values lie: the moves that take them from memory to their message.

    Within a move, later turns lie later in the message.
    """

    def __init__(self, moves: Iterable[Move], nbytes: int) -> None:
        self.moves = tuple(moves)
        self.nbytes = nbytes
        self._hash = hash(self.moves)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.moves == other.moves

    @lazy
    def bounds(self) -> tuple[int, int]:
        """The first byte in memory, and one past the last."""
        bounds = [move.src_bounds() for move in self.moves] or [(0, 0)]
        return min(low for low, _ in bounds), max(high for _, high in bounds)

    @lazy
    def dense(self) -> bool:
        """Whether the memory already is the message."""
        if len(self.moves) != 1 or self.moves[0].levels or len(self.moves[0].item) != 1:
            return not self.moves
        return untyped(self.moves[0].item[0]).src == BYTE and not self.moves[0].item[0].converts

    def shifted(self, offset: int) -> "Layout":
        if not offset:
            return self
        return Layout((move.shifted(offset, 0) for move in self.moves), self.nbytes)


EMPTY = Layout((), 0)


def scalars(basic: Basic, count: int, datarep: Datarep) -> Layout:
    """`count` values side by side."""
    if not count:
        return EMPTY
    run = Run(0, 0, count, *basic.conversion(datarep))
    if run.src.kind == "unknown":
        raise TypeError("this machine's long double format has no external32 conversion")
    if datarep == "native":
        run = untyped(run)
    return Layout([Move(0, 0, (), (run,))], run.dst_size)


def repeat(layout: Layout, count: int, step: Step) -> Layout:
    """`count` copies of a layout, `step` apart in memory."""
    if not count or not layout.moves:
        return EMPTY
    level = Level(count, step, Step(layout.nbytes))
    return Layout((enclose(move, level) for move in layout.moves), count * layout.nbytes)


def concatenate(layouts: Iterable[Layout]) -> Layout:
    """The layouts, one after the other in the message."""
    moves: list[Move] = []
    nbytes = 0
    for layout in layouts:
        moves += (move.shifted(0, nbytes) for move in layout.moves)
        nbytes += layout.nbytes
    return assemble(moves, nbytes)


def assemble(moves: Iterable[Move], nbytes: int) -> Layout:
    """A layout of these moves. Neighbouring runs outside any loop are grouped into records."""
    nested, loose = [], []
    for move in moves:
        if move.levels:
            nested.append(move)
        else:
            loose += [run.shifted(move.src_offset, move.dst_offset) for run in move.item]
    runs = join_runs(sorted(loose, key=lambda run: run.dst_offset))
    groups: list[list[Run]] = []
    for run in runs:
        if groups and _fits_an_item([*groups[-1], run]):
            groups[-1].append(run)
        else:
            groups.append([run])
    records = [_as_move(group) for group in groups]
    if len({move.item for move in records if len(move.item) > 1}) > _RECORD_KERNELS:
        records = [_as_move([run]) for run in runs]
    return Layout(records + nested, nbytes)


def _fits_an_item(runs: list[Run]) -> bool:
    first, before, last = runs[0], runs[-2], runs[-1]
    return (
        len(runs) <= _ITEM_RUNS
        and before.dst_offset + before.dst_size == last.dst_offset
        and last.dst_offset + last.dst_size - first.dst_offset <= _ITEM_BYTES
        and abs(last.src_offset - first.src_offset) <= _ITEM_SPAN
    )


def _as_move(runs: list[Run]) -> Move:
    src, dst = runs[0].src_offset, runs[0].dst_offset
    return Move(src, dst, (), tuple(run.shifted(-src, -dst) for run in runs))
