"""One call's positions, and the sorts that a domain runs on them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from ...kernel import Processor, f32, f64
from ...layout import array_layout, repeats_a_byte
from ...memory import (
    Array,
    Dtype,
    Gpu,
    StreamLike,
    View,
    begin_write,
    check_write,
    libraries_of,
    maker_like,
    refuse_tracked,
    view_of,
)
from ...packing import asarray, copy, in_place
from ..patterns.lists import Sorted
from .binning import MOST_ENTRIES, Binning, new_buffer, table_on
from .ghost_kernels import sort_images, sort_images_by_box, spread_shifts
from .kernels import BAD, OUTSIDE, find_moved, note_places, sort_by_owner, wrap_all
from .parts import DomainParts
from .tables import Images, images_by_axis, images_by_box, owners_table

_REALS = {np.dtype("f4"): f32, np.dtype("f8"): f64}


@lru_cache(maxsize=16)
def _owners(parts: DomainParts, dtype: Dtype, gpu: Gpu | None) -> View:
    return table_on(owners_table(parts, dtype), gpu)


@lru_cache(maxsize=16)
def _images(
    parts: DomainParts, reaches: tuple[float, ...], once: bool, dtype: Dtype, gpu: Gpu | None
) -> tuple[Images, View, Any, dict[str, bool]]:
    """The images, their table on the device, the kernel that reads it, and its keywords."""
    if parts.levels is None and not once:
        images = images_by_axis(parts, reaches, dtype)
        return images, table_on(images.table, gpu), sort_images, {}
    images = images_by_box(parts, reaches, dtype, once)
    return images, table_on(images.table, gpu), sort_images_by_box, {"once": once}


class Positions:
    """The checked positions. They change only when the function from `by_owner` is called."""

    def __init__(
        self, array: Any, parts: DomainParts, stream: StreamLike, weights: Any = None
    ) -> None:
        refuse_tracked((array,))
        self.weights = None if weights is None else view_of(in_place(weights))
        self._array, self.parts, cuts = array, parts, parts.cuts
        self.view = view = view_of(array)
        if view.shape[1:] != (len(cuts),) and (len(view.shape), len(cuts)) != (1, 1):
            raise ValueError(f"position needs the shape (n, {len(cuts)}), not {view.shape}")
        if view.dtype not in _REALS:
            raise TypeError(f"position must hold float32 or float64, not {view.dtype}")
        if view.shape[0] > MOST_ENTRIES:
            raise ValueError(f"a rank may hold {MOST_ENTRIES:,} particles, not {view.shape[0]:,}")
        if view.gpu and any(n % view.dtype.itemsize for n in (view.address, *view.strides)):
            raise ValueError("on a GPU, positions must be aligned to their type; pass a copy")
        self.count, self._real = view.shape[0], _REALS[view.dtype]
        self.type_name = f"float{self._real.bits}"
        self._periodic = tuple(axis.periodic for axis in cuts)
        self.structure: dict[str, Any] = {"real": self._real, "periodic": self._periodic}
        self.kind = view.gpu, view.dtype, view.shape
        self.words = [view.address, *(*view.strides, 0)[:2]]
        self.processor = Processor(view.gpu, [view, *filter(None, [self.weights])], stream)
        self.processor.refuse_capture("a domain's calls, whose results' sizes are unknown")

    def owners_table(self, parts: DomainParts | None = None) -> View:
        return _owners(parts or self.parts, self.view.dtype, self.view.gpu)

    def _run(self, kernel: Any, places: View, *arguments: float, **structure: Any) -> None:
        table, count = self.owners_table(), self.count
        words = [*self.words, table.address]
        task = self.processor.loop(
            kernel, count, places.address, count, *arguments, words=words, **structure
        )
        self.processor.run([task], (table, places))
        self.processor.wait()

    def noted(self) -> View:
        """A copy of the positions, for `are_near`."""
        axes = len(self._periodic)
        places = new_buffer(self.count * axes * self._real.size, self.view.gpu)
        self._run(note_places, places, real=self._real, axes=axes)
        return places

    def are_near(self, places: View, leeway: float) -> bool:
        alarm, address = self.processor.mailbox(1)
        self._run(find_moved, places, leeway, address, **self.structure)
        return not alarm[0]

    def check_finite(self) -> None:
        # An infinity or a NaN is not near itself.
        if not self.are_near(self.noted(), 0):
            raise self.unusable(finite=True)

    def by_owner(self) -> tuple[dict[int, int], Callable[[], Sorted]]:
        """How many particles go to each rank, and a function that wraps and sorts them."""
        view, count, gpu = self.view, self.count, self.view.gpu
        table, rank, size = self.owners_table(), self.parts.rank, self.parts.size
        structure = {**self.structure, "levels": self.parts.levels}
        binning = Binning(self.processor, sort_by_owner, count, size, **structure)
        slots, keys, order = (new_buffer(4 * n, gpu) for n in (binning.slots, binning.slots, count))
        words = [*self.words, table.address, rank, slots.address, keys.address, order.address]
        keep = (table, slots, keys, order)
        sizes, notes = binning.count(words, keep)
        if notes[BAD]:
            raise self.unusable()
        written = libraries_of([view]) if notes[OUTSIDE] else []
        if notes[OUTSIDE] and (
            view.readonly
            or repeats_a_byte(array_layout(view.shape, view.strides, view.dtype, "native"))
        ):
            raise ValueError(
                f"{notes[OUTSIDE]:,} position(s) lie outside the box, but cannot be written; "
                "pass domain.wrap(position)"
            )
        check_write(written)

        def place() -> Sorted:
            begin_write(written)
            binning.place(np.cumsum(sizes) - sizes, words, keep)
            self.processor.wait()
            return Sorted(order, counts, count)

        ranks = sizes.nonzero()[0]
        return (counts := dict(zip(ranks.tolist(), sizes[ranks].tolist(), strict=True))), place

    def by_image(self, reaches: tuple[float, ...], once: bool) -> tuple[Sorted, dict[int, bytes]]:
        """Sort the ghosts by rank. Also gives each rank's runs, as float64 rows (count, *shift)."""
        view, count, gpu = self.view, self.count, self.view.gpu
        images, table, kernel, more = _images(self.parts, reaches, once, view.dtype, gpu)
        structure = {"real": self._real, "axes": (axes := len(self._periodic)), **more}
        binning = Binning(self.processor, kernel, count, len(images.order), **structure)
        keep = [table, *(new_buffer(size * binning.slots, gpu) for size in (4, 4 * axes))]
        words = [*self.words, *(each.address for each in keep)]
        sizes, notes = binning.count([*words, 0, 0], keep)
        if notes[BAD]:
            raise self.unusable()
        if (total := int(sizes.sum())) > MOST_ENTRIES:
            raise ValueError(f"a rank may send {MOST_ENTRIES:,} ghosts, not {total:,}")
        ordered, starts = sizes[images.order], np.empty_like(sizes)
        ends = ordered.cumsum()
        starts[images.order] = ends - ordered
        order, earlier = [new_buffer(4 * total, gpu) for _ in range(2)]
        binning.place(starts, [*words, order.address, earlier.address], (keep, order, earlier))
        rows, width, sums = images.rows.copy(), images.rows.strides[0], [0, *ends.tolist()]
        rows[:, 0] = ordered
        text, counts, runs = rows.tobytes(), {}, {}
        for peer, start, stop in images.peers:
            if sums[stop] > sums[start]:
                counts[peer], runs[peer] = (
                    sums[stop] - sums[start],
                    text[start * width : stop * width],
                )
        self.processor.wait()
        return Sorted(order, counts, count, notes[-1], earlier), runs

    def unusable(self, *, finite: bool = False) -> ValueError:
        """The error that names the first bad position, after a kernel has found one."""
        values = asarray(cast(Array, self.view), "cpu").reshape(self.count, -1).astype(float)
        bad = np.isnan(values) | (np.isinf(values) & (finite or self._periodic))
        why = "; positions must be numbers, and finite" + " along periodic axes" * (not finite)
        if not bad.any():
            lows, highs = self.parts.own.T
            bad = (values < lows) | ((values >= highs) & (highs < np.inf))
            why = ", which is outside this rank's part; migrate the particles first"
        number = int(bad.any(axis=1).argmax())
        shown = str(values[number].tolist()).replace("nan", "NaN")
        return ValueError(f"particle {number:,} is at {shown}{why}")

    def _filled(self, count: int, fill: Callable[[Any, Processor], object]) -> Any:
        """A new array like the positions."""
        new, finish = maker_like(self._array, self.view, (count, *self.view.shape[1:]))
        view = view_of(array := new())
        processor = Processor(view.gpu, [view])
        fill(array, processor)
        processor.wait()
        return finish(array) if finish else array

    def shifts(self, runs: dict[int, bytes]) -> tuple[dict[int, int], Any]:
        """From the runs that are coming: how many ghosts each rank sends, and each one's shift."""
        rows = np.frombuffer(b"".join(runs.values())).reshape(-1, 1 + len(self.parts.cuts))
        ends = rows[:, 0].cumsum().astype(np.int64)
        totals, lengths = (
            [0, *ends.tolist()],
            [len(text) // (8 * rows.shape[1]) for text in runs.values()],
        )
        spans = zip(runs, pairwise(accumulate(lengths, initial=0)), strict=True)
        coming, count = (
            {peer: totals[stop] - totals[start] for peer, (start, stop) in spans},
            totals[-1],
        )
        values = np.concatenate([ends.view(np.float64), rows[:, 1:].ravel()])

        def fill(array: Any, processor: Processor) -> None:
            table = table_on(values, processor.gpu)
            arguments = (view_of(array).address, count, table.address, len(rows))
            structure = {"real": self._real, "axes": len(self.parts.cuts)}
            processor.run([processor.loop(spread_shifts, count, *arguments, **structure)], table)  # type: ignore[arg-type]

        return coming, self._filled(count, fill)

    def wrapped(self) -> Any:
        def fill(array: Any, processor: Processor) -> None:
            self.processor.wait()
            copy(array, self._array)
            view, count = view_of(array), self.count
            table = self.owners_table()
            words: Sequence[int] = [view.address, *(*view.strides, 0)[:2], table.address]
            processor.run(
                [processor.loop(wrap_all, count, count, words=words, **self.structure)], table
            )

        return self._filled(self.count, fill)
