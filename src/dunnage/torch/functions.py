"""The public functions. torch.compile traces them, down to the registered operations."""

from __future__ import annotations

import operator as builtin
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import assume_constant_result, is_dynamo_compiling

from ..routes import (
    Boundary,
    Communicator,
    Field,
    Halo,
    Operator,
    Route,
    check_unwrapped,
    field_parts,
    handle_of,
    levels_of,
    read_settings,
    settings_text,
)
from .operations import CHANNELS_LAST, OPERATIONS, call


def pad(halo: Halo, x: Tensor | Field[Tensor], boundary: Boundary = 0, axis: int = 0) -> Tensor:
    """A new tensor that has `x` in its owned cells, and its ghosts filled. Collective.

    Args:
        halo: from `Halo.split`, `grid` or `from_ids`.
        x: this rank's owned cells, on the host or a GPU, or a Field of them.
        boundary: the rules beyond non-periodic edges, as for `Halo.pad`.
        axis: where the mesh axes start. The other axes are components.

    Raises:
        TypeError, ValueError: if `x` or a rule does not suit the halo, or that has been closed.

    >>> import dunnage as dn, torch
    >>> x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    >>> pad(dn.Halo.split(3, 1), x, "edge").sum().backward()
    >>> x.grad.tolist()
    [2.0, 1.0, 2.0]
    """
    return _apply("pad", halo, x, boundary, axis)


def fold(
    halo: Halo, padded: Tensor | Field[Tensor], boundary: Boundary = 0, axis: int = 0
) -> Tensor:
    """A new tensor of the owned cells, with each ghost added to where it came from. Collective.

    This is the transpose of `pad`, and has its arguments and errors.

    >>> import dunnage as dn, torch
    >>> fold(dn.Halo.split(3, 1, periodic=True), torch.tensor([10, 1, 2, 3, 20])).tolist()
    [21, 2, 13]
    """
    return _apply("fold", halo, padded, boundary, axis)


def forward(route: Route, x: Tensor | Field[Tensor], axis: int = 0) -> Tensor:
    """A new tensor of the route's target, with the values that the sources hold. Collective.

    Args:
        route: from any of Route's constructors, or from a Domain.
        x: this rank's source, on the host or a GPU, or a Field of it.
        axis: where the route's axes start. The other axes are components.

    Raises:
        TypeError, ValueError: if `x` does not suit the route, or that has been closed.

    >>> import dunnage as dn, torch
    >>> forward(dn.Route.from_ids([7, 8, 9], [9, 7, 9]), torch.tensor([1, 2, 3])).tolist()
    [3, 1, 3]
    """
    return _apply("forward", route, x, None, axis)


def reverse(route: Route, y: Tensor | Field[Tensor], axis: int = 0) -> Tensor:
    """A new tensor of the route's source, with the sums of what its targets hold. Collective.

    This is the transpose of `forward`, and has its arguments and errors.

    >>> import dunnage as dn, torch
    >>> reverse(dn.Route.from_ids([7, 8, 9], [9, 7, 9]), torch.tensor([1, 2, 3])).tolist()
    [2, 0, 4]
    """
    return _apply("reverse", route, y, None, axis)


def allreduce(comm: Communicator, x: Tensor) -> Tensor:
    """The sum of all ranks' `x`, with the same bits on each. Collective.

    Args:
        comm: from `dunnage.world()` or `dunnage.Communicator`.
        x: of one shape and type on all ranks, on the host or a GPU.

    Raises:
        TypeError, ValueError: for another `comm`, or one that has been closed. If the ranks'
            shapes or types differ, all raise, and need a new communicator.
        OverflowError: if a sum of integers does not fit their type.

    >>> import dunnage as dn, torch
    >>> allreduce(dn.world(), torch.tensor([1.0, 2.0])).tolist()
    [1.0, 2.0]
    """
    levels = levels_of(comm)
    if not isinstance(x, Tensor):
        raise TypeError(f"dunnage.torch.allreduce takes a tensor, not a {type(x).__name__}")
    total = _total(levels, x)
    if levels and not (x.is_floating_point() or x.is_complex()):
        return _unwrapped(total, _total(levels, x.float()))
    return total


@torch.library.custom_op("dunnage::unwrapped", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _unwrapped(total: Tensor, rough: Tensor) -> Tensor:
    """Return a sum of integers, after checking against the sum in floats for overflow."""
    if not (total.is_cuda and torch.cuda.is_current_stream_capturing()):
        check_unwrapped(total.numpy(force=True), rough.numpy(force=True))
    return total.clone()


_unwrapped.register_fake(lambda total, rough: torch.empty_like(total))
_unwrapped.register_vmap(lambda info, axes, total, rough: (_unwrapped(total, rough), axes[0]))


def _total(levels: list[Halo], x: Tensor) -> Tensor:
    point = x[None] if levels else x[None].clone()
    for level in levels:
        point = fold(level, point)
    for level in levels[::-1]:
        point = pad(level, point)
    return point[0]


def _apply(name: str, owner: object, x: Any, boundary: Boundary, axis: int) -> Tensor:
    handle = handle_of(owner, name)
    x, axis, parts = field_parts(x, boundary, axis)
    if is_dynamo_compiling():
        rest = _arguments(name, handle.operator, x, axis, constant(parts))
        return OPERATIONS[name](x, handle.tensor, *rest)
    handle.operator.runner.check_open()
    try:
        rest = _arguments(name, handle.operator, x, axis, parts)
    except (TypeError, ValueError) as error:
        handle.operator.runner.refuse(error)
        raise
    return call(name, x, handle.tensor, rest)


def _arguments(name: str, operator: Operator, x: Any, axis: int, parts: Any) -> tuple[Any, ...]:
    if not isinstance(x, Tensor):
        raise TypeError(f"dunnage.torch.{name} takes a tensor, not a {type(x).__name__}")
    ndim, axis, (have, want) = x.dim(), builtin.index(axis), operator.shapes
    settings, stagger = _settings(parts[0], parts[1], parts[2], len(have))
    if not 0 <= (start := axis + ndim if axis < 0 else axis) <= ndim - len(have):
        raise ValueError(
            f"a tensor of {ndim} axes has no {len(have)} mesh axes from axis {axis} on"
        )
    if stagger:
        have, want = operator.shape(False, stagger), operator.shape(True, stagger)
    if name in ("fold", "reverse"):
        have, want = want, have
    last = (
        ndim in CHANNELS_LAST
        and not x.is_contiguous()
        and x.is_contiguous(memory_format=CHANNELS_LAST[ndim])
    )
    return have, want, start, settings, last


@assume_constant_result
def _settings(
    boundary: Boundary, stagger: Any, wire: Any, axes: int
) -> tuple[str, tuple[int, ...]]:
    text = settings_text(boundary, stagger, wire, axes)
    return text, read_settings(text).stagger


def constant(value: Any) -> Any:
    """Make torch.compile specialise on numbers. They go into text, so they cannot be symbolic."""
    if isinstance(value, (list, tuple)):
        return tuple([constant(each) for each in value])
    if isinstance(value, (np.ndarray, np.generic, Tensor)):
        raise TypeError("under torch.compile, give Python's own numbers here, as float(x) does")
    if isinstance(value, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value
