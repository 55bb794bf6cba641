"""Moving fields of any layout into rows, and totals out into arrays."""

from collections.abc import Sequence
from typing import Any

from ..kernel import Float, Int, Kernel, Pointer, Processor, Task, Type, f64, i64, signed, unsigned
from ..memory import Dtype, View, empty, view_of
from ..packing import Copies, copy_parts, take
from .rows import Rows, new_rows, real_type


def check_real(dtype: Dtype, name: str) -> None:
    if not (dtype.kind in "biu" or (dtype.kind == "f" and dtype.itemsize in (4, 8))):
        raise TypeError(
            f"{name} holds {dtype}, but must hold float32, float64, integers or booleans"
        )


def convert(
    k: Kernel,
    dst: Pointer,
    dst_pitch: Int,
    src: Pointer,
    src_pitch: Int,
    count: Int,
    factor: Float,
    *,
    old: Type,
    new: Type,
    rows: int,
) -> None:
    for at in k.parallel(count):
        for row in range(rows):
            value = (src.of(old) + row * src_pitch)[at].to(f64) * factor
            (dst.of(new) + row * dst_pitch)[at] = value.to(new)


def converting(processor: Processor, dst: Rows, src: Rows, factor: float = 1.0) -> Task:
    size, kind = src.dtype.itemsize, src.dtype.kind
    old = real_type(src.dtype) if kind == "f" else (signed if kind == "i" else unsigned)(size)
    arguments = (dst.address, dst.pitch, src.address, src.pitch, src.count, factor)
    return processor.loop(
        convert, src.count, *arguments, old=old, new=real_type(dst.dtype), rows=src.rows
    )


def move_in(processor: Processor, fields: Sequence[tuple[Rows, Any]], order: Any = None) -> None:
    """Fill rows from (n,) and (n, c) arrays, or from their entries in `order`, in one batch."""
    landings, casts = [], []
    for rows, array in fields:
        landing = rows
        if array.dtype != rows.dtype and array.dtype.newbyteorder("=") != rows.dtype:
            landing = new_rows(processor, rows.rows, rows.count, array.dtype.newbyteorder("="))
            casts.append((rows, landing))
        landings.append(landing)

    def pairs() -> list[tuple[object, object]]:
        turned = [array.T if array.ndim == 2 else array[None] for _, array in fields]
        chosen = turned if order is None else [take(array, order, 1) for array in turned]
        return [(landing.array(), source) for landing, source in zip(landings, chosen, strict=True)]

    views = [view_of(array).bare() for _, array in fields]
    if order is None and not casts and all(view.gpu is processor.gpu for view in views):
        # The processor is already behind the arrays' work.
        copy_parts(
            move_in, [rows.view().bare() for rows in landings], views, pairs, processor.stream
        )
    else:
        dsts, srcs = zip(*pairs(), strict=True)
        Copies(dsts, srcs).run(processor.stream)
    if casts:
        processor.run([converting(processor, *cast) for cast in casts], casts)


def finish(
    k: Kernel,
    out: Pointer,
    totals: Pointer,
    pitch: Int,
    count: Int,
    factor: Float,
    more: Float,
    alarm: Pointer,
    *,
    real: Type,
    rows: int,
) -> None:
    """Two factors, since their product may be no float64. The alarm tells of what is not finite."""
    for at in k.parallel(count):
        for row in range(rows):
            value = ((totals.of(f64) + row * pitch)[at] * factor * more).to(real)
            out.of(real)[at * rows + row] = value
            with k.when(value - value != 0):
                alarm.of(i64)[0] = 1


def moving_out(
    processor: Processor,
    totals: Rows,
    vector: bool,
    dtype: Dtype,
    alarm: int,
    factors: tuple[float, float] = (1, 1),
) -> tuple[Any, Task]:
    """A new (n,) or (n, c) array, and the step that fills it from some totals."""
    out = empty((totals.count, totals.rows) if vector else totals.count, dtype, processor.device)
    return out, finishing(processor, totals, view_of(out), alarm, factors)


def finishing(
    processor: Processor, totals: Rows, out: View, alarm: int, factors: tuple[float, float] = (1, 1)
) -> Task:
    arguments = (out.address, totals.address, totals.pitch, totals.count, *factors, alarm)
    return processor.loop(
        finish, totals.count, *arguments, real=real_type(out.dtype), rows=totals.rows
    )


def set_all(k: Kernel, row: Pointer, count: Int, value: Float, *, real: Type) -> None:
    for at in k.parallel(count):
        row.of(real)[at] = value.to(real)


def fill(processor: Processor, row: Rows, value: float) -> None:
    step = processor.loop(
        set_all, row.count, row.address, row.count, value, real=real_type(row.dtype)
    )
    processor.run([step], row)
