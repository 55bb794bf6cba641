"""Interpolation and adaptive pooling, which are linear along each dimension by itself.

Along a dimension that is cut, each output is a weighted sum of a few inputs. The weights are read
off the operation itself, by giving it combs of ones, so every mode keeps PyTorch's own rounding.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ...internals import is_being_traced, without_modes
from ..calls import Call, Run, aten, named, rule
from ..cuts import Cut, NoRuleError, simple_cuts
from ..layouts import TensorLayout
from .reductions import wide
from .windows import Span, Windows

_NAMES = [
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool3d",
]


class _Resampling:
    def __init__(self, call: Call, x: TensorLayout, shape: Any) -> None:
        name = call.operation.overloadpacket.__name__.removesuffix("_backward")
        self._operation, self._call, self._x = getattr(aten, name).default, call, x
        self._count = count = int(name.partition("d_aa")[0].removesuffix("d")[-1])
        if not x.dtype.is_floating_point and "nearest" not in name:
            raise NoRuleError
        self._shape, self._taps = tuple(shape[-count:]), dict[int, tuple[Tensor, Tensor]]()
        self._corners = [call["align_corners"]] if "align_corners" in call.names else []
        self._scales = [call[each] for each in call.names if each.startswith("scales")]
        lengths = x.shape[-count:]
        edge = lambda n, index: (index * self._shape[n] + lengths[n] // 2) // lengths[n]  # noqa: E731
        self._own: dict[int, Any] = {}
        self._tap_tensors: dict[int, Any] = {}
        with without_modes():
            self.windows = Windows(
                call, x, shape, count, range(x.ndim - count), edge, self._inputs_for
            )
            self._choose("nearest" in name)

    def _forward(self, x: Tensor, sizes: list[int], *options: Any) -> Tensor:
        if "_aa" in self._operation.__name__ and x.shape[-1] == sizes[-1] == 1:
            # PyTorch's host kernel is wrong for one column.
            return self._operation(x.repeat(1, 1, 1, 2), [sizes[0], 2], *options)[..., :1]
        return self._operation(x, sizes, *options)

    def _choose(self, nearest: bool) -> None:
        # The operation itself handles the uncut dimensions, and those where it only repeats values.
        self.sizes, self.scales = list(self._shape), list(self._scales)
        for n, ((first, stop), (start, end)) in (
            () if self.windows.idle else self.windows.own.items()
        ):
            places, weights = (each[:, first:stop] for each in self._taps[n])
            times = (stop - first) // (end - start)
            repeated = [[start + at // max(times, 1) for at in range((end - start) * times)]]
            repeats = nearest and places.tolist() == repeated and times in (1, 2, 4, 8)
            self.sizes[n], self.scales[n : n + 1] = (
                (end - start) * (times if repeats else 1),
                [None] * bool(self._scales),
            )
            if not repeats:
                self._own[n] = (
                    (places - start).clamp(0, end - start - 1).tolist(),
                    weights.tolist(),
                    end - start,
                )

    def _inputs_for(self, n: int, outputs: Span) -> Span:
        if n not in self._taps:
            self._taps[n] = self._probed(n)
        places = self._taps[n][0][:, outputs[0] : outputs[1]]
        return int(places.min()), int(places.max()) + 1

    def _probed(self, n: int) -> tuple[Tensor, Tensor]:
        """For each output along a dimension, its inputs and their weights, a row for each tap."""
        x, count = self._x, self._count
        length, wanted = x.shape[n - count], self._shape[n]
        ratio = max(length / wanted, 1 / (self._scales[n] or math.inf) if self._scales else 0)
        wide_window = "_aa" in self._operation.__name__ or "adaptive" in self._operation.__name__
        teeth = min(length, 4 * math.ceil(ratio if wide_window else 1) + 2)
        points = torch.arange(length, device=x.device)
        combs = points % teeth == torch.arange(teeth, device=x.device)[:, None]
        probes = torch.stack([combs, combs * (points // teeth)]).to(wide(x.dtype))
        sizes = [wanted if dim == n else 1 for dim in range(count)]
        probes = probes.view(2, teeth, *(length if dim == n else 1 for dim in range(count)))
        given = [scale if dim == n else None for dim, scale in enumerate(self._scales)]
        weights, weighted = (
            self._forward(probes, sizes, *self._corners, *given).reshape(2, teeth, wanted).cpu()
        )
        places = (weighted / weights).nan_to_num().round().long() * teeth + torch.arange(teeth)[
            :, None
        ]
        # Taps with a weight come first. A tap without one reuses the first tap's input.
        order = (
            (weights == 0)
            .to(torch.uint8)
            .argsort(dim=0, stable=True)[: int((weights != 0).sum(0).max())]
        )
        places, weights = places.gather(0, order), weights.gather(0, order)
        return torch.where(weights != 0, places, places[:1]), weights

    def _tensors(self, n: int, x: Tensor) -> tuple[Tensor, Any]:
        """The taps' indices and weights as tensors. They are cached, except while tracing."""
        if n in self._tap_tensors and not is_being_traced(x):
            return self._tap_tensors[n]  # type: ignore[no-any-return]
        places, weights, _ = self._own[n]
        copies = all(weight == 1 for row in weights for weight in row)
        scales = None if copies else torch.tensor(weights, dtype=wide(x.dtype), device=x.device)
        made = (
            torch.tensor(places, device=x.device),
            None if scales is None else scales.view(len(weights), -1, *[1] * (self._count - n - 1)),
        )
        return made if is_being_traced(x) else self._tap_tensors.setdefault(n, made)

    def forward(self, x: Tensor) -> Tensor:
        if list(x.shape[-self._count :]) != self.sizes or any(self.scales) or not self._own:
            x = self._forward(x, self.sizes, *self._corners, *self.scales)
        for n in self._own:
            (places, weights), dim = self._tensors(n, x), n - self._count
            total = x.index_select(dim, places[0])
            if weights is not None:
                total = total * weights[0]
                for own, weight in zip(places[1:], weights[1:], strict=True):
                    total.addcmul_(x.index_select(dim, own), weight)
            x = total
        return x

    def backward(self, gradient: Tensor) -> Tensor:
        dtype, window = gradient.dtype, self.windows.window
        for n, (_, _, length) in self._own.items():
            (places, weights), dim = self._tensors(n, gradient), n - self._count
            shape = list(gradient.shape)
            shape[dim] = length
            total = gradient.new_zeros(shape, dtype=wide(dtype))
            for tap, own in enumerate(places):
                total.index_add_(
                    dim,
                    own,
                    gradient.to(total.dtype) if weights is None else gradient * weights[tap],
                )
            gradient = total
        gradient, operation = gradient.to(dtype), self._call.operation
        if "adaptive" in operation.__name__:
            return operation(gradient, window.new_block())
        return operation(gradient, self.sizes, window.local_shape, *self._corners, *self.scales)


@rule(*named(*(f"{name}.default" for name in _NAMES)))
def resample(call: Call) -> Run:
    resampling = _Resampling(call, call["self"], call.results[0].shape)
    windows, take = resampling.windows, resampling.windows.taker()
    make, layout = call.maker(0, windows.outputs), call.results[0].cut(windows.outputs, call.mesh)

    def run(x: Tensor, *args: Any) -> Tensor:
        window = take(x)
        return make(layout.new_block() if windows.idle else resampling.forward(window))

    return run


@rule(*named(*(f"{name}_backward.default" for name in _NAMES)))
def resample_backward(call: Call) -> Run:
    gradient, (whole,) = call["grad_output"], call.results
    x = call.get("self")
    if x is None or not x.cuts:
        if not gradient.cuts:
            raise NoRuleError
        # The input's own cuts are not known. They were most likely in proportion.
        old = simple_cuts(gradient.shape, gradient.cuts, range(gradient.ndim), call.mesh.size)
        scaled = (
            Cut.at(c.dim, [(e * whole.shape[c.dim] + c.period // 2) // c.period for e in c.edges])
            for c in old
        )
        x = whole.cut(tuple(scaled), call.mesh)
    resampling = _Resampling(call, x, gradient.shape)
    windows, fold = resampling.windows, resampling.windows.folder()
    take = call.taker(gradient, windows.outputs)

    def run(gradient: Tensor, *args: Any) -> Tensor:
        block = take(gradient)
        return fold(windows.window.new_block() if windows.idle else resampling.backward(block))

    return run
