"""The public functions."""

from __future__ import annotations

import operator as builtin
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from ..routes import (
    Boundary,
    Communicator,
    Field,
    Halo,
    Route,
    check_unwrapped,
    field_parts,
    handle_of,
    levels_of,
    settings_text,
)
from .primitive import OperatorCall, bind

T = TypeVar("T")


def pad(halo: Halo, x: ArrayLike | Field[Any], boundary: Boundary = 0, axis: int = 0) -> jax.Array:
    """A new array that has `x` in its owned cells, and its ghosts filled. Collective.

    Args:
        halo: from `Halo.split`, `grid` or `from_ids`.
        x: this rank's owned cells, on the host or a GPU, or a Field of them.
        boundary: the rules beyond non-periodic edges, as for `Halo.pad`.
        axis: where the mesh axes start. The other axes are components.

    Raises:
        TypeError, ValueError: if `x` or a rule does not suit the halo, or that has been closed.

    >>> import dunnage as dn, jax
    >>> halo = dn.Halo.split(3, 1)
    >>> jax.grad(lambda x: pad(halo, x, "edge").sum())(jax.numpy.ones(3)).tolist()
    [2.0, 1.0, 2.0]
    """
    return _apply("pad", halo, x, boundary, axis)


def fold(
    halo: Halo, padded: ArrayLike | Field[Any], boundary: Boundary = 0, axis: int = 0
) -> jax.Array:
    """A new array of the owned cells, with each ghost added to where it came from. Collective.

    This is the transpose of `pad`, and has its arguments and errors.

    >>> import dunnage as dn, jax.numpy as jnp
    >>> fold(dn.Halo.split(3, 1, periodic=True), jnp.array([10, 1, 2, 3, 20])).tolist()
    [21, 2, 13]
    """
    return _apply("fold", halo, padded, boundary, axis)


def forward(route: Route, x: ArrayLike | Field[Any], axis: int = 0) -> jax.Array:
    """A new array of the route's target, with the values that the sources hold. Collective.

    Args:
        route: from any of Route's constructors, or from a Domain.
        x: this rank's source, on the host or a GPU, or a Field of it.
        axis: where the route's axes start. The other axes are components.

    Raises:
        TypeError, ValueError: if `x` does not suit the route, or that has been closed.

    >>> import dunnage as dn, jax.numpy as jnp
    >>> forward(dn.Route.from_ids([7, 8, 9], [9, 7, 9]), jnp.array([1, 2, 3])).tolist()
    [3, 1, 3]
    """
    return _apply("forward", route, x, None, axis)


def reverse(route: Route, y: ArrayLike | Field[Any], axis: int = 0) -> jax.Array:
    """A new array of the route's source, with the sums of what its targets hold. Collective.

    This is the transpose of `forward`, and has its arguments and errors.

    >>> import dunnage as dn, jax.numpy as jnp
    >>> reverse(dn.Route.from_ids([7, 8, 9], [9, 7, 9]), jnp.array([1, 2, 3])).tolist()
    [2, 0, 4]
    """
    return _apply("reverse", route, y, None, axis)


def allreduce(comm: Communicator, x: T) -> T:
    """The sum of all ranks' `x`, with the same bits on each. Collective.

    Args:
        comm: from `dunnage.world()` or `dunnage.Communicator`.
        x: an array, or any pytree of them, which the result is like. Each has one shape and type
            on all ranks, and lies on the host or a GPU.

    Raises:
        TypeError, ValueError: for another `comm`, or one that has been closed. If the ranks'
            shapes or types differ, all raise, and need a new communicator.
        OverflowError: if a sum of integers does not fit their type.

    >>> import dunnage as dn, jax
    >>> allreduce(dn.world(), jax.numpy.array([1.0, 2.0])).tolist()
    [1.0, 2.0]
    """
    levels = levels_of(comm)

    def total(leaf: ArrayLike) -> jax.Array:
        point = jax.numpy.asarray(leaf)[None]
        for level in levels:
            point = fold(level, point)
        for level in levels[::-1]:
            point = pad(level, point)
        return point[0]

    def checked(leaf: ArrayLike) -> jax.Array:
        result = total(leaf)
        if not levels or result.dtype.kind not in "iu":
            return result
        rough = total(jax.numpy.asarray(leaf).astype("float32"))
        if not isinstance(result, jax.core.Tracer):
            check_unwrapped(np.asarray(result), np.asarray(rough))
            return result
        shaped = jax.ShapeDtypeStruct(result.shape, result.dtype)
        return jax.pure_callback(_unwrapped, shaped, result, rough, vmap_method="broadcast_all")

    totals: T = jax.tree.map(checked, x)
    return totals


def _unwrapped(total: Any, rough: Any) -> Any:
    check_unwrapped(np.asarray(total), np.asarray(rough))
    return total


def _apply(name: str, owner: object, x: Any, boundary: Boundary, axis: int) -> jax.Array:
    operator = handle_of(owner, name).operator
    x, axis, (boundary, stagger, wire) = field_parts(x, boundary, axis)
    x, axis = jax.numpy.asarray(x), builtin.index(axis)
    operator.runner.check_open()
    settings = settings_text(boundary, stagger, wire, len(operator.shapes[0]))
    start = axis + x.ndim if -x.ndim <= axis < 0 else axis
    return bind(x, OperatorCall(operator, name in ("fold", "reverse"), start, settings))
