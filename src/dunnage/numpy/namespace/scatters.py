"""Writes through index arrays on a GPU.

Atomics would give different bits on every run. So the values are sorted by their targets, and each
target takes its own in NumPy's order.
"""

from typing import Any

import numpy as np

from ...expressions import Evaluation, Node, TypedGraph
from ...kernel import Int, Kernel, Pointer, gpu_kernel, i64
from ...memory import LEGACY_STREAM
from ..forms import CODES
from ..fusion.elements import Parts, as_computed, as_stored, stored_type
from ..recording.arrays import ndarray
from .delegated import delegate
from .shapes import moved_to

_THREADS, _MOST_BLOCKS = 128, 1 << 16


def fold(
    k: Kernel,
    target: Pointer,
    offsets: Pointer,
    values: Pointer,
    count: Int,
    *,
    nodes: tuple[Node, ...],
) -> None:
    """`offsets` is sorted. The graph maps the target's element and one value to the new element."""
    offsets, (code, value_code) = offsets.of(i64), (node[1] for node in nodes[:2])

    def load(place: Pointer, code: str, index: Any) -> Parts:
        type, parts = stored_type(code)
        return as_computed([place.of(type)[index * parts + n] for n in range(parts)], code)

    for first in k.parallel(count):
        with k.when((first == 0) | (offsets[(first - 1).maximum(0)] != offsets[first])):
            place, at = target + offsets[first], k.variable(first)
            state = list(map(k.variable, load(place, code, 0)))
            with k.loop() as loop:
                leaves = tuple(part.value for part in state), load(values, value_code, at.value)
                new = Evaluation(k, nodes, lambda node, leaves=leaves: leaves[node[2]])[-1]  # type: ignore[misc]
                for variable, value in zip(state, new, strict=True):
                    variable.value = value
                at.value += 1
                loop.leave_if(at.value == count)
                loop.leave_if(offsets[at.value] != offsets[first])
            for n, part in enumerate(as_stored(tuple(part.value for part in state))):
                place.of(part.type)[n] = part


def scatter(target: ndarray, offsets: Any, values: Any, ufunc: np.ufunc | None = None) -> None:
    """`offsets` are in bytes from the target's first element, and there is one value for each.

    The values have the type that `ufunc` computes in. With no ufunc, the last value for an offset
    wins.
    """
    tape, count = target._storage.tape, offsets.size
    if not count:
        return
    order = delegate(np.argsort, (offsets := offsets.reshape(-1),), work=_stable_order)
    offsets, values = (delegate(np.take, (x, order)) for x in (offsets, values.reshape(-1)))
    offsets, values = (moved_to(x, tape) for x in (offsets, values))
    graph, code, value_code = TypedGraph(), CODES[target.dtype], CODES[values.dtype]
    old, new = graph.add("load", code, 0), graph.add("load", value_code, 1)
    if ufunc is not None:
        graph.cast(graph.add(ufunc.__name__, value_code, graph.cast(old, value_code), new), code)
    kernel = gpu_kernel(fold, tape.gpu, _THREADS, nodes=tuple(graph.nodes))
    with tape.lock:
        arrays: Any = (target, offsets, values)
        for array in arrays:
            tape.settle(array._storage)
        addresses = [array._storage.memory.address + array._offset for array in arrays]
        blocks = min(-(-count // _THREADS), _MOST_BLOCKS)
        tape.gpu.submit([kernel.prepare(blocks, *addresses, count)], LEGACY_STREAM)
        if target._storage.loans:
            tape.wait()


def _stable_order(library: Any, offsets: Any) -> Any:
    return library.argsort(offsets, kind="stable")
