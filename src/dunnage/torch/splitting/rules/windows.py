"""For convolutions, pooling and resampling: the input that each rank needs for its own outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import Call
from ..cuts import Cut, Cuts, Ints, NoRuleError, own_spans, simple_cuts
from ..exchanges import Local, mover
from ..layouts import TensorLayout

Span = tuple[int, int]


def each(values: Any, count: int) -> list[int]:
    """A setting as a list, with one value for each of `count` spatial dimensions."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed


class Windows:
    """The last `count` dimensions of `x` are spatial, and those that are `free` may be cut too.

    For spatial dimension n, edge(n, i) is the first output of a block that starts at input i, and
    needed(n, outputs) gives the inputs for some outputs.
    """

    def __init__(
        self,
        call: Call,
        x: TensorLayout,
        shape: Ints,
        count: int,
        free: Sequence[int],
        edge: Callable[[int, int], int],
        needed: Callable[[int, Span], Span],
    ) -> None:
        if not x.cuts or 0 in shape:
            raise NoRuleError
        self._call, self._x, self.first = call, x, x.ndim - count
        self.inputs = simple_cuts(
            x.shape, x.cuts, [*free, *range(self.first, x.ndim)], call.mesh.size
        )
        outputs, wanted = [], []
        for cut in self.inputs:
            dim, own = cut.dim, cut
            if dim >= self.first:
                n, length = dim - self.first, shape[dim]
                own = Cut.at(
                    dim,
                    [
                        i and (length if i == cut.period else min(max(edge(n, i), 0), length))
                        for i in cut.edges
                    ],
                )
                cut = cut._replace(
                    spans=tuple(
                        needed(n, span) if span[0] < span[1] else (0, 0) for span in own.spans
                    )
                )
            outputs.append(own)
            wanted.append(cut)
        self.outputs: Cuts = tuple(outputs)
        self.wanted: Cuts = tuple(wanted)
        spans = zip(
            self.outputs,
            *(own_spans(c, call.mesh.rank) for c in (self.outputs, self.wanted)),
            strict=True,
        )
        # By spatial dimension that is cut: this rank's outputs, and its inputs.
        self.own = {
            c.dim - self.first: (out, into) for c, out, into in spans if c.dim >= self.first
        }
        self.window = x.dense(self.wanted)
        self.idle = 0 in self.window.local_shape
        self._beyond = any(a < 0 or b > cut.period for cut in wanted for a, b in cut.spans)

    def taker(self) -> Local:
        """A function from the input to this rank's window, which has zeros beyond the tensor."""
        return self._call.taker(self._x, self.wanted, 0 if self._beyond else None)

    def folder(self) -> Local:
        """A function from the gradient of this rank's window to that of the input."""
        x, make = self._x, self._call.maker(0, self._x.cuts)
        if self.wanted == x.cuts:
            return make
        fill, order = 0 if self._beyond else None, self._call.results[0].order
        fold = mover(self._call.mesh, x.shape, order, x.cuts, self.wanted, fill, back=True)
        return lambda gradient: make(fold(gradient))

    def cropping(
        self, start: Callable[[int, Span], int], length: Callable[[int, int], int]
    ) -> tuple[Local, Local]:
        """A function that drops the outputs that this rank does not want, and its transpose.

        A window's first output is start(n, inputs), and it has length(n, number of inputs).
        """
        pads = [0] * (2 * (self._x.ndim - self.first))
        for n, (outputs, inputs) in () if self.idle else self.own.items():
            low = outputs[0] - start(n, inputs)
            pads[-2 * n - 2], pads[-2 * n - 1] = (
                low,
                length(n, inputs[1] - inputs[0]) - low - outputs[1] + outputs[0],
            )
        assert min(pads) >= 0

        def crop(y: Tensor) -> Tensor:
            for n in self.own:
                dim, low, high = self.first + n, pads[-2 * n - 2], pads[-2 * n - 1]
                y = y.narrow(dim, low, y.shape[dim] - low - high)
            return y

        if not any(pads):
            return (lambda y: y), (lambda y: y)
        return lambda y: crop(y).clone(), lambda y: torch.nn.functional.pad(y, pads)
