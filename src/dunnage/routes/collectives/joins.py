"""broadcast and gather. The ranks first exchange their arrays' shapes and types.

For NumPy arrays of numbers on one node, each rank guesses that those are as they were when it last
passed such an array. If all make the same guess, the values move in the first round.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...comm import Collective
from ...layout import integer, value_type
from ...memory import Dtype, maker_like, view_of
from ...packing import Cache, identify, pack
from .agreement import Agreement, Settings, signature_of
from .trees import NUMBERS, Kind, as_bytes, checked_array, host_array, result_like

# Arrays up to this size are sent along with their shapes, which saves a round.
_FEW_BYTES = 16 << 10
_PLAIN, _NO_ARRAY = {int, type(None)}, ("no array", bytes(8), None)


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: Dtype
    kind: Kind


def checked_root(root: Any, size: int) -> int:
    if not 0 <= (number := integer(root, "root")) < size:
        raise ValueError(f"root {number} is not one of the {size} rank(s)")
    return number


def _is_plain(x: Any) -> bool:
    return type(x) is np.ndarray and x.flags.c_contiguous and x.dtype == value_type(x.dtype)


def _on_host(x: Any) -> NDArray[Any]:
    """The values on the host: contiguous, with no padding, and in native byte order."""
    if _is_plain(x):
        return x  # type: ignore[no-any-return]
    values = host_array(x, (view := view_of(x)).shape, value_type(view.dtype))
    pack(x, out=as_bytes(values))
    return values


class _Guess(NamedTuple):
    run: Collective
    # Makes the result, on a rank that gets one.
    new: Callable[[], Any] | None
    # The key may identify the argument's dtype by its address, so that must be kept alive.
    dtype: Dtype | None


class Joins:
    def __init__(self, agreement: Agreement) -> None:
        self.agreement, self._guesses = agreement, Cache(256)

    def run(self, call: Callable[..., Any], x: Any, root: Any, *axis: Any) -> Any:
        """`call` is `broadcast` or `gather`."""
        key = guess = None
        if (x is None or type(x) is np.ndarray) and {type(root), *map(type, axis)} <= _PLAIN:
            structure, address, _ = _NO_ARRAY if x is None else identify((x,))
            key = None if structure is None else (call, structure, root, *axis)
            guess = self._guesses.recall(key)
        if guess is not None:
            try:
                result = guess.new and guess.new()
            except MemoryError:
                return call(self, x, root, *axis, key=key, unguessed=True)
            if guess.run(address + (_NO_ARRAY if result is None else identify((result,)))[1]):
                return result
            self.agreement.differ(call.__name__)
        return call(self, x, root, *axis, key=key, unguessed=guess is None)

    def remember(
        self, key: object, x: Any, result: Any, counts: Sequence[int], *settings: object
    ) -> None:
        """Keep a call as the guess for `key`, if it moves plain arrays of numbers as they are."""
        arrays = [each for each in (x, result) if each is not None]
        if key is None or not all(_is_plain(a) and a.dtype.kind in "biufc" for a in arrays):
            return
        if run := self.agreement.team.gathering(signature_of(counts, *settings), counts):
            new = None if result is None else maker_like(result, view_of(result), result.shape).new
            self._guesses.remember(key, _Guess(run, new, getattr(x, "dtype", None)))


def broadcast(joins: Joins, x: Any, root: Any, *, key: object, unguessed: bool) -> Any:
    agreement = joins.agreement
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

    first, own, values = agreement.checked("broadcast", check, twice=unguessed)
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

    counts = [math.prod(form.shape) * form.dtype.itemsize * (n == first) for n in range(group.size)]
    if few is not None:
        like, result = room()[0]
        as_bytes(result).data[:] = few
    else:
        like, result = agreement.checked("broadcast", room)
        given = as_bytes(np.empty(0) if values is None else values)
        team.gather(given, as_bytes(result), counts, None)
    result = result_like(like, result)
    joins.remember(key, x, result, counts, "broadcast", first, *form)
    return result


def gather(joins: Joins, x: Any, root: Any, axis: Any, *, key: object, unguessed: bool) -> Any:
    agreement = joins.agreement
    group, team = agreement.group, agreement.team

    def check() -> tuple[Any, Settings]:
        first = None if root is None else checked_root(root, group.size)
        # A number counts as an array of one.
        values = np.atleast_1d(_on_host(checked_array(x)))
        along = np.lib.array_utils.normalize_axis_index(integer(axis, "axis"), values.ndim)
        rest = (*values.shape[:along], "any", *values.shape[along + 1 :])
        return (first, values, along), {"root": first, "dtype": values.dtype, "shape": rest}

    first, values, along = agreement.checked("gather", check, twice=unguessed)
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
    if rows == 1:
        form = (first, shape, along, lengths, values.dtype)
        joins.remember(key, x, buffers[0] if wanted else None, counts, "gather", *form)
    if not wanted:
        return None
    if rows > 1:
        flat, row = buffers[0].reshape(-1), rows * math.prod(after)
        ends = zip(accumulate(lengths), lengths, strict=True)
        parts = [flat[(end - n) * row : end * row].reshape(*before, n, *after) for end, n in ends]
        np.concatenate(parts, along, out=buffers[1])
    return result_like(x, buffers[-1])
