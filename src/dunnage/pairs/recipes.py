"""From a framework's fields to the one matrix of a problem, and from its sums to the results.

torch.compile traces everything here except `recipe_for`, whose result it treats as a constant.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..memory import Dtype, value_dtype
from .functions import NearFunction, PairFunction, kernels_numbered
from .sets import SetShapes, fields_in, precision
from .tracing.traces import TensorConstant

# For each field or variable constant: its name, its shape without the bodies' axis, and its type.
Forms = Sequence[tuple[str, tuple[int, ...], Any]]
# A group of the matrix's columns: whether it holds a constant, the name of that constant or of the
# field (None for zeros), and its width.
Columns = tuple[bool, str | None, int]


class SumRecipe(NamedTuple):
    problem: str
    dtype: str
    columns: tuple[tuple[Columns, ...], ...]
    container: str
    results: tuple[tuple[Any, int | None], ...]
    width: int


def number_of(kernel: object) -> int:
    if not isinstance(kernel, (PairFunction, NearFunction)):
        raise TypeError(
            f"this takes a kernel from dunnage.nbody.pairwise, not a {type(kernel).__name__}"
        )
    if type(kernel) not in (PairFunction, NearFunction):
        raise TypeError(
            "a sum within a Domain is no framework's operation; give `within` no Domain, and bring "
            "the ghosts by the framework's own `forward`"
        )
    return kernel._number


def sets_of(
    kernel: object, first: Any, second: Any, keywords: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The one or two mappings of fields, and the constants."""
    name = "ghosts" if isinstance(kernel, NearFunction) else "sources"
    if second is not None and keywords.get(name) is not None:
        raise TypeError(f"{name} were given twice: by position and by keyword")
    second = keywords.get(name) if second is None else second
    sets = [fields_in(first)] if second is None else [fields_in(first), fields_in(second)]
    for each in sets:
        if not isinstance(each, Mapping):
            raise TypeError(f"bodies must be a mapping of arrays, not a {type(each).__name__}")
    return sets, {key: value for key, value in keywords.items() if key != name}


def recipe_for(
    number: int,
    sets: Sequence[Forms],
    variables: Forms,
    constants: Sequence[tuple[str, Any]],
    single: bool = False,
) -> SumRecipe:
    """`variables` are constants whose values are not known yet. `single` rules out float64."""
    kernel = kernels_numbered[number]
    reach = [number, *kernel._reach] if isinstance(kernel, NearFunction) else None
    shapes = [
        SetShapes({key: ((0, *shape), value_dtype(dtype)) for key, shape, dtype in forms}, name)
        for forms, name in zip(
            sets, ("bodies", "ghosts") if reach else ("targets", "sources"), strict=False
        )
    ]
    for name, shape, _ in variables:
        if len(shape) > 1 or 0 in shape:
            raise TypeError(f"the constant {name!r} has the shape {shape}, and not () or (c,)")
    given = {
        name: TensorConstant(name, shape[0] if shape else None) for name, shape, _ in variables
    }
    traced, dtype = kernel._trace(shapes, {**dict(constants), **given})
    dtype = precision([np.dtype(np.float32)], traced.constants) if single else dtype
    program = traced.program
    rows = max(program.target_rows, program.source_rows, 1)
    placed = [shapes[0] if reach else each for each in shapes]
    types = {given[name]: value_dtype(own) for name, _, own in variables}
    integers = list(map(partial(_wide_integers, types, dtype), shapes, placed))
    return SumRecipe(
        json.dumps([program, traced.constants, reach, *integers], separators=(",", ":")),
        dtype.name,
        tuple(_columns(*pair, rows) for pair in zip(shapes, placed, strict=True)),
        traced.container.__name__ if traced.container else "",
        tuple(traced.results),
        len(program.forward),
    )


def _wide_integers(
    variables: Mapping[TensorConstant, Dtype], dtype: Dtype, own: SetShapes, placed: SetShapes
) -> list[int]:
    """The columns of a set that hold integers which the sums' type may have rounded."""
    types: dict[Any, Dtype] = {**variables}
    types.update({key: form[1] for key, form in own.forms.items()})
    return [
        row + n
        for key, (row, width) in placed.fields.used.items()
        if key in types and types[key].kind in "iu" and types[key].itemsize >= dtype.itemsize
        for n in range(width or 1)
    ]


def _columns(own: SetShapes, placed: SetShapes, rows: int) -> tuple[Columns, ...]:
    columns: list[Columns] = []
    for key, (_, width) in placed.fields.used.items():
        if isinstance(key, TensorConstant):
            columns.append((True, key.name, width or 1))
        else:
            columns.append((False, key if key in own.forms else None, width or 1))
    rest = rows - placed.fields.rows
    return (*columns, *[(False, None, rest)] * (rest > 0))


def matrix_of(
    recipe: Any,
    sets: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
    broadcast: Callable[[Any, tuple[int, int]], Any],
    concatenate: Callable[[list[Any], int], Any],
) -> tuple[Any, int]:
    """The matrix, and how many of its rows are targets."""
    blocks = []
    for fields, columns in zip(sets, recipe[2], strict=True):
        lengths, parts = [array.shape[0] if array.ndim else None for array in fields.values()], []
        for length in lengths:
            if length is None or length != lengths[0]:
                raise ValueError(f"the fields {list(fields)} must have one length, not {lengths}")
        for is_constant, key, width in columns:
            value = None if key is None else variables[key] if is_constant else fields[key]
            flat = value is not None and not is_constant and value.ndim == 1
            parts.append(broadcast(value[:, None] if flat else value, (lengths[0], width)))  # type: ignore[index,arg-type]
        blocks.append(concatenate(parts, 1) if len(parts) > 1 else parts[0])
    return concatenate(blocks, 0) if len(blocks) > 1 else blocks[0], blocks[0].shape[0]


def taken_apart(recipe: Any, sums: Any) -> Any:
    _, _, _, container, results, _ = recipe
    parts, start = [], 0
    for _, width in results:
        parts.append(sums[:, start] if width is None else sums[:, start : start + width])
        start += width or 1
    if container == "dict":
        return {key: part for (key, _), part in zip(results, parts, strict=True)}
    return tuple(parts) if container else parts[0]
