"""Moving fields of any layout into rows, and totals out into arrays."""

from collections.abc import Sequence
from typing import Any

from ..kernel import (
    Float,
    Int,
    Kernel,
    Pointer,
    Processor,
    Task,
    Type,
    Words,
    f64,
    i64,
    signed,
    unsigned,
)
from ..memory import Dtype, View, empty, view_of
from ..packing import Copies, take
from .rows import Rows, real_type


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
    arguments = (dst.address, dst.pitch, src.address, src.pitch, src.count, factor)
    return processor.loop(
        convert,
        src.count,
        *arguments,
        old=_type_of(src.dtype),
        new=real_type(dst.dtype),
        rows=src.rows,
    )


def _type_of(dtype: Dtype) -> Type:
    if dtype.kind == "f":
        return real_type(dtype)
    return (signed if dtype.kind == "i" else unsigned)(dtype.itemsize)


def into_rows(
    k: Kernel, count: Int, words: Words, *, fields: tuple[tuple[Type, Type, int], ...]
) -> None:
    """Copy fields into rows, converting their types.

    Each field is given as its old type, its new type and its width. It has five `words`: its
    address, its two strides, and the address and the pitch of its rows.
    """
    places = [[words[5 * n + at] for at in range(5)] for n in range(len(fields))]
    for at in k.parallel(count):
        for (old, new, width), (start, step, across, rows, pitch) in zip(
            fields, places, strict=True
        ):
            body = k.pointer(start) + at * step
            for n in range(width):
                value = (body + n * across).load(old, old.size)
                (k.pointer(rows, new) + n * pitch)[at] = value.to(new)


def _can_read_directly(view: View, processor: Processor) -> bool:
    aligned = not any(n % view.dtype.itemsize for n in (view.address, *view.strides))
    return view.gpu is processor.gpu and view.dtype.isnative and aligned


def move_in(processor: Processor, fields: Sequence[tuple[Rows, Any]], order: Any = None) -> None:
    """Fill rows from (n,) and (n, c) arrays, or from their entries in `order`."""
    # Make no plan for a particular length, since the number of particles changes all the time.
    by_length: dict[int, list[tuple[Rows, View]]] = {}
    for rows, array in fields:
        view = view_of(array)
        if order is not None or not _can_read_directly(view, processor):
            source = array if order is None else take(array, order, 0)
            near = empty(
                (rows.count, *array.shape[1:]), array.dtype.newbyteorder("="), processor.device
            )
            Copies([near], [source]).run(processor.stream)
            view = view_of(near)
        by_length.setdefault(rows.count, []).append((rows, view))
    for count, own in by_length.items():
        words = [n for r, v in own for n in (v.address, *(*v.strides, 0)[:2], r.address, r.pitch)]
        types = tuple([(_type_of(v.dtype), real_type(r.dtype), r.rows) for r, v in own])
        task = processor.loop(into_rows, count, count, words=words, fields=types)
        # The processor's stream already waits for the work that wrote the arrays.
        processor.run([task], own)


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
    """Scale the totals into `out`, and set `alarm` if a result is not finite.

    The scale is given as two factors, since their product may overflow or underflow a float64.
    """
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
