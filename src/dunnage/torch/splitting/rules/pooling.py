"""Pooling. A rank's window starts at a multiple of the stride, so the arguments stay the same."""

import math
from typing import Any

from torch import Tensor

from ..calls import Call, Run, named, rule
from .windows import Span, Windows, each

_NAMES = ("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices")


class _Pooling:
    def __init__(self, call: Call, shape: Any) -> None:
        x, count = call["self"], 2 if "2d" in call.operation.__name__ else 3
        kernels, self._pads = each(call["kernel_size"], count), each(call["padding"], count)
        self._strides, self._lengths = each(call["stride"] or kernels, count), x.shape[-count:]
        dilations, self._rounds_up = each(call.get("dilation", 1), count), call["ceil_mode"]
        self._sizes = [d * (k - 1) + 1 for d, k in zip(dilations, kernels, strict=True)]
        self.windows = Windows(
            call, x, shape, count, range(x.ndim - count), self._first_output, self._inputs_for
        )
        self.crop, self.uncrop = self.windows.cropping(
            lambda n, span: span[0] // self._strides[n], self._output_length
        )

    def _first_output(self, n: int, index: int) -> int:
        return -(-(index + self._pads[n] - (self._sizes[n] - 1) // 2) // self._strides[n])

    def _inputs_for(self, n: int, outputs: Span) -> Span:
        stride, pad, size, length = (
            self._strides[n],
            self._pads[n],
            self._sizes[n],
            self._lengths[n],
        )
        stop = min(length, max(size, (outputs[1] - 1) * stride - pad + size))
        # Some kernels refuse an input that is shorter than they are.
        return max(0, min(outputs[0] * stride - pad, stop - size)) // stride * stride, stop

    def _output_length(self, n: int, length: int) -> int:
        stride, pad = self._strides[n], self._pads[n]
        count: int = (
            length + 2 * pad - self._sizes[n] + (stride - 1) * self._rounds_up
        ) // stride + 1
        return count - bool(self._rounds_up and (count - 1) * stride >= length + pad)

    def renumbered(self, places: Tensor, *, to_window: bool) -> Tensor:
        """Convert the flat indices of maxima between the whole tensor and this rank's window."""
        starts = [self.windows.own.get(n, (0, (0, 0)))[1][0] for n in range(len(self._lengths))]
        shapes = self.windows.window.local_shape[-len(starts) :], self._lengths
        old, new = shapes[:: -1 if to_window else 1]
        first = sum(start * math.prod(self._lengths[n + 1 :]) for n, start in enumerate(starts))
        places = places - first if to_window and first else places
        for n in reversed(range(1, len(starts))):
            if old[n] != new[n]:
                # A full row along this dimension has another length in the other numbering.
                inner = math.prod(new[n + 1 :])
                places = places + places // (old[n] * inner) * ((new[n] - old[n]) * inner)
        return places + first if first and not to_window else places


@rule(*named(*(f"{name}.default" for name in _NAMES)))
def pool(call: Call) -> Run:
    pooling, operation = _Pooling(call, call.results[0].shape), call.operation
    windows, take = pooling.windows, pooling.windows.taker()
    makers = [call.maker(n, windows.outputs) for n in range(len(call.results))]
    layouts = [each.cut(windows.outputs, call.mesh) for each in call.results]

    def run(x: Tensor, *args: Any) -> Any:
        window = take(x)
        if windows.idle:
            results = [layout.new_block() for layout in layouts]
        elif len(makers) == 1:
            results = [pooling.crop(operation(window, *args))]
        else:
            values, places = map(pooling.crop, operation(window, *args))
            results = [values, pooling.renumbered(places, to_window=False)]
        made = tuple(make(own) for make, own in zip(makers, results, strict=True))
        return made if len(made) > 1 else made[0]

    return run


@rule(*named(*(f"{name}_backward.default" for name in _NAMES)))
def pool_backward(call: Call) -> Run:
    pooling, operation = _Pooling(call, call["grad_output"].shape), call.operation
    windows, fold = pooling.windows, pooling.windows.folder()
    take = call.taker(call["grad_output"], windows.outputs)
    take_places = call.get("indices") and call.taker(call["indices"], windows.outputs)

    def run(gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
        # It needs only the input's shape.
        block, window = take(gradient), windows.window.new_block()
        if take_places:
            places = take_places(args[-1])
            args = (
                *args[:-1],
                places
                if windows.idle
                else pooling.uncrop(pooling.renumbered(places, to_window=True)),
            )
        return fold(window if windows.idle else operation(pooling.uncrop(block), window, *args))

    return run
