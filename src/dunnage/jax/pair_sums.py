"""Sums over pairs as a primitive on one matrix of bodies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..memory import open_gpu
from ..pairs import (
    GRADIENT,
    ONCE,
    TANGENT,
    VALUE,
    NearFunction,
    PairFunction,
    matrix_of,
    number_of,
    recipe_for,
    sets_of,
    solve,
    taken_apart,
)
from ..routes import dense_view
from .custom_calls import custom_call
from .eager import run_now


class PairCall(NamedTuple):
    problem: str
    mode: int
    targets: int
    width: int

    def __repr__(self) -> str:
        return ("value", "tangent", "gradient")[self.mode]


def pairwise(kernel: PairFunction | NearFunction) -> Callable[..., Any]:
    """A pair kernel as a function of JAX's arrays, which can be differentiated once.

    The function takes the targets and any `sources`, or for a kernel from `within` the bodies and
    any `ghosts`, as mappings of arrays; and the constants, as keywords. Those that are
    JAX's arrays, of shape () or (c,), get gradients too. It has no `stream` and no `out`.

    Args:
        kernel: from `dunnage.nbody.pairwise`, or from its `within`.

    Raises:
        TypeError: if `kernel` is anything else.

    >>> import dunnage as dn, jax
    >>> energy = pairwise(dn.nbody.pairwise(lambda a, b, k: k * (a.x - b.x) ** 2 / 4))
    >>> jax.grad(lambda x: energy({"x": x}, k=2).sum())(jax.numpy.array([0.0, 3.0])).tolist()
    [-6.0, 6.0]
    """
    number_of(kernel)

    def sums(targets: Any, others: Any = None, /, **constants: Any) -> Any:
        given, constants = sets_of(kernel, targets, others, constants)
        sets = [{key: _array(key, value) for key, value in each.items()} for each in given]
        variables = {key: value for key, value in constants.items() if isinstance(value, jax.Array)}
        recipe = recipe_for(
            number_of(kernel),
            [[(key, a.shape[1:], a.dtype) for key, a in each.items()] for each in sets],
            [(key, a.shape, a.dtype) for key, a in variables.items()],
            [(key, value) for key, value in constants.items() if key not in variables],
            single=not jax.config.jax_enable_x64,
        )
        dtype = recipe.dtype

        def columns(value: Any, shape: tuple[int, int]) -> jax.Array:
            return jnp.broadcast_to(jnp.asarray(0 if value is None else value).astype(dtype), shape)

        x, count = matrix_of(recipe, sets, variables, columns, jnp.concatenate)
        return taken_apart(recipe, _bind(PairCall(recipe.problem, VALUE, count, recipe.width), x))

    return sums


def _array(name: str, value: Any) -> jax.Array:
    array = jnp.asarray(value)
    # Without jax_enable_x64, JAX drops the upper half of NumPy's integers.
    narrowed = isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size
    if narrowed and not np.array_equal(value.astype(array.dtype), value):
        raise OverflowError(f"the field {name!r} does not fit {array.dtype}; set jax_enable_x64")
    return array


_primitive = Primitive("dunnage_pair_sums")


def _bind(call: PairCall, *arrays: Any) -> jax.Array:
    return _primitive.bind(*arrays, call=call)


def _eagerly(*arrays: jax.Array, call: PairCall) -> jax.Array:
    shape = _shaped(jax.typeof(arrays[0]), call=call).shape
    return run_now(arrays, shape, partial(solve, call.problem, call.mode, call.targets))


def _shaped(x: Any, *other: Any, call: PairCall) -> Any:
    shape = x.shape if call.mode == GRADIENT else (call.targets, call.width)
    return x.update(shape=shape, weak_type=False)


def _jvp(arrays: Any, tangents: Any, *, call: PairCall) -> tuple[jax.Array, jax.Array]:
    if call.mode != VALUE:
        raise TypeError(ONCE)
    tangent = _bind(call._replace(mode=TANGENT), *arrays, ad.instantiate_zeros(*tangents))
    return _bind(call, *arrays), tangent


def _transposed(cotangent: Any, x: Any, other: Any, *, call: PairCall) -> list[Any]:
    mode = GRADIENT if call.mode == TANGENT else TANGENT
    return [None, _bind(call._replace(mode=mode), x, ad.instantiate_zeros(cotangent))]


def _batched(arrays: Any, axes: Any, *, call: PairCall) -> tuple[jax.Array, int]:
    pairs = list(zip(arrays, axes, strict=True))

    def member(own: Any) -> jax.Array:
        return _bind(call, *(a if b is None else b for a, b in zip(arrays, own, strict=True)))

    return jax.lax.map(
        member, [None if at is None else jnp.moveaxis(a, at, 0) for a, at in pairs]
    ), 0


def _run(
    call: PairCall, avals: Any, addresses: list[int], stream: int | None, ordinal: int
) -> None:
    gpu = None if stream is None else open_gpu(ordinal)
    views = [dense_view(at, a.shape, a.dtype, gpu) for at, a in zip(addresses, avals, strict=True)]
    solve(call.problem, call.mode, call.targets, views, stream)


def _lowered(context: Any, *operands: Any, call: PairCall) -> Any:
    run = partial(_run, call, [*context.avals_in, *context.avals_out])
    return custom_call(context, run, operands)[0]


_primitive.def_impl(_eagerly)
_primitive.def_abstract_eval(_shaped)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transposed
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, _lowered)
