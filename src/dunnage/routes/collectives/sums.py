"""allreduce. A call is prepared once for each structure, and then takes only addresses."""

import math
import numbers
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...comm import ADDRESSES, DIFFERING, combiner
from ...layout import combined_scalar
from ...memory import Dtype, StreamLike, maker_like, pass_interrupt, view_of, wait_for
from ...packing import Cache, identify, pack, structure_of
from .agreement import NOWHERE, Agreement, Settings, signature_of
from .trees import NUMBERS, as_bytes, checked_array, host_array, leaves_of, rebuilt, result_like

# Gives the result, or None if the first round has shown that the ranks differ.
Prepared = Callable[[Any], Any]

# The types of number that travel as machine words. Others, and mixtures, are pickled.
_WORDS: dict[type, str] = {
    float: "f8",
    int: "i8",
    complex: "c16",
    **{kind: np.dtype(kind).str for kind in (np.float64, np.float32, np.complex128, np.int64)},
}
# A sum of integers below this cannot overflow 64 bits, on up to 2**23 ranks.
_SAFE_INTEGER = 1 << 40
# NaN propagates, as in `accumulate`.
_NUMBER_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "min": lambda a, b: a if a <= b or a != a else b,
    "max": lambda a, b: a if a >= b or a != a else b,
}


class Sums:
    def __init__(self, agreement: Agreement) -> None:
        self._agreement, self._group, self._team = agreement, agreement.group, agreement.team
        # By the operation, and a number's type or an array's structure.
        self._prepared = Cache(256)

    def allreduce(self, x: Any, op: str, stream: StreamLike) -> Any:
        kind = type(x)
        key: Any = (op, identify((x,))[0] if kind is np.ndarray else kind)
        prepared = self._prepared.recall(key) if type(op) is str else None
        problem = None
        if prepared is None or stream is not None:
            try:
                prepared = self._prepare(x, op, stream)
            except Exception as error:
                pass_interrupt(error)
                prepared, problem = self._differ, error
        try:
            result = prepared(x)
        except MemoryError as error:
            # Only this rank has failed, so its next call would be matched with the others' current
            # one.
            self._group.abandon(error)
            raise
        if result is not None:
            return result
        self._agreement.differ("allreduce")
        if (number := self._of_any_numbers(x if isinstance(x, NUMBERS) else None, op)) is not None:
            return number
        self._agreement.explain(problem, {} if problem else _settings(x, op)[1])

    def _differ(self, x: object) -> None:
        self._agreement.first_round(DIFFERING)(NOWHERE)

    def _prepare(self, x: Any, op: str, stream: StreamLike) -> Prepared:
        kind = type(x)
        if not isinstance(op, str) or (isinstance(x, NUMBERS) and kind not in _WORDS):
            return self._differ
        if kind in _WORDS:
            return self._keep(op, kind, self._for_numbers(kind, op))
        arrays, settings = _settings(x, op)
        if kind is np.ndarray and x.flags.c_contiguous and stream is None and not _may_wrap(x, op):
            structure = structure_of((x,), [view_of(x)])
            return self._keep(op, structure, self._for_plain_arrays(x, op, signature_of(settings)))
        # Whatever can fail on one rank alone comes before the first round.
        buffers = _packed(arrays, stream)
        return partial(self._of_buffers, arrays, buffers, op, signature_of(settings), stream)

    def _keep(self, op: str, structure: object, prepared: Prepared) -> Prepared:
        if structure is not None:
            self._prepared.remember((op, structure), prepared)
        return prepared

    def _for_numbers(self, kind: type, op: str) -> Prepared:
        cell = np.zeros(1, _WORDS[kind])
        run = self._team.reduction(signature_of(kind, op), cell.nbytes, combiner(op, cell.dtype))
        addresses = ADDRESSES.pack(*[cell.ctypes.data] * 2)
        read = cell.__getitem__ if issubclass(kind, np.generic) else cell.item
        bounded, differ = cell.dtype.kind == "i", self._agreement.first_round(DIFFERING)

        def prepared(x: Any) -> Any:
            if bounded and not -_SAFE_INTEGER < x < _SAFE_INTEGER:
                return differ(NOWHERE) or None
            cell[0] = x
            return read(0) if run(addresses) else None

        return prepared

    def _for_plain_arrays(self, x: NDArray[Any], op: str, signature: int) -> Prepared:
        run = self._team.reduction(signature, x.nbytes, combiner(op, x.dtype))
        new = maker_like(x, view_of(x), x.shape).new

        def prepared(x: NDArray[Any]) -> Any:
            result = new()
            return result if run(identify((x, result))[1]) else None

        return prepared

    def _of_buffers(
        self,
        arrays: list[Any],
        buffers: dict[Dtype, NDArray[Any]],
        op: str,
        signature: int,
        stream: StreamLike,
        x: Any,
    ) -> Any:
        if not buffers and not self._agreement.first_round(signature)(NOWHERE):
            return None
        totals = {}
        for dtype, values in buffers.items():
            wraps = _may_wrap(values, op) and self._group.size > 1
            totals[dtype] = total = np.empty_like(values) if wraps else values
            if not self._reduce(values, total, op, signature):
                return None
            if wraps:
                rough = values.astype(np.float64)
                self._reduce(rough, rough, op, signature)
                check_unwrapped(total, rough)
        results, starts = [], dict.fromkeys(totals, 0)
        for leaf, view in zip(leaves_of(x)[0], map(view_of, arrays), strict=True):
            start = starts[view.dtype]
            starts[view.dtype] += math.prod(view.shape)
            values = totals[view.dtype][start : starts[view.dtype]].reshape(view.shape)
            results.append(result_like(leaf, values, stream))
        return rebuilt(x, iter(results))

    def _reduce(self, values: NDArray[Any], total: NDArray[Any], op: str, signature: int) -> bool:
        run = self._team.reduction(signature, values.nbytes, combiner(op, values.dtype))
        return run(ADDRESSES.pack(values.ctypes.data, total.ctypes.data))

    def _of_any_numbers(self, x: Any, op: object) -> Any:
        """The slow path for numbers of any type. A rank whose `x` is no number passes None."""
        # NumPy's integers are added as Python's, which do not wrap around.
        exact, dtype = isinstance(x, (bool, np.bool_, np.integer)), getattr(x, "dtype", None)
        own = _Partial(
            op, int(x) if exact else x, dtype=dtype if isinstance(x, np.integer) else None
        )
        valid = isinstance(op, str) and op in _NUMBER_OPS
        if not valid or not (op == "sum" or x is None or isinstance(own.value, numbers.Real)):
            own = _Partial(problem=f"op must be 'sum', or for real numbers 'min' or 'max': {op!r}")
        result = self._group.reduce(own, _combined, b"allreduce")
        if result.problem:
            raise ValueError(result.problem)
        if result.dtype is None or not isinstance(result.value, int):
            return result.value
        if not np.iinfo(result.dtype).min <= result.value <= np.iinfo(result.dtype).max:
            raise OverflowError(
                f"the {op}, {result.value:,}, does not fit {result.dtype}; pass int(x)"
            )
        return result.dtype.type(result.value)


def _settings(x: Any, op: str) -> tuple[list[Any], Settings]:
    """The arrays, and what the ranks must agree on."""
    leaves, structure = leaves_of(x)
    # A sum of booleans counts the true ones.
    arrays = [checked_array(int(e) if isinstance(e, (bool, np.bool_)) else e) for e in leaves]
    settings: Settings = {"op": op, "the structure": structure}
    for number, view in enumerate(map(view_of, arrays)):
        combined_scalar(op, view.dtype)
        which = "" if structure is None else f" of array {number}"
        settings |= {f"shape{which}": view.shape, f"dtype{which}": view.dtype}
    return arrays, settings


def _packed(arrays: list[Any], stream: StreamLike) -> dict[Dtype, NDArray[Any]]:
    """For each type, the values of its arrays on the host, one after another."""
    by_type: dict[Dtype, list[Any]] = {}
    for array in arrays:
        by_type.setdefault(view_of(array).dtype, []).append(array)
    buffers = {}
    for dtype, own in by_type.items():
        count = sum(math.prod(view_of(array).shape) for array in own)
        buffers[dtype] = host_array(own[0], (count,), dtype)
        pack(*own, out=as_bytes(buffers[dtype]), stream=stream)
    if stream is not None:
        wait_for([view_of(array) for array in arrays], stream)
    return buffers


def _may_wrap(values: NDArray[Any], op: str) -> bool:
    return op == "sum" and values.dtype.kind in "iu"


def check_unwrapped(total: NDArray[Any], rough: NDArray[Any]) -> None:
    """Raise OverflowError if an integer sum is far from `rough`, the same sum in floats."""
    wrapped = np.abs(rough - total) > 2.0 ** (8 * total.itemsize - 1)
    if wrapped.any():
        raise OverflowError(
            f"a sum of about {rough[wrapped][0]:,.0f} does not fit {total.dtype}; convert x to a "
            "wider type"
        )


class _Partial(NamedTuple):
    op: Any = None
    value: Any = None
    problem: str = ""
    # The result's type, if the values are NumPy integers.
    dtype: Any = None


def _combined(first: _Partial, second: _Partial) -> _Partial:
    """This must not raise, since only some of the ranks would."""
    if first.problem or second.problem:
        return first if first.problem else second
    if first.op != second.op:
        return _Partial(problem=f"op is {first.op!r} on one rank, but {second.op!r} on another")
    if (first.value is None) != (second.value is None):
        return _Partial(problem="x is a number on some ranks, but not on all")
    if first.value is None:
        return first
    try:
        with np.errstate(all="ignore"):
            value = _NUMBER_OPS[first.op](first.value, second.value)
        types = [each.dtype for each in (first, second) if each.dtype is not None]
        common = np.result_type(*types) if types else None
        # Signed and unsigned 64 bits have only a float in common.
        return _Partial(first.op, value, dtype=common if types and common.kind != "f" else None)  # type: ignore[union-attr]
    except (ArithmeticError, TypeError) as error:
        return _Partial(problem=f"the ranks' numbers cannot be combined: {error}")
