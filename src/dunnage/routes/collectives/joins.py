"""broadcast and gather. The ranks first exchange their arrays' shapes and types."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernel import GATHERS, counters
from ...layout import integer, value_type
from ...memory import Dtype, view_of
from ...packing import pack
from .agreement import Agreement, Settings
from .trees import NUMBERS, Kind, as_bytes, checked_array, host_array, result_like

# Arrays up to this size are sent along with their shapes, which saves a round.
_FEW_BYTES = 16 << 10


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: Dtype
    kind: Kind


def checked_root(root: Any, size: int) -> int:
    if not 0 <= (number := integer(root, "root")) < size:
        raise ValueError(f"root {number} is not one of the {size} rank(s)")
    return number


def _on_host(x: Any) -> NDArray[Any]:
    """The values on the host: contiguous, with no padding, and in native byte order."""
    view, dtype = view_of(x), value_type(view_of(x).dtype)
    if type(x) is np.ndarray and x.flags.c_contiguous and x.dtype == dtype:
        return x
    values = host_array(x, view.shape, dtype)
    pack(x, out=as_bytes(values))
    return values


def broadcast(agreement: Agreement, x: Any, root: Any) -> Any:
    group, team = agreement.group, agreement.team

    def check() -> tuple[Any, Settings]:
        first = checked_root(root, group.size)
        if x is None and group.rank == first:
            raise TypeError("x is None on the root, which must pass a number or an array")
        if x is None or isinstance(x, NUMBERS):
            return (first, x if group.rank == first else None, None), {"root": first}
        view = view_of(checked_array(x))
        form = _Form(view.shape, value_type(view.dtype), Kind.of(x))
        return (first, form, _on_host(x) if group.rank == first else None), {"root": first}

    first, own, values = agreement.checked("broadcast", check)
    few = values.tobytes() if values is not None and values.nbytes <= _FEW_BYTES else None
    notes = group.gather((own, few))
    form, few = notes[first]
    for rank, (theirs, _) in enumerate(notes):
        if isinstance(theirs, _Form) and not (isinstance(form, _Form) and theirs[:2] == form[:2]):
            sent = f"{form.dtype} of shape {form.shape}" if isinstance(form, _Form) else "a number"
            raise ValueError(
                f"the root has {sent}, but rank {rank} has {theirs.dtype} of shape {theirs.shape}; "
                "the other ranks may pass None"
            )
    if not isinstance(form, _Form):
        return form

    def room() -> tuple[Any, Settings]:
        like = x if own else form.kind.example()
        return (like, host_array(like, form.shape, form.dtype)), {}

    if few is not None:
        like, result = room()[0]
        as_bytes(result).data[:] = few
        return result_like(like, result)
    like, result = agreement.checked("broadcast", room)
    counts = [result.nbytes * (rank == first) for rank in range(group.size)]
    team.gather(as_bytes(np.empty(0) if values is None else values), as_bytes(result), counts, None)
    return result_like(like, result)


def gather(agreement: Agreement, x: Any, root: Any, axis: Any) -> Any:
    group, team = agreement.group, agreement.team

    def check() -> tuple[Any, Settings]:
        first = None if root is None else checked_root(root, group.size)
        # A number counts as an array of one.
        values = np.atleast_1d(_on_host(checked_array(x)))
        along = np.lib.array_utils.normalize_axis_index(integer(axis, "axis"), values.ndim)
        rest = (*values.shape[:along], "any", *values.shape[along + 1 :])
        return (first, values, along), {"root": first, "dtype": values.dtype, "shape": rest}

    first, values, along = agreement.checked("gather", check)
    few = values.tobytes() if values.nbytes * group.size <= _FEW_BYTES else None
    lengths, texts = zip(*group.gather((values.shape[along], few)), strict=True)
    wanted = first in (None, group.rank)
    before, after = values.shape[:along], values.shape[along + 1 :]
    shape, rows = (*before, sum(lengths), *after), math.prod(before)
    counts = [length * rows * math.prod(after) * values.itemsize for length in lengths]

    def room() -> tuple[Any, Settings]:
        like = values if isinstance(x, NUMBERS) else x
        # Unless the parts are contiguous in the result, they are received into a second buffer.
        count = (1 + (rows > 1)) * wanted
        return [host_array(like, shape, values.dtype) for _ in range(count)], {}

    if None in texts:
        buffers = agreement.checked("gather", room)
        team.gather(as_bytes(values), as_bytes(buffers[0]) if wanted else None, counts, first)
    elif buffers := room()[0]:
        as_bytes(buffers[0]).data[:] = b"".join(texts)
    counters[GATHERS] += 1
    if not wanted:
        return None
    if rows > 1:
        flat, row = buffers[0].reshape(-1), rows * math.prod(after)
        ends = zip(accumulate(lengths), lengths, strict=True)
        parts = [flat[(end - n) * row : end * row].reshape(*before, n, *after) for end, n in ends]
        np.concatenate(parts, along, out=buffers[1])
    return result_like(x, buffers[-1])
