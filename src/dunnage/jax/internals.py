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
    """One for all objects, since a call on one may wait for a peer that is in a call on another."""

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

# Each thread has its own of these.
_tokens = dispatch.runtime_tokens
_jaxs_token = type(_tokens).get_token_input
# JAX 0.12 moves nothing out of a loop.
_jaxs_hoisting: Any = getattr(loops, "_scan_known_hoisting", None)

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


def _token(tokens: Any, effect: object, *more: Any, **keywords: Any) -> Any:
    """JAX's own way waits for the last dispatch, and after one has failed it fails all others."""
    if effect is EFFECT:
        for action in before_dispatch:
            action()
        token = tokens.current_tokens.get(EFFECT)
        if token is not None and token._buf.devices() == set(more[0]):
            return token
    return _jaxs_token(tokens, effect, *more, **keywords)


def _hoisted(body: Any, *more: Any, **keywords: Any) -> Any:
    """As it differentiates a loop, JAX would move a call on a constant out of it."""
    if EFFECT in getattr(body, "effects", ()):
        constants, residuals = more[:2]
        return body, constants, [False] * residuals, []
    return _jaxs_hoisting(body, *more, **keywords)


@cache
def check() -> None:
    """At first use: replace JAX's two parts, and see that a call stays within its loop."""
    probe = Primitive("dunnage_probe")
    probe.def_effectful_abstract_eval(lambda x: (x, {EFFECT}))

    def loop(x: Any, constant: Any) -> Any:
        return jax.lax.scan(lambda u, _: (u * probe.bind(constant), None), x, length=2)[0]

    try:
        assert isinstance(_tokens.current_tokens, dict)
        assert isinstance(_tokens.output_runtime_tokens, dict)
        type(_tokens).get_token_input = _token
        if _jaxs_hoisting is not None:
            loops._scan_known_hoisting = _hoisted
        with jax.disable_jit(False):
            outermost = jax.make_jaxpr(jax.grad(loop))(1.0, 2.0).eqns
        if any(equation.primitive is probe for equation in outermost):
            raise ValueError("it moves calls out of loops, which would put the ranks out of step")
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise unsupported("jax", error) from error
