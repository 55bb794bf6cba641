"""All private parts of JAX that Dunnage uses or replaces, and the check that they do their job."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import jax
from jax._src import dispatch, effects
from jax._src.core import abstract_token as abstract_token
from jax._src.lax.control_flow import loops
from jax.extend.core import Primitive

from ..memory import unsupported


class Communication(effects.Effect):
    """The effect that keeps our calls in order.

    All halos and routes share it, since a call on one may wait for a peer that is in a call on
    another.
    """

    def __str__(self) -> str:
        return "Dunnage"


EFFECT = Communication()
for _allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(Communication)

# This object is thread-local.
_tokens = dispatch.runtime_tokens
_original_get_token_input = type(_tokens).get_token_input
# JAX 0.12 moves nothing out of a loop.
_original_hoisting: Any = getattr(loops, "_scan_known_hoisting", None)

before_dispatch: list[Callable[[], object]] = []


def has_dispatched_calls() -> bool:
    """Whether this thread has dispatched calls that XLA has yet to finish."""
    token = _tokens.current_tokens.get(EFFECT)
    with suppress(jax.errors.JaxRuntimeError):
        return token is not None and not token._buf.is_ready()
    return False


def catch_up() -> None:
    """Wait for the calls that this thread has dispatched. Their errors are in their results."""
    if (token := _tokens.current_tokens.get(EFFECT)) is None:
        return
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        # These would raise it again at every barrier.
        for device, last in list(_tokens.output_runtime_tokens.items()):
            with suppress(jax.errors.JaxRuntimeError):
                del _tokens.output_runtime_tokens[device]
                last.block_until_ready()
    del _tokens.current_tokens[EFFECT]


def _get_token_input(tokens: Any, effect: object, *more: Any, **keywords: Any) -> Any:
    """Reuse our token. JAX's version waits for the last dispatch, and fails if that one failed."""
    if effect is EFFECT:
        for action in before_dispatch:
            action()
        token = tokens.current_tokens.get(EFFECT)
        if token is not None and token._buf.devices() == set(more[0]):
            return token
    return _original_get_token_input(tokens, effect, *more, **keywords)


def _hoist_unless_communicating(body: Any, *more: Any, **keywords: Any) -> Any:
    """When JAX differentiates a loop, it would hoist a call on a constant out of it."""
    if EFFECT in getattr(body, "effects", ()):
        constants, residuals = more[:2]
        return body, constants, [False] * residuals, []
    return _original_hoisting(body, *more, **keywords)


@cache
def check() -> None:
    """At first use, patch those two functions of JAX, and check that a call stays in its loop."""
    probe = Primitive("dunnage_probe")
    probe.def_effectful_abstract_eval(lambda x: (x, {EFFECT}))

    def loop(x: Any, constant: Any) -> Any:
        return jax.lax.scan(lambda u, _: (u * probe.bind(constant), None), x, length=2)[0]

    try:
        assert isinstance(_tokens.current_tokens, dict)
        assert isinstance(_tokens.output_runtime_tokens, dict)
        type(_tokens).get_token_input = _get_token_input
        if _original_hoisting is not None:
            loops._scan_known_hoisting = _hoist_unless_communicating
        with jax.disable_jit(False):
            outermost = jax.make_jaxpr(jax.grad(loop))(1.0, 2.0).eqns
        if any(equation.primitive is probe for equation in outermost):
            raise ValueError("it moves calls out of loops, which would put the ranks out of step")
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise unsupported("jax", error) from error
