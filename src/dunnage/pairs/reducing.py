"""Reducing all bodies to a few integers, first within each block and then on the host."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from ..kernel import Kernel, KernelFunction, Pointer, Processor, Value, Variable, i64

_MOST_BLOCKS, _THREADS = 256, 128


def report(
    k: Kernel, found: Pointer, values: Sequence[Variable], combine: Callable[[Value, Value], Value]
) -> None:
    """Combine each of the values over the block's threads, into the block's row of `found`."""
    count = len(values)
    tile = k.shared(i64, count * k.threads)
    for n, value in enumerate(values):
        tile[k.thread * count + n] = value.value
    k.barrier()
    for which in k.range(k.thread.to(i64), count, k.threads):
        total = k.variable(tile[which])
        for thread in k.range(1, k.threads):
            total.value = combine(total.value, tile[thread * count + which])
        found.of(i64)[k.block.to(i64) * count + which] = total.value


class Reduction:
    """Runs a kernel over `count` bodies.

    The kernel's first argument is `found`, into which each block reports `findings` integers.
    """

    def __init__(
        self,
        processor: Processor,
        kernel: KernelFunction,
        findings: int,
        count: int,
        arguments: Sequence[float],
        **structure: Any,
    ) -> None:
        blocks = min(1 + count // (4 * _THREADS), _MOST_BLOCKS)
        found, address = processor.mailbox(findings * blocks)
        self._found: NDArray[Any] = found.reshape(blocks, findings)
        self._step = processor.tasks(
            kernel, blocks, _THREADS, 4 * count, (address, *arguments), **structure
        )

    def run(self, processor: Processor, keep: object) -> NDArray[Any]:
        """A row of findings for each block."""
        processor.run([self._step], (self, keep))
        processor.wait()
        return self._found
