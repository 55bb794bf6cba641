"""The kernel that reduces the ranks' values. It goes in rank order, so all get the same bits."""

from functools import cache

from ...kernel import Int, Kernel, Pointer, Type, Value, host_function, i64, vector_bytes
from ...layout import combined_scalar
from ...memory import Dtype

_UNROLLED = 4


def _combined(op: str, a: Value, b: Value) -> Value:
    if op == "sum":
        return a + b
    # A NaN on either side propagates.
    return ((a <= b if op == "min" else a >= b) | (a != a)).select(a, b)


def combine(
    k: Kernel,
    out: Pointer,
    sources: Pointer,
    ranks: Int,
    nbytes: Int,
    *,
    type: Type,
    op: str,
) -> None:
    """`sources` has the address of each rank's values."""
    sources, first = sources.of(i64), k.pointer(sources.of(i64)[0])
    done = k.variable(0)
    for each, width in ((type.vector(vector_bytes() // type.size), _UNROLLED), (type, 1)):
        step = width * each.size
        for at in k.range(done.value, nbytes - (step - 1), step):
            places = [at + n * each.size for n in range(width)]
            totals = [k.variable((first + place).load(each)) for place in places]
            for rank in k.range(1, ranks):
                for total, place in zip(totals, places, strict=True):
                    total.value = _combined(
                        op, total.value, (k.pointer(sources[rank]) + place).load(each)
                    )
            for total, place in zip(totals, places, strict=True):
                (out + place).store(total.value)
            done.value = at + step


@cache
def combiner(op: str, dtype: Dtype) -> int:
    """The address of `combine` for this op and type. Raises TypeError or ValueError for others."""
    kind, size = combined_scalar(op, dtype)
    return host_function(combine, type=Type(kind, 8 * size), op=op)
