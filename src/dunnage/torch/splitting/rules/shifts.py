"""Joining, padding, rolling and flipping, and the gradients of slices."""

from typing import Any

import torch
from torch import Tensor

from ..calls import Call, Run, aten, composed, named, rule
from ..cuts import Cut, NoRuleError, cut_alike, simple_cuts
from ..exchanges import mover
from ..meshes import WRAP
from ..tensors import wrap
from .labels import but, is_cut, labelled

_MIRRORS = {"reflection": "reflect", "replication": "edge"}


@rule(aten.cat.default)
def cat(call: Call) -> Run:
    (whole,), parts = call.results, call["tensors"]
    dim, lead = call["dim"] % whole.ndim, max((x for x in parts if x.cuts), key=lambda x: x.size)
    if not all(x.size for x in parts):
        return lambda tensors, dim=0: torch.cat(
            [x.to(whole.dtype) for x in tensors if x.numel()], dim
        )
    if all(cut.dim != dim for cut in lead.cuts):
        labels = but(whole.ndim, dim)
        return labelled(call, {"tensors": [labels] * len(parts)}, [labels])
    number = parts.index(lead)

    def run(tensors: list[Tensor], dim: int = 0) -> Tensor:
        result, start = (
            tensors[number].new_empty_strided(whole.shape, whole.strides, dtype=whole.dtype),
            0,
        )
        for x in tensors:
            result.narrow(dim, start, x.shape[dim]).copy_(x)
            start += x.shape[dim]
        return result

    return run


@composed(aten.stack.default)
def stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule(aten.slice_backward.default)
def slice_backward(call: Call) -> Run:
    gradient, (whole,), dim = call["grad_output"], call.results, call["dim"]
    if not is_cut(gradient, dim):
        labels = but(whole.ndim, dim)
        shape = whole.cut(gradient.cuts, call.mesh).local_shape
        return labelled(
            call,
            {"grad_output": labels},
            [labels],
            lambda x, _, *rest: call.operation(x, shape, *rest),
        )
    layout = whole.cut(cut_alike(whole.shape, gradient.cuts), call.mesh)

    def run(x: Tensor, shape: Any, *where: Any) -> Tensor:
        result = wrap(layout.new_block().zero_(), layout)
        aten.slice(result, *where).copy_(x)
        return result

    return run


@composed(aten.select_backward.default)
def select_backward(gradient: Tensor, shape: Any, dim: int, index: int) -> Tensor:
    index %= shape[dim]
    return aten.slice_backward(gradient.unsqueeze(dim), shape, dim, index, index + 1, 1)


def _scattering(view: Any) -> Any:
    def run(x: Tensor, values: Tensor, *where: Any) -> Tensor:
        result = x.clone()
        view(result, *where).copy_(values)
        return result

    return run


composed(aten.slice_scatter.default)(_scattering(aten.slice))
composed(aten.select_scatter.default)(_scattering(aten.select))


def _windows(call: Call, x: Any, shape: Any, widths: dict[int, tuple[int, int]]) -> Any:
    """The cuts of a padded tensor, and what each rank wants for its block of that."""
    cuts = simple_cuts(x.shape, x.cuts, range(x.ndim), call.mesh.size)
    padded, wanted = [], []
    for cut in cuts:
        low, length = widths.get(cut.dim, (0, 0))[0], shape[cut.dim]
        inner = (
            length if edge == cut.period else min(max(edge + low, 0), length) * bool(edge)
            for edge in cut.edges
        )
        padded.append(own := Cut.at(cut.dim, list(inner)))
        wanted.append(cut._replace(spans=tuple((a - low, b - low) for a, b in own.spans)))
    return tuple(padded), tuple(wanted)


_PADS = [f"{kind}_pad{n}d" for kind in _MIRRORS for n in (1, 2, 3)]


def _pad_settings(call: Call) -> tuple[Any, dict[int, tuple[int, int]], Any]:
    x, pads = call["self"], call.get("pad") or call.get("padding") or ()
    widths = {x.ndim - 1 - n: (pads[2 * n], pads[2 * n + 1]) for n in range(len(pads) // 2)}
    fill = _MIRRORS.get(call.operation.__name__.partition("_")[0])
    mirrors_a_crop = fill and any(min(pair) < 0 for pair in widths.values())
    if not (x.cuts and call.results[0].size) or mirrors_a_crop:
        raise NoRuleError
    return x, widths, fill or call["value"]


def _local_pads(widths: dict[int, tuple[int, int]], cuts: Any) -> list[int]:
    """The padding that is left to do, since the exchange pads the dimensions that are cut."""
    done = [cut.dim for cut in cuts]
    return [0 if dim in done else width for dim, pair in widths.items() for width in pair]


@rule(*named("constant_pad_nd.default", *(f"{name}.default" for name in _PADS)))
def pad(call: Call) -> Run:
    x, widths, fill = _pad_settings(call)
    cuts, wanted = _windows(call, x, call.results[0].shape, widths)
    if not isinstance(fill, str):
        fill = (
            fill
            if x.dtype.is_floating_point or x.dtype.is_complex
            else bool(fill)
            if x.dtype == torch.bool
            else int(fill)
        )
    take, make = call.taker(x, wanted, None if wanted == x.cuts else fill), call.maker(0, cuts)
    layout, pads, operation = (
        call.results[0].cut(cuts, call.mesh),
        _local_pads(widths, cuts),
        call.operation,
    )
    is_new = wanted != x.cuts and not any(pads)

    def run(x: Tensor, _: Any, *value: Any) -> Tensor:
        block = take(x)
        if not block.numel():
            return make(layout.new_block())
        return make(block if is_new else operation(block, pads, *value))

    return run


@rule(*named(*(f"{name}_backward.default" for name in _PADS)))
def pad_backward(call: Call) -> Run:
    x, widths, fill = _pad_settings(call)
    cuts, wanted = _windows(call, x, call["grad_output"].shape, widths)
    take, make, pads = (
        call.taker(call["grad_output"], cuts),
        call.maker(0, x.cuts),
        _local_pads(widths, cuts),
    )
    fold = mover(call.mesh, x.shape, call.results[0].order, x.cuts, wanted, fill, back=True)
    window, operation = x.dense(wanted), call.operation

    def run(gradient: Tensor, x: Tensor, _: Any) -> Tensor:
        block = take(gradient)
        if any(pads):
            block = (
                operation(block, window.new_block(), pads) if block.numel() else window.new_block()
            )
        return make(fold(block))

    return run


@rule(aten.roll.default)
def roll(call: Call) -> Run:
    x = call["self"]
    if not call["dims"]:
        return lambda x, shifts, dims=(): x.flatten().roll(shifts, 0).view(x.shape)
    shifts = dict.fromkeys(range(call.results[0].ndim), 0)
    for shift, dim in zip(call["shifts"], call["dims"], strict=True):
        length = x.shape[dim]
        shifts[dim % x.ndim] = (shifts[dim % x.ndim] + shift + length // 2) % length - length // 2
    cuts = simple_cuts(x.shape, x.cuts, range(x.ndim), call.mesh.size)
    wanted = tuple(
        c._replace(spans=tuple((a - by, b - by) for a, b in c.spans))
        for c in cuts
        for by in [shifts.pop(c.dim)]
    )
    take, make = call.taker(x, wanted, None if wanted == x.cuts else WRAP), call.maker(0, cuts)
    rest = {dim: by for dim, by in shifts.items() if by}
    if not rest and wanted != x.cuts:
        return lambda x, *_: make(take(x))
    return lambda x, *_: make(take(x).roll([*rest.values()] or 0, [*rest] or 0))


@rule(aten.flip.default)
def flip(call: Call) -> Run:
    x = call["self"]
    cuts, dims = (
        simple_cuts(x.shape, x.cuts, range(x.ndim), call.mesh.size),
        [d % x.ndim for d in call["dims"]],
    )
    wanted = tuple(
        c._replace(spans=tuple((c.period - b, c.period - a) for a, b in c.spans))
        if c.dim in dims
        else c
        for c in cuts
    )
    take, make = call.taker(x, wanted), call.maker(0, cuts)
    return lambda x, dims: make(take(x).flip(dims))


@rule(aten.repeat.default)
def repeat(call: Call) -> Run:
    x, counts = call["self"], call["repeats"]
    extra = len(counts) - x.ndim
    # The cuts keep their periods, so each rank only repeats its own block.
    make = call.maker(0, tuple(cut._replace(dim=cut.dim + extra) for cut in x.cuts))
    if not call.results[0].size:
        raise NoRuleError
    return lambda x, counts: make(x._block.repeat(counts))
