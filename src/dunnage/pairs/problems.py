"""A traced sum as a function of one matrix, with its derivatives, for frameworks to call.

The matrix has a row for each target, and then one for each source or ghost. A problem is the traced
sum as a JSON string, so that a framework's graph can hold it.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..expressions import Signed
from ..kernel import Processor
from ..memory import LEGACY_STREAM, Dtype, View
from ..packing import asarray, take
from .cells.neighbours import Neighbours
from .functions import NearFunction, kernels_numbered
from .marshalling import fill, move_in
from .rows import WAITING, Rows, array_of, new_rows
from .tiles.summing import sum_all_pairs
from .tracing.derivatives import gradient_program, tangent_program
from .tracing.programs import Program
from .tracing.reach import Reach

VALUE, TANGENT, GRADIENT = range(3)

ONCE = "a sum over pairs can be differentiated only once; have its function return the derivative"


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@lru_cache(maxsize=256)
def _read(problem: str) -> tuple[Program, Sequence[float], Any, Sequence[Sequence[int]]]:
    """The program, its constants, its reach, and each set's columns that hold wide integers."""
    (nodes, forward, backward, *rest), constants, reach, *integers = _tuples(json.loads(problem))
    terms = (tuple(Signed(*term) for term in side) for side in (forward, backward))
    return Program(nodes, next(terms), next(terms), *rest), constants, reach, integers


@lru_cache(maxsize=256)
def _tangent(problem: str, rows: int) -> tuple[Program, Sequence[float]]:
    return tangent_program(*_read(problem)[:2], rows)


@lru_cache(maxsize=256)
def _gradient(
    problem: str, rows: int, roles: tuple[bool, bool], marked: bool
) -> tuple[Program, Sequence[float]]:
    return gradient_program(*_read(problem)[:2], rows, roles, marked)


def _neighbours(number: int, *reach: Any) -> Neighbours:
    """The kernel's cached neighbour lists, or else new ones.

    The kernel may have been freed, or the graph may have been saved by another process.
    """
    kernel = kernels_numbered.get(number)
    if isinstance(kernel, NearFunction) and kernel._reach == reach:
        return kernel._neighbours
    return Neighbours(Reach(*reach))


def solve(problem: str, mode: int, count: int, arrays: Sequence[View], stream: int | None) -> None:
    """Compute a sum or its derivative into the last of `arrays`, which must be dense.

    The first array holds the bodies, of which the first `count` are targets. For a TANGENT the
    second holds their tangents, and for a GRADIENT the weights of the sums. On a GPU, the work is
    queued on `stream`.
    """
    (program, constants, reach, integers), (x, *others, out) = _read(problem), arrays
    processor, (total, numbers) = Processor(x.gpu, (), stream), x.shape
    if reach:
        processor.refuse_capture(WAITING)
    if mode == VALUE and any(integers):
        _check_integers(processor, x, count, integers)
    marked = mode == GRADIENT and bool(reach) and count < total
    rows = _rows_of(processor, [x, *others], marked, x.dtype)
    targets, sources = rows.cut(0, count), rows.cut(count, total)
    one_way = not reach and not program.backward
    if mode == GRADIENT and one_way:
        for roles, sets, first in (
            ((True, False), (targets, sources), 0),
            ((False, True), (sources, targets), count),
        ):
            place = (out.address + first * out.strides[0], (sets[0].count, numbers), out.strides)
            part = View(None, *place, out.dtype, gpu=out.gpu)
            sum_all_pairs(processor, *_gradient(problem, numbers, roles, False), sets, [part])
        return
    if mode == TANGENT:
        program, constants = _tangent(problem, numbers)
    elif mode == GRADIENT:
        program, constants = _gradient(problem, numbers, (True, True), marked)
    if reach:
        _neighbours(*reach).sum(processor, program, constants, rows, [out])
    else:
        sum_all_pairs(processor, program, constants, [targets, sources][: 1 + one_way], [out])


def _check_integers(
    processor: Processor, x: View, count: int, integers: Sequence[Sequence[int]]
) -> None:
    if x.gpu is not None and x.gpu.capturing(processor.stream or LEGACY_STREAM):
        return
    bits, matrix = np.finfo(x.dtype).nmant + 1, array_of(x)
    for part, columns in zip((matrix[:count], matrix[count:]), integers, strict=False):
        if columns and len(part):
            values = asarray(take(part, columns, 1), "cpu", processor.stream)
            if np.abs(values).max() >= 2**bits:
                wider = ", or set jax_enable_x64" * (x.dtype == np.float32)
                raise OverflowError(
                    f"a field holds integers of 2**{bits} or more, which the sums' {x.dtype} "
                    f"cannot tell apart; number the bodies from 0{wider}"
                )


def _rows_of(processor: Processor, matrices: Sequence[View], marked: bool, dtype: Dtype) -> Rows:
    """The matrices' columns as rows.

    If `marked`, one more row holds 1 for the bodies that the last matrix covers, and 0 for the
    rest.
    """
    widths, total = [matrix.shape[1] for matrix in matrices], matrices[0].shape[0]
    rows = new_rows(processor, sum(widths) + marked, total, dtype)
    starts = np.cumsum([0, *widths]).tolist()
    fields = [
        (rows.band(start, matrix.shape[1]).cut(0, matrix.shape[0]), array_of(matrix))
        for start, matrix in zip(starts, matrices, strict=False)
    ]
    move_in(processor, fields)
    if marked:
        marks, count = rows.band(starts[-1], 1), matrices[-1].shape[0]
        fill(processor, marks.cut(0, count), 1)
        fill(processor, marks.cut(count, total), 0)
    return rows
