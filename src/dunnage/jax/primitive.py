"""The primitive: its shape, derivatives, batching, order, and lowering to a custom call."""

import array
import re
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..memory import Dtype, View, open_gpu
from ..packing import addresses_of, identify
from ..routes import Operator, OperatorRequest, dense_view, linear_part
from .custom_calls import custom_call, forget_retired
from .eager import run_now
from .internals import EFFECT, Communication, catch_up, check
from .ordering import note_use

# XLA packs several values of these types into one byte.
_PACKED = re.compile("u?int[124]|float[46]_.*")


class OperatorCall(NamedTuple):
    operator: Operator
    transposed: bool
    axis: int
    settings: str

    def __repr__(self) -> str:
        noun = self.operator.runner.noun
        names = ("pad", "fold") if noun == "halo" else ("forward", "reverse")
        return f"{names[self.transposed]}(axis={self.axis})"


_primitive = Primitive("dunnage")


def bind(x: jax.Array, call: OperatorCall) -> jax.Array:
    check()
    return _primitive.bind(x, call=call)


def _eagerly(x: jax.Array, *, call: OperatorCall) -> jax.Array:
    def run(views: list[View], stream: int | None) -> None:
        key = (call[1:], identify(tuple(views))[0])
        request = OperatorRequest(call.transposed, views[0], views[1], call.axis, call.settings)
        call.operator.run(key, addresses_of(views), stream, lambda: request)

    catch_up()
    try:
        shape = _shaped(jax.typeof(x), call=call)[0].shape
    except (TypeError, ValueError) as error:
        call.operator.runner.refuse(error)
        raise
    return run_now([x], shape, run)


def _shaped(x: Any, *, call: OperatorCall) -> tuple[Any, set[Communication]]:
    if not isinstance(x.dtype, np.dtype) or _PACKED.fullmatch(x.dtype.name):
        raise TypeError(f"Dunnage moves numbers of whole bytes, and not {x.dtype}")
    view = dense_view(0, x.shape, x.dtype)
    shape = call.operator.check(call.transposed, view, call.axis, call.settings)
    return x.update(shape=shape, weak_type=False), {EFFECT}


def _linear(call: OperatorCall) -> OperatorCall:
    return call._replace(settings=linear_part(call.settings))


def _transposed(cotangent: Any, x: Any, *, call: OperatorCall) -> list[jax.Array]:
    # A peer's cotangent need not be zero where this rank's is.
    return [
        bind(
            ad.instantiate_zeros(cotangent), _linear(call)._replace(transposed=not call.transposed)
        )
    ]


def _batched(arguments: Any, axes: Any, *, call: OperatorCall) -> tuple[jax.Array, int]:
    return bind(jax.numpy.moveaxis(arguments[0], axes[0], 0), call._replace(axis=call.axis + 1)), 0


def _run(
    call: OperatorCall,
    key: object,
    shapes: tuple[tuple[int, ...], ...],
    dtype: Dtype,
    addresses: list[int],
    stream: int | None,
    ordinal: int,
) -> None:
    def request() -> OperatorRequest:
        gpu = None if stream is None else open_gpu(ordinal)
        x, result = (dense_view(*each, dtype, gpu) for each in zip(addresses, shapes, strict=True))
        return OperatorRequest(call.transposed, x, result, call.axis, call.settings)

    places = None if stream is None else (ordinal, addresses[0] & 15, addresses[1] & 15)
    call.operator.run((key, places), array.array("q", addresses).tobytes(), stream, request)


def _lowered(context: Any, x: Any, *, call: OperatorCall) -> list[Any]:
    (given,), (made,) = context.avals_in, context.avals_out
    note_use(call.operator)
    forget_retired(catch_up)
    run = partial(_run, call, object(), (given.shape, made.shape), given.dtype)
    (result,), token = custom_call(context, run, [x], context.tokens_in.get(EFFECT))
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))
    return [result]


_primitive.def_impl(_eagerly)
_primitive.def_effectful_abstract_eval(_shaped)
ad.defjvp(_primitive, lambda tangent, x, *, call: bind(tangent, _linear(call)))
ad.primitive_transposes[_primitive] = _transposed
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, _lowered)
