"""Convolutions, with the library's own kernels. The backward pass exchanges the edges again."""

from typing import Any

import torch
from torch import Tensor

from ..calls import Call, Run, aten, rule
from ..cuts import Cut, NoRuleError, everywhere
from ..exchanges import Local, mover
from .windows import Span, Windows, each

# From this size on, a block is convolved without ghosts, and its edge rows are then corrected. That
# saves a copy but takes more calls, so on a GPU the size is LARGE_ON_GPU times as large.
LARGE_BYTES, LARGE_ON_GPU = 4 << 20, 32


class _Convolution:
    """The geometry of a convolution that runs on a copy of the block with its ghosts."""

    def __init__(self, call: Call, shape: Any) -> None:
        x, weight = call["input"], call["weight"]
        if weight.cuts or (call.get("bias") and call["bias"].cuts) or x.ndim != weight.ndim:
            raise NoRuleError
        count, self.transposed = x.ndim - 2, call["transposed"]
        names = ("stride", "padding", "dilation", "output_padding")
        self.strides, self.pads, self.dilations, self.extras = (each(call[n], count) for n in names)
        self.sizes: list[int] = [
            d * (k - 1) + 1 for d, k in zip(self.dilations, weight.shape[2:], strict=True)
        ]
        self._lengths, self.groups = x.shape[2:], call["groups"]
        ways = (
            (self._first_transposed_output, self._transposed_inputs_for)
            if self.transposed
            else (self._first_output, self._inputs_for)
        )
        self.windows = windows = Windows(call, x, shape, count, [0], *ways)
        self.crop: Local = lambda y: y
        self.uncrop: Local = self.crop
        if self.transposed:
            self.crop, self.uncrop = windows.cropping(
                lambda n, span: span[0] * self.strides[n], self._transposed_length
            )
        self.settings = self.with_padding(() if self.transposed else windows.own)

    def with_padding(self, but: Any = ()) -> tuple[Any, ...]:
        pads = [0 if n in but else pad for n, pad in enumerate(self.pads)]
        return self.strides, pads, self.dilations, self.transposed, self.extras, self.groups

    def _first_output(self, n: int, index: int) -> int:
        """An output belongs to the rank that holds the middle of its window."""
        return -(-(index + self.pads[n] - (self.sizes[n] - 1) // 2) // self.strides[n])

    def _inputs_for(self, n: int, outputs: Span) -> Span:
        stride, pad = self.strides[n], self.pads[n]
        return outputs[0] * stride - pad, (outputs[1] - 1) * stride - pad + self.sizes[n]

    def _first_transposed_output(self, n: int, index: int) -> int:
        return index * self.strides[n]

    def _transposed_length(self, n: int, count: int) -> int:
        return (count - 1) * self.strides[n] - 2 * self.pads[n] + self.sizes[n] + self.extras[n]

    def _transposed_inputs_for(self, n: int, outputs: Span) -> Span:
        """The inputs from which a transposed convolution, padded as usual, gives these outputs."""
        stride, pad, length = self.strides[n], self.pads[n], self._lengths[n]
        first = -(-(outputs[0] + pad - self.sizes[n] + 1) // stride)
        start = min(max(0, min(first, outputs[0] // stride)), length - 1)
        stop = min(length, max(start + 1, (outputs[1] - 1 + pad) // stride + 1))
        while (
            stop < length and start * stride + self._transposed_length(n, stop - start) < outputs[1]
        ):
            stop += 1
        return start, stop


class _Edges:
    """The ghosts' contribution to a convolution of the bare block, cut along one dimension.

    It is the same convolution, applied to the ghosts around a short block of zeros that stands for
    the outermost rows.
    """

    def __init__(self, call: Call, whole: _Convolution, n: int, rows: int) -> None:
        x, ranks, stride = call["input"], call.mesh.size, whole.strides[n]
        self.dim, self.rows, self.outputs = 2 + n, rows, rows // stride
        self._low, self.settings = whole.pads[n], whole.with_padding([n])
        self.sides = [call.mesh.rank > 0, call.mesh.rank < ranks - 1]
        short = Cut.at(self.dim, range(0, 2 * rows * ranks + 1, 2 * rows))
        high = max(0, whole.sizes[n] - whole.pads[n] - stride)
        wanted = short._replace(spans=tuple((a - self._low, b + high) for a, b in short.spans))
        shape = (*x.shape[: self.dim], short.period, *x.shape[self.dim + 1 :])
        self._take, self._fold = (
            mover(call.mesh, shape, x.order, (short,), (wanted,), 0, back=back)
            for back in (False, True)
        )

    @classmethod
    def of(cls, call: Call, whole: _Convolution) -> "_Edges | None":
        x, windows = call["input"], whole.windows
        cuts = [cut for cut in x.cuts if len(cut.spans) > 1]
        least = LARGE_BYTES * (1 if x.device.type == "cpu" else LARGE_ON_GPU)
        large = x.size * x.dtype.itemsize >= least * call.mesh.size
        if (
            whole.transposed
            or len(cuts) != 1
            or cuts[0].dim < 2
            or windows.inputs != x.cuts
            or not large
        ):
            return None
        (cut,), n = cuts, cuts[0].dim - 2
        stride, pad, size = whole.strides[n], whole.pads[n], whole.sizes[n]
        rows, outputs = (
            -(-max(pad, size - pad - stride) // stride) * stride,
            windows.outputs[x.cuts.index(cut)],
        )
        for (a, b), (first, stop) in zip(cut.spans, outputs.spans, strict=True):
            alone = (b - a + 2 * pad - size) // stride + 1
            if (
                a != first * stride
                or alone != stop - first
                or min(b - a, alone * stride) < 2 * rows
            ):
                return None
        return cls(call, whole, n, rows) if rows > 0 else None

    def ends(self, x: Tensor, rows: int) -> list[Tensor]:
        return [x.narrow(self.dim, 0, rows), x.narrow(self.dim, -rows, rows)]

    def ghosts(self, x: Tensor) -> Tensor:
        return self._without_own(self._take(torch.cat(self.ends(x, self.rows), self.dim)))

    def _without_own(self, window: Tensor) -> Tensor:
        window.narrow(self.dim, self._low, 2 * self.rows).zero_()
        return window

    def add(self, target: Tensor, corrections: Tensor, rows: int) -> None:
        for own, more, inner in zip(
            self.ends(target, rows), self.ends(corrections, rows), self.sides, strict=True
        ):
            if inner:
                own += more

    def add_gradient(self, target: Tensor, window: Tensor) -> None:
        self.add(target, self._fold(self._without_own(window)), self.rows)


def _uncut(call: Call, whole: _Convolution) -> bool:
    """Whether each rank's block has all of the spatial dimensions."""
    x = call["input"]
    return whole.windows.inputs == x.cuts and all(
        cut.dim == 0 or len(cut.spans) == 1 for cut in x.cuts
    )


@rule(aten.convolution.default)
def convolution(call: Call) -> Run:
    whole, operation = _Convolution(call, call.results[0].shape), call.operation
    windows, usual = whole.windows, whole.with_padding()
    make, layout = call.maker(0, windows.outputs), call.results[0].cut(windows.outputs, call.mesh)
    if _uncut(call, whole) and not windows.idle:
        return lambda x, weight, bias, *_: make(operation(x._block, weight, bias, *usual))
    if (edges := _Edges.of(call, whole)) is not None:

        def corrected(x: Any, weight: Tensor, bias: Any, *_: Any) -> Tensor:
            ghosts = edges.ghosts(x._block)
            y = operation(x._block, weight, bias, *usual)
            edges.add(y, operation(ghosts, weight, None, *edges.settings), edges.outputs)
            return make(y)

        return corrected
    take = windows.taker()

    def run(x: Tensor, weight: Tensor, bias: Any, *_: Any) -> Tensor:
        window = take(x)
        return make(
            layout.new_block()
            if windows.idle
            else whole.crop(operation(window, weight, bias, *whole.settings))
        )

    return run


@rule(aten.convolution_backward.default)
def convolution_backward(call: Call) -> Run:
    whole, operation, mask = (
        _Convolution(call, call["grad_output"].shape),
        call.operation,
        call["output_mask"],
    )
    windows, usual, sizes = whole.windows, whole.with_padding(), call["bias_sizes"]
    take_gradient, terms = (
        call.taker(call["grad_output"], windows.outputs),
        (everywhere(call.mesh.size),),
    )
    uncut, edges = _uncut(call, whole), _Edges.of(call, whole)
    makers = [call.maker(n, terms) if mask[n] else None for n in (1, 2)]
    fold = mask[0] and (call.maker(0, call["input"].cuts) if uncut or edges else windows.folder())
    take = windows.taker()

    def run(gradient: Tensor, x: Any, weight: Tensor, *_: Any) -> Any:
        block = take_gradient(gradient)
        if edges is not None:
            ghosts, ends = (
                edges.ghosts(x._block),
                torch.cat(edges.ends(block, edges.outputs), edges.dim),
            )
            more = operation(ends, ghosts, weight, None, *edges.settings, [*mask[:2], False])
            results = operation(block, x._block, weight, sizes, *usual, mask)
            if mask[0]:
                edges.add_gradient(results[0], more[0])
            if mask[1]:
                results[1].add_(more[1])
        else:
            # Only the weight's gradient needs the input's values.
            window = x._block if uncut else take(x) if mask[1] else windows.window.new_block()
            if windows.idle:
                results = [
                    window,
                    *(each and each.new_block().zero_() for each in call.results[1:]),
                ]
            elif uncut:
                results = operation(block, window, weight, sizes, *usual, mask)
            else:
                results = operation(
                    whole.uncrop(block), window, weight, sizes, *whole.settings, mask
                )
        return tuple(
            make(own) if make else None for make, own in zip((fold, *makers), results, strict=True)
        )

    return run
